from pathlib import Path

import numpy as np
import pytest
from support import assert_same_final_state, flip_bit, get_checkpoint_path, load_mnist, read_directory, run_cli, train

import ensemble
from ensemble.engines.tensorflow.backend import keras


def build_model_with_frozen_base(input_shape, num_classes):
    layers = keras.layers
    base = keras.Sequential([layers.Flatten(), layers.Dense(128), layers.BatchNormalization(), layers.Dropout(0.2)])
    model = keras.Sequential([keras.Input(input_shape), base, layers.BatchNormalization(), layers.Dense(num_classes)])
    base.layers[1].kernel.assign(np.random.default_rng(0).normal(0, 0.05, (784, 128)))
    base.trainable = False
    return model


def test_frozen_weights_are_stored_once_for_all_steps_and_members(working_directory, digits_path):
    trained = train(data=digits_path, model=build_model_with_frozen_base, members=2, steps=30, save_every=10)
    (frozen,) = Path("checkpoints/run-1").glob("frozen-*")
    assert get_checkpoint_path(frozen.parent, 1, 30).stat().st_size < frozen.stat().st_size / 10
    assert trained.result.accuracy > 0.4
    train(restore_step=10)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=2)

    flip_bit(frozen)
    before = read_directory(frozen.parent / "member-0")
    assert run_cli("checkpoints", "verify", run="run-1").exit_code == 1
    with pytest.raises(ensemble.EnsembleError, match="frozen weights"):
        train(run="run-1", resume=True, steps=40)
    assert read_directory(frozen.parent / "member-0") == before
    frozen.write_bytes(Path("checkpoints/run-2", frozen.name).read_bytes())
    images = load_mnist().test.images[:5]
    assert np.array_equal(ensemble.load("run-1").predict(images).members, trained.predict(images).members)
