"""Reads a catalogue of templates: one PNG or SVG for each class, named after it."""

import collections
import io
import logging
import posixpath
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tsr_jax import files, images, signs
from tsr_jax.data import archives, manifest
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

MAX_TEMPLATE_COUNT = 5000
_EXTENSIONS = (".png", ".svg")
_MAX_SIZE = 200  # Larger templates are downscaled.
_MIN_SIZE = 16
_MIN_WHITE = 240
_THUMBNAIL_SIZE = 24
_MAX_EQUAL_DIFFERENCE = 30  # At any pixel of the thumbnails, from 0 to 255.


class Template(NamedTuple):
    file: str
    label: str  # The file's name, without its directory and extension.
    name: str  # Of its class: the label, or the German sign's name.
    code: str | None
    image: Image.Image  # RGBA, cropped to the sign.


def read_templates(source: str, *, beside_gtsrb: bool = False) -> list[Template]:
    """In the order of the German catalogue if the file names are its numbers, else by name."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"There are no templates at {path}. Give a directory or a zip.")
    all_files = archives.list_files(path)
    template_files = [file for file in all_files if file.extension in _EXTENSIONS]
    unused_names = [file.name for file in all_files if file.extension not in _EXTENSIONS]
    # Skipping an image would lose its class.
    problems = [f"{n}: convert it to PNG." for n in unused_names if images.is_image_name(n)]
    if unused_names and not problems:
        log.warning("Not used: %s.", manifest.format_names(unused_names))
    if not problems and not 0 < len(template_files) <= MAX_TEMPLATE_COUNT:
        raise UserError(
            f"{path} has {len(template_files):,} PNG or SVG files; expected 1 to "
            f"{MAX_TEMPLATE_COUNT:,}, one for each class."
        )
    labels = [manifest.normalize_label(posixpath.splitext(f.basename)[0]) for f in template_files]
    entries, templates = _match_catalogue(labels, beside_gtsrb), []
    for file, label, entry in zip(template_files, labels, entries, strict=True):
        name, code = (entry.name, entry.code) if entry else (label, None)
        try:
            templates.append(Template(file.name, label, name, code, _decode_template(file)))
        except UserError as error:
            problems.append(f"{file.name}: {error}.")
    manifest.raise_data_errors(source, problems + _find_duplicates(templates))
    positions = {entry.code: index for index, entry in enumerate(signs.CATALOGUE)}

    def get_sort_key(template: Template) -> tuple:
        number = int(template.name) if template.name.isdecimal() else np.inf
        position = positions.get(template.code or "", len(positions))
        return position, number, files.normalize_name(template.name)

    return sorted(templates, key=get_sort_key)


def _match_catalogue(labels: list[str], beside_gtsrb: bool) -> list[signs.CatalogueEntry | None]:
    """Other countries number their signs too, so plain integers alone are no evidence."""
    entries = {entry.code: entry for entry in signs.CATALOGUE}
    matches = [entries.get(label.replace("_", ",")) for label in labels]
    codes = [entry.code for entry in matches if entry]
    is_german = 2 * len(codes) > len(labels) and not all(map(str.isdecimal, codes))
    return matches if is_german or beside_gtsrb else [None] * len(labels)


def _decode_template(file: archives.SourceFile) -> Image.Image:
    content = file.read()
    try:
        if file.extension == ".svg":
            import resvg_py

            text = files.decode_text(content, file.name)
            content = resvg_py.svg_to_bytes(text, width=2 * _MAX_SIZE, height=2 * _MAX_SIZE, dpi=96)
        # `images.read` handles every bit depth and the orientation, but drops the alpha channel.
        image, stored = images.read(content).convert("RGBA"), Image.open(io.BytesIO(content))
    except ValueError as error:
        raise UserError(f"it is not a valid SVG file: {error}") from None
    if stored.has_transparency_data:
        image = stored.convert("RGBA")
    image.thumbnail((2 * _MAX_SIZE, 2 * _MAX_SIZE))
    if image.getchannel("A").getextrema()[0] == 255:
        image = _remove_white_background(image)
    box = image.getchannel("A").point(lambda alpha: 255 * (alpha > 128)).getbbox()
    if box is None or max((image := image.crop(box)).size) < _MIN_SIZE or min(image.size) < 4:
        raise UserError(f"it is blank, or its sign is smaller than {_MIN_SIZE} pixels")
    image.thumbnail((_MAX_SIZE, _MAX_SIZE), Image.Resampling.LANCZOS)
    return image


def _remove_white_background(image: Image.Image) -> Image.Image:
    """Makes the white regions that touch the border transparent, if all four corners are white."""
    from scipy import ndimage

    pixels = np.array(image)
    regions, _ = ndimage.label(pixels[..., :3].min(axis=-1) >= _MIN_WHITE)
    corners = regions[[0, 0, -1, -1], [0, -1, 0, -1]]
    if corners.all():
        is_sign = ~np.isin(regions, corners)
        # A white plate without a border would fall apart into its symbols.
        parts, _ = ndimage.label(is_sign)
        if np.bincount(parts.ravel())[1:].max(initial=0) >= 0.9 * is_sign.sum():
            pixels[..., 3] = 255 * is_sign
    return Image.fromarray(pixels)


def _find_duplicates(templates: list[Template]) -> list[str]:
    from scipy.spatial import KDTree

    files_by_name = collections.defaultdict(list)
    for template in templates:
        files_by_name[files.normalize_name(template.name)].append(template.file)
    problems = [
        f"{' and '.join(names)} name the same class."
        for names in files_by_name.values()
        if len(names) > 1
    ]
    thumbnails = [images.load_resized(t.image, _THUMBNAIL_SIZE).ravel() for t in templates]
    pairs = KDTree(thumbnails).query_pairs(_MAX_EQUAL_DIFFERENCE, np.inf) if templates else ()
    return problems + [
        f"{templates[j].file} shows the same sign as {templates[i].file}." for i, j in sorted(pairs)
    ]
