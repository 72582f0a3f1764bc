"""Runs independent jobs in worker processes, on this machine or on a Slurm cluster.

Workers import this module before they are pinned to their cores, so it imports nothing heavy.
"""

import collections
import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tsr_jax.errors import UserError

Job = Callable[[], str | None]  # Picklable. Returns the cause of its failure, or None.
Outcomes = Generator[tuple[int, str | None]]  # Each job's index and result, as it finishes.

_WORKER_MEMORY_BYTES = 2 * 2**30
_SLURM_DEFAULTS = {"name": "tsr-sweep", "timeout_min": 240, "cpus_per_task": 4, "mem_gb": 16}
_MAX_REQUEUE_COUNT = 20  # After a time limit. Requeues after a preemption are unlimited.
_DEVICE_QUERY = "import jax; print(jax.default_backend(), jax.local_device_count())"


class Slot(NamedTuple):
    """The resources of one worker. An empty field leaves them as inherited."""

    cores: tuple[int, ...] = ()
    gpu: str = ""


def create_slots(max_count: int) -> list[Slot]:
    """Returns a slot for each GPU, or for each core that memory allows, up to `max_count`."""
    backend, device_count = _query_devices()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if backend == "cpu":
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        gpus = [""] * min(os.process_cpu_count() or 1, memory_bytes // _WORKER_MEMORY_BYTES or 1)
    elif backend == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (visible.split(",") if visible else [*map(str, range(device_count))])[:device_count]
    else:  # One process drives all of a host's TPUs.
        gpus = [""]
    count = min(len(gpus), max_count)
    bounds = [len(cores) * index // count for index in range(count + 1)]
    return [Slot(tuple(cores[bounds[i] : bounds[i + 1]]), gpus[i]) for i in range(count)]


def _query_devices() -> tuple[str, int]:
    """Asks a subprocess, since JAX would keep this process's claim on the devices."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-P", "-c", _DEVICE_QUERY]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise UserError(f"JAX cannot start: {process.stderr.strip().rpartition('\n')[2]}")
    backend, device_count = process.stdout.split()[-2:]
    return backend, int(device_count)


def run_locally(jobs: Sequence[Job], slots: Sequence[Slot]) -> Outcomes:
    """Workers are reused, to import once, and are replaced if they die.

    Closing the generator sends SIGTERM to the workers and waits while they save checkpoints.
    """
    pending, workers = collections.deque(enumerate(jobs)), [_Worker(slot) for slot in slots]
    try:
        while True:
            for worker in workers:
                if worker.job_index is None and pending:
                    worker.start_job(*pending.popleft())
            busy = {w.connection: w for w in workers if w.job_index is not None}
            if not busy:
                return
            for connection in multiprocessing.connection.wait(list(busy)):
                yield busy[connection].receive_outcome()  # type: ignore[index]
    finally:
        for worker in workers:
            worker.connection.close()
            if worker.job_index is not None:  # An idle worker exits when its connection closes.
                worker.process.terminate()
        for worker in workers:
            worker.process.join()


class _Worker:
    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self.job_index: int | None = None
        self._start_process()

    def start_job(self, index: int, job: Job) -> None:
        if not self.process.is_alive():
            self._start_process()
        self.job_index = index
        self.connection.send(job)

    def receive_outcome(self) -> tuple[int, str | None]:
        index, self.job_index = self.job_index, None
        assert index is not None
        with contextlib.suppress(EOFError, ConnectionError):
            return index, self.connection.recv()
        self.process.join()
        status = self.process.exitcode or 0
        if status < 0:
            return (
                index,
                f"The process was ended by signal {-status} ({signal.strsignal(-status)}).",
            )
        return index, f"The process exited with status {status}."

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_jobs, args=(child_connection, self._slot))
        self.process.start()
        child_connection.close()


def _serve_jobs(connection: multiprocessing.connection.Connection, slot: Slot) -> None:
    def stop_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent turns Ctrl-C into SIGTERM.
    if slot.cores:
        os.sched_setaffinity(0, slot.cores)
    if slot.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    threading.Thread(target=stop_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(connection.recv()())


def run_on_slurm(jobs: Sequence[Job], directory: Path, options: Mapping[str, Any]) -> Outcomes:
    """Submits one job array. Closing the generator cancels the jobs that have not finished.

    `options` are submitit's parameters. `cluster="local"` selects submitit's local executor.
    """
    try:
        import submitit
    except ImportError:
        raise UserError('Slurm needs the slurm extra: pip install ".[slurm]"') from None
    parameters = _SLURM_DEFAULTS | dict(options)
    cluster = parameters.pop("cluster", "slurm")
    if cluster == "slurm" and not shutil.which("sbatch"):
        raise UserError("--executor=slurm needs the sbatch command, which is not on PATH.")
    try:
        executor = submitit.AutoExecutor(
            directory, str(cluster), slurm_max_num_timeout=_MAX_REQUEUE_COUNT
        )
        executor.update_parameters(**parameters)
        submitted = executor.submit_array([_SlurmJob(job, list(sys.path)) for job in jobs])
    except (NameError, AssertionError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot submit the jobs: {error}") from None
    unfinished = {job: index for index, job in enumerate(submitted)}
    try:
        for job in submitit.helpers.as_completed(submitted, poll_frequency=1):
            try:
                result = job.result()
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                result = f"Job {job.job_id} did not complete: {reason} See {job.paths.stderr}."
            yield unfinished.pop(job), result
    finally:
        for job in unfinished:
            job.cancel(check=False)


@dataclasses.dataclass
class _SlurmJob:
    job: Job
    import_paths: list[str]

    def __call__(self) -> str | None:
        """Runs the job in a worker, which saves a checkpoint when a signal ends this process."""
        sys.path[:] = self.import_paths
        # SystemExit leaves no result file, so a job that Slurm requeues still counts as pending.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        [(_, result)] = run_locally([self.job], [Slot()])
        return result

    def checkpoint(self) -> Any:
        """submitit calls this at a preemption or time limit, and requeues what it returns."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)
