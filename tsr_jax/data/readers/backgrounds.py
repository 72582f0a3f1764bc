"""Crops regions without signs from training scenes, as outliers for a classifier."""

import numpy as np

from tsr_jax import images, signs
from tsr_jax.data.manifest import Record, SourceManifest
from tsr_jax.data.readers.scene_formats.scene_manifest import Scene, SceneManifest
from tsr_jax.errors import UserError

_CROPS_PER_SCENE = 4
_MIN_CROP_SIZE = 32
_MAX_STORED_SIZE = 160


def read_manifest(scene_manifest: SceneManifest) -> SourceManifest:
    result = SourceManifest(format_name="backgrounds of scenes with gt.txt")
    scenes, result.notes = scene_manifest.scenes, list(scene_manifest.notes)
    for seed, scene in enumerate(scene for scene in scenes if scene.split == "train"):
        try:
            result.records += _crop_backgrounds(scene, np.random.default_rng(seed))
        except UserError as error:
            result.problems.append(f"{scene.file.name}: {error}.")
    return result


def _crop_backgrounds(scene: Scene, rng: np.random.Generator) -> list[Record]:
    image, records = images.read(scene.file.read()), []
    max_size = max(1, min(image.size) // 2)
    sizes = np.geomspace(min(_MIN_CROP_SIZE, max_size), max_size, _CROPS_PER_SCENE)
    for size in sizes.astype(int).tolist():
        x, y = rng.integers(0, np.subtract(image.size, size)).tolist()
        if all(
            right < x or bottom < y or left > x + size or top > y + size
            for (left, top, right, bottom), _ in scene.boxes
        ):
            crop = image.crop((x, y, x + size, y + size)).reduce(1 + size // _MAX_STORED_SIZE)
            name = f"{scene.file.name} at {x}, {y}"
            records.append(Record(name, images.encode_image(crop), str(signs.NO_CLASS), "train"))
    return records
