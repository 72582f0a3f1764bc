"""The steps at which a run validates, saves and ends."""

import dataclasses
import math

from ml_collections import ConfigDict


def get_next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


@dataclasses.dataclass(frozen=True)
class StepPlan:
    total_steps: int
    batch_size: int
    epoch_size: int
    validation_epochs: int
    log_steps: int
    checkpoint_steps: int

    def get_next_validation_step(self, step: int) -> int:
        if not self.validation_epochs:
            return self.total_steps
        interval = self.validation_epochs * self.epoch_size
        example_count = get_next_multiple(step * self.batch_size, interval)
        return min(-(-example_count // self.batch_size), self.total_steps)

    def get_next_checkpoint_step(self, step: int) -> int:
        interval = self.checkpoint_steps or self.total_steps
        return min(get_next_multiple(step, interval), self.total_steps)

    def get_steps_per_call(self, max_count: int) -> int:
        """A call ends where the loop pauses, so divide that interval with the least padding."""
        if max_count <= 1:
            return 1
        interval = min(self.get_next_validation_step(0), self.get_next_checkpoint_step(0))
        # A single step compiles without a loop, and might round differently after resuming.
        return max(2, math.ceil(interval / math.ceil(interval / max_count)))


def create_step_plan(train: ConfigDict, epoch_size: int) -> StepPlan:
    total_steps = max(1, math.ceil(round(train.epochs * epoch_size / train.batch_size, 6)))
    intervals = train.validation_epochs, train.log_steps, train.checkpoint_steps
    return StepPlan(total_steps, train.batch_size, epoch_size, *intervals)
