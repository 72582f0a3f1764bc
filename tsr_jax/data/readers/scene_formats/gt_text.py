"""Reads scenes whose signs are boxed in a gt.txt, as GTSDB's are."""

import collections
import posixpath
import re
from collections.abc import Sequence

from tsr_jax import images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import columns, delimited_text, tables
from tsr_jax.data.readers.annotations import Row
from tsr_jax.data.readers.scene_formats.scene_manifest import Scene, SceneManifest
from tsr_jax.errors import UserError
from tsr_jax.files import decode_text, normalize_name

FORMAT_NAME = "gt.txt"
_DEFAULT_HEADER = ["file", "left", "top", "right", "bottom", "label"]
LINE_FORMAT = ";".join(_DEFAULT_HEADER)
_GTSDB_SCENE_COUNT = 900
_GTSDB_TEST_NUMBERS = range(600, 900)


def is_ground_truth(file: SourceFile) -> bool:
    return file.basename.lower() == "gt.txt"


def read_manifest(files: Sequence[SourceFile]) -> SceneManifest:
    """The images that a gt.txt names, and the others in their directories, which have no sign."""
    images_by_stem = collections.defaultdict(list)
    for file in files:
        if images.is_image_name(file.name):
            images_by_stem[_get_stem(file.name)].append(file)
    boxes_by_file = collections.defaultdict(list)
    directories, problems = set(), []
    for ground_truth in filter(is_ground_truth, files):
        directories.add(directory := posixpath.dirname(ground_truth.name))
        for row in _read_rows(ground_truth):
            try:
                path = posixpath.join(directory, row.cells["file"])
                file = _select_image(path, images_by_stem.get(_get_stem(path), []))
                box, label = columns.parse_box(row.cells), row.cells["label"]
                if box is None or not label:
                    raise UserError(f"it has no {'label' if box else 'box'}")
            except UserError as error:
                problems.append(f"{row}: {error}.")
                continue
            boxes_by_file[file].append((box, manifest.normalize_label(label)))
    manifest.raise_data_errors("gt.txt", problems)

    directories |= {posixpath.dirname(file.name) for file in boxes_by_file}
    # If a scene exists in two formats, the copy that no row names is not a scene without signs.
    boxed_stems = {_get_stem(file.name) for file in boxes_by_file}
    empty_files = [
        copies[0]
        for stem, copies in images_by_stem.items()
        if stem not in boxed_stems and posixpath.dirname(copies[0].name) in directories
    ]
    scene_files = sorted([*boxes_by_file, *empty_files])
    scenes = [
        Scene(file, split, list(dict.fromkeys(boxes_by_file[file])), [])
        for file, split in zip(scene_files, _assign_splits(scene_files), strict=True)
    ]
    used_names = {file.name for file in filter(is_ground_truth, files)}
    return SceneManifest(FORMAT_NAME, scenes, used_names=used_names)


def _read_rows(file: SourceFile) -> list[Row]:
    table = delimited_text.parse_table(decode_text(file.read(), file.name), file.name)
    if "file" not in columns.find_columns(table.header):
        if table.header or (table.rows and len(table.rows[0][1]) < len(_DEFAULT_HEADER)):
            raise UserError(f"The lines of {file.name} must be {LINE_FORMAT}.")
        table = table._replace(header=_DEFAULT_HEADER)
    roles = columns.find_columns(table.header) | columns.find_box_columns(table.header, file.name)
    if "label" not in roles:
        raise UserError(f"{file.name} has no label column. Its header must be {LINE_FORMAT}.")
    return list(tables.iter_rows(table, roles))


def _get_stem(path: str) -> str:
    """Copies of GTSDB are often converted to JPEG, and keep the gt.txt that names PPM files."""
    return normalize_name(posixpath.splitext(posixpath.normpath(path.replace("\\", "/")))[0])


def _select_image(path: str, candidates: list[SourceFile]) -> SourceFile:
    extension = posixpath.splitext(path)[1].lower()
    candidates = [file for file in candidates if file.extension == extension] or candidates
    if not candidates:
        raise UserError(f"{path} is missing")
    if len(candidates) > 1:
        raise UserError(f"{path} could be {candidates[0].name} or {candidates[1].name}")
    return candidates[0]


def _assign_splits(files: list[SourceFile]) -> list[str]:
    """By directory name, else by GTSDB's scene numbers if all files are named like them."""
    stems = [_get_stem(file.basename) for file in files]
    is_gtsdb = all(re.fullmatch(r"\d{5}", s) and int(s) < _GTSDB_SCENE_COUNT for s in stems)
    return [
        manifest.find_split_in_path(posixpath.dirname(file.name))
        or ("test" if is_gtsdb and int(stem) in _GTSDB_TEST_NUMBERS else "train")
        for file, stem in zip(files, stems, strict=True)
    ]
