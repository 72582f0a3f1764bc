"""Fingerprints, and the search for copies."""

import hashlib

import numpy as np
import pytest
from helpers import create_data_config, draw_photo, draw_scene, write_file
from PIL import Image
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from tsr_jax import images
from tsr_jax.data import cache, drawing, leaks


def compute_fingerprints(photos, image_format="PNG", **options):
    contents = (images.encode_image(photo, image_format, **options) for photo in photos)
    return leaks.compute_file_fingerprints(contents)


@pytest.fixture(scope="module")
def photos():
    return [draw_photo(label, seed) for label in (1, 2, 14, 38) for seed in range(25)]


@pytest.mark.parametrize(
    ("size", "image_format", "options"),
    [((200, 150), "PNG", {}), ((32, 32), "PNG", {}), ((96, 96), "JPEG", {"quality": 60})],
)
def test_resized_and_recompressed_copies_are_leaks(photos, size, image_format, options):
    copies = compute_fingerprints([p.resize(size) for p in photos], image_format, **options)
    is_leaked = leaks.find_leaks(copies, compute_fingerprints(photos[::2]))
    assert is_leaked.tolist() == [True, False] * 50


def test_drawings_of_different_classes_and_flat_colors_are_distinct():
    distinct = [images.read(drawing.sign(label)) for label in range(43)]
    distinct += [Image.new("RGB", (40, 40), c) for c in ("red", "blue", "#4c4c4c", "black")]
    assert len(set(leaks.find_duplicate_groups(compute_fingerprints(distinct)))) == 47


def test_stored_fingerprints_stay_valid():
    thumbnails = (np.arange(3 * 768) ** 2 % 251).astype(np.uint8).reshape(3, 16, 16, 3)
    digest = hashlib.sha256(leaks.compute_fingerprints(thumbnails).tobytes()).hexdigest()
    assert digest[:16] == "47034766b8e5c542"


def test_fingerprints_do_not_depend_on_the_first_image_size(tmp_path):
    contents = [
        images.encode_image(draw_scene((size + 3, size), {(9, 9, 99, 99): 14}), "JPEG")
        for size in (127, 255, 256, 383, 384, 600, 1100, 1600)
    ]
    for image_size in (16, 48, 300):
        for index, content in enumerate(contents):
            write_file(tmp_path / f"{image_size}/stop/{index}.jpg", content)
        dataset = cache.open_dataset(create_data_config(tmp_path / str(image_size)), image_size)
        assert (dataset.fingerprints == leaks.compute_file_fingerprints(contents)).all()


@pytest.mark.parametrize("seed", range(10))
def test_the_search_agrees_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    fingerprints = np.full((600, 64), 100, np.uint8)
    fingerprints[:, 2:6] += rng.integers(0, 20 + 10 * seed, (600, 4), np.uint8)
    fingerprints[:100] = fingerprints[0] + rng.integers(0, 2, (100, 64), np.uint8)
    fingerprints[100:110] = fingerprints[110]
    points = fingerprints * leaks._WEIGHTS
    is_match = cdist(points, points) < leaks._MAX_DISTANCE
    _, expected = csgraph.connected_components(is_match)
    groups = leaks.find_duplicate_groups(fingerprints)
    assert ((groups[:, None] == groups) == (expected[:, None] == expected)).all()
    is_leaked = leaks.find_leaks(fingerprints[:300], fingerprints[300:])
    assert (is_leaked == is_match[:300, 300:].any(axis=1)).all()


def test_empty_inputs(photos):
    empty, single = compute_fingerprints([]), compute_fingerprints(photos[:1])
    assert leaks.find_leaks(single, empty).tolist() == [False]
    assert leaks.find_leaks(empty, single).tolist() == []
    assert leaks.find_duplicate_groups(empty).tolist() == []
    assert leaks.find_duplicate_groups(single).tolist() == [0]
