"""Groups the inputs of `track` into sequences of frames."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from tsr_jax import images
from tsr_jax.images import ImageInput
from tsr_jax.inference import frames, inputs
from tsr_jax.inference.results import Failure


class FrameSequence(NamedTuple):
    file: str | None  # A video, or the directory of the frames. None for frames in memory.
    sources: Iterable[ImageInput]


def iter_sequences(sources: inputs.Inputs) -> Iterator[FrameSequence | Failure]:
    """Each video is a sequence. So are a directory's still images, and images in memory."""
    items = inputs.iter_inputs(sources, frames.EXTENSIONS)
    for directory, group in itertools.groupby(items, _get_directory):
        if directory is None:
            yield FrameSequence(None, cast(Iterator[ImageInput], group))
        else:
            yield from _split_files(directory, group)


def _get_directory(item: ImageInput | Failure) -> str | None:
    path = item.file if isinstance(item, Failure) else inputs.get_file_name(item)
    return None if path is None else os.path.dirname(path) or os.curdir


def _split_files(
    directory: str, items: Iterable[ImageInput | Failure]
) -> Iterator[FrameSequence | Failure]:
    frame_paths = set()
    for item in items:
        if isinstance(item, Failure):
            yield item
        elif _is_frame_file(path := str(item)):
            frame_paths.add(path)
        else:
            yield FrameSequence(path, [path])
    if paths := sorted(frame_paths, key=_compute_natural_key):
        yield FrameSequence(directory if len(paths) > 1 else paths[0], paths)


def _compute_natural_key(path: str) -> tuple[list[str | int], str]:
    """Sorts frame2 before frame10, whatever the letter case and the extension."""
    parts = re.split(r"(\d+)", os.path.splitext(os.path.basename(path))[0].casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def _is_frame_file(path: str) -> bool:
    """A still image, or a damaged one, which keeps its frame number."""
    if not (os.path.isfile(path) and images.is_image_name(path)):
        return False
    return images.is_still_image(path) or isinstance(next(frames.iter_source_frames(path)), Failure)
