"""Finds the image of each annotation file that is named after it."""

import collections
import functools
import posixpath
import re
from collections.abc import Mapping, Sequence

from tsr_jax.data.archives import SourceFile
from tsr_jax.data.readers.scene_formats.image_annotations import find_directory_split
from tsr_jax.files import normalize_name

# The words by which parallel directories differ, as in train/images and train/labels.
_ROLE_WORDS = re.compile(r"(jpe?g|png)?(image|img)s?|(label|annotation|annot|xml|txt)s?|[ _-]")


def get_stem(path: str) -> str:
    return normalize_name(posixpath.splitext(path.rpartition("/")[2])[0])


def pair_with_images(
    declared_paths: Mapping[SourceFile, str], image_files: Sequence[SourceFile]
) -> dict[SourceFile, SourceFile | str]:
    """Maps each annotation file to its image, or to an error message.

    `declared_paths` has the image path that each file contains, if any. It is often stale, so it
    only decides where the file's own name does not.
    """
    images_by_key = collections.defaultdict[tuple, list[SourceFile]](list)
    for image in image_files:
        images_by_key[None, get_stem(image.name)].append(image)
        images_by_key[_get_directory_key(image.name), get_stem(image.name)].append(image)
    parallel_keys = {
        _get_directory_key(file.name)
        for file in declared_paths
        if (_get_directory_key(file.name), get_stem(file.name)) in images_by_key
    }

    def find_candidates(file: SourceFile, stem: str) -> list[SourceFile]:
        # Where a parallel directory exists, a namesake elsewhere must not replace a missing image.
        key, split = _get_directory_key(file.name), find_directory_split(file.name)
        return [
            image
            for image in images_by_key.get((key if key in parallel_keys else None, stem), [])
            if not split or find_directory_split(image.name) in (split, None)
        ]

    results: dict[SourceFile, SourceFile | str] = {}
    for file, path in declared_paths.items():
        name = normalize_name(path).rpartition("/")[2]
        candidates = find_candidates(file, get_stem(file.name))
        candidates = candidates or find_candidates(file, get_stem(name))
        candidates = [i for i in candidates if normalize_name(i.basename) == name] or candidates
        if not candidates:
            results[file] = "its image is missing"
        elif len(candidates) > 1:
            results[file] = f"its image could be {candidates[0].name} or {candidates[1].name}"
        else:
            results[file] = candidates[0]
    return results


def _get_directory_key(path: str) -> tuple[str, ...]:
    return _remove_role_words(posixpath.dirname(path))


@functools.lru_cache(maxsize=4096)
def _remove_role_words(directory: str) -> tuple[str, ...]:
    return tuple(filter(None, _ROLE_WORDS.sub("", normalize_name(directory)).split("/")))
