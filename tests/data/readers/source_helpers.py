"""Writes small sources and reads their manifests, without preparing a dataset."""

import io

from helpers import write_file
from PIL import Image

from tsr_jax.data import archives, manifest, readers
from tsr_jax.data.readers import class_names


def write_source(root, image_names=(), text_files=None):
    """Writes a different image for each name, and each of `text_files` with its content."""
    for index, name in enumerate(image_names):
        Image.new("RGB", (8, 8), (index % 256, index // 256, 0)).save(buffer := io.BytesIO(), "BMP")
        write_file(root / name, buffer.getvalue())
    for name, content in (text_files or {}).items():
        write_file(root / name, content)
    return root


def read_manifest(root):
    source_manifest = readers.read_source(archives.list_files(root), str(root))
    manifest.raise_data_errors(str(root), source_manifest.problems)
    return source_manifest


def read_labels(root):
    """Maps each image to "split:label"."""
    return {record.name: f"{record.split}:{record.label}" for record in read_manifest(root).records}


def read_classes(root, names_file=""):
    source_manifest = read_manifest(root)
    labels, _ = class_names.index_classes(source_manifest.records)
    return class_names.resolve_class_names(labels, source_manifest.class_names, str(names_file))
