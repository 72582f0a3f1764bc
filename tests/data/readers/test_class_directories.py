import pytest
from source_helpers import read_labels, read_manifest, write_source

from tsr_jax import UserError
from tsr_jax.data import manifest


@pytest.mark.parametrize(
    "expected",
    [
        {"only": "train:only"},
        {"Train crossing": "train:Train crossing"},
        {"stop": "train:stop", "train crossing": "train:train crossing"},
        {"stop": "train:stop", "train": "train:train"},
        {"stop/monday": "train:stop", "TrainCrossing/monday": "train:TrainCrossing"},
        {"top/Train/07": "train:7", "top/Train/8": "train:8", "top/val/7": "validation:7"},
        {"train/a": "train:a", "train/test track": "train:test track", "test/a": "test:a"},
        {"train/a/monday": "train:a", "train/train crossing/monday": "train:train crossing"},
        {"all/a/monday": "train:a", "all/a/friday": "train:a", "all/b/monday": "train:b"},
        {"train/images/a": "train:a", "train/images/b": "train:b", "test": None},
        {"train/a": "train:a", "train/b": "train:b", "test/test": None},
        {"TrainData/a": "train:a", "TrainData/b": "train:b", "TestData/a": "test:a"},
        {"trainingset/a": "train:a", "dev/a": "validation:a", "testimages/a": "test:a"},
        {"seg_train/seg_train/a": "train:a", "SignsTest/a": "test:a"},
        {"a/train": "train:a", "a/test": "test:a", "b/train": "train:b", "b/test": "test:b"},
        {"a": "train:a", "b": "train:b", "test/a": "test:a"},
        {"a": "train:a", "b": "train:b", "test": None, "no_label": None, "images": None},
        {"train/a": "train:a", "train/Unlabeled": None, "other/a": None},
    ],
)
def test_directories_give_splits_and_classes(tmp_path, expected):
    write_source(tmp_path, ["preview.png", *(f"{directory}/0.png" for directory in expected)])
    labels, notes = read_labels(tmp_path), "\n".join(read_manifest(tmp_path).notes)
    assert {directory: labels.get(f"{directory}/0.png") for directory in expected} == expected
    assert all(f"{name}/0.png" in notes for name, label in expected.items() if not label)
    assert "preview.png" in notes


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["Train", "Test"], "no labelled images"),
        (["tsrd-train", "TSRD-Test"], "no labelled images"),
        (["train/train", "test/test"], "no labelled images"),
        (["x/train/images", "x/valid/images"], "no labelled images"),
        (["images"], "no labelled images"),
        (["day/a", "day/b", "night/a", "night/b"], "day, night would be classes.* a, b"),
        (["a", "b", "backup/a"], "backup would be classes"),
    ],
)
def test_ambiguous_directories_are_an_error(tmp_path, directories, message):
    write_source(tmp_path, [f"{directory}/0.png" for directory in directories])
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path)


def test_file_names_give_groups(tmp_path):
    expected_groups = {
        "a/00003_00001.png": "a/00003",
        "a/00003_00002_png.rf.0f.jpg": "a/00003",
        "a/IMG_1_jpg.rf.0a1b.jpg": manifest.COPY_GROUP_PREFIX + "img_1_jpg",
        "a/IMG_1_jpg.rf.2c3d.jpg": manifest.COPY_GROUP_PREFIX + "img_1_jpg",
        "b/00007_00003_00001.png": "b/00003",
        "b/1.png": "",
    }
    records = read_manifest(write_source(tmp_path, expected_groups)).records
    assert {record.name: record.group for record in records} == expected_groups
