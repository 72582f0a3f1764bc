"""Locates the signs in a frame. Arrays may be NumPy's or traced.

A tiled pass over an image pyramid gives candidates. It easily misses small signs, so even weak
candidates are refined: each is rescaled to the network's best sign size, and scored again.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tsr_jax import boxes, runtime
from tsr_jax.inference import pyramid, selection
from tsr_jax.inference.compiled import load_module
from tsr_jax.inference.pyramid import Patches, Pixels, Pyramid
from tsr_jax.inference.selection import Array, Mask, Scores
from tsr_jax.model_file import ModelFile
from tsr_jax.models.center_detector import STRIDE, Cells, get_cell_centers

_TILE_OVERLAP = 64  # Each tile reports the cells in its half of the overlap.
# Height and width. The first covers 720p, and four of the second cover 1080p.
_TILE_SHAPES = ((736, 1280), (576, 992), (432, 720), (256, 448), (128, 192))
_WINDOW_SIZE, _REFINED_SIGN_SIZE, _PATCH_SIZE = 64, 38, 80
WINDOW_CELLS_SHAPE = (_WINDOW_SIZE // STRIDE, _WINDOW_SIZE // STRIDE, 5)
_CENTRAL = slice(2, -2)  # The cells of a window that vote on its box.
_MIN_CANDIDATE_LOGIT = -3.5
_ALWAYS_REFINED_LOGIT = -2.0  # Weaker peaks are refined only within the budget below.
_MIN_REFINEMENT_BUDGET, _PIXELS_PER_REFINEMENT = 16, 60_000
_MIN_SCORE, _MIN_BOX_SIZE = 0.15, 4
_DUPLICATE_IOU, _VOTING_IOU = 0.35, 0.5
# A box is dropped if it lies inside a confident box, and has a small fraction of its area.
_MIN_ENCLOSING_SCORE, _MIN_CONTAINMENT, _MAX_AREA_FRACTION = 0.9, 0.9, 0.25
_LOGIT, _CENTER, _SIZE = 0, slice(1, 3), slice(3, 5)  # The network's output channels.

TileFunction = Callable[[Iterator[Pixels]], Cells]
PatchFunction = Callable[[Patches], Array]


class Detections(NamedTuple):
    edges: Float[Array, "rows 4"]
    scores: Scores


class _Candidates(NamedTuple):
    """Positions and sizes are in the pixels of the frame."""

    logits: Scores
    x: Float[Array, " rows"]
    y: Float[Array, " rows"]
    sizes: Float[Array, " rows"]  # Of the longer side.


class Detector:
    def __init__(self, model: ModelFile) -> None:
        self.model, self.module = model, load_module(model)


def compute_cells(module: Callable, images: Array) -> Cells:
    # The batch-last kernels gain nothing on a few large images, and their transposes cost time.
    with runtime.use_stock_ops():
        return module(images)


def compute_window_cells(module: Callable, patches: Patches) -> Cells:
    windows = pyramid.resample_patches(patches, _WINDOW_SIZE, pyramid.compute_bilinear_weights)
    return compute_cells(module, windows)


def count_levels(height: int, width: int) -> int:
    """The levels to search, so that a sign that fills the frame has a detectable size in one."""
    max_size = boxes.MAX_SIGN_SIZE - 2 * STRIDE
    return next(
        n + 1 for n in itertools.count() if min(height, width) <= max_size * pyramid.FACTOR**n
    )


def locate_signs(
    levels: Pyramid, run_tiles: TileFunction, run_windows: PatchFunction, max_count: int
) -> tuple[Detections, Mask, Bool[Array, ""]]:
    """Returns the boxes by descending score, their mask, and whether `max_count` was exceeded.

    `run_tiles` applies `compute_cells`, and `run_windows` applies `compute_window_cells`.
    """
    height, width, _ = levels.levels[0].shape
    xp = levels.levels[0].__array_namespace__()
    peaks = [
        _find_peaks(_search_level(levels.levels[index], run_tiles), pyramid.FACTOR**index)
        for index in range(count_levels(height, width))
    ]
    candidates = _Candidates(*(xp.concatenate(column) for column in zip(*peaks, strict=True)))
    strong_count = (candidates.logits > _ALWAYS_REFINED_LOGIT).astype(np.int32).sum()
    budget = max(_MIN_REFINEMENT_BUDGET, height * width // _PIXELS_PER_REFINEMENT)
    slot_count = max(budget, max_count)
    mask = candidates.logits > _MIN_CANDIDATE_LOGIT
    candidates, mask = selection.select_rows(candidates, candidates.logits, mask, slot_count)
    mask &= (np.arange(len(mask)) < budget) | (candidates.logits > _ALWAYS_REFINED_LOGIT)
    candidates, mask = selection.select_rows(candidates, candidates.logits, mask, slot_count)

    edges, scores = _refine_candidates(levels, candidates, run_windows)
    edges = edges.clip(0, np.array([[width, height] * 2], np.float32))
    mask &= (scores > _MIN_SCORE) & (boxes.compute_sizes(edges).min(axis=1) >= _MIN_BOX_SIZE)
    is_truncated = (strong_count > slot_count) | (mask.astype(np.int32).sum() > max_count)
    detections, mask = selection.select_rows(Detections(edges, scores), scores, mask, max_count)
    detections, mask = _merge_duplicates(detections, mask)
    return detections, _remove_inner_boxes(detections, mask), is_truncated


def _search_level(level: Pixels, run_tiles: TileFunction) -> Float[Array, "rows columns 5"]:
    """Runs the network on the tiles of least total area, and joins their cells."""
    xp, (height, width, _) = level.__array_namespace__(), level.shape

    def get_tile_starts(tile_shape: tuple[int, int]) -> list[range]:
        return [
            range(0, max(length - _TILE_OVERLAP, 1), tile_length - _TILE_OVERLAP)
            for length, tile_length in zip((height, width), tile_shape, strict=True)
        ]

    shape = min(_TILE_SHAPES, key=lambda s: math.prod([*s, *map(len, get_tile_starts(s))]))
    tops, lefts = get_tile_starts(shape)

    def get_tile(top: int, left: int) -> Pixels:
        tile = level[top : top + shape[0], left : left + shape[1]]
        padding = (0, shape[0] - tile.shape[0]), (0, shape[1] - tile.shape[1]), (0, 0)
        return tile if tile.shape[:2] == shape else xp.pad(tile, padding)

    def get_own_cells(starts: range, start: int) -> slice:
        margin = _TILE_OVERLAP // 2 // STRIDE
        return slice(margin if start else 0, None if start == starts[-1] else -margin)

    tile_cells = iter(run_tiles(itertools.starmap(get_tile, itertools.product(tops, lefts))))
    grid = [
        [next(tile_cells)[get_own_cells(tops, top), get_own_cells(lefts, left)] for left in lefts]
        for top in tops
    ]
    cells = xp.concatenate([xp.concatenate(row, axis=1) for row in grid])
    return cells[: math.ceil(height / STRIDE), : math.ceil(width / STRIDE)]


def _find_peaks(cells: Float[Array, "rows columns 5"], scale: int) -> _Candidates:
    """One candidate for each cell. Only the 3x3 local maxima keep their logit."""
    xp = cells.__array_namespace__()
    logits, x_offsets, y_offsets, widths, heights = (cells[..., i] for i in range(5))
    padded = xp.pad(logits, 1, constant_values=selection.MIN_SCORE)
    vertical_max = functools.reduce(xp.maximum, [padded[:-2], padded[1:-1], padded[2:]])
    shifted = vertical_max[:, :-2], vertical_max[:, 1:-1], vertical_max[:, 2:]
    is_peak = logits >= functools.reduce(xp.maximum, shifted)
    y, x = ((np.arange(length, dtype=np.float32) + 0.5) * STRIDE for length in logits.shape)
    return _Candidates(
        logits=xp.where(is_peak, logits, selection.MIN_SCORE).ravel(),
        x=scale * (x_offsets + x[None]).ravel(),
        y=scale * (y_offsets + y[:, None]).ravel(),
        sizes=scale * xp.maximum(widths, heights).clip(10, 2 * boxes.MAX_SIGN_SIZE).ravel(),
    )


def _refine_candidates(
    levels: Pyramid, candidates: _Candidates, run_windows: PatchFunction
) -> Detections:
    """Scores each candidate by the mean logit of both passes."""
    xp = candidates.logits.__array_namespace__()
    scales = candidates.sizes[:, None] / _REFINED_SIGN_SIZE
    corners = xp.stack([candidates.x, candidates.y], axis=1) - scales * _WINDOW_SIZE / 2
    windows = xp.concatenate([corners, corners + scales * _WINDOW_SIZE], axis=1)
    cells = run_windows(levels.extract_patches(windows, _PATCH_SIZE))[:, _CENTRAL, _CENTRAL]
    cell_centers = get_cell_centers(*WINDOW_CELLS_SHAPE[:2])[None, _CENTRAL, _CENTRAL].astype(
        np.float32
    )
    max_logits = cells[..., _LOGIT].max(axis=(1, 2))
    weights = xp.exp(cells[..., _LOGIT] - max_logits[:, None, None])[..., None]
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    centers = corners + scales * (weights * (cells[..., _CENTER] + cell_centers)).sum(axis=(1, 2))
    half_sizes = scales * (weights * cells[..., _SIZE]).sum(axis=(1, 2)) / 2
    edges = xp.concatenate([centers - half_sizes, centers + half_sizes], axis=1)
    return Detections(edges, (1 + xp.tanh((max_logits + candidates.logits) / 4)) / 2)  # Sigmoid.


def _merge_duplicates(detections: Detections, mask: Mask) -> tuple[Detections, Mask]:
    """NMS with box voting: each kept box becomes the weighted mean of its closest duplicates."""
    xp, (edges, scores) = mask.__array_namespace__(), detections
    ious = boxes.compute_iou(edges[:, None], edges[None])
    weights = xp.where((ious > _VOTING_IOU) & mask[None], scores[None] ** 2, 0)
    # A padding row has no duplicates, and the sum of a valid row is at least _MIN_SCORE ** 2.
    edges = xp.matmul(weights, edges) / weights.sum(axis=1, keepdims=True).clip(min=1e-3)
    return Detections(edges, scores), selection.suppress_non_maxima(ious > _DUPLICATE_IOU, mask)


def _remove_inner_boxes(detections: Detections, mask: Mask) -> Mask:
    """Drops round symbols such as a bicycle's wheel, even if the enclosing sign has no class."""
    edges, areas = detections.edges, boxes.compute_areas(detections.edges)
    is_inside = boxes.compute_containment(edges[:, None], edges[None]) > _MIN_CONTAINMENT
    is_inside &= areas[:, None] < _MAX_AREA_FRACTION * areas[None]
    is_enclosing = mask & (detections.scores > _MIN_ENCLOSING_SCORE)
    return mask & ~(is_inside & is_enclosing[None]).any(axis=1)
