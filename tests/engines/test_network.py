import random

import numpy as np
import pytest
from models import own_models

from ensemble import InputError
from ensemble.engines.model_spec import attach_builders, create_model_spec
from ensemble.engines.tensorflow.backend import keras, tf
from ensemble.engines.tensorflow.network import build_network, deserialize_standard_model

SHAPE, layers = (4, 4, 1), keras.layers


@pytest.mark.parametrize("model", ["dnn", own_models.create_linear_builder()])
def test_bfloat16_rounds_activations_but_not_weights(model):
    float32_network, bfloat16_network = (
        build_network(create_model_spec(model, SHAPE, 3), precision) for precision in ("float32", "bfloat16")
    )
    networks = float32_network, bfloat16_network
    expected, actual = (network.compute_logits(tf.fill((2, *SHAPE), 201), training=False) for network in networks)
    assert not np.array_equal(expected, actual) and np.allclose(expected, actual, atol=0.05)
    bfloat16_weights = bfloat16_network.get_weights()
    assert all(np.array_equal(tensor, bfloat16_weights[name]) for name, tensor in float32_network.get_weights().items())


def test_saturated_softmax_preserves_logits():
    network = build_network(create_model_spec(own_models.create_linear_builder(last="softmax"), SHAPE, 2))
    network.model.set_weights([np.zeros((16, 2)), np.array([0, 200])])
    assert np.ptp(network.compute_logits(tf.zeros((1, *SHAPE)), training=True)) == 200


def test_build_network_preserves_global_random_state():
    def draw_numbers(action):
        random.seed(1), np.random.seed(1)
        action()
        return random.random(), np.random.random()

    assert draw_numbers(lambda: build_network(create_model_spec("dnn", SHAPE, 3))) == draw_numbers(lambda: None)


def test_stored_layer_that_opens_file_is_rejected():
    config = create_model_spec(own_models.create_linear_builder(), SHAPE, 3).architecture.config
    config["config"]["layers"][1] |= {"class_name": "StringLookup", "config": {"vocabulary": "words.txt"}}
    with pytest.raises(InputError, match="references code outside"):
        deserialize_standard_model(config, SHAPE)


def test_individually_frozen_weight_stays_frozen():
    def build(input_shape, num_classes):
        model = own_models.create_linear_builder()(input_shape, num_classes)
        model.layers[-1].bias.trainable = False
        return model

    model = build_network(create_model_spec(build, SHAPE, 3)).model
    assert [variable.name for variable in model.trainable_variables] == ["kernel"]


def test_attach_builders_rejects_same_weights_with_different_layers():
    stored = create_model_spec(own_models.create_linear_builder(lambda: layers.Activation("relu")), SHAPE, 3)
    with pytest.raises(InputError, match="its layers have changed"):
        attach_builders((stored,), [own_models.create_linear_builder(lambda: layers.Activation("tanh"))])
