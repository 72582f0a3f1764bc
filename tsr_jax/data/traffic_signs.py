"""The registered TFDS builder "traffic_signs": any source, decoded, with training's splits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from PIL import Image

from tsr_jax import files, images
from tsr_jax.data import splits
from tsr_jax.data.labeled_images import DEFAULT_IMAGE_SIZE, open_splits
from tsr_jax.data.tfds_builder import LocalBuilder


class TrafficSigns(LocalBuilder, tfds.core.GeneratorBasedBuilder):
    """Takes the arguments of `tsr_jax.load_dataset`, except `split`."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self,
        *,
        source: str | Path = "gtsrb",
        image_size: int = DEFAULT_IMAGE_SIZE,
        data_dir: str | Path | None = None,
        file_format: str | None = None,
        **data_options: Any,
    ) -> None:
        # TFDS keeps every builder alive, so the cache entry stays locked until the process ends.
        self._dataset, self._splits = open_splits(source, image_size, data_options)
        self._image_size = image_size
        # TFDS reuses any records that it finds in its directory, so the name covers every input.
        digests = {s: splits.compute_digest(self._dataset, i) for s, i in self._splits.items()}
        key = self._dataset.directory.name, digests, self._dataset.classes, image_size, file_format
        name = f"tfds-{files.compute_hex_hash(ascii(key).encode())}"
        directory = Path(data_dir or self._dataset.directory).expanduser() / name
        super().__init__(data_dir=directory, file_format=file_format)
        self._original_state = data_options | {  # Unpickling passes this to __init__.
            "source": source,
            "image_size": image_size,
            "data_dir": data_dir,
            "file_format": file_format,
        }

    def download_and_prepare(self, **options: Any) -> None:
        os.makedirs(self.data_dir_root, exist_ok=True)
        with FileLock(self.data_dir_root / "lock"):
            super().download_and_prepare(**options)
        if not self.info.splits:  # Another process wrote the records after __init__ looked.
            self.info.read_from_directory(self.data_dir)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(self._image_size, self._image_size, 3)),
            "label": tfds.features.ClassLabel(names=self._dataset.classes),
            "file_name": tfds.features.Text(),
        }
        return self.create_info(
            features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict:
        return {s: self._generate_examples(i) for s, i in self._splits.items() if len(i)}

    def _generate_examples(self, indices: np.ndarray) -> Iterator[tuple[int, dict[str, Any]]]:
        pixels = np.asarray(self._dataset.load_images(self._image_size))
        for index in indices.tolist():
            png = images.encode_image(Image.fromarray(pixels[index]), "PNG", compress_level=0)
            label, name = int(self._dataset.labels[index]), os.fsencode(self._dataset.files[index])
            yield index, {"image": png, "label": label, "file_name": name}
