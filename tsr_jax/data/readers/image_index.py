"""Finds the image that each row of a table refers to."""

import collections
import posixpath
import re
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from tsr_jax import images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.files import normalize_name


class _Rank(NamedTuple):
    """How well a file fits a path. Greater is better, and earlier fields take precedence."""

    is_at_path: bool
    has_same_parent: bool
    is_in_split: bool
    is_below_table: bool
    has_same_extension: bool


_EXACT_RANK = _Rank(True, True, True, True, True)


class ImageIndex:
    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._files_by_name = {file.name: file for file in files}
        self._files_by_key: dict[tuple[str, ...], list[SourceFile]] = {}

    def contains_name(self, path: str) -> bool:
        """Whether an image in any directory has the base name of `path`."""
        return bool(self._get_files(_get_stem(_clean_path(path))))

    def find_files(
        self, table_name: str, references: Sequence[tuple[str, str, str | None]]
    ) -> list[SourceFile | str]:
        """Returns the file, or an error message, for each (path, label, split) of one table.

        Tables often name directories that were renamed, or none. But all rows of a table must
        match their files equally well, so a missing image is never replaced by a namesake.
        """
        directory = posixpath.dirname(table_name)
        prefix = f"{directory}/" if directory else ""
        matches, best_ranks = [], dict[tuple, _Rank]()
        for path, label, split in references:
            if exact_file := self._files_by_name.get(prefix + path):
                rank, candidates = _EXACT_RANK, [exact_file]
            else:
                path = _clean_path(path)
                rank, candidates = self._find_candidates(path, prefix, label, split)
            # Paths of different styles are not comparable.
            is_absolute = path[:1] == "/" or ":" in path
            style = split, is_absolute, "/" in path, images.is_image_name(path)
            best_ranks[style] = max(rank, best_ranks.get(style, rank))
            matches.append((path, style, rank, candidates))

        results: list[SourceFile | str] = []
        for path, style, rank, candidates in matches:
            if not candidates:
                results.append(f"{path} is missing")
            elif rank < best_ranks[style]:
                results.append(
                    f"{path} is missing ({candidates[0].name} has that name, but not the "
                    "directory or extension that the other rows' images have)"
                )
            elif len(candidates) > 1 and len({(f.name.lower(), f.size) for f in candidates}) > 1:
                results.append(f"{path} could be {candidates[0].name} or {candidates[-1].name}")
            else:
                results.append(candidates[0])
        return results

    def _get_files(self, *key: str) -> list[SourceFile]:
        """The images with the key (stem) or (parent directory name, stem)."""
        if not self._files_by_key:
            self._files_by_key = collections.defaultdict(list, {(): []})
            for name, file in self._files_by_name.items():
                if images.is_image_name(name):
                    stem = _get_stem(name)
                    self._files_by_key[stem,].append(file)
                    self._files_by_key[_get_parent_name(name), stem].append(file)
        return self._files_by_key.get(key, [])

    def _find_candidates(
        self, path: str, prefix: str, label: str, split: str | None
    ) -> tuple[_Rank, list[SourceFile]]:
        stem = _get_stem(path)
        if "upload/" in path and not self._get_files(stem):  # Label Studio prepends a hash.
            stem = _get_stem(re.sub(r"/[0-9a-f]{8}-(?=[^/]+$)", "/", path))
        full_path = normalize_name(posixpath.normpath(prefix + path))
        full_directory, parent_name = posixpath.dirname(full_path), _get_parent_name(full_path)
        expected_split = manifest.find_split_in_path(full_directory, label)
        extension = posixpath.splitext(full_path)[1] if images.is_image_name(path) else ""

        candidates_by_rank = collections.defaultdict(list)
        for file in self._get_files(parent_name, stem) or self._get_files(stem):
            directory = posixpath.dirname(file.name)
            file_split = manifest.find_split_in_path(directory, label)
            has_same_extension = file.name.lower().endswith(extension)
            if normalize_name(directory) == full_directory:
                rank = _EXACT_RANK._replace(has_same_extension=has_same_extension)
            elif expected_split and file_split and file_split != expected_split:
                continue
            else:
                rank = _Rank(
                    is_at_path=False,
                    has_same_parent="/" in path and _get_parent_name(file.name) == parent_name,
                    is_in_split=file_split is not None and file_split == (expected_split or split),
                    is_below_table=file.name.startswith(prefix),
                    has_same_extension=has_same_extension,
                )
            candidates_by_rank[rank].append(file)
        rank = max(candidates_by_rank, default=_Rank(False, False, False, False, False))
        return rank, _break_tie(candidates_by_rank[rank], path, label)


def _break_tie(candidates: list[SourceFile], path: str, label: str) -> list[SourceFile]:
    """Prefers the longest common suffix with `path`, then the directory of the class `label`."""
    if len(candidates) < 2:
        return candidates
    components = normalize_name(path).split("/")[::-1]

    def score_file(file: SourceFile) -> tuple[int, bool]:
        name = file.name if images.is_image_name(path) else posixpath.splitext(file.name)[0]
        pairs = zip(components, normalize_name(name).split("/")[::-1], strict=False)
        suffix_length = [*(a == b for a, b in pairs), False].index(False)
        return suffix_length, _get_parent_name(file.name) == normalize_name(label)

    scores = list(map(score_file, candidates))
    best_score = max(scores)
    return [file for file, score in zip(candidates, scores, strict=True) if score == best_score]


def _clean_path(path: str) -> str:
    """Reduces a Windows path or a URL to a path with "/" separators."""
    path = path.replace("\\", "/")
    if "?d=" in path:  # Label Studio's local storage.
        return "/" + urllib.parse.unquote(path.partition("?d=")[2])
    if "://" in path:
        return "/" + urllib.parse.unquote(path.partition("://")[2].partition("?")[0])
    return path


def _get_stem(path: str) -> str:
    """Ignores leading zeros, which spreadsheets drop, and spaces, which uploads replace."""
    name = normalize_name(path).rpartition("/")[2]
    stem = name.rpartition(".")[0] if images.is_image_name(name) else name
    return stem.lstrip("0") if stem.isdecimal() else stem.replace(" ", "_")


def _get_parent_name(path: str) -> str:
    parent_name = path.rpartition("/")[0].rpartition("/")[2]
    return normalize_name(manifest.normalize_label(parent_name))
