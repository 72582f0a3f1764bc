"""The shortest way past human accuracy on a CPU.

    python main.py --config=configs/fast.py

docs/speed.md has its time and its accuracy.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.data.balance = 0.6
    config.input.stored = 48
    config.input.size = 32
    config.input.zooms = (0.72, 0.64, 0.8)
    config.model.name = "signnet.SignNet"
    config.model.widths = (24, 48, 64)
    config.augment.update(pose=0.6, light=0.6, blur=0.6, shadow=0.6, occlusion=0.6, mirror=0.5)
    config.optimizer.name = "muon"
    config.optimizer.rate = 0.014
    config.optimizer.muon_rate = 0.045
    config.optimizer.schedule = "linear"
    config.optimizer.warmup = 0.05
    config.optimizer.beta2 = 0.99
    config.optimizer.weight_decay = 0.02
    config.train.batch_size = 64
    config.train.epochs = 1.3
    config.train.label_smoothing = 0.2
    config.train.validation_epochs = 0
    return config.lock()
