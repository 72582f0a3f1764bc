"""Saves a detector's false positives on training scenes, as outliers for a classifier.

    python examples/mine_outliers.py SCENES DETECTOR OUTPUT_DIRECTORY

Then add OUTPUT_DIRECTORY to config.data.extra.
"""

import sys
from pathlib import Path

from tsr_jax import boxes, images, model_file, runtime
from tsr_jax.data import archives
from tsr_jax.data.readers import scenes
from tsr_jax.training import pseudo_labels

source, detector, output_directory = sys.argv[1:]
runtime.configure_process()
outlier_directory = Path(output_directory, "-1")
outlier_directory.mkdir(parents=True)
find_candidates = pseudo_labels.create_candidate_finder(
    model_file.read_model(model_file.find_model_file(detector))
)
for scene_index, scene in enumerate(scenes.read_scenes(archives.list_files(Path(source)))):
    if scene.split == "train":
        image = images.read(scene.file.read())
        annotated = boxes.convert_to_edges([box for box, _ in scene.boxes] + scene.ignored_boxes)
        for index, edges in enumerate(find_candidates(image, annotated)[1]):
            crop = images.crop_sign(image, boxes.convert_to_box(edges))
            crop.save(outlier_directory / f"{scene_index:05}-{index}.png")
