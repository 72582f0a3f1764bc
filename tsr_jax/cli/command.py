"""What the commands share: flag parsing, logging to stderr, and errors without a traceback."""

import atexit
import dataclasses
import gc
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from absl import flags
from tqdm import tqdm

from tsr_jax import imports
from tsr_jax.errors import UserError

if TYPE_CHECKING:
    from tsr_jax.inference.results import Prediction, Sign
    from tsr_jax.inference.tracker.records import Track

HELP_FLAGS = {"-h", "--help", "--helpfull"}


def run_main(main: Callable[[list[str]], int | None]) -> None:
    """Calls a command with the program's arguments, and exits with its status."""
    # Garbage collection during JAX's imports, and again at exit, is a quarter of a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.path.append(os.getcwd())  # For the user's modules. Last, so that they shadow no library.
    # tf.data warns whenever a prefetched batch waits for a slow step. Importing JAX would set 1.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    logger = logging.getLogger("tsr_jax")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and TFDS log verbosely through it.
    try:
        status = main(sys.argv[1:])
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.", file=sys.stderr)
        status = 130
    sys.exit(status)


def print_help_if_requested(
    flag_values: flags.FlagValues, arguments: list[str], usage: str | None
) -> None:
    if HELP_FLAGS & set(arguments):
        print(usage, *(f"  --{name:<16}{flag_values[name].help}" for name in flag_values), sep="\n")
        sys.exit(0)


def parse_flags(
    flag_values: flags.FlagValues, arguments: list[str], usage: str | None, *, operands: str = ""
) -> list[str]:
    """Sets the flags, and imports what --import names. Returns the operands, if any are allowed."""
    print_help_if_requested(flag_values, arguments, usage)
    try:
        remaining = flag_values(["tsr", *arguments])[1:]
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.?')}. See --help.") from None
    if remaining and not operands:
        raise UserError(f"Unexpected argument {remaining[0]!r}. Flags look like --name=value.")
    if operands and not remaining:
        raise UserError(f"Name at least one {operands}. See --help.")
    for module_name in flag_values.flag_values_dict().get("import", ()):
        imports.import_module(module_name, "--import")
    return remaining


def define_import_flag(flag_values: flags.FlagValues) -> None:
    help_text = "A module that defines a stored model's network. May be repeated."
    flags.DEFINE_multi_string("import", [], help_text, flag_values)


def define_model_flags(flag_values: flags.FlagValues) -> None:
    help_text = "germany (default), gtsrb, a run directory or a model file."
    flags.DEFINE_string("model", None, help_text, flag_values)
    define_import_flag(flag_values)


def define_detection_flags(flag_values: flags.FlagValues) -> None:
    define_model_flags(flag_values)
    flags.DEFINE_string("detector", None, "A detector's run directory or model file.", flag_values)
    help_text = "The least objectness of a sign, from 0 to 1. Default: 0.5."
    flags.DEFINE_float("min_confidence", None, help_text, 0, 1, flag_values)


def get_min_confidence(flag_values: flags.FlagValues) -> float:
    """The default is not the flag's, because its module imports JAX."""
    from tsr_jax.inference.predictor import MIN_CONFIDENCE

    return MIN_CONFIDENCE if flag_values.min_confidence is None else flag_values.min_confidence


def print_results(
    results: Iterable[Any],
    format_result: Callable[[Any], str],
    *,
    as_json: bool,
    unit: str = "images",
) -> int:
    """Prints a line for each result, and returns the exit status."""
    from tsr_jax.inference.results import Failure

    has_failure = False
    # On a terminal the lines themselves show the progress.
    for result in tqdm(results, unit=f" {unit}", delay=1, disable=sys.stdout.isatty() or None):
        has_failure |= isinstance(result, Failure)
        if as_json:
            fields = {"file": result.file} if result.file else {}
            print(
                json.dumps(fields | dataclasses.asdict(result, dict_factory=_omit_none)), flush=True
            )
        elif isinstance(result, Failure):
            print(escape_control_characters(f"{result.file}: {result.error}"), file=sys.stderr)
        else:
            print(escape_control_characters(format_result(result)), flush=True)
    return int(has_failure)


def _omit_none(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None}


def format_prediction(prediction: Prediction | Sign | Track) -> str:
    text = f"{prediction.name} ({prediction.confidence:.1%})"
    text = text if prediction.known else f"unknown; nearest is {text}"
    return f"{text} at {list(prediction.box)}" if prediction.box else text


def escape_control_characters(text: str) -> str:
    """A file name must not send escape sequences to the terminal, or start a line of its own."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
