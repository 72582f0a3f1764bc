"""Formats a table, whose first row is its header, for the terminal and for LaTeX."""

import re
from collections.abc import Sequence

Table = Sequence[Sequence[str]]

# Each is available in LaTeX's default font encoding, without a package.
_LATEX_ESCAPES = {character: rf"\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, these would be read as arguments of the preceding \\ or rule.
    "[": "{[}",
    "*": "{*}",
}


def format_text_table(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]


def format_latex_table(table: Table, alignment: str) -> str:
    """A booktabs `tabular`. `alignment` has an l or an r for each column."""
    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in table)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(c, c if c.isprintable() else " ") for c in text)
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.
