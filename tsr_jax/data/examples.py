"""The examples that the input pipeline draws from. Importing this needs no TensorFlow."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tsr_jax.data.image_arrays import ImageArrays

Batch = dict[str, np.ndarray]
# (seed, positions) -> a batch with one example for each position in the run's example sequence.
ExampleGenerator = Callable[[int, np.ndarray], Batch]


@dataclasses.dataclass(frozen=True)
class StoredExamples:
    """The subset `indices` of `images`. `targets` has the other batch fields, for all images."""

    images: ImageArrays
    targets: Batch
    indices: np.ndarray

    def load_batch(self, indices: np.ndarray) -> Batch:
        return {"image": self.images[indices]} | {k: v[indices] for k, v in self.targets.items()}
