import jax
import numpy as np
import optax
import pytest

from tsr_jax import UserError, config
from tsr_jax.config_validation import OPTIMIZERS
from tsr_jax.training import optimizers

SHAPES = {"conv": (1, 1, 2, 2), "dense": (2, 2), "bias": (2,)}
PARAMS = {name: np.ones(shape, "f4") for name, shape in SHAPES.items()}


def create_optimizer(**settings):
    optimizer_config = config.base().optimizer
    optimizer_config.update(settings)
    return optimizers.create_optimizer(optimizer_config, 5)


def compute_updates(optimizer, gradient):
    gradients = jax.tree.map(lambda array: gradient * array, PARAMS)
    return optimizer.update(gradients, optimizer.init(PARAMS), PARAMS)[0]


@pytest.mark.parametrize("name", ["linear", "cosine"])
@pytest.mark.parametrize("step_count", [1, 2, 100])
def test_schedules_peak_at_one_and_use_every_step(name, step_count):
    settings = config.base().optimizer
    settings.update(schedule=name, warmup=0.1)
    factors = np.array(optimizers.create_schedule(settings, step_count)(np.arange(step_count + 1)))
    assert factors.max() == pytest.approx(1) and factors.argmax() == round(0.1 * step_count)
    assert (factors[:-1] > 0).all() and factors[-1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "optax.nadam", "optax.lion"])
def test_weight_decay_shrinks_kernels_only(name):
    updates = compute_updates(create_optimizer(name=name, weight_decay=0.5), 0)
    assert (updates["conv"] < 0).all() and (updates["dense"] < 0).all()
    assert not updates["bias"].any()


def test_muon_equalizes_singular_values():
    update = np.random.default_rng(0).normal(size=(3, 3, 8, 16)) * np.geomspace(1, 0.1, 16)
    values = np.linalg.svdvals(optimizers.orthogonalize_update(update).reshape(-1, 16))
    assert values.min() > 0.5 and values.max() < 1.3


@pytest.mark.parametrize(("shape", "rank"), [((27, 32), 27), ((216, 48), 48), ((216, 48), 1)])
def test_muon_equals_the_plain_iteration(shape, rank):
    rng = np.random.default_rng(0)
    update = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    x = update / np.linalg.norm(update)
    for _ in range(3):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    np.testing.assert_allclose(optimizers.orthogonalize_update(update.astype("f4")), x, atol=2e-5)


def test_an_imported_factory_gets_the_rate_and_its_options():
    optimizer = create_optimizer(name="optax.nadam", rate=0.1, momentum=0.5, options={"eps": 1.0})
    expected = compute_updates(optax.nadam(0.1, b1=0.5, eps=1.0), 3)
    np.testing.assert_allclose(compute_updates(optimizer, 3)["bias"], expected["bias"])
    with pytest.raises(UserError, match="unexpected keyword argument 'epsilon'"):
        create_optimizer(name="optax.nadam", options={"epsilon": 1.0})


def test_gradients_are_clipped_by_their_global_norm():
    updates = compute_updates(create_optimizer(name="optax.sgd", rate=1.0, clip_norm=0.5), 100)
    assert optax.tree.norm(updates) == pytest.approx(0.5)
