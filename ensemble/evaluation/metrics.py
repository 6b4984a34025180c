"""Classification metrics, confidence intervals and paired significance tests."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble.errors import InputError
from ensemble.evaluation.combiners import clamp_log
from ensemble.option_formatting import pluralize

SIGNIFICANCE_LEVEL = 0.05
Z_95 = 1.959963984540054
_SIGN_TEST_SIGMAS = 3
_PRIOR_GROUP_COUNT = 2  # see benchmarks/intervals.py
CALIBRATION_BIN_COUNT = 15


def compute_wilson_interval(correct_count: float, total: float) -> tuple[float, float]:
    """Return the 95% Wilson interval. Unlike the normal approximation, it keeps a nonzero width at 100%."""
    center = correct_count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(correct_count * (total - correct_count) / total + Z_95**2 / 4)
    low, high = (center - margin) / (total + Z_95**2), (center + margin) / (total + Z_95**2)
    return 0.0 if correct_count == 0 else low, 1.0 if correct_count == total else high


def sum_by_group(values: np.ndarray, group_ids: np.ndarray | None) -> np.ndarray:
    """Return one sum per distinct group ID. With `group_ids=None`, each value is its own group."""
    return values if group_ids is None else np.bincount(np.unique(group_ids, return_inverse=True)[1], values)


def compute_interval(correct: np.ndarray, group_ids: np.ndarray | None = None) -> tuple[float, float]:
    """Return the 95% Wilson interval for the mean of `correct`, at the cluster-robust effective sample size."""
    count, accuracy, design_effect = len(correct), float(correct.mean()), 1.0
    sizes = sum_by_group(np.ones(count), group_ids)
    if len(sizes) < count:
        # Few groups or few errors cannot reveal a correlation, so both variances include fully correlated groups.
        size = sizes @ sizes / count
        variance = np.square(sum_by_group(correct - accuracy, group_ids)).sum() + _PRIOR_GROUP_COUNT * size**2
        design_effect = max(1.0, float(variance / (count * accuracy * (1 - accuracy) + _PRIOR_GROUP_COUNT * size)))
    return compute_wilson_interval(int(correct.sum()) / design_effect, count / design_effect)


def format_sample_size(group_ids: np.ndarray, noun: str = "example") -> str:
    group_count = len(np.unique(group_ids))
    return pluralize(len(group_ids), noun) + f" in {pluralize(group_count, 'group')}" * (group_count < len(group_ids))


@dataclass(frozen=True)
class McNemarResult:
    """`only_first` and `only_second` count the examples that only that classifier predicts correctly."""

    only_first: int
    only_second: int
    p_value: float
    name: str = "exact McNemar"

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    @property
    def first_wins(self) -> bool:
        return self.is_significant and self.only_first > self.only_second

    @property
    def second_wins(self) -> bool:
        return self.is_significant and self.only_first < self.only_second

    @property
    def formatted_p_value(self) -> str:
        return "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.{3 if self.p_value < 0.1 else 2}f}"

    def __str__(self) -> str:
        return f"{self.name} {self.formatted_p_value}"

    def describe_outcome(self, second: str) -> str:
        """Return the predicate of a sentence that compares the first classifier with `second`."""
        if self.is_significant:
            return f"is significantly {'better' if self.first_wins else 'worse'} than {second}"
        if self.only_first == self.only_second:
            return f"is tied with {second}"
        return f"is {'better' if self.only_first > self.only_second else 'worse'} than {second}, but not significantly"


def run_mcnemar_test(
    first_correct: np.ndarray, second_correct: np.ndarray, group_ids: np.ndarray | None = None
) -> McNemarResult:
    """Run the exact two-sided sign-flip test on per-group differences, which is McNemar's test for groups of one."""
    only_first = int((first_correct & ~second_correct).sum())
    only_second = int((second_correct & ~first_correct).sum())
    magnitudes = np.abs(sum_by_group(first_correct.astype(int) - second_correct, group_ids)).astype(int)
    unit_count, smaller_sum = int((magnitudes == 1).sum()), (magnitudes.sum() - abs(only_first - only_second)) // 2
    # Differences of 1 sum to Binomial(n, 0.5). Log space avoids overflow and importing SciPy.
    indices, tail = np.arange(min(smaller_sum, unit_count)), np.zeros(smaller_sum + 1)
    log_coefficients = np.concatenate([[0.0], np.cumsum(np.log((unit_count - indices) / (indices + 1)))])
    tail[: len(log_coefficients)] = np.exp(log_coefficients - unit_count * math.log(2))
    for magnitude in magnitudes[magnitudes > 1]:  # each is added to the sum with probability 0.5
        tail[magnitude:] += tail[:-magnitude]
        tail /= 2
    name = "exact McNemar" if len(magnitudes) == len(first_correct) else "exact group permutation"
    return McNemarResult(only_first, only_second, min(1.0, 2 * float(tail.sum())), name)


def find_best_class_order(predicted: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the permutation from model outputs to classes that maximizes accuracy."""
    from scipy.sparse import coo_array, eye_array, hstack
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    counts = coo_array((np.ones(len(labels)), (predicted, labels)), shape=(class_count, class_count)).tocsr()
    weights = counts + eye_array(class_count) / (class_count + 1)  # the identity wins ties
    weights.data += 1
    # The solver matches every output along an edge, so each gets a spare column that stands for a count of 0.
    order = min_weight_full_bipartite_matching(hstack([weights, eye_array(class_count)]).tocsr(), maximize=True)[1]
    order[order >= class_count] = np.setdiff1d(np.arange(class_count), order)
    return np.asarray(order)


def score_best_class_order(predicted: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return per-example correctness. Each half uses the order fitted on the other half, to avoid selection bias."""
    correct, rows = np.zeros(len(labels), bool), np.argsort(labels, kind="stable")
    for holdout_rows, fit_rows in ((rows[::2], rows[1::2]), (rows[1::2], rows[::2])):
        order = find_best_class_order(predicted[fit_rows], labels[fit_rows], class_count)
        correct[holdout_rows] = order[predicted[holdout_rows]] == labels[holdout_rows]
    return correct


def is_better_by_sign_test(correct: np.ndarray, baseline_correct: np.ndarray) -> bool:
    gained, lost = int((correct & ~baseline_correct).sum()), int((baseline_correct & ~correct).sum())
    return bool(gained - lost > _SIGN_TEST_SIGMAS * np.sqrt(gained + lost))


class Metrics(dict[str, Any]):
    """Metric values by their names in `METRICS`. Each value is also an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"Unknown metric {name!r}. Available metrics: {', '.join(self)}.")
        return self[name]


def compute_metrics(probabilities: np.ndarray, labels: np.ndarray) -> Metrics:
    """Score `probabilities` (examples × classes) against the class indices in `labels`."""
    count, class_count = probabilities.shape
    if count == 0:
        raise InputError("There are no examples to evaluate.")
    label_probabilities = gather_label_probabilities(probabilities, labels).astype(np.float64)
    predicted = probabilities.argmax(axis=1)
    correct, confidence = predicted == labels, gather_label_probabilities(probabilities, predicted)
    sum_by_bin = partial(np.bincount, assign_confidence_bins(confidence), minlength=CALIBRATION_BIN_COUNT)
    squares = np.einsum("nk,nk->n", probabilities, probabilities, dtype=np.float64)
    support, predicted_counts, true_positives = (
        np.bincount(indices, minlength=class_count) for indices in (labels, predicted, labels[correct])
    )
    has_examples, has_f1 = support > 0, support + predicted_counts > 0
    return Metrics(
        accuracy=float(correct.mean()),
        errors=count - int(correct.sum()),
        nll=max(0.0, float(-clamp_log(label_probabilities).mean())),
        brier=max(0.0, float((squares - 2 * label_probabilities + 1).mean())),
        ece=float(np.abs(sum_by_bin(confidence) - sum_by_bin(correct)).sum() / count),
        balanced_accuracy=float((true_positives[has_examples] / support[has_examples]).mean()),
        macro_f1=float((2 * true_positives[has_f1] / (support + predicted_counts)[has_f1]).mean()),
        auroc=_compute_mean_auroc(probabilities, labels, np.flatnonzero(has_examples)),
    )


def gather_label_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the probability of each example's label. A leading member axis is preserved."""
    return probabilities[..., np.arange(len(labels)), labels]


def assign_confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return the index of each example's bin (low, high]."""
    bins = np.ceil(confidence.astype(np.float64) * CALIBRATION_BIN_COUNT).astype(np.intp) - 1
    return bins.clip(0, CALIBRATION_BIN_COUNT - 1)


def compute_auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the probability that a positive scores higher than a negative. A tie counts as half."""
    ordered = np.sort(negatives)
    doubled_ranks = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(doubled_ranks.mean() / (2 * len(negatives)))


def _compute_mean_auroc(probabilities: np.ndarray, labels: np.ndarray, class_indices: np.ndarray) -> float | None:
    if len(class_indices) < 2:
        return None
    columns = np.ascontiguousarray(probabilities.T)
    scores = [
        compute_auroc(columns[index][labels != index], columns[index][labels == index]) for index in class_indices
    ]
    return float(np.mean(scores))
