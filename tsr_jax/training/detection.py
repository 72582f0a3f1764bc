"""The detection task: which cells of a crop are at a sign's center, and that sign's box."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from tsr_jax.boxes import MAX_SIGN_SIZE, MIN_SIGN_SIZE
from tsr_jax.models import layers
from tsr_jax.models.center_detector import STRIDE, Cells, get_cell_centers
from tsr_jax.training import augmentation
from tsr_jax.training.distributed import AXIS_NAME, split_step_key
from tsr_jax.training.task import Batch, Metrics, Task

# Left, top, right and bottom edges, padded with rows of zeros.
Boxes = Float[Array, "batch boxes 4"]


def create_task(config: ConfigDict, max_box_count: int) -> Task:
    def compute_metrics(model: nnx.Module, batch: Batch, key: Array, constants: None) -> Metrics:
        images = layers.cast_to_float(batch["image"])
        shared_key, device_key = split_step_key(key)
        samples = augmentation.sample_parameters(shared_key, len(images), AXIS_NAME)
        images = augmentation.apply_effects(images, samples[1:], config.augment)
        images = augmentation.apply_extra_augmentations(images, device_key, config.augment)
        loss, counts = _compute_loss(model(images), batch["boxes"], batch["ignored_boxes"])
        return {"loss": loss, "accuracy": _compute_f1(*jax.lax.psum(counts, AXIS_NAME))}

    def compute_validation_metrics(cells: np.ndarray, targets: Batch) -> Metrics:
        loss, counts = jax.jit(_compute_loss)(cells, targets["boxes"], targets["ignored_boxes"])
        return {"loss": loss, "accuracy": _compute_f1(*counts)}

    image = np.zeros((config.input.size, config.input.size, 3), np.uint8)
    boxes = np.zeros((max_box_count, 4), np.float32)
    return Task(
        class_count=1,
        compute_metrics=compute_metrics,
        compute_outputs=lambda model, images: model(layers.cast_to_float(images)),
        compute_validation_metrics=compute_validation_metrics,
        example={"image": image, "boxes": boxes, "ignored_boxes": boxes},
    )


def _compute_loss(cells: Cells, boxes: Boxes, ignored_boxes: Boxes) -> tuple[Array, Array]:
    """The mean loss of a crop, and the counts of true positive, predicted and positive cells."""
    batch_size, row_count, column_count, _ = cells.shape
    cell_centers = get_cell_centers(row_count, column_count).reshape(1, -1, 1, 2)
    logits, predicted_offsets, predicted_sizes = jnp.split(
        cells.reshape(batch_size, -1, 1, 5), [1, 3], axis=-1
    )
    starts, ends = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    sizes = jnp.maximum(ends - starts, 1)
    offsets = (starts + ends) / 2 - cell_centers

    def is_within(size_fraction: float, min_distance: float) -> Array:
        return (abs(offsets) <= jnp.maximum(size_fraction * sizes, min_distance)).all(axis=-1)

    lengths = sizes.max(axis=-1)
    visible_fractions = (jnp.minimum(ends, row_count * STRIDE) - jnp.maximum(starts, 0)) / sizes
    is_detectable = (lengths >= MIN_SIGN_SIZE) & (lengths <= MAX_SIGN_SIZE)
    is_detectable &= visible_fractions.min(axis=-1) > 0.75
    is_positive = (is_detectable & is_within(0.12, STRIDE / 2)).any(axis=-1)
    # Other cells near a center are ignored, also for a sign that is truncated or slightly too big.
    is_near = is_within(0.3, 1.25 * STRIDE) & (lengths > 1) & (lengths < 1.4 * MAX_SIGN_SIZE)
    ignored_starts, ignored_ends = ignored_boxes[:, None, :, :2], ignored_boxes[:, None, :, 2:]
    is_ignored = ((ignored_starts < cell_centers) & (cell_centers < ignored_ends)).all(axis=-1)
    is_negative = ~(is_near | is_ignored).any(axis=-1)

    logits = logits[:, :, 0, 0]
    positive_loss = is_positive * jax.nn.softplus(-logits)
    # The many easy background cells are down-weighted, as in a focal loss.
    negative_loss = is_negative * jax.nn.sigmoid(logits) * jax.nn.softplus(logits)
    errors = abs(predicted_offsets - offsets) / sizes + abs(jnp.log(predicted_sizes / sizes))
    is_regressed = is_detectable & is_near
    box_loss = (errors.sum(-1) * is_regressed).sum(1) / jnp.maximum(is_regressed.sum(1), 1)
    loss = (positive_loss.sum() + 2 * negative_loss.sum() + 2 * box_loss.sum()) / batch_size

    is_predicted = (logits > 0) & (is_positive | is_negative)
    masks = is_predicted & is_positive, is_predicted, is_positive
    return loss, jnp.stack([mask.sum() for mask in masks])


def _compute_f1(true_positive_count: Array, predicted_count: Array, positive_count: Array) -> Array:
    return 2 * true_positive_count / jnp.maximum(predicted_count + positive_count, 1)
