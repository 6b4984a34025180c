"""A user's training script. As a program, `python fit_script.py DIRECTORY` kills itself after step 17."""

import signal
import sys

import keras
import numpy as np

import ensemble

X = np.random.default_rng(0).normal(size=(50, 6)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")
BATCH_SIZE, EPOCH_COUNT, STEP_COUNT = 8, 4, 28  # the last batch of an epoch is short


class StepRecorder(keras.callbacks.Callback):
    """Record each training step, and call `action` after `trigger_step`."""

    def __init__(self, trigger_step=None, action=None):
        super().__init__()
        self.trigger_step, self.action, self.steps = trigger_step, action, []

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append(int(self.model.optimizer.iterations))
        if self.steps[-1] == self.trigger_step:
            self.action()


def create_model(width=8, is_built=True, **compile_options):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([*([keras.Input((6,))] if is_built else []), *layers, keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.1, 0.9), "binary_crossentropy", metrics=["accuracy"], **compile_options)
    return model


def get_array_data():
    return {"x": X, "y": Y, "batch_size": BATCH_SIZE}


def fit(callbacks, get_data=get_array_data, model_factory=create_model, epochs=EPOCH_COUNT):
    model = model_factory()
    model.fit(**get_data(), epochs=epochs, callbacks=callbacks, verbose=0)
    return model


def get_state_bytes(model):
    return [variable.numpy().tobytes() for variable in (*model.variables, *model.optimizer.variables)]


if __name__ == "__main__":
    callback = ensemble.CheckpointCallback(sys.argv[1], save_every=5)

    def kill_process():
        callback.manager.wait()  # so that the last save is known
        signal.raise_signal(signal.SIGKILL)

    fit([callback, StepRecorder(17, kill_process)])
