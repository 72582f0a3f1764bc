import csv
import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
from helpers import write_file
from scipy import stats

from tsr_jax import UserError, model_file, run_directory
from tsr_jax.cli import compare as compare_command
from tsr_jax.compare import compare
from tsr_jax.evaluate import evaluate
from tsr_jax.evaluation import significance


@pytest.fixture
def copy_run(run, tmp_path, monkeypatch):
    """Copies the run to the working directory, with another seed, learning rate and score."""
    monkeypatch.chdir(tmp_path)

    def copy(name, seed=0, rate=0.1, accuracy=0.5):
        path = shutil.copytree(run, tmp_path / name, ignore=shutil.ignore_patterns("eval-*"))
        record = run_directory.read_record(path)
        record["config"]["seed"], record["config"]["optimizer"]["rate"] = seed, rate
        record["result"]["validation_accuracy"] = accuracy
        run_directory.write_record(path, record)
        return path

    return copy


def perturb_weights(run_path):
    path, rng = run_path / run_directory.MODEL_FILE, np.random.default_rng(0)
    model = model_file.read_model(path)
    weights = {k: v * rng.uniform(0, 2, v.shape).astype(v.dtype) for k, v in model.weights.items()}
    model_file.write_model(path, dataclasses.replace(model, weights=weights))


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_seeds_are_pooled_in_every_format(copy_run, tmp_path, capsys):
    copy_run("a"), copy_run("b", seed=1, accuracy=0.7), copy_run("c", rate=0.2, accuracy=0.9)
    compare_command.main(["a", "b", "c"])
    output = capsys.readouterr().out
    rows = [re.split(r"\s{2,}", line) for line in output.splitlines()[:3]]
    assert [row[:3] + row[4:] for row in rows] == [
        ["runs", "validation %", "parameters", "optimizer.rate"],
        ["c", "90.00", "64,811", "0.2"],
        ["a, b", "60.00 ± 14.14", "64,811", "0.1"],
    ]
    assert "Validation: +30.00 points; a t-test needs two seeds" in output
    assert "3 runs have no test score" in output
    assert (
        r"0.1 & 2 & 60.00 $\pm$ 14.14 & 64,811 \\" in (tmp_path / "compare/table.tex").read_text()
    )
    pooled = read_csv("compare/summary.csv")[1]
    moments = [float(pooled[f"validation_accuracy_{name}"]) for name in ("mean", "std", "count")]
    assert moments == pytest.approx([0.6, 0.02**0.5, 2])
    assert [row["seed"] for row in read_csv("compare/runs.csv")] == ["0", "0", "1"]


@pytest.mark.parametrize(
    ("first", "second", "seeds", "expected"),
    [
        # Three standard errors apart, which two degrees of freedom cannot tell from chance.
        ((0.92, 0.94), (0.88, 0.90), (0, 1), "; not significant at 5% (Welch's t-test, 2 and 2"),
        ((0.92, 0.93, 0.94), (0.80, 0.85, 0.84), (0, 1, 2), "; significant at 5% (Welch's"),
        ((0.9, 0.9), (0.8, 0.8), (0, 1), "do not vary between seeds"),
        ((0.92, 0.93), (0.5, 0.51), (0, 0), "a seed is repeated"),
    ],
)
def test_welchs_test_decides_significance(copy_run, first, second, seeds, expected):
    paths = [
        copy_run(f"{rate}/{index}", seed, rate, accuracy)
        for rate, accuracies in [(0.2, second), (0.1, first)]
        for index, (seed, accuracy) in enumerate(zip(seeds, accuracies, strict=True))
    ]
    table, findings, _ = compare(paths)
    assert table[1][0].startswith("0.1/0, 0.1/1") and expected in findings[-1]
    if "Welch" in expected:
        assert f"p = {stats.ttest_ind(first, second, equal_var=False).pvalue:.3g})" in findings[-1]


def test_mcnemars_test_of_a_worked_example():
    first, second = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [9, 1, 50, 5], axis=1).astype(bool)
    assert significance.compute_mcnemar_p_value(first, second) == pytest.approx(2 * 11 / 1024)
    assert significance.compute_mcnemar_p_value(first, first) == 1


def test_test_scores_are_shown_and_validation_still_ranks(copy_run):
    good, bad = copy_run("good"), copy_run("bad", rate=0.2, accuracy=0.9)
    perturb_weights(bad)
    results = [evaluate(bad, report=False), evaluate(good, stress=True, report=False)]
    table, findings, _ = compare([good, bad])
    accuracies = [f"{100 * result.metrics['accuracy']:.2f}" for result in results]
    assert [row[:4] for row in table] == [
        ["runs", "validation %", "test %", "corrupted %"],
        ["bad", "90.00", accuracies[0], "-"],
        ["good", "50.00", accuracies[1], f"{100 * results[1].metrics['stress_mean']:.2f}"],
    ]
    first, second = (np.equal([p.name for p in r.predictions], r.labels) for r in results)
    counts = int((first & ~second).sum()), int((second & ~first).sum())
    assert (
        counts[0] < counts[1] and f"Test: {100 * np.mean(first * 1 - second):+.2f}" in findings[-1]
    )
    assert "only bad is correct on {} and only good on {};".format(*counts) in findings[-1]
    p_value = stats.binomtest(counts[0], sum(counts)).pvalue
    assert f"McNemar's test, p = {p_value:.3g}" in findings[-1]

    perturb_weights(good)  # Its evaluation is now that of another model.
    assert compare([good, bad])[0][2][:3] == ["good", "50.00", "-"]


def test_other_validation_images_are_not_tested(copy_run):
    paths = [copy_run("a"), copy_run("b", rate=0.2)]
    record = json.loads((paths[1] / "run.json").read_text())
    record["data"]["digests"]["validation"] = "0"
    write_file(paths[1] / "run.json", json.dumps(record))
    findings = " ".join(compare(paths)[1])
    assert "validation images differ" in findings and "points" not in findings


def test_a_comparison_replaces_only_one_of_the_same_runs(copy_run):
    first, second = copy_run("a"), copy_run("b", seed=1)
    inputs = [first, second], [first], [second, first]
    assert [str(compare(paths)[2].parent) for paths in inputs] == [
        "compare",
        "compare-2",
        "compare",
    ]
    with pytest.raises(UserError, match="result for another input"):
        compare([second], "compare")
    for paths in inputs[:2]:
        assert len(compare(paths, "sweep", origin="sweep")[0][1][0].split()) == len(paths)
