"""Mixed models, bagging, snapshots, class weights, distilling and warm starts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    assert_same_final_state,
    flip_bit,
    get_checkpoint_path,
    is_bit_identical,
    list_steps,
    load_mnist,
    run_cli_json,
    train,
)

import ensemble
from ensemble.data import load_dataset
from ensemble.models.specs import Augmentation
from ensemble.runs.root import open_run
from ensemble.training.sampler import sample_bootstrap_indices

pytestmark = pytest.mark.usefixtures("working_directory")


def test_mixed_models_are_evaluated_at_their_final_steps(digits_path):
    trained = train(data=digits_path, model=["softmax", "mlp"], members=3, save_every=10, keep=0)
    members = trained.result.members
    assert [member.label for member in members] == ["0 softmax", "1 mlp", "2 softmax"]
    assert members[0].step == trained.step == 1000 and members[1].step == list_steps("checkpoints/run-1", 1)[-1] < 50
    train(restore_step=990)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1")


def test_bagging_reports_out_of_bag_accuracy(digits_path):
    trained = train(data=digits_path, model="softmax", members=1, steps=200, bagging=True)
    split = load_dataset(digits_path).train
    unseen = np.setdiff1d(np.arange(len(split)), sample_bootstrap_indices(0, 0, len(split)))
    is_correct = trained.predict(split.images, adapt=False).probabilities.argmax(axis=1) == split.labels
    assert trained.result.out_of_bag_accuracy == pytest.approx(is_correct[unseen].mean())
    assert np.delete(is_correct, unseen).mean() == 1 > is_correct[unseen].mean()
    train(restore_step=100)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)


def test_snapshots_survive_pruning_and_are_rebuilt_on_resume(digits_path):
    trained = train(data=digits_path, model="dnn", cycles=3, steps=45, save_every=10, keep=1)
    assert [member.step for member in trained.result.members] == [15, 30, 45]
    shutil.copytree("checkpoints/run-1", "reference")
    flip_bit(get_checkpoint_path("checkpoints/run-1", 0, 30))
    assert np.array_equal(train(resume=True).result.combined, trained.result.combined)
    assert is_bit_identical(get_checkpoint_path("checkpoints/run-1", 0, 30), get_checkpoint_path("reference", 0, 30))


def test_class_weights_balance_rare_class():
    noise = np.random.default_rng(0).integers(0, 3, (400, 4, 4), dtype=np.uint8)
    data, options = (noise, np.arange(400) % 10 == 0), {"model": "softmax", "members": 1, "steps": 100}
    unweighted, weighted = (
        train(data=data, class_weights=enabled, **options).result.combined for enabled in (False, True)
    )
    assert unweighted[:, 1].mean() == pytest.approx(0.1, abs=0.05)
    assert weighted[:, 1].mean() == pytest.approx(0.5, abs=0.15)


def test_student_learns_from_teacher_and_resumes_without_it(finished_run):
    report = run_cli_json("distill", model="dnn", steps=60, save_every=30)
    assert (report["run"], len(report["members"]), report["teacher"]["run"]) == ("run-2", 1, "run-1")
    assert report["images_per_second"] > 0 and report["ensemble"]["accuracy"] > 0.6
    assert run_cli_json("evaluate")["run"] == "run-1"
    split = ensemble.load().evaluate(split="train", report=False)
    targets = load_file("checkpoints/run-2/teacher.safetensors")["probabilities"]
    np.testing.assert_allclose(targets, (split.combined + np.eye(10)[split.labels]) / 2, atol=1e-6)
    shutil.rmtree(finished_run)
    train(run="run-2", restore_step=30, as_="again")
    assert_same_final_state("checkpoints/again", "checkpoints/run-2", members=1)


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_first_student_step_follows_softened_teacher_probabilities(finished_run, digits_path, temperature):
    split, teacher = load_dataset(digits_path).train, ensemble.load()
    options = {"model": "softmax", "steps": 1, "batch_size": len(split), "learning_rate": 1, "precision": "float32"}
    ensemble.distill(**options, temperature=temperature, quiet=True)
    targets = (teacher.predict(split.images, adapt=False).probabilities + np.eye(10)[split.labels]) / 2
    softened = targets ** (1 / temperature) / (targets ** (1 / temperature)).sum(axis=1, keepdims=True)
    # With zero weights each class has probability 0.1, and the gradient is the temperature times the difference.
    expected = temperature * (split.images.reshape(-1, 784) / 255).T @ (softened - 0.1) / len(split)
    np.testing.assert_allclose(
        load_file(get_checkpoint_path("checkpoints/run-2", 0, 1))["model/head/kernel"], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [
        ({"shift": 0.0, "rotate": 0.0, "zoom": 0.0, "flip": True}, {}, Augmentation(shift=0.04, flip=True)),
        ({"augment": False}, {}, Augmentation()),
        ({}, {"augment": False}, Augmentation()),
    ],
)
def test_student_is_augmented_only_if_teacher_was(digits_path, teacher, student, expected):
    train(data=digits_path, members=1, steps=1, **teacher)
    ensemble.distill(quiet=True, **student)
    hyperparameters = open_run(Path("checkpoints"), "run-2").config.models[0].recipe
    assert (hyperparameters.augmentation, hyperparameters.steps) == (expected, 3)


def test_warm_start_on_grown_data_keeps_weights_and_splits():
    images, labels = load_mnist().train.images[:600], load_mnist().train.labels[:600]
    old = (np.arange(600) < 400) & (labels != 0)
    first = train(data=(images[old], labels[old]), model="softmax", members=2, steps=50)
    second = train(data=(images, labels), init_from="run-1", steps=1, learning_rate=1e-30)
    assert (len(second), second.classes) == (2, ("0", *first.classes))
    before, after = (load_file(get_checkpoint_path(f"checkpoints/{run.run}", 1, run.step)) for run in (first, second))
    np.testing.assert_allclose(after["model/head/kernel"][:, 1:], before["model/head/kernel"], atol=1e-20)
    for split in ("train", "validation", "test"):
        old_keys, new_keys = (set(run.evaluate(split=split, report=False).examples.keys) for run in (first, second))
        assert old_keys < new_keys


def test_warm_start_inherits_seen_images_but_not_image_kind(digits_path):
    train(data=digits_path, model="softmax", members=1, steps=1)
    noise = np.random.default_rng(0).integers(0, 256, (100, 28, 28), dtype=np.uint8)
    second = train(data=(noise, np.arange(100) % 10), init_from="run-1", steps=1)
    seen, unseen = load_dataset(digits_path).train, load_mnist().test
    both = np.concatenate([seen.images, unseen.images[:5]]), np.concatenate([seen.labels, unseen.labels[:5]])
    assert second.evaluate(both, report=False).left_out == len(seen)
    assert not second.predict(255 - unseen.images[:5]).adapted.any()


def test_warm_start_keeps_source_architecture(digits_path):
    train(data=digits_path, members=1, steps=1)
    noise = np.random.default_rng(0).integers(0, 256, (100, 28, 28), dtype=np.uint8)
    for source in ("run-1", None):
        train(data=(noise, np.arange(100) % 10), model="fast", members=1, init_from=source, steps=1)
    kernels = [
        load_file(get_checkpoint_path(f"checkpoints/run-{run}", 0, 1))["model/block1/kernel"] for run in (1, 2, 3)
    ]
    assert [len(kernel) for kernel in kernels] == [5, 5, 3]
