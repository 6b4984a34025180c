import io
from dataclasses import replace

import numpy as np
import pytest
from evaluation.evaluation_factories import (
    LEADERBOARD,
    create_binary_predictions,
    create_evaluation,
    create_out_of_fold_evaluation,
    create_predictions,
    create_training_summary,
)
from rich.cells import cell_len
from rich.console import Console

from ensemble.evaluation.combiners import Combiner
from ensemble.evaluation.comparison import compare
from ensemble.evaluation.metric_specs import format_percent
from ensemble.evaluation.result import MemberInfo
from ensemble.reporting.encoding import escape_csv_formula
from ensemble.reporting.terminal.results import show_comparison, show_evaluation, show_training


def render_to_text(show, result):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    show(console, result)
    return console.file.getvalue()


def get_table_row(text, name):
    lines = ([cell.strip() for cell in line.split("│")[1:-1]] for line in text.splitlines())
    return next(cells[1:] for cells in lines if cells[:1] == [name])


def test_training_summary_shows_members_mean_ensemble_gain_and_time():
    predictions = create_binary_predictions(
        [False, True, True, True], [True, False, False, True], [True, True, False, True]
    )
    text = render_to_text(show_training, create_evaluation(*predictions, seconds=134.2))
    assert get_table_row(text, "1")[:2] == ["50.00%", "2"]
    assert get_table_row(text, "Mean member")[:2] == ["66.67%", "1.3"]
    assert get_table_row(text, "Ensemble")[:2] == ["75.00%", "1"]
    assert "+8.33 points over the mean member, 25% fewer errors" in text
    assert "+0.00 points over the best member (0)" in text and "same images" not in text
    assert "2 min 14 s" in text and "Leaderboard" not in text


def test_loss_against_the_best_member_is_stated():
    evaluation = create_evaluation(*create_binary_predictions([False, True], [True, True], [False, True]))
    text = " ".join(render_to_text(show_training, evaluation).split())
    assert "a loss of 50.00 points against the best member (1), which is picked on these same images" in text
    assert evaluation.to_json()["gain"] == pytest.approx({"over_mean_member": -1 / 6, "over_best_member": -0.5})


def test_members_scored_on_different_folds_have_no_best_member():
    evaluation = create_out_of_fold_evaluation(*create_predictions(members=4), folds=2)
    assert "best member" not in render_to_text(show_training, evaluation)
    assert evaluation.to_json()["gain"]["over_best_member"] is None


def test_leaderboard_shows_used_candidates_the_best_of_each_model_and_dropped_backbones():
    text = render_to_text(show_training, create_evaluation(*create_predictions(), leaderboard=LEADERBOARD))
    assert get_table_row(text, "dinov2/block8") == ["91.00%", "0.1500", "2"]
    assert get_table_row(text, "dinov2/pooled")[2] == "1" and get_table_row(text, "fast")[2] == ""
    assert "block4" not in text and "convnext/" not in text
    assert "4 candidates, scored out of fold on 1,500 training images" in text
    assert "300 images, for adding too little to the others: convnext 75.0% (kept: dinov2 86.0%)." in " ".join(
        text.split()
    )


def test_evaluation_shows_interval_verdict_and_optional_metrics():
    evaluation = create_evaluation(
        *create_predictions(),
        validation=create_predictions(seed=1),
        combiner=Combiner(weights=(0.5, 0.25, 0.25), temperature=0.8),
        out_of_bag_accuracy=0.875,
        unfamiliar={"entropy": 0.99125},
        coverage={"asked": 0.995, "covered": 0.9961, "mean_set_size": 1.5},
    )
    text = render_to_text(show_evaluation, evaluation)
    assert get_table_row(text, "Ensemble")[2] == f"{evaluation.ensemble.nll:.4f}"
    unwrapped = " ".join(text.split())
    for expected in (evaluation.verdict.sentence, f"{evaluation.interval[0]:.2%} to", "temperature 0.80"):
        assert expected in unwrapped
    for expected in ("Weight", "87.50%", "entropy 0.991", "99.61% (99.5% requested)"):
        assert expected in unwrapped


@pytest.mark.parametrize("count", [1, 50])
def test_long_names_wrap_and_no_metric_is_truncated_at_80_columns(count):
    members = tuple(MemberInfo(index, f"{index}-{'고양이' * 20}.keras", None) for index in range(count))
    text = render_to_text(
        show_evaluation, create_evaluation(*create_predictions(members=count), members=members, step=None)
    )
    assert max(cell_len(line) for line in text.splitlines()) <= 80
    assert "…" not in text
    assert ("Mean member" in text) == (count > 1)


@pytest.mark.parametrize(
    ("name", "expected"), [("[red]x[/b]", "[red]x[/b]"), (":cat:", ":cat:"), ("a\tb", r"a\tb"), ("\x1b[2J", r"\x1b[2J")]
)
def test_names_are_never_markup(name, expected):
    members = (MemberInfo(0, name, 1), MemberInfo(1, "other", 1))
    evaluation = create_evaluation(*create_predictions(members=2), run=name, members=members, notes=(name,))
    assert render_to_text(show_training, evaluation).count(expected) == 4
    assert get_table_row(render_to_text(show_comparison, compare(evaluation, replace(evaluation, run="b"))), expected)


def test_comparison_reports_excluded_examples():
    members, labels = create_predictions()
    comparison = compare(
        create_evaluation(members, labels), create_evaluation(members[:1, :150], labels[:150], run="b")
    )
    text = " ".join(render_to_text(show_comparison, comparison).split())
    assert comparison.sentence in text
    assert "run-1: excluded 50 examples" in text


@pytest.mark.parametrize("show", [show_training, show_evaluation])
def test_imbalanced_result_shows_class_averages_and_unwrapped_command(show):
    probabilities, labels = create_binary_predictions([True] * 200)[0], np.repeat([0, 1], [180, 20])
    training = create_training_summary((900, 100), {"data": "long/" * 20})
    text = render_to_text(show, create_evaluation(probabilities, labels, training=training))
    assert text.splitlines()[-1] == f"  ensemble.train(data='{'long/' * 20}', class_weights=True)"
    assert "Balanced accuracy 50.00% Macro F1 0.4737 AUROC 0.5000 Baseline 90.00%" in " ".join(text.split())
    assert "Balanced" not in render_to_text(show, create_evaluation(*create_predictions()))


@pytest.mark.parametrize("show", [show_training, show_evaluation])
def test_out_of_fold_metrics_are_not_labeled_as_ensemble(show):
    folds = create_out_of_fold_evaluation(*create_predictions(), folds=3)
    standalone, nested = (
        render_to_text(show, folds),
        render_to_text(show, create_evaluation(*create_predictions(seed=1), out_of_fold=folds)),
    )
    assert get_table_row(standalone, "Out-of-fold")[0] == f"{folds.accuracy:.2%}" and "Ensemble" not in standalone
    for text in (" ".join(standalone.split()), " ".join(nested.split())):
        assert f"{folds.interval[0]:.2%} to {folds.interval[1]:.2%}" in text and "describe single members" in text


def test_one_error_is_never_rounded_to_a_perfect_score():
    assert [format_percent(0.99999), format_percent(1), format_percent(0.9996, 1)] == ["99.99%", "100.00%", "99.9%"]


@pytest.mark.parametrize("value", ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\r=1", "-inf", "＝1"])
def test_csv_formulas_are_escaped(value):
    assert escape_csv_formula(value) == f"'{value}"


@pytest.mark.parametrize("value", ["", "cat", "-1", "+2.5", "-1e-3", "-", "a=b", "고양이", "a\tb"])
def test_csv_literals_are_unchanged(value):
    assert escape_csv_formula(value) == value
