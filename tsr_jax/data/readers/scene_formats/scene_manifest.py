"""What every reader of scenes returns."""

import dataclasses
from typing import NamedTuple

from tsr_jax.boxes import Box
from tsr_jax.data.archives import SourceFile

UNKNOWN_SIGN = "unknown sign"  # In YOLO, COCO and Pascal VOC, the class name that means NO_CLASS.


class Scene(NamedTuple):
    file: SourceFile
    split: str
    boxes: list[tuple[Box, str]]  # Each with its class name, or its number if it has no name.
    ignored_boxes: list[Box]  # Regions that are neither a sign nor background.
    group: str = ""  # Shared by augmented copies of one scene; empty if there are none.


@dataclasses.dataclass
class SceneManifest:
    format_name: str
    scenes: list[Scene] = dataclasses.field(default_factory=list)
    # The source's number of each class name, also of those without a box.
    class_ids: dict[str, str] = dataclasses.field(default_factory=dict)
    used_names: set[str] = dataclasses.field(default_factory=set)  # Of files other than images.
    unlisted_names: list[str] = dataclasses.field(default_factory=list)  # Images in no split.
    problems: list[str] = dataclasses.field(default_factory=list)  # Errors.
    notes: list[str] = dataclasses.field(default_factory=list)  # Warnings.

    @property
    def labels(self) -> set[str]:
        return {label for scene in self.scenes for _, label in scene.boxes}
