"""The public data API: load_dataset and the TFDS builder."""

import logging
import pickle

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import create_data_config, write_class_directories, write_file
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils

from tsr_jax import UserError, signs
from tsr_jax.data.training_set import open_training_set
from tsr_jax.datasets import load_dataset


def load_tfds(source, split, builder_options=(), **options):
    builder_kwargs = {"source": source, **dict(builder_options)}
    return tfds.load("traffic_signs", split=split, builder_kwargs=builder_kwargs, **options)


def sort_examples(examples):
    return sorted((int(label), np.asarray(image).tobytes()) for image, label in examples)


def test_load_dataset_gives_the_splits_of_training(gtsrb):
    training_set = open_training_set(create_data_config(gtsrb, fold=1), 24)
    for split in ("train", "validation"):
        data, examples = load_dataset(gtsrb, split, 24, fold=1), getattr(training_set, split)
        expected = examples.load_batch(examples.indices)
        assert (data.images == expected["image"]).all() and (data.labels == expected["label"]).all()
    data = load_dataset(gtsrb, split="test", image_size=48)
    assert (data.images.shape, data.images.dtype) == ((86, 48, 48, 3), np.uint8)
    assert data.classes == signs.NAMES and (gtsrb / data.files[0]).exists()


def test_load_dataset_leaves_logging_unconfigured(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    assert len(load_dataset(write_class_directories(tmp_path, {"a": 1, "b": 2}))) == 4
    assert logging.root.handlers == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "train, validation, test"),
        ({"split": "validation", "validation": 0}, "no images"),
        ({"image_size": 0}, "from 16 to 4096"),
    ],
)
def test_invalid_arguments_are_named(gtsrb, options, message):
    with pytest.raises(UserError, match=message):
        load_dataset(gtsrb, **options)


def test_tfds_serves_several_sources_and_their_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setattr(gcs_utils, "exists", lambda path: pytest.fail(f"Requested {path}."))
    first = write_class_directories(tmp_path / "first", {"a": 1, "b": 2, "-1": 3})
    second = write_class_directories(tmp_path / "second", {"止まれ": 14, "yield": 13})

    def assert_equal_to_arrays(source, split, **options):
        dataset, info = load_tfds(source, split, as_supervised=True, with_info=True, **options)
        expected = load_dataset(source, split)
        assert tuple(info.features["label"].names) == expected.classes
        assert info.splits[split].num_examples == len(expected)
        assert sort_examples(dataset) == sort_examples(
            zip(expected.images, expected.labels, strict=True)
        )

    for source, split in (first, "train"), (second, "train"), (first, "validation"):
        assert_equal_to_arrays(source, split)
    for color in ("red", "blue"):
        write_file(first / "a/0.png", Image.new("RGB", (40, 40), color))
        assert_equal_to_arrays(first, "train", data_dir=tmp_path / "tfds")
        assert_equal_to_arrays(first, "validation")
    assert gcs_utils._is_gcs_disabled is False and not capsys.readouterr().out


def test_tfds_slicing_batching_and_random_access(gtsrb):
    batch = next(iter(load_tfds(gtsrb, "train[:50%]", {"image_size": 20}, batch_size=500)))
    assert batch["image"].shape == (86, 20, 20, 3) and batch["image"].numpy().dtype == np.uint8
    assert len(set(batch["label"].numpy())) > 30  # The records are shuffled.
    builder = tfds.builder("traffic_signs", source=gtsrb, file_format="array_record")
    unpickled_builder = pickle.loads(pickle.dumps(builder))
    for each in builder, unpickled_builder:
        each.download_and_prepare()
        assert each.as_data_source("test")[0]["image"].shape == (48, 48, 3)
