"""Traffic-sign recognition on JAX and Flax.

  tsr predict   classifies the sign in each image
  tsr detect    finds and classifies every sign in images and video
  tsr track     lists each physical sign of a video or a directory of frames once
  tsr train     trains a network, or resumes a run
  tsr eval      scores a model, and reports where it fails
  tsr explore   reports on a data set
  tsr sweep     trains, evaluates and compares a grid of settings and seeds
  tsr compare   compares runs
  tsr export    writes a model as ONNX

Each takes --help.
"""

import importlib

from tsr_jax.cli import command
from tsr_jax.errors import UserError

VERBS = ("predict", "detect", "track", "train", "eval", "explore", "sweep", "compare", "export")


def main() -> None:
    command.run_main(_dispatch)


def _dispatch(arguments: list[str]) -> int | None:
    if not arguments or arguments[0] in (*command.HELP_FLAGS, "help"):
        print(__doc__)
        return 0
    verb, *arguments = arguments
    if verb not in VERBS:
        raise UserError(f"tsr has no verb {verb!r}. Use one of {', '.join(VERBS)}.")
    module_name = "evaluate" if verb == "eval" else verb
    return importlib.import_module(f"tsr_jax.cli.{module_name}").main(arguments)
