"""Reads a YOLO dataset's class names and splits: data.yaml, obj.data and lists of names."""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import yaml

from tsr_jax import files
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers import detection_formats, name_tables
from tsr_jax.data.readers.scene_formats import split_lists
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest
from tsr_jax.errors import UserError

_MAX_FILE_BYTES = 10**6
_NAME_LIST = re.compile(r".*\.(names|labels)|_?(class(es|[_-]?names)?|labels|names)\.txt")
_DATASET_KEY = re.compile(r"""\b(names|nc)["']?\s*:""")
_YAML_NULLS = ("", "~", "null", "None")


class SplitEntry(NamedTuple):
    file_name: str  # Of the config.
    path: str  # Of a directory or a list, as written on the machine that made the dataset.
    split: str


@dataclasses.dataclass
class YoloConfig:
    names: dict[str, str] = dataclasses.field(default_factory=dict)  # By class id.
    entries: list[SplitEntry] = dataclasses.field(default_factory=list)
    has_keypoints: bool = False


def is_name_list(file: SourceFile) -> bool:
    return bool(_NAME_LIST.fullmatch(file.basename.lower()))


def read_config(candidates: Sequence[SourceFile], result: SceneManifest) -> YoloConfig:
    """Merges the config files among `candidates`, which must agree on the class names."""
    config, first_names = YoloConfig(), dict[str, tuple[str, str]]()
    for file in candidates:
        if not is_name_list(file) and file.extension not in (".yaml", ".yml", ".data"):
            continue
        text = detection_formats.read_text(file, _MAX_FILE_BYTES)
        if is_name_list(file):
            values: dict = {"names": name_tables.parse_names(text, file.name).class_names}
        elif file.extension == ".data":
            values = dict(re.findall(r"(?m)^[ \t]*(train|valid|test)[ \t]*=[ \t]*(.*\S)", text))
        else:
            values = _parse_yaml(text, file.name)
        if values:
            result.used_names.add(file.name)
        config.has_keypoints |= "kpt_shape" in values
        config.entries += _parse_entries(values, file.name)
        for key, name in _parse_names(values, file.name).items():
            first_name, first_file_name = first_names.setdefault(key, (name, file.name))
            if files.normalize_name(name) != files.normalize_name(first_name):
                raise UserError(
                    f"Class {key} is {first_name!r} in {first_file_name}, but {name!r} in "
                    f"{file.name}. Correct one of them, or move it out of the source."
                )
    config.names = {key: name for key, (name, _) in first_names.items()}
    return config


def read_splits(
    entries: Sequence[SplitEntry],
    image_files: Sequence[SourceFile],
    other_files: Sequence[SourceFile],
    result: SceneManifest,
) -> dict[SourceFile, str]:
    """The split of each image that `entries` cover, or else a list that is named after a split."""
    text_files = {file.name: file for file in other_files if file.extension == ".txt"}
    directories = {posixpath.dirname(file.name) for file in image_files}
    directories = {ancestor for directory in directories for ancestor in _list_ancestors(directory)}
    lists, splits_by_directory = [], collections.defaultdict(set)
    for entry in entries:
        is_list = entry.path.lower().endswith(".txt")
        name = _resolve_path(entry, text_files if is_list else directories)
        if name is None:
            result.notes.append(
                f"{entry.file_name} gives {entry.path} for {entry.split}, which is not in the "
                "source. The names of directories and lists give that split instead."
            )
        elif is_list:
            lists.append((text_files[name], entry.split))
        else:
            splits_by_directory[name].add(entry.split)
    covered_splits = {split for _, split in lists}.union(*splits_by_directory.values())
    lists += [
        (file, split)
        for file, split in split_lists.find_lists(other_files).items()
        if split not in covered_splits and file not in dict(lists)
    ]
    listed_splits = split_lists.read_lists(lists, image_files, result)
    for image in image_files:
        ancestors = _list_ancestors(posixpath.dirname(image.name))
        if splits := next(filter(None, map(splits_by_directory.get, ancestors)), None):
            listed_splits.setdefault(image, splits)
    return split_lists.select_splits(listed_splits, result)


def _parse_yaml(text: str, name: str) -> dict:
    if not _DATASET_KEY.search(text):
        return {}
    try:
        # BaseLoader leaves every scalar a string, so that the names no, on and 010 survive.
        values = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    is_dataset = isinstance(values, dict) and {"names", "train", "val"} & values.keys()
    return values if is_dataset else {}


def _parse_names(values: dict, file_name: str) -> dict[str, str]:
    names = values.get("names") or {}
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and isinstance(name, str) and name.strip()
        for key, name in names.items()
    ):
        raise UserError(f'"names" in {file_name} must be a list of names, or map ids to names.')
    class_count = values.get("nc")
    if names and isinstance(class_count, str) and class_count != str(len(names)):
        raise UserError(f"{file_name} has nc: {class_count}, but {len(names)} names.")
    return {manifest.normalize_label(str(key)): name for key, name in names.items()}


def _parse_entries(values: dict, file_name: str) -> list[SplitEntry]:
    root = values.get("path")
    root = root if isinstance(root, str) and root not in _YAML_NULLS else ""
    return [
        SplitEntry(file_name, posixpath.join(root, path), split)
        for key, paths in values.items()
        if key in ("train", "val", "valid", "validation", "test")
        and (split := manifest.parse_split_name(key))
        for path in (paths if isinstance(paths, list) else [paths])
        if isinstance(path, str) and path not in _YAML_NULLS
    ]


def _list_ancestors(directory: str) -> list[str]:
    """From `directory` itself to the root, which is ""."""
    components = directory.split("/") if directory else []
    return ["/".join(components[:count]) for count in range(len(components), -1, -1)]


def _resolve_path(entry: SplitEntry, names: Collection[str]) -> str | None:
    """The one of `names` that is the longest suffix of the path, seen from the config or above."""
    names_by_key = {files.normalize_name(name): name for name in names}
    components = files.normalize_name(entry.path).split("/")
    components = [component for component in components if component not in ("", ".", "..")]
    roots = _list_ancestors(files.normalize_name(posixpath.dirname(entry.file_name)))
    for start in range(len(components) or 1):
        # Without its first component, test/images would be the images of another split.
        if start and manifest.parse_split_name(components[start - 1]):
            continue
        for root in roots:
            if (key := posixpath.join(root, *components[start:])) in names_by_key:
                return names_by_key[key]
    return None
