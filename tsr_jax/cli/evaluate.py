"""Scores a model, and writes metrics.json, predictions.csv and report.html.

python eval.py [--model=RUN] [--checkpoint=latest|STEP] [--data=gtsrb|drawn|PATH] [--images=DIR]
               [--detector=RUN] [--stress] [--attack=pgd] [--out=DIR]
tsr eval ...
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from tsr_jax.cli import command
from tsr_jax.reports import text

if TYPE_CHECKING:
    from tsr_jax.evaluate import Evaluation

_MAX_PRINTED_CLASSES = 20
_STRING_FLAGS = {
    "checkpoint": "latest or a step: scores that checkpoint of the run, even during training.",
    "data": "Scores this source's test split. Default: the run's source.",
    "images": "Scores every image of this source, whatever its split.",
    "detector": "Scores whole scenes with this run, model file or gtsdb, the shipped detector.",
    "attack": "pgd: also scores adversarial examples, from FGSM and PGD.",
    "out": "The output directory. Default: eval-DATA in the run, else in this directory.",
}


def main(arguments: list[str]) -> None:
    values = flags.FlagValues()
    command.define_model_flags(values)
    for name, description in _STRING_FLAGS.items():
        flags.DEFINE_string(name, None, description, values)
    flags.DEFINE_bool("stress", False, "Also scores corrupted images, at five severities.", values)
    flags.DEFINE_bool("report", True, "--noreport writes only the JSON and CSV files.", values)
    command.parse_flags(values, arguments, __doc__)

    from tsr_jax import runtime
    from tsr_jax.evaluate import evaluate

    runtime.configure_process()
    result = evaluate(
        values.model,
        data=values.data,
        folder=values.images,
        out=values.out,
        stress=values.stress,
        attack=values.attack,
        checkpoint=values.checkpoint,
        detector=values.detector,
        report=values.report,
    )
    lines = [*(_describe_predictions(result) if values.images else []), *_describe_scores(result)]
    print(*map(command.escape_control_characters, lines), sep="\n")


def _describe_predictions(result: Evaluation) -> Iterator[str]:
    pairs = zip(result.predictions, result.labels, strict=True)
    for prediction, label in sorted(pairs, key=lambda pair: pair[0].file or ""):
        verdict = "" if label is None else ", right" if label == prediction.name else ", WRONG"
        yield (
            f"{prediction.file}: {command.format_prediction(prediction)}; "
            f"label: {label or 'none of the classes'}{verdict}"
        )


def _describe_scores(result: Evaluation) -> Iterator[str]:
    from tsr_jax.reports.evaluation_report import describe_optional_metrics

    metrics = result.metrics
    name, split, count = metrics["data"], metrics["part"], metrics["count"]
    yield f"Trained on {metrics['trained_on']}"
    if "checkpoint_step" in metrics:
        yield f"Checkpoint of step {metrics['checkpoint_step']:,}, without calibration"
    for iou, by_group in metrics.get("average_precision", {}).items():
        scores = [
            f"{k} {text.format_percent(ap, 2)}" for k, ap in by_group.items() if ap is not None
        ]
        prefix = f"{name}, {split} scenes ({count:,}), AP at IoU {iou}"
        yield f"{prefix}: {', '.join(scores) or 'there are no boxes'}"
    if "boxed" in metrics:
        from tsr_jax.reports.detection_report import describe_counts

        yield from describe_counts(metrics)
        if 1 < len(metrics["classes"]) <= _MAX_PRINTED_CLASSES:
            rows = [
                f"{r['name']} {r['boxed_count']:,} of {r['signs']:,}" for r in metrics["classes"]
            ]
            yield f"Boxed by class: {', '.join(rows)}"
    if "interval" in metrics:
        low, high = (text.format_percent(bound, 2) for bound in metrics["interval"])
        yield (
            f"{name}, {split} images: accuracy {text.format_percent(metrics['accuracy'], 2)} "
            f"({count - metrics['errors']:,} of {count:,}; 95% interval {low} to {high})"
        )
    if count:
        yield text.describe_leaks(metrics)
    yield from describe_optional_metrics(metrics)
    yield f"Report: {result.report}" if result.report else f"Results: {result.output_directory}"
