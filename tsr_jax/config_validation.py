"""Rejects impossible settings, all in one message."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from tsr_jax.config import flatten_config
from tsr_jax.errors import UserError

OPTIMIZERS = ("adam", "adamw", "muon", "sgd")


class _Rule(NamedTuple):
    description: str
    is_valid: Callable[[Any], object]


def _require_choice(*choices: str) -> _Rule:
    return _Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def _require_range(low: float, high: float) -> _Rule:
    return _Rule(f"from {low} to {high}", lambda value: low <= value <= high)


_POSITIVE = _Rule("above 0", lambda value: 0 < value < math.inf)
_NON_NEGATIVE = _Rule("0 or more", lambda value: 0 <= value < math.inf)
_FRACTION = _Rule("from 0 to below 1", lambda value: 0 <= value < 1)
_RULES = {
    "task": _require_choice("classification", "detection"),
    "seed": _require_range(0, 2**31 - 1),
    "data.rendered": _require_range(1, 1_000_000),
    "data.framing": _Rule(
        "two ascending numbers from 0.5 to 4", lambda v: len(v) == 2 and 0.5 <= v[0] <= v[1] <= 4
    ),
    "data.split": _require_choice("track", "frame"),
    "data.validation": _FRACTION,
    "data.keep": _POSITIVE,
    "data.fold": _NON_NEGATIVE,
    "data.least_epoch": _NON_NEGATIVE,
    "data.balance": _require_range(0, 1),
    "input.stored": _require_range(16, 4096),
    "input.size": _require_range(16, 512),
    "input.zooms": _Rule("numbers from 0.1 to 2", lambda v: v and all(0.1 <= z <= 2 for z in v)),
    "model.dropout": _Rule(_FRACTION.description, lambda v: type(v) is not float or 0 <= v < 1),
    "augment.pose": _require_range(0, 3),
    "augment.light": _require_range(0, 3),
    "augment.blur": _require_range(0, 3),
    "augment.shadow": _require_range(0, 3),
    "augment.occlusion": _require_range(0, 3),
    "augment.mirror": _require_range(0, 1),
    "augment.nonsense": _FRACTION,
    "augment.outliers": _FRACTION,
    "augment.mixup": _NON_NEGATIVE,
    "augment.cutmix": _NON_NEGATIVE,
    "optimizer.name": _Rule(
        f"one of {', '.join(OPTIMIZERS)}, or an import path such as optax.nadam",
        lambda name: name in OPTIMIZERS or "." in name,
    ),
    "optimizer.rate": _POSITIVE,
    "optimizer.muon_rate": _POSITIVE,
    "optimizer.schedule": _require_choice("constant", "cosine", "linear"),
    "optimizer.warmup": _FRACTION,
    "optimizer.momentum": _FRACTION,
    "optimizer.beta2": _FRACTION,
    "optimizer.weight_decay": _NON_NEGATIVE,
    "optimizer.clip_norm": _NON_NEGATIVE,
    "train.epochs": _POSITIVE,
    "train.batch_size": _require_range(1, 65536),
    "train.label_smoothing": _FRACTION,
    "train.ema_decay": _FRACTION,
    "train.distillation_weight": _require_range(0, 1),
    "train.distillation_temperature": _POSITIVE,
    "train.validation_epochs": _NON_NEGATIVE,
    "train.precision": _require_choice("auto", "bfloat16", "float32"),
    "train.log_steps": _POSITIVE,
    "train.checkpoint_steps": _NON_NEGATIVE,
    "hosts.count": _POSITIVE,
}


def validate_config(config: ConfigDict) -> None:
    rules = _RULES | _get_dependent_rules(config)
    errors = []
    for key, value in flatten_config(config):
        if key in rules and not rules[key].is_valid(value):
            errors.append(f"config.{key} must be {rules[key].description}, not {value!r}.")
        try:
            json.dumps(value)
        except TypeError:
            errors.append(f"config.{key} is stored as JSON, so it cannot be {value!r}.")
    if config.optimizer.options and config.optimizer.name in OPTIMIZERS:
        errors.append("config.optimizer.options needs an import path as config.optimizer.name.")
    function_names = [path.strip().rpartition(".")[2] for path in config.augment.extra.split(",")]
    errors += [
        f"config.augment.options.{name} must be a section named after a function in augment.extra."
        for name, options in config.augment.options.items()
        if name not in function_names or not isinstance(options, ConfigDict)
    ]
    if errors:
        raise UserError("\n".join(errors))


def _get_dependent_rules(config: ConfigDict) -> dict[str, _Rule]:
    rules = {"hosts.index": _require_range(0, config.hosts.count - 1)}
    if config.task == "detection" or not config.data.templates:
        rules["data.source"] = _Rule(
            "gtsrb, drawn or a path, unless config.data.templates is set", bool
        )
    if not config.data.source:
        rules["data.extra"] = _Rule("unset without data.source", lambda extra: not extra)
    if not config.hosts.coordinator:
        rules["hosts.count"] = _Rule("1 without hosts.coordinator", lambda count: count == 1)
    if config.task == "detection":
        unset = _Rule("unset for detection", lambda value: not value)
        rules |= dict.fromkeys(["augment.outliers", "augment.mixup", "augment.cutmix"], unset)
        rules["train.loss"] = _Rule(
            "the default for detection", "optax.softmax_cross_entropy".__eq__
        )
    return rules
