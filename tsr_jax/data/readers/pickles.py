"""Reads Udacity's pickles of NumPy arrays without executing code from them."""

import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from tsr_jax import images
from tsr_jax.data.archives import SourceFile
from tsr_jax.errors import UserError


def iter_examples(file: SourceFile) -> Iterator[tuple[bytes, dict[str, str]]]:
    """Yields each encoded image and its cells by column role."""
    try:
        content = _ArrayUnpickler(io.BytesIO(file.read()), encoding="latin1").load()
        features, labels = content["features"].array, content["labels"].array
    except Exception as error:  # A corrupt pickle can raise any exception.
        raise UserError(
            f"{file.name} is not a pickle of the NumPy arrays features and labels ({error})."
        ) from None
    is_rgb = features.dtype == np.uint8 and features.shape[3:] == (3,)
    if not is_rgb or labels.shape != features.shape[:1]:
        raise UserError(
            f"{file.name} must hold uint8 RGB features and a label for each, not {features.dtype} "
            f"{features.shape} with labels {labels.shape}."
        )
    for pixels, label in zip(features, labels.tolist(), strict=True):
        yield images.encode_image(Image.fromarray(pixels)), {"label": str(label)}


class _DtypeProxy:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds arrays of {self.dtype}")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayProxy:
    def __init__(
        self, buffer: Any = b"", dtype: Any = None, shape: Any = None, order: Any = "C"
    ) -> None:
        if isinstance(dtype, _DtypeProxy):
            buffer = buffer.encode("latin1") if isinstance(buffer, str) else buffer
            self.array = np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran_order, buffer = state
        _ArrayProxy.__init__(self, buffer, dtype, shape, "F" if is_fortran_order else "C")


class _ArrayUnpickler(pickle.Unpickler):
    """Substitutes proxies, because even NumPy's constructors can be made to read any memory."""

    def find_class(self, module: str, name: str) -> Any:
        proxies = {
            ("numpy", "dtype"): _DtypeProxy,
            **{("numpy", name): _ArrayProxy for name in ("ndarray", "_reconstruct", "_frombuffer")},
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        try:
            return proxies[module.partition(".")[0], name]
        except KeyError:
            raise pickle.UnpicklingError(f"it would call {module}.{name}") from None
