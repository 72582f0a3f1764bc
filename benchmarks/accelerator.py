"""Makes every GPU measurement in one run, beside PyTorch. It needs no TensorFlow.

python benchmarks/accelerator.py [--arrays=FILE.npz] [--scenes=GTSDB_DIRECTORY]

The file holds GTSRB as `images` (N, 48, 48, 3; uint8), `labels`, `test_images` and `test_labels`.
`make bench` leaves one at runs/bench/arrays-48.npz. PEER_PYTHON names an interpreter with PyTorch.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common
import detection
import jax
import numpy as np

import tsr_jax
from tsr_jax import config as configs
from tsr_jax import runtime, signs
from tsr_jax.data.examples import StoredExamples
from tsr_jax.data.image_arrays import ImageArrays
from tsr_jax.training import classification, distributed
from tsr_jax.training.checkpoints import CheckpointStore
from tsr_jax.training.loop import TrainingLoop
from tsr_jax.training.phase_timer import PhaseTimer
from tsr_jax.training.step_plan import create_step_plan
from tsr_jax.training.trainer import Trainer
from tsr_jax.training.validation import Validator

BATCH_SIZES = {"lenet": 128, "cnn": 64, "fast": 64, "best": 512}
STEP_COUNTS = {"lenet": 6400, "cnn": 3200, "fast": 3200, "best": 640}
PEER_MODE = "bf16 channels-last compile graph"
ROUND_COUNT, SEED_COUNT, NOISE_IMAGE_COUNT = 3, 5, 4096


def load_benchmark_config(name):
    config = configs.load(name)
    config.train.batch_size = BATCH_SIZES[name]
    config.train.epochs = STEP_COUNTS[name] * BATCH_SIZES[name] / NOISE_IMAGE_COUNT
    config.train.validation_epochs = 0
    return config


def create_noise(count, image_size):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (count, image_size, image_size, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, len(signs.NAMES), count, np.int32)}


class ResidentRun:
    """The product's trainer and loop on arrays. NumPy stands in for tf.data's indices."""

    def __init__(self, config, examples, train_count):
        start_time = time.perf_counter()
        self.config, self.labels = config, examples["label"][:train_count]
        self.plan = create_step_plan(config.train, train_count)
        self.trainer = Trainer(
            config,
            classification.create_task(config, signs.NAMES),
            self.plan.total_steps,
            choose_steps_per_call=self.plan.get_steps_per_call,
            resident_examples=examples,
        )
        self.trainer.compile_validation()
        self.trainer.train_function.wait_for_compilation()
        self.initial_state = self.trainer.get_state_arrays()
        # The first call loads the kernels and builds the CUDA graph, so it counts as compiling.
        jax.block_until_ready(self.trainer.train_batches([next(self.iter_batches())]))
        self.compile_seconds = time.perf_counter() - start_time

    def iter_batches(self):
        rng, size = np.random.default_rng(self.config.seed), self.plan.batch_size
        cumulative = np.cumsum(np.bincount(self.labels)[self.labels] ** -self.config.data.balance)
        points = np.arange(len(cumulative)) * cumulative[-1] / len(cumulative)
        epochs = [
            rng.permutation(np.searchsorted(cumulative[:-1], points + rng.random() * points[1]))
            for _ in range(1 + self.plan.total_steps * size // len(points))
        ]
        indices = np.concatenate(epochs)[: self.plan.total_steps * size].astype(np.int32)
        return ({"index": batch} for batch in indices.reshape(-1, size))

    def measure_step_seconds(self):
        self.trainer.set_state_arrays(self.initial_state)
        no_examples = StoredExamples(ImageArrays([]), {}, np.zeros(0, int))
        validator, timer = Validator(self.trainer, no_examples, list), PhaseTimer()
        with tempfile.TemporaryDirectory() as directory:
            store = CheckpointStore(Path(directory))
            loop = TrainingLoop(
                self.plan, Path(directory), self.trainer, validator, store, None, timer
            )
            loop.run_steps(self.iter_batches(), 0)
        return timer.seconds["steps"]

    def predict_labels(self, indices):
        size = self.trainer.validation_batch_size
        batches = np.resize(indices.astype(np.int32), (-(-len(indices) // size), size))
        logits = self.trainer.compute_outputs({"index": batch} for batch in batches)
        return logits[: len(indices)].argmax(axis=1)


def compute_first_losses(name):
    """Three float32 steps of SGD, which does not amplify rounding errors as Adam does."""
    config = configs.load(name)
    config.train.precision, config.optimizer.name = "float32", "sgd"
    steps_per_call = 3 if runtime.is_accelerator() else 1
    task = classification.create_task(config, signs.NAMES)
    trainer = Trainer(config, task, 3, choose_steps_per_call=lambda _: steps_per_call)
    batches = [create_noise(config.train.batch_size, config.input.stored)] * steps_per_call
    tables = [trainer.train_batches(batches) for _ in range(3 // steps_per_call)]
    return [float(row[table.names.index("loss")]) for table in tables for row in table.values]


def measure_throughput(name):
    config = load_benchmark_config(name)
    run = ResidentRun(
        config, create_noise(NOISE_IMAGE_COUNT, config.input.stored), NOISE_IMAGE_COUNT
    )
    image_count = run.plan.total_steps * run.plan.batch_size
    return [image_count / run.measure_step_seconds() for _ in range(ROUND_COUNT)]


def measure_recipe(path, seed):
    config, arrays = configs.load("fast_gpu"), dict(np.load(path))
    config.seed, train_count = seed, len(arrays["labels"])
    examples = {
        "image": np.concatenate([arrays["images"], arrays["test_images"]]),
        "label": np.concatenate([arrays["labels"], arrays["test_labels"]]).astype(np.int32),
    }
    run = ResidentRun(config, examples, train_count)
    seconds = run.measure_step_seconds()
    predictions = run.predict_labels(np.arange(train_count, len(examples["label"])))
    accuracy = float((predictions == arrays["test_labels"]).mean())
    return {"compile_seconds": run.compile_seconds, "step_seconds": seconds, "accuracy": accuracy}


def measure_inference():
    classifier = tsr_jax.load().classifier
    images = create_noise(20_000, classifier.image_size)["image"]
    classifier.predict_logits(images)
    start_time = time.perf_counter()
    classifier.predict_logits(images)
    speed = len(images) / (time.perf_counter() - start_time)
    memory = jax.local_devices()[0].memory_stats() or {}
    return {"images_per_second": speed, "reserved_bytes": memory.get("peak_pool_bytes", 0)}


def measure_detection(directory):
    paths = sorted(Path(directory).glob("*.jpg"))[: detection.SCENE_COUNT]
    return {"scenes_per_second": detection.measure_decoded_rate(tsr_jax.load(), paths)}


def run_measurement(function, *arguments, env=None):
    """In a process of its own, as a user's run would be."""
    call = json.dumps([function.__name__, *arguments])
    return json.loads(common.time_command(sys.executable, __file__, f"--call={call}", env=env)[1])


def run_peer(name):
    config = load_benchmark_config(name)
    noise, path = (
        create_noise(NOISE_IMAGE_COUNT, config.input.stored),
        common.WORK_DIRECTORY / f"{name}.npz",
    )
    np.savez(
        path,
        images=noise["image"],
        labels=noise["label"],
        mirror_map=signs.get_mirror_map(signs.NAMES),
    )
    job = {"name": name, "config": config.to_dict(), "data": str(path), "steps": STEP_COUNTS[name]}
    return common.run_peer("torch_train.py", **job, device="cuda", mode=PEER_MODE)[
        "images_per_second"
    ]


def measure_all(arrays_path, scenes_directory):
    results = {"device": distributed.describe_devices(), "versions": common.describe_versions()}

    def record_result(key, value):
        results[key] = value
        print(key, value, flush=True)
        common.write_results("accelerator", results)

    with ThreadPoolExecutor(16) as pool:  # Nothing is timed here: it also fills the compile caches.
        warm_ups = [pool.submit(run_peer, name) for name in BATCH_SIZES]
        warm_ups += [pool.submit(run_measurement, measure_throughput, name) for name in BATCH_SIZES]
        losses = {
            name: [
                pool.submit(run_measurement, compute_first_losses, name, env=env)
                for env in ({}, {"JAX_PLATFORMS": "cpu"})
            ]
            for name in ("lenet", "cnn", "fast")
        }
    gaps = {name: abs(np.subtract(a.result(), b.result())).max() for name, (a, b) in losses.items()}
    record_result("loss_gaps", gaps)
    for future in warm_ups:
        future.result()
    for name, batch_size in BATCH_SIZES.items():
        speeds = {"ours": run_measurement(measure_throughput, name), "peer": run_peer(name)}
        record_result(name, speeds | {"batch_size": batch_size})
    record_result("inference", run_measurement(measure_inference))
    if arrays_path:
        with tempfile.TemporaryDirectory() as cache:
            env = {"JAX_COMPILATION_CACHE_DIR": cache}
            runs = [
                run_measurement(measure_recipe, arrays_path, seed, env=env)
                for seed in range(SEED_COUNT)
            ]
        record_result("recipe", runs)
    if scenes_directory:
        record_result("detection", run_measurement(measure_detection, scenes_directory))
    return max(gaps.values()) < 1e-3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arrays", help="also train configs/fast_gpu.py on these")
    parser.add_argument("--scenes", help="also detect signs in these JPEG files of one size")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("absl").setLevel(logging.ERROR)
    runtime.configure_process()
    if arguments.call:
        print(json.dumps(globals()[arguments.call[0]](*arguments.call[1:])))
    else:
        os.makedirs(common.WORK_DIRECTORY, exist_ok=True)
        is_consistent = measure_all(arguments.arrays, arguments.scenes)
        sys.exit(None if is_consistent else "This device disagrees with the CPU.")
