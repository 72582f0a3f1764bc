"""Occlusion saliency (Zeiler and Fergus, 2014), which needs only forward passes."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from tsr_jax.evaluation.error_analysis import Images

_GRID_SIZE = 7


def compute_occlusion_saliency(
    predict_logits: Callable[[Images], np.ndarray], images: Images
) -> Float[np.ndarray, "images rows columns"]:
    """The drop in the top logit's margin when each patch is occluded, scaled to 0-1 per image."""
    count, size = images.shape[:2]
    variants = np.repeat(images[:, None], 1 + _GRID_SIZE**2, axis=1)  # Variant 0 is unchanged.
    mean_colors = images.mean(axis=(1, 2), keepdims=True)
    edges = np.linspace(0, size, _GRID_SIZE + 2).round().astype(int)
    for index, (y, x) in enumerate(np.ndindex(_GRID_SIZE, _GRID_SIZE), 1):
        variants[:, index, edges[y] : edges[y + 2], edges[x] : edges[x + 2]] = mean_colors
    logits = predict_logits(variants.reshape(-1, size, size, 3)).reshape(*variants.shape[:2], -1)
    margins = logits[np.arange(count), :, logits[:, 0].argmax(axis=1)] - logits.mean(axis=2)
    drops = np.maximum(0, margins[:, :1] - margins[:, 1:])
    return (drops / (drops.max(axis=1, keepdims=True) + 1e-9)).reshape(-1, _GRID_SIZE, _GRID_SIZE)
