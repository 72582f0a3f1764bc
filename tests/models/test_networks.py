import sys

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import load_config, write_file
from scipy import ndimage

from tsr_jax import UserError, runtime
from tsr_jax.models import filters, network, registry, summary


def describe_layers(name):
    config = load_config(name)
    return summary.describe_layers(config.model, 43, config.input.size)


def test_lenet_is_the_published_network():
    assert [(row["output"], row["parameters"]) for row in describe_layers("lenet")] == [
        ([28, 28, 6], 456),
        ([10, 10, 16], 2416),
        ([120], 48120),
        ([84], 10164),
        ([43], 3655),
    ]
    layer = registry.create_model({"name": "lenet.LeNet"}, 43, 32, nnx.Rngs(0)).dense1
    assert abs(layer.kernel[...]).max() <= 0.2 and not layer.bias[...].any()
    assert layer.kernel[...].std() == pytest.approx(0.088, abs=0.002)


@pytest.mark.parametrize(
    ("name", "widths", "sizes", "parameter_count"),
    [
        ("cnn", [32, 64, 128], [50, 25, 12], 1_284_651),
        ("fast", [24, 24, 48, 48, 64, 64], [16, 16, 16, 8, 8, 4], 114_987),
        ("best", [24, 24, 48, 48, 96, 96, 128, 128], [32, 32, 32, 16, 16, 8, 8, 4], 444_587),
    ],
)
def test_shapes_and_parameter_counts(name, widths, sizes, parameter_count):
    rows = describe_layers(name)
    expected = [[size, size, width] for size, width in zip(sizes, widths, strict=True)]
    assert [row["output"] for row in rows if row["kind"] == "Conv"] == expected
    assert sum(row["parameters"] for row in rows) == parameter_count


@pytest.mark.parametrize("name", ["lenet", "cnn", "fast"])
def test_cpu_accelerator_and_stock_operations_agree(name, monkeypatch):
    config, rng = load_config(name), np.random.default_rng(0)
    model = registry.create_abstract_model(config.model, 5, config.input.size)
    model.eval()
    graph, shapes, rng_shapes = nnx.split(model, network.IS_WEIGHT, ...)
    weights = {
        key: rng.normal(key.endswith(("var", "scale")), 0.05, leaf.shape).astype("f4")
        for key, leaf in network.flatten_state(shapes).items()
    }
    model = nnx.merge(graph, network.unflatten_state(shapes, weights), rng_shapes)
    images = rng.integers(0, 256, (9, config.input.stored, config.input.stored, 3), np.uint8)

    def compute_logits():
        return jax.jit(lambda x: network.compute_logits(model, x, config.input))(images)

    with runtime.use_stock_ops():
        expected = compute_logits()
    assert expected.shape == (9, 5) and not np.allclose(expected[0], expected[1], atol=1e-6)
    np.testing.assert_allclose(compute_logits(), expected, atol=1e-4 * abs(expected).max())
    monkeypatch.setattr(runtime, "is_accelerator", lambda: True)
    np.testing.assert_allclose(compute_logits(), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("name", ["", "lenet", "os.system", "layers.jnp", "flax.nnx.Rngs"])
def test_only_modules_can_be_named(name):
    with pytest.raises(UserError, match="no network|Cannot import"):
        registry.find_network_class(name, allow_import=True)


def test_only_a_config_causes_an_import(tmp_path, monkeypatch):
    write_file(tmp_path / "unimported.py", "from user_code import LinearNet")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="--import=unimported"):
        registry.find_network_class("unimported.LinearNet")
    assert "unimported" not in sys.modules
    network_class = registry.find_network_class("unimported.LinearNet", allow_import=True)
    assert registry.find_network_class("unimported.LinearNet") is network_class


def test_mismatched_weights_are_named():
    with pytest.raises(UserError, match=r"a has shape \(3,\), expected \(2,\)"):
        network.unflatten_state({"a": np.zeros(2)}, {"a": np.zeros(3)})


def test_contrast_normalization_mostly_removes_exposure():
    images = np.random.default_rng(0).uniform(100, 250, (2, 16, 16, 3)).astype("f4")
    normalize = jax.jit(filters.normalize_contrast)
    np.testing.assert_allclose(normalize(images / 3), normalize(images), atol=0.05)


def test_inference_averages_the_zooms():
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)

    def compute_logits(*zooms):
        return network.compute_logits(lambda x: x[:, 0, 0], images, {"size": 8, "zooms": zooms})

    expected = (compute_logits(0.5) + compute_logits(1)) / 2
    np.testing.assert_allclose(compute_logits(0.5, 1), expected, rtol=1e-5)


@pytest.mark.parametrize(("size", "zoom"), [(8, 0.5), (16, 0.7), (24, 1), (5, 1), (16, 1.3)])
def test_center_crops_are_bilinear_and_repeat_the_edge(size, zoom):
    images = np.random.default_rng(0).uniform(0, 255, (2, 16, 16, 3)).astype("f4")
    points = ((np.arange(size) + 0.5) / size - 0.5) * zoom * 16 + 7.5
    grid = np.meshgrid(range(2), points, points, range(3), indexing="ij")
    expected = ndimage.map_coordinates(images, grid, order=1, mode="nearest")
    np.testing.assert_allclose(filters.crop_center(images, size, zoom), expected, atol=1e-3)
