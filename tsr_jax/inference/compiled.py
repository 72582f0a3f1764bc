"""Loads a stored network, and compiles functions of it for inference."""

import threading
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from tsr_jax import runtime
from tsr_jax.model_file import ModelFile
from tsr_jax.models import network


def load_module(model: ModelFile) -> nnx.Module:
    runtime.require_unforked_process()
    runtime.initialize_backend()
    return network.load_module(model)


def compile_inference(
    function: Callable[[Any, Any], Any], module: nnx.Module | None = None
) -> Callable[[Any], Any]:
    """Binds `function` to the current state of `module`, its first argument.

    Its second argument is a pytree of arrays. Each combination of their shapes compiles once.
    """
    graph, state = nnx.split(nnx.Module() if module is None else module)
    weights, state_structure = jax.tree.flatten(state)

    def apply_module(weights: list[jax.Array], inputs: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return function(nnx.merge(graph, jax.tree.unflatten(state_structure, weights)), inputs)

    jitted = jax.jit(apply_module, compiler_options=runtime.get_compile_options())
    executables: dict[tuple, jax.stages.Compiled] = {}
    compile_lock = threading.Lock()  # Without it, every thread would compile the same shape.

    def run_executable(inputs: Any) -> Any:
        runtime.require_unforked_process()
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(inputs))
        if shapes not in executables:
            with compile_lock:
                if shapes not in executables:
                    executables[shapes] = jitted.lower(weights, inputs).compile()
        return executables[shapes](weights, inputs)

    return run_executable
