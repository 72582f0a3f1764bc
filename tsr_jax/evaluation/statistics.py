"""Statistics of a data set, under their names in data.json."""

import numpy as np

SplitIndices = dict[str, np.ndarray]  # The images of "train", "validation" and "test".


def describe_classes(
    classes: tuple[str, ...],
    labels: np.ndarray,
    tracks: np.ndarray,
    splits: SplitIndices,
    properties: dict[str, np.ndarray],
) -> list[dict]:
    """`properties` has each image's width, height and brightness. A track of 0 is unknown."""
    all_indices = np.concatenate(list(splits.values()))
    all_labels = labels[all_indices]
    counts = {
        split: np.bincount(labels[indices] + 1, minlength=len(classes) + 1)[1:]
        for split, indices in splits.items()
    }

    def describe_class(label: int) -> dict:
        indices = all_indices[all_labels == label]
        percentiles = {
            name: np.percentile(values[indices], [5, 50, 95]).round().astype(int).tolist()
            if len(indices)
            else [0, 0, 0]
            for name, values in properties.items()
        }
        return {
            "name": classes[label],
            **{split: int(class_sizes[label]) for split, class_sizes in counts.items()},
            "scarce": bool(counts["train"][label] < counts["train"].mean() / 2),
            "tracks": count_tracks(tracks[indices]),
            **percentiles,
            "brightness": percentiles["brightness"][1],
        }

    return [describe_class(label) for label in range(len(classes))]


def count_tracks(tracks: np.ndarray) -> int:
    return int(np.count_nonzero(np.unique(tracks)))


def describe_duplicates(
    duplicate_ids: np.ndarray, labels: np.ndarray, splits: SplitIndices
) -> list[dict]:
    """Each set of images with equal `duplicate_ids`. Leaks and label conflicts come first."""
    indices = np.concatenate(list(splits.values()))
    split_names = np.repeat(list(splits), [len(members) for members in splits.values()])
    order = np.argsort(duplicate_ids[indices], kind="stable")
    _, starts, sizes = np.unique(
        duplicate_ids[indices][order], return_index=True, return_counts=True
    )
    groups = []
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        members = order[start : start + size]
        group = {
            "rows": indices[members].tolist(),
            "parts": split_names[members].tolist(),
            "labels": np.unique(labels[indices[members]]).tolist(),
        }
        is_leak, is_conflict = len(set(group["parts"])) > 1, len(group["labels"]) > 1
        kind = "leak" if is_leak else "conflict" if is_conflict else "duplicate"
        groups.append({"kind": kind} | group)
    return sorted(groups, key=lambda group: (group["kind"] == "duplicate", group["rows"]))


def count_shared_track_images(tracks: np.ndarray, splits: SplitIndices) -> dict[str, int]:
    """The number of validation and of test images whose track also has a training image."""
    training_tracks = np.setdiff1d(tracks[splits["train"]], np.zeros(1, tracks.dtype))
    return {
        split: int(np.isin(tracks[splits[split]], training_tracks).sum())
        for split in ("validation", "test")
    }
