import pytest
from helpers import write_file

from tsr_jax import UserError
from tsr_jax.outputs import OutputDirectory


def test_a_result_is_replaced_only_for_the_same_origin(tmp_path):
    OutputDirectory(tmp_path).write_file("plots/a.png", "first", "input 1")
    path = OutputDirectory(tmp_path).write_file("plots/a.png", "second", "input 1")
    with pytest.raises(UserError, match=r"another input \(input 1\)"):
        OutputDirectory(tmp_path).write_file("plots/a.png", "third", "input 2")
    assert path.read_text() == "second"


@pytest.mark.parametrize("was_written", [False, True])
def test_a_users_file_is_neither_overwritten_nor_removed(tmp_path, was_written):
    if was_written:
        OutputDirectory(tmp_path).write_file("a.csv", "result", "input")
    path = write_file(tmp_path / "a.csv", "edited")
    with pytest.raises(UserError, match="no record of writing it"):
        OutputDirectory(tmp_path).write_file("a.csv", "result", "input")
    OutputDirectory(tmp_path).remove_file("a.csv", "input")
    assert path.read_text() == "edited"


def test_a_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), OutputDirectory(tmp_path).create_file("a", "") as path:
        path.write_text("partial")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
