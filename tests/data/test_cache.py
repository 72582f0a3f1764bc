"""Preparing a source, and the lifetime of its cache entry."""

import gc
import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow_datasets as tfds
from helpers import open_data, write_class_directories, write_file
from PIL import Image

from tsr_jax import images, signs
from tsr_jax.data import archives, image_cache, sources
from tsr_jax.errors import UserError


@pytest.fixture
def source(tmp_path):
    return write_class_directories(tmp_path / "source", {"a": 1, "b": 2})


def replace_first_image(source):
    write_file(source / "a/0.png", Image.new("RGB", (40, 40), "red"))


def test_a_source_is_prepared_once_and_always_summarized(source, caplog):
    caplog.set_level(logging.INFO, "tsr_jax")
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(open_data, [source] * 2)
    assert first.directory == second.directory == open_data(source).directory
    assert caplog.text.count("Preparing") == 1
    assert caplog.text.count(": 6 train images, not cropped.\n2 classes: a, b.") == 3
    assert first.format_name and first.format_name in caplog.text


def test_a_stale_entry_is_removed_once_it_is_unused(source):
    dataset = open_data(source)
    stale_directory, view = dataset.directory, dataset.load_images(32)[1:]
    replace_first_image(source)
    assert (open_data(source).load_images(32)[0] == (255, 0, 0)).all()
    assert not (dataset.load_images(20)[0] == (255, 0, 0)).all()
    del dataset
    gc.collect()
    open_data(source)
    assert stale_directory.exists()
    del view
    gc.collect()
    open_data(source)
    assert not stale_directory.exists()


def test_another_process_protects_its_entry_and_needs_no_tensorflow(source):
    stale_directory = open_data(source).directory
    program = f"""
import sys
from tsr_jax import config
from tsr_jax.data import cache
data_config = config.base().data
data_config.source = {str(source)!r}
dataset = cache.open_dataset(data_config, 20)
print(sorted({{"tensorflow", "jax"}} & set(sys.modules)), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == "[]\n"
        replace_first_image(source)
        open_data(source)
        assert stale_directory.exists()
        process.kill()
    gc.collect()
    open_data(source)
    assert not stale_directory.exists()


def test_an_interrupted_preparation_starts_again(source, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(images, "resize_image", interrupt)
        open_data(source)
    assert open_data(source).load_images(32).any(axis=(1, 2, 3)).tolist() == [True] * 6


def test_each_unreadable_file_is_one_problem_and_is_retried(source, monkeypatch):
    read = archives.SourceFile.read

    def fail_on_one_file(file):
        return {}["codec"] if file.name == "b/1.png" else read(file)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="b/1.png") as error:
        patch.setattr(archives.SourceFile, "read", fail_on_one_file)
        open_data(source)
    assert len(str(error.value).splitlines()) == 2
    assert len(open_data(source).labels) == 6

    write_file(source / "a/0.png", (source / "a/0.png").read_bytes()[:200])
    write_file(source / "a/1.png", b"P6 -3 x")
    with pytest.raises(UserError, match=r"(?s)a/0.png.*a/1.png") as error:
        open_data(source)
    assert len(str(error.value).splitlines()) == 3


def test_each_index_keeps_its_file_across_splits_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(image_cache, "_MAX_CHUNK_IMAGES", 5)
    write_class_directories(tmp_path, {"train/a": 1, "train/b": 2, "test/a": 1}, 6)
    dataset = open_data(tmp_path)
    builder = tfds.builder_from_directory(dataset.directory / "source_records/1.0.0")
    assert builder.info.splits["train"].num_shards > 2
    contents = [(tmp_path / name).read_bytes() for name in dataset.files]
    assert builder.as_data_source("test")[1] == {"index": 13, "image": contents[13], "label": 0}
    assert dict(dataset.iter_original_files({1, 11, 14})) == {i: contents[i] for i in (1, 11, 14)}
    for size in (32, 20):
        assert (dataset.load_images(size) == [images.load_resized(c, size) for c in contents]).all()


@pytest.mark.parametrize(
    ("count", "expected"), [(39_209, "GTSRB"), (26_640, "26,640"), (500, "Part of")]
)
def test_the_gtsrb_edition_is_named(count, expected):
    assert expected in sources.get_display_name("anywhere", signs.NAMES, count)


def test_worker_processes_give_the_same_arrays(tmp_path, monkeypatch):
    source = write_class_directories(tmp_path / "source", {"train/a": 1, "test/a": 2})
    expected = open_data(source)
    monkeypatch.setattr(image_cache, "_MIN_CHUNKS_PER_WORKER", 0.001)
    dataset = open_data(shutil.copytree(source, tmp_path / "copy"))
    assert (dataset.hashes == expected.hashes).all()
    assert (dataset.fingerprints == expected.fingerprints).all()
    assert (dataset.load_images(32) == expected.load_images(32)).all()
