"""Traffic-sign recognition on JAX and Flax.

import tsr_jax
tsr_jax.load().predict(["stop.jpg"])
"""

from pathlib import Path
from typing import TYPE_CHECKING

from tsr_jax.errors import UserError

if TYPE_CHECKING:  # These are imported on first use, so that `import tsr_jax` does not import JAX.
    from tsr_jax.data.labeled_images import load_dataset
    from tsr_jax.inference.predictor import Predictor

__version__ = "0.2.0"
__all__ = ["UserError", "load", "load_dataset"]


def load(model: str | Path | None = None, detector: str | Path | None = None) -> "Predictor":
    """Each argument is a run directory or a model file, and defaults to the shipped model."""
    from tsr_jax.inference.predictor import Predictor

    return Predictor(model, detector)


def __getattr__(name: str) -> object:
    if name != "load_dataset":
        raise AttributeError(f"module 'tsr_jax' has no attribute {name!r}")
    from tsr_jax.data.labeled_images import load_dataset

    return load_dataset
