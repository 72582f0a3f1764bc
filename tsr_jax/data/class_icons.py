"""One representative image for each class, for reports."""

import numpy as np
from PIL import Image

from tsr_jax import images, signs
from tsr_jax.data import drawing
from tsr_jax.data.dataset import Dataset


def get_class_icons(
    dataset: Dataset, image_size: int, classes: tuple[str, ...]
) -> list[Image.Image | None]:
    """The source's pictogram or template, else the drawn sign, else the class's widest image."""
    pixels, pictograms = dataset.load_images(image_size), dataset.get_indices("pictogram")

    def get_icon(class_index: int, label: int) -> Image.Image | None:
        indices = np.flatnonzero((dataset.labels == label) & (label != signs.NO_CLASS))
        if len(class_pictograms := np.intersect1d(indices, pictograms)):
            return Image.fromarray(pixels[class_pictograms[0]])
        if label != signs.NO_CLASS and (template := dataset.get_template(label)):
            return images.read(template)
        if signs.has_gtsrb_classes(classes) and class_index < len(signs.NAMES):
            return images.read(drawing.sign(class_index))
        if len(indices):
            return Image.fromarray(pixels[indices[dataset.image_info["width"][indices].argmax()]])
        return None

    labels = signs.match_classes(classes, dataset.classes)
    return [get_icon(class_index, label) for class_index, label in enumerate(labels)]
