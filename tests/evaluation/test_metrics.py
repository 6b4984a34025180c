import numpy as np
import pytest
from evaluation.evaluation_factories import (
    any_predictions,
    create_evaluation,
    create_predictions,
    create_training_summary,
    quick_settings,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as sklearn
from sklearn.dummy import DummyClassifier

from ensemble.errors import InputError
from ensemble.evaluation.metric_specs import METRICS
from ensemble.evaluation.metrics import compute_metrics, compute_wilson_interval, run_mcnemar_test


@quick_settings
@given(any_predictions)
def test_metrics_match_scikit_learn(predictions):
    probabilities, labels = predictions[0][0].astype(float), predictions[1]
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    classes = range(probabilities.shape[1])
    metrics = compute_metrics(probabilities, labels)
    assert metrics.accuracy == pytest.approx(sklearn.accuracy_score(labels, probabilities.argmax(axis=1)))
    assert metrics.errors == sklearn.zero_one_loss(labels, probabilities.argmax(axis=1), normalize=False)
    assert metrics.nll == pytest.approx(sklearn.log_loss(labels, probabilities, labels=classes))
    brier = sklearn.brier_score_loss(labels, probabilities, labels=classes, scale_by_half=False)
    assert metrics.brier == pytest.approx(brier)


@quick_settings
@given(any_predictions, st.booleans())
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_class_averaged_metrics_match_scikit_learn(predictions, with_ties):
    probabilities, labels = predictions[0][0].round(1 if with_ties else 9), predictions[1]
    metrics, predicted, present = (
        compute_metrics(probabilities, labels),
        probabilities.argmax(axis=1),
        np.unique(labels),
    )
    assert metrics.balanced_accuracy == pytest.approx(sklearn.balanced_accuracy_score(labels, predicted))
    assert metrics.macro_f1 == pytest.approx(sklearn.f1_score(labels, predicted, average="macro"))
    if len(present) == 1:
        assert metrics.auroc is None
    else:
        assert metrics.auroc == pytest.approx(
            sklearn.roc_auc_score(labels[:, None] == present, probabilities[:, present])
        )


def test_majority_class_baseline_matches_scikit_learn():
    members, labels = create_predictions()
    minority_class = np.bincount(labels).argmin()
    training_labels = np.repeat(range(4), 10 + 5 * (np.arange(4) == minority_class))
    expected = DummyClassifier().fit(training_labels, training_labels).score(labels, labels)
    training = create_training_summary(np.bincount(training_labels).tolist())
    assert create_evaluation(members, labels, training=training).to_json()["baseline"] == expected < 0.25
    assert create_evaluation(members, labels).baseline == DummyClassifier().fit(labels, labels).score(labels, labels)


def test_ece_matches_manual_calculation():
    # The top bin holds 1 and 0.94, one of them correct. 0.9 (correct) and 0.55 (incorrect) have separate bins.
    probabilities = np.array([[1, 0], [0.94, 0.06], [0.1, 0.9], [0.55, 0.45]])
    assert compute_metrics(probabilities, np.array([0, 1, 1, 1])).ece == pytest.approx((0.94 + 0.1 + 0.55) / 4)


def test_zero_label_probability_has_finite_loss():
    metrics = compute_metrics(np.array([[1, 0]], dtype=np.float32), np.array([1], dtype=np.uint8))
    assert (metrics.nll, metrics.brier, metrics.ece) == pytest.approx((30 * np.log(10), 2, 1))


def test_empty_input_is_rejected():
    with pytest.raises(InputError, match="no examples"):
        compute_metrics(np.zeros((0, 3)), np.zeros(0, dtype=int))


@pytest.mark.parametrize(("correct_count", "total"), [(0, 1), (0, 9), (7, 10), (9963, 10_000), (50, 50)])
def test_wilson_interval_matches_scipy(correct_count, total):
    expected = binomtest(correct_count, total).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count, total) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("first", "second"), [(1, 0), (0, 6), (4, 4), (15, 5), (300, 360), (20_000, 19_500)])
def test_mcnemar_matches_scipy(first, second):
    counts = [first, second, 30, 7]
    test = run_mcnemar_test(
        np.repeat([True, False, True, False], counts), np.repeat([False, True, True, False], counts)
    )
    assert (test.only_first, test.only_second) == (first, second)
    assert test.p_value == pytest.approx(binomtest(first, first + second).pvalue)


def test_identical_predictions_have_p_value_of_one():
    correct = np.array([True, False])
    assert run_mcnemar_test(correct, correct).p_value == 1


def test_metrics_are_keys_and_attributes_with_specs():
    metrics = compute_metrics(np.array([[0.9, 0.1], [0.8, 0.2]]), np.array([0, 1]))
    assert list(metrics) == list(METRICS)
    assert metrics.accuracy == metrics["accuracy"] == 0.5
    assert not hasattr(metrics, "precision")
