"""Writes results without overwriting a user's file or the result for another input.

Each output directory has a hidden ledger with one JSON line per file written: its name, its
checksum and its origin, which is any string that identifies the command's input.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tsr_jax import files
from tsr_jax.errors import UserError

LEDGER_FILE = ".tsr_jax_outputs"


class OutputDirectory:
    """File names are relative to `path`, and may include subdirectories."""

    def __init__(self, path: str | Path, ledger_name: str = LEDGER_FILE) -> None:
        """The traversal skips the files that are listed under the default `ledger_name`."""
        self.path, self._ledger_path = Path(path), Path(path, ledger_name)
        self._entries: dict[str, dict] = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for line in self._ledger_path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A killed process can truncate a line.
                    entry = json.loads(line)
                    self._entries[entry["name"]] = entry

    def is_output(self, name: str) -> bool:
        """Whether tsr_jax wrote this file, and it has not been modified since."""
        entry, path = self._entries.get(name), self.path / name
        return bool(entry and path.is_file() and entry["checksum"] == _compute_checksum(path))

    def is_writable(self, name: str, origin: str) -> bool:
        if not os.path.lexists(self.path / name):
            return True
        return self.is_output(name) and self._entries[name]["origin"] == origin

    def require_writable(self, names: Iterable[str], origin: str) -> None:
        for name in names:
            if not self.is_writable(name, origin):
                cause = (
                    f"it is the result for another input ({self._entries[name]['origin']})"
                    if self.is_output(name)
                    else "tsr_jax has no record of writing it, or it was edited since"
                )
                raise UserError(
                    f"Cannot overwrite {self.path / name}: {cause}. "
                    "Choose another --out, or remove that file."
                )

    def write_file(self, name: str, content: bytes | str, origin: str) -> Path:
        with self.create_file(name, origin) as temporary_path:
            files.write_atomically(temporary_path, content)
        return self.path / name

    @contextlib.contextmanager
    def create_file(self, name: str, origin: str) -> Iterator[Path]:
        """Yields a temporary path, whose file becomes `name` if the block raises no exception."""
        self.require_writable([name], origin)
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{os.getpid()}-{files.compute_hex_hash(bytes(path))}")
        try:
            yield temporary_path
            entry = {"name": name, "checksum": _compute_checksum(temporary_path), "origin": origin}
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
        if self._entries.get(name) != entry:
            self._entries[name] = entry
            with self._ledger_path.open("a") as ledger:
                ledger.write("\n" + json.dumps(entry))

    def remove_file(self, name: str, origin: str) -> None:
        """Does nothing unless the file is an earlier result for `origin`."""
        if self.is_writable(name, origin):
            (self.path / name).unlink(missing_ok=True)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
