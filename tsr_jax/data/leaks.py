"""Finds copies of an image by content, also after resizing or recompression.

Model files store fingerprints, so the way that they are computed must never change.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from tsr_jax import images

if TYPE_CHECKING:
    from scipy.spatial import KDTree

FINGERPRINT_BYTES = 64
THUMBNAIL_SIZE = 16
DECODE_SIZE = 32  # The `min_size` at which `images.read_downscaled` decodes a thumbnail's source.

_FREQUENCIES = np.array(
    sorted(np.ndindex(THUMBNAIL_SIZE, THUMBNAIL_SIZE), key=lambda f: f[0] ** 2 + f[1] ** 2)
)[1 : FINGERPRINT_BYTES - 2]
# Two images are copies if their weighted fingerprints are closer than _MAX_DISTANCE.
_WEIGHTS = np.array([6, 3, 3] + [1] * len(_FREQUENCIES), np.float64)
_MAX_DISTANCE = 17.3
_QUERY_CHUNK_SIZE = 20_000
_PCA_SAMPLE_SIZE = 5000


def compute_fingerprints(thumbnails: np.ndarray) -> np.ndarray:
    """Maps uint8 (N, 16, 16, 3) to the mean color and the 61 lowest DCT coefficients of luma."""
    luma = thumbnails @ np.array([299, 587, 114])
    red, _, blue = 1000 * thumbnails.sum(axis=(1, 2), dtype=int).T
    luma_sum = luma.sum(axis=(1, 2))
    color = np.c_[luma_sum, red - luma_sum, blue - luma_sum] // (1000 * THUMBNAIL_SIZE**2)

    indices = np.arange(THUMBNAIL_SIZE)
    basis = np.cos(np.pi * np.outer(indices, indices + 0.5) / THUMBNAIL_SIZE) / THUMBNAIL_SIZE
    basis[1:] *= np.sqrt(2)
    y, x = _FREQUENCIES.T
    # Higher frequencies have less energy, but they distinguish the symbols within one sign shape.
    coefficients = (basis @ (luma / 1000) @ basis.T)[:, y, x] * np.sqrt(np.hypot(y, x) / 4)
    # Resampling error grows with contrast and JPEG noise does not, so normalization is partial.
    contrast = np.linalg.norm(coefficients, axis=1, keepdims=True)
    structure = np.rint(110 * coefficients / (contrast + 4) ** 0.75)
    return np.c_[color + [0, 128, 128], structure + 128].clip(0, 255).astype(np.uint8)


def load_thumbnail(content: bytes) -> np.ndarray:
    return images.resize_image(images.read_downscaled(content, DECODE_SIZE)[0], THUMBNAIL_SIZE)


def compute_file_fingerprints(contents: Iterable[bytes]) -> np.ndarray:
    """The fingerprints of encoded images, equal to those of a prepared dataset."""
    thumbnails = np.array([load_thumbnail(content) for content in contents], np.uint8)
    return compute_fingerprints(thumbnails.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3))


def find_leaks(scored_fingerprints: np.ndarray, training_fingerprints: np.ndarray) -> np.ndarray:
    """A mask of the scored images that are copies of a training image."""
    if not len(scored_fingerprints) or not len(training_fingerprints):
        return np.zeros(len(scored_fingerprints), bool)
    projection = _fit_projection(training_fingerprints)
    points, _ = _index_points(training_fingerprints, projection)
    return _find_neighbored(_build_tree(points), scored_fingerprints @ projection, neighbor_count=1)


def find_duplicate_groups(fingerprints: np.ndarray) -> np.ndarray:
    """A group id for each image. Copies share an id, transitively."""
    if not len(fingerprints):
        return np.zeros(0, int)
    points, inverse = _index_points(fingerprints, _fit_projection(fingerprints))
    is_pending = _find_neighbored(_build_tree(points), points, neighbor_count=2)
    group_ids, candidates = np.arange(len(points)), np.flatnonzero(is_pending)
    tree, match_count = _build_tree(points[candidates]), 0
    for root in candidates.tolist():
        stack = [root] if is_pending[root] else []
        while stack:
            matches = candidates[tree.query_ball_point(points[stack.pop()], _MAX_DISTANCE)]
            members = matches[is_pending[matches]]
            group_ids[members], is_pending[members] = root, False
            stack += members.tolist()
            # Without removing visited points, a group of n copies would return n * n matches.
            if (match_count := match_count + len(matches)) > 10 * len(candidates):
                candidates = np.flatnonzero(is_pending)
                tree, match_count = _build_tree(points[candidates]), 0
    return group_ids[inverse]


def _fit_projection(fingerprints: np.ndarray) -> np.ndarray:
    """Applies _WEIGHTS and rotates to the principal axes, along which a k-d tree prunes best."""
    sample = fingerprints[:: 1 + len(fingerprints) // _PCA_SAMPLE_SIZE] * _WEIGHTS
    sample -= sample.mean(axis=0)
    return _WEIGHTS[:, None] * np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1]


def _index_points(
    fingerprints: np.ndarray, projection: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Projects the distinct fingerprints. Returns them, and each fingerprint's index among them."""
    # A k-d tree cannot separate equal points.
    keys = np.ascontiguousarray(fingerprints).view(f"V{FINGERPRINT_BYTES}").ravel()
    _, indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    # In leaf order, the points that one query visits are adjacent in memory.
    order = _build_tree(fingerprints[indices] @ projection[:, :16]).indices
    return fingerprints[indices[order]] @ projection, np.argsort(order)[inverse]


def _build_tree(points: np.ndarray) -> KDTree:
    from scipy.spatial import KDTree

    return KDTree(points, leafsize=8)


def _find_neighbored(tree: KDTree, points: np.ndarray, neighbor_count: int) -> np.ndarray:
    """A mask of the `points` that match at least `neighbor_count` points of `tree`."""
    mask = np.zeros(len(points), bool)
    # The approximate pass settles dense groups, in which an exact query visits every member.
    for eps in (100, 0):
        indices = np.flatnonzero(~mask)
        for start in range(0, len(indices), _QUERY_CHUNK_SIZE):
            chunk = indices[start : start + _QUERY_CHUNK_SIZE]
            distances, _ = tree.query(
                points[chunk],
                k=[neighbor_count],
                eps=eps,
                distance_upper_bound=_MAX_DISTANCE,
                workers=-1,
            )
            mask[chunk] = np.isfinite(distances[:, 0])
    return mask
