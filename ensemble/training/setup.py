"""Set up a new run: load the dataset, build the config, create the run. Only the last step writes files."""

import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.data import Dataset, ImageSizeSelector, load_dataset
from ensemble.data.loading import inherit_group_options
from ensemble.data.readers.dispatch import has_columns
from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import ModelSpec, get_model_name
from ensemble.errors import InputError
from ensemble.models.builtins import AUTO
from ensemble.option_formatting import format_option
from ensemble.options import DataOptions, LabelOptions, TrainOptions
from ensemble.runs import artifacts
from ensemble.runs.artifacts import write_backbones
from ensemble.runs.config import CandidateScore, DataConfig, RunConfig, RunMetadata, RunOrigin
from ensemble.runs.root import check_name_available, create_run, open_run
from ensemble.runs.run import TEACHER_FILE, Run
from ensemble.training.candidates import RunInputs, resolve_precision, select_run_members
from ensemble.training.config import (
    DEFAULT_THREADS,
    check_batch_pixel_limit,
    convert_options_to_config,
    is_fine_tuned,
    resolve_member_count,
)
from ensemble.training.events import Listener, Notice, make_progress_callback
from ensemble.training.executors.hosts import Host, LocalHost, connect_to_cluster
from ensemble.training.job import store_warm_start
from ensemble.training.member_selection import MemberSelection
from ensemble.training.model_selection import ModelSelector, validate_model
from ensemble.training.segment import SegmentRunner
from ensemble.training.time_budget.controller import StepBudgetController


@dataclass(frozen=True)
class PreparedRun:
    run: Run  # its training lock is held
    dataset: Dataset
    model_specs: tuple[ModelSpec, ...]
    host: Host
    is_temporary: bool = False  # never resumed, and its scores are not reported as a model's
    runner: SegmentRunner | None = None  # compiled by the time budget planner
    step_controller: StepBudgetController | None = None  # under a time limit


def open_host(options: TrainOptions, emit: Listener, stack: ExitStack) -> Host:
    """Open the cluster or the local host. This imports TensorFlow, so call it after the cheap checks."""
    if options.cluster is not None:
        return stack.enter_context(connect_to_cluster(options.cluster, emit))
    if warning := get_engine().get_gpu_warning():
        emit(Notice(warning))
    return LocalHost()


@dataclass(frozen=True)
class RunPlan:
    """A run that has not been created yet. The time budget planner compares several."""

    inputs: RunInputs
    config: RunConfig
    model_specs: tuple[ModelSpec, ...]  # with the dropout option applied
    leaderboard: tuple[CandidateScore, ...]
    runner: SegmentRunner | None = None  # compiled by the time budget planner
    step_controller: StepBudgetController | None = None
    is_time_limited: bool = False  # whether a time limit constrained the selection


def check_new_run(options: TrainOptions) -> Run | None:
    """Run the checks that need no data. Return the run named by `init_from`, if any."""
    if options.run is not None:
        check_name_available(options.root, options.run)
    source = open_run(options.root, options.init_from) if options.init_from else None
    if source and options.fine_tune and not any(map(is_fine_tuned, source.config.models)):
        raise InputError(f"{format_option('init_from')} keeps the layers of {source.name}, which was not fine-tuned.")
    check_batch_pixel_limit(options)
    resolve_member_count(options, 1)  # raises if `members` is not a multiple of `folds`
    return source


def load_training_dataset(
    options: TrainOptions, source: Run | None, size_selector: ImageSizeSelector, emit: Listener
) -> tuple[Dataset, DataConfig]:
    """A warm start keeps the image shape and the split assignment of `source`, and defaults to its data."""
    data, test_data, data_options = options.data, options.test_data, options.to_subset(DataOptions)
    assignment = None
    if source:
        stored, assignment = source.metadata.data, artifacts.read_split_assignment(source)
        image_size, channels = stored.shape[:2], stored.shape[2]
        if options.image_size not in (None, image_size) or options.channels not in (None, channels):
            raise InputError(f"{format_option('init_from')} requires the image shape of {source.name}: {stored.shape}.")
        if data is None:
            data, stored_test_data = artifacts.locate_sources(source)
            test_data = stored_test_data if test_data is None else test_data
        label_options = DataOptions(**stored.options).to_subset(LabelOptions).get_non_default()
        merged = DataOptions(**label_options | data_options.get_non_default())
        merged = replace(merged, image_size=image_size, channels=channels, folds=None)
        merged = inherit_group_options([data] if test_data is None else [data, test_data], merged, assignment)
        if options.data is not None and not has_columns(data, merged):
            merged = replace(merged, label_column=options.label_column, labels_from=options.labels_from)
        data_options = merged
    data, progress = "mnist" if data is None else data, make_progress_callback(emit)
    dataset = load_dataset(
        data, test_data, data_options, split_assignment=assignment, select_image_size=size_selector, progress=progress
    )
    return dataset, artifacts.describe_data(dataset, data, test_data, data_options)


def resolve_run_inputs(
    selector: ModelSelector, dataset: Dataset, data: DataConfig, emit: Listener, stack: ExitStack
) -> RunInputs:
    """Select the models and open the host. This is the first step that imports TensorFlow."""
    options, source = selector.options, selector.source_run
    if source and not options.members:
        options = replace(options, members=source.config.members)
    choices, reason = selector.select_choices(data)
    backbones = selector.load_backbone_weights([choice for slot in choices for choice in slot])
    if reason:
        emit(Notice(reason))
    host = open_host(options, emit, stack)
    threads = host.set_intra_op_threads(options.threads or DEFAULT_THREADS)
    if options.threads and threads != options.threads:
        emit(Notice(f"TensorFlow is already running with {threads} threads, so the run uses and records that count."))
    notes = (selector.fallback_reason,) if selector.fallback_reason else ()
    return RunInputs(options, source, dataset, data, choices, backbones, host, threads, notes)


def build_run_config(inputs: RunInputs, selection: MemberSelection) -> RunPlan:
    options, specs = inputs.options, selection.model_specs
    architectures, precision = [(spec.name, spec.architecture) for spec in specs], resolve_precision(inputs, specs)
    config = convert_options_to_config(
        options, architectures, inputs.dataset, inputs.thread_count, precision, len(inputs.choices)
    )
    specs = tuple(
        replace(spec, architecture=model.architecture) for spec, model in zip(specs, config.models, strict=True)
    )
    models = tuple(validate_model(model, spec, options) for model, spec in zip(config.models, specs, strict=True))
    config = replace(config, models=models, model_orders=selection.model_orders)
    return RunPlan(inputs, config, specs, selection.leaderboard)


def plan_run(inputs: RunInputs, emit: Listener) -> RunPlan:
    return build_run_config(inputs, select_run_members(inputs, emit))


@dataclass(frozen=True)
class DistillationTargets:
    teacher: RunOrigin
    probabilities: np.ndarray  # one row per training example
    temperature: float


def create_new_run(
    plan: RunPlan, emit: Listener, stack: ExitStack, distillation: DistillationTargets | None = None
) -> PreparedRun:
    """Write the run directory atomically, and hold its training lock until `stack` closes."""
    inputs, options, source = plan.inputs, plan.inputs.options, plan.inputs.source_run
    metadata = RunMetadata(
        uuid.uuid4().hex,
        plan.config,
        inputs.data_config,
        machines=(),
        notes=inputs.notes,
        leaderboard=plan.leaderboard,
        requested_models=tuple(get_model_name(choice) for choice in options.models if choice != AUTO),
        is_time_limited=plan.is_time_limited,
    )
    if distillation:
        config = replace(plan.config, softening=distillation.temperature)
        metadata = replace(metadata, settings=config, teacher=distillation.teacher)
    if source:
        origin, source_weights = _read_latest_weights(source, plan.config.members)
        metadata = replace(metadata, initialised_from=origin)
        emit(Notice(f"Starting from the weights of {origin.run} at step {origin.step}."))

    def write_files(run: Run) -> None:
        data_source = open_run(options.root, distillation.teacher.run) if distillation else source
        artifacts.store_dataset(run, inputs.dataset, data_source)
        write_backbones(run, {spec.name: spec.backbone.tensors for spec in plan.model_specs if spec.backbone})
        if distillation:
            run.write_file(TEACHER_FILE, {"probabilities": distillation.probabilities})
        if source:
            for member, weights in source_weights.items():
                store_warm_start(run, plan.model_specs, member, weights, source.metadata.data.classes)

    run = create_run(options.root, Path(options.logs), options.run, metadata, write_files)
    stack.enter_context(run.open_for_writing())
    prepared = PreparedRun(run, inputs.dataset, plan.model_specs, inputs.host, inputs.is_temporary)
    return replace(prepared, runner=plan.runner, step_controller=plan.step_controller)


def _read_latest_weights(source: Run, max_members: int) -> tuple[RunOrigin, dict[int, Tensors]]:
    with source.lock():
        catalog = source.read_catalog()
        members = min(catalog.count_ready_members(source.config), max_members)
        step = source.resolve_step(None, catalog, members)
        weights = {checkpoint.member: checkpoint.weights for checkpoint in source.read_step(step, members)}
    return RunOrigin(source.name, step, members), weights
