"""What is learned. The trainer and the loop know nothing else about it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array

Batch = dict[str, Any]
Metrics = dict[str, Any]  # Scalars. Every key becomes a CSV column and a TensorBoard tag.


@dataclasses.dataclass(frozen=True)
class Task:
    class_count: int
    # (model, one device's batch, a key that all devices share, constants) -> metrics with "loss".
    compute_metrics: Callable[[nnx.Module, Batch, Array, Any], Metrics]
    compute_outputs: Callable[[nnx.Module, Array], Array]  # From stored images.
    # (outputs, targets) of the whole validation set -> metrics with "loss" and "accuracy".
    compute_validation_metrics: Callable[[np.ndarray, Batch], Metrics]
    example: Batch  # One example, without a batch axis. Only shapes and dtypes are read.
    constants: Any = None  # Arrays that stay on the devices, such as a teacher's weights.
