"""The baseline: a small CNN with the cross-entropy loss."""

from tsr_jax.config import base


def get_config():
    config = base()
    config.model.name = "study.Classifier"
    config.model.transformer = False
    config.optimizer.name = "optax.nadam"
    config.optimizer.rate = 4e-3
    config.optimizer.schedule = "cosine"
    config.train.batch_size = 64
    config.train.epochs = 2
    config.train.validation_epochs = 0
    return config.lock()
