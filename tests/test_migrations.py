"""What format 1 stored still opens. Never regenerate tests/stored: add to it."""

import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT

import tsr_jax
from tsr_jax import images, migrations, model_file, run_directory
from tsr_jax.evaluate import evaluate
from tsr_jax.models import network
from tsr_jax.train import train_and_evaluate
from tsr_jax.training.checkpoints import read_checkpoint_model

STORED = ROOT / "tests/stored"
NETWORKS = ["lenet", "cnn", "signnet", "detector"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_stored_outputs(model, name):
    module, input_config = network.load_module(model), model.config["input"]
    if model.task == "detection":
        scene = np.asarray(images.read(STORED / "scenes/0.png"))
        outputs = jax.jit(lambda x: module(x))(scene[None, 32:80, :48])
    else:
        paths = sorted(STORED.glob("signs/test/*/*.png"))
        batch = np.stack([images.load_resized(path, input_config["stored"]) for path in paths])
        outputs = jax.jit(lambda x: network.compute_logits(module, x, input_config))(batch)
    np.testing.assert_allclose(outputs, np.load(STORED / "format-1/outputs.npz")[name], atol=1e-4)


def resume_run(workdir, **train_settings):
    config = run_directory.read_config(workdir)
    config.data.source = str(STORED / config.data.source)
    config.train.update(train_settings)
    train_and_evaluate(config, workdir)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_finished_run_gives_its_outputs_and_is_not_modified(name):
    workdir = STORED / "format-1" / name / "finished"
    contents = read_files(workdir)
    model = model_file.read_model(workdir / run_directory.MODEL_FILE)
    assert_stored_outputs(model, name)
    np.testing.assert_equal(read_checkpoint_model(workdir, "latest")[0].weights, model.weights)
    assert read_files(workdir) == contents


def test_the_43_class_model_gives_its_outputs():
    assert_stored_outputs(model_file.read_model(model_file.SHIPPED["gtsrb"]), "gtsrb")


@pytest.mark.parametrize("name", NETWORKS)
def test_an_unfinished_run_resumes_to_the_weights_that_format_1_reached(name, tmp_path):
    """Each classifier's batch is its whole training set, so the sampling order has no effect."""
    workdir = shutil.copytree(STORED / "format-1" / name / "unfinished", tmp_path / "run")
    checkpoint = read_files(workdir / "checkpoints/4")
    resume_run(workdir)
    expected = model_file.read_model(STORED / "format-1" / name / "finished/model.safetensors")
    actual = model_file.read_model(workdir / run_directory.MODEL_FILE)
    for key, array in expected.weights.items():
        np.testing.assert_allclose(actual.weights[key], array, atol=1e-4, err_msg=key)
    assert read_files(workdir / "checkpoints/4") == checkpoint


def test_a_stock_linear_layer_in_a_users_network_is_not_transposed():
    shapes = {
        "dense.kernel": (2, 5),
        "dense.bias": (2,),
        "linear.kernel": (2, 3),
        "linear.bias": (3,),
    }
    arrays = migrations.migrate_arrays({name: np.zeros(s) for name, s in shapes.items()}, 1)
    assert (arrays["dense.kernel"].shape, arrays["linear.kernel"].shape) == ((5, 2), (2, 3))


def test_the_model_file_gives_its_predictions():
    model = tsr_jax.load(STORED / "run-1" / run_directory.MODEL_FILE)
    predictions = model.predict(STORED / "signs/test")
    assert [prediction.name for prediction in predictions] == ["ahead", "stop", "yield"]
    confidences = [prediction.confidence for prediction in predictions]
    assert confidences == pytest.approx([0.62818, 0.84187, 0.86399], abs=1e-4)


def test_a_finished_run_is_extended_and_evaluated(tmp_path):
    workdir = shutil.copytree(STORED / "run-1", tmp_path / "run")
    rows = run_directory.read_metrics(workdir)
    resume_run(workdir, epochs=101)
    assert run_directory.read_metrics(workdir)[:-1] == rows
    assert evaluate(workdir, report=False).metrics["accuracy"] == 1
