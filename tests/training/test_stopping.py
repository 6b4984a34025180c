"""A stop waits only for the current step and its save."""

import signal
import threading

import pytest
from support import assert_same_final_state, list_steps, train

import ensemble
from ensemble.engines.tensorflow.engine import TensorFlowEngine, TensorFlowPredictStep
from ensemble.engines.tensorflow.train_step import TensorFlowTrainStep
from ensemble.reporting.tensorboard.projector import Projector


@pytest.mark.parametrize(
    ("owner", "method_name", "expected_steps"),
    [
        (TensorFlowEngine, "create_initial_weights", []),
        (TensorFlowTrainStep, "__init__", []),
        (TensorFlowPredictStep, "__init__", [5]),
        (Projector, "write", [5]),
    ],
)
def test_signal_does_not_wait_for_compilation_or_logging(
    working_directory, digits_path, monkeypatch, owner, method_name, expected_steps
):
    options = {"data": digits_path, "model": "softmax", "members": 1, "steps": 5, "save_every": 5}
    released, timed_out = threading.Event(), []

    def signal_and_block(*_, **__):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        timed_out.append(not released.wait(60))
        raise RuntimeError("never finished")

    with monkeypatch.context() as patch, pytest.raises(ensemble.Stopped):
        patch.setattr(owner, method_name, signal_and_block)
        train(**options)
    released.set()
    assert not any(timed_out) and list_steps("checkpoints/run-1") == expected_steps
    train(resume=True)
    train(**options)
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2", members=1)
