"""In cross-validation, no image is scored by a member that trained on it."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_same_final_state, load_mnist

import ensemble
from ensemble import InputError
from ensemble.api.members import RunMembers
from ensemble.api.train import train_with_listener
from ensemble.options import TrainOptions
from ensemble.reporting.summary import format_gain
from ensemble.runs import artifacts
from ensemble.runs.run import Run

pytestmark = pytest.mark.usefixtures("working_directory")
RUN = Path("checkpoints/run-1")


def fit(**options):
    return train_with_listener(TrainOptions(**options), lambda event: None)


def load_digits(count=240):
    return load_mnist().train.images[:count], load_mnist().train.labels[:count]


def test_shuffled_labels_score_at_chance_despite_duplicates():
    images, labels = load_digits(150)
    labels = np.random.default_rng(0).permutation(labels)
    trained = fit(data=(np.concatenate([images] * 2), np.tile(labels, 2)), model="mlp", folds=3, steps=200)
    run = Run(RUN)
    assert run.metadata.data.sizes == {"train": 300, "validation": 0, "test": 0} and len(trained) == 3
    members = RunMembers(run, None)
    train = members.load_dataset().train
    is_correct = members.predict_probabilities(members.checkpoint_keys, train.images).argmax(axis=2) == train.labels
    is_held_out = artifacts.read_folds(run) == np.arange(3)[:, None]
    assert is_correct[~is_held_out].mean() > 0.95, "members memorize their training images"
    assert (
        run.read_catalog().list_scores(3)[-1].accuracy == pytest.approx(is_correct[is_held_out].mean())
        and is_correct[is_held_out].mean() < 0.2
    )
    for key, mask in zip(members.checkpoint_keys, is_held_out, strict=True):
        indices, probabilities = members.predict_held_out_fold(key)
        assert indices.tolist() == np.flatnonzero(mask).tolist()
        assert ((probabilities.argmax(axis=1) == train.labels[indices]) == is_correct[key[0], indices]).all()


def test_grown_branch_equals_fresh_run_and_covers_all_fold_model_pairs():
    options = {"data": load_digits(), "model": ["softmax", "dnn"], "folds": 2, "steps": 10, "save_every": 5}
    fit(**options)
    fit(**options, members=4, run="reference")
    with pytest.raises(InputError, match="multiple of `folds=2`"):
        fit(run="run-1", resume=True, members=3)
    fit(run="run-1", restore_step=5, members=4, as_="grown")
    assert_same_final_state("checkpoints/grown", "checkpoints/reference", members=4)
    config = Run(Path("checkpoints/reference")).config
    assert len({(member % 2, config.get_model(member).name) for member in range(4)}) == 4


def test_predefined_splits_are_kept_and_no_validation_split_is_created(digits_path):
    fit(data=digits_path, model="softmax", folds=2, steps=2)
    assert Run(RUN).metadata.data.sizes == {"train": 300, "validation": 0, "test": 130}


@pytest.mark.parametrize("fitting", [{"combine": "greedy"}, {"calibrate": True}, {"coverage": 0.5}])
def test_fitted_options_require_validation_split(fitting):
    images, labels = load_digits()
    with pytest.raises(InputError, match="no validation split"):
        fit(data=(images, labels), model="softmax", folds=2, steps=2).predict(images[:3], **fitting)
    with pytest.raises(InputError, match="no validation split"):
        ensemble.load(step="best")


def test_validation_split_allows_fitting_and_folds_stay_held_out():
    images, labels = load_digits()
    np.savez("splits.npz", x_train=images[:140], y_train=labels[:140], x_val=images[140:], y_val=labels[140:])
    trained = fit(data="splits.npz", model="softmax", folds=2, steps=20)
    assert trained.predict(images[:3], combine="greedy", coverage=0.5).sets
    members = RunMembers(Run(RUN), None)
    assert sorted(np.concatenate([members.predict_held_out_fold(key)[0] for key in members.checkpoint_keys])) == list(
        range(140)
    )


def test_out_of_fold_gain_compares_error_rates():
    result = ensemble.train(load_digits(), model="dnn", folds=2, members=6, steps=5, quiet=True).result
    ratio = (1 - result.accuracy) / (1 - np.mean([metrics.accuracy for metrics in result.member_metrics]))
    assert ratio < 0.99 and format_gain(result).endswith(f"{1 - ratio:.0%} fewer errors")
