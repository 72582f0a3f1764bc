"""The examples that are rendered from `data.templates`, as a Dataset."""

import dataclasses
import functools
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from tsr_jax import files, images, signs
from tsr_jax.data import leaks, manifest
from tsr_jax.data.dataset import Dataset
from tsr_jax.data.readers.templates import Template, read_templates
from tsr_jax.data.synthetic import outliers, renderer
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

_OUTLIER_FRACTION = 0.15  # Relative to the examples of all classes.
_EXAMPLES_PER_OUTLIER_TEMPLATE, _MAX_OUTLIER_TEMPLATE_COUNT = 4, 2500
_SPEED_LIMIT_SERIES, _VARIANT_COUNT = "274", 20
_VALIDATION_COUNT, _MAX_VALIDATION_COUNT_PER_CLASS = 4000, 100


@dataclasses.dataclass(frozen=True)
class RenderedDataset(Dataset):
    """Its images are rendered on first use, into a temporary file. Validation ignores the seed."""

    templates: list[Template]
    framing: tuple[float, float]
    seed: int
    _images: dict[int, np.memmap] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def files(self) -> list[str]:
        names = [*(template.file for template in self.templates), "outlier"]
        return [f"{names[label]} rendered {i}" for i, label in enumerate(self.labels.tolist())]

    def get_template(self, label: int) -> Image.Image:
        return self.templates[label].image

    def load_images(self, image_size: int) -> np.memmap:
        if image_size not in self._images:
            pixels = _allocate_images(len(self.labels), image_size)
            for split, seed in [("train", [0, self.seed]), ("validation", [1])]:
                if len(indices := self.get_indices(split)):
                    rng, start = np.random.default_rng(seed), indices[0]
                    for batch in self._iter_batches(self.labels[indices], image_size, rng):
                        pixels[start : (start := start + len(batch))] = batch
            self._images[image_size] = pixels
        return self._images[image_size]

    def iter_original_files(self, indices: Collection[int]) -> Iterator[tuple[int, bytes]]:
        pixels = self._images[max(self._images)]
        return ((i, images.encode_image(Image.fromarray(pixels[i]))) for i in sorted(set(indices)))

    def _iter_batches(
        self, labels: np.ndarray, image_size: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        sign_images = [template.image for template in self.templates]
        is_german = any(template.code for template in self.templates)
        count = int((labels < 0).sum()) // _EXAMPLES_PER_OUTLIER_TEMPLATE
        count = min(count + 1, _MAX_OUTLIER_TEMPLATE_COUNT)
        drawn = [outliers.draw_outlier(sign_images, is_german, rng) for _ in range(count)]
        indices = np.where(labels < 0, len(sign_images) + np.arange(len(labels)) % count, labels)
        # Foreign limits are outliers. Their typeface alone must not predict that.
        for label, template in enumerate(self.templates):
            series, _, speed = (template.code or "").partition("-")
            if series == _SPEED_LIMIT_SERIES:
                rows = np.flatnonzero((labels == label) & (rng.random(len(labels)) < 0.4))
                start = len(sign_images) + len(drawn)
                indices[rows] = start + rng.integers(_VARIANT_COUNT, size=len(rows))
                drawn += [outliers.draw_speed_limit(speed, rng) for _ in range(_VARIANT_COUNT)]
        return renderer.iter_rendered_batches(
            sign_images + drawn, indices, image_size, self.framing, rng
        )


def open_rendered_dataset(
    data_config: ConfigDict,
    seed: int,
    splits: Collection[str] = ("train", "validation"),
    *,
    beside_gtsrb: bool = False,
) -> RenderedDataset:
    templates = read_templates(data_config.templates, beside_gtsrb=beside_gtsrb)
    class_count = len(templates)
    counts = {
        "train": data_config.rendered,
        "validation": min(_MAX_VALIDATION_COUNT_PER_CLASS, -(-_VALIDATION_COUNT // class_count)),
    }
    counts = {name: count for name, count in counts.items() if name in splits}
    split_labels = [
        np.repeat(
            np.r_[:class_count, signs.NO_CLASS],
            [count] * class_count + [round(_OUTLIER_FRACTION * count * class_count)],
        )
        for count in counts.values()
    ]
    labels = np.concatenate(split_labels).astype(np.int32)
    split_ids = [manifest.SPLITS.index(name) for name in counts]
    # An example's hash is that of its template and its position, so a digest follows the templates.
    template_hashes = [manifest.compute_int_hash(t.image.tobytes()) for t in templates]
    positions = np.concatenate([np.arange(len(x), dtype=np.uint64) for x in split_labels])
    hashes = np.array([*template_hashes, 0], np.uint64)[labels] ^ positions
    dataset = RenderedDataset(
        cache_entry=None,
        name=f"Renderings of {class_count:,} templates",
        format_name="templates",
        is_cropped=False,
        classes=tuple(template.name for template in templates),
        class_labels=tuple(template.label for template in templates),
        labels=labels,
        split_ids=np.repeat(split_ids, list(map(len, split_labels))).astype(np.int8),
        groups=np.zeros(len(labels), np.uint64),
        hashes=hashes,
        image_info=np.zeros(len(labels), [("width", np.int32), ("height", np.int32)]),
        fingerprints=np.zeros((0, leaks.FINGERPRINT_BYTES), np.uint8),
        clusters=np.arange(len(labels), dtype=np.uint64),
        templates=templates,
        framing=tuple(data_config.framing),
        seed=seed,
    )
    if code_count := sum(template.code is not None for template in templates):
        log.info("Named %d templates by their German catalogue numbers.", code_count)
    return dataset


def _allocate_images(count: int, image_size: int) -> np.memmap:
    """File-backed, so that the system can page it out."""
    directory, shape = files.get_cache_directory("rendered"), (count, image_size, image_size, 3)
    directory.mkdir(parents=True, exist_ok=True)
    if (byte_count := count * image_size**2 * 3) > shutil.disk_usage(directory).free:
        raise UserError(
            f"{count:,} rendered images need {byte_count / 1e9:,.1f} GB, more than is free in "
            f"{directory}. Lower config.data.rendered."
        )
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)
