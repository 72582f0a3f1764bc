"""Scores the validation set during training, and tracks the weights that scored best."""

from collections.abc import Callable, Iterator

import numpy as np

from tsr_jax import calibration
from tsr_jax.data.examples import StoredExamples
from tsr_jax.training.task import Batch
from tsr_jax.training.trainer import Trainer

BEST_PREFIX = "best."  # Of this class's arrays in a checkpoint.
_WEIGHTS_PREFIX = f"{BEST_PREFIX}weights."


class Validator:
    def __init__(
        self,
        trainer: Trainer,
        examples: StoredExamples,
        iter_batches: Callable[[], Iterator[Batch]],
        *,
        keep_best: bool = False,
    ) -> None:
        self._trainer, self._iter_batches, self._keep_best = trainer, iter_batches, keep_best
        self._count = len(examples.indices)
        self._targets = {key: array[examples.indices] for key, array in examples.targets.items()}
        self._outputs = np.empty((0, trainer.task.class_count), np.float32)
        self._best: dict[str, np.ndarray] = {}
        self.metrics: dict[str, float] = {}  # The latest. Empty without validation images.

    def validate(self, step: int) -> dict[str, float]:
        if not self._count:
            return {}
        self._outputs = self._trainer.compute_outputs(self._iter_batches())[: self._count]
        metrics = self._trainer.task.compute_validation_metrics(self._outputs, self._targets)
        self.metrics = {f"validation_{name}": float(value) for name, value in metrics.items()}
        score = [float(metrics["accuracy"]), -float(metrics["loss"])]  # The loss breaks ties.
        if self._keep_best and (not self._best or score > self._best["best.score"].tolist()):
            weights = {_WEIGHTS_PREFIX + k: v for k, v in self._trainer.get_weights().items()}
            self._best = weights | {"best.score": np.array(score), "best.step": np.array(step)}
        return self.metrics

    def restore_best_weights(self) -> int | None:
        """Gives the trainer the best weights, if any were kept. Returns their step."""
        if not self._best:
            return None
        self._trainer.set_weights(
            {k.removeprefix(_WEIGHTS_PREFIX): v for k, v in self._best.items()}
        )
        return int(self._best["best.step"])

    def fit_calibration(self, *, is_rendered: bool) -> calibration.Calibration:
        """On the latest validation pass. A detector has no labels, and gets the default."""
        if "label" not in self._targets:
            return calibration.Calibration()
        return calibration.fit_calibration(
            self._outputs, self._targets["label"], is_rendered=is_rendered
        )

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        return self._best

    def set_state_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        self._best = arrays
