"""Runs the detector and the tracker over sequences, and yields a record for each physical sign."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from PIL import Image

from tsr_jax.boxes import Box
from tsr_jax.inference.results import Failure
from tsr_jax.inference.tracker.association import MIN_VIEW_COUNT, Tracker
from tsr_jax.inference.tracker.evidence import Evidence, FrameInfo
from tsr_jax.inference.tracker.sequences import FrameSequence

if TYPE_CHECKING:
    from tsr_jax.inference.predictor import Predictor


@dataclasses.dataclass(frozen=True)
class Track:
    """One physical sign. Its class and scores are pooled over its detections."""

    file: str | None
    stream: int | None  # Set if the file has several video streams.
    track_id: int
    class_id: int
    name: str
    code: str | None
    confidence: float
    objectness: float
    known: bool
    detection_count: int
    first_frame: int
    last_frame: int
    best_frame: int
    first_time: float | None  # Seconds since the first frame. None for still images.
    last_time: float | None
    best_time: float | None
    best_file: str | None  # Set if the frames are files of their own.
    box: Box  # In `best_frame`.


def iter_tracks(
    predictor: Predictor, sequences: Iterable[FrameSequence | Failure], min_confidence: float
) -> Iterator[tuple[Track | Failure, Image.Image | None]]:
    """Yields each track with its best crop, as soon as it ends."""
    track_ids = itertools.count(1)
    for sequence in sequences:
        if isinstance(sequence, Failure):
            yield sequence, None
            continue
        for stream, result in _track_sequence(predictor, sequence, min_confidence):
            if isinstance(result, Failure):
                yield result, None
            else:
                yield _create_track(predictor, result, sequence.file, stream, next(track_ids))


def _track_sequence(
    predictor: Predictor, sequence: FrameSequence, min_confidence: float
) -> Iterator[tuple[int | None, Evidence | Failure]]:
    """Yields each result with the number of its video stream."""
    results = predictor.scan_with_logits(sequence.sources, min_confidence)
    tracker, stream, frame_number = Tracker(min_confidence), None, 0
    result_count, has_failure = 0, False
    for scene, image, logits in results:
        if isinstance(scene, Failure):
            has_failure = True
            yield stream, scene
        else:
            assert image is not None
            if scene.stream != stream:
                yield from ((stream, evidence) for evidence in tracker.end_tracks())
                tracker, stream, frame_number = Tracker(min_confidence), scene.stream, 0
            frame = FrameInfo(frame_number, scene.time, scene.file if scene.frame is None else None)
            for evidence in tracker.add_frame(frame, scene.signs, logits, image):
                yield stream, evidence
        frame_number += 1
        result_count += 1
    yield from ((stream, evidence) for evidence in tracker.end_tracks())
    if result_count < MIN_VIEW_COUNT and not has_failure:
        message = (
            f"tracking needs at least {MIN_VIEW_COUNT} frames, got {result_count}; "
            "use detect for single images"
        )
        yield stream, Failure(sequence.file, message)


def _create_track(
    predictor: Predictor, evidence: Evidence, file: str | None, stream: int | None, track_id: int
) -> tuple[Track, Image.Image]:
    objectness, logits = evidence.pool_scores()
    [prediction] = predictor.classifier.create_predictions(logits[None], [file])
    [class_score] = predictor.classifier.compute_normalized_confidence(logits[None])
    first, last, best = evidence.first_frame, evidence.last_frame, evidence.select_best_view()
    track = Track(
        file=file,
        stream=stream,
        track_id=track_id,
        class_id=prediction.class_id,
        name=prediction.name,
        code=prediction.code,
        confidence=objectness * float(class_score),
        objectness=objectness,
        known=prediction.known,
        detection_count=evidence.view_count,
        first_frame=first.number,
        last_frame=last.number,
        best_frame=best.frame.number,
        first_time=first.time,
        last_time=last.time,
        best_time=best.frame.time,
        best_file=best.frame.file,
        box=best.sign.box,
    )
    return track, best.crop
