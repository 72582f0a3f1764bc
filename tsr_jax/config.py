"""The base config, with the meaning of every setting. Each file in configs/ overrides it."""

import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tsr_jax.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has the configs inside the package, and a checkout has them beside it.
_CONFIG_DIRECTORY = next(
    filter(Path.is_dir, [_PACKAGE_DIRECTORY / "configs", _PACKAGE_DIRECTORY.parent / "configs"])
)
NAMES = sorted(path.stem for path in _CONFIG_DIRECTORY.glob("*.py"))

# These may differ between a run and its resumption. The data is compared by content, not by path.
RESULT_INDEPENDENT_KEYS = (
    *("data.source", "data.extra", "data.templates", "data.classes", "data.url", "data.checksums"),
    *("train.log_steps", "train.checkpoint_steps", "train.profile", "train.calibration_from"),
    *("hosts.coordinator", "hosts.count", "hosts.index"),
)
# These sections hold keyword arguments for the user's code, so a flag may add keys to them.
OPEN_SECTIONS = ("model.", "train.loss_options.", "optimizer.options.", "augment.options.")


def base() -> ConfigDict:
    """The defaults, unlocked. A config names its network, overrides what it needs, and locks."""
    config = ConfigDict()
    config.task = "classification"  # Or "detection", which trains on scenes with boxes.
    config.seed = 0  # Seeds the initial weights, the batches and the augmentation; not the split.

    data = config.data = ConfigDict()
    data.source = "gtsrb"  # "gtsrb" downloads it, "drawn" is synthetic; else a directory or zip.
    # More sources, comma-separated, for training only. They may add classes. "lookalikes" are
    # synthetic outliers, and scenes with a gt.txt give background outliers. For detection it is
    # one source, whose signs are pasted into the scenes.
    data.extra = ""
    # A directory or zip with one PNG or SVG for each class, from which examples are rendered. With
    # an empty `source` they are the only data. For detection they are pasted into the scenes.
    data.templates = ""
    data.rendered = 300  # The number of training examples for each template.
    data.framing = (0.85, 1.6)  # The range of a rendered crop's size over its sign's size.
    data.classes = ""  # A text file or table with the names of numbered classes.
    data.split = "track"  # "frame" leaks, and only serves to reproduce published figures.
    data.validation = 0.1  # The fraction of each class that is held out. 0 trains on everything.
    data.keep = 1  # The minimum number of tracks, or images, that each class keeps for training.
    data.fold = 0  # Other folds hold out other tracks.
    data.balance = 0.0  # Images are sampled with weight 1 / class size ** balance.
    data.least_epoch = 0  # The minimum epoch size. Fewer training images are repeated.
    data.url = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
    data.checksums = ""  # A file of "name bytes sha256" lines, to replace the official ones.

    config.input = ConfigDict()
    config.input.stored = 32  # Every image is first resized to a square of this size.
    config.input.size = 32  # The size of the network's input.
    # Center crops, as fractions of the stored size. Inference averages their logits, and
    # training augments around the first.
    config.input.zooms = (1.0,)

    config.model = ConfigDict()  # Keys other than `name` go to the network's constructor.
    config.model.name = ""  # "package.module.Class", or "module.Class" in tsr_jax/models.

    augment = config.augment = ConfigDict()  # Strengths: 0 is off, and 1 is strong.
    augment.pose = 0.0  # Zoom, aspect ratio, rotation, shear and translation.
    augment.light = 0.0  # Exposure and color cast.
    augment.blur = 0.0
    augment.shadow = 0.0
    augment.occlusion = 0.0
    augment.mirror = 0.0  # The probability of mirroring a GTSRB sign whose mirror image is a class.
    augment.nonsense = 0.0  # The probability of mirroring a GTSRB sign with text, as an outlier.
    augment.outliers = 0.0  # The probability of replacing an image by a synthetic outlier.
    augment.mixup = 0.0  # Alpha of the beta distribution. 0 is off.
    augment.cutmix = 0.0  # Likewise. With both on, each example gets one of the two.
    augment.extra = ""  # Import paths, comma-separated, of functions (images, key) -> images.
    augment.options = ConfigDict()  # Their keyword arguments, in a section per function name.

    optimizer = config.optimizer = ConfigDict()
    optimizer.name = "adam"  # adam, adamw, muon, sgd, or the import path of an Optax factory.
    optimizer.options = ConfigDict()  # Keyword arguments for an imported factory.
    optimizer.rate = 1e-3  # The peak learning rate.
    optimizer.muon_rate = 0.03  # Muon's learning rate, for convolutions. AdamW updates the rest.
    optimizer.schedule = "constant"  # Or "cosine" or "linear", which warm up and decay to zero.
    optimizer.warmup = 0.08  # The fraction of the steps that they warm up for.
    optimizer.momentum = 0.9  # Adam's beta1.
    optimizer.beta2 = 0.999
    optimizer.weight_decay = 0.0  # On kernels. L2 for adam and sgd, decoupled for adamw and muon.
    optimizer.clip_norm = 0.0  # The maximum global gradient norm. 0 is off.

    train = config.train = ConfigDict()
    train.epochs = 20.0  # May be a fraction.
    train.batch_size = 128  # Over all devices and hosts.
    train.loss = "optax.softmax_cross_entropy"  # (logits, target probabilities) -> loss per example
    train.loss_options = ConfigDict()  # Its keyword arguments.
    train.label_smoothing = 0.0
    train.ema_decay = 0.0  # Validation and the model file use this moving average of the weights.
    # A model to distill from. For detection, the signs that it finds do not count as background.
    train.teacher = ""
    train.distillation_weight = 0.5  # The distillation term's fraction of the loss.
    train.distillation_temperature = 2.0
    train.keep_best = False  # The model file gets the weights that validated best, not the last.
    train.validation_epochs = 1  # Epochs between validation passes. 0 validates only at the end.
    train.precision = "auto"  # Of convolutions: "bfloat16", "float32", or "auto" for the faster.
    train.log_steps = 50  # Steps between rows of metrics.csv.
    train.checkpoint_steps = 0  # Steps between checkpoints. 0 saves every 45 seconds.
    # Initial weights: a run, a model file, "germany", "gtsrb", "hf-hub:timm/NAME", or "shipped" for
    # the task's default model.
    train.start_from = ""
    train.calibration_from = ""  # For a run without validation: the same recipe's run with it.
    train.profile = False  # Traces the first steps into the run's profile directory.

    hosts = config.hosts = ConfigDict()  # Slurm and Open MPI need none of these.
    hosts.coordinator = ""  # "address:port" of the first host.
    hosts.count = 1
    hosts.index = 0
    return config


def find_config_file(name: str) -> Path:
    """`name` is a path, or the bare name of a shipped config."""
    for path in (Path(name), _CONFIG_DIRECTORY / f"{name}.py", _CONFIG_DIRECTORY.parent / name):
        if path.is_file():
            return path
    raise UserError(f"There is no config {name}. Give a file, or one of {', '.join(NAMES)}.")


def load(name: str) -> ConfigDict:
    path = find_config_file(name)
    namespace = runpy.run_path(str(path))
    if "get_config" not in namespace:
        raise UserError(f"{path} is not a config: it defines no get_config().")
    return namespace["get_config"]()


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under its dotted key, with tuples as lists, as JSON stores them."""
    for key, value in values.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _convert_tuples(value)


def _convert_tuples(value: Any) -> Any:
    return list(map(_convert_tuples, value)) if isinstance(value, tuple | list) else value
