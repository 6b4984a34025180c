"""Fit greedy weights and temperatures on the validation split, and recommend a combiner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ensemble.errors import InputError
from ensemble.evaluation.combiners import (
    COMBINE_RULES,
    Combiner,
    apply_temperature,
    clamp_log,
    combine,
    softmax,
    split_blocks,
)
from ensemble.evaluation.metrics import (
    Metrics,
    compute_metrics,
    gather_label_probabilities,
    run_mcnemar_test,
    sum_by_group,
)
from ensemble.evaluation.result import Evaluation
from ensemble.option_formatting import format_flags, pluralize

GREEDY_ROUNDS = 50
MAX_TEMPERATURE = 20.0
# In nats of total loss: negligible for thousands of examples, and dominant for a few.
TEMPERATURE_PRIOR = 4.0
# Seven candidates are tested against the mean. At 2.5 standard errors, the family-wise error rate is about 5%.
MIN_STANDARD_ERRORS = 2.5
MIN_RELATIVE_NLL_GAIN = 0.02  # a smaller gain does not justify a flag, even if significant
# With almost no errors, the most confident candidate always has the lowest NLL.
MIN_ERROR_COUNT = 5


def get_fitting_slice(example_count: int) -> slice:
    """Return the half of the (shuffled) validation split on which weights and temperatures are fitted."""
    return slice(0, example_count - example_count // 2)


def get_holdout_slice(example_count: int) -> slice:
    return slice(example_count - example_count // 2, example_count)


def fit_greedy_weights(candidates: np.ndarray, labels: np.ndarray, max_members: int | None = None) -> np.ndarray:
    """Return one weight per candidate, by forward selection with replacement (Caruana et al., 2004).

    Each round adds the candidate that minimizes NLL, and the best round is kept. At most `max_members` are nonzero.
    """
    _require_examples(labels)
    if max_members is not None and max_members < 1:
        raise InputError(f"An ensemble needs at least one member. Received max_members={max_members}.")
    # NLL depends only on the probability of the label, so the loop ignores the other classes.
    label_probabilities = gather_label_probabilities(candidates, labels).astype(np.float64)
    selection_counts = np.zeros(len(label_probabilities))
    total = np.zeros(len(labels))
    best_loss, best_weights = math.inf, selection_counts
    for size in range(1, GREEDY_ROUNDS + 1):
        is_full = max_members is not None and np.count_nonzero(selection_counts) >= max_members
        allowed = np.flatnonzero(selection_counts) if is_full else np.arange(len(label_probabilities))
        losses = -clamp_log((total + label_probabilities[allowed]) / size).mean(axis=1)
        selected = allowed[losses.argmin()]
        selection_counts[selected] += 1
        total += label_probabilities[selected]
        if losses.min() < best_loss - 1e-12:
            best_loss, best_weights = losses.min(), selection_counts / size
    return best_weights


def fit_temperature(combined: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature in [1/20, 20] that minimizes NLL, weakly regularized toward 1.

    Without regularization, the optimum for a split with no errors would be 0.
    """
    _require_examples(labels)
    blocks = [clamp_log(combined[rows]) for rows in split_blocks(*combined.shape)]
    label_log_sum = clamp_log(gather_label_probabilities(combined, labels)).sum()
    # With s = 1/temperature, total NLL + prior × (s − log s) is convex in s: bisect on its slope.
    low, high = 1 / MAX_TEMPERATURE, MAX_TEMPERATURE
    for _ in range(20):
        scale = math.sqrt(low * high)
        expected_log_sum = sum((softmax(logits * scale) * logits).sum() for logits in blocks)
        slope = expected_log_sum - label_log_sum + TEMPERATURE_PRIOR * (1 - 1 / scale)
        low, high = (low, scale) if slope > 0 else (scale, high)
    return 1 / math.sqrt(low * high)


def _require_examples(labels: np.ndarray) -> None:
    if len(labels) == 0:
        raise InputError("Fitting greedy weights or a temperature requires validation examples, but there are none.")


@dataclass(frozen=True)
class CombinerCandidate:
    """`validation` holds the metrics on the holdout half. `evaluated` is only displayed and never affects selection."""

    name: str
    calibrated: bool
    combiner: Combiner
    validation: Metrics | None
    evaluated: Metrics

    @property
    def title(self) -> str:
        return f"{self.name}, calibrated" if self.calibrated else self.name

    @property
    def flags(self) -> str:
        return " ".join(format_flags(combine=self.name, calibrate=self.calibrated or None))


@dataclass(frozen=True)
class CombinerRecommendation:
    candidates: Sequence[CombinerCandidate]
    selected: CombinerCandidate | None
    sentence: str


def recommend_combiner(evaluation: Evaluation) -> CombinerRecommendation:
    """Fit on one half of the validation split and score on the other, so that fitted combiners have no advantage."""
    probabilities, labels = evaluation.probabilities, evaluation.labels
    combiners = {rule: Combiner(rule) for rule in (COMBINE_RULES if len(probabilities) > 1 else ("mean",))}
    if evaluation.validation is None or len(evaluation.validation[1]) < 2:
        unfitted = tuple(
            CombinerCandidate(name, False, combiner, None, compute_metrics(combine(probabilities, combiner), labels))
            for name, combiner in combiners.items()
        )
        return CombinerRecommendation(unfitted, None, "With no validation data, no combiner is fitted or recommended.")

    validation_probabilities, validation_labels = evaluation.validation
    fit_rows, holdout_rows = get_fitting_slice(len(validation_labels)), get_holdout_slice(len(validation_labels))
    fit_labels, holdout_labels = validation_labels[fit_rows], validation_labels[holdout_rows]
    if len(probabilities) > 1:
        weights = fit_greedy_weights(validation_probabilities[:, fit_rows], fit_labels)
        combiners["greedy"] = Combiner(weights=tuple(weights.tolist()))
    candidates, scores, group_ids = [], [], evaluation.validation_group_ids
    holdout_groups = None if group_ids is None else group_ids[holdout_rows]
    for name, combiner in combiners.items():
        validation, evaluated = combine(validation_probabilities, combiner), combine(probabilities, combiner)
        for calibrated in (False, True):
            temperature = fit_temperature(validation[fit_rows], fit_labels) if calibrated else 1.0
            holdout, scaled = (apply_temperature(rows, temperature) for rows in (validation[holdout_rows], evaluated))
            metrics = compute_metrics(holdout, holdout_labels), compute_metrics(scaled, labels)
            candidates.append(CombinerCandidate(name, calibrated, replace(combiner, temperature=temperature), *metrics))
            losses = -clamp_log(gather_label_probabilities(holdout, holdout_labels))
            scores.append(_HoldoutScores(losses, holdout.argmax(axis=1) == holdout_labels, holdout_groups))
    return _select_candidate(candidates, scores)


@dataclass(frozen=True)
class _HoldoutScores:
    losses: np.ndarray
    correct: np.ndarray
    group_ids: np.ndarray | None

    def is_significantly_better(self, other: "_HoldoutScores") -> bool:
        gains = other.losses - self.losses
        residuals = sum_by_group(gains - gains.mean(), self.group_ids)
        if len(residuals) < 2:
            return False
        margin = MIN_STANDARD_ERRORS * residuals.std(ddof=1) * math.sqrt(len(residuals)) / len(gains)
        less_accurate = run_mcnemar_test(self.correct, other.correct, self.group_ids).second_wins
        return gains.mean() > max(margin, MIN_RELATIVE_NLL_GAIN * other.losses.mean()) and not less_accurate


def _select_candidate(candidates: Sequence[CombinerCandidate], scores: list[_HoldoutScores]) -> CombinerRecommendation:
    mean, examples = scores[0], pluralize(len(scores[0].losses), "held-out validation example")
    if (~mean.correct).sum() < MIN_ERROR_COUNT:
        reason = f"Keep mean: it makes too few errors on the {examples} to compare combiners."
        return CombinerRecommendation(candidates, candidates[0], reason)
    better = [index for index in range(1, len(scores)) if scores[index].is_significantly_better(mean)]
    if not better:
        reason = f"Keep mean: no other combiner is significantly better on the {examples}."
        return CombinerRecommendation(candidates, candidates[0], reason)
    # Candidates are ordered by complexity. Select the first that is not significantly worse than the best.
    best = min((scores[index] for index in better), key=lambda score: score.losses.mean())
    selected = next(index for index in better if not best.is_significantly_better(scores[index]))
    losses = f"{scores[selected].losses.mean():.4f} vs. {mean.losses.mean():.4f} for the unweighted mean"
    reason = f"Use {candidates[selected].flags}: its NLL on the {examples} is {losses}."
    return CombinerRecommendation(candidates, candidates[selected], reason)
