"""Label files as tools export them and as people save them."""

import json
import random

import pytest
from source_helpers import read_labels, read_manifest, write_source

from tsr_jax import UserError

CLEAN = "file,label\nphotos/a 1.png,Arrêt\nphotos/é.png,7\n"
SYSTEM_FILES = ("photos/Thumbs.db", ".DS_Store", "__MACOSX/photos/._é.png", "photos/._a 1.png")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", newline) for newline in ("\r\n", "\r", "\n\n,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("photos/", "C:\\Users\\me\\Photos\\"),
        CLEAN.replace("photos", "./Photos"),
        CLEAN.replace("photos/", ""),
        CLEAN.replace(".png", ""),
        CLEAN.replace(".png", ".ppm"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("7", "07"),
        CLEAN.replace("7", "7.0"),
        CLEAN.replace("7", "7.000000e+00"),
        CLEAN.replace("file,label", "photo,target"),
        CLEAN.replace("file,label\n", ""),
        "Our signs, May\n\n" + CLEAN,
        CLEAN + "photos/é.png,07\n",
        'Note,"Class ID",FileName\n"x, y",Arrêt,"photos/a 1.png"\n,7,photos/é.png',
    ],
)
def test_saved_forms_of_a_table_are_equivalent(tmp_path, content):
    text_files = dict.fromkeys(SYSTEM_FILES, b"\0\1") | {"Labels.CSV": content}
    write_source(tmp_path, ["photos/a 1.png", "photos/é.png"], text_files)
    assert read_labels(tmp_path) == {"photos/a 1.png": "train:Arrêt", "photos/é.png": "train:7"}
    assert not read_manifest(tmp_path).notes


def create_task(name, *choices):
    result = [{"type": "choices", "value": {"choices": [choice]}} for choice in choices]
    return {"id": 1, "data": {"image": name}, "annotations": [{"result": result}]}


ROWS = [("a.png", "Give way"), ("b.png", "left"), ("c.png", "left")]
EXPORTS = {
    "img/_classes.csv": "filename, Give way, left, Unlabeled\n"
    "a.png, 1, 0, 0\nb.png, 0, 1, 0\nc.png, 0, 1, 0\nd.png, 0, 0, 1",
    "one_hot.csv": "image_id,Give way,left\na,1,0\nb,0,1\nc,0.0,1.0",
    "kaggle.csv": "id,target\na,Give way\nb,left\nc,left",
    "list.txt": "img/a.png Give way\nimg/b.png\tleft\nimg/c.png  left",
    "labels.csv": "id;class_name\na;Give way\nb;left\nc;left",
    "labels.txt": "a;Give way\nb;left\nc;left",
    "reversed.csv": "Give way,a.png\nleft,b.png\nleft,c.png",
    "automl.csv": "\n".join(f"TRAIN,gs://bucket/x/{name},{label}" for name, label in ROWS),
    "project-1.csv": "annotation_id,annotator,kind,created_at,id,image,lead_time\n"
    "1,1,Give way,2025,1,/data/upload/1/0a1b2c3d-a.png,1.5\n"
    "2,1,left,2025,2,/data/local-files/?d=old%20disk/b.png,1.5\n"
    "3,1,left,2025,3,https://example.org/c.png?token=1,1.5\n"
    "4,1,,2025,4,/data/upload/1/0a1b2c3d-d.png,1.5",
    "project-1.json": json.dumps(
        [*(create_task(f"/data/upload/1/0a1b2c3d-{n}", c) for n, c in ROWS), create_task("d.png")]
    ),
    "min.json": json.dumps([{"image": name, "choice": label, "id": 1} for name, label in ROWS]),
    "img/metadata.jsonl": "\n".join(json.dumps({"file_name": n, "label": c}) for n, c in ROWS),
    "img/metadata.csv": "file_name,label\na.png,Give way\nb.png,left\nc.png,left",
    "map.json": json.dumps(dict(ROWS)),
    "annotations.xml": "<annotations><image name='d.png'/>"
    + "".join(f"<image name='{n}' subset='default'><tag label='{c}'/></image>" for n, c in ROWS)
    + "</annotations>",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_its_labels_and_names_the_unlabeled_image(tmp_path, name):
    write_source(tmp_path, [f"img/{stem}.png" for stem in "abcd"], {name: EXPORTS[name]})
    assert read_labels(tmp_path) == {f"img/{name}": f"train:{label}" for name, label in ROWS}
    [note] = read_manifest(tmp_path).notes
    assert "img/d.png" in note


@pytest.mark.parametrize(
    "content",
    [
        "image,class,xmin,ymin,xmax,ymax\na.png,7,10,20,39,59",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,99,99,7,10,20,39,59",
        "file,x,y,width,height,label\na.png,10,20,30,40,7",
        "file,width,height,x,y,w,h,label\na.png,99,99,10,20,30,40,7",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n7,10,20,30,40,a.png",
        "file,x_center,y_center,width,height,label\na.png,25,40,30,40,7",
        "file,x0,y0,x1,y1,label\na.png,10,20,39,59,7",
        "file;left;top;right;bottom;label\na.png;10,125;20;39,125;58,75;7",
        "a.png;99;99;10;20;39;59;7;",
        "a.png;9.9E+01;99;1E+01;20;39;59;7",
        "Filename;Annotation tag;Upper left corner X;Upper left corner Y;Lower right corner X;"
        "Lower right corner Y;Occluded,On another road;Origin track\na.png;7;10;20;39;59;0,0;x.avi",
    ],
)
def test_box_conventions_give_one_inclusive_box(tmp_path, content):
    source_manifest = read_manifest(write_source(tmp_path, ["a.png"], {"boxes.csv": content}))
    assert [(r.label, r.box) for r in source_manifest.records] == [("7", (10, 20, 39, 59))]
    assert source_manifest.is_cropped


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "file,label\n0.png,x", "row 2: 0.png could be a/0.png or b/0.png"),
        ("x.csv", "file,label\na/0.png,x,y", "row 2 has more cells"),
        ("x.csv", "file,label,label\na/0.png,x,y", "row 2: two label columns disagree"),
        ("x.csv", "file,label,class\na/0.png,x,1\nb/0.png,x,2", "label and class give different"),
        ("x.csv", "file,kind\na/0.png,x\nb/0.png,y", "x.csv .* no label column among file, kind"),
        ("x.csv", "a/0.png,1,2,30,40,x\nb/0.png,1,2,30,40,y", "x.csv .* no header"),
        ("x.csv", "file,label\na/0.png,N/A\nb/0.png,y", "row 2: the label is empty"),
        ("x.csv", "file,label\na/0.png,#REF!\nb/0.png,y", "row 2: .* spreadsheet error"),
        ("x.csv", "file,label\na/0.png,Give way\nb/0.png,give_way.", "look like one class"),
        ("x.csv", 'file,label\na/0.png,"x\nb/0.png,y', "close its quotes"),
        ("x.csv", "file,label\na/0.png,-5", "row 2: the label -5 is out of range"),
        ("x.csv", "file,label,split\na/0.png,x,later", "the split 'later'"),
        ("x.csv", "file,label\na/0.png,x\na/0.png,y", "row 3 conflicts with x.csv, row 2"),
        ("x.csv", 'file,label,bbox\na/0.png,x,"[1,2,30,40]"', "box columns bbox"),
        ("x.csv", "file,label,x,y,w,h\na/0.png,x,.5,.5,.2,.2", "in pixels"),
        ("x.csv", 'file,label,x,y,w,h\na/0.png,x,"1,010",200,30,30', "thousands"),
        ("x.csv", "file,label,x1,y1,x2,y2\na/0.png,x,1.010,200,3.500,900", "thousands"),
        ("_classes.csv", "filename,x,y\na/0.png,1,1\nb/0.png,0,1", "row 2: .* is not one class"),
        ("x.txt", "a/0.png 0 2\nb/0.png 1", "x.txt .* no header"),
        ("x.json", json.dumps([create_task("a/0.png", "x", "y")]), "conflicts"),
        ("x.json", '{"train": ["a/0.png"], "test": ["b/0.png"]}', "x.json lists images"),
        ("x.json", '[{"file": "a/0.png", "label"', "x.json .* not valid JSON"),
        ("x.xml", "<labels><item>a/0.png</item></labels>", "x.xml lists images"),
        ("x.xlsx", "PK", "x.xlsx .* Save it as CSV"),
        ("b/0.json", '{"shapes": [], "imagePath": "0.png"}', "LabelMe detection labels"),
    ],
)
def test_ambiguous_table_is_an_error_and_not_class_directories(tmp_path, name, content, message):
    write_source(tmp_path, ["a/0.png", "b/0.png"], {name: content})
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("table_name", "template", "present", "namesake"),
    [
        ("test/labels.csv", "{}.png", "test/{}.png", "train/4.png"),
        ("test/labels.csv", "{}.png", "test/images/{}.png", "other/4.png"),
        ("test.csv", "{}", "test/{}.png", "unlabeled/4.png"),
        ("labels.csv", "{}.png", "{}.png", "backup/4.png"),
        ("labels.csv", "{}.png", "{}.png", "4.jpg"),
        ("labels.csv", "a/{}.png", "a/{}.png", "4.png"),
        ("labels.csv", "/home/me/a/{}.png", "data/a/{}.png", "data/b/4.png"),
    ],
)
def test_namesake_does_not_replace_a_missing_image(
    tmp_path, table_name, template, present, namesake
):
    rows = ["file,label", *(f"{template.format(index)},x" for index in range(1, 5))]
    image_names = [*map(present.format, range(1, 4)), namesake]
    write_source(tmp_path, image_names, {table_name: "\n".join(rows)})
    with pytest.raises(UserError, match=r"1 error .*\n.*row 5: \S*4(.png)? is missing"):
        read_manifest(tmp_path)


def test_ids_resolve_in_the_directory_of_their_split(tmp_path):
    text_files = {
        "train.csv": "id,label\n1,x\n2,x\n3,y",
        "val.csv": "id,label\n4,y\n5,y",
        "test.csv": "id\n1\n2",
        "sample_submission.csv": "id,label\n1,x\n2,x",
    }
    image_names = [*(f"train/00{index}.png" for index in range(1, 6)), "test/001.png"]
    labels = read_labels(write_source(tmp_path, image_names, text_files))
    assert [labels.get(name) for name in image_names] == [
        *("train:x", "train:x", "train:y", "validation:y", "validation:y", None)
    ]
    notes = "\n".join(read_manifest(tmp_path).notes)
    assert all(name in notes for name in ("test.csv", "sample_submission.csv", "test/001.png"))


@pytest.mark.parametrize("content", ["1 0\n2 1\n3 0", "id;label\n1;0\n2;1\n3;0"])
def test_numeric_ids_and_labels_are_not_class_names(tmp_path, content):
    write_source(tmp_path, ["1.png", "2.png", "3.png"], {"labels.txt": content})
    assert read_labels(tmp_path) == {"1.png": "train:0", "2.png": "train:1", "3.png": "train:0"}


def test_column_of_split_names_is_the_split_under_any_heading(tmp_path):
    write_source(tmp_path, ["1.png", "2.png"], {"x.csv": "file,label,phase\n1,a,Train\n2,a,test"})
    assert read_labels(tmp_path) == {"1.png": "train:a", "2.png": "test:a"}


def test_image_directory_gives_the_split_unless_it_is_the_class(tmp_path):
    rows = "file,label\ntest/1.png,a\ntrain/1.png,a\ntrain/Test track/1.png,Test track"
    names = [f"training data/{row.split(',')[0]}" for row in rows.splitlines()[1:]]
    labels = read_labels(write_source(tmp_path, names, {"training data/labels.csv": rows}))
    assert [labels[name] for name in names] == ["test:a", "train:a", "train:Test track"]


def test_table_and_class_directories_cover_different_splits(tmp_path):
    image_names = ["Train/1/0.png", "Train/2/0.png", "Test/0.png"]
    write_source(tmp_path, image_names, {"Test.csv": "Path,ClassId\nTest/0.png,2"})
    assert read_labels(tmp_path) == dict(
        zip(image_names, ["train:1", "train:2", "test:2"], strict=True)
    )


def test_tables_without_labels_split_and_group_class_directories(tmp_path):
    text_files = {"test.txt": "a/0.png\nb/0.png", "groups.csv": "file,group\na/1.png,G\nb/1.png,g"}
    write_source(tmp_path, ["a/0.png", "a/1.png", "a/2.png", "b/0.png", "b/1.png"], text_files)
    records = {r.name: (r.label, r.split, r.group) for r in read_manifest(tmp_path).records}
    assert records == {
        "a/0.png": ("a", "test", ""),
        "a/1.png": ("a", "train", "g"),
        "a/2.png": ("a", "train", ""),
        "b/0.png": ("b", "test", ""),
        "b/1.png": ("b", "train", "g"),
    }


def test_split_lists_apply_to_a_label_table_and_must_not_overlap(tmp_path):
    text_files = {"labels.csv": "file,label\n1.png,a\n2.png,b\n3.png,b", "test.txt": "1.png\n2.png"}
    write_source(tmp_path, ["1.png", "2.png", "3.png"], text_files)
    assert read_labels(tmp_path) == {"1.png": "test:a", "2.png": "test:b", "3.png": "train:b"}
    with pytest.raises(UserError, match="train.txt, row 1 conflicts with test.txt, row 2"):
        read_manifest(write_source(tmp_path, [], {"train.txt": "2.png\n3.png"}))


@pytest.mark.parametrize("seed", range(20))
def test_every_image_and_table_is_used_or_named(tmp_path, seed):
    rng = random.Random(seed)
    directories = ["", "a/", "b/", "images/", "test/", "train/a/", "train/b/", "val/a/", "x/y/"]
    image_names = [f"{name}{index}.png" for index, name in enumerate(rng.sample(directories, 4))]
    tables = {
        "labels.csv": "file,label\n" + "\n".join(f"{n},a" for n in rng.sample(image_names, 2)),
        "notes.txt": f"Taken in May.\n{image_names[0]} is blurred.\nThe others are sharp.",
        "cameras.csv": "camera,lens\nfront,wide",
        "extra.tar": "binary",
    }
    tables = dict(rng.sample(sorted(tables.items()), 2))
    try:
        source_manifest = read_manifest(write_source(tmp_path, image_names, tables))
        accounted = [*(record.name for record in source_manifest.records), *source_manifest.notes]
    except UserError as error:
        accounted = [str(error)]
    for name in [*image_names, *tables.keys() - {"labels.csv"}]:
        assert name in "\n".join(accounted)
