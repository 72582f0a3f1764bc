"""A synthetic dataset: the drawn signs under varied pose and lighting, in tracks like GTSRB's."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageFilter

from tsr_jax import images, signs
from tsr_jax.data import drawing
from tsr_jax.data.manifest import Record

_TRACKS_PER_CLASS = {"train": 20, "test": 5}
_FRAMES_PER_TRACK = 4
_BILINEAR = Image.Resampling.BILINEAR


def iter_records() -> Iterator[Record]:
    for label in range(len(signs.NAMES)):
        rng = np.random.default_rng(label)
        for split, track_count in _TRACKS_PER_CLASS.items():
            for track in range(track_count):
                group = f"{split}/{label}/{track}"
                photos = render_photos(drawing.sign(label), rng, _FRAMES_PER_TRACK)
                for frame, photo in enumerate(photos):
                    content = images.encode_image(photo)
                    yield Record(f"{group}-{frame}", content, str(label), split, group)


def render_photos(
    sign: Image.Image,
    rng: np.random.Generator,
    frame_count: int,
    image_size: int = 64,
    web_style: bool = False,
) -> Iterator[Image.Image]:
    """Yields the frames of one track, which share a background and lighting.

    With `web_style`, frames are brighter and their pose varies more.
    """
    background = _render_background(rng, image_size, web_style)
    gain = rng.uniform(0.3 + 0.3 * web_style, 1.15) * rng.uniform(0.88, 1.12, 3)
    pose_strength = rng.uniform(0, 2.2) if web_style else 1
    tilt = rng.normal(0, 0.07 * pose_strength)
    sign = sign.resize((image_size, image_size), _BILINEAR)
    for frame_size in np.sort(rng.integers(image_size * 2 // 5, image_size + 1, frame_count)):
        angle = tilt + rng.normal(0, 0.02)
        zoom = rng.uniform(1.0 if web_style else 1.1, 1.15 + 0.2 * pose_strength)
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        stretch = np.exp(rng.normal(0, 0.09 * pose_strength) * np.array([1, -1]))
        linear = np.array([[cos, -sin], [sin, cos]]) * np.maximum(stretch, 1)
        shift = rng.normal(0, pose_strength * image_size / 40, 2)
        affine = np.c_[linear, image_size / 2 * (1 - linear.sum(axis=1)) + shift].ravel().tolist()
        warped = sign.transform(background.size, Image.Transform.AFFINE, affine, _BILINEAR)
        frame = Image.composite(warped.convert("RGB"), background, warped)
        if not web_style or rng.random() < 0.4:
            frame = frame.filter(ImageFilter.BoxBlur(rng.uniform(0, 0.8)))
            frame = frame.resize((frame_size, frame_size))
        noise = rng.normal(0, rng.uniform(0, 4), (*frame.size, 1))
        yield Image.fromarray((np.asarray(frame) * gain + noise).clip(0, 255).astype(np.uint8))


def _render_background(rng: np.random.Generator, image_size: int, web_style: bool) -> Image.Image:
    if web_style and rng.random() < 0.25:
        return Image.new("RGB", (image_size, image_size), "white")
    grid_shape = (rng.choice([1, 2, 4, 10, 24]) if web_style else 4,) * 2
    colors = rng.uniform(20, 200, (*grid_shape, 1)) + rng.normal(0, 15, (*grid_shape, 3))
    colors += rng.normal(0, 35 if web_style else 10, 3)
    grid = Image.fromarray(colors.clip(0, 255).astype(np.uint8))
    return grid.resize((image_size, image_size), Image.Resampling.BICUBIC)
