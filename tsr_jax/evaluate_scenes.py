"""From a detector and annotated scenes to metrics.json, predictions.csv and report.html."""

import logging
from pathlib import Path

from tsr_jax import files, images, signs
from tsr_jax.data import archives, leaks, manifest
from tsr_jax.data.readers import scenes
from tsr_jax.data.readers.scene_formats import gt_text
from tsr_jax.data.readers.scene_formats.scene_manifest import UNKNOWN_SIGN, Scene, SceneManifest
from tsr_jax.errors import UserError
from tsr_jax.evaluation import detection_metrics
from tsr_jax.evaluation.detection_metrics import ClassMapping, Detection, TruthBox, score_detections
from tsr_jax.evaluation.result_files import METRICS_FILE, PREDICTIONS_FILE, ResultWriter
from tsr_jax.evaluation_set import get_training_fingerprints
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.predictor import MIN_CONFIDENCE, Predictor
from tsr_jax.inference.results import Failure
from tsr_jax.model_file import ModelFile
from tsr_jax.reports import detection_report

log = logging.getLogger(__name__)

REPORT_FILES = detection_report.FILE_NAMES


def evaluate_scenes(
    predictor: Predictor,
    source_files: list[archives.SourceFile],
    provenance: dict,
    writer: ResultWriter,
    *,
    use_all_splits: bool,
    report: bool,
) -> tuple[dict, Path | None]:
    """Returns the content of metrics.json, and the path of the report if there is one."""
    model, source = predictor.detector.model, provenance["source"]
    scene_manifest = scenes.read_manifest(source_files, source)
    scenes.log_manifest(scene_manifest, source)
    selected, split_name = scene_manifest.scenes, "all"
    if not use_all_splits:
        selected, split_name = _select_split(selected, model, source)
    log.info("Scoring %d scenes: %s.", len(selected), split_name)
    ground_truth, mapping = _match_labels(selected, scene_manifest, predictor.classifier)
    detections = _detect_signs(predictor, selected)
    scores = score_detections(ground_truth, detections, mapping, MIN_CONFIDENCE)

    metrics = {"data": Path(source).name, "part": split_name, "trained_on": model.data["summary"]}
    metrics |= provenance | {"data_digest": _compute_digest(selected)}
    metrics |= {"count": len(selected), **scores.metrics}
    metrics |= {"leaked_count": None, "without_leaks": None}
    if (training_fingerprints := get_training_fingerprints(model, source)) is not None:
        fingerprints = leaks.compute_file_fingerprints(scene.file.read() for scene in selected)
        is_leaked = leaks.find_leaks(fingerprints, training_fingerprints)
        clean_truth = [box for box in ground_truth if not is_leaked[box.scene_index]]
        clean_detections = [box for box in detections if not is_leaked[box.scene_index]]
        clean = score_detections(clean_truth, clean_detections, mapping, MIN_CONFIDENCE)
        metrics["leaked_count"] = int(is_leaked.sum())
        metrics["without_leaks"] = {"count": int((~is_leaked).sum()), **clean.metrics}

    scene_files = [scene.file.name for scene in selected]
    header = "file", "left", "top", "right", "bottom", "class_id", "name", "confidence"
    rows = [
        (scene_files[d.scene_index], *d.box, d.class_id, mapping.model_names[d.class_id])
        + (round(d.confidence, 6), round(d.objectness, 6), d.known)
        for d in detections
    ]
    writer.remove_previous_result()
    writer.write_csv(PREDICTIONS_FILE, (*header, "objectness", "known"), rows)
    writer.write_json(METRICS_FILE, metrics)
    if not report:
        return metrics, None
    return metrics, detection_report.write_report(
        scores._replace(metrics=metrics),
        mapping.model_names,
        scene_files,
        lambda index: images.read(selected[index].file.read()),
        writer,
    )


def _select_split(
    all_scenes: list[Scene], model: ModelFile, source: str
) -> tuple[list[Scene], str]:
    """The test split, else the run's validation scenes, else the source's, else all scenes."""
    if test_scenes := [scene for scene in all_scenes if scene.split == "test"]:
        return test_scenes, "test"
    names = set(model.data["validation_scenes"])
    held_out = [scene for scene in all_scenes if scene.file.name in names]
    # The training data may have moved, but another source may also have the same file names.
    has_same_count = len(all_scenes) == model.data["counts"]["train"] + len(held_out)
    if held_out and (has_same_count or source == model.config["data"]["source"]):
        return held_out, f"validation ({model.data['validation']})"
    if validation := [scene for scene in all_scenes if scene.split == "validation"]:
        return validation, "validation"
    return all_scenes, "all"


def _match_labels(
    selected: list[Scene], scene_manifest: SceneManifest, classifier: Classifier
) -> tuple[list[TruthBox], ClassMapping]:
    """A label that the classifier lacks becomes NO_CLASS, and makes the scores class-agnostic."""
    no_class_label = str(signs.NO_CLASS)
    labels = sorted(scene_manifest.labels | scene_manifest.class_ids.keys())
    # Only in a gt.txt is a number a class id. Elsewhere it may be a position or a speed limit.
    is_gt_text = scene_manifest.format_name == gt_text.FORMAT_NAME
    matches = signs.match_classes(labels, classifier.classes, classifier.class_ids * is_gt_text)
    model_names = dict(zip(classifier.class_ids, classifier.classes, strict=True))
    class_ids = {
        label: classifier.class_ids[index]
        for label, index in zip(labels, matches, strict=True)
        if index != signs.NO_CLASS
    }
    data_ids, gtsrb_ids = set(class_ids.values()), set(range(len(signs.NAMES)))
    if is_gt_text and data_ids <= gtsrb_ids and signs.has_gtsrb_classes(classifier.classes):
        data_ids = gtsrb_ids  # A part of GTSDB lacks some of the classes that it would label.

    scored_labels = {label for scene in selected for _, label in scene.boxes} - {no_class_label}
    if unmatched := sorted(scored_labels - class_ids.keys()):
        log.warning(
            "Scoring class-agnostically, because the classifier lacks %d of the %d classes: %s.",
            *(len(unmatched), len(scored_labels), manifest.format_names(unmatched)),
        )
    names = {label: model_names[class_id] for label, class_id in class_ids.items()}
    names[no_class_label] = UNKNOWN_SIGN
    ground_truth = [
        TruthBox(index, box, class_ids.get(label, signs.NO_CLASS), names.get(label, label))
        for index, scene in enumerate(selected)
        for box, label in scene.boxes
    ]
    return ground_truth, ClassMapping(model_names, data_ids, bool(unmatched) or not scored_labels)


def _detect_signs(predictor: Predictor, selected: list[Scene]) -> list[Detection]:
    detections = []
    sources = map(_read_first_frame, selected)
    for index, (result, _) in enumerate(predictor.scan(sources, 0)):
        if isinstance(result, Failure):
            raise UserError(f"Cannot read {selected[index].file.name}: {result.error}.")
        for sign in result.signs:
            is_ignored = detection_metrics.is_in_ignored_box(
                sign.box, selected[index].ignored_boxes
            )
            scores = sign.confidence, sign.objectness, sign.known
            detections.append(Detection(index, sign.box, sign.class_id, *scores, is_ignored))
    return detections


def _read_first_frame(scene: Scene) -> images.ImageInput:
    """`scan` would yield a result for every frame of an animation."""
    content = scene.file.read()
    try:
        return content if images.is_still_image(content) else images.read(content)
    except UserError as error:
        raise UserError(f"Cannot read {scene.file.name}: {error}.") from None


def _compute_digest(selected: list[Scene]) -> str:
    contents = [(files.compute_hex_hash(s.file.read()), s.boxes, s.ignored_boxes) for s in selected]
    return files.compute_hex_hash(repr(contents).encode())
