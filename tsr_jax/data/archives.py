"""Lists a directory, a zip or a directory with zips as one set of files, without extracting."""

import collections
import functools
import logging
import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tsr_jax import traversal
from tsr_jax.errors import UserError
from tsr_jax.files import compute_hex_hash, is_system_file

log = logging.getLogger(__name__)

MAX_FILE_COUNT = 5_000_000
MAX_FILE_BYTES = 4 * 10**9
MAX_EXTRACTED_BYTES = 200 * 10**9  # Of one zip.
_MAX_COMPRESSION_RATIO = 500  # Applies above 1 GB. Zips of images reach about 10.
_CHECKSUM_SAMPLE_SIZE = 16


class SourceFile(NamedTuple):
    name: str  # Relative to the source, with "/" separators.
    path: str  # On disk: the file itself, or the zip that contains it.
    member: str | None  # Its name in the zip.
    size: int
    version: int  # The modification time, or a zip member's CRC.

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def extension(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise UserError(f"{self.name} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        try:
            if self.member is None:
                with open(self.path, "rb") as file:
                    return file.read()
            return _open_zip(self.path, os.stat(self.path).st_mtime_ns).read(self.member)
        except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{self.name} cannot be read: {error}") from None


def list_files(source: Path) -> list[SourceFile]:
    """Every file of `source`, sorted by name. A zip in a directory acts as a subdirectory."""
    if source.is_file():
        stat = source.stat()
        file = SourceFile(source.name, str(source), None, stat.st_size, stat.st_mtime_ns)
        return sorted(_list_members(file)) if _is_zip(file) else [file]
    disk_files = list(_iter_disk_files(source))
    archives = list(filter(_is_zip, disk_files))
    if not archives:
        return sorted(disk_files)
    loose_files = {file.name: file for file in disk_files if not _is_zip(file)}
    members = [file for archive in archives for file in _list_new_members(archive, loose_files)]
    return sorted([*loose_files.values(), *members])


def compute_fingerprint(files: list[SourceFile]) -> str:
    listing = "".join([f"{file.name}\0{file.size}\0{file.version}\0" for file in files])
    return compute_hex_hash(os.fsencode(listing))


def _iter_disk_files(root: Path) -> Iterator[SourceFile]:
    for file_count, (name, entry) in enumerate(traversal.iter_files(root), 1):
        if file_count > MAX_FILE_COUNT:
            raise UserError(f"{root} has more than the limit of {MAX_FILE_COUNT:,} files.")
        try:
            stat = entry.stat()
        except OSError:  # A dangling link is reported when it is read.
            yield SourceFile(name, entry.path, None, 0, 0)
        else:
            yield SourceFile(name, entry.path, None, stat.st_size, stat.st_mtime_ns)


def _list_new_members(archive: SourceFile, loose_files: dict[str, SourceFile]) -> list[SourceFile]:
    """The members of `archive`, or none if all have been extracted among `loose_files`."""
    prefix = archive.name[: -len(".zip")] + "/"
    members = [file._replace(name=prefix + file.name) for file in _list_members(archive)]
    candidates = collections.defaultdict(list)
    for file in loose_files.values():
        candidates[file.basename, file.size].append(file)
    absent_members = [file for file in members if (file.basename, file.size) not in candidates]

    # Names and sizes alone also agree between different sets of numbered, uncompressed images.
    sample = members[:: len(members) // _CHECKSUM_SAMPLE_SIZE + 1]
    copy_count = sum(
        any(zlib.crc32(f.read()) == member.version for f in candidates.get(key, []))
        for member in sample
        for key in [(member.basename, member.size)]
    )
    if 2 * copy_count <= len(sample) and not any(file.name in loose_files for file in members):
        return members
    if absent_members:
        raise UserError(
            f"{archive.path} lies beside an extracted copy that differs from it: "
            f"{absent_members[0].member} is missing or changed. Move the zip out of the source, "
            "or give the zip itself as the source."
        )
    log.warning("Skipped %s, because its extracted files are in the source.", archive.path)
    return []


def _is_zip(file: SourceFile) -> bool:
    return file.name[-4:].lower() == ".zip"


@functools.lru_cache(maxsize=8)
def _open_zip(path: str, modification_time: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _list_members(archive: SourceFile) -> list[SourceFile]:
    """Skips the results of tsr_jax, as the traversal of a directory does."""
    members = list(_iter_members(archive))
    result_prefixes = tuple(
        posixpath.join(posixpath.dirname(file.name), name, "")
        for file in members
        for name in traversal.RESULT_NAMES_BY_MARKER.get(file.basename, ())
    )
    results = {file.name for file in members if f"{file.name}/".startswith(result_prefixes)}
    traversal.log_skipped_results(sorted(results))
    return [file for file in members if file.name not in results]


def _iter_members(archive: SourceFile) -> Iterator[SourceFile]:
    try:
        entries = _open_zip(archive.path, archive.version).infolist()
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{archive.path} is not a complete zip file ({error}). Download or copy it again."
        ) from None
    # zipfile never returns more bytes than an entry declares.
    total_bytes = sum(entry.file_size for entry in entries)
    max_bytes = min(MAX_EXTRACTED_BYTES, max(10**9, _MAX_COMPRESSION_RATIO * archive.size))
    if total_bytes > max_bytes or len(entries) > MAX_FILE_COUNT:
        raise UserError(
            f"{archive.path} would extract to {total_bytes:,} bytes in {len(entries):,} files. "
            f"The limit for a zip of its size is {max_bytes:,} bytes in {MAX_FILE_COUNT:,} files."
        )
    for entry in {entry.filename: entry for entry in entries}.values():
        components = entry.filename.replace("\\", "/").split("/")
        components = [name for name in components if name not in ("", ".", "..")]
        if not entry.is_dir() and not any(map(is_system_file, components)):
            name = "/".join(components)
            yield SourceFile(name, archive.path, entry.filename, entry.file_size, entry.CRC)
