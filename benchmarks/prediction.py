"""Times prediction beside the ResNet-18 that training.py leaves. Writes results/prediction.json.

python benchmarks/prediction.py GTSRB_DIRECTORY
"""

import json
import sys
from pathlib import Path

import common
import numpy as np
from common import WORK_DIRECTORY
from peers import timing
from PIL import Image

import tsr_jax
from tsr_jax import images, runtime

ROUND_COUNT, CROP_COUNT, PHOTO_COUNT = 2, 1500, 24


def create_inputs(source):
    paths = Path(source).rglob("*.p[np][gm]")
    crops = sorted(str(path) for path in paths if "test" in str(path.relative_to(source)).lower())
    crops, photos = crops[:: len(crops) // CROP_COUNT][:CROP_COUNT], []
    noise = np.random.default_rng(0).integers(0, 8, (3000, 4000, 3), np.uint8)
    largest_crops = sorted(crops, key=lambda path: Path(path).stat().st_size)[-PHOTO_COUNT:]
    for index, crop in enumerate(largest_crops):
        photos.append(str(WORK_DIRECTORY / f"photo-{index}.jpg"))
        if not Path(photos[-1]).exists():  # With noise, the file is as large as a phone's.
            pixels = np.minimum(images.read(crop).resize((4000, 3000)), 247) + noise
            Image.fromarray(pixels).save(photos[-1], quality=93)
    inputs = {"crops": crops, "photos": photos}
    (WORK_DIRECTORY / "inputs.json").write_text(json.dumps(inputs))
    return inputs


def measure_all(source):
    inputs, model = create_inputs(source), tsr_jax.load()
    job = {
        "weights": str(WORK_DIRECTORY / "resnet.pt"),
        "inputs": str(WORK_DIRECTORY / "inputs.json"),
    }
    modes = ["float32", "float32 frozen", *["bf16"] * common.has_bfloat16()]

    def time_our_command():
        return common.time_command(
            Path(sys.executable).with_name("tsr"), "predict", inputs["crops"][0]
        )[0]

    def time_peer_command():
        return timing.measure_seconds(
            lambda: common.run_peer("torch_predict.py", **job, mode="float32", once=True)
        )

    time_our_command(), time_peer_command()  # Fills the caches.
    ours, peer = [], {mode: [] for mode in modes}
    for _ in range(ROUND_COUNT):
        ours.append(
            timing.measure_warm_speeds(model.predict, inputs) | {"command": time_our_command()}
        )
        command = {"command": time_peer_command()}
        for mode in modes:
            peer[mode].append(
                common.run_peer("torch_predict.py", **job, mode=mode, once=False) | command
            )
    return {
        "ours": ours,
        "peer": peer,
        "device": common.describe_cpu(),
        "versions": common.describe_versions(),
    }


if __name__ == "__main__":
    runtime.configure_process()
    common.write_results("prediction", measure_all(sys.argv[1]))
