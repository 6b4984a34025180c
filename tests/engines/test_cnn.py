import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ensemble import InputError
from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.tensorflow import cnn
from ensemble.engines.tensorflow.backend import has_native_cpu_bfloat16, keras, tf
from ensemble.engines.tensorflow.network import build_network
from ensemble.models import builtins

RNG = np.random.default_rng(0)


def build_model(name, shape=(28, 28, 1), classes=10, dropout=None, kind="unknown"):
    architecture = builtins.create_architecture(name, shape, classes, kind)
    return build_network(
        ModelSpec(name, architecture.with_dropout(dropout) if dropout else architecture, shape, classes)
    ).model


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("size", [(4, 4), (7, 7), (12, 10), (12, 12), (14, 14), (16, 9), (5, 15)])
@pytest.mark.parametrize(
    ("tile", "error"),
    [(cnn.get_training_tile_size(0.3), 0.025), (cnn.get_training_tile_size(0), 0.002), (cnn.INFERENCE_TILE_SIZE, 3e-6)],
)
def test_winograd_matches_direct_convolution(size, padding, tile, error):
    maps, kernel = (tf.constant(RNG.normal(size=shape), tf.float32) for shape in [(3, *size, 16), (3, 3, 16, 8)])
    expected = tf.nn.conv2d(maps, kernel, 1, padding.upper())
    actual = tf.transpose(cnn.convolve_winograd(tf.transpose(maps, (1, 2, 0, 3)), kernel, padding, tile), (2, 0, 1, 3))
    assert np.std(actual - expected) < error * np.std(expected)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("size", [(3, 3), (4, 4), (7, 7), (8, 8), (10, 10), (5, 12), (9, 4)])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-6), ("bfloat16", 0.01)])
def test_fourier_matches_direct_convolution(size, padding, dtype, error, monkeypatch):
    if not has_native_cpu_bfloat16():  # the instructions accumulate in float32, which TensorFlow's emulation does not
        matmul = tf.matmul
        monkeypatch.setattr(tf, "matmul", lambda *pair: tf.cast(matmul(*(tf.cast(x, "float32") for x in pair)), dtype))
    maps, kernel = (tf.constant(RNG.normal(size=shape), tf.float32) for shape in [(3, *size, 16), (3, 3, 16, 8)])
    expected = tf.nn.conv2d(maps, kernel, 1, padding.upper())
    actual = cnn.convolve_fourier(tf.cast(tf.transpose(maps, (1, 2, 0, 3)), dtype), tf.cast(kernel, dtype), padding)
    assert np.std(tf.cast(tf.transpose(actual, (2, 0, 1, 3)), tf.float32) - expected) < error * np.std(expected)


@pytest.mark.parametrize("is_native", [False, True])
def test_fourier_convolution_requires_native_bfloat16(is_native, monkeypatch):
    monkeypatch.setattr(cnn, "has_native_cpu_bfloat16", lambda: is_native)
    shape = (28, 28, 1)
    model = build_network(
        ModelSpec("classic", builtins.create_architecture("classic", shape, 10), shape, 10), "bfloat16"
    ).model
    assert any(getattr(layer, "convolution_algorithm", None) == "fourier" for layer in model.layers) == is_native


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("softmax", 7850),
        ("mlp", 407_050),
        ("dnn", 269_322),
        ("cnn2", 50_186),
        ("cnn2-dense", 824_458),
        ("classic", 1_379_557),
    ],
)
def test_textbook_models_have_published_parameter_counts(name, parameters):
    assert build_model(name).count_params() == parameters


@pytest.mark.parametrize(
    ("name", "shape"), [("classic", (28, 28, 1)), ("fast", (28, 28, 1)), ("fast", (21, 40, 3)), ("best", (32, 32, 3))]
)
def test_outputs_gradients_and_statistics_match_standard_layers(name, shape, monkeypatch):
    monkeypatch.setattr(cnn, "get_training_tile_size", lambda _: cnn.INFERENCE_TILE_SIZE)  # rounding has its own test
    model = build_model(name, shape, dropout=(0.0,))
    standard_model = model.to_standard_model()
    images = tf.constant(RNG.uniform(0, 255, (32, *shape)), tf.float32)
    results = []
    for candidate in (model, standard_model):
        with tf.GradientTape() as tape:
            logits = candidate(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(np.arange(32) % 10, logits))
        results.append([logits, *tape.gradient(loss, candidate.trainable_variables), *candidate.non_trainable_weights])
    for actual, expected in zip(*results, strict=True):
        # Rounding changes the branch of a few ReLUs and max pools, and the fused variance divides by n - 1.
        assert np.linalg.norm(np.subtract(actual, expected)) < 0.04 * np.linalg.norm(expected) + 1e-5
    expected = model.to_standard_model()(images)
    np.testing.assert_allclose(model(images), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("name", "kind"), [("fast", "handwriting"), ("best", "unknown"), ("classic", "unknown")])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 50, 1), (8, 8, 1), (33, 31, 3), (96, 96, 3)])
def test_models_accept_any_image_shape(name, kind, shape):
    assert build_model(name, shape, 7, kind=kind)(tf.zeros((2, *shape)), training=True).shape == (2, 7)


@given(
    st.sampled_from(list(builtins.TUNED_MODELS)),
    st.sampled_from(["handwriting", "fashion", "unknown"]),
    st.integers(1, 1024),
)
def test_final_feature_map_is_small_for_any_image_size(name, kind, side):
    for block in builtins.create_architecture(name, (side, side, 3), 10, kind).blocks[:-1]:
        side = block.compute_output_size(side)
        assert side >= 1
    assert side <= 6


def test_training_flag_enables_dropout():
    model, images = build_model("classic"), tf.fill((2, 28, 28, 1), 200.0)
    assert np.array_equal(model(images, training=False), model(images, training=False))
    assert not np.array_equal(model(images, training=True), model(images, training=True))


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5])
def test_dropout_zeroes_expected_fraction_and_preserves_mean(rate):
    dropped = cnn.apply_relu_dropout(tf.ones((999, 301)), rate, keras.random.SeedGenerator(1)).numpy()
    assert (dropped == 0).mean() == pytest.approx(rate, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_relu_dropout_gradient_is_nonzero_only_for_active_units():
    maps = tf.constant(RNG.normal(size=(50, 40)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(maps)
        result = cnn.apply_relu_dropout(maps, 0.5, keras.random.SeedGenerator(1))
    assert np.array_equal(tape.gradient(result, maps), 2.0 * (result.numpy() > 0))
    assert np.min(result) == 0 and np.mean(result > 0) == pytest.approx(0.25, abs=0.04)


def test_dropout_accepts_one_rate_or_one_per_layer():
    classic = builtins.create_architecture("classic", (28, 28, 1), 10)
    assert [block.dropout for block in classic.with_dropout((0.7,)).blocks] == [0.7] * 4
    assert [block.dropout for block in classic.with_dropout((0.7, 0, 0.7, 0.5)).blocks] == [0.7, 0, 0.7, 0.5]
    with pytest.raises(InputError, match="1 or 4 rates"):
        classic.with_dropout((0.1, 0.2))


def test_default_step_count_scales_with_dataset_size():
    tiny, default, large = (
        builtins.get_default_hyperparameters("fast", example_count, "unknown")
        for example_count in (160, 55_000, 550_000)
    )
    assert tiny.steps <= default.steps / 5 and default.steps >= 2500
    assert large.steps * large.batch_size >= 2 * 550_000
    assert not default.augmentation.flip


def test_initial_weights_are_independent_of_global_random_state(monkeypatch):
    model_spec = ModelSpec("dnn", builtins.create_architecture("dnn", (4, 4, 1), 3), (4, 4, 1), 3)
    expected, add_weight = get_engine().create_initial_weights(model_spec, 5), keras.layers.Layer.add_weight

    def add_weight_after_random_draw(*arguments, **options):
        random.random()  # simulates another thread
        return add_weight(*arguments, **options)

    monkeypatch.setattr(keras.layers.Layer, "add_weight", add_weight_after_random_draw)
    assert all(
        np.array_equal(tensor, expected[name])
        for name, tensor in get_engine().create_initial_weights(model_spec, 5).items()
    )
