"""Reports a run's metrics: a progress bar, metrics.csv and TensorBoard events."""

import logging
import os
import time
from pathlib import Path

from tensorboardX.proto import event_pb2, summary_pb2
from tensorboardX.record_writer import RecordWriter
from tqdm import tqdm

from tsr_jax import files, run_directory
from tsr_jax.training.step_plan import StepPlan

logger = logging.getLogger(__name__)

_STANDARD_COLUMNS = (
    *("step", "epoch", "loss", "accuracy"),
    *("validation_loss", "validation_accuracy", "seconds", "data"),
)
_NON_METRIC_COLUMNS = ("step", "epoch", "seconds", "data")


class MetricWriter:
    """Continues from `start_step`. Later rows, which a killed run may have left, are dropped."""

    def __init__(self, workdir: Path, data: dict, plan: StepPlan, start_step: int) -> None:
        self._workdir, self._data, self._plan = workdir, data, plan
        rows = [r for r in run_directory.read_metrics(workdir) if int(r["step"]) <= start_step]
        self._rewrite_csv(list(rows[0] if rows else _STANDARD_COLUMNS), rows)
        self._start_time = time.monotonic() - (float(rows[-1]["seconds"]) if rows else 0)

        event_directory = workdir / run_directory.EVENT_DIRECTORY
        event_directory.mkdir(exist_ok=True)
        self._events = RecordWriter(str(event_directory / "events.out.tfevents.0.tsr_jax"))
        self._write_event(file_version="brain.Event:2")
        for row in rows:
            self._write_summary(row)
        self._progress_bar = tqdm(
            total=plan.total_steps * plan.batch_size,
            initial=start_step * plan.batch_size,
            unit=" images",
            unit_scale=True,
            leave=False,
            disable=None,
        )

    def write_row(self, step: int, scalars: dict[str, float]) -> None:
        image_count = step * self._plan.batch_size
        epoch = image_count / self._plan.epoch_size
        row: dict = {name: round(value, 6) for name, value in scalars.items()}
        row |= {"step": step, "epoch": round(epoch, 3)}
        row["seconds"] = round(time.monotonic() - self._start_time, 2)
        self._progress_bar.set_postfix_str(f"loss {scalars['loss']:.3f}", refresh=False)
        self._progress_bar.update(image_count - self._progress_bar.n)
        if "validation_accuracy" in scalars:
            row["data"] = self._data["summary"]
            self._progress_bar.clear()
            logger.info(
                "Epoch %.3g: loss %.4f, validation accuracy %.2f%% (%s)",
                *(epoch, scalars["loss"], 100 * scalars["validation_accuracy"]),
                self._data["validation"],
            )
        if new_columns := [name for name in row if name not in self._columns]:
            self._csv.close()
            self._rewrite_csv(
                self._columns + new_columns, run_directory.read_metrics(self._workdir)
            )
        self._csv.write(files.format_csv([[row.get(name, "") for name in self._columns]]))
        self._csv.flush()
        self._write_summary(row)

    def sync_to_disk(self) -> None:
        """Called before a checkpoint, so that no row up to its step can be lost."""
        os.fsync(self._csv.fileno())

    def close(self) -> None:
        self._progress_bar.close()
        self._csv.close()
        self._events.close()

    def _rewrite_csv(self, columns: list[str], rows: list[dict]) -> None:
        path = self._workdir / run_directory.METRICS_FILE
        cells = ([_parse_cell(row.get(name, "")) for name in columns] for row in rows)
        files.write_atomically(path, files.format_csv([columns, *cells]))
        self._columns, self._csv = columns, path.open("a", encoding="utf-8", newline="")

    def _write_summary(self, row: dict) -> None:
        values = [
            summary_pb2.Summary.Value(tag=self._get_tag(name), simple_value=float(value))
            for name, value in row.items()
            if name not in _NON_METRIC_COLUMNS and value != ""
        ]
        self._write_event(step=int(row["step"]), summary=summary_pb2.Summary(value=values))

    def _get_tag(self, name: str) -> str:
        if name.startswith("validation_"):
            return f"validation ({self._data['validation']})/{name.removeprefix('validation_')}"
        return f"train/{name}"

    def _write_event(self, **fields: object) -> None:
        # SummaryWriter's thread would hang on a full disk instead of reporting it.
        self._events.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _parse_cell(cell: str) -> str | float:
    """As text, a negative metric would be escaped like a spreadsheet formula."""
    return float(cell) if cell.startswith("-") else cell
