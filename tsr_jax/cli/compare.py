"""Ranks runs, pools those that differ only in seed, and tests the differences for significance.

tsr compare [--out=DIR] RUN...

Writes report.html, runs.csv, summary.csv and table.tex.
"""

from absl import flags

from tsr_jax.cli import command
from tsr_jax.reports import tables


def main(arguments: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("out", None, "The output directory. Default: compare.", values)
    run_directories = command.parse_flags(values, arguments, __doc__, operands="run directory")

    from tsr_jax.compare import compare

    table, findings, report_path = compare(run_directories, values.out)
    lines = [*tables.format_text_table(table), *findings, f"Report: {report_path}"]
    print(*map(command.escape_control_characters, lines), sep="\n")
