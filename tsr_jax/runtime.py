"""Every choice that depends on the hardware: XLA options, compile cache, allocator and dtype."""

import contextlib
import contextvars
import ctypes
import functools
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tsr_jax import files, images
from tsr_jax.errors import UserError

logger = logging.getLogger(__name__)

_CPU_COMPILE_OPTIONS = {
    # This pass drops optimization barriers before fusion. See `apply_optimization_barrier`.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Level 2 compiles 1.5 times as long, and its code is no faster.
    "xla_backend_optimization_level": 1,
}
# XLA's default. A compile option replaces that list, and cannot add to it.
_COMMAND_TYPES = (
    "COLLECTIVES_KERNEL,CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
)
_GPU_COMPILE_OPTIONS = {
    # By default XLA leaves convolutions out of CUDA graphs, and launches them one by one.
    "xla_gpu_enable_command_buffer": f"{_COMMAND_TYPES},CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
}
_MAX_CPU_MULTIPLICATIONS_PER_CALL = 2 * 10**11
_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"

_stock_ops_enabled = contextvars.ContextVar("stock_ops_enabled", default=False)
_get_first_process_id = functools.cache(os.getpid)


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def can_use_accelerator() -> bool:
    """Whether JAX may choose one. Unlike `is_accelerator`, this does not start JAX."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms != "cpu"
    return any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"]))


def uses_cpu_ops() -> bool:
    return not is_accelerator() and not uses_stock_ops()


def uses_stock_ops() -> bool:
    return _stock_ops_enabled.get()


@contextlib.contextmanager
def use_stock_ops() -> Iterator[None]:
    """Layers that are traced in this context use Flax's own operations on any hardware."""
    token = _stock_ops_enabled.set(True)
    try:
        yield
    finally:
        _stock_ops_enabled.reset(token)


def get_compile_options(*, runs_once: bool = False) -> dict[str, object]:
    """Options for one program. An option that the user set in XLA_FLAGS is left out."""
    options: dict = {}
    if runs_once:  # Optimizing the weight initializers takes longer than a short run's steps.
        options = {"xla_backend_optimization_level": 0}
    elif uses_cpu_ops():
        options = _CPU_COMPILE_OPTIONS
    elif jax.default_backend() == "gpu":
        options = _GPU_COMPILE_OPTIONS
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in user_flags}


def get_compute_dtype(precision: str) -> DTypeLike:
    """Resolves "auto" to bfloat16 on an accelerator that multiplies it natively."""
    if precision != "auto":
        return jnp.dtype(precision)
    # NVIDIA has it from compute capability 8 on. Other vendors' values are not numbers.
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "8"))
    is_native = is_accelerator() and capability[:2] not in ("5.", "6.", "7.")
    return jnp.dtype("bfloat16" if is_native else "float32")


def get_max_steps_per_call(max_multiplications: int) -> int:
    """On a CPU, only short steps share a call, so that a signal is still answered in seconds."""
    if is_accelerator():
        return 64
    return min(32, max(1, _MAX_CPU_MULTIPLICATIONS_PER_CALL // max(1, max_multiplications)))


def is_slow_in_loop(program: jax.stages.Lowered) -> bool:
    """On a CPU, XLA's own convolutions are up to 40 times slower inside `lax.scan`."""
    return not is_accelerator() and "stablehlo.convolution" in program.as_text()


def can_keep_resident(arrays: list[np.ndarray]) -> bool:
    """Whether a data set of these arrays stays on the devices, so that steps take only indices."""
    if not is_accelerator():
        return len(arrays) == 1  # CPU devices share it with the host. Several would need a copy.
    memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return sum(array.nbytes for array in arrays) <= memory_bytes // 3


def require_unforked_process() -> None:
    if _get_first_process_id() != os.getpid():
        raise UserError(
            "This process was forked after JAX started, and JAX would deadlock in it. Use "
            'multiprocessing\'s "spawn" start method, or load the model only after the fork.'
        )


@functools.cache
def initialize_backend() -> None:
    """Starts JAX without reserving 75% of a GPU's memory, unless the user has configured that."""
    is_unset = _PREALLOCATE_VARIABLE not in os.environ
    os.environ.setdefault(_PREALLOCATE_VARIABLE, "false")
    try:
        jax.devices()
    finally:
        if is_unset:
            del os.environ[_PREALLOCATE_VARIABLE]


def configure_process() -> None:
    """Applies the process-wide settings. The commands call this; the library never does."""
    os.environ.setdefault(_PREALLOCATE_VARIABLE, "false")
    images.configure_pillow()
    _retain_freed_memory()
    _enable_compile_cache()
    # TensorFlow imports Keras if it can, which doubles its import time. Only tf.data is used.
    sys.modules.setdefault("keras", None)  # type: ignore[arg-type]


def _retain_freed_memory() -> None:
    """Stops glibc from returning XLA's scratch memory to the system after every call.

    Each page would fault in again on the next call, which doubles the time of a large step.
    """
    if "CS_GNU_LIBC_VERSION" in os.confstr_names:
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for option, value in [(trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)]:
            ctypes.CDLL(None).mallopt(option, value)


def _enable_compile_cache() -> None:
    """A cache directory that the user gave JAX takes precedence."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = files.get_cache_directory("compiled")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            logger.warning("Compiling without a cache: %s", error)
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    warnings.filterwarnings("once", "Error (reading|writing) persistent compilation cache")
