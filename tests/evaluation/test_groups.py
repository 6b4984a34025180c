"""Intervals and tests on grouped examples, and the detection of distribution shift."""

from dataclasses import replace
from io import StringIO
from itertools import product

import numpy as np
import pytest
from evaluation.evaluation_factories import create_binary_predictions, create_evaluation, create_training_summary
from rich.console import Console

from ensemble.api.ensemble import _add_coverage
from ensemble.evaluation.comparison import compare
from ensemble.evaluation.conclusions import collect_advice
from ensemble.evaluation.metrics import compute_interval, compute_wilson_interval, run_mcnemar_test
from ensemble.evaluation.result import LearningCurve
from ensemble.evaluation.shift import ConformalCalibration, find_accuracy_gap
from ensemble.reporting.html.report import write_report
from ensemble.reporting.terminal.results import show_evaluation, show_training


def create_grouped_evaluation(*correct, group_size=10, **fields):
    evaluation = create_evaluation(*create_binary_predictions(*correct), **fields)
    group_ids = np.arange(len(correct[0])) // group_size
    return replace(evaluation, examples=replace(evaluation.examples, raw_group_ids=group_ids))


def create_shifted_evaluation(correct_count, validation_correct_count, group_size=1, count=500, **fields):
    rows = np.arange(count)
    validation = create_binary_predictions(rows < validation_correct_count)
    fields |= {"validation": validation, "validation_group_ids": rows // group_size}
    evaluation = create_grouped_evaluation(rows < correct_count, group_size=group_size, **fields)
    return replace(evaluation, accuracy_gap=find_accuracy_gap(evaluation))


def test_interval_of_single_images_is_wilson_interval():
    assert compute_interval(np.arange(50) < 41, np.arange(50)) == compute_wilson_interval(41, 50)


@pytest.mark.parametrize("correct_group_count", [0, 14, 20])
def test_fully_correlated_groups_count_once(correct_group_count):
    group_ids = np.arange(600) // 30
    expected = compute_wilson_interval(correct_group_count, 20)
    assert compute_interval(group_ids < correct_group_count, group_ids) == pytest.approx(expected)


def test_many_uncorrelated_groups_count_nearly_every_image():
    correct = np.random.default_rng(0).random(5000) < 0.7
    assert np.ptp(compute_interval(correct, np.arange(5000) // 10)) < 1.15 * np.ptp(compute_interval(correct))


@pytest.mark.parametrize(("group_count", "accuracy"), [(8, 0.7), (60, 0.7), (60, 0.97)])
def test_simulated_coverage_and_false_positive_rate(group_count, accuracy):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        group_ids = np.repeat(np.arange(group_count), rng.geometric(0.1, group_count))
        accuracies = rng.beta(accuracy, 1 - accuracy, (2, group_count))  # an intra-group correlation of 0.5
        first, second = rng.random((2, len(group_ids))) < accuracies[:, group_ids]
        low, high = compute_interval(first, group_ids)
        outcomes.append((low <= accuracy <= high, run_mcnemar_test(first, second, group_ids).is_significant))
    coverage, false_positive_rate = np.mean(outcomes, axis=0)
    assert coverage >= 0.93
    assert false_positive_rate <= 0.07


@pytest.mark.parametrize("seed", range(5))
def test_paired_test_matches_enumeration_of_sign_flips(seed):
    first, second = np.random.default_rng(seed).random((2, 60)) < [[0.7], [0.5]]
    differences = (first.astype(int) - second).reshape(10, 6).sum(axis=1)
    expected = np.mean(np.abs(np.array(list(product((-1, 1), repeat=10))) @ differences) >= abs(differences.sum()))
    assert run_mcnemar_test(first, second, np.arange(60) // 6).p_value == pytest.approx(expected)


def test_verdict_and_comparison_count_groups():
    always, mostly = np.ones(200, bool), np.arange(200) >= 20
    validation = create_binary_predictions([False], [False], [True])
    grouped = create_grouped_evaluation(always, always, mostly, validation=validation)
    assert grouped.verdict.test.p_value == pytest.approx(0.5)
    assert grouped.to_json()["example_groups"] == 20
    comparison = compare(create_evaluation(*create_binary_predictions(mostly), run="ungrouped"), grouped)
    assert "200 common examples in 20 groups (exact group permutation p = 0.50)" in comparison.sentence
    assert comparison.entries[0].interval == pytest.approx(compute_wilson_interval(18, 20))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((350, 480), -0.26),
        ((480, 350), 0.26),
        ((465, 480), None),
        ((350, 450, 50), None),
        ((19_800, 19_900, 1, 20_000), None),
    ],
)
def test_accuracy_gap_requires_disjoint_intervals_and_one_point(arguments, expected):
    gap = create_shifted_evaluation(*arguments).accuracy_gap
    assert (gap and gap.difference) == pytest.approx(expected)
    assert not gap or f"Trust {0.7:.1%}" in gap.sentence


def test_accuracy_gap_comes_first_and_no_advice_contradicts_it(tmp_path):
    curve = LearningCurve("0", [(step, 0.1, 0.99) for step in range(20)], [(19, 0.1, 0.96)])
    training = create_training_summary(member_curves=[curve])
    assert "length" in [
        advice.topic for advice in collect_advice(create_shifted_evaluation(480, 480, training=training))
    ]
    evaluation = create_shifted_evaluation(350, 480, training=training)
    assert "length" not in [advice.topic for advice in collect_advice(evaluation)]
    expected = "Accuracy is 70.0% on test but 96.0% on validation"
    for show in (show_training, show_evaluation):
        show(console := Console(file=StringIO(), width=100), evaluation)
        assert console.file.getvalue().startswith(expected)
    write_report(evaluation, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.index(expected) < page.index("<h1>")
    assert evaluation.to_json()["accuracy_gap"]["reference_accuracy"] == 0.96


def test_report_shows_group_counts_and_examples(tmp_path):
    evaluation = create_grouped_evaluation(np.ones(200, bool))
    write_report(replace(evaluation, groups=("20, by <subject>.", evaluation.examples)), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "200 examples in 20 groups" in page
    assert "20, by &lt;subject&gt;." in page
    assert page.partition('<section id="groups">')[2].count("<img") == 18


def test_conformal_limits_name_few_groups_and_low_confidence():
    calibration = ConformalCalibration(0.95, 0.1, np.linspace(0, 0.5, 190), np.arange(190) // 10)
    assert calibration.count_uncertain(np.array([[0.6, 0.4], [0.9, 0.1], [np.nan, np.nan]])) == 1
    assert calibration.describe_limits(550, 1000) == ()
    assert "90% of them" in calibration.describe_limits(900, 1000)[0]
    assert "190 validation examples in 19 groups" in replace(calibration, coverage=0.96).describe_limits()[0]


@pytest.mark.parametrize(("covered_count", "expected"), [(470, False), (325, True)])
def test_significant_coverage_shortfall_is_noted(covered_count, expected):
    calibration = ConformalCalibration(0.95, 0.5, np.linspace(0, 0.5, 500), np.arange(500))
    evaluation = _add_coverage(create_shifted_evaluation(covered_count, 480), calibration)
    assert evaluation.coverage["covered"] == covered_count / 500
    assert any("less than the requested 95%" in note for note in evaluation.notes) == expected
