"""Decides where the labels of a source are: in containers, in tables or in directory names."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from tsr_jax import signs
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import SourceManifest
from tsr_jax.data.readers import (
    annotations,
    class_directories,
    class_names,
    containers,
    cvat,
    detection_formats,
    json_tables,
    tables,
)
from tsr_jax.data.readers.annotations import Annotations, Row
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.errors import UserError

_ANNOTATION_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".lst", ".list", ".names"], tables),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_tables),
    ".xml": cvat,
}
_SPREADSHEET_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PREDICTIONS_NAME = re.compile(r".*submission.*|predictions\.csv")


def read_manifest(
    image_files: Sequence[SourceFile], other_files: Sequence[SourceFile], source: str
) -> tuple[SourceManifest, list[SourceFile]]:
    """Returns the manifest, and those of `other_files` that have no reader."""
    image_index = ImageIndex([*image_files, *other_files])
    container_splits = containers.find_containers(other_files, has_images=bool(image_files))
    detection_files = dict(detection_formats.iter_detection_files([*image_files, *other_files]))
    contents = {
        file.name: _read_annotations(file, image_index)
        for file in other_files
        if file.extension in _ANNOTATION_READERS and file not in detection_files
    }
    label_tables = {name: content for name, content in contents.items() if content.rows}
    unused_files = [f for f in other_files if f.name not in contents and f not in container_splits]

    if detection_files and all(name.endswith(".txt") for name in label_tables):
        file, format_name = next(iter(detection_files.items()))
        raise UserError(
            f"{source} has {format_name} detection labels, such as {file.name}, which cannot be "
            "read. Export them as YOLO, COCO or Pascal VOC."
        )
    if container_splits and label_tables:
        raise UserError(
            f"{source} has two sets of labelled images: {next(iter(container_splits)).name} and "
            f"those in {next(iter(label_tables))}. Move one of them out of the source."
        )
    if container_splits:
        result = containers.read_manifest(container_splits)
    elif label_tables:
        result = annotations.create_manifest(list(label_tables.values()), image_index)
        _add_splits_in_class_directories(result, image_files)
    else:
        _reject_spreadsheets(unused_files, source)
        result = class_directories.read_manifest(image_files)
    used_names = [*label_tables, *_apply_unlabeled_tables(result, contents, image_index)]

    result.problems += class_names.describe_similar_labels(result.labels)
    used_names += class_names.assign_class_names(result, contents)
    unused_tables = {name: contents[name] for name in sorted(contents.keys() - used_names)}
    labeled_names = {record.name for record in result.records} if label_tables else set()
    _reject_unreadable_tables(unused_tables, image_files, labeled_names, source)
    names_by_reason = collections.defaultdict(list)
    for name, content in unused_tables.items():
        names_by_reason[content.unused_reason].append(name)
    for reason, names in names_by_reason.items():
        result.notes.append(f"Not used, because {reason}: {manifest.format_names(names)}.")
    return result, unused_files


def has_label_table(files: Sequence[SourceFile]) -> bool:
    """Text files do not count: YOLO's labels and Pascal VOC's lists look like label lists."""
    candidates = [
        file
        for file in manifest.select_other_files(files)
        if file.extension in _ANNOTATION_READERS and file.extension not in (".txt", ".names")
    ]
    detection_files = dict(detection_formats.iter_detection_files(candidates))
    image_index = ImageIndex(files)
    return any(
        _read_annotations(f, image_index).rows for f in candidates if f not in detection_files
    )


def _read_annotations(file: SourceFile, image_index: ImageIndex) -> Annotations:
    if _PREDICTIONS_NAME.fullmatch(file.basename.lower()):
        return Annotations(unused_reason="its name says that it holds predictions")
    return _ANNOTATION_READERS[file.extension].read_annotations(file, image_index)


def _add_splits_in_class_directories(
    result: SourceManifest, image_files: Sequence[SourceFile]
) -> None:
    """Adds the splits that no table covers, such as train/CLASS/ beside test.csv."""
    table_splits = {record.split for record in result.records}
    labeled_names = {record.name for record in result.records}
    remaining_files = [
        file
        for file in image_files
        if file.name not in labeled_names
        and (manifest.find_split_in_path(file.name.rpartition("/")[0]) or "train")
        not in table_splits
    ]
    addition = class_directories.read_manifest(remaining_files)
    # Directories that share no name with the tables' classes may be cameras or batches.
    matches = signs.match_classes(list(addition.labels), list(result.labels))
    if any(index != signs.NO_CLASS for index in matches):
        result.records += addition.records
        result.format_name += f" and {addition.format_name}"


def _apply_unlabeled_tables(
    result: SourceManifest, contents: Mapping[str, Annotations], image_index: ImageIndex
) -> list[str]:
    """Takes splits, groups and boxes from tables without labels, and returns their names."""
    applied_names: list[str] = []
    # Lists of splits are applied together, so that an image in two of them is a conflict.
    for is_split_list in (True, False):
        completed_tables = {
            name: dataclasses.replace(content, rows=rows)
            for name, content in contents.items()
            if content.unlabeled_rows
            and bool(manifest.find_split_in_name(name.rpartition("/")[2])) == is_split_list
            and (rows := _complete_rows(content.unlabeled_rows, result, image_index))
        }
        if completed_tables:
            listed = annotations.create_manifest(list(completed_tables.values()), image_index)
            listed_names = {record.name for record in listed.records}
            result.records = [r for r in result.records if r.name not in listed_names]
            result.records += listed.records
            result.problems += listed.problems
            applied_names += completed_tables
    return applied_names


def _complete_rows(rows: list[Row], result: SourceManifest, image_index: ImageIndex) -> list[Row]:
    """Fills `rows` in from the uncropped records of `result`. Empty if it has none of them."""
    records = {record.name: record for record in result.records if record.box is None}
    table_split = manifest.find_split_in_name(rows[0].table_name.rpartition("/")[2])
    references = [(row.cells["file"], "", table_split) for row in rows]
    completed_rows = []
    for row, file in zip(rows, image_index.find_files(rows[0].table_name, references), strict=True):
        cells = {"label": ""}
        if isinstance(file, SourceFile) and (record := records.get(file.name)):
            cells = {"label": record.label, "group": record.group}
            cells |= {} if table_split else {"split": record.split}
        completed_rows.append(row._replace(cells=cells | row.cells))
    return completed_rows if any(row.cells["label"] for row in completed_rows) else []


def _reject_spreadsheets(files: Sequence[SourceFile], source: str) -> None:
    if names := [file.name for file in files if file.extension in _SPREADSHEET_EXTENSIONS]:
        raise UserError(
            f"{names[0]} in {source} may hold labels, but spreadsheets cannot be read. "
            "Save it as CSV, or move it out of the source."
        )


def _reject_unreadable_tables(
    contents: Mapping[str, Annotations],
    image_files: Sequence[SourceFile],
    labeled_names: Collection[str],
    source: str,
) -> None:
    """A table that cannot be read is harmless only if other tables label all of its images."""
    unlabeled_index = ImageIndex([file for file in image_files if file.name not in labeled_names])
    problems = [
        f"{name} lists images of the source, but {content.unused_reason}. "
        "Correct it, or move it out of the source."
        for name, content in contents.items()
        if any(map(unlabeled_index.contains_name, content.unreadable_paths))
    ]
    manifest.raise_data_errors(source, problems)
