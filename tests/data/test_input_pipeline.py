import numpy as np
import pytest

from tsr_jax.data import input_pipeline
from tsr_jax.data.examples import StoredExamples
from tsr_jax.data.image_arrays import ImageArrays


def create_examples(labels):
    """Each image holds its own index. Index 0 is not an example."""
    images = ImageArrays([np.arange(len(labels) + 1)[:, None]])
    return StoredExamples(images, {"label": np.r_[0, labels]}, np.arange(1, len(labels) + 1))


def sample_indices(labels, steps, batch_size, seed=0, **options):
    batches = input_pipeline.iter_train_batches(
        create_examples(labels), steps, seed=seed, batch_size=batch_size, **options
    )
    return np.stack([batch.get("index", batch.get("image")).ravel() - 1 for batch in batches])


@pytest.mark.parametrize(("count", "batch_size"), [(10, 4), (3, 8), (64, 16)])
def test_each_epoch_is_a_new_permutation_of_every_example(count, batch_size):
    epochs = sample_indices(np.zeros(count, int), range(count), batch_size).reshape(-1, count)
    assert (np.sort(epochs) == np.arange(count)).all() and (epochs != epochs[0]).any()


@pytest.mark.parametrize("balance", [0, 0.5])
def test_a_batch_depends_only_on_the_seed_and_the_step(balance):
    def sample(steps=range(100), **options):
        return sample_indices(np.arange(50) % 3, steps, 8, balance=balance, **options)

    expected = sample()
    for start in (1, 13, 25, 99):
        assert (sample(range(start, 100)) == expected[start:]).all()
    assert (sample(local_slice=slice(4, 8)) == expected[:, 4:]).all()
    assert (sample(indices_only=True) == expected).all()
    assert (sample(seed=1) != expected).any()


@pytest.mark.parametrize(("balance", "fraction"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_rebalancing(balance, fraction):
    labels = np.repeat([0, 1], [900, 100])
    indices = sample_indices(labels, range(50), 100, balance=balance)
    assert labels[indices].mean() == pytest.approx(fraction, abs=0.02)


def test_a_generator_gets_consecutive_positions():
    def generate_examples(seed, positions):
        return {"value": 100 * seed + positions}

    batches = input_pipeline.iter_train_batches(
        generate_examples, range(2, 4), seed=7, batch_size=4, local_slice=slice(2, 4)
    )
    assert [batch["value"].tolist() for batch in batches] == [[710, 711], [714, 715]]


@pytest.mark.parametrize("count", [1, 8, 21])
def test_validation_yields_every_example_in_order_on_every_pass(count):
    examples = create_examples(np.arange(count))
    iter_batches = input_pipeline.create_validation_batches(examples, batch_size=8)
    for _ in range(2):
        labels = np.stack([batch["label"] for batch in iter_batches()])
        assert labels.shape == (-(-count // 8), 8)
        assert labels.ravel()[:count].tolist() == list(range(count))
