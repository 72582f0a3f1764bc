"""Reads the tags and boxes of a "CVAT for images" XML file."""

from xml.etree import ElementTree

from tsr_jax import files
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import annotations
from tsr_jax.data.readers.annotations import Annotations, Row
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.errors import UserError

_BOX_ATTRIBUTES = {"left": "xtl", "top": "ytl", "right": "xbr", "bottom": "ybr"}


def read_annotations(file: SourceFile, image_index: ImageIndex) -> Annotations:
    try:
        root = ElementTree.fromstring(file.read())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return _create_unreadable_annotations(file, f"it is not valid XML ({error})")
    rows = []
    for number, image in enumerate(root.findall("image[@name]"), 1):
        image_cells = {"file": image.attrib["name"]}
        if manifest.find_split_in_name(subset := image.get("subset", "")):
            image_cells["split"] = subset
        for element in image.findall("*[@label]"):
            if element.tag not in ("tag", "box"):
                raise UserError(
                    f"{file.name} has a {element.tag} for {image_cells['file']}. "
                    "Only tags and boxes can be read."
                )
            cells = image_cells | {"label": element.attrib["label"]}
            if element.tag == "box":
                cells |= {role: element.get(name, "") for role, name in _BOX_ATTRIBUTES.items()}
            rows.append(Row(file.name, number, cells))
    if not rows:
        return _create_unreadable_annotations(file, annotations.UNKNOWN_FORMAT)
    return Annotations("CVAT", rows)


def _create_unreadable_annotations(file: SourceFile, reason: str) -> Annotations:
    text = files.decode_text(file.read(), file.name)
    return annotations.create_unreadable_annotations(text, reason)
