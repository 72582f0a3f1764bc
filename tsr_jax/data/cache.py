"""Opens a source as a Dataset. It is prepared once, and again whenever its files change."""

import functools
import json
import logging
from collections.abc import Callable, Sequence

import numpy as np
from filelock import FileLock
from ml_collections import ConfigDict

from tsr_jax import files
from tsr_jax.data import archives, readers, sources
from tsr_jax.data.cache_entry import CacheEntry
from tsr_jax.data.dataset import INDEX_FILE, Dataset
from tsr_jax.data.manifest import SPLITS, SourceManifest, raise_data_errors
from tsr_jax.data.readers import class_names, scenes
from tsr_jax.data.readers.scene_formats.scene_manifest import Scene
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

_VERSION = 3  # Increment when the readers, the resize or the synthetic sources change.


def open_dataset(
    data_config: ConfigDict,
    image_size: int,
    *,
    for_training: bool = False,
    source_files: Sequence[archives.SourceFile] = (),
) -> Dataset:
    """Logs how the source was interpreted. `source_files` saves listing it a second time."""
    source = data_config.source
    source_files = list(source_files) or sources.list_source_files(data_config)

    def read_manifest() -> SourceManifest:
        if source in sources.SYNTHETIC_SOURCES:
            return readers.read_synthetic_source(source)
        return readers.read_source(source_files, source)

    entry = _open_entry(sources.resolve_source(source), source_files)
    return _open(entry, read_manifest, data_config, image_size, for_training)


def open_scenes(data_config: ConfigDict, image_size: int) -> tuple[Dataset, list[Scene]]:
    """Returns the training and validation scenes, uncropped, and all scenes with their boxes."""
    if sources.is_built_in(data_config.source):
        raise UserError("Set config.data.source to a directory or zip of scenes with boxes.")
    source_files = sources.list_source_files(data_config)
    scene_manifest = scenes.read_manifest(source_files, data_config.source)
    scenes.log_manifest(scene_manifest, data_config.source)
    entry = _open_entry(sources.resolve_source(data_config.source) + "\0scenes", source_files)
    read_manifest = functools.partial(scenes.create_training_manifest, scene_manifest)
    return _open(entry, read_manifest, data_config, image_size, False), scene_manifest.scenes


def _open_entry(source_key: str, source_files: list[archives.SourceFile]) -> CacheEntry:
    entry = CacheEntry(source_key, f"{_VERSION}-{archives.compute_fingerprint(source_files)}")
    entry.remove_stale_versions()
    return entry


def _open(
    entry: CacheEntry,
    read_manifest: Callable[[], SourceManifest],
    data_config: ConfigDict,
    image_size: int,
    for_training: bool,
) -> Dataset:
    if not entry.metadata_path.exists():
        with FileLock(entry.directory.with_name("preparation.lock")):
            if not entry.metadata_path.exists():
                log.info("Preparing %s. This is done once.", data_config.source)
                _prepare(entry, read_manifest(), data_config, image_size, for_training)
    metadata = json.loads(entry.metadata_path.read_text())
    dataset = _load_dataset(entry, metadata, data_config)
    raise_data_errors(data_config.source, _find_training_problems(dataset) if for_training else [])
    log.info("%s", dataset.summary)
    for note in metadata["notes"]:
        log.warning("%s", note)
    dataset.load_images(image_size)
    return dataset


def _prepare(
    entry: CacheEntry,
    manifest: SourceManifest,
    data_config: ConfigDict,
    image_size: int,
    for_training: bool,
) -> None:
    """Problems are not cached: a fix such as chmod may leave the source's fingerprint unchanged."""
    from tsr_jax.data import preparation

    metadata = {
        "format_name": manifest.format_name,
        "is_cropped": manifest.is_cropped,
        "class_labels": class_names.index_classes(manifest.records)[0],
        "class_names": manifest.class_names,
        "notes": manifest.notes,
    }
    problems = preparation.prepare_source(manifest, entry.directory, image_size)
    if problems and for_training:
        problems += _find_training_problems(_load_dataset(entry, metadata, data_config))
    raise_data_errors(data_config.source, problems)
    files.write_atomically(entry.metadata_path, json.dumps(metadata))


def _load_dataset(entry: CacheEntry, metadata: dict, data_config: ConfigDict) -> Dataset:
    class_labels = tuple(metadata["class_labels"])
    classes = class_names.resolve_class_names(
        class_labels, metadata["class_names"], data_config.classes
    )
    with np.load(entry.directory / INDEX_FILE) as index:
        training_count = np.count_nonzero(index["split_ids"] < SPLITS.index("test"))
        name = sources.get_display_name(data_config.source, classes, int(training_count))
        format_name, is_cropped = metadata["format_name"], metadata["is_cropped"]
        return Dataset(entry, name, format_name, is_cropped, classes, class_labels, **index)


def _find_training_problems(dataset: Dataset) -> list[str]:
    trained_labels = set(dataset.labels[dataset.get_indices("train")].tolist())
    if not trained_labels:
        return ["There are no training images."]
    problems = [
        f"Class {name} has no training image, but labels "
        f"{dataset.files[int(np.argmax(dataset.labels == label))]}."
        for label, name in enumerate(dataset.classes)
        if label not in trained_labels
    ]
    if len(dataset.classes) < 2:
        problems.append("Training needs two classes or more.")
    return problems
