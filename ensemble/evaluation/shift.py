"""Detect images that are not distributed like the validation split, by their accuracy or their confidence."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ensemble.evaluation.combiners import combine
from ensemble.evaluation.metrics import compute_interval, compute_wilson_interval, format_sample_size
from ensemble.evaluation.predictions import compute_least_confidence

if TYPE_CHECKING:
    from ensemble.evaluation.result import Evaluation

# Large splits have such narrow intervals that irrelevant differences would be significant.
MIN_ACCURACY_GAP, MIN_UNCERTAIN_FRACTION = 0.01, 0.6


@dataclass(frozen=True)
class AccuracyGap:
    reference: str  # "validation" or "out-of-fold"
    reference_accuracy: float
    reference_interval: tuple[float, float]
    difference: float  # the evaluated accuracy minus `reference_accuracy`
    sentence: str


def find_accuracy_gap(evaluation: "Evaluation") -> AccuracyGap | None:
    """Return the gap to the validation or out-of-fold accuracy, if the two 95% intervals are disjoint."""
    if evaluation.validation:
        members, labels = evaluation.validation
        name, correct = "validation", combine(members, evaluation.combiner).argmax(axis=1) == labels
        accuracy, (low, high) = float(correct.mean()), compute_interval(correct, evaluation.validation_group_ids)
    elif (folds := evaluation.out_of_fold) and folds.accuracy > evaluation.accuracy:  # a lower one is expected
        name, accuracy, (low, high) = folds.split, folds.accuracy, folds.interval
    else:
        return None
    difference, split = evaluation.accuracy - accuracy, evaluation.split
    if abs(difference) < MIN_ACCURACY_GAP or (low <= evaluation.interval[1] and evaluation.interval[0] <= high):
        return None
    explanation = (
        f"Either the {split} images come from another distribution, or related images span training and {name}. "
        f"Trust {evaluation.accuracy:.1%} for new images: {name} metrics, and anything calibrated on them, are "
        "optimistic."
        if difference < 0
        else f"The {split} images are probably easier, more cleanly labeled, or related to training images. "
        f"Trust {accuracy:.1%} for new images like the training data."
    )
    figures = f"Accuracy is {evaluation.accuracy:.1%} on {split} but {accuracy:.1%} on {name} images"
    sentence = f"{figures}, a gap beyond both 95% intervals. {explanation}"
    return AccuracyGap(name, accuracy, (low, high), difference, sentence)


@dataclass(frozen=True, eq=False)
class ConformalCalibration:
    """The `threshold` for `coverage`, and the validation examples on which it was calibrated."""

    coverage: float
    threshold: float
    uncertainty: np.ndarray  # from `compute_least_confidence`
    group_ids: np.ndarray

    def count_uncertain(self, combined: np.ndarray) -> int:
        return int((compute_least_confidence(combined) > np.median(self.uncertainty)).sum())

    def describe_limits(self, uncertain_count: int = 0, image_count: int = 0) -> tuple[str, ...]:
        """Return the reasons to expect less than `coverage`. The counts are of unlabeled images."""
        size = format_sample_size(self.group_ids, "validation example")
        prefix = f"The sets cannot be expected to reach {100 * self.coverage:g}% coverage"
        notes = []
        if len(np.unique(self.group_ids)) + 1 < round(1 / (1 - self.coverage), 6):
            notes.append(f"{prefix}: they are calibrated on only {size}.")
        _, high = compute_interval(self.uncertainty > np.median(self.uncertainty), self.group_ids)
        if image_count and compute_wilson_interval(uncertain_count, image_count)[0] > max(high, MIN_UNCERTAIN_FRACTION):
            notes.append(
                f"{prefix}: these images differ from the validation split, on which the sets are calibrated. "
                f"{uncertain_count / image_count:.0%} of them have less than its median confidence."
            )
        return tuple(notes)
