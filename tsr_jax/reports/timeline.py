"""The files of `tsr track --out`: each sign's best crop, a CSV and an HTML timeline."""

import dataclasses
import itertools
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image, ImageOps

from tsr_jax import files, images, outputs
from tsr_jax.inference import annotation
from tsr_jax.inference.results import Failure
from tsr_jax.inference.tracker.records import Track
from tsr_jax.inference.tracker.sequences import FrameSequence
from tsr_jax.reports import page

logger = logging.getLogger(__name__)

_FIELD_NAMES = [field.name for field in dataclasses.fields(Track) if field.name != "box"]
_THUMBNAIL_SIZE = 96


class _OutputNames(NamedTuple):
    table: str
    timeline: str
    crop_directory: str

    def get_crop_name(self, track: Track) -> str:
        return f"{self.crop_directory}/{track.track_id:05}.jpg"


def save_tracks(
    results: Iterable[tuple[Track | Failure, Image.Image | None]],
    sequences: list[FrameSequence | Failure],
    output_path: Path,
) -> Iterator[Track | Failure]:
    """Yields the results of `iter_tracks` for `sequences` of files, and saves them after the last.

    Until then the crops are in a temporary file, so an interrupted run replaces nothing.
    """
    output_path.mkdir(parents=True, exist_ok=True)
    readable_sequences = [item for item in sequences if isinstance(item, FrameSequence)]
    origin = _compute_origin(readable_sequences)
    tracks, failures, crop_lengths = list[Track](), list[Failure](), list[int]()
    with tempfile.TemporaryFile(dir=output_path) as crop_file:
        for result, crop in results:
            if isinstance(result, Failure):
                failures.append(result)
            elif crop:
                tracks.append(result)
                content = images.encode_image(crop, "JPEG", quality=95, subsampling=0)
                crop_lengths.append(crop_file.write(content))
            yield result
        directory = outputs.OutputDirectory(output_path)
        names = _select_names(directory, origin)
        for name in _list_crops(directory, names):
            directory.remove_file(name, origin)
        crop_file.seek(0)
        for track, length in zip(tracks, crop_lengths, strict=True):
            with directory.create_file(names.get_crop_name(track), origin) as path:
                path.write_bytes(crop_file.read(length))

    tracks_by_file: dict[str | None, list[Track]] = {item.file: [] for item in readable_sequences}
    for track in sorted(tracks, key=lambda track: (track.stream or 0, track.first_frame)):
        tracks_by_file[track.file].append(track)
    directory.write_file(names.table, _format_table(tracks_by_file.values(), names), origin)
    with directory.create_file(names.timeline, origin) as path, path.open("wb") as file:
        _write_timeline(file, tracks_by_file, failures, output_path, names)
    logger.info("Wrote %s and %s.", output_path / names.table, output_path / names.timeline)


def _compute_origin(sequences: list[FrameSequence]) -> str:
    paths = (str(source) for sequence in sequences for source in sequence.sources)
    digest = ""
    for path in filter(os.path.exists, paths):
        digest = files.compute_hex_hash(os.fsencode(digest + annotation.identify_file(path)))
    return f"tracks:{digest}"


def _select_names(directory: outputs.OutputDirectory, origin: str) -> _OutputNames:
    """The first names under which nothing exists but an unmodified result for `origin`."""

    def is_available(names: _OutputNames) -> bool:
        crop_path = directory.path / names.crop_directory
        file_names = [names.table, names.timeline, *_list_crops(directory, names)]
        return (crop_path.is_dir() or not os.path.lexists(crop_path)) and all(
            directory.is_writable(name, origin) for name in file_names
        )

    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (
        _OutputNames(f"tracks{s}.csv", f"timeline{s}.html", f"crops{s}") for s in suffixes
    )
    return next(filter(is_available, candidates))


def _list_crops(directory: outputs.OutputDirectory, names: _OutputNames) -> list[str]:
    paths = (directory.path / names.crop_directory).glob("[!.]*")
    return [f"{names.crop_directory}/{path.name}" for path in paths]


def _format_table(track_lists: Iterable[list[Track]], names: _OutputNames) -> str:
    rows = (
        [*(getattr(track, name) for name in _FIELD_NAMES), *track.box, names.get_crop_name(track)]
        for track in itertools.chain.from_iterable(track_lists)
    )
    header = [*_FIELD_NAMES, "left", "top", "right", "bottom", "crop"]
    return files.format_csv(itertools.chain([header], rows))


def _write_timeline(
    file: IO[bytes],
    tracks_by_file: dict[str | None, list[Track]],
    failures: list[Failure],
    output_path: Path,
    names: _OutputNames,
) -> None:
    def read_thumbnail(track: Track) -> Image.Image:
        crop = images.read(output_path / names.get_crop_name(track))
        return ImageOps.contain(crop, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))

    page.get_template("timeline.html").stream(
        tracks_by_file=tracks_by_file,
        findings=[f"{failure.file}: {failure.error}." for failure in failures],
        read_thumbnail=read_thumbnail,
        format_time=_format_time,
    ).dump(file, "utf-8", errors="replace")


def _format_time(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
