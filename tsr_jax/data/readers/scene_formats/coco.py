"""Reads COCO: one JSON file for all images, or one for each split."""

import collections
import itertools
import json
from collections.abc import Sequence

from tsr_jax import boxes, images
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import detection_formats
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.data.readers.scene_formats import image_annotations
from tsr_jax.data.readers.scene_formats.image_annotations import ImageAnnotation, ObjectAnnotation
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest
from tsr_jax.errors import UserError


def read_manifest(source_files: Sequence[SourceFile]) -> SceneManifest:
    result = SceneManifest(detection_formats.COCO)
    image_index = ImageIndex([file for file in source_files if images.is_image_name(file.name)])
    annotations, numbered_labels = [], set()
    for file in source_files:
        if file.extension != ".json" or (content := _parse_file(file)) is None:
            continue
        result.used_names.add(file.name)
        try:
            labels = _parse_categories(content)
            annotations += _parse_images(file, content, labels, image_index, result)
        except UserError as error:
            result.problems.append(f"{file.name}: {error}.")
            continue
        # Roboflow adds a category without boxes, which may have the name of a real one.
        used_ids = {_get_id(item, "category_id") for item in content["annotations"]}
        numbered_labels |= {(label, key) for key, label in labels.items() if key in used_ids}
        result.class_ids |= dict.fromkeys(labels.values(), "")
    # The files of the splits may number their classes differently.
    if len(numbered_labels) == len(dict(numbered_labels)):
        result.class_ids |= numbered_labels
    image_annotations.add_scenes(result, annotations)
    return result


def _parse_file(file: SourceFile) -> dict | None:
    """None for JSON of another kind, such as COCO's captions or its list of test images."""
    text = detection_formats.read_text(file)
    if not detection_formats.has_signature(text, detection_formats.COCO):
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.name} is not valid JSON ({error}).") from None
    for key in ("images", "annotations", "categories"):
        items = content.get(key) if isinstance(content, dict) else None
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UserError(f'{file.name} looks like COCO, but "{key}" is not a list of objects.')
    return content


def _get_id(item: dict, key: str) -> str:
    """Converters mix numbers and strings."""
    return str(item.get(key)).removesuffix(".0")


def _index_by_id(content: dict, key: str) -> dict[str, dict]:
    items: dict[str, dict] = {}
    for item in content[key]:
        if items.setdefault(_get_id(item, "id"), item) != item:
            raise UserError(f"two {key} have the id {item.get('id')!r}")
    return items


def _parse_categories(content: dict) -> dict[str, str]:
    return {
        key: image_annotations.parse_label(category.get("name", key))
        for key, category in _index_by_id(content, "categories").items()
    }


def _parse_images(
    file: SourceFile,
    content: dict,
    labels: dict[str, str],
    image_index: ImageIndex,
    result: SceneManifest,
) -> list[ImageAnnotation]:
    entries, objects = _index_by_id(content, "images"), collections.defaultdict(list)
    for index, item in enumerate(content["annotations"]):
        location = f"{file.name}, annotations[{index}]"
        try:
            for key, known_ids in ("image_id", entries), ("category_id", labels):
                if _get_id(item, key) not in known_ids:
                    raise UserError(f"the file does not define the {key} {item.get(key)!r}")
            is_ignored = any(
                image_annotations.parse_flag(item.get(k)) for k in ("iscrowd", "ignore")
            )
            label = labels[_get_id(item, "category_id")]
            annotation = ObjectAnnotation(location, label, _parse_edges(item), is_ignored)
            objects[_get_id(item, "image_id")].append(annotation)
        except UserError as error:
            result.problems.append(f"{location}: {error}.")

    split = image_annotations.find_split(file.basename)
    expected_split = split or image_annotations.find_directory_split(file.name)
    paths = [str(entry.get("file_name") or entry.get("coco_url")) for entry in entries.values()]
    matches = image_index.find_files(file.name, [(path, "", expected_split) for path in paths])
    annotations = []
    for (key, entry), image in zip(entries.items(), matches, strict=True):
        if isinstance(image, str):
            result.problems.append(f"{file.name}, image {key}: {image}.")
        else:
            size = image_annotations.parse_size(entry.get("width"), entry.get("height"))
            annotations.append(ImageAnnotation(file.name, image, objects[key], split, size))
    return annotations


def _parse_edges(item: dict) -> boxes.Edges:
    rectangle, polygons = item.get("bbox"), item.get("segmentation")
    if isinstance(rectangle, list) and len(rectangle) == 4:
        image_annotations.require_pixel_units(values := image_annotations.parse_numbers(rectangle))
        return boxes.convert_from_coco(values)
    if isinstance(polygons, list) and all(isinstance(polygon, list) for polygon in polygons):
        values = image_annotations.parse_numbers(itertools.chain.from_iterable(polygons))
        if values and len(values) % 2 == 0:
            image_annotations.require_pixel_units(values)
            return boxes.convert_from_polygon(values)
    raise UserError('it has neither a "bbox" of x, y, width and height nor a polygon')
