"""Connects the hosts of a run, from `config.hosts` or from Slurm's or Open MPI's environment."""

import os
import signal
import threading

import jax
from ml_collections import ConfigDict

from tsr_jax.errors import UserError

_TIMEOUT_SECONDS = 30  # When one host fails, the others exit within about this time.


def get_host_count(hosts: ConfigDict) -> int:
    # Not SLURM_NTASKS, which is also set in a batch script that starts no job step.
    launcher_count = os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS"))
    return max(hosts.count, int(launcher_count or 1))


def get_host_index(hosts: ConfigDict) -> int:
    if hosts.count > 1 or get_host_count(hosts) == 1:
        return hosts.index
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("SLURM_PROCID", 0)))


def connect_hosts(hosts: ConfigDict) -> None:
    host_count = get_host_count(hosts)
    if host_count == 1 or jax.distributed.is_initialized():
        return
    # Only the primary host writes the cache, and a cached program deadlocks with a new one.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        jax.distributed.initialize(
            hosts.coordinator or None,
            host_count,
            get_host_index(hosts),
            get_local_device_ids(),
            heartbeat_timeout_seconds=_TIMEOUT_SECONDS,
            shutdown_timeout_seconds=_TIMEOUT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:  # Under Open MPI 5, JAX's detection needs mpi4py.
        raise UserError(
            f"Cannot connect {host_count} hosts: {str(error).splitlines()[0]} Set "
            "config.hosts.coordinator to an address:port of the first host that all can reach."
        ) from None
    if threading.current_thread() is threading.main_thread():
        # JAX's preemption service, which Orbax needs, has installed a handler that ignores SIGTERM.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def get_local_device_ids() -> list[int] | None:
    """The GPUs of this process. An empty list selects all visible ones.

    Under a launcher JAX always takes the GPU at the task's local rank. That would leave GPUs idle
    with one task on a node, and name a missing GPU when each task sees only its own.
    """
    environment = os.environ
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if "OMPI_COMM_WORLD_LOCAL_RANK" in environment:
        local_rank = environment["OMPI_COMM_WORLD_LOCAL_RANK"]
        is_only_task = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    else:
        local_rank = environment.get("SLURM_LOCALID", "0")
        is_only_task = environment.get("SLURM_STEP_NUM_TASKS") == environment.get(
            "SLURM_STEP_NUM_NODES"
        )
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES", ",")
    has_bound_devices = "," not in visible_devices or "SLURM_GPUS_PER_TASK" in environment
    return [] if is_only_task or has_bound_devices else [int(local_rank)]
