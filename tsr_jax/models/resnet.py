"""ResNet-18 (He et al., 2016), with the layer names and the input normalization of timm."""

import numpy as np
from flax import nnx

from tsr_jax.models import layers
from tsr_jax.models.layers import Activations, Images, Logits

_IMAGENET_MEAN = 255 * np.array([[[[0.485, 0.456, 0.406]]]], np.float32)
_IMAGENET_STD = 255 * np.array([[[[0.229, 0.224, 0.225]]]], np.float32)


def _create_conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # With a stride, "SAME" pads asymmetrically, and PyTorch does not.
    padding = "SAME" if stride == 1 else size // 2
    return layers.Conv(
        inputs, outputs, (size, size), stride, padding=padding, use_bias=False, rngs=rngs
    )


class BasicBlock(nnx.Module):
    def __init__(self, inputs: int, width: int, *, rngs: nnx.Rngs) -> None:
        stride = width // inputs
        self.conv1 = _create_conv(inputs, width, 3, stride, rngs)
        self.bn1 = layers.BatchNorm(width, rngs=rngs)
        self.conv2 = _create_conv(width, width, 3, 1, rngs)
        self.bn2 = layers.BatchNorm(width, rngs=rngs)
        self.downsample = nnx.List[nnx.Module]()
        if stride > 1:
            self.downsample.append(_create_conv(inputs, width, 1, stride, rngs))
            self.downsample.append(layers.BatchNorm(width, rngs=rngs))

    def __call__(self, x: Activations) -> Activations:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, class_count: int, image_size: int, *, rngs: nnx.Rngs) -> None:
        self.conv1 = _create_conv(3, 64, 7, 2, rngs)
        self.bn1 = layers.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List([BasicBlock(inputs, width, rngs=rngs), BasicBlock(width, width, rngs=rngs)])
            for inputs, width in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nnx.Linear(512, class_count, rngs=rngs)

    def __call__(self, images: Images) -> Logits:
        x = nnx.relu(self.bn1(self.conv1((images - _IMAGENET_MEAN) / _IMAGENET_STD)))
        x = nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))
