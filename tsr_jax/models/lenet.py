"""LeNet-5 for 32x32 color images."""

from typing import Any

from flax import nnx

from tsr_jax.models import layers
from tsr_jax.models.layers import Images, Logits


class LeNet(nnx.Module):
    def __init__(self, class_count: int, image_size: int, *, rngs: nnx.Rngs) -> None:
        options: Any = {"kernel_init": nnx.initializers.truncated_normal(0.1), "rngs": rngs}
        feature_size = ((image_size - 4) // 2 - 4) // 2
        self.conv1 = layers.Conv(3, 6, (5, 5), padding="VALID", **options)
        self.conv2 = layers.Conv(6, 16, (5, 5), padding="VALID", **options)
        self.dense1 = nnx.Linear(16 * feature_size**2, 120, **options)
        self.dense2 = nnx.Linear(120, 84, **options)
        self.head = nnx.Linear(84, class_count, **options)

    def __call__(self, images: Images) -> Logits:
        x = images / 255 * 0.8 + 0.1
        # ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the values.
        x = nnx.relu(layers.max_pool(self.conv1(x)))
        x = nnx.relu(layers.max_pool(self.conv2(x)))
        x = nnx.relu(self.dense1(layers.flatten(x)))
        x = nnx.relu(self.dense2(x))
        return self.head(x)
