import numpy as np
import pytest
from evaluation.evaluation_factories import (
    any_predictions,
    create_binary_predictions,
    create_calibrated_predictions,
    create_evaluation,
    create_predictions,
    quick_settings,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ensemble.errors import InputError
from ensemble.evaluation.calibration import (
    fit_greedy_weights,
    fit_temperature,
    get_fitting_slice,
    get_holdout_slice,
    recommend_combiner,
)
from ensemble.evaluation.combiners import Combiner, apply_temperature, combine
from ensemble.evaluation.metrics import compute_metrics


@pytest.mark.parametrize("count", [0, 1, 2, 7, 5000])
def test_fitting_and_holdout_slices_partition_validation(count):
    rows = list(range(count))
    assert rows[get_fitting_slice(count)] + rows[get_holdout_slice(count)] == rows
    assert len(rows[get_holdout_slice(count)]) == count // 2


def test_greedy_weights_match_known_optimum():
    # The best mixture gives the first three examples 0.75: 0.9 × 13/16 + 0.1 × 3/16.
    label_probabilities = np.array([[0.9, 0.9, 0.9, 0.1], [0.1, 0.1, 0.1, 0.9], [0.1, 0.1, 0.1, 0.1]])
    weights = fit_greedy_weights(
        np.stack([label_probabilities, 1 - label_probabilities], axis=2), np.zeros(4, dtype=int)
    )
    assert weights.tolist() == [13 / 16, 3 / 16, 0]


@quick_settings
@given(any_predictions, st.none() | st.integers(1, 3))
def test_greedy_respects_max_members_and_is_no_worse_than_any_candidate(predictions, max_members):
    candidates, labels = predictions
    weights = fit_greedy_weights(candidates, labels, max_members)
    assert np.count_nonzero(weights) <= (max_members or len(candidates))
    mixed = compute_metrics(combine(candidates, Combiner(weights=tuple(weights))), labels)
    assert mixed.nll <= min(compute_metrics(candidate, labels).nll for candidate in candidates) + 1e-6


@pytest.mark.parametrize("distortion", [0.4, 1, 3])
def test_temperature_inverts_distortion_and_matches_scipy(distortion):
    probabilities, labels = create_calibrated_predictions(5000)
    distorted = apply_temperature(probabilities, distortion)

    def compute_loss(temperature):
        return -log_softmax(np.log(distorted.astype(float)) / temperature, axis=1)[range(5000), labels].mean()

    actual = fit_temperature(distorted, labels)
    assert actual == pytest.approx(minimize_scalar(compute_loss, bounds=(0.1, 10)).x, rel=0.01)
    assert actual == pytest.approx(1 / distortion, rel=0.06)


@pytest.mark.parametrize(("examples", "confidence"), [(1, 0.9), (10, 0.9), (2500, 0.999), (2500, 1.0)])
def test_temperature_is_regularized_without_errors(examples, confidence):
    probabilities = np.tile([confidence, 1 - confidence], (examples, 1))
    assert 0.6 < fit_temperature(probabilities, np.zeros(examples, dtype=int)) < 1.001


def test_temperature_is_bounded_at_zero_accuracy():
    assert fit_temperature(np.tile([1.0, 0.0], (100, 1)), np.ones(100, dtype=int)) == pytest.approx(20, 1e-3)


def test_fitting_requires_examples_and_positive_max_members():
    members, labels = create_predictions()
    with pytest.raises(InputError, match="there are none"):
        fit_temperature(members[0, :0], labels[:0])
    with pytest.raises(InputError, match="there are none"):
        fit_greedy_weights(members[:, :0], labels[:0])
    with pytest.raises(InputError, match="at least one member"):
        fit_greedy_weights(members, labels, max_members=0)


def get_recommendation(members, labels):
    return recommend_combiner(create_evaluation(members[:, :50], labels[:50], validation=(members, labels)))


@pytest.mark.parametrize("seed", range(5))
def test_mean_is_recommended_if_already_calibrated(seed):
    probabilities, labels = create_calibrated_predictions(600, seed=seed)
    assert get_recommendation(np.stack([probabilities] * 3), labels).selected.flags == "--combine mean"


def test_calibration_is_recommended_for_an_underconfident_ensemble():
    probabilities, labels = create_calibrated_predictions(2000)
    recommendation = get_recommendation(np.stack([apply_temperature(probabilities, 3)] * 3), labels)
    assert recommendation.sentence.startswith("Use --combine mean --calibrate")
    assert len(recommendation.candidates) == 8


def test_greedy_is_recommended_when_most_members_are_noise():
    probabilities, labels = create_calibrated_predictions(2000)
    noise = [create_calibrated_predictions(2000, seed=seed)[0] for seed in (1, 2)]
    assert get_recommendation(np.stack([probabilities, *noise]), labels).selected.flags == "--combine greedy"


def test_gain_on_fitting_half_only_is_not_recommended():
    is_fitting_row = np.arange(400) < 200
    members, labels = create_binary_predictions(is_fitting_row, np.arange(400) % 4 > 0, np.arange(400) % 5 > 0)
    recommendation = get_recommendation(members, labels)
    greedy = next(candidate for candidate in recommendation.candidates if candidate.name == "greedy")
    assert greedy.combiner.weights == (1, 0, 0)
    assert greedy.validation.accuracy == 0
    assert recommendation.selected.name != "greedy"


def test_mean_is_recommended_without_validation_errors():
    recommendation = get_recommendation(*create_binary_predictions([True] * 500, [True] * 500))
    assert recommendation.selected.flags == "--combine mean"
    assert "too few errors" in recommendation.sentence


def test_recommendation_is_independent_of_evaluated_examples():
    validation = create_predictions(examples=600)
    first, second = (
        recommend_combiner(create_evaluation(*create_predictions(margin=margin), validation=validation))
        for margin in (0, 6)
    )
    assert first.sentence == second.sentence
    assert [candidate.combiner for candidate in first.candidates] == [
        candidate.combiner for candidate in second.candidates
    ]


def test_nothing_is_fitted_or_recommended_without_validation():
    recommendation = recommend_combiner(create_evaluation(*create_predictions()))
    assert recommendation.selected is None
    assert [candidate.title for candidate in recommendation.candidates] == ["mean", "logits", "vote"]


@pytest.mark.parametrize(("distortion", "is_recommended"), [(1.15, False), (1.6, True)])
def test_significant_gain_is_recommended_only_above_minimum_size(distortion, is_recommended):
    probabilities, labels = create_calibrated_predictions(40_000)
    assert (
        get_recommendation(apply_temperature(probabilities, distortion)[None], labels).selected.calibrated
        == is_recommended
    )
