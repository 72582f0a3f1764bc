import dataclasses
import re

import jax
import numpy as np
import pytest
from helpers import load_config

from tsr_jax import UserError, images, runtime, signs
from tsr_jax.training import classification, distributed
from tsr_jax.training.step_plan import StepPlan
from tsr_jax.training.trainer import Trainer

LINEAR = {"model__name": "user_code.LinearNet"}


@pytest.fixture(scope="module")
def batch(samples):
    import user_code  # noqa: F401

    selected = samples[::20][:16]
    return {
        "image": np.stack([images.resize_image(sample.image, 32) for sample in selected]),
        "label": np.array([sample.label for sample in selected], np.int32),
    }


def create_trainer(name="lenet", **settings):
    config = load_config(name, train__batch_size=16, input__stored=32, **settings)
    return Trainer(config, classification.create_task(config, signs.NAMES), 30)


def compute_loss(trainer, batch):
    table = trainer.train_batches([batch])
    return float(np.asarray(table.values)[0, table.names.index("loss")])


@pytest.mark.parametrize(
    ("name", "optimizer", "rate"),
    [
        ("lenet", "adam", 3e-3),
        ("lenet", "adamw", 3e-3),
        ("fast", "sgd", 3e-1),
        ("fast", "muon", 1e-2),
    ],
)
def test_loss_falls_without_compiling_again(batch, name, optimizer, rate):
    trainer = create_trainer(name, optimizer__name=optimizer, optimizer__rate=rate)
    with jax.no_tracing():
        losses = [compute_loss(trainer, batch) for _ in range(30)]
    assert losses[-1] < 0.75 * losses[0]
    assert trainer.get_state_arrays()["step"] == 30


def test_the_seed_changes_the_weights_but_not_the_program():
    a, b = (create_trainer(seed=seed) for seed in (0, 1))
    texts = [trainer.train_function.wait_for_compilation().as_text() for trainer in (a, b)]
    programs = {re.sub(r"metadata=\{.*?\}", "", text.partition("ENTRY")[2]) for text in texts}
    assert not np.array_equal(a.get_weights()["head.kernel"], b.get_weights()["head.kernel"])
    assert len(programs) == 1 and all(programs)
    assert "input_output_alias" in texts[0]  # The state is donated.


@pytest.mark.parametrize(
    "settings",
    [
        {"augment__light": 2.0, **LINEAR},
        {"augment__extra": "user_code.add_noise", **LINEAR},
        {"model__name": "user_code.StockNet"},
    ],
)
def test_each_step_has_new_random_numbers(batch, settings):
    trainer = create_trainer(optimizer__rate=1e-30, **settings)
    assert len({compute_loss(trainer, batch) for _ in range(3)}) == 3


def test_an_outliers_target_is_the_uniform_distribution(batch):
    trainer = create_trainer(**LINEAR)
    weights = jax.tree.map(np.zeros_like, trainer.get_weights())
    weights["head.bias"][0] = 43
    trainer.set_weights(weights)
    outliers = batch | {"label": np.full(16, signs.NO_CLASS, np.int32)}
    assert compute_loss(trainer, outliers) == pytest.approx(42)


def test_an_imported_loss_gets_its_options_and_must_return_a_loss_per_example(batch):
    scaled = {"train__loss": "user_code.compute_scaled_loss", "train__loss_options": {"scale": 3}}
    expected = 3 * compute_loss(create_trainer(**LINEAR), batch)
    assert compute_loss(create_trainer(**scaled, **LINEAR), batch) == pytest.approx(expected)
    with pytest.raises(UserError, match=r"compute_mean_loss returned shape \(\)"):
        create_trainer(train__loss="user_code.compute_mean_loss", **LINEAR)


def test_the_ema_is_the_debiased_average_of_the_weights(batch):
    trainer, history = create_trainer(train__ema_decay=0.5, **LINEAR), []
    for _ in range(3):
        trainer.train_batches([batch])
        history.append(trainer.get_state_arrays()["params.head.bias"])
    expected = np.average(history, axis=0, weights=[1, 2, 4])
    np.testing.assert_allclose(trainer.get_weights()["head.bias"], expected, atol=1e-7)


def test_on_an_accelerator_activations_stay_in_bfloat16(monkeypatch):
    monkeypatch.setattr(runtime, "is_accelerator", lambda: True)
    config = load_config("fast", train__precision="bfloat16", model__widths=(4, 4))
    dtypes = []

    def record_dtype(model, batch, key, constants):
        activations = model.units(jax.numpy.ones((2, 8, 8, 12)))
        dtypes.append(activations.dtype)
        return {"loss": activations.astype("f4").sum()}

    task = classification.create_task(config, signs.NAMES)
    trainer = Trainer(config, dataclasses.replace(task, compute_metrics=record_dtype), 1)
    assert dtypes == ["bfloat16"]
    assert {array.dtype.name for array in trainer.get_weights().values()} == {"float32"}


@pytest.mark.parametrize("seed", range(20))
def test_validation_follows_each_step_that_completes_an_epoch(seed):
    batch_size, epoch_size, max_count = np.random.default_rng(seed).integers(1, 70, 3).tolist()
    plan = StepPlan(100, batch_size, epoch_size, 1, 50, 0)
    expected = {s for s in range(1, 100) if s * batch_size % epoch_size < batch_size} | {100}
    assert {plan.get_next_validation_step(step) for step in range(100)} == expected
    assert 1 <= plan.get_steps_per_call(max_count) <= max_count


def test_few_calls_are_in_flight_at_once():
    def run_slowly(state, constants, batch):
        power = jax.numpy.linalg.matrix_power(state + batch["x"].sum(), 64)
        return jax.lax.pmean(power, distributed.AXIS_NAME)

    arguments = np.eye(300, dtype="f4"), None, {"x": np.zeros(2, "f4")}
    function, results = distributed.PmappedFunction(run_slowly, *arguments), []
    function.start_compilation()
    for _ in range(40):
        results.append(function(*arguments))
        assert all(result.is_ready() for result in results[:-8])


@pytest.mark.parametrize(
    ("name", "image_size", "expected"),
    [("lenet.LeNet", 32, 32), ("user_code.StockNet", 32, 1), ("user_code.LinearNet", 128, 1)],
)
def test_on_a_cpu_only_short_steps_without_xlas_convolution_share_a_call(
    name, image_size, expected, monkeypatch
):
    import user_code  # noqa: F401

    monkeypatch.setattr(distributed.PmappedFunction, "start_compilation", lambda _: None)
    sizes = {"input__size": image_size, "input__stored": image_size, "train__batch_size": 16}
    config = load_config("lenet", model__name=name, **sizes)
    task = classification.create_task(config, signs.NAMES)
    assert Trainer(config, task, 64, choose_steps_per_call=int).steps_per_call == expected


def test_cpu_devices_share_resident_images_with_the_host(tmp_path):
    np.save(tmp_path / "images.npy", np.ones((50, 8, 8, 3), np.uint8))
    array = np.asarray(np.load(tmp_path / "images.npy", mmap_mode="r"))
    shards = distributed.replicate_arrays(array).addressable_shards
    assert [shard.data.unsafe_buffer_pointer() for shard in shards] == [array.ctypes.data] * 2
    assert runtime.can_keep_resident([array]) and not runtime.can_keep_resident([array] * 2)
