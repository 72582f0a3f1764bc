"""The docs' examples, the notebook and the example study run, and so does an installed package."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers import (
    ROOT,
    draw_photo,
    draw_scene,
    get_train_flags,
    run_command,
    write_file,
    write_video,
)

from tsr_jax import config
from tsr_jax.cli import tsr
from tsr_jax.config_validation import validate_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG_RUNNING_FUNCTIONS = (
    *("train.train_and_evaluate", "evaluate.evaluate", "explore.explore"),
    "explore.explore_templates",
    *("compare.compare", "sweep.execute_runs"),
)


class FunctionReachedError(Exception):
    """A long-running command got as far as its library call."""


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def iter_commands(page):
    for block in find_code_blocks(page, "sh"):
        text = block.replace("\\\n", " ").replace("python main.py", "tsr train")
        for line in re.findall(r"tsr \w.*", text.replace("python eval.py", "tsr eval")):
            yield shlex.split(re.sub(r"\$\w+", "1", line), comments=True)[1:]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, run, gtsrb, tmp_path, monkeypatch):
    """Commands that need the full data are checked up to their settings. The rest run whole."""

    def stop_command(first_argument, *_, **__):
        if hasattr(first_argument, "train"):
            validate_config(first_argument)
        raise FunctionReachedError

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_file(tmp_path / "stop.jpg", draw_photo(14))
    write_file(tmp_path / "photos/street.jpg", draw_scene((400, 300), {(200, 50, 259, 109): 14}))
    write_file(tmp_path / "wide.py", find_code_blocks(ROOT / "docs/training.md", "python")[0])
    write_video(tmp_path / "drive.mp4")
    shutil.copytree(run, tmp_path / "runs/mine")
    (tmp_path / "PATH").symlink_to(gtsrb)
    monkeypatch.syspath_prepend(ROOT / "examples/spatial_transformer")
    for name in LONG_RUNNING_FUNCTIONS:
        monkeypatch.setattr(f"tsr_jax.{name}", stop_command)
    namespace = {}
    with jax.numpy_rank_promotion("allow"):
        for arguments in iter_commands(page):
            if arguments[0] in ("predict", "detect", "track", "export"):
                assert not tsr._dispatch(arguments), arguments
            else:
                with pytest.raises(FunctionReachedError):
                    tsr._dispatch(arguments)
        for block in find_code_blocks(page, "python"):
            exec(block, namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_setting_is_documented():
    page = (ROOT / "docs/training.md").read_text()
    assert [key for key, _ in config.flatten_config(config.base()) if f"`{key}`" not in page] == []


def test_the_speed_tables_match_the_results_files():
    page = (ROOT / "docs/speed.md").read_text()
    assert runpy.run_path(ROOT / "benchmarks/tables.py")["render_page"](page) == page


@pytest.mark.slow
def test_the_notebook(tmp_path):
    cells = json.loads((ROOT / "docs/published-networks.ipynb").read_text())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code, count = re.subn(
        "EPOCH_OVERRIDES = .*", 'EPOCH_OVERRIDES = {"lenet": 1, "cnn": 0.05}', code
    )
    assert count == 1
    script = write_file(tmp_path / "notebook.py", code)
    assert "Drawn signs" in run_command("python", script, cwd=tmp_path).stdout
    assert len(list(tmp_path.glob("runs/*/*/report.html"))) == 4


@pytest.mark.slow
def test_the_example_study_ends_in_its_latex_table(gtsrb, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script = shutil.copytree(ROOT / "examples/spatial_transformer", tmp_path / "study") / "run.sh"
    flags = [f"--config.data.source={gtsrb}", "--config.input.size=16", "--seeds=2", "--nostress"]
    stdout = subprocess.check_output([script, "runs", *flags], cwd=tmp_path, text=True)
    table = stdout[stdout.index(r"\toprule") :]
    assert table.count("True") == table.count("False") == 1 and r"\pm" in table


@pytest.mark.slow
def test_installed_from_git_it_trains_and_predicts_outside_the_checkout(gtsrb, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"  # It builds the wheel.
    subprocess.run([*pip, f"--target={tmp_path}/site", f"git+{ROOT.as_uri()}"], check=True)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    stdout = run_command(
        "python", "-c", "import tsr_jax; print(tsr_jax.__file__)", **options
    ).stdout
    assert stdout.startswith(str(tmp_path))
    run_command("tsr", "train", "--config=lenet", *get_train_flags(gtsrb, "run")[1:], **options)
    write_file(tmp_path / "street.png", draw_scene((400, 300), {(200, 50, 259, 109): 14}))
    assert "Stop" in run_command("tsr", "predict", "street.png", **options).stdout
    assert (tmp_path / "run/model.safetensors").exists()
