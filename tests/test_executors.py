import functools
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tsr_jax import UserError, executors
from tsr_jax.executors import Slot

LOCAL_CLUSTER = {"cluster": "local"}


def describe_process():
    return os.getpid(), sorted(os.sched_getaffinity(0)), os.environ.get("CUDA_VISIBLE_DEVICES")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def request_requeue(checkpoint_path):
    """Sends submitit's preemption signal, and saves a checkpoint when it is asked to stop."""
    if checkpoint_path.exists():
        return f"resumed from {checkpoint_path.read_text()}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(checkpoint_path.write_text("step 7")))
    os.kill(os.getppid(), signal.SIGUSR2)
    time.sleep(60)
    return "not stopped"


def test_workers_are_pinned_reused_and_replaced_after_a_crash():
    slot = Slot(cores=(max(os.sched_getaffinity(0)),), gpu="3")
    jobs = [describe_process, describe_process, kill_process, describe_process]
    results = dict(executors.run_locally(jobs, [slot]))
    assert results[0] == results[1] and results[0][0] not in (os.getpid(), results[3][0])
    assert results[0][1:] == results[3][1:] == (list(slot.cores), "3")
    assert "signal 9" in results[2]


def test_closing_the_outcomes_stops_the_workers():
    jobs = [describe_process, functools.partial(time.sleep, 3600)]
    outcomes = executors.run_locally(jobs, [Slot(), Slot()])
    _, (process_id, *_) = next(outcomes)
    outcomes.close()
    assert not Path(f"/proc/{process_id}").exists()


@pytest.mark.parametrize(
    ("devices", "visible_gpus", "max_count", "expected"),
    [
        (("cpu", 1), "", 9, [((0,), ""), ((1,), ""), ((4,), ""), ((5,), "")]),
        (("cpu", 1), "", 3, [((0,), ""), ((1,), ""), ((4, 5), "")]),
        (("gpu", 2), "", 9, [((0, 1), "0"), ((4, 5), "1")]),
        (("gpu", 2), "6,GPU-ab", 9, [((0, 1), "6"), ((4, 5), "GPU-ab")]),
        (("tpu", 8), "", 9, [((0, 1, 4, 5), "")]),
    ],
)
def test_slots_divide_the_cores_and_gpus(devices, visible_gpus, max_count, expected, monkeypatch):
    monkeypatch.setattr(executors, "_query_devices", lambda: devices)
    monkeypatch.setattr(executors, "_WORKER_MEMORY_BYTES", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
    assert executors.create_slots(max_count) == expected


def test_a_preempted_slurm_job_saves_a_checkpoint_and_is_requeued(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    jobs = [functools.partial(request_requeue, tmp_path / "checkpoint"), kill_process]
    results = dict(executors.run_on_slurm(jobs, tmp_path / "logs", LOCAL_CLUSTER))
    assert results[0] == "resumed from step 7" and "signal 9" in results[1]


def test_slurm_errors_name_their_cause(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    with pytest.raises(UserError, match="gpu_count"):
        next(executors.run_on_slurm([], tmp_path, LOCAL_CLUSTER | {"gpu_count": 1}))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="sbatch"):
        next(executors.run_on_slurm([], tmp_path, {}))
