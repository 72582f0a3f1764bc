"""From a model and labeled images to metrics.json, predictions.csv and report.html."""

import dataclasses
from pathlib import Path

from tsr_jax import evaluate_classifier, evaluation_set, model_file, run_directory
from tsr_jax.data import readers, sources
from tsr_jax.data.readers import scenes
from tsr_jax.errors import UserError
from tsr_jax.evaluation import result_files
from tsr_jax.evaluation.result_files import ResultWriter
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.results import Prediction
from tsr_jax.model_file import ModelFile


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict  # The content of metrics.json.
    predictions: list[Prediction]  # Empty for scenes.
    labels: list[str | None]  # The class name of each image, or None for none of the classes.
    report: Path | None
    output_directory: Path


def evaluate(
    model: str | Path | None = None,
    *,
    data: str | None = None,
    folder: str | None = None,
    out: str | Path | None = None,
    stress: bool = False,
    attack: str | None = None,
    checkpoint: str | int | None = None,
    detector: str | Path | None = None,
    report: bool = True,
) -> Evaluation:
    """Scores the test split of `data`, by default the model's own, or every image in `folder`."""
    if data and folder:
        raise UserError("Give --data or --images, not both.")
    if attack not in (None, "pgd"):
        raise UserError(f"--attack must be pgd, which also runs FGSM, not {attack!r}.")
    # The checkpoint is the model's, or the detector's if that is named alone.
    model_checkpoint, detector_checkpoint = (
        (None, checkpoint) if detector and not model else (checkpoint, None)
    )
    stored_model, run_path, step = _read_model(model, model_checkpoint)
    stored_detector = None
    if detector:
        stored_detector, detector_run_path, detector_step = _read_model(
            detector, detector_checkpoint
        )
        stored_detector.require_task("detection", detector)
        run_path = run_path or detector_run_path
        step = detector_step if step is None else step
    data_config = evaluation_set.create_data_config(stored_detector or stored_model, data or folder)
    source_files = sources.list_source_files(data_config)

    # These fields of metrics.json identify the input, together with the split.
    provenance: dict = {"source": data_config.source}
    provenance["model_digest"] = result_files.compute_model_digest(stored_model)
    directory_name = result_files.EVALUATION_PREFIX + sources.get_source_slug(data_config.source)
    if stored_detector:
        provenance["detector_digest"] = result_files.compute_model_digest(stored_detector)
    if step is not None:
        provenance["checkpoint_step"] = step
        directory_name += f"-step-{step}"

    def create_writer(report_files: list[str]) -> ResultWriter:
        fields = provenance | {"split": "all" if folder else "test"}
        origin = "eval with " + ", ".join(f"{name} {value}" for name, value in fields.items())
        file_names = [result_files.METRICS_FILE, result_files.PREDICTIONS_FILE, *report_files]
        default_path = (run_path or Path()) / directory_name
        return result_files.create_writer(out, default_path, origin, file_names)

    is_detection = detector or stored_model.task == "detection" or scenes.has_gt_text(source_files)
    # A classifier that is named alone is scored on the crops of YOLO, COCO or Pascal VOC boxes.
    if is_detection or (model is None and readers.has_box_annotations(source_files)):
        from tsr_jax import evaluate_scenes
        from tsr_jax.inference.predictor import Predictor

        if stress or attack:
            raise UserError("--stress and --attack score a classifier on crops, not on scenes.")
        writer = create_writer(evaluate_scenes.REPORT_FILES)
        predictor = Predictor(stored_model, stored_detector)
        metrics, report_path = evaluate_scenes.evaluate_scenes(
            predictor, source_files, provenance, writer, use_all_splits=bool(folder), report=report
        )
        return Evaluation(metrics, [], [], report_path, writer.directory.path)

    writer = create_writer(evaluate_classifier.REPORT_FILES)
    classifier = Classifier(stored_model)
    examples = evaluation_set.open_evaluation_set(
        stored_model, data_config, source_files, use_all_splits=bool(folder)
    )
    scores = evaluate_classifier.score_classifier(
        classifier, examples, provenance, preload_plots=report
    )
    scores.metrics.update(
        evaluate_classifier.measure_robustness(classifier, examples, stress=stress, attack=attack)
    )
    evaluate_classifier.write_scores(classifier, examples, scores, writer)
    report_path = None
    if report:
        training_rows = run_directory.read_metrics(run_path) if run_path else []
        report_path = evaluate_classifier.write_report(
            classifier, examples, scores, training_rows, writer
        )
    labels = [classifier.classes[label] if label >= 0 else None for label in examples.labels]
    return Evaluation(
        scores.metrics, scores.predictions, labels, report_path, writer.directory.path
    )


def _read_model(
    model: str | Path | None, checkpoint: str | int | None
) -> tuple[ModelFile, Path | None, int | None]:
    """Returns the model, its run directory if it has one, and the checkpoint's step if any."""
    if checkpoint is None:
        path = model_file.find_model_file(model)
        record_path = path.with_name(run_directory.RECORD_FILE)
        is_in_run = path.name == run_directory.MODEL_FILE and record_path.exists()
        return model_file.read_model(path), path.parent if is_in_run else None, None
    if model is None:
        raise UserError("--checkpoint needs --model=RUN, the run directory that holds it.")
    from tsr_jax.training import checkpoints

    run_path = Path(model).expanduser()
    stored_model, step = checkpoints.read_checkpoint_model(run_path, str(checkpoint))
    return stored_model, run_path, step
