"""A prepared source: its index arrays in memory, and its images in the cache."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from tsr_jax.data import image_cache
from tsr_jax.data.cache_entry import CacheEntry
from tsr_jax.data.manifest import SPLITS

INDEX_FILE, NAMES_FILE = "index.npz", "files.json"
_MAX_LISTED_CLASSES = 6


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Element i of every array belongs to the same image."""

    cache_entry: CacheEntry | None  # None for rendered images.
    name: str
    format_name: str
    is_cropped: bool
    classes: tuple[str, ...]
    class_labels: tuple[str, ...]  # Each class as the source labels it, before any name table.
    labels: np.ndarray  # Indices into `classes`, or NO_CLASS.
    split_ids: np.ndarray  # Indices into SPLITS, as the source assigns them.
    groups: np.ndarray  # A hash that the images of one physical sign share; 0 if unknown.
    hashes: np.ndarray  # Of each encoded image.
    image_info: np.ndarray  # Each image's "width" and "height" before resizing.
    fingerprints: np.ndarray  # See `leaks`.
    clusters: np.ndarray  # Images that share this key must share a split. 0 for test images.

    @property
    def directory(self) -> Path:
        assert self.cache_entry
        return self.cache_entry.directory

    @property
    def summary(self) -> str:
        """How the source was interpreted, in two lines."""
        counts = zip(SPLITS, np.bincount(self.split_ids).tolist(), strict=False)
        splits = ", ".join(f"{count:,} {split}" for split, count in counts if count)
        cropping = "cropped to their boxes" if self.is_cropped else "not cropped"
        names = list(self.classes)
        if len(names) > _MAX_LISTED_CLASSES:
            names[3:-1] = ["..."]
        lines = [f"Read {self.name} as {self.format_name}: {splits} images, {cropping}."]
        if names:
            outlier_count = np.count_nonzero(self.labels < 0)
            outliers = f"; {outlier_count:,} images of no class" if outlier_count else ""
            lines.append(f"{len(self.classes):,} classes: {', '.join(names)}{outliers}.")
        return "\n".join(lines)

    @functools.cached_property
    def files(self) -> list[str]:
        return json.loads((self.directory / NAMES_FILE).read_text())

    def get_indices(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.split_ids == SPLITS.index(split))

    def get_template(self, label: int) -> Image.Image | None:
        """The image that a class is rendered from, if it is."""
        return None

    def load_images(self, image_size: int) -> np.memmap:
        """All images, memory-mapped. The first call for a size decodes them."""
        images = image_cache.load_images(self.directory, len(self.labels), image_size)
        # The array may outlive this object, and NFS invalidates the map of a deleted file.
        images.cache_entry = self.cache_entry  # type: ignore[attr-defined]
        return images

    def iter_original_files(self, indices: Collection[int]) -> Iterator[tuple[int, bytes]]:
        """Yields each of `indices` with its encoded image, in ascending order."""
        from tsr_jax.data import tfds_builder

        sorted_indices = np.array(sorted(set(indices)), int)
        for chunk in tfds_builder.list_chunks(self.directory, sorted_indices, len(self.labels)):
            yield from chunk()  # type: ignore[misc]
