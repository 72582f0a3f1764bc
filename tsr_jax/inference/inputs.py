"""Expands the inputs of `predict` and `detect`, and processes them in threads in bounded memory."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from tsr_jax import images, traversal
from tsr_jax.errors import UserError
from tsr_jax.images import ImageInput
from tsr_jax.inference.results import Failure

logger = logging.getLogger(__name__)

Inputs = ImageInput | Iterable[ImageInput]

_LARGE_FILE_BYTES, _MAX_CHUNK_BYTES = 500_000, 8_000_000
_LISTED_FILE_COUNT = 10


def iter_inputs(
    sources: Inputs, extensions: tuple[str, ...] = images.EXTENSIONS
) -> Iterator[ImageInput | Failure]:
    """Flattens iterables, array batches and directories. `extensions` applies to directories."""
    if isinstance(sources, str | Path) and os.path.isdir(sources):
        yield from _iter_directory(str(sources), extensions)
    elif isinstance(sources, str | Path | bytes | Image.Image):
        yield sources
    elif hasattr(sources, "__array__"):
        array = np.asarray(sources)
        yield from array if array.ndim == 4 or array.dtype.kind in "OU" else [array]
    elif isinstance(sources, Iterable):
        for source in sources:
            yield from iter_inputs(source, extensions)
    else:
        raise UserError(f"Expected paths, PIL images or arrays, got {type(sources).__name__}.")


def _iter_directory(directory: str, extensions: tuple[str, ...]) -> Iterator[str | Failure]:
    errors: list[OSError] = []
    skipped_names, skipped_count, file_count = list[str](), 0, 0
    for name, entry in traversal.iter_files(directory, errors.append):
        if entry.is_symlink() and not os.path.exists(entry):  # It may have named a directory.
            yield Failure(entry.path, "it is a broken symbolic link")
        elif name.lower().endswith(extensions) and entry.is_file():
            file_count += 1
            yield entry.path
        else:
            skipped_count += 1
            skipped_names = [*skipped_names, name][:_LISTED_FILE_COUNT]
    if skipped_count:
        message = "Skipped %d files of unsupported types in %r: %s%s"
        suffix = ", ..." if skipped_count > len(skipped_names) else ""
        logger.warning(
            message, skipped_count, directory, ", ".join(map(repr, skipped_names)), suffix
        )
    yield from (Failure(error.filename, str(error.strerror)) for error in errors)
    if not file_count and not errors:
        yield Failure(directory, "the directory contains no images")


def iter_chunks[T](items: Iterator[T], max_length: int) -> Iterator[list[T]]:
    """Large files end a chunk early, since decoding them in parallel gains more than batching."""
    chunk, chunk_bytes = [], 0
    for item in items:
        is_file = isinstance(item, str | Path) and os.path.isfile(item)
        file_bytes = os.path.getsize(str(item)) if is_file else 0
        chunk.append(item)
        chunk_bytes += file_bytes
        is_large = file_bytes > _LARGE_FILE_BYTES or chunk_bytes > _MAX_CHUNK_BYTES
        if is_large or len(chunk) == max_length:
            yield chunk
            chunk, chunk_bytes = [], 0
    if chunk:
        yield chunk


def get_file_name(source: ImageInput) -> str | None:
    return str(source) if isinstance(source, str | Path) else None


def collect_results[R](results: Iterable[R | Failure]) -> list[R]:
    """Raises UserError for the first Failure."""
    collected: list[R] = []
    for result in results:
        if isinstance(result, Failure):
            name = result.file or f"image {len(collected)}"
            raise UserError(f"Cannot read {name}: {result.error}.")
        collected.append(result)
    return collected
