import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import draw_photo

from tsr_jax.evaluation import adversarial, robustness


@pytest.mark.parametrize("size", [32, 96])
@pytest.mark.parametrize("name", robustness.CORRUPTIONS)
def test_a_corruption_is_reproducible_and_grows_with_its_severity(name, size):
    images = np.stack([draw_photo(label).resize((size, size)) for label in (1, 14, 25, 38)])
    results = [robustness.corrupt_images(images, name, severity) for severity in range(1, 6)]
    distances = [np.square(result - images.astype(float)).mean() for result in results]
    assert (np.diff([0, *distances]) > 0).all()
    assert results[0].shape == images.shape and results[0].dtype == np.uint8
    assert (robustness.corrupt_images(images, name, 5) == results[-1]).all()


def test_the_mean_leaves_out_the_clean_accuracy():
    def predict_from_brightness(images):
        return np.c_[images.mean(axis=(1, 2, 3)), np.full(len(images), 99)]

    images = np.full((1, 32, 32, 3), 255, np.uint8)
    result = robustness.measure_corruption_accuracy(predict_from_brightness, images, np.array([0]))
    assert result["stress"]["darkness"] == [1, 1, 0, 0, 0, 0]
    assert result["stress_mean"] == pytest.approx(1 - 4 / 55)


@pytest.mark.parametrize("logit_scale", [1e-3, 1e3])  # At 1e3, cross-entropy's gradient is 0.
def test_both_attacks_reach_the_optimum_of_a_linear_model_and_trace_once(logit_scale):
    rng, trace_count = np.random.default_rng(0), 0
    images = rng.integers(0, 256, (100, 4, 4, 3), np.uint8)
    weights = rng.normal(size=48).astype(np.float32)
    module = nnx.Linear(48, 2, use_bias=False, rngs=nnx.Rngs(0))
    module.kernel[...] = jnp.asarray(logit_scale * np.c_[0 * weights, weights])
    pixels = images.reshape(100, 48).astype(float)
    labels = ((pixels - 128) @ weights > 0).astype(int)
    labels[:10] ^= 1

    def compute_logits(module, inputs):
        nonlocal trace_count
        trace_count += 1
        return module(inputs.reshape(-1, 48) - 128)

    attack = adversarial.measure_adversarial_accuracy(module, compute_logits, images, labels)[
        "attack"
    ]
    directions = np.outer(1 - 2 * labels, np.sign(weights))
    expected = [
        ((((pixels + epsilon * directions).clip(0, 255) - 128) @ weights > 0) == labels).mean()
        for epsilon in attack["epsilons"]
    ]
    assert attack["fgsm"] == attack["pgd"] == expected and expected[0] == 0.9 > expected[-1]
    assert trace_count == 1


@pytest.mark.parametrize("frequency", [0.02, 0.1, 1])
def test_accuracy_falls_with_the_budget_and_pgd_is_never_weaker(frequency):
    """The logits are periodic, so a larger step alone can restore the correct class."""

    def compute_logits(module, inputs):
        return module(jnp.sin(frequency * module.kernel[...].std() * 7 * inputs.reshape(-1, 48)))

    images = np.random.default_rng(0).integers(0, 256, (200, 4, 4, 3), np.uint8)
    module = nnx.Linear(48, 3, rngs=nnx.Rngs(0))
    labels = np.asarray(compute_logits(module, images).argmax(axis=1))
    attack = adversarial.measure_adversarial_accuracy(module, compute_logits, images, labels)[
        "attack"
    ]
    assert attack["fgsm"][0] == 1 > attack["fgsm"][-1]
    assert (np.diff([attack["fgsm"], attack["pgd"]]) <= 0).all()
    assert (np.array(attack["pgd"]) <= attack["fgsm"]).all()


def test_pgd_finds_what_fgsm_oversteps_and_stays_within_the_budget():
    def compute_logits(module, inputs):  # Class 1 wins only from 5.5 to 7.5 above the clean value.
        offsets = inputs.mean(axis=(1, 2, 3)) - 106.5
        return jnp.stack([abs(offsets) - 1, 0 * offsets], axis=1)

    images, labels = np.full((5, 4, 4, 3), 100, np.uint8), np.zeros(5, int)
    result = adversarial.measure_adversarial_accuracy(nnx.Module(), compute_logits, images, labels)
    assert result["attack"]["fgsm"] == [1, 1, 1, 1, 1]
    assert result["attack"]["pgd"] == [1, 1, 1, 1, 0]
