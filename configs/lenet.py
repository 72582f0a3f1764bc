"""LeNet-5, as published for GTSRB. No augmentation.

    python main.py --config=configs/lenet.py

docs/results.md has its accuracy.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.model.name = "lenet.LeNet"
    config.optimizer.name = "adam"
    config.optimizer.rate = 1e-3
    config.train.batch_size = 128
    config.train.epochs = 20
    return config.lock()
