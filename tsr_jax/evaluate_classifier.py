"""The steps of evaluating a classifier: predict, score, write the results, write the report."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tsr_jax import images, signs
from tsr_jax.data import class_icons, leaks, splits
from tsr_jax.evaluation import adversarial, error_analysis, metrics, robustness, saliency
from tsr_jax.evaluation.result_files import METRICS_FILE, PREDICTIONS_FILE, ResultWriter
from tsr_jax.evaluation_set import EvaluationSet, get_training_fingerprints
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.results import Prediction
from tsr_jax.model_file import ModelFile
from tsr_jax.models import network, summary
from tsr_jax.reports import evaluation_report

REPORT_FILES = evaluation_report.FILE_NAMES

_MAX_ROBUSTNESS_IMAGE_COUNT = 1000
_MAX_GALLERY_ERROR_COUNT = 36
_MAX_PREVIEW_COUNT, _PREVIEW_SIZE = 200, 240


class ClassifierScores(NamedTuple):
    metrics: dict
    predictions: list[Prediction]
    predicted_labels: np.ndarray
    is_leaked: np.ndarray | None  # None if the model's training images are unknown.


def score_classifier(
    classifier: Classifier, examples: EvaluationSet, provenance: dict, *, preload_plots: bool
) -> ClassifierScores:
    model, dataset = classifier.model, examples.dataset
    with ThreadPoolExecutor(1) as executor:  # For serial work that does not need the logits.
        leak_search = executor.submit(_find_leaks, model, examples, provenance["source"])
        properties = executor.submit(error_analysis.measure_image_properties, examples.images)
        layers = executor.submit(
            summary.describe_layers,
            *(model.config["model"], len(model.classes), model.config["input"]["size"]),
        )
        if preload_plots:
            executor.submit(importlib.import_module, "tsr_jax.reports.plots")
        logits = classifier.predict_logits(examples.images)
    is_leaked = leak_search.result()
    results = {
        "data": dataset.name,
        "part": examples.split_name,
        "trained_on": model.data["summary"],
        **provenance,
        "data_digest": splits.compute_digest(dataset, examples.indices),
        **_compute_metrics(model, examples, logits, is_leaked, properties.result()),
        "layers": layers.result(),
    }
    predictions = classifier.create_predictions(logits, examples.files)
    return ClassifierScores(results, predictions, logits.argmax(axis=1), is_leaked)


def measure_robustness(
    classifier: Classifier, examples: EvaluationSet, *, stress: bool, attack: str | None
) -> dict:
    """The metrics of --stress and --attack, on one fixed sample of the labeled images."""
    if not stress and not attack:
        return {}
    indices = np.random.default_rng(0).permutation(np.flatnonzero(examples.labels >= 0))
    indices = indices[:_MAX_ROBUSTNESS_IMAGE_COUNT]
    sample = examples.images[indices], examples.labels[indices]
    results: dict = {}
    if stress and len(indices):
        results |= robustness.measure_corruption_accuracy(classifier.predict_logits, *sample)
    if attack and len(indices):
        input_config = classifier.model.config["input"]
        results |= adversarial.measure_adversarial_accuracy(
            classifier.module,
            lambda module, inputs: network.compute_logits(module, inputs, input_config),
            *sample,
        )
    return results


def write_scores(
    classifier: Classifier, examples: EvaluationSet, scores: ClassifierScores, writer: ResultWriter
) -> None:
    # The label NO_CLASS, which is -1, selects the last entry.
    label_ids, label_names = [*classifier.class_ids, signs.NO_CLASS], [*classifier.classes, ""]
    leak_flags = [None] * len(examples.files) if scores.is_leaked is None else scores.is_leaked
    header = "file", "label_id", "label", "class_id", "name", "confidence", "known", "leaked"
    rows = [
        (p.file or "", label_ids[label], label_names[label], p.class_id, p.name)
        + (round(p.confidence, 6), p.known, is_leaked)
        for p, label, is_leaked in zip(scores.predictions, examples.labels, leak_flags, strict=True)
    ]
    writer.remove_previous_result()
    writer.write_csv(PREDICTIONS_FILE, header, sorted(rows, key=lambda row: row[0]))
    writer.write_json(METRICS_FILE, scores.metrics)


def write_report(
    classifier: Classifier,
    examples: EvaluationSet,
    scores: ClassifierScores,
    training_rows: list[dict],
    writer: ResultWriter,
) -> Path:
    def compute_saliency_maps() -> dict[int, np.ndarray]:
        confidences = np.array([prediction.confidence for prediction in scores.predictions])
        indices = error_analysis.rank_errors(examples.labels, scores.predicted_labels, confidences)
        if not (indices := indices[:_MAX_GALLERY_ERROR_COUNT]):
            return {}
        maps = saliency.compute_occlusion_saliency(
            classifier.predict_logits, examples.images[indices]
        )
        return dict(zip(indices, maps, strict=True))

    with ThreadPoolExecutor(1) as executor:  # XLA releases the GIL, which plotting holds.
        content = evaluation_report.ReportContent(
            get_saliency_maps=executor.submit(compute_saliency_maps).result,
            metrics=scores.metrics,
            model_name=classifier.model.config["model"]["name"],
            classes=classifier.classes,
            class_ids=classifier.class_ids,
            class_icons=class_icons.get_class_icons(
                examples.dataset, classifier.image_size, classifier.classes
            ),
            images=examples.images,
            labels=examples.labels,
            predicted_labels=scores.predicted_labels,
            predictions=scores.predictions,
            previews=_load_previews(classifier, examples) if examples.split_name == "all" else {},
            training_rows=training_rows,
            validation_method=classifier.model.data["validation"],
        )
        return evaluation_report.write_report(content, writer)


def _find_leaks(model: ModelFile, examples: EvaluationSet, source: str) -> np.ndarray | None:
    if not source:  # Rendered validation images have a seed of their own.
        return np.zeros(len(examples.indices), bool)
    if (training_fingerprints := get_training_fingerprints(model, source)) is None:
        return None
    return leaks.find_leaks(examples.dataset.fingerprints[examples.indices], training_fingerprints)


def _compute_metrics(
    model: ModelFile,
    examples: EvaluationSet,
    logits: np.ndarray,
    is_leaked: np.ndarray | None,
    properties: dict[str, np.ndarray],
) -> dict:
    """Images of none of the classes count only in `outliers` and `outliers_refused`."""
    dataset, has_class = examples.dataset, examples.labels >= 0
    indices, labels = examples.indices[has_class], examples.labels[has_class]
    is_known = model.calibration.is_known(logits)
    is_correct = logits[has_class].argmax(axis=1) == labels
    tracks = dataset.groups[indices] if dataset.groups[indices].all() else None
    results = {
        **metrics.compute_accuracy(is_correct, tracks),
        **metrics.compute_leak_metrics(
            is_correct, tracks, None if is_leaked is None else is_leaked[has_class]
        ),
        "outliers": int((~has_class).sum()),
        "outliers_refused": int((~is_known[~has_class]).sum()),
    }
    if not len(labels):
        return results

    probabilities = model.calibration.compute_probabilities(logits[has_class])
    results |= metrics.compute_classification_metrics(probabilities, labels, tracks, model.classes)
    class_sizes = model.data["class_sizes"]
    for row, class_id, size in zip(results["classes"], model.class_ids, class_sizes, strict=True):
        row |= {"class_id": class_id, "training_images": size}
    if (widths := dataset.image_info["width"][examples.indices]).all():  # 0 if rendered.
        properties["width"] = widths
    properties["training_images"] = np.array(class_sizes)[examples.labels]
    return results | {
        "known": float(is_known[has_class].mean()),
        "error_rates": {
            name: error_analysis.compute_binned_error_rates(values[has_class], ~is_correct)
            for name, values in properties.items()
        },
        "needs_data": error_analysis.find_weak_classes(results, class_sizes),
    }


def _load_previews(
    classifier: Classifier, examples: EvaluationSet
) -> dict[int, tuple[Image.Image, np.ndarray]]:
    """For the first images by file name: a thumbnail of the original, and the network's input."""
    order = sorted(range(len(examples.files)), key=examples.files.__getitem__)[:_MAX_PREVIEW_COUNT]
    thumbnails = {}
    for index, content in examples.dataset.iter_original_files(examples.indices[order].tolist()):
        thumbnails[index] = images.read_downscaled(content, _PREVIEW_SIZE // 4)[0]
        thumbnails[index].thumbnail((_PREVIEW_SIZE, _PREVIEW_SIZE))
    input_config = classifier.model.config["input"]
    return {
        i: (
            thumbnails[examples.indices[i]],
            network.get_network_input(examples.images[i], input_config),
        )
        for i in order
    }
