"""What a researcher writes outside the package, from stock Flax and Optax only."""

import jax
import optax
from flax import nnx


class StockNet(nnx.Module):
    def __init__(self, class_count, image_size, *, rngs, width=8):
        self.stem = nnx.Conv(3, width, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.depthwise = nnx.Conv(width, width, (3, 3), 2, feature_group_count=width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, dropout_rate=0.1, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.classifier = nnx.Linear(width * (image_size // 4) ** 2, class_count, rngs=rngs)
        self.logit_scale = nnx.Param(jax.numpy.ones(()))

    def __call__(self, images):
        x = self.depthwise(nnx.relu(self.norm(self.stem(images / 255))))
        tokens = x.reshape(x.shape[0], x.shape[1] * x.shape[2], x.shape[3])
        tokens += self.attention(tokens)
        features = tokens.reshape(x.shape[0], tokens.shape[1] * tokens.shape[2])
        return self.logit_scale[...] * self.classifier(self.dropout(features))


class LinearNet(nnx.Module):
    def __init__(self, class_count, image_size, *, rngs):
        self.head = nnx.Linear(3 * image_size**2, class_count, rngs=rngs)

    def __call__(self, images):
        return self.head(images.reshape(len(images), -1) / 255 - 0.5)


def compute_scaled_loss(logits, targets, scale=1.0):
    return scale * optax.softmax_cross_entropy(logits, targets)


def compute_mean_loss(logits, targets):
    return compute_scaled_loss(logits, targets).mean()


def add_noise(images, key, stddev=1.0):
    return images + stddev * jax.random.normal(key, images.shape)
