"""Builds a model from one image for each class. It needs no photos.

    python main.py --config=configs/templates.py --config.data.templates=DIRECTORY_OR_ZIP

docs/templates.md has its time and its accuracy.
"""

from ml_collections import ConfigDict

from tsr_jax.config import load


def get_config() -> ConfigDict:
    config = load("fast")
    config.data.source = ""
    config.data.rendered = 4000
    config.data.framing = (1.0, 1.7)
    config.data.balance = 0.0
    config.input.update(stored=64, size=48, zooms=(0.74, 0.66, 0.82))
    config.model.widths = (24, 48, 96)
    config.optimizer.update(rate=0.006, muon_rate=0.025, warmup=0.03)
    config.train.label_smoothing = 0.1
    config.train.epochs = 2
    return config
