"""Retention rules: pure functions that select the steps to keep."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ensemble.checkpoint.catalog import CheckpointKey


@dataclass(frozen=True)
class RetentionPolicy:
    keep: int = 10  # 0 keeps all
    milestones: bool = True


def select_recent_steps(steps: Iterable[int], keep: int) -> list[int]:
    return sorted(steps)[-keep:]


def select_milestone_steps(steps: Iterable[int]) -> list[int]:
    """Select steps 1,000, 2,000, 4,000 and so on."""
    return [step for step in steps if step % 1000 == 0 and (step // 1000).bit_count() == 1]


def select_best_steps(ranks: Mapping[int, Any]) -> list[int]:
    """Select the step with the highest rank, the earliest in a tie. NaN ranks are ignored."""
    ranked = sorted(step for step, rank in ranks.items() if rank == rank)
    return [max(ranked, key=ranks.__getitem__)] if ranked else []


def apply_step_rules(scheduled: Iterable[CheckpointKey], retention: RetentionPolicy) -> dict[str, list[CheckpointKey]]:
    """Return the keys retained by each rule that depends only on a member's step numbers."""
    steps_by_member = defaultdict(list)
    retained: dict[str, list[CheckpointKey]] = defaultdict(list)
    for member, step in scheduled:
        steps_by_member[member].append(step)
    for member, steps in steps_by_member.items():
        retained["recent"] += [(member, step) for step in select_recent_steps(steps, retention.keep)]
        if retention.milestones:
            retained["milestone"] += [(member, step) for step in select_milestone_steps(steps)]
    return retained


def collect_retention_reasons(
    existing_keys: set[CheckpointKey], keys_by_rule: Mapping[str, Iterable[CheckpointKey]]
) -> dict[CheckpointKey, list[str]]:
    """Return the names of the rules that retain each key. A key that is absent from the result can be pruned."""
    reasons = defaultdict(list)
    for rule, keys in keys_by_rule.items():
        for key in existing_keys.intersection(keys):
            reasons[key].append(rule)
    return dict(reasons)
