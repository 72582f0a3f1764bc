"""Times `detect` beside YOLO26n in ONNX Runtime, on JPEG scenes. Writes results/detection.json.

python benchmarks/detection.py GTSDB_DIRECTORY [SCENE_COUNT]
"""

import sys
from pathlib import Path

import common
import numpy as np
from peers import timing

import tsr_jax
from tsr_jax import batching, images, runtime
from tsr_jax.inference import pipeline

ROUND_COUNT, SCENE_COUNT = 3, 120
PEER_MODES = ("one session", "a frame per thread", "a frame per thread, half-size decoding")


def measure_decoded_rate(model, paths, frame_count=8192):
    """Scenes per second from uint8 host arrays to signs on the host, in compiled batches.

    This is for an accelerator. The files in `paths` have one size, and are repeated.
    """
    frames = [np.asarray(images.read(path)) for path in paths]
    batch_size = pipeline.get_batch_size(*frames[0].shape[:2])
    batches = [
        [frames[index % len(frames)] for index in range(start, start + batch_size)]
        for start in range(0, frame_count, batch_size)
    ]

    def run_batch(batch):
        return model.pipeline.run_batch(batch, pipeline.MIN_CONFIDENCE)

    def run_batches(batches):
        return list(batching.map_in_threads(run_batch, iter(batches)))

    run_batches(batches[: len(frames) // batch_size + 1])  # A crowded frame compiles the stages.
    return batch_size * timing.measure_rate(run_batches, batches)


def measure_all(directory, scene_count=SCENE_COUNT):
    paths = sorted(map(str, Path(directory).glob("*.jpg")))[: int(scene_count)]
    common.WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    job = {"network": str(common.WORK_DIRECTORY / "yolo26n.onnx"), "paths": paths}
    model, ours, peer = tsr_jax.load(), [], {mode: [] for mode in PEER_MODES}
    for _ in range(ROUND_COUNT):
        ours.append(timing.measure_rate(model.detect, paths))
        for mode in PEER_MODES:
            result = common.run_peer("yolo_detect.py", **job, mode=mode)
            peer[mode].append(result["rate"])
    return {
        "ours": ours,
        "peer": peer,
        "scene_count": len(paths),
        "scene_size": images.read(paths[0]).size,
        "device": common.describe_cpu(),
        "versions": f"{common.describe_versions()}, ONNX Runtime {result['version']}",
    }


if __name__ == "__main__":
    runtime.configure_process()
    common.write_results("detection", measure_all(*sys.argv[1:]))
