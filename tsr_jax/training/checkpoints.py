"""Orbax checkpoints. They hold host arrays, so any number of devices can read them."""

import logging
import os
import re
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from tsr_jax import calibration, migrations, model_file, run_directory
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.training import distributed

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


class CheckpointStore:
    """Keeps the newest two checkpoints, so that one is left if the other is damaged."""

    def __init__(self, workdir: Path) -> None:
        self._directory = workdir.resolve() / run_directory.CHECKPOINT_DIRECTORY
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def save_arrays(self, step: int, arrays: Arrays) -> None:
        arrays = arrays | {"format": np.array(migrations.FORMAT)}
        tree = arrays | {"checksum": np.array(model_file.compute_checksum(arrays), np.uint32)}
        # Each of Orbax's threads would log the traceback of an error that is raised here too.
        orbax_logger = logging.getLogger("absl")
        was_disabled, orbax_logger.disabled = orbax_logger.disabled, True
        try:
            self._manager.save(step, args=ocp.args.PyTreeSave(tree), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            error_code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(error_code[1])) if error_code else error
            raise UserError(
                f"Cannot save step {step} in {self._directory}: {cause}. Earlier checkpoints are "
                "intact. Free disk space or allow writing, and run the same command again."
            ) from None
        finally:
            orbax_logger.disabled = was_disabled

    def restore_arrays(self) -> Arrays | None:
        """The newest intact checkpoint, or None if there are no checkpoints."""
        steps = _list_steps(self._directory)
        for index, step in enumerate(steps):
            arrays = _read_arrays(self._directory, step)
            if not distributed.reduce_any(arrays is None)[0]:
                for damaged_step in steps[:index]:
                    self._quarantine_checkpoint(damaged_step)
                return arrays
            logger.warning("The checkpoint of step %d is damaged.", step)
        if steps:
            raise UserError(
                f"Every checkpoint in {self._directory} is damaged. Restore them from a copy, or "
                "remove that directory to train from the start."
            )
        return None

    def _quarantine_checkpoint(self, step: int) -> None:
        if distributed.is_primary_host():
            destination = self._directory.with_name("damaged-checkpoint")
            shutil.rmtree(destination, ignore_errors=True)
            (self._directory / str(step)).rename(destination)
        distributed.reduce_any(True)  # A barrier.
        self._manager.reload()


def read_checkpoint_model(workdir: Path, checkpoint: str) -> tuple[ModelFile, int]:
    """The uncalibrated model at "latest" or at a step. Read-only, so the run may be live."""
    record = run_directory.read_record(workdir)
    directory = workdir.resolve() / run_directory.CHECKPOINT_DIRECTORY
    while True:
        steps = _list_steps(directory)
        candidates = [step for step in steps if checkpoint in ("latest", str(step))]
        if not candidates:
            available = ", ".join(["latest", *map(str, steps)]) if steps else "none yet"
            raise UserError(f"{workdir} has no checkpoint {checkpoint!r}. Available: {available}.")
        if arrays := _read_arrays(directory, candidates[0]):
            break
        if steps == _list_steps(directory):  # Otherwise the run deleted it while it was read.
            raise UserError(f"The checkpoint of step {candidates[0]} in {workdir} is damaged.")

    fields = ("ema",) if record["config"]["train"]["ema_decay"] else ("params", "statistics")
    paths = {key: key.partition(".") for key in arrays}
    weights = {name: arrays[key] for key, (field, _, name) in paths.items() if field in fields}
    default_calibration = calibration.get_default_calibration(len(record["data"]["classes"]))
    fingerprints_path = workdir / run_directory.FINGERPRINTS_FILE
    fingerprints = np.load(fingerprints_path) if fingerprints_path.exists() else None
    model = ModelFile(weights, record["config"], record["data"], default_calibration, fingerprints)
    return model, candidates[0]


def _list_steps(directory: Path) -> list[int]:
    """Newest first. Orbax renames a checkpoint to its bare step number when it is complete."""
    return sorted((int(p.name) for p in directory.glob("*") if p.name.isdecimal()), reverse=True)


def _read_arrays(directory: Path, step: int) -> Arrays | None:
    try:
        arrays = dict(ocp.PyTreeCheckpointer().restore(directory / str(step) / "default"))
        if arrays.pop("checksum") != model_file.compute_checksum(arrays):
            return None
    except Exception:  # Damage raises whatever the parser that meets it raises.
        logger.debug("Cannot read step %d.", step, exc_info=True)
        return None
    return migrations.migrate_arrays(arrays, int(arrays.pop("format", 1)))
