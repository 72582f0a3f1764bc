"""The shipped recipes and models. Tests on real photos need TSR_JAX_TEST_DATA."""

import csv

import numpy as np
import pytest
from helpers import draw_photo, load_config, write_class_directories, write_file
from PIL import Image

import tsr_jax
from tsr_jax.evaluate import evaluate
from tsr_jax.train import train_and_evaluate


@pytest.mark.slow
def test_fast_learns_the_sample(real_data, tmp_path):
    settings = load_config(
        "fast", data__source=str(real_data / "gtsrb-sample.zip"), train__epochs=4
    )
    assert train_and_evaluate(settings, tmp_path)["validation_accuracy"] > 0.95
    scores = evaluate(tmp_path, report=False).metrics
    assert scores["data"] == "Part of GTSRB" and scores["count"] == 1263
    assert scores["accuracy"] > 0.95


@pytest.mark.slow
def test_a_class_is_added_and_the_old_ones_are_kept(real_data, tmp_path):
    blue_stops = [
        Image.fromarray(np.asarray(draw_photo(14, seed))[..., ::-1]) for seed in range(50)
    ]
    for index, image in enumerate(blue_stops[:40]):
        write_file(tmp_path / f"new/Blue stop/{index}.png", image)
    settings = load_config(
        "finetune",
        data__source=str(real_data / "gtsrb-sample.zip"),
        data__extra=str(tmp_path / "new"),
        train__epochs=0.4,
        optimizer__rate=2e-3,
        optimizer__muon_rate=2e-3,
    )
    train_and_evaluate(settings, tmp_path / "run")
    assert evaluate(tmp_path / "run", report=False).metrics["accuracy"] > 0.99
    predictions = tsr_jax.load(tmp_path / "run").predict(blue_stops[40:])
    assert sum(prediction.name == "Blue stop" for prediction in predictions) >= 9


@pytest.mark.parametrize("name", ["germany", "gtsrb"])
def test_the_shipped_models_on_web_images(name, real_data, tmp_path):
    scores = evaluate(name, folder=str(real_data / "web8"), out=tmp_path, report=False).metrics
    assert (scores["accuracy"], scores["count"]) == (1, 7)

    rows = list(csv.DictReader((real_data / "web/labels.csv").read_text().splitlines()))
    predictions = tsr_jax.load(name).predict(real_data / "web" / row["file"] for row in rows)
    results = [
        (int(row["class_id"]), row["framing"], prediction)
        for row, prediction in zip(rows, predictions, strict=True)
    ]
    tight = [
        (label, prediction)
        for label, framing, prediction in results
        if label >= 0 and framing == "tight"
    ]
    assert sum(prediction.class_id == label for label, prediction in tight) >= 87
    assert sum(prediction.known for _, prediction in tight) >= 0.97 * len(tight)
    # Some of these signs, which are none of GTSRB's, are classes of `germany`.
    others = [prediction for label, _, prediction in results if label < 0]
    assert sum(not p.known or p.class_id >= 43 for p in others) >= 14


@pytest.mark.slow
def test_after_fine_tuning_on_two_classes_other_images_are_unknown(tmp_path):
    source = write_class_directories(tmp_path / "data", {"Stop": 14, "Give way": 13}, 10)
    settings = load_config("finetune", data__source=str(source), train__epochs=1)
    train_and_evaluate(settings, tmp_path / "run")
    model, rng = tsr_jax.load(tmp_path / "run"), np.random.default_rng(0)
    noise = rng.integers(0, 256, (10, 64, 64, 3), np.uint8)
    flat_colors = np.broadcast_to(noise[:, :1, :1], noise.shape)
    assert sum(prediction.known for prediction in model.predict([noise, flat_colors])) <= 2
    assert all(p.known for p in model.predict([draw_photo(label, 9999) for label in (13, 14)]))
