"""The results of prediction and detection."""

import dataclasses

from tsr_jax.boxes import Box


@dataclasses.dataclass(frozen=True)
class ClassScore:
    class_id: int
    name: str
    confidence: float
    code: str | None = dataclasses.field(default=None, kw_only=True)  # The catalogue number.


@dataclasses.dataclass(frozen=True)
class Prediction(ClassScore):
    known: bool  # False for an outlier, or a probability below the calibrated threshold.
    top: tuple[ClassScore, ...]  # The five most probable classes.
    file: str | None
    box: Box | None = None  # Set if the prediction is for a detected sign, not the whole image.
    frame: int | None = None  # Set if the image has several frames.


@dataclasses.dataclass(frozen=True)
class Sign(ClassScore):
    """`confidence` is the product of `objectness` and the classifier's score."""

    known: bool
    box: Box
    objectness: float  # The detector's score that the box holds a sign of any class.


@dataclasses.dataclass(frozen=True)
class Scene:
    """An image or a video frame, with its signs by descending confidence."""

    file: str | None
    signs: list[Sign]
    frame: int | None = None
    time: float | None = None  # Seconds since the first frame.
    stream: int | None = None  # Set if the file has several video streams.


@dataclasses.dataclass(frozen=True)
class Failure:
    file: str | None
    error: str
