"""The recipe of the default model. docs/model-card.md has its exact command and its scores.

python main.py --config=configs/germany.py --config.data.templates=TEMPLATES
"""

from ml_collections import ConfigDict

from tsr_jax.config import load


def get_config() -> ConfigDict:
    config = load("best")
    config.train.start_from = "gtsrb"
    config.data.extra = ""
    config.data.validation = 0.0  # The start model has trained on all of GTSRB.
    config.data.rendered = 400
    config.data.framing = (0.78, 1.55)
    config.data.balance = 0.0
    config.augment.update(pose=1.1, light=0.9, blur=0.8, shadow=1.0, occlusion=1.0, nonsense=0.01)
    config.optimizer.muon_rate = 0.01
    config.train.epochs = 4
    return config
