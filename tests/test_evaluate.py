import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import (
    ROOT,
    draw_photo,
    draw_scene,
    load_small_config,
    run_command,
    write_class_directories,
    write_file,
)
from PIL import Image

import tsr_jax
from tsr_jax import UserError, model_file, run_directory
from tsr_jax.data import leaks
from tsr_jax.evaluate import evaluate
from tsr_jax.train import train_and_evaluate

STORED = ROOT / "tests/stored"


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("eval-*"))


def read_predictions(directory):
    return list(csv.DictReader((directory / "predictions.csv").read_text().splitlines()))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def rewrite_model(source, destination, **changes):
    model = dataclasses.replace(model_file.read_model(source), **changes)
    model_file.write_model(destination, model)
    return destination


def test_every_image_is_counted_once_and_agrees_with_predict(run_copy, gtsrb):
    notes = write_file(run_copy / "eval-official/notes.txt", "mine")
    environment = {"JAX_NUM_CPU_DEVICES": "3", "PYTHONPROFILEIMPORTTIME": "1"}
    process = run_command("eval.py", "--model=run", "--noreport", env=environment)
    assert "of 86" in process.stdout and "Leaks: no scored image" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "jax" in imported and not imported & {"matplotlib", "sklearn", "tensorflow"}
    assert notes.exists() and not notes.with_name("report.html").exists()
    metrics = json.loads(notes.with_name("metrics.json").read_text())
    rows = read_predictions(notes.parent)
    assert metrics["count"] == len({row["file"] for row in rows}) == 86
    assert (
        metrics["accuracy"] == np.mean([row["class_id"] == row["label_id"] for row in rows]) > 0.1
    )
    predictions = tsr_jax.load(run_copy).predict(gtsrb / row["file"] for row in rows)
    for row, prediction in zip(rows, predictions, strict=True):
        assert int(row["class_id"]) == prediction.class_id
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=2e-6)


def test_a_directory_counts_outliers_apart_and_its_report_is_not_data(run, tmp_path):
    for name, label in [("a.jpg", 14), ("b.PNG", 13), ("c.png", 1)]:
        write_file(tmp_path / name, draw_photo(label))
    write_file(tmp_path / "labels.csv", "file,class_id\na.jpg,14\nb.PNG,13\nc.png,-1\n")
    evaluate(run, folder=".", out="out")
    stdout = run_command("tsr", "eval", f"--model={run}", "--images=.", "--out=out").stdout
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["count"], metrics["outliers"]) == (2, 1)
    for line, label in zip(stdout.splitlines()[:3], ["Stop", "Give way", "none of"], strict=True):
        assert f"label: {label}" in line


def test_rejected_outliers_are_counted(tmp_path):
    write_class_directories(tmp_path / "data", {"14": 14, "-1": 13}, 1)
    for color in ("black", "gray"):
        write_file(tmp_path / f"data/-1/{color}.png", Image.new("RGB", (40, 40), color))
    metrics = evaluate(folder="data", report=False).metrics
    assert (metrics["outliers"], metrics["outliers_refused"]) == (3, 2)


def test_classes_are_matched_by_name_or_refused(run_copy, tmp_path):
    write_class_directories(tmp_path / "named", {"test/STOP": 14, "test/give way": 13}, 1)
    assert sorted(evaluate(run_copy, data="named", report=False).labels) == ["Give way", "Stop"]
    write_class_directories(tmp_path / "numbered", {"test/0": 14, "test/1": 13}, 1)
    with pytest.raises(UserError, match="does not know 2 of the classes"):
        evaluate(run_copy, data="numbered")
    write_class_directories(tmp_path / "too_large", {"42": 14, "43": 13}, 1)
    with pytest.raises(UserError, match="'43'"):
        evaluate(run_copy, folder="too_large")
    write_class_directories(tmp_path / "untested", {"Stop": 14, "Give way": 13})
    with pytest.raises(UserError, match="no labelled test images"):
        evaluate(run_copy, data="untested")


def test_checkpoints_are_scored_while_the_run_is_locked_and_unfinished(run_copy):
    expected = evaluate(run_copy, report=False)
    record = run_directory.read_record(run_copy)
    step = record.pop("result")["steps"]
    run_directory.write_record(run_copy, record)
    (run_copy / run_directory.MODEL_FILE).unlink()
    checkpoint_files = read_files(run_copy / "checkpoints")
    with run_directory.lock_run(run_copy):
        result = evaluate(run_copy, checkpoint="latest")
    assert result.report == run_copy / f"eval-official-step-{step}/report.html"
    assert "not calibrated" in result.report.read_text()
    assert result.metrics["confusion"] == expected.metrics["confusion"]
    assert (result.metrics["checkpoint_step"], result.metrics["leaked_count"]) == (step, 0)
    assert evaluate(run_copy, checkpoint=step, report=False).metrics == result.metrics
    assert read_files(run_copy / "checkpoints") == checkpoint_files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "1"}, "checkpoint"),
        ({"checkpoint": "latest", "model": None}, "needs --model"),
        ({"attack": "cw"}, "must be pgd"),
        ({"data": "a", "folder": "b"}, "not both"),
        ({"data": str(STORED / "scenes"), "stress": True}, "not on scenes"),
        ({"out": "run/run.json"}, "is a file"),
        ({"detector": "run"}, "is a model for classification"),
    ],
)
def test_invalid_options_are_refused(run_copy, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(**{"model": run_copy} | options)


def test_resized_copies_of_training_images_are_leaks(run, gtsrb, tmp_path):
    for path in gtsrb.glob("GTSRB/Final_Training/Images/00014/*_00000.ppm"):
        write_file(tmp_path / f"data/14/{path.stem}.png", Image.open(path).resize((64, 64)))
    write_file(tmp_path / "data/13/new.png", draw_photo(13, seed=99))
    result = evaluate(run, folder="data", out="out")
    rows = read_predictions(tmp_path / "out")
    clean = [row["class_id"] == row["label_id"] for row in rows if row["leaked"] == "False"]
    # The third track is in the validation split.
    assert (result.metrics["count"], result.metrics["leaked_count"], len(clean)) == (4, 2, 2)
    assert result.metrics["without_leaks"]["accuracy"] == np.mean(clean)
    expected = f"2 of the 4 scored images. Without them, accuracy is {np.mean(clean):.2%} on 2"
    assert expected in result.report.read_text()


def test_fingerprints_of_a_format_1_model_are_recovered_or_unknown(tmp_path):
    model = STORED / "format-1/lenet/finished/model.safetensors"  # Its source is "signs".
    shutil.copytree(STORED / "signs/train", tmp_path / "scored")

    def count_leaks(directory):
        return evaluate(model, folder=directory, out=f"{directory}-out", report=False).metrics[
            "leaked_count"
        ]

    assert count_leaks("scored") is None
    shutil.copytree(STORED / "signs", tmp_path / "moved")
    assert count_leaks("moved") == 18
    (tmp_path / "moved").rename(tmp_path / "signs")
    assert count_leaks("scored") == 18
    (tmp_path / "signs/train/stop/0.png").unlink()
    assert count_leaks("scored") is None


def test_a_result_replaces_only_one_for_the_same_model_and_data(run_copy, tmp_path):
    for source in ("a/photos", "b/photos"):
        write_class_directories(tmp_path / source, {"14": 14}, 1)

    def get_directory_name(source):
        return evaluate(run_copy, folder=source, report=False).output_directory.name

    # The first release left no record of its files.
    old_result = write_file(run_copy / "eval-photos/metrics.json", "{}")
    names = list(map(get_directory_name, ["a/photos", "b/photos", "a/photos"]))
    assert names == ["eval-photos-2", "eval-photos-3", "eval-photos-2"]
    path = run_copy / run_directory.MODEL_FILE
    weights = {name: 2 * array for name, array in model_file.read_model(path).weights.items()}
    rewrite_model(path, path, weights=weights)
    before = read_files(run_copy)
    assert get_directory_name("a/photos") == "eval-photos-4"
    for name, message in [("eval-photos", "no record"), ("eval-photos-2", "another input")]:
        with pytest.raises(UserError, match=message):
            evaluate(run_copy, folder="a/photos", out=run_copy / name)
    assert before.items() <= read_files(run_copy).items() and old_result.read_text() == "{}"


def test_scenes_show_errors_and_leaks(tmp_path):
    write_file(tmp_path / "data/00001.png", draw_scene((300, 200), {}))
    scene = draw_scene((300, 200), {(40, 50, 99, 109): 35, (200, 50, 259, 109): 14})
    leaked_path = write_file(tmp_path / "data/00601.png", draw_scene((300, 200), {}, seed=1))
    write_file(tmp_path / "data/00600.png", scene)
    write_file(tmp_path / "data/gt.txt", "00600.ppm;40;50;99;109;35\n00601.ppm;10;150;40;180;18\n")
    detector = rewrite_model(
        model_file.find_model_file(None, "detection"),
        tmp_path / "detector.safetensors",
        training_fingerprints=leaks.compute_file_fingerprints([leaked_path.read_bytes()]),
    )
    result = evaluate(data="data", detector=detector)
    expected = {"count": 2, "accuracy": 0.5, "misses": 1, "false_alarms": 1, "precision": 0.5}
    assert {key: result.metrics[key] for key in expected} == expected
    assert (result.metrics["leaked_count"], result.metrics["without_leaks"]["accuracy"]) == (1, 1)
    page = result.report.read_text()
    assert "<h2>False negatives" in page and "<h2>False positives" in page
    assert "Without them, AP is 100.00% on 1 scene." in page


def test_numbered_classes_keep_their_ids_when_a_table_names_them(tmp_path):
    source = write_class_directories(tmp_path / "data", {"1": 14, "2": 35, "3": 13})
    write_file(source / "names.csv", "ClassId,SignName\n1,Halt\n2,Ahead\n3,Yield\n")
    train_and_evaluate(load_small_config(source, train__epochs=1), tmp_path / "run")
    photos = write_class_directories(tmp_path / "photos", {"1": 14, "2": 35}, 1)
    result = evaluate(tmp_path / "run", folder=str(photos), report=False)
    assert result.labels == ["Halt", "Ahead"]
    assert {row["name"]: row["class_id"] for row in result.metrics["classes"]} == {
        "Halt": 1,
        "Ahead": 2,
        "Yield": 3,
    }
