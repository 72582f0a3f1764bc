"""Interprets the value of `data.source`: a built-in name, or the path of a directory or zip."""

import re
from pathlib import Path

from ml_collections import ConfigDict

from tsr_jax import files, signs
from tsr_jax.data import archives, download
from tsr_jax.errors import UserError

SYNTHETIC_SOURCES = {
    "drawn": "Drawn signs (synthetic, not GTSRB)",
    "lookalikes": "drawn look-alikes",
}
_GTSRB_EDITIONS = {39_209: "GTSRB", 26_640: "GTSRB's short set of 26,640 training images"}


def is_built_in(source: str) -> bool:
    return source == "gtsrb" or source in SYNTHETIC_SOURCES


def is_available(source: str) -> bool:
    """Whether `source` can be opened without a download."""
    if source == "gtsrb":
        return any(files.get_cache_directory("downloads").glob("*/*Test_GT.zip"))
    return not source or source in SYNTHETIC_SOURCES or Path(resolve_source(source)).exists()


def resolve_source(source: str) -> str:
    """The form of `source` that is independent of the working directory."""
    return source if is_built_in(source) else resolve_path(source)


def resolve_path(path: str) -> str:
    return path and str(Path(path).expanduser().resolve())


def get_extra_sources(data_config: ConfigDict) -> list[str]:
    return [resolve_source(source) for source in data_config.extra.split(",") if source]


def get_source_slug(source: str) -> str:
    """A directory name for a report on `source`."""
    name = Path(resolve_source(source)).name.lower() if source else "rendered"
    return re.sub(r"[^\w-]+", "-", name).strip("-")


def get_display_name(source: str, classes: tuple[str, ...], training_count: int) -> str:
    if source in SYNTHETIC_SOURCES:
        return SYNTHETIC_SOURCES[source]
    if classes == signs.NAMES:
        return _GTSRB_EDITIONS.get(training_count, "Part of GTSRB")
    return Path(resolve_source(source)).name


def list_source_files(data_config: ConfigDict) -> list[archives.SourceFile]:
    """Downloads "gtsrb" if necessary. A synthetic or empty source has no files."""
    if not data_config.source or data_config.source in SYNTHETIC_SOURCES:
        return []
    if data_config.source == "gtsrb":
        return archives.list_files(download.download_gtsrb(data_config.url, data_config.checksums))
    path = Path(resolve_source(data_config.source))
    if not path.exists():
        raise UserError(f"There is no data at {path}. Give a directory, a zip, gtsrb or drawn.")
    return archives.list_files(path)
