"""The images that a classifier is scored on, and the images that it was trained on."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from tsr_jax import config, model_file, signs
from tsr_jax.data import archives, cache, sources, splits
from tsr_jax.data.dataset import Dataset
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvaluationSet:
    """Each array and `files` has one entry per scored image."""

    dataset: Dataset
    split_name: str
    indices: np.ndarray  # Into `dataset`, ascending.
    images: np.ndarray
    labels: np.ndarray  # Indices into the model's classes, or NO_CLASS.
    files: list[str]


def create_data_config(model: ModelFile, source: str | None) -> ConfigDict:
    """The model's `config.data`, with `source` in place of its own source if one is given."""
    data_config = config.base().data
    data_config.update(model.config["data"])
    if source and sources.resolve_source(source) != data_config.source:
        data_config.update(source=sources.resolve_source(source), classes="")
    elif not sources.is_built_in(data_config.source) and not sources.is_available(
        data_config.source
    ):
        raise UserError(
            f"The run's data is no longer at {data_config.source}. Name it with --data."
        )
    return data_config


def open_evaluation_set(
    model: ModelFile,
    data_config: ConfigDict,
    source_files: Sequence[archives.SourceFile],
    *,
    use_all_splits: bool,
) -> EvaluationSet:
    image_size = model.config["input"]["stored"]
    if data_config.source:
        dataset = cache.open_dataset(data_config, image_size, source_files=source_files)
    else:
        from tsr_jax.data.rendered_dataset import open_rendered_dataset

        dataset = open_rendered_dataset(data_config, 0, ["validation"])
    if data_config.source == model.config["data"]["source"]:
        dataset = splits.restore_classes(dataset, model.data)
    if use_all_splits:
        all_indices = np.arange(len(dataset.labels))
        indices, split_name = np.setdiff1d(all_indices, dataset.get_indices("pictogram")), "all"
    else:
        indices, split_name = _select_split(dataset, data_config, model.data)
    images = np.asarray(dataset.load_images(image_size))
    is_contiguous = indices[-1] - indices[0] < len(indices)  # A slice stays memory-mapped.
    return EvaluationSet(
        dataset,
        split_name,
        indices,
        images[indices[0] : indices[-1] + 1] if is_contiguous else images[indices],
        _convert_labels(dataset, indices, model, by_id=use_all_splits),
        [dataset.files[index] for index in indices.tolist()],
    )


def get_training_fingerprints(model: ModelFile, scored_source: str) -> np.ndarray | None:
    """The model's stored fingerprints, else those of its training data, else None."""
    if model.training_fingerprints is not None:
        return model.training_fingerprints
    parent_names = {model.config["train"].get(key) or "" for key in ("start_from", "teacher")}
    if parent_names - {"", "shipped"}:  # Another model may be at such a path by now.
        return None
    inherited = []
    if "shipped" in parent_names:
        shipped_model = model_file.read_model(model_file.find_model_file(None, model.task))
        if shipped_model.training_fingerprints is None:
            return None
        inherited.append(shipped_model.training_fingerprints)
    source = model.config["data"]["source"]
    # The scored source may be the training data at a new path.
    recovered = _recover_fingerprints(
        model, source if sources.is_available(source) else scored_source
    )
    return None if recovered is None else np.concatenate([recovered, *inherited])


def _recover_fingerprints(model: ModelFile, source: str) -> np.ndarray | None:
    """None unless `source` and the model's extra sources are exactly its training data."""
    from tsr_jax.data.scene_set import open_scene_set
    from tsr_jax.data.training_set import open_training_set

    data_config, input_config = config.base().data, ConfigDict(model.config["input"])
    data_config.update(model.config["data"] | {"source": source})
    if not all(map(sources.is_available, sources.get_extra_sources(data_config))):
        return None
    try:
        if model.task == "detection":
            training_set = open_scene_set(data_config, input_config, model.data)
        else:
            training_set = open_training_set(data_config, input_config.stored, model.data)
    except UserError as error:
        log.debug("Cannot recover fingerprints from %s: %s", source, error)
        return None
    is_unchanged = training_set.description["digests"]["train"] == model.data["digests"]["train"]
    return training_set.fingerprints if is_unchanged else None


def _select_split(
    dataset: Dataset, data_config: ConfigDict, description: dict
) -> tuple[np.ndarray, str]:
    """The test split, else the validation split of the run with this data `description`."""
    if len(test_indices := dataset.get_indices("test")):
        return test_indices, "test"
    split = splits.split_dataset(dataset, data_config, description)
    digest = splits.compute_digest(dataset, split.validation)
    if not len(split.validation) or digest != description["digests"]["validation"]:
        raise UserError(
            f"{data_config.source} has no labelled test images. Put some in a directory named "
            "test, or score every image with --images."
        )
    log.warning("The data has no test split, so this scores the run's validation images.")
    return np.sort(split.validation), f"validation ({split.method})"


def _convert_labels(
    dataset: Dataset, indices: np.ndarray, model: ModelFile, *, by_id: bool
) -> np.ndarray:
    """The labels as indices into the model's classes, matched by name and never by position."""
    labels, classes = dataset.labels[indices], model.classes
    class_ids = model.class_ids if by_id else []
    used_labels = np.unique(labels[labels >= 0])
    matches = np.array(signs.match_classes(dataset.classes, classes, class_ids), int)
    # A model that was trained before a table named the numbered classes has the numbers as names.
    number_matches = np.array(signs.match_classes(dataset.class_labels, classes), int)
    if (matches[used_labels] < 0).all() and (number_matches[used_labels] >= 0).all():
        matches = number_matches
    if len(unmatched := used_labels[matches[used_labels] < 0]):
        examples = ", ".join(
            f"{dataset.classes[label]!r} ({dataset.files[indices[np.argmax(labels == label)]]})"
            for label in unmatched[:3]
        )
        raise UserError(
            f"The model does not know {len(unmatched)} of the classes in {dataset.name}, such as "
            f"{examples}. Its classes are {classes[0]!r} to {classes[-1]!r}, with ids up to "
            f"{max(model.class_ids)}. Label other signs -1, or fine-tune."
        )
    return np.append(matches, signs.NO_CLASS)[labels]
