"""What `tsr_jax.load` returns: a classifier and a detector that work together."""

import dataclasses
import functools
import itertools
import logging
import math
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tsr_jax import batching, boxes, images, model_file, runtime
from tsr_jax.errors import UserError
from tsr_jax.images import Frame, ImageInput
from tsr_jax.inference import frames, inputs, pipeline
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.detector import Detector
from tsr_jax.inference.frames import SourceFrame
from tsr_jax.inference.inputs import Inputs
from tsr_jax.inference.pipeline import MIN_CONFIDENCE, Pipeline, Signs
from tsr_jax.inference.results import Failure, Prediction, Scene, Sign
from tsr_jax.inference.tracker import records, sequences
from tsr_jax.model_file import ModelFile

logger = logging.getLogger(__name__)

ModelSource = str | Path | ModelFile | None
ScanResult = tuple[Scene | Failure, Image.Image | None, np.ndarray]

_TOO_MANY_SIGNS = f"it has more than the limit of {pipeline.MAX_SIGN_COUNT:,} signs"
_WHOLE_IMAGE_CONFIDENCE = 0.8  # At this normalized confidence, `predict` skips the detector.
_MIN_SEARCH_SIZE = 48  # A smaller image is assumed to be a crop.
_MIN_LEGIBLE_SIZE = 32  # After a sign of this size, a JPEG is not searched at a higher resolution.
_MAX_BUFFERED_PIXELS = 4_000_000  # Per thread, for decoded images that may need a search.
_FILLED_FRACTION = 0.6  # A sign that spans this fraction of both axes fills its image.


class _DecodedScene(NamedTuple):
    source: SourceFrame
    pixels: np.ndarray


class _DecodedInput(NamedTuple):
    source: ImageInput
    frame: Frame

    def iter_resolutions(self) -> Iterator[Image.Image]:
        """Yields the decoded image, then for a downscaled one twice its scale and its full size."""
        image = self.frame.image
        yield image
        for min_size in ((min(image.size) - 1) // 2, None):
            if image.size != self.frame.full_size:
                image = images.read_downscaled(self.source, min_size)[0]
                yield image


class Predictor:
    """Its methods are thread-safe."""

    def __init__(self, model: ModelSource, detector: ModelSource = None) -> None:
        """If `model` is a detector, the shipped classifier is used with it."""
        stored_model = _read_model(model, "classification")
        if stored_model.task == "detection" and detector is None:
            model, detector = None, stored_model
            stored_model = _read_model(None, "classification")
        self.classifier = Classifier(_require_task(stored_model, "classification", model))
        self.classes, self.image_size = self.classifier.classes, self.classifier.image_size
        self.module, self.compute_logits = self.classifier.module, self.classifier.compute_logits
        self._detector_model = None if detector is None else _read_detector(detector)
        self._pipeline: Pipeline | None = None
        self._pipeline_lock = threading.Lock()
        # Only the shipped classifiers are known to suit the shipped detector's crops.
        is_shipped = not isinstance(model, ModelFile) and (
            model_file.find_model_file(model) in model_file.SHIPPED.values()
        )
        self._searches_scenes = is_shipped or detector is not None

    @property
    def detector(self) -> Detector:
        return self.pipeline.detector

    @property
    def pipeline(self) -> Pipeline:
        with self._pipeline_lock:  # Each thread would otherwise compile a pipeline of its own.
            if self._pipeline is None:
                detector = Detector(self._detector_model or _read_detector(None))
                self._pipeline = Pipeline(detector, self.classifier)
        return self._pipeline

    def predict(self, sources: Inputs) -> list[Prediction]:
        """Returns one prediction for each file, PIL image, RGB array and image in a directory.

        Raises UserError for an unreadable input, for which `stream` yields a Failure.
        """
        return inputs.collect_results(self.stream(sources))

    def stream(self, sources: Inputs) -> Iterator[Prediction | Failure]:
        """Like `predict`, but yields the results one at a time, in bounded memory."""
        chunks = inputs.iter_chunks(inputs.iter_inputs(sources), self.classifier.batch_size)
        return itertools.chain.from_iterable(batching.map_in_threads(self._predict_chunk, chunks))

    def detect(self, sources: Inputs, min_confidence: float = MIN_CONFIDENCE) -> list[Scene]:
        """Returns the signs of each image and each video frame. Raises as `predict` does."""
        return inputs.collect_results(result for result, _ in self.scan(sources, min_confidence))

    def scan(
        self, sources: Inputs, min_confidence: float = MIN_CONFIDENCE
    ) -> Iterator[tuple[Scene | Failure, Image.Image | None]]:
        """Like `detect`, but yields each result with its upright image, in bounded memory."""
        return (item[:2] for item in self.scan_with_logits(sources, min_confidence))

    def scan_with_logits(
        self, sources: Inputs, min_confidence: float = MIN_CONFIDENCE
    ) -> Iterator[ScanResult]:
        """Like `scan`, with a row of the classifier's uncalibrated logits for each sign."""
        if not 0 <= min_confidence <= 1:
            raise UserError(f"min_confidence must be from 0 to 1, got {min_confidence}.")

        items = frames.expand_sequences(inputs.iter_inputs(sources, frames.EXTENSIONS))
        if runtime.is_accelerator():
            batches = _iter_equal_size_batches(batching.map_in_threads(_decode_scene, items))
            scan_batch = functools.partial(self._scan_batch, min_objectness=min_confidence)
            return itertools.chain.from_iterable(batching.map_in_threads(scan_batch, batches))
        return batching.map_in_threads(
            lambda item: self._scan_batch([_decode_scene(item)], min_confidence)[0], items
        )

    def track(self, sources: Inputs, min_confidence: float = MIN_CONFIDENCE) -> list[records.Track]:
        """Returns one record for each physical sign in each sequence. Raises as `predict` does."""
        results = self.scan_tracks(sources, min_confidence)
        return inputs.collect_results(result for result, _ in results)

    def scan_tracks(
        self, sources: Inputs, min_confidence: float = MIN_CONFIDENCE
    ) -> Iterator[tuple[records.Track | Failure, Image.Image | None]]:
        """Like `track`, but yields each record with its best crop when its track ends."""
        return records.iter_tracks(self, sequences.iter_sequences(sources), min_confidence)

    def _scan_batch(self, batch: list, min_objectness: float) -> list[ScanResult]:
        """`batch` is one Failure, or decoded scenes of one size."""
        no_logits = np.empty((0, len(self.classes)), np.float32)
        if isinstance(batch[0], Failure):
            return [(batch[0], None, no_logits)]
        results: list[ScanResult] = []
        found = self.pipeline.run_frames([scene.pixels for scene in batch], min_objectness)
        for ((file, frame, stream), _), (signs, _, is_truncated) in zip(batch, found, strict=True):
            if is_truncated:
                results.append((Failure(file, _TOO_MANY_SIGNS), None, no_logits))
            else:
                scene = Scene(file, self._create_signs(signs), frame.number, frame.time, stream)
                results.append((scene, frame.image, signs.logits))
        return results

    def _create_signs(self, signs: Signs) -> list[Sign]:
        labels, confidences = signs.logits.argmax(axis=1).tolist(), signs.confidences.tolist()
        scores = map(self.classifier.create_score, labels, confidences, strict=True)
        columns = signs.known.tolist(), signs.edges, signs.objectness.tolist()
        return [
            Sign(**vars(score), known=known, box=boxes.convert_to_box(edges), objectness=objectness)
            for score, known, edges, objectness in zip(scores, *columns, strict=True)
        ]

    def _predict_chunk(self, chunk: list[ImageInput | Failure]) -> list[Prediction | Failure]:
        predictions: dict[int, list[Prediction]] = {}  # For each frame, by index in `chunk`.
        failures: dict[int, Failure] = {}

        def iter_decoded() -> Iterator[tuple[int, _DecodedInput]]:
            for index, source in enumerate(chunk):
                if isinstance(source, Failure):
                    failures[index] = source
                    continue
                try:
                    for frame in images.iter_frames(source, self.image_size):
                        yield index, _DecodedInput(source, frame)
                except UserError as error:
                    failures[index] = Failure(inputs.get_file_name(source), str(error))

        for batch in _iter_bounded_batches(iter_decoded()):
            indices, decoded_inputs = zip(*batch, strict=True)
            for index, prediction in zip(indices, self._predict_batch(decoded_inputs), strict=True):
                predictions.setdefault(index, []).append(prediction)
        return [failures.get(i) or _select_frame(predictions[i]) for i in range(len(chunk))]

    def _predict_batch(self, batch: tuple[_DecodedInput, ...]) -> Iterator[Prediction]:
        pixels = [images.resize_image(decoded.frame.image, self.image_size) for decoded in batch]
        logits = self.classifier.predict_logits(np.array(pixels))
        files = (inputs.get_file_name(decoded.source) for decoded in batch)
        predictions = self.classifier.create_predictions(logits, files)
        confidences = self.classifier.compute_normalized_confidence(logits)
        for decoded, prediction, confidence in zip(batch, predictions, confidences, strict=True):
            if self._searches_scenes and confidence < _WHOLE_IMAGE_CONFIDENCE:
                prediction = self._predict_largest_sign(decoded, prediction)
            if decoded.frame.number is not None:
                prediction = dataclasses.replace(prediction, frame=decoded.frame.number)
            yield prediction

    def _predict_largest_sign(self, decoded: _DecodedInput, whole_image: Prediction) -> Prediction:
        """Returns `whole_image` if there is no sign, or the largest one fills the image."""
        if min(decoded.frame.full_size) < _MIN_SEARCH_SIZE:
            return whole_image
        for image in decoded.iter_resolutions():
            signs = self.pipeline.find_signs(np.asarray(image), MIN_CONFIDENCE).signs
            is_confident = signs.confidences >= MIN_CONFIDENCE
            if (boxes.compute_sizes(signs.edges[is_confident]) >= _MIN_LEGIBLE_SIZE).any():
                break
        if not is_confident.any():
            return whole_image
        weighted_areas = boxes.compute_areas(signs.edges) * signs.confidences
        index = np.lexsort([weighted_areas, signs.known, is_confident])[-1]
        edges = signs.edges[index]
        fills_image = boxes.compute_sizes(edges) >= _FILLED_FRACTION * np.array(image.size)
        if fills_image.all() and whole_image.known:
            return whole_image
        scale = np.tile(np.divide(decoded.frame.full_size, image.size), 2)
        [prediction] = self.classifier.create_predictions(signs.logits[[index]], [whole_image.file])
        return dataclasses.replace(prediction, box=boxes.convert_to_box(edges * scale))


def _decode_scene(item: ImageInput | SourceFrame | Failure) -> _DecodedScene | Failure:
    if not isinstance(item, SourceFrame | Failure):
        item = next(frames.iter_source_frames(item))
    return item if isinstance(item, Failure) else _DecodedScene(item, np.asarray(item.frame.image))


def _iter_equal_size_batches(items: Iterator[_DecodedScene | Failure]) -> Iterator[list]:
    def get_size(item: _DecodedScene | Failure) -> tuple[int, ...] | None:
        return None if isinstance(item, Failure) else item.pixels.shape[:2]

    for size, group in itertools.groupby(items, get_size):
        batch_size = pipeline.get_batch_size(*size) if size else 1
        yield from map(list, itertools.batched(group, batch_size, strict=False))


def _read_model(source: ModelSource, default_task: str) -> ModelFile:
    if isinstance(source, ModelFile):
        return source
    return model_file.read_model(model_file.find_model_file(source, default_task))


def _read_detector(source: ModelSource) -> ModelFile:
    return _require_task(_read_model(source, "detection"), "detection", source)


def _require_task(model: ModelFile, task: str, source: ModelSource) -> ModelFile:
    return model.require_task(task, "The model" if isinstance(source, ModelFile) else source)


def _iter_bounded_batches(
    items: Iterable[tuple[int, _DecodedInput]],
) -> Iterator[list[tuple[int, _DecodedInput]]]:
    batch, pixel_count = [], 0
    for index, decoded in items:
        batch.append((index, decoded))
        pixel_count += math.prod(decoded.frame.image.size)
        if pixel_count > _MAX_BUFFERED_PIXELS:
            yield batch
            batch, pixel_count = [], 0
    if batch:
        yield batch


def _select_frame(predictions: list[Prediction]) -> Prediction:
    """Returns the most confident of one input's predictions, preferring a known one."""
    best = max(predictions, key=lambda prediction: (prediction.known, prediction.confidence))
    if len(predictions) > 1:
        message = "%r has %d frames; frame %d is the most confident. detect reports every frame."
        logger.warning(message, best.file or "An image", len(predictions), best.frame)
    return best
