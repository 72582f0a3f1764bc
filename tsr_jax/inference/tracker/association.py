"""Assigns each frame's detections to tracks, and decides when a track ends."""

import collections
import dataclasses
import statistics

import numpy as np
from jaxtyping import Float
from PIL import Image

from tsr_jax import boxes, calibration
from tsr_jax.calibration import Logits
from tsr_jax.inference.results import Sign
from tsr_jax.inference.tracker import motion
from tsr_jax.inference.tracker.evidence import Evidence, FrameInfo, View

MIN_VIEW_COUNT = 3  # Any two boxes fit some motion. The third tests it.
_MIN_TRACK_SCORE = 5  # Unrelated false positives can form a track, but fit its motion poorly.
# A wheel or a drain has many frames in which to pass the detection threshold. So a track must once
# reach this multiple of the threshold's odds.
_PEAK_ODDS_RATIO = 4

# A detection continues a track if that is more likely than a new sign or a false positive.
_NEW_TRACK_DENSITY = 0.05  # In the units of `MotionFilter.compute_densities`.
_MISS_PROBABILITY = 0.8  # Of each further missed frame. It is high, since misses come in runs.
_UNCONFIRMED_PROBABILITY = 0.3  # That an unconfirmed track is a sign.
_MIN_CLASS_SIMILARITY = 0.003  # Distant signs are often misclassified.
_CLASS_DECAY = 0.7

# A track survives half as many missed frames as it has views, within these limits.
_MIN_GAP, _MAX_GAP = 15, 150
_SHORT_GAP = 4  # For a track with one view, or one that is predicted outside the image.


@dataclasses.dataclass
class _ActiveTrack:
    motion_filter: motion.MotionFilter
    evidence: Evidence
    probabilities: Float[np.ndarray, " classes"]  # A moving average.
    missed_count: int = 0
    score: float = 0  # The sum of the log-likelihood ratios of its assignments.

    def is_confirmed(self) -> bool:
        return self.evidence.view_count >= MIN_VIEW_COUNT and self.score >= _MIN_TRACK_SCORE

    def compute_prior(self) -> float:
        miss_probability = _MISS_PROBABILITY ** min(self.missed_count, _MIN_GAP)
        return miss_probability * (1 if self.is_confirmed() else _UNCONFIRMED_PROBABILITY)

    def has_ended(self, image_size: tuple[int, int]) -> bool:
        view_count = self.evidence.view_count
        return self.missed_count > _SHORT_GAP and (
            view_count == 1
            or self.missed_count > min(max(view_count / 2, _MIN_GAP), _MAX_GAP)
            or not self.motion_filter.is_in_view(image_size)
        )


class Tracker:
    """Tracks the signs of one sequence of frames, detected with at least `min_objectness`."""

    def __init__(self, min_objectness: float) -> None:
        scaled = _PEAK_ODDS_RATIO * min_objectness
        self._min_peak_objectness = scaled / (scaled + 1 - min_objectness)
        self._tracks: list[_ActiveTrack] = []
        self._previous_frame = FrameInfo(-1)
        self._recent_intervals = collections.deque[float](maxlen=15)

    def add_frame(
        self, frame: FrameInfo, signs: list[Sign], logits: Logits, image: Image.Image
    ) -> list[Evidence]:
        """Returns the reported tracks that end with this frame."""
        interval_count = self._advance_clock(frame)
        for track in self._tracks:
            track.motion_filter.predict_state(interval_count)
        if signs:
            self._assign_signs(frame, signs, logits, image)
        active_tracks, ended_tracks = list[_ActiveTrack](), list[_ActiveTrack]()
        for track in self._tracks:
            track.missed_count = frame.number - track.evidence.last_frame.number
            (ended_tracks if track.has_ended(image.size) else active_tracks).append(track)
        self._tracks = active_tracks
        return self._select_reported(ended_tracks)

    def end_tracks(self) -> list[Evidence]:
        """Returns the reported tracks that are active at the end of the sequence."""
        ended_tracks, self._tracks = self._tracks, []
        return self._select_reported(ended_tracks)

    def _select_reported(self, tracks: list[_ActiveTrack]) -> list[Evidence]:
        return [
            track.evidence
            for track in tracks
            if track.is_confirmed() and track.evidence.max_objectness >= self._min_peak_objectness
        ]

    def _advance_clock(self, frame: FrameInfo) -> int:
        """Returns the number of frame intervals since the previous frame.

        Frames that a video dropped have no number, and show only in the timestamps.
        """
        previous, self._previous_frame = self._previous_frame, frame
        if frame.time is None or previous.time is None or frame.time <= previous.time:
            return frame.number - previous.number
        self._recent_intervals.append(interval := frame.time - previous.time)
        return min(max(round(interval / statistics.median(self._recent_intervals)), 1), _MAX_GAP)

    def _assign_signs(
        self, frame: FrameInfo, signs: list[Sign], logits: Logits, image: Image.Image
    ) -> None:
        edges = boxes.convert_to_edges([sign.box for sign in signs])
        margins = np.hstack([edges[:, :2], np.array([image.size]) - edges[:, 2:]])
        is_truncated = margins.min(axis=1) <= 1
        measurements = motion.measure_positions(edges, is_truncated, image.size)
        probabilities = calibration.compute_softmax(logits)
        densities = [track.motion_filter.compute_densities(measurements) for track in self._tracks]
        likelihoods = np.empty((len(signs), len(self._tracks)))
        for column, track in enumerate(self._tracks):
            similarities = np.sqrt(probabilities) @ np.sqrt(track.probabilities)  # Bhattacharyya.
            likelihoods[:, column] = (
                track.compute_prior()
                * densities[column].sum(axis=1)
                * np.maximum(similarities**2, _MIN_CLASS_SIMILARITY)
            )
        scores = np.log(np.maximum(likelihoods / _NEW_TRACK_DENSITY, 1))
        columns = solve_assignment(scores)
        for row, sign in enumerate(signs):
            view = View(frame, sign, logits[row], is_truncated[row])
            if row in columns:
                track = self._tracks[columns[row]]
                track.motion_filter.update_state(measurements, row, densities[columns[row]][row])
                track.evidence.add_view(view, image)
                track.score += scores[row, columns[row]]
                difference = track.probabilities - probabilities[row]
                track.probabilities = probabilities[row] + _CLASS_DECAY * difference
            else:
                motion_filter = motion.MotionFilter(measurements, row)
                evidence = Evidence(view, image)
                self._tracks.append(_ActiveTrack(motion_filter, evidence, probabilities[row]))


def solve_assignment(scores: Float[np.ndarray, "rows columns"]) -> dict[int, int]:
    """Maps rows to distinct columns, for the largest total. Pairs that score 0 are left out."""
    rows = np.flatnonzero(scores.any(axis=1))
    columns = scores[rows].argmax(axis=1) if len(rows) else rows
    if len(set(columns)) < len(columns):
        # The import is slow, and not needed until two rows have the same best column.
        from scipy.optimize import linear_sum_assignment

        rows, columns = linear_sum_assignment(scores, maximize=True)
    return {
        int(row): column for row, column in zip(rows, columns, strict=True) if scores[row, column]
    }
