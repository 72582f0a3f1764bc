"""A classifier's training data: the split main source, any extra sources, and rendered images."""

import dataclasses
import logging

import numpy as np
from ml_collections import ConfigDict

from tsr_jax import signs
from tsr_jax.data import cache, leaks, sources, splits
from tsr_jax.data.dataset import Dataset
from tsr_jax.data.examples import ExampleGenerator, StoredExamples
from tsr_jax.data.image_arrays import ImageArrays
from tsr_jax.errors import UserError
from tsr_jax.files import compute_hex_hash

log = logging.getLogger(__name__)

_OUTLIER_STRIDE = 20  # One in this many outliers of the extra sources is held out.


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    classes: tuple[str, ...]
    train: StoredExamples | ExampleGenerator
    validation: StoredExamples  # Includes the held-out outliers, which have the label NO_CLASS.
    description: dict  # What the run records about its data.
    fingerprints: np.ndarray  # Of the training images, for finding leaks.
    validation_fingerprints: np.ndarray  # Of the main source's validation images.


def open_training_set(
    data_config: ConfigDict,
    image_size: int,
    previous_description: dict | None = None,
    seed: int = 0,
) -> TrainingSet:
    """`seed` only affects rendered images."""
    if not data_config.source:
        return _open_templates(data_config, image_size, seed)
    photos = _open_sources(data_config, image_size, previous_description)
    return (
        _add_templates(photos, data_config, image_size, seed) if data_config.templates else photos
    )


def _open_templates(data_config: ConfigDict, image_size: int, seed: int) -> TrainingSet:
    from tsr_jax.data.rendered_dataset import open_rendered_dataset

    rendered = open_rendered_dataset(data_config, seed)
    if len(rendered.classes) < 2:
        raise UserError(f"Training needs two classes or more; {data_config.templates} has one.")
    split = splits.split_dataset(rendered, data_config)
    description = splits.describe_splits(rendered, split, 0) | {
        "class_ids": signs.get_class_ids(rendered.classes),
        "class_codes": [template.code for template in rendered.templates],
    }
    images = ImageArrays([rendered.load_images(image_size)])
    train, validation = (
        StoredExamples(images, {"label": rendered.labels}, indices)
        for indices in (split.train, split.validation)
    )
    description |= _describe_examples(train, rendered.classes, data_config)
    no_fingerprints = rendered.fingerprints
    return TrainingSet(
        rendered.classes, train, validation, description, no_fingerprints, no_fingerprints
    )


def _add_templates(
    photos: TrainingSet, data_config: ConfigDict, image_size: int, seed: int
) -> TrainingSet:
    """Rendered images validate only a run that holds out no photos."""
    from tsr_jax.data.rendered_dataset import open_rendered_dataset

    assert isinstance(photos.train, StoredExamples)
    description, has_validation = photos.description, len(photos.validation.indices) > 0
    split_names = ["train"] if has_validation else ["train", "validation"]
    is_gtsrb = signs.has_gtsrb_classes(photos.classes)
    rendered = open_rendered_dataset(data_config, seed, split_names, beside_gtsrb=is_gtsrb)
    by_name, by_label = (
        np.array(signs.match_classes(names, photos.classes, description["class_ids"]))
        for names in (rendered.classes, rendered.class_labels)
    )
    matches = np.where(by_name >= 0, by_name, by_label)
    new_names = tuple(np.array(rendered.classes, object)[matches < 0])
    if new_names and "lookalikes" in sources.get_extra_sources(data_config):
        raise UserError(
            "config.data.extra=lookalikes teaches that signs outside GTSRB are outliers, but the "
            f"templates add classes such as {new_names[0]!r}. Remove it: templates bring their own."
        )
    matches[matches < 0] = len(photos.classes) + np.arange(len(new_names))
    classes, offset = photos.classes + new_names, len(photos.train.images)
    labels = np.append(matches, signs.NO_CLASS).astype(np.int32)[rendered.labels]
    targets = {"label": np.concatenate([photos.train.targets["label"], labels])}
    images = ImageArrays([*photos.train.images.arrays, rendered.load_images(image_size)])
    rendered_train, rendered_validation = map(rendered.get_indices, ("train", "validation"))
    train, validation = (
        StoredExamples(images, targets, np.concatenate([examples.indices, indices + offset]))
        for examples, indices in [
            (photos.train, rendered_train),
            (photos.validation, rendered_validation),
        ]
    )

    codes = signs.get_class_codes(classes)
    for index, template in zip(matches, rendered.templates, strict=True):
        codes[index] = template.code or codes[index]
    description |= _describe_examples(train, classes, data_config) | {
        "class_ids": signs.get_class_ids([*map(str, description["class_ids"]), *new_names]),
        "class_codes": codes,
    }
    _record_extra(description, rendered, rendered_train)
    if not has_validation:
        description["validation"] = splits.RENDERED
        description["summary"] += f", and {len(rendered_validation):,} more for validation"
    return dataclasses.replace(photos, classes=classes, train=train, validation=validation)


def _record_extra(description: dict, extra: Dataset, indices: np.ndarray) -> None:
    description["summary"] += f"; plus {len(indices):,} of {extra.name}"
    digests = description["digests"]["train"] + splits.compute_digest(extra, indices)
    description["digests"]["train"] = compute_hex_hash(digests.encode())


def _describe_examples(
    train: StoredExamples, classes: tuple[str, ...], data_config: ConfigDict
) -> dict:
    labels = train.targets["label"][train.indices]
    return {
        "classes": list(classes),
        "class_sizes": np.bincount(labels + 1, minlength=len(classes) + 1)[1:].tolist(),
        "epoch": max(len(labels), data_config.least_epoch),
    }


def _open_sources(
    data_config: ConfigDict, image_size: int, previous_description: dict | None
) -> TrainingSet:
    """Indices run through the main source and continue through the extra sources."""
    main = cache.open_dataset(data_config, image_size, for_training=True)
    main = splits.restore_classes(main, previous_description)
    split = splits.split_dataset(main, data_config, previous_description)
    extras = [
        cache.open_dataset(get_extra_config(data_config, source), image_size)
        for source in sources.get_extra_sources(data_config)
    ]
    datasets = [main, *extras]
    offsets = np.cumsum([0, *(len(dataset.labels) for dataset in datasets)])
    classes, class_ids, labels = _merge_classes(main, extras, split.version)
    fingerprints = np.concatenate([dataset.fingerprints for dataset in datasets])
    # Group names are local to a source, so equal cluster keys of two sources are unrelated.
    clusters = np.concatenate(
        [
            np.unique(dataset.clusters, return_inverse=True)[1] + offset
            for dataset, offset in zip(datasets, offsets, strict=False)
        ]
    )
    is_train = np.concatenate([dataset.split_ids == 0 for dataset in datasets])
    extra_train = np.flatnonzero(is_train[offsets[1] :]) + offsets[1]

    outliers = extra_train[:0]
    if len(split.validation) and (split.version == 1 or data_config.split == "frame"):
        outliers = extra_train[labels[extra_train] < 0][::_OUTLIER_STRIDE]
    elif len(split.validation):
        copies = _find_related(extra_train, split.validation, fingerprints, clusters)
        if len(copies):
            log.warning(
                "Left out %d images of data.extra: each is a copy of a validation image or in a "
                "group with one.",
                len(copies),
            )
        extra_train = np.setdiff1d(extra_train, copies)
        outliers = _select_outliers(extra_train, labels, clusters)
        others = np.concatenate([split.train, np.setdiff1d(extra_train, outliers)])
        outliers = np.setdiff1d(outliers, _find_related(outliers, others, fingerprints, clusters))

    description = splits.describe_splits(main, split, len(split.test))
    for extra, start, end in zip(extras, offsets[1:], offsets[2:], strict=False):
        indices = extra_train[(start <= extra_train) & (extra_train < end)] - start
        _record_extra(description, extra, indices)
    train = np.concatenate([split.train, np.setdiff1d(extra_train, outliers)])
    images = ImageArrays([dataset.load_images(image_size) for dataset in datasets])
    examples = StoredExamples(images, {"label": labels}, train)
    description |= _describe_examples(examples, classes, data_config) | {"class_ids": class_ids}
    return TrainingSet(
        classes,
        examples,
        StoredExamples(images, {"label": labels}, np.concatenate([split.validation, outliers])),
        description,
        fingerprints[train],
        fingerprints[split.validation],
    )


def get_extra_config(data_config: ConfigDict, source: str) -> ConfigDict:
    """`data.classes` names the classes of the main source only."""
    return ConfigDict(data_config.to_dict() | {"source": source, "classes": ""})


def _merge_classes(
    main: Dataset, extras: list[Dataset], split_version: int
) -> tuple[tuple[str, ...], list[int], np.ndarray]:
    """Matches classes by name, else by id, and appends new ones. Returns them, ids and labels."""
    classes, class_labels, labels = main.classes, main.class_labels, [main.labels]
    for extra in extras:
        ignores_name_table = split_version == 1 and extra.classes != signs.NAMES
        names = extra.class_labels if ignores_name_table else extra.classes
        by_name = np.array(signs.match_classes(names, classes), int)
        matches = np.where(
            by_name >= 0,
            by_name,
            signs.match_classes(names, class_labels, signs.get_class_ids(class_labels)),
        )
        new_names = tuple(name for name, match in zip(names, matches, strict=True) if match < 0)
        matches[matches < 0] = len(classes) + np.arange(len(new_names))
        classes, class_labels = classes + new_names, class_labels + new_names
        labels.append(np.append(matches, signs.NO_CLASS).astype(np.int32)[extra.labels])
    return classes, signs.get_class_ids(class_labels), np.concatenate(labels)


def _find_related(
    candidates: np.ndarray, seeds: np.ndarray, fingerprints: np.ndarray, clusters: np.ndarray
) -> np.ndarray:
    """The `candidates` that a chain of copies and clusters connects to one of `seeds`."""
    remaining = candidates
    while len(seeds):
        copies = remaining[leaks.find_leaks(fingerprints[remaining], fingerprints[seeds])]
        is_related = np.isin(clusters[remaining], clusters[copies])
        seeds, remaining = remaining[is_related], remaining[~is_related]
    return np.setdiff1d(candidates, remaining)


def _select_outliers(indices: np.ndarray, labels: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Every `_OUTLIER_STRIDE`th of the clusters that hold nothing but outliers."""
    indices = indices[~np.isin(clusters[indices], clusters[indices[labels[indices] >= 0]])]
    selected_clusters = list(dict.fromkeys(clusters[indices].tolist()))[::_OUTLIER_STRIDE]
    return indices[np.isin(clusters[indices], selected_clusters)]
