"""Ensemble diagnostics: diversity, size scaling, confusion, per-class scores, reliability and selective prediction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ensemble.evaluation.combiners import clamp_log
from ensemble.evaluation.metrics import (
    CALIBRATION_BIN_COUNT,
    assign_confidence_bins,
    compute_interval,
    gather_label_probabilities,
)
from ensemble.evaluation.predictions import compute_least_confidence

MAX_EXHAUSTIVE_MEMBERS = 6  # 63 subsets
PERMUTATION_COUNT = 24
MAX_SIZES = 14
# Densest near 100%, where rejecting a few examples changes accuracy most.
COVERAGE_PER_MILLE = (*range(1000, 900, -5), *range(900, 499, -20))


@dataclass(frozen=True)
class EnsembleSizeScore:
    """Mean scores over the subsets of one size, combined by their unweighted mean. Ranges are (minimum, maximum)."""

    members: int
    subsets: int
    accuracy: float
    nll: float
    accuracy_range: tuple[float, float]
    nll_range: tuple[float, float]


def compute_pairwise_disagreement(predicted: np.ndarray) -> np.ndarray:
    """Return the fraction of differing labels for each pair of members. `predicted` is members × examples."""
    disputed = predicted[:, get_disputed_mask(predicted)]
    return np.stack([(disputed != member).sum(axis=1) for member in disputed]) / predicted.shape[1]


def score_ensemble_sizes(probabilities: np.ndarray, labels: np.ndarray) -> list[EnsembleSizeScore]:
    """Return accuracy and NLL for each ensemble size, averaged over subsets of members."""
    predicted = probabilities.argmax(axis=2)
    # If all members predict one label, so does every subset. Only disputed examples need sums over all classes.
    is_disputed = get_disputed_mask(predicted)
    unanimous_correct_count = int((predicted[0] == labels)[~is_disputed].sum())
    disputed_sums = _iter_subset_sums(np.compress(is_disputed, probabilities, axis=1))
    label_sums = _iter_subset_sums(np.ascontiguousarray(gather_label_probabilities(probabilities, labels), np.float64))

    scores = defaultdict(list)
    for (size, disputed_sum), (_, label_sum) in zip(disputed_sums, label_sums, strict=True):
        correct_count = unanimous_correct_count + int((disputed_sum.argmax(axis=1) == labels[is_disputed]).sum())
        scores[size].append((correct_count / len(labels), max(0.0, float(-clamp_log(label_sum / size).mean()))))
    points = []
    for size, rows in sorted(scores.items()):
        accuracy, nll = zip(*rows, strict=True)
        means = sum(accuracy) / len(rows), sum(nll) / len(rows)
        points.append(EnsembleSizeScore(size, len(rows), *means, (min(accuracy), max(accuracy)), (min(nll), max(nll))))
    return points


def get_half_size_score(sizes: list[EnsembleSizeScore]) -> EnsembleSizeScore:
    """Return the score of the largest size with at most half of the members, rounded up."""
    return [point for point in sizes if point.members <= (sizes[-1].members + 1) // 2][-1]


def get_disputed_mask(predicted: np.ndarray) -> np.ndarray:
    return (predicted != predicted[0]).any(axis=0)


def _iter_subset_sums(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the size and sum of subsets of members. The subsets depend only on `len(values)`."""
    member_count = len(values)
    if member_count <= MAX_EXHAUSTIVE_MEMBERS:
        for size in range(1, member_count + 1):
            for subset in combinations(values, size):
                yield size, sum(subset[1:], subset[0])
        return
    for member in values:
        yield 1, member
    # Running sums along a fixed number of permutations keep the cost linear in `member_count`.
    sizes = set(np.geomspace(2, member_count, MAX_SIZES).round().astype(int).tolist())
    rng = np.random.default_rng(0)
    for _ in range(PERMUTATION_COUNT):
        total = np.zeros_like(values[0])
        for size, index in enumerate(rng.permutation(member_count)[:-1], start=1):
            total += values[index]
            if size in sizes:
                yield size, total
    yield member_count, values.sum(axis=0, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class ConfusionMatrix:
    """The nonzero cells in row-major order, at most one per example. Rows are true classes, columns predicted ones."""

    rows: np.ndarray
    columns: np.ndarray
    counts: np.ndarray

    def find_largest_errors(self) -> list[tuple[int, int, int]]:
        """Return the row, column and count of the three largest off-diagonal cells."""
        errors = np.flatnonzero(self.rows != self.columns)
        largest = errors[np.argsort(-self.counts[errors], kind="stable")[:3]]
        return [(int(self.rows[index]), int(self.columns[index]), int(self.counts[index])) for index in largest]

    def to_dense(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the square submatrix of `class_indices`, which must be sorted."""
        selected = np.isin(self.rows, class_indices) & np.isin(self.columns, class_indices)
        rows, columns = (np.searchsorted(class_indices, axis[selected]) for axis in (self.rows, self.columns))
        matrix = np.zeros((len(class_indices), len(class_indices)), np.int64)
        matrix[rows, columns] = self.counts[selected]
        return matrix


def compute_confusion_matrix(predicted: np.ndarray, labels: np.ndarray, class_count: int) -> ConfusionMatrix:
    cells, counts = np.unique(labels.astype(np.int64) * class_count + predicted, return_counts=True)
    return ConfusionMatrix(cells // class_count, cells % class_count, counts)


@dataclass(frozen=True)
class ClassScore:
    """`precision` is None if the class was never predicted, and `recall` is None if it has no examples."""

    name: str
    examples: int
    errors: int
    precision: float | None
    recall: float | None


def compute_class_scores(predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> list[ClassScore]:
    groups = (labels[predicted == labels], labels, predicted)
    columns = (np.bincount(group, minlength=len(classes)).tolist() for group in groups)
    scores = []
    for name, true_positives, support, predicted_count in zip(classes, *columns, strict=True):
        precision, recall = (true_positives / total if total else None for total in (predicted_count, support))
        scores.append(ClassScore(name, support, support - true_positives, precision, recall))
    return scores


def find_confident_errors(combined: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices of misclassified examples, by descending confidence."""
    return _rank_indices(combined.argmax(axis=1) != labels, compute_least_confidence(combined))


def find_disputed_examples(member_predicted: np.ndarray, disagreement: np.ndarray) -> np.ndarray:
    """Return the indices of examples that members label differently, by descending `disagreement`."""
    return _rank_indices(get_disputed_mask(member_predicted), -disagreement)


def _rank_indices(mask: np.ndarray, sort_key: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(mask)
    return rows[np.argsort(sort_key[rows], kind="stable")]


@dataclass(frozen=True)
class ReliabilityBin:
    low: float
    high: float
    examples: int
    confidence: float
    accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class CoveragePoint:
    """Scores on the most confident fraction `coverage` of the examples. `threshold` is their minimum confidence."""

    coverage: float
    accuracy: float
    errors: int
    threshold: float


def compute_reliability_bins(
    combined: np.ndarray, labels: np.ndarray, group_ids: np.ndarray | None = None
) -> list[ReliabilityBin]:
    """Return the non-empty bins of the expected calibration error."""
    confidence, correct = combined.max(axis=1).astype(np.float64), combined.argmax(axis=1) == labels
    indices, bins = assign_confidence_bins(confidence), []
    for index in np.unique(indices).tolist():
        rows, edges = indices == index, (index / CALIBRATION_BIN_COUNT, (index + 1) / CALIBRATION_BIN_COUNT)
        means = float(confidence[rows].mean()), float(correct[rows].mean())
        interval = compute_interval(correct[rows], None if group_ids is None else group_ids[rows])
        bins.append(ReliabilityBin(*edges, int(rows.sum()), *means, interval))
    return bins


def compute_accuracy_by_coverage(combined: np.ndarray, labels: np.ndarray) -> list[CoveragePoint]:
    """Return points from full coverage down to the most confident half of the examples."""
    order = np.argsort(compute_least_confidence(combined), kind="stable")
    errors = np.cumsum((combined.argmax(axis=1) != labels)[order]).tolist()
    points = []
    for count in sorted({max(1, len(labels) * per_mille // 1000) for per_mille in COVERAGE_PER_MILLE}, reverse=True):
        error_count, threshold = errors[count - 1], float(combined[order[count - 1]].max())
        points.append(CoveragePoint(count / len(labels), 1 - error_count / count, error_count, threshold))
    return points
