"""Downloads GTSRB's official archives, resumably and once for all jobs that share the cache."""

import hashlib
import logging
from pathlib import Path
from typing import NamedTuple

import filelock

from tsr_jax import files
from tsr_jax.errors import UserError

log = logging.getLogger(__name__)

_OFFICIAL_CHECKSUMS = """
GTSRB_Final_Training_Images.zip 276294756 d32ac4b5fa9a1cbd1994768413902e8193599d9434cf0a8eb9cfd00a6d3a290c
GTSRB_Final_Test_Images.zip 88978620 48ba6fab7e877eb64eaf8de99035b0aaecfbc279bee23e35deca4ac1d0a837fa
GTSRB_Final_Test_GT.zip 99620 f94e5a7614d75845c74c04ddb26b8796b9e483f43541dd95dd5b726504e16d6d
"""  # noqa: E501
_CONNECT_TIMEOUT_SECONDS = 10.0
_READ_TIMEOUT_SECONDS = 30.0  # For the response headers, and between two chunks.
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_CHUNK_BYTES = 1 << 16
_ALTERNATIVES = (
    "Try again later, give the path of a copy of GTSRB (a directory or zips) as the data "
    'source, or use the source "drawn", which needs no network.'
)


class _Archive(NamedTuple):
    name: str
    size: int
    sha256: str


def download_gtsrb(base_url: str, checksums_file: str) -> Path:
    """Returns the cache directory with the archives, after downloading the missing ones."""
    archives = _read_checksums(checksums_file)
    directory_name = "".join(archive.sha256[:6] for archive in archives)
    directory = files.get_cache_directory("downloads") / directory_name
    for archive in archives:
        path = directory / archive.name
        if not path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(directory / ".lock"):
                if not path.exists():  # Another job may have held the lock to download it.
                    _download_archive(f"{base_url.rstrip('/')}/{archive.name}", archive, path)
    return directory


def _read_checksums(checksums_file: str) -> list[_Archive]:
    text = _OFFICIAL_CHECKSUMS
    if checksums_file:
        text = files.decode_text(Path(checksums_file).expanduser().read_bytes(), checksums_file)
    try:
        rows = filter(None, map(str.split, text.splitlines()))
        return [_Archive(name, int(size), sha256.lower()) for name, size, sha256 in rows]
    except ValueError:
        raise UserError(f'Each line of {checksums_file} must be "name bytes sha256".') from None


def _download_archive(url: str, archive: _Archive, path: Path) -> None:
    import requests

    log.info("Downloading %s (%.0f MB).", url, archive.size / 1e6)
    partial_path = path.with_name(f".{path.name}.partial")
    partial_path.touch()
    max_size, failure_count = partial_path.stat().st_size, 0
    while partial_path.stat().st_size < archive.size:
        try:
            _append_remaining_bytes(url, partial_path, archive.size)
            break
        except requests.RequestException as error:
            size = partial_path.stat().st_size
            failure_count = 0 if size > max_size else failure_count + 1
            max_size = max(size, max_size)
            is_offline = isinstance(error, requests.ConnectTimeout) and not size
            if is_offline or failure_count == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
                raise UserError(
                    f"Cannot download {url} after {size:,} of {archive.size:,} bytes ({error}). "
                    f"The next attempt resumes there. {_ALTERNATIVES}"
                ) from None
    with partial_path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if sha256 != archive.sha256:
        partial_path.unlink()
        raise UserError(
            f"{url} has the wrong checksum: {sha256}, expected {archive.sha256}. {_ALTERNATIVES}"
        )
    partial_path.replace(path)


def _append_remaining_bytes(url: str, partial_path: Path, total_size: int) -> None:
    import requests
    from tqdm import tqdm

    headers = {"Range": f"bytes={partial_path.stat().st_size}-", "Accept-Encoding": "identity"}
    timeouts = _CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS
    with requests.get(url, headers=headers, stream=True, timeout=timeouts) as response:
        if response.status_code == 416:  # The remote file is too short: the checksum will fail.
            return
        response.raise_for_status()
        # A server that ignores Range answers 200 with the whole file.
        with (
            partial_path.open("ab" if response.status_code == 206 else "wb") as file,
            tqdm(
                initial=file.tell(), total=total_size, unit="B", unit_scale=True, disable=None
            ) as progress_bar,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
                if file.tell() > total_size:
                    break
