"""The command-line interface. Commands import their dependencies lazily, so that `--help` starts quickly."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import typer
from rich.text import Text

from ensemble.cli import inference_commands, storage_commands, training_commands
from ensemble.cli.flags import VersionFlag, with_flags
from ensemble.errors import EnsembleError, Stopped, escape_control_characters
from ensemble.option_formatting import use_shell_syntax
from ensemble.reporting.terminal.console import EscapingConsole, wrap_output_stream


@contextmanager
def _translate_memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By name, because importing TensorFlow's exception would import TensorFlow.
        if not isinstance(error, MemoryError) and type(error).__name__ != "ResourceExhaustedError":
            raise
        raise EnsembleError(
            f"Out of memory: {str(error).rstrip('.') or 'an allocation failed'}. Use fewer members, examples or "
            "classes, a smaller --image-size or --batch-size, or a machine with more memory."
        ) from error


def _handle_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to print expected errors without a traceback."""

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            with use_shell_syntax(), _translate_memory_errors():
                command(**options)
        except (EnsembleError, Stopped) as error:
            prefix = "" if isinstance(error, Stopped) else "Error: "
            EscapingConsole(stderr=True).print(Text.assemble((prefix, "bold red"), str(error)), soft_wrap=True)
            raise typer.Exit(error.exit_code) from None

    return run


def _create_command_group(help: str, **commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @group.callback()
    def handle_group_flags(version: VersionFlag = False) -> None:
        pass

    for name, command in commands.items():
        group.command(name)(_handle_errors(with_flags(command)))
    return group


app = _create_command_group(
    "Train, checkpoint, resume and evaluate ensembles of image classifiers.",
    train=training_commands.train_ensemble,
    evaluate=inference_commands.evaluate_ensemble,
    predict=inference_commands.predict_images,
    export=inference_commands.export_ensemble,
    distill=training_commands.distill_ensemble,
    data=training_commands.describe_dataset,
    audit=training_commands.audit_dataset,
    runs=storage_commands.list_or_delete_runs,
)
_checkpoints_group = _create_command_group(
    "List, verify, prune and pin the checkpoints of a run.",
    list=storage_commands.list_checkpoints,
    verify=storage_commands.verify_checkpoints,
    prune=storage_commands.prune_checkpoints,
    pin=storage_commands.pin_step,
    unpin=storage_commands.unpin_step,
    unfit=storage_commands.remove_fitted_combiners,
)
app.add_typer(_checkpoints_group, name="checkpoints")


def _reserve_standard_streams() -> None:
    """Occupy closed descriptors 0 to 2. After `>&-`, the next opened file, such as a checkpoint, would be stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    null_stream = os.fdopen(descriptor, "w")
    sys.stdout, sys.stderr = (wrap_output_stream(stream or null_stream) for stream in (sys.stdout, sys.stderr))


def _escape_warnings() -> None:
    """Warnings, including those of libraries, go to stderr without passing through a console."""
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *args, **kwargs: escape_control_characters(format_warning(*args, **kwargs))


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Exit on SIGINT and SIGTERM. Training installs its own handlers; outside it there is no state to save."""
    exit_codes: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        exit_codes.append(128 + signal_number)
        sys.exit(exit_codes[0])

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    try:
        yield
    except Exception:
        if exit_codes:  # interrupted native code replaces SystemExit with another exception
            sys.exit(exit_codes[0])
        raise


def main() -> None:
    _reserve_standard_streams()
    _escape_warnings()
    gc.set_threshold(100_000, 20, 100)  # importing TensorFlow allocates millions of objects and little garbage
    try:
        with _exit_on_signals():
            app(prog_name="ensemble")
    except SystemExit as system_exit:
        code = system_exit.code
        if isinstance(code, int) and isinstance(system_exit.__context__, typer.Exit) and code > 128:
            sys.stdout.flush()  # all state is saved, and a normal exit would wait for a thread that is compiling
            sys.stderr.flush()
            os._exit(code)
        raise
    finally:
        gc.freeze()  # skips the final collection, which takes almost a second with TensorFlow imported
