"""Train a prepared run. If training ends early, add the command that resumes it to the error."""

import signal
import time
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

import ensemble
from ensemble.data import Dataset
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.predictor import Predictor, predict_members
from ensemble.errors import Diverged, EnsembleError, Stopped
from ensemble.option_formatting import format_command, format_option
from ensemble.options import TrainOptions
from ensemble.runs import artifacts
from ensemble.runs.checkpoint import Checkpoint, History
from ensemble.runs.run import TEACHER_FILE, Run
from ensemble.training.events import Listener, Notice, TrainingEnded, TrainingStarted
from ensemble.training.executors.hosts import Host
from ensemble.training.job import create_job
from ensemble.training.scheduler import Scheduler
from ensemble.training.segment import SegmentRunner
from ensemble.training.setup import PreparedRun


@dataclass(frozen=True)
class TrainedModels:
    dataset: Dataset
    model_specs: tuple[ModelSpec, ...]
    predictors: list[Predictor]


def run_training(prepared: PreparedRun, options: TrainOptions, emit: Listener) -> TrainedModels:
    run, dataset, host = prepared.run, prepared.dataset, prepared.host
    catalog = run.read_catalog()
    if catalog.list_unfinished_members(run.config):
        _record_machine(run, host, emit)
        with run.edit_catalog() as catalog:
            catalog.diverged, catalog.trained_at = False, time.time()
    else:
        advice = f"Increase {format_option('steps')} or {format_option('members')} to continue."
        emit(Notice(f"{run.name} is finished, so nothing is trained. {advice}"))
    member_steps = catalog.get_latest_steps(run.config.members)
    histories = [run.read_checkpoint(*key).history if key[1] else History() for key in enumerate(member_steps)]
    cluster = options.cluster if isinstance(options.cluster, str) else None
    load_options = options.get_load_options()
    resume_command = format_command("train", run=run.name, resume=True, cluster=cluster, **load_options)
    runner = _create_runner(prepared, catalog.list_unfinished_members(run.config), resume_command, emit)

    def validate(checkpoint: Checkpoint) -> np.ndarray:
        member = (runner.predictors[run.config.get_model_index(checkpoint.member)], checkpoint.weights)
        fold = runner.job.get_validation_fold(checkpoint.member)
        images = dataset.validation.images if fold is None else dataset.train.images[fold]
        return predict_members([member], images, len(dataset.classes))[0]

    try:
        scores = catalog.list_scores(run.config.members)
        emit(TrainingStarted(run, dataset, runner.predictors, member_steps, histories, scores))
        with closing(host.create_executor(runner, options.workers)) as executor:
            signal_number = Scheduler(run, executor, runner.job, validate, emit, prepared.step_controller).train()
    except Diverged as error:
        raise Diverged(f"{error} {_format_divergence_advice(run, options)}") from None
    except EnsembleError as error:
        raise type(error)(f"{error} Earlier checkpoints are intact. Continue with:\n  {resume_command}") from error
    finally:
        emit(TrainingEnded())
    if signal_number:
        raise Stopped(
            f"Stopped. The progress of all members is saved. Continue with:\n  {resume_command}", signal_number
        )
    return TrainedModels(dataset, prepared.model_specs, runner.predictors)


def _create_runner(prepared: PreparedRun, members: list[int], resume_command: str, emit: Listener) -> SegmentRunner:
    run = prepared.run
    if prepared.runner:
        return prepared.runner
    targets = run.read_file(TEACHER_FILE)["probabilities"] if run.metadata.teacher else None
    folds, specs = artifacts.read_folds(run), prepared.model_specs
    try:
        job = create_job(run.config, specs, prepared.dataset, members, emit, folds, targets, prepared.is_temporary)
    except (KeyboardInterrupt, SystemExit) as error:  # the CLI's exit code is 128 + the signal number
        number = int(getattr(error, "code", None) or 128 + signal.SIGINT) - 128
        raise Stopped(f"Stopped. Extracted features are cached. Continue with:\n  {resume_command}", number) from None
    return SegmentRunner(job)


def _record_machine(run: Run, host: Host, emit: Listener) -> None:
    """Record the hardware and versions that affect rounding, and report a change from the previous machine."""
    config, machines = run.config, run.metadata.machines
    has_new_device = machines and machines[-1]["device"] != host.machine["device"]
    if has_new_device and not host.has_bfloat16:  # emulated bfloat16 is many times slower
        config = replace(config, precision="float32")
    machine = host.machine | {
        "ensemble": ensemble.__version__,
        "threads": str(host.set_intra_op_threads(config.threads)),
        "precision": config.precision,
    }
    if machines and machines[-1] == machine:
        return
    if machines:
        differences = [
            f"{name} was {machines[-1].get(name, 'older')} and is {value}"
            for name, value in machine.items()
            if machines[-1].get(name) != value
        ]
        emit(Notice(f"The run continues, but results on this machine are not bit-identical: {'; '.join(differences)}."))
    run.update_metadata(replace(run.metadata, settings=config, machines=(*machines, machine)))


def _format_divergence_advice(run: Run, options: TrainOptions) -> str:
    steps = run.read_catalog().list_complete_steps(run.config, run.config.members)
    learning_rate = float(f"{min(model.phases[-1].learning_rate for model in run.config.models) / 10:g}")
    if not steps:
        return f"No valid step follows step 0. Restart with {format_option('learning_rate', learning_rate)} or less."
    load_options = options.get_load_options()
    command = format_command("train", run=run.name, restore_step=steps[-1], learning_rate=learning_rate, **load_options)
    return f"The last valid step is {steps[-1]}. Continue from it with a lower learning rate:\n  {command}"
