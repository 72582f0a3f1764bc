"""The plots of all reports, in one style.

Margins are set in inches, since a layout engine measures every label twice more than drawing does.
"""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from PIL import Image

from tsr_jax.evaluation.robustness import CORRUPTIONS
from tsr_jax.reports import text

BLUE, ORANGE, RED, GRAY, LIGHT_GRAY = "#2563a8", "#e08a1e", "#b3261e", "#8a94a0", "#e9ecef"
MAX_CLASS_COUNT = 50  # More are illegible in one plot.
_FIGURE_WIDTH = 10.5
_SPLIT_COLORS = {"train": BLUE, "validation": ORANGE, "test": GRAY}
_ERROR_COLORS = LinearSegmentedColormap.from_list("errors", ["#fde3cf", "#e8703a", "#7f1410"])
_PROPERTY_TITLES = {
    "brightness": "Brightness (0-255)",
    "glare": "Glare (% of pixels)",
    "sharpness": "Sharpness (low is blurred)",
    "width": "Width (pixels)",
    "training_images": "Training images in the class",
}


def plot_confusion_matrix(
    confusion: np.ndarray, classes: Sequence[str], icons: Sequence[Image.Image]
) -> Figure:
    """Only errors are colored, on a log scale, since the diagonal would saturate any scale."""
    errors = np.where(np.eye(len(confusion), dtype=bool), 0, confusion)
    labels = np.sort(np.argsort(-errors.sum(0) - errors.sum(1), kind="stable")[:MAX_CLASS_COUNT])
    errors, count = errors[np.ix_(labels, labels)], len(labels)
    names = [_format_label(classes[label]) for label in labels]

    cell_size = 0.19 if count > 20 else 0.34
    margin, matrix_size = 0.75 + 0.065 * max(map(len, names)), cell_size * count
    figure_size = margin + matrix_size + 0.2
    figure = Figure((figure_size, figure_size))

    def add_axes(*rectangle_inches: float) -> Axes:
        axes = figure.add_axes(tuple(np.divide(rectangle_inches, figure_size)))
        axes.set_axis_off()
        return axes

    axes, max_count = add_axes(margin, margin, matrix_size, matrix_size), max(2, errors.max())
    colors = _ERROR_COLORS(LogNorm(1, max_count)(np.maximum(errors, 1)))
    colors[errors == 0] = 1
    colors[np.diag_indices(count)] = 0.89, 0.89, 0.89, 1
    axes.pcolormesh(colors, edgecolors=LIGHT_GRAY, linewidth=0.5)
    axes.invert_yaxis()
    for y, x in np.argwhere(errors):
        color = "white" if errors[y, x] > max_count**0.6 else "black"
        axes.text(x + 0.5, y + 0.5, errors[y, x], ha="center", va="center", size=6.5, color=color)

    icon_arrays, icon_start = [np.asarray(icons[i]) for i in labels], margin - cell_size - 0.03
    add_axes(icon_start, margin, cell_size, matrix_size).imshow(np.vstack(icon_arrays))
    add_axes(margin, icon_start, matrix_size, cell_size).imshow(np.hstack(icon_arrays))
    for index, name in enumerate(names):
        axes.text(-1.5, index + 0.5, name, ha="right", va="center", size=8)
        axes.text(index + 0.5, count + 1.5, name, ha="center", va="top", size=8, rotation=90)
    center = (margin + matrix_size / 2) / figure_size
    figure.text(0.01, center, "Label", rotation=90, va="center", weight="bold")
    figure.text(center, 0.01, "Prediction", ha="center", weight="bold")
    return figure


def plot_error_rates(error_rates: dict[str, list[dict]]) -> Figure:
    figure, panels = _create_panels(len(error_rates), 2.9, bottom=0.75)
    max_rate = max(row["error_rate"] for bins in error_rates.values() for row in bins)
    for axes, (name, bins) in zip(panels, error_rates.items(), strict=True):
        rates, positions = [row["error_rate"] for row in bins], range(len(bins))
        axes.bar(positions, rates, color=[RED if rate == max(rates) else GRAY for rate in rates])
        ranges = [text.format_range(row["low"], row["high"]) for row in bins]
        axes.set_xticks(positions, ranges, rotation=45, ha="right", rotation_mode="anchor")
        _set_title(axes, _PROPERTY_TITLES[name])
    _share_percent_axis(panels, "Error rate", 1.05 * max_rate)
    return figure


def plot_corruption_accuracy(accuracies: dict[str, list[float]]) -> Figure:
    column_count = 4
    figure, panels = _create_panels(len(accuracies), 6.6, column_count=column_count)
    for axes, (name, values) in zip(panels, accuracies.items(), strict=True):
        ticks = ["clean", *(f"{parameter:g}" for parameter in CORRUPTIONS[name].parameters)]
        axes.plot(ticks, values, "o-", color=BLUE, clip_on=False)
        axes.set_xlabel(CORRUPTIONS[name].parameter_name, size=8.5)
        _set_title(axes, name.replace("_", " ").capitalize().replace("Jpeg", "JPEG"))
    for start in range(0, len(panels), column_count):
        _share_percent_axis(panels[start : start + column_count], "Accuracy", 1)
    return figure


def plot_adversarial_accuracy(attack: dict) -> Figure:
    figure, [axes] = _create_panels(1, 2.8)
    for name, color in [("fgsm", BLUE), ("pgd", RED)]:
        style: dict = {"color": color, "label": name.upper(), "clip_on": False}
        axes.plot(attack["epsilons"], attack[name], "o-", **style)
    axes.set(xlabel="L-infinity budget, of 255", xticks=attack["epsilons"])
    axes.legend(frameon=False)
    _share_percent_axis([axes], "Accuracy", 1)
    return figure


def plot_training_curves(groups: dict[str, list[list[dict]]], validation_method: str) -> Figure:
    """Each name in `groups` has one or more runs, and each run the rows of its metrics.csv."""
    legend_height = 0.2 * len(groups) + 0.1 if len(groups) > 1 else 0
    figure, (loss, accuracy) = _create_panels(
        2, 3.3 + legend_height, left=0.8, bottom=0.55 + legend_height, top=0.5, spacing=0.17
    )
    handles = []
    for index, runs in enumerate(groups.values()):
        style: dict = {"c": f"C{index % 10}", "ls": ("-", "--", ":")[index // 10 % 3], "lw": 1.2}
        for rows in runs:
            [line] = loss.plot(*_extract_series(rows, "loss"), **style)
            accuracy.plot(*_extract_series(rows, "validation_accuracy"), marker="o", ms=3, **style)
        handles.append(line)
    loss.set(xlabel="Epoch")
    if all(np.greater(line.get_ydata(), 0).all() for line in loss.lines):
        loss.set_yscale("log")
        # The default labels need mathtext, whose parser is slow to load.
        loss.yaxis.set_major_formatter("{x:g}")
        loss.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(loss.get_ylim())) < 1.3 else "")
    accuracy.set(xlabel="Epoch", xlim=loss.get_xlim())
    accuracy.yaxis.set_major_formatter(_format_percent_tick)
    _set_title(loss, "Training loss")
    _set_title(accuracy, textwrap.fill(f"Validation accuracy ({validation_method})", 60))
    if legend_height:
        names = [_format_label(name, 140) for name in groups]
        figure.legend(handles, names, loc="lower center", frameon=False, fontsize=8.5)
    return figure


def plot_class_statistics(classes: list[dict], icons: Sequence[Image.Image]) -> Figure:
    """For each class: its images in each split, and the percentiles of its widths and heights."""
    names, row_height = [_format_label(row["name"]) for row in classes], 0.21
    figure, (counts, *size_panels) = _create_panels(
        3, 1.1 + row_height * len(names), left=0.5 + 0.068 * max(map(len, names)), bottom=0.8
    )
    positions, totals = np.arange(len(classes)), np.zeros(len(classes))
    for split, color in _SPLIT_COLORS.items():
        sizes = [row[split] for row in classes]
        counts.barh(positions, sizes, left=totals, color=color, label=split)
        totals += sizes
    if scarce := [index for index, row in enumerate(classes) if row["scarce"]]:
        marker_x = totals[scarce] + totals.max() / 25
        counts.plot(marker_x, scarce, "<", color=RED, ms=5, label="under-represented")
    _set_title(counts, "Images")
    figure.legend(loc="lower center", ncols=4, frameon=False)
    counts.set_ylim(len(names) - 0.5, -0.5)
    counts.set_yticks(positions, names)
    counts.tick_params(axis="y", length=0, pad=72 * row_height + 6)
    icon_axes = counts.inset_axes((-0.51, 0, 0.5, 1), anchor="E")
    icon_axes.imshow(np.vstack([np.asarray(icon) for icon in icons]))
    icon_axes.set_axis_off()
    for axes, name in zip(size_panels, ("width", "height"), strict=True):
        low, median, high = np.array([row[name] for row in classes], float).T
        axes.hlines(positions, low, high, GRAY)
        axes.plot(median, positions, "o", color=BLUE, ms=4)
        axes.set(ylim=counts.get_ylim(), yticks=[], xlim=(0, None))
        _set_title(axes, f"{name.title()} in pixels: median, 5% to 95%")
    return figure


def plot_brightness_histograms(histograms: dict[str, list[int]]) -> Figure:
    figure, [axes] = _create_panels(1, 2.6)
    for split, counts in histograms.items():
        if sum(counts):
            fractions, edges = np.divide(counts, sum(counts)), np.linspace(0, 256, len(counts) + 1)
            axes.stairs(fractions, edges, color=_SPLIT_COLORS[split], label=split, lw=1.6)
    axes.set(xlabel=_PROPERTY_TITLES["brightness"], xlim=(0, 256))
    axes.legend(frameon=False)
    _share_percent_axis([axes], "Fraction of images", axes.get_ylim()[1])
    return figure


def plot_precision_recall(recalls: np.ndarray, precisions: dict[str, np.ndarray]) -> Figure:
    figure, panels = _create_panels(len(precisions), 2.5)
    # Good detectors differ only at high recall, so the axis starts just before precision drops.
    first_drop = min(recalls[np.argmax(np.r_[p[:-1], 0] < 0.98)] for p in precisions.values())
    for axes, (name, curve) in zip(panels, precisions.items(), strict=True):
        axes.plot(recalls, curve, color=BLUE)
        axes.set(xlabel="Recall", xlim=(max(0, first_drop - 0.1), 1.005))
        axes.xaxis.set_major_formatter(_format_percent_tick)
        _set_title(axes, name.capitalize())
    _share_percent_axis(panels, "Precision", 1.03)
    return figure


def _create_panels(
    count: int,
    height: float,
    *,
    column_count: int | None = None,
    left: float = 0.8,
    bottom: float = 0.55,
    top: float = 0.3,
    spacing: float = 0.12,
) -> tuple[Figure, list[Axes]]:
    """`height` and the margins are in inches, and `spacing` is in panel widths."""
    figure, column_count = Figure((_FIGURE_WIDTH, height)), column_count or count
    grid = figure.add_gridspec(math.ceil(count / column_count), column_count)
    grid.update(left=left / _FIGURE_WIDTH, right=0.98, wspace=spacing)
    grid.update(bottom=bottom / height, top=1 - top / height, hspace=0.6)
    panels = [figure.add_subplot(grid[index]) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize=8.5)
        axes.set_axisbelow(True)
    return figure, panels


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, size=9.5, y=1)  # Without `y`, matplotlib measures every tick label.


def _share_percent_axis(panels: Sequence[Axes], label: str, maximum: float) -> None:
    for axes in panels:
        axes.set_ylim(0, maximum)
        axes.grid(axis="y", color=LIGHT_GRAY)
        axes.tick_params(labelleft=axes is panels[0])
    panels[0].set_ylabel(label)
    panels[0].yaxis.set_major_formatter(_format_percent_tick)


def _format_percent_tick(fraction: float, position: float) -> str:
    return f"{100 * fraction:g}%"


def _format_label(name: str, max_length: int = 32) -> str:
    """A user's text on one line, truncated, and escaped so that it is not parsed as mathtext."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return (name if len(name) <= max_length else name[: max_length - 1] + "…").replace("$", r"\$")


def _extract_series(rows: list[dict], column: str) -> np.ndarray:
    """The epochs and values of the rows that have a value in `column`."""
    points = [(row["epoch"], row[column]) for row in rows if row.get(column)]
    return np.array(points, float).reshape(-1, 2).T
