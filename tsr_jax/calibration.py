"""Temperature scaling, and the confidence threshold behind `known`."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Logits = Float[np.ndarray, "images classes"]
Labels = Int[np.ndarray, " images"]

_MIN_KNOWN_FRACTION = 0.995  # Of the validation images.
_REJECTED_OUTLIER_FRACTION = 0.95
# A small, easy validation set must not make the model reject all but its most confident answers.
_MAX_FITTED_THRESHOLD = 0.5
# Chosen on dashcam crops. Some rendered images are illegible, so they would give a far lower one.
_THRESHOLD_WITHOUT_PHOTOS = 0.35


class Calibration(NamedTuple):
    """Its methods take NumPy arrays, and traced JAX arrays for the ONNX export."""

    temperature: float = 1.0
    threshold: float = _MAX_FITTED_THRESHOLD  # On the top probability before temperature scaling.
    image_count: int = 0  # The number of validation images that it was fitted on.

    def compute_probabilities(self, logits: Logits) -> Logits:
        return compute_softmax(logits / self.temperature)

    def is_known(self, logits: Logits) -> np.ndarray:
        return compute_max_probability(logits) >= self.threshold


def compute_softmax(logits: Logits) -> Logits:
    exponentials = logits.__array_namespace__().exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_max_probability(logits: Logits) -> np.ndarray:
    return compute_softmax(logits).max(axis=1)


def compute_log_loss(logits: Logits, labels: Labels) -> float:
    shifted = logits - logits.max(axis=1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
    return float(losses.mean())


def get_default_calibration(class_count: int) -> Calibration:
    return Calibration(threshold=max(_get_min_threshold(class_count), _MAX_FITTED_THRESHOLD))


def fit_calibration(logits: Logits, labels: Labels, *, is_rendered: bool = False) -> Calibration:
    """Fits on validation images, of which there may be none. A negative label is an outlier."""
    outlier_logits, logits, labels = logits[labels < 0], logits[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return get_default_calibration(logits.shape[1])

    confidences = compute_max_probability(logits)
    threshold = np.quantile(confidences, 1 - _MIN_KNOWN_FRACTION, method="lower")
    threshold = min(threshold, _MAX_FITTED_THRESHOLD)
    if len(outlier_logits):  # Users' images are harder than either set: take the geometric mean.
        outlier_confidences = compute_max_probability(outlier_logits)
        outlier_threshold = np.quantile(outlier_confidences, _REJECTED_OUTLIER_FRACTION)
        threshold = min(threshold, math.sqrt(threshold * outlier_threshold))
    if is_rendered:
        threshold = _THRESHOLD_WITHOUT_PHOTOS
    threshold = float(max(threshold, _get_min_threshold(logits.shape[1])))
    return Calibration(_fit_temperature(logits, labels), threshold, len(labels))


def _get_min_threshold(class_count: int) -> float:
    """The probability of a logit that leads all others by 1. With two classes, chance is 0.5."""
    return math.e / (math.e + class_count - 1)


def _fit_temperature(logits: Logits, labels: Labels) -> float:
    # Without Platt's smoothing, a validation set without errors would drive confidence to 1.
    smoothing = 1 / (len(labels) + 2)
    label_logits = logits[np.arange(len(labels)), labels]
    target_logits = (1 - smoothing) * label_logits + smoothing * logits.mean(axis=1)
    low, high = 0.05, 20.0
    for _ in range(14):  # The loss is convex in 1 / temperature, so bisect on its derivative.
        temperature = math.sqrt(low * high)
        expected_logits = (compute_softmax(logits / temperature) * logits).sum(axis=1)
        is_too_low = (expected_logits - target_logits).mean() > 0
        low, high = (temperature, high) if is_too_low else (low, temperature)
    return temperature
