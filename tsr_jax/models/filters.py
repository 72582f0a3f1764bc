"""Fixed, separable image filters.

They take and return NHWC arrays, and compute in the batch-last layout of the CPU kernels.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from tsr_jax.models.layers import (
    Activations,
    FeatureMaps,
    Images,
    apply_optimization_barrier,
    swap_batch_and_channels,
)

_LOG_OFFSET, _MIN_BLOCK_VARIANCE = 4, 0.01


def apply_separable_filter(matrix: ArrayLike, images: Images) -> Images:
    """Multiplies both the rows and the columns by `matrix`."""
    return swap_batch_and_channels(_multiply_both_axes(matrix, swap_batch_and_channels(images)))


def create_gaussian_matrix(size: int, sigma: float) -> Float[np.ndarray, "size size"]:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / sigma) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def get_shifted_copies(x: FeatureMaps, axis: int, radius: int) -> list[FeatureMaps]:
    """`x` shifted along `axis` by each offset from -radius to radius, with its edge repeated."""
    padding = [(radius, radius) if index == axis else (0, 0) for index in range(4)]
    padded, size = apply_optimization_barrier(jnp.pad(x, padding, "edge")), x.shape[axis]
    return [lax.slice_in_dim(padded, i, i + size, axis=axis) for i in range(2 * radius + 1)]


def crop_center(images: Images, size: int, zoom: float) -> Images:
    """Resamples the central fraction `zoom` bilinearly, as the pose augmentation does."""
    input_size = images.shape[1]
    if (size, zoom) == (input_size, 1):
        return images
    points = ((np.arange(size) + 0.5) / size - 0.5) * zoom * input_size + (input_size - 1) / 2
    starts = points.astype(np.int32).clip(0, input_size - 2)
    fractions = (points - starts).clip(0, 1).astype(np.float32)
    x = swap_batch_and_channels(jnp.asarray(images))
    for axis, shape in [(1, (1, size, 1, 1)), (2, (1, 1, size, 1))]:
        x, weights = apply_optimization_barrier(x), fractions.reshape(shape)
        first, second = (x.take(starts + offset, axis, mode="clip") for offset in (0, 1))
        x = first * (1 - weights) + second * weights
    return swap_batch_and_channels(x)


def normalize_contrast(images: Images) -> Activations:
    """Local contrast normalization of log intensity, which removes exposure and shadows."""
    gaussian = create_gaussian_matrix(images.shape[1], images.shape[1] / 8)

    def compute_local_mean(x: FeatureMaps) -> Float[Array, "1 height width batch"]:
        return _multiply_both_axes(gaussian, (x[:1] + x[1:2] + x[2:]) / 3)

    x = jnp.log(swap_batch_and_channels(images) + _LOG_OFFSET)
    x = x - compute_local_mean(x)
    contrast = jnp.sqrt(compute_local_mean(x * x) + 1e-6)
    return swap_batch_and_channels(x / (contrast + 0.3 * contrast.mean(axis=(1, 2), keepdims=True)))


def normalize_block_contrast(blocks: Activations) -> Activations:
    """Like `normalize_contrast`, for a scene of any size after `space_to_depth`."""

    def compute_local_mean(x: FeatureMaps) -> Float[Array, "1 height width batch"]:
        return _apply_box_filter(x.reshape(len(x), -1).mean(0).reshape(1, *x.shape[1:]))

    x = swap_batch_and_channels(blocks)
    x = apply_optimization_barrier(x.ravel()).reshape(x.shape)  # Else the log is fused into a copy.
    x = apply_optimization_barrier(jnp.log(x + _LOG_OFFSET))
    x = apply_optimization_barrier(x - compute_local_mean(x))
    gain = apply_optimization_barrier(lax.rsqrt(compute_local_mean(x * x) + _MIN_BLOCK_VARIANCE))
    return swap_batch_and_channels(x * gain)


def convolve_normalized_blocks(images: Images, kernel: Array, block_size: int) -> Activations:
    """Equals `space_to_depth`, `normalize_block_contrast`, and a convolution with a 1x1 `kernel`.

    It normalizes the convolution's result, so a large image is neither transposed nor rewritten.
    Its sums cancel, which needs float32.
    """
    batch, height, width, _ = images.shape
    shape = batch, height // block_size, width // block_size, 3 * block_size
    x = jnp.log((images.ravel().astype(jnp.float32) + _LOG_OFFSET) * (1 / 64))  # Centered on 0.
    x = apply_optimization_barrier(x).reshape(batch, height, *shape[2:])

    def compute_block_means(x: Array) -> Activations:
        rows = x.reshape(*shape[:2], block_size, 3 * width)
        sums = functools.reduce(jnp.add, [rows[:, :, row] for row in range(block_size)])
        return apply_optimization_barrier(sums).reshape(shape).mean(3, keepdims=True) / block_size

    means = compute_block_means(x)
    local_means = _apply_box_filter(means)
    variances = compute_block_means(x * x) - 2 * local_means * means + local_means * local_means
    gain = apply_optimization_barrier(lax.rsqrt(_apply_box_filter(variances) + _MIN_BLOCK_VARIANCE))
    row_kernel, layout = kernel.reshape(block_size, 1, shape[3], -1), ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, row_kernel, (block_size, 1), "VALID", dimension_numbers=layout)
    return (y - local_means * kernel.sum(axis=2, keepdims=True)) * gain


def _apply_box_filter(x: Array) -> Array:
    """The mean of 7x7 values on axes 1 and 2."""
    x = apply_optimization_barrier(x)
    for axis in (1, 2):
        x = functools.reduce(jnp.add, get_shifted_copies(x, axis, 3)) / 7
    return apply_optimization_barrier(x)


def _multiply_both_axes(matrix: ArrayLike, x: FeatureMaps) -> FeatureMaps:
    for axis in (1, 2):  # XLA's own transposes for an einsum are slower.
        rows = apply_optimization_barrier(x.swapaxes(0, axis))
        x = apply_optimization_barrier(jnp.tensordot(matrix, rows, 1)).swapaxes(0, axis)
    return x
