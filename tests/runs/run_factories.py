"""Factories for runs, configs and checkpoints that need no real model."""

import numpy as np

from ensemble.models.specs import BuiltInArchitecture, Hyperparameters
from ensemble.runs.checkpoint import VALIDATION_PROBABILITIES_KEY, Checkpoint
from ensemble.runs.config import DataConfig, ModelConfig, RunConfig, RunMetadata
from ensemble.runs.root import create_run


def create_model_config(steps=100_000, changes=(), anneals=True):
    return ModelConfig(
        "softmax", BuiltInArchitecture(()), Hyperparameters("sgd", 1.0, 10, steps, anneals), tuple(changes)
    )


def create_run_config(*models, sizes=(2,), keep=2, milestones=True, save_every=500, cycles=0):
    return RunConfig(
        models or (create_model_config(),), sizes, 0, save_every, keep, milestones, 1, "float32", cycles=cycles
    )


def create_test_run(root, name=None, fill=lambda run: None, **options):
    data = DataConfig(("mnist",), (), {}, {}, ("a", "b"), "unknown", "", {"train": 10})
    return create_run(root, root / "logs", name, RunMetadata("id", create_run_config(**options), data, ()), fill)


def create_checkpoint(member, step, scheduled=True):
    tensors = {"model/kernel": np.full((3, 2), step + member, np.float32)}
    return Checkpoint(
        member, step, tensors | ({VALIDATION_PROBABILITIES_KEY: np.ones((1, 2), np.float32)} if scheduled else {})
    )
