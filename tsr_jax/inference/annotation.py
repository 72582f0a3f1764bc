"""Draws detected signs on images and video frames, and saves them."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from tsr_jax import files, outputs
from tsr_jax.inference.results import Failure, Scene, Sign

_KNOWN_COLOR, _UNKNOWN_COLOR = "#2bff88", "#ffc400"
_MAX_STEM_BYTES = 200  # File names are limited to 255 bytes.
_MAX_JPEG_SIZE = 65_500


def draw_signs(image: Image.Image, signs: list[Sign]) -> None:
    font_size = max(12, max(image.size) // 70)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(font_size)
    border = max(2, font_size // 8)
    for sign in reversed(signs):
        left, top, right, bottom = sign.box
        left, top, right, bottom = left - border, top - border, right + border, bottom + border
        color = _KNOWN_COLOR if sign.known else _UNKNOWN_COLOR
        canvas.rectangle((left, top, right, bottom), None, color, border)
        label = f"{sign.name if sign.known else 'Unknown'} {sign.confidence:.0%}"
        label_width, label_height = font.getlength(label) + 2 * border, font_size + 2 * border
        # The label goes beside the box, since signs are often stacked vertically.
        x = right if right + label_width <= image.width else max(0, left - label_width)
        y = max(0, min(top, image.height - label_height))
        canvas.rectangle((x, y, x + label_width, y + label_height), color)
        canvas.text((x + border, y), label, "black", font)


def save_annotated(
    results: Iterable[tuple[Scene | Failure, Image.Image | None]], output_path: Path
) -> Iterator[Scene | Failure]:
    """Saves what `Predictor.scan` yields for files into `output_path`, and yields the results."""
    output_path.mkdir(parents=True, exist_ok=True)
    directory = outputs.OutputDirectory(output_path)
    name_counts = collections.Counter[str]()

    def create_file(scene: Scene, extension: str) -> contextlib.AbstractContextManager[Path]:
        stem = os.fsdecode(os.fsencode(Path(str(scene.file)).stem)[:_MAX_STEM_BYTES])
        origin, key = _get_origin(scene), files.normalize_name(stem + extension)
        while True:
            name_counts[key] += 1
            suffix = f"-{name_counts[key]}" if name_counts[key] > 1 else ""
            if directory.is_writable(name := f"{stem}.signs{suffix}{extension}", origin):
                return directory.create_file(name, origin)

    with contextlib.ExitStack() as open_video:
        for result, image in results:
            if isinstance(result, Scene) and image:
                draw_signs(image, result.signs)
                if result.time is None or result.frame == 0:
                    open_video.close()
                if result.time is None:
                    image.thumbnail((_MAX_JPEG_SIZE, _MAX_JPEG_SIZE))
                    with create_file(result, ".jpg") as path:
                        image.save(path, "JPEG", quality=90)
                else:
                    if result.frame == 0:
                        from tsr_jax.inference import video

                        path = open_video.enter_context(create_file(result, ".mp4"))
                        write_frame = open_video.enter_context(video.open_writer(path))
                    write_frame(image, result.time)
            yield result


def identify_file(path: str) -> str:
    """Includes the size and modification time, since cameras reuse file names."""
    status = os.stat(path)
    return f"{os.path.realpath(path)}:{status.st_size}:{status.st_mtime_ns}"


def _get_origin(scene: Scene) -> str:
    return f"{identify_file(str(scene.file))}:{scene.stream or 0}:{scene.frame or 0}"
