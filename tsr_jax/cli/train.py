"""Trains a network, or resumes the run in --workdir.

  python main.py --config=configs/lenet.py [--workdir=runs/lenet] [--config.KEY=VALUE ...]
  tsr train --config=lenet ...

Common settings (docs/training.md explains all of them):
  --config.data.source=gtsrb|drawn|PATH   --config.train.epochs=N   --config.seed=N
  --config.train.batch_size=N             --config.model.name=package.module.Class
"""

import logging
from pathlib import Path

from absl import flags

from tsr_jax.cli import command, config_flags


def main(arguments: list[str]) -> None:
    flag_values = flags.FlagValues()
    flags.DEFINE_string("workdir", None, "The run directory. Default: runs/CONFIG.", flag_values)
    command.define_import_flag(flag_values)
    config, config_path = config_flags.parse_config_flags(flag_values, arguments, __doc__)
    is_run_record = config_path.suffix == ".json"
    default_workdir = config_path.parent if is_run_record else Path("runs", config_path.stem)

    from tsr_jax import runtime
    from tsr_jax.config_validation import validate_config
    from tsr_jax.train import train_and_evaluate
    from tsr_jax.training import cluster, distributed

    validate_config(config)
    runtime.configure_process()
    distributed.configure_cpu_devices(config)
    if cluster.get_host_index(config.hosts):  # The other hosts log only their own errors.
        logging.getLogger("tsr_jax").setLevel(logging.WARNING)
    workdir = flag_values.workdir or default_workdir
    train_and_evaluate(config, workdir, config_path=None if is_run_record else config_path)
