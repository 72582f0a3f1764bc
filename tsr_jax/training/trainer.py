"""Compiles the steps for the devices, and holds the training state."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from ml_collections import ConfigDict

from tsr_jax import runtime
from tsr_jax.models import layers, network, registry
from tsr_jax.models.network import Weights
from tsr_jax.training import distributed, optimizers
from tsr_jax.training.state import PackedState, StatePacker, TrainState, create_train_state
from tsr_jax.training.step import StepFunctions, configure_layers
from tsr_jax.training.task import Batch, Task

_MAX_BYTES_PER_CALL = 64 << 20
_MIN_ACCELERATOR_VALIDATION_BATCH = 512  # For each device.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MetricTable:
    """One call's metrics as one array, because each result of a call has an overhead."""

    values: Array  # A row for each step, padding included, and a column for each name.
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


class Trainer:
    """With `resident_examples`, a data set stays on the devices and a batch is {"index": ...}."""

    def __init__(
        self,
        config: ConfigDict,
        task: Task,
        total_steps: int,
        *,
        choose_steps_per_call: Callable[[int], int] = lambda max_count: 1,
        resident_examples: Batch | None = None,
    ) -> None:
        self.task = task
        self.validation_batch_size = _get_validation_batch_size(config)
        self.has_resident_examples = resident_examples is not None
        self._example = {"index": np.int32(0)} if self.has_resident_examples else task.example
        dtype = runtime.get_compute_dtype(config.train.precision)
        # By default, a GPU multiplies float32 arrays in TF32.
        self._matmul_precision = "float32" if dtype == jnp.float32 else None

        self._steps, state = _initialize_state(config, task, total_steps, dtype)
        self.parameter_count = sum(array.size for array in jax.tree.leaves(state.params))
        self._packer = StatePacker(state)
        self._state = distributed.replicate_arrays(self._packer.pack_state(state))
        constants = {"task": task.constants, "examples": resident_examples}
        self._constants = distributed.replicate_arrays(constants)

        batch = self._create_empty_batch(config.train.batch_size)
        # A forward pass uses each weight at most once for each pixel.
        pixel_count = config.train.batch_size * config.input.size**2
        max_count = runtime.get_max_steps_per_call(pixel_count * self.parameter_count)
        max_count = min(max_count, _MAX_BYTES_PER_CALL // sum(a.nbytes for a in batch.values()))
        for count in (choose_steps_per_call(max_count), 1):
            self.steps_per_call = count
            batches = self._stack_batches([batch])
            self.train_function = self._lower(self._run_train_steps, batches, donate_state=True)
            if count == 1 or not runtime.is_slow_in_loop(self.train_function.lowered):
                break
        self.train_function.start_compilation()

    def compile_validation(self) -> None:
        batch = self._create_empty_batch(self.validation_batch_size)
        self._validation_function = self._lower(self._run_validation_step, batch)
        self._validation_function.start_compilation()

    def train_batches(self, batches: Sequence[Batch]) -> MetricTable:
        """Starts a step for each of up to `steps_per_call` batches, and does not wait."""
        batch = self._stack_batches(batches)
        self._state, metrics = self.train_function(self._state, self._constants, batch)
        return metrics

    def compute_outputs(self, batches: Iterable[Batch]) -> np.ndarray:
        """Runs the inference weights on batches of `validation_batch_size`."""
        outputs = [self._validation_function(self._state, self._constants, b) for b in batches]
        return np.concatenate(jax.device_get(outputs))

    def get_weights(self) -> Weights:
        """All that inference needs."""
        return network.flatten_state(self._get_host_state().get_inference_weights())

    def set_weights(self, weights: Weights) -> None:
        arrays = self.get_state_arrays()
        for name, array in weights.items():
            for key in {f"params.{name}", f"statistics.{name}", f"ema.{name}"} & arrays.keys():
                arrays[key] = array
        self.set_state_arrays(arrays)

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """All that training needs to resume."""
        return network.flatten_state(self._get_host_state())

    def set_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        state = network.unflatten_state(self._get_host_state(), arrays)
        self._state = distributed.replicate_arrays(self._packer.pack_state(state))

    def _get_host_state(self) -> TrainState:
        # A copy: on a CPU, a view would share memory that is donated to the next step.
        return self._packer.unpack_state(jax.tree.map(np.array, self._state))

    def _lower(self, function: Any, batch: Batch, **options: bool) -> distributed.PmappedFunction:
        with jax.default_matmul_precision(self._matmul_precision):
            arguments = self._state, self._constants, batch
            return distributed.PmappedFunction(function, *arguments, **options)

    def _create_empty_batch(self, global_batch_size: int) -> Batch:
        size = global_batch_size // jax.process_count()
        return {k: np.zeros((size, *v.shape), v.dtype) for k, v in self._example.items()}

    def _stack_batches(self, batches: Sequence[Batch]) -> Batch:
        """Adds a step axis after the batch axis. Padding keeps the compiled shape constant."""
        if self.steps_per_call == 1:
            return batches[0]
        padded = [*batches, *[batches[-1]] * (self.steps_per_call - len(batches))]
        stacked = {key: np.stack([batch[key] for batch in padded], axis=1) for key in padded[0]}
        is_active = np.arange(self.steps_per_call) < len(batches)
        return stacked | {"is_active": np.tile(is_active, (jax.local_device_count(), 1))}

    def _run_train_steps(
        self, packed: PackedState, constants: dict, batch: Batch
    ) -> tuple[PackedState, MetricTable]:
        def run_step(state: TrainState, batch: Batch) -> tuple[TrainState, MetricTable]:
            examples = _gather_examples(batch, constants["examples"])
            next_state, metrics = self._steps.train_step(state, examples, constants["task"])
            if "is_active" in batch:  # Unlike `lax.cond`, this needs no round trip to the host.
                is_active = batch["is_active"][0]
                next_state = jax.tree.map(
                    lambda a, b: jnp.where(is_active, a, b), next_state, state
                )
            return next_state, MetricTable(jnp.array(list(metrics.values()), "f4"), tuple(metrics))

        state = self._packer.unpack_state(packed)
        if self.steps_per_call == 1:
            state, table = run_step(state, batch)
            table = MetricTable(table.values[None], table.names)
        else:
            batches = jax.tree.map(lambda array: array.swapaxes(0, 1), batch)
            state, table = jax.lax.scan(run_step, state, batches)
        return self._packer.pack_state(state), table

    def _run_validation_step(self, packed: PackedState, constants: dict, batch: Batch) -> Array:
        examples = _gather_examples(batch, constants["examples"])
        return self._steps.validation_step(self._packer.unpack_state(packed), examples)


def _initialize_state(
    config: ConfigDict, task: Task, total_steps: int, dtype: Any
) -> tuple[StepFunctions, TrainState]:
    optimizer = optimizers.create_optimizer(config.optimizer, total_steps)
    model_config, ema_decay = config.model.to_dict(), config.train.ema_decay

    def initialize(seed: Array) -> tuple[nnx.GraphDef, nnx.State, TrainState]:
        rngs = nnx.Rngs(jax.random.key(seed))
        model = registry.create_model(model_config, task.class_count, config.input.size, rngs)
        configure_layers(model, dtype)
        graph, rng_state = nnx.graphdef(model), nnx.state(model, nnx.RngState)
        return graph, rng_state, create_train_state(model, optimizer, seed, use_ema=ema_decay > 0)

    # The seed is an argument, so that all seeds share every compiled program.
    compiled = jax.jit(initialize, compiler_options=runtime.get_compile_options(runs_once=True))
    graph, rng_state, state = compiled(np.int32(config.seed))
    rng_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), rng_state)
    return StepFunctions(graph, rng_shapes, task, optimizer, ema_decay), jax.device_get(state)


def _gather_examples(batch: Batch, resident_examples: Batch | None) -> Batch:
    if resident_examples is None:
        return batch
    examples = {key: array[batch["index"]] for key, array in resident_examples.items()}
    return layers.apply_optimization_barrier(examples)


def _get_validation_batch_size(config: ConfigDict) -> int:
    # Twice a step's network inputs need no more memory than the step, which keeps residuals.
    device_count, zoom_count = jax.device_count(), len(config.input.zooms)
    size = 2 * config.train.batch_size // device_count // zoom_count // 16 * 16
    min_size = _MIN_ACCELERATOR_VALIDATION_BATCH if runtime.is_accelerator() else 16
    return device_count * max(size, min_size)
