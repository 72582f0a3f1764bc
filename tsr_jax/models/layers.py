"""Drop-in subclasses of Flax's layers that are faster on a CPU. All arrays are NHWC.

On a CPU each layer transposes to the batch-last layout of `cpu_ops` and back, and XLA cancels
the transposes between two such layers. Elsewhere they are Flax's own layers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.linear import canonicalize_padding
from jaxtyping import Array, Float, Num

from tsr_jax import runtime
from tsr_jax.models import cpu_ops

Images = Num[Array, "batch height width 3"]  # RGB from 0 to 255.
Activations = Float[Array, "batch height width channels"]
FeatureMaps = cpu_ops.FeatureMaps  # The batch-last layout.
Logits = Float[Array, "batch classes"]


def swap_batch_and_channels(x: Array) -> Array:
    """Converts between NHWC and the batch-last layout, in either direction."""
    return x.transpose(3, 1, 2, 0)


def apply_optimization_barrier[T](arrays: T) -> T:
    """Makes XLA write `arrays` to memory, on a CPU.

    Otherwise it fuses a producer into each of its consumers and recomputes it there, often in a
    loop that it cannot vectorize. `runtime.get_compile_options` keeps the barrier in effect.
    """
    return arrays if runtime.is_accelerator() else jax.lax.optimization_barrier(arrays)


def cast_to_float(images: Images) -> Images:
    if images.dtype == jnp.uint8 and runtime.uses_cpu_ops():
        # Moving the batch axis first, and then whole rows, is faster than one transpose.
        moved = images.transpose(1, 2, 3, 0)
        moved = apply_optimization_barrier(moved.ravel()).reshape(moved.shape)
        return swap_batch_and_channels(moved.transpose(2, 0, 1, 3).astype(jnp.float32))
    return images.astype(jnp.float32)


def flatten(x: Activations) -> Float[Array, "batch features"]:
    """Flattens in channel-major order, which needs no copy in the batch-last layout."""
    feature_count = math.prod(x.shape[1:])
    if runtime.uses_cpu_ops():
        return swap_batch_and_channels(x).reshape(feature_count, x.shape[0]).T
    return x.transpose(0, 3, 1, 2).reshape(x.shape[0], feature_count)


def relu(x: Activations) -> Activations:
    """`nnx.relu`, for use before a BatchNorm, where XLA would not cancel the transposes."""
    if runtime.uses_cpu_ops():
        return swap_batch_and_channels(cpu_ops.relu(swap_batch_and_channels(x)))
    return nnx.relu(x)


def max_pool(x: Activations) -> Activations:
    """2x2 at stride 2. An odd last row or column is dropped."""
    if runtime.uses_cpu_ops():
        return swap_batch_and_channels(cpu_ops.max_pool(swap_batch_and_channels(x)))
    if runtime.uses_stock_ops():
        return nnx.max_pool(x, window_shape=(2, 2), strides=(2, 2))
    # Unlike `nnx.max_pool`, this has a gradient that XLA can fuse on an accelerator.
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def space_to_depth(x: Activations, tile: int) -> Activations:
    """Turns each `tile` x `tile` block of pixels into channels."""
    if runtime.uses_cpu_ops():
        x = cpu_ops.space_to_depth(swap_batch_and_channels(x), (tile, tile))
        return swap_batch_and_channels(x)
    batch, height, width, channels = x.shape
    x = apply_optimization_barrier(x)  # A fused transpose would not vectorize its producer.
    x = x.reshape(batch, height // tile, tile, width // tile, tile * channels).swapaxes(2, 3)
    return x.reshape(batch, height // tile, width // tile, tile * tile * channels)


def depth_to_space(x: Activations, tile: int) -> Activations:
    if runtime.uses_cpu_ops():
        x = cpu_ops.depth_to_space(swap_batch_and_channels(x), (tile, tile))
        return swap_batch_and_channels(x)
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height, width, tile, channels // tile).swapaxes(2, 3)
    return x.reshape(batch, height * tile, width * tile, channels // tile**2)


def sample_uniform(key: Array, shape: tuple[int, ...], axis_name: str | None = None) -> Array:
    """Samples for a batch of `shape[0]` that do not depend on the size of the axis `axis_name`."""
    device_count = jax.lax.axis_size(axis_name) if axis_name else 1
    samples = jax.random.uniform(key, (*shape[1:], shape[0] * device_count))
    if axis_name:
        start = shape[0] * jax.lax.axis_index(axis_name)
        samples = jax.lax.dynamic_slice_in_dim(samples, start, shape[0], axis=-1)
    return jnp.moveaxis(apply_optimization_barrier(samples), -1, 0)


class Conv(nnx.Conv):
    """Uses the CPU kernels for square, dense kernels at stride 1, and `nnx.Conv` for the rest."""

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        is_square = self.kernel_size == (self.kernel_size[0],) * 2
        padding = self._get_padding() if runtime.uses_cpu_ops() and is_square else None
        if padding is None or not self._has_cpu_kernel(inputs, padding):
            return super().__call__(inputs, out_sharding)
        x, kernel = map(self._round_operand, (swap_batch_and_channels(inputs), self.kernel[...]))
        y = cpu_ops.convolve(x, kernel, padding)
        if self.bias is not None:
            y += self.bias[...][:, None, None, None]
        return swap_batch_and_channels(y)

    def _get_padding(self) -> int | None:
        """The number of zeros on each side, or None if that does not describe the padding."""
        size, padding = self.kernel_size[0], canonicalize_padding(self.padding, 2)
        if isinstance(padding, str):
            return {"VALID": 0, "SAME": size // 2 if size % 2 else None}.get(padding)
        widths = {width for pair in padding for width in pair}
        return widths.pop() if len(widths) == 1 else None

    def _has_cpu_kernel(self, inputs: Array, padding: int) -> bool:
        size, _, input_count, _ = self.kernel.shape
        steps = self.strides, self.input_dilation, self.kernel_dilation, self.feature_group_count
        return (
            inputs.shape[3:] == (input_count,)
            and len(inputs) >= cpu_ops.MIN_BATCH_SIZE
            and min(inputs.shape[1:3]) + 2 * padding >= size
            and jnp.result_type(self.dtype or inputs, self.kernel[...], "f4") == jnp.float32
            and all(step in (None, 1, (1, 1)) for step in steps)
            and self.mask is None
        )

    def _round_operand(self, x: Array) -> Array:
        """The kernels compute in float32, so a narrower `dtype` only rounds their operands."""
        x, info = x.astype(jnp.float32), jnp.finfo(self.dtype or jnp.float32)
        return x if info.bits == 32 else jax.lax.reduce_precision(x, info.nexp, info.nmant)


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm` with a default momentum of 0.9, which suits short runs."""

    def __init__(self, num_features: int, *, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(num_features, momentum=momentum, **options)

    def __call__(self, x: Array, *args: Any, pool: bool = False, **kwargs: Any) -> Array:
        """With `pool`, returns `max_pool(self(x))`, and normalizes a quarter of the values."""
        is_supported = x.ndim == 4 and self.axis in (-1, 3) and self.use_scale and self.use_bias
        if not (runtime.uses_cpu_ops() and is_supported) or args or kwargs:
            y = super().__call__(x, *args, **kwargs)
            return max_pool(y) if pool else y
        assert self.scale is not None and self.bias is not None
        x = swap_batch_and_channels(x)
        mean, variance = self.mean[...], self.var[...]
        if not self.use_running_average:
            mean, variance = self._update_statistics(x.reshape(len(x), -1).astype(jnp.float32))
        # One multiply-add, so that the gradient needs no centered copy of `x`.
        gain = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        gain, shift = apply_optimization_barrier((gain, self.bias[...] - mean * gain))
        gain, shift = gain[:, None, None, None], shift[:, None, None, None]
        if pool:
            sign = jnp.where(gain < 0, -1.0, 1.0)
            x, gain = cpu_ops.max_pool(x * sign), gain * sign
        return swap_batch_and_channels(x * gain + shift)

    def _update_statistics(self, x: Float[Array, "channels values"]) -> tuple[Array, Array]:
        moments = jnp.stack([x.mean(1), (x * x).mean(1)])
        if self.axis_name:
            groups = self.axis_index_groups
            moments = jax.lax.pmean(moments, self.axis_name, axis_index_groups=groups)
        mean, variance = moments[0], jnp.maximum(moments[1] - moments[0] ** 2, 0)
        for average, value in [(self.mean, mean), (self.var, variance)]:
            average[...] += (1 - self.momentum) * (jax.lax.stop_gradient(value) - average[...])
        return mean, variance


class Dropout(nnx.Dropout):
    """`nnx.Dropout` whose mask does not depend on how many devices share the batch."""

    def __init__(self, rate: float, **options: Any) -> None:
        super().__init__(rate, **options)
        self.axis_name: str | None = None

    def __call__(self, inputs: Array, **kwargs: Any) -> Array:
        if self.deterministic or self.rate in (0, 1) or self.broadcast_dims or kwargs:
            return super().__call__(inputs, **kwargs)
        samples = sample_uniform(self.rngs(), inputs.shape, self.axis_name)
        return jnp.where(samples < self.rate, 0, inputs / (1 - self.rate))


class ConvBlock(nnx.Module):
    """Convolution, optional max pooling, BatchNorm and ReLU. Residual if the shape is kept."""

    def __init__(
        self, inputs: int, outputs: int, *, kernel_size: int = 3, pool: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.conv = Conv(inputs, outputs, (kernel_size, kernel_size), use_bias=False, rngs=rngs)
        self.norm = BatchNorm(outputs, rngs=rngs)
        self.pool = pool

    def __call__(self, x: Activations) -> Activations:
        y = self.conv(x)
        y = nnx.relu(self.norm(max_pool(y) if self.pool else y))
        return x + y if x.shape == y.shape else y
