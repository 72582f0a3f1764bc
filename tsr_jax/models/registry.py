"""Resolves `config.model.name` to a class, and constructs it."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from tsr_jax import imports
from tsr_jax.errors import UserError

_DETECTOR_NAME, _DETECTOR_CLASS = "finder.Finder", "center_detector.CenterDetector"


def find_network_class(name: str, *, allow_import: bool = False) -> Any:
    """A model file supplies `name` too, so by default nothing outside tsr_jax is imported."""
    module_name, _, class_name = (_DETECTOR_CLASS if name == _DETECTOR_NAME else name).rpartition(
        "."
    )
    built_in_name, network_class = f"tsr_jax.models.{module_name}", None
    if module_name.isidentifier() and importlib.util.find_spec(built_in_name):
        network_class = vars(importlib.import_module(built_in_name)).get(class_name)
    if network_class is None and module_name:
        if allow_import:
            imports.import_module(module_name, "config.model.name")
        if sys.modules.get(module_name) is None:
            raise UserError(
                f"The network {name!r} is not part of tsr_jax, and a model file never causes an "
                f"import. If you trust that module, pass --import={module_name}, or import it "
                "in Python before loading the model."
            )
        network_class = vars(sys.modules[module_name]).get(class_name)
    if not (isinstance(network_class, type) and issubclass(network_class, nnx.Module)):
        raise UserError(
            f'There is no network {name!r}. Name an nnx.Module as "package.module.Class", or a '
            'built-in one such as "lenet.LeNet".'
        )
    return network_class


def accepts_option(network_class: Any, key: str) -> bool:
    parameters = inspect.signature(network_class.__init__).parameters
    return key in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def create_model(
    model_config: Mapping[str, Any], class_count: int, image_size: int, rngs: nnx.Rngs
) -> nnx.Module:
    # JSON stores tuples as lists, and a stored model must get the arguments that it trained with.
    options: dict = {k: tuple(v) if isinstance(v, list) else v for k, v in model_config.items()}
    return find_network_class(options.pop("name"))(class_count, image_size, **options, rngs=rngs)


def create_abstract_model(
    model_config: Mapping[str, Any], class_count: int, image_size: int
) -> nnx.Module:
    """The network with shapes in place of its weights."""
    return nnx.eval_shape(lambda: create_model(model_config, class_count, image_size, nnx.Rngs(0)))


@contextlib.contextmanager
def wrap_shape_errors(model_config: Mapping[str, Any], image_size: int) -> Iterator[None]:
    """Reports an error while tracing a built-in network as an error in its settings.

    An error in the user's own code keeps its traceback.
    """
    try:
        yield
    except (TypeError, ValueError, ZeroDivisionError) as error:
        network_file = Path(inspect.getfile(find_network_class(model_config["name"])))
        frames = traceback.extract_tb(error.__traceback__)
        is_constructor_call = frames[-1].name == "create_model" or "__init__()" in str(error)
        is_in_network = any(Path(frame.filename) == network_file for frame in frames)
        is_built_in = network_file.parent == Path(__file__).parent
        if not (is_constructor_call or (is_built_in and is_in_network)):
            raise
        raise UserError(
            f"The network cannot be built at input.size={image_size} from {dict(model_config)}: "
            f"{str(error).splitlines()[0]}"
        ) from None
