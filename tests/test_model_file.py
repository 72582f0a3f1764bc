import dataclasses

import numpy as np
import pytest
from helpers import ROOT, write_file

from tsr_jax import UserError, migrations, model_file, signs

PATH = ROOT / "tests/stored/run-1/model.safetensors"


def test_scalars_strided_arrays_and_fingerprints_round_trip(tmp_path):
    weights = {"scale": np.array(2, "f4"), "head.kernel": np.arange(6, dtype="f4").reshape(2, 3).T}
    fingerprints = np.arange(128, dtype=np.uint8).reshape(2, 64)
    model = model_file.read_model(PATH)
    model = dataclasses.replace(model, weights=weights, training_fingerprints=fingerprints)
    model_file.write_model(tmp_path / "model", model)
    restored = model_file.read_model(tmp_path / "model")
    np.testing.assert_equal(restored.weights, weights)
    np.testing.assert_equal(restored.training_fingerprints, fingerprints)
    assert restored.weights["scale"].shape == () and restored.calibration == model.calibration


@pytest.mark.parametrize("offset", [3, 200, 2000, -1, None])
def test_a_damaged_file_is_rejected(tmp_path, offset):
    content = bytearray(PATH.read_bytes())
    if offset is None:
        del content[-100:]
    else:
        content[offset] ^= 1
    with pytest.raises(UserError, match="damaged"):
        model_file.read_model(write_file(tmp_path / "model", bytes(content)))


def test_a_shipped_name_yields_to_a_run_of_that_name_and_not_to_a_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "gtsrb/Train.csv", "")
    assert model_file.find_model_file("gtsrb") == model_file.SHIPPED["gtsrb"]
    stored = write_file(tmp_path / "gtsrb/model.safetensors", PATH.read_bytes())
    assert model_file.find_model_file("gtsrb").resolve() == stored


def test_the_default_model_has_the_whole_catalogue_with_gtsrbs_ids():
    germany, gtsrb = (model_file.read_model(model_file.find_model_file(n)) for n in (None, "gtsrb"))
    assert germany.classes == tuple(entry.name for entry in signs.CATALOGUE)
    assert germany.classes[:43] == gtsrb.classes and germany.class_ids == list(range(206))
    assert germany.class_codes[:43] == gtsrb.class_codes and len(set(germany.class_codes)) == 206
    assert sum(array.size for array in germany.weights.values()) <= 1_500_000


def test_a_newer_format_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FORMAT", migrations.FORMAT + 1)
        model_file.write_model(tmp_path / "model", model_file.read_model(PATH))
    with pytest.raises(UserError, match="newer tsr_jax"):
        model_file.read_model(tmp_path / "model")
