import zipfile

import pytest
from helpers import write_file, write_zip

from tsr_jax import UserError
from tsr_jax.data import archives


def list_names(source):
    return [file.name for file in archives.list_files(source)]


def write_numbered_files(root, content):
    for index in range(4):
        write_file(root / f"a/{index}.bmp", f"{content}{index}")
    return root


def test_member_names_stay_inside_the_source(tmp_path):
    with zipfile.ZipFile(tmp_path / "escape.zip", "w") as archive:
        archive.writestr("../../a/escaped.png", "1")
        archive.writestr("/b/absolute.png", "2")
    assert list_names(tmp_path / "escape.zip") == ["a/escaped.png", "b/absolute.png"]


def test_oversized_and_truncated_zips_are_errors(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as archive:
        archive.writestr("a/large.png", "1")
        archive.filelist[0].file_size = 3 * 10**9
    with pytest.raises(UserError, match="would extract to 3,000,000,000 bytes"):
        list_names(tmp_path / "large.zip")
    truncated_path = write_file(tmp_path / "cut.zip", (tmp_path / "large.zip").read_bytes()[:-30])
    with pytest.raises(UserError, match="not a complete zip"):
        list_names(truncated_path)


@pytest.mark.parametrize("directory", ["", "download", "other"])
def test_zip_beside_its_extracted_copy(tmp_path, directory, caplog):
    write_numbered_files(tmp_path / directory, "x")
    expected_names = list_names(tmp_path)
    write_zip(tmp_path / directory, tmp_path / "download.zip", "a/*")
    assert list_names(tmp_path) == expected_names and "download.zip" in caplog.text
    (tmp_path / directory / "a/3.bmp").unlink()
    with pytest.raises(UserError, match="download.zip .* a/3.bmp is missing"):
        list_names(tmp_path)


def test_zip_with_the_same_names_and_sizes_but_other_content_is_read(tmp_path):
    write_zip(write_numbered_files(tmp_path / "loose", "x"), tmp_path / "data/train.zip")
    write_numbered_files(tmp_path / "data/test", "y")
    assert list_names(tmp_path / "data") == [
        f"{split}/a/{index}.bmp" for split in ("test", "train") for index in range(4)
    ]


def test_report_in_a_zip_adds_no_images(tmp_path):
    for name in ("a/1.png", "report.html", "plots/classes.png", "plots 2/1.png"):
        write_file(tmp_path / "data" / name, name)
    names = list_names(write_zip(tmp_path / "data", tmp_path / "data.zip"))
    assert names == ["a/1.png", "plots 2/1.png", "report.html"]
