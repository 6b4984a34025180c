"""`KERAS_BACKEND=NAME python backend_cases.py DIRECTORY [CASE...]` interrupts and resumes `fit` in each case.

One process runs all cases of a backend, because the imports take longer than the training.
"""

import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from ensemble import CheckpointCallback, CheckpointManager, InputError, shuffled

BACKEND = keras.backend.backend()
if BACKEND == "torch":
    import torch

X = np.random.default_rng(0).normal(size=(28, 3)).astype("float32")  # 7 batches
Y = X[:, :1] * 2


class InjectedError(Exception):
    pass


class Interruption(keras.callbacks.Callback):
    """Count the executions, and raise an error or stop training after `final_execution`."""

    def __init__(self, final_execution=None, is_stop=False):
        super().__init__()
        self.final_execution, self.is_stop, self.execution_count = final_execution, is_stop, 0

    def on_train_batch_end(self, batch, logs=None):
        self.execution_count += 1
        if self.execution_count == self.final_execution:
            if not self.is_stop:
                raise InjectedError
            self.model.stop_training = True


class GloballyShuffledDataset(keras.utils.PyDataset):
    """Each permutation depends on all earlier ones, and the noise on all earlier reads."""

    def __init__(self, has_noise=True):
        super().__init__()
        self.order, self.has_noise = np.arange(len(X)), has_noise

    def __len__(self):
        return 7

    def __getitem__(self, index):
        rows = self.order[index * 4 : (index + 1) * 4]
        return X[rows] + (np.random.normal() if self.has_noise else 0), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class TwoOptimizerModel(keras.Model):
    """Like a GAN: no `call`, optimizers in attributes, and noise from the global Keras generator."""

    def __init__(self, is_built=True):
        super().__init__()
        initializer = "ones" if is_built else tf.random_normal_initializer()  # stateful, but not part of the step
        self.parts = [keras.layers.Dense(1), keras.layers.Dense(1, kernel_initializer=initializer)]
        self.optimizers = {"first": keras.optimizers.SGD(0.1, 0.9), "second": keras.optimizers.SGD(0.05, 0.5)}
        self.noise_scale = tf.Variable(1.0) if BACKEND == "tensorflow" else 1.0
        for part in self.parts if is_built else ():
            part.build((None, 3))
        self.built = is_built
        self.compile()

    def train_step(self, data):
        x, y = data
        x = x + self.noise_scale * keras.random.normal(keras.ops.shape(x))
        for part, optimizer in zip(self.parts, self.optimizers.values(), strict=True):
            error = part(x) - y
            optimizer.apply([keras.ops.transpose(x) @ error / 4, keras.ops.mean(error, 0)], part.trainable_weights)
        if BACKEND == "tensorflow":
            self.noise_scale.assign(self.noise_scale * 0.9)
        return {"error": keras.ops.mean(error)}


def create_model(*extra_layers, is_built=True, **compile_options):
    layers = [keras.Input((3,))] * is_built + [*extra_layers, keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", **compile_options)
    return model


def get_arrays():
    return {"x": X, "y": Y, "batch_size": 4}


def get_dataset(transform, **fit_options):
    # After Keras peeks at the first batch, a prefetch thread may or may not fill a cache, also in an uninterrupted run.
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(28, seed=1)
    return {"x": transform(rows).with_options(options), **fit_options}


def get_loader(worker_count=0, **fit_options):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=worker_count)
    return {"x": loader, "validation_data": (X, Y), **fit_options}


def fit(get_data, model_factory, callbacks, epochs=3):
    keras.utils.set_random_seed(0)
    model = model_factory()
    model.fit(**get_data(), epochs=epochs, callbacks=callbacks, verbose=0)
    return model


def get_state_bytes(model):
    buffers = model.buffers() if BACKEND == "torch" else ()
    return [keras.ops.convert_to_numpy(item).tobytes() for item in (*model.variables, *buffers)]


def check_resume(directory, get_data, model_factory=create_model, counts=(10,), is_stop=False, final_step=21):
    """Interrupt one attempt after each execution count. An error loses that execution, and a stop does not."""
    expected = fit(get_data, model_factory, [reference := Interruption()])
    for count in counts:
        with pytest.raises(InjectedError) if not is_stop else warnings.catch_warnings():
            fit(get_data, model_factory, [CheckpointCallback(directory, 1), Interruption(count, is_stop)])
    resumed = fit(get_data, model_factory, [CheckpointCallback(directory, 100), last := Interruption()])
    assert get_state_bytes(resumed) == get_state_bytes(expected)
    assert last.execution_count == reference.execution_count - sum(count - (not is_stop) for count in counts)
    name = next(iter(expected.history.history))
    assert resumed.history.history[name] == expected.history.history[name][-len(resumed.history.epoch) :]
    assert CheckpointManager(directory).steps()[-1] == final_step


def check_more_epochs(directory):
    fit(get_loader, create_model, [CheckpointCallback(directory)], epochs=2)
    resumed = fit(get_loader, create_model, [CheckpointCallback(directory)])
    assert get_state_bytes(resumed) == get_state_bytes(fit(get_loader, create_model, []))


def check_rejection(directory):
    def create_unsupported_model():
        if BACKEND == "tensorflow":
            return create_model(keras.layers.Lambda(lambda x: x + tf.random.normal((3,)), output_shape=(3,)))
        model = create_model()
        model.native_optimizer = torch.optim.Adam(model.parameters())
        return model

    with pytest.raises(InputError, match=r"cannot resume this model exactly.*(tf\.random|torch\.optim\.Adam)"):
        fit(get_arrays, create_unsupported_model, [CheckpointCallback(directory, 1)])
    with CheckpointManager(directory) as manager:
        manager.claim()
        assert manager.steps() == []


def check_shorter_data(directory):
    def get_data(batch_count):
        return {"x": ((X[:4], Y[:4]) for _ in range(batch_count))}

    fit(partial(get_data, 7), create_model, [CheckpointCallback(directory), Interruption(5, is_stop=True)])
    with pytest.raises(InputError, match="follows batch 5, but the epoch now ends by batch 3"):
        fit(partial(get_data, 3), create_model, [CheckpointCallback(directory)])


def create_case(get_data, model_factory=create_model, **options):
    return partial(check_resume, get_data=get_data, model_factory=model_factory, **options)


create_multistep_model = partial(create_model, steps_per_execution=2)
get_unknown_length = partial(get_dataset, lambda rows: rows.batch(4).filter(lambda x, y: True))
CASES = {
    "arrays, partial execution": create_case(get_arrays, create_multistep_model, counts=[7]),
    "shuffled": create_case(
        lambda: {"x": shuffled(X, Y, batch_size=4)}, partial(create_model, is_built=False), counts=[17]
    ),
    "cache and repeat": create_case(
        partial(
            get_dataset,
            lambda rows: tf.data.Dataset.concatenate(rows.take(12).cache(), rows.take(8).repeat(2)).batch(4),
        )
    ),
    "unknown length, stop after a partial execution": create_case(
        get_unknown_length, create_multistep_model, counts=[4], is_stop=True
    ),
    "PyDataset, global generator": create_case(
        lambda: {"x": GloballyShuffledDataset(), "validation_data": GloballyShuffledDataset(has_noise=False)},
        counts=[17],
    ),
}
if BACKEND != "jax":
    CASES |= {"optimizer attributes": create_case(get_arrays, TwoOptimizerModel), "rejection": check_rejection}
if BACKEND == "tensorflow":
    CASES |= {
        "unbuilt custom model": create_case(get_arrays, partial(TwoOptimizerModel, is_built=False)),
        "steps_per_epoch": create_case(
            partial(get_dataset, lambda rows: rows.repeat().batch(4), steps_per_epoch=5), final_step=15
        ),
    }
if BACKEND == "torch":
    CASES |= {
        "DataLoader, repeated interruptions": create_case(get_loader, counts=[3, 6, 4, 8]),
        "DataLoader, stop on the last batch": create_case(get_loader, counts=[7], is_stop=True),
        "DataLoader, steps_per_epoch": create_case(partial(get_loader, steps_per_epoch=4), counts=[10], final_step=11),
        "DataLoader, more epochs": check_more_epochs,
        "torch buffers": create_case(
            get_arrays,
            lambda: create_model(keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3), output_shape=(None, 3))),
        ),
        "shorter data": check_shorter_data,
    }

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    failures = []
    for case_name in sys.argv[2:] or CASES:
        try:
            CASES[case_name](Path(sys.argv[1]) / case_name)
        except Exception:
            failures.append(f"{case_name}: {traceback.format_exc()}")
    sys.exit("\n".join(failures) or 0)
