"""The baseline with a spatial transformer and a focal loss."""

import baseline_config


def get_config():
    config = baseline_config.get_config().unlock()
    config.model.transformer = True
    config.train.loss = "study.compute_focal_loss"
    config.train.loss_options.gamma = 2.0
    return config.lock()
