"""Converts a JAX function to an ONNX graph of operators that edge runtimes support."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from tsr_jax import runtime
from tsr_jax.errors import UserError


def convert_function(
    function: Callable[[jax.Array], dict[str, Any]], input_name: str, input_shape: Sequence[Any]
) -> Any:
    """Returns an `onnx.ModelProto` whose uint8 input is cast to float32 for `function`."""
    try:
        import jax2onnx
    except ImportError:
        raise UserError('Exporting needs the onnx extra: pip install ".[onnx]"') from None
    input_spec = jax.ShapeDtypeStruct(input_shape, jnp.uint8)
    # While it traces, jax2onnx replaces Flax's layers with versions that accept fewer arguments.
    # So the function is traced here, and jax2onnx sees only JAX primitives.
    with runtime.use_stock_ops():
        jaxpr, outputs = jax.make_jaxpr(  # Unlike a dict, an OrderedDict is not sorted by key.
            lambda pixels: collections.OrderedDict(function(pixels.astype(jnp.float32))),
            return_shape=True,
        )(input_spec)
    try:
        model = jax2onnx.to_onnx(
            functools.partial(_evaluate_jaxpr, jaxpr),
            [input_spec],
            input_names=[input_name],
            output_names=list(outputs),
        )
    except Exception as error:
        raise UserError(f"jax2onnx cannot convert this network: {error}") from None
    del model.graph.value_info[:]  # jax2onnx leaves stale shapes when it cancels transposes.
    return model


def _evaluate_jaxpr(closed_jaxpr: core.ClosedJaxpr, *arguments: jax.Array) -> list[jax.Array]:
    """Like `core.jaxpr_as_fun`, but replaces the primitives that jax2onnx converts wrongly."""
    jaxpr = closed_jaxpr.jaxpr
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*closed_jaxpr.consts, *arguments], strict=True))

    def read_values(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, read_values(equation.invars)
        output_types: list[Any] = [variable.aval for variable in equation.outvars]
        results: Any
        if all(0 in output_type.shape for output_type in output_types):
            # `jnp.pad` makes empty arrays, and ONNX's Reshape reads 0 as the input's length.
            results = [np.empty(t.shape, t.dtype) for t in output_types]
        elif primitive.name == "concatenate":
            operands = [operand for operand in operands if 0 not in operand.shape]
            results = [jax.lax.concatenate(operands, equation.params["dimension"])]
        elif primitive.name == "jit":
            results = _evaluate_jaxpr(equation.params["jaxpr"], *operands)
        elif primitive.name == "optimization_barrier":
            results = operands
        elif primitive.name in _REPLACEMENTS:
            results = [_REPLACEMENTS[primitive.name](*operands, **equation.params)]
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return read_values(jaxpr.outvars)


def _apply_max_pool(
    x: jax.Array,
    window_dimensions: tuple[int, ...],
    window_strides: tuple[int, ...],
    padding: tuple[tuple[int, int], ...],
    **dilations: tuple[int, ...],
) -> jax.Array:
    """jax2onnx converts the primitive to a pooling over all axes, and `nnx.max_pool` correctly."""
    batch_window, *window_shape, channel_window = window_dimensions
    batch_stride, *strides, channel_stride = window_strides
    factors = (
        batch_window,
        channel_window,
        batch_stride,
        channel_stride,
        *map(max, dilations.values()),
    )
    if max(factors) > 1:
        raise NotImplementedError("max pooling must be over the spatial axes, without dilation.")
    if any(map(any, padding)):
        x = _apply_padding(x, np.finfo(x.dtype).min, [(*widths, 0) for widths in padding])
    return nnx.max_pool(x, window_shape=tuple(window_shape), strides=tuple(strides))


def _apply_padding(
    x: jax.Array, value: Any, padding_config: Sequence[tuple[int, ...]]
) -> jax.Array:
    """jax2onnx converts the primitive only for a fixed batch size."""
    for axis, (before, after, interior) in enumerate(padding_config):
        if interior or min(before, after) < 0:
            raise NotImplementedError("padding must not be interior or negative.")
        if before or after:
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in (before, after)]
            head, tail = (jax.lax.broadcast_in_dim(value, shape, ()) for shape in shapes)
            x = jax.lax.concatenate([head] * bool(before) + [x] + [tail] * bool(after), axis)
    return x


def _apply_matmul(lhs: jax.Array, rhs: jax.Array, dimension_numbers: tuple, **_: Any) -> jax.Array:
    """jax2onnx converts a general `dot_general` to Einsum, and `jnp.matmul` to MatMul."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_batch, *lhs_contracted)]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in (*rhs_batch, *rhs_contracted)]

    def reshape_to_matrices(x: jax.Array, batch: tuple, rows: Sequence, columns: Sequence) -> Any:
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns)]
        batch_shape = [x.shape[axis] for axis in batch]
        return x.transpose(*batch, *rows, *columns).reshape(*batch_shape, *sizes)

    product = jnp.matmul(
        reshape_to_matrices(lhs, lhs_batch, lhs_free, lhs_contracted),
        reshape_to_matrices(rhs, rhs_batch, rhs_contracted, rhs_free),
    )
    shape = [lhs.shape[axis] for axis in (*lhs_batch, *lhs_free)]
    return product.reshape([*shape, *(rhs.shape[axis] for axis in rhs_free)])


_REPLACEMENTS: dict[str, Callable[..., jax.Array]] = {
    "dot_general": _apply_matmul,
    "pad": _apply_padding,
    "reduce_window_max": _apply_max_pool,
}
