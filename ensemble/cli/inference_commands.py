"""The `evaluate`, `predict` and `export` commands, which take a run or model files."""

import shutil
import tempfile
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ensemble.cli.flags import declare_flag
from ensemble.cli.output import CommandOutput
from ensemble.errors import EnsembleError, InputError
from ensemble.option_formatting import format_flag
from ensemble.options import (
    DirectoryOptions,
    EvaluateOptions,
    ExportOptions,
    LoadOptions,
    ModelFileOptions,
    ModelOptions,
    PredictOptions,
)

if TYPE_CHECKING:
    from ensemble.api.base_ensemble import BaseEnsemble
    from ensemble.runs.run import Run

_RUNS_FLAG = declare_flag("Name of the run. Default: the most recently trained. Repeat it to compare.", metavar="NAME")
_STEPS_FLAG = declare_flag("Checkpoint step, or 'best'. Repeat it to compare steps, or once per run.", metavar="STEP")
_PATHS_ARGUMENT = typer.Argument(help="Image files, directories, archives, tables or arrays.", metavar="PATH")


def evaluate_ensemble(
    output: CommandOutput,
    options: EvaluateOptions,
    run_options: ModelOptions,
    files: ModelFileOptions,
    run: Annotated[list[str] | None, _RUNS_FLAG] = None,
    step: Annotated[list[str] | None, _STEPS_FLAG] = None,
) -> None:
    """Show the metrics of the ensemble and of each member, and write an HTML report."""
    from ensemble import compare, evaluate_files, load
    from ensemble.reporting.terminal.progress import ProgressBar
    from ensemble.reporting.terminal.results import show_comparison, show_evaluation
    from ensemble.runs.root import open_run

    with closing(ProgressBar(output.console)) as bar:
        keywords: dict[str, Any] = {**options.get_non_default(), "progress": bar}
        if _uses_model_files(files, run, step, run_options.model):
            keywords = {"data": None, **keywords, "classes": files.classes, "max_pixel": files.max_pixel}
            evaluations = [evaluate_files(files.paths, **keywords, logs=run_options.logs)]
        else:
            pairs, choices = _match_steps_to_runs(run or [], step or []), list(map(str, run_options.models))
            directories, ensembles = run_options.to_subset(DirectoryOptions).get_non_default(), []
            for name, run_step in pairs:
                models = _match_run_models(open_run(run_options.root, name), choices) if len(pairs) > 1 else choices
                ensembles.append(load(name, run_step, model=models, **directories))
            evaluations = [ensemble.evaluate(**keywords) for ensemble in ensembles]
        if len(evaluations) == 1:
            show_evaluation(output.console, evaluations[0])
            output.print_json(evaluations[0].to_json())
        else:
            comparison = compare(*evaluations)
            show_comparison(output.console, comparison)
            output.print_json(comparison.to_json())
        output.print_text("")
        for evaluation in evaluations:
            output.print_text(f"Report: {evaluation.report}")


def predict_images(
    output: CommandOutput,
    paths: Annotated[list[str], _PATHS_ARGUMENT],
    options: PredictOptions,
    run_options: LoadOptions,
    files: ModelFileOptions,
) -> None:
    """Predict the class of each image, with the ensemble's confidence and the agreement of its members."""
    from ensemble.data.dataset import SkippedExample, format_skipped_examples
    from ensemble.reporting.encoding import escape_line
    from ensemble.reporting.prediction_writers import JsonWriter, LabelCountWriter, PredictionWriter, PreviewWriter

    # The JSON is buffered in a file, so that a failure in a later batch prints no partial document.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as json_buffer:
        ensemble = _load_ensemble(run_options, files)
        summary, skipped = LabelCountWriter() if options.out else PreviewWriter(), []
        writers: list[PredictionWriter] = [summary]
        if output.as_json:
            writers.append(JsonWriter(json_buffer, ensemble._output_header))
        for batch in ensemble.predict_batches(paths, **options.get_non_default()):
            skipped += [SkippedExample(batch.sources[index], reason) for index, reason in batch.errors.items()]
            for writer in writers:
                writer.add(batch)
        for writer in writers:
            writer.finish()
        output.print_text(_format_title(ensemble), "bold")
        output.console.print(summary)
        for note in (*ensemble.notes, *([f"Wrote {options.out}."] if options.out else []), *batch.notes):
            output.print_text(escape_line(note))
        json_buffer.seek(0)
        shutil.copyfileobj(json_buffer, output.stdout)
    if skipped:
        raise EnsembleError(f"Skipped images: {len(skipped):,}. {escape_line(format_skipped_examples(skipped))}")


def export_ensemble(
    output: CommandOutput, options: ExportOptions, run_options: LoadOptions, files: ModelFileOptions
) -> None:
    """Export the ensemble as one model that loads without this package. Requires --run if there are several runs."""
    from ensemble.export.description import read_description
    from ensemble.runs.root import open_run

    with warnings.catch_warnings(record=True) as caught:
        if not files.get_non_default():
            run = open_run(run_options.root, run_options.run, default_to_latest=False)
            run_options = replace(run_options, run=run.name)
        ensemble = _load_ensemble(run_options, files)
        description = ensemble.export(**vars(options))
        path, usage = Path(options.out), "\n".join(read_description(description)["usage"])
        for note in (*ensemble.notes, *(str(warning.message) for warning in caught if warning.filename == __file__)):
            output.print_text(note, "yellow")
        member_prefix = "" if options.member is None else f"member {options.member} of "
        output.print_text(f"Wrote {member_prefix}{_format_title(ensemble)} to {path}.")
        output.print_text(f"The class names and preprocessing steps are in {description}.")
        output.print_text("To classify an image without this package:", "bold")
        output.print_text(f"\n{usage}", "cyan")
        paths = {"path": str(path), "description": str(description)}
        output.print_json({"run": ensemble.run, "step": ensemble.step, **paths, "usage": usage})


def _uses_model_files(files: ModelFileOptions, *run_flag_values: object) -> bool:
    if files.paths and any(run_flag_values):
        raise InputError("--model-file is used instead of a run, so it cannot be used with --run, --step or --model.")
    if not files.paths and files.get_non_default():
        raise InputError(f"{format_flag(min(files.get_non_default()))} requires --model-file.")
    return bool(files.paths)


def _load_ensemble(options: LoadOptions, files: ModelFileOptions) -> "BaseEnsemble":
    from ensemble import load, load_files

    if _uses_model_files(files, options.run, options.step, options.model):
        return load_files(**vars(files))
    return load(**vars(options))


def _format_title(ensemble: "BaseEnsemble") -> str:
    return "the model files" if ensemble.step is None else f"{ensemble.run} at step {ensemble.step}"


def _match_run_models(run: "Run", choices: list[str]) -> list[str] | None:
    """Return the `choices` that belong to `run`, matched by the name after the colon, or None if one is missing."""
    names = [model.name for model in run.config.models]
    builtin_names = [name for name in names if ":" not in name]
    by_suffix = {choice.rpartition(":")[2]: choice for choice in (*builtin_names, *choices)}
    matches = [name if name in choices else by_suffix.get(name.rpartition(":")[2], "") for name in names]
    return matches if all(matches) else None


def _match_steps_to_runs(runs: list[str], steps: list[str]) -> list[tuple[str | None, str | None]]:
    count = max(len(runs), len(steps), 1)
    if min(len(runs), len(steps)) not in (0, 1, count):
        raise InputError(f"Pass one --step for all runs or one per run, not {len(steps)} steps for {len(runs)} runs.")
    return [(runs[i % len(runs)] if runs else None, steps[i % len(steps)] if steps else None) for i in range(count)]
