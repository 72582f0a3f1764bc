import random

import pytest

from tsr_jax import signs


@pytest.mark.parametrize(
    ("classes", "expected_ids"),
    [
        (("a", "b"), [0, 1]),
        (("1", "2", "10"), [1, 2, 10]),
        (("10", "20", "Parking"), [10, 20, 21]),
        (("a", "b", "1", "7"), [0, 1, 2, 7]),
    ],
)
def test_class_ids(classes, expected_ids):
    assert signs.get_class_ids(classes) == expected_ids


def test_appending_a_class_keeps_ids_distinct_and_unchanged():
    rng = random.Random(0)
    for _ in range(100):
        classes = rng.sample([*"abcdef", *map(str, range(8))], 8)
        class_ids = signs.get_class_ids(classes)
        assert len(set(class_ids)) == 8 and signs.get_class_ids(classes[:-1]) == class_ids[:-1]


def test_classes_match_by_name_before_id():
    classes, names = ("Arrêt", "b", "0"), ("ARRE\u0302T", "0", "1", "other")
    assert signs.match_classes(names, classes, signs.get_class_ids(classes)) == [
        0,
        2,
        1,
        signs.NO_CLASS,
    ]
    assert signs.match_classes(names, classes) == [0, 2, *[signs.NO_CLASS] * 2]


def test_only_gtsrb_classes_are_mirrored():
    mirror_map = signs.get_mirror_map((*signs.NAMES, "Parking"))
    assert [mirror_map[index] for index in (13, 14, 38, 39, 43)] == [13, -1, 39, 38, -1]
    assert set(signs.get_mirror_map(signs.NAMES[1:])) == {signs.NO_CLASS}
