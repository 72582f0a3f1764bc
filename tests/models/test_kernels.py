"""How the kernels are compiled, cached and loaded. test_layers.py checks their results."""

import sys

import numpy as np
import pytest
from helpers import draw_photo, run_command, write_file
from llvmlite import binding as llvm

from tsr_jax.models.kernels import loader, winograd

NAMES = "direct.convolve", "direct.correlate", "winograd.convolve", "winograd.correlate"


def test_the_transforms_compute_a_correlation():
    rng = np.random.default_rng(0)
    tile, kernel = rng.normal(size=6), rng.normal(size=3)
    products = (winograd.KERNEL_TRANSFORM @ kernel) * (winograd.INPUT_TRANSFORM @ tile)
    np.testing.assert_allclose(winograd.OUTPUT_TRANSFORM @ products, np.correlate(tile, kernel))


def test_only_intact_code_for_this_cpu_comes_from_the_cache(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("TSR_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(loader, "_compile_object_code", lambda *_: compiled.append(1) or b"a\nb")

    def count_compilations():
        assert loader._load_object_code(NAMES[0]) == b"a\nb"
        return len(compiled)

    assert [count_compilations(), count_compilations()] == [1, 1]
    [path] = (tmp_path / "compiled").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [count_compilations(), count_compilations()] == [2, 2]
    monkeypatch.setattr(loader, "_describe_cpu", lambda: {"cpu": "generic", "features": ""})
    assert [count_compilations(), count_compilations()] == [3, 3]
    monkeypatch.setenv("TSR_JAX_CACHE", str(path))  # No directory can be created below a file.
    assert [count_compilations(), count_compilations()] == [4, 5]


def test_numba_is_imported_only_to_compile_for_a_large_batch(tmp_path):
    photo = write_file(tmp_path / "stop.png", draw_photo(14))
    code = f"""
import sys, tsr_jax
model = tsr_jax.load()
for count in (1, 16):
    print(model.predict([{str(photo)!r}] * count)[-1].class_id, "numba" in sys.modules)
"""
    script, env = write_file(tmp_path / "script.py", code), {"TSR_JAX_CACHE": str(tmp_path)}
    assert run_command("python", script, env=env).stdout == "14 False\n14 True\n"
    assert run_command("python", script, env=env).stdout == "14 False\n14 False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="It relies on how Linux places mappings.")
def test_a_kernel_links_in_a_fragmented_address_space(tmp_path):
    code = """
import ctypes, mmap
from tsr_jax.models.kernels import loader

def reserve_memory(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))

def load_and_fragment(name, load=loader._load_object_code):
    code, start = load(name), reserve_memory(64 << 30)
    while reserve_memory(mmap.PAGESIZE) > start:
        pass
    for index in range(1, 16):  # The only free pages nearby are 4 GB apart.
        libc.munmap(ctypes.c_void_p(start + (index << 32)), ctypes.c_size_t(mmap.PAGESIZE))
    return code

libc = ctypes.CDLL(None)
libc.mmap.restype, loader._load_object_code = ctypes.c_void_p, load_and_fragment
print(loader.register_kernel("winograd.convolve"))
"""
    script = write_file(tmp_path / "script.py", code)
    assert run_command("python", script).stdout == "tsr_jax.winograd.convolve\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_kernels_compile_for_arm(name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    code = loader._compile_object_code(name, machine)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64.
