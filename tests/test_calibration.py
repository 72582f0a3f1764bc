import numpy as np
import pytest

from tsr_jax import calibration


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_the_temperature_is_recovered(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (5000, 40))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fitted = calibration.fit_calibration(logits * temperature, labels)
    assert fitted.temperature == pytest.approx(temperature, rel=0.05)
    assert temperature < 1 or fitted.is_known(logits * temperature).mean() >= 0.995


def test_zero_validation_errors_give_no_certainty_and_outliers_move_the_threshold():
    labels = np.arange(40) % 20
    logits, outliers = 6 * np.eye(20)[labels], np.zeros((10, 20))
    fitted = calibration.fit_calibration(np.r_[logits, outliers], np.r_[labels, [-1] * 10])
    assert 0.9 < fitted.compute_probabilities(logits).max() < 0.99
    assert fitted.threshold == pytest.approx((0.5 / 20) ** 0.5) and fitted.image_count == 40
    assert fitted.is_known(logits).all() and not fitted.is_known(outliers).any()


@pytest.mark.parametrize("class_count", [2, 3, 5, 43, 500])
@pytest.mark.parametrize("image_count", [0, 1, 50])
def test_nearly_equal_logits_are_unknown_for_any_class_count(class_count, image_count):
    rng = np.random.default_rng(class_count)
    labels = rng.integers(class_count, size=image_count)
    logits = rng.uniform(0, 8, (image_count, 1)) * np.eye(class_count)[labels]
    fitted = calibration.fit_calibration(logits, labels)
    assert not fitted.is_known(rng.uniform(0, 0.9, (100, class_count))).any()
    assert fitted.is_known(8 * np.eye(class_count)).all()


def test_illegible_rendered_images_do_not_lower_the_threshold():
    logits = np.zeros((100, 43))
    logits[10:, 0] = 8
    photos, rendered = (
        calibration.fit_calibration(logits, np.zeros(100, int), is_rendered=flag)
        for flag in (False, True)
    )
    assert photos.threshold < 0.1 < 0.3 < rendered.threshold
