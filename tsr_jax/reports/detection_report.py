"""The report of eval.py on scenes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from tsr_jax import boxes
from tsr_jax.evaluation.average_precision import RECALL_THRESHOLDS
from tsr_jax.evaluation.detection_metrics import (
    ANY_SIGN,
    Detection,
    DetectionScores,
    TruthBox,
    get_headline_group,
)
from tsr_jax.evaluation.result_files import ResultWriter
from tsr_jax.reports import page, plots, text
from tsr_jax.reports.text import format_count, format_percent

FILE_NAMES = page.list_report_files("precision_recall")

_MAX_GALLERY_SIZE = 48
_CROP_SIZE = 160


class _Card(NamedTuple):
    crop: Image.Image
    caption: str
    file: str
    box_width: int


def write_report(
    scores: DetectionScores,
    class_names: Mapping[int, str],
    scene_files: list[str],
    read_scene: Callable[[int], Image.Image],
    writer: ResultWriter,
) -> Path:
    def create_card(labeled: TruthBox | Detection, caption: str) -> _Card:
        edges = boxes.convert_to_edges(labeled.box)
        return _Card(
            _crop_with_context(read_scene(labeled.scene_index), edges),
            caption,
            scene_files[labeled.scene_index],
            int(boxes.compute_sizes(edges)[0]),
        )

    def describe_detection(box: Detection | None) -> str:
        if box is None:
            return "not detected"
        name = class_names[box.class_id] if box.known else "Unknown"
        return f"{name}, objectness {format_percent(box.objectness)}"

    def describe_pairs(pairs: Sequence[tuple[TruthBox, Detection | None]]) -> list[tuple]:
        return [
            (truth, f"{truth.name}: {'detected as ' * bool(box)}{describe_detection(box)}")
            for truth, box in pairs
        ]

    errors = {
        "False negatives": describe_pairs(scores.false_negatives),
        "False positives": [(box, describe_detection(box)) for box in scores.false_positives],
        "Misclassified": describe_pairs(scores.misclassified),
        "Unscored detections": [(box, describe_detection(box)) for box in scores.unscored],
    }
    figures = {}
    if scores.precisions:
        figure = plots.plot_precision_recall(RECALL_THRESHOLDS, scores.precisions)
        figures["precision_recall"] = figure
    return page.write_page(
        writer,
        "detection.html",
        plots=page.write_plots(writer, figures),
        metrics=scores.metrics,
        headline_group=get_headline_group(scores.metrics["average_precision"]),
        galleries=[
            (title, len(items), [create_card(*item) for item in items[:_MAX_GALLERY_SIZE]])
            for title, items in errors.items()
        ],
        findings=list_findings(scores),
    )


def list_findings(scores: DetectionScores) -> list[str]:
    metrics = scores.metrics
    findings = [text.describe_leaks(metrics), *describe_counts(metrics)]
    category_ap = {name: metrics["average_precision"]["0.5"][name] for name in scores.precisions}
    category_ap.pop(ANY_SIGN, None)
    if (min_ap := min(category_ap.values(), default=1)) < 1:
        weakest = [name for name, value in category_ap.items() if value == min_ap]
        findings.append(
            f"The weakest {'category is' if len(weakest) == 1 else 'categories are'} "
            f"{text.format_names(weakest)}, with an AP of {format_percent(min_ap)} at IoU 0.5."
        )
    return findings


def describe_counts(metrics: dict) -> list[str]:
    """Sentences on the results at the default threshold, and on the precision at 96% recall."""
    false_positives = format_count(metrics["false_alarms"], "false positive")
    sentences = [
        f"At the default threshold, an objectness of {metrics['min_confidence']}, the detector "
        f"boxes {metrics['boxed_count']:,} of {format_count(metrics['signs'], 'labelled sign')} "
        "at IoU 0.5."
    ]
    if metrics["class_agnostic"]:
        reason = ", because the data's differ from the classifier's" if metrics["signs"] else ""
        sentences.append(f"It has {false_positives}, counting any sign that has no label.")
        sentences.append(f"Classes are ignored{reason}.")
    else:
        sentences.append(
            f"With classes, the model misses {metrics['misses']:,}, misclassifies "
            f"{metrics['misnamed']:,}, and has {false_positives}."
        )
    unscored_reason = "reported as unknown, or as a class that the data does not label"
    if count := metrics["misses"] - (metrics["signs"] - metrics["boxed_count"]):
        sentences.append(
            f"The misses include {format_count(count, 'boxed sign')} {unscored_reason}."
        )
    if count := metrics["unscored_detections"]:
        detections = format_count(count, "other detection is", "other detections are")
        sentences.append(f"{detections} not scored: {unscored_reason}.")
    condition = "" if metrics["class_agnostic"] else " with the correct class"
    if (precision := metrics["precision_at_96_recall"]) is not None:
        sentences.append(f"Precision at 96% recall{condition} is {format_percent(precision, 2)}.")
    elif metrics["signs"]:
        sentences.append(f"No threshold reaches 96% recall{condition}.")
    return sentences


def _crop_with_context(image: Image.Image, edges: boxes.Edges) -> Image.Image:
    """A square of three times the box's size, with the box outlined at its center."""
    size = 3 * int(boxes.compute_sizes(edges).max())
    corner = (edges[:2] + edges[2:] - size) // 2
    crop = image.crop(np.r_[corner, corner + size].tolist()).resize((_CROP_SIZE, _CROP_SIZE))
    outline = (edges - np.tile(corner, 2)) * _CROP_SIZE / size + [-2, -2, 1, 1]
    ImageDraw.Draw(crop).rectangle(outline.tolist(), outline=plots.ORANGE)
    return crop
