"""`audit`: cross-validate on all images of a dataset, and report label errors, near-duplicates and leaks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich.console import Console

from ensemble.api.ensemble import Ensemble
from ensemble.api.train import check_names_and_directories, train_members
from ensemble.checkpoint.files import check_writable
from ensemble.data import SPLITS, Dataset, UnsplitDataset, load_unsplit_dataset
from ensemble.errors import EnsembleError, Stopped
from ensemble.evaluation.label_audit import Audit, find_label_errors
from ensemble.evaluation.result import Evaluation
from ensemble.models.backbones.defaults import parse_backbone_choice
from ensemble.option_fields import with_option_keywords
from ensemble.options import AuditOptions, DataOptions, TrainOptions
from ensemble.reporting.encoding import build_file_stem
from ensemble.reporting.terminal.console import create_api_console
from ensemble.reporting.terminal.progress import AuditProgress
from ensemble.reporting.terminal.results import show_audit
from ensemble.runs.artifacts import describe_data
from ensemble.runs.config import RunConfig
from ensemble.training.events import Listener, Notice, make_progress_callback
from ensemble.training.model_selection import ModelSelector, load_model_selector
from ensemble.training.setup import check_new_run, create_new_run, plan_run, resolve_run_inputs

DEFAULT_FOLDS = 5
_SECOND_PASS_STEP_DIVISOR = 3  # fewer steps limit memorization of the remaining label errors
_MAX_SAVE_INTERVAL = 10**8  # disables periodic checkpoints, since an audit is never resumed


@with_option_keywords(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Find likely label errors, near-duplicates and leaks. The data is not modified, and no run is kept."""
    return audit_and_report(options, create_api_console(options.quiet))


def audit_and_report(options: AuditOptions, console: Console) -> Audit:
    from ensemble.reporting.html.report import write_audit_report

    check_writable(Path(options.logs))
    with closing(AuditProgress(console)) as emit:
        unsplit, evaluation = _predict_out_of_fold(options, emit)
    dataset = unsplit.dataset
    name = Path(options.data).absolute().name if isinstance(options.data, str | os.PathLike) else "arrays"
    identity = [dataset.fingerprint, list(dataset.train.sources), sorted(options.get_non_default().items()), Path.cwd()]
    path = Path(options.logs) / "audits" / f"{build_file_stem(['audit', name], identity)}.html"
    splits = [SPLITS[index] for index in unsplit.source_splits.tolist()]
    groups = [rows.tolist() for rows in unsplit.duplicate_groups]
    crossing_groups = [rows.tolist() for rows in unsplit.crossing_groups]
    result = Audit(name, evaluation, splits, groups, list(map(asdict, dataset.skipped)), path, crossing_groups)
    write_audit_report(result, path)
    show_audit(console, result)
    return result


def _predict_out_of_fold(options: AuditOptions, emit: Listener) -> tuple[UnsplitDataset, Evaluation]:
    """Cross-validate. Backbone models train cheaply, so they get a second pass with suspect labels corrected."""
    keywords = {"folds": DEFAULT_FOLDS, **options.get_non_default(), "data": options.data}
    with _use_temporary_run(keywords) as train_options:
        selector, progress = load_model_selector(train_options), make_progress_callback(emit)
        data_options, select_size = options.to_subset(DataOptions), selector.select_image_size
        unsplit = load_unsplit_dataset(
            options.data, options.test_data, data_options, select_image_size=select_size, progress=progress
        )
        for note in unsplit.dataset.notes:
            emit(Notice(note))
        first, config = _run_cross_validation(selector, unsplit.dataset, emit)
    heads = [model for model in config.models if model.head]
    suspects, _ = find_label_errors(first.combined, first.labels)
    if not len(suspects) or not heads or not all(map(parse_backbone_choice, selector.requested_models)):
        return unsplit, first
    labels = first.labels.copy()
    labels[suspects] = first.predicted[suspects]
    relabeled = replace(unsplit.dataset, train=replace(unsplit.dataset.train, labels=labels))
    models = selector.requested_models or list(dict.fromkeys(model.name for model in heads))
    steps = heads[0].recipe.steps // _SECOND_PASS_STEP_DIVISOR
    keywords |= {"model": models, "members": keywords["folds"] * len(models), "steps": steps}
    with _use_temporary_run(keywords) as train_options:
        second, _ = _run_cross_validation(load_model_selector(train_options), relabeled, emit)
    return unsplit, _merge_evaluations(first, second)


def _merge_evaluations(first: Evaluation, second: Evaluation) -> Evaluation:
    """Return an evaluation of the members of both, with the labels of `first`."""
    assert first.judges is not None and second.judges is not None
    return replace(
        first,
        members=first.members + second.members,
        probabilities=np.concatenate([first.probabilities, second.probabilities]),
        judges=np.concatenate([first.judges, second.judges + len(first.members)]),
    )


def _run_cross_validation(selector: ModelSelector, dataset: Dataset, emit: Listener) -> tuple[Evaluation, RunConfig]:
    options = selector.options
    assert options.data is not None
    data = describe_data(dataset, options.data, options.test_data, options.to_subset(DataOptions))
    with ExitStack() as exit_stack:
        plan = plan_run(replace(resolve_run_inputs(selector, dataset, data, emit, exit_stack), is_temporary=True), emit)
        members = train_members(create_new_run(plan, emit, exit_stack), options, emit)
    return Ensemble(members, options).evaluate(split="train", report=False), plan.config


@contextmanager
def _use_temporary_run(keywords: dict[str, Any]) -> Iterator[TrainOptions]:
    """Yield options for a run that is deleted on exit, and strip the resume instructions from training errors."""
    with TemporaryDirectory(prefix="ensemble-audit-") as directory:
        options = TrainOptions(**keywords, checkpoints=directory, save_every=_MAX_SAVE_INTERVAL)
        check_names_and_directories(options)
        check_new_run(options)
        try:
            yield options
        except Stopped as stop:
            raise Stopped("Stopped. Nothing was written.", stop.exit_code - 128) from None
        except EnsembleError as error:
            raise error.__cause__ if isinstance(error.__cause__, EnsembleError) else error from None
