"""The common form of YOLO, COCO and Pascal VOC annotations, and its conversion to scenes."""

import collections
import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tsr_jax import boxes, signs
from tsr_jax.boxes import Edges, Size
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers.scene_formats.scene_manifest import UNKNOWN_SIGN, Scene, SceneManifest
from tsr_jax.errors import UserError
from tsr_jax.files import normalize_name
from tsr_jax.images import Header, read_header

_SIZE_TOLERANCE = 2  # In pixels. Tools disagree on whether indices start at 0 or at 1.
_MAX_ASPECT_RATIO_ERROR = 0.02
_SIZE_NOTES = {
    "stored": "Boxes were rotated by the EXIF orientation, since the annotated size is unrotated",
    "resized": "Boxes were rescaled, since they fit the annotated size but not the image",
    "wrong": "The annotated size is not the image's, and was ignored",
}


class ObjectAnnotation(NamedTuple):
    location: str  # Such as "a.txt, line 3", for messages.
    label: str
    edges: Edges
    is_ignored: bool = False


class ImageAnnotation(NamedTuple):
    file_name: str  # Of the annotation file. Empty if the image has none.
    image: SourceFile
    objects: list[ObjectAnnotation]
    split: str | None = None
    annotated_size: Size | None = None  # What the annotation gives as the image's size.
    is_normalized: bool = False  # Whether the edges are fractions of the upright image's size.


def parse_numbers(values: Iterable[object]) -> list[float]:
    """Accepts a decimal comma, which tools write in many locales."""
    texts = [str(value).strip() for value in values]
    try:
        numbers = [float(text.replace(",", ".")) for text in texts]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise UserError(f"expected numbers, got {str(texts)[:80]}")
    return numbers


def parse_size(width: object, height: object) -> Size | None:
    """None if the size is missing or zero, as it often is."""
    try:
        size = list(map(round, parse_numbers([width, height])))
    except UserError:
        return None
    return (size[0], size[1]) if min(size) > 0 else None


def parse_label(name: object) -> str:
    label = manifest.normalize_label("" if name is None else str(name))
    if not label:
        raise UserError("the class name is empty")
    if re.search(r"[\x00-\x1f]", label):
        raise UserError(f"the class name {label[:80]!r} has a control character")
    return str(signs.NO_CLASS) if normalize_name(label) == UNKNOWN_SIGN else label


def parse_flag(value: object) -> bool:
    return manifest.normalize_label(str(value)).lower() in ("1", "true", "yes")


def require_pixel_units(values: Sequence[float]) -> None:
    if max(values) <= 1 and not all(value.is_integer() for value in values):
        raise UserError(f"the box {values} is in fractions of the image; expected pixels")


def find_split(path: str) -> str | None:
    split = manifest.find_split_in_path(path)
    return None if split == "pictogram" else split


def find_directory_split(path: str) -> str | None:
    return find_split(posixpath.dirname(path))


def add_scenes(result: SceneManifest, annotations: Sequence[ImageAnnotation]) -> None:
    """Sets `result.scenes`, with boxes in the pixels of the upright images."""
    annotations = _merge_duplicates(annotations, result.problems)
    headers = {}
    for annotation in annotations:
        try:
            if annotation.objects:
                headers[annotation.image] = read_header(annotation.image.read())
        except UserError as error:
            result.problems.append(f"{annotation.image.name}: {error}.")
    # Images with the same pair of sizes had the same processing, so their boxes are evidence
    # for each other.
    extents = collections.defaultdict[tuple, np.ndarray](lambda: np.zeros(2))
    for annotation in annotations:
        key = annotation.annotated_size, headers.get(annotation.image)
        extents[key] = np.max([extents[key], *(o.edges[2:] for o in annotation.objects)], axis=0)

    names_by_note = collections.defaultdict(list)
    for annotation in sorted(annotations, key=lambda annotation: annotation.image):
        scene = _create_empty_scene(annotation)
        result.scenes.append(scene)
        if not (header := headers.get(annotation.image)):
            continue
        try:
            extent = extents[annotation.annotated_size, header]
            size_kind = _classify_size(annotation.annotated_size, header, extent)
        except UserError as error:
            result.problems.append(f"{annotation.file_name}, {scene.file.name}: {error}.")
            continue
        if size_kind in _SIZE_NOTES:
            names_by_note[_SIZE_NOTES[size_kind]].append(scene.file.name)
        for location, label, edges, is_ignored in annotation.objects:
            edges = _convert_to_upright(edges, annotation, header, size_kind)
            if (boxes.compute_sizes(edges) < 0).any():
                result.problems.append(f"{location}: the box has a negative width or height.")
            elif not boxes.compute_sizes(edges).all():
                names_by_note["Not used, because the box has no area"].append(location)
            elif (edges[:2] >= header.upright_size).any() or (edges[2:] <= 0).any():
                result.problems.append(
                    f"{location}: the box lies outside {scene.file.name}, whose size is "
                    f"{header.upright_size}."
                )
            elif is_ignored:
                scene.ignored_boxes.append(boxes.convert_to_clipped_box(edges, header.upright_size))
            else:
                scene.boxes.append(
                    (boxes.convert_to_clipped_box(edges, header.upright_size), label)
                )
        scene.boxes[:] = dict.fromkeys(scene.boxes)
    result.notes += [manifest.format_note(note, names) for note, names in names_by_note.items()]


def _merge_duplicates(
    annotations: Sequence[ImageAnnotation], problems: list[str]
) -> list[ImageAnnotation]:
    """A file for all images may lie beside those for each split, if their boxes agree."""

    def get_content(annotation: ImageAnnotation) -> set[tuple]:
        return {(o.label, o.is_ignored, *o.edges.tolist()) for o in annotation.objects}

    merged: dict[SourceFile, ImageAnnotation] = {}
    for annotation in annotations:
        first = merged.setdefault(annotation.image, annotation)
        if first is annotation:
            continue
        splits = {first.split, annotation.split} - {None}
        if len(splits) > 1 or get_content(first) != get_content(annotation):
            problems.append(
                f"{first.file_name} and {annotation.file_name} give {first.image.name} different "
                f"{'splits' if len(splits) > 1 else 'boxes'}. Move one of them out of the source."
            )
        merged[first.image] = first._replace(split=first.split or annotation.split)
    return list(merged.values())


def _create_empty_scene(annotation: ImageAnnotation) -> Scene:
    image = annotation.image
    split = annotation.split or find_directory_split(image.name)
    split = split or find_directory_split(annotation.file_name) or "train"
    # GTSRB's track numbers restart in each class, with which its CLASS_TRACK_FRAME names begin.
    group = manifest.parse_group(image.name, image.basename.partition("_")[0])
    return Scene(image, split, [], [], group)


def _classify_size(annotated_size: Size | None, header: Header, extent: np.ndarray) -> str:
    """Returns "upright" or a key of _SIZE_NOTES. `extent` is the boxes' largest x and y."""
    size = header.upright_size
    if not annotated_size or abs(np.subtract(annotated_size, size)).max() <= _SIZE_TOLERANCE:
        return "upright"
    fits_image, fits_annotated_size = (
        (extent <= np.add(limit, _SIZE_TOLERANCE)).all() for limit in (size, annotated_size)
    )
    if not fits_annotated_size:
        return "wrong"
    if annotated_size == header.stored_size:
        return "stored"
    is_transposed = annotated_size == size[::-1]
    if not fits_image and not is_transposed:
        return "resized"
    scale_x, scale_y = np.divide(size, annotated_size)
    if fits_image and not math.isclose(scale_x, scale_y, rel_tol=_MAX_ASPECT_RATIO_ERROR):
        return "wrong"
    raise UserError(
        f"the annotated size is {annotated_size}, but the image's is {size}. If the image was "
        f"{'rotated' if is_transposed else 'resized'} after labelling, restore it; otherwise "
        "correct the size"
    )


def _convert_to_upright(
    edges: Edges, annotation: ImageAnnotation, header: Header, size_kind: str
) -> Edges:
    if annotation.is_normalized:
        return edges * np.tile(header.upright_size, 2)
    if size_kind == "resized" and annotation.annotated_size:
        return edges * np.tile(np.divide(header.upright_size, annotation.annotated_size), 2)
    if size_kind == "stored":
        return boxes.apply_orientation(edges, header.stored_size, header.orientation)
    return edges
