"""Small data sets in each of GTSRB'sample layouts, and ways to run the commands."""

import collections
import io
import os
import pickle
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from tsr_jax import config, images, run_directory
from tsr_jax.data import cache, drawing
from tsr_jax.data.synthetic import drawn

ROOT = Path(__file__).parents[1]
VIDEO_FRAME_COUNT = 30
STARTED_PROCESSES = []  # A failed test may leave them running.
Sample = collections.namedtuple("Sample", "split label track frame image")


def draw_photo(label, seed=0):
    return next(drawn.render_photos(drawing.sign(label), np.random.default_rng([label, seed]), 1))


def draw_scene(size, signs, seed=0):
    """A gray-green background, with the drawn sign of each label in its box."""
    background = np.random.default_rng(seed).normal(0, 20, (6, 6, 1)) + [110, 130, 120]
    image = Image.fromarray(background.astype(np.uint8)).resize(size)
    for (left, top, right, bottom), label in signs.items():
        sign = drawing.sign(label)
        sign = sign.crop(sign.getbbox()).resize((right - left + 1, bottom - top + 1))
        image.paste(sign, (left, top), sign)
    return image


def write_scenes(root, count):
    lines = []
    for index in range(count):
        left, top, side = 10 + 15 * index, 90 - 6 * index, 24 + 3 * index
        box, label = (left, top, left + side, top + side), (14, 17, 1)[index % 3]
        write_file(root / f"scene {index}.png", draw_scene((320, 200), {box: label}, index))
        lines.append(";".join(map(str, [f"scene {index}.png", *box, label])))
    write_file(root / "gt.txt", "\n".join(lines))
    return root


def write_video(path, *, rotation=0, sound_seconds=0, size=(160, 96), **options):
    """A Stop sign that moves right by two pixels per frame, at 20 frames per second."""
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream("mpeg4" if path.suffix == ".avi" else "h264", 20)
        stream.codec_context.width, stream.codec_context.height = (
            size[::-1] if rotation % 180 else size
        )
        stream.set_display_rotation(rotation) if rotation else None
        audio = file.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for index in range(VIDEO_FRAME_COUNT):
            image = draw_scene(size, {(2 * index, 20, 2 * index + 47, 67): 14}, seed=index)
            frame = av.VideoFrame.from_image(image.rotate(-rotation, expand=True))
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
        if audio:
            silence = np.zeros((1, 8000 * sound_seconds), "f4")
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            file.mux([*audio.encode(frame), *audio.encode(None)])
    return path


def draw_samples():
    positions = [("train", track, frame) for track in range(3) for frame in range(2)]
    positions += [("test", 0, 0), ("test", 0, 1)]
    return [
        Sample(split, label, track, frame, draw_photo(label, seed).resize((32, 32)))
        for label in range(43)
        for seed, (split, track, frame) in enumerate(positions)
    ]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_official(samples, root, training="GTSRB/Final_Training/Images"):
    header = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2"
    tables = collections.defaultdict(lambda: [header + ";ClassId"])
    unlabelled = tables[root / "GTSRB/Final_Test/Images/GT-final_test.test.csv"] = [header]
    for index, sample in enumerate(samples):
        if sample.split == "train":
            path = root / training / f"{sample.label:05}/{sample.track:05}_{sample.frame:05}.ppm"
            table = path.with_name(f"GT-{sample.label:05}.csv")
        else:
            path, table = (
                root / f"GTSRB/Final_Test/Images/{index:05}.ppm",
                root / "GT-final_test.csv",
            )
            unlabelled.append(f"{path.name};32;32;5;5;27;27")
        tables[table].append(
            f"{write_file(path, sample.image).name};32;32;5;5;27;27;{sample.label}"
        )
    for path, lines in tables.items():
        write_file(path, "\n".join(lines) + "\n")
    return root


def write_kaggle(samples, root):
    tables = {
        split: ["Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"]
        for split in ("train", "test")
    }
    for index, sample in enumerate(samples):
        name = f"Train/{sample.label}/{sample.label:05}_{sample.track:05}_{sample.frame:05}.png"
        name = name if sample.split == "train" else f"Test/{index:05}.png"
        write_file(root / name, sample.image)
        tables[sample.split].append(f"32,32,5,5,27,27,{sample.label},{name}")
    for split, lines in tables.items():
        write_file(root / f"{split.title()}.csv", "\n".join(lines))
    write_file(root / "Meta/14.png", drawing.sign(14))
    write_file(root / "Meta.csv", "Path,ClassId,ShapeId\nMeta/14.png,14,3\n")
    return root


def write_pickles(samples, root, *, with_validation, protocol=3):
    samples_by_split = collections.defaultdict(list)
    for sample in samples:
        samples_by_split["valid" if with_validation and sample.track == 2 else sample.split].append(
            sample
        )
    for split, split_samples in samples_by_split.items():
        arrays = {"features": np.stack([sample.image for sample in split_samples])}
        arrays["labels"] = np.array([sample.label for sample in split_samples], np.uint8)
        write_file(root / f"{split}.p", pickle.dumps(arrays, protocol))
    return root


def write_parquet(samples, root):
    for name, split in [("train", "train"), ("test", "test"), ("motion_blur", "test")]:
        rows = [
            {
                "image": {"bytes": images.encode_image(sample.image, "PNG"), "path": None},
                "label": sample.label,
            }
            for sample in samples
            if sample.split == split
        ]
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        write_file(root / f"data/{name}-00000-of-00001.parquet", file.getvalue())
    return root


def write_class_directories(root, classes, count=3):
    """`classes` maps each directory to the sign that is drawn in it."""
    for directory, label in classes.items():
        for index in range(count):
            write_file(
                root / directory / f"{index}.png",
                draw_photo(label, sum(directory.encode()) + index),
            )
    return root


def write_zip(root, path, pattern="**/*", prefix=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for file in filter(Path.is_file, sorted(root.glob(pattern))):
            archive.write(file, prefix + str(file.relative_to(root)))
    return path


def write_official_zips(root, directory):
    write_zip(root, directory / "GTSRB_Final_Training_Images.zip", "GTSRB/Final_Training/**/*")
    write_zip(root, directory / "GTSRB_Final_Test_Images.zip", "GTSRB/Final_Test/**/*")
    write_zip(root, directory / "GTSRB_Final_Test_GT.zip", "GT-final_test.csv")
    return directory


def create_data_config(source, **settings):
    data = config.base().data
    data.update(source=str(source), **settings)
    return data


def open_data(source, for_training=False, **settings):
    return cache.open_dataset(create_data_config(source, **settings), 32, for_training=for_training)


def load_config(name, **settings):
    """Settings are named as in `train__epochs=2`."""
    loaded = config.load(name)
    with loaded.unlocked():
        loaded.update_from_flattened_dict({k.replace("__", "."): v for k, v in settings.items()})
    return loaded


def load_small_config(source, name="lenet", **settings):
    defaults = {"data__source": str(source), "train__epochs": 12, "train__batch_size": 16}
    return load_config(name, **defaults | settings)


def remove_last_checkpoint(workdir):
    """Leaves a finished run as it was when it saved the checkpoint before its last."""
    checkpoints = (workdir / run_directory.CHECKPOINT_DIRECTORY).iterdir()
    shutil.rmtree(max(checkpoints, key=lambda path: int(path.name)))
    (workdir / run_directory.MODEL_FILE).unlink()


def read_log(workdir):
    """The rows of metrics.csv without their times."""
    return [row | {"seconds": ""} for row in run_directory.read_metrics(workdir)]


def get_train_flags(source, directory, name="lenet", **settings):
    settings = {"data__source": source, "train__epochs": 12, "train__batch_size": 16} | settings
    flags = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return [f"--config={ROOT}/configs/{name}.py", f"--workdir={directory}", *flags]


def start_command(program, *arguments, env=None, prefix=(), **options):
    """`program` is main.py, eval.py, tsr or python."""
    command = {"tsr": [Path(sys.executable).with_name("tsr")], "python": [sys.executable]}
    command = command.get(program, [sys.executable, ROOT / program])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = [*prefix, *command, *map(str, arguments)]
    STARTED_PROCESSES.append(
        subprocess.Popen(arguments, env=os.environ | (env or {}), **pipes, **options)
    )
    return STARTED_PROCESSES[-1]


def wait_for_command(process, fails=False):
    try:
        stdout, stderr = process.communicate(timeout=180)
    finally:
        process.kill()
    assert (process.returncode != 0) == fails, stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_command(program, *arguments, fails=False, **options):
    return wait_for_command(start_command(program, *arguments, **options), fails)


def wait_for_step(directory, step, process):
    deadline = time.monotonic() + 180
    while not any(int(row["step"]) >= step for row in run_directory.read_metrics(directory)[-1:]):
        assert process.poll() is None, process.communicate()
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(f"Step {step} was not reached.")
        time.sleep(0.01)
