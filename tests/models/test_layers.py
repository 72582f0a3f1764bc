"""The tuned layers against Flax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tsr_jax import runtime
from tsr_jax.models import layers


def compute_value_and_gradients(function, *arguments):
    def evaluate(*arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, *backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return jax.jit(evaluate, compiler_options=runtime.get_compile_options())(*arguments)


def assert_close(actual, expected, tolerance):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), rtol=0)


def apply_stock_pool(x):
    return nnx.max_pool(x, (2, 2), (2, 2))


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel_size", "size", "options"),
    [
        (3, 6, (5, 5), (32, 32), {"padding": "VALID"}),  # Tiles of 4x2.
        (6, 16, (5, 5), (14, 10), {"padding": "VALID"}),  # Tiles of 2x2.
        (3, 6, (5, 5), (13, 9), {"padding": "VALID"}),  # No tile fits.
        (3, 32, (3, 3), (7, 6), {}),  # All offsets before the matmul.
        (8, 12, (3, 3), (5, 7), {}),  # Row offsets after it.
        (4, 4, (5, 5), (6, 6), {}),
        (5, 7, (1, 1), (3, 4), {"use_bias": False}),
        (8, 8, (3, 3), (1, 1), {}),
        (4, 4, (3, 3), (6, 6), {"strides": 2}),  # From here on, no CPU kernel applies.
        (4, 4, (3, 3), (6, 6), {"feature_group_count": 4}),
        (4, 4, (2, 2), (6, 6), {}),
        (4, 4, (1, 3), (6, 6), {"kernel_dilation": 2, "padding": "CIRCULAR"}),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_convolution(inputs, outputs, kernel_size, size, options, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, *size, inputs)).astype("f4")

    def evaluate_layer(layer_class, dtype):
        graph, shapes = nnx.split(
            nnx.eval_shape(
                lambda: layer_class(
                    inputs, outputs, kernel_size, **options, dtype=dtype, rngs=nnx.Rngs(0)
                )
            )
        )
        weight_rng = np.random.default_rng(1)
        weights = jax.tree.map(lambda s: weight_rng.normal(size=s.shape).astype("f4"), shapes)
        return compute_value_and_gradients(
            lambda x, w: nnx.merge(graph, w)(x).astype("f4"), x, weights
        )

    assert_close(evaluate_layer(layers.Conv, dtype), evaluate_layer(nnx.Conv, "f4"), tolerance)


@pytest.mark.parametrize("size", [(6, 8), (7, 5)])
@pytest.mark.parametrize("level_count", [1, 3, 1000])
def test_pooling_with_and_without_ties(size, level_count):
    x = np.random.default_rng(0).integers(1, 1 + level_count, (4, *size, 3)).astype("f4")
    actual = compute_value_and_gradients(layers.max_pool, x)
    assert_close(actual, compute_value_and_gradients(apply_stock_pool, x), 0)


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_over_two_devices_equals_flaxs_over_the_whole_batch(pool, is_training):
    x = np.random.default_rng(0).normal(2, 3, (6, 4, 4, 3)).astype("f4")
    options = {"use_running_average": not is_training, "momentum": 0.9}

    def apply_tuned(x, scale):
        def apply_on_device(x):
            norm = layers.BatchNorm(3, **options, axis_name="devices", rngs=nnx.Rngs(0))
            norm.scale[...] = scale
            return norm(x, pool=pool), norm.var[...] + norm.mean[...]

        y, statistics = jax.vmap(apply_on_device, axis_name="devices")(x.reshape(2, 3, 4, 4, 3))
        return jnp.concatenate([y.ravel(), statistics[1]])

    def apply_stock(x, scale):
        norm = nnx.BatchNorm(3, **options, rngs=nnx.Rngs(0))
        norm.scale[...] = scale
        y = apply_stock_pool(norm(x)) if pool else norm(x)
        return jnp.concatenate([y.ravel(), norm.var[...] + norm.mean[...]])

    scale = jnp.array([1.5, -0.5, 0.1])
    actual, expected = (
        compute_value_and_gradients(f, x, scale) for f in (apply_tuned, apply_stock)
    )
    assert_close(actual, expected, 1e-4)


def test_dropout_keeps_the_mean_and_is_off_in_eval_mode():
    x, dropout = np.ones((4, 2000), "f4"), layers.Dropout(0.25, rngs=nnx.Rngs(0))
    y = dropout(x)
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert y.mean() == pytest.approx(1, abs=0.03) and (y != dropout(x)).any()
    dropout.eval()
    assert dropout(x) is x


def test_an_accelerator_gets_flaxs_convolution_and_keeps_the_users_flags(monkeypatch):
    def trace_layers():
        conv = layers.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0))
        return str(jax.make_jaxpr(lambda x: layers.max_pool(conv(x)))(jnp.ones((2, 4, 4, 3))))

    assert "conv_general_dilated" not in trace_layers()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "conv_general_dilated" in trace_layers() and "barrier" not in trace_layers()
    assert "xla_gpu_enable_command_buffer" in runtime.get_compile_options()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert "xla_gpu_enable_command_buffer" not in runtime.get_compile_options()
