"""Trains and evaluates a grid of settings times seeds, and compares the runs.

  tsr sweep --config=fast --grid=optimizer.rate=3e-3,6e-3 [--grid=...] --seeds=3 --workdir=DIR
            [--config.KEY=VALUE ...] [--executor=local|slurm]

A grid value may be a tuple or a quoted string: --grid="input.zooms=(1.0,),(0.9,1.0)".
--grid=config=A,B varies the config file. Run the same command again to resume.
"""

import re
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from tsr_jax.cli import command, config_flags
from tsr_jax.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


def main(arguments: list[str]) -> int:
    config_arguments, sweep_arguments = _separate_config_arguments(arguments)
    flag_values = flags.FlagValues()
    flags.DEFINE_multi_string(
        "grid", [], "KEY=VALUE,VALUE,... Repeat it for each key.", flag_values
    )
    flags.DEFINE_integer(
        "seeds", 1, "Seeds per grid point. Default: 1.", 1, flag_values=flag_values
    )
    flags.DEFINE_string("workdir", None, "Receives the runs and the comparison.", flag_values)
    flags.DEFINE_enum("executor", "local", ["local", "slurm"], "Default: local.", flag_values)
    flags.DEFINE_integer(
        "workers", None, "Limits simultaneous local runs.", 1, flag_values=flag_values
    )
    flags.DEFINE_multi_string("slurm", [], "A submitit parameter: gpus_per_node=1.", flag_values)
    flags.DEFINE_bool("stress", False, "Evaluates each run under corruptions too.", flag_values)
    flags.DEFINE_enum("attack", None, ["pgd"], "Evaluates each run under attack too.", flag_values)
    command.define_import_flag(flag_values)
    command.parse_flags(flag_values, sweep_arguments, __doc__)
    if not flag_values.workdir:
        raise UserError("--workdir is missing. It receives the runs and the comparison.")
    if flag_values.slurm and flag_values.executor != "slurm":
        raise UserError("--slurm needs --executor=slurm.")
    grid = {
        key: split_values(text)
        for key, text in _parse_assignments(flag_values.grid, "grid").items()
    }
    for key in grid:
        if key == "seed":
            raise UserError(
                "--grid cannot vary the seed. Use --seeds=COUNT and --config.seed=FIRST."
            )
        if _get_flag_name(key) in (argument.partition("=")[0] for argument in config_arguments):
            raise UserError(f"{key} is set by both --grid and {_get_flag_name(key)}.")
    slurm_options = {
        key: int(text) if text.isdecimal() else text
        for key, text in _parse_assignments(flag_values.slurm, "slurm").items()
    }

    def load_config(overrides: Mapping[str, str]) -> tuple[ConfigDict, Path]:
        extra_arguments = [f"{_get_flag_name(key)}={value}" for key, value in overrides.items()]
        all_arguments = [*config_arguments, *extra_arguments]
        return config_flags.parse_config_flags(flags.FlagValues(), all_arguments, __doc__)

    from tsr_jax import sweep

    workdir = Path(flag_values.workdir).expanduser()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        causes = sweep.execute_runs(
            sweep.plan_runs(grid, flag_values.seeds, load_config),
            workdir,
            evaluation_options={"stress": flag_values.stress, "attack": flag_values.attack},
            module_names=flag_values["import"].value or (),
            max_worker_count=flag_values.workers,
            slurm_options=slurm_options if flag_values.executor == "slurm" else None,
        )
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    try:
        _print_comparison([workdir / name for name, cause in causes.items() if not cause], workdir)
    finally:
        for name, cause in causes.items():
            if cause:
                lines = [
                    f"Failed: {name} (log: {workdir / name / sweep.LOG_FILE})",
                    *cause.splitlines(),
                ]
                print(*map(command.escape_control_characters, lines), sep="\n  ", file=sys.stderr)
    return int(any(causes.values()))


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes, and unquotes each whole value."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise UserError(f"--grid has unbalanced brackets in {text!r}.")
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for value in values]


def _separate_config_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns --config and --config.KEY with their values, and the other arguments."""
    config_arguments, other_arguments, expects_value = list[str](), list[str](), False
    for argument in arguments:
        is_config_flag = bool(re.match(r"--(no)?config($|[.=])", argument))
        is_value = expects_value and not argument.startswith("--")
        (config_arguments if is_config_flag or is_value else other_arguments).append(argument)
        expects_value = is_config_flag and "=" not in argument
    return config_arguments, other_arguments


def _parse_assignments(texts: list[str], flag_name: str) -> dict[str, str]:
    assignments = {}
    for text in texts:
        key, _, value = text.removeprefix("config.").partition("=")
        if not key or not value:
            raise UserError(f"--{flag_name} takes KEY=VALUE, got {text!r}.")
        if key in assignments:
            raise UserError(f"--{flag_name} sets {key} twice.")
        assignments[key] = value
    return assignments


def _get_flag_name(key: str) -> str:
    return "--config" if key == "config" else f"--config.{key}"


def _print_comparison(run_paths: list[Path], workdir: Path) -> None:
    from tsr_jax import compare
    from tsr_jax.reports import tables

    if run_paths:
        table, findings, report_path = compare.compare(run_paths, workdir, origin="sweep")
        lines = [*tables.format_text_table(table), *findings, f"Report: {report_path}"]
        print(*map(command.escape_control_characters, lines), sep="\n")
