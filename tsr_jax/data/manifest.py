"""What every reader returns, and what file names say about labels, splits and groups."""

import collections
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tsr_jax import files, images, signs
from tsr_jax.boxes import Box
from tsr_jax.data.archives import SourceFile
from tsr_jax.errors import UserError

SPLITS = ("train", "validation", "test", "pictogram")
COPY_GROUP_PREFIX = "copy:"  # Marks a group of augmented copies, as opposed to a track.

_MAX_SHOWN_ERRORS = 30
_MAX_SHOWN_NAMES = 5
_MAX_SHOWN_DIRECTORIES = 20
_SPLITS_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# These words have other meanings in a longer name.
_SPLITS_BY_WHOLE_NAME = _SPLITS_BY_WORD | {
    **dict.fromkeys(["validate", "dev", "eval", "evaluation"], "validation"),
    "holdout": "test",
}
_FILLER_WORDS = re.compile(r"dataset|data|set|split|images?|imgs?|files|labels?|list|final|csv|txt")
# TRACK_FRAME, as GTSRB and BelgiumTSC name their files. Kaggle's copy prepends the class.
_TRACK_NAME = re.compile(r"(?:\d{5}_)?(\d{5})_\d{5}(?:_[a-z]+\.rf\.\w+)?\.\w+")
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.\w+\.\w+")
_NON_DATA_NAME = re.compile(r"(readme|licen[cs]e).*|.*\.(md|lock)|thumbs\.db|desktop\.ini|~\$.*")


class Record(NamedTuple):
    name: str  # Identifies the image in reports and messages.
    content: SourceFile | bytes  # An encoded image.
    label: str  # The result of `normalize_label`.
    split: str  # One of SPLITS.
    group: str = ""  # Shared by the images of one physical sign; empty if unknown.
    box: Box | None = None

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    def read(self) -> bytes:
        """Returns the encoded image, cropped to `box`."""
        encoded = self.content if isinstance(self.content, bytes) else self.content.read()
        if self.box is None:
            return encoded
        image = images.read(encoded)
        if self.box[0] >= image.width or self.box[1] >= image.height:
            raise UserError(f"its box {self.box} lies outside its size {image.size}")
        return images.encode_image(images.crop_sign(image, self.box), "PNG")


@dataclasses.dataclass
class SourceManifest:
    records: list[Record] = dataclasses.field(default_factory=list)
    format_name: str = ""
    class_names: dict[str, str] = dataclasses.field(default_factory=dict)  # By numeric label.
    problems: list[str] = dataclasses.field(default_factory=list)  # Errors.
    notes: list[str] = dataclasses.field(default_factory=list)  # Warnings.
    gtsrb_layout: bool = False  # Whether GTSRB is distributed in this layout.

    @property
    def labels(self) -> set[str]:
        return {record.label for record in self.records} - {str(signs.NO_CLASS)}

    @property
    def is_cropped(self) -> bool:
        return any(record.box for record in self.records)


@functools.lru_cache(maxsize=4096)
def normalize_label(text: str) -> str:
    """Makes "07", "7.0", "7.00e+00" and " 7" the same label."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", text):
        text = str(float(text))
    number = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0*)?", text.strip())
    return str(int(number[1])) if number else " ".join(text.split())


@functools.lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """The split of a name that says nothing else, such as "TrainData" or "val.csv"."""
    if name.lower() == "meta":  # The directory of class icons in Kaggle's GTSRB.
        return "pictogram"
    letters = re.sub(r"[\W\d_]", "", name.lower())
    return _SPLITS_BY_WHOLE_NAME.get(_FILLER_WORDS.sub("", letters))


@functools.lru_cache(maxsize=4096)
def find_split_in_name(name: str) -> str | None:
    """The split that any word of `name` gives, as in "GT-final_test.csv" or "SignsTrain"."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {_SPLITS_BY_WORD.get(word.lower()) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else parse_split_name(name)


@functools.lru_cache(maxsize=4096)
def find_split_in_path(path: str, label: str = "") -> str | None:
    """The split of the innermost component that has one and is not the class `label`."""
    names = [name for name in path.split("/") if name.casefold() != label.casefold()]
    return next(filter(None, map(find_split_in_name, reversed(names))), None)


def parse_group(path: str, label: str) -> str:
    """The group that a file name gives, or "". Track numbers restart in each class."""
    name = path.rpartition("/")[2]
    if track := _TRACK_NAME.fullmatch(name):
        return files.normalize_name(f"{label}/{track[1]}")
    copy = _ROBOFLOW_NAME.fullmatch(name)
    return COPY_GROUP_PREFIX + files.normalize_name(copy[1]) if copy else ""


def compute_int_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def format_names(names: Sequence[str]) -> str:
    """Joins the first few of `names` for a message."""
    omitted_count = len(names) - _MAX_SHOWN_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_SHOWN_NAMES]) + suffix


def format_note(text: str, names: Sequence[str]) -> str:
    return f"{text} ({len(names):,}): {format_names(names)}."


def select_other_files(source_files: Sequence[SourceFile]) -> list[SourceFile]:
    """The files that are not images, and may hold labels."""
    return [
        file
        for file in source_files
        if not (images.is_image_name(file.name) or _NON_DATA_NAME.fullmatch(file.basename.lower()))
    ]


def describe_unused_files(unused_files: Sequence[SourceFile]) -> list[str]:
    """One note for each extension."""
    return [
        f"Not used: {format_names([f.name for f in unused_files if f.extension == extension])}."
        for extension in sorted({file.extension for file in unused_files})
    ]


def describe_unused_images(
    source_files: Sequence[SourceFile], used_names: Collection[str]
) -> list[str]:
    """One note for each directory with images that are not in `used_names`."""
    names = [file.name for file in source_files if file.name not in used_names]
    names = list(filter(images.is_image_name, names))
    # Some copies of GTSRB contain both Train and train.
    normalized_names = set(map(files.normalize_name, used_names if names else []))
    names = [name for name in names if files.normalize_name(name) not in normalized_names]
    names_by_directory = collections.defaultdict(list)
    for name in names:
        names_by_directory[name.rpartition("/")[0]].append(name)
    is_too_many = len(names_by_directory) > _MAX_SHOWN_DIRECTORIES
    return [
        format_note("Not used, for lack of a label", group)
        for group in ([names] if is_too_many else names_by_directory.values())
    ]


def raise_data_errors(source: str, problems: list[str]) -> None:
    """Raises one UserError for all of `problems`, if there are any."""
    if not problems:
        return
    lines = problems[:_MAX_SHOWN_ERRORS]
    if len(problems) > len(lines):
        content = os.fsencode("\n".join(problems) + "\n")
        path = files.get_cache_directory("errors") / f"{files.compute_hex_hash(content)}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content)
        lines.append(f"... and {len(problems) - len(lines):,} more. All are in {path}.")
    count = f"{len(problems):,} error{'s' * (len(problems) > 1)}"
    raise UserError("\n  ".join([f"Found {count} in data source {source}:", *lines]))
