"""What the benchmarks share: running tsr_jax and the peers as commands, and storing results."""

import json
import os
import platform
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK_DIRECTORY = ROOT / "runs" / "bench"
RESULTS_DIRECTORY = Path(__file__).with_name("results")
PEER_PYTHON = os.environ.get("PEER_PYTHON", str(ROOT / ".venv-peers/bin/python"))

# The tsr_jax commands set these for themselves, so the peers get them too.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_ARENA_MAX": "1"}


def _read_cpu_info():
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def has_bfloat16():
    """Without hardware support it is emulated, and many times slower in every library."""
    return "avx512_bf16" in _read_cpu_info()


def time_command(*command, env=None):
    """Returns the command's seconds and its stdout."""
    start_time = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr[-3000:]}")
    return time.perf_counter() - start_time, process.stdout


def run_peer(script, **job):
    path = Path(__file__).with_name("peers") / script
    _, stdout = time_command(PEER_PYTHON, path, json.dumps(job), env=_MALLOC)
    return json.loads(stdout.splitlines()[-1])


def describe_cpu():
    name = re.search(r"model name\s*: (.*)", _read_cpu_info())
    cpu = name[1] if name else platform.processor()
    support = "with" if has_bfloat16() else "without"
    return f"{os.process_cpu_count()} cores of {cpu}, {support} bfloat16"


def describe_versions():
    import jax

    code = "import importlib.metadata as m; print(m.version('torch'))"
    torch_version = time_command(PEER_PYTHON, "-c", code)[1].strip().partition("+")[0]
    return f"Python {platform.python_version()}, jax {jax.__version__}, PyTorch {torch_version}"


def write_results(name, results):
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
