"""Trains and evaluates a grid of configs times seeds, and compares the runs."""

import contextlib
import copy
import dataclasses
import gc
import itertools
import json
import logging
import math
import os
import sys
import time
import traceback
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from tsr_jax import executors, files, imports, outputs, run_directory
from tsr_jax.errors import UserError

logger = logging.getLogger(__name__)

MAX_RUN_COUNT = 1000  # Slurm's default limit for a job array.
STATUS_FILE, LOG_FILE = "sweep.csv", "sweep.log"
_EVALUATION_MARKER = ".sweep_evaluation"
_MAX_NAME_LENGTH = 120

Grid = Mapping[str, Sequence[str]]  # For each config key, its values as on a command line.
ConfigLoader = Callable[[Mapping[str, str]], tuple[ConfigDict, Path]]


class Run(NamedTuple):
    name: str
    config: ConfigDict
    config_path: Path


def plan_runs(grid: Grid, seed_count: int, load_config: ConfigLoader) -> list[Run]:
    """`load_config` applies one value of each key. Seeds count up from the config's seed.

    Runs are ordered by seed, so that a config's later seeds find its compiled programs cached.
    """
    run_count = seed_count * math.prod(map(len, grid.values()))
    if not 1 <= run_count <= MAX_RUN_COUNT:
        raise UserError(f"A sweep must have 1 to {MAX_RUN_COUNT:,} runs, got {run_count:,}.")
    points: dict[str, tuple[list[str], ConfigDict, Path]] = {}
    for values in itertools.product(*grid.values()):
        overrides = dict(zip(grid, values, strict=True))
        config, config_path = load_config(overrides)
        if "config" in overrides and len({Path(v).stem for v in grid["config"]}) == len(
            grid["config"]
        ):
            overrides["config"] = config_path.stem
        labels = [f"{key}={value}" for key, value in sorted(overrides.items())]
        if (identity := config.to_json_best_effort(sort_keys=True)) in points:
            first, second = " ".join(points[identity][0]), " ".join(labels)
            raise UserError(f"The grid points {first} and {second} give the same config.")
        points[identity] = labels, config, config_path
    runs = []
    for offset, (labels, config, path) in itertools.product(range(seed_count), points.values()):
        config = copy.deepcopy(config)
        config.seed += offset
        runs.append(Run(_format_run_name(labels, config.seed), config, path.resolve()))
    return runs


def _format_run_name(labels: list[str], seed: int) -> str:
    name = "".join(urllib.parse.quote(label, safe="=,+") + "," for label in labels)
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:_MAX_NAME_LENGTH]}-{files.compute_hex_hash(name.encode())},"
    return f"{name}seed={seed}"


def execute_runs(
    runs: Sequence[Run],
    workdir: Path,
    *,
    evaluation_options: Mapping[str, Any],
    module_names: Sequence[str] = (),
    max_worker_count: int | None = None,
    slurm_options: Mapping[str, Any] | None = None,
) -> dict[str, str | None]:
    """Returns each run's cause of failure, or None. `slurm_options` selects Slurm if not None."""
    workdir = workdir.resolve()
    output_directory = outputs.OutputDirectory(workdir)
    output_directory.require_writable([STATUS_FILE], origin="sweep")
    # A worker's CPU devices are fixed by its first run, and must divide every batch size.
    common_batch_size = math.gcd(*(run.config.train.batch_size for run in runs))
    jobs = [
        _Job(run, workdir / run.name, common_batch_size, evaluation_options, module_names)
        for run in runs
    ]
    if slurm_options is None:
        slots = executors.create_slots(min(len(runs), max_worker_count or len(runs)))
        outcomes = executors.run_locally(jobs, slots)
        logger.info(
            "%d runs, %d at a time. Logs: %s", len(runs), len(slots), workdir / "*" / LOG_FILE
        )
    else:
        outcomes = executors.run_on_slurm(jobs, workdir / ".submitit", slurm_options)
        logger.info("%d runs on Slurm. Logs: %s", len(runs), workdir / "*" / LOG_FILE)

    causes, start_time = dict[str, str | None](), time.monotonic()
    with contextlib.closing(outcomes):
        for index, cause in outcomes:
            causes[runs[index].name] = cause
            progress = f"[{len(causes)}/{len(runs)}, {time.monotonic() - start_time:.0f} s]"
            logger.info("%s %s %s", progress, runs[index].name, "failed" if cause else "finished")
    causes = {run.name: causes[run.name] for run in runs}
    rows = [(name, "failed" if cause else "finished", cause) for name, cause in causes.items()]
    table = files.format_csv([("run", "status", "cause"), *rows])
    output_directory.write_file(STATUS_FILE, table, origin="sweep")
    return causes


@dataclasses.dataclass(frozen=True)
class _Job:
    """Called in a worker process, which it configures as the commands do."""

    run: Run
    directory: Path
    common_batch_size: int
    evaluation_options: Mapping[str, Any]
    module_names: Sequence[str]  # Imported first, for the network of a teacher or start model.

    def __call__(self) -> str | None:
        try:
            gc.set_threshold(100_000)  # As in the commands: it shortens JAX's import.
            self.directory.mkdir(parents=True, exist_ok=True)
            with _redirect_output(self.directory / LOG_FILE):
                self._train_model()
                self._evaluate_model()
        except Exception as error:
            is_expected = isinstance(error, UserError | OSError)
            return str(error) if is_expected else f"{type(error).__name__}: {error}"
        finally:
            gc.collect()  # Frees the run's device memory, which reference cycles hold.
        return None

    def _train_model(self) -> None:
        """For a finished run, this only verifies that its settings and data are unchanged."""
        from tsr_jax import runtime, train
        from tsr_jax.training import distributed

        runtime.configure_process()
        for module_name in self.module_names:
            imports.import_module(module_name, "--import")
        device_config = copy.deepcopy(self.run.config)
        device_config.train.batch_size = self.common_batch_size
        distributed.configure_cpu_devices(device_config)
        config_path = self.run.config_path if self.run.config_path.suffix != ".json" else None
        train.train_and_evaluate(self.run.config, self.directory, config_path=config_path)

    def _evaluate_model(self) -> None:
        from tsr_jax import evaluate

        model_hash = files.compute_hex_hash(
            (self.directory / run_directory.MODEL_FILE).read_bytes()
        )
        marker = self.directory / _EVALUATION_MARKER
        expected = json.dumps({"model": model_hash, **self.evaluation_options})
        has_metrics = any(self.directory.glob("eval-*/metrics.json"))
        if not (has_metrics and marker.exists() and marker.read_text() == expected):
            evaluate.evaluate(self.directory, report=False, **self.evaluation_options)
            files.write_atomically(marker, expected)


@contextlib.contextmanager
def _redirect_output(log_path: Path) -> Iterator[None]:
    """Appends all output to `log_path`, that of native code and any traceback included."""
    with log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    logger = logging.getLogger("tsr_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        print(error if isinstance(error, UserError) else traceback.format_exc(), file=sys.stderr)
        raise
    finally:
        sys.stdout.flush()
