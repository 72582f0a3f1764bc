"""Three blocks of convolution, ReLU, BatchNorm and pooling, then two dense layers."""

from collections.abc import Sequence

from flax import nnx

from tsr_jax.models import layers
from tsr_jax.models.layers import Activations, Images, Logits


class Block(nnx.Module):
    def __init__(self, inputs: int, width: int, conv_count: int, *, rngs: nnx.Rngs) -> None:
        input_widths = [inputs] + [width] * (conv_count - 1)
        self.convs = nnx.List([layers.Conv(n, width, (3, 3), rngs=rngs) for n in input_widths])
        self.norms = nnx.List([layers.BatchNorm(width, rngs=rngs) for _ in input_widths])

    def __call__(self, x: Activations) -> Activations:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(layers.relu(conv(x)), pool=norm is self.norms[-1])
        return x


class CNN(nnx.Module):
    def __init__(
        self,
        class_count: int,
        image_size: int,
        *,
        convs: Sequence[int],
        dense: int,
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        block_shapes = zip((3, 32, 64), (32, 64, 128), convs, strict=True)
        self.blocks = nnx.Sequential(*(Block(*shape, rngs=rngs) for shape in block_shapes))
        self.dense = nnx.Linear(128 * (image_size // 8) ** 2, dense, rngs=rngs)
        self.dropout = layers.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(dense, class_count, rngs=rngs)

    def __call__(self, images: Images) -> Logits:
        x = layers.flatten(self.blocks(images / 255))
        return self.head(self.dropout(nnx.relu(self.dense(x))))
