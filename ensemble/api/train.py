"""`train`: load the data, build the config, create the run, train and evaluate."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from ensemble.api.ensemble import Ensemble
from ensemble.api.members import RunMembers
from ensemble.api.provenance import format_equivalent_command
from ensemble.checkpoint.files import check_writable
from ensemble.evaluation.result import Evaluation
from ensemble.models.builtins import check_model_name
from ensemble.option_fields import with_option_keywords
from ensemble.options import TrainOptions
from ensemble.reporting.terminal.console import create_api_console
from ensemble.reporting.terminal.progress import ConsoleListener
from ensemble.reporting.terminal.results import show_equivalent_command, show_training
from ensemble.runs.root import get_run_directory, list_run_names, open_run, prepare_root
from ensemble.training import setup
from ensemble.training.events import Event, Listener, Notice, TrainingStarted, make_progress_callback
from ensemble.training.model_selection import load_model_selector
from ensemble.training.resume import resume_run
from ensemble.training.time_budget.controller import Deadline
from ensemble.training.time_budget.planner import plan_time_budget
from ensemble.training.train import run_training


@with_option_keywords(TrainOptions)
def train(options: TrainOptions) -> Ensemble:
    """Train an ensemble: start a run, or resume, branch or grow an existing run.

    The keywords are the command's flags, with _ for -. `data` also accepts (images, labels), and `model` accepts a
    callable that builds a Keras model.
    """
    return train_and_report(options, create_api_console(options.quiet))


def train_and_report(options: TrainOptions, console: Console) -> Ensemble:
    start_time = time.monotonic()
    with open_listener(console, Path(options.logs)) as emit:
        members = _train_new_or_resumed_run(options, emit)
        evaluation = evaluate_members(members, options, emit, start_time)
    show_training(console, evaluation)
    command = format_equivalent_command(members.metadata, options) if options.time_limit_seconds else None
    if command:
        show_equivalent_command(console, command)
    return Ensemble(members, options, result=evaluation, plain_command=command)


def train_with_listener(options: TrainOptions, emit: Listener) -> Ensemble:
    """Train without the final evaluation, console output or TensorBoard logs."""
    return Ensemble(_train_new_or_resumed_run(options, emit), options)


def _train_new_or_resumed_run(options: TrainOptions, emit: Listener) -> RunMembers:
    deadline = Deadline(options.time_limit_seconds) if options.time_limit_seconds else None
    check_names_and_directories(options)
    resumes_existing = options.resume_or_start and options.run in list_run_names(options.root)
    with ExitStack() as exit_stack:  # holds the run's lock and other resources until training ends
        if options.resume or options.restore_step is not None or resumes_existing:
            run = open_run(options.root, options.run, for_writing=True)
            return train_members(resume_run(run, options, emit, exit_stack, deadline), options, emit)

        # 1. Load the data. The model determines the image size, so its selector comes first.
        source_run = setup.check_new_run(options)
        selector = load_model_selector(options, source_run, deadline)
        listener = deadline.wrap_decoding_listener(emit) if deadline else emit
        dataset, data_metadata = setup.load_training_dataset(options, source_run, selector.select_image_size, listener)
        for note in dataset.notes:
            emit(Notice(note))

        # 2. Build the config, from the options or to fit the time limit.
        inputs = setup.resolve_run_inputs(selector, dataset, data_metadata, emit, exit_stack)
        plan = plan_time_budget(inputs, deadline, emit) if deadline else setup.plan_run(inputs, emit)

        # 3. Create the run directory.
        prepared_run = setup.create_new_run(plan, emit, exit_stack)

        # 4. Train.
        return train_members(prepared_run, options, emit)


def train_members(prepared_run: setup.PreparedRun, options: TrainOptions, emit: Listener) -> RunMembers:
    trained_models = run_training(prepared_run, options, emit)
    return RunMembers(prepared_run.run, None, options.models, trained_models)


def evaluate_members(members: RunMembers, options: TrainOptions, emit: Listener, start_time: float) -> Evaluation:
    evaluation = Ensemble(members, options).evaluate(report=False, progress=make_progress_callback(emit))
    return replace(evaluation, seconds=time.monotonic() - start_time)


def check_names_and_directories(options: TrainOptions) -> None:
    for choice in options.models:
        if isinstance(choice, str):
            check_model_name(choice)
    for name in (options.run, options.as_, options.init_from):
        if name is not None:
            get_run_directory(options.root, name)  # raises for an invalid name
    prepare_root(options.root)
    check_writable(Path(options.logs))


@contextmanager
def open_listener(console: Console, logs: Path) -> Iterator[Listener]:
    """Yield a listener that forwards events to `console` and, once training starts, to TensorBoard."""

    def emit(event: Event) -> None:
        if isinstance(event, TrainingStarted):  # TensorFlow is already imported at this point
            from ensemble.reporting.tensorboard.listener import TensorBoardListener

            listeners.append(TensorBoardListener(logs / event.run.name, console_listener))
        for listener in listeners:
            listener(event)

    with closing(ConsoleListener(console)) as console_listener:
        listeners: list[Listener] = [console_listener]
        yield emit
