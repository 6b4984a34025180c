"""Convert a Keras model to ONNX with the optional package tf2onnx."""

import math
from typing import Any

import numpy as np
import onnx
import tf2onnx
from tf2onnx.handler import tf_op

from ensemble.engines.tensorflow.backend import keras, tf
from ensemble.engines.tensorflow.internals import list_all_layers

_LARGE_KERNEL_SIZE = 50_000  # elements
_LAYERS_WITH_DYNAMIC_KERNEL = (keras.layers.Dense, keras.layers.Conv2D)  # tf2onnx requires constants in other layers


@tf_op("Erfc")
class _Erfc:
    """Converts Erfc, which TensorFlow uses for GELU, to 1 - Erf. tf2onnx dictates the method name."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def convert_to_onnx(model: keras.Model, images: tf.TensorSpec) -> onnx.ModelProto:
    """Pass large kernels through tf2onnx as graph inputs, because it keeps about 60 copies of every constant."""
    layers = [layer for layer in list_all_layers(model) if isinstance(layer, _LAYERS_WITH_DYNAMIC_KERNEL)]
    weights = [weight for layer in layers for weight in layer.weights if math.prod(weight.shape) > _LARGE_KERNEL_SIZE]
    kernels = {f"large_kernel_{index}": weight for index, weight in enumerate(weights)}

    def forward(images: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            return {"probabilities": model(images, training=False)}

    specs = [tf.TensorSpec(kernel.shape, kernel.dtype, name) for name, kernel in kernels.items()]
    onnx_model, _ = tf2onnx.convert.from_function(tf.function(forward), [images, *specs], opset=17)
    for graph_input in list(onnx_model.graph.input):
        if (name := graph_input.name) in kernels:
            onnx_model.graph.input.remove(graph_input)
            onnx_model.graph.initializer.append(onnx.numpy_helper.from_array(kernels[name].numpy(), name))
    return onnx_model
