"""The result does not depend on how many devices or hosts share the batch."""

import json
import os
import shutil
import signal
import socket
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import (
    get_train_flags,
    run_command,
    start_command,
    wait_for_command,
    wait_for_step,
    write_class_directories,
    write_scenes,
)

from tsr_jax import config, model_file, run_directory
from tsr_jax.training import cluster, distributed
from tsr_jax.training.checkpoints import CheckpointStore

# With SGD the optimizer's state is the gradients. This run has BatchNorm, dropout and augmentation.
ALL_FEATURES = {
    "name": "cnn",
    "input__stored": 16,
    "input__size": 16,
    "model__convs": "(1,1,1)",
    "optimizer__name": "sgd",
    "train__precision": "float32",
    "train__batch_size": 24,
    "train__epochs": 0.4,
    "train__log_steps": 1,
    "train__checkpoint_steps": 1,
    **{
        f"augment__{name}": 0.5
        for name in ("pose", "light", "blur", "shadow", "occlusion", "mirror")
    },
}


LAUNCHERS = {
    "slurm": {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": "{}",
        "SLURM_LOCALID": "{}",
    },
    "mpi": {  # Open MPI 5, which sets no ORTE variables.
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_RANK": "{}",
        "OMPI_COMM_WORLD_LOCAL_RANK": "{}",
    },
}


def get_device_env(count):
    return {"JAX_NUM_CPU_DEVICES": str(count)}


def start_two_hosts(flags, launcher="flags"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def start_host(index):
        if launcher == "flags":
            host_flags = (
                f"--config.hosts.coordinator={address}",
                "--config.hosts.count=2",
                f"--config.hosts.index={index}",
            )
            return start_command("main.py", *flags, *host_flags, env=get_device_env(1))
        env = {name: value.format(index) for name, value in LAUNCHERS[launcher].items()}
        return start_command(
            "main.py", *flags, env=env | get_device_env(1) | {"JAX_COORDINATOR_ADDRESS": address}
        )

    return [start_host(0), start_host(1)]


@pytest.fixture(scope="module")
def single_device_run(gtsrb, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("single_device_run")
    run_command("main.py", *get_train_flags(gtsrb, workdir, **ALL_FEATURES), env=get_device_env(1))
    return workdir


def assert_same_training(workdir, reference):
    actual, expected = (CheckpointStore(path).restore_arrays() for path in (workdir, reference))
    assert actual["step"] == 3 and actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=1e-4, err_msg=name)
    actual, expected = (run_directory.read_metrics(f) for f in (workdir, reference))
    for column in ("step", "loss", "validation_loss", "validation_accuracy"):
        values = [[float(row[column] or 0) for row in rows] for rows in (actual, expected)]
        np.testing.assert_allclose(*values, atol=1e-4, err_msg=column)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_devices_agree_with_one(count, single_device_run, gtsrb, tmp_path):
    stderr = run_command(
        "main.py", *get_train_flags(gtsrb, tmp_path, **ALL_FEATURES), env=get_device_env(count)
    ).stderr
    assert stderr.startswith(f"Devices: {count} x cpu")
    assert_same_training(tmp_path, single_device_run)


@pytest.mark.slow
def test_two_hosts_agree_with_one(single_device_run, gtsrb, tmp_path):
    first, second = (
        wait_for_command(host).stderr
        for host in start_two_hosts(get_train_flags(gtsrb, tmp_path, **ALL_FEATURES))
    )
    assert "on 2 hosts" in first and "Epoch" in first and "Epoch" not in second
    assert_same_training(tmp_path, single_device_run)


@pytest.mark.slow
def test_a_checkpoint_moves_between_counts_of_devices_and_hosts(single_device_run, gtsrb, tmp_path):
    workdir = shutil.copytree(single_device_run, tmp_path / "run")
    flags = get_train_flags(gtsrb, workdir, **ALL_FEATURES)
    for resume in (
        lambda: [start_command("main.py", *flags, env=get_device_env(2))],
        lambda: start_two_hosts(flags),
    ):
        shutil.rmtree(workdir / run_directory.CHECKPOINT_DIRECTORY / "3")
        assert (
            "Resuming from step 2" in [wait_for_command(process) for process in resume()][0].stderr
        )
        assert_same_training(workdir, single_device_run)
    assert "All 3 of 3" in run_command("main.py", *flags, env=get_device_env(1)).stderr
    assert_same_training(workdir, single_device_run)


@pytest.mark.slow
def test_when_a_host_dies_the_other_ends_and_the_job_resumes(gtsrb, tmp_path):
    flags = get_train_flags(gtsrb, tmp_path, train__epochs=30, train__checkpoint_steps=40)
    hosts = start_two_hosts(flags, "slurm")
    wait_for_step(tmp_path, 90, hosts[0])
    hosts[1].kill()
    for host in hosts:
        host.communicate(timeout=120)
        assert host.returncode != 0
    assert "Resuming" in [wait_for_command(host) for host in start_two_hosts(flags)][0].stderr
    assert json.loads((tmp_path / run_directory.RECORD_FILE).read_text())["result"]["steps"] == 323


@pytest.mark.slow
def test_a_signal_to_one_host_stops_and_saves_both(gtsrb, tmp_path):
    hosts = start_two_hosts(get_train_flags(gtsrb, tmp_path, train__epochs=10_000), "mpi")
    wait_for_step(tmp_path, 20, hosts[0])
    hosts[1].terminate()
    assert all("Stopped, and saved" in wait_for_command(host, fails=True).stderr for host in hosts)


@pytest.mark.slow
def test_sigterm_before_the_first_step_ends_the_host(gtsrb, tmp_path):
    hosts = start_two_hosts(get_train_flags(gtsrb, tmp_path, train__epochs=10_000))
    assert any("on 2 hosts" in line for line in hosts[0].stderr)
    hosts[0].terminate()
    assert hosts[0].wait(timeout=20) == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize("name", ["best", "finetune", "detector"])
def test_two_hosts_finish_with_the_features_of_a_shipped_config(name, run, gtsrb, tmp_path):
    """These cover the features of the other configs too."""
    outliers = write_class_directories(tmp_path / "outliers", {"-1": 15}, 25)
    scenes = write_scenes(tmp_path / "scenes", 12)
    small_input = {"input__stored": 20, "input__size": 16}
    settings = {
        "best": {"data__extra": outliers, "model__widths": "(4,4)", **small_input},
        "finetune": {
            "train__start_from": run,
            "train__teacher": run,
            "train__keep_best": True,
            "data__keep": 1,
            "data__least_epoch": 0,
        },
        "detector": {"data__source": scenes, "input__stored": 64, "input__size": 32},
    }[name]
    flags = get_train_flags(gtsrb, tmp_path / "run", name, train__epochs=0.05, **settings)
    for host in start_two_hosts(flags):
        wait_for_command(host)
    model = model_file.read_model(tmp_path / "run" / run_directory.MODEL_FILE)
    assert model.calibration.image_count == model.data["counts"]["validation"] * (
        name != "detector"
    )


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", []),
        ("SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", []),
        ("SLURM_LOCALID=3 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2", [3]),
        ("SLURM_LOCALID=3 SLURM_STEP_NUM_TASKS=8 CUDA_VISIBLE_DEVICES=0", []),
        ("OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1", []),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", [1]),
        ("JAX_LOCAL_DEVICE_IDS=0,1", None),
    ],
)
def test_a_task_takes_all_its_gpus_unless_it_shares_the_node(environment, expected, monkeypatch):
    monkeypatch.setattr("os.environ", dict(item.split("=") for item in environment.split()))
    assert cluster.get_local_device_ids() == expected


@pytest.mark.parametrize(
    ("platforms", "has_plugin", "expected"),
    [("", False, "1"), ("", True, None), ("cpu", True, "1"), ("cuda,cpu", True, None)],
)
def test_threads_are_limited_only_where_no_gpu_will_compile(
    platforms, has_plugin, expected, tmp_path, monkeypatch
):
    if has_plugin:
        (tmp_path / "jax_plugins").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"jax_platforms": platforms, "jax_num_cpu_devices": -1}
    monkeypatch.setattr(
        jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__)
    )
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    distributed.configure_cpu_devices(config.base())
    assert (settings["jax_num_cpu_devices"], os.environ.get("PJRT_NPROC")) == (4, expected)
