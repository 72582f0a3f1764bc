"""What the readers' boxes, groups and errors become in a prepared dataset."""

import pytest
from helpers import create_data_config, draw_photo, open_data, write_file
from PIL import Image

from tsr_jax import UserError
from tsr_jax.data import archives, splits


def test_boxes_are_cropped_and_groups_stay_in_one_split(tmp_path):
    rows = ["image,class,xmin,ymin,xmax,ymax,group"]
    for video in range(4):
        scene = Image.new("RGB", (200, 100))
        scene.paste(draw_photo(14, video).resize((48, 48)), (16, 16))
        scene.paste(draw_photo(38, video).resize((48, 48)), (116, 16))
        write_file(tmp_path / f"{video}.png", scene)
        rows += [f"{video}.png,a,20,20,59,59,v{video}", f"{video}.png,b,120,20,159,59,v{video}"]
    write_file(tmp_path / "boxes.csv", "\n".join(rows))
    dataset = open_data(tmp_path)
    crops = dataset.load_images(48)[dataset.labels == 0]
    assert set(map(bytes, crops)) == {
        draw_photo(14, i).resize((48, 48)).tobytes() for i in range(4)
    }
    validation = splits.split_dataset(dataset, create_data_config(tmp_path)).validation
    assert len(validation) == 2 and len({dataset.files[index] for index in validation}) == 1


def test_all_errors_come_in_one_message_and_no_file_changes(tmp_path):
    for label, name in enumerate(["a.png", "blank.png", "late.png"]):
        write_file(tmp_path / name, draw_photo(label))
    write_file(tmp_path / "broken.png", b"not an image")
    rows = ["a.png,a,train", "a.png,b,train", "gone.png,a,train", "broken.png,a,train"]
    rows += ["late.png,c,test", "blank.png,,train"]
    write_file(tmp_path / "labels.csv", "\n".join(["file,label,split", *rows]))
    files_before = archives.list_files(tmp_path)
    for _ in range(2):
        with pytest.raises(UserError) as error:
            open_data(tmp_path, for_training=True)
        for message in (
            "row 3 conflicts with labels.csv, row 2",
            "row 4: gone.png is missing",
            "broken.png: it is not an image",
            "Class c has no training image",
            "row 7: the label is empty",
        ):
            assert message in str(error.value)
    assert archives.list_files(tmp_path) == files_before
