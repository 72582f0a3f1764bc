"""Augmentations that change the targets: synthetic outliers, mixup and CutMix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tsr_jax import signs
from tsr_jax.models import filters
from tsr_jax.models.layers import Images
from tsr_jax.training.augmentation import get_pixel_grid
from tsr_jax.training.task import Batch

Targets = Float[Array, "batch classes"]


def insert_outliers(batch: Batch, key: Array, probability: float) -> Batch:
    """Replaces some images by a flat color, noise, a smooth texture or their own quadrants."""
    images, size = batch["image"], batch["image"].shape[1]
    noise_key, color_key, parameter_key = jax.random.split(key, 3)
    selector, kind, log_amplitude = jax.random.uniform(parameter_key, (3, len(images), 1, 1, 1))
    color = jax.random.uniform(color_key, (len(images), 1, 1, 3), maxval=255)
    noise = jax.random.uniform(noise_key, images.shape, minval=-1)
    gaussian = filters.create_gaussian_matrix(size, size / 24)
    smooth_noise = size / 8 * filters.apply_separable_filter(gaussian, noise)
    amplitude = 200 * jnp.exp(-3 * log_amplitude)
    outliers = jnp.select(
        [kind < 0.15, kind < 0.4, kind < 0.7],
        [color, color + amplitude * noise, color + amplitude * smooth_noise],
        jnp.roll(images, (size // 2, size // 2), axis=(1, 2)),
    )
    is_outlier = selector < probability
    return {
        "image": (jnp.where(is_outlier, outliers.clip(0, 255), images)),
        "label": jnp.where(is_outlier.ravel(), signs.NO_CLASS, batch["label"]),
    }


def mix_examples(
    images: Images, targets: Targets, key: Array, mixup_alpha: float, cutmix_alpha: float
) -> tuple[Images, Targets]:
    """Mixes each example with its predecessor. The targets mix as the pixels do."""
    shape, size = (len(images), 1, 1, 1), images.shape[1]
    method_key, fraction_key, center_key = jax.random.split(key, 3)
    cutmix_probability = 0.5 if mixup_alpha and cutmix_alpha else float(cutmix_alpha > 0)
    uses_cutmix = jax.random.bernoulli(method_key, cutmix_probability, shape)
    alpha = jnp.where(uses_cutmix, cutmix_alpha, mixup_alpha)
    fraction = jax.random.beta(fraction_key, alpha, alpha, shape)

    y, x = get_pixel_grid(size)
    center_y, center_x = jax.random.uniform(center_key, (2, *shape), minval=-1)
    is_in_box = jnp.maximum(abs(y - center_y), abs(x - center_x)) < jnp.sqrt(fraction)
    pixel_weights = jnp.where(uses_cutmix, is_in_box, fraction)
    images += pixel_weights * (jnp.roll(images, 1, axis=0) - images)
    targets += pixel_weights.mean(axis=(1, 2)) * (jnp.roll(targets, 1, axis=0) - targets)
    return images, targets
