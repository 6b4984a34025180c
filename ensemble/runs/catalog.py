"""A run's catalog, which adds the ensemble's scores and fitted selections to the store's."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Self

from ensemble.checkpoint.catalog import Catalog, CheckpointKey
from ensemble.checkpoint.retention import select_best_steps
from ensemble.evaluation.metric_specs import get_ranking_key
from ensemble.options import CombineOptions
from ensemble.runs.config import RunConfig, get_ensemble_keys

_SCORE_SORT_KEY = attrgetter("step", "members")


@dataclass(frozen=True)
class Score:
    """The validation metrics of the ensemble of the first `members` members."""

    step: int
    members: int
    accuracy: float
    nll: float
    balanced_accuracy: float | None = None  # not in format 1
    auroc: float | None = None


@dataclass(frozen=True)
class Selection:
    """An ensemble: checkpoints with weights, a combining rule and a temperature."""

    step: int
    members: int
    combination: CombineOptions
    parts: tuple[CheckpointKey, ...]
    weights: tuple[float, ...] | None = None
    temperature: float = 1.0


@dataclass
class RunCatalog(Catalog):
    scores: list[Score] = field(default_factory=list)  # sorted, for binary search
    fitted: list[Selection] = field(default_factory=list)
    diverged: bool = False

    def __post_init__(self) -> None:
        self.scores.sort(key=_SCORE_SORT_KEY)

    @property
    def entry_count(self) -> int:
        return super().entry_count + len(self.scores)

    def merge(self, added: Self) -> None:
        super().merge(added)
        for score in added.scores:
            insort(self.scores, score, key=_SCORE_SORT_KEY)

    def get_score(self, step: int, members: int) -> Score | None:
        index = bisect_left(self.scores, (step, members), key=_SCORE_SORT_KEY)
        is_match = index < len(self.scores) and _SCORE_SORT_KEY(self.scores[index]) == (step, members)
        return self.scores[index] if is_match else None

    def get_latest_steps(self, members: int) -> list[int]:
        latest_steps = dict(self.checkpoints)
        return [latest_steps.get(member, 0) for member in range(members)]

    def list_unfinished_members(self, config: RunConfig) -> list[int]:
        members = range(config.members)
        return [member for member in members if (member, config.get_total_steps(member)) not in self.scheduled]

    def list_complete_steps(self, config: RunConfig, members: int, scheduled_only: bool = False) -> list[int]:
        """Return the steps at which every checkpoint of the first `members` members exists."""
        return find_complete_steps(config, members, self.scheduled if scheduled_only else self.scheduled | self.between)

    def count_ready_members(self, config: RunConfig) -> int:
        """Return the member count or, while added members catch up, the previous count."""
        if len(config.sizes) == 1:
            return config.members
        return max(config.sizes, key=lambda size: (max(self.list_complete_steps(config, size), default=0), size))

    def list_scores(self, members: int) -> list[Score]:
        return [score for score in self.scores if score.members == members]

    def find_best_step(self, config: RunConfig, members: int) -> int | None:
        scores = filter(None, (self.get_score(step, members) for step in self.list_complete_steps(config, members)))
        ranks = {score.step: get_ranking_key(vars(score), config.metric) for score in scores}
        return next(iter(select_best_steps(ranks)), None)


def find_complete_steps(config: RunConfig, members: int, present: set[CheckpointKey]) -> list[int]:
    candidates = sorted({step for member, step in present if member < members})
    return [step for step in candidates if present.issuperset(get_ensemble_keys(config, step, members))]
