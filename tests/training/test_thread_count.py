"""The thread count changes rounding and the feature cache key, so it may not depend on the member count."""

import os

import pytest
from support import train

from ensemble.training.executors.hosts import LocalHost


@pytest.fixture
def requested_counts(working_directory, monkeypatch):
    """Record each thread count requested on 8 cores. TensorFlow's own pool cannot be resized within a process."""
    counts = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(LocalHost, "set_intra_op_threads", lambda _, count: counts.append(count) or count)
    return counts


@pytest.mark.parametrize("options", [{"members": 1}, {"members": 5}, {"folds": 2}])
def test_default_thread_count_is_independent_of_member_count(digits_path, requested_counts, options):
    train(data=digits_path, model="softmax", steps=1, workers=1, **options)
    assert set(requested_counts) == {1}


def test_grown_run_uses_stored_thread_count(digits_path, requested_counts):
    train(data=digits_path, model="softmax", steps=1, members=1, threads=8)
    requested_counts.clear()
    train(resume=True, members=2)
    assert set(requested_counts) == {8}
