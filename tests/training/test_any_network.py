"""Every built-in network, and one from outside the package, goes through every command."""

import json
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
from helpers import (
    ROOT,
    get_train_flags,
    remove_last_checkpoint,
    run_command,
    write_class_directories,
)

import tsr_jax
from tsr_jax import config, model_file, run_directory
from tsr_jax.cli import tsr
from tsr_jax.evaluate import evaluate
from tsr_jax.train import train_and_evaluate

pytestmark = pytest.mark.slow

NETWORKS = {
    "lenet.LeNet": {},
    "cnn.CNN": {"model__convs": "(1,1,1)", "model__dense": 8, "model__dropout": 0.3},
    "signnet.SignNet": {"model__widths": "(4,8)"},
    "resnet.ResNet18": {"optimizer__name": "sgd", "train__epochs": 2, "train__checkpoint_steps": 1},
    "user_code.StockNet": {"model__width": 4},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    classes = {"Ahead": 35, "Stop": 14, "Yield": 13}
    directories = {f"{s}/{name}": classes[name] for s in ("train", "test") for name in classes}
    return write_class_directories(tmp_path_factory.mktemp("data"), directories, 6)


def train_network(name, source, workdir, device_count):
    settings = {"input__stored": 16, "input__size": 16, "train__checkpoint_steps": 10}
    flags = get_train_flags(source, workdir, model__name=name, **settings | NETWORKS[name])
    if device_count == jax.device_count():
        tsr._dispatch(["train", *flags])
    else:
        env = {"JAX_NUM_CPU_DEVICES": str(device_count)}
        run_command("main.py", *flags, env=env, cwd=ROOT / "tests")


@pytest.mark.parametrize("name", NETWORKS)
def test_train_resume_evaluate_fine_tune_and_export(name, source, tmp_path):
    import user_code  # noqa: F401

    images = tsr_jax.load_dataset(str(source), split="test", image_size=16).images
    # One device needs a process of its own. These two networks cover our layers and the stock ones.
    for device_count in (1, 2) if name in ("cnn.CNN", "user_code.StockNet") else (2,):
        workdir = tmp_path / f"{device_count} devices"
        train_network(name, source, workdir, device_count)
        classifier = tsr_jax.load(workdir).classifier
        logits = classifier.predict_logits(images)
        single_logits = np.concatenate([classifier.predict_logits(x[None]) for x in images])
        np.testing.assert_allclose(single_logits, logits, atol=1e-4)
        assert np.ptp(logits, axis=0).max() > 1e-3

    resumed = shutil.copytree(workdir, tmp_path / "resumed")
    remove_last_checkpoint(resumed)
    train_network(name, source, resumed, 2)
    model_paths = [path / run_directory.MODEL_FILE for path in (workdir, resumed)]
    assert model_paths[0].read_bytes() == model_paths[1].read_bytes()
    assert evaluate(workdir, report=False).metrics["count"] == len(images)

    with jax.numpy_rank_promotion("allow"):
        tsr._dispatch(["export", f"--model={workdir}", f"--out={tmp_path}/model.onnx"])
    probabilities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"images": images}
    )
    expected = classifier.model.calibration.compute_probabilities(logits)
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)

    # The new class sorts first, so every stored class moves.
    new_source = write_class_directories(tmp_path / "new", {"A": 1, "Stop": 14, "Ahead": 35}, 2)
    fine_tuning = config.base()
    fine_tuning.data.update(source=str(new_source), validation=0.0)
    fine_tuning.train.update(start_from=str(workdir), epochs=1.0, batch_size=6)
    fine_tuning.optimizer.update(name="sgd", rate=1e-30)
    train_and_evaluate(fine_tuning, tmp_path / "tuned")
    old, new = (
        model_file.read_model(p / run_directory.MODEL_FILE) for p in (workdir, tmp_path / "tuned")
    )
    head = {"resnet.ResNet18": "fc", "user_code.StockNet": "classifier"}.get(name, "head")
    for key in (f"{head}.kernel", f"{head}.bias"):
        np.testing.assert_allclose(new.weights[key][..., 1:], old.weights[key][..., :2], atol=1e-9)


def test_an_outside_network_loads_only_with_the_import_flag(source, tmp_path):
    train_network("user_code.StockNet", source, tmp_path, 2)
    arguments, cwd = (f"--model={tmp_path}", "--json", source / "test/Stop/0.png"), ROOT / "tests"
    stderr = run_command("tsr", "predict", *arguments, cwd=cwd, fails=True).stderr
    assert "--import=user_code" in stderr
    stdout = run_command("tsr", "predict", "--import=user_code", *arguments, cwd=cwd).stdout
    assert json.loads(stdout)["name"] in ("Ahead", "Stop", "Yield")
