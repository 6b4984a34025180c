import gc
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from keras_callback import fit_script
from keras_callback.fit_script import (
    BATCH_SIZE,
    STEP_COUNT,
    StepRecorder,
    X,
    Y,
    create_model,
    fit,
    get_array_data,
    get_state_bytes,
)
from support import ENVIRONMENT, flip_bit

from ensemble import CheckpointCallback, CheckpointManager, InputError, Stopped, shuffled
from ensemble.engines.tensorflow.backend import keras


class InjectedError(Exception):
    pass


def raise_injected_error():
    raise InjectedError


def fit_until_error(callbacks, error_step, **options):
    with pytest.raises(InjectedError):
        fit([*callbacks, StepRecorder(error_step, raise_injected_error)], **options)


@pytest.fixture(autouse=True)
def _collect_garbage():
    """Free each test's models and iterators. If they accumulate, a later test stalls for about 30 s."""
    yield
    gc.collect()


@pytest.fixture(scope="module")
def reference_model():
    return fit([])


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_resume_is_bit_identical_on_backend(tmp_path, backend):
    command = [sys.executable, Path(__file__).with_name("backend_cases.py"), tmp_path]
    environment = os.environ | ENVIRONMENT | {"KERAS_BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_shuffled_yields_new_permutation_per_epoch():
    dataset = shuffled(np.arange(10), np.arange(10), batch_size=4)
    first, second = (np.concatenate([x.numpy() for x, y in dataset if all(x == y)]).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(10))


def test_script_resumes_after_sigkill_and_sigterm(s3, reference_model, monkeypatch):
    command = [sys.executable, fit_script.__file__, s3.address]
    assert subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=200).returncode == -signal.SIGKILL
    monkeypatch.setattr("ensemble.checkpoint.lease.LEASE_TIMEOUT_SECONDS", 0)
    saved_steps, recorder = [], StepRecorder(17, partial(signal.raise_signal, signal.SIGTERM))
    previous_handler = signal.signal(
        signal.SIGTERM, lambda *_: saved_steps.extend(CheckpointManager(s3.address).steps())
    )
    try:
        with pytest.raises(Stopped):
            fit([CheckpointCallback(s3.address, 5), recorder])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert recorder.steps == [16, 17] and saved_steps == [5, 10, 15, 17]
    resumed_model = fit([CheckpointCallback(s3.address, 5), recorder := StepRecorder()])
    assert get_state_bytes(resumed_model) == get_state_bytes(reference_model)
    assert recorder.steps == list(range(18, STEP_COUNT + 1))
    assert resumed_model.history.history["loss"] == reference_model.history.history["loss"][2:]


def test_sigint_saves_before_raising_keyboard_interrupt(tmp_path, reference_model):
    previous_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        fit([CheckpointCallback(tmp_path), StepRecorder(14, partial(signal.raise_signal, signal.SIGINT))])
    assert CheckpointManager(tmp_path).steps() == [14] and signal.getsignal(signal.SIGTERM) == previous_handler
    assert get_state_bytes(fit([CheckpointCallback(tmp_path)])) == get_state_bytes(reference_model)


def create_stateful_callbacks():
    plateau_options = {"monitor": "val_loss", "min_delta": 100}  # no epoch counts as an improvement
    return [
        keras.callbacks.LearningRateScheduler(lambda epoch, learning_rate: learning_rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(**plateau_options, patience=2),
        keras.callbacks.EarlyStopping(**plateau_options, patience=3, restore_best_weights=True),
    ]


VALIDATION_OPTIONS = {
    "get_data": lambda: get_array_data() | {"validation_data": (X[:BATCH_SIZE], Y[:BATCH_SIZE])},
    "epochs": 9,
}


@pytest.fixture(scope="module")
def early_stopped_model():
    return fit(create_stateful_callbacks(), **VALIDATION_OPTIONS)


@pytest.mark.parametrize("is_first", [True, False])
def test_callback_state_is_restored_and_finished_fit_trains_nothing(tmp_path, early_stopped_model, is_first):
    def create_callbacks():
        callback = CheckpointCallback(tmp_path, 5, keep=1, best="val_loss")
        return [callback, *create_stateful_callbacks()] if is_first else [*create_stateful_callbacks(), callback]

    fit_until_error(create_callbacks(), 17, **VALIDATION_OPTIONS)
    for steps in (range(16, 29), []):
        model = fit([*create_callbacks(), recorder := StepRecorder()], **VALIDATION_OPTIONS)
        assert get_state_bytes(model) == get_state_bytes(early_stopped_model)
        assert recorder.steps == list(steps)
    assert CheckpointManager(tmp_path).restore("best").step % 7 == 0


def test_resume_skips_corrupt_step_and_rejects_mismatched_model_or_data(tmp_path, reference_model):
    fit([CheckpointCallback(tmp_path, 10)], epochs=3)
    expected_message = r"model/000/.*kernel is float32 \(6, 8\) in the checkpoint and float32 \(6, 9\) in the model"
    with pytest.raises(InputError, match=expected_message):
        fit([CheckpointCallback(tmp_path)], model_factory=partial(create_model, 9))
    flip_bit(tmp_path / "step-0000021.safetensors", -1)
    with pytest.warns(match="step-0000021"), pytest.raises(InputError, match="epoch of 7 batches"):
        fit([CheckpointCallback(tmp_path)], get_data=lambda: get_array_data() | {"batch_size": 5})
    with pytest.warns(match="step-0000021"):
        fit([CheckpointCallback(tmp_path)], epochs=3)
    assert get_state_bytes(fit([CheckpointCallback(tmp_path)])) == get_state_bytes(reference_model)


def test_diverged_model_does_not_replace_checkpoint(tmp_path):
    recorder = StepRecorder(6, lambda: recorder.model.optimizer.learning_rate.assign(np.inf))
    with pytest.warns(match="not finite"):
        fit([CheckpointCallback(tmp_path, 5, keep=1), recorder])
    assert CheckpointManager(tmp_path).steps() == [5]
