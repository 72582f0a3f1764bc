"""Detection metrics, under their names in metrics.json, and the errors behind them."""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tsr_jax import boxes, signs
from tsr_jax.boxes import Box
from tsr_jax.evaluation import average_precision
from tsr_jax.evaluation.average_precision import RECALL_THRESHOLDS, GroupedBox, Matching

ANY_SIGN = "any sign"
OFFICIAL_MEAN = "mean of the official categories"
_OFFICIAL_CATEGORIES = ("prohibitory", "danger", "mandatory")
_IOU_THRESHOLDS = (0.5, 0.6)  # The first is that of every metric other than AP.
_TARGET_RECALL = 0.96
_MIN_IGNORED_FRACTION = 0.5  # Of a detection's area inside an ignored box, as for COCO's crowds.


class TruthBox(NamedTuple):
    scene_index: int
    box: Box
    class_id: int  # The model's, or NO_CLASS.
    name: str  # Of its class.


class Detection(NamedTuple):
    scene_index: int
    box: Box
    class_id: int
    confidence: float
    objectness: float
    known: bool = True
    is_in_ignored_box: bool = False


class FalseNegative(NamedTuple):
    truth: TruthBox
    detection: Detection | None  # On the sign, but below the threshold or of no scored class.


@dataclasses.dataclass(frozen=True)
class ClassMapping:
    """How the classes of the data relate to the model's."""

    model_names: Mapping[int, str]  # By class id.
    data_ids: Collection[int]  # The model's classes that the data labels.
    is_agnostic: bool  # Whether the summary metrics ignore classes.

    def is_scored(self, detection: Detection) -> bool:
        """Whether `detection` claims a sign of a kind that the data would have labelled."""
        return self.is_agnostic or (detection.known and detection.class_id in self.data_ids)


class DetectionScores(NamedTuple):
    metrics: dict
    precisions: dict[str, np.ndarray]  # At IoU 0.5, for each category and for ANY_SIGN.
    false_negatives: list[FalseNegative]
    misclassified: list[tuple[TruthBox, Detection]]
    # Reported detections on no labelled sign, by descending objectness.
    false_positives: list[Detection]
    unscored: list[Detection]  # Unknown, or of a class that the data does not label.


def is_in_ignored_box(box: Box, ignored_boxes: Sequence[Box]) -> bool:
    edges = boxes.convert_to_edges(box)
    areas = boxes.compute_intersection_areas(boxes.convert_to_edges(ignored_boxes), edges)
    return bool((areas >= _MIN_IGNORED_FRACTION * boxes.compute_areas(edges)).any())


def score_detections(
    ground_truth: Sequence[TruthBox],
    detections: Sequence[Detection],
    mapping: ClassMapping,
    min_confidence: float,
) -> DetectionScores:
    """AP ranks all `detections`; the counts use those whose objectness reaches `min_confidence`."""
    categories = {}
    if not mapping.is_agnostic and signs.has_gtsrb_classes(tuple(mapping.model_names.values())):
        categories = {i: name for name, ids in signs.CATEGORIES.items() for i in ids}
    category_groups = {i: name for i, name in categories.items() if i in mapping.data_ids}
    class_groups = {class_id: str(class_id) for class_id in mapping.data_ids}
    by_category, by_class, by_location = {}, {}, {}
    for iou in _IOU_THRESHOLDS:
        by_category[iou] = _match_groups(ground_truth, detections, category_groups, iou)
        by_class[iou] = _match_groups(ground_truth, detections, class_groups, iou)
        by_location[iou] = _match_locations(ground_truth, detections, mapping, iou)
    average_precisions = {}
    for iou in _IOU_THRESHOLDS:
        category_ap = by_category[iou].average_precisions
        official_ap = [category_ap[name] for name in _OFFICIAL_CATEGORIES if name in category_ap]
        class_ap = [] if mapping.is_agnostic else by_class[iou].average_precisions.values()
        average_precisions[str(iou)] = category_ap | {
            OFFICIAL_MEAN: statistics.mean(official_ap) if official_ap else None,
            "mean of the classes": statistics.mean(class_ap) if class_ap else None,
            ANY_SIGN: by_location[iou].average_precisions.get(ANY_SIGN),
        }

    iou = _IOU_THRESHOLDS[0]
    # Matching is greedy by objectness, so a threshold leaves the pairs above it unchanged.
    matches = by_location[iou].detection_indices
    reported = {i for i, box in enumerate(detections) if box.objectness >= min_confidence}
    is_boxed = [matches.get(index) in reported for index in range(len(ground_truth))]
    false_negatives, misclassified = [], []
    for index, truth in enumerate(ground_truth):
        detection = detections[matches[index]] if index in matches else None
        if detection is None or not is_boxed[index]:
            false_negatives.append(FalseNegative(truth, detection))
        elif not mapping.is_scored(detection):
            if truth.class_id != signs.NO_CLASS:  # For a sign of no class, this is correct.
                false_negatives.append(FalseNegative(truth, detection))
        elif not mapping.is_agnostic and detection.class_id != truth.class_id:
            misclassified.append((truth, detection))
    unmatched = [detections[index] for index in sorted(reported - set(matches.values()))]
    unmatched = [box for box in unmatched if not box.is_in_ignored_box]
    unmatched.sort(key=lambda box: -box.objectness)
    false_positives = list(filter(mapping.is_scored, unmatched))
    unscored = [box for box in unmatched if not mapping.is_scored(box)]

    correct_count = len(ground_truth) - len(false_negatives) - len(misclassified)
    claimed_count = correct_count + len(misclassified) + len(false_positives)
    pooled = (
        by_location[iou]
        if mapping.is_agnostic
        else _match_pooled_classes(ground_truth, detections, mapping)
    )
    metrics = {
        "signs": len(ground_truth),
        "class_agnostic": mapping.is_agnostic,
        "average_precision": average_precisions,
        "accuracy": average_precisions["0.5"][get_headline_group(average_precisions)],
        "precision_at_96_recall": _get_precision_at_recall(pooled),
        "min_confidence": min_confidence,
        "boxed": statistics.fmean(is_boxed) if is_boxed else None,
        "boxed_count": sum(is_boxed),
        "precision": correct_count / claimed_count if claimed_count else None,
        "recall": correct_count / len(ground_truth) if ground_truth else None,
        "misses": len(false_negatives),
        "false_alarms": len(false_positives),
        "misnamed": None if mapping.is_agnostic else len(misclassified),
        "unscored_detections": len(unscored),
        "classes": _describe_classes(ground_truth, is_boxed, by_class[iou]),
    }
    precisions = by_category[iou].precisions | by_location[iou].precisions
    return DetectionScores(
        metrics, precisions, false_negatives, misclassified, false_positives, unscored
    )


def get_headline_group(average_precisions: dict) -> str:
    """The group whose AP at IoU 0.5 is the `accuracy` in metrics.json."""
    return ANY_SIGN if average_precisions["0.5"][OFFICIAL_MEAN] is None else OFFICIAL_MEAN


def _match_groups(
    ground_truth: Sequence[TruthBox],
    detections: Sequence[Detection],
    groups: Mapping[int, str],
    iou_threshold: float,
) -> Matching:
    """`groups` is by class id. Other classes are not scored."""
    return average_precision.match_detections(
        [GroupedBox(t.scene_index, t.box, groups.get(t.class_id)) for t in ground_truth],
        [
            GroupedBox(
                d.scene_index, d.box, groups.get(d.class_id), d.confidence, d.is_in_ignored_box
            )
            for d in detections
        ],
        iou_threshold,
    )


def _match_locations(
    ground_truth: Sequence[TruthBox],
    detections: Sequence[Detection],
    mapping: ClassMapping,
    iou_threshold: float,
) -> Matching:
    is_optional = [box.is_in_ignored_box or not mapping.is_scored(box) for box in detections]
    return average_precision.match_detections(
        [GroupedBox(truth.scene_index, truth.box, ANY_SIGN) for truth in ground_truth],
        [
            GroupedBox(box.scene_index, box.box, ANY_SIGN, box.objectness, optional)
            for box, optional in zip(detections, is_optional, strict=True)
        ],
        iou_threshold,
    )


def _match_pooled_classes(
    ground_truth: Sequence[TruthBox], detections: Sequence[Detection], mapping: ClassMapping
) -> Matching:
    """One ranking of the data's classes, in which a match needs the correct class."""
    # Each class of each scene becomes a scene of its own.
    indices: dict[tuple[int, int], int] = {}

    def get_index(box: TruthBox | Detection) -> int:
        return indices.setdefault((box.scene_index, box.class_id), len(indices))

    return _match_groups(
        [truth._replace(scene_index=get_index(truth)) for truth in ground_truth],
        [box._replace(scene_index=get_index(box)) for box in detections],
        dict.fromkeys(mapping.data_ids, ANY_SIGN),
        _IOU_THRESHOLDS[0],
    )


def _get_precision_at_recall(matching: Matching) -> float | None:
    """None if no threshold reaches _TARGET_RECALL."""
    curve = matching.precisions.get(ANY_SIGN, np.zeros_like(RECALL_THRESHOLDS))
    return float(curve[np.searchsorted(RECALL_THRESHOLDS, _TARGET_RECALL)]) or None


def _describe_classes(
    ground_truth: Sequence[TruthBox], is_boxed: Sequence[bool], by_class: Matching
) -> list[dict]:
    flags_by_class = collections.defaultdict(list)
    for truth, flag in zip(ground_truth, is_boxed, strict=True):
        flags_by_class[truth.class_id, truth.name].append(flag)
    class_ap = by_class.average_precisions
    return [
        {
            "class_id": None if class_id == signs.NO_CLASS else class_id,
            "name": name,
            "signs": len(flags),
            "boxed": statistics.fmean(flags),
            "boxed_count": sum(flags),
            "average_precision": class_ap.get(str(class_id)),
        }
        for (class_id, name), flags in sorted(flags_by_class.items())
    ]
