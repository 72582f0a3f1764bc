"""Parses files that give names to numbered classes: tables, lists and JSON."""

import collections
import contextlib
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tsr_jax import files, images
from tsr_jax.data import manifest
from tsr_jax.data.readers import columns, delimited_text
from tsr_jax.data.readers.annotations import Annotations
from tsr_jax.data.readers.delimited_text import Table
from tsr_jax.errors import UserError

_NO_MATCH = "the classes that it names are not the numbered classes of the data"
_NAME_FILE = re.compile(r"class|label|name|synset|categor", re.IGNORECASE)
_ID_HEADING = re.compile(r"(class|label|category|sign)?(id|index|idx|number|no)|class|label|target")
_NAME_HEADING = re.compile(r".*name|label|class|category|sign|description|meaning")


def find_name_table(text: str, table: Table) -> Annotations | None:
    """Parses "id,name" rows if the file's headings or its name show that it names classes."""
    headings = list(map(columns.normalize_heading, table.header))
    if not any(map(_ID_HEADING.fullmatch, headings)) and not _has_name_file_name(table):
        return None
    names = _parse_id_table(table) or _parse_numbered_lines(text)
    # Repeated values are the labels of images, but real name tables repeat a few names too.
    repeat_count = len(names) - len(set(names.values()))
    max_repeat_count = len(names) // 3 * any(heading.endswith("name") for heading in headings)
    return _create_name_table(names) if repeat_count <= max_repeat_count else None


def find_name_list(text: str, table: Table) -> Annotations | None:
    """Parses one name a line if the file's name shows that it names classes."""
    is_list = _has_name_file_name(table) and not _has_columns(table)
    return _create_name_list(text.splitlines()) if is_list else None


def parse_json_names(content: Any) -> Annotations | None:
    """Accepts ["Stop", ...], {"0": "Stop", ...} and {"Stop": 0, ...}."""
    if not isinstance(content, list | dict) or not all(isinstance(item, str) for item in content):
        return None
    if any(map(images.is_image_name, content)):
        return None
    if isinstance(content, list):
        return _create_name_list(content)
    if not all(isinstance(value, int | str) for value in content.values()):
        return None
    rows = [(0, [key, str(value)]) for key, value in content.items()]
    return _create_name_table(_parse_id_table(Table("", [], rows)))


def read_names_file(path: str) -> Annotations:
    """Reads the file that `data.classes` names."""
    try:
        text = files.decode_text(Path(path).expanduser().read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read data.classes {path}: {error.strerror}.") from None
    return parse_names(text, path)


def parse_names(text: str, path: str) -> Annotations:
    """Parses a file that is known to name classes."""
    result = None
    with contextlib.suppress(ValueError):
        result = parse_json_names(json.loads(text))
    table = delimited_text.parse_table(text, path)
    result = result or _create_name_table(_parse_id_table(table) or _parse_numbered_lines(text))
    if result := result or _create_name_list([] if _has_columns(table) else text.splitlines()):
        return result
    raise UserError(
        f"{path} needs one name a line, or a column of distinct class numbers and one of names."
    )


def find_repeated_names(names: Collection[str]) -> list[str]:
    counts = collections.Counter(map(files.normalize_name, names))
    return [name for name in names if counts[files.normalize_name(name)] > 1]


def _has_name_file_name(table: Table) -> bool:
    return bool(_NAME_FILE.search(table.name.rpartition("/")[2]))


def _has_columns(table: Table) -> bool:
    return bool(table.header) and all(len(cells) > 1 for _, cells in table.rows)


def _create_name_table(names: dict[str, str]) -> Annotations | None:
    return Annotations(class_names=names, unused_reason=_NO_MATCH) if names else None


def _create_name_list(lines: Sequence[str]) -> Annotations | None:
    names = {str(index): name for index, name in enumerate(filter(None, map(str.strip, lines)))}
    result = Annotations(class_names=names, has_class_ids=False, unused_reason=_NO_MATCH)
    return result if names else None


def _parse_id_table(table: Table) -> dict[str, str]:
    width = len(table.header) or max((len(cells) for _, cells in table.rows), default=0)
    rows = [(cells + [""] * width)[:width] for _, cells in table.rows]
    id_columns, name_columns = [], []
    for index, texts in enumerate(zip(*rows, strict=True)):
        heading = columns.normalize_heading(table.header[index]) if table.header else ""
        cells = list(map(manifest.normalize_label, texts))
        if all(cell.isdecimal() for cell in cells):
            # In "Limit 30", the number is part of the name.
            if len(set(cells)) == len(cells) and (heading or not index or {"0", "1"} & {*cells}):
                id_columns.append((bool(_ID_HEADING.fullmatch(heading)), cells))
        elif all(cells):
            rank = bool(_NAME_HEADING.fullmatch(heading)) + heading.endswith("name")
            name_columns.append((rank, [" ".join(text.split()) for text in texts]))
    if not id_columns or not name_columns:
        return {}
    if any(any(cells[width:]) for _, cells in table.rows):
        raise UserError(f"{table.name} has rows with more cells than its header. Quote the names.")
    ids, names = (
        max(options, key=lambda column: column[0])[1] for options in (id_columns, name_columns)
    )
    return dict(zip(ids, names, strict=True))


def _parse_numbered_lines(text: str) -> dict[str, str]:
    """Parses "0 Stop" or "0: Stop" lines. In "30 zone", the number is part of the name."""
    lines = filter(None, map(str.strip, text.splitlines()))
    matches = [re.fullmatch(r"(\d{1,9})[\s:=]+(.*[^\d\s].*)", line) for line in lines]
    names = {str(int(match[1])): match[2] for match in matches if match}
    return names if len(names) == len(matches) and {"0", "1"} & names.keys() else {}
