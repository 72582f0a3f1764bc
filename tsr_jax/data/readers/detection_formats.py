"""Recognizes detection annotations, whose directories must not be mistaken for classes."""

import re
from collections.abc import Collection, Iterator, Sequence

from tsr_jax import files, images
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers.scene_formats import image_pairing
from tsr_jax.errors import UserError

YOLO, VOC, COCO = "YOLO", "Pascal VOC", "COCO"
_MAX_FILE_BYTES = 10**9

# Each format's extension, and the patterns that all of its files contain.
_SIGNATURES = {
    YOLO: (".txt", r"\A(\s|#.*+)*+\d[\d.eE+]*+([ \t;,]++-?[\d.][\d.eE+-]*+){4}"),
    VOC: (".xml", r"<annotation[\s>]", r"<(object|size|filename)>"),
    COCO: (".json", r'"images"\s*:', r'"annotations"\s*:', r'"categor(ies|y_id)"\s*:'),
    "LabelMe": (".json", r'"shapes"\s*:', r'"imagePath"\s*:'),
    "Label Studio": (".json", r'"(rectangle|polygon)labels"\s*:', r'"original_width"'),
    "Create ML": (".json", r'"coordinates"\s*:', r'"annotations"\s*:'),
}


def read_text(file: SourceFile, max_bytes: int = _MAX_FILE_BYTES) -> str:
    if file.size > max_bytes:
        raise UserError(f"{file.name} is larger than the limit of {max_bytes:,} bytes.")
    return files.decode_text(file.read(), file.name)


def has_signature(text: str, format_name: str) -> bool:
    return all(re.search(pattern, text) for pattern in _SIGNATURES[format_name][1:])


def iter_detection_files(
    source_files: Sequence[SourceFile], format_names: Collection[str] = tuple(_SIGNATURES)
) -> Iterator[tuple[SourceFile, str]]:
    """Yields each annotation file of one of `format_names`, with the name of its format."""
    image_stems: set[str] = set()
    for file in source_files:
        candidates = [name for name in format_names if _SIGNATURES[name][0] == file.extension]
        text = read_text(file) if candidates else ""
        format_name = next((name for name in candidates if has_signature(text, name)), None)
        if format_name == YOLO:  # Any table of numbers has its signature.
            image_stems = image_stems or {
                image_pairing.get_stem(f.name) for f in source_files if images.is_image_name(f.name)
            }
        if format_name and (
            format_name != YOLO or image_pairing.get_stem(file.name) in image_stems
        ):
            yield file, format_name
