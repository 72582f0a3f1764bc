"""Compares a file from `tsr export --frame_size` with JAX, on scenes of that size.

python benchmarks/onnx_agreement.py FILE.onnx SCENE_OR_DIRECTORY...

The file must hold the shipped models. The exit status is 1 if any scene's signs differ.
"""

import json
import statistics
import sys
import time

import numpy as np
import onnxruntime

import tsr_jax
from tsr_jax import runtime


def compare_scenes(path, sources):
    session, model = onnxruntime.InferenceSession(path), tsr_jax.load()
    metadata = session.get_modelmeta().custom_metadata_map
    class_ids, threshold = (json.loads(metadata[key]) for key in ("class_ids", "min_confidence"))
    seconds, box_errors, score_errors, differing_files = [], [], [], []
    # ONNX Runtime is timed after JAX has finished, so that they do not share the cores.
    for scene, image in list(model.scan(sources, threshold)):
        start_time = time.perf_counter()
        *columns, [is_truncated] = session.run(None, {"frame": np.asarray(image)})
        seconds.append(time.perf_counter() - start_time)
        boxes, labels, scores, objectness, known = (c[columns[1] >= 0] for c in columns)
        answers = [(class_ids[label], flag) for label, flag in zip(labels, known, strict=True)]
        if is_truncated or len(answers) != len(scene.signs):
            differing_files.append(scene.file)
            continue
        for sign in scene.signs:  # Signs of equal confidence may be in either order.
            index = abs(boxes - sign.box).max(axis=1).argmin()
            box_errors.append(int(abs(boxes[index] - sign.box).max()))
            errors = scores[index] - sign.confidence, objectness[index] - sign.objectness
            score_errors.append(float(np.abs(errors).max()))
            if answers[index] != (sign.class_id, sign.known) or box_errors[-1] > 1:
                differing_files.append(scene.file)
    return {
        "scene_count": len(seconds),
        "sign_count": len(box_errors),
        "differing_files": differing_files,
        "unequal_box_count": int(np.count_nonzero(box_errors)),
        "max_score_error": max(score_errors, default=0),
        "median_onnx_milliseconds": round(1000 * statistics.median(seconds), 1),
    }


if __name__ == "__main__":
    runtime.configure_process()
    summary = compare_scenes(sys.argv[1], sys.argv[2:])
    print(json.dumps(summary, indent=1))
    sys.exit(bool(summary["differing_files"]))
