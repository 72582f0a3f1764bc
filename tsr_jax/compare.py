"""From run directories to a table of their settings and scores, in text, CSV, LaTeX and HTML."""

import os
from collections.abc import Sequence
from pathlib import Path

from tsr_jax import files
from tsr_jax.errors import UserError
from tsr_jax.evaluation import result_files, run_results
from tsr_jax.reports import comparison_report


def compare(
    run_directories: Sequence[str | Path], out: str | Path | None = None, *, origin: str = ""
) -> tuple[list[list[str]], list[str], Path]:
    """Returns the table with its header, the findings, and the path of the report.

    The result replaces only one with the same `origin`, which by default is the set of runs.
    """
    paths = list(dict.fromkeys(Path(path).expanduser().resolve() for path in run_directories))
    if not paths:
        raise UserError("There are no runs to compare.")
    paths_digest = files.compute_hex_hash(b"\0".join(sorted(map(os.fsencode, paths))))
    origin = "compare " + (origin or f"the {len(paths)} runs with digest {paths_digest}")
    writer = result_files.create_writer(out, Path("compare"), origin, comparison_report.FILE_NAMES)
    return comparison_report.write_comparison(run_results.read_ranked_groups(paths), writer)
