"""Records what made a run: library versions, git state, and the user's source files."""

import importlib.metadata
import logging
import platform
import subprocess
import sys
from pathlib import Path

from ml_collections import ConfigDict

import tsr_jax
from tsr_jax import files, run_directory

logger = logging.getLogger(__name__)

_PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_PACKAGE_DIRECTORY = Path(tsr_jax.__file__).resolve().parent


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "tsr_jax": tsr_jax.__version__}
    return versions | {name: importlib.metadata.version(name) for name in _PACKAGES}


def record_provenance(
    workdir: Path, config: ConfigDict, config_path: Path | None, history: list[dict]
) -> list[dict]:
    """Copies the sources into the run. Returns `history`, extended if anything has changed."""
    paths = _find_user_modules(config) | ({"config": config_path} if config_path else {})
    sources = {}
    for name, path in paths.items():
        content = path.read_bytes()
        sources[name] = f"{name}-{files.compute_hex_hash(content)[:8]}.py"
        (workdir / run_directory.SOURCE_DIRECTORY).mkdir(exist_ok=True)
        files.write_atomically(workdir / run_directory.SOURCE_DIRECTORY / sources[name], content)
    is_checkout = (_PACKAGE_DIRECTORY.parent / ".git").exists()
    entry = {
        "git": _get_git_state(Path.cwd()),
        "tsr_jax_git": _get_git_state(_PACKAGE_DIRECTORY) if is_checkout else None,
        "sources": sources,
    }
    previous_sources = history[-1]["sources"] if history else {}
    if changed := [
        name for name in sources if previous_sources.get(name, sources[name]) != sources[name]
    ]:
        logger.warning(
            "The source of %s has changed since this run last trained. Both versions are in %s.",
            *(", ".join(changed), workdir / run_directory.SOURCE_DIRECTORY),
        )
    return history if history[-1:] == [entry] else [*history, entry]


def _find_user_modules(config: ConfigDict) -> dict[str, Path]:
    """The modules that the config names, and the imported modules of the same source trees."""
    import_paths = [config.model.name, config.train.loss, config.optimizer.name]
    import_paths += map(str.strip, config.augment.extra.split(","))
    named_packages = {path.partition(".")[0] for path in import_paths if "." in path}
    named_packages -= {"optax", "tsr_jax"}  # Their versions are recorded.
    if not named_packages & sys.modules.keys():
        return {}
    modules = {
        name: Path(file).resolve()
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__")) and file.endswith(".py")
    }
    # The entry of sys.path that each module was imported from.
    roots = {
        name: path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
        for name, path in modules.items()
    }
    is_named = {name: name.partition(".")[0] in named_packages for name in modules}
    user_roots = {roots[n] for n in modules if is_named[n] and roots[n].name != "site-packages"}
    return {
        name: path
        for name, path in sorted(modules.items())
        if (is_named[name] or (roots[name] in user_roots and not name.startswith("__")))
        and path.is_file()
        and not path.is_relative_to(_PACKAGE_DIRECTORY)
    }


def _get_git_state(directory: Path) -> dict | None:
    """None outside a repository, or without git."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, cwd=directory, capture_output=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        return None
    lines = status.splitlines()
    is_dirty = any(not line.startswith(b"#") for line in lines)
    return {"commit": lines[0].split()[-1].decode(), "dirty": is_dirty}
