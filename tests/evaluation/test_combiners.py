import numpy as np
import pytest
from evaluation.evaluation_factories import any_predictions, create_predictions, quick_settings
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import gmean

from ensemble.errors import InputError
from ensemble.evaluation.combiners import COMBINE_RULES, Combiner, combine, compute_out_of_bag_accuracy


@quick_settings
@given(any_predictions, st.sampled_from(COMBINE_RULES), st.floats(0.05, 20))
def test_combiners_return_probabilities_independent_of_member_order(predictions, rule, temperature):
    combiner = Combiner(rule, temperature=temperature)
    combined = combine(predictions[0], combiner)
    assert combined.dtype == np.float32
    assert combined.min() >= 0
    np.testing.assert_allclose(combined.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(combine(predictions[0][::-1], combiner), combined, atol=1e-6)


@pytest.mark.parametrize("weights", [None, (0.5, 0.0, 0.5), (0.1, 0.2, 0.7)])
def test_mean_is_the_weighted_average(weights):
    members, _ = create_predictions()
    expected = np.average(members, axis=0, weights=weights)
    np.testing.assert_allclose(combine(members, Combiner(weights=weights)), expected, rtol=1e-6)


def test_logits_is_normalized_geometric_mean():
    members, _ = create_predictions()
    expected = gmean(members)
    expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(combine(members, Combiner("logits")), expected, rtol=1e-5)


def test_logits_handles_zero_probabilities():
    members = np.array([[[1, 0]], [[0, 1]]], dtype=np.float32)
    assert combine(members, Combiner("logits")).tolist() == [[0.5, 0.5]]


def test_vote_prefers_majority_to_one_confident_member():
    members = np.array([[[0.55, 0.45]], [[0.55, 0.45]], [[0.1, 0.9]]])
    np.testing.assert_allclose(combine(members, Combiner("vote")), [[2.4 / 4, 1.6 / 4]])


def test_vote_breaks_ties_by_mean_probability():
    assert combine(np.array([[[0.6, 0.4]], [[0.1, 0.9]]]), Combiner("vote")).argmax() == 1


def test_temperature_of_two_takes_square_roots():
    np.testing.assert_allclose(combine(np.array([[[0.9, 0.1]]]), Combiner(temperature=2)), [[0.75, 0.25]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rule": "median"}, "mean, logits, vote"),
        ({"temperature": 0}, "positive"),
        ({"temperature": float("nan")}, "positive"),
        ({"weights": (0.5, 0.2, 0.2)}, "sum to 1"),
        ({"weights": (1.5, -0.5, 0)}, "negative"),
        ({"weights": (0.5, 0.5)}, "2 weights for 3 members"),
        ({"rule": "vote", "weights": (1, 0, 0)}, "'mean' only"),
    ],
)
def test_invalid_combiner_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        combine(create_predictions()[0], Combiner(**fields))


def test_out_of_bag_accuracy_excludes_members_trained_on_example():
    label_probabilities = np.array([[0.6, 1.0, 0.8, 1.0], [0.0, 0.4, 0.4, 1.0]])
    members, labels = np.stack([label_probabilities, 1 - label_probabilities], axis=2), np.zeros(4, dtype=int)
    unseen = np.array([[True, False, True, False], [False, True, True, False]])
    assert compute_out_of_bag_accuracy(members, labels, unseen) == pytest.approx(2 / 3)
    with pytest.raises(InputError, match="every example"):
        compute_out_of_bag_accuracy(members, labels, np.zeros_like(unseen))


def test_low_temperature_does_not_overflow():
    assert combine(np.array([[[1e-30, 1e-3]]]), Combiner(temperature=0.005)).tolist() == [[0, 1]]
