"""The tuned layers against Flax's own."""

import functools
import os
import re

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


def create_convolutions(inputs, outputs, kernel_size, dtypes=(None, None), **options):
    """Random weights, and the tuned and the stock layer as functions of an input and weights."""

    def split_layer(layer_class, dtype):
        graph, shapes = nnx.split(
            nnx.eval_shape(
                lambda: layer_class(
                    inputs, outputs, kernel_size, **options, dtype=dtype, rngs=nnx.Rngs(0)
                )
            )
        )
        return shapes, lambda x, weights: nnx.merge(graph, weights)(x).astype("f4")

    (shapes, tuned), (_, stock) = map(split_layer, (layers.Conv, nnx.Conv), dtypes, strict=True)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda s: rng.normal(size=s.shape).astype("f4"), shapes), tuned, stock


def list_kernels(function, *arguments):
    return set(re.findall(r"@tsr_jax\.(\w+)", jax.jit(function).lower(*arguments).as_text()))


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel_size", "size", "options", "kernels"),
    [
        (3, 6, (5, 5), (32, 32), {"padding": "VALID"}, {"direct"}),
        (6, 16, (5, 5), (14, 10), {"padding": "VALID"}, {"direct"}),
        (3, 32, (3, 3), (7, 70), {}, {"direct"}),  # Several segments in a row.
        (8, 12, (3, 3), (5, 7), {}, {"winograd"}),
        (48, 64, (3, 3), (8, 8), {"padding": ((1, 1), (1, 1))}, {"winograd"}),
        (4, 4, (5, 5), (6, 6), {}, {"direct"}),
        (8, 8, (3, 3), (1, 1), {}, {"direct"}),
        (5, 7, (1, 1), (3, 4), {"use_bias": False}, set()),  # A matmul.
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 3e-2)])
def test_convolution(inputs, outputs, kernel_size, size, options, kernels, dtype, tolerance):
    x = np.random.default_rng(0).normal(size=(9, *size, inputs)).astype("f4")
    weights, tuned, stock = create_convolutions(
        inputs, outputs, kernel_size, (dtype, None), **options
    )
    assert list_kernels(tuned, x, weights) == kernels
    actual, expected = (compute_value_and_gradients(f, x, weights) for f in (tuned, stock))
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("kernel_size", "options"),
    [
        ((3, 3), {"strides": 2}),
        ((3, 3), {"feature_group_count": 4}),
        ((2, 2), {}),
        ((3, 3), {"padding": (0, 1)}),
        ((3, 3), {"padding": "REFLECT"}),
        ((1, 3), {"kernel_dilation": 2, "padding": "CIRCULAR"}),
        ((3,), {}),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_convolution_without_a_kernel_is_flaxs(kernel_size, options, dtype):
    x = np.random.default_rng(0).normal(size=(9, *[6] * len(kernel_size), 4)).astype("f4")
    weights, *functions = create_convolutions(4, 4, kernel_size, (dtype, dtype), **options)
    assert_close(*(compute_value_and_gradients(f, x, weights) for f in functions), 0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TSR_JAX_CONVOLUTIONS", 24))))
def test_convolutions_of_random_shapes(seed):
    rng = np.random.default_rng(seed)
    size = 3 if seed % 3 else int(rng.integers(1, 8))
    inputs, outputs = rng.integers(8 if seed % 3 else 1, 40, 2).tolist()
    padding = int(rng.integers(0, size + 1))  # The largest exceeds the kernel's reach.
    height, width = rng.integers(max(1, size - 2 * padding), 15, 2)
    x = rng.normal(size=(rng.integers(8, 50), height, width, inputs)).astype("f4")
    weights, *functions = create_convolutions(inputs, outputs, (size, size), padding=padding)
    assert_close(*(compute_value_and_gradients(f, x, weights) for f in functions), 1e-5)


def map_over_inputs(function, x, weights):
    return jax.vmap(function, (2, None))(jnp.stack([x, x * x, -x], 2), weights)


def map_gradient_over_weights(function, x, weights):
    stacked = jax.tree.map(lambda array: jnp.stack([array, array * array], -1), weights)
    return jax.vmap(jax.grad(lambda w: (function(x, w) ** 2).mean()), -1)(stacked)


def differentiate_twice(function, x, weights):
    def compute_penalty(x, weights):
        gradients = jax.grad(lambda *arguments: (function(*arguments) ** 2).mean(), (0, 1))
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(gradients(x, weights)))

    return jax.grad(compute_penalty, (0, 1))(x, weights)


def multiply_by_hessian(function, x, weights):
    gradient = jax.grad(lambda w: (layers.max_pool(layers.relu(function(x, w))) ** 2).mean())
    return jax.jvp(gradient, [weights], [weights])


def rematerialize_in_scan(function, x, weights):
    def compute_loss(weights):
        step = jax.checkpoint(lambda total, x: (total + (function(x, weights) ** 2).mean(), None))
        return jax.lax.scan(step, 0.0, jnp.stack([x, x * x]))[0]

    return jax.grad(compute_loss)(weights)


def shard_over_devices(function, x, weights):
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch")
    )
    return jax.grad(lambda *arguments: (sharded(*arguments) ** 2).mean(), (0, 1))(x, weights)


@pytest.mark.parametrize(("inputs", "kernel"), [(2, "direct"), (9, "winograd")])
@pytest.mark.parametrize(
    "transform",
    [
        *(map_over_inputs, map_gradient_over_weights, differentiate_twice, multiply_by_hessian),
        *(rematerialize_in_scan, shard_over_devices),
    ],
)
def test_transformed_convolution(inputs, kernel, transform):
    x = np.random.default_rng(0).normal(size=(18, 5, 6, inputs)).astype("f4")
    weights, *functions = create_convolutions(inputs, 10, (3, 3))
    tuned, stock = (jax.jit(functools.partial(transform, function)) for function in functions)
    assert list_kernels(tuned, x, weights) == {kernel}
    with runtime.use_stock_ops():
        expected = stock(x, weights)
    assert_close(tuned(x, weights), expected, 1e-5)


def test_convolution_without_jit_keeps_the_examples_apart():
    x = np.random.default_rng(0).normal(size=(20, 6, 6, 8)).astype("f4")
    weights, tuned, stock = create_convolutions(8, 8, (3, 3))
    y = tuned(x, weights)
    assert_close(y, stock(x, weights), 1e-5)
    x[0] = np.nan
    np.testing.assert_array_equal(tuned(x[::-1], weights)[:-1], y[:0:-1])


def test_small_batches_and_unusual_inputs_take_flaxs_convolution():
    weights, tuned, _ = create_convolutions(8, 8, (3, 3), padding="VALID")
    for shape in [(7, 4, 4, 8), (4, 4, 8), (8, 2, 4, 4, 8), (8, 2, 4, 8)]:
        assert not list_kernels(tuned, np.ones(shape, "f4"), weights)
    with jax.enable_x64():
        assert not list_kernels(tuned, np.ones((8, 4, 4, 8)), weights)
    with pytest.raises(ValueError, match="feature"):
        tuned(np.ones((8, 4, 4, 9), "f4"), weights)


def test_relu():
    x = np.random.default_rng(0).integers(-2, 3, (4, 3, 2, 5)).astype("f4")
    assert_close(*(compute_value_and_gradients(f, x) for f in (layers.relu, nnx.relu)), 0)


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
        return str(jax.make_jaxpr(lambda x: layers.max_pool(conv(x)))(jnp.ones((8, 4, 4, 3))))

    assert "conv_general_dilated" not in trace_layers()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "conv_general_dilated" in trace_layers() and "barrier" not in trace_layers()
    assert "xla_gpu_enable_command_buffer" in runtime.get_compile_options()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert "xla_gpu_enable_command_buffer" not in runtime.get_compile_options()


def test_the_gpu_options_add_convolutions_to_xlas_default_command_types(tmp_path, monkeypatch):
    name = "xla_gpu_enable_command_buffer"
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        options = runtime.get_compile_options() | {"xla_dump_to": str(tmp_path)}
    options[name] = options[name].removesuffix(",CONVOLUTION")
    jax.jit(lambda x: x + 1, compiler_options=options)(1.0)
    [dump] = (path.read_text() for path in tmp_path.glob("*.debug_options"))
    assert "min_graph_size" in dump and name not in dump  # It lists what is not the default.
