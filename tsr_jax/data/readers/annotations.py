"""The common form of all label files, and its conversion to records."""

import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from tsr_jax import images, signs
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import Record, SourceManifest
from tsr_jax.data.readers import columns, delimited_text
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.errors import UserError
from tsr_jax.files import normalize_name

UNKNOWN_FORMAT = "it has no labels in a known format"
MISSING_VALUES = frozenset(["", "?", "-", "na", "n/a", "#n/a", "nan", "null"])
_INVALID_LABEL = re.compile(r"^#[A-Z/0]+[!?]$|^-?inf$|[\x00-\x1f]")


class Row(NamedTuple):
    table_name: str
    number: int
    cells: dict[str, str]  # By column role: "file", "label", and any of "split", "group", a box.

    def __str__(self) -> str:
        return f"{self.table_name}, row {self.number}"


@dataclasses.dataclass
class Annotations:
    """The content of one file: labels of images, names of classes, or neither."""

    format_name: str = ""
    rows: list[Row] = dataclasses.field(default_factory=list)
    gtsrb_layout: bool = False
    # Rows with a split, group or box, whose labels must come from elsewhere.
    unlabeled_rows: list[Row] = dataclasses.field(default_factory=list)
    class_names: dict[str, str] = dataclasses.field(default_factory=dict)
    has_class_ids: bool = True  # False if the ids in `class_names` are line positions.
    unused_reason: str = UNKNOWN_FORMAT
    # Images that the file seems to label in a way that cannot be read.
    unreadable_paths: list[str] = dataclasses.field(default_factory=list)


def create_unreadable_annotations(text: str, reason: str) -> Annotations:
    """For JSON or XML `text` that cannot be interpreted."""
    paths = list(filter(images.is_image_name, re.split(r'["<>]', text)))
    return Annotations(unused_reason=reason, unreadable_paths=paths)


def create_manifest(tables: Sequence[Annotations], image_index: ImageIndex) -> SourceManifest:
    result = SourceManifest(
        format_name=" and ".join(dict.fromkeys(table.format_name for table in tables)),
        gtsrb_layout=any(table.gtsrb_layout for table in tables),
    )
    first_rows: dict[tuple, tuple[Record, Row]] = {}
    all_rows = itertools.chain.from_iterable(table.rows for table in tables)
    for table_name, table_rows in itertools.groupby(all_rows, operator.attrgetter("table_name")):
        rows = list(table_rows)
        table_split = manifest.find_split_in_name(table_name.rpartition("/")[2])
        references = [
            (
                row.cells["file"],
                manifest.normalize_label(row.cells["label"]),
                manifest.find_split_in_name(row.cells.get("split", "")) or table_split,
            )
            for row in rows
        ]
        for row, file in zip(rows, image_index.find_files(table_name, references), strict=True):
            try:
                record = _create_file_record(row, file, table_split)
            except UserError as error:
                # Many copies of Kaggle's GTSRB keep Meta.csv without its images.
                if not row.cells["file"].lower().startswith("meta/"):
                    result.problems.append(f"{row}: {error}.")
                elif row is rows[0]:
                    result.notes.append(f"{row}: {error}.")
                continue
            first_record, first_row = first_rows.setdefault(
                (record.name, record.box), (record, row)
            )
            if first_row is not row and (conflict := _describe_conflict(record, first_record)):
                result.problems.append(f"{row} conflicts with {first_row}: {conflict}.")
    result.records = [record for record, _ in first_rows.values()]
    return result


def create_record(
    name: str, content: SourceFile | bytes, cells: dict[str, str], default_split: str
) -> Record:
    """Validates the label, split, group and box in `cells`."""
    label = manifest.normalize_label(cells["label"])
    if not label.isdecimal():
        _validate_label(label)
    split = manifest.find_split_in_name(cells["split"]) if "split" in cells else default_split
    if split is None:
        raise UserError(f"the split {cells['split']!r} is not train, validation or test")
    if group := cells.get("group", ""):
        group = normalize_name(manifest.normalize_label(group))
    group = group or manifest.parse_group(name, label)
    return Record(name, content, label, split, group, columns.parse_box(cells))


def _create_file_record(row: Row, file: SourceFile | str, table_split: str | None) -> Record:
    if isinstance(file, str):
        raise UserError(file if row.cells["file"] else "the file is empty")
    split = (
        table_split
        or manifest.find_split_in_path(file.name.rpartition("/")[0], row.cells["label"])
        or manifest.find_split_in_path(row.table_name.rpartition("/")[0], row.cells["label"])
    )
    return create_record(file.name, file, row.cells, split or "train")


@functools.lru_cache(maxsize=4096)
def _validate_label(label: str) -> None:
    if label.lower() in MISSING_VALUES:
        raise UserError(f"the label is empty{f' ({label})' if label else ''}")
    if _INVALID_LABEL.search(label):
        raise UserError(f"the label {label!r} is a spreadsheet error or has a control character")
    if re.fullmatch(r"-\d+", label) and int(label) != signs.NO_CLASS:
        raise UserError(f"the label {label} is out of range; -1 means none of the classes")
    if re.search(rf"{delimited_text.IMAGE_EXTENSION_PATTERN}\b", label, re.IGNORECASE):
        raise UserError(f"the label {label[:80]!r} contains a file name; close its quotes")
    if label[0] + label[-1] in ("[]", "{}") or re.fullmatch(r"\d+( \d+)+", label):
        raise UserError(f"the label {label[:80]} is not one class; give one class for each image")


def _describe_conflict(record: Record, other: Record) -> str | None:
    for field in ("label", "split", "group"):
        value, other_value = getattr(record, field), getattr(other, field)
        if normalize_name(value) != normalize_name(other_value):
            return f"{record.name} has the {field} {value!r} and the {field} {other_value!r}"
    return None
