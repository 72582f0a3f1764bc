"""The classification task: augmentation, loss and metrics."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array
from ml_collections import ConfigDict

from tsr_jax import calibration, imports, signs
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.models import network
from tsr_jax.models.layers import Images
from tsr_jax.training import augmentation, distillation, mixing
from tsr_jax.training.distributed import AXIS_NAME, split_step_key
from tsr_jax.training.task import Batch, Metrics, Task


def create_task(
    config: ConfigDict, classes: tuple[str, ...], teacher: ModelFile | None = None
) -> Task:
    loss_function = imports.import_callable(config.train.loss, "config.train.loss")
    add_distillation = teacher and distillation.create_loss(teacher, classes, config.train)

    def compute_metrics(model: nnx.Module, batch: Batch, key: Array, constants: Any) -> Metrics:
        with jax.named_scope("augmentation"):
            images, targets, is_outlier = _prepare_batch(batch, key, config, classes)
        logits = model(images).astype(jnp.float32)
        _require_shape(logits, targets.shape, config.model.name)
        losses = loss_function(logits, targets, **config.train.loss_options)
        _require_shape(losses, targets.shape[:1], config.train.loss)
        if add_distillation:
            losses = add_distillation(losses, logits, images, constants)
        is_correct = (logits.argmax(axis=-1) == targets.argmax(axis=-1)) & ~is_outlier
        return {
            "loss": losses.mean(),
            "accuracy": is_correct.sum() / jnp.maximum(1, (~is_outlier).sum()),
        }

    image = np.zeros((config.input.stored, config.input.stored, 3), np.uint8)
    return Task(
        class_count=len(classes),
        compute_metrics=compute_metrics,
        compute_outputs=functools.partial(network.compute_logits, input_config=config.input),
        compute_validation_metrics=_compute_validation_metrics,
        example={"image": image, "label": np.int32(0)},
        constants=teacher.weights if teacher else None,
    )


def _compute_validation_metrics(logits: np.ndarray, targets: Batch) -> Metrics:
    is_scored = targets["label"] != signs.NO_CLASS
    logits, labels = logits[is_scored], targets["label"][is_scored]
    return {
        "loss": calibration.compute_log_loss(logits, labels),
        "accuracy": (logits.argmax(axis=1) == labels).mean(),
    }


def _prepare_batch(
    batch: Batch, key: Array, config: ConfigDict, classes: tuple[str, ...]
) -> tuple[Images, mixing.Targets, Array]:
    """Returns the augmented images, their target probabilities, and which are outliers."""
    augment = config.augment
    shared_key, device_key = split_step_key(key)
    outlier_key, extra_key, mixing_key = jax.random.split(device_key, 3)
    batch = augmentation.augment_batch(batch, shared_key, config, classes, AXIS_NAME)
    if augment.outliers:
        batch = mixing.insert_outliers(batch, outlier_key, augment.outliers)
    images = augmentation.apply_extra_augmentations(batch["image"], extra_key, augment)

    is_outlier = batch["label"] == signs.NO_CLASS
    targets = jax.nn.one_hot(batch["label"], len(classes))
    targets = optax.smooth_labels(targets, config.train.label_smoothing)
    targets = jnp.where(is_outlier[:, None], 1 / len(classes), targets)
    if augment.mixup or augment.cutmix:
        images, targets = mixing.mix_examples(
            images, targets, mixing_key, augment.mixup, augment.cutmix
        )
    return images, targets, is_outlier


def _require_shape(array: Array, expected_shape: tuple[int, ...], producer: str) -> None:
    """Broadcasting would hide a wrong shape."""
    if array.shape != expected_shape:
        raise UserError(
            f"{producer} returned shape {array.shape} for a batch of {expected_shape[0]}; "
            f"expected {expected_shape}."
        )
