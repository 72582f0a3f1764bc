"""From a frame to its signs: pyramid, detector, peaks, refinement, NMS, crops and classifier.

`Pipeline.find_signs` is one function that runs in two ways. Traced, it has static shapes and no
control flow, and becomes one program for a batch of frames or one ONNX graph. On NumPy arrays it
calls the networks as compiled stages. Any frame size then reuses the same few programs, and only
real candidates are refined and classified, which is what a CPU needs.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from tsr_jax import batching, boxes, runtime
from tsr_jax.inference import detector, pyramid, selection
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.compiled import compile_inference
from tsr_jax.inference.detector import Detector
from tsr_jax.inference.pyramid import Patches, Pixels, Pyramid
from tsr_jax.inference.selection import Array, Mask, Scores

MIN_CONFIDENCE = 0.5
MAX_SIGN_COUNT = 2000  # In one frame. NMS takes memory in proportion to its square.
_CANDIDATES_PER_SIGN = 4
_MAX_CONTAINMENT = 0.6  # Above this, one of two boxes is a detail or the surroundings of a sign.
_WINDOW_BATCH_SIZE = 4

# On an accelerator, frames of one size are batched once there were enough to repay a compilation.
_MIN_COMPILED_FRAME_COUNT = 1000
_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS = 16, 17_000_000
_BATCH_SIGN_COUNT = 8  # A frame with more signs is repeated in stages.


class Signs(NamedTuple):
    """A row for each sign, by descending confidence."""

    edges: Float[Array, "rows 4"]  # Whole pixels.
    objectness: Scores
    confidences: Scores
    logits: Float[Array, "rows classes"]
    known: Mask


class FrameResult(NamedTuple):
    signs: Signs
    mask: Mask  # False for the padding rows of a traced result.
    is_truncated: Bool[Array, ""]  # There were more signs or candidates than rows for them.


class _TracedStages:
    def __init__(self, sign_detector: Detector, classifier: Classifier) -> None:
        self._module, self._classifier = sign_detector.module, classifier

    def run_tiles(self, tiles: Iterator[Pixels]) -> Array:
        return detector.compute_cells(self._module, jnp.stack(list(tiles)))

    def run_windows(self, patches: Patches) -> Array:
        return detector.compute_window_cells(self._module, patches)

    def classify_patches(self, patches: Patches) -> Array:
        crops = _resample_crops(patches, self._classifier.image_size)
        return self._classifier.compute_logits(crops)


class _CompiledStages:
    def __init__(self, sign_detector: Detector, classifier: Classifier) -> None:
        module, self._classifier = sign_detector.module, classifier
        self._compute_cells = compile_inference(detector.compute_cells, module)
        self._compute_window_cells = compile_inference(detector.compute_window_cells, module)
        self._resample_crops = compile_inference(
            lambda _, patches: _resample_crops(patches, classifier.image_size)
        )

    def run_tiles(self, tiles: Iterator[Pixels]) -> Array:
        return [np.asarray(self._compute_cells(tile[None]))[0] for tile in tiles]

    def run_windows(self, patches: Patches) -> Array:
        if not len(patches.pixels):
            return np.empty((0, *detector.WINDOW_CELLS_SHAPE), np.float32)
        return batching.apply_in_batches(self._compute_window_cells, patches, _WINDOW_BATCH_SIZE)

    def classify_patches(self, patches: Patches) -> Array:
        crops = [
            self._resample_crops(Patches(p[None], e[None])) for p, e in zip(*patches, strict=True)
        ]
        return self._classifier.predict_logits(
            np.array([np.asarray(c)[0] for c in crops], np.uint8)
        )


class Pipeline:
    def __init__(self, sign_detector: Detector, classifier: Classifier) -> None:
        self.detector, self.classifier = sign_detector, classifier
        self._traced_stages = _TracedStages(sign_detector, classifier)
        self._compiled_stages = _CompiledStages(sign_detector, classifier)
        self._run_batch = compile_inference(lambda _, arguments: self._trace_batch(*arguments))
        self._frame_counts = collections.Counter[tuple[int, ...]]()  # By shape.

    def find_signs(
        self, frame: Pixels, min_objectness: Array, max_count: int = MAX_SIGN_COUNT
    ) -> FrameResult:
        xp = frame.__array_namespace__()
        stages = self._compiled_stages if xp is np else self._traced_stages
        # The two levels above the searched ones are for the crops of the largest signs.
        levels = Pyramid(frame, detector.count_levels(*frame.shape[:2]) + 2)
        detections, mask, is_truncated = detector.locate_signs(
            levels, stages.run_tiles, stages.run_windows, _CANDIDATES_PER_SIGN * max_count
        )
        mask &= detections.scores >= min_objectness
        is_truncated |= mask.astype(np.int32).sum() > max_count
        detections, mask = selection.select_rows(detections, detections.scores, mask, max_count)

        edges, objectness = xp.round(detections.edges), detections.scores
        patch_size = max(2 * self.classifier.image_size, 64)
        patches = levels.extract_patches(_add_margin(edges, frame.shape), patch_size)
        logits = stages.classify_patches(patches)
        confidences = objectness * self.classifier.compute_normalized_confidence(logits)
        known = self.classifier.model.calibration.is_known(logits)
        signs = Signs(edges, objectness, confidences, logits, known)

        # A lower `min_objectness` only adds signs: its boxes never suppress those of the default.
        priorities = xp.where(objectness >= MIN_CONFIDENCE, confidences + 1, confidences)
        signs, mask = selection.select_rows(signs, priorities, mask, max_count)
        containments = boxes.compute_containment(signs.edges[:, None], signs.edges[None])
        mask = selection.suppress_non_maxima(containments > _MAX_CONTAINMENT, mask)
        signs, mask = selection.select_rows(signs, signs.confidences, mask, max_count)
        return FrameResult(signs, mask, is_truncated)

    def run_frames(self, frames: Sequence[np.ndarray], min_objectness: float) -> list[FrameResult]:
        """Takes uint8 frames of one shape, at most `get_batch_size`. No result has padding rows."""
        shape, batch_size = frames[0].shape, get_batch_size(*frames[0].shape[:2])
        if len(frames) > max(1, batch_size // 2):
            self._frame_counts[shape] += len(frames)
            if self._frame_counts[shape] > _MIN_COMPILED_FRAME_COUNT:
                return self.run_batch(frames, min_objectness)
        return [self.find_signs(frame, min_objectness) for frame in frames]

    def run_batch(self, frames: Sequence[np.ndarray], min_objectness: float) -> list[FrameResult]:
        """Like `run_frames`, as one program with one copy to the host. Each shape compiles once."""
        padding = [frames[0]] * (get_batch_size(*frames[0].shape[:2]) - len(frames))
        batch = jax.device_get(self._run_batch(([*frames, *padding], np.float32(min_objectness))))
        results = []
        for index, (frame, mask) in enumerate(zip(frames, batch.mask, strict=False)):
            if batch.is_truncated[index]:
                results.append(self.find_signs(frame, min_objectness))
            else:
                signs = Signs(*(column[index, mask] for column in batch.signs))
                results.append(FrameResult(signs, mask[mask], False))
        return results

    def _trace_batch(self, frames: list[jax.Array], min_objectness: jax.Array) -> FrameResult:
        find_signs = jax.vmap(
            lambda frame: self.find_signs(frame, min_objectness, _BATCH_SIGN_COUNT)
        )
        return find_signs(jnp.stack(frames))


def get_batch_size(height: int, width: int) -> int:
    if not runtime.is_accelerator():
        return 1
    return max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // (height * width)))


def _resample_crops(patches: Patches, size: int) -> jax.Array:
    return jnp.round(pyramid.resample_patches(patches, size, pyramid.compute_bicubic_weights))


def _add_margin(edges: Array, frame_shape: tuple[int, ...]) -> Array:
    """The region of `images.crop_sign`. A padding row gets at least one pixel."""
    xp = edges.__array_namespace__()
    margins = xp.round(boxes.compute_sizes(edges) / 10)
    starts = (edges[:, :2] - margins).clip(min=0)
    ends = (edges[:, 2:] + margins).clip(starts + 1, np.array([frame_shape[1::-1]], np.float32))
    return xp.concatenate([starts, ends], axis=1)
