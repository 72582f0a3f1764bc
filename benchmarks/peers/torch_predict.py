"""Classifies signs with the fine-tuned ResNet-18, and prints its speeds as JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timing
import torch
from PIL import Image, ImageOps
from torch_networks import ResNet18


def load_image(path):
    image = Image.open(path)
    image.draft(None, (256, 256))  # It decodes large JPEGs at a smaller scale, as we do.
    image = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(image.resize((64, 64), Image.Resampling.BICUBIC, reducing_gap=4))


def main(job):
    with torch.device("meta"):
        network = ResNet18()
    network.load_state_dict(torch.load(job["weights"], mmap=True), assign=True)
    network = network.eval().to(memory_format=torch.channels_last)
    if "frozen" in job["mode"]:  # Folds BatchNorm away, and packs the weights once.
        network = torch.compile(network, dynamic=False, options={"freezing": True})
    pool = ThreadPoolExecutor(torch.get_num_threads())

    def predict(paths):
        predictions = []
        for start in range(0, len(paths), 64):
            map_paths = map if len(paths) == 1 else pool.map
            batch = torch.from_numpy(
                np.stack(list(map_paths(load_image, paths[start : start + 64])))
            )
            with torch.inference_mode(), torch.autocast("cpu", enabled="bf16" in job["mode"]):
                predictions += (
                    network(batch.permute(0, 3, 1, 2).float()).softmax(1).topk(5)[1].tolist()
                )
        return predictions

    inputs = json.loads(Path(job["inputs"]).read_text())
    print(
        json.dumps(
            predict(inputs["crops"][:1])
            if job["once"]
            else timing.measure_warm_speeds(predict, inputs)
        )
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
