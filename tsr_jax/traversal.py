"""The one directory traversal, shared by training, evaluation and inference."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tsr_jax import files, outputs
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

# Results that no ledger lists: runs, and reports that were copied without their hidden ledger.
RESULT_NAMES_BY_MARKER = {
    "report.html": ("plots", "predictions.csv", "metrics.json", "data.json"),
    "run.json": ("checkpoints", "tensorboard", "profile", "metrics.csv", "model.safetensors"),
}

_Ledgers = tuple[tuple[str, outputs.OutputDirectory], ...]  # Each with its directory's prefix.


class _Directory(NamedTuple):
    path: str
    prefix: str  # Its path relative to the root, with a trailing "/".
    ancestor_paths: frozenset[str]
    ledgers: _Ledgers


def iter_files(
    root: str | Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yields each file below `root` as (path relative to `root` with "/" separators, entry).

    A directory's files come first, then its subdirectories, both sorted by name. Symbolic links
    are followed unless they form a cycle. System files and tsr_jax's results are skipped, the
    latter with a log message. A directory that cannot be listed goes to `on_error`, or raises
    UserError without one.
    """
    skipped_paths = []
    pending = [_Directory(str(root), "", frozenset(), ())]
    while pending:
        path, prefix, ancestor_paths, ledgers = pending.pop()
        if (real_path := os.path.realpath(path)) in ancestor_paths:
            continue
        entries = _list_directory(path, on_error)
        if outputs.LEDGER_FILE in entries:
            ledgers += ((prefix, outputs.OutputDirectory(path)),)
        markers = entries.keys() & RESULT_NAMES_BY_MARKER.keys()
        result_names = markers.union(*(RESULT_NAMES_BY_MARKER[marker] for marker in markers))
        ancestor_paths |= {real_path}
        subdirectories = []
        for name in sorted(itertools.filterfalse(files.is_system_file, entries)):
            entry, relative_path = entries[name], prefix + name
            if name in result_names or (ledgers and _is_output(relative_path, ledgers)):
                skipped_paths.append(entry.path)
            elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subdirectories.append(
                    _Directory(entry.path, f"{relative_path}/", ancestor_paths, ledgers)
                )
            else:
                yield relative_path, entry
        pending += reversed(subdirectories)
    log_skipped_results(skipped_paths)


def log_skipped_results(paths: list[str]) -> None:
    if paths:
        log.warning(
            "Skipped %d files or directories that are results of tsr_jax, such as %s.",
            len(paths),
            paths[-1],
        )


def _list_directory(
    path: str, on_error: Callable[[OSError], None] | None
) -> dict[str, os.DirEntry[str]]:
    try:
        return {entry.name: entry for entry in os.scandir(path)}
    except OSError as error:
        if on_error is None:
            raise UserError(f"Cannot list directory {path}: {error.strerror}.") from None
        on_error(error)
        return {}


def _is_output(relative_path: str, ledgers: _Ledgers) -> bool:
    return any(ledger.is_output(relative_path.removeprefix(prefix)) for prefix, ledger in ledgers)
