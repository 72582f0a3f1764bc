"""Lists each physical sign of a video or a directory of frames once.

tsr track [--json] [--out=DIR] [--min_confidence=P] VIDEO|DIR_OF_FRAMES...
"""

from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

import tsr_jax
from tsr_jax.cli import command

if TYPE_CHECKING:
    from tsr_jax.inference.tracker.records import Track


def main(arguments: list[str]) -> int:
    flag_values = flags.FlagValues()
    command.define_detection_flags(flag_values)
    flags.DEFINE_bool("json", False, "Prints one JSON object per sign.", flag_values)
    flags.DEFINE_string("out", None, "A directory for crops, a CSV and a timeline.", flag_values)
    paths = command.parse_flags(flag_values, arguments, __doc__, operands="video or directory")

    from tsr_jax import runtime
    from tsr_jax.inference.tracker import records, sequences

    runtime.configure_process()
    threshold = command.get_min_confidence(flag_values)
    predictor = tsr_jax.load(flag_values.model, flag_values.detector)
    frame_sequences = list(sequences.iter_sequences(paths))
    tracks = records.iter_tracks(predictor, frame_sequences, threshold)
    if flag_values.out:
        from tsr_jax.reports import timeline

        results = timeline.save_tracks(tracks, frame_sequences, Path(flag_values.out).expanduser())
    else:
        results = (result for result, _ in tracks)
    return command.print_results(results, _format_track, as_json=flag_values.json, unit="signs")


def _format_track(track: Track) -> str:
    stream = "" if track.stream is None else f", stream {track.stream}"
    frames = f"frames {track.first_frame}-{track.last_frame}"
    times = "" if track.first_time is None else f" ({track.first_time:.2f}-{track.last_time:.2f} s)"
    sign = f"{command.format_prediction(track)} in frame {track.best_frame}"
    return f"{track.file}{stream}, track {track.track_id}, {frames}{times}: {sign}"
