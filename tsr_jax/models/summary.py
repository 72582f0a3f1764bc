"""Lists a network's layers, in the order in which they run."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tsr_jax import runtime
from tsr_jax.models import registry


def describe_layers(
    model_config: Mapping[str, Any], class_count: int, image_size: int
) -> list[dict]:
    """The name, class, output shape and parameter count of each layer that has parameters."""
    rows: dict[str, dict] = {}
    call_order: list[str] = []

    def instrument_layer(name: str, layer: Any) -> None:
        layer_class = type(layer)
        count = sum(value.size for value in vars(layer).values() if isinstance(value, nnx.Param))

        def record_call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
            output = layer_class.__call__(self, *args, **kwargs)
            rows[name]["output"] = list(jax.tree.leaves(output)[0].shape[1:])
            call_order.append(name)
            return output

        if count:
            rows[name] = {
                "name": name,
                "kind": layer_class.__name__,
                "output": [],
                "parameters": count,
            }
            layer.__class__ = type(layer_class.__name__, (layer_class,), {"__call__": record_call})

    def trace_model() -> None:
        model = registry.create_model(model_config, class_count, image_size, nnx.Rngs(0))
        model.eval()
        for path, layer in list(nnx.iter_modules(model)):
            instrument_layer(".".join(map(str, path)) or "(model)", layer)
        model(jnp.zeros((1, image_size, image_size, 3)))

    with runtime.use_stock_ops():  # They trace faster.
        jax.eval_shape(trace_model)
    return [rows[name] for name in dict.fromkeys([*call_order, *rows])]
