"""Splits CSV, TSV and "path label" text into a header and rows of cells."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tsr_jax import images
from tsr_jax.data.readers import columns
from tsr_jax.errors import UserError

_DELIMITERS = ",;\t| "
_SAMPLE_ROW_COUNT = 40  # The header must be among these.
IMAGE_EXTENSION_PATTERN = "(?:{})".format("|".join(map(re.escape, images.EXTENSIONS)))
_PATH_AND_LABEL = re.compile(rf"(.+?{IMAGE_EXTENSION_PATTERN})\s+(.+)", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d*)?(?:[eE][+-]\d+)?")

NumberedRow = tuple[int, list[str]]  # A one-based line number and the stripped cells.


class Table(NamedTuple):
    name: str
    header: list[str]  # Empty if the file has none.
    rows: list[NumberedRow]


def parse_table(text: str, name: str) -> Table:
    """Skips title rows, blank rows, comment lines and repeats of the header."""
    samples: dict[str, list[NumberedRow]] = {delimiter: [] for delimiter in _DELIMITERS}
    for delimiter, sample in samples.items():
        with contextlib.suppress(UserError):  # A wrong delimiter can unbalance the quotes.
            sample.extend(itertools.islice(_iter_rows(text, delimiter, name), _SAMPLE_ROW_COUNT))
    delimiter, first_index, has_header = _find_layout(samples)
    rows = list(_iter_rows(text, delimiter, name))[first_index:]
    header = rows[0][1] if has_header else []
    return Table(name, header, [row for row in rows if row[1] != header])


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _iter_rows(text: str, delimiter: str, name: str) -> Iterator[NumberedRow]:
    lines = io.StringIO(text, newline="")
    if delimiter == " ":
        rows: Iterator[NumberedRow] = enumerate(map(_split_at_whitespace, lines), 1)
    else:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    line_number = 0
    try:
        for line_number, cells in rows:
            if any(cells) and not (len(cells) == 1 and cells[0].startswith(("# ", "```"))):
                yield line_number, cells
    except csv.Error as error:
        raise UserError(f"{name}, row {line_number + 1}: {error}. Close its quotes.") from None


def _split_at_whitespace(line: str) -> list[str]:
    """A path and a label may both contain spaces: the path's extension separates them."""
    line = line.replace('"', "").strip()
    if line.startswith("# "):
        return []
    if not (match := _PATH_AND_LABEL.fullmatch(line)):
        return [line] if images.is_image_name(line) else line.split()
    words = match[2].split()
    return [match[1], *words] if all(map(is_number, words)) else [match[1], match[2]]


def _find_layout(samples: dict[str, list[NumberedRow]]) -> tuple[str, int, bool]:
    """Returns the delimiter, the index of the first row, and whether that row is a header."""
    for delimiter, rows in samples.items():
        for index, (_, cells) in enumerate(rows):
            roles = columns.find_columns(cells)
            is_prose = delimiter == " " and len(cells) > len(roles) + 4
            if "file" in roles and "label" in roles and not is_prose:
                return delimiter, index, True

    # Otherwise the delimiter is the one that gives most rows several cells, or any an image name.
    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [cells for _, cells in samples[delimiter] if len(cells) > 1]
        image_rows = [cells for cells in rows if any(map(_is_image_cell, cells))]
        if delimiter == " ":  # Without an image name, spaces separate only an id from a number.
            is_id_list = all(len(cells) == 2 and is_number(cells[1]) for cells in rows)
            return len(image_rows), len(rows) * is_id_list
        return len(image_rows), len(rows)

    delimiter = max(samples, key=score_delimiter)
    sample = [cells for _, cells in samples[delimiter]]
    widths = [sum(map(bool, cells)) for cells in sample]
    image_indices = [i for i, cells in enumerate(sample) if any(map(_is_image_cell, cells))]
    if image_indices:
        index = image_indices[0]
        has_header = index > 0 and widths[index - 1] >= widths[index]
        return delimiter, index - has_header, has_header
    typical_width = sorted(widths or [0])[len(widths) // 2]
    index = next((i for i, width in enumerate(widths) if width >= typical_width), 0)
    # Above rows that contain numbers, a header is the row that has none.
    has_numbers = [any(map(is_number, cells)) for cells in sample[index:]]
    while len(has_numbers) > 1 and not any(has_numbers[:2]) and has_numbers[-1]:
        index, has_numbers = index + 1, has_numbers[1:]
    has_header = len(has_numbers) > 1 and (
        (has_numbers[1] and not has_numbers[0])
        or any(
            columns.normalize_heading(cell) in (*columns.FILE_HEADINGS, *columns.ID_HEADINGS)
            for cell in sample[index]
        )
    )
    return delimiter, index, has_header


def _is_image_cell(cell: str) -> bool:
    return images.is_image_name(cell) and not re.search(r"[;\t|]", cell)
