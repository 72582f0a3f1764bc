"""The training loop. It takes any iterator of NumPy batches."""

import contextlib
import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from tsr_jax import run_directory
from tsr_jax.errors import UserError
from tsr_jax.training import distributed
from tsr_jax.training.checkpoints import CheckpointStore
from tsr_jax.training.metric_writer import MetricWriter
from tsr_jax.training.phase_timer import PhaseTimer
from tsr_jax.training.step_plan import StepPlan, get_next_multiple
from tsr_jax.training.task import Batch
from tsr_jax.training.trainer import MetricTable, Trainer
from tsr_jax.training.validation import Validator

_SAVE_INTERVAL_SECONDS = 45
_PROFILED_STEP_COUNT = 20


@dataclasses.dataclass
class TrainingLoop:
    plan: StepPlan
    workdir: Path
    trainer: Trainer
    validator: Validator
    checkpoints: CheckpointStore
    writer: MetricWriter | None  # Only the primary host has one.
    timer: PhaseTimer

    def run_steps(self, batches: Iterator[Batch], step: int, *, profile: bool = False) -> None:
        """Trains from the completed `step` to the last one, and saves that."""
        plan, history = self.plan, _MetricHistory(step, self.plan.log_steps)
        if profile:
            profiled_count = max(_PROFILED_STEP_COUNT, self.trainer.steps_per_call)
            batches = _profile(batches, profiled_count, self.workdir)
        save_step, save_time = plan.get_next_checkpoint_step(step), time.monotonic()
        with _record_signals() as signals, self.timer.measure_phase("steps"):
            while step < plan.total_steps:
                validation_step = plan.get_next_validation_step(step)
                count = min(self.trainer.steps_per_call, validation_step - step, save_step - step)
                table = self.trainer.train_batches(list(itertools.islice(batches, count)))
                # Earlier calls are logged while the devices run this one.
                has_logged = self._write_rows(history.pop_complete_rows())
                history.append_call(table, count)
                step += count

                # Several hosts must agree to stop, so they decide only where all of them log.
                must_pause = step in (validation_step, save_step)
                if not (must_pause or has_logged or (signals and jax.process_count() == 1)):
                    continue
                is_overdue = time.monotonic() - save_time > _SAVE_INTERVAL_SECONDS
                must_stop, is_overdue = distributed.reduce_any(bool(signals), is_overdue)
                if must_pause or must_stop:
                    rows = history.pop_all_rows()
                    if step == validation_step:
                        with self.timer.measure_phase("validation"):
                            rows[step] |= self.validator.validate(step)
                    self._write_rows(rows)
                if must_stop or step == save_step:
                    self._save_checkpoint(step)
                    save_step, save_time = plan.get_next_checkpoint_step(step), time.monotonic()
                elif is_overdue and not plan.checkpoint_steps:
                    save_step = min(save_step, get_next_multiple(step, plan.log_steps))
                if must_stop and step < plan.total_steps:
                    raise UserError(
                        f"Stopped, and saved step {step:,} of {plan.total_steps:,} in "
                        f"{self.workdir}. Run the same command again to resume."
                    )

    def _write_rows(self, rows: dict[int, dict[str, float]]) -> bool:
        for step, scalars in rows.items():
            if self.writer:
                self.writer.write_row(step, scalars)
        return bool(rows)

    def _save_checkpoint(self, step: int) -> None:
        with self.timer.measure_phase("saving"):
            arrays = self.trainer.get_state_arrays()
            if not all(np.isfinite(array).all() for array in arrays.values()):
                raise _create_divergence_error("The weights are", step)
            if self.writer:
                self.writer.sync_to_disk()
            self.checkpoints.save_arrays(step, arrays | self.validator.get_state_arrays())


class _MetricHistory:
    """Averages per-step metrics into log rows, however the steps were grouped into calls."""

    def __init__(self, step: int, log_steps: int) -> None:
        self._logged_step, self._step, self._log_steps = step, step, log_steps
        self._calls: list[tuple[MetricTable, slice]] = []

    def append_call(self, table: MetricTable, step_count: int) -> None:
        self._calls.append((table, slice(0, step_count)))
        self._step += step_count

    def pop_complete_rows(self) -> dict[int, dict[str, float]]:
        return self._pop_rows(self._step // self._log_steps * self._log_steps)

    def pop_all_rows(self) -> dict[int, dict[str, float]]:
        return self._pop_rows(self._step)

    def _pop_rows(self, end_step: int) -> dict[int, dict[str, float]]:
        if end_step <= self._logged_step:
            return {}
        last_table, last_slice = self._calls[-1]
        values = np.concatenate([np.asarray(table.values)[rows] for table, rows in self._calls])
        is_finite = np.isfinite(values[:, last_table.names.index("loss")])
        if not is_finite.all():
            raise _create_divergence_error(
                "The loss is", self._logged_step + 1 + is_finite.argmin()
            )
        rows = {}
        while self._logged_step < end_step:
            step = min(end_step, get_next_multiple(self._logged_step, self._log_steps))
            window, values = np.split(values, [step - self._logged_step])
            rows[step] = dict(zip(last_table.names, window.mean(axis=0).tolist(), strict=True))
            self._logged_step = step
        self._calls = [(last_table, slice(last_slice.stop - len(values), last_slice.stop))]
        return rows


def _create_divergence_error(subject: str, step: int | np.integer) -> UserError:
    return UserError(
        f"{subject} not finite at step {step}. Nothing was saved from there on. "
        "Try a lower config.optimizer.rate in a new --workdir."
    )


@contextlib.contextmanager
def _record_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM, so that the loop can stop between two calls."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _profile(batches: Iterator[Batch], step_count: int, workdir: Path) -> Iterator[Batch]:
    with jax.profiler.trace(workdir / run_directory.PROFILE_DIRECTORY, create_perfetto_trace=True):
        yield from itertools.islice(batches, step_count)
        jax.block_until_ready(jax.live_arrays())
    yield from batches
