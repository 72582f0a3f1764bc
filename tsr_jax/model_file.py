"""The one file that inference needs: weights in safetensors, with the rest as its metadata."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from tsr_jax import files, migrations, run_directory, signs
from tsr_jax.calibration import Calibration
from tsr_jax.errors import UserError

SHIPPED = {
    name: Path(__file__).with_name("pretrained") / f"{name}.safetensors"
    for name in ("germany", "gtsrb", "gtsdb")
}
_DEFAULT_NAMES = {"classification": "germany", "detection": "gtsdb"}
_RUN_FILES = run_directory.RECORD_FILE, run_directory.MODEL_FILE
_FINGERPRINTS_KEY = "/training_fingerprints"  # No weight's path contains a slash.


@dataclasses.dataclass(frozen=True)
class ModelFile:
    weights: dict[str, np.ndarray]  # By dotted path, such as "head.kernel".
    config: dict  # The whole config of the run.
    data: dict  # The run's description of its data, with the class names.
    calibration: Calibration
    # Of every image that this model, or the one it started from, was trained on. None: unknown.
    training_fingerprints: np.ndarray | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.data["classes"])

    @property
    def class_ids(self) -> list[int]:
        """Stored, because a numbered class keeps its number when a table gives it a name."""
        return self.data.get("class_ids") or signs.get_class_ids(self.classes)

    @property
    def class_codes(self) -> list[str | None]:
        """The German catalogue number of each class that has one."""
        return self.data.get("class_codes") or signs.get_class_codes(self.classes)

    @property
    def task(self) -> str:
        return self.config["task"]

    def require_task(self, task: str, name: object) -> ModelFile:
        if self.task != task:
            raise UserError(f"{name} is a model for {self.task}; expected one for {task}.")
        return self


def find_model_file(model: str | Path | None, task: str = "classification") -> Path:
    """`model` is a run directory, a model file, a shipped model's name, or None for the default."""
    if model is None:
        return SHIPPED[_DEFAULT_NAMES[task]]
    path = Path(model).expanduser()
    # A directory named gtsrb is usually the data set, but it may be a run.
    is_stored = any((path / name).exists() for name in _RUN_FILES) or path.is_file()
    if isinstance(model, str) and model in SHIPPED and not is_stored:
        return SHIPPED[model]
    if path.is_dir():
        is_run, path = (path / run_directory.RECORD_FILE).exists(), path / run_directory.MODEL_FILE
        if is_run and not path.exists():
            raise UserError(
                f"The run in {path.parent} has not finished. Run its training command again, "
                "or evaluate it with --checkpoint=latest."
            )
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Give germany, gtsrb, a run directory or a model file."
        )
    return path


def write_model(path: Path, model: ModelFile) -> None:
    metadata = json.dumps(
        {"config": model.config, "data": model.data, "calibration": model.calibration._asdict()}
    )
    arrays = dict(model.weights)
    if model.training_fingerprints is not None:
        arrays[_FINGERPRINTS_KEY] = model.training_fingerprints
    # safetensors ignores strides.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksum = compute_checksum(arrays, metadata)
    # One key, because the order of several would vary and equal models should be equal files.
    header = json.dumps({"format": migrations.FORMAT, "checksum": checksum, "about": metadata})
    files.write_atomically(path, safetensors.numpy.save(arrays, {"tsr_jax": header}))


def read_model(path: Path) -> ModelFile:
    damage_error = UserError(f"{path} is damaged, or is not a tsr_jax model file. Copy it again.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["tsr_jax"])
            if header["format"] > migrations.FORMAT:
                raise UserError(f"{path} was written by a newer tsr_jax. Upgrade to read it.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["checksum"] != compute_checksum(arrays, header["about"]):
            raise damage_error
        metadata = migrations.migrate_metadata(json.loads(header["about"]), header["format"])
    except safetensors.SafetensorError, ValueError, KeyError, TypeError:
        raise damage_error from None
    fingerprints = arrays.pop(_FINGERPRINTS_KEY, None)
    weights = migrations.migrate_arrays(arrays, header["format"])
    calibration = Calibration(**metadata["calibration"])
    return ModelFile(weights, metadata["config"], metadata["data"], calibration, fingerprints)


def compute_checksum(arrays: dict[str, np.ndarray], metadata: str = "") -> int:
    """Neither safetensors nor Orbax notices a changed byte inside an array."""
    checksum = zlib.crc32(metadata.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(np.asarray(arrays[name]).tobytes(), checksum)
    return checksum
