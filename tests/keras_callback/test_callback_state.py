"""The weights that CheckpointCallback saves: finite, matching their metrics, and resumable."""

from functools import cache, partial

import numpy as np
import pytest
from keras_callback.fit_script import StepRecorder, X, Y, get_state_bytes

from ensemble import CheckpointCallback, CheckpointManager
from ensemble.engines.tensorflow.backend import keras, tf

TRAINING_DATA = tf.data.Dataset.from_tensor_slices((X.reshape(2, 25, 6), Y.reshape(2, 25)))
VALIDATION_DATA = tf.data.Dataset.from_tensors((X, 1 - Y))  # inverted labels, so that an early epoch is the best


class MaskedDense(keras.layers.Dense):
    def build(self, input_shape):
        super().build(input_shape)
        self.mask = self.add_weight((2,), keras.initializers.Constant([0, -np.inf]), trainable=False)


def create_model(use_ema=True, layer_type=keras.layers.Dense, is_built=True):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,))] * is_built + [layer_type(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.5, 0.9, use_ema=use_ema, ema_momentum=0.5), "mse", run_eagerly=True)
    return model


def fit_model(model, callbacks, epoch_count):
    options = {"shuffle": False, "verbose": 0, "validation_data": VALIDATION_DATA}
    model.fit(TRAINING_DATA, epochs=epoch_count, callbacks=callbacks, **options)
    return model


create_early_stopping = partial(keras.callbacks.EarlyStopping, patience=9, restore_best_weights=True)
CALLBACK_FACTORIES = {
    "use_ema": lambda: [],
    "restore_best_weights": lambda: [create_early_stopping()],
    "swap": lambda: [keras.callbacks.SwapEMAWeights()],
    "swap_on_epoch": lambda: [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
    "swap_on_epoch and early stop": lambda: [keras.callbacks.SwapEMAWeights(True), create_early_stopping(patience=1)],
}


@cache
def compute_reference_state(case):
    return get_state_bytes(fit_model(create_model(), CALLBACK_FACTORIES[case](), 3))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("case", CALLBACK_FACTORIES)
def test_finalized_weights_affect_neither_metrics_nor_resumption(tmp_path, case, is_first):
    def fit_with_checkpoints(epoch_count):
        callbacks = CALLBACK_FACTORIES[case]()
        callbacks.insert(0 if is_first else len(callbacks), CheckpointCallback(tmp_path, best="val_loss"))
        return fit_model(create_model(), callbacks, epoch_count)

    expected = compute_reference_state(case)
    fit_with_checkpoints(1 if "early stop" in case else 2)
    assert get_state_bytes(fit_with_checkpoints(3)) == expected
    model = fit_with_checkpoints(3)
    assert get_state_bytes(model) == expected and not model.history.epoch
    manager = CheckpointManager(tmp_path)
    for checkpoint in map(manager.restore, manager.steps()):
        model.set_weights([tensor for name, tensor in sorted(checkpoint.tensors.items()) if name.startswith("model/")])
        assert np.mean((model(X).numpy()[:, 0] - (1 - Y)) ** 2) == pytest.approx(checkpoint.metrics["val_loss"], 1e-5)


def test_finished_fit_restores_weights_set_by_later_callback(tmp_path):
    class AverageWeights(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.snapshots = []

        def on_epoch_end(self, epoch, logs=None):
            self.snapshots.append(self.model.get_weights())

        def on_train_end(self, logs=None):
            if self.snapshots:
                self.model.set_weights([np.mean(weights, axis=0) for weights in zip(*self.snapshots, strict=True)])

    first, second = (fit_model(create_model(), [CheckpointCallback(tmp_path), AverageWeights()], 2) for _ in range(2))
    assert get_state_bytes(first) == get_state_bytes(second)


def test_stop_within_epoch_resumes_from_training_weights(tmp_path):
    model, create_swap = create_model(), CALLBACK_FACTORIES["swap_on_epoch"]
    stop = StepRecorder(3, lambda: setattr(model, "stop_training", True))
    fit_model(model, [CheckpointCallback(tmp_path), *create_swap(), stop], 2)
    assert CheckpointManager(tmp_path).steps() == [3]
    resumed = fit_model(create_model(), [CheckpointCallback(tmp_path), *create_swap()], 2)
    assert get_state_bytes(resumed) == get_state_bytes(fit_model(create_model(), create_swap(), 2))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("group", ["model", "optimizer"])
def test_nonfinite_variable_with_finite_loss_is_not_saved(tmp_path, group, value):
    def corrupt_variable():
        variable = model.weights[0] if group == "model" else model.optimizer.variables[-1]
        variable.assign(np.full(variable.shape, value, "float32"))

    model = create_model(use_ema=False)
    with pytest.warns(match=f"{group}/.* is not finite"):
        fit_model(model, [CheckpointCallback(tmp_path, 1, keep=1), StepRecorder(2, corrupt_variable)], 2)
    assert CheckpointManager(tmp_path).steps() == [1]


@pytest.mark.parametrize("is_built", [True, False])
def test_infinite_constant_and_callback_state_are_saved(tmp_path, is_built):
    for epoch_count in (1, 2):
        options = {"save_best_only": True, "initial_value_threshold": -np.inf}
        callbacks = [CheckpointCallback(tmp_path, 1), keras.callbacks.ModelCheckpoint("unused.keras", **options)]
        fit_model(create_model(layer_type=MaskedDense, is_built=is_built), callbacks, epoch_count)
    manager = CheckpointManager(tmp_path)
    assert manager.steps() == [1, 2, 3, 4]
    assert manager.restore().tensors["callbacks/ModelCheckpoint-0/best"] == -np.inf
