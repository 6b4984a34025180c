import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble import InputError
from ensemble.data.splits import assign_folds


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(2, 7), st.integers(0, 99))
def test_folds_are_stratified_and_nonempty(sizes, folds, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    folds = min(folds, len(labels))
    assigned = assign_folds(labels, np.arange(len(labels)), folds)
    counts = np.array([np.bincount(assigned[labels == label], minlength=folds) for label in range(len(sizes))])
    assert np.ptp(counts, axis=1).max() <= 1 and counts.sum(axis=0).min() > 0


@given(st.integers(2, 5), st.integers(0, 99))
def test_group_stays_in_one_fold_and_no_fold_is_empty(folds, seed):
    rng = np.random.default_rng(seed)
    group_ids = np.concatenate([np.arange(folds), rng.integers(12, size=60)])
    assigned = assign_folds(rng.integers(3, size=len(group_ids)), group_ids, folds)
    assert all(len(set(assigned[group_ids == group_id])) == 1 for group_id in set(group_ids))
    assert set(assigned) == set(range(folds))


def test_more_folds_than_groups_are_rejected():
    with pytest.raises(InputError, match="there are 2"):
        assign_folds(np.arange(10) % 2, np.arange(10) // 5, 3)
