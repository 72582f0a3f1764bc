"""Turns templates into cutouts that match the light of the scene they are pasted into."""

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy.spatial import KDTree

from tsr_jax.data.readers.templates import Template
from tsr_jax.data.synthetic import outliers, textures

_MAX_SIZE = 96
_DRAWN_COUNT = 500
_SHAPE_TOLERANCE = 0.02  # Of the aspect ratio and the opaque fraction.
_BILINEAR = Image.Resampling.BILINEAR


class TemplateCutouts:
    """Also samples foreign signs, and non-signs such as wheels as hard negatives."""

    def __init__(self, templates: list[Template]) -> None:
        rng, images = np.random.default_rng(0), [template.image.copy() for template in templates]
        foreign_signs = [outliers.draw_foreign_sign(images, rng) for _ in range(_DRAWN_COUNT)]
        non_signs = [outliers.draw_non_sign(images, rng) for _ in range(_DRAWN_COUNT)]
        self._groups = images, foreign_signs, non_signs
        self._weights = _compute_outline_weights(images)
        for image in images + foreign_signs + non_signs:
            image.thumbnail((_MAX_SIZE, _MAX_SIZE))

    def sample_cutout(self, scene: Image.Image, rng: Generator) -> tuple[Image.Image, bool]:
        """Returns an RGBA image, and whether it is a sign."""
        group_index = rng.choice(3, p=(0.68, 0.1, 0.22))
        if group_index == 0:
            image = self._groups[0][rng.choice(len(self._weights), p=self._weights)]
        else:
            image = textures.select_image(self._groups[group_index], rng)
        scene_brightness = np.quantile(np.asarray(scene.reduce(8)), rng.uniform(0.4, 1))
        white_level = np.clip((scene_brightness + 10) * np.exp(rng.normal(0, 0.5)), 32, 320)
        cutout = _vary_tone(image.convert("RGB"), white_level / 255, rng)
        cutout.putalpha(image.getchannel("A"))
        if rng.random() < 0.6:  # Out of focus.
            scale = 0.25 + 0.6 * rng.random()
            small_size = [max(2, round(scale * length)) for length in image.size]
            cutout = cutout.resize(small_size, _BILINEAR).resize(image.size, _BILINEAR)
        return cutout, group_index < 2

    def vary_scene(self, scene: Image.Image, rng: Generator) -> Image.Image:
        """Other cameras have other tone curves."""
        return _vary_tone(scene, 1.1, rng) if rng.random() < 0.25 else scene


def _vary_tone(image: Image.Image, gain: float, rng: Generator) -> Image.Image:
    """Saturation, a color cast, and the haze that veils a sign against the light."""
    saturation, haze = rng.uniform(0.4, 1.2), rng.random() ** 3
    matrix = saturation * np.eye(3) + (1 - saturation) / 3 + rng.normal(0, 0.03, (3, 3))
    gains = gain / (1 + haze) * np.exp(rng.normal(0, 0.09, (3, 1)))
    return image.convert("RGB", tuple((gains * np.c_[matrix, [255 * haze] * 3]).ravel()))


def _compute_outline_weights(images: list[Image.Image]) -> np.ndarray:
    """A rare outline, such as the stop sign's, is sampled more often than any one circle."""
    shapes = [(im.width / im.height, np.asarray(im)[..., 3].mean() / 255) for im in images]
    counts = KDTree(shapes).query_ball_point(shapes, _SHAPE_TOLERANCE, return_length=True)
    return counts**-0.4 / (counts**-0.4).sum()
