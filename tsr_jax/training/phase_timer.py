"""Accumulates the wall time of each phase of a run."""

import collections
import contextlib
import time
from collections.abc import Iterator


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        """The time of a nested phase is excluded from the enclosing one."""
        start_time, previous_total = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            nested_seconds = sum(self.seconds.values()) - previous_total
            self.seconds[name] += time.perf_counter() - start_time - nested_seconds
