"""The `train`, `distill`, `data` and `audit` commands."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ensemble.cli.flags import declare_flag
from ensemble.cli.output import CommandOutput, show_dataset
from ensemble.errors import InputError
from ensemble.option_formatting import format_command, join_shell_words
from ensemble.options import (
    AuditOptions,
    DataOptions,
    DirectoryOptions,
    DistillOptions,
    ModelOptions,
    SourceOptions,
    TrainOptions,
)
from ensemble.reporting.encoding import build_file_stem
from ensemble.system import format_relative_path

if TYPE_CHECKING:
    from ensemble.data import Dataset
_DATA_HELP = "A dataset name, a directory, an archive or a file."


def train_ensemble(output: CommandOutput, options: TrainOptions) -> None:
    """Train an ensemble: start a run, or resume, branch or grow an existing run."""
    from ensemble.api.train import train_and_report

    trained = train_and_report(options, output.console)
    assert trained.result is not None
    _print_next_commands(output, options, trained.run, trained.unlabelled)
    extra_fields = {"plain_command": trained.plain_command} if options.time_limit is not None else {}
    output.print_json(trained.result.to_json() | extra_fields)


def _print_next_commands(
    output: CommandOutput, options: ModelOptions, run: str, unlabeled_paths: tuple[str, ...] = ()
) -> None:
    images = [format_relative_path(path) for path in unlabeled_paths]
    load_options, predictions_file = options.get_load_options(), "predictions.csv" if images else None
    output.print_text("\nNext", "bold")
    for command in (
        format_command("evaluate", run=run, **load_options),
        format_command("predict", *images or ["IMAGE.png"], run=run, out=predictions_file, **load_options),
        format_command("export", run=run, out="ensemble.keras", **load_options),
        join_shell_words(["tensorboard", "--logdir", str(options.logs)]),
    ):
        output.print_text(f"  {command}")


def distill_ensemble(output: CommandOutput, options: DistillOptions) -> None:
    """Distill a run (the teacher) into one model (the student), saved as a new run with one member."""
    from ensemble.api.distill import distill_and_report

    result = distill_and_report(options, output.console)
    _print_next_commands(output, options, result.student.run)
    output.print_json(result.to_json())


def describe_dataset(
    output: CommandOutput,
    source_options: SourceOptions,
    directories: DirectoryOptions,
    source: Annotated[str | None, typer.Argument(help=f"{_DATA_HELP} Default: mnist.", metavar="DATA")] = None,
    run: Annotated[str | None, declare_flag("Show the data and splits of this run.", metavar="NAME")] = None,
) -> None:
    """Show a dataset's splits, image shape, class counts and sample images, as training loads them."""
    import numpy as np

    from ensemble.data import SPLITS, load_dataset
    from ensemble.models.backbones.defaults import select_image_size
    from ensemble.reporting.terminal.progress import ProgressBar
    from ensemble.runs.artifacts import reload_dataset
    from ensemble.runs.root import open_run

    options, test_data = source_options.to_subset(DataOptions), source_options.test_data
    with closing(ProgressBar(output.console)) as bar:
        if run is None:
            dataset = load_dataset(
                source or "mnist", test_data, options, select_image_size=select_image_size, progress=bar
            )
        elif options == DataOptions():
            dataset, _ = reload_dataset(open_run(directories.root, run), source, test_data, bar)
        else:
            raise InputError("--run uses the run's image size, channels and columns, so they cannot be passed.")
    name, class_count = run or Path(source or "mnist").absolute().name, len(dataset.classes)
    sheet_path = _write_sample_sheet(dataset, name, Path(directories.logs))
    counts = {split: np.bincount(dataset.get_split(split).labels, minlength=class_count).tolist() for split in SPLITS}
    show_dataset(output, name, dataset, counts)
    output.print_text(f"Sample images: {sheet_path}")
    output.print_json(
        {
            "classes": dataset.classes,
            "shape": dataset.preprocessing.shape,
            "splits": {split: len(dataset.get_split(split)) for split in SPLITS},
            "class_counts": counts,
            "groups": dataset.groups and {"count": dataset.groups.count, "method": dataset.groups.method},
            "kind": dataset.kind,
            "fingerprint": dataset.fingerprint,
            "read_as": dataset.summary,
            "unlabelled": dataset.unlabeled_paths,
            "notes": dataset.notes,
            "left_out": list(map(vars, dataset.skipped)),
            "sheet": str(sheet_path),
        }
    )


def _write_sample_sheet(dataset: "Dataset", name: str, logs: Path) -> Path:
    from PIL.PngImagePlugin import PngInfo

    from ensemble.checkpoint.files import make_directory, open_atomic
    from ensemble.data import render_sample_sheet
    from ensemble.data.readers.filesystem import SAMPLE_SHEET_MARKER

    path, metadata = logs / f"{build_file_stem(['data', name], [dataset.fingerprint])}.png", PngInfo()
    metadata.add_text("Software", SAMPLE_SHEET_MARKER)  # so that the readers skip this file
    make_directory(logs)
    with open_atomic(path, "wb") as file:
        render_sample_sheet(dataset).save(file, "PNG", pnginfo=metadata)
    return path


def audit_dataset(
    output: CommandOutput,
    options: AuditOptions,
    source: Annotated[str, typer.Argument(help=_DATA_HELP, metavar="DATA")],
) -> None:
    """Find likely label errors, near-duplicates and leaks between splits in a labeled dataset."""
    from ensemble.api.audit import audit_and_report

    output.print_json(audit_and_report(replace(options, data=source), output.console).to_json())
