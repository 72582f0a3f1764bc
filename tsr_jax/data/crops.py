"""Samples the detector's training crops from scenes, and pastes more signs into them."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from tsr_jax import boxes, signs
from tsr_jax.data import drawing
from tsr_jax.data.examples import Batch

if TYPE_CHECKING:
    from tsr_jax.data.template_cutouts import TemplateCutouts

MAX_BOX_COUNT = 8  # In one crop.
_SIGN_SIZE_RANGE = boxes.MIN_SIGN_SIZE + 1, boxes.MAX_SIGN_SIZE
_OVERSIZED_RANGE = 110, 300
_TEMPLATE_FRACTION = 0.6  # Of the pasted signs, if there are photos to paste too.
_HARD_NEGATIVE_FRACTION = 0.3
_TEMPLATE_BORDER_RATIO = 0.96  # Annotated boxes are slightly larger than their signs.
_BILINEAR = Image.Resampling.BILINEAR


@dataclasses.dataclass(frozen=True, eq=False)
class Cutouts:
    """Images of single signs, with a border like GTSRB's. The later fields follow `indices`."""

    images: np.ndarray
    indices: np.ndarray
    cumulative_probabilities: np.ndarray
    original_sizes: np.ndarray  # Width and height.
    shape_labels: np.ndarray  # The GTSRB class that has the same outline, or NO_CLASS.


@dataclasses.dataclass(frozen=True, eq=False)
class CropSampler:
    """Each crop depends only on the seed and on its position in the run."""

    scenes: np.ndarray  # Resized to squares.
    scene_sizes: np.ndarray  # The original width and height.
    scene_edges: list[np.ndarray]  # Each scene's boxes, in original pixels.
    ignored_edges: list[np.ndarray]  # Likewise, the regions that are neither sign nor background.
    crop_size: int
    indices: np.ndarray  # Of the scenes to sample.
    cutouts: Cutouts | None = None
    templates: TemplateCutouts | None = None
    negative_edges: list[np.ndarray] | None = None  # Each scene's false positives, to sample often.

    def __call__(self, seed: int, positions: np.ndarray) -> Batch:
        crops = np.empty((*positions.shape, self.crop_size, self.crop_size, 3), np.uint8)
        padded_edges, padded_ignored = np.zeros((2, *positions.shape, MAX_BOX_COUNT, 4), np.float32)
        for index, position in np.ndenumerate(positions):
            crop, edges, ignored = self._sample_example(np.random.default_rng([seed, position]))
            crops[index] = np.asarray(crop)
            padded_edges[index][: len(edges)] = edges[:MAX_BOX_COUNT]
            padded_ignored[index][: len(ignored)] = ignored[:MAX_BOX_COUNT]
        return {"image": crops, "boxes": padded_edges, "ignored_boxes": padded_ignored}

    def _sample_example(self, rng: Generator) -> tuple[Image.Image, np.ndarray, np.ndarray]:
        crop, edges, ignored = self._sample_crop(rng)
        if self.cutouts or self.templates:
            paste_count = rng.choice(3, p=(0.5, 0.35, 0.15))
            # Drawings of signs have a plain background.
            if paste_count and not len(edges) and rng.random() < 0.1:
                color = (255, 255, 255) if rng.random() < 0.5 else rng.integers(0, 256, 3)
                crop = Image.new("RGB", crop.size, tuple(color))
            for _ in range(paste_count):
                edges = self._paste_sign(crop, edges, rng)
            if rng.random() < 0.2:  # Paste background too, so that a seam does not predict a sign.
                background, *background_edges = self._sample_crop(rng)
                if not any(map(len, background_edges)):
                    mask = _get_shape_mask(rng.integers(len(signs.NAMES)))
                    _paste_image(crop, edges, background, mask, 1, rng)
            if self.templates:
                crop = self.templates.vary_scene(crop, rng)
            if len(edges) == 1 and rng.random() < 0.15:
                crop = _mask_surroundings(crop, edges[0], rng)
        if rng.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            edges, ignored = (
                [self.crop_size, 0] * 2 + x[:, [2, 1, 0, 3]] * [-1, 1, -1, 1]
                for x in (edges, ignored)
            )
        return crop, edges, ignored

    def _paste_sign(self, crop: Image.Image, edges: np.ndarray, rng: Generator) -> np.ndarray:
        if self.templates and (not self.cutouts or rng.random() < _TEMPLATE_FRACTION):
            image, is_sign = self.templates.sample_cutout(crop, rng)
            layers = image.convert("RGB"), image.getchannel("A")
            extended = _paste_image(crop, edges, *layers, _TEMPLATE_BORDER_RATIO, rng)
            return extended if is_sign else edges
        assert self.cutouts
        return _paste_image(crop, edges, *_sample_cutout(self.cutouts, rng), rng)

    def _sample_crop(self, rng: Generator) -> tuple[Image.Image, np.ndarray, np.ndarray]:
        """A window around a sign, a false positive or any point, with its two kinds of boxes."""
        index = self.indices[rng.integers(len(self.indices))]
        scene, edges, size = self.scenes[index], self.scene_edges[index], self.scene_sizes[index]
        negatives = self.negative_edges[index] if self.negative_edges else ()
        if len(edges) and rng.random() < 0.3:
            box = edges[rng.integers(len(edges))]
            longer_side = boxes.compute_sizes(box).max()
            span = self.crop_size * longer_side / min(_sample_sign_size(rng), 2.5 * longer_side)
            center = (box[:2] + box[2:]) / 2 + rng.uniform(-0.36, 0.36, 2) * span
        elif len(negatives) and rng.random() < _HARD_NEGATIVE_FRACTION:
            box = negatives[rng.integers(len(negatives))]
            longer_side = boxes.compute_sizes(box).max()
            size_in_crop = min(_sample_log_uniform(rng, 0.7, 2) * longer_side, rng.uniform(38, 76))
            span = self.crop_size * longer_side / size_in_crop
            center = (box[:2] + box[2:]) / 2 + rng.uniform(-0.3, 0.3, 2) * span
        else:
            span = self.crop_size * _sample_log_uniform(rng, 0.7, 1.5 if rng.random() < 0.8 else 4)
            center = _sample_textured_point(scene, rng) * size
        spans = np.minimum(span * np.exp(rng.normal(0, 0.06, 2)), size)
        corner = (center - spans / 2).clip(0, size - spans)

        start, end = corner * len(scene) / size, (corner + spans) * len(scene) / size
        (left, top), (right, bottom) = start.astype(int), np.ceil(end).astype(int)
        region = Image.fromarray(scene[top:bottom, left:right].copy())
        window = np.r_[start - (left, top), np.minimum(end - (left, top), region.size)]
        crop = region.resize((self.crop_size, self.crop_size), _BILINEAR, tuple(window))

        def convert_to_crop(edges: np.ndarray) -> np.ndarray:
            edges = (edges - np.tile(corner, 2)) * np.tile(self.crop_size / spans, 2)
            return edges[boxes.compute_intersection_areas(edges, np.array([0, 0, *crop.size])) > 0]

        return crop, convert_to_crop(edges), convert_to_crop(self.ignored_edges[index])


def _sample_textured_point(scene: np.ndarray, rng: Generator) -> np.ndarray:
    """The most varied of three random points, in relative coordinates. It avoids sky and road."""
    points = rng.random((3, 1, 2))
    probes = ((points + rng.uniform(-0.03, 0.03, (24, 2))).clip(0, 0.999) * len(scene)).astype(int)
    colors = np.log(scene[probes[..., 1], probes[..., 0]] + 12.0)
    variation = colors.std(axis=(1, 2)) + 3 * colors.std(axis=2).max(axis=1)
    return points[variation.argmax(), 0]


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _sample_sign_size(rng: Generator) -> float:
    """Oversized signs are negatives, which teach that a fragment of a sign is not a sign."""
    size_range = _SIGN_SIZE_RANGE if rng.random() < 0.94 else _OVERSIZED_RANGE
    return _sample_log_uniform(rng, *size_range)


@functools.cache
def _get_drawn_sign(label: int) -> Image.Image:
    sign = drawing.sign(label)
    return sign.crop(sign.getbbox()).resize((96, 96), _BILINEAR)


@functools.cache
def _get_shape_mask(label: int) -> Image.Image:
    """A soft mask, slightly wider than the sign. It is square for NO_CLASS."""
    mask = Image.new("L", (48, 48))
    if label == signs.NO_CLASS:
        mask.paste(255, (3, 3, 45, 45))
    else:
        mask.paste(_get_drawn_sign(label).getchannel("A").resize((40, 40), _BILINEAR), (4, 4))
    return mask.filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.BoxBlur(1))


def _sample_cutout(cutouts: Cutouts, rng: Generator) -> tuple[Image.Image, Image.Image, float]:
    """Returns an image of a sign, its mask, and the ratio of their width to the sign's."""
    position = np.searchsorted(cutouts.cumulative_probabilities[:-1], rng.random())
    label = int(cutouts.shape_labels[position])
    if label != signs.NO_CLASS and rng.random() < 0.15:  # As saturated as signs on the web.
        return _get_drawn_sign(label).convert("RGB"), _get_drawn_sign(label).getchannel("A"), 1
    image = Image.fromarray(cutouts.images[cutouts.indices[position]])
    # GTSRB's border is a tenth of the sign, but at least five pixels. Trim it to the tenth.
    sign_fraction = 1 - 10 / cutouts.original_sizes[position].clip(20)
    excess = image.width / 2 * (1 - 1.2 * sign_fraction).clip(0)
    image = image.crop((*excess.round(), *(image.size - excess).round()))
    return image, _get_shape_mask(label if rng.random() < 0.7 else signs.NO_CLASS), 1.2


def _paste_image(
    crop: Image.Image,
    edges: np.ndarray,
    image: Image.Image,
    mask: Image.Image,
    border_ratio: float,
    rng: Generator,
) -> np.ndarray:
    """Pastes `image` at random, unless it would cover a box. Returns `edges` with the new box."""
    height = _sample_sign_size(rng)
    # A sign seen at an angle is narrower.
    aspect = rng.uniform(0.55, 1) if rng.random() < 0.15 else math.exp(rng.normal(0.03, 0.07))
    size = border_ratio * np.array([height * aspect, height])
    if image.size == mask.size:  # A cutout with its own mask is not stretched to a square.
        size *= np.divide(image.size, max(image.size))
    size = np.rint(size).astype(int).clip(1)
    corner = np.rint(rng.uniform(0.12, 0.88, 2) * crop.size - size / 2).astype(int)
    if len(edges) and boxes.compute_intersection_areas(edges, np.r_[corner, corner + size]).any():
        return edges
    image, mask = (layer.resize(tuple(size), _BILINEAR) for layer in (image, mask))
    if rng.random() < 0.25:
        angle = rng.normal(0, 7)
        image, mask = (layer.rotate(angle, _BILINEAR) for layer in (image, mask))
    crop.paste(image, corner.tolist(), mask)
    margin = size * (1 - 1 / border_ratio) / 2
    return np.r_[edges, [np.r_[corner + margin, corner + size - margin]]]


def _mask_surroundings(crop: Image.Image, box: np.ndarray, rng: Generator) -> Image.Image:
    """Blacks out everything beyond a margin around `box`, like the padding of a small image."""
    margins = np.tile(boxes.compute_sizes(box), 2) * rng.random(4) ** 2 * [-1, -1, 1, 1]
    window = tuple(np.rint(box + margins).astype(int).tolist())
    masked = Image.new("RGB", crop.size)
    masked.paste(crop.crop(window), window[:2])
    return masked
