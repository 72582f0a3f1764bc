import gc
import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import VIDEO_FRAME_COUNT, draw_scene, write_file, write_video
from PIL import Image, ImageOps

import tsr_jax
from tsr_jax.inference import annotation, frames
from tsr_jax.inference.results import Failure

SCENE = draw_scene((160, 96), {(10, 10, 69, 69): 14, (110, 50, 149, 89): 33})


def read_frames(path):
    return list(frames.expand_sequences(iter([path])))


def write_streams(path, streams, configure_stream=None, start_pts=0, **options):
    """`streams` has a list of images or VideoFrames for each video stream."""
    with av.open(path, "w", options=options) as container:
        encoders = [container.add_stream("h264", 20, options={"crf": "8"}) for _ in streams]
        for stream, contents in zip(encoders, streams, strict=True):
            stream.codec_context.width = contents[0].width
            stream.codec_context.height = contents[0].height
            if configure_stream:
                configure_stream(stream)
        for stream, contents in zip(encoders, streams, strict=True):
            for pts, content in enumerate(contents, start_pts):
                is_image = isinstance(content, Image.Image)
                frame = av.VideoFrame.from_image(content) if is_image else content
                frame.pts, frame.time_base = pts, Fraction(1, 20)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return path


def assert_shows_scene(path, tolerance=4):
    [item] = read_frames(path)
    assert item.frame.image.size == SCENE.size
    mean_error = abs(np.asarray(item.frame.image, int) - SCENE).mean()
    assert mean_error < tolerance


def test_frames_are_timed_and_saved(tmp_path):
    path = write_video(tmp_path / "drive.mp4", rotation=90).rename(tmp_path / "no extension")
    scenes = list(annotation.save_annotated(tsr_jax.load().scan(path), tmp_path))
    assert [(s.frame, s.time) for s in scenes] == [(n, n / 20) for n in range(VIDEO_FRAME_COUNT)]
    for scene in scenes:
        [sign] = [sign for sign in scene.signs if sign.known]
        assert sign.name == "Stop" and abs(sign.box[0] - 2 * scene.frame) < 6
    saved = [item.frame for item in read_frames(tmp_path / "no extension.signs.mp4")]
    assert [(f.time, f.image.size) for f in saved] == [(s.time, (160, 96)) for s in scenes]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_display_matrices(tmp_path, degrees, is_mirrored, name):
    stored = (ImageOps.mirror(SCENE) if is_mirrored else SCENE).rotate(-degrees, expand=True)

    def set_matrix(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    assert_shows_scene(write_streams(tmp_path / name, [[stored]], set_matrix))


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("ratio", [Fraction(2), Fraction(1, 2)])
def test_the_sample_aspect_ratio_is_applied_before_the_rotation(tmp_path, ratio, degrees):
    stored = SCENE.rotate(-degrees, expand=True)
    stored = stored.resize((int(stored.width / ratio), stored.height))

    def set_geometry(stream):
        stream.codec_context.sample_aspect_ratio = ratio
        stream.set_display_rotation(degrees)

    assert_shows_scene(write_streams(tmp_path / "a.mp4", [[stored]], set_geometry), tolerance=7)


def create_yuv_frame(rgb, red_weight, blue_weight, is_full_range):
    """Encodes RGB values from 0 to 1 by the ITU formulas, independently of FFmpeg."""
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    blue, red = (rgb[..., 2] - luma) / (1 - blue_weight), (rgb[..., 0] - luma) / (1 - red_weight)
    offset, luma_scale, chroma_scale = (0, 255, 127) if is_full_range else (16, 219, 112)
    planes = [offset + luma_scale * luma, 128 + chroma_scale * blue, 128 + chroma_scale * red]
    return av.VideoFrame.from_ndarray(np.rint(planes).astype(np.uint8), "yuv444p")


def write_tagged_video(path, frame, **tags):
    def set_tags(stream):
        stream.codec_context.pix_fmt = "yuv444p"
        for target, (name, value) in itertools.product((stream.codec_context, frame), tags.items()):
            setattr(target, name, value)

    return write_streams(path, [[frame]], set_tags)


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("colorspace", "weights"), [(1, (0.2126, 0.0722)), (6, (0.299, 0.114)), (9, (0.2627, 0.0593))]
)
def test_the_matrix_and_range_tags(tmp_path, colorspace, weights, is_full_range):
    frame = create_yuv_frame(np.asarray(SCENE) / 255, *weights, is_full_range)
    tags = {"colorspace": colorspace, "color_range": 1 + is_full_range}
    assert_shows_scene(write_tagged_video(tmp_path / "a.mp4", frame, **tags), tolerance=1.5)


def test_hdr_is_converted_to_bt709(tmp_path):
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (np.asarray(SCENE) / 255) ** 2.4 @ np.transpose(to_bt2020)
    power = (nits / 10_000) ** 0.1593
    pq_signal = ((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.84
    frame = create_yuv_frame(pq_signal, 0.2627, 0.0593, is_full_range=False)
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 16}
    assert_shows_scene(write_tagged_video(tmp_path / "a.mp4", frame, **tags), tolerance=6)


def test_every_video_stream_is_scanned_and_saved(tmp_path):
    empty = draw_scene((96, 64), {})
    path = write_streams(tmp_path / "a.mkv", [[empty] * 2, [SCENE] * 3])
    scenes = list(annotation.save_annotated(tsr_jax.load().scan(path), tmp_path))
    expected = [(0, 0, 0), (0, 1, 0), (1, 0, 2), (1, 1, 2), (1, 2, 2)]
    assert [(scene.stream, scene.frame, len(scene.signs)) for scene in scenes] == expected
    assert [len(read_frames(tmp_path / n)) for n in ("a.signs.mp4", "a.signs-2.mp4")] == [2, 3]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_truncated_file_yields_its_frames_and_a_failure(tmp_path, name):
    path = write_video(tmp_path / name, **{"movflags": "faststart"} if "mp4" in name else {})
    assert [item.frame.number for item in read_frames(path)] == list(range(VIDEO_FRAME_COUNT))
    content = path.read_bytes()
    *items, failure = read_frames(write_file(path, content[: len(content) * 3 // 4 + 1]))
    assert 5 < len(items) < VIDEO_FRAME_COUNT and "cut off" in failure.error


@pytest.mark.parametrize(("name", "other_size"), [("a.ts", 192), ("a.ts", 204), ("a.m2ts", 188)])
def test_a_transport_stream_cut_at_a_multiple_of_another_packet_size(tmp_path, name, other_size):
    path = write_streams(tmp_path / name, [[SCENE] * 20])
    assert not isinstance(read_frames(path)[-1], Failure)
    content = path.read_bytes()
    write_file(path, content[: (len(content) - 1) // other_size * other_size])
    assert "cut off" in read_frames(path)[-1].error


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.mp4"])
@pytest.mark.parametrize("start_seconds", [100, 2**33 // 90_000])
def test_a_complete_file_with_a_start_offset_is_no_failure(tmp_path, name, start_seconds):
    """MPEG-TS timestamps wrap at 2**33, and FFmpeg then reports a negative start time."""
    path = write_streams(tmp_path / name, [[SCENE] * 40], start_pts=20 * start_seconds)
    with av.open(path) as container:
        assert (container.start_time < 0) == (name == "a.ts" and start_seconds > 100)
    assert [item.frame.time for item in read_frames(path)] == [n / 20 for n in range(40)]


def test_audio_that_outlasts_the_video_is_no_failure(tmp_path):
    items = read_frames(write_video(tmp_path / "a.mkv", sound_seconds=4))
    assert len(items) == VIDEO_FRAME_COUNT and not isinstance(items[-1], Failure)


def test_decoded_frames_are_freed_without_the_garbage_collector(tmp_path):
    path = write_video(tmp_path / "a.mp4", rotation=90)
    gc.collect()
    gc.disable()
    try:
        read_frames(path)
        assert sum(type(value) is av.VideoFrame for value in gc.get_objects()) < 3
    finally:
        gc.enable()


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4")
    [failure] = read_frames(
        write_file(tmp_path / "a.mp4", "ffconcat version 1.0\nfile other.mp4\n")
    )
    assert "not an image or a video" in failure.error
