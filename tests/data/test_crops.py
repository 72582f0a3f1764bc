"""The detector's training crops: pasted templates, ignored regions and the teacher."""

import jax.numpy as jnp
import numpy as np
from helpers import create_data_config, draw_scene, load_config, write_file

from tsr_jax import boxes, model_file
from tsr_jax.data import crops, drawing
from tsr_jax.data.scene_set import open_scene_set
from tsr_jax.training import detection, pseudo_labels

ANNOTATED, UNLABELED = (20, 30, 59, 69), (130, 50, 177, 97)


def open_scenes(root, find_candidates=None, **settings):
    for index in range(2):
        image = draw_scene((200, 120), {ANNOTATED: 14, UNLABELED: 35}, index)
        write_file(root / f"scenes/{index}.png", image)
    lines = [";".join(map(str, [f"{index}.png", *ANNOTATED, 14])) for index in range(2)]
    write_file(root / "scenes/gt.txt", "\n".join(lines))
    input_config = load_config("detector", input__stored=200).input
    data_config = create_data_config(root / "scenes", validation=0.0, **settings)
    return open_scene_set(data_config, input_config, None, find_candidates).train


def test_a_sign_that_the_teacher_finds_is_ignored_wherever_the_crop_shows_it(tmp_path):
    teacher = model_file.read_model(model_file.SHIPPED["gtsdb"])
    sampler = open_scenes(tmp_path, pseudo_labels.create_candidate_finder(teacher))
    for [ignored] in sampler.ignored_edges:
        assert boxes.compute_iou(ignored, boxes.convert_to_edges(UNLABELED)) > 0.8
    batch = sampler(0, np.arange(60))
    red, _, blue = np.moveaxis(batch["image"].astype(int), -1, 0)
    examples, y, x = np.nonzero(blue > red + 120)  # Only the unlabeled sign is blue.
    left, top, right, bottom = batch["ignored_boxes"][examples, 0].T
    is_inside = (left - 4 < x) & (x < right + 4) & (top - 4 < y) & (y < bottom + 4)
    assert len(x) > 1000 and is_inside.all()


def test_an_ignored_box_removes_exactly_its_cells_from_the_loss():
    no_boxes = np.zeros((1, crops.MAX_BOX_COUNT, 4), np.float32)
    ignored_boxes, cells = no_boxes.copy(), np.ones((1, 4, 4, 5), np.float32)
    ignored_boxes[0, 0] = 0, 0, 16, 32
    task = detection.create_task(load_config("detector"), crops.MAX_BOX_COUNT)
    whole, half = (
        task.compute_validation_metrics(cells, {"boxes": no_boxes, "ignored_boxes": b})["loss"]
        for b in (no_boxes, ignored_boxes)
    )
    assert whole > 0 and jnp.isclose(half, whole / 2)


def test_a_pasted_template_keeps_its_aspect_ratio_in_its_box(tmp_path):
    write_file(tmp_path / "templates/wide.png", drawing.sign(17).resize((180, 60)))
    sampler = open_scenes(tmp_path, templates=str(tmp_path / "templates"))
    batch = sampler(0, np.arange(200))
    sizes = boxes.compute_sizes(batch["boxes"].reshape(-1, 4))
    assert (sizes[:, 0] > 2.3 * sizes[:, 1]).sum() > 20
    np.testing.assert_array_equal(sampler(0, np.arange(190, 200))["image"], batch["image"][190:])
