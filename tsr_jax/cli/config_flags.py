"""Builds a config from --config and its --config.KEY=VALUE overrides."""

import argparse
import ast
import logging
import sys
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from tsr_jax import config as configs
from tsr_jax import run_directory
from tsr_jax.cli import command
from tsr_jax.errors import UserError

logger = logging.getLogger(__name__)

_HELP = f"A config file, a run's run.json, or one of {', '.join(configs.NAMES)}."


def parse_config_flags(
    flag_values: flags.FlagValues, arguments: list[str], usage: str | None
) -> tuple[ConfigDict, Path]:
    """Also sets the other flags in `flag_values`, or answers --help."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    known, arguments = parser.parse_known_args(arguments)
    if not known.config or command.HELP_FLAGS & set(arguments):
        flags.DEFINE_string("config", None, _HELP, flag_values)
        command.print_help_if_requested(flag_values, arguments, usage)
        raise UserError(f"--config is missing. {_HELP}")

    path = configs.find_config_file(known.config)
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)  # A config may name the modules beside it.
    is_run_record = path.name == run_directory.RECORD_FILE
    config = run_directory.read_config(path.parent) if is_run_record else configs.load(str(path))
    keys = [
        a.removeprefix("--config.").partition("=")[0]
        for a in arguments
        if a.startswith("--config.")
    ]
    original_name = config.model.name
    arguments = [argument for argument in arguments if not _add_open_key(config, argument)]
    try:
        config_flags.DEFINE_config_dict(
            "config", config, _HELP, flag_values, sys_argv=["tsr", *arguments]
        )
        command.parse_flags(flag_values, arguments, usage)
    except (AttributeError, KeyError, IndexError, TypeError) as error:
        raise UserError(f"Invalid setting: {str(error).splitlines()[0]}") from None

    if config.model.name != original_name:
        _drop_foreign_options(config, keys)
    if config.train.start_from and any(key.startswith(("model.", "input.")) for key in keys):
        from tsr_jax.training import finetuning

        # Only here can a flag that repeats a default be told from the default.
        if start_model := finetuning.read_start_model(config):
            finetuning.require_same_network(config, start_model, keys)
    return config, path


def _add_open_key(config: ConfigDict, argument: str) -> bool:
    """Applies `argument` if it sets a keyword argument for the user's code, of any type."""
    key, separator, text = argument.removeprefix("--config.").partition("=")
    is_open = argument.startswith("--config.") and key.startswith(configs.OPEN_SECTIONS)
    if not (is_open and separator) or key in dict(configs.flatten_config(config)) or "[" in key:
        return False
    *section_names, name = key.split(".")
    with config.unlocked():
        section = config
        for section_name in section_names:
            if section_name not in section:
                section[section_name] = ConfigDict()
            section = section[section_name]
            if not isinstance(section, ConfigDict):
                raise UserError(f"Cannot set config.{key}: {section_name} is not a section.")
        section[name] = _parse_literal(text)
    return True


def _parse_literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return text


def _drop_foreign_options(config: ConfigDict, explicit_keys: list[str]) -> None:
    """A flag has replaced the network, so the config file's options may be for the old one."""
    from tsr_jax.models import registry

    network_class = registry.find_network_class(config.model.name, allow_import=True)
    for key in set(config.model) - {"name"}:
        if f"model.{key}" not in explicit_keys and not registry.accepts_option(network_class, key):
            logger.info(
                "%s has no option %s, so config.model.%s is unset.", config.model.name, key, key
            )
            with config.unlocked():
                del config.model[key]
