from itertools import combinations

import numpy as np
import pytest
from evaluation.evaluation_factories import (
    any_predictions,
    create_binary_predictions,
    create_evaluation,
    create_predictions,
    create_training_summary,
    quick_settings,
)
from hypothesis import given
from scipy.spatial.distance import pdist, squareform
from sklearn.calibration import calibration_curve
from sklearn.metrics import (
    average_precision_score,
    confusion_matrix,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
    roc_curve,
)

from ensemble.evaluation.analysis import analyze_binary_classification
from ensemble.evaluation.diagnostics import (
    compute_accuracy_by_coverage,
    compute_class_scores,
    compute_confusion_matrix,
    compute_pairwise_disagreement,
    compute_reliability_bins,
    find_confident_errors,
    find_disputed_examples,
    score_ensemble_sizes,
)
from ensemble.evaluation.metrics import compute_metrics
from ensemble.evaluation.predictions import compute_mutual_information


def average_subset_scores(members, labels, size):
    scores = [compute_metrics(np.mean(subset, axis=0), labels) for subset in combinations(members, size)]
    return np.mean([(score.accuracy, score.nll) for score in scores], axis=0)


@quick_settings
@given(any_predictions)
def test_size_scores_average_all_subsets_of_small_ensemble(predictions):
    points = score_ensemble_sizes(*predictions)
    assert [point.members for point in points] == list(range(1, len(predictions[0]) + 1))
    for point in points:
        assert (point.accuracy, point.nll) == pytest.approx(
            average_subset_scores(*predictions, point.members), abs=1e-5
        )
    member_metrics = [compute_metrics(member, predictions[1]) for member in predictions[0]]
    for name in ("accuracy", "nll"):
        values = [getattr(metrics, name) for metrics in member_metrics]
        assert getattr(points[0], f"{name}_range") == pytest.approx((min(values), max(values)), abs=1e-5)


def test_size_scores_of_large_ensemble_are_sampled_with_exact_endpoints():
    members, labels = create_predictions(members=30)
    points = score_ensemble_sizes(members, labels)
    assert len(points) <= 15
    assert max(point.subsets for point in points) <= 30
    for point, size, tolerance in ((points[0], 1, 1e-6), (points[1], 2, 0.01), (points[-1], 30, 1e-6)):
        assert (point.accuracy, point.nll) == pytest.approx(average_subset_scores(members, labels, size), abs=tolerance)


@quick_settings
@given(any_predictions)
def test_pairwise_disagreement_is_the_hamming_distance(predictions):
    predicted = predictions[0].argmax(axis=2)
    np.testing.assert_allclose(compute_pairwise_disagreement(predicted), squareform(pdist(predicted, "hamming")))


def test_reliability_bins_match_scikit_learn_and_sum_to_ece():
    (probabilities, *_), labels = create_predictions()
    bins = compute_reliability_bins(probabilities, labels)
    expected = calibration_curve(probabilities.argmax(axis=1) == labels, probabilities.max(axis=1), n_bins=15)
    np.testing.assert_allclose([(item.accuracy, item.confidence) for item in bins], np.transpose(expected))
    gaps = sum(item.examples * abs(item.accuracy - item.confidence) for item in bins)
    assert compute_metrics(probabilities, labels).ece == pytest.approx(gaps / len(labels))


def test_least_confident_examples_are_rejected_first():
    probabilities = np.array([[0.6, 0.4], [0.9, 0.1], [0.2, 0.8], [0.45, 0.55]])
    points = compute_accuracy_by_coverage(probabilities, np.zeros(4, dtype=int))
    actual = [(point.coverage, point.accuracy, point.errors, point.threshold) for point in points]
    np.testing.assert_allclose(actual, [(1, 0.5, 2, 0.55), (0.75, 2 / 3, 1, 0.6), (0.5, 0.5, 1, 0.8)])


def test_confusion_precision_and_recall_match_scikit_learn_with_absent_classes():
    (probabilities, *_), labels = create_predictions(examples=60, classes=40)
    predicted = probabilities.argmax(axis=1)
    matrix = compute_confusion_matrix(predicted, labels.astype(np.uint8), 40)
    for class_indices in (np.arange(40), np.arange(1, 40, 2)):
        expected = confusion_matrix(labels, predicted, labels=class_indices)
        np.testing.assert_array_equal(matrix.to_dense(class_indices), expected)
    precision, recall, _, support = precision_recall_fscore_support(
        labels, predicted, labels=range(40), zero_division=np.nan
    )
    actual = [
        (item.precision, item.recall, item.examples) for item in compute_class_scores(predicted, labels, "x" * 40)
    ]
    np.testing.assert_allclose(np.array(actual, dtype=float).T, [precision, recall, support])
    errors = np.bincount(labels[predicted != labels], minlength=40)
    assert [item.errors for item in compute_class_scores(predicted, labels, "x" * 40)] == errors.tolist()


def test_confident_errors_and_disputed_examples_are_ranked():
    label_probabilities = np.array([[0.9, 0.05, 0.3, 0.99, 0.001, 0.6], [0.9, 0.02, 0.01, 0.1, 0.002, 0.45]])
    members, labels = np.stack([label_probabilities, 1 - label_probabilities], axis=2), np.zeros(6, dtype=int)
    assert find_confident_errors(members.mean(axis=0), labels).tolist() == [4, 1, 2]
    assert find_disputed_examples(members.argmax(axis=2), compute_mutual_information(members)).tolist() == [3, 5]


def test_identical_members_have_constant_accuracy_by_size():
    points = score_ensemble_sizes(*create_binary_predictions(*[[True, True, False, True]] * 8))
    assert {point.accuracy for point in points} == {0.75}


def create_binary_evaluation(seed, **fields):
    """Class 0 is the minority class in training."""
    validation = create_predictions(classes=2, margin=1, seed=9)
    return create_evaluation(
        *create_predictions(classes=2, margin=1, seed=seed),
        training=create_training_summary((10, 90)),
        **{"validation": validation} | fields,
    )


def test_binary_curves_match_scikit_learn():
    evaluation = create_binary_evaluation(0)
    actual, is_positive, scores = (
        analyze_binary_classification(evaluation),
        evaluation.labels == 0,
        evaluation.combined[:, 0],
    )
    curve = [(point.false_positive_rate, point.recall, point.threshold) for point in actual.curve]
    np.testing.assert_allclose(curve, np.transpose(roc_curve(is_positive, scores, drop_intermediate=False))[1:])
    assert (actual.positive, actual.average_precision) == (
        "0",
        pytest.approx(average_precision_score(is_positive, scores)),
    )
    for row in actual.thresholds:
        predicted = scores >= row.validation.threshold
        assert (row.evaluated.recall, row.evaluated.precision) == (
            recall_score(is_positive, predicted),
            precision_score(is_positive, predicted),
        )


def test_threshold_is_highest_that_reaches_target_recall_on_validation():
    rows, other_rows = (analyze_binary_classification(create_binary_evaluation(seed)).thresholds for seed in (0, 1))
    assert [row.validation for row in rows] == [row.validation for row in other_rows]
    members, labels = create_binary_evaluation(0).validation
    scores = members.mean(axis=0, dtype=float).astype(np.float32)[labels == 0, 0]
    assert [row.wanted_recall for row in rows] == [0.8, 0.9, 0.95, 0.99]
    for row in rows:
        assert (
            (scores >= row.validation.threshold).mean()
            >= row.wanted_recall
            > (scores > row.validation.threshold).mean()
        )
    assert analyze_binary_classification(create_binary_evaluation(0, validation=None)).thresholds == []
