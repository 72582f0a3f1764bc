"""Selects the devices and hosts, and holds the only pmap."""

import collections
import contextlib
import importlib.util
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from tsr_jax import runtime
from tsr_jax.errors import UserError
from tsr_jax.training import cluster

logger = logging.getLogger(__name__)

AXIS_NAME = "devices"

_MIN_CPU_BATCH_SIZE = 16  # Fewer examples on a device cannot fill a vector register.
# Bounds the memory of queued batches. With 32 in flight, CPU devices deadlocked on jax 0.10.
_MAX_IN_FLIGHT_CALLS = 8


def configure_cpu_devices(config: ConfigDict) -> None:
    """Makes each core a device, which is faster than threads within such small operations.

    This changes JAX's global settings, and has no effect once JAX has started.
    """
    is_set_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_set_by_flag or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    batch_size = config.train.batch_size // cluster.get_host_count(config.hosts)
    core_count = os.process_cpu_count() or 1
    max_count = max(1, min(core_count, batch_size // _MIN_CPU_BATCH_SIZE))
    device_count = max(n for n in range(1, max_count + 1) if batch_size % n == 0)
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", device_count)
    # No core is left for intra-op threads. The variable would also limit a GPU's compiler.
    if device_count == core_count and not runtime.can_use_accelerator():
        os.environ.setdefault("PJRT_NPROC", "1")


def initialize_devices(config: ConfigDict) -> None:
    """Connects the hosts. With several, call it before anything else uses JAX."""
    runtime.require_unforked_process()
    cluster.connect_hosts(config.hosts)
    device_count, batch_size = jax.device_count(), config.train.batch_size
    if batch_size % device_count:
        rounded_down = batch_size // device_count * device_count
        sizes = " or ".join(str(n) for n in (rounded_down, rounded_down + device_count) if n)
        raise UserError(
            f"A batch of {batch_size} does not divide among {device_count} devices. "
            f"Set config.train.batch_size to {sizes}."
        )
    logger.info("Devices: %s", describe_devices())
    if not runtime.is_accelerator() and Path("/dev/nvidiactl").exists():
        has_plugin = importlib.util.find_spec("jax_plugins") is not None
        remedy = "Check CUDA_VISIBLE_DEVICES." if has_plugin else 'Run: pip install ".[cuda]".'
        logger.warning("This machine has an NVIDIA GPU, but JAX does not use it. %s", remedy)


def describe_devices() -> str:
    kind, host_count = jax.local_devices()[0].device_kind, jax.process_count()
    return f"{jax.device_count()} x {kind}" + (f" on {host_count} hosts" if host_count > 1 else "")


def is_primary_host() -> bool:
    return jax.process_index() == 0


def get_local_batch_slice(batch_size: int) -> slice:
    """This host's part of a global batch."""
    size = batch_size // jax.process_count()
    return slice(jax.process_index() * size, (jax.process_index() + 1) * size)


def split_step_key(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Inside a pmapped function: a key that all devices share, and one for this device alone."""
    shared_key, device_key = jax.random.split(key)
    return shared_key, jax.random.fold_in(device_key, jax.lax.axis_index(AXIS_NAME))


def reduce_any(*flags: bool) -> list[bool]:
    """The logical OR of each flag over all hosts. Every host must call it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def replicate_arrays(tree: Any) -> Any:
    """Copies host arrays to every device."""
    sharding = NamedSharding(Mesh(jax.devices(), AXIS_NAME), PartitionSpec())
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


class PmappedFunction:
    """`function(state, constants, batch)`, compiled once and run on every device.

    `state` and `constants` are replicated, and `batch` is split along its first axis. The result
    must be equal on all devices, and its last leaf must never be donated.
    """

    def __init__(
        self, function: Callable, state: Any, constants: Any, batch: Any, donate_state: bool = False
    ) -> None:
        self._local_device_count, self._host_count = jax.local_device_count(), jax.process_count()
        self._in_flight = collections.deque[jax.Array](maxlen=_MAX_IN_FLIGHT_CALLS)
        pmapped = jax.pmap(
            function,
            AXIS_NAME,
            in_axes=(None, None, 0),
            out_axes=None,
            donate_argnums=(0,) if donate_state else (),
        )
        self.lowered = pmapped.lower(state, constants, self._split_batch(batch))

    def start_compilation(self) -> None:
        """XLA releases the GIL, so the caller can trace and import while this compiles."""
        executor = ThreadPoolExecutor(1)
        self._compilation = executor.submit(self.lowered.compile, runtime.get_compile_options())
        executor.shutdown(wait=self._host_count > 1)  # Hosts must compile in the same order.

    def wait_for_compilation(self) -> jax.stages.Compiled:
        return self._compilation.result()

    def __call__(self, state: Any, constants: Any, batch: Any) -> Any:
        compiled, batch = self.wait_for_compilation(), self._split_batch(batch)
        if self._host_count > 1:
            sharding = NamedSharding(Mesh(jax.devices(), AXIS_NAME), PartitionSpec(AXIS_NAME))
            batch = jax.make_array_from_process_local_data(sharding, batch)
        if len(self._in_flight) == _MAX_IN_FLIGHT_CALLS:
            self._in_flight[0].block_until_ready()
        result = compiled(state, constants, batch)
        self._in_flight.append(jax.tree.leaves(result)[-1])
        return result

    def _split_batch(self, batch: dict) -> dict:
        return {k: v.reshape(self._local_device_count, -1, *v.shape[1:]) for k, v in batch.items()}
