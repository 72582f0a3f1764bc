"""From a config to a finished run directory."""

import contextlib
import logging
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from tsr_jax import evaluation_set, model_file, run_directory, runtime
from tsr_jax.config_validation import validate_config
from tsr_jax.data import crops, leaks, splits
from tsr_jax.data.examples import StoredExamples
from tsr_jax.data.scene_set import open_scene_set
from tsr_jax.data.training_set import TrainingSet, open_training_set
from tsr_jax.errors import UserError
from tsr_jax.model_file import ModelFile
from tsr_jax.models import registry
from tsr_jax.training import (
    classification,
    detection,
    distributed,
    finetuning,
    pseudo_labels,
    run_record,
)
from tsr_jax.training.checkpoints import CheckpointStore
from tsr_jax.training.loop import TrainingLoop
from tsr_jax.training.metric_writer import MetricWriter
from tsr_jax.training.phase_timer import PhaseTimer
from tsr_jax.training.step_plan import StepPlan, create_step_plan
from tsr_jax.training.task import Task
from tsr_jax.training.trainer import Trainer
from tsr_jax.training.validation import BEST_PREFIX, Validator

logger = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict, workdir: str | Path, *, config_path: Path | None = None
) -> dict[str, float]:
    """Trains, or resumes the run in `workdir`. Returns the saved model's validation metrics.

    The run keeps a copy of `config_path`, the file that defined the config.
    """
    validate_config(config)
    workdir = Path(workdir).expanduser()
    distributed.initialize_devices(config)
    is_primary = distributed.is_primary_host()
    with run_directory.lock_run(workdir) if is_primary else contextlib.nullcontext():
        return _train(config, workdir, config_path, is_primary)


def _train(
    config: ConfigDict, workdir: Path, config_path: Path | None, is_primary: bool
) -> dict[str, float]:
    timer = PhaseTimer()
    previous = run_directory.read_previous_record(workdir)
    config, start_model = _resolve_network(config, is_new_run=previous is None)
    if previous:
        run_directory.require_same_config(workdir, previous["config"], config.to_dict())
    teacher = finetuning.read_named_model(config.train.teacher, config.task)
    calibration_source = finetuning.read_named_model(config.train.calibration_from, config.task)

    with timer.measure_phase("data"):
        data, task = _open_data(config, teacher, previous["data"] if previous else None)
        fingerprints = _collect_fingerprints(config, data, [m for m in (start_model, teacher) if m])
    logger.info("%s", data.description["summary"])
    plan = create_step_plan(config.train, data.description["epoch"])
    with (
        timer.measure_phase("compiling"),
        registry.wrap_shape_errors(config.model, config.input.size),
    ):
        trainer = _create_trainer(config, task, data, plan)
    with timer.measure_phase("pipeline"):
        # TensorFlow's import takes seconds, and XLA compiles meanwhile.
        from tsr_jax.data import input_pipeline

        validation_batches = input_pipeline.create_validation_batches(
            data.validation,
            batch_size=trainer.validation_batch_size,
            local_slice=distributed.get_local_batch_slice(trainer.validation_batch_size),
            indices_only=trainer.has_resident_examples,
        )
    validator = Validator(
        trainer, data.validation, validation_batches, keep_best=config.train.keep_best
    )
    with timer.measure_phase("compiling"):
        trainer.train_function.wait_for_compilation()
    if config.train.start_from:
        weights = trainer.get_weights()
        trainer.set_weights(
            finetuning.get_initial_weights(config, start_model, weights, data.classes)
        )

    record = run_record.create_record(config, data.description, previous)
    if is_primary:
        run_record.write_run_files(workdir, record, config, config_path, fingerprints)
    with timer.measure_phase("saving"):
        checkpoints = CheckpointStore(workdir)
        start_step = _restore_checkpoint(checkpoints, trainer, validator, plan.total_steps)
    batches = input_pipeline.iter_train_batches(
        data.train,
        range(start_step, plan.total_steps),
        seed=config.seed,
        batch_size=plan.batch_size,
        balance=config.data.balance,
        local_slice=distributed.get_local_batch_slice(plan.batch_size),
        indices_only=trainer.has_resident_examples,
    )
    writer = MetricWriter(workdir, data.description, plan, start_step) if is_primary else None
    with contextlib.closing(writer) if writer else contextlib.nullcontext():
        loop = TrainingLoop(plan, workdir, trainer, validator, checkpoints, writer, timer)
        loop.run_steps(batches, start_step, profile=config.train.profile)

    best_step = validator.restore_best_weights()
    if best_step or start_step == plan.total_steps:
        validator.validate(best_step or start_step)
    if is_primary:
        is_rendered = data.description["validation"].startswith(splits.RENDERED)
        with timer.measure_phase("saving"):
            calibration = (
                calibration_source.calibration
                if calibration_source
                else validator.fit_calibration(is_rendered=is_rendered)
            )
            model = ModelFile(
                trainer.get_weights(), record["config"], record["data"], calibration, fingerprints
            )
            model_file.write_model(workdir / run_directory.MODEL_FILE, model)
        if start_step < plan.total_steps or "result" not in record:
            result: dict = {"steps": plan.total_steps, "parameters": trainer.parameter_count}
            result |= {"seconds": timer.seconds} | ({"best_step": best_step} if best_step else {})
            run_directory.write_record(workdir, record | {"result": validator.metrics | result})
        logger.info("Saved %s", workdir / run_directory.MODEL_FILE)
    return validator.metrics


def _resolve_network(
    config: ConfigDict, *, is_new_run: bool
) -> tuple[ConfigDict, ModelFile | None]:
    """Returns the config with the network that will train, and the model that it starts from."""
    if config.model.name or not config.train.start_from:
        registry.find_network_class(config.model.name, allow_import=True)
    if start_model := finetuning.read_start_model(config):
        if is_new_run:
            finetuning.require_same_network(config, start_model)
        config = finetuning.adopt_network(config, start_model)
    registry.find_network_class(config.model.name)
    return config, start_model


def _open_data(
    config: ConfigDict, teacher: ModelFile | None, previous_description: dict | None
) -> tuple[TrainingSet, Task]:
    if config.task == "detection":
        finder = pseudo_labels.create_candidate_finder(teacher) if teacher else None
        data = open_scene_set(config.data, config.input, previous_description, finder)
        task = detection.create_task(config, crops.MAX_BOX_COUNT)
    else:
        data = open_training_set(
            config.data, config.input.stored, previous_description, config.seed
        )
        task = classification.create_task(config, data.classes, teacher)
    if previous_description:
        run_directory.require_same_data(previous_description, data.description)
    if config.train.keep_best and not len(data.validation.indices):
        raise UserError("config.train.keep_best needs validation images, and this run has none.")
    return data, task


def _collect_fingerprints(
    config: ConfigDict, data: TrainingSet, parent_models: list[ModelFile]
) -> np.ndarray | None:
    """Of all images that the weights will have learned from, or None if some are unknown."""
    inherited = [data.fingerprints[:0]]
    for model in parent_models:
        fingerprints = evaluation_set.get_training_fingerprints(model, config.data.source)
        if fingerprints is None:
            _qualify_validation(data, "the start model or teacher may have trained on it")
            return None
        inherited.append(fingerprints)
    if count := leaks.find_leaks(data.validation_fingerprints, np.concatenate(inherited)).sum():
        _qualify_validation(
            data, f"it leaks: the start model or teacher trained on {count:,} of its images"
        )
    fingerprints = np.concatenate([data.fingerprints, *inherited])
    return np.unique(fingerprints, axis=0) if parent_models else fingerprints


def _qualify_validation(data: TrainingSet, caveat: str) -> None:
    """Adds `caveat` to the text that accompanies every validation figure."""
    description, method = data.description, data.description["validation"]
    if len(data.validation.indices):
        description["validation"] = f"{method}, but {caveat}"
        description["summary"] = description["summary"].replace(
            f"({method})", f"({method}, but {caveat})"
        )


def _create_trainer(config: ConfigDict, task: Task, data: TrainingSet, plan: StepPlan) -> Trainer:
    examples, resident_examples = data.train, None
    if isinstance(examples, StoredExamples) and runtime.can_keep_resident(examples.images.arrays):
        arrays = examples.images.arrays
        images = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        resident_examples = {"image": images} | examples.targets
    trainer = Trainer(
        config,
        task,
        plan.total_steps,
        choose_steps_per_call=plan.get_steps_per_call,
        resident_examples=resident_examples,
    )
    if len(data.validation.indices):
        trainer.compile_validation()
    return trainer


def _restore_checkpoint(
    checkpoints: CheckpointStore, trainer: Trainer, validator: Validator, total_steps: int
) -> int:
    """Returns the number of completed steps."""
    arrays = checkpoints.restore_arrays()
    if arrays is None:
        return 0
    validator.set_state_arrays(
        {k: arrays.pop(k) for k in list(arrays) if k.startswith(BEST_PREFIX)}
    )
    trainer.set_state_arrays(arrays)
    step = int(arrays["step"])
    message = (
        "Resuming from step %d of %d." if step < total_steps else "All %d of %d steps are done."
    )
    logger.info(message, step, total_steps)
    return step
