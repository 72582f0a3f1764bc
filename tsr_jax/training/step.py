"""The train step and the validation step. Each runs on one device's slice of a batch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import Array

from tsr_jax import runtime
from tsr_jax.models import layers, network
from tsr_jax.training.distributed import AXIS_NAME, split_step_key
from tsr_jax.training.state import TrainState, split_weights
from tsr_jax.training.task import Batch, Metrics, Task


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    graph: nnx.GraphDef
    rng_shapes: nnx.State
    task: Task
    optimizer: optax.GradientTransformation
    ema_decay: float

    def train_step(
        self, state: TrainState, batch: Batch, constants: Any
    ) -> tuple[TrainState, Metrics]:
        """Returns the next state, and the metrics of the global batch."""
        step_key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        task_key, model_key = jax.random.split(step_key)

        def compute_loss(params: nnx.State) -> tuple[Array, tuple[Metrics, nnx.State]]:
            model = self._merge_model(model_key, params, state.statistics)
            model.train()
            metrics = self.task.compute_metrics(model, batch, task_key, constants)
            return metrics["loss"], (metrics, split_weights(model)[1])

        gradients, (metrics, statistics) = jax.grad(compute_loss, has_aux=True)(state.params)
        if jax.lax.axis_size(AXIS_NAME) > 1:
            # Flatten `gradients` so that `pmean` runs one all-reduce per step, not one per leaf.
            vector, unravel = ravel_pytree((gradients, metrics))
            gradients, metrics = unravel(jax.lax.pmean(vector, AXIS_NAME))
        with jax.named_scope("optimizer"):
            updates, optimizer_state = self.optimizer.update(
                gradients, state.optimizer, state.params
            )
            params = optax.apply_updates(state.params, updates)
        state = TrainState(
            state.step + 1, state.seed, params, statistics, optimizer_state, state.ema
        )
        return self._update_ema(state), metrics

    def validation_step(self, state: TrainState, batch: Batch) -> Array:
        """The outputs for the global batch, in order."""
        model = self._merge_model(jax.random.key(0), state.get_inference_weights())
        model.eval()
        outputs = self.task.compute_outputs(model, batch["image"])
        return jax.lax.all_gather(outputs, AXIS_NAME, tiled=True)

    def _merge_model(self, key: Array, *weights: nnx.State) -> nnx.Module:
        shared_key, device_key = split_step_key(key)
        rng_state = network.create_rng_state(self.rng_shapes, device_key)
        model = nnx.merge(self.graph, *weights, rng_state, copy=True)
        for index, (_, layer) in enumerate(nnx.iter_modules(model)):
            if isinstance(layer, layers.Dropout) and layer.rngs is not None:
                # It slices a mask for the global batch, so all devices need the same key.
                layer.rngs.key[...] = jax.random.fold_in(shared_key, index)
        return model

    def _update_ema(self, state: TrainState) -> TrainState:
        if state.ema is None:
            return state
        # Debiased, so that the initial weights do not contribute.
        step_size = (1 - self.ema_decay) / (1 - self.ema_decay**state.step)

        def update_leaf(value: Array, average: Array) -> Array:
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return value
            return optax.incremental_update(value, average, step_size).astype(value.dtype)

        weights = nnx.merge_state(state.params, state.statistics)
        return state._replace(ema=jax.tree.map(update_leaf, weights, state.ema))


def configure_layers(model: nnx.Module, dtype: DTypeLike) -> None:
    """Gives layers the device axis, and the compute dtype unless the network has chosen one."""
    # On a CPU, only our own convolution can take bfloat16 without slowing down.
    cast_types = (nnx.Conv, nnx.BatchNorm) if runtime.is_accelerator() else layers.Conv
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.BatchNorm | layers.Dropout):
            layer.axis_name = AXIS_NAME
        if isinstance(layer, cast_types) and layer.dtype is None:
            layer.dtype = dtype
