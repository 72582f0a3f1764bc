"""Each fault is really caused, in a real training process."""

import os
import random
import re
import shutil
import signal
import time

import pytest
from helpers import (
    get_train_flags,
    read_log,
    run_command,
    start_command,
    wait_for_command,
    wait_for_step,
    write_file,
)

from tsr_jax import run_directory
from tsr_jax.training.checkpoints import CheckpointStore

pytestmark = pytest.mark.slow

KILL_COUNT = int(os.environ.get("TSR_JAX_KILLS", 4))


def read_saved_step(workdir):
    return int(CheckpointStore(workdir).restore_arrays()["step"])


def test_sigkill_at_any_moment(gtsrb, tmp_path):
    # Saving is most of this run's time, so most kills land in a save.
    settings = {
        "train__epochs": 3 * KILL_COUNT + 10,
        "train__checkpoint_steps": 7,
        "augment__pose": 1,
    }
    uninterrupted, killed, rng = tmp_path / "uninterrupted", tmp_path / "killed", random.Random(0)
    run_command("main.py", *get_train_flags(gtsrb, uninterrupted, **settings))
    for kill in range(KILL_COUNT):
        process = start_command("main.py", *get_train_flags(gtsrb, killed, **settings))
        if kill % 4:
            rows = run_directory.read_metrics(killed)
            wait_for_step(killed, int(rows[-1]["step"]) + 1 if rows else 1, process)
        time.sleep(rng.uniform(0, 0.08 if kill % 4 else 2))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming" in run_command("main.py", *get_train_flags(gtsrb, killed, **settings)).stderr
    assert (killed / run_directory.MODEL_FILE).read_bytes() == (
        uninterrupted / run_directory.MODEL_FILE
    ).read_bytes()
    assert read_log(killed) == read_log(uninterrupted)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_job_is_refused_meanwhile(signal_number, gtsrb, tmp_path):
    flags = get_train_flags(gtsrb, tmp_path, train__epochs=100_000)
    process = start_command("main.py", *flags, process_group=0)
    wait_for_step(tmp_path, 20, process)
    assert "Another job is training" in run_command("main.py", *flags, fails=True).stderr
    os.killpg(process.pid, signal_number)
    stderr = wait_for_command(process, fails=True).stderr
    assert (
        f"saved step {read_saved_step(tmp_path):,} of" in stderr and "same command again" in stderr
    )
    assert read_saved_step(tmp_path) == int(run_directory.read_metrics(tmp_path)[-1]["step"])


@pytest.mark.skipif(not shutil.which("prlimit"), reason="It needs util-linux")
def test_a_full_disk(run, gtsrb, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    flags = get_train_flags(gtsrb, workdir, train__epochs=13)
    full_disk = {"prefix": ["prlimit", "--fsize=50000"], "fails": True}
    assert re.search(
        "Cannot save step 140.*File too large",
        run_command("main.py", *flags, **full_disk).stderr,
    )
    assert (workdir / run_directory.MODEL_FILE).read_bytes() == (
        run / run_directory.MODEL_FILE
    ).read_bytes()
    assert "Resuming from step 129" in run_command("main.py", *flags).stderr
    intact_model = (workdir / run_directory.MODEL_FILE).read_bytes()
    assert "File too large" in run_command("main.py", *flags, **full_disk).stderr
    assert (workdir / run_directory.MODEL_FILE).read_bytes() == intact_model


def test_a_read_only_directory(run, gtsrb, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    for path in [*workdir.rglob("*"), workdir]:
        path.chmod(0o555)
    # Root ignores permissions until it gives up that capability.
    prefix = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    stderr = run_command(
        "main.py", *get_train_flags(gtsrb, workdir, train__epochs=13), fails=True, prefix=prefix
    ).stderr
    assert "Permission denied" in stderr and str(workdir) in stderr
    assert (workdir / run_directory.MODEL_FILE).read_bytes() == (
        run / run_directory.MODEL_FILE
    ).read_bytes()


@pytest.mark.parametrize("damage", ["a changed byte", "emptied"])
def test_a_damaged_checkpoint(damage, run, gtsrb, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    flags = get_train_flags(gtsrb, workdir, train__epochs=13)
    run_command("main.py", *flags)
    expected = (workdir / run_directory.MODEL_FILE).read_bytes(), read_log(workdir)
    checkpoint_files = [
        path
        for path in (workdir / run_directory.CHECKPOINT_DIRECTORY / "140").rglob("*")
        if path.is_file()
    ]
    largest = max(checkpoint_files, key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    write_file(largest, bytes(content))
    for path in checkpoint_files * (damage == "emptied"):
        write_file(path, b"")
    stderr = run_command("main.py", *flags).stderr
    assert "step 140 is damaged" in stderr and "Resuming from step 129" in stderr
    assert ((workdir / run_directory.MODEL_FILE).read_bytes(), read_log(workdir)) == expected


def test_a_loss_that_is_not_finite(gtsrb, tmp_path):
    settings = {"optimizer__name": "sgd", "optimizer__rate": 1e9, "train__checkpoint_steps": 1}
    stderr = run_command(
        "main.py", *get_train_flags(gtsrb, tmp_path, **settings), fails=True
    ).stderr
    assert read_saved_step(tmp_path) == int(re.search(r"not finite at step (\d+)", stderr)[1]) - 1
    assert not (tmp_path / run_directory.MODEL_FILE).exists()


def test_a_damaged_or_unwritable_compile_cache(run, gtsrb, tmp_path):
    cache = shutil.copytree(os.environ["TSR_JAX_CACHE"] + "/compiled", tmp_path / "cache/compiled")
    for path in list(cache.iterdir()):
        write_file(path, path.read_bytes()[:100])
    for name in ("damaged", "unwritable"):
        run_command(
            "main.py",
            *get_train_flags(gtsrb, tmp_path / name),
            env={"TSR_JAX_CACHE": str(cache.parent)},
        )
        assert (tmp_path / name / run_directory.MODEL_FILE).read_bytes() == (
            run / run_directory.MODEL_FILE
        ).read_bytes()
        shutil.rmtree(cache, ignore_errors=True)
        write_file(cache, "a file where the directory should be")
