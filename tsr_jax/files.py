"""Cache directories, file names, text decoding and atomic writes."""

import csv
import hashlib
import io
import os
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from tsr_jax.errors import UserError


def get_cache_directory(name: str) -> Path:
    """A directory below $TSR_JAX_CACHE, which defaults to tsr_jax in the user's cache."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tsr_jax"
    return Path(os.environ.get("TSR_JAX_CACHE") or default_root).expanduser().resolve() / name


def normalize_name(name: str) -> str:
    """Removes the differences that copying between systems makes: case, slashes, Unicode form."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def is_system_file(name: str) -> bool:
    """Whether an operating system or a tool, not the user, created this file or directory."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def decode_text(content: bytes, name: str | Path) -> str:
    """Decodes a user's text file. `name` is for the error message."""
    import charset_normalizer

    match = charset_normalizer.from_bytes(
        content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if match is None:
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252.")
    return str(match)


def write_atomically(path: Path, content: bytes | str) -> None:
    """If writing fails, an existing file at `path` is left unchanged."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([escape_formula(cell) for cell in row] for row in rows)
    return text.getvalue()


def compute_hex_hash(content: bytes) -> str:
    """Run records store this hash, so the algorithm must never change."""
    return hashlib.sha256(content).hexdigest()[:16]
