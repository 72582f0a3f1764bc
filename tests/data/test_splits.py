"""The validation split."""

import shutil

import numpy as np
import pytest
from helpers import create_data_config, draw_photo, open_data, write_class_directories, write_file
from PIL import Image

from tsr_jax.data import splits


def split_source(source, description=None, **settings):
    """Returns the split, and the file names in its training and validation splits."""
    dataset = open_data(source)
    split = splits.split_dataset(dataset, create_data_config(source, **settings), description)
    return split, *({dataset.files[i] for i in each} for each in (split.train, split.validation))


def write_resized_copy(path, copy_path):
    write_file(copy_path, Image.open(path).resize((120, 120)))


@pytest.mark.parametrize("seed", range(30))
def test_no_group_is_divided_and_no_class_is_emptied(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 6, rng.integers(1, 120))
    groups = (rng.integers(1, 20, len(labels)) + labels * 100 * (seed % 2)).astype(np.uint64)
    is_held_out = splits.hold_out_groups(labels, groups, rng.uniform(0.05, 0.95), seed)
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert set(labels[~is_held_out]) == set(labels)


def test_the_fraction_is_rounded_up_and_folds_are_disjoint():
    labels = np.repeat([0, 1, 2], [7, 30, 31])
    groups = np.arange(len(labels), dtype=np.uint64)
    fold_0, fold_1 = (splits.hold_out_groups(labels, groups, 0.1, fold) for fold in (0, 1))
    assert np.bincount(labels[fold_0]).tolist() == [1, 3, 4]
    assert fold_1.sum() == 8 and not (fold_0 & fold_1).any()


def test_a_small_class_keeps_keep_count_groups():
    labels = np.repeat([0, 1, 2], [10, 12, 40])
    is_held_out = splits.hold_out_groups(labels, np.arange(62, dtype=np.uint64), 0.5, 0, 10)
    assert np.bincount(labels[is_held_out]).tolist() == [0, 2, 20]


def test_tracks_are_undivided_and_the_frame_split_reports_its_leak(gtsrb):
    dataset = open_data(gtsrb)
    by_track, by_frame = (split_source(gtsrb, split=key)[0] for key in ("track", "frame"))
    assert [len(by_track.train), len(by_track.validation), len(by_track.test)] == [172, 86, 86]
    assert not set(dataset.groups[by_track.train]) & set(dataset.groups[by_track.validation])
    assert set(dataset.groups[by_frame.train]) & set(dataset.groups[by_frame.validation])
    assert "leak" in splits.describe_splits(dataset, by_frame, 0)["summary"]
    assert "leak" not in splits.describe_splits(dataset, by_track, 0)["summary"]
    assert split_source(gtsrb)[1:] == split_source(gtsrb, {"split_version": 1})[1:]


def test_resized_and_roboflow_copies_share_a_split(tmp_path):
    for label in (1, 2):
        for index in range(4):
            stem = f"{label}/photo{label}{index}_png"
            path = write_file(tmp_path / f"{stem}.rf.{'a' * 32}.png", draw_photo(label, index))
            write_file(tmp_path / f"{stem}.rf.{'b' * 32}.png", Image.open(path).rotate(90))
            write_resized_copy(path, tmp_path / f"{stem} copy.jpg")
    for fold in range(4):
        split, train, validation = split_source(tmp_path, fold=fold)
        assert len(validation) == 6 and "may leak" in split.method
        assert not {name[:9] for name in train} & {name[:9] for name in validation}
    assert len(split_source(tmp_path, {"split_version": 1})[2]) == 4


def test_the_source_validation_split_loses_relatives_of_training_images(tmp_path, caplog):
    write_class_directories(tmp_path, {"a": 1, "b": 2}, 4)
    write_resized_copy(tmp_path / "a/0.png", tmp_path / "a/copy.jpg")
    rows = ["a/0.png,a,train,g0", "b/0.png,b,train,g1", "b/1.png,b,validation,g1"]
    rows += ["a/copy.jpg,a,validation,g2", "a/1.png,a,validation,g2", "a/2.png,a,validation,g3"]
    write_file(tmp_path / "labels.csv", "\n".join(["file,label,split,group", *rows]))
    split, train, validation = split_source(tmp_path)
    assert (len(train), validation, split.method) == (5, {"a/2.png"}, "the data's own")
    assert "3 images" in caplog.text
    assert len(split_source(tmp_path, {"split_version": 1})[2]) == 4


def test_a_validation_split_that_copies_training_is_replaced(tmp_path):
    shutil.copytree(write_class_directories(tmp_path / "train", {"a": 1, "b": 2}), tmp_path / "val")
    _, train, validation = split_source(tmp_path)
    assert (len(train), len(validation)) == (8, 4)
    assert not {name[-7:] for name in train} & {name[-7:] for name in validation}


def test_test_images_do_not_change_the_split(tmp_path):
    write_class_directories(tmp_path, {"train/a": 1, "train/b": 2, "test/a": 1}, 5)
    expected = split_source(tmp_path)[1:]
    shutil.copytree(tmp_path / "train", tmp_path / "test", dirs_exist_ok=True)
    assert split_source(tmp_path)[1:] == expected


def test_without_validation_the_source_validation_split_is_trained_on(tmp_path):
    write_class_directories(tmp_path, {"train/a": 1, "train/b": 2, "val/a": 1, "test/a": 1})
    split = split_source(tmp_path, validation=0)[0]
    assert [len(split.train), len(split.validation), len(split.test)] == [9, 0, 3]
