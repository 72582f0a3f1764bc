import json

import numpy as np
import pytest
from faster_coco_eval import COCO
from helpers import draw_scene, write_file
from PIL import Image

from tsr_jax import UserError, images
from tsr_jax.cli import detect
from tsr_jax.data import archives
from tsr_jax.data.annotation_writers import save_dataset
from tsr_jax.data.readers import scenes
from tsr_jax.evaluate import evaluate
from tsr_jax.inference.results import Failure, Scene, Sign

FORMATS = ["yolo", "coco", "voc"]
CLASSES = ["no", "<b> & 'ü': #1", "30"]
STOP_SIGN = Sign(0, "no", 0.9, True, (1, 2, 5, 6), 0.9)


def read_scenes(path):
    return scenes.read_manifest(archives.list_files(path), str(path)).scenes


def save_results(results, root, format_name, input_name="in"):
    return list(save_dataset(results, root / "out", format_name, CLASSES, [root / input_name]))


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_a_written_dataset_reads_back(tmp_path, format_name, seed):
    rng, exif = np.random.default_rng(seed), Image.Exif()
    names = ["a.jpg", "b/a.png", "c/A.jpg", "a-2.bmp", "gt.png", "classes.jpg", "train.jpg"]
    names += ["<x> &\n.tif", "1.jpg", "01.jpg", "v.1.jpg.png", "rotated.jpg"]
    results, expected = [(Failure("bad.png", "it is damaged"), None)], {}
    for index, name in enumerate(names):
        path = write_file(tmp_path / "in" / name, b"")
        exif[0x0112] = 6 if name == "rotated.jpg" else 1
        Image.new("RGB", (200 + index, 300 + index)).save(path, exif=exif)
        image, signs = images.read(path), []
        for _ in range(index % 4):
            box = tuple(np.sort(rng.integers(0, image.size, (2, 2)), axis=0).ravel().tolist())
            signs.append(Sign(0, str(rng.choice(CLASSES)), 0.5, rng.random() < 0.7, box, 0.9))
        results.append((Scene(str(path), signs), image))
        expected[image.size] = [(sign.box, sign.name if sign.known else "-1") for sign in signs]
    assert save_results(results, tmp_path, format_name) == [result for result, _ in results]
    restored = read_scenes(tmp_path / "out")
    assert {images.read(scene.file.read()).size: scene.boxes for scene in restored} == expected
    assert {images.read_header(scene.file.read()).orientation for scene in restored} == {1}


def test_video_frames_become_images_and_the_coco_api_reads_them(tmp_path):
    frames = [Scene("a.mp4", [STOP_SIGN] * index, index, index / 10) for index in range(2)]
    save_results([(scene, Image.new("RGB", (20, 10))) for scene in frames], tmp_path, "coco")
    dataset = COCO(str(tmp_path / "out/annotations.json"))
    [annotation] = dataset.anns.values()
    assert dataset.imgs[annotation["image_id"]]["file_name"] == "a_frame000001.jpg"
    assert (dataset.cats[annotation["category_id"]]["name"], annotation["bbox"]) == (
        "no",
        [1, 2, 5, 5],
    )
    assert len(read_scenes(tmp_path / "out")) == 2


def test_only_an_unmodified_dataset_of_the_same_inputs_is_replaced(tmp_path):
    results = [(Scene("a.mp4", [STOP_SIGN], 0, 0), Image.new("RGB", (20, 10)))]
    for _ in range(2):
        save_results(results, tmp_path, "yolo")
    for format_name, input_name in ("voc", "in"), ("yolo", "other"):
        with pytest.raises(UserError, match="data.yaml: it is the result for another input"):
            save_results(results, tmp_path, format_name, input_name)
    with pytest.raises(UserError, match="--out must be outside"):
        save_results(results, tmp_path, "yolo", ".")
    edited_path = write_file(tmp_path / "out/labels/a_frame000000.txt", "1 0.5 0.5 1 1")
    with pytest.raises(UserError, match="edited since"):
        save_results(results, tmp_path, "yolo")
    assert edited_path.read_text() == "1 0.5 0.5 1 1"
    assert read_scenes(tmp_path / "out")[0].boxes == [((0, 0, 19, 9), CLASSES[1])]


def test_the_command_writes_a_dataset_that_scores_whole_and_as_crops(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tsr_jax.runtime.configure_process", lambda: None)
    write_file(tmp_path / "in/a.png", draw_scene((300, 200), {(40, 50, 99, 109): 14}))
    assert detect.main(["--format=coco", "--out=out", "in"]) == 0
    assert capsys.readouterr().out.startswith("in/a.png: Stop [206] (")
    metrics = evaluate(data="out", report=False).metrics
    assert (metrics["accuracy"], metrics["boxed"], metrics["class_agnostic"]) == (1, 1, False)
    assert evaluate("gtsrb", folder="out", report=False).labels == ["Stop"]

    content = json.loads((tmp_path / "out/annotations.json").read_text())
    content["categories"][14]["name"] = "14"  # Only in a gt.txt is a number a class id.
    write_file(tmp_path / "out/annotations.json", json.dumps(content))
    result = evaluate(data="out", detector="gtsdb")
    assert (result.metrics["accuracy"], result.metrics["class_agnostic"]) == (1, True)
    assert "Classes are ignored" in result.report.read_text()
