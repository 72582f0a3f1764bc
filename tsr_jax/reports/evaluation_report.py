"""The report of eval.py on a classifier."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from tsr_jax.evaluation import error_analysis
from tsr_jax.evaluation.error_analysis import Confusion
from tsr_jax.evaluation.result_files import ResultWriter
from tsr_jax.inference.results import Prediction
from tsr_jax.reports import page, text
from tsr_jax.reports.text import format_count, format_percent

FILE_NAMES = page.list_report_files("confusion", "error_rates", "stress", "attack", "curves")

_MAX_CONFUSION_COUNT, _EXAMPLES_PER_CONFUSION = 8, 6
_MIN_BIN_ERROR_COUNT = 5
_BIN_DESCRIPTIONS = {
    "brightness": "a brightness of {}",
    "glare": "glare on {}% of the pixels",
    "sharpness": "a sharpness of {}",
    "width": "a width of {} pixels",
    "training_images": "{} training images in their class",
}


@dataclasses.dataclass(frozen=True)
class ReportContent:
    """Arrays and `predictions` have one entry per scored image, and dicts are by its index."""

    metrics: dict
    model_name: str
    classes: tuple[str, ...]
    class_ids: list[int]
    class_icons: list[Image.Image | None]
    images: np.ndarray
    labels: np.ndarray
    predicted_labels: np.ndarray
    predictions: list[Prediction]
    # For the errors to show. It is called after plotting, so that it can be computed meanwhile.
    get_saliency_maps: Callable[[], dict[int, np.ndarray]]
    previews: dict[int, tuple[Image.Image, np.ndarray]]  # The original and the network's input.
    training_rows: list[dict]  # Of the run's metrics.csv.
    validation_method: str


def write_report(content: ReportContent, writer: ResultWriter) -> Path:
    from tsr_jax.reports import plots  # An evaluation without a report does not load matplotlib.

    metrics, icons = content.metrics, page.resize_icons(content.class_icons)
    confusion_matrix = np.array(metrics.get("confusion", [[0]]))
    confusions = error_analysis.rank_confusions(confusion_matrix)[:_MAX_CONFUSION_COUNT]
    figures = {}
    if confusions:
        figures["confusion"] = plots.plot_confusion_matrix(confusion_matrix, content.classes, icons)
        figures["error_rates"] = plots.plot_error_rates(metrics["error_rates"])
    if "stress" in metrics:
        figures["stress"] = plots.plot_corruption_accuracy(metrics["stress"])
    if "attack" in metrics:
        figures["attack"] = plots.plot_adversarial_accuracy(metrics["attack"])
    if content.training_rows:
        groups = {"": [content.training_rows]}
        figures["curves"] = plots.plot_training_curves(groups, content.validation_method)

    def get_examples(confusion: Confusion) -> np.ndarray:
        is_example = content.labels == confusion.label
        is_example &= content.predicted_labels == confusion.predicted_label
        return content.images[np.flatnonzero(is_example)[:_EXAMPLES_PER_CONFUSION]]

    return page.write_page(
        writer,
        "evaluation.html",
        **vars(content),
        plots=page.write_plots(writer, figures),
        icons=icons,
        labels_by_id={key: label for label, key in enumerate(content.class_ids)},
        findings=list_findings(metrics),
        confusions=[(confusion, get_examples(confusion)) for confusion in confusions],
        overlays={
            index: _overlay_saliency(content.images[index], saliency_map)
            for index, saliency_map in content.get_saliency_maps().items()
        },
        max_class_count=plots.MAX_CLASS_COUNT,
        error_analysis=error_analysis,
    )


def list_findings(metrics: dict) -> list[str]:
    findings = [text.describe_leaks(metrics)] if metrics["count"] else []
    if metrics.get("errors"):
        findings += [_describe_confusions(metrics), *_describe_worst_bin(metrics)]
        findings.append(_describe_weakest_classes(metrics))
    elif metrics["count"]:
        findings.append(f"The model made no error on {format_count(metrics['count'], 'image')}.")
    return findings + describe_optional_metrics(metrics)


def describe_optional_metrics(metrics: dict) -> list[str]:
    """A sentence each for the outliers, the corruptions and the attacks, if they were scored."""
    sentences = []
    if metrics.get("outliers"):
        sentences.append(
            f"The model rejected {metrics['outliers_refused']:,} of "
            f"{format_count(metrics['outliers'], 'image')} of none of its classes. "
            "Such images do not count towards accuracy."
        )
    if stress := metrics.get("stress"):
        sentences.append(
            f"Mean accuracy under {len(stress)} corruptions at 5 severities is "
            f"{format_percent(metrics['stress_mean'])}, against "
            f"{format_percent(stress['blur'][0])} on "
            f"the same {format_count(metrics['stress_count'], 'clean image')}."
        )
    if attack := metrics.get("attack"):
        fgsm, pgd = (", ".join(map(format_percent, attack[name])) for name in ("fgsm", "pgd"))
        sentences.append(
            f"At L-infinity budgets of {', '.join(map(str, attack['epsilons']))} of 255, accuracy "
            f"on {format_count(metrics['attack_count'], 'image')} is {fgsm} under FGSM, "
            f"and {pgd} under PGD."
        )
    return sentences


def _describe_confusions(metrics: dict) -> str:
    confusions = error_analysis.rank_confusions(np.array(metrics["confusion"]))
    label, predicted_label, count = confusions[0]
    tie_count = sum(confusion.error_count == count for confusion in confusions)
    subject = (
        "The most frequent confusion"
        if tie_count == 1
        else f"One of the {tie_count:,} most frequent confusions"
    )
    return (
        f"{subject} is “{metrics['classes'][label]['name']}” predicted as "
        f"“{metrics['classes'][predicted_label]['name']}”: "
        f"{count:,} of {format_count(metrics['errors'], 'error')}."
    )


def _describe_worst_bin(metrics: dict) -> list[str]:
    """The bin whose error rate is the largest multiple of the other images', if that is large."""
    candidates = []
    for name, bins in metrics["error_rates"].items():
        for row in bins:
            error_count = round(row["error_rate"] * row["count"])
            if error_count >= _MIN_BIN_ERROR_COUNT and row["count"] < metrics["count"]:
                other_rate = (metrics["errors"] - error_count) / (metrics["count"] - row["count"])
                if row["error_rate"] >= error_analysis.MIN_ERROR_RATIO * other_rate:
                    candidates.append((name, row, other_rate))
    if not candidates:
        return []
    name, row, other_rate = min(
        candidates, key=lambda c: (c[2] / c[1]["error_rate"], -c[1]["error_rate"])
    )
    description = _BIN_DESCRIPTIONS[name].format(text.format_range(row["low"], row["high"]))
    return [
        f"The {row['count']:,} images with {description} have an error rate of "
        f"{format_percent(row['error_rate'], 2)}, against {format_percent(other_rate, 2)} "
        "for the others."
    ]


def _describe_weakest_classes(metrics: dict) -> str:
    scored_classes = [row for row in metrics["classes"] if row["count"]]
    min_f1 = min(row["f1"] for row in scored_classes)
    weakest = [row for row in scored_classes if row["f1"] == min_f1]
    names = text.format_names([row["name"] for row in weakest])
    if len(weakest) > 1:
        sentence = f"The weakest classes are {names}, each with an F1 of {format_percent(min_f1)}."
    else:
        sentence = (
            f"The weakest class is {names}, with an F1 of {format_percent(min_f1)} "
            f"from {format_count(weakest[0]['training_images'], 'training image')}."
        )
    # A class without images has an F1 of 0 as soon as it is predicted once.
    if any(row["f1"] is not None and not row["count"] for row in metrics["classes"]):
        sentence += " Classes without scored images are not ranked."
    return sentence


def _overlay_saliency(image: np.ndarray, saliency_map: np.ndarray) -> np.ndarray:
    """The image in contrast-stretched grayscale, tinted orange where the saliency is high."""
    padded = Image.fromarray(np.pad(saliency_map, 1).astype(np.float32))
    region = (0.5, 0.5, padded.width - 0.5, padded.height - 0.5)
    resized = padded.resize((len(image), len(image)), Image.Resampling.BICUBIC, region)
    opacity = 0.65 * np.asarray(resized).clip(0, 1)[..., None] ** 2
    gray = image.mean(axis=2, keepdims=True)
    gray = (gray - gray.min()) / (np.ptp(gray) + 1) * 220
    return (gray * (1 - opacity) + np.array([255, 90, 0]) * opacity).astype(np.uint8)
