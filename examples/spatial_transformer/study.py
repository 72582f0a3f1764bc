"""A spatial transformer in front of a small CNN, and a focal loss. It uses stock Flax only."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


class ConvStack(nnx.Module):
    """Strided convolutions with BatchNorm, flattened to a feature vector."""

    def __init__(self, widths, image_size, *, rngs):
        layers = []
        for inputs, width in zip((3, *widths), widths, strict=False):
            layers.append(nnx.Conv(inputs, width, (3, 3), strides=2, use_bias=False, rngs=rngs))
            layers += [nnx.BatchNorm(width, momentum=0.9, rngs=rngs), nnx.relu]
        self.layers = nnx.Sequential(*layers)
        self.feature_count = widths[-1] * (image_size >> len(widths)) ** 2

    def __call__(self, x):
        return self.layers(x).reshape(x.shape[0], self.feature_count)


class SpatialTransformer(nnx.Module):
    """Predicts an affine transform for each image, and resamples it (Jaderberg et al., 2015)."""

    def __init__(self, image_size, *, rngs):
        self.localizer = ConvStack((8, 16, 16), image_size, rngs=rngs)
        zeros = nnx.initializers.zeros  # It starts as the identity.
        self.regressor = nnx.Linear(self.localizer.feature_count, 6, kernel_init=zeros, rngs=rngs)

    def __call__(self, x):
        size = x.shape[1]
        offsets = 0.05 * self.regressor(self.localizer(x)).reshape(-1, 2, 3)
        grid = np.stack([*np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j], np.ones((size, size))])
        points = jnp.einsum("nij,jyx->niyx", np.eye(2, 3)[None] + offsets, grid)

        def resample_channel(channel, coordinates):
            return jax.scipy.ndimage.map_coordinates(channel, list(coordinates), 1, "nearest")

        resample_images = jax.vmap(jax.vmap(resample_channel, (2, None), 2))
        return resample_images(x, (points + 1) / 2 * (size - 1))


class Classifier(nnx.Module):
    def __init__(self, class_count, image_size, *, rngs, transformer):
        self.transformer = SpatialTransformer(image_size, rngs=rngs) if transformer else None
        self.features = ConvStack((24, 48), image_size, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(self.features.feature_count, class_count, rngs=rngs)

    def __call__(self, images):
        x = jax.nn.standardize(images, axis=(1, 2, 3), epsilon=1.0)
        x = self.transformer(x) if self.transformer else x
        return self.head(self.dropout(self.features(x)))


def compute_focal_loss(logits, targets, gamma):
    """Down-weights easy examples (Lin et al., 2017)."""
    log_probabilities = jax.nn.log_softmax(logits)
    weights = jnp.maximum(1 - jnp.exp(log_probabilities), 1e-6) ** gamma
    return -(targets * weights * log_probabilities).sum(axis=-1)
