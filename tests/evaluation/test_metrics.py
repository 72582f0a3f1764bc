import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from tsr_jax.evaluation import error_analysis, metrics, saliency, statistics
from tsr_jax.evaluation.metrics import compute_classification_metrics, compute_wilson_interval


def test_metrics_of_a_worked_example():
    probabilities = np.eye(4)[[0, 0, 1, 1, 0]] * 0.9 + 0.025
    labels = np.array([0, 0, 0, 1, 2])
    result = compute_classification_metrics(probabilities, labels, None, tuple("abcd"))
    assert (result["accuracy"], result["count"], result["errors"]) == (0.6, 5, 2)
    expected = [(2 / 3, 2 / 3), (0.5, 1), (None, 0), (None, None)]
    assert [(row["precision"], row["recall"]) for row in result["classes"]] == expected
    assert result["macro"]["recall"] == pytest.approx(5 / 9)
    assert result["weighted"]["recall"] == pytest.approx(0.6)
    assert result["calibration_error"] == pytest.approx(0.325)
    assert result["confusion"][0] == [2, 1, 0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_class_metrics_equal_scikit_learns(seed):
    labels, predicted = np.random.default_rng(seed).integers(0, 7, (2, 3 + seed**2))
    result = compute_classification_metrics(np.eye(8)[predicted], labels, None, tuple("abcdefgh"))
    score = sklearn_metrics.precision_recall_fscore_support
    names = "precision", "recall", "f1"
    actual = np.array([[row[name] for row in result["classes"]] for name in names], float)
    expected = score(labels, predicted, labels=range(8), average=None, zero_division=np.nan)
    np.testing.assert_allclose(actual, expected[:3])
    for average in ("macro", "weighted"):
        expected = score(
            labels, predicted, labels=np.unique(labels), average=average, zero_division=0
        )
        assert [result[average][name] for name in names] == pytest.approx(expected[:3])


def test_the_interval_is_wilsons_and_a_track_counts_once():
    is_correct, expected = np.arange(100) < 90, (0.8256, 0.9448)
    assert compute_wilson_interval(is_correct, None) == pytest.approx(expected, abs=1e-4)
    frames, tracks = np.repeat(is_correct, 30), np.repeat(np.arange(100), 30)
    assert compute_wilson_interval(frames, tracks) == pytest.approx(expected, abs=1e-3)
    assert compute_wilson_interval(np.ones(3000, bool), tracks) == pytest.approx(
        (0.963, 1), abs=1e-3
    )


def test_top5_includes_the_fifth_class_and_not_the_sixth():
    probabilities, labels = np.tile(np.arange(7, 0, -1) / 28, (2, 1)), np.array([4, 5])
    assert (
        compute_classification_metrics(probabilities, labels, None, tuple("abcdefg"))["top5"] == 0.5
    )


def test_the_score_without_leaks():
    is_correct, is_leaked = np.array([True, True, True, False]), np.arange(4) < 2
    result = metrics.compute_leak_metrics(is_correct, np.arange(4), is_leaked)
    assert result["leaked_count"] == 2 and result["without_leaks"]["accuracy"] == 0.5
    all_leaked = metrics.compute_leak_metrics(is_correct, None, np.ones(4, bool))
    assert all_leaked["without_leaks"] == {"accuracy": None, "count": 0}
    assert metrics.compute_leak_metrics(is_correct, None, None)["leaked_count"] is None


@pytest.mark.parametrize("seed", range(10))
def test_bins_hold_every_image_once(seed):
    rng, count = np.random.default_rng(seed), 1 + 20 * seed
    values = rng.integers(0, 1 + seed**2, count) * (rng.random(count) < 0.6)
    is_error = rng.random(count) < 0.3
    bins = error_analysis.compute_binned_error_rates(values, is_error)
    assert sum(row["count"] for row in bins) == count and len(bins) <= 5
    assert sum(row["count"] * row["error_rate"] for row in bins) == pytest.approx(is_error.sum())


def test_confusions_and_weak_classes_are_ranked():
    labels = np.repeat([0, 1, 2, 3], [200, 200, 10, 20])
    predicted = labels.copy()
    predicted[[0, *range(400, 406)]] = [1, 3, 3, 3, 3, 3, 0]
    result = compute_classification_metrics(np.eye(4)[predicted], labels, None, tuple("abcd"))
    confusions = error_analysis.rank_confusions(np.array(result["confusion"]))
    assert confusions == [(2, 3, 5), (0, 1, 1), (2, 0, 1)]
    weak_classes = error_analysis.find_weak_classes(result, [900, 800, 30, 1000])
    actual = [(row["label"], row["scarce"], row["look_alikes"]) for row in weak_classes]
    assert actual == [(2, True, [3, 0]), (3, False, [2])]


def test_every_confusion_is_ranked_before_any_repeats():
    labels, predicted = np.array([0, 0, 1, 1, -1]), np.array([1, 1, 0, 1, 0])
    confidences = np.array([0.8, 0.9, 0.6, 1, 1])
    assert error_analysis.rank_errors(labels, predicted, confidences) == [1, 2, 0]


def test_saliency_is_high_only_where_the_logit_depends_on_the_image():
    images = np.zeros((1, 32, 32, 3), np.uint8)
    images[0, :4, 28:] = 255

    def predict_from_corner(images):
        return np.c_[images[:, :4, 28:].mean(axis=(1, 2, 3)), np.full(len(images), 99)]

    [saliency_map] = saliency.compute_occlusion_saliency(predict_from_corner, images)
    assert np.argwhere(saliency_map > 0.5).tolist() == [[0, 6]]


def test_duplicates_leaks_and_conflicts_are_distinguished():
    splits = {"train": np.arange(6), "test": np.arange(6, 8)}
    duplicate_ids, labels = np.array([1, 1, 2, 2, 3, 4, 3, 5]), np.array([0, 0, 0, 1, 1, 1, 1, 1])
    groups = statistics.describe_duplicates(duplicate_ids, labels, splits)
    expected = {"duplicate": [0, 1], "conflict": [2, 3], "leak": [4, 6]}
    assert {group["kind"]: group["rows"] for group in groups} == expected
