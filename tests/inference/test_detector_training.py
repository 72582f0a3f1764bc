"""From scenes with a gt.txt to a trained detector."""

import numpy as np
import pytest
from helpers import load_config, write_scenes

from tsr_jax.data.scene_set import open_scene_set
from tsr_jax.evaluate import evaluate
from tsr_jax.train import train_and_evaluate


def create_detector_config(directory, **settings):
    source = str(write_scenes(directory, 12))
    return load_config("detector", data__source=source, input__stored=256, **settings)


def test_crops_depend_only_on_their_position_and_boxes_enclose_their_signs(tmp_path):
    config = create_detector_config(tmp_path)
    sample_crops = open_scene_set(config.data, config.input).train
    crops, edges, _ = sample_crops(3, np.arange(64)).values()
    partial_crops, partial_edges, _ = sample_crops(3, np.arange(40, 48)).values()
    assert (partial_crops == crops[40:48]).all() and (partial_edges == edges[40:48]).all()
    red_masks = crops[..., 0].astype(int) - crops[..., 1] > 100
    assert red_masks.any()
    for mask, (left, top, right, bottom) in zip(red_masks, edges[:, 0], strict=True):
        y, x = np.nonzero(mask)
        assert ((x > left - 2) & (x < right + 1) & (y > top - 2) & (y < bottom + 1)).all()


@pytest.mark.slow
def test_a_detector_trains_and_is_scored_on_its_validation_scenes(gtsrb, tmp_path):
    settings = {"data__extra": str(gtsrb), "train__epochs": 3, "train__batch_size": 16}
    config = create_detector_config(tmp_path / "data", **settings)
    assert train_and_evaluate(config, tmp_path / "run")["validation_accuracy"] > 0.6
    metrics = evaluate(tmp_path / "run", report=False).metrics
    assert metrics["count"] == 2 and "validation" in metrics["part"]
    assert metrics["average_precision"]["0.5"]["any sign"] > 0.9
