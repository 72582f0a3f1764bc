"""`tsr track` and `Predictor.track` on drawn signs, with the shipped models."""

import csv
import json
import shutil

import av
import numpy as np
import pytest
from helpers import draw_scene, write_file
from PIL import Image

import tsr_jax
from tsr_jax import UserError, images
from tsr_jax.cli import track
from tsr_jax.inference.results import Failure
from tsr_jax.inference.tracker import sequences

FRAME_COUNT, MISSED_FRAMES, FALSE_POSITIVE_FRAME = 14, (5, 6, 7), 3


def draw_frame(number):
    """An approach to a Give way sign above a Stop sign."""
    size = round(26 / (1 - number / 26))
    left, top = 150 + round(1.6 * size), 100 - round(1.3 * size)
    signs = {(left, top, left + size, top + size): 13}
    if number not in MISSED_FRAMES:
        signs[left, top + size + 3, left + size, top + 2 * size + 3] = 14
    if number == FALSE_POSITIVE_FRAME:
        signs[20, 40, 60, 80] = 17
    return draw_scene((300, 200), signs)


FRAMES = [draw_frame(number) for number in range(FRAME_COUNT)]


def encode_video(path, stream_count=1):
    with av.open(path, "w") as container:
        streams = [
            container.add_stream("h264", 10, width=300, height=200) for _ in range(stream_count)
        ]
        for frame in [*FRAMES, None]:
            for stream in streams:
                container.mux(stream.encode(frame and av.VideoFrame.from_image(frame)))
    return path


def write_frames(directory, frames):
    for number, frame in enumerate(frames):
        write_file(directory / f"frame{number}.png", frame)
    return directory


@pytest.fixture(scope="module")
def model():
    return tsr_jax.load()


@pytest.fixture
def run_track(model, tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        status = track.main(["--json", *arguments])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tsr_jax.runtime.configure_process", lambda: None)
    monkeypatch.setattr("tsr_jax.load", lambda *_: model)
    return run_command


def test_a_video_gives_a_record_a_crop_and_a_row_for_each_sign(run_track, model, tmp_path):
    name = "=1+<b>&.mp4"
    encode_video(tmp_path / name)
    status, records = run_track("--out=out", name)
    assert status == 0 and sorted(record["track_id"] for record in records) == [1, 2]
    records_by_name = {record["name"]: record for record in records}
    expected = {"file": name, "known": True, "first_frame": 0, "last_frame": 13, "last_time": 1.3}
    for sign_name, code, detection_count in [("Give way", "205", 14), ("Stop", "206", 11)]:
        fields = expected | {"code": code, "detection_count": detection_count}
        assert fields.items() <= records_by_name[sign_name].items()

    with (tmp_path / "out/tracks.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    for row in rows:
        record = records_by_name[row["name"]]
        assert row["file"] == f"'{name}" and int(row["left"]) == record["box"][0]
        assert model.predict(tmp_path / "out" / row["crop"])[0].name == row["name"]
    html = (tmp_path / "out/timeline.html").read_text()
    assert "=1+&lt;b&gt;&amp;.mp4" in html and "0:00.0–0:01.3" in html
    assert html.count("<img") == html.count('<img src="data:') == 2

    assert track.main([name]) == 0


def test_a_directory_is_one_sequence_in_which_a_damaged_frame_keeps_its_number(run_track, tmp_path):
    directory = write_frames(tmp_path / "frames", FRAMES)
    write_file(directory / "frame9.png", b"")
    status, (failure, *records) = run_track("frames")
    assert (status, failure["file"], len(records)) == (1, "frames/frame9.png", 2)
    for record in records:
        assert (record["file"], record["first_frame"], record["last_frame"]) == ("frames", 0, 13)
        assert record["best_file"] == f"frames/frame{record['best_frame']}.png"
        assert "first_time" not in record


def test_only_an_unmodified_result_for_the_same_input_is_replaced(run_track, tmp_path, monkeypatch):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("[!.]*.*")}

    write_frames(tmp_path / "a", FRAMES[:3])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    write_file(tmp_path / "crops/00001.jpg", "user's file")
    write_file(tmp_path / "tracks-2.csv", "user's file")
    user_files = read_files()
    assert run_track("--out=.", "a")[0] == 0
    first_files = read_files()
    assert user_files.items() < first_files.items() and tmp_path / "tracks-3.csv" in first_files

    assert run_track("--out=.", "b")[0] == 0 and len(list(tmp_path.glob("crops-4/*"))) == 2
    monkeypatch.setattr("tsr_jax.inference.tracker.records.iter_tracks", lambda *_: [])
    assert run_track("--out=.", "b") == (0, [])
    assert not list(tmp_path.glob("crops-4/*")) and first_files.items() < read_files().items()
    assert "No sign." in (tmp_path / "timeline-4.html").read_text()


def test_each_stream_of_a_truncated_video_gives_its_tracks(model, tmp_path):
    path = encode_video(tmp_path / "a.ts", stream_count=2)
    write_file(path, path.read_bytes()[:-100])
    results = [result for result, _ in model.scan_tracks(path)]
    [failure] = [result for result in results if isinstance(result, Failure)]
    results.remove(failure)
    assert "cut off" in failure.error
    assert [(r.track_id, r.stream, r.first_frame) for r in results] == [
        (1, 0, 0),
        (2, 0, 0),
        (3, 1, 0),
        (4, 1, 0),
    ]


def test_frames_in_memory_are_one_sequence(model):
    tracks = model.track(np.asarray(frame) for frame in FRAMES[:4])
    assert sorted((t.name, t.file, t.last_frame) for t in tracks) == [
        ("Give way", None, 3),
        ("Stop", None, 3),
    ]


def test_a_single_image_is_an_error(model, tmp_path):
    with pytest.raises(UserError, match="a.png: tracking needs at least 3 frames, got 1"):
        model.track(write_file(tmp_path / "a.png", FRAMES[0]))


def test_inputs_are_grouped_into_sequences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = Image.new("RGB", (8, 8))
    frame_names = ["a/f2.png", "a/F3.jpg", "a/f10.png"]
    for name in [*frame_names, "a/b/1.png", "a/b/2.png"]:
        write_file(tmp_path / name, image)
    write_file(tmp_path / "a/f1.mp4", b"")
    image.save("a/f1.gif", save_all=True, append_images=[image.point(lambda _: 255)])
    (tmp_path / "a/f11.png").symlink_to("missing")
    assert not images.is_still_image("a/f1.gif")
    assert list(sequences.iter_sequences(["a", "missing.mp4"])) == [
        ("a/f1.gif", ["a/f1.gif"]),
        ("a/f1.mp4", ["a/f1.mp4"]),
        Failure("a/f11.png", "it is a broken symbolic link"),
        ("a", frame_names),
        ("a/b", ["a/b/1.png", "a/b/2.png"]),
        ("missing.mp4", ["missing.mp4"]),
    ]
    assert list(sequences.iter_sequences(sorted(frame_names))) == [("a", frame_names)]
