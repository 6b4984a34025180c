import numpy as np
import pytest
from evaluation.evaluation_factories import (
    any_predictions,
    create_calibrated_predictions,
    create_predictions,
    quick_settings,
)
from hypothesis import given
from scipy import stats
from sklearn.metrics import roc_auc_score

from ensemble.errors import InputError
from ensemble.evaluation.combiners import Combiner, combine
from ensemble.evaluation.predictions import (
    compute_agreement,
    compute_conformal_sets,
    compute_conformal_threshold,
    compute_entropy,
    compute_mutual_information,
    compute_ood_auroc,
)


def compute_mean_kl_divergence(members):
    return stats.entropy(members.astype(float), members.mean(axis=0, dtype=float), axis=2).mean(axis=0)


@quick_settings
@given(any_predictions)
def test_entropy_and_mutual_information_match_scipy(predictions):
    members, _ = predictions
    np.testing.assert_allclose(compute_entropy(members[0]), stats.entropy(members[0], axis=1), atol=1e-5)
    np.testing.assert_allclose(compute_mutual_information(members), compute_mean_kl_divergence(members), atol=1e-5)


def test_mutual_information_of_distinct_one_hot_members_is_weight_entropy():
    members = np.array([[[1.0, 0.0]], [[0.0, 1.0]]])
    assert compute_mutual_information(members, (0.25, 0.75)) == pytest.approx([stats.entropy([0.25, 0.75])])
    assert compute_mutual_information(members, (1, 0)).tolist() == [0]


def test_agreement_uses_ensemble_label_not_majority_vote():
    members = np.array([[[0.55, 0.45]], [[0.55, 0.45]], [[0.1, 0.9]]])
    assert compute_agreement(members, combine(members)) == pytest.approx([1 / 3])


@pytest.mark.parametrize(("examples", "coverage", "rank"), [(9, 0.9, 1), (19, 0.9, 2), (99, 0.75, 25)])
def test_conformal_threshold_has_finite_sample_rank(examples, coverage, rank):
    label_probabilities = np.arange(examples, 0, -1, dtype=np.float32) / 100
    probabilities = np.stack([label_probabilities, 1 - label_probabilities], axis=1)
    threshold = compute_conformal_threshold(probabilities, np.zeros(examples, dtype=int), coverage)
    assert threshold == pytest.approx(rank / 100)
    assert compute_conformal_sets(probabilities, threshold)[:, 0].sum() == examples - rank + 1


@pytest.mark.parametrize("coverage", [0.6, 0.9, 0.99])
def test_conformal_sets_reach_requested_coverage_when_miscalibrated(coverage):
    probabilities, labels = create_calibrated_predictions(20_000)
    probabilities = combine(probabilities[None], Combiner(temperature=0.4))
    sets = compute_conformal_sets(
        probabilities[10_000:], compute_conformal_threshold(probabilities[:10_000], labels[:10_000], coverage)
    )
    error = np.sqrt(2 * coverage * (1 - coverage) / 10_000)
    assert sets[range(10_000), labels[10_000:]].mean() == pytest.approx(coverage, abs=3 * error)


@pytest.mark.parametrize(
    ("coverage", "message"), [(0.99, "at least 99 .* there are 98"), (1, "between 0 and 1"), (0, "between")]
)
def test_unattainable_coverage_is_rejected(coverage, message):
    with pytest.raises(InputError, match=message):
        compute_conformal_threshold(*create_calibrated_predictions(98), coverage)


def test_auroc_matches_scikit_learn():
    familiar, unfamiliar = create_predictions(margin=4)[0], create_predictions(examples=70, seed=1, margin=0)[0]
    both = np.concatenate([familiar, unfamiliar], axis=1)
    scores = {
        "entropy": stats.entropy(both.mean(axis=0), axis=1),
        "disagreement": compute_mean_kl_divergence(both),
        "confidence": -both.mean(axis=0).max(axis=1),
    }
    expected = {name: roc_auc_score(np.arange(270) >= 200, score) for name, score in scores.items()}
    assert compute_ood_auroc(familiar, unfamiliar, Combiner()) == pytest.approx(expected, abs=1e-4)


def test_auroc_counts_ties_as_half():
    uniform = np.full((2, 5, 2), 0.5)
    assert set(compute_ood_auroc(uniform, uniform, Combiner()).values()) == {0.5}
