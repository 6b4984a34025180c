import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs.run_factories import create_model_config, create_run_config

from ensemble.checkpoint.retention import RetentionPolicy, apply_step_rules
from ensemble.options import CombineOptions
from ensemble.runs.catalog import RunCatalog, Score, Selection
from ensemble.runs.config import get_next_save_step
from ensemble.runs.retention import RETENTION_RULES, find_unscored_steps


def create_catalog(*steps_by_member, best=None, **fields):
    """Score every step that all members have. Later steps score higher, and step `best` highest."""
    shared = set.intersection(*map(set, steps_by_member))
    scores = [Score(step, len(steps_by_member), 1 if step == best else step / 1e6, 0) for step in shared]
    scheduled = {(member, step) for member, steps in enumerate(steps_by_member) for step in steps}
    return RunCatalog(scheduled=scheduled, scores=scores, **fields)


def find_prunable_keys(config, catalog):
    retained = [*apply_step_rules(catalog.scheduled, RetentionPolicy(config.keep, config.milestones)).values()]
    return set(catalog.checkpoints).difference(*retained, *(rule(config, catalog) for rule in RETENTION_RULES.values()))


def list_retained_steps(config, catalog, member=0):
    return [
        step
        for owner, step in sorted(set(catalog.checkpoints) - find_prunable_keys(config, catalog))
        if owner == member
    ]


STEPS = range(500, 6001, 500)
FITTED = Selection(6000, 2, CombineOptions(combine="greedy"), ((0, 1500),))


@pytest.mark.parametrize(
    ("rule", "config", "catalog", "expected"),
    [
        ("snapshot", create_run_config(), create_catalog(STEPS, STEPS), []),
        (
            "snapshot",
            create_run_config(create_model_config(3000), sizes=(1,), cycles=3),
            create_catalog(STEPS),
            [(0, 1000), (0, 2000)],
        ),
        ("newest", create_run_config(), create_catalog([500, 1000], [500]), [(0, 500), (0, 1000), (1, 500)]),
        (
            "newest",
            create_run_config(),
            create_catalog([500], [500], between={(1, 510)}),
            [(0, 500), (1, 500), (1, 510)],
        ),
        ("best", create_run_config(), create_catalog(STEPS, STEPS, best=1500), [(0, 1500), (1, 1500)]),
        ("best", create_run_config(), create_catalog([500], []), []),
        ("pinned", create_run_config(), create_catalog(STEPS, STEPS, pins=[3000]), [(0, 3000), (1, 3000)]),
        (
            "pinned",
            create_run_config(create_model_config(700), create_model_config()),
            create_catalog([700], STEPS, pins=[3000]),
            [(0, 700), (1, 3000)],
        ),
        ("unscored", create_run_config(), create_catalog([500, 1000], [500]), [(0, 1000), (1, 1000)]),
        ("unscored", create_run_config(), create_catalog([500, 1000], [1000]), []),
        ("fitted", create_run_config(), create_catalog(STEPS, STEPS, fitted=[FITTED]), [(0, 1500)]),
    ],
)
def test_retention_rule_selects_expected_keys(rule, config, catalog, expected):
    assert sorted(set(RETENTION_RULES[rule](config, catalog))) == expected


@pytest.mark.parametrize(
    ("config", "catalog", "expected"),
    [
        (create_run_config(), create_catalog(STEPS, STEPS), [1000, 2000, 4000, 5500, 6000]),
        (create_run_config(milestones=False), create_catalog(STEPS, STEPS), [5500, 6000]),
        (create_run_config(keep=0), create_catalog(STEPS, STEPS), list(STEPS)),
        (create_run_config(milestones=False), create_catalog(STEPS, STEPS, best=1500), [1500, 5500, 6000]),
        (create_run_config(milestones=False), create_catalog(STEPS, STEPS, pins=[3000]), [3000, 5500, 6000]),
        (create_run_config(milestones=False), create_catalog(STEPS, STEPS, fitted=[FITTED]), [1500, 5500, 6000]),
        (
            create_run_config(milestones=False, keep=1),
            create_catalog(STEPS, range(500, 4501, 500)),
            [4500, 5000, 5500, 6000],
        ),
        (
            create_run_config(milestones=False),
            create_catalog(STEPS, STEPS, between={(0, 5700), (0, 6100), (0, 6200)}),
            [5500, 6000, 6200],
        ),
        (
            create_run_config(create_model_config(6000), milestones=False, keep=1, cycles=3),
            create_catalog(STEPS, STEPS),
            [2000, 4000, 6000],
        ),
    ],
)
def test_retained_steps_follow_the_policy(config, catalog, expected):
    assert list_retained_steps(config, catalog) == expected


def test_previous_ensemble_retains_best_step_while_added_members_catch_up():
    config = create_run_config(create_model_config(6000), sizes=(2, 3), keep=1, milestones=False)
    catalog = create_catalog([1500, 6000], [1500, 6000], best=1500)
    catalog.merge(RunCatalog({(2, 500), (2, 1000), (2, 1500), (2, 2000)}, scores=[Score(1500, 3, 0, 0)]))
    assert catalog.count_ready_members(config) == 2
    assert list_retained_steps(config, catalog) == [1500, 6000]
    assert list_retained_steps(config, catalog, member=2) == [1500, 2000]


@given(
    keep=st.integers(1, 3),
    moves=st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.floats(0, 1), st.booleans()), max_size=60),
)
def test_pruning_after_every_save_retains_exactly_the_required_steps(keep, moves):
    config, catalog = create_run_config(sizes=(3,), keep=keep), RunCatalog()
    saved_steps, accuracies = [[], [], []], {}
    for member, stops_early, accuracy, is_pinned in moves:
        latest_step = catalog.get_latest_steps(3)[member]
        next_step = get_next_save_step(config, member, latest_step)
        catalog.add((member, latest_step + 1 if stops_early else next_step), not stops_early)
        saved_steps[member] += [] if stops_early else [next_step]
        catalog.remove(find_prunable_keys(config, catalog))  # as an external `prune` might, before the step is scored
        for step in set(find_unscored_steps(config, catalog)) & set(
            catalog.list_complete_steps(config, 3, scheduled_only=True)
        ):
            catalog.scores.append(Score(step, 3, accuracy, -step))
            catalog.pins += [step] * is_pinned
            accuracies[step] = accuracy
        catalog.remove(find_prunable_keys(config, catalog))

        shared = min(saved_steps, key=len)
        assert sorted(accuracies) == shared
        best = [max(accuracies, key=lambda step: (accuracies[step], step))] if accuracies else []
        for member_index, steps in enumerate(saved_steps):
            milestones = [step for step in steps if step in (1000, 2000, 4000, 8000, 16000)]
            required = {*steps[-keep:], *milestones, *best, *catalog.pins, *shared[-1:], *steps[len(shared) :]}
            assert {step for owner, step in catalog.scheduled if owner == member_index} == required
            assert sum(owner == member_index for owner, _ in catalog.between) <= 1
