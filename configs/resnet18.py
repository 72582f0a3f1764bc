"""The usual baseline: ResNet-18, fine-tuned from timm's ImageNet weights.

    python main.py --config=configs/resnet18.py

The first run downloads the weights (47 MB) from the Hugging Face Hub.
"""

from ml_collections import ConfigDict

from tsr_jax.config import base


def get_config() -> ConfigDict:
    config = base()
    config.train.start_from = "hf-hub:timm/resnet18.a1_in1k"
    config.model.name = "resnet.ResNet18"
    config.input.stored = config.input.size = 64
    config.optimizer.name = "adamw"
    config.optimizer.rate = 3e-3
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup = 0.3
    config.optimizer.weight_decay = 0.05
    config.train.batch_size = 128
    config.train.epochs = 1
    config.train.label_smoothing = 0.1
    return config.lock()
