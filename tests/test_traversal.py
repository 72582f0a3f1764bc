import pytest
from helpers import write_file

from tsr_jax import UserError, outputs, traversal


def list_names(root):
    return [name for name, _ in traversal.iter_files(root)]


def test_links_are_followed_without_cycles(tmp_path):
    for name in ("data/z.png", "data/a/1.png", "data/.git/x", "data/__MACOSX/x", "storage/2.png"):
        write_file(tmp_path / name, "")
    (tmp_path / "data/linked").symlink_to(tmp_path / "storage")
    (tmp_path / "data/a/cycle").symlink_to(tmp_path / "data")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data/loop")
    assert list_names(tmp_path / "data") == ["loop", "z.png", "a/1.png", "linked/2.png"]


def test_only_unmodified_results_are_skipped_and_logged(tmp_path, caplog):
    output_directory = outputs.OutputDirectory(tmp_path / "out")
    for name in ("crops/result.png", "edited.png"):
        output_directory.write_file(name, "result", "origin")
    write_file(tmp_path / "out/edited.png", "edited")
    assert list_names(tmp_path) == ["out/edited.png"] and "result.png" in caplog.text


@pytest.mark.parametrize(
    ("marker", "result_name"), [("report.html", "plots/a.png"), ("run.json", "metrics.csv")]
)
def test_images_beside_a_report_or_run_are_listed(tmp_path, caplog, marker, result_name):
    for name in (marker, result_name, "1.png"):
        write_file(tmp_path / "stop" / name, "")
    assert list_names(tmp_path) == ["stop/1.png"] and marker in caplog.text


def test_listing_error_goes_to_the_callback_or_is_raised(tmp_path):
    errors = []
    assert not list(traversal.iter_files(tmp_path / "missing", errors.append)) and len(errors) == 1
    with pytest.raises(UserError, match="Cannot list directory .*missing"):
        list_names(tmp_path / "missing")
