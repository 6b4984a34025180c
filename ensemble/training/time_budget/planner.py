"""Choose a new run's models, members and steps so that the command ends at its deadline."""

import time
from contextlib import closing
from dataclasses import replace

import numpy as np

from ensemble.data import Dataset
from ensemble.data.splits import assign_folds
from ensemble.engines.model_spec import extract_inputs
from ensemble.models.backbones.defaults import SMALL_IMAGE_SIZE
from ensemble.option_formatting import format_option, pluralize
from ensemble.runs.checkpoint import Checkpoint
from ensemble.runs.config import RunConfig
from ensemble.training.candidates import RunInputs, select_run_members
from ensemble.training.config import replace_total_steps
from ensemble.training.events import Listener, Notice, PreprocessingProgress, make_progress_callback
from ensemble.training.executors.hosts import Executor, Host
from ensemble.training.job import Segment, WeightInitializer, create_job
from ensemble.training.member_selection import MemberSelection
from ensemble.training.segment import SegmentRunner
from ensemble.training.setup import RunPlan, build_run_config, load_training_dataset, plan_run
from ensemble.training.time_budget.backbone_costs import (
    BackboneCostEstimator,
    BackbonePlan,
    can_choose_models,
    list_backbone_plans,
)
from ensemble.training.time_budget.controller import (
    MAX_MEMBERS,
    MAX_STEPS_FACTOR,
    MIN_STEPS,
    OVERRUN_FRACTION,
    SHUTDOWN_SECONDS,
    TARGET_FRACTION,
    CostModel,
    Deadline,
    StepBudgetController,
    TimeLimitTooShortError,
    choose_members_and_steps,
    format_time_limit,
    round_down_steps,
)

_TRIAL_STEPS = 1000
_FAST_MAX_STEPS_FACTOR = 2.0  # times the default step count of `fast`; above it, `best` uses the time better
_FIXED_PLAN_TARGET_FRACTION = 0.85
_BEST_MIN_SECONDS = 20.0  # `best` needs its own compilation and trial


def measure_training_costs(
    runner: SegmentRunner, host: Host, workers: int | None, dataset: Dataset, seconds: float
) -> CostModel:
    """Train for about `seconds` and discard the result. `runner` keeps the compiled models."""
    config, initializer = runner.job.config, WeightInitializer(runner.job)
    models = [replace(model, recipe=replace(model.recipe, steps=_TRIAL_STEPS)) for model in config.models]
    trial_config = replace(config, models=tuple(models))
    first_members = {config.get_model_index(member): member for member in reversed(range(config.members))}
    with closing(host.create_executor(runner, workers)) as executor:
        step_times = []
        for member in first_members.values():
            start = Checkpoint(member, 0, initializer(member))
            segment = Segment(trial_config, start, _TRIAL_STEPS, seconds / len(first_members))
            capacity = _compile_on_all_workers(executor, segment)
            step_times.append(_measure_seconds_per_step(executor, segment, min(capacity, config.members)))
    held_out_count = len(dataset.train) if config.bagging or config.folds else 0
    return CostModel(
        float(np.mean(step_times)),
        capacity,
        min(model.recipe.batch_size for model in models),
        validation_count=len(runner.job.get_validation_data(0)[1]),
        test_count=len(dataset.test) * (config.cycles or 1) + held_out_count // (config.folds or 1),
    )


def _compile_on_all_workers(executor: Executor, segment: Segment) -> int:
    """Return the final capacity, which grows while the workers of a cluster load the job."""
    compiled_count = 0
    while (capacity := executor.get_capacity()) > compiled_count or not capacity:
        if capacity:
            _measure_seconds_per_step(executor, replace(segment, max_seconds=0), min(capacity, segment.config.members))
        else:
            time.sleep(0.1)
        compiled_count = capacity
    return capacity


def _measure_seconds_per_step(executor: Executor, segment: Segment, copy_count: int) -> float:
    start_time, running = time.monotonic(), [executor.submit(segment) for _ in range(copy_count)]
    while not all(future.done() for future in running):
        executor.get_capacity()  # a cluster's heartbeat
        time.sleep(0.02)
    return (time.monotonic() - start_time) * copy_count / max(1, sum(future.result().step for future in running))


def plan_time_budget(inputs: RunInputs, deadline: Deadline, emit: Listener) -> RunPlan:
    """Choose the backbones, measure the step time, then choose the member and step counts that fit."""
    if inputs.backbone_weights:
        plan = _plan_backbones(inputs, deadline, emit)
    else:
        plan = _attach_runner(plan_run(inputs, emit), emit)
    has_heads = any(model.head for model in plan.config.models)
    if all(model.starts_from_ridge for model in plan.config.models):  # nearly final at step 0
        emit(Notice(_describe_plan(plan, plan.config, deadline)))
        return replace(plan, step_controller=StepBudgetController(deadline, SHUTDOWN_SECONDS))

    costs = _measure_plan(plan, deadline)
    if can_choose_models(inputs) and not plan.inputs.backbone_weights:
        config = plan.config
        fast_seconds = costs.estimate_seconds(int(_FAST_MAX_STEPS_FACTOR * config.get_total_steps(0)), config.members)
        if deadline.get_remaining_seconds() > max(fast_seconds, _BEST_MIN_SECONDS):
            emit(Notice("The time limit allows the larger model, best, so it replaces fast."))
            plan = _plan_builtin_model(plan.inputs, "best", emit)
            costs = _measure_plan(plan, deadline)

    config, options = plan.config, inputs.options
    default_steps = max(model.recipe.steps for model in config.models)
    max_steps = max(default_steps if has_heads else MAX_STEPS_FACTOR * default_steps, options.cycles or 0)
    member_counts = [config.members]
    if not (has_heads or options.members or options.folds or options.cycles):
        member_counts = list(range(max(2, len(config.models)), max(MAX_MEMBERS, config.members) + 1))
    seconds = deadline.get_remaining_seconds(_FIXED_PLAN_TARGET_FRACTION if options.cycles else TARGET_FRACTION)
    members, steps = choose_members_and_steps(costs, seconds, member_counts, default_steps, max_steps)
    if steps < (min_steps := max(MIN_STEPS, options.cycles or 0)):
        raise deadline.build_too_short_error(f"{min_steps} steps", costs.estimate_seconds(min_steps, members))

    # The `steps` option would raise the step count of a head to that of a network beside it.
    if has_heads and any(model.recipe.steps < min(steps, default_steps) for model in config.models):
        config = config if steps >= round_down_steps(default_steps) else replace_total_steps(config, 0, steps)
    else:
        options = replace(options, members=members, steps=steps, time_limit=None)
        selection = MemberSelection(plan.model_specs, config.model_orders)
        config = build_run_config(replace(plan.inputs, options=options), selection).config
    if plan.leaderboard and steps < default_steps:  # the `steps` option would also shorten the selection
        plan = replace(plan, is_time_limited=True)
    ends_early = costs.estimate_seconds(steps, members) < deadline.get_remaining_seconds(0.7)
    suffix = " More steps would not help, so training will end early." * ends_early
    emit(Notice(_describe_plan(plan, config, deadline) + suffix))
    controller = StepBudgetController(deadline, costs.estimate_finalization_seconds(members), max_steps)
    assert plan.runner is not None
    return replace(plan, config=config, runner=plan.runner.with_config(config), step_controller=controller)


def _describe_plan(plan: RunPlan, config: RunConfig, deadline: Deadline) -> str:
    names = dict.fromkeys(
        f"{spec.name} at {max(spec.backbone.size)} pixels" if spec.backbone else spec.name for spec in plan.model_specs
    )
    members, steps = pluralize(config.members, "member"), pluralize(max(config.total_steps_by_member), "step")
    return f"For {format_time_limit(deadline.limit_seconds)}: {members} of {' and '.join(names)}, {steps}."


def _plan_backbones(inputs: RunInputs, deadline: Deadline, emit: Listener) -> RunPlan:
    """Run the last plan that fits. If the machine is slower than estimated, continue with an earlier one."""
    estimator, plans, error = BackboneCostEstimator(inputs), list_backbone_plans(inputs), None
    while plans:
        candidate = plans.pop()
        costs = estimator.estimate_plan(candidate)
        names = " and ".join(costs.seconds_per_image)
        error = deadline.build_too_short_error(f"the features of {names}", costs.total_seconds)
        if costs.total_seconds > deadline.get_remaining_seconds(TARGET_FRACTION if plans else OVERRUN_FRACTION):
            continue
        try:
            plan = _run_backbone_plan(replace(inputs, choices=candidate.choices), candidate, estimator, deadline, emit)
            return replace(plan, is_time_limited=candidate != BackbonePlan(inputs.choices))
        except TimeLimitTooShortError as overrun:
            error = overrun
            emit(PreprocessingProgress(0, 0))  # removes the progress bar
            emit(Notice("Feature extraction is slower than estimated, so the plan is reduced."))
    assert error is not None
    if not can_choose_models(inputs):
        raise error
    if inputs.options.image_size is None and max(inputs.data_config.shape[:2]) > SMALL_IMAGE_SIZE:  # resized
        listener = deadline.wrap_decoding_listener(emit)
        dataset, data = load_training_dataset(inputs.options, None, lambda *_: None, listener)
        inputs = replace(inputs, dataset=dataset, data_config=data)
    note = (
        "Trained from scratch, since there was no time for a backbone's features. Backbones are usually far more "
        f"accurate, and on this machine one needs a {format_option('time_limit')} of at least {error.required_limit}."
    )
    return _plan_builtin_model(replace(inputs, notes=(note,)), "fast", emit)


def _run_backbone_plan(
    inputs: RunInputs, candidate: BackbonePlan, estimator: BackboneCostEstimator, deadline: Deadline, emit: Listener
) -> RunPlan:
    """Cache the features of the test split too, so that the final evaluation needs no backbone pass."""
    listener = estimator.watch_progress(estimator.estimate_plan(candidate), deadline, emit)
    plan = build_run_config(inputs, select_run_members(inputs, listener, candidate.max_backbones))
    if heads := [model.head for model in plan.config.models if model.head]:
        listener = estimator.watch_progress(estimator.estimate_heads(heads), deadline, emit)
    plan = _attach_runner(plan, listener)
    extract_inputs(plan.model_specs, inputs.dataset.test.images, "float32", make_progress_callback(listener))
    return plan


def _plan_builtin_model(inputs: RunInputs, name: str, emit: Listener) -> RunPlan:
    plan = plan_run(replace(inputs, choices=[[name]], backbone_weights={}), emit)
    return _attach_runner(replace(plan, is_time_limited=True), emit)


def _attach_runner(plan: RunPlan, emit: Listener) -> RunPlan:
    config, dataset = plan.config, plan.inputs.dataset
    folds = assign_folds(dataset.train.labels, dataset.train.group_ids, config.folds) if config.folds else None
    job = create_job(config, plan.model_specs, dataset, range(config.members), emit, folds)
    return replace(plan, runner=SegmentRunner(job))


def _measure_plan(plan: RunPlan, deadline: Deadline) -> CostModel:
    assert plan.runner is not None
    inputs, seconds = plan.inputs, min(max(0.5, deadline.get_remaining_seconds() / 80), 3.0)
    return measure_training_costs(plan.runner, inputs.host, inputs.options.workers, inputs.dataset, seconds)
