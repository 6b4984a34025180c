import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from evaluation.evaluation_factories import (
    create_binary_predictions,
    create_evaluation,
    create_out_of_fold_evaluation,
    create_predictions,
    create_training_summary,
)

from ensemble.errors import InputError
from ensemble.evaluation.combiners import Combiner
from ensemble.evaluation.comparison import compare

ROWS = np.arange(100)


def create_predictions_with_errors(*spans):
    return create_binary_predictions(*[~np.isin(ROWS, span) for span in spans])


def test_document_is_strict_json_with_documented_keys():
    evaluation = create_evaluation(
        *create_predictions(), step=np.int64(7), unfamiliar={"entropy": np.float32("nan")}, report=Path("r.html")
    )
    document = json.loads(json.dumps(evaluation.to_json(), allow_nan=False))
    assert [document[key] for key in ("run", "step", "split", "examples")] == ["run-1", 7, "test", 200]
    assert document["classes"] == ["0", "1", "2", "3"]
    assert [member["member"] for member in document["members"]] == [0, 1, 2]
    assert document["members"][2]["nll"] == evaluation.member_metrics[2].nll
    assert document["ensemble"].keys() >= {"accuracy", "nll", "brier", "ece", "interval"}
    assert (document["report"], document["unfamiliar"]) == ("r.html", {"entropy": None})
    assert "coverage" not in document
    assert len(repr(evaluation)) < 120


def test_best_member_is_selected_on_validation_not_test():
    evaluation = create_evaluation(
        *create_predictions_with_errors(range(1), range(10, 30), range(40, 50)),
        validation=create_predictions_with_errors(range(5), range(2), range(9)),
    )
    verdict = evaluation.to_json()["verdict"]
    assert (verdict["best_member"], verdict["only_ensemble_right"], verdict["only_member_right"]) == (1, 20, 0)
    assert verdict["p_value"] == pytest.approx(2 / 2**20)
    assert "significantly better than the best member on validation (member 1)" in verdict["sentence"]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ((range(3), [], []), "better than the best member on validation (member 0), but not significantly"),
        (([], range(3), range(3)), "worse than the best member on validation (member 0), but"),
        (([], range(9), range(9)), "significantly worse than the best member on validation"),
        ((range(1), range(1), []), "tied with the best member on validation (member 0): 1 error vs. 1"),
    ],
)
def test_verdict_sentence_matches_test_outcome(spans, expected):
    verdict = create_evaluation(
        *create_predictions_with_errors(*spans), validation=create_predictions_with_errors([], [1], [2])
    ).verdict
    assert expected in verdict.sentence
    assert not verdict.test.first_wins


def test_no_best_member_is_selected_without_validation():
    verdict = create_evaluation(*create_predictions_with_errors(range(1), range(10, 30), range(40, 50))).verdict
    assert verdict.best is None
    assert "no validation data" in verdict.sentence
    assert "beats 2 of the 3" in verdict.sentence


def test_comparison_with_all_members_applies_bonferroni_correction():
    members, labels = create_predictions_with_errors(
        range(6), range(10, 17), []
    )  # p is 0.031 and 0.016, and the level 0.05 / 3
    assert "beats 1 of the 3" in create_evaluation(members, labels).verdict.sentence


def test_evaluation_on_validation_warns_of_selection_bias():
    predictions = create_predictions()
    evaluation = create_evaluation(*predictions, validation=predictions, split="validation")
    assert "best member was selected" in evaluation.remarks[0]
    assert "fitted" in replace(evaluation, combiner=Combiner(temperature=2)).remarks[0]
    assert replace(evaluation, split="test").remarks == ()
    assert replace(evaluation, split="test", notes=("fell back",)).to_json()["notes"] == ["fell back"]


def test_imbalance_is_detected_in_training_or_evaluated_split():
    balanced = create_predictions(classes=2)
    assert not create_evaluation(*balanced, training=create_training_summary((50, 60))).is_uneven
    assert create_evaluation(*balanced, training=create_training_summary((50, 100))).is_uneven
    assert create_evaluation(
        balanced[0], np.repeat([0, 1], [50, 150]), training=create_training_summary((50, 50))
    ).is_uneven


def test_unequal_holdout_counts_are_rejected():
    with pytest.raises(ValueError, match="equally many"):
        create_out_of_fold_evaluation(*create_predictions(members=4), folds=3)


def test_invalid_probability_shape_or_values_are_rejected():
    members, labels = create_predictions()
    with pytest.raises(InputError, match=r"\(3, 199, 4\)"):
        create_evaluation(members, labels[1:])
    members[1, 5, 0] = np.nan
    with pytest.raises(InputError, match="Member 1 "):
        create_evaluation(members, labels)


def test_runs_are_paired_by_content_and_class_name():
    first = create_evaluation(*create_predictions_with_errors(range(20, 32)), classes=("cat", "dog"))
    members, labels = create_predictions_with_errors(range(31, 33))
    rows = ROWS[:9:-1]
    second = create_evaluation(
        members[:, rows, ::-1], 1 - labels[rows], run="run-2", classes=("dog", "cat"), keys=first.examples.keys[rows]
    )
    document = json.loads(json.dumps(compare(first, second).to_json(), allow_nan=False))
    assert [document[key] for key in ("examples", "only_first_right", "only_second_right")] == [90, 1, 11]
    assert document["p_value"] == pytest.approx(2 * 13 / 2**12)
    assert [run["shared"]["errors"] for run in document["runs"]] == [12, 2]
    assert document["winner"] == "run-2"
    assert document["sentence"].startswith("run-2 is significantly better than run-1")


def test_winner_must_beat_all_other_runs_on_common_examples():
    runs = [
        create_evaluation(*create_predictions_with_errors(span), run=name)
        for name, span in (("a", range(20)), ("b", []), ("c", range(9)))
    ]
    document = compare(*runs).to_json()
    assert (document["winner"], document["p_value"]) == ("b", pytest.approx(2 / 2**9))
    assert [run["shared"]["p_value"] for run in document["runs"]] == pytest.approx([2 / 2**20, 1, 2 / 2**9])
    members, labels = create_predictions_with_errors(range(2))
    document = compare(*runs, create_evaluation(members[:, :50], labels[:50], run="d")).to_json()
    assert (document["winner"], document["examples"]) == (None, 50)
    assert document["sentence"].startswith("b is better than the runner-up (d), but not significantly")


@pytest.mark.parametrize(("metric", "best"), [("accuracy", 0), ("balanced-accuracy", 1), ("nll", 2), ("auroc", 3)])
def test_run_metric_selects_best_member(metric, best):
    minority_probabilities = np.array(
        [
            [0.02] * 8 + [0.01, 0.6],  # one error
            [0.4] * 6 + [0.9, 0.9, 0.6, 0.6],  # two errors, but full recall on the minority class
            [0.01] * 7 + [0.51, 0.49, 0.9],
            [0.3] * 8 + [0.4, 0.4],  # never predicts the minority class, but ranks it first
        ]
    )
    predictions = np.stack([1 - minority_probabilities, minority_probabilities], axis=2), np.repeat([0, 1], [8, 2])
    assert (
        create_evaluation(
            *predictions, validation=predictions, training=create_training_summary(metric=metric)
        ).verdict.best
        == best
    )


@pytest.mark.parametrize("members", [3, 6])
def test_out_of_fold_scores_exclude_training_examples(members):
    probabilities, labels = create_predictions(members=members, examples=100, margin=0)
    unseen = np.arange(members)[:, None] % 3 == ROWS % 3
    memorized = np.where(unseen[..., None], probabilities, np.eye(4, dtype=np.float32)[labels])
    evaluation = create_out_of_fold_evaluation(memorized, labels, folds=3)
    expected = (probabilities * unseen[..., None]).sum(axis=0) / (members // 3)
    np.testing.assert_allclose(evaluation.combined, expected, rtol=1e-5)
    document = evaluation.to_json()
    correct = probabilities.argmax(axis=2) == labels
    assert [member["accuracy"] for member in document["members"]] == correct.mean(axis=1, where=unseen).tolist()
    assert document["split"] == "out-of-fold" and "underestimate the full ensemble" in document["verdict"]["sentence"]
    nested = create_evaluation(*create_predictions(), out_of_fold=evaluation).to_json()["out_of_fold"]
    assert nested == document["out_of_fold"]
    assert (nested["examples"], nested["accuracy"]) == (100, (expected.argmax(axis=1) == labels).mean())


def test_images_of_different_sizes_are_matched_by_name_and_similarity():
    small = np.random.default_rng(0).integers(2, size=(100, 8, 8, 1), dtype=np.uint8) * 255
    large = small.repeat(3, axis=1).repeat(3, axis=2).repeat(3, axis=3)
    large[:10] = 255 - large[:10]  # different images under the same names
    first = create_evaluation(*create_predictions_with_errors(range(30)), images=small)
    second = create_evaluation(
        *create_predictions_with_errors([]), run="run-2", images=large, keys=first.examples.keys + 1000
    )
    assert [compare(first, second).to_json()[key] for key in ("examples", "only_second_right")] == [90, 20]


def test_duplicate_images_are_matched_once_per_occurrence():
    first = create_evaluation(*create_predictions(), keys=np.arange(200, dtype=np.uint64) % 3)
    comparison = compare(first, replace(first, step=2000))
    assert comparison.examples == 200
    assert comparison.sentence.startswith("run-1 @ 1000 is tied with run-1 @ 2000")


def test_runs_without_common_examples_are_rejected():
    first = create_evaluation(*create_predictions())
    with pytest.raises(InputError, match="different examples"):
        compare(first, create_evaluation(*create_predictions(), keys=first.examples.keys + 1000))


def test_reporting_imports_no_slow_library():
    modules = ("html.report", "terminal.results", "tensorboard.listener")
    code = f"import sys, {', '.join(f'ensemble.reporting.{name}' for name in modules)}; print(*sys.modules)"
    root = Path(__file__).parents[2]
    imported_modules = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"tensorflow", "keras", "scipy", "sklearn", "matplotlib"} & set(imported_modules)
