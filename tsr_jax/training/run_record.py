"""Creates a run's record, and writes the files that precede its first step."""

import io
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from tsr_jax import files, run_directory
from tsr_jax.data import sources
from tsr_jax.training import distributed, provenance


def create_record(
    config: ConfigDict, description: dict, previous: run_directory.Record | None
) -> run_directory.Record:
    values = config.to_dict()
    values["data"]["source"] = sources.resolve_source(config.data.source)
    values["data"]["extra"] = ",".join(sources.get_extra_sources(config.data))
    for key in ("classes", "templates"):
        values["data"][key] = sources.resolve_path(config.data[key])
    record = dict(previous or {})
    if previous and previous["config"]["train"]["epochs"] != config.train.epochs:
        record.pop("result", None)
    record |= {"config": values, "data": description, "devices": distributed.describe_devices()}
    return record | {"versions": provenance.get_versions()}


def write_run_files(
    workdir: Path,
    record: run_directory.Record,
    config: ConfigDict,
    config_path: Path | None,
    fingerprints: np.ndarray | None,
) -> None:
    history = record.get("provenance", [])
    record["provenance"] = provenance.record_provenance(workdir, config, config_path, history)
    run_directory.write_record(workdir, record)
    if fingerprints is not None:  # For evaluating a checkpoint before there is a model file.
        np.save(buffer := io.BytesIO(), fingerprints)
        files.write_atomically(workdir / run_directory.FINGERPRINTS_FILE, buffer.getvalue())
