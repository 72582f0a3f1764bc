"""Knowledge distillation (Hinton et al., 2015) from a stored model."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from tsr_jax import signs
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.models import filters, network
from tsr_jax.models.layers import Images, Logits


def create_loss(teacher: ModelFile, classes: tuple[str, ...], train: ConfigDict) -> Callable:
    """Returns a function that mixes the distillation term into each example's loss."""
    class_indices = np.array(signs.match_classes(classes, teacher.classes))
    if (class_indices < 0).any():
        raise UserError(
            f"The teacher {train.teacher} lacks {(class_indices < 0).sum()} of the classes, such "
            f"as {classes[class_indices.argmin()]!r}. Classes are matched by name."
        )
    weight, temperature = train.distillation_weight, train.distillation_temperature

    def add_distillation(losses: Array, logits: Logits, images: Images, weights: dict) -> Array:
        # The teacher sees the student's augmented input, resampled to its own input size.
        images = filters.crop_center(images, teacher.config["input"]["size"], 1)
        teacher_logits = network.load_module(teacher, weights)(images)[:, class_indices]
        divergence = optax.losses.kl_divergence_with_log_targets(
            jax.nn.log_softmax(logits / temperature),
            jax.nn.log_softmax(teacher_logits / temperature),
        )
        return (1 - weight) * losses + weight * temperature**2 * divergence

    return add_distillation
