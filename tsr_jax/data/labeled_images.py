"""One split of any source as NumPy arrays."""

import dataclasses
import operator
from pathlib import Path
from typing import Any

import numpy as np

from tsr_jax import config
from tsr_jax.config_validation import validate_config
from tsr_jax.data import cache, splits
from tsr_jax.data.dataset import Dataset
from tsr_jax.errors import UserError

DEFAULT_IMAGE_SIZE = 48
_DATA_OPTIONS = ("classes", "validation", "keep", "fold", "url", "checksums")


@dataclasses.dataclass(frozen=True)
class LabeledImages:
    images: np.ndarray = dataclasses.field(repr=False)  # uint8 (count, size, size, 3).
    labels: np.ndarray  # Indices into `classes`; -1 for an image of no class.
    classes: tuple[str, ...]
    files: list[str] = dataclasses.field(repr=False)  # Relative to the source.

    def __len__(self) -> int:
        return len(self.labels)


def load_dataset(
    source: str | Path,
    split: str = "train",
    image_size: int = DEFAULT_IMAGE_SIZE,
    **data_options: Any,
) -> LabeledImages:
    """Loads "train", "validation" or "test", split and resized as for training.

    `data_options` are keys of `config.data`, such as `validation=0` or `fold=1`.
    """
    dataset, split_indices = open_splits(source, image_size, data_options)
    if not len(indices := split_indices.get(split, ())):
        available = ", ".join(name for name, members in split_indices.items() if len(members))
        raise UserError(f"{source} has no images in split {split!r}. Its splits: {available}.")
    return LabeledImages(
        np.asarray(dataset.load_images(image_size))[indices],
        dataset.labels[indices],
        dataset.classes,
        [dataset.files[index] for index in indices],
    )


def open_splits(
    source: str | Path, image_size: int, data_options: dict[str, Any]
) -> tuple[Dataset, dict[str, np.ndarray]]:
    if unknown_keys := sorted(set(data_options) - set(_DATA_OPTIONS)):
        raise TypeError(f"Unknown option {unknown_keys[0]}; expected one of {_DATA_OPTIONS}.")
    settings = config.base()
    settings.input.stored = operator.index(image_size)
    options = {"source": source} | data_options
    settings.data.update({k: str(v) if isinstance(v, Path) else v for k, v in options.items()})
    validate_config(settings)
    dataset = cache.open_dataset(settings.data, settings.input.stored)
    split = splits.split_dataset(dataset, settings.data)
    return dataset, {"train": split.train, "validation": split.validation, "test": split.test}
