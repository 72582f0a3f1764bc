"""Trains LeNet in Keras, and prints its speed as JSON. The job is as for torch_train.py."""

import json
import os
import sys
import time

import numpy as np


def main(job):
    mode = job["mode"]
    os.environ["KERAS_BACKEND"] = "jax" if "jax" in mode else "tensorflow"
    import keras
    from keras import layers

    if "bf16" in mode:
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    network = keras.Sequential(
        [keras.Input((32, 32, 3), dtype="uint8"), layers.Rescaling(0.8 / 255, 0.1)]
    )
    for filters in (6, 16):
        network.add(layers.Conv2D(filters, 5, activation="relu"))
        network.add(layers.MaxPool2D())
    network.add(layers.Flatten())
    for width, activation in [(120, "relu"), (84, "relu"), (43, None)]:
        network.add(layers.Dense(width, activation))
    network.compile(
        keras.optimizers.Adam(1e-3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile="jax" in mode or "xla" in mode,
        steps_per_execution=16 if "16-steps" in mode else 1,
    )

    data, batch_size = np.load(job["data"]), job["config"]["train"]["batch_size"]
    indices = np.resize(np.arange(len(data["labels"])), job["steps"] // 16 * 16 * batch_size)
    images, labels = data["images"][indices], data["labels"][indices]
    network.fit(images[: 32 * batch_size], labels[: 32 * batch_size], batch_size, verbose=0)
    start_time = time.perf_counter()
    network.fit(images, labels, batch_size, verbose=0)
    print(json.dumps({"images_per_second": len(indices) / (time.perf_counter() - start_time)}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
