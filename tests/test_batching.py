import jax.numpy as jnp
import numpy as np
import pytest

from tsr_jax import batching


@pytest.mark.parametrize("count", [1, 3, 4, 9])
def test_every_call_has_one_shape_and_the_padding_is_removed(count):
    shapes = []

    def add_fields(batch):
        shapes.append(batch["x"].shape)
        return {"sum": jnp.asarray(batch["x"]).sum(axis=1) + batch["y"]}

    inputs = {"x": np.arange(2 * count).reshape(count, 2), "y": np.arange(count)}
    outputs = batching.apply_in_batches(add_fields, inputs, 4)
    assert shapes == [(4, 2)] * -(-count // 4) and isinstance(outputs["sum"], np.ndarray)
    np.testing.assert_array_equal(outputs["sum"], inputs["x"].sum(axis=1) + inputs["y"])
