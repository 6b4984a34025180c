"""A builder's `compile` config is applied or rejected, and batch normalization rejects a batch size of 1."""

import numpy as np
import pytest
from models import own_models
from safetensors.numpy import load_file
from support import assert_same_final_state, get_checkpoint_path, train

from ensemble import InputError
from ensemble.data import load_dataset
from ensemble.engines.tensorflow.backend import keras

pytestmark = pytest.mark.usefixtures("working_directory")
optimizers, losses = keras.optimizers, keras.losses


def create_compiling_builder(optimizer, loss=lambda: None):
    def build(input_shape, num_classes):
        model = own_models.build_constrained(input_shape, num_classes)
        model.compile(optimizer(), loss())
        return model

    return build


@pytest.mark.parametrize(
    ("optimizer", "smoothing"),
    [
        (lambda: optimizers.SGD(0.05, momentum=0.9, nesterov=True, clipnorm=0.1), 0.2),
        (lambda: optimizers.AdamW(0.01, weight_decay=0.5, beta_1=0.7), 0.0),
        (lambda: "adagrad", 0.0),
    ],
)
def test_compiled_model_matches_keras_fit_and_resumes_bit_identically(digits_path, optimizer, smoothing):
    build = create_compiling_builder(
        optimizer, lambda: losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    )
    split = load_dataset(digits_path).train
    train(data=digits_path, model=build, members=2, workers=1, steps=5, save_every=3, batch_size=len(split))
    model = build((28, 28, 1), 10)
    model.fit(split.images / 255, np.eye(10)[split.labels], batch_size=len(split), epochs=5, verbose=0)
    tensors = load_file(get_checkpoint_path("checkpoints/run-1", 1, 5))
    actual_weights = [tensors[name] for name in sorted(tensors) if name.startswith("model/")]
    for actual, expected in zip(actual_weights, model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    train(restore_step=3)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=2)


def test_options_override_compile_config(digits_path):
    options = {"data": digits_path, "members": 1, "steps": 2, "optimizer": "sgd"}
    train(
        model=create_compiling_builder(lambda: optimizers.Adam(0.5, use_ema=True), lambda: "categorical_crossentropy"),
        **options,
    )
    train(model=own_models.build_constrained, **options)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)


class CustomTrainStepModel(own_models.Custom):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            create_compiling_builder(lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.1, 9))),
            "`learning_rate` and `sched",
        ),
        (create_compiling_builder(lambda: type("Mine", (optimizers.SGD,), {})()), "Mine.*`optimizer`"),
        (create_compiling_builder(lambda: "adam", lambda: "mse"), "loss mean_squared_error"),
        (create_compiling_builder(lambda: "adam", losses.CategoricalFocalCrossentropy), "focal.*class_weights"),
        (CustomTrainStepModel, "train_step"),
    ],
)
def test_unsupported_compile_config_is_rejected(working_directory, digits_path, build, message):
    with pytest.raises(InputError, match=message):
        train(data=digits_path, model=build)
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("model", ["fast", own_models.stock, own_models.Custom])
def test_batch_normalization_rejects_batch_size_one(working_directory, digits_path, model):
    with pytest.raises(InputError, match=r"batch normalization.*`batch_size`"):
        train(data=digits_path, model=model, batch_size=1, members=1, steps=1)
    assert not list(working_directory.iterdir())


def test_dropout_and_frozen_normalization_accept_batch_size_one(digits_path):
    frozen = own_models.create_linear_builder(lambda: keras.layers.BatchNormalization(trainable=False))
    trained = train(data=digits_path, model=["dnn", frozen], batch_size=1, members=2, steps=300)
    assert all(member.accuracy > 0.4 for member in trained.result.member_metrics)
