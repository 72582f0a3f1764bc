"""Writes a report: one self-contained HTML file, and each plot as a PNG file too."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from tsr_jax.evaluation.result_files import REPORT_FILE, ResultWriter
from tsr_jax.reports import text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ICON_SIZE = 48
_MAX_LOSSLESS_PIXELS = 72 * 72


def list_report_files(*plot_names: str) -> list[str]:
    return [REPORT_FILE, *map(_get_plot_file, plot_names)]


def write_plots(writer: ResultWriter, figures: Mapping[str, Figure]) -> dict[str, str]:
    """Returns each plot as a data URI."""
    uris = {}
    for name, figure in figures.items():
        file = io.BytesIO()
        # A label may need a glyph that the font lacks. The page's tables have the whole text.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure.savefig(file, format="png", dpi=120, pil_kwargs={"compress_level": 3})
        writer.write_file(_get_plot_file(name), file.getvalue())
        uris[name] = _format_data_uri(file.getvalue(), "png")
    return uris


def write_page(writer: ResultWriter, template: str, **variables: Any) -> Path:
    return writer.write_file(REPORT_FILE, get_template(template).render(variables))


def get_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tsr_jax.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        data_uri=_encode_image,
        percent=text.format_percent,
        count_of=text.format_count,
        number="{:,}".format,
    )
    return environment.get_template(name)


def resize_icons(icons: Sequence[Image.Image | None]) -> list[Image.Image]:
    placeholder = Image.new("RGB", (1, 1), "#e4e7eb")
    size = ICON_SIZE, ICON_SIZE
    return [(icon or placeholder).resize(size, Image.Resampling.LANCZOS) for icon in icons]


def _get_plot_file(name: str) -> str:
    return f"plots/{name}.png"


def _encode_image(pixels: Image.Image | np.ndarray) -> str:
    """Small images are lossless, so that the page shows exactly the network's input."""
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image_format = "png" if image.width * image.height <= _MAX_LOSSLESS_PIXELS else "jpeg"
    file = io.BytesIO()
    image.save(file, image_format)
    return _format_data_uri(file.getvalue(), image_format)


def _format_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
