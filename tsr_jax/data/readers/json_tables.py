"""Reads JSON labels: Label Studio's exports, Hugging Face's metadata.jsonl, and file-label maps."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tsr_jax import files, images
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import annotations, name_tables, tables
from tsr_jax.data.readers.annotations import Annotations, Row
from tsr_jax.data.readers.delimited_text import Table
from tsr_jax.data.readers.image_index import ImageIndex

_NON_WHITESPACE = re.compile(r"\S")


def read_annotations(file: SourceFile, image_index: ImageIndex) -> Annotations:
    text = files.decode_text(file.read(), file.name)
    try:
        content = _parse_documents(text)
    except (ValueError, RecursionError) as error:
        return annotations.create_unreadable_annotations(text, f"it is not valid JSON ({error})")
    if names := name_tables.parse_json_names(content):
        return names
    if isinstance(content, dict) and list(map(type, content.values())) == [list]:
        [content] = content.values()
    if isinstance(content, dict) and any(map(images.is_image_name, content)):
        content = [
            {"file": path} | (value if isinstance(value, dict) else {"label": value})
            for path, value in content.items()
        ]
    objects = content if isinstance(content, list) else [content]
    result = Annotations()
    if all(isinstance(item, dict) and {"data", "annotations"} <= item.keys() for item in objects):
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            result = Annotations("Label Studio", list(_iter_label_studio_rows(file.name, objects)))
    elif all(isinstance(item, dict) for item in objects):
        result = tables.interpret_table(_create_table(file.name, objects), image_index, "JSON")
    if result.rows or result.unused_reason != annotations.UNKNOWN_FORMAT:
        return result
    return annotations.create_unreadable_annotations(text, annotations.UNKNOWN_FORMAT)


def _parse_documents(text: str) -> Any:
    """Returns the one document in `text`, or the list of several, as in JSON Lines."""
    decoder, documents, position = json.JSONDecoder(), [], 0
    while start := _NON_WHITESPACE.search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        documents.append(document)
    return documents[0] if len(documents) == 1 else documents


def _create_table(name: str, objects: Sequence[Mapping[str, Any]]) -> Table:
    header = list(dict.fromkeys(key for item in objects for key in item))
    rows = [[_format_cell(item.get(key)) for key in header] for item in objects]
    return Table(name, header, list(enumerate(rows, 1)))


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)


def _iter_label_studio_rows(name: str, tasks: list[dict]) -> Iterator[Row]:
    """Each choice is a row, so that annotators who disagree give a conflict."""
    for number, task in enumerate(tasks, 1):
        path = task["data"].get("image") or next(iter(task["data"].values()), "")
        for annotation in task["annotations"]:
            for result in [] if annotation.get("was_cancelled") else annotation["result"]:
                if choices := result["value"].get("choices"):
                    yield Row(name, number, {"file": str(path), "label": _format_cell(choices)})
