"""Fine-tunes the default model on your own signs.

    python main.py --config=configs/finetune.py --config.data.source=PATH

The network and its input size come from the start model. docs/data.md has its scores.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.train.start_from = "germany"
    config.data.keep = 10
    config.data.least_epoch = 2000
    config.data.balance = 0.5
    config.augment.update(pose=1.0, light=1.0, blur=1.0, shadow=1.0, occlusion=1.0, mirror=0.5)
    config.augment.outliers = 0.06
    config.optimizer.name = "muon"
    config.optimizer.rate = 0.012
    config.optimizer.muon_rate = 0.003
    config.optimizer.schedule = "linear"
    config.optimizer.beta2 = 0.99
    config.train.batch_size = 32
    config.train.epochs = 3.3
    config.train.label_smoothing = 0.1
    config.train.validation_epochs = 0
    return config.lock()
