"""Converts what earlier releases stored to the current format, in memory.

Format 1 is release 0.1.0. Its own dense layer stored kernels as (outputs, inputs).
"""

import numpy as np

from tsr_jax import config

FORMAT = 2


def migrate_arrays(arrays: dict[str, np.ndarray], stored_format: int) -> dict[str, np.ndarray]:
    """Converts weights and optimizer state, both keyed by dotted path."""
    if stored_format > 1:
        return arrays

    def is_transposed(name: str, array: np.ndarray) -> bool:
        # A user's network may also have an `nnx.Linear`, whose bias matches the second axis.
        bias = arrays.get(name.removesuffix("kernel") + "bias")
        return (
            name.endswith(".kernel")
            and array.ndim == 2
            and getattr(bias, "shape", ()) == array.shape[:1]
        )

    return {name: a.T if is_transposed(name, a) else a for name, a in arrays.items()}


def migrate_metadata(metadata: dict, stored_format: int) -> dict:
    """Converts a run record or a model file's metadata. Both have `config` and `data`."""
    # A setting that is newer than the run had its default value in effect.
    values = config.base().to_dict()
    for key, value in metadata["config"].items():
        values[key] = values[key] | value if isinstance(values.get(key), dict) else value
    metadata = metadata | {"config": values}
    if stored_format > 1:
        return metadata
    metadata["data"] = metadata["data"] | {"split_version": 1}
    if "calibration" in metadata:
        metadata["calibration"]["image_count"] = metadata["calibration"].pop("images")
    return metadata
