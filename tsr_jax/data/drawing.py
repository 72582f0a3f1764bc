"""Draws the 43 signs of GTSRB as vector strokes. Coordinates run from 0 to 100, with y down."""

import functools
import itertools
import math

from PIL import Image, ImageDraw, ImageFont

RED, BLUE, YELLOW, GREEN = "#c8141e", "#0f50aa", "#f5be14", "#149650"
WHITE, BLACK, GRAY = "#f5f5f5", "#141414", "#8c8c8c"
CANVAS_SIZE = 200

# A stroke is (kind, color, *numbers):
#   disk x y radius | ring x y radius width | polygon x y x y ... | line width x y x y ...
#   arrow width x y x y ... | text x y height width string
Stroke = tuple
Strokes = list[Stroke]


def get_polygon_points(vertex_count: int, radius: float, phase: float = 0) -> list[float]:
    """A centered regular polygon, rotated by `phase` times the angle between two vertices."""
    angles = (math.tau * (i + phase) / vertex_count for i in range(vertex_count))
    return [v for a in angles for v in (50 + radius * math.sin(a), 50 - radius * math.cos(a))]


PROHIBITION = [("disk", RED, 50, 50, 49), ("disk", WHITE, 50, 50, 37)]
DANGER = [("polygon", RED, 50, 2, 100, 94, 0, 94), ("polygon", WHITE, 50, 23, 83, 84, 17, 84)]
MANDATORY = [("disk", WHITE, 50, 50, 49), ("disk", BLUE, 50, 50, 47)]
END = [("disk", GRAY, 50, 50, 49), ("disk", WHITE, 50, 50, 47)]
SLASH = [("line", BLACK, 1.8, 82 + d, 18 + d, 18 + d, 82 + d) for d in (-5, -2.5, 0, 2.5, 5)]


def create_text(value: object, color: str = BLACK) -> Strokes:
    return [("text", color, 50, 50, 36, min(26 * len(str(value)), 62), str(value))]


def create_car(color: str, x: float, y: float = 50) -> Strokes:
    right_half = [(8, -10), (11, -2), (13, -1), (13, 11), (8, 11), (8, 7)]
    body = [v for step in (1, -1) for dx, dy in right_half[::step] for v in (x + step * dx, y + dy)]
    return [
        ("polygon", color, *body),
        ("polygon", WHITE, *get_rectangle_points(x - 7, y - 8, x + 7, y - 3)),
    ]


def create_truck(color: str) -> Strokes:
    wheels = [("polygon", color, *get_rectangle_points(x, 55, x + 6, 63)) for x in (23, 40)]
    return [("polygon", color, *get_rectangle_points(22, 32, 47, 56)), *wheels]


def create_person(x: float, top: float, height: float) -> Strokes:
    unit = height / 10
    hip_y, foot_y, shoulder_y = top + 6 * unit, top + height, top + 2.5 * unit
    hand_y, left, right = hip_y - unit / 2, x - 2 * unit, x + 2 * unit
    return [
        ("disk", BLACK, x, top + unit, unit),
        ("line", BLACK, 1.6 * unit, x, top + 3 * unit, x, hip_y),
        ("line", BLACK, unit, left, foot_y, x, hip_y, right, foot_y),
        ("line", BLACK, 0.7 * unit, left, hand_y, x, shoulder_y, right, hand_y),
    ]


def get_rectangle_points(left: float, top: float, right: float, bottom: float) -> tuple[float, ...]:
    return left, top, right, top, right, bottom, left, bottom


def _create_spoke(index: int) -> Stroke:
    dx, dy = 15 * math.sin(index * math.pi / 3), 15 * math.cos(index * math.pi / 3)
    return "line", BLACK, 2.6, 50 - dx, 65 - dy, 50 + dx, 65 + dy


def _create_curved_arrow(phase: float) -> Stroke:
    points = (get_polygon_points(1, 27, phase - i / 20) for i in range(4))
    return "arrow", WHITE, 8, *itertools.chain(*points)


_SPEEDS = {0: 20, 1: 30, 2: 50, 3: 60, 4: 70, 5: 80, 7: 100, 8: 120}
_MIRRORED = {19: 20, 34: 33, 37: 36, 39: 38}
SIGN_STROKES: dict[int, Strokes] = {
    **{label: PROHIBITION + create_text(speed) for label, speed in _SPEEDS.items()},
    6: END + create_text(80, GRAY) + SLASH,
    9: PROHIBITION + create_car(RED, 35) + create_car(BLACK, 65),
    10: PROHIBITION + create_truck(RED) + create_car(BLACK, 66, 52),
    11: [
        *DANGER,
        ("polygon", BLACK, 50, 42, 56, 52, 56, 81, 50, 76, 44, 81, 44, 52),
        ("polygon", BLACK, *get_rectangle_points(36, 61, 64, 66)),
    ],
    12: [
        ("polygon", color, *get_polygon_points(4, r))
        for color, r in [(GRAY, 50), (WHITE, 48), (YELLOW, 30)]
    ],
    13: [("polygon", RED, 50, 98, 100, 6, 0, 6), ("polygon", WHITE, 50, 77, 83, 16, 17, 16)],
    14: [
        ("polygon", WHITE, *get_polygon_points(8, 53, 0.5)),
        ("polygon", RED, *get_polygon_points(8, 49, 0.5)),
        ("text", WHITE, 50, 50, 32, 78, "STOP"),
    ],
    15: PROHIBITION,
    16: [
        *PROHIBITION,
        ("polygon", BLACK, *get_rectangle_points(40, 35, 76, 56)),
        ("polygon", BLACK, 23, 59, 23, 50, 28, 42, 38, 42, 38, 59),
        *(("disk", BLACK, x, 60, 5) for x in (32, 66)),
    ],
    17: [("disk", RED, 50, 50, 49), ("polygon", WHITE, *get_rectangle_points(12, 41, 88, 59))],
    18: [*DANGER, ("polygon", BLACK, 46, 42, 54, 42, 52, 69, 48, 69), ("disk", BLACK, 50, 76, 4)],
    20: [*DANGER, ("line", BLACK, 7, 44, 78, 44, 64, 47, 58, 57, 52)],
    21: [*DANGER, ("line", BLACK, 6, 56, 79, 56, 70, 44, 64, 44, 58, 52, 48)],
    22: [
        *DANGER,
        *(("disk", BLACK, x, 73, 7) for x in (40, 60)),
        ("polygon", BLACK, *get_rectangle_points(27, 73, 73, 80)),
    ],
    23: [
        *DANGER,
        *create_car(BLACK, 51, 58),
        *(("line", BLACK, 2, x, 71, x - 6, 74, x + 2, 77, x - 8, 81) for x in (43, 62)),
    ],
    24: [
        *DANGER,
        ("line", BLACK, 4, 44, 79, 44, 50),
        ("line", BLACK, 4, 60, 79, 60, 69, 54, 61, 54, 50),
    ],
    25: [
        *DANGER,
        *create_person(45, 48, 32),
        ("line", BLACK, 2, 40, 60, 62, 74),
        ("polygon", BLACK, 55, 81, 66, 68, 76, 81),
    ],
    26: [
        *DANGER,
        *(("disk", color, 50, y, 6) for color, y in [(RED, 49), (YELLOW, 62), (GREEN, 75)]),
    ],
    27: DANGER + create_person(50, 43, 37),
    28: DANGER + create_person(55, 50, 30) + create_person(40, 59, 21),
    29: [
        *DANGER,
        *(("ring", BLACK, x, 73, 8, 2) for x in (38, 62)),
        ("line", BLACK, 2, 38, 73, 44, 62, 57, 62, 62, 73, 51, 73, 44, 62, 45, 56),
    ],
    30: [*DANGER, *map(_create_spoke, range(3)), ("ring", BLACK, 50, 65, 10, 1.5)],
    31: [
        *DANGER,
        ("line", BLACK, 8, 45, 64, 59, 69),
        ("line", BLACK, 2.5, 35, 72, 38, 66, 45, 64, 44, 55, 39, 57, 44, 55, 50, 47),
        ("line", BLACK, 2.5, 59, 69, 65, 75, 72, 80),
    ],
    32: END + SLASH,
    33: [*MANDATORY, ("arrow", WHITE, 12, 36, 78, 36, 50, 40, 42, 48, 39, 60, 39)],
    35: [*MANDATORY, ("arrow", WHITE, 13, 50, 82, 50, 36)],
    36: [
        *MANDATORY,
        ("arrow", WHITE, 10, 38, 82, 38, 32),
        ("arrow", WHITE, 10, 38, 70, 48, 58, 66, 58),
    ],
    38: [*MANDATORY, ("arrow", WHITE, 13, 28, 28, 60, 60)],
    40: [*MANDATORY, *map(_create_curved_arrow, (0.1, 0.433, 0.767))],
    41: END + create_car(GRAY, 35) + create_car(GRAY, 65) + SLASH,
    42: END + create_truck(GRAY) + create_car(GRAY, 66, 52) + SLASH,
}


@functools.cache
def sign(label: int) -> Image.Image:
    """The sign of one of the 43 classes, on a transparent background."""
    if label in _MIRRORED:
        return sign(_MIRRORED[label]).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return draw_strokes(SIGN_STROKES[label])


def draw_strokes(strokes: Strokes) -> Image.Image:
    image = Image.new("RGBA", (CANVAS_SIZE, CANVAS_SIZE))
    canvas = ImageDraw.Draw(image)
    for kind, color, *values in strokes:
        numbers = [v * CANVAS_SIZE / 100 for v in values if not isinstance(v, str)]
        if kind == "disk":
            canvas.circle(numbers[:2], numbers[2], color)
        elif kind == "ring":
            canvas.circle(numbers[:2], numbers[2], outline=color, width=round(numbers[3]))
        elif kind == "polygon":
            canvas.polygon(numbers, color)
        elif kind == "text":
            _draw_text(image, color, values[-1], *numbers)
        else:
            canvas.line(numbers[1:], color, round(numbers[0]), joint="curve")
        if kind == "arrow":
            start, end = complex(*numbers[-4:-2]), complex(*numbers[-2:])
            direction = (end - start) / abs(end - start) * numbers[0]
            vertices = [end + direction * offset for offset in (1.9, -0.2 + 1.4j, -0.2 - 1.4j)]
            canvas.polygon([(z.real, z.imag) for z in vertices], color)
    return image


def _draw_text(
    image: Image.Image, color: str, text: str, x: float, y: float, height: float, width: float
) -> None:
    mask = Image.new("L", (100 * len(text), 140))
    ImageDraw.Draw(mask).text((8, 8), text, 255, ImageFont.load_default(100), stroke_width=3)
    mask = mask.crop(mask.getbbox()).resize((round(width), round(height)))
    image.paste(color, (round(x - width / 2), round(y - height / 2)), mask)
