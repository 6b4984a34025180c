import numpy as np
import pytest

from ensemble.engines.tensorflow.backend import keras, tf
from ensemble.engines.tensorflow.train_step import FusedOptimizer
from ensemble.models.specs import Hyperparameters


def compute_muon_with_svd(weights, gradients, learning_rate, weight_decay):
    """Newton-Schulz iterations preserve the singular vectors and apply a polynomial to each singular value."""
    weights, momentum = weights.astype(float), 0
    for gradient in gradients:
        momentum = 0.9 * momentum + gradient
        matrix = (gradient + 0.9 * momentum).reshape(-1, weights.shape[-1])
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        update = 0.2 * np.sqrt(max(matrix.shape)) * (left * values) @ right
        weights = weights * (1 - learning_rate * weight_decay) - learning_rate * update.reshape(weights.shape)
    return weights


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (5, 20)])
def test_muon_updates_hidden_kernels_and_adam_updates_other_variables(shape):
    rng, learning_rate, weight_decay = np.random.default_rng(0), 0.05, 0.2
    shapes = {"hidden": shape, "bias": (8,), "head": (8, 3)}
    initial_values = {name: rng.normal(size=size).astype(np.float32) for name, size in shapes.items()}
    gradients_by_step = [[rng.normal(size=size).astype(np.float32) for size in shapes.values()] for _ in range(4)]
    actual, reference = (
        {name: keras.Variable(value, name=name) for name, value in initial_values.items()} for _ in range(2)
    )
    optimizer = FusedOptimizer(
        Hyperparameters("muon", learning_rate, 1, 4, weight_decay=weight_decay, betas=(0.85, 0.98)), actual
    )
    adam = keras.optimizers.AdamW(learning_rate, weight_decay, beta_1=0.85, beta_2=0.98)
    adam.exclude_from_weight_decay([reference["bias"]])
    for step, gradients in enumerate(gradients_by_step, 1):
        optimizer.apply(gradients, tf.constant(learning_rate), tf.constant(float(step)))
        adam.apply([tf.constant(gradient) for gradient in gradients[1:]], [reference["bias"], reference["head"]])
    expected = compute_muon_with_svd(
        initial_values["hidden"], [gradients[0] for gradients in gradients_by_step], learning_rate, weight_decay
    )
    np.testing.assert_allclose(actual["hidden"], expected, atol=1e-4)
    for name in ("bias", "head"):
        np.testing.assert_allclose(actual[name], reference[name], atol=1e-5)
