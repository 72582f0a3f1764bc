"""Draws templates of things that resemble a catalogue's signs and are none of them."""

import string
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from tsr_jax.data import drawing
from tsr_jax.data.drawing import BLACK, BLUE, GREEN, RED, WHITE, YELLOW, Strokes
from tsr_jax.data.synthetic.textures import select_image

_SIZE = drawing.CANVAS_SIZE
_BOARD_COLORS = [(BLUE, WHITE), (YELLOW, BLACK), (WHITE, BLACK), (GREEN, WHITE), ("#643c28", WHITE)]
_LAMP_COLORS = np.array([[0.08, 1, 0.8], [1, 0.06, 0.05], [1, 0.3, 0.06], [0.8, 0.9, 1]])
_LAMP_SIZE = 96
_FOREIGN_SPEEDS = 15, 25, 35, 45, 55, 65, 75


def draw_outlier(templates: Sequence[Image.Image], is_german: bool, rng: Generator) -> Image.Image:
    """Only beside German templates is it certain that a foreign sign is an outlier."""
    kind = rng.random()
    if kind < 0.45:
        return draw_non_sign(templates, rng)
    if kind < 0.72:
        return _draw_board(rng)
    if kind < 0.8:
        return _draw_stripes(rng)
    if is_german and kind < 0.9:
        return draw_foreign_sign(templates, rng)
    return _replace_symbol(select_image(templates, rng), rng)


def draw_non_sign(templates: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """A lamp, a wheel, branches, or the back of a sign."""
    kind = rng.random()
    if kind < 0.3:
        return _draw_lamp(rng)
    if kind < 0.55:
        return _draw_wheel(rng)
    if kind < 0.7:
        return _draw_branches(rng)
    template = select_image(templates, rng)
    color = rng.integers(40, 190) + rng.integers(-8, 9, 3)
    back = Image.new("RGB", template.size, tuple(color.tolist()))
    canvas, (width, height) = ImageDraw.Draw(back), template.size
    for y in rng.uniform(0.2, 0.8, rng.integers(3)) * height:
        canvas.line([0.3 * width, y, 0.7 * width, y], (int(rng.integers(220)),) * 3, height // 20)
    canvas.line([width / 2, 0, width / 2, height], (int(rng.integers(220)),) * 3, width // 11)
    back.putalpha(template.getchannel("A"))
    return back


def draw_foreign_sign(templates: Sequence[Image.Image], rng: Generator) -> Image.Image:
    """A North American speed limit, a yellow diamond, or a limit that Germany does not have."""
    kind, speed = rng.random(), str(rng.choice(_FOREIGN_SPEEDS))
    if kind < 0.25:
        return draw_speed_limit(speed, rng)
    if kind < 0.6:
        texts = [("SPEED", 19, 14), ("LIMIT", 38, 14), (speed, 70, 32)]
        strokes = [("text", BLACK, 50, y, h, rng.uniform(62, 74), text) for text, y, h in texts]
        return drawing.draw_strokes(_create_plate(WHITE, BLACK) + strokes).resize((160, _SIZE))
    color = YELLOW if rng.random() < 0.7 else str(rng.choice(["#f07818", "#c8e632"]))
    layers = [(color, 50), (BLACK, 48), (color, 45.5)]
    sign = drawing.draw_strokes(
        [("polygon", c, *drawing.get_polygon_points(4, r)) for c, r in layers]
    )
    source = select_image(templates, rng).resize((_SIZE, _SIZE))
    pixels = np.asarray(source.crop((40, 60, 160, 180)).resize((110, 110)))
    is_black = (pixels[..., :3].max(axis=-1) < 80) & (pixels[..., 3] > 128)
    if is_black.mean() > 0.1:  # Without a clear symbol, it would resemble "Priority road".
        sign.paste(BLACK, (45, 40), Image.fromarray(is_black))
    else:
        sign.alpha_composite(drawing.draw_strokes(_create_symbol(BLACK, 50, rng)))
    return sign


def draw_speed_limit(speed: str, rng: Generator) -> Image.Image:
    """In another typeface than the official one, as other countries have it."""
    width = min(rng.uniform(21, 29) * len(speed), rng.uniform(56, 66))
    ring = [("disk", RED, 50, 50, 49), ("disk", WHITE, 50, 50, rng.uniform(36, 41))]
    return drawing.draw_strokes([*ring, ("text", BLACK, 50, 50, rng.uniform(30, 44), width, speed)])


def _create_plate(color: str, border_color: str) -> Strokes:
    layers = [(color, 0), (border_color, 2), (color, 4)]
    return [
        ("polygon", c, *drawing.get_rectangle_points(i, i, 100 - i, 100 - i)) for c, i in layers
    ]


def _sample_word(min_length: int, length_limit: int, rng: Generator) -> str:
    length = rng.integers(min_length, length_limit)
    return "".join(rng.choice(list(string.ascii_lowercase), length)).capitalize()


def _create_symbol(color: str, center_y: float, rng: Generator) -> Strokes:
    if rng.random() < 0.5:
        word = _sample_word(2, 6, rng).upper()
        return [("text", color, 50, center_y, rng.uniform(12, 24), rng.uniform(34, 48), word)]
    lines = rng.uniform(-17, 17, (rng.integers(2, 5), 3, 2)) + [50, center_y]
    return [("line", color, rng.uniform(2, 8), *line.ravel()) for line in lines]


def _replace_symbol(template: Image.Image, rng: Generator) -> Image.Image:
    """The template's frame around a word or a scribble."""
    sign = template.resize((_SIZE, _SIZE))
    pixels = np.asarray(sign)
    y, x = np.mgrid[:_SIZE, :_SIZE]
    is_opaque = pixels[..., 3] > 128
    # The outline, scaled about its centroid, covers the symbol.
    center = np.array([x[is_opaque].mean(), y[is_opaque].mean()])
    scale = 0.58 if is_opaque.mean() < 0.6 else 0.74
    mask = sign.getchannel("A").resize((round(_SIZE * scale),) * 2)
    color = np.median(pixels[is_opaque & (np.hypot(x - center[0], y - center[1]) < 65)], axis=0)
    is_light = color[:3].mean() > 110
    fill = WHITE if is_light else tuple(color.astype(int).tolist())
    sign.paste(fill, tuple((center * (1 - scale)).astype(int).tolist()), mask)
    symbol = _create_symbol(BLACK if is_light else WHITE, 100 * center[1] / _SIZE, rng)
    sign.alpha_composite(drawing.draw_strokes(symbol))
    return sign.resize(template.size)


def _draw_board(rng: Generator) -> Image.Image:
    """A direction board with lines of text, arrows and route numbers, or a part of one."""
    color, text_color = _BOARD_COLORS[rng.choice(5, p=(0.5, 0.25, 0.15, 0.05, 0.05))]
    strokes = _create_plate(color, text_color)
    for _ in range(rng.integers(3)):
        start = rng.uniform(15, 85, 2)
        angle = np.pi / 4 * rng.integers(4, 9)
        end = start + rng.uniform(5, 45) * np.array([np.cos(angle), np.sin(angle)])
        strokes.append(("arrow", text_color, rng.uniform(2, 7), *start, *end))
    for x, y in rng.uniform(10, 70, (rng.integers(3), 2)):
        points = drawing.get_rectangle_points(x, y, x + rng.uniform(12, 40), y + rng.uniform(9, 18))
        strokes.append(("polygon", str(rng.choice([WHITE, YELLOW, BLUE])), *points))
    board = drawing.draw_strokes(strokes)
    font_size = int(rng.integers(20, 52))
    for y in range(int(rng.integers(8, 70)), _SIZE - font_size, font_size * 5 // 4):
        if rng.random() < 0.85:
            word = _sample_word(3, 2 + 320 // font_size, rng)
            text = word if rng.random() < 0.8 else f"{100 * rng.integers(1, 30)} m"
            font, position = ImageFont.load_default(font_size), (int(rng.integers(10, 50)), y)
            ImageDraw.Draw(board).text(position, text, text_color, font, stroke_width=0.5)
    if rng.random() < 0.3:
        corner = rng.uniform(20, 80, 2)
        board = board.crop((*corner, *(corner + rng.integers(60, 100))))
    return board


def _draw_stripes(rng: Generator) -> Image.Image:
    """Curve chevrons, countdown markers and barriers."""
    colors = rng.permutation([(RED, WHITE), (BLUE, WHITE), (BLACK, YELLOW)][rng.integers(3)])
    strokes: Strokes = [("polygon", str(colors[0]), *drawing.get_rectangle_points(0, 0, 100, 100))]
    width, bend = rng.uniform(12, 34), rng.uniform(25, 55)
    is_chevron = rng.random() < 0.55
    for y in np.arange(rng.uniform(-120, -60), 160, width * rng.uniform(2.2, 4)):
        points = -20, y + bend, 50, y, 120, y + (bend if is_chevron else -bend)
        strokes.append(("line", str(colors[1]), width, *points))
    return drawing.draw_strokes(strokes).rotate(90 * int(rng.integers(4)))


def _sample_gray(low: float, high: float, rng: Generator) -> str:
    channels = (rng.uniform(low, high) + rng.normal(0, 4, 3)).clip(0, 255)
    return "#" + channels.astype(np.uint8).tobytes().hex()


def _draw_wheel(rng: Generator) -> Image.Image:
    metal, shadow, radius = (
        _sample_gray(35, 230, rng),
        _sample_gray(5, 45, rng),
        rng.uniform(28, 44),
    )
    strokes: Strokes = [
        ("disk", _sample_gray(10, 50, rng), 50, 50, 49),
        ("disk", metal, 50, 50, radius),
    ]
    spoke_count, phase, width = int(rng.integers(5, 13)), rng.random(), rng.uniform(20, 55)
    if rng.random() < 0.65:
        strokes.append(("disk", shadow, 50, 50, radius * rng.uniform(0.8, 0.95)))
        ends = np.reshape(drawing.get_polygon_points(spoke_count, radius - 1, phase), (-1, 2))
        strokes += [("line", metal, width / spoke_count, 50, 50, *end) for end in ends]
    else:  # A hubcap.
        holes = np.reshape(drawing.get_polygon_points(spoke_count, 0.7 * radius, phase), (-1, 2))
        strokes += [("disk", shadow, *hole, 0.7 * width / spoke_count) for hole in holes]
    strokes.append(("disk", metal, 50, 50, rng.uniform(6, 15)))
    strokes.append(("disk", _sample_gray(10, 200, rng), 50, 50, rng.uniform(2, 6)))
    return drawing.draw_strokes(strokes)


def _draw_branches(rng: Generator) -> Image.Image:
    """Dark lines before the sky or a wall, as trees, masts and window frames show them."""
    sky = "#8cafe6" if rng.random() < 0.3 else _sample_gray(110, 255, rng)
    strokes: Strokes = [("polygon", sky, *drawing.get_rectangle_points(0, 0, 100, 100))]
    color, points = _sample_gray(10, 100, rng), [np.array([rng.uniform(30, 70), 100])]
    is_grid = rng.random() < 0.3
    for index in range(rng.integers(3, 60)):
        start = points[rng.integers(len(points))]
        angle = np.pi / 2 * rng.integers(4) if is_grid else rng.normal(0, 0.8)
        points.append(start + rng.uniform(15, 50) * np.array([np.sin(angle), -np.cos(angle)]))
        strokes.append(
            ("line", color, 0.6 + rng.uniform(0, 8) / (1 + index / 3), *start, *points[-1])
        )
    return drawing.draw_strokes(strokes)


def _draw_lamp(rng: Generator) -> Image.Image:
    """Overexposure saturates one channel after another, from a colored halo to a white center."""
    y, x = (np.mgrid[:_LAMP_SIZE, :_LAMP_SIZE] + 0.5) / _LAMP_SIZE * 2 - 1
    distance = np.maximum(np.hypot(x, y) - rng.uniform(0.45, 0.85), 0)
    intensity = rng.uniform(1, 30) * np.exp(-distance / rng.uniform(0.02, 0.08))
    intensity += rng.uniform(0, 1) * np.exp(-distance / rng.uniform(0.1, 0.5))
    if rng.random() < 0.25:
        arrow = drawing.draw_strokes([("arrow", BLACK, rng.uniform(4, 9), 22, 50, 60, 50)])
        mask = arrow.getchannel("A").rotate(90 * int(rng.integers(4))).resize(intensity.shape)
        intensity = np.where(np.asarray(mask) > 128, rng.uniform(0, 0.6), intensity)
    color = rng.choice(_LAMP_COLORS) * np.exp(rng.normal(0, 0.3, 3))
    pixels = 255 * intensity[..., None] * color + rng.uniform(0, 70)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGBA")
