"""One version of one source in the cache, protected from removal while any process uses it."""

import contextlib
import fcntl
import os
import shutil
import weakref
from pathlib import Path

from tsr_jax import files


class CacheEntry:
    """Holds a shared lock on `directory` until it is garbage-collected or the process ends."""

    def __init__(self, source_key: str, version: str) -> None:
        source_hash = files.compute_hex_hash(os.fsencode(source_key))
        # Version 0.1 deletes unknown entries of "data", and holds no lock while it reads its own.
        self.directory = files.get_cache_directory("datasets") / source_hash / version
        self.metadata_path = _get_metadata_path(self.directory)
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(_get_lock_path(self.directory), os.O_RDONLY | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def remove_stale_versions(self) -> None:
        """Deletes the other versions of this source that no process uses."""
        for directory in self.directory.parent.iterdir():
            if directory != self.directory and directory.is_dir():
                # OSError: the version is in use, or the cache is read-only.
                with contextlib.suppress(OSError), _get_lock_path(directory).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _get_metadata_path(directory).unlink(missing_ok=True)
                    shutil.rmtree(directory)


def _get_metadata_path(directory: Path) -> Path:
    """This file is written last and deleted first. Without it, an entry is incomplete."""
    return directory / "metadata.json"


def _get_lock_path(directory: Path) -> Path:
    """Lock files are never deleted, or two processes could lock different files at one path."""
    return directory.with_suffix(".lock")
