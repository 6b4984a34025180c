"""Interpret an evaluation: the significance verdict, and warnings and advice with suggested commands."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from ensemble.evaluation.diagnostics import compute_confusion_matrix, get_half_size_score, score_ensemble_sizes
from ensemble.evaluation.metric_specs import get_ranking_key
from ensemble.evaluation.metrics import (
    SIGNIFICANCE_LEVEL,
    McNemarResult,
    compute_metrics,
    compute_wilson_interval,
    format_sample_size,
    run_mcnemar_test,
)
from ensemble.option_formatting import format_command, pluralize
from ensemble.options import SourceOptions

if TYPE_CHECKING:
    from ensemble.evaluation.result import Evaluation, LearningCurve, TrainingSummary


MIN_EXAMPLE_COUNT = 100
MAX_INTERVAL_WIDTH = 0.12
SUGGESTED_FOLD_COUNT = 5
_DATA_OPTIONS = [field.name for field in fields(SourceOptions) if field.name not in ("image_size", "channels")]
MAX_GENERALIZATION_GAP = 0.1  # between the members' accuracy on training and on validation examples
CONVERGED_ACCURACY = 0.97  # above this training accuracy, more steps add little
MIN_RELATIVE_LOSS_CHANGE = 0.03


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str
    command: str | None = None


def collect_warnings(evaluation: "Evaluation") -> list[Advice]:
    """Return the reasons why the accuracy may be misleading. They are printed after every result."""
    return [*_check_failures(evaluation), *_check_example_count(evaluation)]


def format_retrain_command(evaluation: "Evaluation", **changes: object) -> str | None:
    """Return the command that trains this run with `changes`, or None for model files and distilled runs."""
    training = evaluation.training
    if not training or "teacher" in evaluation.provenance:
        return None
    return format_command("train", **{**training.options, **changes, **training.directories})


def recommend_stronger_model(evaluation: "Evaluation") -> tuple[str, str | None]:
    """Return a suggestion and its command for members that fail to learn the classes."""
    training = evaluation.training
    # With a leaderboard, backbones were compared, and those that no member uses scored worse.
    if not training or evaluation.leaderboard or any(member.features for member in evaluation.members):
        return "Check for label errors, and add images.", format_audit_command(evaluation)
    options = {name: training.options.get(name) for name in ("data", *_DATA_OPTIONS)} | dict(training.directories)
    return "Try a pretrained model, or add images.", format_command("train", **options | {"model": "pretrained"})


def format_audit_command(evaluation: "Evaluation") -> str | None:
    training = evaluation.training
    if not training:
        return None
    options = {name: training.options.get(name) for name in _DATA_OPTIONS} | {"logs": training.directories.get("logs")}
    return format_command("audit", training.options.get("data", "mnist"), **options)


def _check_failures(evaluation: "Evaluation") -> Iterator[Advice]:
    failures = dict(filter(None, (_check_baseline(evaluation), _check_missed_classes(evaluation))))
    if not failures:
        return
    training = evaluation.training
    if training and evaluation.is_uneven and not training.options.get("class_weights"):
        suggestion, command = "Try class weights.", format_retrain_command(evaluation, class_weights=True)
    else:
        suggestion, command = recommend_stronger_model(evaluation)
    yield Advice(next(iter(failures)), " ".join([*failures.values(), suggestion]), command)


def _check_baseline(evaluation: "Evaluation") -> tuple[str, str] | None:
    baseline_correct = evaluation.labels == evaluation.commonest
    test = run_mcnemar_test(evaluation.correct, baseline_correct, evaluation.examples.group_ids)
    # A small split never reaches significance, so under half of the baseline's errors also passes.
    if test.first_wins or 2 * (1 - evaluation.accuracy) < 1 - evaluation.baseline:
        return None
    comparison = "not significantly better" if evaluation.accuracy > evaluation.baseline else "no better"
    return "baseline", (
        f"The ensemble is {comparison} than the baseline of always predicting "
        f"“{evaluation.classes[evaluation.commonest]}”: {evaluation.accuracy:.1%} vs. {evaluation.baseline:.1%}."
    )


def _check_missed_classes(evaluation: "Evaluation") -> tuple[str, str] | None:
    missed = np.setdiff1d(evaluation.labels, evaluation.labels[evaluation.correct])
    if not len(missed):
        return None
    names = ", ".join(f"“{evaluation.classes[index]}”" for index in missed[:3])
    names += f" and {len(missed) - 3:,} more" if len(missed) > 3 else ""
    examples = pluralize(int(np.isin(evaluation.labels, missed).sum()), f"{evaluation.split} example")
    classes = "the class" if len(missed) == 1 else f"the {len(missed):,} classes"
    return "missed class", f"The ensemble has zero recall for {classes} {names} ({examples})."


def _check_example_count(evaluation: "Evaluation") -> Iterator[Advice]:
    count, (low, high) = len(evaluation.labels), evaluation.interval
    if evaluation.out_of_fold or (count >= MIN_EXAMPLE_COUNT and high - low <= MAX_INTERVAL_WIDTH):
        return
    interval = f"the 95% interval for accuracy is {math.floor(100 * low)}% to {math.ceil(100 * high)}%"
    training = evaluation.training
    size = format_sample_size(evaluation.examples.group_ids, "image")
    # After an accuracy gap, cross-validation would measure the wrong distribution.
    if evaluation.split == "test" and training and sum(training.class_counts) > count and not evaluation.accuracy_gap:
        text = f"The test split is too small for a reliable estimate: with {size}, {interval}."
        member_count = SUGGESTED_FOLD_COUNT * math.ceil(training.members / SUGGESTED_FOLD_COUNT)
        # `init_from` is dropped because those weights may have been trained on any fold.
        changes = dict.fromkeys(("bagging", "cycles", "init_from"))
        members = member_count if member_count > SUGGESTED_FOLD_COUNT else None
        command = format_retrain_command(evaluation, members=members, **changes, folds=SUGGESTED_FOLD_COUNT)
        yield Advice("small test", f"{text} Cross-validation scores every training image.", command)
    elif high - low > MAX_INTERVAL_WIDTH:
        size = size.removesuffix(" images").removesuffix(" image")
        yield Advice("small test", f"There are too few images for a reliable estimate: with {size}, {interval}.")


@dataclass(frozen=True)
class Verdict:
    """`best` is an index into the members. It and `test` are None if no best member was selected."""

    sentence: str
    best: int | None = None
    test: McNemarResult | None = None


def build_verdict(evaluation: "Evaluation") -> Verdict:
    """Test the ensemble against the best member on validation, or against each member without validation data."""
    if evaluation.judges is not None:
        count = len(evaluation.judges)
        subject = "single members" if count == 1 else f"the {count} members that held out each fold"
        return Verdict(f"Out-of-fold metrics describe {subject}, so they underestimate the full ensemble.")
    if len(evaluation.members) == 1:
        return Verdict("There is only one member, so there is no ensemble gain to test.")
    correct, members_correct = evaluation.correct, evaluation.member_predicted == evaluation.labels
    if evaluation.validation is None:
        return _compare_with_all_members(correct, members_correct, evaluation.examples.group_ids)
    probabilities, labels = evaluation.validation
    keys = [get_ranking_key(compute_metrics(member, labels), evaluation.metric) for member in probabilities]
    best = keys.index(max(keys))
    test = run_mcnemar_test(correct, members_correct[best], evaluation.examples.group_ids)
    outcome = test.describe_outcome(f"the best member on validation (member {evaluation.members[best].label})")
    errors = f"{pluralize(evaluation.ensemble.errors, 'error')} vs. {int((~members_correct[best]).sum()):,}"
    return Verdict(f"On the {evaluation.split} examples, the ensemble {outcome}: {errors} ({test}).", best, test)


def serialize_verdict(evaluation: "Evaluation", warnings: list[Advice]) -> dict[str, Any]:
    best, test = evaluation.verdict.best, evaluation.verdict.test
    return {
        "sentence": " ".join([evaluation.verdict.sentence, *(warning.text for warning in warnings)]),
        "best_member": None if best is None else evaluation.members[best].member,
        "only_ensemble_right": test and test.only_first,
        "only_member_right": test and test.only_second,
        "p_value": test and test.p_value,
        "beats_best_member": test and test.first_wins,
    }


def describe_selection_bias(evaluation: "Evaluation") -> list[str]:
    """Return a warning if the combiner or the best member was selected on the evaluated examples."""
    if evaluation.split != "validation":
        return []
    if evaluation.combiner.weights is not None or evaluation.combiner.temperature != 1:
        return ["The combiner was fitted on half of these examples, so its metrics are optimistic."]
    if evaluation.verdict.best is not None:
        return ["The best member was selected on these same examples, so its metrics are optimistic."]
    return []


def _compare_with_all_members(correct: np.ndarray, members_correct: np.ndarray, group_ids: np.ndarray) -> Verdict:
    tests = [run_mcnemar_test(correct, member, group_ids) for member in members_correct]
    level = SIGNIFICANCE_LEVEL / len(tests)  # Bonferroni correction
    outcomes = [test.only_first > test.only_second for test in tests if test.p_value < level]
    wins, losses = outcomes.count(True), outcomes.count(False)
    loss_clause = f" and loses to {losses}" if losses else ""
    return Verdict(
        "With no validation data to select a best member, the ensemble was tested against every member: "
        f"it significantly beats {wins} of the {len(tests)}{loss_clause} ({tests[0].name} p < {level:.2g} each)."
    )


def collect_advice(evaluation: "Evaluation") -> list[Advice]:
    """Return the advice that opens the report. Advice about training never depends on the test split."""
    advice = collect_warnings(evaluation)
    if evaluation.training:
        advice += _check_leaderboard(evaluation, evaluation.training)
        advice += _check_training_length(evaluation, evaluation.training)
    advice += _check_confused_classes(evaluation)
    if evaluation.training:
        advice += _check_member_count(evaluation, evaluation.training)
    return advice


def _check_leaderboard(evaluation: "Evaluation", training: "TrainingSummary") -> Iterator[Advice]:
    if not evaluation.leaderboard:
        return
    best = evaluation.leaderboard[0]
    text = f"The best of {len(evaluation.leaderboard)} candidates is {best.name}, with {best.accuracy:.1%} out of fold."
    if training.options.get("model"):
        text += " Only the named models were compared. The default selects among all backbones."
        yield Advice("models", text, format_retrain_command(evaluation, model=None))
    else:
        yield Advice("models", f"{text} The members were selected on these scores, so naming one is unlikely to help.")


def _check_training_length(evaluation: "Evaluation", training: "TrainingSummary") -> Iterator[Advice]:
    losses = {step: nll for step, nll, _ in training.ensemble_curve.validation}
    best, last = training.best_step, max(losses, default=0)
    curves = [curve for curve in training.member_curves if len(curve.training) >= 4 and curve.validation]
    if curves and best in losses and losses[last] > losses[best] * (1 + 3 * MIN_RELATIVE_LOSS_CHANGE) + 0.01:
        text = f"The run overfits: validation loss rose from {losses[best]:.3f} at step {best:,} to {losses[last]:.3f}."
        command = format_command("evaluate", run=evaluation.run, step="best", **training.directories)
        yield Advice("overfitting", text, command)
        return
    if not (curves := [curve for curve in curves if not curve.starts_from_ridge]):
        return
    earlier_loss, _ = _average_curve_segment(curves, 0.5, 0.75)
    loss, _ = _average_curve_segment(curves, 0.75, 1)
    _, train_accuracy = _average_curve_segment(curves, 0.9, 1)
    val_accuracy = float(np.mean([curve.validation[-1][2] for curve in curves]))
    scores = f"mean member accuracy is {train_accuracy:.1%} (training) and {val_accuracy:.1%} ({training.scored_on})"
    scores += ", excluding the heads on backbones" * any(curve.starts_from_ridge for curve in training.member_curves)
    val_count = len(evaluation.validation[1]) if evaluation.validation else sum(training.class_counts)  # out of fold
    folds = evaluation if evaluation.judges is not None else evaluation.out_of_fold
    if (group_ids := folds.examples.group_ids if folds else evaluation.validation_group_ids) is not None:
        val_count = len(np.unique(group_ids))  # the curves have no per-example results, so each group counts once
    if train_accuracy - val_accuracy > MAX_GENERALIZATION_GAP and train_accuracy > (
        compute_wilson_interval(round(val_accuracy * val_count), val_count)[1] + MAX_GENERALIZATION_GAP / 2
    ):
        suggestion, retrain_command = recommend_stronger_model(evaluation)
        yield Advice("overfitting", f"The run overfits: {scores}. {suggestion}", retrain_command)
    elif train_accuracy < CONVERGED_ACCURACY and loss < earlier_loss * (1 - MIN_RELATIVE_LOSS_CHANGE):
        text = f"The run looks undertrained: training loss was still falling, and {scores}."
        yield Advice("too short", text, _format_resume_command(evaluation, training, steps=2 * training.steps))
    elif not evaluation.accuracy_gap:  # after a gap, validation accuracy cannot rule out overfitting
        yield Advice("length", f"There is no sign of overfitting or underfitting: {scores}.")


def _format_resume_command(evaluation: "Evaluation", training: "TrainingSummary", **changes: object) -> str:
    return format_command("train", run=evaluation.run, resume=True, **changes, **training.directories)


def _average_curve_segment(curves: Sequence["LearningCurve"], start: float, end: float) -> np.ndarray:
    """Return the mean training loss and accuracy between the fractions `start` and `end` of the run."""
    rows = [curve.training[int(start * len(curve.training)) : int(end * len(curve.training))] for curve in curves]
    return np.concatenate(rows).mean(axis=0)[1:]


def _check_confused_classes(evaluation: "Evaluation") -> Iterator[Advice]:
    lower, higher = np.sort([evaluation.labels, evaluation.predicted], axis=0)  # both directions count as one pair
    pairs = compute_confusion_matrix(higher, lower, len(evaluation.classes)).find_largest_errors()
    if pairs and pairs[0][2] > 1 and len(evaluation.classes) > 2:
        first, second = (evaluation.classes[index] for index in pairs[0][:2])
        errors = f"{pairs[0][2]:,} of the {evaluation.ensemble.errors:,} {evaluation.split} errors"
        text = f"“{first}” and “{second}” are confused most often, in {errors}. Check their labels, and add images."
        yield Advice("confusion", text, format_audit_command(evaluation))


def _check_member_count(evaluation: "Evaluation", training: "TrainingSummary") -> Iterator[Advice]:
    command = _format_resume_command(evaluation, training, members=5 if training.members == 1 else 2 * training.members)
    if training.members == 1:
        yield Advice("members", "There is only one member. An ensemble of several is usually more accurate.", command)
    elif evaluation.validation and len(evaluation.validation[0]) > 1:
        sizes = score_ensemble_sizes(*evaluation.validation)
        half, full = get_half_size_score(sizes), sizes[-1]
        change = (
            f"from {pluralize(half.members, 'member')} to {full.members}, validation loss went from {half.nll:.4f} to "
            f"{full.nll:.4f} and accuracy from {half.accuracy:.1%} to {full.accuracy:.1%}"
        )
        examples_gained = (full.accuracy - half.accuracy) * len(evaluation.validation[1])
        if full.nll < half.nll * (1 - MIN_RELATIVE_LOSS_CHANGE) and examples_gained >= 1:
            yield Advice("members", f"More members should help a little: {change}.", command)
        else:
            yield Advice("members", f"More members of the same kind would add little: {change}.")
