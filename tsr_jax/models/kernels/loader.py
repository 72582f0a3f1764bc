"""Gives XLA a kernel's machine code: from the disk cache, or else compiled by Numba.

Numba's own cache would need Numba's import and initialization, a second in every command. It also
misses edits to other files than the function's own, and fails if no directory is writable.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import pkgutil
import threading
from pathlib import Path

import jax
from llvmlite import binding as llvm

from tsr_jax import files

_CACHE_ERRORS = OSError, RuntimeError  # The latter if the user has no home directory.
_lock = threading.Lock()
_libraries: dict[str, llvm.ResourceTracker] = {}  # Each keeps its machine code in memory.


def register_kernel(name: str) -> str:
    """Returns the FFI target of a function in this package, such as "direct.convolve"."""
    target = f"tsr_jax.{name}"
    with _lock:
        if name not in _libraries:
            builder = llvm.JITLibraryBuilder().add_object_img(_load_object_code(name))
            library = builder.add_current_process().export_symbol(name).link(_create_linker(), name)
            handler = jax.ffi.pycapsule(ctypes.c_void_p(library[name]))
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
            _libraries[name] = library
    return target


@functools.cache
def _describe_cpu() -> dict[str, str]:
    return {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}


def _create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(**_describe_cpu(), opt=3, reloc="pic", codemodel="small")


@functools.cache
def _create_linker() -> llvm.LLJIT:
    # The default linker may put a kernel's constants out of its code's reach, and then aborts.
    return llvm.create_lljit_compiler(_create_target_machine(), use_jit_link=True)


def _get_cache_path(name: str) -> Path:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    key = repr((sources, options, _describe_cpu(), importlib.metadata.version("numba")))
    return files.get_cache_directory("compiled") / f"{name}-{files.compute_hex_hash(key.encode())}"


def _load_object_code(name: str) -> bytes:
    """A cached file starts with the hash of its code, so damaged code never runs."""
    with contextlib.suppress(*_CACHE_ERRORS):
        checksum, _, code = _get_cache_path(name).read_bytes().partition(b"\n")
        if checksum == files.compute_hex_hash(code).encode():
            return code
    code = _compile_object_code(name, _create_target_machine())
    with contextlib.suppress(*_CACHE_ERRORS):
        path = _get_cache_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, files.compute_hex_hash(code).encode() + b"\n" + code)
    return code


def _compile_object_code(name: str, machine: llvm.TargetMachine) -> bytes:
    """A kernel must have no path to an exception, which would need Numba's runtime to link."""
    from tsr_jax.models.kernels import ffi

    handler = ffi.compile_handler(pkgutil.resolve_name(f"{__package__}.{name}"))
    module = llvm.parse_assembly(handler.inspect_llvm())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.get_function(handler.native_name).name = name
    return machine.emit_object(module)
