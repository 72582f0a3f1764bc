"""Saves detected signs with their images, as a YOLO, COCO or Pascal VOC dataset."""

import abc
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple
from xml.etree import ElementTree

import yaml
from PIL import Image

from tsr_jax import boxes, files, images
from tsr_jax.boxes import Edges, Size
from tsr_jax.data.readers.scene_formats import voc
from tsr_jax.data.readers.scene_formats.scene_manifest import UNKNOWN_SIGN
from tsr_jax.errors import UserError
from tsr_jax.inference.results import Failure, Scene
from tsr_jax.outputs import OutputDirectory

# The traversal skips what the usual ledger lists, but these files are meant to be read as data.
_LEDGER_FILE = ".tsr_jax_dataset"
_MAX_STEM_BYTES = 200  # File names are limited to 255 bytes.
_MAX_JPEG_SIZE = 65_500
_JPEG_QUALITY = 95


class _Object(NamedTuple):
    class_index: int
    edges: Edges
    score: float


class _Format(abc.ABC):
    INDEX_FILE: ClassVar[str]  # Describes the whole dataset.
    IMAGE_DIRECTORY = "images"
    COPIED_EXTENSIONS: tuple[str, ...] = (".jpg", ".jpeg", ".png")

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    @abc.abstractmethod
    def add_image(self, name: str, size: Size, objects: list[_Object]) -> dict[str, str]:
        """Returns the content of the image's label file, if it has one, by path."""

    @abc.abstractmethod
    def format_index(self) -> str: ...


class _Yolo(_Format):
    INDEX_FILE = "data.yaml"

    def add_image(self, name: str, size: Size, objects: list[_Object]) -> dict[str, str]:
        lines = [
            "{} {:.8f} {:.8f} {:.8f} {:.8f}\n".format(index, *boxes.convert_to_yolo(edges, size))
            for index, edges, _ in objects
        ]
        return {f"labels/{Path(name).stem}.txt": "".join(lines)}

    def format_index(self) -> str:
        # Ultralytics requires both splits, and without a "path" resolves them beside this file.
        splits = dict.fromkeys(["train", "val"], self.IMAGE_DIRECTORY)
        content = splits | {"names": dict(enumerate(self.classes))}
        return yaml.safe_dump(content, allow_unicode=True, sort_keys=False)


class _Coco(_Format):
    INDEX_FILE = "annotations.json"

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._images: list[dict] = []
        self._annotations: list[dict] = []

    def add_image(self, name: str, size: Size, objects: list[_Object]) -> dict[str, str]:
        image_id = len(self._images) + 1
        self._images.append(
            {"id": image_id, "file_name": name, "width": size[0], "height": size[1]}
        )
        for class_index, edges, score in objects:
            self._annotations.append(
                {
                    "id": len(self._annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_index + 1,  # Many tools reserve 0 for the background.
                    "bbox": boxes.convert_to_coco(edges),
                    "area": int(boxes.compute_areas(edges)),
                    "iscrowd": 0,
                    "segmentation": [],
                    "score": round(score, 6),
                }
            )
        return {}

    def format_index(self) -> str:
        categories = [{"id": index, "name": name} for index, name in enumerate(self.classes, 1)]
        content = {"images": self._images, "annotations": self._annotations}
        return json.dumps({"info": {}, "licenses": [], "categories": categories, **content})


class _Voc(_Format):
    INDEX_FILE = "ImageSets/Main/trainval.txt"
    IMAGE_DIRECTORY = "JPEGImages"
    COPIED_EXTENSIONS = (".jpg",)

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(list(map(_replace_unprintable, classes)))
        self._stems: list[str] = []

    def add_image(self, name: str, size: Size, objects: list[_Object]) -> dict[str, str]:
        root = ElementTree.Element("annotation")
        _add_elements(root, folder=self.IMAGE_DIRECTORY, filename=name)
        _add_elements(ElementTree.SubElement(root, "size"), width=size[0], height=size[1], depth=3)
        for class_index, edges, _ in objects:
            element = ElementTree.SubElement(root, "object")
            class_name = self.classes[class_index]
            _add_elements(element, name=class_name, pose="Unspecified", truncated=0, difficult=0)
            corners = dict(zip(voc.BOX_TAGS, boxes.convert_to_voc(edges), strict=True))
            _add_elements(ElementTree.SubElement(element, "bndbox"), **corners)
        ElementTree.indent(root)
        self._stems.append(stem := Path(name).stem)
        return {f"Annotations/{stem}.xml": ElementTree.tostring(root, "unicode") + "\n"}

    def format_index(self) -> str:
        return "".join(f"{stem}\n" for stem in self._stems)


_FORMATS: dict[str, type[_Format]] = {"yolo": _Yolo, "coco": _Coco, "voc": _Voc}


def save_dataset(
    results: Iterable[tuple[Scene | Failure, Image.Image | None]],
    output_path: Path,
    format_name: str,
    classes: Sequence[str],
    input_paths: Sequence[str | Path],
) -> Iterator[Scene | Failure]:
    """Saves what `Predictor.scan(input_paths)` yields into `output_path`, and yields the results.

    `classes` are the classifier's. Only the same format, classes and inputs may replace a dataset.
    """
    real_paths = [os.path.realpath(path) for path in input_paths]
    if parent := next(filter(output_path.resolve().is_relative_to, real_paths), None):
        raise UserError(f"--out must be outside {parent}, or its images would become inputs.")
    class_indices = {name: i for i, name in enumerate(dict.fromkeys([*classes, UNKNOWN_SIGN]))}
    annotation_format = _FORMATS[format_name](list(class_indices))
    digest = files.compute_hex_hash(json.dumps([real_paths, list(classes)]).encode())
    origin = f"detect --format={format_name} {real_paths[0]}, digest {digest}"
    directory = OutputDirectory(output_path, _LEDGER_FILE)
    directory.require_writable([other.INDEX_FILE for other in _FORMATS.values()], origin)

    def write_file(name: str, content: bytes, file_origin: str) -> None:
        with directory.create_file(name, file_origin) as path:
            path.write_bytes(content)

    used_stems = {"gt": 1}  # A label file named gt.txt would be read as GTSDB's format.
    image_count, is_complete = 0, False
    try:
        for scene, image in results:
            if isinstance(scene, Scene) and image:
                extension, content = _encode_image(scene, image, annotation_format)
                name = _create_stem(scene, used_stems) + extension
                objects = [
                    _Object(
                        class_indices[sign.name if sign.known else UNKNOWN_SIGN],
                        boxes.convert_to_edges(sign.box),
                        sign.confidence if sign.known else sign.objectness,
                    )
                    for sign in scene.signs
                ]
                # Cameras reuse file names, so the content identifies the input.
                image_origin = f"{origin}, image {files.compute_hex_hash(content)}"
                write_file(f"{annotation_format.IMAGE_DIRECTORY}/{name}", content, image_origin)
                for path, text in annotation_format.add_image(name, image.size, objects).items():
                    write_file(path, text.encode(), image_origin)
                image_count += 1
            yield scene
        is_complete = True
    finally:
        # An interrupted first run leaves a valid dataset; a later one keeps the longer index.
        if image_count and (is_complete or not directory.is_output(annotation_format.INDEX_FILE)):
            index = annotation_format.format_index()
            write_file(annotation_format.INDEX_FILE, index.encode(), origin)


def _encode_image(
    scene: Scene, image: Image.Image, annotation_format: _Format
) -> tuple[str, bytes]:
    """Returns an extension and a file that needs no rotation, on which tools disagree."""
    path = Path(str(scene.file))
    if scene.frame is None and path.suffix.lower() in annotation_format.COPIED_EXTENSIONS:
        content = path.read_bytes()
        if images.read_header(content).orientation == 1:
            return path.suffix.lower(), content
    if max(image.size) > _MAX_JPEG_SIZE:
        return ".png", images.encode_image(image, "PNG")
    return ".jpg", images.encode_image(image, "JPEG", quality=_JPEG_QUALITY, subsampling=0)


def _create_stem(scene: Scene, use_counts: dict[str, int]) -> str:
    """A file name without extension that is not yet in `use_counts`, to which it is added."""
    stem = os.fsdecode(os.fsencode(Path(str(scene.file)).stem)[:_MAX_STEM_BYTES])
    # VOC's lists are split at whitespace, and a leading dot would hide the file.
    stem = re.sub(r'[\s\\"]|^\.', "_", _replace_unprintable(stem))
    stem += "" if scene.stream is None else f"_stream{scene.stream}"
    stem += "" if scene.frame is None else f"_frame{scene.frame:06}"
    candidate, key = stem, files.normalize_name(stem)
    while files.normalize_name(candidate) in use_counts:
        use_counts[key] += 1
        candidate = f"{stem}-{use_counts[key]}"
    use_counts[files.normalize_name(candidate)] = 1
    return candidate


def _replace_unprintable(text: str) -> str:
    """XML cannot hold control characters, nor UTF-8 the undecodable bytes of a file name."""
    return "".join(character if character.isprintable() else "_" for character in text)


def _add_elements(parent: ElementTree.Element, **values: object) -> None:
    for tag, value in values.items():
        ElementTree.SubElement(parent, tag).text = str(value)
