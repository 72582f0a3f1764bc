"""Exports a classifier or the whole pipeline to ONNX, by tracing the functions that JAX runs."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tsr_jax import boxes, outputs
from tsr_jax.inference import onnx_conversion
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.pipeline import Pipeline


def export_classifier(classifier: Classifier, path: Path, origin: str) -> None:
    """Input: `images`, uint8 (batch, size, size, 3). Outputs: `probabilities` and `known`.

    An existing file is replaced only if it is an earlier export for `origin`.
    """
    calibration, size = classifier.model.calibration, classifier.image_size

    def predict_batch(images: jax.Array) -> dict[str, Any]:
        logits: Any = classifier.compute_logits(images)
        probabilities = calibration.compute_probabilities(logits)
        return {"probabilities": probabilities, "known": calibration.is_known(logits)}

    input_shape = jax.export.symbolic_shape(f"batch, {size}, {size}, 3")
    metadata = _describe_classifier(classifier) | {"side": size}
    _write_graph(predict_batch, "images", input_shape, metadata, path, origin)


def export_pipeline(
    pipeline: Pipeline,
    path: Path,
    origin: str,
    *,
    frame_size: tuple[int, int],
    min_confidence: float,
    max_sign_count: int,
) -> None:
    """Input: `frame`, uint8 (height, width, 3). The outputs have `max_sign_count` rows."""

    def detect_frame(frame: jax.Array) -> dict[str, Any]:
        signs, mask, is_truncated = pipeline.find_signs(frame, min_confidence, max_sign_count)
        inclusive_boxes = signs.edges - boxes.convert_to_edges(np.zeros((1, 4), np.float32))
        return {
            "boxes": jnp.where(mask[:, None], inclusive_boxes, 0).astype(jnp.int32),
            "classes": jnp.where(mask, signs.logits.argmax(axis=1), -1),
            "scores": jnp.where(mask, signs.confidences, 0),
            "objectness": jnp.where(mask, signs.objectness, 0),
            "known": mask & signs.known,
            "truncated": is_truncated.reshape(1),
        }

    metadata = _describe_classifier(pipeline.classifier)
    metadata |= {"frame_size": frame_size, "min_confidence": min_confidence}
    _write_graph(detect_frame, "frame", (*frame_size[::-1], 3), metadata, path, origin)


def _describe_classifier(classifier: Classifier) -> dict[str, Any]:
    return {
        "classes": classifier.classes,
        "class_ids": classifier.class_ids,
        "class_codes": classifier.class_codes,
        "trained_on": classifier.model.data["summary"],
    }


def _write_graph(
    function: Callable[[jax.Array], dict[str, Any]],
    input_name: str,
    input_shape: Sequence[Any],
    metadata: dict[str, Any],
    path: Path,
    origin: str,
) -> None:
    directory = outputs.OutputDirectory(path.parent)
    directory.require_writable([path.name], origin)
    model = onnx_conversion.convert_function(function, input_name, input_shape)
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    directory.write_file(path.name, model.SerializeToString(), origin)
