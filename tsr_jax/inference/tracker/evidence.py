"""Pools the views of one sign, in constant memory."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from tsr_jax import boxes, images
from tsr_jax.inference.results import Sign

_TRUNCATED_WEIGHT = 0.1
# Views of about one size repeat each other's errors. Without a limit on their total weight, a wait
# at a red light, far from the sign, would outweigh the close views that follow.
_SIZE_BINS_PER_OCTAVE, _MAX_VIEWS_PER_BIN = 2, 5


class FrameInfo(NamedTuple):
    number: int
    time: float | None = None
    file: str | None = None  # Set if the frame is a file of its own.


class View(NamedTuple):
    frame: FrameInfo
    sign: Sign
    logits: Float[np.ndarray, " classes"]
    is_truncated: bool  # The box touches the border of the image.


class BestView(NamedTuple):
    frame: FrameInfo
    sign: Sign
    crop: Image.Image
    weight: float


@dataclasses.dataclass
class _SizeBin:
    view_count: int = 0
    weight: float = 0
    weighted_scores: np.ndarray | float = 0  # The objectness, then the logits.


class Evidence:
    def __init__(self, view: View, image: Image.Image) -> None:
        self.first_frame, self.view_count, self.max_objectness = view.frame, 0, 0.0
        self._bins = collections.defaultdict[int, _SizeBin](_SizeBin)
        self._best_views: dict[int, BestView] = {}  # By the label that the view alone gives.
        self.add_view(view, image)

    def add_view(self, view: View, image: Image.Image) -> None:
        area = float(boxes.compute_areas(boxes.convert_to_edges(view.sign.box)))
        weight = area * view.sign.confidence * (_TRUNCATED_WEIGHT if view.is_truncated else 1)
        size_bin = self._bins[round(_SIZE_BINS_PER_OCTAVE * math.log2(area) / 2)]
        size_bin.view_count += 1
        size_bin.weight += weight
        size_bin.weighted_scores += weight * np.append(view.sign.objectness, view.logits)
        self.last_frame = view.frame
        self.view_count += 1
        self.max_objectness = max(self.max_objectness, view.sign.objectness)
        label = int(view.logits.argmax())
        if label not in self._best_views or weight > self._best_views[label].weight:
            crop = images.crop_sign(image, view.sign.box)
            self._best_views[label] = BestView(view.frame, view.sign, crop, weight)

    def select_best_view(self) -> BestView:
        """The view with the largest weight among those that agree with the pooled class, if any."""
        label = int(self.pool_scores()[1].argmax())
        return self._best_views.get(label) or max(self._best_views.values(), key=lambda v: v.weight)

    def pool_scores(self) -> tuple[float, Float[np.ndarray, " classes"]]:
        """Returns the weighted means of the objectness and of the logits.

        A mean stays on the scale that the classifier was calibrated on. A sum would make any sign
        `known` after enough frames.
        """
        bins = self._bins.values()
        factors = np.array([min(1, _MAX_VIEWS_PER_BIN / size_bin.view_count) for size_bin in bins])
        scores = factors @ np.array([size_bin.weighted_scores for size_bin in bins])
        scores /= factors @ np.array([size_bin.weight for size_bin in bins])
        return float(scores[0]), scores[1:]
