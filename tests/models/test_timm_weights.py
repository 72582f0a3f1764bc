import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from helpers import load_config, write_file

from tsr_jax import UserError
from tsr_jax.models import network, registry
from tsr_jax.training import finetuning

TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "models--timm--resnet18.a1_in1k"


def create_weights(class_count, seed):
    model = registry.create_abstract_model({"name": "resnet.ResNet18"}, class_count, 64)
    rng, shapes = np.random.default_rng(seed), network.flatten_state(nnx.state(model))
    return {name: rng.random(leaf.shape, "f4") for name, leaf in shapes.items()}


def test_a_checkpoint_in_timms_layout_gives_all_weights_but_the_head(hub_cache):
    pretrained, state_dict = create_weights(1000, 0), {"bn1.num_batches_tracked": np.array(5)}
    assert (
        sum(a.size for n, a in pretrained.items() if n[-4:] not in ("mean", ".var")) == 11_689_512
    )
    for name, array in pretrained.items():
        layer, _, field = name.rpartition(".")
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        state_dict[f"{layer}.{TORCH_NAMES.get(field, field)}"] = array.copy()
    assert state_dict["layer2.0.downsample.0.weight"].shape == (128, 64, 1, 1)
    write_file(hub_cache / "refs/main", "0" * 40)
    write_file(
        hub_cache / f"snapshots/{'0' * 40}/model.safetensors", safetensors.numpy.save(state_dict)
    )

    initial = create_weights(2, 1)
    weights = finetuning.get_initial_weights(load_config("resnet18"), None, initial, ("a", "b"))
    np.testing.assert_equal(weights, pretrained | {n: initial[n] for n in ("fc.kernel", "fc.bias")})


def test_offline_the_error_names_the_repository(hub_cache):
    with pytest.raises(UserError, match="Cannot download timm/resnet18.a1_in1k"):
        finetuning.get_initial_weights(load_config("resnet18"), None, {}, ("a", "b"))
