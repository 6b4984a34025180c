"""Each test fails if a TensorFlow or Keras release changes the private API that it covers."""

import os
import random

import numpy as np
import pytest

from ensemble.engines.tensorflow import internals
from ensemble.engines.tensorflow.backend import keras, tf, use_single_threaded_executor
from ensemble.engines.tensorflow.network import serialize_standard_model


def test_uses_onednn_matches_environment_variable():
    assert internals.uses_onednn() == (os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1")


def test_determinism_can_be_enabled_and_disabled():
    tf.random.set_seed(None)
    assert internals.set_determinism(True) is False
    try:
        with pytest.raises(RuntimeError, match="determinism"):
            tf.random.uniform(())
    finally:
        assert internals.set_determinism(False) is True
    assert 0 <= tf.random.uniform(()) < 1


def test_keras_draws_seeds_from_injected_generator():
    def compute_output(seed):
        with internals.use_keras_seed_source(random.Random(seed)):
            return keras.layers.Dense(1)(np.ones((1, 4))).numpy().item()

    assert compute_output(1) == compute_output(1) != compute_output(2)


def test_softmax_output_exposes_logits():
    logits = tf.constant([[0.0, 500.0]])
    assert np.array_equal(internals.get_softmax_logits(keras.activations.softmax(logits)), logits)


def test_list_all_layers_includes_sublayers_of_custom_layer():
    outer = keras.layers.Layer()
    outer.inner = keras.layers.Dense(1)
    assert outer.inner in internals.list_all_layers(keras.Sequential([outer]))


def test_functional_model_with_operations_is_serializable():
    images = keras.Input((4,))
    assert serialize_standard_model(keras.Model(images, keras.ops.relu(images * 2))) is not None


def test_single_threaded_executor_runs_large_sum():
    def compute_sum(value):
        terms = [tf.fill((20_000_000,), value + index) for index in range(3)]
        return tf.add_n([tf.abs(term) for term in terms])[0]

    with use_single_threaded_executor():
        assert tf.function(compute_sum)(tf.constant(1.0)) == 6
