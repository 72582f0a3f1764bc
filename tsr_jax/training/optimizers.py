"""The optimizer and its learning rate schedule, from `config.optimizer`."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from tsr_jax import imports
from tsr_jax.config import base
from tsr_jax.errors import UserError


def create_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """The fraction of the peak learning rate at each step."""
    if config.schedule == "constant":
        return optax.constant_schedule(1.0)
    warmup_steps = min(round(config.warmup * total_steps), total_steps - 1)
    warmup = optax.linear_schedule(1 / (warmup_steps + 1), 1.0, warmup_steps)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, total_steps - warmup_steps)
    else:
        decay = optax.linear_schedule(1.0, 0.0, total_steps - warmup_steps)
    return optax.join_schedules([warmup, decay], [warmup_steps])


def create_optimizer(config: ConfigDict, total_steps: int) -> optax.GradientTransformation:
    schedule = create_schedule(config, total_steps)
    if "." in config.name:
        optimizer = _import_optimizer(config, schedule)
    else:
        optimizer = optax.chain(_create_built_in(config), optax.scale_by_schedule(schedule))
    if config.clip_norm:
        return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
    return optimizer


@jax.default_matmul_precision("float32")  # The Gram matrix would square the errors of TF32.
def orthogonalize_update(update: Array) -> Array:
    """Muon's step: Newton-Schulz iterations that bring a kernel's singular values near 1.

    Optax's own runs them in a `while` loop, where XLA's CPU matmuls are many times slower. Each
    iteration multiplies by a polynomial of the Gram matrix, so only that small matrix is updated.
    """
    x = update.reshape(-1, update.shape[-1]).T
    x = x / (jnp.linalg.norm(x) + 1e-12)
    gram, factors = x @ x.T, []
    for _ in range(3):
        factor = 3.4445 * jnp.eye(len(gram)) - 4.775 * gram + 2.0315 * gram @ gram
        gram = factor @ gram @ factor
        factors.append(factor)
    return (functools.reduce(jnp.matmul, factors) @ x).T.reshape(update.shape)


def _create_built_in(config: ConfigDict) -> optax.GradientTransformation:
    """At its peak learning rate."""

    def label_params(params: optax.Params) -> optax.Params:
        return jax.tree.map(lambda array: "conv" if array.ndim == 4 else "other", params)

    decay = optax.add_decayed_weights(config.weight_decay, _mask_kernels)
    adam = optax.scale_by_adam(config.momentum, config.beta2)
    nesterov = optax.trace(config.momentum, nesterov=True)
    scale = optax.scale(-config.rate)
    adamw = optax.chain(adam, decay, scale)
    orthogonalize = optax.stateless_with_tree_map(lambda update, _: orthogonalize_update(update))
    muon = optax.chain(nesterov, orthogonalize, decay, optax.scale(-config.muon_rate))
    return {
        "adam": optax.chain(decay, adam, scale),
        "adamw": adamw,
        "muon": optax.partition({"conv": muon, "other": adamw}, label_params),
        "sgd": optax.chain(decay, nesterov, scale),
    }[config.name]


def _import_optimizer(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Passes the shared settings that the factory accepts. Otherwise weight decay is L2."""
    factory = imports.import_callable(config.name, "config.optimizer.name")
    signature, defaults = inspect.signature(factory), base().optimizer
    shared_options = {"weight_decay": config.weight_decay}
    if "weight_decay" in signature.parameters:
        shared_options |= dict.fromkeys(["mask", "weight_decay_mask"], _mask_kernels)
    for key, names in [("momentum", ["momentum", "b1"]), ("beta2", ["b2"])]:
        if config[key] != defaults[key]:  # Otherwise the factory's own default applies.
            shared_options |= dict.fromkeys(names, config[key])
    options = {name: v for name, v in shared_options.items() if name in signature.parameters}
    options |= config.options.to_dict()
    options["learning_rate"] = lambda step: config.rate * schedule(step)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UserError(
            f"Cannot call {config.name} with config.optimizer.options: {error}."
        ) from None
    if "weight_decay" in options or not config.weight_decay:
        return factory(**options)
    decay = optax.add_decayed_weights(config.weight_decay, _mask_kernels)
    return optax.chain(decay, factory(**options))


def _mask_kernels(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda array: array.ndim > 1, params)
