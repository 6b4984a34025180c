import math

import pytest

from ensemble.checkpoint.retention import (
    RetentionPolicy,
    apply_step_rules,
    collect_retention_reasons,
    select_best_steps,
    select_milestone_steps,
    select_recent_steps,
)


@pytest.mark.parametrize(
    ("steps", "keep", "expected"),
    [([1, 2, 3], 2, [2, 3]), ([3, 1, 2], 1, [3]), ([1, 2], 5, [1, 2]), ([1, 2, 3], 0, [1, 2, 3]), ([], 2, [])],
)
def test_select_recent_steps(steps, keep, expected):
    assert select_recent_steps(steps, keep) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(range(0, 9001, 500), [1000, 2000, 4000, 8000]), ([1024, 1001], []), ([64000], [64000])],
)
def test_select_milestone_steps(steps, expected):
    assert select_milestone_steps(steps) == expected


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ({1: 0.2, 2: 0.9, 3: 0.5}, [2]),
        ({3: 0.9, 1: 0.9}, [1]),
        ({1: (0.9, -2), 2: (0.9, -1)}, [2]),
        ({1: math.nan, 2: -5.0}, [2]),
        ({1: math.nan}, []),
        ({}, []),
    ],
)
def test_select_best_steps(ranks, expected):
    assert select_best_steps(ranks) == expected


def test_rules_apply_per_member_and_all_reasons_are_reported():
    keys = {(0, 500), (0, 1000), (0, 1500), (1, 500), (1, 1000)}
    reasons = collect_retention_reasons(keys, apply_step_rules(keys, RetentionPolicy(keep=1)) | {"pinned": [(1, 7)]})
    assert reasons == {(0, 1000): ["milestone"], (0, 1500): ["recent"], (1, 1000): ["recent", "milestone"]}
    assert "milestone" not in apply_step_rules(keys, RetentionPolicy(milestones=False))
