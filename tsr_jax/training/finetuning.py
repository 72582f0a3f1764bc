"""Starts a run from the weights that `train.start_from` names."""

from collections.abc import Collection

import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from tsr_jax import model_file, signs
from tsr_jax.config import base, flatten_config
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.models import network, registry, timm_weights
from tsr_jax.models.network import Weights

_NETWORK_SECTIONS = ("model", "input")


def read_named_model(name: str, task: str) -> ModelFile | None:
    """`name` is a run, a model file, "shipped" or empty."""
    if not name:
        return None
    path = model_file.find_model_file(None if name == "shipped" else name, task)
    return model_file.read_model(path).require_task(task, name)


def read_start_model(config: ConfigDict) -> ModelFile | None:
    """None for timm's weights too, which come without a config or classes."""
    name = config.train.start_from
    return None if name.startswith(timm_weights.PREFIX) else read_named_model(name, config.task)


def require_same_network(
    config: ConfigDict, start_model: ModelFile, explicit_keys: Collection[str] = ()
) -> None:
    """A setting counts as chosen if it differs from its default, or is in `explicit_keys`."""
    defaults, stored = dict(flatten_config(base())), dict(flatten_config(start_model.config))
    conflicts = [
        f"  config.{key} is {value!r}, and the model has {stored.get(key)!r}"
        for key, value in flatten_config(config)
        if key.partition(".")[0] in _NETWORK_SECTIONS
        and value != stored.get(key)
        and (value != defaults.get(key) or key in explicit_keys)
    ]
    if conflicts:
        heading = (
            f"train.start_from takes the network and its input from {config.train.start_from}, "
            "and would discard these settings. Remove them, or use configs/finetune.py:"
        )
        raise UserError("\n".join([heading, *conflicts]))


def adopt_network(config: ConfigDict, start_model: ModelFile) -> ConfigDict:
    sections = {name: start_model.config[name] for name in _NETWORK_SECTIONS}
    return ConfigDict(config.to_dict() | sections).lock()


def get_initial_weights(
    config: ConfigDict, start_model: ModelFile | None, weights: Weights, classes: tuple[str, ...]
) -> Weights:
    """`weights`, with the stored ones in their place. A class keeps its own if its name matches."""
    if start_model:
        stored_weights, stored_classes = start_model.weights, start_model.classes
    else:
        repository = config.train.start_from.removeprefix(timm_weights.PREFIX)
        stored_weights, stored_classes = timm_weights.download_weights(repository), ()
    if classes == stored_classes:
        return network.unflatten_state(weights, stored_weights)

    # The head is whatever changes shape with the class count, under any name and on any axis.
    larger_model = registry.create_abstract_model(
        config.model.to_dict(), len(classes) + 1, config.input.size
    )
    larger_weights = network.flatten_state(nnx.state(larger_model, network.IS_WEIGHT))
    stored_indices = np.array(signs.match_classes(classes, stored_classes))
    is_kept, head = stored_indices >= 0, {}
    for name, array in weights.items():
        axes = np.flatnonzero(np.not_equal(array.shape, larger_weights[name].shape))
        if len(axes):
            head[name] = array.copy()
        if len(axes) == 1 and array.shape[axes[0]] == len(classes) and is_kept.any():
            stored_rows = np.moveaxis(stored_weights[name], axes[0], 0)
            rows = np.moveaxis(head[name], axes[0], 0)
            # Logits have an arbitrary common offset. A new class starts at the average logit.
            rows += stored_rows.mean(axis=0).astype(rows.dtype)
            rows[is_kept] = stored_rows[stored_indices[is_kept]]
    return network.unflatten_state(weights, stored_weights | head)
