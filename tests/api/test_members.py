import ensemble
from ensemble.api import members
from ensemble.runs.catalog import Selection


def test_repeated_greedy_fit_receives_all_checkpoints(finished_run, monkeypatch):
    candidate_sets = []

    def select_early_checkpoint(selection, candidates, labels):
        candidate_sets.append(set(candidates))
        return Selection(selection.step, selection.members, selection.combination, ((0, 20),), (1.0,))

    monkeypatch.setattr(members, "fit_selection", select_early_checkpoint)
    loaded = ensemble.load()
    for max_members in (1, 2):
        loaded.evaluate(combine="greedy", all_checkpoints=True, max_members=max_members, report=False)
    assert candidate_sets == [{(member, step) for member in range(3) for step in (20, 40, 60)}] * 2
