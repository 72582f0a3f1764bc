"""Adds SIMD operations and pointer arithmetic to Numba, whose own vectorizer only handles loops.

A vector is LANES consecutive float32 values. Each operation emits LLVM IR that names no
instruction set. The kernels call it without its first parameter, `builder`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tsr_jax.models.kernels import LANES, PANEL

type Builder = ir.IRBuilder
type Pointer = Any  # To float32. It is indexed and offset in elements, as in C.
type Sums = Any  # A tuple of PANEL vectors, which stay in registers.

inline = numba.njit(  # type: ignore[call-overload]
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)

_FLOAT, _INDEX, _LANE_INDEX = ir.FloatType(), ir.IntType(64), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
# Operations on many vectors take a chunk of each at a time, so that they fit into the registers.
_CHUNK_COUNT = 1 if binding.get_host_cpu_features().get("avx512f") else 2
_CHUNK = ir.VectorType(_FLOAT, LANES // _CHUNK_COUNT)


class Line(NamedTuple):
    """Evenly spaced vectors. Outside `start` to `stop`, loads give zero and stores are ignored."""

    data: Pointer
    stride: int
    start: int
    stop: int


class _VectorType(types.Type):
    pass


register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _VECTOR))
_sums_type = types.UniTuple(_VectorType("vector"), PANEL)


@type_callable(operator.add)
def _type_pointer_sum(context: Any) -> Callable:
    return lambda pointer, offset: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _emit_pointer_sum(context: Any, builder: Builder, signature: Any, arguments: list) -> Any:
    return builder.gep(arguments[0], arguments[1:])


def _define_intrinsic(result_type: types.Type) -> Callable:
    """Makes `emit(builder, *values)` a function for Numba. A Line arrives as a Line of values."""

    def decorate(emit: Callable) -> Callable:
        def generate(context: Any, builder: Builder, signature: Any, packed: list) -> Any:
            values = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            arguments = [
                Line(*cgutils.unpack_tuple(builder, value))
                if isinstance(value_type, types.BaseNamedTuple)
                else value
                for value_type, value in values
            ]
            return emit(builder, *arguments)

        return intrinsic(lambda _, *args: (result_type(types.StarArgTuple(args)), generate))

    return decorate


def _call_llvm(builder: Builder, name: str, result: ir.Type, *values: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, values, **flags)


def _multiply_add(builder: Builder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return _call_llvm(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, total)


def _load(builder: Builder, pointer: ir.Value, type_: ir.Type = _VECTOR, index: int = 0) -> Any:
    pointer = builder.gep(builder.bitcast(pointer, type_.as_pointer()), [_INDEX(index)])
    return builder.load(pointer, align=4)


def _store(builder: Builder, pointer: ir.Value, value: ir.Value, index: int = 0) -> None:
    pointer = builder.gep(builder.bitcast(pointer, value.type.as_pointer()), [_INDEX(index)])
    builder.store(value, pointer, align=4)


def _shuffle(builder: Builder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(_LANE_INDEX, len(lanes))(lanes))


def _list_pointers(builder: Builder, line: Line, count: int, other: Any = None) -> list:
    """To the first `count` vectors of `line`. Those out of bounds are `other`, or to zeros."""
    other = other or cgutils.global_constant(builder, "zeros", _VECTOR(None))
    other, pointers = builder.bitcast(other, line.data.type), []
    for n in map(_INDEX, range(count)):
        is_inside = builder.and_(
            builder.icmp_signed(">=", n, line.start), builder.icmp_signed("<", n, line.stop)
        )
        pointer = builder.gep(line.data, [builder.mul(n, line.stride)])
        pointers.append(builder.select(is_inside, pointer, other))
    return pointers


def _list_target_pointers(builder: Builder, line: Line, count: int) -> list:
    return _list_pointers(builder, line, count, cgutils.alloca_once(builder, _VECTOR))


def create_allocator(vector_count: int) -> Callable[[], Pointer]:
    """Its result is uninitialized memory on the caller's stack."""

    def allocate(builder: Builder) -> Pointer:
        vectors = cgutils.alloca_once(builder, _VECTOR, vector_count)
        return builder.bitcast(vectors, _FLOAT.as_pointer())

    return _define_intrinsic(types.CPointer(types.float32))(allocate)


@_define_intrinsic(types.void)
def prefetch(builder: Builder, pointer: Pointer) -> None:
    is_write, locality, is_data = map(_LANE_INDEX, (0, 3, 1))
    _call_llvm(builder, "prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)


@_define_intrinsic(_sums_type)
def create_sums(builder: Builder) -> Sums:
    return ir.ArrayType(_VECTOR, PANEL)(None)


@_define_intrinsic(types.void)
def accumulate_sums(builder: Builder, sums: Sums, target: Pointer) -> None:
    """Adds them to PANEL consecutive vectors."""
    for n, vector in enumerate(cgutils.unpack_tuple(builder, sums)):
        _store(builder, target, builder.fadd(_load(builder, target, _VECTOR, n), vector), n)


@_define_intrinsic(types.void)
def store_sums(builder: Builder, sums: Sums, target: Line) -> None:
    for n, pointer in enumerate(_list_target_pointers(builder, target, PANEL)):
        _store(builder, pointer, builder.extract_value(sums, n))


@_define_intrinsic(_sums_type)
def add_scaled(
    builder: Builder, sums: Sums, vector: Pointer, factors: Pointer, stride: Any
) -> Sums:
    """sums[n] + vector * factors[n * stride], with scalar factors."""
    operand, results = _load(builder, vector), []
    for n, total in enumerate(cgutils.unpack_tuple(builder, sums)):
        pointer = builder.gep(factors, [builder.mul(_INDEX(n), stride)])
        factor = _load(builder, pointer, ir.VectorType(_FLOAT, 1))
        factor = _shuffle(builder, factor, factor, [0] * LANES)
        results.append(_multiply_add(builder, operand, factor, total))
    return cgutils.pack_array(builder, results)


@_define_intrinsic(_sums_type)
def add_products(builder: Builder, sums: Sums, vector: Pointer, factors: Line, offset: Any) -> Sums:
    """sums[n] + vector * (factors[n] at `offset`). A sum out of bounds is meaningless."""
    operand, results = _load(builder, vector), []
    for n, pointer in enumerate(_list_pointers(builder, factors, PANEL, factors.data)):
        factor = _load(builder, builder.gep(pointer, [offset]))
        results.append(_multiply_add(builder, operand, factor, builder.extract_value(sums, n)))
    return cgutils.pack_array(builder, results)


@_define_intrinsic(types.void)
def accumulate_lanes(builder: Builder, sums: Sums, target: Pointer) -> None:
    """Adds all lanes of sums[n] to target[n]."""
    name = f"vector.reduce.fadd.v{LANES}f32"
    for n, vector in enumerate(cgutils.unpack_tuple(builder, sums)):
        start = _load(builder, target, _FLOAT, n)
        total = _call_llvm(builder, name, _FLOAT, start, vector, fastmath=["reassoc"])
        _store(builder, target, total, n)


@_define_intrinsic(types.void)
def transpose_vectors(builder: Builder, source: Line, target: Line) -> None:
    """Lane j of source[i] becomes lane i of target[j], for LANES vectors."""
    sources = _list_pointers(builder, source, LANES)
    targets, size = _list_target_pointers(builder, target, LANES), _CHUNK.count
    for i, j in np.ndindex(_CHUNK_COUNT, _CHUNK_COUNT):
        rows = [_load(builder, pointer, _CHUNK, j) for pointer in sources[i * size :][:size]]
        # Each round exchanges one bit of the row index with that of the lane index.
        for bit in (8, 4, 2, 1)[_CHUNK_COUNT - 1 :]:
            low = [lane - bit + size if lane & bit else lane for lane in range(size)]
            high = [lane + bit for lane in low]
            rows = [
                _shuffle(builder, rows[n & ~bit], rows[n | bit], high if n & bit else low)
                for n in range(size)
            ]
        for pointer, row in zip(targets[j * size :], rows, strict=False):
            _store(builder, pointer, row, i)


def create_transform(matrix: np.ndarray) -> Callable[[Line, Line], None]:
    """An unrolled `target = matrix @ source`, without the matrix's zeros."""

    def combine_vectors(builder: Builder, coefficients: np.ndarray, vectors: list) -> Any:
        total = _CHUNK([-0.0] * _CHUNK.count)  # LLVM drops this term, and any factor of 1.
        for n in sorted(coefficients.nonzero()[0], key=lambda n: coefficients[n] != 1):
            factor = _CHUNK([float(coefficients[n])] * _CHUNK.count)
            total = _multiply_add(builder, vectors[n], factor, total)
        return total

    def transform(builder: Builder, source: Line, target: Line) -> None:
        sources = _list_pointers(builder, source, matrix.shape[1])
        targets = _list_target_pointers(builder, target, len(matrix))
        for chunk in range(_CHUNK_COUNT):
            vectors = [_load(builder, pointer, _CHUNK, chunk) for pointer in sources]
            for coefficients, pointer in zip(matrix, targets, strict=True):
                _store(builder, pointer, combine_vectors(builder, coefficients, vectors), chunk)

    return _define_intrinsic(types.void)(transform)
