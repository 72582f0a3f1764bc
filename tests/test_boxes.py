import jax
import numpy as np
import pytest
from PIL import Image

from tsr_jax import boxes, images


def sample_boxes(seed, count=200):
    """Yields boxes with their image sizes. Many are one pixel wide or touch the border."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        size = tuple(np.exp(rng.uniform(0, 11, 2)).astype(int).tolist())
        yield tuple(np.sort(rng.integers(0, size, (2, 2)), axis=0).ravel().tolist()), size


def test_a_box_includes_its_last_pixel():
    edges = boxes.convert_to_edges((2, 3, 2, 12))
    assert boxes.compute_sizes(edges).tolist() == [1, 10]
    assert boxes.convert_to_box(edges + 0.3) == (2, 3, 2, 12)
    assert boxes.convert_to_edges([]).shape == (0, 4)


def test_each_format_on_a_worked_example():
    edges = boxes.convert_to_edges((0, 10, 49, 19))
    assert boxes.convert_to_yolo(edges, (100, 40)) == [0.25, 0.375, 0.5, 0.25]
    assert boxes.convert_to_coco(edges) == [0, 10, 50, 10]
    assert boxes.convert_to_voc(edges) == [1, 11, 50, 20]
    assert boxes.convert_from_polygon([0, 12, 50, 10, 30, 20]).tolist() == edges.tolist()
    assert boxes.convert_to_clipped_box(np.array([-3, 4.1, 120, 4.3]), (100, 40)) == (0, 4, 99, 4)


@pytest.mark.parametrize("seed", range(3))
def test_a_box_survives_a_round_trip_through_each_format(seed):
    for box, size in sample_boxes(seed):
        edges = boxes.convert_to_edges(box)
        for restored in (
            boxes.convert_from_yolo(np.round(boxes.convert_to_yolo(edges, size), 6), size),
            boxes.convert_from_coco(boxes.convert_to_coco(edges)),
            boxes.convert_from_voc(boxes.convert_to_voc(edges)),
            boxes.convert_from_polygon(edges[[2, 1, 0, 3, 0, 1]]),
        ):
            assert boxes.convert_to_clipped_box(restored, size) == box


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_follows_the_pixels_through_every_orientation(orientation, image_format):
    stored, exif = Image.new("L", (64, 40)), Image.Exif()
    stored.paste(255, (8, 0, 24, 8))
    exif[0x0112] = orientation
    content = images.encode_image(stored, image_format, exif=exif)
    upright, header = images.read(content), images.read_header(content)
    assert header == ((64, 40), orientation) and header.upright_size == upright.size
    edges = boxes.apply_orientation(np.array([8, 0, 24, 8]), *header)
    assert tuple(edges) == upright.point(lambda value: value // 128).getbbox()


@pytest.mark.parametrize("compute_overlap", [boxes.compute_iou, boxes.compute_containment])
def test_traced_arrays_give_the_same_overlap(compute_overlap):
    edges = boxes.convert_to_edges([(0, 0, 9, 9), (3, 0, 12, 9), (2, 2, 3, 3)]).astype("f4")
    pairs = edges[:, None], edges[None]
    np.testing.assert_allclose(jax.jit(compute_overlap)(*pairs), compute_overlap(*pairs), 1e-6)


def test_overlap_measures():
    edges = boxes.convert_to_edges([(0, 0, 9, 9), (3, 0, 12, 9), (2, 2, 3, 3), (10, 10, 19, 19)])
    np.testing.assert_allclose(boxes.compute_iou(edges, edges[0]), [1, 7 / 13, 0.04, 0])
    np.testing.assert_allclose(boxes.compute_containment(edges, edges[0]), [1, 0.7, 1, 0])
