"""Reads the scores of finished runs, and groups the runs that differ only in seed."""

import dataclasses
import functools
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tsr_jax import config, model_file, run_directory, signs
from tsr_jax.errors import UserError
from tsr_jax.evaluation import result_files

_PGD_EPSILON = 2
# The CSV column of each score, and its title in a table.
SCORE_NAMES = {
    "validation_accuracy": "validation",
    "test_accuracy": "test",
    "corruption_accuracy": "corrupted",
    "pgd_accuracy": f"PGD {_PGD_EPSILON}/255",
}


@dataclasses.dataclass(frozen=True)
class RunResult:
    path: Path
    name: str
    seed: int
    settings: dict  # By dotted key: everything but the seed that affects the result.
    data: dict  # The run's description of its data.
    scores: dict[str, float | None]  # By the keys of SCORE_NAMES.
    parameter_count: int
    seconds: float
    training_rows: list[dict]
    test_directory: Path | None
    test_metrics: dict  # Empty without a `test_directory`.

    def get_data_digest(self, split: str) -> str | None:
        is_test = split == "test"
        return self.test_metrics.get("data_digest") if is_test else self.data["digests"][split]

    @functools.cached_property
    def test_outcomes(self) -> tuple[list[str], np.ndarray]:
        """The file of each test image, and whether it is classified correctly. May be empty."""
        directory = self.test_directory if "confusion" in self.test_metrics else None
        rows = result_files.read_predictions(directory) if directory else []
        rows = [row for row in rows if int(row["label_id"]) != signs.NO_CLASS]
        is_correct = np.array([row["class_id"] == row["label_id"] for row in rows], bool)
        return [row["file"] for row in rows], is_correct


@dataclasses.dataclass(frozen=True)
class RunGroup:
    runs: list[RunResult]  # By seed.

    @property
    def settings(self) -> dict:
        return self.runs[0].settings

    def get_scores(self, name: str) -> list[float]:
        return [score for run in self.runs if (score := run.scores[name]) is not None]


def read_ranked_groups(paths: Sequence[Path]) -> list[RunGroup]:
    """By descending mean validation accuracy. `paths` are absolute and distinct."""
    are_names_unique = len({path.name for path in paths}) == len(paths)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    runs_by_settings: dict[str, list[RunResult]] = {}
    for path in paths:
        run = _read_run(path, path.name if are_names_unique else str(path.relative_to(root)))
        runs_by_settings.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    groups = [RunGroup(sorted(runs, key=lambda r: r.seed)) for runs in runs_by_settings.values()]
    return sorted(
        groups, key=lambda g: -statistics.mean(g.get_scores("validation_accuracy") or [-1])
    )


def _read_run(path: Path, name: str) -> RunResult:
    record = run_directory.read_record(path)
    if "result" not in record:
        raise UserError(f"The run in {path} has not finished. Run its training command again.")
    ignored_keys = ("seed", *config.RESULT_INDEPENDENT_KEYS)
    settings = {k: v for k, v in config.flatten_config(record["config"]) if k not in ignored_keys}
    data, training_rows = record["data"], run_directory.read_metrics(path)
    test_directory, metrics = _find_test_result(path, record)
    attack = metrics.get("attack")
    return RunResult(
        path=path,
        name=name,
        seed=record["config"]["seed"],
        settings=settings | {"data": f"{data['name']} #{data['digests']['train'][:6]}"},
        data=data,
        scores={
            "validation_accuracy": record["result"].get("validation_accuracy"),
            "test_accuracy": metrics.get("accuracy"),
            "corruption_accuracy": metrics.get("stress_mean"),
            "pgd_accuracy": attack and attack["pgd"][attack["epsilons"].index(_PGD_EPSILON)],
        },
        parameter_count=record["result"]["parameters"],
        seconds=float(training_rows[-1]["seconds"]) if training_rows else 0.0,
        training_rows=training_rows,
        test_directory=test_directory,
        test_metrics=metrics,
    )


def _find_test_result(path: Path, record: dict) -> tuple[Path | None, dict]:
    """The newest evaluation of the run's present model on the test split of its own data."""
    evaluations = result_files.read_evaluations(path)
    model_path = path / run_directory.MODEL_FILE
    if evaluations and model_path.exists():
        model_digest = result_files.compute_model_digest(model_file.read_model(model_path))
        for directory, metrics in evaluations.items():
            is_run_data = (
                metrics["source"] == record["config"]["data"]["source"]
                or metrics["data_digest"] == record["data"]["digests"]["test"]
            )
            is_model = metrics["model_digest"] == model_digest and "checkpoint_step" not in metrics
            if is_model and is_run_data and metrics["part"] == "test":
                return directory, metrics
    return None, {}
