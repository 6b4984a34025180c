"""The result of `predict`, and its uncertainty measures, conformal sets and out-of-distribution scores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from ensemble.errors import InputError
from ensemble.evaluation.combiners import MEAN_COMBINER, Combiner, clamp_log, combine, compute_weighted_mean, map_blocks
from ensemble.evaluation.metrics import compute_auroc, gather_label_probabilities


def compute_entropy(combined: np.ndarray) -> np.ndarray:
    """Return each example's entropy, in nats."""
    return map_blocks(lambda block: np.abs((block * clamp_log(block)).sum(axis=-1)), combined)


def compute_mutual_information(probabilities: np.ndarray, weights: tuple[float, ...] | None = None) -> np.ndarray:
    """Return the entropy of the members' mean minus their mean entropy, in nats."""
    member_entropies = np.stack([compute_entropy(member) for member in probabilities])
    total_entropy = map_blocks(lambda block: compute_entropy(compute_weighted_mean(block, weights)), probabilities)
    return np.maximum(total_entropy - compute_weighted_mean(member_entropies, weights), 0)


def compute_agreement(probabilities: np.ndarray, combined: np.ndarray) -> np.ndarray:
    """Return, per example, the fraction of members that predict the ensemble's label."""
    return (probabilities.argmax(axis=2) == combined.argmax(axis=1)).mean(axis=0)


def compute_least_confidence(combined: np.ndarray) -> np.ndarray:
    """Return 1 − confidence as the sum over the other classes, because float32 rounds many confidences to 1."""
    others = combined.copy()
    others[np.arange(len(others)), others.argmax(axis=1)] = 0
    return others.sum(axis=1, dtype=np.float64)


def compute_conformal_threshold(combined: np.ndarray, labels: np.ndarray, coverage: float) -> float:
    """Return the minimum probability of a label in a set, such that a fraction `coverage` of sets has the true one."""
    if not 0 < coverage < 1:
        raise InputError(f"Coverage must be between 0 and 1 (exclusive), such as 0.99. Received {coverage}.")
    # Exact arithmetic, because 10 × (1 − 0.9) < 1 in floating point.
    miscoverage = 1 - Fraction(str(coverage))
    rank = math.floor((len(labels) + 1) * miscoverage)
    if rank < 1:
        raise InputError(
            f"A coverage of {coverage} needs at least {math.ceil(1 / miscoverage) - 1:,} validation examples "
            f"not used for fitting, but there are {len(labels):,}. Use a lower coverage."
        )
    return float(np.sort(gather_label_probabilities(combined, labels))[rank - 1])


def compute_conformal_sets(combined: np.ndarray, threshold: float) -> np.ndarray:
    """Return an examples × classes mask of set membership. A set is empty if no class reaches `threshold`."""
    return combined >= threshold


def compute_ood_auroc(
    familiar: np.ndarray, unfamiliar: np.ndarray, combiner: Combiner = MEAN_COMBINER
) -> dict[str, float]:
    """Return, per uncertainty score, the probability that an `unfamiliar` image scores above a `familiar` one."""
    if 0 in (familiar.shape[1], unfamiliar.shape[1]):
        raise InputError("AUROC needs at least one familiar and one unfamiliar image.")
    negatives, positives = (_compute_uncertainty_scores(members, combiner) for members in (familiar, unfamiliar))
    return {name: compute_auroc(negatives[name], positives[name]) for name in negatives}


def _compute_uncertainty_scores(probabilities: np.ndarray, combiner: Combiner) -> dict[str, np.ndarray]:
    combined = combine(probabilities, combiner)
    return {
        "entropy": compute_entropy(combined),
        "disagreement": compute_mutual_information(probabilities, combiner.weights),
        "confidence": compute_least_confidence(combined),
    }


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    classes: tuple[str, ...]
    sources: list[str]
    members: np.ndarray  # probabilities, members × images × classes
    adapted: np.ndarray  # whether each image's polarity and framing were matched to the training data
    combiner: Combiner
    threshold: float | None = None  # of conformal sets
    # Error messages by index for unreadable images, whose label is None and whose scores are NaN.
    errors: dict[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        return f"Predictions({len(self)} images: {', '.join(map(str, self.labels[:10]))}{', ...' * (len(self) > 10)})"

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The ensemble's probabilities, images × classes."""
        return self._mask_unreadable(combine(self.members, self.combiner))

    @cached_property
    def labels(self) -> list[str | None]:
        class_indices = self.probabilities.argmax(axis=1).tolist()
        return [None if row in self.errors else self.classes[index] for row, index in enumerate(class_indices)]

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    @property
    def agreement(self) -> np.ndarray:
        """The fraction of members that predict the ensemble's label."""
        return self._mask_unreadable(compute_agreement(self.members, self.probabilities))

    @property
    def entropy(self) -> np.ndarray:
        return self._mask_unreadable(compute_entropy(self.probabilities))

    @property
    def disagreement(self) -> np.ndarray:
        """Mutual information, in nats."""
        return self._mask_unreadable(compute_mutual_information(self.members, self.combiner.weights))

    @property
    def sets(self) -> list[list[str]] | None:
        """Each image's conformal set, or None without `coverage`."""
        if self.threshold is None:
            return None
        mask = compute_conformal_sets(self.probabilities, self.threshold)
        mask[list(self.errors)] = True
        return [[self.classes[index] for index in np.flatnonzero(row)] for row in mask]

    def rows(self, with_members: bool = False) -> Iterator[dict[str, Any]]:
        """Yield one dict per image. For an unreadable image, it has `error` and `source`, and other values are None."""
        names = ("confidence", "agreement", "entropy", "disagreement", "adapted", "probabilities")
        columns: dict[str, Any] = {"source": self.sources, "label": self.labels}
        columns |= {name: getattr(self, name).tolist() for name in names}
        if self.threshold is not None:
            columns["set"] = self.sets
        if with_members:
            columns["members"] = self.members.swapaxes(0, 1).tolist()
        for index, row in enumerate(zip(*columns.values(), strict=True)):
            if index in self.errors:
                yield dict.fromkeys(columns) | {"source": self.sources[index], "error": self.errors[index]}
            else:
                yield dict(zip(columns, row, strict=True))

    def _mask_unreadable(self, values: np.ndarray) -> np.ndarray:
        values[list(self.errors)] = np.nan
        return values


def join_predictions(batches: Sequence[Predictions]) -> Predictions:
    first, offsets = batches[0], np.cumsum([0, *map(len, batches[:-1])]).tolist()
    errors = {
        offset + index: message
        for offset, batch in zip(offsets, batches, strict=True)
        for index, message in batch.errors.items()
    }
    sources = [source for batch in batches for source in batch.sources]
    members = np.concatenate([batch.members for batch in batches], axis=1)
    adapted = np.concatenate([batch.adapted for batch in batches])
    notes = batches[-1].notes  # which cover the earlier batches
    return Predictions(first.classes, sources, members, adapted, first.combiner, first.threshold, errors, notes)
