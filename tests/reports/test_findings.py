"""Checks each generated sentence against numbers that are computed from the raw arrays."""

import collections
import re

import numpy as np
import pytest
from sklearn.metrics import f1_score

from tsr_jax.evaluation import error_analysis, metrics, statistics
from tsr_jax.reports import evaluation_report, exploration_report, tables, text

CLASSES = tuple("abcdef")


def list_findings(labels, predicted, widths):
    result = metrics.compute_classification_metrics(np.eye(6)[predicted], labels, None, CLASSES)
    for label, row in enumerate(result["classes"]):
        row["training_images"] = 10 + label
    bins = error_analysis.compute_binned_error_rates(widths, labels != predicted)
    findings = evaluation_report.list_findings(
        result | {"leaked_count": 0, "error_rates": {"width": bins}}
    )
    return " ".join(findings)


@pytest.mark.parametrize("seed", range(40))
def test_classification_findings_agree_with_the_predictions(seed):
    rng, count = np.random.default_rng(seed), 6 + 5 * seed
    labels, widths = rng.integers(0, 5, count), rng.integers(10, 90, count)
    predicted = np.where(rng.random(count) < 8 / widths, rng.integers(0, 6, count), labels)
    predicted[0] = (labels[0] + 1) % 6
    findings, is_error = list_findings(labels, predicted, widths), labels != predicted

    present = np.unique(labels)
    f1 = f1_score(labels, predicted, labels=present, average=None)
    names, percent = re.search(r"weakest class(?: is|es are) (.*) F1 of (\S+)%", findings).groups()
    expected_names = [CLASSES[label] for label in present[np.isclose(f1, f1.min())]]
    assert re.findall("“(.)”", names) == expected_names[:3]
    assert float(percent) == pytest.approx(100 * f1.min(), abs=0.051)
    assert ("are not ranked" in findings) == bool(set(predicted) - set(labels))

    pairs = collections.Counter(zip(labels[is_error], predicted[is_error], strict=True))
    match = re.search(r"is “(.)” predicted as “(.)”: (\d+) of (\d+) error", findings)
    max_count = max(pairs.values())
    assert pairs[CLASSES.index(match[1]), CLASSES.index(match[2])] == int(match[3]) == max_count
    assert int(match[4]) == is_error.sum()
    assert ("The most frequent" in findings) == (list(pairs.values()).count(max_count) == 1)

    pattern = r"The (\d+) images with a width of (\d+)-(\d+) pixels .* of (\S+)%, against (\S+)%"
    if match := re.search(pattern, findings):
        bin_count, low, high, rate, other_rate = map(float, match.groups())
        in_bin = (widths >= low) & (widths <= high)
        assert bin_count == in_bin.sum()
        assert rate == pytest.approx(100 * is_error[in_bin].mean(), abs=0.0051)
        assert other_rate == pytest.approx(100 * is_error[~in_bin].mean(), abs=0.0051)


def test_a_rare_class_with_one_error_is_the_weakest():
    labels = np.repeat([0, 1, 2], [100, 100, 1])
    predicted = np.repeat([1, 0, 1, 0], [10, 90, 100, 1])
    findings = list_findings(labels, predicted, np.repeat([20, 60, 20], [10, 190, 1]))
    assert "weakest class is “c”, with an F1 of 0.0% from 12 training images." in findings


def test_a_bin_that_holds_every_error_is_compared_with_zero():
    labels, predicted = np.zeros(20, int), np.repeat([1, 0], [5, 15])
    findings = list_findings(labels, predicted, np.repeat([20, 60], 10))
    assert (
        "10 images with a width of 20 pixels have an error rate of 50.00%, against 0.00%"
        in findings
    )


def test_exploration_findings_agree_with_the_images():
    splits = {"train": np.arange(7), "validation": np.arange(0), "test": np.arange(7, 9)}
    labels, tracks = np.array([0, 0, 0, 0, 0, 0, 1, 0, 0]), np.array([1, 1, 1, 2, 2, 0, 3, 1, 0])
    duplicate_ids = np.array([1, 1, 1, 2, 3, 4, 4, 1, 5])
    properties = dict.fromkeys(["width", "height", "brightness"], np.full(9, 30))
    results = {
        "classes": statistics.describe_classes(("a", "b"), labels, tracks, splits, properties),
        "duplicates": statistics.describe_duplicates(duplicate_ids, labels, splits),
        "shared_tracks": statistics.count_shared_track_images(tracks, splits),
        "leaks": [{"split": "test", "source_split": "train", "count": 1}],
    }
    sizes = {"width": [20, 30, 40], "height": [21, 31, 41], "dark": 1e-4}
    assert exploration_report.list_findings(results | sizes) == [
        "1 test image is a copy of a training image.",
        "1 image has copies with different labels.",
        "3 images are identical or nearly identical to another in the same split.",
        "Training tracks also hold 1 test image.",
        "1 class is under-represented: “b” has 1 training image, and “a” 6.",
        "Images are 20 to 40 pixels wide and 21 to 41 high. The median width is 30, and <0.1% are "
        "dark (brightness below 40 of 255).",
    ]


def test_only_an_exact_fraction_is_printed_as_0_or_100_percent():
    actual = [text.format_percent(fraction) for fraction in (0, 1e-5, 0.99999, 1, None)]
    assert actual == ["0.0%", "<0.1%", "99.9%", "100.0%", "–"]


def test_latex_special_characters_are_escaped():
    latex = tables.format_latex_table([["a_b", "%"], ["[1]\\input{x}\n--&#$^~<", "1 ± 2"]], "lr")
    assert latex.splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b & \% \\",
        r"\midrule",
        r"{[}1]\textbackslash{}input\{x\} -{}-\&\#\$\textasciicircum{}\textasciitilde{}\textless{}"
        r" & 1 $\pm$ 2 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
