"""`load` and `Ensemble`: prediction, evaluation and export for the members of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.api import provenance
from ensemble.api.base_ensemble import BaseEnsemble, create_out_of_fold_error
from ensemble.api.members import RunMembers, create_combiner
from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.data import SPLITS, EvaluationSet, Split, load_evaluation_set
from ensemble.data.dataset import SplitAssignment
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.predictor import Weights
from ensemble.errors import InputError
from ensemble.evaluation.combiners import OUT_OF_FOLD, Combiner, compute_out_of_bag_accuracy, join_folds
from ensemble.evaluation.metrics import compute_interval, gather_label_probabilities
from ensemble.evaluation.predictions import compute_conformal_sets
from ensemble.evaluation.result import Evaluation, LearningCurve, MemberInfo, TrainingSummary, format_html_table
from ensemble.evaluation.shift import ConformalCalibration, find_accuracy_gap
from ensemble.option_fields import with_option_keywords
from ensemble.option_formatting import format_option, pluralize
from ensemble.options import CombineOptions, DataOptions, EvaluateOptions, LabelOptions, LoadOptions, ModelOptions
from ensemble.runs import artifacts
from ensemble.runs.catalog import Selection
from ensemble.runs.model_names import format_model_name
from ensemble.runs.root import open_run
from ensemble.training.sampler import sample_bootstrap_indices


@with_option_keywords(LoadOptions)
def load(options: LoadOptions) -> "Ensemble":
    """Load `run` (default: the most recently trained) at `step`: a number, "best", or by default the latest.

    `model` is required only for a model with custom code, which is never imported automatically.
    """
    return Ensemble(RunMembers(open_run(options.root, options.run), options.step, options.models), options)


class Ensemble(BaseEnsemble):
    step: int

    def __init__(
        self,
        members: RunMembers,
        options: ModelOptions,
        *,
        result: Evaluation | None = None,
        plain_command: str | None = None,
    ) -> None:
        data = members.metadata.data
        self.run, self.step, self.classes, self.notes = members.run.name, members.step, data.classes, members.notes
        self._members, self._preprocessing = members, artifacts.get_preprocessing_config(members.run)
        self._logs, self._load_options = Path(options.logs), options.get_load_options()
        model_files = [model.name for model in members.config.models if model.name.endswith(".keras")]
        self._input_paths = [*data.sources, *data.test_sources, *model_files]
        self.plain_command = plain_command  # set by `train` with a time limit
        # The unlabeled test images that `train` found in the data directory.
        self.unlabelled: tuple[str, ...] = members.load_dataset().unlabeled_paths if members.has_dataset else ()
        self.result = result  # the final evaluation, set by `train`

    def __len__(self) -> int:
        return len(self._members.checkpoint_keys)

    def __repr__(self) -> str:
        return f"Ensemble(run={self.run!r}, step={self.step}, members={len(self)})"

    def _repr_html_(self) -> str:
        members = self._members
        rows = []
        for member, step in members.checkpoint_keys:
            scores = members.states[member, step].history.validation
            accuracy = f"{scores[-1][2]:.2%}" if scores and scores[-1][0] == step else ""
            rows.append((member, format_model_name(members.config, members.config.get_model(member)), step, accuracy))
        caption = f"{self.run} at step {self.step}: {len(self.classes)} classes"
        return format_html_table(caption, ("Member", "Model", "Step", "Validation accuracy"), rows)

    def _select_members(
        self, options: CombineOptions, coverage: float | None = None
    ) -> tuple[Selection, ConformalCalibration | None]:
        selection = self._members.select(options.to_subset(CombineOptions))
        return selection, None if coverage is None else self._members.calibrate_conformal_sets(selection, coverage)

    def _predict_members(self, selection: Selection, images: np.ndarray) -> np.ndarray:
        return self._members.predict_probabilities(selection.parts, images, cached=False)

    def _list_models(self, selection: Selection) -> list[tuple[str, ModelSpec, Weights]]:
        members, models = self._members, []
        for key in selection.parts:
            model_spec = members.model_specs[members.config.get_model_index(key[0])]
            models.append((members.format_member_name(key), model_spec, members.states[key].weights))
        return models

    def _get_report_options(self, options: EvaluateOptions) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"run": self.run, "step": self.step, **self._load_options}, options.get_non_default()

    def _evaluate_data(self, options: EvaluateOptions) -> tuple[Evaluation, Selection]:
        members, (examples, name) = self._members, self._load_examples(options)
        with members.report_progress(options.progress):
            selection, calibration = self._select_members(options, options.coverage)
            evaluation = _evaluate_split(members, selection, examples.split, name, self._load_options)
        evaluation = _add_overlap_notes(evaluation, examples)
        if groups := members.metadata.data.groups:
            grouped_split = members.load_dataset().train if members.has_dataset else examples.split
            evaluation = replace(evaluation, groups=(str(groups), grouped_split))
        if options.split != "train":
            evaluation = replace(evaluation, accuracy_gap=find_accuracy_gap(evaluation))
        return _add_coverage(evaluation, calibration) if calibration else evaluation, selection

    def _load_examples(self, options: EvaluateOptions) -> tuple[EvaluationSet, str]:
        members, data, split = self._members, options.data, options.split
        label_options = options.to_subset(LabelOptions).get_non_default()
        if data is None:
            for name in label_options:
                raise InputError(f"{format_option(name)} requires {format_option('data')}.")
            dataset = members.load_dataset(options.progress)
            split = split or ("test" if len(dataset.test) else "train")  # with folds, "train" is scored out of fold
            return EvaluationSet(dataset.get_split(split)), split
        run_label_options = DataOptions(**members.metadata.data.options).to_subset(LabelOptions).get_non_default()
        examples = load_evaluation_set(
            data,
            self._preprocessing,
            self.classes,
            _get_seen_examples(members, options),
            split=split,
            options=DataOptions(**run_label_options | label_options),
            adapt=options.adapt,
            progress=options.progress,
        )
        name = Path(data).absolute().name if isinstance(data, str | os.PathLike) else "arrays"
        name = f"data {name}" if name in SPLITS else name  # distinguishes it from the run's split of that name
        return examples, f"{name} {split}" if split else name


def _evaluate_split(
    members: RunMembers, selection: Selection, examples: Split, split: str, load_options: Mapping[str, object]
) -> Evaluation:
    keys, combiner = selection.parts, create_combiner(selection)
    training = _summarize_training(members, load_options)
    if members.config.folds and split == "train":
        if selection.combination.needs_fitting:
            raise create_out_of_fold_error("A fitted combiner")
        return _evaluate_out_of_fold(members, combiner.rule, training)
    if not len(examples):
        raise InputError(f"{members.run.name} has no {split} split, because {format_option('folds')} creates none.")
    has_folds, has_bagging = (flag and members.has_dataset for flag in (members.config.folds, members.config.bagging))
    return _build_evaluation(
        members,
        keys,
        split=split,
        probabilities=members.predict_probabilities(keys, examples.images),
        examples=examples,
        combiner=combiner,
        validation=(members.predict_validation(keys), members.validation_labels),
        validation_group_ids=members.validation_group_ids,
        training=training,
        out_of_fold=_evaluate_out_of_fold(members, combiner.rule) if has_folds else None,
        out_of_bag_accuracy=_compute_out_of_bag_accuracy(members) if has_bagging else None,
    )


def _evaluate_out_of_fold(members: RunMembers, rule: str, training: TrainingSummary | None = None) -> Evaluation:
    """Evaluate each training image with the members that did not train on it."""
    folds = map(members.predict_held_out_fold, members.checkpoint_keys)
    probabilities, member_indices = join_folds(*zip(*folds, strict=True))
    return _build_evaluation(
        members,
        members.checkpoint_keys,
        split=OUT_OF_FOLD,
        probabilities=probabilities,
        judges=member_indices,
        examples=members.load_dataset().train,
        combiner=Combiner(rule),
        training=training,
    )


def _build_evaluation(members: RunMembers, keys: Sequence[CheckpointKey], **fields: Any) -> Evaluation:
    return Evaluation(
        run=members.run.name,
        step=members.step,
        classes=members.metadata.data.classes,
        members=_list_member_infos(members, keys),
        leaderboard=provenance.build_leaderboard(members.metadata),
        provenance=provenance.describe_run(members.metadata),
        notes=members.notes,
        **fields,
    )


def _list_member_infos(members: RunMembers, keys: Sequence[CheckpointKey]) -> tuple[MemberInfo, ...]:
    has_unique_members, infos = len(dict(keys)) == len(keys), []
    for index, (member, step) in enumerate(keys):
        name, model = members.format_member_name((member, step)), members.config.get_model(member)
        features = "+".join(model.head.layers) if model.head else None
        infos.append(MemberInfo(member if has_unique_members else index, name, step, model.name, features))
    return tuple(infos)


def _summarize_training(members: RunMembers, load_options: Mapping[str, object]) -> TrainingSummary:
    config, metadata = members.config, members.metadata
    histories = {member: members.states[member, step].history for member, step in members.checkpoint_keys}
    has_validation = len(members.validation_labels) > 0
    scores = [score for score in members.catalog.list_scores(members.member_count) if score.step <= members.step]
    return TrainingSummary(
        options=provenance.get_follow_up_options(metadata),
        reproduction_options=provenance.get_reproduction_options(metadata),
        directories={name: value for name, value in load_options.items() if value is not None},
        members=config.members,
        steps=max(config.total_steps_by_member),
        class_counts=_get_class_counts(members).tolist(),
        metric=config.metric,
        scored_on=metadata.data.scoring_split,
        best_step=members.catalog.find_best_step(config, members.member_count) if has_validation else None,
        member_curves=[
            LearningCurve(str(member), history.training, history.validation, config.get_model(member).starts_from_ridge)
            for member, history in histories.items()
        ],
        ensemble_curve=LearningCurve("ensemble", (), [(score.step, score.nll, score.accuracy) for score in scores]),
    )


def _get_class_counts(members: RunMembers) -> np.ndarray:
    if (stored := artifacts.read_class_counts(members.run)) is not None:
        return stored
    labels = members.load_dataset().train.labels if members.has_dataset else members.validation_labels
    return np.bincount(labels, minlength=len(members.metadata.data.classes))


def _compute_out_of_bag_accuracy(members: RunMembers) -> float | None:
    train = members.load_dataset().train
    keys, groups = members.checkpoint_keys, train.group_ids  # sampling a near-duplicate counts as seeing the image
    samples = (sample_bootstrap_indices(members.config.seed, member, len(train)) for member, _ in keys)
    unseen = np.stack([~np.isin(groups, groups[rows]) for rows in samples])
    if members.metadata.initialised_from or not unseen.any():  # the source run may have trained on any image
        return None
    return compute_out_of_bag_accuracy(members.predict_probabilities(keys, train.images), train.labels, unseen)


def _get_seen_examples(members: RunMembers, options: EvaluateOptions) -> SplitAssignment:
    """Count validation images as training images if they were used for selection, since they would inflate metrics."""
    assignment = artifacts.read_split_assignment(members.run)
    if options.split or not (members.is_best or options.needs_fitting or options.coverage):
        return assignment
    seen = np.union1d(assignment.keys["train"], assignment.keys["validation"])
    note = "The run's validation images count as training images, since they were used for selection or calibration."
    return replace(assignment, keys=assignment.keys | {"train": seen}, notes=(*assignment.notes, note))


def _add_overlap_notes(evaluation: Evaluation, examples: EvaluationSet) -> Evaluation:
    notes = [*evaluation.notes, *examples.notes]
    if examples.train_overlap_count:
        image_count = pluralize(examples.train_overlap_count, "image")
        notes.append(f"Excluded {image_count} that the run trained on, counting near-duplicates and groups.")
    if count := examples.validation_overlap_count:
        option = format_option("split", "test")
        notes.append(f"The run's validation split contains {count:,} of these images. {option} excludes them.")
    return replace(evaluation, left_out=examples.train_overlap_count, notes=tuple(notes))


def _add_coverage(evaluation: Evaluation, calibration: ConformalCalibration) -> Evaluation:
    if evaluation.judges is not None:
        raise create_out_of_fold_error(format_option("coverage"))
    sets = compute_conformal_sets(evaluation.combined, calibration.threshold)
    is_covered, notes = gather_label_probabilities(sets, evaluation.labels), list(calibration.describe_limits())
    covered = float(is_covered.mean())
    if compute_interval(is_covered, evaluation.examples.group_ids)[1] < calibration.coverage:
        notes.append(
            f"The sets cover {covered:.1%}, significantly less than the requested {100 * calibration.coverage:g}%. "
            "They are calibrated on the validation split, which is too small or differs from these images."
        )
    if evaluation.split == "validation":
        notes.append("The sets were calibrated on these same examples.")
    coverage = {"asked": calibration.coverage, "covered": covered, "mean_set_size": float(sets.sum(1).mean())}
    return replace(evaluation, coverage=coverage, notes=(*evaluation.notes, *notes))
