"""The recipe of the shipped detector. It locates signs of any shape for a classifier.

    python main.py --config=configs/detector.py --config.data.source=SCENES \\
        --config.data.extra=GTSRB --config.data.templates=TEMPLATES

The signs of `extra` and `templates` are pasted into the scenes. docs/detect.md has the exact
commands, the training time and the scores.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.task = "detection"
    config.input.stored = 1280
    config.input.size = 96
    config.model.name = "finder.Finder"
    config.model.widths = (24, 32, 48)
    config.augment.update(light=1.2, blur=0.25, shadow=0.6, occlusion=0.4)
    config.optimizer.name = "muon"
    config.optimizer.rate = 3e-3
    config.optimizer.muon_rate = 0.02
    config.optimizer.schedule = "linear"
    config.optimizer.warmup = 0.03
    config.optimizer.beta2 = 0.99
    config.optimizer.weight_decay = 0.02
    config.train.batch_size = 64
    config.train.epochs = 40
    return config.lock()
