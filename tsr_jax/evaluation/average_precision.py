"""Matches detections to ground-truth boxes, with faster-coco-eval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from tsr_jax import boxes

RECALL_THRESHOLDS = np.arange(1001) / 1000  # COCO's 101 are too coarse for an AP near 100%.


class GroupedBox(NamedTuple):
    """A ground-truth box or a detection. Boxes match only within one scene and one group."""

    scene_index: int
    box: boxes.Box
    group: str | None  # None: the box is not scored.
    score: float = 1.0
    is_optional: bool = False  # Such a detection may match, but is never a false positive.


class Matching(NamedTuple):
    # For each group with a ground-truth box: the best precision at each of RECALL_THRESHOLDS or
    # above, and 0 where the detections do not reach it.
    precisions: dict[str, np.ndarray]
    detection_indices: dict[int, int]  # By the index of each matched ground-truth box.

    @property
    def average_precisions(self) -> dict[str, float]:
        return {group: float(curve.mean()) for group, curve in self.precisions.items()}


def match_detections(
    ground_truth: Sequence[GroupedBox], detections: Sequence[GroupedBox], iou_threshold: float
) -> Matching:
    """Matches greedily, by descending score."""
    matching = _evaluate(ground_truth, detections, iou_threshold)
    matched = set(matching.detection_indices.values())
    remaining = [
        box._replace(group=None) if box.is_optional and index not in matched else box
        for index, box in enumerate(detections)
    ]
    if remaining == list(detections):
        return matching
    return _evaluate(ground_truth, remaining, iou_threshold)


def _evaluate(
    ground_truth: Sequence[GroupedBox], detections: Sequence[GroupedBox], iou_threshold: float
) -> Matching:
    names = dict.fromkeys(box.group for box in ground_truth if box.group is not None)
    category_ids = {name: index for index, name in enumerate(names)}
    if not category_ids:
        return Matching({}, {})
    scene_indices = sorted({box.scene_index for box in (*ground_truth, *detections)})

    def create_dataset(grouped_boxes: Sequence[GroupedBox]) -> COCO:
        edges = boxes.convert_to_edges([grouped.box for grouped in grouped_boxes])
        annotations = [
            {
                "id": index + 1,
                "image_id": grouped.scene_index,
                "category_id": category_ids[grouped.group],
                "bbox": rectangle,
                "area": rectangle[2] * rectangle[3],
                "score": grouped.score,
                "iscrowd": 0,
            }
            for index, (grouped, rectangle) in enumerate(
                zip(grouped_boxes, boxes.convert_to_coco(edges), strict=True)
            )
            if grouped.group in category_ids
        ]
        categories = [{"id": index, "name": name} for name, index in category_ids.items()]
        images = [{"id": index} for index in scene_indices]
        return COCO({"images": images, "annotations": annotations, "categories": categories})

    evaluator = COCOeval_faster(
        create_dataset(ground_truth),
        create_dataset(detections),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluator.params.iouThrs = np.array([iou_threshold])
    evaluator.params.recThrs = RECALL_THRESHOLDS
    evaluator.params.maxDets = [10_000]
    evaluator.params.areaRng = evaluator.params.areaRng[:1]  # All sizes together.
    evaluator.evaluate()
    evaluator.accumulate()
    precisions = evaluator.eval["precision"][0, :, :, 0, 0].clip(0)
    id_pairs = (map(int, key.split("_")) for key in evaluator.eval["matched"])
    return Matching(
        {name: precisions[:, index] for name, index in category_ids.items()},
        {truth_id - 1: detection_id - 1 for detection_id, truth_id in id_pairs},
    )
