"""Predicts where a sign appears next.

In the image, an approaching sign accelerates and grows. Relative to the camera it moves at a nearly
constant velocity, so a linear Kalman filter tracks it there. Lengths are in units of the sign's own
size, which a box alone determines.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tsr_jax import boxes

Positions = Float[np.ndarray, "signs 3"]  # Right, down, forward.

# A directory has no frame rate, a time-lapse states a false one, and a car may stand or turn. So
# each track runs one filter for each of these frame intervals, weighted by how well it predicts.
_FRAME_SECONDS = np.array([[1 / 40], [1 / 8], [1 / 2]])
_MIN_FILTER_WEIGHT = 0.003

# Standard deviations for each axis, in sign sizes and seconds. Angular ones grow with distance.
_MEAN_VELOCITY, _VELOCITY_STD = np.array([[0, 0, -12]]), np.array([[3, 1, 16]])
_ANGULAR_VELOCITY_STD = np.array([[0.2, 0.04, 0]])
_ACCELERATION_STD = np.array([[2, 0.5, 3]])
_ANGULAR_ACCELERATION_STD = np.array([[0.2, 0.06, 0.05]])
_SHAKE_STD = np.array([[0.001], [0.003], [0.006]])  # In radians, for each filter.
_BOX_CENTER_STD, _BOX_SIZE_STD, _TRUNCATED_BOX_STD = 0.06, 0.08, 0.25  # As fractions of its size.

_IMAGE_PLANE = np.diag([1.0, 1.0, 0.0])


class Measurements(NamedTuple):
    positions: Positions
    covariances: Float[np.ndarray, "signs filters 3 3"]


def measure_positions(
    edges: boxes.Edges, is_truncated: Bool[np.ndarray, " signs"], image_size: tuple[int, int]
) -> Measurements:
    """Takes the longer side of the image as the focal length. Motion is linear for any value."""
    centers = (edges[:, :2] + edges[:, 2:] - np.array([image_size])) / 2
    rays = np.column_stack([centers, np.full(len(edges), max(image_size))])
    positions = rays / np.sqrt(boxes.compute_areas(edges))[:, None]

    def select_variance(std: float) -> np.ndarray:
        return np.where(is_truncated, _TRUNCATED_BOX_STD, std)[:, None, None, None] ** 2

    # An error in the size of a box moves the sign along its ray.
    along_ray = positions[:, None, :, None] * positions[:, None, None, :]
    shake_variances = (positions[:, 2, None, None, None] * _SHAKE_STD[None, :, :, None]) ** 2
    across_ray = (select_variance(_BOX_CENTER_STD) + shake_variances) * _IMAGE_PLANE[None, None]
    return Measurements(positions, select_variance(_BOX_SIZE_STD) * along_ray + across_ray)


class MotionFilter:
    """Its state is a position and a velocity per frame, for each of `_FRAME_SECONDS`."""

    def __init__(self, measurements: Measurements, index: int) -> None:
        position, filter_count = measurements.positions[index], len(_FRAME_SECONDS)
        self._weights = np.full(filter_count, 1 / filter_count)
        self._means = np.hstack(
            [np.tile(position, (filter_count, 1)), _MEAN_VELOCITY * _FRAME_SECONDS]
        )
        velocity_stds = np.hypot(_VELOCITY_STD, _ANGULAR_VELOCITY_STD * position[2])
        self._covariances = np.zeros((filter_count, 6, 6))
        self._covariances[:, :3, :3] = measurements.covariances[index]
        self._covariances[:, 3:, 3:] = _create_diagonals((velocity_stds * _FRAME_SECONDS) ** 2)

    def predict_state(self, frame_count: int) -> None:
        """Advances by `frame_count` frame intervals, under white-noise acceleration."""
        transition = np.eye(6) + frame_count * np.eye(6, k=3)
        stds = np.hypot(_ACCELERATION_STD, _ANGULAR_ACCELERATION_STD * self._means[:, 2:3])
        noise = _create_diagonals((stds * _FRAME_SECONDS**2) ** 2)
        self._means = self._means @ transition.T
        self._covariances = transition @ self._covariances @ transition.T
        self._covariances[:, :3, :3] += noise * (frame_count**3 / 3)
        self._covariances[:, :3, 3:] += noise * (frame_count**2 / 2)
        self._covariances[:, 3:, :3] += noise * (frame_count**2 / 2)
        self._covariances[:, 3:, 3:] += noise * frame_count

    def compute_densities(self, measurements: Measurements) -> Float[np.ndarray, "signs filters"]:
        """Weighted densities over a box's log size and its center, in units of the focal length."""
        residuals = (measurements.positions[:, None] - self._means[None, :, :3])[..., None]
        covariances = self._covariances[None, :, :3, :3] + measurements.covariances
        distances = (residuals * np.linalg.solve(covariances, residuals)).sum(axis=(2, 3))
        normalizers = np.sqrt(math.tau**3 * np.linalg.det(covariances))
        jacobians = measurements.positions[:, 2:] ** 3
        return self._weights[None] * jacobians * np.exp(-distances / 2) / normalizers

    def update_state(
        self, measurements: Measurements, index: int, densities: Float[np.ndarray, " filters"]
    ) -> None:
        """`densities` is row `index` of what `compute_densities` returned."""
        residuals = measurements.positions[None, index] - self._means[:, :3]
        covariances = self._covariances[:, :3, :3] + measurements.covariances[index]
        gains = np.linalg.solve(covariances, self._covariances[:, :3]).mT
        self._means += np.matvec(gains, residuals)
        posterior = self._covariances - gains @ self._covariances[:, :3]
        self._covariances = (posterior + posterior.mT) / 2  # Rounding errors would accumulate.
        self._weights = np.maximum(densities / densities.sum(), _MIN_FILTER_WEIGHT)

    def is_in_view(self, image_size: tuple[int, int]) -> bool:
        x, y, distance = self._means[self._weights.argmax(), :3]
        half_width, half_height = (distance * side / max(image_size) / 2 for side in image_size)
        return abs(x) < half_width + 0.5 and abs(y) < half_height + 0.5


def _create_diagonals(values: Float[np.ndarray, "filters 3"]) -> Float[np.ndarray, "filters 3 3"]:
    return values[:, None] * np.eye(3)[None]
