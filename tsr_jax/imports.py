"""Resolves the import paths in a config, such as `package.module.function`."""

import importlib
from types import ModuleType
from typing import Any

from tsr_jax.errors import UserError


def import_module(name: str, setting: str) -> ModuleType:
    """`setting` names the config key or flag that asked for the module."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{setting} needs an import path such as package.module, not {name!r}.")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"Cannot import {name} for {setting}: {error}. Run the command in the directory "
            "that contains the module, or add that directory to PYTHONPATH."
        ) from None


def import_callable(path: str, setting: str) -> Any:
    module_name, _, attribute = path.rpartition(".")
    if not module_name:
        raise UserError(f"{setting} needs an import path such as module.name, not {path!r}.")
    value = getattr(import_module(module_name, setting), attribute, None)
    if not callable(value):
        raise UserError(f"{setting} is {path}, but {module_name} has no callable {attribute!r}.")
    return value
