"""An image pyramid, and anti-aliased crops from it. Arrays may be NumPy's or traced."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Num

from tsr_jax import boxes
from tsr_jax.inference.selection import Array

FACTOR = 3

Pixels = Num[Array, "height width 3"]  # RGB from 0 to 255, as uint8 or float32.


class Patches(NamedTuple):
    """Squares of pixels, each with the region in it that is to be resampled."""

    pixels: Num[Array, "patches columns rows 3"]  # Transposed, which saves a copy in resampling.
    edges: Float[Array, "patches 4"]


class Pyramid:
    def __init__(self, frame: Pixels, level_count: int) -> None:
        xp = frame.__array_namespace__()
        self.levels = [frame]
        while len(self.levels) < level_count:
            self.levels.append(_reduce_level(self.levels[-1]))
        # With all levels in one array, one gather serves regions of any size.
        self._pixels = xp.concatenate([level.reshape(-1, 3) for level in self.levels])
        heights, widths, _ = np.transpose([level.shape for level in self.levels])
        offsets = np.cumsum(heights * widths) - heights * widths
        self._layout = np.stack([offsets, heights, widths], axis=1).astype(np.int32)

    def extract_patches(self, edges: Float[Array, "regions 4"], patch_size: int) -> Patches:
        """Takes each region from the finest level at which it fits, with the border repeated."""
        xp = edges.__array_namespace__()
        scales = FACTOR ** np.arange(len(self.levels), dtype=np.float32)
        lengths = boxes.compute_sizes(edges).max(axis=1, keepdims=True)
        levels = (lengths > (patch_size - 1) * scales[None, :-1]).astype(np.int32).sum(axis=1)
        edges = edges / xp.take(scales, levels, mode="clip")[:, None]
        corners = xp.floor(edges[:, :2])
        layout = xp.take(self._layout, levels, axis=0, mode="clip")
        offsets, heights, widths = layout[:, :1], layout[:, 1:2], layout[:, 2:]
        starts, steps = corners.astype(np.int32), np.arange(patch_size, dtype=np.int32)[None]
        columns = (starts[:, :1] + steps).clip(0, widths - 1)
        rows = (starts[:, 1:] + steps).clip(0, heights - 1)
        indices = columns[:, :, None] + (offsets + rows * widths)[:, None, :]
        pixels = xp.take(self._pixels, indices, axis=0, mode="clip")
        return Patches(pixels, edges - xp.concatenate([corners, corners], axis=1))


def compute_bilinear_weights(distances: Array) -> Array:
    return (1 - distances).clip(min=0)


def compute_bicubic_weights(distances: Array) -> Array:
    x = distances.clip(max=2)
    return jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) * (x - 2))


def resample_patches(
    patches: Patches, size: int, kernel: Callable[[Array], Array]
) -> Float[Array, "patches size size 3"]:
    """Resizes each region as Pillow does, since the networks are trained on its results."""
    count, patch_size = patches.pixels.shape[:2]
    starts, ends = patches.edges[:, :2, None, None], patches.edges[:, 2:, None, None]
    steps = (ends - starts) / size
    sources = np.arange(patch_size, dtype=np.float32).reshape(1, 1, 1, -1) + 0.5
    targets = starts + steps * (np.arange(size, dtype=np.float32).reshape(1, 1, -1, 1) + 0.5)
    # Widening the kernel for a step above 1 is the anti-aliasing.
    weights = kernel(abs(sources - targets.clip(max=patch_size)) / steps.clip(min=1))
    weights = jnp.where(sources < ends + 0.5, weights, 0)
    weights *= 1 / weights.sum(axis=3, keepdims=True)
    x = weights[:, 0] @ patches.pixels.astype(jnp.float32).reshape(count, patch_size, -1)
    x = x.clip(0, 255).reshape(count, size, patch_size, 3).swapaxes(1, 2)
    x = weights[:, 1] @ x.reshape(count, patch_size, -1)
    return x.clip(0, 255).reshape(count, size, size, 3)


def _reduce_level(level: Pixels) -> Pixels:
    """The rounded mean of each block of 3x3 pixels."""
    xp, (height, width, _) = level.__array_namespace__(), level.shape
    x = xp.pad(level, ((0, -height % 3), (0, -width % 3), (0, 0)), "edge")
    x = x[::3].astype(xp.promote_types(level.dtype, np.uint16)) + x[1::3] + x[2::3]
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]  # Contiguous sums are faster than strided ones.
    x = xp.take(x, np.arange(0, width, 3), axis=1, mode="clip")
    return xp.round(x * np.float32(1 / 9)).astype(level.dtype)
