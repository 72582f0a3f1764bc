"""Evaluates a model. See --help."""

from tsr_jax.cli import command, evaluate

if __name__ == "__main__":
    command.run_main(evaluate.main)
