"""Detects and classifies every sign in images and video.

tsr detect [--json] [--out=DIR [--format=yolo|coco|voc]] [--min_confidence=P] FILE|DIR|VIDEO...
"""

from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

import tsr_jax
from tsr_jax.cli import command
from tsr_jax.errors import UserError

if TYPE_CHECKING:
    from tsr_jax.inference.results import Scene, Sign


def main(arguments: list[str]) -> int:
    flag_values = flags.FlagValues()
    command.define_detection_flags(flag_values)
    flags.DEFINE_bool("json", False, "Prints one JSON object per image or frame.", flag_values)
    flags.DEFINE_string("out", None, "A directory for annotated images and videos.", flag_values)
    help_text = "--out receives the images and their labels as a dataset in this format."
    flags.DEFINE_enum("format", None, ["yolo", "coco", "voc"], help_text, flag_values)
    paths = command.parse_flags(flag_values, arguments, __doc__, operands="file or directory")
    if flag_values.format and not flag_values.out:
        raise UserError("--format needs --out=DIR, the directory for the dataset.")

    from tsr_jax import runtime
    from tsr_jax.inference import annotation

    runtime.configure_process()
    threshold = command.get_min_confidence(flag_values)
    model = tsr_jax.load(flag_values.model, flag_values.detector)
    scenes = model.scan(paths, threshold)
    output_path = Path(flag_values.out or "").expanduser()
    if flag_values.format:
        from tsr_jax.data.annotation_writers import save_dataset

        results = save_dataset(scenes, output_path, flag_values.format, model.classes, paths)
    elif flag_values.out:
        results = annotation.save_annotated(scenes, output_path)
    else:
        results = (result for result, _ in scenes)
    return command.print_results(results, _format_scene, as_json=flag_values.json)


def _format_scene(scene: Scene) -> str:
    stream = "" if scene.stream is None else f", stream {scene.stream}"
    frame = "" if scene.frame is None else f", frame {scene.frame}"
    time = "" if scene.time is None else f" at {scene.time:.2f} s"
    signs = "; ".join(map(_format_sign, scene.signs))
    return f"{scene.file}{stream}{frame}{time}: {signs or 'no sign'}"


def _format_sign(sign: Sign) -> str:
    name = f"{sign.name} [{sign.code}]" if sign.code else sign.name
    if sign.known:
        return f"{name} ({sign.confidence:.1%}) at {list(sign.box)}"
    return f"unknown sign (objectness {sign.objectness:.1%}, nearest is {name}) at {list(sign.box)}"
