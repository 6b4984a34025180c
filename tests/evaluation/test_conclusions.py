import numpy as np
import pytest
from evaluation.evaluation_factories import (
    LEADERBOARD,
    create_evaluation,
    create_out_of_fold_evaluation,
    create_predictions,
    create_training_summary,
)

from ensemble.evaluation.analysis import analyze_evaluation
from ensemble.evaluation.conclusions import collect_warnings
from ensemble.evaluation.result import LearningCurve, MemberInfo
from ensemble.option_formatting import use_shell_syntax

TRAIN_COMMAND = "python -m ensemble train "


@pytest.fixture(autouse=True)
def _shell_syntax():
    with use_shell_syntax():
        yield


def evaluate_predicted_labels(predicted, labels, **fields):
    probabilities = 0.05 + 0.9 * np.eye(max(labels) + 1, dtype=np.float32)[None, predicted]
    return create_evaluation(probabilities, np.array(labels), **fields)


def get_advice_by_topic(evaluation):
    return {advice.topic: advice for advice in analyze_evaluation(evaluation).advice}


def test_majority_class_predictor_gets_baseline_and_zero_recall_warning():
    evaluation = evaluate_predicted_labels(
        [0] * 200, [0] * 180 + [1] * 20, classes=("good", "cracked"), training=create_training_summary((900, 100))
    )
    (advice,) = collect_warnings(evaluation)
    assert "no better than the baseline of always predicting “good”: 90.0% vs. 90.0%" in advice.text
    assert "zero recall for the class “cracked”" in advice.text and "20 test examples" in advice.text
    assert advice.command == TRAIN_COMMAND + "--data photos --class-weights"
    assert advice.text in evaluation.to_json()["verdict"]["sentence"]


def test_class_weights_are_not_suggested_if_already_used():
    training = create_training_summary((900, 100), {"class_weights": True, "steps": 9})
    (advice,) = collect_warnings(evaluate_predicted_labels([0] * 200, [0] * 180 + [1] * 20, training=training))
    assert advice.command == TRAIN_COMMAND + "--data photos --model pretrained"


def test_suggested_model_replaces_user_model():
    training = create_training_summary((900, 100), {"class_weights": True}, directories={"model": ["net.py:build"]})
    (advice,) = collect_warnings(evaluate_predicted_labels([0] * 200, [0] * 180 + [1] * 20, training=training))
    assert advice.command == TRAIN_COMMAND + "--data photos --model pretrained"


@pytest.mark.parametrize(("true_positives", "topics"), [(2, ["baseline"]), (8, []), (20, [])])
def test_gain_over_baseline_must_be_significant(true_positives, topics):
    evaluation = evaluate_predicted_labels([0] * (200 - true_positives) + [1] * true_positives, [0] * 180 + [1] * 20)
    assert [advice.topic for advice in collect_warnings(evaluation)] == topics


def test_zero_recall_class_is_reported_despite_high_accuracy():
    (advice,) = collect_warnings(evaluate_predicted_labels([0] * 100 + [1] * 103, [0] * 100 + [1] * 100 + [2] * 3))
    assert advice.topic == "missed class" and "“2”" in advice.text
    (advice,) = collect_warnings(
        evaluate_predicted_labels([0] * 100 + [1] * 105, [0] * 100 + [1] * 100 + [2, 3, 4, 5, 6])
    )
    assert "the 5 classes “2”, “3”, “4” and 2 more" in advice.text


@pytest.mark.parametrize(("members", "flags"), [(3, "--folds 5"), (7, "--members 10 --folds 5")])
def test_small_test_split_suggests_cross_validation(members, flags):
    training = create_training_summary((100, 100), {"members": members}, members=members)
    (advice,) = collect_warnings(evaluate_predicted_labels([0, 1] * 12, [0, 1] * 12, training=training))
    assert "too small for a reliable estimate: with 24 images" in advice.text and "is 86% to 100%" in advice.text
    assert advice.command == TRAIN_COMMAND + "--data photos " + flags


def test_large_test_split_or_cross_validation_gives_no_warning():
    assert (
        collect_warnings(evaluate_predicted_labels([0, 1] * 60, [0, 1] * 60, training=create_training_summary())) == []
    )
    folds = create_out_of_fold_evaluation(*create_predictions(), folds=3)
    assert (
        collect_warnings(
            evaluate_predicted_labels([0, 1] * 12, [0, 1] * 12, training=create_training_summary(), out_of_fold=folds)
        )
        == []
    )


@pytest.mark.parametrize(
    ("train_accuracy", "val_accuracy", "loss_drop", "last_loss", "topic", "command"),
    [
        (1.0, 0.95, 0.5, 0.8, "overfitting", "evaluate --run run-1 --step best"),
        (1.0, 0.95, 0.5, 0.55, "length", None),
        (1.0, 0.7, 0.5, 0.4, "overfitting", "train --data photos --model pretrained"),
        (0.8, 0.79, 0.5, 0.4, "too short", "train --run run-1 --resume --steps 2000"),
        (0.8, 0.79, 0.0, 0.4, "length", None),
        (0.99, 0.98, 0.5, 0.4, "length", None),
    ],
)
def test_learning_curves_distinguish_overfitting_from_underfitting(
    train_accuracy, val_accuracy, loss_drop, last_loss, topic, command
):
    rows = [(step, 1 - loss_drop * step / 1000, train_accuracy) for step in range(10, 1001, 10)]
    validation = [(500, 0.5, val_accuracy), (1000, last_loss, val_accuracy)]
    curves = {
        "member_curves": [LearningCurve("0", rows, validation)],
        "ensemble_curve": LearningCurve("all", (), validation),
    }
    advice_by_topic = get_advice_by_topic(
        create_evaluation(*create_predictions(classes=2), training=create_training_summary(best_step=500, **curves))
    )
    assert advice_by_topic[topic].command == (command and f"python -m ensemble {command}")


@pytest.mark.parametrize(("train_accuracy", "loss_drop"), [(1.0, 0.0), (0.8, 0.5)])
def test_curves_of_ridge_heads_indicate_neither_overfitting_nor_underfitting(train_accuracy, loss_drop):
    rows = [(step, 1 - loss_drop * step / 100, train_accuracy) for step in range(10, 101, 10)]
    curve = LearningCurve("0", rows, [(100, 0.5, 0.75)], starts_from_ridge=True)
    training = create_training_summary(member_curves=[curve])
    assert set(get_advice_by_topic(create_evaluation(*create_predictions(classes=2), training=training))) == set()


def test_mixed_run_is_diagnosed_from_the_members_trained_from_scratch():
    head = LearningCurve("0", [(step, 0.01, 1.0) for step in range(10)], [(100, 0.5, 0.6)], starts_from_ridge=True)
    network = LearningCurve("1", [(step, 0.5, 0.8) for step in range(10)], [(100, 0.5, 0.79)])
    training = create_training_summary(member_curves=[head, network])
    advice = get_advice_by_topic(create_evaluation(*create_predictions(classes=2), training=training))["length"]
    assert "80.0% (training) and 79.0% (validation), excluding the heads" in advice.text


@pytest.mark.parametrize(("model", "command"), [(None, None), ("pretrained", TRAIN_COMMAND + "--data photos")])
def test_advice_never_names_a_model_that_scored_worse(model, command):
    training = create_training_summary((100, 100), {"model": model})
    evaluation = evaluate_predicted_labels([0] * 200, [0, 1] * 100, training=training, leaderboard=LEADERBOARD)
    advice = get_advice_by_topic(evaluation)
    assert advice["baseline"].command == "python -m ensemble audit photos"
    assert "dinov2/block8, with 91.0%" in advice["models"].text and advice["models"].command == command


def test_backbone_is_not_suggested_to_members_on_a_backbone():
    members, training = (MemberInfo(0, "0", 100, "mobilenet", "pooled"),), create_training_summary((100, 100))
    evaluation = evaluate_predicted_labels([0] * 200, [0, 1] * 100, training=training, members=members)
    assert get_advice_by_topic(evaluation)["baseline"].command == "python -m ensemble audit photos"


def test_confusion_is_counted_in_both_directions():
    labels, predicted = [0] * 4 + [1] * 3 + [2] * 3 + [0, 1, 2] * 50, [1] * 4 + [2] * 3 + [1] * 3 + [0, 1, 2] * 50
    advice = get_advice_by_topic(
        evaluate_predicted_labels(predicted, labels, training=create_training_summary((9, 9, 9)))
    )["confusion"]
    assert "“1” and “2” are confused most often, in 6 of the 10 test errors" in advice.text
    assert advice.command == "python -m ensemble audit photos"


def test_member_count_advice_depends_only_on_validation():
    diverse, labels = create_predictions(members=4, examples=2000, classes=2, margin=2)
    identical = np.stack([diverse[0]] * 4)
    training = create_training_summary(members=4)
    advice = get_advice_by_topic(create_evaluation(identical, labels, validation=(diverse, labels), training=training))[
        "members"
    ]
    assert advice.command == TRAIN_COMMAND + "--run run-1 --resume --members 8"
    assert (
        get_advice_by_topic(create_evaluation(diverse, labels, validation=(identical, labels), training=training))[
            "members"
        ].command
        is None
    )
