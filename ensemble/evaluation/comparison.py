"""Compare evaluations on their common examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ensemble.data.duplicates import find_connected_components, link_equal_values
from ensemble.data.preprocessing.decode import to_pillow_image
from ensemble.errors import InputError
from ensemble.evaluation.metrics import (
    McNemarResult,
    Metrics,
    compute_interval,
    compute_metrics,
    format_sample_size,
    run_mcnemar_test,
)
from ensemble.evaluation.result import Evaluation, to_json_value
from ensemble.option_formatting import format_option, pluralize

_MAX_PIXEL_DIFFERENCE = 6  # out of 255, between two preprocessed versions of one image


@dataclass(frozen=True, eq=False)
class ComparisonEntry:
    """`metrics`, `correct` and `group_ids` cover only the common examples."""

    name: str
    evaluation: Evaluation
    metrics: Metrics
    correct: np.ndarray
    group_ids: np.ndarray

    @property
    def interval(self) -> tuple[float, float]:
        return compute_interval(self.correct, self.group_ids)


@dataclass(frozen=True)
class Comparison:
    entries: tuple[ComparisonEntry, ...]

    @property
    def examples(self) -> int:
        return len(self.entries[0].correct)

    @property
    def best_entry(self) -> ComparisonEntry:
        return min(self.entries, key=lambda entry: entry.metrics.errors)

    def compare_with_best(self, entry: ComparisonEntry) -> McNemarResult:
        return run_mcnemar_test(self.best_entry.correct, entry.correct, entry.group_ids)

    @property
    def closest_entry(self) -> ComparisonEntry:
        """The entry with the highest p-value against `best_entry`. If that difference is significant, all are."""
        others = [entry for entry in self.entries if entry is not self.best_entry]
        return max(others, key=lambda entry: (self.compare_with_best(entry).p_value, -entry.metrics.errors))

    @property
    def sentence(self) -> str:
        best, closest = self.best_entry, self.closest_entry
        test = self.compare_with_best(closest)
        opponent = closest.name if len(self.entries) == 2 else f"the runner-up ({closest.name})"
        return (
            f"{best.name} {test.describe_outcome(opponent)}: {pluralize(best.metrics.errors, 'error')} vs. "
            f"{closest.metrics.errors:,} on {format_sample_size(best.group_ids, 'common example')} ({test})."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the JSON document. Each item of `runs` has its metrics on the common examples under `shared`."""
        test = self.compare_with_best(self.closest_entry)
        document = {
            "runs": [self._serialize_entry(entry) for entry in self.entries],
            "examples": self.examples,
            "p_value": test.p_value,
            "winner": self.best_entry.name if test.first_wins else None,
            "sentence": self.sentence,
        }
        if len(self.entries) == 2:
            pair = run_mcnemar_test(self.entries[0].correct, self.entries[1].correct)
            document |= {"only_first_right": pair.only_first, "only_second_right": pair.only_second}
        return to_json_value(document)

    def _serialize_entry(self, entry: ComparisonEntry) -> dict[str, Any]:
        metrics = entry.metrics | {"interval": entry.interval, "p_value": self.compare_with_best(entry).p_value}
        return entry.evaluation.to_json() | {"shared": metrics}


def compare(first: Evaluation, second: Evaluation, *others: Evaluation) -> Comparison:
    """Compare on the examples that have the same content and the same class name in all."""
    evaluations = (first, second, *others)
    names = _get_unique_names(evaluations)
    common_rows = _find_common_rows(evaluations)
    if not common_rows.size:
        raise InputError(
            f"{' and '.join(names)} were evaluated on different examples, so they cannot be compared. "
            f"Evaluate them on the same data with {format_option('data')}."
        )
    # Examples share a group if they do in any evaluation.
    pairs = [link_equal_values(evaluations[index].examples.group_ids[rows]) for index, rows in enumerate(common_rows)]
    entries, group_ids = [], find_connected_components(common_rows.shape[1], np.concatenate(pairs))
    for name, evaluation, rows in zip(names, evaluations, common_rows, strict=True):
        metrics = compute_metrics(evaluation.combined[rows], evaluation.labels[rows])
        entries.append(ComparisonEntry(name, evaluation, metrics, evaluation.correct[rows], group_ids))
    return Comparison(tuple(entries))


def _find_common_rows(evaluations: Sequence[Evaluation]) -> np.ndarray:
    """Return row indices, evaluations × common examples. Images of different sizes match by name and similarity."""
    by_name = len({evaluation.examples.images.shape[1:] for evaluation in evaluations}) > 1
    indexes = [_index_rows_by_identity(evaluation, by_name) for evaluation in evaluations]
    common = [identity for identity in indexes[0] if all(identity in index for index in indexes)]
    rows = np.array([[index[identity] for identity in common] for index in indexes], dtype=np.intp)
    if not (by_name and common):
        return rows
    thumbnails = [list(map(_make_thumbnail, evaluations, example_rows)) for example_rows in rows.T]
    return rows[:, np.ptp(thumbnails, axis=1).mean(axis=(1, 2)) < _MAX_PIXEL_DIFFERENCE]


def _index_rows_by_identity(evaluation: Evaluation, by_name: bool) -> dict[tuple[object, ...], int]:
    """Map (key, class name, occurrence) to its row, so that each occurrence of a duplicate is matched once."""
    keys = evaluation.sources if by_name else evaluation.examples.keys.tolist()
    rows: dict[tuple[object, ...], int] = {}
    occurrences: Counter[object] = Counter()
    for row, (key, label) in enumerate(zip(keys, evaluation.labels.tolist(), strict=True)):
        identity = key, evaluation.classes[label]
        occurrences[identity] += 1
        rows[*identity, occurrences[identity]] = row
    return rows


def _make_thumbnail(evaluation: Evaluation, row: int) -> np.ndarray:
    image = to_pillow_image(evaluation.examples.images[row])
    return np.asarray(image.convert("L").resize((4, 4), Image.Resampling.BILINEAR))


def _get_unique_names(evaluations: Sequence[Evaluation]) -> list[str]:
    for template in ("{0.run}", "{0.run} @ {0.step}"):
        names = list(map(template.format, evaluations))
        if len(set(names)) == len(names):
            return names
    return [f"{evaluation.run} ({number})" for number, evaluation in enumerate(evaluations, start=1)]
