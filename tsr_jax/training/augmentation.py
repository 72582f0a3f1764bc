"""Random pose and lighting, applied inside the compiled step. Images are NHWC, from 0 to 255.

The built-in augmentations compute in the batch-last layout of the CPU kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from tsr_jax import imports, signs
from tsr_jax.config import base
from tsr_jax.models import filters, layers
from tsr_jax.models.layers import FeatureMaps, Images, apply_optimization_barrier
from tsr_jax.training.task import Batch

Samples = Float[Array, "8 1 1 1 batch"]  # Uniform from -1 to 1.

_PREVIEW_COUNT = 32


def augment_batch(
    batch: Batch, key: Array, config: ConfigDict, classes: tuple[str, ...], axis_name: str | None
) -> Batch:
    """Turns stored uint8 images into the network's input. Mirroring may change a label."""
    images, labels, strengths = batch["image"], batch["label"], config.augment
    size, zoom = config.input.size, config.input.zooms[0]
    samples = sample_parameters(key, len(images), axis_name)
    *_, mirror_sample, text_sample = samples[0, :, 0, 0, 0]

    mirrored_labels = jnp.asarray(signs.get_mirror_map(classes))[labels]
    is_mirrored = (
        is_selected(mirror_sample, strengths.mirror) & (mirrored_labels >= 0) & (labels >= 0)
    )
    if strengths.nonsense and signs.has_gtsrb_classes(classes):
        has_text = jnp.isin(labels, np.array(signs.TEXT_CLASS_IDS))
        is_mirrored |= is_selected(text_sample, strengths.nonsense) & has_text
    if strengths.pose or strengths.mirror or strengths.nonsense:
        images = _apply_pose(images, samples[0] * strengths.pose, is_mirrored, size, zoom)
    else:
        images = filters.crop_center(layers.cast_to_float(images), size, zoom)
    images = apply_effects(images, samples[1:], strengths)
    return {"image": images, "label": jnp.where(is_mirrored, mirrored_labels, labels)}


def sample_parameters(key: Array, batch_size: int, axis_name: str | None) -> Array:
    """`Samples` for the pose and for each effect, in one call because each call has an overhead."""
    samples = layers.sample_uniform(key, (batch_size, 1 + len(EFFECTS), 8), axis_name)
    return apply_optimization_barrier(2 * jnp.moveaxis(samples, 0, -1) - 1)[:, :, None, None, None]


def apply_effects(images: Images, samples: Array, strengths: ConfigDict) -> Images:
    """The photometric augmentations, which move no pixel."""
    x = layers.swap_batch_and_channels(images)
    for (name, apply_effect), effect_samples in zip(EFFECTS.items(), samples, strict=True):
        if strengths[name]:
            x = apply_effect(apply_optimization_barrier(x), effect_samples, strengths[name])
    return layers.swap_batch_and_channels(x.clip(0, 255))


def apply_extra_augmentations(images: Images, key: Array, config: ConfigDict) -> Images:
    """Calls the functions of `config.augment.extra` in order, each with its own key."""
    for index, path in enumerate(filter(None, map(str.strip, config.extra.split(",")))):
        function = imports.import_callable(path, "config.augment.extra")
        options = config.options.get(path.rpartition(".")[2], {})
        images = function(images, jax.random.fold_in(key, index), **options)
    return images


def is_selected(sample: Array, probability: float) -> Bool[Array, "..."]:
    return sample < 2 * probability - 1


def get_pixel_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The y and x of the pixel centers, from -1 to 1, shaped to broadcast against images."""
    centers = (np.arange(size, dtype=np.float32) + 0.5) / size * 2 - 1
    return centers[None, :, None, None], centers[None, None, :, None]


def _apply_pose(
    images: Array, samples: Samples, is_mirrored: Array, size: int, zoom: float
) -> Images:
    """Zoom, aspect ratio, rotation, shear, translation and mirroring in one bilinear sampling."""
    scale, aspect, angle, shear, shift_x, shift_y = samples[:6]
    y, x = get_pixel_grid(size)
    direction = jnp.where(is_mirrored[None, None, None], -1, 1)
    u, v = (x + 0.1 * shear * y) * (1 + 0.1 * aspect) * direction, y * (1 - 0.1 * aspect)
    scale = zoom * (1 + 0.15 * scale)
    cos, sin = apply_optimization_barrier(
        (scale * jnp.cos(0.2 * angle), scale * jnp.sin(0.2 * angle))
    )
    source_y, source_x = sin * u + cos * v + 0.1 * shift_y, cos * u - sin * v + 0.1 * shift_x
    return _sample_bilinear(images, source_y, source_x)


def _sample_bilinear(images: Array, y: Array, x: Array) -> Images:
    batch_size, size = images.shape[:2]
    y, x = (((value + 1) * size / 2 - 0.5).clip(0, size - 1.001) for value in (y, x))
    top, left = y.astype(jnp.int32), x.astype(jnp.int32)
    indices = (jnp.arange(batch_size)[None, None, None] * size + top) * size + left
    indices, dy, dx = apply_optimization_barrier((indices, y - top, x - left))
    # A gather costs the same for one byte as for four, so fetch a whole pixel at a time.
    red, green, blue = images.reshape(-1, 3).astype(jnp.int32).T
    packed = apply_optimization_barrier(red | green << 8 | blue << 16)
    bit_shifts = np.array([0, 8, 16], np.int32)[:, None, None, None]

    def gather_pixels(offset: int) -> Array:
        pixels = packed.at[indices + offset].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        return (apply_optimization_barrier(pixels) >> bit_shifts & 255).astype(jnp.float32)

    def interpolate(start: Array, end: Array, fraction: Array) -> Array:
        return start + (end - start) * fraction

    upper, lower = (
        interpolate(gather_pixels(row), gather_pixels(row + 1), dx) for row in (0, size)
    )
    return layers.swap_batch_and_channels(interpolate(upper, lower, dy))


def apply_blur(images: FeatureMaps, samples: Samples, strength: float) -> FeatureMaps:
    """A Gaussian on half of the images, with its own sigma on each axis, as motion blur has."""
    selector, sigma_y, sigma_x = samples[:3]
    max_sigma = strength * images.shape[1] / 20
    radius = int(2 * max_sigma + 0.5)
    offsets = np.arange(-radius, radius + 1, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    for axis, sample in [(1, sigma_y), (2, sigma_x)]:
        sigma = jnp.where(is_selected(selector, 0.5), abs(sample) * max_sigma, 0) + 1e-3
        weights = jax.nn.softmax(-0.5 * (offsets / sigma[None]) ** 2, axis=0)
        copies = filters.get_shifted_copies(images, axis, radius)
        terms = map(jnp.multiply, apply_optimization_barrier(weights), copies, strict=True)
        images = functools.reduce(jnp.add, terms)
    return images


def apply_shadow(images: FeatureMaps, samples: Samples, strength: float) -> FeatureMaps:
    """On a third of the images, one side of a straight edge is darker or brighter."""
    selector, angle, offset, depth = samples[:4]
    y, x = get_pixel_grid(images.shape[1])
    gain = jnp.where(is_selected(selector, 1 / 3), jnp.exp(1.3 * strength * depth), 1)
    cos, sin, gain = apply_optimization_barrier(
        (jnp.cos(np.pi * angle), jnp.sin(np.pi * angle), gain)
    )
    distance = cos * x + sin * y - 0.7 * offset
    return images * (1 + (gain - 1) * (0.5 + 6 * distance).clip(0, 1))


def apply_light(images: FeatureMaps, samples: Samples, strength: float) -> FeatureMaps:
    """Exposure and color cast."""
    exposure, color_cast = samples[0], samples[1:4, 0]
    gain = jnp.exp(strength * (0.5 * exposure + 0.2 * color_cast))
    return images * apply_optimization_barrier(gain)


def apply_occlusion(images: FeatureMaps, samples: Samples, strength: float) -> FeatureMaps:
    """On a third of the images, a gray box of up to 20% by 40%, vertical or horizontal."""
    selector, center_y, center_x, height, width, orientation, gray = samples[:7]
    y, x = get_pixel_grid(images.shape[1])
    max_height = jnp.where(orientation > 0, 0.4, 0.2)
    is_in_rows = abs(y - 0.8 * center_y) < strength * max_height * abs(height)
    is_in_columns = abs(x - 0.8 * center_x) < strength * (0.6 - max_height) * abs(width)
    is_covered = is_selected(selector, 1 / 3) & is_in_rows & is_in_columns
    return jnp.where(is_covered, 255 * gray**2, images)


# Applied in this order, after the pose. Each has the setting of its name in `config.augment`.
EFFECTS = {
    "occlusion": apply_occlusion,
    "blur": apply_blur,
    "shadow": apply_shadow,
    "light": apply_light,
}


def render_previews(
    image: np.ndarray, label: int, classes: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Random results of each augmentation at strength 1, and of all of them together."""
    is_asymmetric = signs.get_mirror_map(classes)[label] not in (label, signs.NO_CLASS)
    names = ["pose", *EFFECTS, *["mirror"] * is_asymmetric]
    selections = {name: [name] for name in names} | {"all together": names}

    def render_selection(selection: list[str], batch: Batch) -> Array:
        config = base()
        config.input.size = len(image)
        config.augment.update({name: 0.5 if name == "mirror" else 1.0 for name in selection})
        images = augment_batch(batch, jax.random.key(0), config, classes, None)["image"]
        return images.round().astype(np.uint8)

    batch = {
        "image": np.repeat(image[None], _PREVIEW_COUNT, 0),
        "label": np.full(_PREVIEW_COUNT, label),
    }
    previews = jax.jit(lambda batch: [render_selection(s, batch) for s in selections.values()])(
        batch
    )
    return dict(zip(selections, map(np.asarray, previews), strict=True))
