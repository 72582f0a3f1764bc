"""Decides whether numbered classes are GTSRB's, which gives them its names and mirror pairs."""

import collections
import contextlib
import re
from collections.abc import Mapping

import numpy as np

from tsr_jax import images, signs
from tsr_jax.data.manifest import SourceManifest
from tsr_jax.errors import UserError

NAMES_BY_LABEL = {str(class_id): name for class_id, name in enumerate(signs.NAMES)}

_SPEED_LIMITS = ("20", "30", "50", "60", "70", "80", "80", "100", "120")  # Of classes 0 to 8.
_SAMPLE_SIZE = 6  # Images per class.
_IMAGE_SIZE = 16


def has_gtsrb_names(names: Mapping[str, str]) -> bool:
    """Whether `names` are GTSRB's in any wording: 43 that begin with its speed limits."""
    return names.keys() == NAMES_BY_LABEL.keys() and all(
        limit in re.findall(r"\d+", names[str(class_id)])
        for class_id, limit in enumerate(_SPEED_LIMITS)
    )


def has_gtsrb_images(source_manifest: SourceManifest) -> bool:
    """Whether the bluest classes of a manifest with the labels 0 to 42 are GTSRB's blue signs.

    Other data has the same layouts and may have 43 classes. By chance, 7 of the 8 bluest classes
    are the mandatory signs 33 to 40 in 2 of a million orders.
    """
    records_by_label = collections.defaultdict(list)
    for record in source_manifest.records:
        records_by_label[record.label].append(record)
    blueness = np.zeros(len(signs.NAMES))
    for class_id in range(len(signs.NAMES)):
        records = records_by_label[str(class_id)]
        samples = []
        for record in records[:: (len(records) - 1) // _SAMPLE_SIZE + 1]:
            with contextlib.suppress(UserError):  # Preparation reports unreadable images.
                samples.append(_compute_blueness(record.read()))
        blueness[class_id] = np.mean(samples or [0])
    blue_ids = signs.CATEGORIES["mandatory"]
    bluest_ids = np.argsort(blueness)[-len(blue_ids) :].tolist()
    return len(set(blue_ids) - set(bluest_ids)) <= 1


def _compute_blueness(encoded_image: bytes) -> float:
    """The log ratio of blue to red in the central region, which is independent of exposure."""
    pixels = images.load_resized(encoded_image, _IMAGE_SIZE)[4:-4, 4:-4] + 4.0
    return float(np.log(pixels[..., 2] / pixels[..., 0]).mean())
