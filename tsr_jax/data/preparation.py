"""Writes a manifest into a cache directory: TFDS records, resized images and the index."""

import functools
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np

from tsr_jax import files
from tsr_jax.data import dataset, image_cache, leaks, manifest, tfds_builder
from tsr_jax.data.manifest import SPLITS, Record, SourceManifest
from tsr_jax.data.readers import class_names


def prepare_source(source_manifest: SourceManifest, directory: Path, image_size: int) -> list[str]:
    """Returns the problems of the source, with one for each unreadable file."""
    shutil.rmtree(directory, ignore_errors=True)  # An earlier attempt may have failed.
    directory.mkdir()
    records = source_manifest.records
    _, labels = class_names.index_classes(records)
    order = sorted(range(len(records)), key=lambda i: _get_sort_key(records[i], labels[i]))
    records, labels = [records[i] for i in order], [labels[i] for i in order]

    decode_chunks = functools.partial(
        image_cache.write_images, directory, len(records), image_size, identify=True
    )
    shard_length = image_cache.get_chunk_length(image_size)
    builder = tfds_builder.SourceRecords(directory, records, labels, shard_length, decode_chunks)
    decoded: image_cache.DecodeResult = builder.build_records()

    split_ids = np.array([SPLITS.index(record.split) for record in records], np.int8)
    groups = _hash_groups([_get_track(record) for record in records])
    # Test images are excluded, so that changing them cannot change the validation split.
    count = np.count_nonzero(split_ids < SPLITS.index("test"))
    clusters = np.zeros_like(groups)
    clusters[:count] = _find_clusters(
        np.where(groups != 0, groups, decoded.hashes)[:count],
        [record.group or record.name for record in records[:count]],
        decoded.fingerprints[:count],
    )
    index = io.BytesIO()
    np.savez(
        index,
        labels=np.array(labels, np.int32),
        split_ids=split_ids,
        groups=groups,
        hashes=decoded.hashes,
        fingerprints=decoded.fingerprints,
        clusters=clusters,
        image_info=decoded.image_info,
    )
    files.write_atomically(directory / dataset.INDEX_FILE, index.getvalue())
    files.write_atomically(directory / dataset.NAMES_FILE, json.dumps([r.name for r in records]))
    unreadable = dict.fromkeys(
        f"{records[i].name}: {error}." for i, error in decoded.errors.items()
    )
    return [*source_manifest.problems, *unreadable]


def _get_sort_key(record: Record, label: int) -> tuple:
    """Gives every format of the same data one order, so that all of them train identically."""
    name = files.normalize_name(record.name)
    return SPLITS.index(record.split), label, _get_track(record), name, record.box or ()


def _get_track(record: Record) -> str:
    """The record's group, unless it only joins augmented copies of one image."""
    return "" if record.group.startswith(manifest.COPY_GROUP_PREFIX) else record.group


def _hash_groups(groups: list[str]) -> np.ndarray:
    hashes = {group: manifest.compute_int_hash(os.fsencode(group)) for group in set(groups)}
    return np.array([hashes[group] if group else 0 for group in groups], np.uint64)


def _find_clusters(keys: np.ndarray, groups: list[str], fingerprints: np.ndarray) -> np.ndarray:
    """Joins the images that share a key, a group or their content, under their smallest key."""
    from scipy.sparse import coo_array, csgraph

    sources, targets = np.tile(np.arange(len(keys)), 3), []
    for relation in keys, _hash_groups(groups), leaks.find_duplicate_groups(fingerprints):
        _, first_indices, inverse = np.unique(relation, return_index=True, return_inverse=True)
        targets.append(first_indices[inverse])
    graph = coo_array((np.ones(len(sources)), (sources, np.concatenate(targets))), (len(keys),) * 2)
    _, components = csgraph.connected_components(graph, directed=False)
    smallest_keys = np.full_like(keys, np.iinfo(keys.dtype).max)
    np.minimum.at(smallest_keys, components, keys)
    return smallest_keys[components]
