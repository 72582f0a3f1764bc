"""What a CPU kernel needs of XLA's foreign function interface. See xla/ffi/api/c_api.h."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from tsr_jax.models.kernels.simd import Pointer, inline

_API_MAJOR_VERSION, _API_MINOR_VERSION = 0, 3
_METADATA_EXTENSION_TYPE = 1
_ADDRESS = np.intp


class Buffer(NamedTuple):
    """A dense float32 array. All of the kernels' arrays have four axes."""

    data: Pointer
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int]  # In elements. The last axis has stride 1.


@inline
def get_pointer(buffer: Buffer, i: int, j: int, k: int) -> Pointer:
    """To the start of the last axis at these indices of the other three."""
    return buffer.data + (i * buffer.strides[0] + j * buffer.strides[1] + k * buffer.strides[2])


@inline
def fill_zeros(data: Pointer, count: int) -> None:
    for index in range(count):
        data[index] = 0


def _define_struct(**fields: Any) -> np.dtype:
    return np.dtype([("struct_size", np.uintp), *fields.items()], align=True)


def _create_cast(target_type: Any) -> Any:
    """Converts an address to a struct that refers to that memory, or to a pointer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: list) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba_type))

    is_struct = isinstance(target_type, np.dtype)
    numba_type = numba.from_dtype(target_type) if is_struct else types.CPointer(target_type)
    return intrinsic(lambda _, address: (numba_type(types.intp), emit))


_EXTENSION = _define_struct(type=np.int32, next=_ADDRESS)
_VERSION = _define_struct(extension=_ADDRESS, major=np.int32, minor=np.int32)
_METADATA = _define_struct(api_version=_VERSION, traits=np.uint32)
_BUFFER = _define_struct(
    extension=_ADDRESS, dtype=np.int32, data=_ADDRESS, rank=np.int64, dims=_ADDRESS
)
_BUFFER_LIST = _define_struct(extension=_ADDRESS, size=np.int64, types=_ADDRESS, buffers=_ADDRESS)
_CALL_FRAME = _define_struct(
    extension=_ADDRESS,
    api=_ADDRESS,
    context=_ADDRESS,
    stage=np.int32,
    arguments=_BUFFER_LIST,
    results=_BUFFER_LIST,
)
_METADATA_EXTENSION = np.dtype([("base", _EXTENSION), ("metadata", _ADDRESS)], align=True)
_VERSION_SIZE = _VERSION.itemsize

_as_call_frame, _as_buffer = _create_cast(_CALL_FRAME), _create_cast(_BUFFER)
_as_metadata_extension, _as_metadata = _create_cast(_METADATA_EXTENSION), _create_cast(_METADATA)
_as_addresses, _as_dims = _create_cast(types.intp), _create_cast(types.int64)
_as_floats = _create_cast(types.float32)


@inline
def _read_buffer(buffer_list: Any, index: int) -> Buffer:
    buffer = _as_buffer(_as_addresses(buffer_list.buffers)[index])
    dims = _as_dims(buffer.dims)
    strides = dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3]
    return Buffer(_as_floats(buffer.data), (dims[0], dims[1], dims[2], dims[3]), strides)


def compile_handler(kernel: Callable[[Buffer, Buffer, Buffer, Buffer], None]) -> Any:
    """A C function for XLA that calls `kernel` with two arguments, a result and scratch memory."""

    @numba.cfunc(types.intp(types.intp), error_model="numpy")
    def handle_call(address: int) -> int:
        frame = _as_call_frame(address)
        extension = _as_metadata_extension(frame.extension)
        if frame.extension and extension.base.type == _METADATA_EXTENSION_TYPE:
            metadata = _as_metadata(extension.metadata)  # XLA asks for this at registration.
            metadata.api_version.struct_size = _VERSION_SIZE
            metadata.api_version.major = _API_MAJOR_VERSION
            metadata.api_version.minor = _API_MINOR_VERSION
            metadata.traits = 0
        else:
            arguments, results = frame.arguments, frame.results
            first, second = _read_buffer(arguments, 0), _read_buffer(arguments, 1)
            kernel(first, second, _read_buffer(results, 0), _read_buffer(results, 1))
        return 0  # A null pointer to an error.

    return handle_call
