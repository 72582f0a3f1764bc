"""Classifies images that a sign fills. Evaluation and prediction both use it."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import UInt8

from tsr_jax import batching, calibration, runtime
from tsr_jax.calibration import Logits
from tsr_jax.errors import UserError
from tsr_jax.inference.compiled import compile_inference, load_module
from tsr_jax.inference.results import ClassScore, Prediction
from tsr_jax.model_file import ModelFile
from tsr_jax.models import network

PixelBatch = UInt8[np.ndarray, "images size size 3"]

# The smaller batch size serves inputs of up to half the larger. Each size compiles once.
_CPU_BATCH_SIZES = (1, 16)
_ACCELERATOR_BATCH_SIZES = (16, 512)
# On a CPU, more pixels per call are faster, which repays one more compilation from this count.
_MIN_BULK_IMAGE_COUNT, _BULK_PIXEL_COUNT = 1000, 96 * 32 * 32
_TOP_CLASS_COUNT = 5


class Classifier:
    def __init__(self, model: ModelFile) -> None:
        self.model, self.classes = model, model.classes
        self.class_ids = model.class_ids
        self.class_codes = model.class_codes
        self.image_size: int = model.config["input"]["stored"]
        self.module = load_module(model)
        self._is_accelerated = runtime.is_accelerator()
        self._small_batch_size, self.batch_size = (
            _ACCELERATOR_BATCH_SIZES if self._is_accelerated else _CPU_BATCH_SIZES
        )
        self._run_network = compile_inference(self._apply_module, self.module)

    def compute_logits(self, images: ArrayLike) -> jax.Array:
        """Maps (..., image_size, image_size, 3) values from 0 to 255 to (..., classes) logits.

        The logits are uncalibrated. This works under `jax.jit`, `jax.grad` and `jax.vmap`.
        """
        runtime.require_unforked_process()
        images, image_shape = jnp.asarray(images), (self.image_size, self.image_size, 3)
        if images.shape[-3:] != image_shape:
            raise UserError(f"images has shape {images.shape}, which must end in {image_shape}.")
        with jax.default_matmul_precision("float32"):
            # A clone belongs to the caller's trace, in which a layer may update its state.
            logits = self._apply_module(nnx.clone(self.module), images.reshape(-1, *image_shape))
        return logits.reshape(*images.shape[:-3], len(self.classes))

    def predict_logits(self, pixels: PixelBatch) -> Logits:
        """Like `compute_logits`, but compiled and batched, for any number of uint8 images."""
        if not len(pixels):
            return np.empty((0, len(self.classes)), np.float32)
        predict_chunk, chunk_size = self._predict_batches, self.batch_size
        if self._is_accelerated:
            return predict_chunk(pixels)
        if len(pixels) >= _MIN_BULK_IMAGE_COUNT:
            settings = self.model.config["input"]
            batch_pixel_count = self.batch_size * len(settings["zooms"]) * settings["size"] ** 2
            chunk_size *= max(1, _BULK_PIXEL_COUNT // batch_pixel_count)
            predict_chunk = functools.partial(predict_chunk, batch_size=chunk_size)
        # XLA parallelizes little within a small batch, so each thread runs whole batches.
        chunks = (pixels[start : start + chunk_size] for start in range(0, len(pixels), chunk_size))
        return np.concatenate(list(batching.map_in_threads(predict_chunk, chunks)))

    def create_predictions(self, logits: Logits, files: Iterable[str | None]) -> list[Prediction]:
        probabilities = self.model.calibration.compute_probabilities(logits)
        top_labels = np.argsort(-logits, axis=1, kind="stable")[:, :_TOP_CLASS_COUNT]
        top_probabilities = np.take_along_axis(probabilities, top_labels, axis=1)
        known_flags = self.model.calibration.is_known(logits)
        rows = top_labels.tolist(), top_probabilities.tolist(), known_flags.tolist()
        predictions = []
        for file, labels, confidences, is_known in zip(files, *rows, strict=True):
            top = tuple(map(self.create_score, labels, confidences, strict=True))
            predictions.append(Prediction(**vars(top[0]), known=is_known, top=top, file=file))
        return predictions

    def create_score(self, label: int, confidence: float) -> ClassScore:
        class_id, code = self.class_ids[label], self.class_codes[label]
        return ClassScore(class_id, self.classes[label], confidence, code=code)

    def compute_normalized_confidence(self, logits: Logits) -> np.ndarray:
        """The uncalibrated top probability over its label-smoothed training target, at most 1.

        Unlike the calibrated probability, this stays low for images outside the classes.
        """
        target = 1 - self.model.config["train"]["label_smoothing"]
        return (calibration.compute_max_probability(logits) / target).clip(max=1)

    def _apply_module(self, module: nnx.Module, images: jax.Array) -> jax.Array:
        return network.compute_logits(module, images, self.model.config["input"])

    def _predict_batches(self, pixels: PixelBatch, batch_size: int | None = None) -> Logits:
        is_small = len(pixels) <= self.batch_size // 2
        batch_size = batch_size or (self._small_batch_size if is_small else self.batch_size)
        return batching.apply_in_batches(self._run_network, pixels, batch_size)
