"""The tables and the report of tsr compare."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from tsr_jax.evaluation import significance
from tsr_jax.evaluation.result_files import ResultWriter
from tsr_jax.evaluation.run_results import SCORE_NAMES, RunGroup, RunResult
from tsr_jax.reports import page, plots, tables
from tsr_jax.reports.text import format_count

FILE_NAMES = ["runs.csv", "summary.csv", "table.tex", *page.list_report_files("curves")]

_MAX_LABEL_SETTING_COUNT = 4  # With more differing settings, a group is labeled by its runs.


def write_comparison(
    groups: Sequence[RunGroup], writer: ResultWriter
) -> tuple[list[list[str]], list[str], Path]:
    """`groups` are ranked. Returns the table with its header, the findings and the report."""
    all_keys = dict.fromkeys(key for group in groups for key in group.settings)
    keys = [key for key in all_keys if len({repr(g.settings.get(key)) for g in groups}) > 1]
    runs = {"runs": [", ".join(run.name for run in group.runs) for group in groups]}
    settings = {key: [str(group.settings.get(key, "-")) for group in groups] for key in keys}
    scores = {
        f"{title} %": [_format_mean(group.get_scores(name), 100, 2, group) for group in groups]
        for name, title in SCORE_NAMES.items()
        if name == "validation_accuracy" or any(group.get_scores(name) for group in groups)
    }
    sizes = {"parameters": [f"{group.runs[0].parameter_count:,}" for group in groups]}
    seconds = {"seconds": [_format_mean([r.seconds for r in g.runs], 1, 0, g) for g in groups]}
    table = _convert_to_rows(runs | scores | sizes | seconds | settings)

    label_columns, labels = runs, runs["runs"]
    if 0 < len(keys) <= _MAX_LABEL_SETTING_COUNT:
        label_columns = settings
        rows = _convert_to_rows(settings)[1:]
        labels = [", ".join(map("{}={}".format, keys, row, strict=True)) for row in rows]
    number_columns = {"seeds": [str(len(group.runs)) for group in groups]} | scores | sizes
    alignment = "l" * len(label_columns) + "r" * len(number_columns)
    latex = tables.format_latex_table(_convert_to_rows(label_columns | number_columns), alignment)
    findings = list_findings(groups, labels)

    writer.remove_previous_result()
    writer.write_file("table.tex", latex)
    _write_runs_csv(groups, keys, writer)
    _write_summary_csv(groups, keys, writer)
    curves = {
        f"{rank}. {label}": [run.training_rows for run in group.runs]
        for rank, (label, group) in enumerate(zip(labels, groups, strict=True), 1)
    }
    methods = "; ".join(dict.fromkeys(group.runs[0].data["validation"] for group in groups))
    report_path = page.write_page(
        writer,
        "comparison.html",
        plots=page.write_plots(writer, {"curves": plots.plot_training_curves(curves, methods)}),
        table=table,
        findings=findings,
        run_count=sum(len(group.runs) for group in groups),
    )
    return table, findings, report_path


def list_findings(groups: Sequence[RunGroup], labels: Sequence[str]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    findings = list(dict.fromkeys(f"{run.data['summary']}." for run in runs))
    findings += _describe_test_results(runs)
    if len({run.data["digests"]["validation"] for run in runs}) > 1:
        findings.append("The runs' validation images differ, so the ranking is not a fair one.")
    leader, comparisons = groups[0], []
    for group, label in zip(groups[1:], labels[1:], strict=True):
        sentences = [_compare_means(leader, group, split) for split in ("validation", "test")]
        sentences.append(_compare_predictions(leader.runs[0], group.runs[0]))
        if any(sentences):
            comparisons.append(
                " ".join([f"{labels[0]} against {label}.", *filter(None, sentences)])
            )
    if len(comparisons) > 1:
        comparisons.append("The p-values are not corrected for multiple comparisons.")
    if len(runs) == len(leader.runs) == 2:
        comparisons.append(_compare_predictions(*runs))
    return findings + list(filter(None, comparisons))


def _describe_test_results(runs: Sequence[RunResult]) -> list[str]:
    results = [run.test_metrics for run in runs if run.test_metrics]
    findings = []
    if missing := [run for run in runs if run.data["counts"]["test"] and not run.test_metrics]:
        findings.append(
            f"{format_count(len(missing), 'run has', 'runs have')} no test score. "
            "To add one, run tsr eval --model=RUN without --out."
        )
    if len({metrics["data_digest"] for metrics in results}) > 1:
        findings.append("The runs' test images differ, so their test scores are not comparable.")
    if max_count := max((metrics["leaked_count"] or 0 for metrics in results), default=0):
        findings.append(
            f"A test score includes up to {format_count(max_count, 'image')} that the model was "
            "trained on. runs.csv has the scores without them."
        )
    if unknown_count := sum(metrics["leaked_count"] is None for metrics in results):
        findings.append(f"Leaks are unknown for {format_count(unknown_count, 'test score')}.")
    return findings


def _compare_means(first: RunGroup, second: RunGroup, split: str) -> str:
    """Returns "" unless both groups have scores on the same images of `split`."""
    name = f"{split}_accuracy"
    samples = [group.get_scores(name) for group in (first, second)]
    runs = [run for run in first.runs + second.runs if run.scores[name] is not None]
    if not all(samples) or len({run.get_data_digest(split) for run in runs}) > 1:
        return ""
    difference = 100 * (statistics.mean(samples[0]) - statistics.mean(samples[1]))
    if min(map(len, samples)) < 2:
        verdict = "a t-test needs two seeds or more of each"
    elif any(len({run.seed for run in g.runs}) < len(g.runs) for g in (first, second)):
        verdict = "a t-test needs independent runs, and a seed is repeated"
    elif (p_value := significance.compute_welch_p_value(*samples)) is None:
        verdict = "a t-test is undefined, as the scores do not vary between seeds"
    else:
        test_name = f"Welch's t-test, {len(samples[0])} and {len(samples[1])} seeds"
        verdict = _describe_p_value(p_value, test_name)
    return f"{split.capitalize()}: {difference:+.2f} points; {verdict}."


def _compare_predictions(first: RunResult, second: RunResult) -> str:
    """Returns "" unless both runs have predictions for the same test images."""
    first_files, first_is_correct = first.test_outcomes
    second_files, second_is_correct = second.test_outcomes
    is_same_data = first.get_data_digest("test") == second.get_data_digest("test")
    if not (is_same_data and first_files and first_files == second_files):
        return ""
    p_value = significance.compute_mcnemar_p_value(first_is_correct, second_is_correct)
    return (
        f"Of {format_count(len(first_is_correct), 'test image')}, only {first.name} is correct on "
        f"{(first_is_correct & ~second_is_correct).sum():,} and only {second.name} on "
        f"{(second_is_correct & ~first_is_correct).sum():,}; "
        f"{_describe_p_value(p_value, "McNemar's test")}."
    )


def _describe_p_value(p_value: float, test_name: str) -> str:
    level = significance.SIGNIFICANCE_LEVEL
    verdict = "significant" if p_value < level else "not significant"
    return f"{verdict} at {level:.0%} ({test_name}, p = {p_value:.3g})"


def _format_mean(values: Sequence[float], scale: int, digits: int, group: RunGroup) -> str:
    mean, deviation = _compute_mean_and_deviation([scale * value for value in values])
    cell = " ± ".join(f"{value:.{digits}f}" for value in (mean, deviation) if value is not None)
    is_partial = 0 < len(values) < len(group.runs)
    return f"{cell} ({len(values)} of {len(group.runs)})" if is_partial else cell or "-"


def _compute_mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return statistics.mean(values) if values else None, deviation


def _convert_to_rows(columns: dict[str, list[str]]) -> list[list[str]]:
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _write_runs_csv(groups: Sequence[RunGroup], keys: list[str], writer: ResultWriter) -> None:
    validation_name, *test_names = SCORE_NAMES
    header = ["run", "seed", *keys, validation_name, "parameters", "seconds", "data", *test_names]
    rows = [
        [str(run.path), run.seed, *map(run.settings.get, keys), run.scores[validation_name]]
        + [run.parameter_count, run.seconds, run.data["summary"], *map(run.scores.get, test_names)]
        + [run.test_metrics.get("leaked_count")]
        + [(run.test_metrics.get("without_leaks") or {}).get("accuracy")]
        for group in groups
        for run in group.runs
    ]
    writer.write_csv("runs.csv", [*header, "leaked_count", "test_accuracy_without_leaks"], rows)


def _write_summary_csv(groups: Sequence[RunGroup], keys: list[str], writer: ResultWriter) -> None:
    columns = [f"{name}_{suffix}" for name in SCORE_NAMES for suffix in ("mean", "std", "count")]
    rows = []
    for group in groups:
        row = [", ".join(run.name for run in group.runs), *map(group.settings.get, keys)]
        for values in map(group.get_scores, SCORE_NAMES):
            row += [*_compute_mean_and_deviation(values), len(values)]
        rows.append([*row, group.runs[0].parameter_count])
    writer.write_csv("summary.csv", ["runs", *keys, *columns, "parameters"], rows)
