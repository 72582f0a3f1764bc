"""Reading templates, rendering from them, and training on the result."""

import csv
import json

import numpy as np
import pytest
from helpers import create_data_config, draw_photo, load_config, write_file, write_zip
from PIL import Image

import tsr_jax
from tsr_jax import UserError, images, signs
from tsr_jax.data import drawing, rendered_dataset
from tsr_jax.data.readers.templates import read_templates
from tsr_jax.data.rendered_dataset import open_rendered_dataset
from tsr_jax.data.training_set import open_training_set
from tsr_jax.evaluate import evaluate
from tsr_jax.explore import explore_templates
from tsr_jax.train import train_and_evaluate

SVG = """<?xml version="1.0"?><svg xmlns="http://www.w3.org/2000/svg" width="60cm" height="30cm"
viewBox="0 0 20 10"><rect width="20" height="10" rx="3" fill="#0050a0"/></svg>"""
IMAGE_SIZE = 32


def write_templates(root, labels_by_name):
    for name, label in labels_by_name.items():
        write_file(root / f"{name}.png", drawing.sign(label))
    return root


def describe_templates(source):
    return [(template.name, template.code) for template in read_templates(str(source))]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["b", "10", "A", "9"], [("9", None), ("10", None), ("A", None), ("b", None)]),
        (["205", "206"], [("205", None), ("206", None)]),
        (
            ["262-5_5", "206", "Mine"],
            [("Stop", "206"), ("Weight limit 5.5 t", "262-5,5"), ("Mine", None)],
        ),
    ],
)
def test_classes_are_named_by_file_or_by_catalogue_number(tmp_path, names, expected):
    root = write_templates(tmp_path / "signs", {name: 12 + i for i, name in enumerate(names)})
    assert describe_templates(root) == expected
    assert describe_templates(write_zip(root, tmp_path / "signs.zip", prefix="a/")) == expected


def test_svg_and_opaque_png_templates_get_the_outline_of_their_sign(tmp_path):
    write_file(tmp_path / "plate.SVG", SVG)
    write_file(tmp_path / "ring.png", images.read(drawing.sign(15)))
    plate, ring = (np.asarray(template.image) for template in read_templates(str(tmp_path)))
    assert plate.shape == (100, 200, 4) and plate[50, 100].tolist() == [0, 80, 160, 255]
    assert plate[0, 0, 3] == ring[0, 0, 3] == 0 and ring[100, 100, 3] == 255


def test_every_faulty_template_is_named_in_one_error(tmp_path):
    write_templates(tmp_path, {"stop": 14, "old/STOP": 13, "fine": 17})
    write_file(tmp_path / "copy.png", drawing.sign(14).resize((150, 150), Image.LANCZOS))
    write_file(tmp_path / "cut.png", (tmp_path / "fine.png").read_bytes()[:200])
    write_file(tmp_path / "text.svg", "not XML")
    write_file(tmp_path / "blank.png", Image.new("RGBA", (50, 50)))
    write_file(tmp_path / "photo.jpg", draw_photo(1))
    with pytest.raises(UserError, match="6 errors") as error:
        read_templates(str(tmp_path))
    for text in [
        *("stop.png shows the same sign as copy.png", "old/STOP.png and stop.png name the same"),
        *("cut.png: it is damaged", "text.svg: it is not", "blank.png: it is blank", "photo.jpg"),
    ]:
        assert text in str(error.value)


def test_the_seed_decides_the_training_images_and_not_the_validation_images(tmp_path, monkeypatch):
    monkeypatch.setattr(rendered_dataset, "_VALIDATION_COUNT", 40)  # One shape then serves both.
    root = write_templates(tmp_path, {"a": 14, "b": 35})
    settings = create_data_config("", templates=str(root), rendered=20)
    datasets = [open_rendered_dataset(settings, seed) for seed in (0, 0, 1)]
    first, repeated, other = (dataset.load_images(IMAGE_SIZE) for dataset in datasets)
    train, validation = map(datasets[0].get_indices, ("train", "validation"))
    np.testing.assert_array_equal(first, repeated)
    np.testing.assert_array_equal(first[validation], other[validation])
    assert (first[train] != other[train]).any(axis=(1, 2, 3)).all()
    assert len(np.unique(first, axis=0)) == len(first)


def test_beside_gtsrb_templates_match_its_classes_and_photos_validate(gtsrb, tmp_path):
    root = write_templates(tmp_path, {"206": 14, "13": 13, "274-40": 1, "Mine": 35})
    settings = create_data_config(gtsrb, templates=str(root), rendered=10)
    data = open_training_set(settings, IMAGE_SIZE)
    assert data.classes == (*signs.NAMES, "Speed limit 40", "Mine")
    assert data.description["class_codes"][42:] == ["281", "274-40", None]
    assert data.description["class_ids"] == list(range(45))
    assert [data.description["class_sizes"][i] for i in (12, 13, 14, 43)] == [4, 14, 14, 10]
    assert data.description["validation"] == "by track" and len(data.validation.indices) == 86
    settings.validation = 0
    assert "rendered" in open_training_set(settings, IMAGE_SIZE).description["validation"]


@pytest.mark.slow
def test_templates_alone_give_a_model_for_photos(tmp_path):
    labels = {"274-30": 1, "206": 14, "205": 13, "222": 38}
    root, run = write_templates(tmp_path / "signs", labels), tmp_path / "run"
    settings = load_config("templates", data__templates=str(root), data__rendered=300)
    settings.input.update(stored=IMAGE_SIZE, size=16, zooms=(0.8,))
    settings.model.widths, settings.train.epochs = (16, 32), 3
    train_and_evaluate(settings, run)
    predictions = tsr_jax.load(run).predict([draw_photo(label) for label in labels.values()])
    assert [prediction.code for prediction in predictions] == list(labels)
    assert "rendered images" in json.loads((run / "run.json").read_text())["data"]["validation"]
    result = evaluate(run)
    assert result.metrics["accuracy"] > 0.9 and "rendered images" in result.metrics["part"]
    assert "rendered images" in result.report.read_text()


def test_explore_shows_rendered_examples_and_escapes_names(tmp_path):
    root = write_templates(tmp_path / "signs", {"<b>stop": 14, "=yield": 13})
    page = explore_templates(str(root), tmp_path / "out")[1].read_text()
    assert page.count('alt="Examples of') == 2 and "<b>stop" not in page
    rows = list(csv.DictReader((tmp_path / "out/classes.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 2 and not rows[1]["name"].startswith("=")


def test_the_catalogue_agrees_with_the_official_artwork(real_data):
    templates = read_templates(str(real_data / "sign-templates.zip"))
    assert [(t.code, t.name) for t in templates] == [entry[:2] for entry in signs.CATALOGUE]
    pixels = np.array([images.load_resized(t.image, 32) for t in templates], float)
    for index, mirrored in enumerate(signs.get_mirror_map([t.name for t in templates])):
        errors = np.sqrt(((pixels - pixels[index, :, ::-1]) ** 2).mean(axis=(1, 2, 3)))
        assert errors.argmin() == mirrored or (mirrored == signs.NO_CLASS and errors.min() > 4)
        assert index not in signs.TEXT_CLASS_IDS or errors.min() > 20
