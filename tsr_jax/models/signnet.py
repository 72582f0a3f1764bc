"""A small residual network on contrast-normalized images. It scales by widths and image size."""

from collections.abc import Sequence

from flax import nnx

from tsr_jax.models import filters, layers
from tsr_jax.models.layers import ConvBlock, Images, Logits


class SignNet(nnx.Module):
    def __init__(
        self, class_count: int, image_size: int, *, widths: Sequence[int], rngs: nnx.Rngs
    ) -> None:
        blocks = []
        for stage, (inputs, width) in enumerate(zip((12, *widths), widths, strict=False)):
            blocks.append(ConvBlock(inputs, width, pool=stage > 0, rngs=rngs))
            blocks.append(ConvBlock(width, width, rngs=rngs))
        self.units = nnx.Sequential(*blocks)
        features = widths[-1] * (image_size >> (len(widths) + 1)) ** 2
        self.head = nnx.Linear(features, class_count, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: Images) -> Logits:
        x = self.units(layers.space_to_depth(filters.normalize_contrast(images), 2))
        return 0.15 * self.head(layers.flatten(layers.max_pool(x)))
