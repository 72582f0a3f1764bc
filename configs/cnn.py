"""The published three-block network with BatchNorm and dropout. No augmentation.

    python main.py --config=configs/cnn.py

docs/results.md has its time and its accuracy.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.input.stored = config.input.size = 50
    config.model.name = "cnn.CNN"
    config.optimizer.name = "adam"
    config.optimizer.rate = 1e-3
    config.optimizer.weight_decay = 1e-3
    config.train.batch_size = 64
    # These were not published. They were chosen on validation data.
    config.input.zooms = (0.7,)  # Crops the border around the sign.
    config.model.convs = (1, 1, 1)
    config.model.dense = 256
    config.model.dropout = 0.5
    config.optimizer.schedule = "linear"
    config.optimizer.warmup = 0.05
    config.data.balance = 0.5
    config.train.label_smoothing = 0.1
    config.train.epochs = 2.5
    config.train.validation_epochs = 0
    return config.lock()
