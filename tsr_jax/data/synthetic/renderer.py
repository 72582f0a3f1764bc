"""Renders photo-like crops from sign templates, in one compiled function.

Each crop depends only on its template, its parameters and the two texture banks.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from PIL import Image

from tsr_jax import runtime
from tsr_jax.batching import map_in_threads
from tsr_jax.data.synthetic import textures
from tsr_jax.models.layers import apply_optimization_barrier

Planes = Float[Array, "batch 3 size size"]  # RGB from 0 to 1.
Parameters = dict[str, np.ndarray]  # Each has one row for each crop.

_MAX_BANK_SIZE = 1024
_JPEG_BLOCK_SIZE = 8
_SIGN_SIZE_RANGE = 15, 90  # In the pixels of the simulated camera.
_CPU_BATCH_PIXELS, _ACCELERATOR_BATCH_PIXELS = 100_000, 10_000_000
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32
)


class _Assets(NamedTuple):
    templates: Array  # (count, size, size), with RGBA packed into one integer.
    backgrounds: Array
    noise: Array


def iter_rendered_batches(
    templates: Sequence[Image.Image],
    template_indices: np.ndarray,
    image_size: int,
    framing: tuple[float, float],
    rng: np.random.Generator,
) -> Iterator[UInt8[np.ndarray, "batch size size 3"]]:
    """One crop for each of `template_indices`. `framing` bounds its size over the sign's size."""
    canvas_size = -(-image_size // _JPEG_BLOCK_SIZE) * _JPEG_BLOCK_SIZE
    count = len(template_indices)
    bank_size = min(count, _MAX_BANK_SIZE)
    assets = _Assets(
        jnp.asarray([_pack_template(template, canvas_size) for template in templates]),
        jnp.asarray(textures.create_backgrounds(templates, bank_size, canvas_size, rng)),
        jnp.asarray(textures.create_noise(bank_size, canvas_size, rng)),
    )
    shapes = np.array(list(map(_measure_shape, templates)))
    parameters = _sample_parameters(shapes[template_indices], framing, rng)
    parameters["template"] = template_indices.astype(np.int32)
    for name in ("background", "noise_index"):
        parameters[name] = rng.integers(bank_size, size=count, dtype=np.int32)
    batch_pixels = _ACCELERATOR_BATCH_PIXELS if runtime.is_accelerator() else _CPU_BATCH_PIXELS
    batch_size = max(1, batch_pixels // canvas_size**2)

    def get_batch(start: int) -> Parameters:
        indices = np.arange(start, start + batch_size)
        return {name: rows.take(indices, axis=0, mode="clip") for name, rows in parameters.items()}

    jitted = jax.jit(
        _render_batch, static_argnums=2, compiler_options=runtime.get_compile_options()
    )
    with jax.numpy_rank_promotion("allow"):
        render = jitted.lower(assets, get_batch(0), image_size).compile()
    return map_in_threads(
        lambda start: np.asarray(render(assets, get_batch(start)))[: count - start],
        iter(range(0, count, batch_size)),
    )


def _pack_template(template: Image.Image, canvas_size: int) -> np.ndarray:
    """Stretched to a square, with premultiplied alpha and a transparent border of one pixel."""
    resized = template.convert("RGBa").resize((canvas_size, canvas_size), Image.Resampling.LANCZOS)
    return np.pad(np.asarray(resized).view("<u4")[..., 0], 1)


def _measure_shape(template: Image.Image) -> tuple[float, float, float]:
    """The aspect ratio, the opaque fraction, and the y of the centroid from -1 to 1."""
    rows = np.asarray(template.getchannel("A")).mean(axis=1) / 255
    centroid = np.average(_get_coordinates(len(rows)), weights=rows)
    return template.width / template.height, rows.mean(), centroid


def _sample_parameters(
    shapes: np.ndarray, framing: tuple[float, float], rng: np.random.Generator
) -> Parameters:
    count, (aspects, opaque_fractions, centroids) = len(shapes), shapes.T

    def sample_log_uniform(low: float, high: float, *shape: int) -> np.ndarray:
        return low * (high / low) ** rng.random((count, *shape))

    def select(probability: float, values: np.ndarray | float, default: object) -> np.ndarray:
        return np.where(rng.random(count) < probability, values, np.asarray(default))

    # Some crops follow the face of a triangle or a diamond, and cut off its corners.
    tightness = select(0.4, rng.random(count), 0)
    scale = sample_log_uniform(*framing) * np.minimum(opaque_fractions / 0.78, 1) ** (tightness / 2)
    # A crop is either stretched to a square with its box, or square with the sign inside it.
    aspect = select(0.25, aspects, 1) * np.exp(rng.normal(0, 0.06, count))
    aspect *= select(0.1, rng.uniform(0.65, 1, count), 1)
    angle = rng.normal(0, 0.05, count) * select(0.15, 2.5, 1)
    shift = rng.normal(0, 0.05, (count, 2)) * select(0.15, 2.5, 1)[:, None]
    resolution = scale * sample_log_uniform(*_SIGN_SIZE_RANGE)
    exposure = select(0.14, sample_log_uniform(1, 2), 0.08 + rng.random(count) ** 1.4)
    is_clean = rng.random(count) < 0.06  # Like a drawing, or a close photo in good light.
    is_photo = ~is_clean
    values = {
        "scale": scale[:, None] * np.maximum(np.c_[1 / aspect, aspect], 1),
        "rotation": np.c_[np.cos(angle), np.sin(angle)],
        "shift": shift + np.outer(tightness * centroids / scale, [0, 1]),
        "perspective": rng.normal(0, 0.04, (count, 2)),
        # Editions and makers of one sign differ in the size and the shape of its symbol.
        "bulge": rng.normal(0, 0.085, count),
        "wave_amplitude": rng.normal(0, 0.014, (count, 2)),
        "wave_phase": rng.uniform(0, 2 * np.pi, (count, 2)),
        "inversion": select(0.05, 1, 0),  # LED signs swap black and white.
        "saturation": select(0.15, rng.uniform(0.2, 0.6, count), rng.uniform(0.55, 1.2, count)),
        "color_mixing": np.eye(3) + rng.normal(0, 0.035, (count, 3, 3)),
        "haze": is_photo * rng.random(count) ** 2 * 0.5,
        "dirt": is_photo * rng.random(count) ** 2 * 0.35,
        "sticker_level": select(0.25, rng.uniform(1.4, 2.4, count), 9) + 9 * is_clean,
        "background_gain": sample_log_uniform(0.25, 2.5) * select(0.2, 1 / exposure, 1),
        "gradient": rng.normal(0, 0.13, (count, 2)),
        # Blurring intensity ** exponent makes bright strokes bloom, or dark ones.
        "exponent": sample_log_uniform(0.45, 3.5),
        "resolution": np.where(is_clean, 4 * resolution, resolution),
        "blur": rng.uniform(0.22, 0.7, (count, 1)) + (rng.random((count, 2)) ** 6) * [0.9, 1.9],
        "gain": np.where(is_clean, 1, exposure)[:, None] * sample_log_uniform(0.87, 1.15, 3),
        "noise": is_photo * sample_log_uniform(0.002, 0.025) * np.sqrt(exposure),
        "quantization": select(0.5, sample_log_uniform(0.004, 0.05) * np.sqrt(exposure), 1e-4),
        "false_color": select(0.3, is_photo, 0)[:, None, None] * rng.normal(0, 0.7, (count, 2, 2)),
        "sharpening": select(0.4, rng.uniform(0, 1.2, count), 0),
    }
    return {name: array.astype(np.float32) for name, array in values.items()}


def _render_batch(assets: _Assets, parameters: Parameters, image_size: int) -> Array:
    def render_crop(crop: Parameters) -> Array:
        color, alpha = _warp_template(assets.templates, crop)
        noise = assets.noise[crop["noise_index"]]
        color = apply_optimization_barrier(_weather_sign(color, noise[3:], crop))
        background = assets.backgrounds[crop["background"]] * crop["background_gain"]
        scene = alpha * color + (1 - alpha) * background
        return _simulate_camera(scene, noise[:3], crop, image_size)

    planes = apply_optimization_barrier(jax.vmap(render_crop)(parameters))
    return (255 * planes + 0.5).clip(0, 255).astype(jnp.uint8).transpose(0, 2, 3, 1)


def _get_coordinates(size: int) -> np.ndarray:
    return (np.arange(size, dtype=np.float32) + 0.5) / size * 2 - 1


def _warp_template(templates: Array, crop: Parameters) -> tuple[Array, Array]:
    """Returns the sign's color and its alpha, by bilinear sampling."""
    padded_size = templates.shape[1]
    coordinates = _get_coordinates(padded_size - 2)
    wave_x, wave_y = apply_optimization_barrier(
        crop["wave_amplitude"][:, None] * jnp.sin(7 * coordinates + crop["wave_phase"][:, None])
    )
    x, y = coordinates[None] + crop["shift"][0], coordinates[:, None] + crop["shift"][1]
    depth = 1 + crop["perspective"][0] * x + crop["perspective"][1] * y
    cos, sin = crop["rotation"]
    u = (cos * x - sin * y) * crop["scale"][0] / depth
    v = (sin * x + cos * y) * crop["scale"][1] / depth
    interior = jnp.maximum(1 - u * u - v * v, 0)
    u += interior * (crop["bulge"] * u + wave_x[:, None])
    v += interior * (crop["bulge"] * v + wave_y[None])

    u, v = (((w + 1) * (padded_size - 2) / 2 + 0.5).clip(0, padded_size - 1.001) for w in (u, v))
    left, top = u.astype(jnp.int32), v.astype(jnp.int32)
    indices = (crop["template"] * padded_size + top) * padded_size + left
    indices, dx, dy = apply_optimization_barrier((indices, u - left, v - top))
    bit_shifts = np.array([0, 8, 16, 24], np.uint32)[:, None, None]

    def gather_pixels(offset: int) -> Array:
        selection = templates.ravel().at[indices + offset]
        pixels = selection.get(mode="promise_in_bounds", wrap_negative_indices=False)
        channels = apply_optimization_barrier(pixels) >> bit_shifts & 255
        return channels.astype(jnp.int32).astype(jnp.float32)

    upper, lower = (
        gather_pixels(row) * (1 - dx) + gather_pixels(row + 1) * dx for row in (0, padded_size)
    )
    rgba = apply_optimization_barrier(upper * (1 - dy) + lower * dy)
    return apply_optimization_barrier((rgba[:3] / (rgba[3] + 1e-3), rgba[3] / 255))


def _mix_channels(matrix: Array | np.ndarray, x: Array) -> Array:
    x = apply_optimization_barrier(x)
    return functools.reduce(jnp.add, (matrix[:, i, None, None] * x[i] for i in range(3)))


def _weather_sign(color: Array, smooth_noise: Array, crop: Parameters) -> Array:
    """Fading, dirt, stickers and uneven light."""
    red, green, blue = color
    lightest, darkest = (f(f(red, green), blue) for f in (jnp.maximum, jnp.minimum))
    color += crop["inversion"] * (1 - lightest - darkest)
    desaturation = crop["saturation"] * np.eye(3) + (1 - crop["saturation"]) * _RGB_TO_YCBCR[0]
    color = _mix_channels(crop["color_mixing"] @ desaturation, color)
    color = (color + crop["haze"]) / (1 + crop["haze"])
    dirt, stickers = smooth_noise
    color = jnp.where(stickers > crop["sticker_level"], 0.5 + 0.4 * dirt, color)
    coordinates = _get_coordinates(len(dirt))
    gradient = crop["gradient"][0] * coordinates + crop["gradient"][1] * coordinates[:, None]
    return color * (1 + gradient + 0.5 * crop["dirt"] * dirt)


def _create_resampling_matrix(points: Array, size: int, sigma: Array | float) -> Array:
    """Each row is a Gaussian around one of `points`, which count pixels."""
    weights = jnp.exp(-0.5 * jnp.minimum(((points[:, None] - np.arange(size)) / sigma) ** 2, 60))
    weights = apply_optimization_barrier(weights)
    return weights / weights.sum(axis=1, keepdims=True)


def _multiply_both_axes(rows: Array | np.ndarray, x: Array, columns: Array | np.ndarray) -> Array:
    x = jnp.einsum("cyx,jx->cyj", apply_optimization_barrier(x), columns)
    return jnp.einsum("iy,cyj->cij", rows, x)


def _simulate_camera(scene: Array, noise: Array, crop: Parameters, image_size: int) -> Array:
    """The sensor's image fills the top left of the canvas, so that all shapes are static."""
    size = scene.shape[1]
    resolution = jnp.minimum(crop["resolution"], size).round()
    points = (jnp.minimum(np.arange(size), resolution - 1) + 0.5) * size / resolution - 0.5
    rows, columns = (
        _create_resampling_matrix(points, size, jnp.maximum(blur * size / crop["resolution"], 0.3))
        for blur in crop["blur"]
    )
    x = jnp.exp(crop["exponent"] * jnp.log(jnp.maximum(scene, 0.01)))
    x = jnp.exp(jnp.log(_multiply_both_axes(rows, x, columns)) / crop["exponent"])
    x = _mix_channels(_RGB_TO_YCBCR, jnp.minimum(x * crop["gain"][:, None, None], 1))

    dct, steps = _create_jpeg_tables(size)
    steps = steps * crop["quantization"]
    coefficients = _add_false_color(_multiply_both_axes(dct, x, dct), crop["false_color"])
    coefficients += crop["noise"] * noise
    coefficients = jax.lax.round(coefficients / steps, jax.lax.RoundingMethod.TO_NEAREST_EVEN)

    points = (np.arange(image_size) + 0.5) * resolution / image_size - 0.5
    narrow, wide = (_create_resampling_matrix(points, size, sigma) for sigma in (0.48, 1.1))
    decoder = (narrow + (0.25 + crop["sharpening"]) * (narrow - wide)) @ dct.T
    x = _multiply_both_axes(decoder, coefficients * steps, decoder)
    return _mix_channels(np.linalg.inv(_RGB_TO_YCBCR), x)


def _add_false_color(coefficients: Array, weights: np.ndarray) -> Array:
    """A Bayer sensor aliases the highest frequencies of luma into the lowest ones of chroma."""
    luma, size = apply_optimization_barrier(coefficients[0]), coefficients.shape[1]
    frequencies = np.arange(size) % _JPEG_BLOCK_SIZE
    aliases = np.arange(size) + _JPEG_BLOCK_SIZE - 1 - 2 * frequencies
    low_pass = np.maximum(1 - frequencies / 4, 0).astype(np.float32)
    vertical, horizontal = luma[aliases] * low_pass[:, None], luma[:, aliases] * low_pass
    chroma = weights[0, :, None, None] * vertical + weights[1, :, None, None] * horizontal
    return coefficients + jnp.pad(chroma, [(1, 0), (0, 0), (0, 0)])


def _create_jpeg_tables(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The blockwise DCT matrix, and quantization steps that grow with frequency and for chroma."""
    frequencies = np.arange(_JPEG_BLOCK_SIZE)
    block = np.cos(np.pi * np.outer(frequencies, frequencies + 0.5) / _JPEG_BLOCK_SIZE)
    block /= np.linalg.norm(block, axis=1, keepdims=True)
    tiled = np.arange(size) % _JPEG_BLOCK_SIZE
    steps = 1 + np.array([0.5, 1.5, 1.5])[:, None, None] * np.add.outer(tiled, tiled)
    dct = np.kron(np.eye(size // _JPEG_BLOCK_SIZE), block)
    return dct.astype(np.float32), steps.astype(np.float32)
