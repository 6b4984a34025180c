import numpy as np
import pytest
from evaluation.evaluation_factories import any_predictions, create_evaluation, create_predictions, quick_settings
from hypothesis import given
from scipy.special import softmax

from ensemble.evaluation.analysis import analyze_evaluation
from ensemble.evaluation.combiners import Combiner
from ensemble.evaluation.label_audit import Audit, estimate_label_error_probabilities, find_label_errors


def inject_label_noise(rate, classes=5, margin=3.5, examples=1000, temperature=1.0, seed=0):
    """Return probabilities, labels with a fraction `rate` of random errors, and the mask of those errors."""
    rng = np.random.default_rng(seed)
    true_labels = rng.integers(classes, size=examples)
    logits = margin * (rng.normal(size=(examples, classes)) + margin * np.eye(classes)[true_labels])
    is_noisy = np.arange(examples) < rate * examples
    labels = (true_labels + is_noisy * rng.integers(1, classes, examples)) % classes
    return softmax(logits / temperature, axis=1), labels, is_noisy


@pytest.mark.parametrize(("classes", "margin"), [(2, 3.5), (5, 3.5), (100, 4.5)])
@pytest.mark.parametrize("temperature", [1, 4])
@pytest.mark.parametrize("rate", [0.1, 0.25])
def test_injected_label_errors_are_detected_at_any_temperature(classes, margin, temperature, rate):
    probabilities, labels, is_noisy = inject_label_noise(rate, classes, margin, temperature=temperature)
    rows, scores = find_label_errors(probabilities, labels)
    assert is_noisy[rows].sum() >= max(0.9 * is_noisy.sum(), 0.85 * len(rows))
    assert scores.tolist() == sorted(scores, reverse=True)


def test_pairwise_label_noise_is_detected_even_if_members_learned_it():
    probabilities, true_labels, _ = inject_label_noise(0)
    is_noisy = (true_labels == 0) & (np.arange(1000) < 200)
    biased_probabilities = probabilities + 0.2 * probabilities[:, :1] * np.array([-1, 1, 0, 0, 0])
    rows, _ = find_label_errors(biased_probabilities, np.where(is_noisy, 1, true_labels))
    assert is_noisy[rows].sum() >= 0.85 * max(is_noisy.sum(), len(rows))


def test_error_probabilities_sum_to_label_error_count():
    probabilities, labels, is_noisy = inject_label_noise(0.1, margin=2, examples=5000)
    assert estimate_label_error_probabilities(probabilities, labels).sum() == pytest.approx(is_noisy.sum(), rel=0.15)


def test_list_extends_to_low_probabilities_while_expected_precision_is_high():
    _, scores = find_label_errors(*inject_label_noise(0.25, margin=3)[:2])
    assert 0.02 <= scores.min() < 0.25 and scores.mean() >= 0.9


def test_difficult_clean_dataset_has_few_false_positives():
    probabilities, labels, _ = inject_label_noise(0, margin=2)
    assert (probabilities.argmax(axis=1) != labels).sum() > 150
    assert len(find_label_errors(probabilities, labels)[0]) <= 15


@pytest.mark.parametrize("margin", [1, 1.5])
@pytest.mark.parametrize("temperature", [1, 0.3])
def test_errors_of_inaccurate_members_are_not_listed(margin, temperature):
    probabilities, labels, _ = inject_label_noise(0, margin=margin, temperature=temperature)
    assert (probabilities.argmax(axis=1) != labels).sum() > 300
    assert len(find_label_errors(probabilities, labels)[0]) <= 3


@pytest.mark.parametrize("combiner", [Combiner(), Combiner("vote"), Combiner(temperature=20)])
@pytest.mark.parametrize(("margin", "injected_count"), [(5, 20), (3, 5)])
def test_report_and_audit_flag_same_injected_errors(combiner, margin, injected_count):
    members, labels = create_predictions(examples=1000, classes=5, margin=margin)
    injected_rows = np.argsort(members.mean(axis=0).min(axis=1))[:injected_count]
    labels[injected_rows] = members.mean(axis=0).argmin(axis=1)[injected_rows]
    reported = (
        analyze_evaluation(create_evaluation(members, labels, combiner=combiner))
        .notable_examples["suspect_labels"]
        .tolist()
    )
    audit = Audit("data", create_evaluation(members, labels), ["train"] * 1000, [])
    assert reported == [finding.index for finding in audit.wrong_labels]
    assert set(injected_rows) <= set(reported) and len(reported) <= injected_count + 10


def test_single_label_error_is_flagged():
    assert find_label_errors(*inject_label_noise(0.001, margin=6)[:2])[0].tolist() == [0]


def test_chance_level_members_flag_no_labels():
    members, labels = create_predictions(examples=1000, margin=0)
    assert len(find_label_errors(members[0], labels)[0]) == 0


@quick_settings
@given(any_predictions)
def test_scores_are_probabilities_and_suggestions_differ_from_labels(predictions):
    probabilities, labels = predictions[0][0], predictions[1]
    scores = estimate_label_error_probabilities(probabilities, labels)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert (probabilities.argmax(axis=1) != labels)[find_label_errors(probabilities, labels)[0]].all()
