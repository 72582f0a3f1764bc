"""Banks of procedural backgrounds and noise, which the renderer indexes at random."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

_SCENE_COLORS = np.array(  # Overcast and blue sky, foliage, earth, asphalt and brick.
    [[230, 232, 240], [140, 175, 230], [70, 95, 50], [110, 90, 70], [95, 95, 100], [150, 85, 70]]
)


def select_image(images: Sequence[Image.Image], rng: np.random.Generator) -> Image.Image:
    return images[int(rng.integers(len(images)))]


def create_backgrounds(
    templates: Sequence[Image.Image], count: int, size: int, rng: np.random.Generator
) -> Float[np.ndarray, "count 3 size size"]:
    """From 0 to 1: plain colors, or shapes and branches with a pole and an adjacent sign."""

    def sample_color() -> tuple[int, ...]:
        color = rng.choice(_SCENE_COLORS) * rng.uniform(0.4, 1.2) + rng.normal(0, 12, 3)
        color = rng.uniform(0, 255, 3) if rng.random() < 0.15 else color
        return tuple(color.clip(0, 255).astype(int).tolist())

    def create_background() -> np.ndarray:
        image = Image.new("RGB", (size, size), sample_color())
        if rng.random() < 0.15:
            return np.asarray(image) / 255 if rng.random() < 0.7 else np.ones((size, size, 3))
        canvas = ImageDraw.Draw(image)
        for _ in range(rng.integers(12)):
            points, width = rng.uniform(-0.3, 1.3, (2, 2)) * size, rng.integers(1, size // 8)
            if rng.random() < 0.5:
                canvas.rectangle(np.sort(points, axis=0).ravel().tolist(), sample_color())
            else:
                canvas.line(points.ravel().tolist(), sample_color(), int(width))
        if rng.random() < 0.7:
            ends = [size / 2, size * float(rng.choice([0, 0.5])), size / 2, size]
            canvas.line(
                ends, (int(rng.integers(30, 190)),) * 3, int(size * rng.uniform(0.07, 0.12))
            )
        if rng.random() < 0.3:
            sign = select_image(templates, rng).resize((size * 3 // 4,) * 2)
            top = size * (0.125 + rng.choice([-1, 1]) * rng.uniform(0.75, 0.85))
            image.paste(sign, (size // 8, int(top)), sign)
        texture = _create_smooth_noise(size, rng.uniform(0.02, 0.4), rng)
        return np.asarray(image) / 255 * np.exp(rng.uniform(0, 0.5) * texture)[..., None]

    backgrounds = [create_background() for _ in range(count)]
    return np.array(backgrounds, np.float32).transpose(0, 3, 1, 2)


def create_noise(
    count: int, size: int, rng: np.random.Generator
) -> Float[np.ndarray, "count 5 size size"]:
    """Unit variance: three channels of white noise, then a coarse and a fine smooth one."""
    noise = rng.standard_normal((count, 5, size, size), np.float32)
    for channels in noise:
        channels[3] = _create_smooth_noise(size, rng.uniform(0.05, 0.4), rng)
        channels[4] = _create_smooth_noise(size, rng.uniform(0.03, 0.14), rng)
    return noise


def _create_smooth_noise(size: int, cell_fraction: float, rng: np.random.Generator) -> np.ndarray:
    grid = rng.standard_normal((round(1 / cell_fraction),) * 2, np.float32)
    return np.asarray(Image.fromarray(grid).resize((size, size), Image.Resampling.BICUBIC))
