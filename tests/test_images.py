import io
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tsr_jax import UserError, images
from tsr_jax.data import drawing

SIGN = images.read(drawing.sign(33)).resize((96, 80))  # An arrow, so every transpose differs.
PIXELS = np.asarray(SIGN)
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM"]
ORIENTATION_TAG = 0x0112


def encode_image(image, format, **options):
    file = io.BytesIO()
    if format == "HEIF":  # Through the plugin's functions, which are not registered with Pillow.
        image.encoderinfo = options
        plugin = pillow_heif.as_plugin
        (plugin._save_all_heif if options.get("save_all") else plugin._save_heif)(image, file, "")
    else:
        image.save(file, format, **options)
    return file.getvalue()


def assert_similar(source, expected=SIGN):
    difference = images.load_resized(source, 32).astype(int) - images.load_resized(expected, 32)
    assert abs(difference).mean() < 4


@pytest.mark.parametrize("format", FORMATS)
def test_content_selects_the_decoder(format, tmp_path):
    (tmp_path / "image.txt").write_bytes(encode_image(SIGN, format))
    assert_similar(tmp_path / "image.txt")
    assert images.is_still_image(tmp_path / "image.txt")


def test_transparent_pixels_become_white():
    assert images.read(Image.new("RGBA", (8, 8))).getpixel((0, 0)) == (255, 255, 255)
    keyed = encode_image(Image.new("I;16", (8, 8), 1000), "PNG", transparency=1000)
    assert images.read(keyed).getpixel((0, 0)) == (255, 255, 255)


def test_color_modes():
    assert_similar(encode_image(SIGN.convert("CMYK"), "JPEG", progressive=True))
    assert_similar(encode_image(SIGN.quantize(), "PNG"))
    transparent = drawing.sign(33).resize(SIGN.size)
    assert_similar(encode_image(transparent, "PNG"))
    assert_similar(encode_image(transparent.quantize(), "PNG"))


@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize(
    ("dtype", "format"), [("u2", "PNG"), ("u2", "TIFF"), ("u2", "PPM"), ("i4", "TIFF")]
)
def test_integer_images_in_8_or_16_bit_range(dtype, format, scale):
    gray = SIGN.convert("L")
    image = Image.fromarray(np.asarray(gray).astype(dtype) * scale)
    for source in (image, encode_image(image, format)):
        np.testing.assert_array_equal(images.read(source), gray.convert("RGB"))


@pytest.mark.parametrize("value", [-1, 70_000])
def test_an_integer_image_in_another_range_is_refused(value):
    with pytest.raises(UserError, match="ambiguous"):
        images.read(Image.new("I", (8, 8), value))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    inverse = SIGN.copy()
    inverse.getexif()[ORIENTATION_TAG] = {6: 8, 8: 6}.get(orientation, orientation)
    stored, exif = Image.fromarray(np.asarray(ImageOps.exif_transpose(inverse))), Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    content = encode_image(stored, format, exif=exif.tobytes())
    open_image = pillow_heif.HeifImageFile if format == "HEIF" else Image.open
    for source in (content, open_image(io.BytesIO(content)), images.read(content)):
        assert_similar(source)
    assert images.read_downscaled(content, 8)[1] == SIGN.size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_tags_do_not_hide_the_orientation_or_the_image(format):
    header = b"Exif\0\0II*\0" + struct.pack("<IHHHIHH", 8, 2, ORIENTATION_TAG, 3, 1, 6, 0)
    stored = SIGN.rotate(90, expand=True)
    for tag in (0x011A, 0x0128, 0x8769, 0x8825):  # Two resolution tags and two IFD pointers.
        for tag_type, count in [(2, 3), (5, 1), (7, 4), (4, 10**6)]:
            exif = header + struct.pack("<HHI4s", tag, tag_type, count, b"72") + bytes(4)
            assert_similar(encode_image(stored, format, exif=exif, quality=95))
    for exif in (b"Exif\0\0garbage bytes", header[:12]):
        assert_similar(encode_image(SIGN, format, exif=exif, quality=95))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_every_frame_is_read(format, caplog):
    expected = [Image.new("RGB", SIGN.size, "gray"), SIGN, ImageOps.mirror(SIGN)]
    options = {"save_all": True, "append_images": expected[1:], "duration": [100, 250, 100]}
    content = encode_image(expected[0], format, **options)
    frames = list(images.iter_frames(content))
    times = [None] * 3 if format in ("TIFF", "HEIF") else [0, 0.1, 0.35]
    assert [(frame.number, frame.time) for frame in frames] == list(enumerate(times))
    for frame, image in zip(frames, expected, strict=True):
        assert_similar(frame.image, image)
    assert_similar(content, expected[0])
    assert "several frames" in caplog.text and not images.is_still_image(content)


def test_the_preview_in_a_camera_jpeg_is_no_frame():
    content = encode_image(SIGN, "MPO", save_all=True, append_images=[SIGN.reduce(4)])
    assert [frame.number for frame in images.iter_frames(content)] == [None]


def test_a_large_jpeg_is_decoded_at_a_smaller_scale():
    content = encode_image(SIGN.resize((2400, 2000)), "JPEG")
    image, full_size = images.read_downscaled(content, 32)
    assert image.size == (300, 250) and full_size == (2400, 2000)
    assert_similar(content)


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype("f4"),
        PIXELS.astype(int),
        PIXELS.transpose(2, 0, 1) / 255,
    ],
)
def test_unambiguous_arrays_are_accepted(array):
    np.testing.assert_array_equal(images.read(array), SIGN)


@pytest.mark.parametrize(
    "array",
    [
        PIXELS / 127 - 1,
        PIXELS / 100,
        PIXELS * np.nan,
        PIXELS.astype(int) * 257,
        PIXELS[..., :2],
        PIXELS[0],
        PIXELS[:3, :9],
    ],
)
def test_ambiguous_arrays_are_refused(array):
    with pytest.raises(UserError, match="array"):
        images.read(array)


def test_crop_sign_adds_a_margin_inside_the_image():
    np.testing.assert_array_equal(images.crop_sign(SIGN, (20, 10, 49, 29)), PIXELS[8:32, 17:53])
    np.testing.assert_array_equal(images.crop_sign(SIGN, (0, 0, 95, 79)), PIXELS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("host_limit", [1000, images.MAX_PIXELS, None])
def test_an_image_above_the_limit_is_refused_from_its_header(host_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
    png = bytearray(encode_image(SIGN, "PNG"))
    png[16:24] = struct.pack(">II", 30_000, 30_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UserError, match="limit of 500,000,000 pixels"):
        images.read(bytes(png))


@pytest.mark.parametrize(("format", "host_limit"), [("JPEG", 1000), ("GIF", 5000), ("AVIF", 8000)])
def test_a_lower_pixel_limit_of_the_host_is_neither_applied_nor_changed(
    format, host_limit, monkeypatch
):
    options = (
        {"save_all": True, "append_images": [ImageOps.mirror(SIGN)]} if format == "GIF" else {}
    )
    content = encode_image(SIGN, format, **options)
    expected = [np.asarray(frame.image) for frame in images.iter_frames(content)]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
    with warnings.catch_warnings(action="error"):
        frames = list(images.iter_frames(content))
        assert images.crop_sign(frames[0].image, (1, 1, 90, 70)).width == 96
    np.testing.assert_array_equal([frame.image for frame in frames], expected)
    assert host_limit == Image.MAX_IMAGE_PIXELS


def test_importing_and_reading_leave_pillow_and_the_warning_filters_unchanged():
    program = """
import sys, warnings, numpy
from PIL import Image
Image.init()
get_state = lambda: (Image.MAX_IMAGE_PIXELS, list(Image.OPEN), list(warnings.filters))
expected = get_state()
from tsr_jax import images
assert images.read(sys.stdin.buffer.read()).size == (96, 80)
assert get_state() == expected
"""
    process = subprocess.run([sys.executable, "-c", program], input=encode_image(SIGN, "HEIF"))
    assert process.returncode == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_damage_raises_only_user_errors(format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**6)
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    content, rng = encode_image(SIGN, format), np.random.default_rng(0)
    with pytest.raises(UserError):
        images.read(content[: len(content) // 2])
    for _ in range(25):
        damaged = bytearray(content)
        damaged[rng.integers(min(len(content), 300))] ^= 1 << int(rng.integers(8))
        try:
            assert images.read(bytes(damaged)).mode == "RGB"
        except UserError as error:
            assert str(error)


@pytest.mark.parametrize("error", [KeyError(3), MemoryError(), struct.error("short"), TypeError()])
def test_any_decoder_exception_becomes_a_user_error(error):
    class FailingImage(Image.Image):
        def load(self):
            raise error

    with pytest.raises(UserError, match="it is damaged: ."):
        images.read(FailingImage())
