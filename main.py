"""Trains a network. See --help."""

from tsr_jax.cli import command, train

if __name__ == "__main__":
    command.run_main(train.main)
