"""Turns the files of a source into a manifest. Each file is used, or named in a message."""

from collections.abc import Sequence

from tsr_jax import images
from tsr_jax.data import manifest
from tsr_jax.data.archives import SourceFile
from tsr_jax.data.manifest import SourceManifest
from tsr_jax.data.readers import backgrounds, gtsrb_evidence, labeled_images, scenes
from tsr_jax.errors import UserError

_EXPECTED_FORMATS = (
    "Expected GTSRB, one directory per class, a table with a file column and a label column, "
    "or YOLO, COCO or Pascal VOC labels."
)


def read_source(files: Sequence[SourceFile], source: str) -> SourceManifest:
    """`source` names the data in error messages."""
    if scenes.has_gt_text(files):
        result = backgrounds.read_manifest(scenes.read_manifest(files, source))
    elif has_box_annotations(files):
        result = scenes.create_crop_manifest(scenes.read_manifest(files, source))
    else:
        image_files = [file for file in files if images.is_image_name(file.name)]
        other_files = manifest.select_other_files(files)
        result, unused_files = labeled_images.read_manifest(image_files, other_files, source)
        used_names = {record.name for record in result.records}
        result.notes += manifest.describe_unused_images(image_files, used_names)
        result.notes += manifest.describe_unused_files(unused_files)
    if not result.records:
        manifest.raise_data_errors(source, result.problems)
        lines = [f"Found no labelled images in {source}.", *result.notes, _EXPECTED_FORMATS]
        raise UserError("\n  ".join(lines))
    return result


def has_box_annotations(files: Sequence[SourceFile]) -> bool:
    """Whether the labels are in YOLO, COCO or Pascal VOC files, and not in a table beside them."""
    return bool(scenes.find_formats(files)) and not labeled_images.has_label_table(files)


def read_synthetic_source(source: str) -> SourceManifest:
    from tsr_jax.data.synthetic import drawn, lookalikes

    records = list({"drawn": drawn, "lookalikes": lookalikes}[source].iter_records())
    return SourceManifest(records, "synthetic", gtsrb_evidence.NAMES_BY_LABEL)
