"""Reads Pascal VOC: an XML file for each image, and optional lists of the splits."""

import posixpath
from collections.abc import Sequence
from xml.etree import ElementTree

from tsr_jax import boxes, images
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import detection_formats
from tsr_jax.data.readers.scene_formats import image_annotations, image_pairing, split_lists
from tsr_jax.data.readers.scene_formats.image_annotations import ImageAnnotation, ObjectAnnotation
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest
from tsr_jax.errors import UserError

BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_manifest(source_files: Sequence[SourceFile]) -> SceneManifest:
    result = SceneManifest(detection_formats.VOC)
    image_files = [file for file in source_files if images.is_image_name(file.name)]
    declared_paths, contents = {}, {}
    for file in source_files:
        if file.extension == ".xml" and (root := _parse_file(file, result)) is not None:
            result.used_names.add(file.name)
            declared_paths[file] = (root.findtext("filename") or "").strip()
            size = image_annotations.parse_size(
                root.findtext("size/width"), root.findtext("size/height")
            )
            contents[file] = _parse_objects(file, root, result), size

    annotations = []
    # The masks of the segmentation task have the names of their images.
    image_files = [file for file in image_files if not _is_mask(file)]
    for file, image in image_pairing.pair_with_images(declared_paths, image_files).items():
        if isinstance(image, str):
            result.problems.append(f"{file.name}: {image}.")
        else:
            objects, size = contents[file]
            annotations.append(ImageAnnotation(file.name, image, objects, annotated_size=size))
    lists = split_lists.find_lists(source_files).items()
    splits = split_lists.select_splits(split_lists.read_lists(lists, image_files, result), result)
    image_annotations.add_scenes(result, split_lists.apply_splits(annotations, splits, result))
    return result


def _is_mask(file: SourceFile) -> bool:
    return posixpath.dirname(file.name).endswith(("SegmentationClass", "SegmentationObject"))


def _parse_file(file: SourceFile, result: SceneManifest) -> ElementTree.Element | None:
    """None for XML of another kind."""
    try:
        root = ElementTree.fromstring(detection_formats.read_text(file).strip())
    except ElementTree.ParseError as error:
        result.problems.append(f"{file.name} is not valid XML ({error}).")
        return None
    return root if root.tag == "annotation" else None


def _parse_objects(
    file: SourceFile, root: ElementTree.Element, result: SceneManifest
) -> list[ObjectAnnotation]:
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        location = f"{file.name}, object {number}"
        try:
            texts = [element.findtext(f"bndbox/{tag}") for tag in BOX_TAGS]
            if None in texts:
                raise UserError(f"it has no <bndbox> with {', '.join(BOX_TAGS)}")
            values = image_annotations.parse_numbers(texts)
            image_annotations.require_pixel_units(values)
            label = image_annotations.parse_label(element.findtext("name"))
        except UserError as error:
            result.problems.append(f"{location}: {error}.")
            continue
        is_difficult = image_annotations.parse_flag(element.findtext("difficult"))
        objects.append(
            ObjectAnnotation(location, label, boxes.convert_from_voc(values), is_difficult)
        )
    return objects
