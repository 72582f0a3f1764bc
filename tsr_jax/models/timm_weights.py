"""Downloads a timm checkpoint from the Hugging Face Hub, and converts it to Flax's layout."""

import numpy as np
import safetensors.numpy

from tsr_jax.errors import UserError
from tsr_jax.models.network import Weights

PREFIX = "hf-hub:"

# (PyTorch name, rank) -> (Flax name, transpose).
_CONVERSIONS = {
    ("weight", 4): ("kernel", (2, 3, 1, 0)),
    ("weight", 2): ("kernel", (1, 0)),
    ("weight", 1): ("scale", (0,)),
    ("bias", 1): ("bias", (0,)),
    ("running_mean", 1): ("mean", (0,)),
    ("running_var", 1): ("var", (0,)),
}


def download_weights(repository: str) -> Weights:
    import huggingface_hub

    try:
        path = huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The client's errors and its HTTP library's share no base class.
        raise UserError(
            f"Cannot download {repository} from the Hugging Face Hub ({type(error).__name__}). "
            f"Check the name and the network, or run `hf download {repository} model.safetensors` "
            "on a machine that is online and copy its Hugging Face cache."
        ) from None
    return convert_weights(safetensors.numpy.load_file(path))


def convert_weights(state_dict: dict[str, np.ndarray]) -> Weights:
    weights = {}
    for key, array in state_dict.items():
        layer, _, name = key.rpartition(".")
        if conversion := _CONVERSIONS.get((name, array.ndim)):
            weights[f"{layer}.{conversion[0]}"] = array.transpose(conversion[1])
    return weights
