"""The tf.data pipelines. A batch depends only on the seed and the step, so resuming is exact."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tsr_jax.data.examples import Batch, ExampleGenerator, StoredExamples

BatchLoader = Callable[[np.ndarray], Batch]

_CHUNK_BYTES = 2 << 20  # Batches are loaded in chunks, because each element has a fixed overhead.
_disable_autograph = tf.autograph.experimental.do_not_convert  # Converting takes 0.5 s.


def iter_train_batches(
    examples: StoredExamples | ExampleGenerator,
    steps: range,
    *,
    seed: int,
    batch_size: int,
    balance: float = 0.0,
    local_slice: slice = slice(None),
    indices_only: bool = False,
) -> Iterator[Batch]:
    """This host's slice of each step's batch. With `indices_only`, a batch is {"index": ...}."""
    start = steps.start * batch_size
    with tf.device("CPU"):
        if isinstance(examples, StoredExamples):
            dataset = _shuffle_epochs(examples, seed, balance, start).rebatch(batch_size, True)
            load_batch = _get_loader(examples, indices_only)
        else:
            dataset = tf.data.Dataset.counter(start).batch(batch_size, drop_remainder=True)
            load_batch = functools.partial(examples, seed)
        dataset = _load_chunks(dataset.take(len(steps)), load_batch, local_slice)
        return _iter_unchunked(dataset.as_numpy_iterator())


def create_validation_batches(
    examples: StoredExamples,
    *,
    batch_size: int,
    local_slice: slice = slice(None),
    indices_only: bool = False,
) -> Callable[[], Iterator[Batch]]:
    """Each call iterates over all examples in order, and wraps around to pad the last batch."""
    with tf.device("CPU"):
        dataset = tf.data.Dataset.from_tensors(examples.indices.astype(np.int64)).repeat()
        dataset = dataset.rebatch(batch_size, True).take(-(-len(examples.indices) // batch_size))
        dataset = _load_chunks(dataset, _get_loader(examples, indices_only), local_slice)
    return lambda: _iter_unchunked(dataset.as_numpy_iterator())


def _shuffle_epochs(
    examples: StoredExamples, seed: int, balance: float, start: int
) -> tf.data.Dataset:
    """One element for each epoch: its indices in order, from position `start` of the run on."""
    indices = examples.indices.astype(np.int64)
    count = len(indices)
    labels = examples.targets["label"][indices]
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    weights = class_sizes[class_indices] ** -float(balance)

    @_disable_autograph
    def shuffle_epoch(epoch: tf.Tensor) -> tf.Tensor:
        seeds = [tf.stack([tf.constant(seed, tf.int64), 3 * epoch + i]) for i in range(3)]
        order = tf.random.experimental.stateless_shuffle(tf.range(count), seeds[0])
        if balance:
            # Systematic resampling gives each image its expected count to within one.
            cumulative_weights = tf.cumsum(tf.gather(weights, order))
            points = np.arange(count) + tf.random.stateless_uniform([], seeds[1], dtype=tf.float64)
            points *= cumulative_weights[-1] / count
            order = tf.gather(order, tf.searchsorted(cumulative_weights[:-1], points))
            order = tf.random.experimental.stateless_shuffle(order, seeds[2])
        return tf.gather(indices, order)[tf.maximum(start - epoch * count, 0) :]

    return tf.data.Dataset.counter(start // count).map(shuffle_epoch)


def _get_loader(examples: StoredExamples, indices_only: bool) -> BatchLoader:
    return (lambda i: {"index": i.astype(np.int32)}) if indices_only else examples.load_batch


def _load_chunks(
    index_batches: tf.data.Dataset, load_batch: BatchLoader, local_slice: slice
) -> tf.data.Dataset:
    """Maps batches of indices to prefetched chunks, with arrays of shape (steps, batch, ...)."""
    example = load_batch(np.zeros(1, np.int64))
    local_batch_size = len(range(index_batches.element_spec.shape[0])[local_slice])
    batch_bytes = local_batch_size * sum(array.nbytes for array in example.values())
    dtypes = [tf.as_dtype(array.dtype) for array in example.values()]

    def load_arrays(indices: np.ndarray) -> list[np.ndarray]:
        arrays = load_batch(indices.ravel()).values()
        return [array.reshape(*indices.shape, *array.shape[1:]) for array in arrays]

    @_disable_autograph
    def load_chunk(indices: tf.Tensor) -> dict[str, tf.Tensor]:
        arrays = tf.numpy_function(load_arrays, [indices[:, local_slice]], dtypes)
        return dict(zip(example, tf.nest.flatten(arrays), strict=True))

    chunk_size = int(np.clip(_CHUNK_BYTES // batch_bytes, 1, 64))
    return index_batches.batch(chunk_size).map(load_chunk).prefetch(2)


def _iter_unchunked(chunks: Iterator[Batch]) -> Iterator[Batch]:
    for chunk in chunks:
        for arrays in zip(*chunk.values(), strict=True):
            yield dict(zip(chunk, arrays, strict=True))
