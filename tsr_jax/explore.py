"""From a data set to data.json, classes.csv and report.html."""

from pathlib import Path

import numpy as np

from tsr_jax import config, signs
from tsr_jax.data import cache, class_icons, leaks, sources, splits
from tsr_jax.data.dataset import Dataset
from tsr_jax.data.rendered_dataset import open_rendered_dataset
from tsr_jax.evaluation import error_analysis, result_files, statistics
from tsr_jax.reports import exploration_report, page
from tsr_jax.training import augmentation

_IMAGE_SIZE = 48
_SAMPLES_PER_CLASS = 8
_PREVIEWS_PER_AUGMENTATION = 10
_LEAK_SPLIT_PAIRS = (("test", "train"), ("validation", "train"), ("test", "validation"))
_CSV_COLUMNS = ("name", "train", "validation", "test", "tracks", "scarce", "brightness")


def explore(source: str, out: str | Path | None = None) -> tuple[list[str], Path]:
    """Returns the findings, and the path of the report."""
    data_config = config.base().data
    data_config.source = sources.resolve_source(source)
    writer = result_files.create_writer(
        out,
        Path(f"explore-{sources.get_source_slug(source)}"),
        f"explore {data_config.source}",
        ["data.json", "classes.csv", *exploration_report.FILE_NAMES],
    )
    dataset = cache.open_dataset(data_config, _IMAGE_SIZE)
    split = splits.split_dataset(dataset, data_config)
    images = dataset.load_images(_IMAGE_SIZE)
    properties = {name: dataset.image_info[name] for name in ("width", "height")}
    properties["brightness"] = error_analysis.measure_image_properties(images)["brightness"]

    results = _compute_statistics(dataset, split, properties)
    writer.remove_previous_result()
    writer.write_json("data.json", results)
    rows = [[row[column] for column in _CSV_COLUMNS] for row in results["classes"]]
    writer.write_csv("classes.csv", _CSV_COLUMNS, rows)

    indices = np.concatenate([split.train, split.validation, split.test])
    labels = dataset.labels[indices]
    report_path = exploration_report.write_report(
        results,
        images,
        class_icons.get_class_icons(dataset, _IMAGE_SIZE, dataset.classes),
        [_stack_samples(images, indices[labels == label]) for label in range(len(dataset.classes))],
        _preview_augmentations(dataset, indices, properties),
        writer,
    )
    return exploration_report.list_findings(results), report_path


def explore_templates(source: str, out: str | Path | None = None) -> tuple[list[str], Path]:
    """Like `explore`, for a value of `data.templates`."""
    data_config = config.base().data
    data_config.update(templates=sources.resolve_path(source), rendered=_SAMPLES_PER_CLASS)
    writer = result_files.create_writer(
        out,
        Path(f"explore-{sources.get_source_slug(data_config.templates)}"),
        f"explore templates {data_config.templates}",
        ["classes.csv", result_files.REPORT_FILE],
    )
    dataset = open_rendered_dataset(data_config, 0, ["train"])
    pixels, templates = dataset.load_images(_IMAGE_SIZE), dataset.templates
    class_ids = signs.get_class_ids(dataset.classes)
    rows = [(i, t.name, t.code, t.file) for i, t in zip(class_ids, templates, strict=True)]
    writer.write_csv("classes.csv", ("class_id", "name", "code", "file"), rows)
    code_count = sum(template.code is not None for template in templates)
    findings = [
        f"Templates: {len(templates):,}. Named by a German catalogue number: {code_count:,}."
    ]
    samples = [
        _stack_samples(pixels, np.arange(start, min(start + _SAMPLES_PER_CLASS, len(pixels))))
        for start in range(0, len(pixels), _SAMPLES_PER_CLASS)
    ]
    return findings, page.write_page(
        writer,
        "templates.html",
        title=dataset.name,
        findings=findings,
        classes=dataset.classes,
        icons=page.resize_icons(class_icons.get_class_icons(dataset, _IMAGE_SIZE, dataset.classes)),
        class_samples=samples[: len(templates)],
        outlier_samples=samples[len(templates) :],
    )


def _compute_statistics(
    dataset: Dataset, split: splits.Split, properties: dict[str, np.ndarray]
) -> dict:
    indices = {"train": split.train, "validation": split.validation, "test": split.test}
    all_indices, brightness = np.concatenate(list(indices.values())), properties["brightness"]
    duplicate_ids = leaks.find_duplicate_groups(dataset.fingerprints)
    # Only an image that has a duplicate can leak, so the search skips all others.
    has_duplicate = np.bincount(duplicate_ids)[duplicate_ids] > 1
    fingerprints = {name: dataset.fingerprints[i[has_duplicate[i]]] for name, i in indices.items()}
    return {
        "name": dataset.name,
        "validation": split.method,
        "counts": {name: len(members) for name, members in indices.items()},
        "tracks": statistics.count_tracks(dataset.groups[all_indices]),
        **{
            name: np.percentile(
                properties[name][all_indices], [0, 50, 100], method="lower"
            ).tolist()
            for name in ("width", "height")
        },
        "dark": float((brightness[all_indices] < exploration_report.DARK_THRESHOLD).mean()),
        "brightness": {
            name: np.histogram(brightness[members], 32, (0, 256))[0].tolist()
            for name, members in indices.items()
        },
        "classes": statistics.describe_classes(
            dataset.classes, dataset.labels, dataset.groups, indices, properties
        ),
        "duplicates": [
            group | {"files": [dataset.files[index] for index in group["rows"]]}
            for group in statistics.describe_duplicates(duplicate_ids, dataset.labels, indices)
        ],
        "leaks": [
            {
                "split": name,
                "source_split": source_name,
                "count": int(leaks.find_leaks(fingerprints[name], fingerprints[source_name]).sum()),
            }
            for name, source_name in _LEAK_SPLIT_PAIRS
        ],
        "shared_tracks": statistics.count_shared_track_images(dataset.groups, indices),
    }


def _stack_samples(images: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Evenly spaced images side by side, padded with white to a fixed width."""
    samples = np.full((_SAMPLES_PER_CLASS, *images.shape[1:]), 255, np.uint8)
    count = min(_SAMPLES_PER_CLASS, len(indices))
    samples[:count] = images[indices[np.linspace(0, len(indices) - 1, count).astype(int)]]
    return np.hstack(list(samples))


def _preview_augmentations(
    dataset: Dataset, indices: np.ndarray, properties: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """One image under each augmentation setting, rendered by the code that training uses."""
    if not len(indices := indices[dataset.labels[indices] >= 0]):
        return {}
    # Every effect is visible on a large image of medium brightness with a mirrored counterpart.
    mirror_map, labels = np.array(signs.get_mirror_map(dataset.classes)), dataset.labels[indices]
    has_counterpart = (mirror_map[labels] != labels) & (mirror_map[labels] != signs.NO_CLASS)
    brightness_rank = abs(properties["brightness"][indices] - 120) // 30
    best = np.lexsort((-properties["width"][indices] // 16, brightness_rank, ~has_counterpart))[0]
    image = np.asarray(dataset.load_images(_IMAGE_SIZE)[indices[best]])
    previews = {"Original": image}
    for name, samples in augmentation.render_previews(
        image, int(labels[best]), dataset.classes
    ).items():
        changed = samples[(samples != image).any(axis=(1, 2, 3))]
        changed = changed[: 1 if name == "mirror" else _PREVIEWS_PER_AUGMENTATION]
        previews[name.capitalize()] = np.hstack(list(changed) or [image])
    return previews
