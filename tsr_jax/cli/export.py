"""Exports a classifier to ONNX, or with --frame_size the detector and classifier as one graph.

tsr export [--model=RUN] --out=FILE.onnx [--frame_size=1280x720 [--detector=RUN]]
"""

import re
from pathlib import Path

from absl import flags

from tsr_jax.cli import command
from tsr_jax.errors import UserError

_MAX_FRAME_PIXELS = 7680 * 4320
_MAX_SIGN_ROWS = 256
_PIPELINE_FLAGS = ("detector", "min_confidence", "max_signs")


def main(arguments: list[str]) -> None:
    flag_values = flags.FlagValues()
    command.define_detection_flags(flag_values)
    flags.DEFINE_string("out", "", "The file to write.", flag_values)
    flags.DEFINE_string("frame_size", None, "WIDTHxHEIGHT of the input frame.", flag_values)
    help_text = "The number of output rows. Default: 16."
    flags.DEFINE_integer("max_signs", 16, help_text, 1, _MAX_SIGN_ROWS, flag_values)
    command.parse_flags(flag_values, arguments, __doc__)
    if not flag_values.out.lower().endswith(".onnx"):
        raise UserError("Name the file to write, as --out=FILE.onnx.")
    frame_size = None if flag_values.frame_size is None else _parse_size(flag_values.frame_size)
    for name in _PIPELINE_FLAGS:
        if flag_values[name].present and not frame_size:
            raise UserError(f"--{name} needs --frame_size, such as --frame_size=1280x720.")

    from tsr_jax import model_file, runtime
    from tsr_jax.inference import classifier, export, predictor

    runtime.configure_process()
    model_path = model_file.find_model_file(flag_values.model)
    output_path, origin = Path(flag_values.out).expanduser(), str(model_path.resolve())
    if frame_size:
        if flag_values.detector:
            origin += f":{model_file.find_model_file(flag_values.detector).resolve()}"
        export.export_pipeline(
            predictor.Predictor(flag_values.model, flag_values.detector).pipeline,
            output_path,
            f"{origin}:pipeline",
            frame_size=frame_size,
            min_confidence=command.get_min_confidence(flag_values),
            max_sign_count=flag_values.max_signs,
        )
    else:
        model = model_file.read_model(model_path).require_task("classification", model_path)
        export.export_classifier(classifier.Classifier(model), output_path, origin)
    print(f"Wrote {flag_values.out}")


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})[x×](\d{1,9})", text.lower())
    if not match:
        raise UserError(f"--frame_size must be WIDTHxHEIGHT, such as 1280x720; got {text!r}.")
    width, height = map(int, match.groups())
    if min(width, height) < 16 or width * height > _MAX_FRAME_PIXELS:
        raise UserError(
            f"--frame_size must have sides of at least 16, and at most {_MAX_FRAME_PIXELS:,} "
            f"pixels; got {text}."
        )
    return width, height
