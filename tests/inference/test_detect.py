"""The shipped detector on drawn scenes."""

import json

import jax
import numpy as np
import pytest
from helpers import draw_photo, draw_scene, write_file
from PIL import Image, ImageDraw

import tsr_jax
from tsr_jax import UserError, images
from tsr_jax.cli import detect
from tsr_jax.inference import annotation, pipeline

STOP_SCENE = draw_scene((300, 200), {(40, 50, 99, 109): 14})


@pytest.fixture(scope="module")
def model():
    return tsr_jax.load()


def assert_box_close(box, expected):
    assert abs(np.subtract(box, expected)).max() <= 2 + 0.12 * (expected[2] - expected[0]), box


@pytest.mark.parametrize("seed", range(12))
def test_a_sign_of_any_size_and_position_is_detected_once(model, seed):
    rng = np.random.default_rng(seed)
    image_size = rng.integers(100, 1500, 2)
    sign_size = int(np.geomspace(20, image_size.min(), 12)[seed])
    left, top = rng.integers(0, image_size - sign_size + 1).tolist()
    label, box = (14, 13, 17, 35)[seed % 4], (left, top, left + sign_size - 1, top + sign_size - 1)
    signs = model.detect(draw_scene(image_size.tolist(), {box: label}))[0].signs
    [sign] = [sign for sign in signs if sign.known]  # A blob of the background may be unknown.
    assert sign.class_id == label
    assert_box_close(sign.box, box)


def test_signs_on_tile_boundaries(model):
    expected = {(x, y, x + 39, y + 39): 17 for x, y in [(668, 100), (200, 380), (665, 383)]}
    signs = model.detect(draw_scene((1360, 800), expected))[0].signs
    detected = sorted((sign.box for sign in signs), key=sum)
    for box, expected_box in zip(detected, sorted(expected, key=sum), strict=True):
        assert_box_close(box, expected_box)


def test_a_crowded_scene_is_not_truncated_in_silence(model, monkeypatch):
    corners = [(8 + 44 * column, 8 + 44 * row) for column in range(10) for row in range(5)]
    image = draw_scene((448, 256), {(x, y, x + 31, y + 31): 17 for x, y in corners})
    # The network misses a few in so dense a grid, but far fewer than any budget of slots would.
    assert [sign.class_id for sign in model.detect(image)[0].signs].count(17) >= 46
    monkeypatch.setattr(pipeline.Pipeline.find_signs, "__defaults__", (40,))
    with pytest.raises(UserError, match="more than the limit of 2,000 signs"):
        model.detect(image)


def test_other_frame_sizes_cause_no_compilation(model):
    model.detect(STOP_SCENE)
    with jax.no_tracing():
        for size in [(301, 203), (280, 190), (420, 250), (150, 100)]:
            assert [sign.name for sign in model.detect(STOP_SCENE.resize(size))[0].signs] == [
                "Stop"
            ]


def test_an_unknown_sign_is_reported_and_predict_prefers_a_known_one():
    model, image = tsr_jax.load("gtsrb"), draw_scene((300, 200), {(20, 50, 69, 99): 14})
    canvas = ImageDraw.Draw(image)
    canvas.circle((200, 100), 40, (0, 70, 170), (200, 20, 30), 9)
    for y in (75, 125):
        canvas.line((175, y, 225, 200 - y), (200, 20, 30), 9)
    [(scene, _, logits)] = model.scan_with_logits(image)
    stop, no_stopping = scene.signs
    assert (stop.code, stop.known, no_stopping.known) == ("206", True, False)
    assert no_stopping.confidence < 0.5 <= no_stopping.objectness
    assert logits.argmax(axis=1).tolist() == [14, no_stopping.class_id]
    assert [s for s in model.detect(image, 0)[0].signs if s.objectness >= 0.5] == scene.signs
    assert model.predict(image)[0].box == stop.box


def test_a_round_symbol_inside_a_sign_is_suppressed(model):
    image = draw_scene((400, 400), {(50, 50, 349, 349): 15, (170, 170, 229, 229): 32})
    assert all(sign.box[0] < 100 for sign in model.detect(image, 0)[0].signs)
    assert model.predict(image)[0].class_id != 32


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (640, 480)])
def test_a_scene_without_signs(model, size):
    assert model.detect(draw_scene(size, {}))[0].signs == []


def test_a_model_for_the_wrong_task_is_refused(model):
    with pytest.raises(UserError, match="is a model for classification"):
        tsr_jax.load(detector=model.classifier.model)
    with pytest.raises(UserError, match="is a model for detection"):
        tsr_jax.load(model.detector.model, detector=model.detector.model)


@pytest.mark.parametrize("size", [(600, 400), (4000, 3000)])
def test_predict_classifies_the_largest_sign_and_gives_its_box(model, size, tmp_path):
    unit = size[0] // 30
    large_box = (20 * unit, 2 * unit, 25 * unit, 7 * unit)
    image = draw_scene(size, {large_box: 14, (unit, unit, 3 * unit, 3 * unit): 13})
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif)
    wide, tight = model.predict([tmp_path / "rotated.jpg", draw_photo(14)])
    assert (wide.name, wide.known, tight.name, tight.box) == ("Stop", True, "Stop", None)
    assert_box_close(wide.box, large_box)


@pytest.mark.parametrize(
    ("name", "times", "output_names"),
    [
        ("a.gif", [0, 0.1], ["a.signs.mp4"]),
        ("a.tif", [None, None], ["a.signs-2.jpg", "a.signs.jpg"]),
    ],
)
def test_every_frame_or_page_is_scanned_and_saved(model, tmp_path, name, times, output_names):
    blank = Image.new("RGB", STOP_SCENE.size, "gray")
    blank.save(tmp_path / name, save_all=True, append_images=[STOP_SCENE], duration=100)
    scenes = list(annotation.save_annotated(model.scan(tmp_path / name), tmp_path))
    assert [(s.frame, s.time, len(s.signs)) for s in scenes] == [(0, times[0], 0), (1, times[1], 1)]
    assert sorted(path.name for path in tmp_path.glob("*.signs*")) == output_names
    assert len(model.detect((tmp_path / name).read_bytes())) == 2


def test_the_command_replaces_only_its_result_for_the_same_input(tmp_path, monkeypatch, capsys):
    def run_detect(*paths):
        status = detect.main(["--json", "--out=.", *paths])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    def read_outputs():
        return {path.name: path.read_bytes() for path in tmp_path.glob("x.signs*")}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tsr_jax.runtime.configure_process", lambda: None)
    for name in ("a/x.png", "b/x.jpg", "x.signs.jpg"):
        write_file(tmp_path / name, STOP_SCENE)
    write_file(tmp_path / "invalid.png", b"not an image")
    original = (tmp_path / "x.signs.jpg").read_bytes()
    assert run_detect("b/x.jpg")[0] == 0
    earlier_outputs = read_outputs()

    status, (failure, *scenes) = run_detect(".")
    assert status == 1 and set(failure) == {"file", "error"}
    assert [scene["file"] for scene in scenes] == ["./x.signs.jpg", "./a/x.png", "./b/x.jpg"]
    assert set(scenes[0]) == {"file", "signs"}
    sign_fields = {"box", "class_id", "name", "code", "confidence", "known", "objectness"}
    assert set(scenes[0]["signs"][0]) == sign_fields
    outputs = read_outputs()
    assert outputs["x.signs.jpg"] == original and earlier_outputs.items() <= outputs.items()
    assert abs(np.asarray(images.read(outputs["x.signs-3.jpg"]), int) - STOP_SCENE).max() > 100
    assert run_detect(".") == (status, [failure, *scenes]) and read_outputs() == outputs
