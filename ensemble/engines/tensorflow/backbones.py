"""Pretrained backbones as TensorFlow graphs for feature extraction, and as Keras models for training and export."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ensemble.engines.features import STANDARDIZATION_EPSILON, Backbone
from ensemble.engines.tensorflow import backend
from ensemble.engines.tensorflow.backend import keras, tf, use_default_keras_config, use_single_threaded_executor
from ensemble.engines.tensorflow.internals import list_all_layers
from ensemble.models.backbones import forward
from ensemble.models.backbones.operations import LAYER_NORM_EPSILON, Linear, Operations, Tensor
from ensemble.models.specs import POOLED, PretrainedArchitecture

_PIXELS_PER_BATCH = {"float32": 120_000, "bfloat16": 480_000}  # amortizes the packing of each kernel
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda maps: maps,
    "gelu": tf.nn.gelu,
    "relu": tf.nn.relu,
    "hard_sigmoid": lambda maps: tf.nn.relu6(maps + 3) * (1 / 6),
    "hard_swish": lambda maps: tf.nn.relu6(maps + 3) * (1 / 6) * maps,
}


class TensorFlowFeatureExtractor:
    """Maps images to float32 features. It is thread-safe, and each calling thread uses one core."""

    def __init__(self, backbone: Backbone, layers: Sequence[str], precision: str = "float32") -> None:
        if not (backend.GPUS or backend.has_native_cpu_bfloat16()):
            precision = "float32"  # emulated bfloat16 is many times slower

        def compile_forward(names: Sequence[str], batch_size: int) -> Any:
            def compute_features(images: tf.Tensor) -> dict[str, tf.Tensor]:
                ops, pixels = _TensorFlowOperations(precision), tf.cast(images, precision)
                outputs = _apply_frozen_stages(backbone, names, ops, pixels)
                return {name: tf.cast(output, tf.float32) for name, output in outputs.items()}

            with use_single_threaded_executor():
                compiled = tf.function(compute_features, autograph=False)
                return compiled.get_concrete_function(tf.TensorSpec((batch_size, *backbone.image_shape)))

        max_batch_size = _PIXELS_PER_BATCH[precision] // (backbone.size[0] * backbone.size[1])
        min_batch_size = 2 if backbone.name == "mobilenet" else 1  # its convolutions are 300 times slower on one image
        self.batch_size = next((count for count in (16, 8, 4, 2) if count <= max_batch_size), min_batch_size)
        self._layers, self._passes = layers, [(compile_forward(layers, self.batch_size), self.batch_size)]
        if self.batch_size == 1:
            return
        # Some kernels round the last rows of a matrix differently. A layer that they affect is computed for one image
        # at a time. Deciding this per layer keeps its bits independent of the other `layers`.
        image = np.random.default_rng(0).uniform(0, 255, backbone.image_shape)
        outputs = dict(zip(layers, self(np.stack([image] * self.batch_size)), strict=True))
        if affected := [name for name in layers if (outputs[name] != outputs[name][0]).any()]:
            self._passes = [(compile_forward(affected, min_batch_size), 1)]
            if others := [name for name in layers if name not in affected]:
                self._passes.append((compile_forward(others, self.batch_size), self.batch_size))

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        outputs: dict[str, list[np.ndarray]] = {name: [] for name in self._layers}
        with use_single_threaded_executor():
            for function, chunk_size in self._passes:
                for chunk in np.split(images, range(chunk_size, len(images), chunk_size)):
                    batch = np.zeros(function.inputs[0].shape, np.float32)  # padded, since its size affects rounding
                    batch[: len(chunk)] = chunk
                    for name, features in function(tf.constant(batch)).items():
                        outputs[name].append(features.numpy()[: len(chunk)])
        return [np.concatenate(outputs[name]) for name in self._layers]


def _apply_frozen_stages(backbone: Backbone, layers: Sequence[str], ops: Operations, pixels: Tensor) -> dict[str, Any]:
    name, size = backbone.name, backbone.size
    outputs = forward.apply_frozen_stages(name, backbone.tensors, size, backbone.tuned_blocks, layers, ops, pixels)
    return dict(zip(layers, outputs, strict=True))


class _TensorFlowOperations:
    numpy = keras.ops

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def to_constant(self, values: np.ndarray) -> Tensor:
        with tf.init_scope():  # outside the graph, where every optimization pass would copy it
            return tf.cast(tf.constant(values), self.precision)

    def apply_dense(self, maps: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        """Flatten to a matrix, so that TensorFlow fuses the product with the bias and the activation."""
        rows = tf.reshape(maps, (-1, maps.shape[-1]))
        rows = tf.nn.bias_add(tf.matmul(rows, self.to_constant(linear.kernel)), self.to_constant(linear.bias))
        return tf.reshape(_ACTIVATIONS[activation](rows), (*maps.shape[:-1], -1))

    def convolve(self, maps: Tensor, linear: Linear, stride: int, activation: str | None = None) -> Tensor:
        maps, padding = _pad_maps(maps, linear, stride)
        maps = tf.nn.conv2d(maps, self.to_constant(linear.kernel), stride, padding)
        return _ACTIVATIONS[activation](tf.nn.bias_add(maps, self.to_constant(linear.bias)))

    def convolve_depthwise(
        self, maps: Tensor, linear: Linear, stride: int = 1, activation: str | None = None
    ) -> Tensor:
        kernel = self.to_constant(linear.kernel.swapaxes(2, 3))
        maps, padding = _pad_maps(maps, linear, stride)
        maps = tf.nn.depthwise_conv2d(maps, kernel, (1, stride, stride, 1), padding)
        return _ACTIVATIONS[activation](tf.nn.bias_add(maps, self.to_constant(linear.bias)))

    def normalize(self, maps: Tensor) -> Tensor:
        float32_maps = tf.cast(maps, tf.float32)
        centered = float32_maps - tf.reduce_mean(float32_maps, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
        return tf.cast(centered * (1 / _compute_std(variance)), maps.dtype)

    def reduce_mean(self, maps: Tensor) -> Tensor:
        return tf.cast(tf.reduce_mean(tf.cast(maps, tf.float32), tuple(range(1, len(maps.shape) - 1))), maps.dtype)

    def reduce_std(self, maps: Tensor) -> Tensor:
        variance = tf.math.reduce_variance(tf.cast(maps, tf.float32), tuple(range(1, len(maps.shape) - 1)))
        return tf.cast(_compute_std(variance), maps.dtype)

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return tf.matmul(tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True)), values)


def _pad_maps(maps: tf.Tensor, linear: Linear, stride: int) -> tuple[tf.Tensor, str]:
    """With a stride, "SAME" can be asymmetric, and oneDNN's fused kernels abort on explicit padding."""
    if 1 < stride == len(linear.kernel):
        return maps, "VALID"
    margins = [len(linear.kernel) // 2] * 2
    if stride == 1 or all(side % stride == 1 for side in maps.shape[1:3]):
        return maps, "SAME"
    return tf.pad(maps, [[0, 0], margins, margins, [0, 0]]), "VALID"


def _compute_std(variance: tf.Tensor) -> tf.Tensor:
    """Use float64: the vectorized float32 square root is approximate, so it depends on the position in the batch."""
    return tf.cast(tf.sqrt(tf.cast(variance, tf.float64) + LAYER_NORM_EPSILON), tf.float32)


@use_default_keras_config()
def build_frozen_model(backbone: Backbone, layers: Sequence[str]) -> keras.Model:
    """Return a model that maps pixels in 0..255 to a dict of `layers`."""
    pixels = keras.Input(backbone.image_shape)
    outputs = _apply_frozen_stages(backbone, layers, _KerasOperations(), pixels)
    model = keras.Model(pixels, outputs, name=f"{backbone.name}_{backbone.size[0]}")
    model.trainable = False
    return model


@use_default_keras_config()
def build_tuned_model(backbone: Backbone) -> keras.Model:
    """Return a model that maps the output of the frozen stages to the embedding."""
    maps = keras.Input(backbone.layer_shapes[POOLED])
    embedding = forward.apply_tuned_stages(
        backbone.name, backbone.tensors, backbone.tuned_blocks, _KerasOperations(), maps
    )
    return keras.Model(maps, embedding, name=f"{backbone.name}_tuned")


class _KerasOperations:
    numpy = keras.ops

    def to_constant(self, values: np.ndarray) -> Tensor:
        return values

    def apply_dense(self, maps: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        layer = keras.layers.Dense(len(linear.bias), activation, kernel_initializer="zeros")
        return _apply_layer(layer, maps, linear.kernel, linear.bias)

    def convolve(self, maps: Tensor, linear: Linear, stride: int, activation: str | None = None) -> Tensor:
        size = len(linear.kernel)
        layer = keras.layers.Conv2D(len(linear.bias), size, stride, activation=activation, kernel_initializer="zeros")
        maps = keras.layers.ZeroPadding2D(size // 2)(maps) if size > stride else maps
        return _apply_layer(layer, maps, linear.kernel, linear.bias)

    def convolve_depthwise(
        self, maps: Tensor, linear: Linear, stride: int = 1, activation: str | None = None
    ) -> Tensor:
        size, padding = len(linear.kernel), "same" if stride == 1 else "valid"
        layer = keras.layers.DepthwiseConv2D(
            size, stride, padding, activation=activation, depthwise_initializer="zeros"
        )
        maps = keras.layers.ZeroPadding2D(size // 2)(maps) if stride > 1 else maps
        return _apply_layer(layer, maps, linear.kernel.swapaxes(2, 3), linear.bias)

    def normalize(self, maps: Tensor) -> Tensor:
        return keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON, center=False, scale=False)(maps)

    def reduce_mean(self, maps: Tensor) -> Tensor:
        return keras.ops.mean(maps, axis=tuple(range(1, len(maps.shape) - 1)))

    def reduce_std(self, maps: Tensor) -> Tensor:
        centered = maps - keras.ops.mean(maps, axis=tuple(range(1, len(maps.shape) - 1)), keepdims=True)
        return keras.ops.sqrt(self.reduce_mean(centered * centered) + LAYER_NORM_EPSILON)

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = keras.ops.matmul(queries, keras.ops.transpose(keys, (0, 1, 3, 2)))
        return keras.ops.matmul(keras.ops.softmax(scores), values)


def _apply_layer(layer: keras.layers.Layer, maps: Tensor, kernel: np.ndarray, bias: np.ndarray) -> Tensor:
    outputs = layer(maps)
    layer.set_weights([kernel, bias])
    return outputs


def build_head(architecture: PretrainedArchitecture, backbone: Backbone, num_classes: int, policy: str) -> keras.Model:
    """Return a model from features to logits. `policy` applies only to tuned blocks; other layers are too small."""
    layers = [keras.Input(architecture.features)]
    if architecture.tuned_blocks:
        layers.append(build_tuned_model(backbone))
        for layer in list_all_layers(layers[-1]):
            layer.dtype_policy = policy
    # This frozen layer only standardizes, with the values from `Backbone.compute_statistics`.
    layers.append(
        keras.layers.BatchNormalization(epsilon=STANDARDIZATION_EPSILON, center=False, scale=False, trainable=False)
    )
    if architecture.hidden:
        layers += [keras.layers.Dropout(architecture.dropout), keras.layers.Dense(architecture.hidden, "relu")]
    # Zero initialization: a few hundred examples cannot correct random weights on a thousand features.
    output = keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return keras.Sequential([*layers, keras.layers.Dropout(architecture.dropout), output])


def list_tuned_variables(head: keras.Model) -> list[keras.Variable]:
    return [variable for layer in head.layers if isinstance(layer, keras.Model) for variable in layer.variables]


@use_default_keras_config()
def apply_tuned_blocks(backbone: Backbone, features: np.ndarray) -> np.ndarray:
    blocks = build_tuned_model(backbone)
    return np.concatenate([blocks(features[start : start + 32]) for start in range(0, len(features), 32)])
