"""Restores a network from its stored weights, and runs it on stored images."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.models import filters, layers, registry
from tsr_jax.models.layers import Images, Logits

Weights = dict[str, np.ndarray]  # By dotted path, such as "head.kernel".

# The variables that are stored. RNG state is derived from the seed and the step instead.
IS_WEIGHT = nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate))


def load_module(model: ModelFile, weights: Mapping[str, Any] | None = None) -> nnx.Module:
    """The stored network in eval mode, with `weights` in place of the stored ones if given."""
    class_count, image_size = len(model.classes), model.config["input"]["size"]
    module = registry.create_abstract_model(model.config["model"], class_count, image_size)
    graph, weight_shapes, rng_shapes = nnx.split(module, IS_WEIGHT, ...)  # type: ignore[misc]
    state = unflatten_state(weight_shapes, weights or jax.device_put(model.weights))
    module = nnx.merge(graph, state, create_rng_state(rng_shapes, 0))
    module.eval()
    return module


def create_rng_state(shapes: nnx.State, seed: int | jax.Array) -> nnx.State:
    """Gives each RNG stream its own key, derived from `seed`, and a count of zero."""

    def create_leaf(index: int, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jnp.zeros(leaf.shape, leaf.dtype)
        key = jax.random.key(seed) if isinstance(seed, int) else seed
        return jax.random.split(jax.random.fold_in(key, index), leaf.shape)

    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, [create_leaf(*item) for item in enumerate(leaves)])


def compute_logits(module: nnx.Module, images: Images, input_config: Mapping[str, Any]) -> Logits:
    """Logits for images of size `input.stored`, averaged over `input.zooms`."""
    images, size = layers.cast_to_float(images), input_config["size"]
    crops = [filters.crop_center(images, size, zoom) for zoom in input_config["zooms"]]
    if len(crops) == 1:
        return module(crops[0]).astype(jnp.float32)
    batch = jnp.concatenate([layers.swap_batch_and_channels(crop) for crop in crops], axis=-1)
    logits = module(layers.swap_batch_and_channels(batch)).astype(jnp.float32)
    return logits.reshape(len(crops), -1, logits.shape[-1]).mean(axis=0)


def get_network_input(image: np.ndarray, input_config: Mapping[str, Any]) -> np.ndarray:
    """The network's input for one stored image, at the first zoom."""
    images = jnp.asarray(image[None].astype(np.float32))
    crop = filters.crop_center(images, input_config["size"], input_config["zooms"][0])
    return np.rint(np.asarray(crop)[0]).astype(np.uint8)


def flatten_state(tree: Any) -> dict[str, Any]:
    """The leaves of any tree of arrays, by dotted path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten_state(tree: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `flatten_state`: `tree` with `arrays` as its leaves."""
    expected_shapes = {name: leaf.shape for name, leaf in flatten_state(tree).items()}
    actual_shapes = {name: array.shape for name, array in arrays.items()}
    for name in expected_shapes | actual_shapes:
        if actual_shapes.get(name) != expected_shapes.get(name):
            raise UserError(
                f"Cannot load weights: {name} has shape {actual_shapes.get(name)}, expected "
                f"{expected_shapes.get(name)}. The network's code differs from the code that "
                "stored them."
            )
    return jax.tree.unflatten(jax.tree.structure(tree), [arrays[name] for name in expected_shapes])
