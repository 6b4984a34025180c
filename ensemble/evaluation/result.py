"""The result of `evaluate`: an ensemble's predictions on labeled examples, and their metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.data import Split
from ensemble.errors import InputError
from ensemble.evaluation.combiners import MEAN_COMBINER, Combiner, combine
from ensemble.evaluation.conclusions import (
    Verdict,
    build_verdict,
    collect_warnings,
    describe_selection_bias,
    serialize_verdict,
)
from ensemble.evaluation.metric_specs import format_metric
from ensemble.evaluation.metrics import Metrics, compute_interval, compute_metrics
from ensemble.evaluation.shift import AccuracyGap

MIN_IMBALANCE_RATIO = 1.5  # the largest class size divided by the smallest


def format_html_table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def format_row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    head, body = format_row("th", headings), "".join(format_row("td", row) for row in rows)
    return f"<table><caption>{escape(caption)}</caption><thead>{head}</thead><tbody>{body}</tbody></table>"


@dataclass(frozen=True)
class MemberInfo:
    """`member` is the index in this ensemble, and `label` is the display name: "0", "1 mlp", "a.keras"."""

    member: int
    label: str
    step: int | None
    model: str | None = None
    features: str | None = None  # the backbone layers, joined by "+"


@dataclass(frozen=True)
class LeaderboardEntry:
    """A `CandidateScore` with its value of the `model` option, and the number of members that use it."""

    name: str
    model: str
    features: str | None
    accuracy: float
    brier: float
    example_count: int
    trial_accuracy: float | None
    members: int
    dropped: bool  # after the trial, so its scores are from that smaller sample


@dataclass(frozen=True)
class LearningCurve:
    """Rows of (step, loss, accuracy). On validation, the loss is the NLL."""

    name: str
    training: Sequence[tuple[int, float, float]]
    validation: Sequence[tuple[int, float, float]]
    starts_from_ridge: bool = False  # such a head fits its training examples from the first step


@dataclass(frozen=True)
class TrainingSummary:
    options: Mapping[str, object]  # the `train` keyword arguments on which suggested commands are based
    directories: Mapping[str, object]  # `checkpoints` and `logs`, unless they are the defaults
    members: int
    steps: int
    class_counts: Sequence[int]
    metric: str = "accuracy"
    scored_on: str = "validation"  # the source of the curves' `validation` rows: "validation" or "out-of-fold"
    best_step: int | None = None
    member_curves: Sequence[LearningCurve] = ()
    ensemble_curve: LearningCurve = LearningCurve("ensemble", (), ())
    reproduction_options: Mapping[str, object] | None = None  # None if no single command reproduces the run


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """`probabilities` is members × examples × classes.

    `validation` is the same members' probabilities on the validation split, with its labels.
    All selection, such as of the best member, uses it. Without it, nothing is selected.

    In an out-of-fold result, an example has probabilities only from the members that held it out. The first axis
    then runs over those, and `judges`, shaped like the first two axes, holds their indices into `members`.
    """

    run: str
    step: int | None
    split: str
    classes: tuple[str, ...]
    members: tuple[MemberInfo, ...]
    probabilities: np.ndarray
    examples: Split
    combiner: Combiner = MEAN_COMBINER
    validation: tuple[np.ndarray, np.ndarray] | None = None
    validation_group_ids: np.ndarray | None = None
    groups: tuple[str, Split] | None = None  # the summary of the run's groups, and a split that has examples
    accuracy_gap: AccuracyGap | None = None
    judges: np.ndarray | None = None
    out_of_fold: "Evaluation | None" = None  # in addition to the result on `split`
    training: TrainingSummary | None = None  # None for model files
    leaderboard: tuple[LeaderboardEntry, ...] = ()  # best first; empty if the members were not selected
    provenance: Mapping[str, Any] = field(default_factory=dict)
    left_out: int = 0
    notes: tuple[str, ...] = ()
    out_of_bag_accuracy: float | None = None
    unfamiliar: Mapping[str, float] | None = None
    coverage: Mapping[str, float] | None = None
    seconds: float | None = None
    report: Path | None = None

    def __post_init__(self) -> None:
        expected = (len(self.members if self.judges is None else self.judges), len(self.labels), len(self.classes))
        if (shape := self.probabilities.shape) != expected:
            raise InputError(f"Expected probabilities of shape {expected} (members, examples, classes), not {shape}.")
        if len(self.labels) == 0:
            raise InputError("There are no examples to evaluate.")
        for index, info in enumerate(self.members):
            if not np.isfinite(self._get_member_predictions(index)[0]).all():
                raise InputError(f"Member {info.label} returned probabilities that are not finite numbers.")
        if self.validation is not None and len(self.validation[1]) == 0:
            object.__setattr__(self, "validation", None)

    def __repr__(self) -> str:
        return (
            f"Evaluation(run={self.run!r}, step={self.step}, split={self.split!r}, "
            f"members={len(self.members)}, examples={len(self.labels)}, accuracy={self.accuracy:.4f})"
        )

    def _repr_html_(self) -> str:
        names = [*(info.label for info in self.members), "Ensemble"]
        rows = (
            (name, format_metric("accuracy", metrics.accuracy), format_metric("nll", metrics.nll))
            for name, metrics in zip(names, (*self.member_metrics, self.ensemble), strict=True)
        )
        caption = f"{self.run}: {len(self.labels):,} images of {self.split}"
        return format_html_table(caption, ("Member", "Accuracy", "Loss"), rows)

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels

    @property
    def images(self) -> np.ndarray:
        return self.examples.images[:]

    @property
    def sources(self) -> Sequence[str]:
        return self.examples.sources

    @cached_property
    def combined(self) -> np.ndarray:
        """The ensemble's probabilities, examples × classes."""
        return combine(self.probabilities, self.combiner)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.combined.argmax(axis=1)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def member_predicted(self) -> np.ndarray:
        return self.probabilities.argmax(axis=2)

    @cached_property
    def ensemble(self) -> Metrics:
        return compute_metrics(self.combined, self.labels)

    @cached_property
    def member_metrics(self) -> tuple[Metrics, ...]:
        return tuple(compute_metrics(*self._get_member_predictions(index)) for index in range(len(self.members)))

    def _get_member_predictions(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of member `index`, and the labels of the examples that it predicted."""
        if self.judges is None:
            return self.probabilities[index], self.labels
        layers, rows = np.nonzero(self.judges == index)
        return self.probabilities[layers, rows], self.labels[rows]

    @cached_property
    def member_mean(self) -> Metrics:
        """Each metric, averaged over the members."""
        columns = {name: [metrics[name] for metrics in self.member_metrics] for name in self.ensemble}
        return Metrics({name: float(np.array(values, dtype=float).mean()) for name, values in columns.items()})

    @property
    def most_accurate_member(self) -> int | None:
        """Its index, on the evaluated examples. None out of fold, where members are scored on different examples."""
        accuracies = [metrics.accuracy for metrics in self.member_metrics]
        return accuracies.index(max(accuracies)) if self.judges is None else None

    @property
    def accuracy(self) -> float:
        return self.ensemble.accuracy

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval on the ensemble's accuracy."""
        return compute_interval(self.correct, self.examples.group_ids)

    @cached_property
    def _class_counts(self) -> np.ndarray:
        """The class counts of the training split or, if unknown, of the evaluated examples."""
        training_counts = self.training and self.training.class_counts
        return np.array(training_counts) if training_counts else np.bincount(self.labels, minlength=len(self.classes))

    @property
    def commonest(self) -> int:
        """The index of the majority class in training. The lowest index wins ties."""
        return int(self._class_counts.argmax())

    @property
    def baseline(self) -> float:
        """The accuracy of always predicting the majority class."""
        return float((self.labels == self.commonest).mean())

    @property
    def is_uneven(self) -> bool:
        """Whether the classes are imbalanced in the training split or in the evaluated examples."""
        sizes = (counts[counts > 0] for counts in (self._class_counts, np.bincount(self.labels)))
        return any(counts.max() >= MIN_IMBALANCE_RATIO * counts.min() + 2 for counts in sizes)

    @property
    def metric(self) -> str:
        return self.training.metric if self.training else "accuracy"

    @cached_property
    def verdict(self) -> Verdict:
        return build_verdict(self)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes, and a warning about any selection bias."""
        return (*self.notes, *describe_selection_bias(self))

    def to_json(self) -> dict[str, Any]:
        """Return the document that `train`, `evaluate` and `distill` print with `--json`."""
        advice = collect_warnings(self)
        folds = self if self.judges is not None else self.out_of_fold
        best = self.most_accurate_member
        document = {
            "run": self.run,
            "step": self.step,
            "split": self.split,
            "examples": len(self.labels),
            "example_groups": self.examples.group_ids.max() + 1,
            "classes": self.classes,
            "members": [
                asdict(info) | metrics for info, metrics in zip(self.members, self.member_metrics, strict=True)
            ],
            "member_mean": self.member_mean,
            "ensemble": self.ensemble | {"interval": self.interval},
            "gain": {
                "over_mean_member": self.accuracy - self.member_mean.accuracy,
                "over_best_member": None if best is None else self.accuracy - self.member_metrics[best].accuracy,
            },
            "leaderboard": self.leaderboard,
            "baseline": self.baseline,
            "combine": {"name": self.combiner.name} | asdict(self.combiner),
            "verdict": serialize_verdict(self, advice),
            "advice": advice,
        }
        optional = {
            "accuracy_gap": self.accuracy_gap,
            "left_out": self.left_out or None,
            "notes": self.remarks or None,
            "out_of_fold": folds and folds._serialize_out_of_fold(),
            "out_of_bag_accuracy": self.out_of_bag_accuracy,
            "unfamiliar": self.unfamiliar,
            "coverage": self.coverage,
            "seconds": self.seconds,
            "report": self.report,
        }
        return to_json_value(document | {name: value for name, value in optional.items() if value is not None})

    def _serialize_out_of_fold(self) -> dict[str, Any]:
        return {
            "examples": len(self.labels),
            "example_groups": self.examples.group_ids.max() + 1,
            **self.ensemble,
            "interval": self.interval,
            "sentence": self.verdict.sentence,
        }


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. NaN and infinity become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
