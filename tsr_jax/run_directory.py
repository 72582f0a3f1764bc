"""The files of a run directory, and the rule that no run is ever overwritten."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from tsr_jax import config, files, migrations
from tsr_jax.errors import UserError

RECORD_FILE = "run.json"
MODEL_FILE = "model.safetensors"
METRICS_FILE = "metrics.csv"
FINGERPRINTS_FILE = "training_fingerprints.npy"
CHECKPOINT_DIRECTORY = "checkpoints"
EVENT_DIRECTORY = "tensorboard"
PROFILE_DIRECTORY = "profile"
SOURCE_DIRECTORY = "source"

Record = dict[str, Any]


@contextlib.contextmanager
def lock_run(workdir: Path) -> Iterator[None]:
    """The operating system releases this lock when its process ends, for whatever reason."""
    import filelock

    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        message = f"Another job is training in {workdir}. Choose another --workdir."
        raise UserError(message) from None
    with lock:
        yield


def read_record(workdir: Path) -> Record:
    try:
        record = json.loads((workdir / RECORD_FILE).read_bytes())
        if record["format"] > migrations.FORMAT:
            raise UserError(f"{workdir} was written by a newer tsr_jax. Upgrade to read it.")
        return migrations.migrate_metadata(record, record["format"])
    except FileNotFoundError, NotADirectoryError:
        raise UserError(f"{workdir} is not a run directory: it has no {RECORD_FILE}.") from None
    except ValueError, KeyError, TypeError:
        raise UserError(f"{workdir / RECORD_FILE} is damaged. Restore it from a copy.") from None


def write_record(workdir: Path, record: Record) -> None:
    content = json.dumps(record | {"format": migrations.FORMAT}, indent=1)
    files.write_atomically(workdir / RECORD_FILE, content + "\n")


def read_config(workdir: Path) -> ConfigDict:
    """The config that resumes or repeats the run."""

    def restore_tuples(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restore_tuples(item) for key, item in value.items()}
        return tuple(map(restore_tuples, value)) if isinstance(value, list) else value

    return ConfigDict(restore_tuples(read_record(workdir)["config"])).lock()


def read_metrics(workdir: Path) -> list[dict[str, str]]:
    """The rows of metrics.csv, without a last row that a killed process truncated."""
    path = workdir / METRICS_FILE
    text = files.decode_text(path.read_bytes(), path) if path.exists() else ""
    return list(csv.DictReader(text[: text.rfind("\n") + 1].splitlines()))


def read_previous_record(workdir: Path) -> Record | None:
    """None if the directory is unused."""
    if (workdir / RECORD_FILE).exists():
        return read_record(workdir)
    for name in (MODEL_FILE, METRICS_FILE, FINGERPRINTS_FILE, CHECKPOINT_DIRECTORY):
        if (workdir / name).exists():
            raise UserError(
                f"{workdir} has a {name} but no {RECORD_FILE}. Choose another --workdir."
            )
    return None


def require_same_config(workdir: Path, previous_config: dict, current_config: dict) -> None:
    previous = dict(config.flatten_config(previous_config))
    current = dict(config.flatten_config(current_config))
    changed_keys = [
        key
        for key in previous | current
        if previous.get(key) != current.get(key) and key not in config.RESULT_INDEPENDENT_KEYS
    ]
    is_extended = current["train.epochs"] > previous["train.epochs"]
    if is_extended and previous["optimizer.schedule"] == "constant":
        changed_keys.remove("train.epochs")
    if changed_keys:
        lines = [f"{workdir} holds a run with other settings:"]
        lines += [f"  {k}: {previous.get(k)!r} then, {current.get(k)!r} now" for k in changed_keys]
        if is_extended and "train.epochs" in changed_keys:
            lines.append("Only a run with a constant schedule can be extended.")
        lines.append(f"Choose another --workdir, or resume with --config={workdir / RECORD_FILE}.")
        raise UserError("\n".join(lines))


def require_same_data(previous: dict, current: dict) -> None:
    """Compares two data descriptions. The test split may change, since training never reads it."""
    changes = []
    if previous["classes"] != current["classes"]:
        names = sorted(set(previous["classes"]) ^ set(current["classes"]))[:5] or ["their order"]
        changes.append(f"the classes differ ({', '.join(names)})")
    for split in ("train", "validation"):
        previous_count, count = previous["counts"][split], current["counts"][split]
        if previous_count != count:
            changes.append(f"{previous_count:,} {split} images then, {count:,} now")
        elif previous["digests"][split] != current["digests"][split]:
            changes.append(f"some {split} images or labels were replaced")
    if changes:
        raise UserError(
            f"The data has changed since this run began: {'; '.join(changes)}. "
            "Restore it to resume, or choose another --workdir."
        )
