import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw_photo, draw_scene
from PIL import Image

import tsr_jax
from tsr_jax import boxes, images, runtime
from tsr_jax.inference import detector, pipeline, pyramid, selection


@pytest.mark.parametrize("seed", range(8))
def test_a_crop_equals_the_training_crop(seed):
    rng, image = np.random.default_rng(seed), draw_photo(seed).resize((130, 110))
    left, top = (rng.integers(0, 40, 2) * (seed > 1)).tolist()
    box = (left, top, left + int(rng.integers(8, 90)), top + int(rng.integers(8, 70)))
    edges = pipeline._add_margin(boxes.convert_to_edges([box]).astype("f4"), (110, 130, 3))
    patches = pyramid.Pyramid(np.asarray(image), 3).extract_patches(edges, 128)
    expected = images.resize_image(images.crop_sign(image, box), 48)
    errors = abs(np.asarray(pipeline._resample_crops(patches, 48))[0] - expected)
    assert errors.mean() < 0.4 and np.quantile(errors, 0.99) <= 2


@pytest.mark.parametrize("size", [70, 127, 128, 380, 700])
def test_a_crop_of_a_fine_pattern_has_no_aliasing(size):
    checkerboard = (np.indices((701, 701, 3))[:2].sum(axis=0) % 2 * 255).astype("u1")
    edges = np.array([[0, 0, size, size]], "f4")
    patches = pyramid.Pyramid(checkerboard, 4).extract_patches(edges, 128)
    assert abs(np.asarray(pipeline._resample_crops(patches, 48)) - 127.5)[0, 2:-2, 2:-2].max() < 25


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (30, 31), (32, 33)])
def test_a_level_is_the_mean_of_each_block(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    level = pyramid.Pyramid(pixels, 2).levels[1]
    expected = np.asarray(Image.fromarray(pixels).reduce(3), int)
    assert level.shape == expected.shape and level.dtype == np.uint8
    assert (abs(level - expected)[: shape[0] // 3, : shape[1] // 3] <= 1).all()


@pytest.mark.parametrize("seed", range(20))
def test_suppression_equals_greedy_nms(seed):
    rng = np.random.default_rng(seed)
    starts, mask = rng.uniform(0, 100, (40, 2)), rng.random(40) < 0.8
    edges = np.c_[starts, starts + rng.uniform(15, 40, (40, 2))]
    is_overlapping, expected = boxes.compute_iou(edges[:, None], edges[None]) > 0.35, []
    for index in np.flatnonzero(mask):
        if not is_overlapping[index, expected].any():
            expected.append(index)
    assert np.flatnonzero(selection.suppress_non_maxima(is_overlapping, mask)).tolist() == expected


@pytest.mark.parametrize("max_count", [2, 9])
def test_numpy_and_jax_select_the_same_rows(max_count):
    scores, mask = np.array([0, 5, -3, 5, 9], "f4"), np.array([1, 1, 1, 1, 0], bool)
    for convert in (np.asarray, jnp.asarray):
        table = convert(np.arange(5))
        rows, row_mask = selection.select_rows(table, convert(scores), convert(mask), max_count)
        assert np.asarray(rows)[np.asarray(row_mask)].tolist() == [1, 3, 0, 2][:max_count]


def test_inference_and_training_compute_the_same_cells():
    module = tsr_jax.load().detector.module
    photo = np.asarray(draw_photo(14).resize((96, 64)))
    pixels = np.stack([photo, photo // 20, np.full_like(photo, 255)])
    actual = jax.jit(lambda x: detector.compute_cells(module, x))(pixels)
    np.testing.assert_allclose(actual, jax.jit(lambda x: module(x))(pixels), rtol=1e-3, atol=2e-3)


def test_an_accelerator_batches_equal_frames_and_loses_no_sign(run, monkeypatch):
    scenes = [
        draw_scene((190, 60), {(10 + 60 * i, 10, 49 + 60 * i, 49): 14 for i in range(count)})
        for count in (1, 0, 3, 2, 1)
    ]
    sources = [*scenes, b"invalid", scenes[0].resize((180, 60))]
    model = tsr_jax.load(run)
    expected = [result for result, _ in model.scan(sources)]
    assert [len(scene.signs) for scene in expected[:5]] == [1, 0, 3, 2, 1]

    monkeypatch.setattr(runtime, "is_accelerator", lambda: True)
    for name, value in [("MIN_COMPILED_FRAME_COUNT", 0), ("MAX_BATCH_SIZE", 3)]:
        monkeypatch.setattr(pipeline, f"_{name}", value)
    monkeypatch.setattr(pipeline, "_BATCH_SIGN_COUNT", 2)
    run_batch, batches = model.pipeline._run_batch, []
    model.pipeline._run_batch = lambda batch: batches.append(len(batch[0])) or run_batch(batch)
    actual = [result for result, _ in model.scan(sources)]
    assert batches == [3, 3] and actual[5:] == expected[5:]
    for actual_scene, expected_scene in zip(actual[:5], expected, strict=False):
        for first, second in zip(actual_scene.signs, expected_scene.signs, strict=True):
            assert (first.box, first.class_id) == (second.box, second.class_id)
            assert first.confidence == pytest.approx(second.confidence, abs=1e-3)
