"""Runs a compiled function over any number of examples, with one input shape, or in threads."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

_MAX_THREAD_COUNT = 8


def apply_in_batches(function: Callable[[Any], Any], inputs: Any, batch_size: int) -> Any:
    """Returns the outputs for `inputs`, a non-empty pytree of host arrays with examples on axis 0.

    The last batch is padded with copies of its examples. All calls are dispatched before the
    first output is copied to the host, so an accelerator does not idle between batches.
    """
    example_count = len(jax.tree.leaves(inputs)[0])

    def get_batch(start: int) -> Any:
        indices = np.resize(np.arange(start, min(start + batch_size, example_count)), batch_size)
        return jax.tree.map(lambda array: array[indices], inputs)

    outputs = [function(get_batch(start)) for start in range(0, example_count, batch_size)]
    return jax.tree.map(
        lambda *batches: np.concatenate(batches)[:example_count], *jax.device_get(outputs)
    )


def map_in_threads[T, R](function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Like `map`, with a bounded read-ahead."""
    head = list(itertools.islice(items, 2))
    if len(head) < 2:  # Starting a thread would add much to the latency of a single image.
        yield from map(function, head)
        return
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, itertools.chain(head, items), buffersize=2 * thread_count)
