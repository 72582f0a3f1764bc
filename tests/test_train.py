"""main.py from end to end, and the rules of a run directory."""

import json
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from absl import flags
from helpers import (
    ROOT,
    draw_photo,
    get_train_flags,
    load_config,
    load_small_config,
    run_command,
    write_class_directories,
    write_file,
)
from tensorboardX.proto import event_pb2

import tsr_jax
from tsr_jax import UserError, config, model_file, run_directory, signs
from tsr_jax.cli import config_flags, tsr
from tsr_jax.config_validation import validate_config
from tsr_jax.run_directory import MODEL_FILE, RECORD_FILE
from tsr_jax.train import train_and_evaluate


def read_event_steps(workdir):
    [path] = (workdir / run_directory.EVENT_DIRECTORY).iterdir()
    content, steps = path.read_bytes(), []
    while content:
        [size] = struct.unpack("<Q", content[:8])
        steps.append(event_pb2.Event.FromString(content[12 : 12 + size]).step)
        content = content[16 + size :]
    return steps[1:]


def parse_config(text):
    return config_flags.parse_config_flags(flags.FlagValues(), text.split(), "")[0]


def test_the_run_directory(run):
    record, rows = run_directory.read_record(run), run_directory.read_metrics(run)
    assert record["data"]["counts"] == {"train": 172, "validation": 86, "test": 86}
    assert record["config"]["seed"] == 0 and "jax" in record["versions"]
    assert int(rows[-1]["step"]) == record["result"]["steps"] == 129
    assert sum(bool(row["validation_accuracy"]) for row in rows) == 12
    assert float(rows[-1]["loss"]) < 0.7 * float(rows[0]["loss"])
    assert read_event_steps(run) == [int(row["step"]) for row in rows]
    model = model_file.read_model(run / MODEL_FILE)
    assert model.calibration.image_count == 86 and len(model.training_fingerprints) == 172
    [config_copy] = (run / run_directory.SOURCE_DIRECTORY).iterdir()
    assert config_copy.read_bytes() == (ROOT / "configs/lenet.py").read_bytes()


def test_both_binaries_run_without_an_installed_package(gtsrb, tmp_path):
    """A requirements.txt install has the libraries, and neither our .pth file nor our metadata."""
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "tsr_jax" not in path.name:
            (site_directory / path.name).symlink_to(path)
    options = {"env": {"PYTHONPATH": str(site_directory)}, "cwd": tmp_path}
    run_command("python", "-S", ROOT / "main.py", *get_train_flags(gtsrb, "run"), **options)
    assert "of 86" in run_command("python", "-S", ROOT / "eval.py", "--model=run", **options).stdout


def test_an_extended_run_equals_an_uninterrupted_one(gtsrb, tmp_path, caplog):
    train_and_evaluate(load_small_config(gtsrb), tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    tsr._dispatch(["train", *get_train_flags(gtsrb, tmp_path / "uninterrupted", train__epochs=14)])
    expected = (tmp_path / "uninterrupted" / MODEL_FILE).read_bytes()
    caplog.set_level("INFO", "tsr_jax")
    for message in ("Resuming from step 129", "All 151 of 151 steps are done"):
        tsr._dispatch(["train", f"--config={moved / RECORD_FILE}", "--config.train.epochs=14"])
        assert message in caplog.text and (moved / MODEL_FILE).read_bytes() == expected


def test_other_settings_are_rejected_by_name(run, gtsrb):
    record = (run / RECORD_FILE).read_bytes()
    with pytest.raises(UserError, match=r"(?s)seed: 0 then, 1 now.*train.epochs: 12.0 then, 2.0"):
        train_and_evaluate(load_small_config(gtsrb, seed=1, train__epochs=2), run)
    assert (run / RECORD_FILE).read_bytes() == record


def test_a_decaying_schedule_cannot_be_extended(tmp_path):
    def require_same_config(**settings):
        configs = load_config("fast").to_dict(), load_config("fast", **settings).to_dict()
        run_directory.require_same_config(tmp_path, *configs)

    require_same_config(train__checkpoint_steps=5)
    with pytest.raises(UserError, match="constant schedule"):
        require_same_config(train__epochs=9)


def test_a_users_files_are_not_overwritten(gtsrb, tmp_path):
    write_file(tmp_path / run_directory.METRICS_FILE, "mine")
    with pytest.raises(UserError, match="has a metrics.csv but no run.json"):
        train_and_evaluate(load_small_config(gtsrb), tmp_path)


def test_changed_data_is_rejected(run, gtsrb, tmp_path):
    data, workdir = (
        shutil.copytree(gtsrb, tmp_path / "data"),
        shutil.copytree(run, tmp_path / "run"),
    )
    for seed, path in enumerate(data.glob("GTSRB/Final_Training/Images/00007/*_00000.ppm"), 100):
        write_file(path, draw_photo(8, seed))
    with pytest.raises(UserError, match="some train images or labels were replaced"):
        train_and_evaluate(load_small_config(data), workdir)


def test_the_frame_split_says_everywhere_that_it_leaks(gtsrb, tmp_path):
    train_flags = get_train_flags(gtsrb, tmp_path, train__epochs=1, data__split="frame")
    lines = run_command("main.py", *train_flags).stderr.splitlines()
    assert all("leaks" in line for line in lines if "validation" in line)
    assert len(lines) <= 7, "No library logs to the terminal."
    for name in (RECORD_FILE, run_directory.METRICS_FILE, MODEL_FILE, "tensorboard/*"):
        assert b"leaks" in next(tmp_path.glob(name)).read_bytes()


def test_a_class_of_one_image_and_a_data_set_smaller_than_a_batch(tmp_path):
    data = write_class_directories(tmp_path / "data", {"stop": 14, "give way": 13}, 1)
    assert train_and_evaluate(load_small_config(data, train__epochs=400), tmp_path / "run") == {}
    predictions = tsr_jax.load(tmp_path / "run").predict(data)
    assert [prediction.name for prediction in predictions] == ["give way", "stop"]


def test_fine_tuning_adopts_the_network_and_keeps_known_classes(run, gtsrb, tmp_path):
    settings = {
        "train__start_from": str(run),
        "data__extra": str(write_class_directories(tmp_path / "new", {"Parking": 35})),
        "data__fold": 1,
        "data__keep": 1,
        "data__source": str(gtsrb),
        "train__epochs": 0.1,
        "optimizer__rate": 1e-9,
        "optimizer__muon_rate": 1e-9,
    }
    train_and_evaluate(load_config("finetune", **settings), tmp_path / "run")
    old, new = (model_file.read_model(path / MODEL_FILE) for path in (run, tmp_path / "run"))
    assert new.classes == (*signs.NAMES, "Parking") and new.config["model"] == old.config["model"]
    assert "leaks: the start model or teacher trained on 86 of its images" in new.data["summary"]
    assert len(new.training_fingerprints) == 43 * 6 + 3  # Both folds together, once each.
    for name, weights in old.weights.items():
        np.testing.assert_allclose(new.weights[name][..., : weights.shape[-1]], weights, atol=1e-6)


def test_a_run_without_validation_takes_another_runs_calibration(run, gtsrb, tmp_path):
    settings = {"data__validation": 0, "train__calibration_from": str(run), "train__epochs": 0.1}
    train_and_evaluate(load_small_config(gtsrb, **settings), tmp_path)
    source, target = (model_file.read_model(path / MODEL_FILE) for path in (run, tmp_path))
    assert target.calibration == source.calibration and target.calibration.image_count == 86


def test_a_run_records_its_sources_and_reports_a_change(gtsrb, tmp_path, monkeypatch, caplog):
    project = write_file(
        tmp_path / "project/my_layers.py", "from user_code import LinearNet"
    ).parent
    write_file(project / "my_net.py", "from my_layers import LinearNet")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add a network"]):
        subprocess.run([*git, *arguments], cwd=project, check=True)
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    settings = load_small_config(gtsrb, model__name="my_net.LinearNet", train__epochs=1)
    train_and_evaluate(settings, tmp_path / "run")
    assert "has changed" not in caplog.text
    write_file(project / "my_layers.py", "from user_code import LinearNet  # Edited.")
    train_and_evaluate(settings, tmp_path / "run")
    assert "The source of my_layers has changed" in caplog.text

    first, second = run_directory.read_record(tmp_path / "run")["provenance"]
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert [first["git"], second["git"]] == [{"commit": commit, "dirty": d} for d in (False, True)]
    assert set(first["sources"]) == {"my_layers", "my_net"}
    assert "Edited" in (tmp_path / "run/source" / second["sources"]["my_layers"]).read_text()


def test_flags_add_options_and_drop_those_of_a_replaced_network():
    parsed = parse_config(
        "--config=fast --config.model.name=user_code.StockNet --config.model.width=12 "
        "--config.train.loss_options.gamma=2.0 --config.augment.options.add_noise.kind=white"
    )
    assert parsed.model.to_dict() == {"name": "user_code.StockNet", "width": 12}
    assert parsed.train.loss_options.gamma == 2 and parsed.augment.options.add_noise.kind == "white"
    assert parsed.is_locked


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train", "--config is missing"),
        ("train --config=nothing", "no config nothing"),
        ("train --config=lenet --epochs=3", "Unknown command line flag 'epochs'"),
        ("train --config=lenet --config.train.epoch=3", "epoch"),
        ("train --config=lenet --config.train.epochs=many", "many"),
        ("train --config=lenet --config.train.epochs=nan", "epochs must be above 0"),
        ("train --config=lenet --config.optimizer.name=lion", "one of adam"),
        ("train --config=lenet --config.optimizer.options.eps=1", "needs an import path"),
        ("train --config=lenet --config.augment.options.f.x=1", "function in augment.extra"),
        ("train --config=lenet --config.model.name=missing.Net", "Cannot import missing"),
        ("train --config=lenet --config.train.batch_size=7", "to 6 or 8"),
        ("train --config=lenet --config.data.source=nowhere", "no data at"),
        ("train --config=lenet DATA --config.train.loss=optax.missing", "no callable 'missing'"),
        ("train --config=lenet DATA --config.model.widht=3", "keyword argument 'widht'"),
        ("train --config=fast DATA --config.input.size=33", "cannot be built"),
        ("train --config=fast DATA --config.model.widths=(0,)", "cannot be built"),
        ("train --config=finetune --config.input.size=32", "config.input.size is 32"),
        ("train --config=lenet --config.train.start_from=shipped", "would discard"),
        ("train --config=detector --config.augment.mixup=1", "unset for detection"),
        ("train --config=lenet stray", "Unexpected argument"),
        ("eval --model=nowhere", "no model at"),
        ("predict", "Name at least one"),
        ("predict --import=missing a.png", "Cannot import missing for --import"),
        ("export --out=model.safetensors", "--out=FILE.onnx"),
        ("compare .", "not a run directory"),
        ("fly", "no verb"),
    ],
)
def test_invalid_arguments_get_a_short_message(arguments, cause, gtsrb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause) as error:
        tsr._dispatch(arguments.replace("DATA", f"--config.data.source={gtsrb}").split())
    assert len(str(error.value).splitlines()) <= 3


@pytest.mark.parametrize("verb", tsr.VERBS)
def test_help_imports_no_large_library(verb):
    process = run_command("tsr", verb, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert f"tsr {verb}" in process.stdout and not imported & {"jax", "tensorflow", "matplotlib"}


@pytest.mark.parametrize("name", config.NAMES)
def test_configs_are_locked_and_valid(name):
    loaded = load_config(name, data__templates="templates.zip")
    validate_config(loaded)
    assert loaded.is_locked and json.dumps(loaded.to_dict())


@pytest.mark.slow
def test_the_library_leaves_the_host_process_unchanged(gtsrb, tmp_path):
    script = """
import logging, os, signal, sys, warnings
import flax.nnx, jax, matplotlib, optax, orbax.checkpoint, scipy.stats, tensorflow
import tensorflow_datasets as tfds
from PIL import Image
tfds.core, jax.devices()

def get_global_state():
    return [dict(jax.config.values), dict(os.environ), Image.MAX_IMAGE_PIXELS, list(sys.path),
            list(logging.root.handlers), signal.getsignal(signal.SIGTERM),
            [f for f in warnings.filters if "PIL" in f[2].__module__], dict(matplotlib.rcParams)]

expected = get_global_state()
import tsr_jax.datasets
from tsr_jax import config, evaluate, train
settings = config.load("lenet")
settings.data.source, settings.train.epochs = sys.argv[1], 1
train.train_and_evaluate(settings, "run")
evaluate.evaluate("run")
tsr_jax.load("run").predict(tsr_jax.load_dataset(sys.argv[1], split="test", image_size=32).images)
for actual, value in zip(get_global_state(), expected):
    if actual != value:
        print(set(actual.items()) ^ set(value.items()) if isinstance(value, dict) else actual)
"""
    assert run_command("python", "-c", script, gtsrb, cwd=tmp_path).stdout == ""
