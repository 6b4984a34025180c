"""The inputs that the training loop passes to a model, and its handling of the outputs."""

import numpy as np
import pytest
from support import get_checkpoint_path, train

import ensemble
from ensemble.data import load_dataset
from ensemble.engines.tensorflow.train_step import TensorFlowTrainStep
from ensemble.models.specs import Augmentation
from ensemble.training import segment
from ensemble.training.sampler import BatchSampler, sample_affine_transforms

pytestmark = pytest.mark.usefixtures("working_directory")


def test_batch_order_differs_by_epoch_and_member():
    orders = {
        tuple(BatchSampler(0, member, 50, 50, False).get_batch_indices(epoch)) for member in (0, 1) for epoch in (0, 1)
    }
    assert len(orders) == 4


def test_rotation_and_zoom_reach_their_limits():
    transforms = sample_affine_transforms(Augmentation(rotate=20, zoom=0.3), np.random.default_rng(0), 2000, 9, 9)
    angles, scales = (
        np.degrees(np.arctan2(transforms[:, 3], transforms[:, 0])),
        np.hypot(transforms[:, 3], transforms[:, 0]),
    )
    assert (angles.min(), angles.max(), scales.min(), scales.max()) == pytest.approx((-20, 20, 0.7, 1.3), rel=0.01)


def test_transforms_differ_per_step_and_are_identity_at_cycle_end(digits_path, monkeypatch):
    sampled = []
    monkeypatch.setattr(
        segment,
        "sample_affine_transforms",
        lambda *args: sampled.append(sample_affine_transforms(*args)) or sampled[-1],
    )
    train(data=digits_path, members=1, steps=20, save_every=20, batch_size=8)
    assert len({transforms.tobytes() for transforms in sampled[:17]}) == 17
    assert len(sampled) == 20 and all((transforms == np.eye(8)[0] + np.eye(8)[4]).all() for transforms in sampled[17:])


def test_training_curve_records_batch_loss_and_accuracy(digits_path):
    split = load_dataset(digits_path).train
    trained = train(data=digits_path, model="softmax", members=1, steps=2, save_every=1, batch_size=len(split))
    before = ensemble.load(step=1).evaluate(split="train", report=False).ensemble
    record = trained.result.training.member_curves[0].training[-1]
    assert record == pytest.approx((2, before.nll, before.accuracy), abs=0.01)


def test_non_finite_optimizer_state_is_not_saved(digits_path, monkeypatch):
    get_state = TensorFlowTrainStep.get_state
    monkeypatch.setattr(
        TensorFlowTrainStep, "get_state", lambda self: get_state(self) | {"optimizer/slot": np.array([np.inf])}
    )
    with pytest.raises(ensemble.Diverged):
        train(data=digits_path, model="softmax", members=1, steps=1)
    assert not get_checkpoint_path("checkpoints/run-1", 0, 1).exists()
