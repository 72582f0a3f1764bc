"""The report of tsr explore."""

from pathlib import Path

import numpy as np
from PIL import Image

from tsr_jax.evaluation.result_files import ResultWriter
from tsr_jax.reports import page, plots
from tsr_jax.reports.text import format_count, format_percent

FILE_NAMES = page.list_report_files("classes", "brightness")
DARK_THRESHOLD = 40

_MAX_DUPLICATE_GROUP_COUNT = 40


def write_report(
    statistics: dict,
    images: np.ndarray,
    class_icons: list[Image.Image | None],
    class_samples: list[np.ndarray],
    augmentation_previews: dict[str, np.ndarray],
    writer: ResultWriter,
) -> Path:
    classes, icons = statistics["classes"], page.resize_icons(class_icons)
    labels_by_size = np.argsort([row["train"] for row in classes], kind="stable")
    labels = np.sort(labels_by_size[: plots.MAX_CLASS_COUNT])
    figures = {"brightness": plots.plot_brightness_histograms(statistics["brightness"])}
    if classes:
        figures["classes"] = plots.plot_class_statistics(
            [classes[label] for label in labels], [icons[label] for label in labels]
        )
    groups = statistics["duplicates"][:_MAX_DUPLICATE_GROUP_COUNT]
    return page.write_page(
        writer,
        "exploration.html",
        plots=page.write_plots(writer, figures),
        statistics=statistics,
        classes=[row["name"] for row in classes],
        icons=icons,
        findings=list_findings(statistics),
        class_samples=class_samples,
        augmentation_previews=augmentation_previews,
        duplicates=[(images[group["rows"][:4]], group) for group in groups],
        max_class_count=plots.MAX_CLASS_COUNT,
    )


def list_findings(statistics: dict) -> list[str]:
    min_width, median_width, max_width = statistics["width"]
    min_height, _, max_height = statistics["height"]
    return [
        *_describe_duplicates(statistics),
        _describe_class_sizes(statistics["classes"]),
        f"Images are {min_width} to {max_width} pixels wide and {min_height} to {max_height} high. "
        f"The median width is {median_width}, and {format_percent(statistics['dark'])} are dark "
        f"(brightness below {DARK_THRESHOLD} of 255).",
    ]


def _describe_class_sizes(classes: list[dict]) -> str:
    if not classes:
        return "No image has a class: every label is -1."
    smallest = min(classes, key=lambda row: row["train"])
    largest = max(classes, key=lambda row: row["train"])
    if scarce_count := sum(row["scarce"] for row in classes):
        return (
            f"{format_count(scarce_count, 'class is', 'classes are')} under-represented: "
            f"“{smallest['name']}” has {format_count(smallest['train'], 'training image')}, "
            f"and “{largest['name']}” {largest['train']:,}."
        )
    lower_bound = f"{smallest['train']:,} to " if smallest["train"] < largest["train"] else ""
    return f"Each class has {lower_bound}{format_count(largest['train'], 'training image')}."


def _describe_duplicates(statistics: dict) -> list[str]:
    findings, groups = [], statistics["duplicates"]
    for leak in statistics["leaks"]:
        if leak["count"]:
            split, source = leak["split"], leak["source_split"].replace("train", "training")
            singular = f"{split} image is a copy of a {source} image"
            plural = f"{split} images are copies of {source} images"
            findings.append(f"{format_count(leak['count'], singular, plural)}.")
    if conflict_count := sum(len(group["labels"]) > 1 for group in groups):
        subject = format_count(conflict_count, "image has", "images have")
        findings.append(f"{subject} copies with different labels.")
    if repeat_count := sum(len(group["parts"]) - len(set(group["parts"])) for group in groups):
        subject = format_count(repeat_count, "image is", "images are")
        findings.append(f"{subject} identical or nearly identical to another in the same split.")
    findings = findings or ["No duplicate images were found."]
    for split, count in statistics["shared_tracks"].items():
        if count:
            findings.append(f"Training tracks also hold {format_count(count, f'{split} image')}.")
    return findings
