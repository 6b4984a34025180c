"""Detect label errors from out-of-sample predictions, and hold the findings of a dataset audit.

Labels are processed one at a time, so that no array has the shape classes × classes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.evaluation.combiners import clamp_log
from ensemble.evaluation.metrics import gather_label_probabilities
from ensemble.evaluation.result import Evaluation, to_json_value

# A false positive costs less than a missed label error, so labels are flagged at probabilities well below 0.5.
# The list extends to lower probabilities while its expected precision stays high.
_ALWAYS_REPORT_PROBABILITY, _MIN_REPORT_PROBABILITY, _EXPECTED_PRECISION = 0.25, 0.02, 0.9
_MIN_CONFIDENCE = 0.7  # the minimum probability at which a prediction counts as the true class
_CLASS_PRIOR = 10  # in noisy labels: with fewer, a class's noise rate stays near the pooled rate
_MIN_NOISE_RATE = 0.02  # nonzero, so that a dataset's only label error can be flagged
_MAX_NOISE_RATE = 0.55  # above it, label noise is indistinguishable from members that learned nothing
_STANDARD_ERRORS = 3
_INVERSE_TEMPERATURES = np.geomspace(1 / 32, 8, 33)
_UNIFORM_RATES = np.geomspace(0.002, _MAX_NOISE_RATE, 50)
_MIN_ACCURACY, _MIN_ACCURACY_FOR_CLASS_RATES = 0.6, 0.85
_MIN_AGREEMENT = 0.6  # the fraction of labels that match the predictions

# Per example, P(observed label, label is incorrect) and P(observed label, label is correct).
type _NoiseModel = tuple[np.ndarray, np.ndarray]


def estimate_label_error_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's error probability, from the `probabilities` of members that did not train on the example.

    Each true class has a transition rate to each other label. The prior over true classes is `probabilities`,
    sharpened by maximum likelihood because label noise lowers confidence. Bayes' rule gives the posterior.

    The counted rates include the members' own errors, so they are used only for accurate members. Otherwise one
    uniform rate is fitted by maximum likelihood, which is near 0 if the members' uncertainty explains the errors.
    """
    predicted = probabilities.argmax(axis=1)
    base_rates = _estimate_noise_rates(probabilities, labels, predicted)
    if base_rates.sum() > _MAX_NOISE_RATE:
        return np.zeros(len(labels))
    get_rates, observed_labels = _fit_transition_rates(probabilities, labels, predicted, base_rates), np.unique(labels)
    class_rates = sum(map(get_rates, observed_labels), np.zeros(len(base_rates)))
    divisors = np.maximum(1, class_rates / _MAX_NOISE_RATE)
    noise_rates = (class_rates / divisors)[labels]

    # Inverse temperatures × examples: the probability of the label via another true class, and as the true class.
    from_others, from_label = np.empty((2, len(_INVERSE_TEMPERATURES), len(labels)))
    for label in observed_labels:
        rows, transition_rates = np.flatnonzero(labels == label), get_rates(label) / divisors
        logits = clamp_log(probabilities[rows])
        logits -= logits.max(axis=1, keepdims=True)
        for index, inverse_temperature in enumerate(_INVERSE_TEMPERATURES):
            powers = np.exp(inverse_temperature * logits)
            totals = powers.sum(axis=1)
            from_others[index, rows] = np.einsum("nk,k->n", powers, transition_rates) / totals
            from_label[index, rows] = powers[:, label] / totals

    uniform_rate, uniform_model = _fit_uniform_noise(from_label, len(base_rates))
    accuracy = (predicted == labels).mean() / (1 - uniform_rate)  # an estimate against the true classes
    if accuracy < _MIN_ACCURACY:
        return np.zeros(len(labels))
    class_models = zip(from_others, (1 - noise_rates) * from_label, strict=True)
    model = _select_model(class_models) if accuracy >= _MIN_ACCURACY_FOR_CLASS_RATES else uniform_model
    return model[0] / (model[0] + model[1])


def _fit_uniform_noise(from_label: np.ndarray, class_count: int) -> tuple[float, _NoiseModel]:
    """Return the maximum-likelihood rate of uniform label noise, and its model."""
    from_others = (1 - from_label) / max(class_count - 1, 1)
    models = {
        rate: _select_model(zip(rate * from_others, (1 - rate) * from_label, strict=True))
        for rate in _UNIFORM_RATES.tolist()
    }
    return max(models.items(), key=lambda item: _compute_log_likelihood(item[1]))


def _select_model(models: Iterable[_NoiseModel]) -> _NoiseModel:
    return max(models, key=_compute_log_likelihood)


def _compute_log_likelihood(model: _NoiseModel) -> float:
    return float(clamp_log(model[0] + model[1]).sum())


def _estimate_noise_rates(probabilities: np.ndarray, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return, per class, the frequency of its label among the images that least resemble it."""
    class_count = probabilities.shape[1]
    noisy_counts, sample_sizes = np.zeros((2, class_count))
    for label in range(class_count):
        dissimilar_rows = _select_lower_half(np.flatnonzero(predicted != label), probabilities[:, label])
        noisy_counts[label], sample_sizes[label] = (labels[dissimilar_rows] == label).sum(), len(dissimilar_rows)
    pooled_rate = max(noisy_counts.sum() / max(sample_sizes.sum(), 1), _MIN_NOISE_RATE / class_count)
    rates = (noisy_counts + _CLASS_PRIOR) / (sample_sizes + _CLASS_PRIOR / pooled_rate)
    # The cap prevents a rare class that the members could not learn from counting entirely as noise.
    return np.minimum(rates, 0.75 * np.bincount(labels, minlength=class_count) / len(labels))


def _fit_transition_rates(
    probabilities: np.ndarray, labels: np.ndarray, predicted: np.ndarray, base_rates: np.ndarray
) -> Callable[[int], np.ndarray]:
    """Return a function from a label to the rate at which each other true class is given that label.

    That is `base_rates[label]`, unless the most confident predictions show that some pairs are confused more often.
    """
    class_count, confidence = len(base_rates), gather_label_probabilities(probabilities, predicted)
    halves = [_select_lower_half(np.flatnonzero(predicted == index), -confidence) for index in np.unique(predicted)]
    confident = np.concatenate(halves)
    confident = confident[confidence[confident] >= _MIN_CONFIDENCE]
    confident_counts = np.bincount(predicted[confident], minlength=class_count)

    def count_transitions(label: int) -> tuple[np.ndarray, np.ndarray]:
        counts = np.bincount(predicted[confident[labels[confident] == label]], minlength=class_count)
        expected = confident_counts * base_rates[label]
        counts[label] = expected[label] = 0
        return counts, expected

    # The counts get weight in proportion to their overdispersion relative to a Poisson distribution.
    excess, scale = 0.0, 1e-9
    for counts, expected in map(count_transitions, np.unique(labels)):
        excess += ((counts - expected) ** 2 - counts).sum()
        scale += (expected**2).sum()
    overdispersion = max(0, excess - _STANDARD_ERRORS * (np.sqrt(2 * scale) + 1)) / scale

    def get_rates(label: int) -> np.ndarray:
        counts, expected = count_transitions(label)
        rates = base_rates[label] * (1 + overdispersion * counts) / (1 + overdispersion * expected)
        rates[label] = 0
        return rates

    return get_rates


def _select_lower_half(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    return rows[np.argsort(values[rows], kind="stable")[: len(rows) // 2]]


def find_label_errors(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of suspected label errors and their error probabilities, in descending order."""
    scores = estimate_label_error_probabilities(probabilities, labels)
    rows = np.flatnonzero((scores >= _MIN_REPORT_PROBABILITY) & (probabilities.argmax(axis=1) != labels))
    rows = rows[np.lexsort((gather_label_probabilities(probabilities, labels)[rows], -scores[rows]))]
    precision = np.cumsum(scores[rows]) / np.arange(1, len(rows) + 1)
    rows = rows[(scores[rows] >= _ALWAYS_REPORT_PROBABILITY) | (precision >= _EXPECTED_PRECISION)]
    return rows, scores[rows]


@dataclass(frozen=True)
class WrongLabel:
    source: str
    split: str
    label: str
    suggested: str
    score: float  # the estimated probability of a label error
    index: int


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """`folds` has each image's prediction, `splits` its original split, and `groups` the rows of near-duplicates."""

    name: str
    folds: Evaluation
    splits: Sequence[str]
    groups: Sequence[Sequence[int]]
    left_out: Sequence[Mapping[str, str]] = ()
    report: Path | None = None
    crossing_groups: Sequence[Sequence[int]] = ()  # the rows of each other group that spans the splits

    def __repr__(self) -> str:
        return f"Audit({self.name!r}, wrong_labels={len(self.wrong_labels)}, copies={len(self.groups)})"

    @property
    def notes(self) -> tuple[str, ...]:
        if self.folds.accuracy >= _MIN_AGREEMENT:
            return self.folds.notes
        warning = "Agreement is too low to detect label errors reliably: the task is hard, or label noise is high."
        return (warning, *self.folds.notes)

    def get_label(self, row: int) -> str:
        return self.folds.classes[self.folds.labels[row]]

    @cached_property
    def wrong_labels(self) -> list[WrongLabel]:
        sources, classes, predicted = self.folds.sources, self.folds.classes, self.folds.predicted
        rows, scores = find_label_errors(self.folds.combined, self.folds.labels)
        return [
            WrongLabel(sources[row], self.splits[row], self.get_label(row), classes[predicted[row]], score, row)
            for row, score in zip(rows.tolist(), scores.tolist(), strict=True)
        ]

    @cached_property
    def groups_by_kind(self) -> dict[str, list[Sequence[int]]]:
        """Conflicts are near-duplicates with different labels, and leaks are near-duplicates in different splits."""
        return {
            "conflicts": [rows for rows in self.groups if len(set(map(self.get_label, rows))) > 1],
            "leaks": [rows for rows in self.groups if len({self.splits[row] for row in rows}) > 1],
            "copies": list(self.groups),
            "group_leaks": list(self.crossing_groups),
        }

    @property
    def copies(self) -> list[list[str]]:
        return self._get_group_sources("copies")

    @property
    def conflicts(self) -> list[list[str]]:
        return self._get_group_sources("conflicts")

    @property
    def leaks(self) -> list[list[str]]:
        return self._get_group_sources("leaks")

    @property
    def group_leaks(self) -> list[list[str]]:
        return self._get_group_sources("group_leaks")

    def _get_group_sources(self, kind: str) -> list[list[str]]:
        return [[self.folds.sources[row] for row in rows] for rows in self.groups_by_kind[kind]]

    def to_json(self) -> dict[str, Any]:
        """Return the document that `audit` prints with `--json`."""
        names = ("wrong_labels", "copies", "conflicts", "leaks", "group_leaks", "left_out", "notes", "report")
        header = {"examples": len(self.folds.labels), "classes": self.folds.classes, "agreement": self.folds.accuracy}
        return to_json_value(header | {name: getattr(self, name) for name in names})
