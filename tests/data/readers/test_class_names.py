import pytest
from helpers import write_file
from source_helpers import read_classes, read_manifest, write_source

from tsr_jax import UserError, signs

IMAGE_NAMES = ["0/0.png", "1/1.png", "2/2.png"]
CLASSES = ("Stop", "30 zone", "Give way")


@pytest.mark.parametrize("is_in_source", [True, False])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("signs.csv", "ClassId,SignName\n0,Stop\n1,30 zone\n2,Give way\n3,Unused"),
        ("labels.csv", "Our signs\n\nname;id\nGive way;02\nStop;00\n30 zone;01"),
        ("labels.csv", "id,label\n0,Stop\n1,30 zone\n2,Give way"),
        ("names.tsv", "0\tStop\n1\t30 zone\n2\tGive way"),
        ("classes.txt", "0 Stop\n1 30 zone\n2 Give way"),
        ("synsets.txt", "Stop\n30 zone\nGive way\n"),
        ("id2label.json", '{"0": "Stop", "1": "30 zone", "2": "Give way"}'),
        ("label2id.json", '{"Give way": 2, "Stop": 0, "30 zone": 1}'),
        ("classes.json", '["Stop", "30 zone", "Give way"]'),
    ],
)
def test_table_names_numbered_classes(tmp_path, name, content, is_in_source):
    source = write_source(tmp_path / "data", IMAGE_NAMES)
    path = write_file((source if is_in_source else tmp_path) / name, content)
    assert read_classes(source, "" if is_in_source else path) == CLASSES


@pytest.mark.parametrize(
    "names", [("30 zone", "50 zone", "Stop, all way"), ("Limit 30", "Zone 50", "End 70")]
)
def test_list_keeps_commas_and_numbers(tmp_path, names):
    path = write_file(tmp_path / "names.txt", "\n".join(names))
    assert read_classes(write_source(tmp_path / "data", IMAGE_NAMES), path) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Names\nStop\nZone\nGive way", "names classes 0 to 3"),
        ("ClassId,SignName\n0,Stop\n1,Zone", "names classes 0 to 1"),
        ("Stop\nZone\nstop", "two classes the name 'Stop'"),
        ("id,name\n0,Stop\n0,Zone", "distinct class numbers"),
    ],
)
def test_names_file_that_does_not_fit_is_an_error(tmp_path, content, message):
    path = write_file(tmp_path / "names.txt", content)
    with pytest.raises(UserError, match=message):
        read_classes(write_source(tmp_path / "data", IMAGE_NAMES), path)


@pytest.mark.parametrize(
    "text_files",
    [{"classes.txt": "Names\na\nb\nc"}, {"names_de.txt": "a\nb\nc", "names_en.txt": "d\ne\nf"}],
)
def test_doubtful_tables_in_the_source_are_named_and_not_applied(tmp_path, text_files):
    assert read_classes(write_source(tmp_path, IMAGE_NAMES, text_files)) == ("0", "1", "2")
    assert all(name in read_manifest(tmp_path).notes[0] for name in text_files)


def test_repeated_names_in_the_source_stay_distinct_classes(tmp_path):
    write_source(tmp_path, IMAGE_NAMES, {"labels.csv": "ClassId,Name\n0,Bend\n1,Stop\n2,Bend"})
    assert read_classes(tmp_path) == ("Bend [0]", "Stop", "Bend [2]")


def test_gtsrb_table_in_other_words_gives_the_standard_names(tmp_path):
    rows = [f"{class_id},{name} sign" for class_id, name in enumerate(signs.NAMES)]
    write_source(tmp_path, IMAGE_NAMES, {"signnames.csv": "\n".join(["ClassId,SignName", *rows])})
    assert read_classes(tmp_path) == signs.NAMES[:3]


def test_numbers_sort_numerically_and_case_is_ignored(tmp_path):
    write_source(tmp_path, [f"{name}/0.png" for name in ("10", "2", "b", "A")] + ["a/1.png"])
    assert read_classes(tmp_path) == ("2", "10", "A", "b")
