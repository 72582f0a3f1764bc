"""Holds out a validation split that shares no physical sign and no duplicate with training."""

import collections
import dataclasses
import logging
import math

import numpy as np
from ml_collections import ConfigDict

from tsr_jax import signs
from tsr_jax.data.dataset import Dataset
from tsr_jax.data.manifest import compute_int_hash
from tsr_jax.files import compute_hex_hash

log = logging.getLogger(__name__)

# Version 1 kept only tracks, or else byte-identical files, together. Its runs still use it.
SPLIT_VERSION = 2

# Runs and reports store these values.
_BY_TRACK = "by track"
_BY_FRAME = "by frame, which leaks"
_BY_IMAGE = "by image; tracks are unknown, so it may leak"
_FROM_SOURCE = "the data's own"
_NO_VALIDATION = "none"
RENDERED = "on rendered images, not photos"


@dataclasses.dataclass(frozen=True)
class Split:
    """Indices into a Dataset."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    method: str  # How validation was held out. Shown beside its scores.
    version: int


def get_split_version(description: dict | None) -> int:
    """The version that the run with this data description uses, or that a new run would."""
    return description.get("split_version", 1) if description else SPLIT_VERSION


def split_dataset(
    dataset: Dataset, data_config: ConfigDict, description: dict | None = None
) -> Split:
    """With a run's data `description`, returns the split that this run was trained on."""
    version = get_split_version(description)
    train, validation, test = map(dataset.get_indices, ("train", "validation", "test"))
    if dataset.cache_entry is None:
        return Split(train, validation, test, RENDERED, version)
    indices = np.concatenate([train, validation])
    if data_config.validation == 0:
        return Split(indices, indices[:0], test, _NO_VALIDATION, version)

    has_track = dataset.groups[indices] != 0
    clusters = dataset.clusters[indices]
    if version == 1:
        clusters = np.where(has_track, dataset.groups[indices], dataset.hashes[indices])
    method = _BY_TRACK if has_track.all() else _BY_IMAGE
    is_held_out = np.isin(indices, validation)
    if data_config.split == "frame":
        clusters, method, is_held_out[:] = indices.astype(np.uint64), _BY_FRAME, False
    elif version > 1:
        is_held_out &= ~np.isin(clusters, dataset.clusters[train])
        if moved := np.setdiff1d(validation, indices[is_held_out]).tolist():
            log.warning(
                "Removed %d images from the source's validation split, such as %s: each is a copy "
                "of a training image or in a group with one.",
                len(moved),
                dataset.files[moved[0]],
            )
    if is_held_out.any():
        method = _FROM_SOURCE
    else:
        options = data_config.validation, data_config.fold, data_config.keep
        is_held_out = hold_out_groups(dataset.labels[indices], clusters, *options)
        method = method if is_held_out.any() else _NO_VALIDATION
    return Split(indices[~is_held_out], indices[is_held_out], test, method, version)


def hold_out_groups(
    labels: np.ndarray, groups: np.ndarray, fraction: float, fold: int, keep_count: int = 1
) -> np.ndarray:
    """Masks `fraction` of each class's groups, rounded up, leaving at least `keep_count`."""
    groups_by_label, labels_by_group = collections.defaultdict(list), collections.defaultdict(list)
    for label, group in sorted(set(zip(labels.tolist(), groups.tolist(), strict=True))):
        groups_by_label[label].append(group)
        labels_by_group[group].append(label)  # A group, such as a video, may span classes.

    held_out_groups: set[int] = set()
    remaining_counts = {label: len(members) for label, members in groups_by_label.items()}
    for label, class_groups in groups_by_label.items():
        target_count = math.ceil(round(fraction * len(class_groups), 9))
        class_groups.sort(key=lambda group: compute_int_hash(group.to_bytes(8)))
        start = fold * target_count % len(class_groups)
        for group in class_groups[start:] + class_groups[:start]:
            if len(class_groups) - remaining_counts[label] >= target_count:
                break
            group_labels = labels_by_group[group]
            can_hold_out = all(remaining_counts[other] > keep_count for other in group_labels)
            if can_hold_out and group not in held_out_groups:
                held_out_groups.add(group)
                for other in group_labels:
                    remaining_counts[other] -= 1
    return np.isin(groups, np.array(list(held_out_groups), groups.dtype))


def restore_classes(dataset: Dataset, description: dict | None) -> Dataset:
    """Gives a version-1 run's own source the class names that the run stored.

    Version 1 gave numbered classes GTSRB's names on weaker evidence, and read no name tables.
    """
    if not description or get_split_version(description) > 1:
        return dataset
    stored_classes = tuple(description["classes"][: len(dataset.classes)])
    is_complete = len(stored_classes) == len(dataset.classes)
    if is_complete and stored_classes in (signs.NAMES, dataset.class_labels):
        return dataclasses.replace(dataset, classes=stored_classes)
    return dataset


def describe_splits(dataset: Dataset, split: Split, test_count: int) -> dict:
    """What a run records about its data. A digest changes with its split's images or labels."""
    indices = {"train": split.train, "validation": split.validation, "test": split.test}
    return {
        "name": dataset.name,
        "classes": list(dataset.classes),
        "counts": {name: len(members) for name, members in indices.items()} | {"test": test_count},
        "validation": split.method,
        "split_version": split.version,
        "summary": f"{dataset.name}: {len(split.train):,} training, {len(split.validation):,} "
        f"validation ({split.method}), {test_count:,} test images",
        "digests": {name: compute_digest(dataset, members) for name, members in indices.items()},
    }


def compute_digest(dataset: Dataset, indices: np.ndarray) -> str:
    return compute_hex_hash(dataset.hashes[indices].tobytes() + dataset.labels[indices].tobytes())
