import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, draw_photo, draw_scene, write_file
from PIL import Image

import tsr_jax
from tsr_jax import UserError, images
from tsr_jax.cli import export as export_command
from tsr_jax.data import drawing
from tsr_jax.inference import export
from tsr_jax.inference.classifier import Classifier
from tsr_jax.models import network

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class StockNetwork(nnx.Module):
    def __init__(self, class_count, image_size, *, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), strides=2, rngs=rngs)
        self.batch_norm = nnx.BatchNorm(8, rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
        self.group_norm = nnx.GroupNorm(8, num_groups=2, rngs=rngs)
        self.layer_norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.upsample = nnx.ConvTranspose(8, 8, (2, 2), strides=(2, 2), rngs=rngs)
        self.head = nnx.Linear(8, class_count, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.batch_norm(self.stem(images / 255)))
        x = nnx.max_pool(self.group_norm(self.depthwise(x)), (3, 3), (2, 2), "SAME")
        x = nnx.avg_pool(nnx.gelu(self.upsample(x)), (4, 4), (4, 4))
        x = self.layer_norm(x.reshape(x.shape[0], -1, 8))
        return 5 * self.head(self.dropout(x + self.attention(x)).mean(axis=1))


def export_model(classifier, path, origin="model"):
    with jax.numpy_rank_promotion("allow"):
        export.export_classifier(classifier, path, origin)
    return path


@pytest.fixture(scope="module")
def shipped_export(tmp_path_factory):
    return export_model(tsr_jax.load().classifier, tmp_path_factory.mktemp("onnx") / "signs.onnx")


def open_checked_session(path, classifier):
    """Also checks the metadata, and the operators that edge runtimes lack."""
    graph, session = onnx.load(path).graph, onnxruntime.InferenceSession(path)
    first_nodes = [node for node in graph.node if graph.input[0].name in node.input]
    assert {node.op_type for node in first_nodes} == {"Cast"}
    assert not {node.op_type for node in graph.node} & {"Einsum", "Loop", "If", "NonZero"}
    metadata = session.get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == classifier.classes
    assert json.loads(metadata["class_codes"])[14] == "206"
    return session


def assert_matches_jax(path, classifier):
    session = open_checked_session(path, classifier)
    calibration, size = classifier.model.calibration, classifier.image_size
    for count in (1, 7):
        pixels = np.stack([images.load_resized(draw_photo(label), size) for label in range(count)])
        probabilities, known = session.run(None, {"images": pixels})
        logits = classifier.predict_logits(pixels)
        expected = calibration.compute_probabilities(logits)
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)
        np.testing.assert_array_equal(known, calibration.is_known(logits))


def test_the_shipped_model_matches_jax(shipped_export):
    assert_matches_jax(shipped_export, tsr_jax.load().classifier)


def test_a_network_of_stock_layers_matches_jax(tmp_path):
    template = tsr_jax.load("gtsrb").classifier.model
    config = template.config | {"model": {"name": f"{__name__}.StockNetwork"}}
    module = StockNetwork(43, 64, rngs=nnx.Rngs(0))
    weights = network.flatten_state(nnx.state(module, network.IS_WEIGHT))
    classifier = Classifier(dataclasses.replace(template, config=config, weights=weights))
    assert_matches_jax(export_model(classifier, tmp_path / "model.onnx"), classifier)


def test_only_an_earlier_export_of_the_same_model_is_replaced(run, tmp_path):
    classifier = tsr_jax.load(run).classifier
    for _ in range(2):
        path = export_model(classifier, tmp_path / "new/model.onnx")
    assert_matches_jax(path, classifier)
    with pytest.raises(UserError, match="another input"):
        export_model(classifier, path, origin="other model")
    user_path = write_file(tmp_path / "user.onnx", "user data")
    with pytest.raises(UserError, match="Cannot overwrite"):
        export_model(classifier, user_path)
    assert user_path.read_text() == "user data"


def test_the_whole_pipeline_matches_jax(tmp_path, monkeypatch):
    monkeypatch.setattr("tsr_jax.runtime.configure_process", lambda: None)
    path, model = tmp_path / "pipeline.onnx", tsr_jax.load()
    with jax.numpy_rank_promotion("allow"):  # Two tiles, and two levels.
        export_command.main([f"--out={path}", "--frame_size=301x125", "--max_signs=3"])
    session = open_checked_session(path, model.classifier)
    signs = {(5, 5, 104, 104): 14, (140, 20, 179, 59): 17, (270, 94, 299, 123): 13}
    signs[200, 70, 239, 109] = 35
    for count in range(5):
        image = draw_scene((301, 125), dict(list(signs.items())[:count]))
        *columns, truncated = session.run(None, {"frame": np.asarray(image)})
        expected = model.detect(image)[0].signs
        assert len(expected) == count and truncated.tolist() == [count > 3]
        if count <= 3:
            rows = [(*s.box, s.class_id, s.confidence, s.objectness, s.known) for s in expected]
            rows += [(0, 0, 0, 0, -1, 0, 0, False)] * (3 - count)
            np.testing.assert_allclose(np.column_stack(columns), rows, atol=2e-3)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--frame_size=720p", "WIDTHxHEIGHT"),
        ("--frame_size=0x720", "at least 16"),
        ("--frame_size=12800x7200", "at most 33,177,600"),
        ("--detector=run", "needs --frame_size"),
        ("--max_signs=0", "max_signs"),
    ],
)
def test_invalid_flags_are_refused(flag, message):
    with pytest.raises(UserError, match=message):
        export_command.main(["--out=unused.onnx", flag])


def test_the_documented_example_matches_predict(shipped_export, monkeypatch):
    monkeypatch.chdir(shipped_export.parent)
    write_file(shipped_export.with_name("stop.jpg"), draw_photo(14))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    exec(blocks[0], example := {})
    photo, transparent, exif = draw_photo(38), drawing.sign(12), Image.Exif()
    gray, exif[0x0112] = np.asarray(photo.convert("L")), 6
    variants = {
        "rgba.png": transparent,
        "palette.png": transparent.quantize(),
        "gray-alpha.png": transparent.convert("LA"),
        "16-bit.png": Image.fromarray(gray.astype("u2") * 257),
        "16-bit.pgm": Image.fromarray(gray.astype("u2") * 257),
        "32-bit.tif": Image.fromarray(gray.astype("i4")),
        "float.tif": Image.fromarray(gray.astype("f4") / 255),
        "large.jpg": photo.resize((1200, 900)),
    }
    for name, image in variants.items():
        image.save(name)
    photo.rotate(90, expand=True).save("rotated.jpg", exif=exif)
    for name in [*variants, "rotated.jpg"]:
        expected = images.load_resized(name, example["size"])
        np.testing.assert_array_equal(example["load_pixels"](name), expected)
