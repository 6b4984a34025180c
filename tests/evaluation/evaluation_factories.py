"""Seeded synthetic predictions whose members make correlated errors, like a real ensemble's."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from scipy.special import softmax

from ensemble.data import Split
from ensemble.evaluation.combiners import OUT_OF_FOLD, join_folds
from ensemble.evaluation.result import Evaluation, LeaderboardEntry, MemberInfo, TrainingSummary

quick_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)
LEADERBOARD = (
    LeaderboardEntry("dinov2/block8", "dinov2", "block8", 0.91, 0.15, 1500, 0.85, members=2, dropped=False),
    LeaderboardEntry("dinov2/block4", "dinov2", "block4", 0.89, 0.17, 1500, 0.86, members=0, dropped=False),
    LeaderboardEntry("dinov2/pooled", "dinov2", "pooled", 0.8, 0.3, 1500, 0.7, members=1, dropped=False),
    LeaderboardEntry("fast", "fast", None, 0.7, 0.4, 1500, None, members=0, dropped=False),
    LeaderboardEntry("convnext/stage3", "convnext", "stage3", 0.75, 0.35, 300, 0.75, members=0, dropped=True),
    LeaderboardEntry("convnext/pooled", "convnext", "pooled", 0.6, 0.5, 300, 0.6, members=0, dropped=True),
)


def create_predictions(members=3, examples=200, classes=4, seed=0, margin=2.5):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    shared_logits = rng.normal(size=(examples, classes)) + margin * np.eye(classes)[labels]
    logits = shared_logits + rng.normal(size=(members, examples, classes))
    return softmax(logits, axis=2).astype(np.float32), labels


any_predictions = st.builds(
    create_predictions, st.integers(1, 6), st.integers(1, 60), st.integers(2, 7), st.integers(0, 999), st.floats(0, 6)
)


def create_calibrated_predictions(examples, classes=5, seed=0):
    """Return probabilities and labels sampled from them, so that the optimal temperature is 1."""
    rng = np.random.default_rng(seed)
    logits = 2.5 * rng.normal(size=(examples, classes))
    return softmax(logits, axis=1), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def create_binary_predictions(*correct):
    """Return predictions on examples of class 0, from one boolean correctness sequence per member."""
    label_probabilities = np.where(np.array(correct, dtype=bool), 0.9, 0.2)
    return np.stack([label_probabilities, 1 - label_probabilities], axis=2).astype(np.float32), np.zeros(
        label_probabilities.shape[1], dtype=int
    )


def create_training_summary(class_counts=(500, 500), options=None, **fields):
    options = {"data": "photos", **(options or {})}
    defaults = {"directories": {}, "members": 3, "steps": 1000, "reproduction_options": options}
    return TrainingSummary(options, class_counts=class_counts, **(defaults | fields))


def create_evaluation(probabilities, labels, images=None, sources=None, keys=None, load_original=None, **fields):
    members, examples, classes = probabilities.shape
    defaults = {
        "run": "run-1",
        "step": 1000,
        "split": "test",
        "classes": tuple(str(index) for index in range(classes)),
        "members": tuple(MemberInfo(index, str(index), 1000, "fast") for index in range(members)),
    }
    split = Split(
        images=np.zeros((examples, 6, 6, 1), np.uint8) if images is None else images,
        labels=labels,
        sources=sources or [f"image-{index}" for index in range(examples)],
        keys=np.arange(examples, dtype=np.uint64) if keys is None else keys,
        load_original=load_original,
    )
    return Evaluation(probabilities=probabilities, examples=split, **(defaults | fields))


def create_out_of_fold_evaluation(probabilities, labels, folds, **fields):
    """Member m holds out the examples whose index is congruent to m modulo `folds`."""
    held_out = [np.arange(index % folds, len(labels), folds) for index in range(len(probabilities))]
    joined, member_indices = join_folds(
        held_out, [member[rows] for member, rows in zip(probabilities, held_out, strict=True)]
    )
    members = tuple(MemberInfo(index, str(index), 1000, "fast") for index in range(len(probabilities)))
    return create_evaluation(joined, labels, split=OUT_OF_FOLD, judges=member_indices, members=members, **fields)
