import inspect
import json
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import draw_photo, run_command, write_file
from PIL import Image

import tsr_jax
from tsr_jax import UserError, images, model_file, runtime, signs
from tsr_jax.inference import predictor
from tsr_jax.inference.classifier import Classifier
from tsr_jax.inference.results import Failure


@pytest.fixture(scope="module")
def model():
    return tsr_jax.load()


def load_pixels(model, count):
    return np.stack([images.load_resized(draw_photo(n), model.image_size) for n in range(count)])


def test_every_input_type_gives_the_same_prediction(model, tmp_path):
    image = draw_photo(14)
    path, array = write_file(tmp_path / "a/b/stop.PNG", image), np.asarray(image)
    predictions = model.predict([path, str(path), tmp_path, image, array, np.stack([array] * 2)])
    predictions += model.predict(str(path)) + model.predict(array / 255)
    assert [p.file for p in predictions] == [str(path)] * 3 + [None] * 4 + [str(path), None]
    assert {p.name for p in predictions} == {"Stop"}
    assert np.ptp([p.confidence for p in predictions]) < 1e-5
    confidences = [score.confidence for score in predictions[0].top]
    assert len(confidences) == 5 and confidences == sorted(confidences, reverse=True)
    with pytest.raises(UserError, match="missing.png: No such file"):
        model.predict([path, tmp_path / "missing.png"])


def test_every_file_in_a_directory_is_used_or_named(model, tmp_path, caplog):
    for name in ("photos/a.png", "photos/run/b.png", "storage/c.png"):
        write_file(tmp_path / name, draw_photo(14))
    for name in ("run/run.json", "drive.mp4", "IMG_1.CR2"):
        write_file(tmp_path / "photos" / name, "{}")
    (tmp_path / "photos/linked").symlink_to(tmp_path / "storage")
    (tmp_path / "photos/unmounted").symlink_to(tmp_path / "missing")
    os.mkfifo(tmp_path / "photos/pipe.png")
    results = {os.path.basename(r.file): r for r in model.stream(tmp_path / "photos")}
    assert isinstance(results.pop("unmounted"), Failure)
    assert {name: r.name for name, r in results.items()} == dict.fromkeys(
        ["a.png", "b.png", "c.png"], "Stop"
    )
    assert all(name in caplog.text for name in ("drive.mp4", "IMG_1.CR2", "pipe.png"))


def test_an_animation_gives_its_most_confident_frame(model, tmp_path, caplog):
    image = draw_photo(14)
    blank = Image.new("RGB", image.size, "gray")
    blank.save(tmp_path / "a.png", save_all=True, append_images=[image, blank])
    animated, still = model.predict([tmp_path / "a.png", image])
    assert (animated.name, animated.frame, still.frame) == ("Stop", 1, None)
    assert "has 3 frames" in caplog.text


def test_other_input_counts_and_threads_cause_no_compilation(model):
    photos = [draw_photo(label).resize((40, 40)) for label in range(35)]
    expected = [model.predict(photo)[0].class_id for photo in photos]
    model.predict(photos[:16])

    def predict_prefix(count):
        with jax.no_tracing():
            return [prediction.class_id for prediction in model.predict(photos[:count])]

    counts = [0, 1, 2, 8, 9, 16, 17, 35]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict_prefix, counts)) == [expected[:count] for count in counts]


def test_results_keep_their_order_when_few_images_fit_in_memory(model, monkeypatch):
    sources = [b"invalid" if label % 5 == 2 else draw_photo(label) for label in range(20)]
    monkeypatch.setattr(predictor, "_MAX_BUFFERED_PIXELS", 2 * draw_photo(0).width ** 2)
    class_ids = [getattr(result, "class_id", None) for result in model.stream(sources)]
    assert class_ids == [None if label % 5 == 2 else label for label in range(20)]


def test_an_accelerator_gets_two_batch_shapes_and_one_host_copy(run, monkeypatch):
    cpu_classifier = tsr_jax.load(run).classifier
    pixels = np.resize(load_pixels(cpu_classifier, 7), (1100, 32, 32, 3))
    expected = cpu_classifier.predict_logits(pixels)
    monkeypatch.setattr(runtime, "is_accelerator", lambda: True)
    classifier, events = Classifier(cpu_classifier.model), []
    run_network, device_get = classifier._run_network, jax.device_get
    classifier._run_network = lambda batch: events.append(len(batch)) or run_network(batch)
    monkeypatch.setattr(jax, "device_get", lambda tree: events.append("copy") or device_get(tree))
    for count in (1100, 20, 1):
        logits = classifier.predict_logits(pixels[:count])
        np.testing.assert_allclose(logits, expected[:count], atol=1e-3)
    assert events == [512, 512, 512, "copy", 16, 16, "copy", 16, "copy"]


def test_compute_logits_under_jit_vmap_and_grad(run):
    model = tsr_jax.load(run)
    assert isinstance(model.module, nnx.Module) and model.image_size == 32
    pixels = load_pixels(model, 3)
    expected, inputs = model.classifier.predict_logits(pixels), pixels.astype("f4")
    for function in (model.compute_logits, jax.vmap(model.compute_logits)):
        np.testing.assert_allclose(jax.jit(function)(inputs), expected, atol=1e-3)

    def compute_score(images):
        return model.compute_logits(images)[..., 14].sum()

    gradients = jax.jit(jax.grad(compute_score))(inputs)
    assert abs(gradients).max() > 0
    per_image_gradients = jax.jit(jax.vmap(jax.grad(compute_score)))(inputs)
    np.testing.assert_allclose(per_image_gradients, gradients, atol=1e-5)
    with pytest.raises(UserError, match=r"must end in \(32, 32, 3\)"):
        model.compute_logits(inputs[:, :30])


def test_use_after_fork_raises_an_error(tmp_path):
    program = """
import os, signal, numpy as np, tsr_jax
model, image = tsr_jax.load(), np.zeros((40, 40, 3), np.uint8)
model.predict(image)
if os.fork() == 0:
    signal.alarm(30)
    for function in (model.predict, model.detect, model.compute_logits, lambda _: tsr_jax.load()):
        try:
            function(image)
        except tsr_jax.UserError as error:
            print("fork" in str(error), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_command("python", "-c", program).stdout.split() == ["True"] * 4


def test_the_command_continues_after_a_failure_and_imports_no_tensorflow(tmp_path):
    write_file(tmp_path / "a.jpg", b"invalid")
    write_file(tmp_path / "b\n.png", draw_photo(14))
    (tmp_path / "empty").mkdir()
    arguments = "--json", tmp_path / "empty", tmp_path, tmp_path / "missing"
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_command("tsr", "predict", *arguments, fails=True, env=environment)
    empty, invalid, valid, missing = map(json.loads, process.stdout.splitlines())
    assert set(empty) == set(invalid) == set(missing) == {"file", "error"}
    assert set(valid) == {"file", "class_id", "name", "code", "confidence", "known", "top"}
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "jax" in modules and not {"tensorflow", "av"} & modules


def test_the_shipped_model_is_small_and_classifies_drawn_signs(model):
    assert model_file.find_model_file(None).stat().st_size < 7e6
    assert model.classes[:43] == signs.NAMES
    assert sum(array.size for array in model.classifier.model.weights.values()) < 1.5e6
    predictions = model.predict([draw_photo(label) for label in range(43)])
    assert [prediction.class_id for prediction in predictions] == list(range(43))
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    assert not any(prediction.known for prediction in model.predict([noise, noise * 0]))


def test_the_signature_of_load_can_be_inspected():
    assert list(inspect.signature(tsr_jax.load).parameters) == ["model", "detector"]
