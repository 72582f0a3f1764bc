"""Box geometry, and the conversion between all box formats.

Files and results hold a `Box`, in inclusive pixel indices. Computation uses `Edges`, continuous
coordinates in which pixel i spans i to i + 1. The `compute_` functions use only array methods, so
they also take traced JAX arrays.
"""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Box = tuple[int, int, int, int]  # Left, top, right, bottom.
Edges = Float[np.ndarray, "*boxes 4"]  # In the same order. Leading axes broadcast.
Values = Float[np.ndarray, "*boxes"]
Size = tuple[int, int]  # Width, height.

# The detector learns signs whose longer side is in this range. Larger ones are downscaled first.
MIN_SIGN_SIZE, MAX_SIGN_SIZE = 12, 76


def convert_to_edges(boxes: ArrayLike) -> Edges:
    """Takes one `Box` or a sequence of them, which may be empty. Integers stay integers."""
    array = np.asarray(boxes)
    return (array if array.size else np.empty((0, 4), int)) + np.array([0, 0, 1, 1])


def convert_to_box(edges: ArrayLike) -> Box:
    """Rounds the edges of one box to the nearest pixel boundaries."""
    left, top, right, bottom = np.rint(np.asarray(edges)).astype(int).tolist()
    return left, top, right - 1, bottom - 1


def convert_to_clipped_box(edges: Edges, image_size: Size) -> Box:
    """Like `convert_to_box`, but the result is inside the image and has at least one pixel."""
    starts = np.rint(edges[:2]).clip(0, np.subtract(image_size, 1))
    return convert_to_box([*starts, *np.rint(edges[2:]).clip(starts + 1, image_size)])


def convert_from_yolo(values: ArrayLike, image_size: Size) -> Edges:
    """One box's center and size, as fractions of `image_size`."""
    center, size = np.reshape(values, (2, 2)) * [image_size]
    return np.concatenate([center - size / 2, center + size / 2])


def convert_to_yolo(edges: Edges, image_size: Size) -> list[float]:
    center = (edges[:2] + edges[2:]) / 2
    return [*(center / image_size).tolist(), *(compute_sizes(edges) / image_size).tolist()]


def convert_from_coco(values: ArrayLike) -> Edges:
    """One box's left and top edge, width and height."""
    start, size = np.reshape(values, (2, 2))
    return np.concatenate([start, start + size])


def convert_to_coco(edges: Edges) -> list:
    return np.concatenate([edges[..., :2], compute_sizes(edges)], axis=-1).tolist()


def convert_from_voc(values: ArrayLike) -> Edges:
    """One box's xmin, ymin, xmax and ymax: inclusive pixel indices that start at 1."""
    return convert_to_edges(values) - 1


def convert_to_voc(edges: Edges) -> list[int]:
    return [index + 1 for index in convert_to_box(edges)]


def convert_from_polygon(coordinates: ArrayLike) -> Edges:
    """The bounding box of the points x1, y1, x2, y2, and so on."""
    points = np.reshape(coordinates, (-1, 2))
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def apply_orientation(edges: Edges, stored_size: Size, orientation: int) -> Edges:
    """Maps one box from an image's stored pixels to the upright image, by its EXIF orientation."""
    is_flipped = np.array([orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)])
    corners = edges.reshape(2, 2)
    corners = np.where(is_flipped, np.subtract(stored_size, corners[::-1]), corners)
    return (corners[:, ::-1] if orientation > 4 else corners).ravel()


def compute_sizes(edges: Edges) -> Float[np.ndarray, "*boxes 2"]:
    """Width and height."""
    return edges[..., 2:] - edges[..., :2]


def compute_areas(edges: Edges) -> Values:
    return compute_sizes(edges).clip(0).prod(axis=-1)


def compute_intersection_areas(first: Edges, second: Edges) -> Values:
    starts = first[..., :2].clip(min=second[..., :2])
    ends = first[..., 2:].clip(max=second[..., 2:])
    return (ends - starts).clip(0).prod(axis=-1)


def compute_iou(first: Edges, second: Edges) -> Values:
    """Intersection over union. `compute_iou(first[:, None], second)` gives all pairs."""
    intersection = compute_intersection_areas(first, second)
    return intersection / (compute_areas(first) + compute_areas(second) - intersection)


def compute_containment(first: Edges, second: Edges) -> Values:
    """Intersection over the smaller area: 1 if either box lies inside the other."""
    smaller_area = compute_areas(first).clip(max=compute_areas(second))
    return compute_intersection_areas(first, second) / smaller_area
