"""YOLO, COCO, Pascal VOC and gt.txt. Images are 100 x 50, and most have one sign at BOX."""

import json

import pytest
from helpers import create_data_config, draw_photo, open_data, write_file, write_zip
from PIL import Image
from source_helpers import read_classes, read_manifest

from tsr_jax import UserError, images
from tsr_jax.data import archives, cache, splits
from tsr_jax.data.readers import scenes

BOX = (10, 5, 29, 24)
STOP = [(BOX, "stop")]
YOLO_LINE = "0 0.2 0.3 0.2 0.4\n"
IMAGE = images.encode_image(Image.new("RGB", (100, 50)), "PNG")


def write_source(root, image_names, text_files):
    for name, content in (dict.fromkeys(image_names, IMAGE) | text_files).items():
        write_file(root / name, content)
    return root


def read_scenes(root):
    return scenes.read_manifest(archives.list_files(root), "data")


def read_boxes(root):
    return {scene.file.name: scene.boxes for scene in read_scenes(root).scenes}


def read_splits(root):
    return {scene.file.name: scene.split for scene in read_scenes(root).scenes}


def format_voc(corners=(11, 6, 30, 25), size=(100, 50), filename="", name="stop", extra=""):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return (
        f"<annotation><filename>{filename}</filename><size><width>{size[0]}</width><height>"
        f"{size[1]}</height></size><object><name>{name}</name>{extra}<bndbox>{box}</bndbox>"
        "</object></annotation>"
    )


def format_coco(paths, objects=({},), categories=((7, "stop"),)):
    """The `objects` override a stop sign at BOX in the first image."""
    default = {"image_id": 0, "category_id": 7, "bbox": [10, 5, 20, 20]}
    content = {
        "images": [{"id": index, "file_name": path} for index, path in enumerate(paths)],
        "annotations": [default | fields for fields in objects],
        "categories": [{"id": key, "name": name} for key, name in categories],
    }
    return json.dumps(content)


@pytest.mark.parametrize(
    "content",
    [
        YOLO_LINE * 2,
        "\ufeff\r\n0.0\t0,2  0,3 0,2 0,4 \r\n",
        YOLO_LINE.encode("utf-16"),
        "# A polygon\n0 0.1 0.1 0.3 0.2 0.25 0.5",
        "0 0.2 0.1 0.3 0.3 2e-1 0.5 0.1 0.3\n0 0.5 0.5 0 0",
    ],
)
def test_yolo_boxes_polygons_and_oriented_boxes(tmp_path, content):
    write_source(tmp_path, ["a.png"], {"a.txt": content, "classes.txt": "stop\n"})
    assert read_boxes(tmp_path) == {"a.png": STOP}


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("data.yaml", "val: .\rnames: [no, on]", "no"),
        ("data.yaml", "names:\n  1: b\n  0: 'a: b'", "a: b"),
        ("data.yaml", '{"names": ["030", "50"]}', "30"),
        ("data.yaml", "names: [Unknown sign]", "-1"),
        ("obj.names", "Limit 30\r\nLimit 50\r\n", "Limit 30"),
        ("_darknet.labels", "30\n50", "30"),
        ("notes.md", "stop", "0"),
    ],
)
def test_yolo_class_names(tmp_path, name, content, label):
    write_source(tmp_path, ["images/a.png"], {"labels/a.txt": YOLO_LINE, name: content})
    assert read_boxes(tmp_path) == {"images/a.png": [(BOX, label)]}


@pytest.mark.parametrize(
    "configs",
    [
        {"data.yaml": "train: /home/train/old/x/images\nval: C:\\old\\y\\images\nnames: [a]"},
        {"data.yaml": "train: ../x/images\nval: [../y/images]\ntest:\nnames: [a]"},
        {"cfg/data.yaml": "path: ../datasets/old\ntrain: x\nval: y/images\nnames: [a]"},
        {"data.yaml": "train: 1.txt\nval: 2.txt\nnc: 1"}
        | {"1.txt": "./x/images/0.png", "2.txt": "/old/y/images/0.png"},
        {"obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\n"}
        | {"train.txt": "data/x/images/0.png\n", "test.txt": "data/y/images/0.png\n"},
        {"autosplit_train.txt": "x/images/0.png", "autosplit_val.txt": "y/images/0.png"},
    ],
)
def test_yolo_splits_with_stale_paths(tmp_path, configs):
    labels = {"x/labels/0.txt": YOLO_LINE, "y/labels/0.txt": ""}
    write_source(tmp_path / "data", ["x/images/0.png", "y/images/0.png"], labels | configs)
    for source in tmp_path / "data", write_zip(tmp_path / "data", tmp_path / "data.zip"):
        assert read_splits(source) == {"x/images/0.png": "train", "y/images/0.png": "validation"}
        assert read_boxes(source)["y/images/0.png"] == [] and read_scenes(source).notes == []


def test_yolo_names_every_file_that_it_does_not_use_as_given(tmp_path):
    image_names = ["images/train/a.png", "images/train/empty.png", "images/test/unlabeled.png"]
    config = "train: images/train\nval: images/train\ntest: old/holdout/images\nnames: [stop]"
    write_source(tmp_path, image_names, {"labels/train/a.txt": YOLO_LINE, "data.yaml": config})
    write_file(tmp_path / "labels/train.cache", "x")
    assert read_splits(tmp_path) == dict.fromkeys(image_names[:2], "train")
    notes = "\n".join(read_scenes(tmp_path).notes)
    for expected in ("holdout/images for test", "used only for train", "empty.png", "train.cache"):
        assert expected in notes
    assert "Not used, for lack of a label (1): images/test/unlabeled.png" in notes


def test_yolo_keypoints_are_not_a_polygon(tmp_path):
    config = "names: [stop]\nkpt_shape: [1, 2]"
    write_source(tmp_path, ["a.png"], {"a.txt": YOLO_LINE[:-1] + " 0.9 0.9", "data.yaml": config})
    assert read_boxes(tmp_path) == {"a.png": STOP}


def test_coco_with_a_file_for_each_split(tmp_path):
    objects = [{"bbox": [], "segmentation": [[10, 5, 30, 5], [30, 25]], "image_id": "0"}]
    objects += [{"bbox": [50, 0, 60, 9.6], "iscrowd": 1}, {"bbox": [0, 0, 2, 2], "ignore": True}]
    text_files = {
        "annotations/instances_train2017.json": format_coco(["0.png", "1.png"], objects),
        # Roboflow's category 0 has no boxes, and may repeat a name.
        "test/_annotations.coco.json": format_coco(
            ["0.png"], [{"category_id": 2}], [(0, "stop"), (2, "stop")]
        ),
        "annotations/captions.json": '{"images": [], "annotations": []}',
    }
    image_names = ["test/0.png", "train2017/0.png", "train2017/1.png", "train2017/2.png"]
    result = read_scenes(write_source(tmp_path, image_names, text_files))
    assert [scene[1:4] for scene in result.scenes] == [
        ("test", STOP, []),
        ("train", STOP, [(50, 0, 99, 9), (0, 0, 1, 1)]),
        ("train", [], []),
    ]
    assert "train2017/2.png" in result.notes[0] and "captions.json" in result.notes[1]
    assert read_classes(tmp_path) == ("stop",)


def test_voc_devkit(tmp_path):
    part = "<part><name>pole</name><bndbox><xmin>1</xmin></bndbox></part>"
    text_files = {
        "Annotations/a.xml": format_voc(filename="b.png", extra=part),
        "Annotations/b.xml": format_voc(extra="<difficult>1</difficult>"),
        "Annotations/renamed.xml": format_voc(("10.9", "6,2", 30.4, 25), filename="C:\\old\\c.png"),
        "Annotations/d.xml": "\n<?xml version='1.0'?><annotation><size/></annotation>",
        "Annotations/e.xml": format_voc(),
        "ImageSets/Main/trainval.txt": "a\nb\nd\n",
        "ImageSets/Main/val.txt": "b\n",
        "ImageSets/Main/test.txt": "c\n",
        "ImageSets/Main/stop_test.txt": "a -1\nc  1\n",
        "ImageSets/Segmentation/test.txt": "a\n",
    }
    image_names = [*(f"JPEGImages/{stem}.png" for stem in "abcdef"), "SegmentationClass/a.png"]
    result = read_scenes(write_source(tmp_path, image_names, text_files))
    assert [scene[1:4] for scene in result.scenes] == [
        ("train", STOP, []),
        ("validation", [], [BOX]),
        ("test", STOP, []),
        ("train", [], []),
    ]
    for name in ("e.png", "f.png", "SegmentationClass/a.png", "stop_test.txt"):
        assert name in " ".join(result.notes)


@pytest.mark.parametrize(
    ("corners", "size", "expected", "note"),
    [
        ((11, 6, 30, 25), (0, ""), BOX, ""),
        ((0, 0, 101, 50), (101, 50), (0, 0, 99, 49), ""),
        ((11, 6, 30, 25), (50, 100), BOX, "was ignored"),
        ((11, 6, 30, 25), (20, 10), BOX, "was ignored"),
        ((101, 51, 200, 100), (200, 100), (50, 25, 99, 49), "rescaled"),
    ],
)
def test_voc_with_a_wrong_size(tmp_path, corners, size, expected, note):
    result = read_scenes(write_source(tmp_path, ["a.png"], {"a.xml": format_voc(corners, size)}))
    assert result.scenes[0].boxes == [(expected, "stop")]
    assert [note in text for text in result.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", YOLO_LINE),
        ("a.xml", format_voc()),
        ("a.xml", format_voc((6, 71, 25, 90), size=(50, 100))),
    ],
)
def test_boxes_are_in_the_upright_image(tmp_path, name, content):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (50, 100)).save(tmp_path / "a.jpg", exif=exif)
    write_file(tmp_path / name, content)
    assert read_boxes(tmp_path)["a.jpg"][0][0] == BOX


@pytest.mark.parametrize(
    ("text_files", "message"),
    [
        ({"a.txt": "0 20 15 20 20"}, "a.txt, line 1: 20 is not a fraction"),
        ({"a.txt": YOLO_LINE + "0 0.9 0.2 0.3 0.2 0.4"}, "line 2: it has 6 .* no confidence"),
        ({"a.txt": YOLO_LINE + "0 nan 0 1 1"}, "line 2: expected numbers"),
        ({"a.txt": "2 0.2 0.3 0.2 0.4", "obj.names": "a\nb"}, "'2' is not one of the 2 class"),
        ({"a.txt": YOLO_LINE, "lost.txt": YOLO_LINE}, "lost.txt: its image is missing"),
        ({"a.txt": YOLO_LINE, "a.jpg": IMAGE}, "could be a.jpg or a.png"),
        ({"a.txt": YOLO_LINE, "old/a.txt": ""}, "a.txt and old/a.txt give a.png different boxes"),
        ({"a.txt": YOLO_LINE, "a.png": "text"}, "a.png: it is not an image"),
        ({"a.txt": YOLO_LINE, "train.txt": "a.png\nb.png"}, "train.txt, line 2: b.png is missing"),
        ({"a.txt": YOLO_LINE, "x.yaml": "names: [a"}, "x.yaml is not valid YAML"),
        ({"a.txt": YOLO_LINE, "x.yaml": "names: [a]\nnc: 2"}, "nc: 2, but 1 names"),
        ({"a.txt": YOLO_LINE, "x.yaml": "names: [a]", "x.names": "b"}, "'b' in x.names, but 'a'"),
        ({"a.txt": YOLO_LINE, "a.xml": format_voc()}, r"YOLO \(a.txt\) and Pascal VOC \(a.xml\)"),
        ({"a.xml": format_voc()[:-3]}, "a.xml is not valid XML"),
        ({"a.xml": format_voc((30, 6, 11, 25))}, "object 1: the box has a negative width"),
        ({"a.xml": format_voc((111, 6, 130, 25))}, "object 1: the box lies outside a.png"),
        ({"a.xml": format_voc((0.1, 0.1, 0.3, 0.5))}, "fractions of the image"),
        ({"a.xml": format_voc(size=(200, 100))}, "a.xml, a.png: .* If the image was resized"),
        ({"a.xml": format_voc(name=" ")}, "the class name is empty"),
        ({"x.json": format_coco(["a.png"], categories=[(7, "\x1b[1m")])}, "control character"),
        ({"x.json": format_coco(["a.png"])[:-1]}, "x.json is not valid JSON"),
        ({"x.json": format_coco(["b.png"])}, "x.json, image 0: b.png is missing"),
        ({"x.json": format_coco(["a.png"], [{"category_id": 1}])}, "not define the category_id 1"),
        ({"x.json": format_coco(["a.png"], [{"bbox": None}])}, 'neither a "bbox"'),
        ({"x.json": format_coco(["a.png"], categories=[(7, "a"), (7, "b")])}, "two categories"),
        (dict.fromkeys(["train.json", "test.json"], format_coco(["a.png"])), "different splits"),
        ({"gt.txt": "a.png;9;9;3;3;1\nb.png;1;1;9;9;1"}, r"(?s)row 1: .*box.*row 2: .*b.png"),
        ({"a.txt": YOLO_LINE, "x.yaml": " " * 1_000_001}, "x.yaml is larger than the limit"),
        ({"a.txt": "Title\n" + YOLO_LINE}, r"Found no boxes.*\n  Not used: a.txt"),
    ],
)
def test_an_invalid_source_is_an_error_that_names_the_cause(tmp_path, text_files, message):
    with pytest.raises(UserError, match=message):
        read_scenes(write_source(tmp_path, ["a.png"], text_files))


@pytest.mark.parametrize(
    "content",
    [
        "a.ppm;1;2;30;40;7\na.ppm;1;2;30;40;7\n",
        "\ufeffOur scenes\r\n\r\nA.PPM,1,2,30,40,07\r\n",
        "a.png\t1\t2\t30\t40\t7",
        "class;file;right;bottom;left;top\n7;a.png;30;40;1;2",
    ],
)
def test_gt_text_dialects(tmp_path, content):
    write_source(tmp_path, ["a.png", "empty.png", "07/crop.png"], {"gt.txt": content})
    assert read_boxes(tmp_path) == {"a.png": [((1, 2, 30, 40), "7")], "empty.png": []}


def test_a_table_beside_voc_files_gives_a_classifier_its_labels(tmp_path):
    write_source(tmp_path, ["a.png"], {"a.xml": format_voc(), "x.csv": "file,label\na.png,other"})
    result = read_manifest(tmp_path)
    assert result.labels == {"other"} and "a.xml" in result.notes[0]


def test_crops_and_copies_of_one_scene_share_a_split(tmp_path):
    for index in range(12):
        name = f"{index // 2}_png.rf.{index}" if index < 8 else str(index)
        write_file(tmp_path / f"images/{name}.png", draw_photo(index).resize((64, 64)))
        write_file(tmp_path / f"labels/{name}.txt", "0 .3 .3 .5 .5\n2 .7 .7 .5 .5")
    write_file(tmp_path / "data.yaml", "names: [z, unused, a]")
    data_config = create_data_config(tmp_path, validation=0.4)
    crops = open_data(tmp_path, for_training=True)
    assert (crops.classes, crops.class_labels, len(crops.labels)) == (("z", "a"), ("0", "2"), 24)
    for dataset in crops, cache.open_scenes(data_config, 32)[0]:
        split = splits.split_dataset(dataset, data_config)
        train, validation = (
            {dataset.files[index].partition(".rf.")[0] for index in indices}
            for indices in (split.train, split.validation)
        )
        assert train and validation and not train & validation
