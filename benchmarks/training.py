"""Runs tsr_jax and its peers in turn on the CPU, and writes results/training.json each round.

python benchmarks/training.py GTSRB_DIRECTORY [--rounds=3]
"""

import argparse
import collections
import json
import shutil
import sys
from pathlib import Path

import common
import numpy as np
from common import ROOT, WORK_DIRECTORY

from tsr_jax import config as configs
from tsr_jax import files, run_directory, signs
from tsr_jax.data import cache

SEED_COUNT, TRAIN_IMAGE_COUNT = 5, 34_799
STEP_COUNTS = {"lenet": 1087, "cnn": 200, "fast": 543, "best": 160}
PROBE_STEP_COUNTS = {"lenet": 200, "cnn": 12, "fast": 50, "best": 12, "resnet": 6}
PROBE_COUNT = 3  # Other load during a single probe could rule out a peer's best mode.
KERAS_MODES = (
    "tensorflow",
    "tensorflow 16-steps",
    "tensorflow bf16 16-steps",
    "tensorflow xla",
    "jax",
)
RESNET_STEP_COUNT = 2 * 39_209 // 128


def open_gtsrb(source, image_size):
    data_config = configs.base().data
    data_config.source = source
    return cache.open_dataset(data_config, image_size)


def create_peer_job(name, source):
    config = configs.load({"resnet": "resnet18"}.get(name, name))
    path = WORK_DIRECTORY / f"arrays-{config.input.stored}.npz"
    if not path.exists():
        dataset = open_gtsrb(source, config.input.stored)
        images, train, test = (
            dataset.load_images(config.input.stored),
            *map(dataset.get_indices, ("train", "test")),
        )
        arrays = {"images": images[train], "labels": dataset.labels[train]}
        arrays |= {"test_images": images[test], "test_labels": dataset.labels[test]}
        np.savez(path, **arrays, mirror_map=signs.get_mirror_map(signs.NAMES))
    return {"name": name, "config": config.to_dict(), "data": str(path)}


def find_fastest_mode(script, modes, **job):
    """Tries the modes briefly, in turn. The speeds are kept in the work directory."""
    path = WORK_DIRECTORY / f"modes-{script}-{job['name']}.json"
    speeds = json.loads(path.read_text()) if path.exists() else {}
    modes = [mode for mode in modes if "bf16" not in mode or common.has_bfloat16()]
    for mode in modes * PROBE_COUNT:
        if len(speeds.setdefault(mode, [])) < PROBE_COUNT:
            speed = common.run_peer(script, mode=mode, **job)["images_per_second"]
            speeds[mode].append(speed)
            print(f"{script} {job['name']}, {mode}: {speed:,.0f} images/s", flush=True)
            path.write_text(json.dumps(speeds))
    return max(modes, key=lambda mode: max(speeds[mode]))


def find_peer_modes(jobs):
    layouts = ("channels-last", "channels-last compile")
    torch_modes = ["float32", *(f"{p} {layout}" for p in ("float32", "bf16") for layout in layouts)]
    modes = {
        name: find_fastest_mode("torch_train.py", torch_modes, **job, steps=PROBE_STEP_COUNTS[name])
        for name, job in jobs.items()
    }
    return modes | {
        "keras": find_fastest_mode("keras_train.py", KERAS_MODES, **jobs["lenet"], steps=128)
    }


def time_training(name, workdir, source, *settings, env=None):
    """Runs main.py in an empty directory. Returns the seconds of each phase, and of the command."""
    shutil.rmtree(workdir, ignore_errors=True)
    flags = [f"--config.{setting}" for setting in (f"data.source={source}", *settings)]
    command = ROOT / "main.py", f"--config={name}", f"--workdir={workdir}", *flags
    seconds, _ = common.time_command(sys.executable, *command, env=env)
    return run_directory.read_record(workdir)["result"]["seconds"] | {"command": seconds}


def time_evaluation(workdir):
    seconds, _ = common.time_command(sys.executable, ROOT / "eval.py", f"--model={workdir}")
    [path] = workdir.glob("eval-*/metrics.json")
    return {"seconds": seconds, "accuracy": json.loads(path.read_text())["accuracy"]}


def measure_throughput(name, source):
    """Images per second over all steps, with validation and saving."""
    config, workdir = configs.load(name), WORK_DIRECTORY / name
    epochs = STEP_COUNTS[name] * config.train.batch_size / TRAIN_IMAGE_COUNT
    phases = time_training(name, workdir, source, f"train.epochs={epochs}")
    # A fraction of an epoch is charged that fraction of a validation pass.
    seconds = phases["steps"] + phases["saving"] + phases["validation"] * min(1, epochs)
    step_count = run_directory.read_record(workdir)["result"]["steps"]
    return step_count * config.train.batch_size / seconds


def measure_resnet(job):
    weights_path = str(WORK_DIRECTORY / "resnet.pt")
    return common.run_peer("torch_train.py", **job, steps=RESNET_STEP_COUNT, save=weights_path)


def measure_preparation(source):
    dataset, cache_directory = open_gtsrb(source, 32), WORK_DIRECTORY / "empty-cache"
    indices = np.concatenate([dataset.get_indices(split) for split in ("train", "test")])
    paths = [Path(source, dataset.files[index]) for index in indices]
    for path in paths:  # Both sides then read from the page cache.
        path.read_bytes()
    (WORK_DIRECTORY / "files.json").write_text(json.dumps(list(map(str, paths))))
    peer = common.run_peer("pillow_load.py", files=str(WORK_DIRECTORY / "files.json"), size=32)
    env = {"TSR_JAX_CACHE": str(cache_directory)}
    shutil.rmtree(cache_directory, ignore_errors=True)
    phases = time_training("lenet", WORK_DIRECTORY / "lenet", source, "train.epochs=0.01", env=env)
    shutil.rmtree(cache_directory)
    return {"ours": phases["data"], "peer": peer["seconds"]}


def create_cache_with_datasets():
    """It has the prepared data, but no compiled program or kernel."""
    directory = WORK_DIRECTORY / "cache"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    (directory / "datasets").symlink_to(files.get_cache_directory("datasets"))
    return directory


def measure_all(source, round_count):
    jobs = {name: create_peer_job(name, source) for name in (*STEP_COUNTS, "resnet")}
    modes, runs = find_peer_modes(jobs), collections.defaultdict(list)
    env = {"TSR_JAX_CACHE": str(create_cache_with_datasets())}
    runs["cold"].append(time_training("fast", WORK_DIRECTORY / "fast", source, env=env))
    time_evaluation(WORK_DIRECTORY / "fast")  # These fill the compile caches.
    for name in STEP_COUNTS:
        measure_throughput(name, source)
    for index in range(round_count):
        for seed in range(SEED_COUNT)[index::round_count]:
            workdir = WORK_DIRECTORY / f"fast-{seed}"
            runs["warm"].append(time_training("fast", workdir, source, f"seed={seed}", env=env))
            runs["evaluation"].append(time_evaluation(workdir) | {"seed": seed})
        resnet_job = jobs["resnet"] | {"mode": modes["resnet"], "seed": index}
        runs["resnet"].append(measure_resnet(resnet_job))
        for name, step_count in STEP_COUNTS.items():
            peer = common.run_peer(
                "torch_train.py", **jobs[name], mode=modes[name], steps=step_count
            )
            runs[name].append(
                {"ours": measure_throughput(name, source), "peer": peer["images_per_second"]}
            )
        keras = common.run_peer("keras_train.py", **jobs["lenet"], mode=modes["keras"], steps=272)
        runs["keras"].append(
            {"ours": runs["lenet"][-1]["ours"], "peer": keras["images_per_second"]}
        )
        runs["preparation"].append(measure_preparation(source))
        print(f"Round {index + 1}:", {key: values[-1] for key, values in runs.items()}, flush=True)
        environment = {"device": common.describe_cpu(), "versions": common.describe_versions()}
        common.write_results("training", runs | {"modes": modes} | environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="GTSRB, unpacked")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    source = str(Path(arguments.source).resolve())
    measure_all(source, arguments.rounds)
