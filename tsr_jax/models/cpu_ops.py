"""Convolution and pooling for CPUs, on (channels, height, width, batch) arrays.

XLA's CPU convolution runs at a fraction of the speed of its matmul, and the gradient of its
pooling is slower still. With the batch as the last axis, a shifted copy of a feature map is a
few long contiguous ranges, so a convolution becomes cheap copies around one matmul.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FeatureMaps = Float[Array, "channels height width batch"]
Kernel = Float[Array, "height width inputs outputs"]
Offsets = list[tuple[int, int]]
Size = tuple[int, ...]  # Height and width.

_barrier = lax.optimization_barrier
_matmul = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def space_to_depth(x: FeatureMaps, tile: Size) -> FeatureMaps:
    channels, height, width, batch = x.shape
    height, width = height // tile[0], width // tile[1]
    x = x.reshape(channels, height, tile[0], width, tile[1], batch)
    return x.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, batch)


def depth_to_space(x: FeatureMaps, tile: Size) -> FeatureMaps:
    _, height, width, batch = x.shape
    x = x.reshape(*tile, -1, height, width, batch).transpose(2, 3, 0, 4, 1, 5)
    return x.reshape(-1, height * tile[0], width * tile[1], batch)


def convolve(x: FeatureMaps, kernel: Kernel, padding: int, dtype: DTypeLike) -> FeatureMaps:
    """A square kernel at stride 1. The matmul's operands are `dtype`, and the result float32."""
    tile = _choose_tile(x.shape[1:3], kernel.shape, padding)
    if tile == (1, 1):
        return _convolve_by_matmul(x, kernel, padding, dtype)
    x, kernel = space_to_depth(x, tile), _barrier(_tile_kernel(kernel, tile))
    return depth_to_space(_convolve_by_matmul(x, kernel, 0, dtype), tile)


def _choose_tile(size: Size, kernel_shape: tuple[int, ...], padding: int) -> Size:
    """Few output channels cannot fill a matmul, so a tile of output pixels is computed at once."""
    kernel_size, _, _, outputs = kernel_shape
    for tile in [(4, 2), (2, 2)]:
        is_aligned = all(
            length % n == (kernel_size - 1) % n == 0 for length, n in zip(size, tile, strict=True)
        )
        if is_aligned and not padding and kernel_size > 1 and math.prod(tile) * outputs <= 64:
            return tile
    return 1, 1


def _tile_kernel(kernel: Kernel, tile: Size) -> Kernel:
    """The equivalent kernel between the space-to-depth input and output."""

    def get_selector(n: int) -> np.ndarray:
        """[block, input pixel, output pixel, tap] is 1 where that tap connects the two pixels."""
        block, source, target, tap = np.ogrid[: (len(kernel) - 1) // n + 1, :n, :n, : len(kernel)]
        return (block * n + source - target == tap).astype(np.float32)

    tiled = jnp.einsum("asth,buvw,hwio->absuitvo", *map(get_selector, tile), kernel)
    return tiled.reshape(*tiled.shape[:2], tile[0] * tile[1] * kernel.shape[2], -1)


def _plan_offsets(kernel_shape: tuple[int, ...], padding: int) -> tuple[Offsets, Offsets]:
    """Divides the kernel's taps into offsets of the input and offsets of the matmul's result.

    Three column offsets before the matmul and three row offsets after it move less memory than
    nine before it, unless the input has far fewer channels than the output.
    """
    height, width, inputs, outputs = kernel_shape
    rows, columns = range(-padding, height - padding), range(-padding, width - padding)
    if height == width == 2 * padding + 1 and outputs <= 2 * inputs:
        return [(0, column) for column in columns], [(row, 0) for row in rows]
    return list(itertools.product(rows, columns)), [(0, 0)]


def _slice_padded(x: FeatureMaps, top: int, left: int, size: Size) -> FeatureMaps:
    """The window of `size` at (top, left), with zeros outside `x`."""
    rows = (-top, top + size[0] - x.shape[1], 0)
    columns = (-left, left + size[1] - x.shape[2], 0)
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), rows, columns, (0, 0, 0)])


def _stack_shifted(x: FeatureMaps, offsets: Offsets, size: Size, dtype: DTypeLike) -> Array:
    """im2col: a matrix with one shifted copy of `x` for each offset."""
    x = _barrier(x.astype(dtype))
    copies = jnp.concatenate([_slice_padded(x, top, left, size) for top, left in offsets])
    return copies.reshape(len(copies), -1)


def _sum_shifted(copies: Array, offsets: Offsets, size: Size) -> FeatureMaps:
    """col2im: the transpose of `_stack_shifted`."""
    terms = [_slice_padded(copies[i], -top, -left, size) for i, (top, left) in enumerate(offsets)]
    return _barrier(functools.reduce(jnp.add, terms))


def _negate_offsets(offsets: Offsets) -> Offsets:
    return [(-top, -left) for top, left in offsets]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_by_matmul(
    x: FeatureMaps, kernel: Kernel, padding: int, dtype: DTypeLike
) -> FeatureMaps:
    return _convolve_forward(x, kernel, padding, dtype)[0]


def _convolve_forward(
    x: FeatureMaps, kernel: Kernel, padding: int, dtype: DTypeLike
) -> tuple[FeatureMaps, tuple]:
    input_offsets, output_offsets = _plan_offsets(kernel.shape, padding)
    size = tuple(x.shape[1 + axis] + 2 * padding - kernel.shape[axis] + 1 for axis in (0, 1))
    patches = _stack_shifted(x, input_offsets, size, dtype)
    weights = kernel.astype(dtype).reshape(len(output_offsets), len(patches), -1)
    y = _matmul("oi,im->om", weights.transpose(0, 2, 1).reshape(-1, len(patches)), patches)
    y = y.reshape(len(output_offsets), -1, *size, x.shape[-1])
    return _sum_shifted(y, _negate_offsets(output_offsets), size), (patches, kernel)


def _convolve_backward(
    padding: int, dtype: DTypeLike, residuals: tuple, dy: FeatureMaps
) -> tuple[FeatureMaps, Kernel]:
    # A custom rule, so that the copies are made in `dtype` and the sums in float32.
    patches, kernel = residuals
    input_offsets, output_offsets = _plan_offsets(kernel.shape, padding)
    dy_copies = _stack_shifted(dy, _negate_offsets(output_offsets), dy.shape[1:3], dtype)
    # The matmul repacks its right operand, so that should be the smaller one.
    if len(patches) > len(dy_copies):
        dkernel = _barrier(_matmul("im,om->io", patches, dy_copies)).T
    else:
        dkernel = _matmul("om,im->oi", dy_copies, patches)
    dkernel = dkernel.reshape(len(output_offsets), -1, len(patches)).transpose(0, 2, 1)
    weights = kernel.astype(dtype).reshape(len(output_offsets), len(patches), -1)
    dx = _matmul("io,om->im", weights.transpose(1, 0, 2).reshape(len(patches), -1), dy_copies)
    dx = dx.reshape(len(input_offsets), -1, *dy.shape[1:])
    size = tuple(dy.shape[1 + axis] - 2 * padding + kernel.shape[axis] - 1 for axis in (0, 1))
    return _sum_shifted(dx, input_offsets, size), dkernel.reshape(kernel.shape)


_convolve_by_matmul.defvjp(_convolve_forward, _convolve_backward)


def max_pool(x: FeatureMaps) -> FeatureMaps:
    """2x2 at stride 2. In a tie the first pixel gets the gradient, as in `nnx.max_pool`."""
    channels, height, width, batch = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _reduce_windows(x.reshape(channels, height // 2, 2, width // 2, 2, batch))


@jax.custom_vjp
def _reduce_windows(windows: Array) -> FeatureMaps:
    return _reduce_forward(windows)[0]


def _reduce_forward(windows: Array) -> tuple[FeatureMaps, Array]:
    a, b, c, d = (windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1))
    maximum = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    argmax = jnp.where(a == maximum, 0, jnp.where(b == maximum, 1, jnp.where(c == maximum, 2, 3)))
    return maximum, _barrier(argmax.astype(jnp.int8))


def _reduce_backward(argmax: Array, dy: FeatureMaps) -> tuple[Array]:
    indices = np.arange(4, dtype=np.int8).reshape(1, 1, 2, 1, 2, 1)
    argmax, dy = argmax[:, :, None, :, None], _barrier(dy)[:, :, None, :, None]
    return (jnp.where(argmax == indices, dy, 0),)


_reduce_windows.defvjp(_reduce_forward, _reduce_backward)
