"""A small, fully convolutional network that locates signs without classifying them."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tsr_jax import runtime
from tsr_jax.models import filters, layers
from tsr_jax.models.layers import ConvBlock, Images

STRIDE = 8  # The size of an output cell, in pixels.
_ANCHOR_SIZE = 32

# For each cell: the logit that a sign's center is near it, that center's x and y offset from the
# cell's center, and the sign's width and height. All are in pixels.
Cells = Float[Array, "batch rows columns 5"]


def get_cell_centers(row_count: int, column_count: int) -> Float[np.ndarray, "rows columns 2"]:
    """x and y, in pixels."""
    return (np.mgrid[:row_count, :column_count][::-1].transpose(1, 2, 0) + 0.5) * STRIDE


class CenterDetector(nnx.Module):
    def __init__(
        self, class_count: int, image_size: int, *, widths: Sequence[int], rngs: nnx.Rngs
    ) -> None:
        stem, fine, coarse = widths
        spatial = functools.partial(ConvBlock, rngs=rngs)
        pointwise = functools.partial(ConvBlock, kernel_size=1, rngs=rngs)
        self.stem = pointwise(3 * 4 * 4, stem)
        self.fine = nnx.Sequential(pointwise(4 * stem, fine), spatial(fine, fine))
        self.coarse = nnx.Sequential(
            pointwise(4 * fine, coarse),
            spatial(coarse, coarse),
            spatial(coarse, coarse),
            pointwise(coarse, 4 * fine),
        )
        self.joined = nnx.Sequential(spatial(fine, fine), pointwise(fine, fine))
        self.output = layers.Conv(fine, 5, (1, 1), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: Images) -> Cells:
        if runtime.uses_stock_ops():
            x = filters.convolve_normalized_blocks(images, self.stem.conv.kernel[...], 4)
            x = nnx.relu(self.stem.norm(x))
        else:
            x = layers.space_to_depth(layers.cast_to_float(images), 4)
            x = self.stem(filters.normalize_block_contrast(x))
        x = self.fine(layers.space_to_depth(x, 2))
        x = x + layers.depth_to_space(self.coarse(layers.space_to_depth(x, 2)), 2)
        y = self.output(self.joined(x)).astype(jnp.float32)
        logits = y[..., :1] - 4  # Few cells contain a sign, so the prior is low.
        offsets, sizes = STRIDE * y[..., 1:3], _ANCHOR_SIZE * jnp.exp(y[..., 3:] / 2)
        return jnp.concatenate([logits, offsets, sizes], axis=-1)
