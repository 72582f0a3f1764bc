"""A detector's training data: the split scenes, and the signs to paste into them."""

import functools
import logging
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image

from tsr_jax import boxes, images, signs
from tsr_jax.data import cache, leaks, sources, splits
from tsr_jax.data.crops import CropSampler, Cutouts
from tsr_jax.data.dataset import Dataset
from tsr_jax.data.examples import StoredExamples
from tsr_jax.data.image_arrays import ImageArrays
from tsr_jax.data.training_set import TrainingSet, get_extra_config
from tsr_jax.errors import UserError
from tsr_jax.files import compute_hex_hash

log = logging.getLogger(__name__)

# (scene, its boxes) -> the boxes of probable signs without annotation, and of false positives.
CandidateFinder = Callable[[Image.Image, np.ndarray], tuple[np.ndarray, np.ndarray]]

_CROPS_PER_SCENE = 100  # In one epoch.
_VALIDATION_CROP_COUNT = 2048
_CUTOUT_SIZE = 80


def open_scene_set(
    data_config: ConfigDict,
    input_config: ConfigDict,
    previous_description: dict | None = None,
    find_candidates: CandidateFinder | None = None,
) -> TrainingSet:
    extra_sources = sources.get_extra_sources(data_config)
    if len(extra_sources) > 1:
        raise UserError("A detector takes one config.data.extra: the signs to paste.")
    main, all_scenes = cache.open_scenes(data_config, leaks.DECODE_SIZE)
    scenes_by_name = {scene.file.name: scene for scene in all_scenes}
    annotated = [scenes_by_name[name] for name in main.files]
    edges = [boxes.convert_to_edges([box for box, _ in s.boxes]).astype(float) for s in annotated]
    ignored = [boxes.convert_to_edges(scene.ignored_boxes).astype(float) for scene in annotated]
    scene_sizes = structured_to_unstructured(main.image_info)
    _check_boxes(main.files, edges, scene_sizes)

    split = splits.split_dataset(main, data_config, previous_description)
    test_count = sum(scene.split == "test" for scene in all_scenes)
    description = splits.describe_splits(main, split, test_count)
    description |= {
        "classes": ["sign"],
        "epoch": _CROPS_PER_SCENE * len(split.train),
        "validation_scenes": [main.files[index] for index in split.validation],
    }
    digest_input = description["digests"]["train"].encode() + np.concatenate(edges).tobytes()
    cutouts = None
    for source in extra_sources:
        extra_config = get_extra_config(data_config, source)
        extra = cache.open_dataset(extra_config, _CUTOUT_SIZE, for_training=True)
        cutouts = _create_cutouts(extra)
        description["summary"] += f"; pasted with {len(cutouts.indices):,} of {extra.name}"
        digest_input += splits.compute_digest(extra, cutouts.indices).encode()
    templates = None
    if data_config.templates:
        from tsr_jax.data.readers.templates import read_templates
        from tsr_jax.data.template_cutouts import TemplateCutouts

        catalogue = read_templates(data_config.templates)
        templates = TemplateCutouts(catalogue)
        description["summary"] += f"; pasted with {len(catalogue):,} templates"
        digest_input += b"".join(template.image.tobytes() for template in catalogue)
    description["digests"]["train"] = compute_hex_hash(
        digest_input + np.concatenate(ignored).tobytes()
    )

    negatives = [np.empty((0, 4))] * len(edges)
    if find_candidates:
        for index, scene in enumerate(annotated):
            known_edges = np.r_[edges[index], ignored[index]]
            unlabeled, negatives[index] = find_candidates(
                images.read(scene.file.read()), known_edges
            )
            ignored[index] = np.r_[ignored[index], unlabeled]
        counts = (sum(map(len, groups)) for groups in (ignored, negatives))
        log.info("With the teacher, %d boxes are ignored and %d are hard negatives.", *counts)

    scenes = np.asarray(main.load_images(min(input_config.stored, int(scene_sizes.max()))))
    create_sampler = functools.partial(
        CropSampler, scenes, scene_sizes, edges, ignored, input_config.size
    )
    positions = np.arange(_VALIDATION_CROP_COUNT if len(split.validation) else 0)
    crops = create_sampler(split.validation)(0, positions)
    return TrainingSet(
        ("sign",),
        create_sampler(split.train, cutouts, templates, negatives),
        StoredExamples(ImageArrays([crops.pop("image")]), crops, positions),
        description,
        main.fingerprints[split.train],
        main.fingerprints[split.validation],
    )


def _check_boxes(names: list[str], edges: list[np.ndarray], scene_sizes: np.ndarray) -> None:
    if not any(map(len, edges)):
        raise UserError("The training scenes have no box.")
    invalid_names = [
        name
        for name, scene_edges, size in zip(names, edges, scene_sizes, strict=True)
        if (scene_edges[:, :2] >= size).any()
    ]
    if invalid_names:
        raise UserError(
            f"{len(invalid_names)} scenes have boxes outside the image, such as {invalid_names[0]}."
        )


def _create_cutouts(dataset: Dataset) -> Cutouts:
    indices = dataset.get_indices("train")
    indices = indices[dataset.labels[indices] >= 0]
    labels, image_info = dataset.labels[indices], dataset.image_info[indices]
    # Rare classes and high-resolution images are pasted more often.
    weights = np.bincount(labels)[labels] ** -0.75 * image_info["width"].clip(max=60) ** 2
    is_gtsrb_class = signs.has_gtsrb_classes(dataset.classes) & (labels < len(signs.NAMES))
    return Cutouts(
        np.asarray(dataset.load_images(_CUTOUT_SIZE)),
        indices,
        np.cumsum(weights) / weights.sum(),
        structured_to_unstructured(image_info),
        np.where(is_gtsrb_class, labels, signs.NO_CLASS),
    )
