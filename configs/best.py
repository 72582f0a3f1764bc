"""The recipe of the shipped model. docs/model-card.md has its exact commands and its scores.

python main.py --config=configs/best.py
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.data.extra = "lookalikes"
    config.data.balance = 0.5
    config.input.stored = 80
    config.input.size = 64
    config.input.zooms = (0.85,)
    config.model.name = "signnet.SignNet"
    config.model.widths = (24, 48, 96, 128)
    config.augment.update(pose=1.3, light=1.1, blur=1.1, shadow=1.1, occlusion=1.1)
    config.augment.update(mirror=0.5, nonsense=0.02)
    config.optimizer.name = "muon"
    config.optimizer.rate = 3e-3
    config.optimizer.muon_rate = 0.015
    config.optimizer.schedule = "linear"
    config.optimizer.warmup = 0.03
    config.optimizer.beta2 = 0.99
    config.optimizer.weight_decay = 0.02
    config.train.batch_size = 64
    config.train.epochs = 24
    config.train.label_smoothing = 0.1
    return config.lock()
