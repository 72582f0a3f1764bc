"""The TFDS builder that every source goes through, and random access to its records."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from tensorflow_datasets.core.dataset_builder import FileReaderBuilder
from tensorflow_datasets.proto import tf_example_pb2

from tsr_jax.data.manifest import SPLITS, Record

# A picklable function that yields each image's dataset index with its bytes, or its read error.
Chunk = Callable[[], Iterator[tuple[int, bytes | Exception]]]


class LocalBuilder:
    """Mixin for a builder that neither queries Google Cloud Storage nor prints to stdout."""

    def create_info(self, **fields: Any) -> tfds.core.DatasetInfo:
        return _LocalDatasetInfo(builder=self, **fields)

    def download_and_prepare(self, *, download_config: Any = None, **options: Any) -> None:
        download_config = download_config or tfds.download.DownloadConfig()
        super().download_and_prepare(  # type: ignore[misc]
            download_config=download_config.replace(try_download_gcs=False), **options
        )

    def _log_download_bytes(self) -> None:
        pass

    def _log_download_done(self) -> None:
        pass


class _LocalDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        pass


class SourceRecords(LocalBuilder, FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """One example for each image, in ArrayRecord files, which need no TensorFlow.

    `records` must be sorted by split, and keep their order. `process_chunks` receives one Chunk
    for each shard. A chunk writes its shard as it is consumed, so workers read each file once.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self,
        directory: Path,
        records: list[Record],
        labels: list[int],
        shard_length: int,
        process_chunks: Callable[[list[Chunk]], Any],
    ) -> None:
        self._inputs = records, labels, shard_length, process_chunks
        with _preserve_logging_config():
            super().__init__(data_dir=directory, file_format="array_record")

    def build_records(self) -> Any:
        """Returns the result of `process_chunks`."""
        with _preserve_logging_config():
            self.download_and_prepare(download_dir=self.data_dir_root)
        # TFDS keeps every builder alive, and records may hold encoded images.
        del self._inputs
        return self.__dict__.pop("_result")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "index": np.int64,  # Into the arrays of a Dataset.
            "image": np.bytes_,  # Encoded as in the source, since TensorFlow cannot decode PPM.
            "label": np.int64,
        }
        return self.create_info(features=tfds.features.FeaturesDict(features))

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        records, labels, shard_length, process_chunks = self._inputs
        examples = zip(itertools.count(), records, labels)
        chunks: list[Chunk] = []
        split_infos = []
        for split, members in itertools.groupby(examples, lambda example: example[1].split):
            shards = list(itertools.batched(members, shard_length, strict=False))
            template = self._get_filename_template(split)
            for path, shard in zip(template.sharded_filepaths(len(shards)), shards, strict=True):
                chunks.append(functools.partial(_write_shard, str(path), shard))
            byte_count = sum(record.size for shard in shards for _, record, _ in shard)
            shard_lengths = [len(shard) for shard in shards]
            split_infos.append(tfds.core.SplitInfo(split, shard_lengths, byte_count, template))
        self._result = process_chunks(chunks)
        self.info.set_splits(tfds.core.SplitDict(split_infos))


def list_chunks(directory: Path, indices: np.ndarray, max_length: int) -> list[Chunk]:
    """Chunks that read the images at the ascending `indices` from the records in `directory`."""
    with _preserve_logging_config():
        path = directory / SourceRecords.name / str(SourceRecords.VERSION)
        split_infos = tfds.builder_from_directory(path).info.splits
    chunks: list[Chunk] = []
    start = 0
    for split_info in (split_infos[split] for split in SPLITS if split in split_infos):
        for path, length in zip(split_info.filepaths, split_info.shard_lengths, strict=True):
            positions = indices[slice(*np.searchsorted(indices, [start, start + length]))] - start
            for batch in itertools.batched(positions.tolist(), max_length, strict=False):
                chunks.append(functools.partial(_read_shard, str(path), batch))
            start += length
    return chunks


def _write_shard(
    path: str, examples: Sequence[tuple[int, Record, int]]
) -> Iterator[tuple[int, bytes | Exception]]:
    # Most images are compressed already, and compressing is six times slower than writing.
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
    for index, record, label in examples:
        try:
            content = record.read()
        except Exception as error:  # Decompressors and decoders raise almost any type.
            yield index, error
            continue
        # TFDS's serializer takes longer than reading the file.
        example = tf_example_pb2.Example()
        features = example.features.feature
        features["index"].int64_list.value.append(index)
        features["image"].bytes_list.value.append(content)
        features["label"].int64_list.value.append(label)
        writer.write(example.SerializeToString())
        yield index, content
    writer.close()


def _read_shard(path: str, positions: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    for position in positions:
        features = tf_example_pb2.Example.FromString(reader.read([position])[0]).features.feature
        yield features["index"].int64_list.value[0], features["image"].bytes_list.value[0]
    reader.close()


@contextlib.contextmanager
def _preserve_logging_config() -> Iterator[None]:
    """TFDS logs through absl, which calls `logging.basicConfig` if the root has no handler."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
