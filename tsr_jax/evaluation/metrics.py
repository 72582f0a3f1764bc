"""Classification metrics, under their names in metrics.json."""

import numpy as np
from jaxtyping import Bool, Float, Int

from tsr_jax import signs

Labels = Int[np.ndarray, " images"]
Mask = Bool[np.ndarray, " images"]

_Z_95 = 1.96
_CALIBRATION_BIN_COUNT = 15
_CLASS_METRICS = ("precision", "recall", "f1")


def compute_classification_metrics(
    probabilities: Float[np.ndarray, "images classes"],
    labels: Labels,
    tracks: np.ndarray | None,
    classes: tuple[str, ...],
) -> dict:
    """Every label must be an index into `classes`. A ratio with a zero denominator is None."""
    ranking = np.argsort(-probabilities, axis=1, kind="stable")
    is_correct = ranking[:, 0] == labels
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (labels, ranking[:, 0]), 1)
    categories = signs.CATEGORIES if signs.has_gtsrb_classes(classes) else {}
    category_masks = {name: np.isin(labels, members) for name, members in categories.items()}
    return compute_accuracy(is_correct, tracks) | {
        "tracks": None if tracks is None else len(np.unique(tracks)),
        "top5": float((ranking[:, :5] == labels[:, None]).any(axis=1).mean()),
        "calibration_error": compute_calibration_error(probabilities.max(axis=1), is_correct),
        "categories": {
            name: {"count": int(mask.sum()), "accuracy": float(is_correct[mask].mean())}
            for name, mask in category_masks.items()
            if mask.any()
        },
        **_compute_class_metrics(confusion, classes),
        "confusion": confusion.tolist(),
    }


def compute_accuracy(is_correct: Mask, tracks: np.ndarray | None) -> dict:
    if not len(is_correct):
        return {"accuracy": None, "count": 0}
    return {
        "accuracy": float(is_correct.mean()),
        "count": len(is_correct),
        "errors": int((~is_correct).sum()),
        "interval": compute_wilson_interval(is_correct, tracks),
    }


def compute_leak_metrics(
    is_correct: Mask, tracks: np.ndarray | None, is_leaked: Mask | None
) -> dict:
    """`is_leaked` is None if the model's training images are unknown."""
    if is_leaked is None:
        return {"leaked_count": None, "without_leaks": None}
    clean_tracks = None if tracks is None else tracks[~is_leaked]
    return {
        "leaked_count": int(is_leaked.sum()),
        "without_leaks": compute_accuracy(is_correct[~is_leaked], clean_tracks),
    }


def compute_wilson_interval(is_correct: Mask, tracks: np.ndarray | None) -> tuple[float, float]:
    """The 95% interval. With `tracks`, the sample size is that of a cluster-robust variance."""
    accuracy, sample_size = float(is_correct.mean()), float(len(is_correct))
    if tracks is not None:
        residuals = np.bincount(np.unique(tracks, return_inverse=True)[1], is_correct - accuracy)
        track_count = len(residuals)
        variance = (residuals**2).sum() * track_count / max(1, track_count - 1) / sample_size**2
        is_estimable = variance > 1e-18
        effective_size = accuracy * (1 - accuracy) / variance if is_estimable else track_count
        sample_size = min(sample_size, effective_size)
    correction = _Z_95**2 / sample_size
    center = accuracy + correction / 2
    half_width = (correction * accuracy * (1 - accuracy) + correction**2 / 4) ** 0.5
    low, high = (float(center + sign * half_width) / float(1 + correction) for sign in (-1, 1))
    return max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy))


def compute_calibration_error(confidences: np.ndarray, is_correct: Mask) -> float:
    """The expected calibration error (ECE), over bins of equal width."""
    bins = np.minimum(confidences * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct))


def _compute_class_metrics(confusion: np.ndarray, classes: tuple[str, ...]) -> dict:
    """Equals scikit-learn's `precision_recall_fscore_support`, whose import takes a second."""
    image_counts, predicted_counts = confusion.sum(axis=1), confusion.sum(axis=0)
    denominators = np.c_[predicted_counts, image_counts, (predicted_counts + image_counts) / 2]
    values = confusion.diagonal()[:, None] / np.where(denominators, denominators, np.nan)

    def compute_mean(weights: np.ndarray) -> dict[str, float]:
        # A class that has images and is never predicted counts with a precision of 0.
        means = np.average(np.nan_to_num(values), axis=0, weights=weights)
        return dict(zip(_CLASS_METRICS, means.tolist(), strict=True))

    rows = zip(classes, image_counts.tolist(), values, strict=True)
    return {
        "macro": compute_mean(image_counts > 0),
        "weighted": compute_mean(image_counts),
        "classes": [
            {"name": name, "count": count}
            | dict(zip(_CLASS_METRICS, np.where(np.isnan(row), None, row), strict=True))  # type: ignore[call-overload]
            for name, count, row in rows
        ],
    }
