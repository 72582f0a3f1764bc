"""Classifies the sign in each image. In a wider scene, the shipped model takes the largest.

tsr predict [--model=RUN] [--json] FILE|DIR...
"""

from typing import TYPE_CHECKING

from absl import flags

import tsr_jax
from tsr_jax.cli import command

if TYPE_CHECKING:
    from tsr_jax.inference.results import Prediction


def main(arguments: list[str]) -> int:
    flag_values = flags.FlagValues()
    command.define_model_flags(flag_values)
    flags.DEFINE_bool("json", False, "Prints one JSON object per line.", flag_values)
    paths = command.parse_flags(flag_values, arguments, __doc__, operands="file or directory")

    from tsr_jax import runtime

    runtime.configure_process()
    results = tsr_jax.load(flag_values.model).stream(paths)
    return command.print_results(results, _format_result, as_json=flag_values.json)


def _format_result(prediction: Prediction) -> str:
    frame = "" if prediction.frame is None else f", frame {prediction.frame}"
    return f"{prediction.file}{frame}: {command.format_prediction(prediction)}"
