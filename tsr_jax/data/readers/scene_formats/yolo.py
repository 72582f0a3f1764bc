"""Reads YOLO: a text file for each image, with a class id and a normalized shape on each line."""

import posixpath
import re
from collections.abc import Sequence

from tsr_jax import boxes, images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import detection_formats, gtsrb_evidence
from tsr_jax.data.readers.scene_formats import (
    image_annotations,
    image_pairing,
    split_lists,
    yolo_config,
)
from tsr_jax.data.readers.scene_formats.image_annotations import ImageAnnotation, ObjectAnnotation
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest
from tsr_jax.errors import UserError

_MAX_COORDINATE = 2  # A corner of an oriented box may lie outside the image.


def read_manifest(source_files: Sequence[SourceFile]) -> SceneManifest:
    result = SceneManifest(detection_formats.YOLO)
    image_files = [file for file in source_files if images.is_image_name(file.name)]
    image_stems = {image_pairing.get_stem(file.name) for file in image_files}
    label_files, other_files = [], []
    for file in source_files:
        if _is_label_file(file, image_stems):
            label_files.append(file)
        elif not images.is_image_name(file.name):
            other_files.append(file)
    config = yolo_config.read_config(other_files, result)
    names = gtsrb_evidence.NAMES_BY_LABEL if gtsrb_evidence.has_gtsrb_names(config.names) else {}
    labels = {k: image_annotations.parse_label(n) for k, n in (names or config.names).items()}
    result.class_ids = {label: key for key, label in reversed(labels.items())}

    annotations = []
    pairs = image_pairing.pair_with_images(dict.fromkeys(label_files, ""), image_files)
    for file, image in pairs.items():
        result.used_names.add(file.name)
        if isinstance(image, str):
            result.problems.append(f"{file.name}: {image}.")
        else:
            objects = _read_objects(file, labels, config.has_keypoints, result)
            annotations.append(ImageAnnotation(file.name, image, objects, is_normalized=True))
    splits = yolo_config.read_splits(config.entries, image_files, other_files, result)
    backgrounds = _find_backgrounds(image_files, {a.image for a in annotations}, splits)
    if background_names := [image.name for image in backgrounds]:
        note = "Read as scenes without signs, for lack of a label file"
        result.notes.append(manifest.format_note(note, background_names))
    annotations += [ImageAnnotation("", image, []) for image in backgrounds]
    image_annotations.add_scenes(result, split_lists.apply_splits(annotations, splits, result))
    return result


def _is_label_file(file: SourceFile, image_stems: set[str]) -> bool:
    """A file without an image is one only by its content, so that the image is reported missing."""
    if file.extension != ".txt":
        return False
    if image_pairing.get_stem(file.name) in image_stems:
        return True
    text = detection_formats.read_text(file)
    return detection_formats.has_signature(text, detection_formats.YOLO)


def _find_backgrounds(
    image_files: Sequence[SourceFile], labeled: set[SourceFile], splits: dict[SourceFile, str]
) -> list[SourceFile]:
    """The images without a label file in a directory or split that has some. Others are unused."""
    directories = {posixpath.dirname(image.name) for image in labeled}
    labeled_splits = {splits[image] for image in labeled if image in splits}
    return [
        image
        for image in image_files
        if image not in labeled
        and (posixpath.dirname(image.name) in directories or splits.get(image) in labeled_splits)
    ]


def _read_objects(
    file: SourceFile, labels: dict[str, str], has_keypoints: bool, result: SceneManifest
) -> list[ObjectAnnotation]:
    objects = []
    for number, line in enumerate(detection_formats.read_text(file).splitlines(), 1):
        if not (cells := re.findall(r"[^\s;]+", line.partition("#")[0])):
            continue
        location, class_id = f"{file.name}, line {number}", manifest.normalize_label(cells[0])
        try:
            edges = _parse_shape(cells[1:5] if has_keypoints else cells[1:])
            if not class_id.isdecimal() or (labels and class_id not in labels):
                limit = f"one of the {len(labels)} class ids" if labels else "a class id"
                raise UserError(f"{class_id[:40]!r} is not {limit}")
        except UserError as error:
            result.problems.append(f"{location}: {error}.")
            continue
        objects.append(ObjectAnnotation(location, labels.get(class_id, class_id), edges))
    return objects


def _parse_shape(cells: list[str]) -> boxes.Edges:
    """Returns the normalized edges of a box, a polygon or an oriented box."""
    if len(cells) < 4 or len(cells) % 2:
        raise UserError(
            f"it has {len(cells) + 1} space-separated values; expected a class id, then "
            "x_center y_center width height or the points of a polygon, and no confidence"
        )
    values = image_annotations.parse_numbers(cells)
    if max(map(abs, values)) > _MAX_COORDINATE:
        raise UserError(f"{max(values, key=abs):g} is not a fraction of the image's size")
    if len(values) == 4:
        return boxes.convert_from_yolo(values, (1, 1))
    return boxes.convert_from_polygon(values)
