"""Convolution and pooling for CPUs, on (channels, height, width, batch) arrays.

XLA's CPU convolution runs at a fraction of the core's speed, and the gradient of its pooling is
slower still. With the batch as the last axis, a SIMD vector holds one pixel of several examples,
so the kernels compute as if on scalars.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from tsr_jax.models.kernels import LANES, PANEL, POINTS

FeatureMaps = Float[Array, "channels height width batch"]
Kernel = Float[Array, "size size inputs outputs"]
Size = tuple[int, ...]  # Height and width.

MIN_BATCH_SIZE = LANES // 2  # A smaller batch would leave most of a vector empty.

_MIN_WINOGRAD_CHANNELS = 8
_barrier = lax.optimization_barrier


def space_to_depth(x: FeatureMaps, tile: Size) -> FeatureMaps:
    channels, height, width, batch = x.shape
    height, width = height // tile[0], width // tile[1]
    x = x.reshape(channels, height, tile[0], width, tile[1], batch)
    return x.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, batch)


def depth_to_space(x: FeatureMaps, tile: Size) -> FeatureMaps:
    _, height, width, batch = x.shape
    x = x.reshape(*tile, -1, height, width, batch).transpose(2, 3, 0, 4, 1, 5)
    return x.reshape(-1, height * tile[0], width * tile[1], batch)


def convolve(x: FeatureMaps, kernel: Kernel, padding: int) -> FeatureMaps:
    """A square kernel at stride 1, in float32, with `padding` zeros on every side."""
    if len(kernel) == 1 and not padding:
        y = kernel[0, 0].T @ _barrier(x).reshape(len(x), -1)
        return _barrier(y.reshape(-1, *x.shape[1:]))
    # Within `shard_map`, the operands of a primitive must vary over the same mesh axes.
    x_axes, kernel_axes = (jax.typeof(array).manual_axis_type.varying for array in (x, kernel))
    x = lax.pcast(x, tuple(kernel_axes - x_axes), to="varying")
    kernel = lax.pcast(kernel, tuple(x_axes - kernel_axes), to="varying")
    return _convolve.bind(x, kernel, padding=padding)


def _get_output_shape(x: Size, kernel: Size, padding: int) -> Size:
    return kernel[3], *(length + 2 * padding - kernel[0] + 1 for length in x[1:3]), x[3]


def _get_kernel_shape(x: Size, y: Size, padding: int) -> Size:
    size = x[1] + 2 * padding - y[1] + 1
    return size, size, x[0], y[0]


def _uses_winograd(kernel_shape: Size, y_shape: Size) -> bool:
    """Many channels must repay its transforms, and many pixels its tiles."""
    size, _, inputs, outputs = kernel_shape
    return size == 3 and min(inputs, outputs) >= _MIN_WINOGRAD_CHANNELS and min(y_shape[1:3]) > 2


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _pad_axes(x: Array, *multiples: int) -> Array:
    """Extends the last axes with zeros, each to a multiple of its number."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    padding = [(0, -length % n, 0) for length, n in zip(x.shape, multiples, strict=True)]
    return lax.pad(x, np.float32(0), padding)


def _call_kernel(name: str, a: Array, b: Array, shape: Size, vectors_per_point: int = 0) -> Array:
    from tsr_jax.models.kernels import loader

    # With an odd number of cache lines each, the points fall into different cache sets.
    scratch_shape = POINTS + 1, 1, vectors_per_point | 1, LANES
    results = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, scratch_shape)]
    return jax.ffi.ffi_call(loader.register_kernel(name), results)(a, b)[0]


def _run_convolution(x: FeatureMaps, kernel: Kernel, *, padding: int) -> FeatureMaps:
    batch_size, x = x.shape[3], _pad_axes(x, LANES)
    y_shape = _get_output_shape(x.shape, kernel.shape, padding)
    if _uses_winograd(kernel.shape, y_shape):
        kernel = _pad_axes(kernel, LANES // 2, PANEL)
        inputs, outputs = kernel.shape[2:]
        panels = (
            kernel.reshape(9, inputs, -1, PANEL).swapaxes(1, 2).reshape(3, 3, -1, inputs * PANEL)
        )
        vector_count = inputs * outputs // LANES + max(inputs, outputs)
        y = _call_kernel("winograd.convolve", x, panels, y_shape, vector_count)
    else:
        y = _call_kernel("direct.convolve", x, _pad_axes(kernel, PANEL), y_shape)
    return y[..., :batch_size]


def _run_correlation(x: FeatureMaps, y: FeatureMaps, *, padding: int) -> Kernel:
    """The gradient of `vdot(convolve(x, kernel), y)` with respect to the kernel."""
    x, y = _pad_axes(x, LANES), _pad_axes(y, LANES)
    size, _, inputs, outputs = kernel_shape = _get_kernel_shape(x.shape, y.shape, padding)
    if not _uses_winograd(kernel_shape, y.shape):
        shape = size, size, inputs, _round_up(outputs, PANEL)
        return _call_kernel("direct.correlate", x, y, shape)[..., :outputs]
    group_count, row_count = -(-outputs // LANES), _round_up(inputs, PANEL)
    shape = 3, 3, group_count, row_count * LANES
    groups = _call_kernel("winograd.correlate", x, y, shape, (group_count + 1) * row_count + LANES)
    kernel = groups.reshape(3, 3, group_count, row_count, LANES).swapaxes(2, 3)
    return kernel.reshape(3, 3, row_count, -1)[:, :, :inputs, :outputs]


def _convolve_transposed(y: FeatureMaps, kernel: Kernel, padding: int) -> FeatureMaps:
    """The gradient of `vdot(convolve(x, kernel), y)` with respect to `x`."""
    flipped = lax.rev(kernel, (0, 1)).swapaxes(2, 3)
    return _convolve.bind(y, flipped, padding=len(kernel) - 1 - padding)


def _define_primitive(name: str, run: Callable, get_shape: Callable) -> Primitive:
    primitive = Primitive(name)

    def infer_result(a: jax.core.ShapedArray, b: jax.core.ShapedArray, *, padding: int) -> object:
        return a.update(shape=get_shape(a.shape, b.shape, padding), weak_type=False)

    def map_over_axis(arrays: list[Array], axes: list[int | None], *, padding: int) -> tuple:
        pairs = list(zip(arrays, axes, strict=True))

        def bind_slices(index: Array) -> Array:
            slices = [a if axis is None else a.take(index, axis) for a, axis in pairs]
            return primitive.bind(*slices, padding=padding)

        count = next(array.shape[axis] for array, axis in pairs if axis is not None)
        return lax.map(bind_slices, jnp.arange(count)), 0

    primitive.def_impl(jax.jit(run, static_argnames="padding"))
    primitive.def_abstract_eval(infer_result)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    batching.primitive_batchers[primitive] = map_over_axis
    return primitive


# Both are bilinear, and each one's transposes are again these two, so they have derivatives of
# every order, in forward and in reverse mode.
_convolve = _define_primitive("cpu_convolve", _run_convolution, _get_output_shape)
_correlate = _define_primitive("cpu_correlate", _run_correlation, _get_kernel_shape)
ad.defbilinear(
    _convolve,
    lambda dy, _, kernel, padding: _convolve_transposed(dy, kernel, padding),
    lambda dy, x, _, padding: _correlate.bind(x, dy, padding=padding),
)
ad.defbilinear(
    _correlate,
    lambda dkernel, _, y, padding: _convolve_transposed(y, dkernel, padding),
    lambda dkernel, x, _, padding: _convolve.bind(x, dkernel, padding=padding),
)


@jax.custom_jvp
def relu(x: Array) -> Array:
    return _barrier(jnp.maximum(x, 0))


# From the result, so that `x` need not be stored.
relu.defjvps(lambda dx, y, _: jnp.where(y > 0, dx, 0))


def _get_window_pixels(x: FeatureMaps) -> list[FeatureMaps]:
    channels, height, width, batch = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    windows = x.reshape(channels, height // 2, 2, width // 2, 2, batch)
    return [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]


@jax.custom_jvp
def max_pool(x: FeatureMaps) -> FeatureMaps:
    """2x2 at stride 2. In a tie the first pixel gets the gradient, as in `nnx.max_pool`."""
    return functools.reduce(jnp.maximum, _get_window_pixels(x))


@max_pool.defjvp
def _differentiate_max_pool(primals: tuple, tangents: tuple) -> tuple[FeatureMaps, FeatureMaps]:
    """Written so that its transpose, the gradient, pads only the small arrays of an odd size."""
    [x], [dx] = primals, tangents
    y, (a, b, c, _) = max_pool(x), _get_window_pixels(x)
    argmax = jnp.where(a == y, 0, jnp.where(b == y, 1, jnp.where(c == y, 2, 3))).astype(jnp.int8)
    padding = (0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)
    argmax = _barrier(jnp.pad(_barrier(argmax), padding))[:, :, None, :, None]
    is_maximum = argmax == np.arange(4, dtype=np.int8).reshape(1, 1, 2, 1, 2, 1)
    dy = jnp.where(is_maximum, jnp.pad(dx, padding).reshape(is_maximum.shape), 0).sum(axis=(2, 4))
    return y, _barrier(dy)[:, : y.shape[1], : y.shape[2]]
