import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from tsr_jax import boxes, signs
from tsr_jax.evaluation import average_precision, detection_metrics
from tsr_jax.evaluation.average_precision import GroupedBox, match_detections
from tsr_jax.evaluation.detection_metrics import ClassMapping, Detection, TruthBox, score_detections
from tsr_jax.reports import detection_report

BOX, OTHER_BOX = (0, 0, 9, 9), (50, 50, 59, 59)
MODEL_NAMES = dict(enumerate([*signs.NAMES, "Parking"]))
PARKING = 43
GTSDB = ClassMapping(MODEL_NAMES, range(43), is_agnostic=False)


def create_truth(*class_ids):
    """One sign at BOX in each scene."""
    return [
        TruthBox(index, BOX, c, MODEL_NAMES.get(c, "other")) for index, c in enumerate(class_ids)
    ]


def describe_scores(scores):
    scores.metrics["leaked_count"] = 0
    return " ".join(detection_report.list_findings(scores))


def test_average_precision_of_a_worked_example():
    ground_truth = [GroupedBox(0, BOX, "a"), GroupedBox(1, BOX, "a")]
    detections = [GroupedBox(0, OTHER_BOX, "a", 0.8), GroupedBox(1, BOX, "a", 0.9)]
    detections.append(GroupedBox(0, (3, 0, 12, 9), "a", 0.7))  # Its IoU is 7 / 13.
    loose, strict = (match_detections(ground_truth, detections, iou) for iou in (0.5, 0.6))
    assert (loose.detection_indices, strict.detection_indices) == ({1: 1, 0: 2}, {1: 1})
    assert loose.average_precisions["a"] == pytest.approx(5 / 6, abs=1e-3)
    assert strict.average_precisions["a"] == pytest.approx(1 / 2, abs=1e-3)
    assert match_detections(ground_truth, [], 0.5).average_precisions == {"a": 0}


def test_each_kind_of_error_is_counted_and_described():
    ground_truth = create_truth(1, 1, 1, 18, 35)
    detections = [Detection(0, BOX, 1, 0.9, 0.9), Detection(0, BOX, 1, 0.6, 0.6)]  # A duplicate.
    detections += [Detection(1, BOX, 2, 0.2, 0.8), Detection(2, BOX, 1, 0.3, 0.3)]
    scores = score_detections(ground_truth, detections, GTSDB, 0.5)
    assert [detection for _, detection in scores.false_negatives] == [detections[3], None, None]
    assert scores.false_positives == [detections[1]]
    assert scores.misclassified == [(ground_truth[1], detections[2])]
    assert [scores.metrics[key] for key in ("precision", "recall", "boxed")] == [1 / 3, 0.2, 0.4]
    assert [row["boxed"] for row in scores.metrics["classes"]] == [2 / 3, 0, 0]
    findings = describe_scores(scores)
    assert "boxes 2 of 5 labelled signs" in findings and "No threshold reaches 96%" in findings
    assert "misses 3, misclassifies 1, and has 1 false positive." in findings
    assert "categories are “danger” and “mandatory”, with an AP of 0.0%" in findings


def test_a_class_that_the_data_does_not_label_is_no_false_positive_but_leaves_a_miss():
    detections = [Detection(0, BOX, 1, 0.7, 0.7), Detection(0, OTHER_BOX, PARKING, 0.9, 0.9)]
    detections += [
        Detection(1, BOX, PARKING, 0.8, 0.8),
        Detection(1, OTHER_BOX, 1, 0.1, 0.9, False),
    ]
    scores = score_detections(create_truth(1, 1), detections, GTSDB, 0.5)
    expected = {"boxed": 1, "misses": 1, "misnamed": 0, "false_alarms": 0, "precision": 1}
    assert expected.items() <= scores.metrics.items()
    assert scores.metrics["accuracy"] == pytest.approx(0.5, abs=1e-3)
    assert scores.metrics["average_precision"]["0.5"]["any sign"] == 1
    findings = describe_scores(scores)
    assert "misses include 1 boxed sign" in findings and "2 other detections are not" in findings


def test_class_agnostic_scores_rank_by_objectness():
    detections = [Detection(0, BOX, 1, 0.1, 0.9, False), Detection(1, BOX, 2, 0.8, 0.8)]
    detections.append(Detection(1, OTHER_BOX, PARKING, 0.6, 0.6))
    mapping = ClassMapping(MODEL_NAMES, [14], is_agnostic=True)
    metrics = score_detections(create_truth(signs.NO_CLASS, 14), detections, mapping, 0.5).metrics
    expected = {"accuracy": 1, "recall": 1, "precision": 2 / 3, "precision_at_96_recall": 1}
    assert expected.items() <= metrics.items() and metrics["misnamed"] is None
    assert [row["average_precision"] for row in metrics["classes"]] == [None, 0]


def test_precision_at_96_percent_recall_needs_the_correct_class():
    ground_truth = create_truth(*[1, 18] * 25)
    detections = [Detection(i, BOX, t.class_id, 1 - i / 100, 1) for i, t in enumerate(ground_truth)]
    detections[0] = detections[0]._replace(class_id=2)
    # The 48th correct detection has a confidence of 0.52.
    detections += [Detection(3, OTHER_BOX, 1, confidence, 1) for confidence in (0.525, 0.515)]
    metrics = score_detections(ground_truth, detections, GTSDB, 0.5).metrics
    assert metrics["precision_at_96_recall"] == pytest.approx(48 / 50)


def test_no_signs_and_no_detections():
    scores = score_detections([], [], ClassMapping(MODEL_NAMES, [], is_agnostic=True), 0.5)
    assert [scores.metrics[key] for key in ("accuracy", "boxed", "precision")] == [None] * 3
    assert "96%" not in describe_scores(scores)


@pytest.mark.parametrize("seed", range(5))
def test_ignored_boxes_are_scored_like_coco_crowds(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 40, (70, 2))
    sampled = [
        tuple(row) for row in np.c_[corners, corners + rng.integers(15, 30, (70, 2))].tolist()
    ]
    truth, ignored, detected, scores = sampled[:10], sampled[10:12], sampled[12:], rng.random(58)

    def create_dataset(box_list, **columns):
        rectangles = boxes.convert_to_coco(boxes.convert_to_edges(box_list))
        annotations = [
            {"id": index + 1, "image_id": 0, "category_id": 0, "bbox": rectangle, "area": 1}
            | {key: column[index] for key, column in columns.items()}
            for index, rectangle in enumerate(rectangles)
        ]
        return COCO({"images": [{"id": 0}], "categories": [{"id": 0}], "annotations": annotations})

    reference = COCOeval_faster(
        create_dataset(truth + ignored, iscrowd=[0] * 10 + [1] * 2),
        create_dataset(detected, score=scores.tolist()),
        "bbox",
    )
    reference.params.recThrs = average_precision.RECALL_THRESHOLDS
    reference.evaluate()
    reference.accumulate()
    detections = [
        Detection(0, box, 1, score, score, True, detection_metrics.is_in_ignored_box(box, ignored))
        for box, score in zip(detected, scores.tolist(), strict=True)
    ]
    assert any(detection.is_in_ignored_box for detection in detections)
    result = score_detections([TruthBox(0, box, 1, "a") for box in truth], detections, GTSDB, 0.5)
    for curve in result.precisions.values():
        np.testing.assert_allclose(curve, reference.eval["precision"][0, :, 0, 0, -1])
    assert not any(box.is_in_ignored_box for box in result.false_positives)
