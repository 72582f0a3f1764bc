"""Detects with YOLO26n in ONNX Runtime at 640x384, and prints its scenes per second as JSON.

The weights are random, which does not change the time: the network is dense and needs no NMS.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import timing

HEIGHT, WIDTH, CLASS_COUNT = 384, 640, 43


def export_network(path):
    import torch
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel("yolo26n.yaml", nc=CLASS_COUNT, verbose=False)
    network.end2end = True
    network = network.eval().fuse(verbose=False)
    head = network.model[-1]
    head.export, head.format = True, "onnx"
    torch.onnx.export(network, torch.zeros(1, 3, HEIGHT, WIDTH), path, dynamo=False)


def load_frame(path, read_flag):
    image = cv2.imread(path, read_flag)
    scale = min(HEIGHT / image.shape[0], WIDTH / image.shape[1])
    image = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale)
    bottom, right = HEIGHT - image.shape[0], WIDTH - image.shape[1]
    image = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None, ::-1]) * np.float32(1 / 255)


def main(job):
    if not Path(job["network"]).exists():
        export_network(job["network"])
    core_count, options = os.process_cpu_count(), onnxruntime.SessionOptions()
    thread_count = core_count if "a frame per thread" in job["mode"] else 1
    options.intra_op_num_threads = core_count // thread_count
    session = onnxruntime.InferenceSession(job["network"], options)
    cv2.setNumThreads(1)
    read_flag = cv2.IMREAD_REDUCED_COLOR_2 if "half-size" in job["mode"] else cv2.IMREAD_COLOR

    def detect_frame(path):
        [[rows]] = session.run(None, {session.get_inputs()[0].name: load_frame(path, read_flag)})
        return rows[rows[:, 4] > 0.25]

    with ThreadPoolExecutor(thread_count) as pool:
        rate = timing.measure_rate(lambda paths: list(pool.map(detect_frame, paths)), job["paths"])
    print(json.dumps({"rate": rate, "version": onnxruntime.__version__}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
