"""Interprets a table: a label column, one-hot columns, a headerless list, or class names."""

import itertools
import json
from collections.abc import Iterator, Sequence

from tsr_jax import files, images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import columns, delimited_text, name_tables
from tsr_jax.data.readers.annotations import MISSING_VALUES, Annotations, Row
from tsr_jax.data.readers.delimited_text import Table
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.errors import UserError

_TSRD_HEADER = ["file", "width", "height", "left", "top", "right", "bottom", "label"]
_FLAGS = {"1": True, "true": True, "0": False, "false": False, "": False}
_SAMPLE_ROW_COUNT = 20

Columns = dict[str, list[int]]


def read_annotations(file: SourceFile, image_index: ImageIndex) -> Annotations:
    text = files.decode_text(file.read(), file.name)
    table = delimited_text.parse_table(text, file.name)
    if not table.rows and (not text.strip() or "file" in columns.find_columns(table.header)):
        return Annotations(unused_reason="it has no rows")
    has_file_column = _has_file_column(table)
    if not has_file_column and (names := name_tables.find_name_table(text, table)):
        return names
    result = Annotations()
    if file.extension in (".csv", ".tsv") or not _is_prose(text, table):
        result = interpret_table(table, image_index, "CSV" if table.header else "label list")
    if has_file_column or result.rows or result.unreadable_paths:
        return result
    return name_tables.find_name_list(text, table) or result


def interpret_table(table: Table, image_index: ImageIndex, format_name: str) -> Annotations:
    file_index = _find_file_column(table, image_index)
    if file_index is None:
        return Annotations()
    paths = _get_column(table, file_index)
    if not table.header:
        header = _infer_header(table, file_index)
        if header is None:
            reason = (
                f"it has no header, and its columns are ambiguous ({table.rows[0][1]}); "
                'it needs a header such as "file,label" or "file,left,top,right,bottom,label"'
            )
            return Annotations(unused_reason=reason, unreadable_paths=paths)
        table = table._replace(header=header)

    roles = columns.find_columns(table.header)
    roles.setdefault("file", [file_index])
    if "split" not in roles and (split_indices := _find_split_columns(table, roles)):
        roles["split"] = split_indices
    headings = list(map(columns.normalize_heading, table.header))
    may_be_one_hot = "label" not in roles or table.name.endswith("_classes.csv")
    if may_be_one_hot and (rows := _read_one_hot_rows(table, roles)):
        return Annotations("one-hot CSV", rows)
    roles |= columns.find_box_columns(table.header, table.name)
    used_indices = {index for indices in roles.values() for index in indices}
    other_indices = [
        index
        for index, heading in enumerate(table.header)
        if index not in used_indices
        and not columns.is_metadata_heading(heading)
        and any(_get_column(table, index))
    ]
    if is_label_studio := "annotationid" in headings:
        format_name = "Label Studio"
        if len(other_indices) == 1:  # The label column is named after the project's control.
            roles.setdefault("label", other_indices)
    if "label" not in roles:
        reason = f"it has no label column among {manifest.format_names(table.header)}"
        if other_indices:
            reason += '; the heading of the classes must be "label"'
            return Annotations(unused_reason=reason, unreadable_paths=paths)
        has_content = len(roles) > 1 or manifest.find_split_in_name(table.name.rpartition("/")[2])
        rows = list(iter_rows(table, roles)) if has_content else []
        return Annotations(format_name, unlabeled_rows=rows, unused_reason=reason)

    rows = list(iter_rows(table, roles))
    if all(row.cells["label"].lower() in MISSING_VALUES for row in rows):
        return Annotations(unused_reason="its label column is empty")
    if is_label_studio:  # A skipped task has a row without a label.
        rows = [row for row in rows if row.cells["label"]]
    for index in other_indices:
        if headings[index] in columns.LABEL_HEADINGS:
            _require_consistent_labels(table, roles["label"][0], index)
    return Annotations(format_name, rows, gtsrb_layout="roix1" in headings)


def iter_rows(table: Table, roles: Columns) -> Iterator[Row]:
    width = len(table.header)
    first_indices = [(role, indices[0]) for role, indices in roles.items()]
    repeated_roles = [(role, indices) for role, indices in roles.items() if len(indices) > 1]
    for number, cells in table.rows:
        if len(cells) != width:
            if any(cells[width:]):
                raise UserError(
                    f"{table.name}, row {number} has more cells than the header's {width}. "
                    "Quote cells that contain the delimiter."
                )
            cells = cells + [""] * (width - len(cells))
        for role, indices in repeated_roles:
            if len({cells[index] for index in indices}) > 1:
                raise UserError(
                    f"{table.name}, row {number}: two {role} columns disagree. Remove one of them."
                )
        yield Row(table.name, number, {role: cells[index] for role, index in first_indices})


def _get_column(table: Table, index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for _, cells in table.rows]


def _has_file_column(table: Table) -> bool:
    cells = [cell for _, cells in table.rows[:_SAMPLE_ROW_COUNT] for cell in cells]
    return "file" in columns.find_columns(table.header) or any(map(images.is_image_name, cells))


def _is_prose(text: str, table: Table) -> bool:
    """Whether a text file merely mentions images: most of its lines are not rows of one width."""
    widths = [len(cells) for _, cells in table.rows]
    image_row_count = sum(any(map(images.is_image_name, cells)) for _, cells in table.rows)
    row_count = image_row_count or (widths.count(widths[0]) if widths else 0)
    line_count = sum(bool(line.strip()) and line[0] != "#" for line in text.splitlines())
    has_header = "file" in columns.find_columns(table.header)
    return row_count + has_header < max(2, line_count / 2)


def _find_file_column(table: Table, image_index: ImageIndex) -> int | None:
    """By its heading, else by image extensions, else by ids that are names of images."""
    if indices := columns.find_columns(table.header).get("file"):
        return indices[0]
    sample = table._replace(rows=table.rows[:_SAMPLE_ROW_COUNT])
    width = len(table.header or (table.rows[0][1] if table.rows else []))
    sample_columns = [_get_column(sample, index) for index in range(width)]
    for index, cells in enumerate(sample_columns):
        if any(map(images.is_image_name, cells)):
            return index
    headings = list(map(columns.normalize_heading, table.header))
    for index, cells in enumerate(sample_columns):
        is_id_heading = bool(headings) and headings[index] in columns.ID_HEADINGS
        # Under any other heading, small numbers would match numbered images by chance.
        is_candidate = is_id_heading or (
            len(set(cells)) == len(cells) > 1
            and (not all(map(delimited_text.is_number, cells)) or (index == 0 and width == 2))
        )
        if is_candidate and 2 * sum(map(image_index.contains_name, cells)) > len(cells):
            return index
    return None


def _find_split_columns(table: Table, roles: Columns) -> list[int]:
    """The columns without a role in which every cell is the name of a split."""
    return [
        index
        for index in range(len(table.header))
        if table.rows
        and not any(index in indices for indices in roles.values())
        and all(manifest.parse_split_name("".join(row[index : index + 1])) for _, row in table.rows)
    ]


def _infer_header(table: Table, file_index: int) -> list[str] | None:
    """The header of a headerless table, if its columns can have only one meaning."""
    width = max(len(cells) for _, cells in table.rows)
    cell_columns = [_get_column(table, index) for index in range(width)]
    header = ["label" if any(cells) else "" for cells in cell_columns]
    header[file_index] = "file"
    if header[: len(_TSRD_HEADER) + 1] in (["file", *["label"] * 7], ["file", *["label"] * 7, ""]):
        return _TSRD_HEADER if _has_boxes_within_sizes(cell_columns[1:7]) else None
    for index in _find_split_columns(table._replace(header=header), {"file": [file_index]}):
        header[index] = "split"
    return header if header.count("label") <= 1 else None


def _has_boxes_within_sizes(cell_columns: Sequence[list[str]]) -> bool:
    """Whether the columns are width, height, left, top, right, bottom in nearly all rows."""
    rows = [
        [float(cell.replace(",", ".")) for cell in cells]
        for cells in zip(*cell_columns, strict=True)
        if all(map(delimited_text.is_number, cells))
    ]
    valid_count = sum(
        left < right <= width and top < bottom <= height
        for width, height, left, top, right, bottom in rows
    )
    return valid_count > 0.9 * len(rows)


def _read_one_hot_rows(table: Table, roles: Columns) -> list[Row]:
    """Rows of a table with a 0/1 column for each class, or none if it is not such a table."""
    is_roboflow = table.name.endswith("_classes.csv")
    flags_by_index = {}
    for index, heading in enumerate(table.header):
        if index not in roles["file"] and (is_roboflow or not columns.is_metadata_heading(heading)):
            cells = map(manifest.normalize_label, _get_column(table, index))
            flags = [_FLAGS.get(cell.lower()) for cell in cells]
            if heading and flags.count(None) < len(flags) / 4:
                flags_by_index[index] = flags
    flags_by_row = list(zip(*flags_by_index.values(), strict=True))
    single_label_count = sum(flags.count(True) == 1 for flags in flags_by_row)
    is_one_hot = len(flags_by_index) > 1 and single_label_count >= 0.8 * len(table.rows)
    header = ["" if index in flags_by_index else text for index, text in enumerate(table.header)]
    roles = columns.find_columns(header) | {"file": roles["file"]}
    if "label" in roles or not (is_one_hot or (is_roboflow and flags_by_index)):
        return []
    roles |= columns.find_box_columns(header, table.name)
    classes, rows = [table.header[index] for index in flags_by_index], []
    for row, row_flags in zip(iter_rows(table, roles), flags_by_row, strict=True):
        if None in row_flags:
            raise UserError(f"{row}: the column {classes[row_flags.index(None)]} must be 0 or 1.")
        labels = list(itertools.compress(classes, row_flags))
        if labels and labels != ["Unlabeled"]:  # Roboflow's column for images without a class.
            label = labels[0] if len(labels) == 1 else json.dumps(labels, ensure_ascii=False)
            rows.append(row._replace(cells=row.cells | {"label": label}))
    return rows


def _require_consistent_labels(table: Table, label_index: int, other_index: int) -> None:
    """A second label column may rename the classes or merge them, but not divide them."""
    other_labels: dict[str, str] = {}
    cell_columns = _get_column(table, label_index), _get_column(table, other_index)
    for (number, _), label, other_label in zip(table.rows, *cell_columns, strict=True):
        other_label = files.normalize_name(manifest.normalize_label(other_label))
        if other_label and other_labels.setdefault(label, other_label) != other_label:
            raise UserError(
                f"{table.name}, row {number}: the columns {table.header[label_index]} and "
                f"{table.header[other_index]} give different classes. Remove or rename one."
            )
