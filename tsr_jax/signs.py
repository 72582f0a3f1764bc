"""The German signs, whose first 43 are GTSRB's, and how any classes are identified and matched."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tsr_jax.files import normalize_name


class CatalogueEntry(NamedTuple):
    code: str  # The official number, such as "274-40".
    name: str
    mirror: str  # The code of the sign that its mirror image shows, or empty.


with Path(__file__).with_name("catalogue.csv").open(encoding="utf-8", newline="") as _file:
    CATALOGUE = tuple(CatalogueEntry(**row) for row in csv.DictReader(_file))
NAMES = tuple(entry.name for entry in CATALOGUE[:43])

# The grouping of the German Traffic Sign Detection Benchmark.
CATEGORIES = {
    "prohibitory": (0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 15, 16),
    "danger": (11, *range(18, 32)),
    "mandatory": tuple(range(33, 41)),
    "other": (6, 12, 13, 14, 17, 32, 41, 42),
}

NO_CLASS = -1

# Mirrored, these are not a sign in any country. Others, such as road works, are valid elsewhere.
TEXT_CLASS_IDS = (0, 1, 2, 3, 4, 8, 14)


def has_gtsrb_classes(classes: Sequence[str]) -> bool:
    """Whether `classes` begins with GTSRB's 43, so that its categories and mirror map apply."""
    return tuple(classes[: len(NAMES)]) == NAMES


def get_class_codes(classes: Sequence[str]) -> list[str | None]:
    """Only beside GTSRB's classes does a name such as "Parking" mean the German sign."""
    codes = {entry.name: entry.code for entry in CATALOGUE} if has_gtsrb_classes(classes) else {}
    return [codes.get(name) for name in classes]


def get_mirror_map(classes: Sequence[str]) -> list[int]:
    """Each class's index after a horizontal flip, or NO_CLASS if it must not be flipped."""
    codes = get_class_codes(classes)
    indices = {code: index for index, code in enumerate(codes)}
    mirrored = {entry.code: indices.get(entry.mirror, NO_CLASS) for entry in CATALOGUE}
    return [mirrored[code] if code else NO_CLASS for code in codes]


def get_class_ids(classes: Sequence[str]) -> list[int]:
    """The `class_id` of each class: its name if that is an unused number, else the next number.

    Appending classes never changes the ids of the earlier ones.
    """
    class_ids: dict[int, None] = {}
    next_id = 0
    for name in classes:
        class_id = int(name) if name.isdecimal() and int(name) not in class_ids else next_id
        class_ids[class_id] = None
        next_id = max(next_id, class_id + 1)
    return list(class_ids)


def match_classes(
    names: Sequence[str], classes: Sequence[str], class_ids: Sequence[int] = ()
) -> list[int]:
    """For each of `names`, the index of the same class in `classes`, or NO_CLASS.

    Case and Unicode normalization are ignored. A number that is not a class's name matches the
    class that has it in `class_ids`.
    """
    indices = {str(class_id): index for index, class_id in enumerate(class_ids)}
    indices |= {normalize_name(name): index for index, name in enumerate(classes)}
    return [indices.get(normalize_name(name), NO_CLASS) for name in names]
