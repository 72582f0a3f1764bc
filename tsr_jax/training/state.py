"""The training state, and its packed form for compiled calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array

from tsr_jax.models.network import IS_WEIGHT

PackedState = tuple[dict[str, Any], list]  # One vector for each dtype, and the large arrays.

_MAX_PACKED_SIZE = 1 << 16  # Copying a larger array costs more than an argument.


class TrainState(NamedTuple):
    step: Array
    seed: Array
    params: nnx.State
    statistics: nnx.State  # The other weights, such as BatchNorm's running averages.
    optimizer: optax.OptState
    ema: nnx.State | None  # The moving average of `params` and `statistics`, if enabled.

    def get_inference_weights(self) -> nnx.State:
        return nnx.merge_state(self.params, self.statistics) if self.ema is None else self.ema


def split_weights(model: nnx.Module) -> tuple[nnx.State, nnx.State]:
    """Returns `params` and `statistics`."""
    params, statistics = nnx.state(model, nnx.Param, IS_WEIGHT)
    return params, statistics


def create_train_state(
    model: nnx.Module, optimizer: optax.GradientTransformation, seed: Array, *, use_ema: bool
) -> TrainState:
    params, statistics = split_weights(model)
    ema = nnx.merge_state(params, statistics) if use_ema else None
    return TrainState(jnp.int32(0), seed, params, statistics, optimizer.init(params), ema)


class StatePacker:
    """Concatenates a state's small arrays, because each argument of a call has an overhead.

    It works on NumPy arrays and on JAX arrays, traced or not.
    """

    def __init__(self, state: TrainState) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._layout = [(leaf.dtype.name, leaf.shape, leaf.size) for leaf in leaves]

    def pack_state(self, state: TrainState) -> PackedState:
        vectors: dict[str, list] = {}
        large_arrays = []
        for leaf in jax.tree.leaves(state):
            if leaf.size > _MAX_PACKED_SIZE:
                large_arrays.append(leaf)
            else:
                vectors.setdefault(leaf.dtype.name, []).append(leaf.ravel())
        return {k: v[0].__array_namespace__().concat(v) for k, v in vectors.items()}, large_arrays

    def unpack_state(self, packed: PackedState) -> TrainState:
        vectors, large_arrays = packed[0], iter(packed[1])
        offsets, leaves = dict.fromkeys(vectors, 0), []
        for dtype, shape, size in self._layout:
            if size > _MAX_PACKED_SIZE:
                leaves.append(next(large_arrays))
            else:
                leaves.append(vectors[dtype][offsets[dtype] : offsets[dtype] + size].reshape(shape))
                offsets[dtype] += size
        return jax.tree.unflatten(self._structure, leaves)
