"""Where a classifier fails: by image property, by class and by pair of classes."""

import collections
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from tsr_jax.evaluation.metrics import Labels, Mask

Images = UInt8[np.ndarray, "images size size 3"]

MIN_ERROR_RATIO = 1.5  # A class or bin is reported if its error is this many times the reference.
MIN_CLASS_ERROR_COUNT = 3
MAX_WEAK_CLASS_COUNT = 8
_BIN_COUNT = 5
_CHUNK_PIXELS = 500_000  # Keeps the temporaries in the CPU's cache.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Confusion(NamedTuple):
    label: int
    predicted_label: int
    error_count: int


def measure_image_properties(images: Images) -> dict[str, np.ndarray]:
    """Brightness, glare and sharpness of the central 60% of each image, where the sign is."""
    margin, chunk_size = images.shape[1] // 5, 1 + _CHUNK_PIXELS // images.shape[1] ** 2
    chunks = []
    for start in range(0, len(images), chunk_size):
        luma = images[start : start + chunk_size, margin:-margin, margin:-margin] @ _LUMA_WEIGHTS
        detail = sum(np.diff(luma, 2, axis=axis).std(axis=(1, 2)) for axis in (1, 2))
        glare_percent = 100 * (luma >= 250).mean(axis=(1, 2))
        chunks.append([luma.mean(axis=(1, 2)), glare_percent, detail / (luma.std(axis=(1, 2)) + 1)])
    return dict(zip(("brightness", "glare", "sharpness"), np.hstack(chunks), strict=True))


def compute_binned_error_rates(values: np.ndarray, is_error: Mask) -> list[dict]:
    """The error rate in up to five quantile bins of `values`."""
    # Most images have a glare of 0, so a frequent minimum gets a bin of its own.
    is_minimum = values == values.min()
    edges = [values.min()] if is_minimum.mean() > 1 / _BIN_COUNT else []
    remaining = values[~is_minimum] if edges else values
    if len(remaining):
        quantiles = np.linspace(0, 1, _BIN_COUNT + 1 - len(edges))[1:-1]
        edges.extend(np.quantile(remaining, quantiles, method="lower"))
    bins = np.searchsorted(np.unique(edges), values)
    return [
        {
            "low": float(values[mask].min()),
            "high": float(values[mask].max()),
            "count": int(mask.sum()),
            "error_rate": float(is_error[mask].mean()),
        }
        for mask in (bins == index for index in np.unique(bins))
    ]


def rank_confusions(confusion: np.ndarray) -> list[Confusion]:
    """The nonzero cells outside the diagonal, by descending count."""
    cells = [
        Confusion(row, column, int(confusion[row, column]))
        for row, column in np.argwhere(confusion).tolist()
        if row != column
    ]
    return sorted(cells, key=lambda cell: -cell.error_count)


def find_weak_classes(metrics: dict, class_sizes: list[int]) -> list[dict]:
    """The classes whose F1 is clearly below the accuracy, by ascending F1."""
    confusion = np.array(metrics["confusion"])
    pair_errors = confusion + confusion.T
    np.fill_diagonal(pair_errors, 0)
    f1_threshold = 1 - MIN_ERROR_RATIO * (1 - metrics["accuracy"])
    weak_classes = [
        {
            "label": label,
            "f1": row["f1"],
            "training_images": class_sizes[label],
            "scarce": bool(class_sizes[label] <= np.median(class_sizes)),
            "look_alikes": [int(i) for i in np.argsort(-errors, kind="stable")[:3] if errors[i]],
        }
        for label, (row, errors) in enumerate(zip(metrics["classes"], pair_errors, strict=True))
        if row["count"] and row["f1"] < f1_threshold and errors.sum() >= MIN_CLASS_ERROR_COUNT
    ]
    return sorted(weak_classes, key=lambda row: row["f1"])[:MAX_WEAK_CLASS_COUNT]


def rank_errors(labels: Labels, predicted_labels: Labels, confidences: np.ndarray) -> list[int]:
    """Indices of the misclassified images, with the most confident of each confusion first.

    Ranked by confidence alone, the frames of one track would fill a gallery.
    """
    indices = np.flatnonzero((labels != predicted_labels) & (labels >= 0))
    pair_counts: collections.Counter[tuple] = collections.Counter()
    ranks = {}
    for index in indices[np.argsort(-confidences[indices], kind="stable")].tolist():
        pair = labels[index], predicted_labels[index]
        pair_counts[pair] += 1
        ranks[index] = pair_counts[pair]
    return sorted(ranks, key=ranks.__getitem__)
