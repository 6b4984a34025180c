"""Resume a stored run, in place or as a branch from one of its steps."""

import uuid
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ensemble.options import TrainOptions
from ensemble.runs import artifacts
from ensemble.runs.artifacts import load_model_specs, read_backbones
from ensemble.runs.catalog import RunCatalog
from ensemble.runs.config import RunOrigin
from ensemble.runs.root import check_name_available, create_run
from ensemble.runs.run import Run, recover_run
from ensemble.training.config import apply_resume_options, check_resume_options, truncate_schedule_changes
from ensemble.training.events import Listener, Notice, make_progress_callback
from ensemble.training.setup import PreparedRun, open_host
from ensemble.training.time_budget.controller import SHUTDOWN_SECONDS, Deadline, StepBudgetController


def resume_run(
    run: Run, options: TrainOptions, emit: Listener, stack: ExitStack, deadline: Deadline | None
) -> PreparedRun:
    """Prepare `run` for training. Nothing is written until every check has passed."""
    check_resume_options(run.metadata, options)
    branch_step = _find_branch_step(run, options)
    if branch_step is None:
        stack.enter_context(run.open_for_writing())
    dataset, data = artifacts.reload_dataset(run, options.data, options.test_data, make_progress_callback(emit))

    host = open_host(options, emit, stack)
    host.set_intra_op_threads(run.config.threads)
    model_specs = load_model_specs(run, read_backbones(run), options.models)
    for model_spec in model_specs:
        model_spec.check_can_build(adds_members=(options.members or 0) > run.config.members)

    if branch_step is None:
        for note in recover_run(run):
            emit(Notice(note))
        furthest_step = max(run.read_catalog().get_latest_steps(run.config.members))
        config = apply_resume_options(run.metadata, options, furthest_step)
        run.update_metadata(replace(run.metadata, settings=config, data=data))
    else:
        parent, run = run, create_branch(run, branch_step, options)
        stack.enter_context(run.open_for_writing())
        run.update_metadata(replace(run.metadata, data=data))
        emit(Notice(f"{run.name} branches from {parent.name} at step {branch_step}. {parent.name} is unchanged."))
    artifacts.update_splits_file(run, dataset)
    controller = StepBudgetController(deadline, SHUTDOWN_SECONDS + deadline.limit_seconds / 50) if deadline else None
    return PreparedRun(run, dataset, model_specs, host, step_controller=controller)


def _find_branch_step(run: Run, options: TrainOptions) -> int | None:
    """Return None if the run continues in place."""
    if options.restore_step is None:
        return None
    if options.as_ is not None:
        check_name_available(options.root, options.as_)
    with run.lock():
        step = run.resolve_step(options.restore_step, run.read_catalog(), run.config.members)
        for _ in run.read_step(step, run.config.members):  # raises if a checkpoint is corrupt
            pass
        has_later_steps = any(stored_step > step for _, stored_step in run.list_stored_keys())
    return step if has_later_steps or options.as_ is not None else None


def create_branch(parent: Run, step: int, options: TrainOptions) -> Run:
    """Create a branch with copies, not links, so that deletion or corruption of `parent` cannot affect it."""
    members = parent.config.members
    inherited = replace(parent.metadata, settings=truncate_schedule_changes(parent.config, step))
    config = apply_resume_options(inherited, options, step)
    metadata = replace(inherited, id=uuid.uuid4().hex, settings=config, parent=RunOrigin(parent.name, step, members))

    def write_files(run: Run) -> None:
        run.copy_files(parent)
        with parent.lock():
            scores = [score for score in parent.read_catalog().scores if score.step <= step]
            run.append_to_catalog(RunCatalog(scores=scores))
            for checkpoint in parent.read_step(step, members):
                run.save(checkpoint)

    return create_run(options.root, Path(options.logs), options.as_, metadata, write_files)
