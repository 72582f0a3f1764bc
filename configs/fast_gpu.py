"""The `fast` network at a batch size that fills a GPU.

    python main.py --config=configs/fast_gpu.py

docs/speed.md says what has been measured.
"""

from ml_collections import ConfigDict

from tsr_jax.config import load


def get_config() -> ConfigDict:
    config = load("fast")
    config.optimizer.rate = 0.012
    config.optimizer.muon_rate = 0.05
    config.train.batch_size = 512
    config.train.epochs = 3
    return config
