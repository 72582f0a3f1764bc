"""Every form of GTSRB gives the same examples, and other data in those forms is not GTSRB."""

import functools
import json
import pickle
import shutil

import helpers
import numpy as np
import pyarrow.parquet
import pytest
from helpers import write_file, write_zip
from PIL import Image
from source_helpers import read_classes, read_labels, read_manifest, write_source

from tsr_jax import UserError, images, signs


def write_official_zips(samples, root):
    return helpers.write_official_zips(helpers.write_official(samples, root / "a"), root / "b")


def write_torchvision(samples, root):
    helpers.write_official(samples, root / "gtsrb", training="GTSRB/Training")
    write_zip(root / "gtsrb", root / "gtsrb/GTSRB-Training_fixed.zip", "GTSRB/Training/**/*")
    return root


def write_kaggle_in_both_cases(samples, root):
    helpers.write_kaggle(samples, root)
    shutil.copytree(root / "Train", root / "train", dirs_exist_ok=True)
    write_file(root / "Train/.~lock.x.csv#", "lock")
    return root


def write_kaggle_in_lower_case(samples, root):
    (helpers.write_kaggle(samples, root) / "Train").rename(root / "train")
    return root


def write_kaggle_without_tables(samples, root):
    (helpers.write_kaggle(samples, root) / "Train.csv").unlink()
    shutil.rmtree(root / "Meta")
    return root


def write_zipped(write_form, samples, root):
    return write_zip(write_form(samples, root / "loose"), root / "archive.zip", prefix="deeper/")


write_old_pickles = functools.partial(helpers.write_pickles, with_validation=False, protocol=2)
write_new_pickles = functools.partial(helpers.write_pickles, with_validation=True, protocol=5)
FORMS_WITH_TRACKS = {
    "official zips": write_official_zips,
    "torchvision": write_torchvision,
    "kaggle": helpers.write_kaggle,
    "kaggle zip": functools.partial(write_zipped, helpers.write_kaggle),
    "kaggle in both cases": write_kaggle_in_both_cases,
    "kaggle in lower case": write_kaggle_in_lower_case,
    "kaggle without Train.csv and Meta": write_kaggle_without_tables,
}
FORMS = FORMS_WITH_TRACKS | {
    "old pickles": write_old_pickles,
    "new pickles": write_new_pickles,
    "zipped pickles": functools.partial(write_zipped, write_new_pickles),
    "parquet": helpers.write_parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_form_gives_the_same_examples(form, samples, tmp_path):
    source = FORMS[form](samples, tmp_path)
    assert read_classes(source) == signs.NAMES
    examples = [
        (record.split == "test", record.label, record.group, images.read(record.read()).tobytes())
        for record in read_manifest(source).records
        if record.split != "pictogram"
    ]
    expected_examples = [
        (is_test, str(sample.label), group, sample.image.tobytes())
        for sample in samples
        for is_test in [sample.split == "test"]
        for group in [
            f"{sample.label}/{sample.track:05}" * (form in FORMS_WITH_TRACKS and not is_test)
        ]
    ]
    assert sorted(examples) == sorted(expected_examples)


@pytest.mark.parametrize(
    "write_form", [helpers.write_official, write_old_pickles, helpers.write_parquet]
)
def test_other_signs_with_43_numbers_are_not_gtsrb(write_form, samples, tmp_path):
    write_form([sample._replace(label=42 - sample.label) for sample in samples], tmp_path)
    assert read_classes(tmp_path) == tuple(map(str, range(43)))
    assert "keep their numbers" in "".join(read_manifest(tmp_path).notes)


def test_gtsrb_layout_with_fewer_classes_is_not_gtsrb(samples, tmp_path):
    helpers.write_official([sample for sample in samples if sample.label < 12], tmp_path)
    assert read_classes(tmp_path) == tuple(map(str, range(12)))


def write_named_parquet(path, encoded_images, labels, names):
    features = {"img": {"_type": "Image"}, "labels": {"names": names, "_type": "ClassLabel"}}
    table = pyarrow.table({"img": [{"bytes": image} for image in encoded_images], "labels": labels})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)


@pytest.mark.parametrize(
    ("names", "expected_labels"),
    [
        (sorted(map(str, range(43))), sorted(map(str, range(43)))),
        (sorted(signs.NAMES), sorted(signs.NAMES)),
        ([f"{name} sign" for name in signs.NAMES], list(map(str, range(43)))),
    ],
)
def test_parquet_labels_are_read_by_name(names, expected_labels, tmp_path):
    write_named_parquet(tmp_path / "train.parquet", [b""] * 43, list(range(43)), names)
    write_named_parquet(tmp_path / "test.parquet", [b""], [-1], names)
    source_manifest = read_manifest(tmp_path)
    assert [record.label for record in source_manifest.records] == expected_labels
    assert "test.parquet" in source_manifest.notes[0]


def test_container_beside_a_label_table_is_an_error(tmp_path):
    write_named_parquet(tmp_path / "train.parquet", [b""], [0], ["a"])
    assert read_labels(write_source(tmp_path, ["1.png"])) == {"train.parquet#0000000": "train:a"}
    write_file(tmp_path / "labels.csv", "file,label\n1.png,a")
    with pytest.raises(UserError, match="train.parquet and those in labels.csv"):
        read_manifest(tmp_path)


def test_pickle_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    for index, features in enumerate([Payload(), np.array([Payload()], object)]):
        path = write_file(tmp_path / f"{index}/train.p", pickle.dumps({"features": features}))
        with pytest.raises(UserError, match="train.p is not a pickle of the NumPy arrays"):
            read_manifest(path.parent)
    assert not (tmp_path / "executed").exists()


def test_backgrounds_avoid_signs_and_test_scenes(tmp_path):
    scene = Image.new("RGB", (320, 240), "blue")
    scene.paste("red", (100, 60, 201, 161))
    for number in range(3):
        write_file(tmp_path / f"{number:05}.png", scene)
    write_file(tmp_path / "00600.png", Image.new("RGB", scene.size, "red"))
    write_file(tmp_path / "gt.txt", "".join(f"{n:05}.ppm;100;60;200;160;14\n" for n in range(3)))
    records = read_manifest(tmp_path).records
    assert {record.label for record in records} == {"-1"}
    assert all((np.asarray(images.read(record.read())) == (0, 0, 255)).all() for record in records)
