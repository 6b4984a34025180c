"""Memory must be proportional to members × examples × classes, with no classes × classes array."""

import json
import tracemalloc

import numpy as np
import pytest
from evaluation.evaluation_factories import create_evaluation, quick_settings
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from ensemble.evaluation.combiners import Combiner, combine
from ensemble.evaluation.metrics import find_best_class_order
from ensemble.evaluation.predictions import compute_mutual_information
from ensemble.reporting.html.report import write_report

CLASS_COUNT = 10_000
MAX_BYTES = CLASS_COUNT**2 // 2  # less than one boolean classes × classes array


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_report_on_10000_classes_has_sparse_confusion_matrix(tmp_path):
    labels = np.arange(30) * 300
    predicted = np.where(np.arange(30) < 3, 9999, labels)
    probabilities = np.full((2, 30, CLASS_COUNT), 0.1 / (CLASS_COUNT - 1), np.float32)
    probabilities[:, np.arange(30), predicted] = 0.9
    evaluation = create_evaluation(probabilities, labels, validation=(probabilities, labels))
    assert measure_peak_bytes(lambda: write_report(evaluation, tmp_path / "report.html")) < MAX_BYTES
    document = json.loads((tmp_path / "report.json").read_text())
    assert document["confusion"] is None and len(document["per_class"]) == CLASS_COUNT
    assert document["confusion_cells"] == np.column_stack([labels, predicted, np.ones(30)]).tolist()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3_000_000


def test_best_order_of_10000_classes_is_sparse():
    predicted, labels, expected = np.array([0, 9999, 5]), np.array([9999, 0, 5]), np.arange(CLASS_COUNT)
    expected[predicted] = labels
    assert find_best_class_order(predicted, labels, CLASS_COUNT).tolist() == expected.tolist()
    assert measure_peak_bytes(lambda: find_best_class_order(predicted, labels, CLASS_COUNT)) < MAX_BYTES


@quick_settings
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=20))
def test_best_order_is_an_optimal_permutation(pairs):
    predicted, labels = np.array(pairs, int).reshape(-1, 2).T
    counts = np.eye(6) / 7
    np.add.at(counts, (predicted, labels), 1)
    order = find_best_class_order(predicted, labels, 6)
    assert sorted(order) == list(range(6))
    assert np.isclose(counts[range(6), order].sum(), counts[linear_sum_assignment(counts, maximize=True)].sum())


@pytest.mark.parametrize("combiner", [Combiner(), Combiner("logits", temperature=2), Combiner("vote")])
def test_combine_in_blocks_equals_single_rows_and_allocates_only_its_result(combiner):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(CLASS_COUNT), (2, 300)).astype(np.float32)
    expected = np.concatenate([combine(probabilities[:, [row]], combiner) for row in range(300)])
    np.testing.assert_array_equal(combine(probabilities, combiner), expected)
    assert measure_peak_bytes(lambda: combine(probabilities, combiner)) < 2 * expected.nbytes
    assert measure_peak_bytes(lambda: compute_mutual_information(probabilities)) < expected.nbytes
