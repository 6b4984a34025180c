"""Build any supported Keras model as a `Network`, and serialize models that use only built-in layers."""

import json
import math
import random
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ensemble.engines.model_spec import ModelBuilder, ModelSpec
from ensemble.engines.tensorflow import internals
from ensemble.engines.tensorflow.backbones import build_head
from ensemble.engines.tensorflow.backend import keras, tf, use_default_keras_config
from ensemble.engines.tensorflow.cnn import CNN
from ensemble.errors import InputError
from ensemble.evaluation.combiners import MIN_PROBABILITY
from ensemble.models.specs import BuiltInArchitecture, PretrainedArchitecture, Shape

_ALLOWED_MODULES = {
    "keras.layers": keras.layers,
    "keras.initializers": keras.initializers,
    "keras.regularizers": keras.regularizers,
    "keras.constraints": keras.constraints,
}
_ALLOWED_CLASSES = {
    ("keras", "Sequential"),
    ("keras", "DTypePolicy"),
    (internals.FUNCTIONAL_MODULE, "Functional"),
    *((None, f"__{kind}__") for kind in ("keras_tensor", "tuple", "numpy", "tensor", "slice", "ellipsis")),
}
# These layers run code or open files that their config specifies.
_UNSAFE_LAYERS = {
    "Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer",
    "StringLookup", "IntegerLookup", "TextVectorization",
}  # fmt: skip
# Keras draws its seeds from one generator, so only one thread may build or trace at a time.
BUILD_LOCK = threading.RLock()


def serialize_standard_model(model: keras.Model) -> dict[str, Any] | None:
    """Return the model's config, or None if rebuilding it would require user code."""
    try:
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError, ValueError):
        return None
    config.pop("compile_config", None)
    return config if _is_standard_config(config) else None


def deserialize_standard_model(config: dict[str, Any], shape: Shape) -> keras.Model:
    if not _is_standard_config(config):
        raise InputError("Cannot open the run's stored model: it references code outside Keras's built-in layers.")
    model = keras.saving.deserialize_keras_object(json.loads(json.dumps(config)), safe_mode=True)
    if not model.built:
        model(tf.zeros((1, *shape)))
    return model


def _is_standard_config(node: Any) -> bool:
    if isinstance(node, list):
        return all(map(_is_standard_config, node))
    if not isinstance(node, dict):
        return True
    if "class_name" in node:
        module, name = node.get("module"), str(node["class_name"])
        is_allowed = (
            (module, name) in _ALLOWED_CLASSES
            or (module in _ALLOWED_MODULES and isinstance(getattr(_ALLOWED_MODULES[module], name, None), type))
            or (module in internals.OPERATION_MODULES and name[:1].isupper())
        )
        if not is_allowed or name in _UNSAFE_LAYERS or node.get("registered_name") not in (None, name):
            return False
    return all(map(_is_standard_config, node.values()))


class Network:
    """A classifier that maps pixels in 0..255 to logits and exposes its state as named arrays."""

    def __init__(
        self, model: keras.Model, rescales_pixels: bool = True, ends_in_softmax: bool = False, is_builtin: bool = False
    ) -> None:
        self.model, self.rescales_pixels, self.ends_in_softmax = model, rescales_pixels, ends_in_softmax
        self.has_custom_code = not is_builtin  # custom code may require AutoGraph, which slows tracing
        variables = model.get_named_variables() if isinstance(model, CNN) else _index_variables(model)
        self.variables = {f"model/{name}": variable for name, variable in variables.items()}

    def compute_logits(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        images = tf.cast(images, tf.float32)
        outputs = call_model(self.model, images if self.rescales_pixels else images / 255, training)
        if not self.ends_in_softmax:
            return tf.cast(outputs, tf.float32)
        logits = internals.get_softmax_logits(outputs)  # AutoGraph cannot convert `:=`
        if logits is not None:
            return tf.cast(logits, tf.float32)
        return tf.math.log(tf.cast(outputs, tf.float32) + MIN_PROBABILITY)

    def get_weights(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def load_weights(self, tensors: dict[str, np.ndarray]) -> None:
        for name, variable in self.variables.items():
            stored_shape, shape = tensors[name].shape if name in tensors else "absent", tuple(variable.shape)
            if stored_shape != shape:
                raise InputError(f"Tensor {name} is {shape} in the model and {stored_shape} in the run.")
            variable.value.assign(tensors[name])
        for layer in internals.list_all_layers(self.model):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # refreshes the layer's copies of its weights


def _index_variables(model: keras.Model) -> dict[str, keras.Variable]:
    """Return the variables by index and name, without Keras's auto-generated numbers, which differ between builds."""
    layer_patterns = {"_?".join(type(layer).__name__.strip("_")) for layer in internals.list_all_layers(model)}
    numbered_name = re.compile(rf"^({'|'.join({'variable', *layer_patterns})})_\d+", re.IGNORECASE)
    variables = enumerate(model.variables)
    return {f"{index:03d}/" + numbered_name.sub(r"\1", variable.name): variable for index, variable in variables}


def build_network(model_spec: ModelSpec, precision: str = "float32", seed: int = 0) -> Network:
    policy = "mixed_bfloat16" if precision == "bfloat16" else "float32"
    architecture, shape, num_classes = model_spec.architecture, model_spec.shape, model_spec.num_classes
    with use_seed(seed):
        if isinstance(architecture, BuiltInArchitecture):
            return Network(CNN(architecture, shape, num_classes, policy), is_builtin=True)
        if isinstance(architecture, PretrainedArchitecture):
            assert model_spec.backbone is not None
            return Network(build_head(architecture, model_spec.backbone, num_classes, policy), is_builtin=True)
        if architecture.config:
            model = deserialize_standard_model(architecture.config, shape)
        else:
            model = call_builder(model_spec.require_builder(), shape, num_classes)
    for layer in internals.list_all_layers(model):
        layer.dtype_policy = policy
    return Network(model, architecture.rescales_pixels, architecture.ends_in_softmax)


def get_input_spec(model_spec: ModelSpec, batch_size: int | None) -> tf.TensorSpec:
    if isinstance(model_spec.architecture, PretrainedArchitecture):
        return tf.TensorSpec((batch_size, *model_spec.architecture.features), tf.float32)
    return tf.TensorSpec((batch_size, *model_spec.shape), tf.uint8)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the generators that builders use, then restore the caller's random state."""
    with BUILD_LOCK, use_default_keras_config():
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Keras gets a separate generator, because other threads, such as Dask's, use the global one at any time.
        try:
            with internals.use_keras_seed_source(random.Random(seed)):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def call_builder(builder: ModelBuilder, shape: Shape, num_classes: int) -> keras.Model:
    model = builder(input_shape=shape, num_classes=num_classes)
    if not isinstance(model, keras.Model):
        raise TypeError(f"it returned {type(model).__name__}, not a keras.Model")
    call_model(model, tf.zeros((1, *shape)), training=False)  # a subclass creates its weights on the first call
    return model


def call_model(model: keras.Model, images: tf.Tensor, training: bool) -> tf.Tensor:
    """Call `model`, reshaping `images` if its declared input is flat or has no channel axis."""
    input_shape = tuple(model.inputs[0].shape[1:]) if getattr(model, "inputs", None) else ()
    image_shape = tuple(images.shape[1:])
    if input_shape in ((math.prod(image_shape),), image_shape[:2]) and math.prod(input_shape) == math.prod(image_shape):
        images = keras.ops.reshape(images, (-1, *input_shape))
    return model(images, training=training)
