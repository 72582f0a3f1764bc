"""Drawn signs that are none of the 43 classes, to teach a model to reject outliers.

The 43 classes are rendered in the same style, so that the style does not predict the label.
"""

import math
import string
from collections.abc import Iterator

import numpy as np
from PIL import Image

from tsr_jax import images, signs
from tsr_jax.data import drawing
from tsr_jax.data.drawing import BLACK, BLUE, GRAY, GREEN, RED, WHITE, YELLOW, Strokes
from tsr_jax.data.manifest import Record
from tsr_jax.data.synthetic import drawn

_OUTLIER_COUNT, _IMAGES_PER_CLASS = 7000, 100
_OTHER_SPEEDS = (5, 10, 15, 25, 35, 40, 40, 40, 45, 65, 75, 90, 90, 110, 130)
_SPEEDS_BY_KIND = {
    "speed": (20, 30, 50, 60, 70, 80, 100, 120, *_OTHER_SPEEDS[:6]),
    "ended": (20, 30, 50, 60, 70, 100, 120, *_OTHER_SPEEDS[:6]),
    "other speed": _OTHER_SPEEDS,
}


def _create_plate(border_color: str, background_color: str) -> Strokes:
    return [
        ("polygon", border_color, *drawing.get_rectangle_points(3, 3, 97, 97)),
        ("polygon", background_color, *drawing.get_rectangle_points(7, 7, 93, 93)),
    ]


_YELLOW_TRIANGLE = [
    ("polygon", BLACK, *drawing.DANGER[0][2:]),
    ("polygon", YELLOW, 50, 14, 91, 89, 9, 89),
]
_YELLOW_DIAMOND = [
    ("polygon", BLACK, *drawing.get_polygon_points(4, 50)),
    ("polygon", YELLOW, *drawing.get_polygon_points(4, 47)),
]

# Each frame has a symbol color, and the kinds of symbol that make it none of the classes.
_ALL_KINDS = ("speed", "word", "danger", "vehicle", "arrow", "scribble")
_FRAMES: list[tuple[Strokes, str, tuple[str, ...]]] = [
    (drawing.PROHIBITION, BLACK, ("other speed",)),
    (drawing.PROHIBITION, BLACK, ("other speed", "word", "danger", "danger", "arrow", "scribble")),
    (drawing.PROHIBITION, BLACK, ("danger", "two", "slashed")),
    (drawing.DANGER, BLACK, ("word", "speed", "arrow", "cross")),
    (
        drawing.MANDATORY,
        WHITE,
        ("speed", "word", "danger", "two", "horizontal arrow", "horizontal arrow"),
    ),
    (drawing.MANDATORY, WHITE, ("speed", "vehicle", "danger", "two", "slashed", "scribble")),
    (drawing.END, GRAY, ("ended",)),
    ([("disk", RED, 50, 50, 49), ("disk", BLUE, 50, 50, 37)], WHITE, ("cross", "slashed")),
    (_create_plate(WHITE, BLUE), WHITE, (*_ALL_KINDS, "speed", "slashed", "crossing")),
    (_create_plate(BLACK, WHITE), BLACK, (*_ALL_KINDS, "slashed")),
    (_create_plate(BLACK, YELLOW), BLACK, _ALL_KINDS),
    (_create_plate(WHITE, GREEN), WHITE, _ALL_KINDS),
    (_YELLOW_TRIANGLE, BLACK, _ALL_KINDS),
    (_YELLOW_DIAMOND, BLACK, _ALL_KINDS),
]


def iter_records() -> Iterator[Record]:
    rng = np.random.default_rng(0)
    labels = [*range(len(signs.NAMES))] * _IMAGES_PER_CLASS + [signs.NO_CLASS] * _OUTLIER_COUNT
    for index, label in enumerate(labels):
        sign = drawing.sign(label) if label >= 0 else _draw_lookalike(rng)
        [photo] = drawn.render_photos(sign, rng, 1, image_size=80, web_style=True)
        yield Record(f"lookalike-{index}", images.encode_image(photo), str(label), "train")


def _draw_lookalike(rng: np.random.Generator) -> Image.Image:
    frame, color, kinds = _FRAMES[rng.integers(len(_FRAMES))]
    kind = rng.choice(kinds)
    sign = drawing.draw_strokes(frame)
    # A triangle's symbol is smaller and lower.
    size, center_y = (0.36, 0.66) if len(frame[0]) == 8 else (rng.uniform(0.5, 0.68), 0.5)
    if kind == "two":
        _paste_symbol(sign, _sample_symbol("danger", rng), color, 0.32, 0.32)
        lower_kind = str(rng.choice(["danger", "vehicle"]))
        _paste_symbol(sign, _sample_symbol(lower_kind, rng), color, 0.32, 0.68)
        overlay: Strokes = [("line", color, 1.5, 15, 50, 85, 50)]
    elif kind == "crossing":
        sign.alpha_composite(drawing.draw_strokes([("polygon", WHITE, 50, 14, 88, 84, 12, 84)]))
        _paste_symbol(sign, _sample_symbol("danger", rng), BLACK, 0.42, 0.6)
        overlay = []
    else:
        symbol_kind = (
            rng.choice(["danger", "arrow", "vehicle", "speed"]) if kind == "slashed" else kind
        )
        if kind != "cross" or frame is drawing.DANGER:
            _paste_symbol(sign, _sample_symbol(str(symbol_kind), rng), color, size, center_y)
        bars: Strokes = [("line", RED, rng.uniform(6, 11), 18, y, 82, 100 - y) for y in (18, 82)]
        overlay = {
            "slashed": [bars[rng.integers(2)]],
            "cross": [] if frame is drawing.DANGER else bars,
            "ended": drawing.SLASH,
        }.get(kind, [])
    sign.alpha_composite(drawing.draw_strokes(overlay))
    return sign


def _sample_symbol(kind: str, rng: np.random.Generator) -> Strokes:
    if kind in _SPEEDS_BY_KIND:
        return drawing.create_text(rng.choice(_SPEEDS_BY_KIND[kind]))
    if kind == "word":
        letters = rng.choice(list(string.ascii_uppercase), rng.integers(1, 5))
        return drawing.create_text("".join(letters))
    if kind == "danger":  # The symbol of a warning sign, without its triangle.
        label = rng.choice([23, 25, 27, 27, 27, 28, 29, 29, 29, 30, 31])
        return drawing.SIGN_STROKES[int(label)][len(drawing.DANGER) :]
    if kind == "vehicle":
        return drawing.create_car(BLACK, 50) if rng.random() < 0.6 else drawing.SIGN_STROKES[16][2:]
    if kind in ("arrow", "horizontal arrow"):
        angle = rng.choice([0, 0.5] if kind == "horizontal arrow" else [0, 0.25, 0.5]) * math.tau
        x, y = math.cos(angle), math.sin(angle)
        points = 50 - 32 * x, 50 - 32 * y, 50 + 12 * x, 50 + 12 * y
        return [("arrow", BLACK, rng.uniform(9, 14), *points)]
    if kind == "cross":
        return [("line", BLACK, 10, 25, y, 75, 100 - y) for y in (25, 75)]
    return [
        ("line", BLACK, rng.uniform(3, 14), *rng.uniform(20, 80, 6))
        for _ in range(rng.integers(2, 5))
    ]


def _paste_symbol(
    sign: Image.Image, symbol: Strokes, color: str, size: float, center_y: float
) -> None:
    """Paints the dark pixels of `symbol`. `size` and `center_y` are relative to the sign."""
    mask = (
        images.read(drawing.draw_strokes(symbol))
        .convert("L")
        .point(lambda gray: 255 * (gray < 160))
    )
    mask = mask.crop(mask.getbbox())
    scale = size * drawing.CANVAS_SIZE / max(mask.size)
    mask = mask.resize((max(1, round(mask.width * scale)), max(1, round(mask.height * scale))))
    left, top = (
        (drawing.CANVAS_SIZE - mask.width) // 2,
        round(center_y * drawing.CANVAS_SIZE - mask.height / 2),
    )
    sign.paste(color, (left, top), mask)
