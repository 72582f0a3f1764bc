"""Decodes images to upright 8-bit RGB, and holds the resize that training and inference share."""

import contextlib
import io
import itertools
import logging
import os
import pickle
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image

from tsr_jax import boxes
from tsr_jax.boxes import Box
from tsr_jax.errors import UserError

logger = logging.getLogger(__name__)

EncodedImage = str | Path | bytes
ImageInput = EncodedImage | Image.Image | np.ndarray
Pixels = UInt8[np.ndarray, "size size 3"]

MAX_PIXELS = 500_000_000
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".heic", ".heif"),
    *(".hif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
)
_PILLOW_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
_TRANSPOSES = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_PNG_ORIENTATION_CHUNK = re.compile(rb"eXIf|Raw profile type exif|XML:com\.adobe\.xmp")


class UnknownFormatError(UserError):
    """The content is in none of the supported image formats."""


class Frame(NamedTuple):
    image: Image.Image  # Upright RGB, possibly downscaled.
    full_size: tuple[int, int]  # Upright, before downscaling.
    number: int | None = None  # None for the only frame of a still image.
    time: float | None = None  # Seconds since the first frame. None for pages and still images.


class Header(NamedTuple):
    stored_size: boxes.Size
    orientation: int  # EXIF's, from 1 to 8.

    @property
    def upright_size(self) -> boxes.Size:
        return self.stored_size[::-1] if self.orientation > 4 else self.stored_size


def configure_pillow() -> None:
    """Sets Pillow's process-wide pixel limit to `MAX_PIXELS`. Only the commands call this."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def is_image_name(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def is_still_image(source: EncodedImage) -> bool:
    """Whether the header is readable and declares a single frame."""
    with contextlib.suppress(Exception), _open_image(source) as image:
        return not _has_several_frames(image)
    return False


def read_header(content: bytes) -> Header:
    """Decodes no pixels. `upright_size` is the size of `read(content)`."""
    try:
        image = _open_image(content)
    except UserError:
        raise
    except Exception as error:  # Decoders raise almost any exception type for malformed data.
        raise UserError(f"it is damaged or too large: {error}") from None
    orientation = 1
    # Pillow decodes a whole PNG to find its EXIF block, which may follow the pixels.
    if image.format != "PNG" or _PNG_ORIENTATION_CHUNK.search(content):
        with contextlib.suppress(Exception):  # There is no orientation, or it is unreadable.
            orientation = range(1, 9).index(image.getexif()[ExifTags.Base.Orientation]) + 1
    is_transposed = image.format == "TIFF" and orientation > 4  # Pillow gives its upright size.
    return Header(image.size[::-1] if is_transposed else image.size, orientation)


def read(source: ImageInput) -> Image.Image:
    """Returns the upright image in 8-bit RGB, composited on white."""
    return read_downscaled(source, None)[0]


def read_downscaled(
    source: ImageInput, min_size: int | None
) -> tuple[Image.Image, tuple[int, int]]:
    """Returns the image and its full size. See `iter_frames` for `min_size`."""
    frame = next(iter_frames(source, min_size))
    if frame.number is not None:
        name = source if isinstance(source, str | Path) else "An image"
        logger.warning("%s has several frames; only frame %d is used.", name, frame.number)
    return frame.image, frame.full_size


def iter_frames(source: ImageInput, min_size: int | None = None) -> Iterator[Frame]:
    """Yields each frame or page, the primary one first. Any decoding error becomes a UserError.

    If the caller will resize to `min_size`, a large JPEG is decoded at a fraction of its size,
    which is several times faster.
    """
    frame_count = 0
    try:
        for frame in _decode_frames(source, min_size):
            yield frame
            frame_count += 1
    except UserError:
        raise
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        if (Image.MAX_IMAGE_PIXELS or MAX_PIXELS) >= MAX_PIXELS:
            raise _create_size_error() from None
        yield from itertools.islice(_decode_in_subprocess(source, min_size), frame_count, None)
    except Exception as error:  # Decoders raise almost any exception type for malformed data.
        cause = f"it is damaged: {str(error) or type(error).__name__}"
        raise UserError(getattr(error, "strerror", None) or cause) from None


def load_resized(source: ImageInput, size: int) -> Pixels:
    """Returns the network's input for `source`."""
    return resize_image(read_downscaled(source, size)[0], size)


def resize_image(image: Image.Image, size: int) -> Pixels:
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=4))


def crop_sign(image: Image.Image, box: Box) -> Image.Image:
    """Crops `box` with GTSRB's margin, a tenth of its width and height, clipped to the image."""
    left, top, right, bottom = boxes.convert_to_edges(box).tolist()
    margin_x, margin_y = round((right - left) / 10), round((bottom - top) / 10)
    left, top = max(left - margin_x, 0), max(top - margin_y, 0)
    right, bottom = min(right + margin_x, image.width), min(bottom + margin_y, image.height)
    # Unlike `crop`, `resize` is not subject to the host process's pixel limit.
    crop_size = right - left, bottom - top
    return image.resize(crop_size, Image.Resampling.NEAREST, (left, top, right, bottom))


def encode_image(image: Image.Image, format: str = "PPM", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def require_size_limit(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _create_size_error()


def _create_size_error() -> UserError:
    return UserError(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def _open_image(source: EncodedImage) -> Image.Image:
    def get_file() -> io.BytesIO | str | Path:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    with contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(get_file(), formats=_PILLOW_FORMATS)
    import pillow_heif
    from PIL import JpegImagePlugin

    class JpegWithoutDpi(JpegImagePlugin.JpegImageFile):
        def _read_dpi_from_exif(self) -> None:
            """Pillow rejects the whole file if the resolution tag points past the EXIF block."""

    for image_class in (pillow_heif.HeifImageFile, JpegWithoutDpi):  # Neither is registered.
        with contextlib.suppress(SyntaxError):
            return image_class(get_file())
    raise UnknownFormatError("it is not an image in a supported format")


def _has_several_frames(image: Image.Image) -> bool:
    # The additional images of a camera's JPEG (MPO) are previews, gain maps and depth maps.
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _decode_frames(source: ImageInput, min_size: int | None) -> Iterator[Frame]:
    if isinstance(source, np.ndarray | Image.Image):
        image = _convert_array(source) if isinstance(source, np.ndarray) else source.copy()
        image = _convert_to_rgb(_apply_orientation(image))
        yield Frame(image, image.size)
        return
    with _open_image(source) as image:
        if _has_several_frames(image):
            yield from _decode_sequence(image)
            return
        full_size = image.size
        if min_size:
            image.draft(None, (4 * min_size, 4 * min_size))
        stored_size = image.size
        _load_pixels(image, full_size)
        upright = _convert_to_rgb(_apply_orientation(image))
    yield Frame(upright, full_size if upright.size == stored_size else full_size[::-1])


def _decode_sequence(image: Image.Image) -> Iterator[Frame]:
    def iter_numbers() -> Iterator[int]:
        # `n_frames` parses the whole file, so it is evaluated after the primary frame is decoded.
        yield (primary := image.tell())
        yield from (n for n in range(image.n_frames) if n != primary)  # type: ignore[attr-defined]

    milliseconds = 0.0
    for number in iter_numbers():
        image.seek(number)
        _load_pixels(image, image.size)
        upright = _convert_to_rgb(_apply_orientation(image.copy()))
        time = None if image.format in ("TIFF", "HEIF") else round(milliseconds / 1000, 6)
        yield Frame(upright, upright.size, number, time)
        milliseconds += image.info.get("duration") or 0


def _load_pixels(image: Image.Image, full_size: tuple[int, int]) -> None:
    require_size_limit(full_size)
    # Pillow gives its AVIF decoder half the limit, and reports a larger image as damaged.
    limit = Image.MAX_IMAGE_PIXELS
    if image.format == "AVIF" and limit and image.width * image.height > limit // 2:
        raise Image.DecompressionBombError
    image.load()


def _decode_in_subprocess(source: ImageInput, min_size: int | None) -> Iterator[Frame]:
    """Decodes an image above Pillow's pixel limit, which is process-wide and the host's to set."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as m; m._serve_frames()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump((source, min_size), process.stdin)
            while isinstance(result := pickle.load(process.stdout), Frame):
                yield result
        except EOFError, pickle.UnpicklingError, BrokenPipeError:
            result = UserError(f"its decoding process exited with status {process.wait()}")
        finally:
            process.kill()
    if result:
        raise result


def _serve_frames() -> None:
    """The subprocess of `_decode_in_subprocess`: writes each Frame, then a UserError or None."""
    configure_pillow()
    with open(sys.stdout.fileno(), "wb") as output:
        try:
            for frame in iter_frames(*pickle.load(sys.stdin.buffer)):
                pickle.dump(frame, output)
                output.flush()
            pickle.dump(None, output)
        except UserError as error:
            pickle.dump(error, output)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the EXIF block, which fails on any malformed tag."""
    try:
        transpose = _TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # There is no orientation, or the EXIF block is unreadable.
        return image
    image = image.transpose(transpose)
    for key in _ORIENTATION_INFO_KEYS:
        image.info.pop(key, None)
    return image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = _convert_integer_image(image)
    elif image.mode == "F":
        image = _convert_array(np.asarray(image))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_integer_image(image: Image.Image) -> Image.Image:
    """Scales 16-bit values, which Pillow would clip. Values that all fit in 8 bits are kept."""
    array = np.asarray(image)
    if array.min() < 0 or array.max() > 65535:
        raise _create_range_error(array, "save it with 8 or 16 unsigned bits")
    gray = (array >> 8 if array.max() > 255 else array).astype(np.uint8)
    gray[array == image.info.get("transparency", -1)] = 255
    return Image.fromarray(gray)


def _convert_array(array: np.ndarray) -> Image.Image:
    """Accepts only layouts and value ranges that are unambiguous."""
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in [(), (3,), (4,)] or min(array.shape[:2]) <= 4:
        raise UserError(f"an array of shape {array.shape} is not one (height, width, 3) image")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    low, high = array.min(), array.max()
    if array.dtype.kind == "f" and low >= 0 and high <= 1:
        return Image.fromarray(np.rint(array * 255.0).astype(np.uint8))
    if array.dtype.kind in "fiu" and low >= 0 and high <= 255 and (array == np.rint(array)).all():
        return Image.fromarray(array.astype(np.uint8))
    raise _create_range_error(array, "pass uint8, or floats from 0 to 1")


def _create_range_error(array: np.ndarray, advice: str) -> UserError:
    return UserError(
        f"the scale of a {array.dtype} array with values from {array.min():.3g} to "
        f"{array.max():.3g} is ambiguous; {advice}"
    )
