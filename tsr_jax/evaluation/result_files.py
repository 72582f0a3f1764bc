"""The directory of a result, and the files in it that need no report."""

import csv
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from tsr_jax import files
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.outputs import OutputDirectory

METRICS_FILE, PREDICTIONS_FILE, REPORT_FILE = "metrics.json", "predictions.csv", "report.html"
EVALUATION_PREFIX = "eval-"


@dataclasses.dataclass(frozen=True)
class ResultWriter:
    """Writes the files of one result. `origin` identifies the input that they are for."""

    directory: OutputDirectory
    origin: str
    file_names: Sequence[str]  # Every file that the command can write.

    def remove_previous_result(self) -> None:
        """Prevents a mixture of two results, such as a plot of a metric that is now absent."""
        for name in self.file_names:
            self.directory.remove_file(name, self.origin)

    def write_file(self, name: str, content: bytes | str) -> Path:
        return self.directory.write_file(name, content, self.origin)

    def write_json(self, name: str, values: dict) -> None:
        self.write_file(name, json.dumps(values, allow_nan=False) + "\n")

    def write_csv(self, name: str, header: Sequence[str], rows: Iterable[Sequence]) -> None:
        self.write_file(name, files.format_csv([header, *rows]))


def create_writer(
    out: str | Path | None, default_path: Path, origin: str, file_names: Sequence[str]
) -> ResultWriter:
    """Writes to `out`, or to the first free one of `default_path`, `default_path`-2, and so on."""
    path = Path(out).expanduser() if out else _find_free_path(default_path, origin, file_names)
    if blocking_file := _find_blocking_file(path, file_names):
        raise UserError(f"Cannot write to {path}: {blocking_file} is a file. Choose another --out.")
    directory = OutputDirectory(path)
    directory.require_writable(file_names, origin)
    return ResultWriter(directory, origin, file_names)


def _find_free_path(default_path: Path, origin: str, file_names: Sequence[str]) -> Path:
    paths = itertools.chain(
        [default_path], (Path(f"{default_path}-{n}") for n in itertools.count(2))
    )
    return next(
        path
        for path in paths
        if not _find_blocking_file(path, file_names)
        and all(map(OutputDirectory(path).is_writable, file_names, itertools.repeat(origin)))
    )


def _find_blocking_file(path: Path, file_names: Sequence[str]) -> Path | None:
    """A file in the position of the output directory or of one of its subdirectories."""
    return next(filter(Path.is_file, [path, *((path / name).parent for name in file_names)]), None)


def compute_model_digest(*models: ModelFile) -> str:
    """Identifies models by their weights and classes, whatever their paths."""
    digest = hashlib.sha256()
    for model in models:
        digest.update(json.dumps([model.classes, model.config["input"]], sort_keys=True).encode())
        for name in sorted(model.weights):
            digest.update(model.weights[name].tobytes())
    return digest.hexdigest()[:16]


def read_evaluations(run_path: Path) -> dict[Path, dict]:
    """The unmodified metrics.json of each default output directory in a run, newest first."""
    paths = [
        path
        for path in run_path.glob(f"{EVALUATION_PREFIX}*/{METRICS_FILE}")
        if OutputDirectory(path.parent).is_output(METRICS_FILE)
    ]
    paths.sort(key=lambda path: -path.stat().st_mtime)
    return {path.parent: json.loads(path.read_bytes()) for path in paths}


def read_predictions(directory: Path) -> list[dict[str, str]]:
    """The rows of predictions.csv, or none if it is missing or was modified."""
    if not OutputDirectory(directory).is_output(PREDICTIONS_FILE):
        return []
    with (directory / PREDICTIONS_FILE).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
