"""Combine member probabilities into ensemble, out-of-fold and out-of-bag predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ensemble.errors import InputError

# Keeps logarithms finite. It is a normal float32, so an exported graph can use the same value.
MIN_PROBABILITY = 1e-30
COMBINE_RULES = ("mean", "logits", "vote")
_BLOCK_SIZE = 1 << 17  # examples × classes in one block, which bounds the float64 temporaries
OUT_OF_FOLD = "out-of-fold"  # used as a split name


@dataclass(frozen=True)
class Combiner:
    """A rule, one weight per member (`mean` only, summing to 1), and a temperature for the result."""

    rule: str = "mean"
    weights: tuple[float, ...] | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.rule not in COMBINE_RULES:
            raise InputError(f"Unknown combining rule {self.rule!r}. Choose from {', '.join(COMBINE_RULES)}.")
        if not 0 < self.temperature < np.inf:
            raise InputError(f"The temperature must be a positive number, not {self.temperature}.")
        if self.weights is None:
            return
        if self.rule != "mean":
            raise InputError(f"Weights apply to the rule 'mean' only, not to {self.rule!r}.")
        if not (abs(sum(self.weights) - 1) < 1e-4 and min(self.weights) >= 0):
            raise InputError(f"The member weights must be non-negative and sum to 1. Received {self.weights}.")

    @property
    def name(self) -> str:
        """The value of the `combine` option."""
        return "greedy" if self.weights else self.rule


MEAN_COMBINER = Combiner()


def combine(probabilities: np.ndarray, combiner: Combiner = MEAN_COMBINER) -> np.ndarray:
    """Reduce members × examples × classes to examples × classes, in float32."""
    return map_blocks(lambda block: _combine_block(block, combiner), probabilities)


def _combine_block(probabilities: np.ndarray, combiner: Combiner) -> np.ndarray:
    member_count = len(probabilities)
    if combiner.rule == "logits":
        total = np.zeros(probabilities.shape[1:])
        for member in probabilities:
            total += clamp_log(member)
        combined = softmax(total / member_count)
    else:
        combined = compute_weighted_mean(probabilities, combiner.weights)
    if combiner.rule == "vote":
        # The mean adds one fractional vote, which only breaks ties.
        rows = np.arange(probabilities.shape[1])
        for member in probabilities:
            combined[rows, member.argmax(axis=1)] += 1
        combined /= member_count + 1
    return apply_temperature(combined, combiner.temperature)


def apply_temperature(combined: np.ndarray, temperature: float) -> np.ndarray:
    """Soften (above 1) or sharpen (below 1) probabilities, keeping their order."""
    if temperature == 1:
        return combined.astype(np.float32)
    return map_blocks(lambda block: softmax(clamp_log(block) / temperature).astype(np.float32), combined)


def split_blocks(example_count: int, class_count: int) -> list[slice]:
    row_count = max(1, _BLOCK_SIZE // class_count)
    return [slice(start, start + row_count) for start in range(0, example_count, row_count)]


def map_blocks(function: Callable[[np.ndarray], np.ndarray], probabilities: np.ndarray) -> np.ndarray:
    """Apply `function`, which returns one row per example, to blocks of (members ×) examples × classes."""
    example_count, class_count = probabilities.shape[-2:]
    empty = function(probabilities[..., :0, :])
    result = np.empty((example_count, *empty.shape[1:]), empty.dtype)
    for rows in split_blocks(example_count, class_count):
        result[rows] = function(probabilities[..., rows, :])
    return result


def compute_weighted_mean(values: np.ndarray, weights: tuple[float, ...] | None) -> np.ndarray:
    """Average over the first axis, the members, in float64 and without a copy of the whole array."""
    if weights is None:
        return values.mean(axis=0, dtype=np.float64)
    if len(weights) != len(values):
        raise InputError(f"There are {len(weights)} weights for {len(values)} members.")
    total = np.zeros(values.shape[1:])
    for weight, member in zip(weights, values, strict=True):
        total += weight * member.astype(np.float64)
    return total


def clamp_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, MIN_PROBABILITY, dtype=np.float64))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def join_folds(held_out: Sequence[np.ndarray], predictions: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return `Evaluation.probabilities` and `judges` from each member's held-out rows and its predictions on them."""
    rows = np.concatenate(held_out)
    holdout_counts = np.bincount(rows)
    if holdout_counts.min() != holdout_counts.max():
        raise ValueError("Every example must be held out by equally many members.")
    indices = np.argsort(rows, kind="stable").reshape(len(holdout_counts), -1).T
    members = np.repeat(np.arange(len(held_out)), [len(member_rows) for member_rows in held_out])
    return np.concatenate(predictions)[indices], members[indices]


def compute_out_of_bag_accuracy(probabilities: np.ndarray, labels: np.ndarray, unseen: np.ndarray) -> float:
    """Return the accuracy under the members × examples mask `unseen`, ignoring examples that all members trained on."""
    is_out_of_bag = unseen.any(axis=0)
    if not is_out_of_bag.any():
        raise InputError("Every member trained on every example, so there is no out-of-bag accuracy.")
    total = np.zeros(probabilities.shape[1:])
    for member, rows in zip(probabilities, unseen, strict=True):
        total[rows] += member[rows]
    return float((total.argmax(axis=1) == labels)[is_out_of_bag].mean())
