"""Assigns splits from lists of images: Darknet's train.txt and Pascal VOC's ImageSets."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

from tsr_jax import files, images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers.image_index import ImageIndex
from tsr_jax.data.readers.scene_formats import image_annotations, image_pairing
from tsr_jax.data.readers.scene_formats.image_annotations import ImageAnnotation
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest

_TRAIN_AND_VALIDATION = "trainval"
_CLASS_LIST_LINE = re.compile(r".*\s(-1|0|1)")  # VOC's CLASS_train.txt flags each image.

ListedSplits = dict[SourceFile, set[str]]  # Every split that lists each image.


def find_lists(candidates: Iterable[SourceFile]) -> dict[SourceFile, str]:
    """Maps each text file with a split in its name to that split."""
    splits = {}
    for file in candidates:
        stem = image_pairing.get_stem(file.name)
        split = stem if stem == _TRAIN_AND_VALIDATION else image_annotations.find_split(stem)
        is_other_task = re.search(r"imagesets/(action|layout|segmentation)/", file.name.lower())
        if file.extension == ".txt" and split and not is_other_task:
            splits[file] = split
    return splits


def read_lists(
    lists: Iterable[tuple[SourceFile, str]],
    image_files: Sequence[SourceFile],
    result: SceneManifest,
) -> ListedSplits:
    """`lists` has each file with its split. A file that names none of the images is no list."""
    image_index, listed_splits = ImageIndex(image_files), collections.defaultdict(set)
    # An id is a name without its extension, even if it looks like a name: 1.jpg for 1.jpg.png.
    names = {image.basename for image in image_files}
    stems = {name.rpartition(".")[0]: name for name in names}
    names_by_id = {
        s: name for s, name in stems.items() if images.is_image_name(s) and s not in names
    }
    for file, split in lists:
        lines = files.decode_text(file.read(), file.name).splitlines()
        paths = {
            n: names_by_id.get(path, path)
            for n, line in enumerate(lines, 1)
            if (path := line.strip(' \t"'))
        }
        if all(map(_CLASS_LIST_LINE.fullmatch, paths.values())) and not all(
            map(image_index.contains_name, paths.values())
        ):
            continue
        if not any(images.is_image_name(p) or image_index.contains_name(p) for p in paths.values()):
            continue
        result.used_names.add(file.name)
        references = [(path, "", split) for path in paths.values()]
        for number, image in zip(paths, image_index.find_files(file.name, references), strict=True):
            if isinstance(image, str):
                result.problems.append(f"{file.name}, line {number}: {image}.")
            else:
                listed_splits[image].add(split)
    return dict(listed_splits)


def select_splits(listed_splits: ListedSplits, result: SceneManifest) -> dict[SourceFile, str]:
    """An image in several splits goes to the earliest, so that the later ones do not leak."""
    splits, names_by_note = {}, collections.defaultdict(list)
    for image, listed in listed_splits.items():
        splits[image], *others = [s for s in manifest.SPLITS if s in listed] or ["train"]
        if splits[image] == "test" and _TRAIN_AND_VALIDATION in listed:
            splits[image], others = "train", ["test"]
        if others:
            note = f"Listed for {splits[image]} and {others[0]}, and used only for {splits[image]}"
            names_by_note[note].append(image.name)
    result.notes += [manifest.format_note(note, names) for note, names in names_by_note.items()]
    return splits


def apply_splits(
    annotations: Sequence[ImageAnnotation], splits: Mapping[SourceFile, str], result: SceneManifest
) -> list[ImageAnnotation]:
    """If the training images are listed, leaves out those that have no split."""
    selected, has_training_list = [], "train" in splits.values()
    for annotation in annotations:
        image = annotation.image
        split = splits.get(image) or image_annotations.find_directory_split(image.name)
        if split or not has_training_list:
            selected.append(annotation._replace(split=split))
        else:
            result.unlisted_names.append(image.name)
    return selected
