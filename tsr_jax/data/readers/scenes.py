"""Reads scenes with boxes in any format, for a detector or, as crops, for a classifier."""

import logging
from collections.abc import Sequence

from tsr_jax import signs
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import Record, SourceManifest
from tsr_jax.data.readers import class_names, detection_formats
from tsr_jax.data.readers.scene_formats import coco, gt_text, voc, yolo
from tsr_jax.data.readers.scene_formats.scene_manifest import SceneManifest
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

_READERS = {detection_formats.YOLO: yolo, detection_formats.COCO: coco, detection_formats.VOC: voc}


def has_gt_text(files: Sequence[SourceFile]) -> bool:
    return any(map(gt_text.is_ground_truth, files))


def find_formats(files: Sequence[SourceFile]) -> dict[str, SourceFile]:
    """Maps each of YOLO, COCO and Pascal VOC that is among `files` to its first file."""
    matches = (next(detection_formats.iter_detection_files(files, [n]), None) for n in _READERS)
    return {format_name: file for file, format_name in filter(None, matches)}


def read_manifest(files: Sequence[SourceFile], source: str) -> SceneManifest:
    """Its notes name the files that are not used. `source` names the data in error messages."""
    if has_gt_text(files):
        result = gt_text.read_manifest(files)
    elif len(formats := find_formats(files)) == 1:
        result = _READERS[next(iter(formats))].read_manifest(files)
    elif formats:
        examples = " and ".join(f"{name} ({file.name})" for name, file in formats.items())
        raise UserError(
            f"{source} has labels in several formats: {examples}. Give the directory of one as "
            "the source, or move the others out of it."
        )
    else:
        lines = [
            f"Found no boxes in {source}. A detector needs scenes with YOLO, COCO or Pascal VOC "
            f"labels, or with a gt.txt of {gt_text.LINE_FORMAT} lines.",
            *manifest.describe_unused_files(manifest.select_other_files(files)),
        ]
        raise UserError("\n  ".join(lines))
    manifest.raise_data_errors(source, result.problems)
    if result.unlisted_names:
        result.notes.append(
            manifest.format_note("Not used, being in no split", result.unlisted_names)
        )
    image_names = {scene.file.name for scene in result.scenes}.union(result.unlisted_names)
    result.notes += manifest.describe_unused_images(files, image_names)
    other_files = [f for f in manifest.select_other_files(files) if f.name not in result.used_names]
    result.notes += manifest.describe_unused_files(other_files)
    if not result.scenes:
        raise UserError("\n  ".join([f"Found no labelled scenes in {source}.", *result.notes]))
    return result


def log_manifest(scene_manifest: SceneManifest, source: str) -> None:
    """Logs how the source was interpreted."""
    scenes, labels = scene_manifest.scenes, class_names.sort_labels(scene_manifest.labels)
    splits = [scene.split for scene in scenes]
    counts = [f"{splits.count(split):,} {split}" for split in manifest.SPLITS if split in splits]
    log.info(
        "Read %s as %s: %s scenes, whole, with %d boxes and %d ignored boxes.\n%d classes: %s.",
        *(source, scene_manifest.format_name, ", ".join(counts)),
        sum(len(scene.boxes) for scene in scenes),
        sum(len(scene.ignored_boxes) for scene in scenes),
        *(len(labels), manifest.format_names(labels) or "none"),
    )
    for note in scene_manifest.notes:
        log.warning("%s", note)


def create_training_manifest(scene_manifest: SceneManifest) -> SourceManifest:
    """The whole scenes that are not in the test split. Their boxes are not part of it."""
    records = [
        Record(scene.file.name, scene.file, str(signs.NO_CLASS), scene.split, scene.group)
        for scene in scene_manifest.scenes
        if scene.split != "test"
    ]
    if not records:
        raise UserError("There are no training scenes.")
    return SourceManifest(records, f"{scene_manifest.format_name} scenes")


def create_crop_manifest(scene_manifest: SceneManifest) -> SourceManifest:
    """One record for each box. Records with the same name always share a split."""
    labels = scene_manifest.labels - {str(signs.NO_CLASS)}
    class_ids = {label: scene_manifest.class_ids.get(label, "") for label in labels}
    names = {key: label for label, key in class_ids.items() if key.isdecimal()}
    if len(names) < len(labels):  # A class keeps its number only if every class has its own.
        class_ids, names = {}, {}
    records = [
        Record(s.file.name, s.file, class_ids.get(label, label), s.split, s.group, box)
        for s in scene_manifest.scenes
        for box, label in s.boxes
    ]
    notes = list(scene_manifest.notes)
    scenes = scene_manifest.scenes
    for note, scene_names in [
        ("Not used, for lack of a box", [s.file.name for s in scenes if not s.boxes]),
        ("Ignored boxes are not cropped", [s.file.name for s in scenes for _ in s.ignored_boxes]),
    ]:
        if scene_names:
            notes.append(manifest.format_note(note, scene_names))
    problems = class_names.describe_similar_labels(labels)
    return SourceManifest(records, scene_manifest.format_name, names, problems, notes)
