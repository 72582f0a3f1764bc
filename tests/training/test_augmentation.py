import jax
import numpy as np
import pytest
from helpers import draw_photo

from tsr_jax import config, images, signs
from tsr_jax.models import network
from tsr_jax.training import mixing
from tsr_jax.training.augmentation import EFFECTS, augment_batch

LABELS = np.tile(np.arange(43, dtype=np.int32), 4)
IMAGES = np.stack([images.resize_image(draw_photo(int(label)), 16) for label in LABELS])


def augment_images(classes=signs.NAMES, zoom=1.0, **strengths):
    settings = config.base()
    settings.input.update(stored=16, size=16, zooms=(zoom,))
    settings.augment.update(strengths)
    augment = jax.jit(lambda b: augment_batch(b, jax.random.key(0), settings, classes, None))
    batch = jax.device_get(augment({"image": IMAGES, "label": LABELS}))
    return batch["image"], batch["label"]


def test_off_by_default():
    outputs, labels = augment_images()
    assert (outputs == IMAGES).all() and (labels == LABELS).all()


@pytest.mark.parametrize("name", ["pose", *EFFECTS])
def test_each_setting_changes_pixels_within_range_and_no_label(name):
    outputs, labels = augment_images(**{name: 1.5})
    assert (abs(outputs - IMAGES).max(axis=(1, 2, 3)) > 5).mean() > 0.15
    assert outputs.min() >= 0 and outputs.max() <= 255 and (labels == LABELS).all()


def test_mirroring_swaps_labels_and_skips_other_signs():
    outputs, labels = augment_images(mirror=1.0)
    swaps = {19: 20, 33: 34, 36: 37, 38: 39}
    swaps |= {b: a for a, b in swaps.items()}
    swaps |= {label: label for label in (11, 12, 13, 15, 17, 18, 22, 26, 30, 35)}
    for image, output, label, new_label in zip(IMAGES, outputs, LABELS, labels, strict=True):
        assert new_label == swaps.get(label, label)
        np.testing.assert_allclose(output, image[:, ::-1] if label in swaps else image, atol=0.5)


def test_a_users_classes_are_never_mirrored():
    outputs, labels = augment_images(tuple(map(str, range(43))), mirror=1.0, nonsense=0.9)
    np.testing.assert_allclose(outputs, IMAGES, atol=0.5)
    assert (labels == LABELS).all()


def test_mirrored_text_is_an_outlier():
    outputs, labels = augment_images(nonsense=0.9)
    is_changed = labels != LABELS
    assert set(labels[is_changed]) == {-1} and set(LABELS[is_changed]) == set(signs.TEXT_CLASS_IDS)
    np.testing.assert_allclose(outputs[is_changed], IMAGES[is_changed, :, ::-1], atol=0.5)


def test_training_is_centered_on_the_crop_that_inference_uses():
    outputs, _ = augment_images(zoom=0.8, pose=1e-9)
    expected = network.get_network_input(IMAGES[0], {"size": 16, "zooms": [0.8]})
    np.testing.assert_allclose(outputs[0], expected, atol=0.6)


def test_exactly_the_replaced_images_are_labeled_as_outliers():
    batch = {"image": IMAGES.astype("f4"), "label": LABELS}
    batch = jax.jit(lambda b: mixing.insert_outliers(b, jax.random.key(0), 0.3))(batch)
    is_replaced = (batch["image"] != IMAGES).any(axis=(1, 2, 3))
    assert (batch["label"] == np.where(is_replaced, -1, LABELS)).all()
    assert is_replaced.mean() == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0.0), (0.0, 1.0), (0.4, 1.0)])
def test_targets_mix_in_the_proportion_of_the_pixels(mixup, cutmix):
    targets = np.eye(3, dtype="f4")[np.arange(60) % 3]
    inputs = np.broadcast_to(targets[:, None, None], (60, 16, 16, 3))  # One channel per class.
    mix = jax.jit(lambda *batch: mixing.mix_examples(*batch, jax.random.key(0), mixup, cutmix))
    outputs, mixed_targets = mix(inputs, targets)
    np.testing.assert_allclose(outputs.mean(axis=(1, 2)), mixed_targets, atol=1e-5)
    assert abs(mixed_targets - targets).mean() > 0.1
    assert (outputs == outputs.round()).all() == (not mixup)
