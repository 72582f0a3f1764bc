"""Accuracy under common corruptions, after Hendrycks and Dietterich (2019).

Lengths are fractions of the image size, so a severity means the same for every network.
None of these functions is shared with the training augmentation.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from tsr_jax.evaluation.error_analysis import Images
from tsr_jax.evaluation.metrics import Labels

FloatImages = Float[np.ndarray, "images size size 3"]  # From 0 to 255.
Rng = np.random.Generator


class Corruption(NamedTuple):
    apply: Callable[[FloatImages, float, Rng], FloatImages]
    parameter_name: str
    parameters: tuple[float, float, float, float, float]  # For severities 1 to 5.


def measure_corruption_accuracy(
    predict_logits: Callable[[Images], np.ndarray], images: Images, labels: Labels
) -> dict:
    """`stress` has six accuracies per corruption: for severity 0, which is clean, to 5."""

    def measure_accuracy(inputs: Images) -> float:
        return float((predict_logits(inputs).argmax(axis=1) == labels).mean())

    clean_accuracy = measure_accuracy(images)
    accuracies = {
        name: [measure_accuracy(corrupt_images(images, name, severity)) for severity in range(1, 6)]
        for name in CORRUPTIONS
    }
    return {
        "stress": {name: [clean_accuracy, *values] for name, values in accuracies.items()},
        "stress_mean": float(np.mean(list(accuracies.values()))),
        "stress_count": len(labels),
    }


def corrupt_images(images: Images, name: str, severity: int) -> Images:
    """Every severity draws the same random numbers, so that only the strength differs."""
    corruption = CORRUPTIONS[name]
    parameter, rng = corruption.parameters[severity - 1], np.random.default_rng(0)
    corrupted = corruption.apply(images.astype(np.float32), parameter, rng)
    return np.rint(corrupted).clip(0, 255).astype(np.uint8)


def _add_noise(images: FloatImages, sigma: float, rng: Rng) -> FloatImages:
    return images + sigma * rng.standard_normal(images.shape, np.float32)


def _blur(images: FloatImages, sigma_percent: float, rng: Rng) -> FloatImages:
    from scipy import ndimage  # Imported here, since every report reads CORRUPTIONS.

    return ndimage.gaussian_filter(images, sigma_percent / 100 * images.shape[1], axes=(1, 2))


def _compress_jpeg(images: FloatImages, quality: float, rng: Rng) -> FloatImages:
    def compress(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file)

    return _map_images(compress, images)


def _reduce_resolution(images: FloatImages, width: float, rng: Rng) -> FloatImages:
    def resample(image: Image.Image) -> Image.Image:
        reduced = image.resize((min(int(width), image.width),) * 2, Image.Resampling.BOX)
        return reduced.resize(image.size, Image.Resampling.BICUBIC)

    return _map_images(resample, images)


def _scale_exposure(images: FloatImages, stops: float, rng: Rng) -> FloatImages:
    return images * 2.0**stops


def _reduce_contrast(images: FloatImages, factor: float, rng: Rng) -> FloatImages:
    return factor * images + (1 - factor) * images.mean(axis=(1, 2, 3), keepdims=True)


def _add_fog(images: FloatImages, optical_depth: float, rng: Rng) -> FloatImages:
    """Koschmieder's law, with a density that varies smoothly by up to 50% across the image."""
    coordinates = np.linspace(0, 3, images.shape[1], dtype=np.float32)
    interpolation = (1 - abs(np.subtract.outer(coordinates, np.arange(4, dtype="f4")))).clip(0)
    grid = 0.5 + rng.random((len(images), 4, 4), np.float32)
    transmission = np.exp(-optical_depth * (interpolation @ grid @ interpolation.T))[..., None]
    return transmission * images + (1 - transmission) * 210


def _add_rain(images: FloatImages, streak_count: float, rng: Rng) -> FloatImages:
    """Translucent streaks, each 30% of the size long and 2% wide, with one slope per image."""
    slopes = rng.uniform(-0.4, 0.4, (len(images), 1, 1, 1)).astype(np.float32)
    transmission = np.ones((*images.shape[:3], 1), np.float32)
    for _ in range(int(streak_count)):
        y, x = _sample_offsets(images, 0, 1, rng)
        # Antialiased: the fraction of each pixel's width that the streak covers.
        coverage = (0.5 + (0.01 - abs(x - slopes * y)) * images.shape[1]).clip(0, 1)
        transmission *= 1 - coverage * np.where(abs(y) < 0.15, np.float32(0.5), 0)
    return transmission * images + (1 - transmission) * 210


def _occlude(images: FloatImages, size_percent: float, rng: Rng) -> FloatImages:
    y, x = _sample_offsets(images, 0.3, 0.7, rng)
    return np.where(np.maximum(abs(y), abs(x)) < size_percent / 200, 90, images)


def _add_reflection(images: FloatImages, radius_percent: float, rng: Rng) -> FloatImages:
    y, x = _sample_offsets(images, 0.3, 0.7, rng)
    return images + 300 * np.exp(-(y**2 + x**2) / (radius_percent / 100) ** 2)


def _sample_offsets(
    images: FloatImages, low: float, high: float, rng: Rng
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's y and x offset from one uniform random point per image, in image sizes."""
    center_y, center_x = rng.uniform(low, high, (2, len(images), 1, 1, 1)).astype(np.float32)
    coordinates = (np.arange(images.shape[1], dtype=np.float32) + 0.5) / images.shape[1]
    return coordinates[:, None, None] - center_y, coordinates[:, None] - center_x


def _map_images(function: Callable[[Image.Image], Image.Image], images: FloatImages) -> FloatImages:
    results = [np.asarray(function(Image.fromarray(image))) for image in images.astype(np.uint8)]
    return np.array(results, np.float32)


CORRUPTIONS = {
    "noise": Corruption(_add_noise, "Sigma, of 255", (4, 8, 16, 24, 32)),
    "blur": Corruption(_blur, "Sigma, % of the size", (1.25, 2.5, 3.75, 5, 6.25)),
    "jpeg": Corruption(_compress_jpeg, "Quality", (60, 40, 25, 15, 8)),
    "low_resolution": Corruption(_reduce_resolution, "Width in pixels", (24, 18, 14, 11, 8)),
    "brightness": Corruption(_scale_exposure, "Exposure in stops", (0.5, 1, 1.5, 2, 2.5)),
    "darkness": Corruption(_scale_exposure, "Exposure in stops", (-1, -2, -3, -4, -5)),
    "contrast": Corruption(_reduce_contrast, "Factor", (0.6, 0.4, 0.2, 0.1, 0.05)),
    "fog": Corruption(_add_fog, "Optical depth", (0.25, 0.5, 1, 1.5, 2)),
    "rain": Corruption(_add_rain, "Streaks", (4, 8, 16, 28, 44)),
    "occlusion": Corruption(_occlude, "Square, % of the size", (10, 20, 30, 40, 50)),
    "reflection": Corruption(_add_reflection, "Radius, % of the size", (7, 14, 21, 28, 35)),
}
