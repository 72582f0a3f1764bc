"""Selects rows by score, and suppresses duplicates, on NumPy arrays and on traced arrays.

A traced array has a static shape, so a table of boxes comes with a mask of its valid rows.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

Array = Any  # A NumPy array, or a traced JAX array.
Mask = Bool[Array, " rows"]
Scores = Float[Array, " rows"]

MIN_SCORE = -1e4  # Below any logit, and finite in float16.
_NMS_ITERATION_COUNT = 4


def select_rows[T](table: T, scores: Scores, mask: Mask, max_count: int) -> tuple[T, Mask]:
    """Returns up to `max_count` rows of a pytree, by descending score, and their mask.

    NumPy arrays keep only the rows in `mask`, so later steps do no work for the others.
    Traced arrays keep them as padding at the end.
    """
    xp = scores.__array_namespace__()
    indices: Array
    if xp is np:
        indices = np.flatnonzero(mask)
        indices = indices[np.argsort(-scores[indices], kind="stable")[:max_count]]
        mask = mask[indices]
    else:
        scores = xp.where(mask, scores, MIN_SCORE)
        scores, indices = jax.lax.top_k(scores, min(max_count, len(scores)))
        mask = scores > MIN_SCORE
    return jax.tree.map(lambda column: xp.take(column, indices, axis=0, mode="clip"), table), mask


def suppress_non_maxima(is_overlapping: Bool[Array, "rows rows"], mask: Mask) -> Mask:
    """Greedy NMS of rows in descending order, as a fixed-point iteration without control flow.

    This is Cluster-NMS (Zheng et al., 2020). It is exact for chains of up to five boxes that each
    overlap the next. In a longer chain it keeps too many boxes, never too few.
    """
    suppresses = is_overlapping & ~np.tri(len(mask), dtype=bool)
    is_kept = mask
    for _ in range(_NMS_ITERATION_COUNT):
        is_kept = mask & ~(suppresses & is_kept[:, None]).any(axis=0)
    return is_kept
