import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import draw_photo, load_config, run_command, write_class_directories, write_file
from PIL import Image

from tsr_jax import UserError
from tsr_jax.compare import compare
from tsr_jax.evaluate import evaluate
from tsr_jax.explore import explore
from tsr_jax.train import train_and_evaluate

SPECIAL_NAMES = ["<script>alert(1)<", "=1+1", "$\\frac$"]


def train_lenet(source, run_path, epochs):
    config = load_config(
        "lenet", data__source=str(source), train__epochs=epochs, train__batch_size=16
    )
    train_and_evaluate(config, run_path)
    return run_path


def read_checked_page(report):
    """Asserts that the page is self-contained, and has no injected script or unformatted value."""
    page = report.read_text()
    assert page.count("<script") == 1 and not re.search(r"(src|href)=\"(?!data:)", page)
    assert not re.search(r"\b(nan|None|inf)\b(?! of| were)", re.sub(r"data:[^\")]*", "", page))
    for plot in (report.parent / "plots").iterdir():
        assert Image.open(plot).width > 200
    return page


def test_the_report_has_every_section_and_a_rerun_leaves_no_stale_plot(run, tmp_path):
    result = evaluate(run, out=tmp_path, stress=True, attack="pgd")
    assert set(re.findall("<h2>(.*)</h2>", read_checked_page(result.report))) >= {
        *("Confusions", "Errors", "Error rates", "Corruptions", "Adversarial attacks"),
        *("Categories", "Classes", "Training", "Layers"),
    }
    metrics = result.metrics
    assert metrics["stress"]["blur"][0] == metrics["attack"]["pgd"][0] == metrics["accuracy"]
    assert metrics["attack"]["pgd"][-1] < metrics["accuracy"]
    default_plots = {"confusion", "error_rates", "curves"}
    assert {path.stem for path in tmp_path.glob("plots/*")} == default_plots | {"stress", "attack"}
    evaluate(run, out=tmp_path)
    assert {path.stem for path in tmp_path.glob("plots/*")} == default_plots


def test_users_text_stays_text(tmp_path):
    data = write_class_directories(
        tmp_path / "data", dict(zip(SPECIAL_NAMES, (1, 2, 3), strict=True)), 4
    )
    write_file(data / SPECIAL_NAMES[1] / "<img src=x>.png", draw_photo(1))
    run = train_lenet(data, tmp_path / "<script>", 1)
    reports = [
        evaluate(run, folder=str(data), out=tmp_path / "a").report,
        explore(str(data), tmp_path / "b")[1],
    ]
    for report in reports:
        assert html.escape(SPECIAL_NAMES[0]) in read_checked_page(report)
    read_checked_page(compare([run], tmp_path / "c")[2])
    cells = [
        cell
        for path in tmp_path.glob("[abc]/*.csv")
        for row in csv.reader(path.open())
        for cell in row
    ]
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


def test_two_classes_a_perfect_score_and_no_labelled_image(tmp_path):
    run = train_lenet(
        write_class_directories(tmp_path / "data", {"stop": 14, "ahead": 35}, 12),
        tmp_path / "run",
        40,
    )
    result = evaluate(run, out=tmp_path / "out")
    assert result.metrics["accuracy"] == 1 and "may leak" in result.metrics["part"]
    assert "no error" in read_checked_page(result.report)
    result = evaluate(
        run,
        folder=str(write_class_directories(tmp_path / "others", {"-1": 3})),
        out=tmp_path / "outliers",
    )
    assert (result.metrics["count"], result.metrics["outliers"]) == (0, 3)
    assert "none of its classes" in read_checked_page(result.report)
    assert "No image has a class" in read_checked_page(
        explore(str(tmp_path / "others"), tmp_path / "e")[1]
    )


@pytest.mark.slow
def test_two_hundred_classes_some_without_test_images(tmp_path):
    directories = {f"train/{n}": n % 43 for n in range(200)} | {
        f"test/{n}": n % 43 for n in range(150)
    }
    data = write_class_directories(tmp_path / "data", directories, 1)
    result = evaluate(train_lenet(data, tmp_path / "run", 1))
    assert "50 classes with the most errors" in read_checked_page(result.report)
    assert result.metrics["classes"][199]["recall"] is None
    assert "50 smallest classes" in read_checked_page(explore(str(data), tmp_path / "out")[1])


def test_explore_finds_resized_copies_and_keeps_other_results(gtsrb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(gtsrb, tmp_path / "data")
    for track, path in enumerate(sorted(data.glob("GTSRB/Final_Test/Images/*.ppm"))[:2]):
        original = data / f"GTSRB/Final_Training/Images/00000/0000{track}_00000.ppm"
        Image.open(original).resize((64, 64)).save(path, "PNG")
    users_file = write_file(tmp_path / "explore-data/classes.csv", "mine")
    stdout = run_command("tsr", "explore", "--data=data").stdout
    statistics = json.loads((tmp_path / "explore-data-2/data.json").read_text())
    assert [group["kind"] for group in statistics["duplicates"]] == ["leak", "leak"]
    assert sum(leak["count"] for leak in statistics["leaks"]) == 2 and " training image" in stdout
    assert statistics["tracks"] == 129 and statistics["classes"][3]["tracks"] == 3
    assert "Mirror" in read_checked_page(tmp_path / "explore-data-2/report.html")
    with pytest.raises(UserError, match="another input"):
        explore(str(gtsrb), "explore-data-2")
    assert users_file.read_text() == "mine"


@pytest.mark.slow
def test_in_a_browser_the_table_sorts_and_a_narrow_page_fits(run, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("Chromium is not installed")
    probe = """<script>onload = () => {
      document.querySelector("#classes th:last-child button").click();
      const f1 = [...document.querySelectorAll("#classes tbody tr")].map(r => parseFloat(r.lastElementChild.textContent));
      const root = document.documentElement;
      document.body.textContent = JSON.stringify({f1, overflow: root.scrollWidth - root.clientWidth,
        broken: [...document.images].filter(image => !image.naturalWidth).length});
    }</script>"""  # noqa: E501
    page = write_file(
        tmp_path / "probe.html", evaluate(run, out=tmp_path).report.read_text() + probe
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--window-size=500,900",
    ]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    process = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    measurements = json.loads(re.search(r"<body>(\{.*\})", process.stdout)[1])
    assert (
        len(measurements["f1"]) == 43
        and (np.diff(measurements["f1"]) >= 0).all()
        and np.ptp(measurements["f1"]) > 0
    )
    assert measurements["overflow"] <= 0 and measurements["broken"] == 0
