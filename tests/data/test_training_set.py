"""Extra sources, and the data of format-1 runs."""

import json
import shutil

import numpy as np
import pytest
from helpers import (
    ROOT,
    create_data_config,
    draw_photo,
    load_config,
    open_data,
    write_class_directories,
    write_file,
)
from PIL import Image

from tsr_jax import signs
from tsr_jax.data import leaks
from tsr_jax.data.scene_set import open_scene_set
from tsr_jax.data.training_set import open_training_set

STORED = ROOT / "tests/stored"


def open_with_extra(source, *extras, description=None, **settings):
    data_config = create_data_config(source, extra=",".join(map(str, extras)), **settings)
    return open_training_set(data_config, 32, description)


def load_split(examples):
    return examples.load_batch(examples.indices)


def test_extra_sources_add_classes_and_outliers(gtsrb, tmp_path):
    write_class_directories(tmp_path, {"Parking": 35, "stop": 14, "1": 1, "-1": 15})
    data = open_with_extra(gtsrb, tmp_path)
    assert data.classes == (*signs.NAMES, "Parking")
    assert [data.description["class_sizes"][label] for label in (0, 1, 14, 43)] == [4, 7, 7, 3]
    train, validation = load_split(data.train), load_split(data.validation)
    assert [(split["label"] == -1).sum() for split in (train, validation)] == [2, 1]
    extra = open_data(tmp_path)
    is_parking = extra.labels == extra.classes.index("Parking")
    assert (train["image"][train["label"] == 43] == extra.load_images(32)[is_parking]).all()
    assert (data.fingerprints[train["label"] == 43] == extra.fingerprints[is_parking]).all()


def test_numbered_extra_classes_match_the_numbers_of_the_main_source(tmp_path):
    main = write_class_directories(tmp_path / "main", {"1": 1, "2": 2})
    extra = write_class_directories(tmp_path / "extra", {"0": 14, "1": 1}, 1)
    data = open_with_extra(main, extra, validation=0)
    assert (data.classes, data.description["class_sizes"]) == (("1", "2", "0"), [4, 3, 1])


def test_extra_sources_lose_relatives_of_validation_images(tmp_path, caplog):
    main = write_class_directories(tmp_path / "main", {"train/a": 1, "train/b": 2, "val/a": 1})
    first, second = tmp_path / "first", tmp_path / "second"
    write_file(first / "a/00000_00000.jpg", Image.open(main / "val/a/0.png").resize((99, 99)))
    write_file(first / "a/00000_00001.png", draw_photo(1, 1))
    write_file(second / "a/00007_00000.png", draw_photo(1, 1))
    write_file(second / "a/00000_00000.png", draw_photo(1, 2))
    data = open_with_extra(main, first, second)
    assert data.description["summary"].endswith("plus 0 of first; plus 1 of second")
    assert len(data.validation.indices) == 3 and "3 images" in caplog.text

    format_1 = open_with_extra(main, first, second, description={"classes": ["a", "b"]})
    assert len(format_1.train.indices) == 10 and format_1.description["split_version"] == 1


def test_held_out_outliers_have_no_copy_in_training(tmp_path):
    main = write_class_directories(tmp_path / "main", {"a": 1, "b": 2})
    first = write_class_directories(tmp_path / "first", {"-1": 15}, 45)
    write_file(first / "-1/0 copy.png", (first / "-1/0.png").read_bytes())
    second = shutil.copytree(first, tmp_path / "second")
    for extras in [first], [first, second]:
        data = open_with_extra(main, *extras)
        fingerprints = np.concatenate([open_data(path).fingerprints for path in (main, *extras)])
        assert not leaks.find_leaks(fingerprints[data.validation.indices], data.fingerprints).any()
        assert len(data.train.indices) + len(data.validation.indices) == len(fingerprints)


@pytest.mark.parametrize("network", ["lenet", "detector"])
def test_format_1_runs_get_their_stored_description(network):
    record = json.loads((STORED / f"format-1/{network}/unfinished/run.json").read_text())
    expected = record["data"] | {"split_version": 1}
    data_config = create_data_config(STORED / record["config"]["data"]["source"])
    if network == "detector":
        data = open_scene_set(
            data_config, load_config("detector", input__stored=64).input, expected
        )
    else:
        data = open_training_set(data_config, 32, expected)
    assert {key: data.description[key] for key in expected} == expected
    assert data.fingerprints.shape == (expected["counts"]["train"], leaks.FINGERPRINT_BYTES)


def test_a_format_1_run_keeps_the_class_names_that_it_was_given(tmp_path):
    write_class_directories(tmp_path, {str(label): label for label in range(43)}, 1)
    description = {"classes": list(signs.NAMES), "split_version": 1}
    assert open_with_extra(tmp_path, description=description).classes == signs.NAMES
    assert open_with_extra(tmp_path).classes == tuple(map(str, range(43)))
