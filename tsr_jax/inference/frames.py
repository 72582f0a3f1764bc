"""Expands videos, animations and multi-page images into their frames."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tsr_jax import images
from tsr_jax.errors import UserError
from tsr_jax.images import Frame, ImageInput
from tsr_jax.inference import inputs
from tsr_jax.inference.results import Failure

EXTENSIONS = (
    *images.EXTENSIONS,
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts"),
    *(".mpg", ".mpeg", ".wmv", ".flv"),
)


class SourceFrame(NamedTuple):
    file: str | None
    frame: Frame
    stream: int | None = None


def expand_sequences(
    items: Iterator[ImageInput | Failure],
) -> Iterator[ImageInput | SourceFrame | Failure]:
    """Still images pass through undecoded, so that the caller can decode them in parallel."""
    for item in items:
        if isinstance(item, bytes) or (isinstance(item, str | Path) and os.path.isfile(item)):
            yield from [item] if images.is_still_image(item) else iter_source_frames(item)
        else:
            yield item


def iter_source_frames(source: ImageInput) -> Iterator[SourceFrame | Failure]:
    """Yields every frame that can be decoded, then a Failure if any cannot."""
    file = inputs.get_file_name(source)
    try:
        try:
            yield from (SourceFrame(file, frame) for frame in images.iter_frames(source))
        except images.UnknownFormatError:
            if file is None or not os.path.isfile(file):
                raise
            from tsr_jax.inference import video  # Images do not wait for the import of PyAV.

            yield from (SourceFrame(file, frame, n) for n, frame in video.iter_frames(file))
    except UserError as error:
        yield Failure(file, str(error))
