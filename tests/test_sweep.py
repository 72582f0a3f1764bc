import csv
import json
import signal

import pytest
from helpers import run_command, start_command, wait_for_command, wait_for_step, write_file

from tsr_jax import UserError, run_directory, sweep
from tsr_jax.cli import sweep as sweep_command

NETWORK_SOURCE = """
from flax import nnx

class Probe(nnx.Module):
    def __init__(self, class_count, image_size, *, width, rngs):
        self.hidden = nnx.Linear(3, width, rngs=rngs)
        self.head = nnx.Linear(width, class_count, rngs=rngs)
        if width == 13:
            raise RuntimeError("width 13 is unsupported")

    def __call__(self, images):
        return self.head(self.hidden(images.mean(axis=(1, 2)) / 255))
"""
CONFIG_SOURCE = """
from tsr_jax.config import base

def get_config():
    config = base()
    config.model.name, config.model.width = "probe.Probe", 4
    config.train.epochs, config.train.batch_size = 1.0, 16
    return config.lock()
"""


@pytest.fixture
def study_flags(gtsrb, tmp_path):
    write_file(tmp_path / "probe.py", NETWORK_SOURCE)
    write_file(tmp_path / "study.py", CONFIG_SOURCE)
    return "sweep", "--config=study.py", f"--config.data.source={gtsrb}", "--workdir=out"


@pytest.fixture
def plan_runs(monkeypatch, tmp_path):
    def get_planned_runs(*arguments):
        runs = []
        monkeypatch.setattr(sweep, "execute_runs", lambda plan, *_, **__: runs.extend(plan) or {})
        sweep_command.main([f"--workdir={tmp_path}", *arguments])
        return runs

    return get_planned_runs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3e-3, 6e-3", ["3e-3", "6e-3"]),
        ("(1.0,),(0.9, (1, 2))", ["(1.0,)", "(0.9, (1, 2))"]),
        (""",'a,b',"c(",d's""", ["", "a,b", "c(", "d's"]),
    ],
)
def test_grid_values_split_outside_brackets_and_quotes(text, expected):
    assert sweep_command.split_values(text) == expected


def test_the_plan_is_the_grid_times_the_seeds(plan_runs):
    grid = "--grid=optimizer.rate=3e-3,6e-3", "--grid=config.input.zooms=(1.0,),(0.9,1.0)"
    runs = plan_runs("--config", "lenet", *grid, "--config.seed=5", "--seeds=2")
    assert [(r.config.seed, r.config.optimizer.rate, r.config.input.zooms) for r in runs] == [
        (seed, rate, zooms)
        for seed in (5, 6)
        for rate in (3e-3, 6e-3)
        for zooms in ((1.0,), (0.9, 1.0))
    ]
    assert len({run.name for run in runs}) == 8
    assert runs[0].name.endswith(",optimizer.rate=3e-3,seed=5")


def test_run_names_are_distinct_file_names_for_any_value(plan_runs):
    sources = ["../a", "..%2Fa", "x" * 300, "x" * 301]
    runs = plan_runs("--grid=config=lenet,cnn", f"--grid=data.source={','.join(sources)}")
    assert len({run.config.model.name for run in runs}) == 2
    assert len({run.name for run in runs}) == 8
    assert all("/" not in run.name and len(run.name) < 200 for run in runs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid=optimizer.rate"], "KEY=VALUE"),
        (["--grid=optimizer.rte=1,2"], "rte"),
        (["--grid=train.batch_size=16,many"], "many"),
        (["--grid=optimizer.rate=1e-3,0.001"], "the same config"),
        (["--grid=optimizer.rate=1", "--grid=optimizer.rate=2"], "twice"),
        (["--grid=optimizer.rate=1", "--config.optimizer.rate=2"], "both"),
        (["--grid=input.zooms=(1,2"], "unbalanced"),
        (["--grid=seed=1,2"], "--seeds"),
        (["--seeds=1001"], "1,000 runs"),
        (["--slurm=mem_gb=8"], "--executor=slurm"),
    ],
)
def test_an_invalid_sweep_is_refused_before_any_run(plan_runs, arguments, message):
    with pytest.raises(UserError, match=message):
        plan_runs("--config=lenet", *arguments)


@pytest.mark.slow
def test_a_sweep_of_an_outside_network_lists_failures_and_resumes(study_flags, tmp_path):
    def run_sweep(*arguments, fails=False):
        return run_command(
            "tsr", *study_flags, "--workers=1", *arguments, cwd=tmp_path, fails=fails
        )

    def read_table(name):
        return list(csv.DictReader((tmp_path / "out" / name).read_text().splitlines()))

    process = run_sweep("--grid=model.width=13,4", fails=True)
    assert "Failed: model.width=13,seed=0" in process.stderr
    assert "RuntimeError: width 13 is unsupported" in process.stderr
    assert [row["status"] for row in read_table("sweep.csv")] == ["failed", "finished"]
    assert "Traceback" in (tmp_path / "out/model.width=13,seed=0/sweep.log").read_text()
    [metrics_path] = tmp_path.glob("out/*/eval-*/metrics.json")
    assert json.loads(metrics_path.read_text())["count"] == 86
    modification_time = metrics_path.stat().st_mtime_ns

    assert "Report:" in run_sweep("--grid=model.width=4", "--seeds=2").stdout
    assert metrics_path.stat().st_mtime_ns == modification_time
    assert len(read_table("runs.csv")) == 2 and (tmp_path / "out/table.tex").exists()


@pytest.mark.slow
def test_an_interrupt_saves_a_checkpoint(study_flags, tmp_path):
    process = start_command("tsr", *study_flags, "--config.train.epochs=1e5", cwd=tmp_path)
    wait_for_step(tmp_path / "out/seed=0", 1, process)
    process.send_signal(signal.SIGINT)
    assert wait_for_command(process, fails=True).returncode == 130
    assert "Stopped, and saved step" in (tmp_path / "out/seed=0/sweep.log").read_text()
    assert any((tmp_path / "out/seed=0" / run_directory.CHECKPOINT_DIRECTORY).iterdir())


@pytest.mark.slow
def test_a_sweep_runs_through_submitit(study_flags, tmp_path):
    pytest.importorskip("submitit")
    run_command("tsr", *study_flags, "--executor=slurm", "--slurm=cluster=local", cwd=tmp_path)
    assert any(tmp_path.glob("out/seed=0/eval-*/metrics.json"))
    assert (tmp_path / "out/report.html").exists()
