"""Reads one directory per class, with or without split directories above or below them."""

import collections
from collections.abc import Sequence

from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import Record, SourceManifest
from tsr_jax.errors import UserError
from tsr_jax.files import normalize_name

_NON_CLASS_NAMES = frozenset(
    ["images", "image", "imgs", "img", "photos", "pictures", "jpegimages", "data", "dataset"]
    + ["no_label", "unlabeled", "unlabelled"]
)

Directory = tuple[str, ...]  # The components of a path.


def read_manifest(image_files: Sequence[SourceFile]) -> SourceManifest:
    """Images outside every class directory get no record."""
    files_by_directory = collections.defaultdict(list)
    for file in image_files:
        files_by_directory[tuple(file.name.split("/")[:-1])].append(file)
    result = SourceManifest(format_name="class directories")
    identities = set()
    for split, class_paths in _group_by_split(list(files_by_directory)).items():
        for directory, label in _find_labels(class_paths, result.notes).items():
            for file in files_by_directory[directory]:
                # Some copies of GTSRB contain both Train and train.
                if (identity := (normalize_name(file.name), file.size)) not in identities:
                    identities.add(identity)
                    group = manifest.parse_group(file.name, label)
                    result.records.append(Record(file.name, file, label, split, group))
    result.gtsrb_layout = all(record.group for record in result.records if record.split == "train")
    return result


def _group_by_split(directories: list[Directory]) -> dict[str, dict[Directory, Directory]]:
    """Maps each split to its directories, and each of those to the part that names its class."""
    below, above = (collections.defaultdict[str, dict](dict) for _ in range(2))
    split_names, other_paths = set(), {}
    for directory in directories:
        if (index := _find_split_index(directory)) is not None:
            split = str(manifest.find_split_in_name(directory[index]))
            split_names.add(directory[index])
            below[split][directory] = directory[index + 1 :]
            above[split][directory] = directory[:index]
        elif directory:
            other_paths[directory] = directory

    # A class may be called "train crossing", so one such name among others is not a split.
    is_class_name = len(below) == 1 and not any(map(manifest.parse_split_name, split_names))
    has_classes = any(
        any(map(_is_class_name, p)) for paths in below.values() for p in paths.values()
    )
    if not below or (is_class_name and (other_paths or not has_classes)):
        return {"train": {directory: directory for directory in directories}}
    if has_classes:
        return {"train": other_paths} | below
    if len(below) > 1 and len(set(above["train"].values())) > 1:  # Stop/train, Stop/test.
        return above
    if not other_paths:
        return {}
    # Split directories without classes, beside class directories. A train is also a sign.
    is_train_class = below.keys() == {"train"}
    return {
        "train": {
            directory: directory
            for directory in directories
            if is_train_class or not any(map(manifest.parse_split_name, directory[-1:]))
        }
    }


def _find_split_index(directory: Directory) -> int | None:
    splits = {
        i: split for i, n in enumerate(directory) if (split := manifest.find_split_in_name(n))
    }
    # In train/test track/ and train/train crossing/monday/, the second component is the class.
    indices = [index for index in splits if index < len(directory) - 1] or list(splits)
    exact_indices = [
        index
        for index in indices
        if splits[index] == splits[indices[-1]] and manifest.parse_split_name(directory[index])
    ]
    return max(exact_indices or indices, default=None)


def _find_labels(class_paths: dict[Directory, Directory], notes: list[str]) -> dict[Directory, str]:
    level = _find_class_level(list(class_paths.values()))
    labels, parents_by_child = {}, collections.defaultdict(set)
    for directory, path in class_paths.items():
        if len(path) > level and _is_class_name(path[level]):
            labels[directory] = manifest.normalize_label(path[level])
            for child in filter(_is_class_name, path[level + 1 :]):
                if (child := manifest.normalize_label(child)) != labels[directory]:
                    parents_by_child[child].add(labels[directory])

    classes = set(labels.values())
    if {label.lower() for label in classes} == {"train"}:  # As in train/train/1.png.
        return {}
    leaf_classes = {label for d, label in labels.items() if len(class_paths[d]) == level + 1}
    # Subdirectories that repeat in several classes, or repeat the classes, may be the classes.
    repeated_children = sorted(
        child
        for child, parents in parents_by_child.items()
        if len(parents) > 1 or child in leaf_classes
    )
    if len(repeated_children) > 1 or leaf_classes.intersection(repeated_children):
        parents = sorted(set().union(*(parents_by_child[child] for child in repeated_children)))
        raise UserError(
            f"Cannot tell the classes: {manifest.format_names(parents)} would be classes, but so "
            f"would their subdirectories {manifest.format_names(repeated_children)}. Remove copies "
            "and zips of the data from the source, name split directories train, val and test, "
            'or add a labels.csv with the columns "file,label".'
        )
    if parents_by_child:
        notes.append(
            f"The subdirectories {manifest.format_names(sorted(parents_by_child))} are not "
            f"classes. They are part of the classes {manifest.format_names(sorted(classes))}."
        )
    return labels


def _find_class_level(paths: list[Directory]) -> int:
    """The depth at which `paths` first differ, or that of the innermost name if they do not."""
    deepest_path = max(paths, key=len, default=())
    # Images above all others, such as a preview, say nothing about the classes.
    leaves = [path for path in paths if path == deepest_path or path != deepest_path[: len(path)]]
    names_by_level = [set(map(normalize_name, names)) for names in zip(*leaves, strict=False)]
    level = next(
        (i for i, names in enumerate(names_by_level) if len(names) > 1), len(names_by_level)
    )
    return level - 1 if level == len(deepest_path) > 0 else level


def _is_class_name(name: str) -> bool:
    is_split = manifest.parse_split_name(name) and name.lower() != "train"
    return name.lower() not in _NON_CLASS_NAMES and not is_split
