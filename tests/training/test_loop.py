"""The training options and the accelerator path, through whole runs."""

import dataclasses
import itertools
import shutil

import numpy as np
import pytest
from helpers import load_small_config, read_log, remove_last_checkpoint, write_class_directories

from tsr_jax import UserError, model_file, run_directory, runtime
from tsr_jax.train import train_and_evaluate
from tsr_jax.training import classification, loop
from tsr_jax.training.checkpoints import read_checkpoint_model

LINEAR = {"model__name": "user_code.LinearNet", "train__epochs": 3, "train__log_steps": 4}


def read_model(workdir):
    return model_file.read_model(workdir / run_directory.MODEL_FILE)


def assert_resumes_exactly(config, workdir):
    resumed = shutil.copytree(workdir, workdir.with_name("resumed"))
    remove_last_checkpoint(resumed)
    train_and_evaluate(config, resumed)
    np.testing.assert_equal(read_model(resumed).weights, read_model(workdir).weights)
    assert read_log(resumed) == read_log(workdir)


def test_all_options_together_resume_exactly(gtsrb, run, tmp_path):
    options = {
        "train__ema_decay": 0.9,
        "train__teacher": str(run),
        "train__keep_best": True,
        "train__checkpoint_steps": 25,
        "train__loss": "user_code.compute_scaled_loss",
        "optimizer__name": "optax.nadam",
        "optimizer__clip_norm": 1.0,
        "augment__mixup": 0.2,
        "augment__cutmix": 1.0,
        "augment__outliers": 0.1,
        "augment__extra": "user_code.add_noise",
        "augment__options": {"add_noise": {"stddev": 3.0}},
    }
    config = load_small_config(gtsrb, **LINEAR, **options)
    train_and_evaluate(config, tmp_path / "run")
    assert_resumes_exactly(config, tmp_path / "run")


@pytest.mark.parametrize("is_resident", [False, True])
def test_many_steps_per_call_equal_single_steps(is_resident, gtsrb, tmp_path, monkeypatch):
    config = load_small_config(gtsrb, **LINEAR, augment__light=1.0, train__checkpoint_steps=13)
    monkeypatch.setattr(runtime, "get_max_steps_per_call", lambda _: 1)
    monkeypatch.setattr(runtime, "can_keep_resident", lambda _: False)
    train_and_evaluate(config, tmp_path / "single")
    monkeypatch.setattr(runtime, "get_max_steps_per_call", lambda _: 7)
    monkeypatch.setattr(runtime, "can_keep_resident", lambda _: is_resident)
    train_and_evaluate(config, tmp_path / "run")
    for name, array in read_model(tmp_path / "single").weights.items():
        np.testing.assert_allclose(read_model(tmp_path / "run").weights[name], array, atol=1e-5)
    for column in ("step", "loss", "accuracy", "validation_loss"):
        logs = [[float(r[column] or 0) for r in read_log(tmp_path / n)] for n in ("run", "single")]
        np.testing.assert_allclose(*logs, atol=1e-4)
    assert_resumes_exactly(config, tmp_path / "run")


def test_saving_by_the_clock_changes_no_log_row(gtsrb, tmp_path, monkeypatch):
    config = load_small_config(gtsrb, **LINEAR)
    train_and_evaluate(config, tmp_path / "unsaved")
    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    train_and_evaluate(config, tmp_path / "run")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "unsaved")
    assert_resumes_exactly(config, tmp_path / "run")


def test_keep_best_stores_the_weights_that_validated_best(gtsrb, tmp_path, monkeypatch):
    compute_metrics, pass_numbers = classification._compute_validation_metrics, itertools.count(1)

    def fail_last_epoch(*arguments):
        return compute_metrics(*arguments) | ({"accuracy": 0} if next(pass_numbers) == 8 else {})

    monkeypatch.setattr(classification, "_compute_validation_metrics", fail_last_epoch)
    settings = LINEAR | {"optimizer__rate": 0.1, "train__epochs": 8, "train__keep_best": True}
    metrics = train_and_evaluate(load_small_config(gtsrb, **settings), tmp_path)
    rows = [row for row in read_log(tmp_path) if row["validation_accuracy"]]
    best = max(rows, key=lambda r: (float(r["validation_accuracy"]), -float(r["validation_loss"])))
    assert best != rows[-1]
    assert metrics["validation_loss"] == pytest.approx(float(best["validation_loss"]), abs=1e-5)
    assert run_directory.read_record(tmp_path)["result"]["best_step"] == int(best["step"])
    last_weights = read_checkpoint_model(tmp_path, "latest")[0].weights
    assert (read_model(tmp_path).weights["head.kernel"] != last_weights["head.kernel"]).any()


def test_a_student_learns_from_the_teacher_alone_and_classes_match_by_name(tmp_path):
    directories = {"train/Stop": 14, "train/Ahead only": 35, "val/Stop": 14, "val/Ahead only": 35}
    data = write_class_directories(tmp_path / "data", directories, 8)
    settings = LINEAR | {"train__teacher": "gtsrb", "train__distillation_weight": 1.0}
    config = load_small_config(data, **settings | {"train__epochs": 30})
    assert train_and_evaluate(config, tmp_path / "run")["validation_accuracy"] == 1
    write_class_directories(data, {"train/Parking": 1})
    with pytest.raises(UserError, match="lacks 1 of the classes, such as 'Parking'"):
        train_and_evaluate(config, tmp_path / "other")


def test_a_new_metric_reaches_the_csv_and_tensorboard(gtsrb, tmp_path, monkeypatch):
    create_task = classification.create_task

    def create_extended_task(*arguments):
        task = create_task(*arguments)
        return dataclasses.replace(
            task,
            compute_metrics=lambda *a: task.compute_metrics(*a) | {"margin": -2.0},
            compute_validation_metrics=lambda *a: task.compute_validation_metrics(*a) | {"top5": 1},
        )

    monkeypatch.setattr(classification, "create_task", create_extended_task)
    train_and_evaluate(load_small_config(gtsrb, **LINEAR), tmp_path)
    rows = read_log(tmp_path)
    assert {row["margin"] for row in rows} == {"-2.0"} and rows[-1]["validation_top5"] == "1.0"
    events = next((tmp_path / run_directory.EVENT_DIRECTORY).iterdir()).read_bytes()
    assert b"train/margin" in events and b")/top5" in events


def test_profiling_writes_a_trace(gtsrb, tmp_path):
    train_and_evaluate(
        load_small_config(gtsrb, **LINEAR | {"train__epochs": 1}, train__profile=True), tmp_path
    )
    assert list(tmp_path.glob("profile/**/perfetto_trace.json.gz"))
