"""Decodes the records of a prepared source into one memory-mapped array for each image size."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock

from tsr_jax import images
from tsr_jax.data import leaks
from tsr_jax.data.manifest import compute_int_hash
from tsr_jax.errors import UserError

if TYPE_CHECKING:
    from tsr_jax.data.tfds_builder import Chunk

_MAX_CHUNK_IMAGES, _MAX_CHUNK_PIXELS = 1000, 30_000_000
_MIN_CHUNKS_PER_WORKER, _MAX_WORKERS = 5, 8
IMAGE_INFO = np.dtype([("width", "i4"), ("height", "i4")])  # Of the image before resizing.


class DecodeResult(NamedTuple):
    image_info: np.ndarray
    hashes: np.ndarray  # These and the fingerprints are computed only with `identify`.
    fingerprints: np.ndarray
    errors: dict[int, str]  # By image index.


def get_chunk_length(image_size: int) -> int:
    return min(_MAX_CHUNK_IMAGES, 1 + _MAX_CHUNK_PIXELS // image_size**2)


def load_images(directory: Path, count: int, image_size: int) -> np.memmap:
    path = _get_array_path(directory, image_size)
    if not path.exists():
        from tsr_jax.data import tfds_builder

        chunks = tfds_builder.list_chunks(directory, np.arange(count), get_chunk_length(image_size))
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                for error in write_images(directory, count, image_size, chunks).errors.values():
                    raise UserError(f"Cannot decode an image at size {image_size}: {error}.")
    return np.load(path, mmap_mode="r")


def write_images(
    directory: Path, count: int, image_size: int, chunks: list[Chunk], identify: bool = False
) -> DecodeResult:
    """Creates the array for `image_size`, unless an image cannot be decoded."""
    import joblib
    from tqdm import tqdm

    path = _get_array_path(directory, image_size).with_suffix(".partial")
    shape = count, image_size, image_size, 3
    offset = np.lib.format.open_memmap(path, "w+", np.uint8, shape).offset
    worker_count = 1 + count // (_MIN_CHUNKS_PER_WORKER * get_chunk_length(image_size))
    parallel = joblib.Parallel(
        min(worker_count, joblib.cpu_count(), _MAX_WORKERS),
        return_as="generator",
        batch_size=1,
        idle_worker_timeout=5,  # By default, idle workers hold their memory for five minutes.
    )
    decode_chunk = joblib.delayed(_decode_chunk)
    results = []
    with tqdm(total=count, desc="Resizing", unit=" images", leave=False, disable=None) as progress:
        for result in parallel(decode_chunk(c, path, offset, image_size, identify) for c in chunks):
            results.append(result)
            progress.update(len(result.image_info))
    image_info, hashes, fingerprints, _ = zip(*results, strict=True)
    errors = {index: error for result in results for index, error in result.errors.items()}
    if not errors:
        with path.open("rb") as file:
            os.fsync(file.fileno())
        path.replace(_get_array_path(directory, image_size))
    return DecodeResult(
        np.concatenate(image_info), np.concatenate(hashes), np.concatenate(fingerprints), errors
    )


def _get_array_path(directory: Path, image_size: int) -> Path:
    return directory / f"images-{image_size}.npy"


def _decode_chunk(
    chunk: Chunk, path: Path, offset: int, image_size: int, identify: bool
) -> DecodeResult:
    """Writes the resized images of `chunk`, which are consecutive, into the array at `path`."""
    capacity, errors = get_chunk_length(image_size), {}
    pixels = np.zeros((capacity, image_size, image_size, 3), np.uint8)
    thumbnails = np.zeros((capacity, leaks.THUMBNAIL_SIZE, leaks.THUMBNAIL_SIZE, 3), np.uint8)
    image_info, hashes = np.zeros(capacity, IMAGE_INFO), np.zeros(capacity, np.uint64)
    for i, (index, content) in enumerate(chunk()):
        try:
            if isinstance(content, Exception):
                raise UserError(str(content) or type(content).__name__)
            image, full_size = images.read_downscaled(content, image_size)
            pixels[i], image_info[i] = images.resize_image(image, image_size), full_size
            if identify:
                hashes[i] = compute_int_hash(content)
                thumbnails[i] = (
                    images.resize_image(image, leaks.THUMBNAIL_SIZE)
                    if _is_decoded_identically(content, min(full_size), image_size)
                    else leaks.load_thumbnail(content)
                )
        except UserError as error:  # `images` converts every decoder's exception to this.
            errors[index] = str(error)
    # A write reports a full disk as an OSError, where a memory map would raise SIGBUS.
    with path.open("r+b") as file:
        file.seek(offset + (index - i) * pixels[0].nbytes)
        file.write(pixels[: i + 1].data)
    fingerprints = leaks.compute_fingerprints(thumbnails[: (i + 1) * identify])
    return DecodeResult(image_info[: i + 1], hashes[: i + 1], fingerprints, errors)


def _is_decoded_identically(content: bytes, shorter_side: int, image_size: int) -> bool:
    """Whether decoding for `image_size` gives the image that a fingerprint is computed from."""
    sizes = {image_size, leaks.DECODE_SIZE}
    if content.startswith(b"\xff\xd8"):  # JPEG is scaled by 1/2, 1/4 or 1/8 while it is decoded.
        scales = {min(max(shorter_side // (4 * size), 1), 8).bit_length() for size in sizes}
        return len(scales) == 1
    return len(sizes) == 1 or content[4:8] != b"ftyp"  # HEIF may give an embedded thumbnail.
