"""Import a user's Keras model, infer its behavior from its outputs and traced graph, and read its `compile` config."""

import importlib
import importlib.util
import json
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ensemble.engines.model_spec import ModelBuilder, ModelSpec
from ensemble.engines.tensorflow.backend import keras, tf, use_default_keras_config
from ensemble.engines.tensorflow.internals import list_all_layers
from ensemble.engines.tensorflow.network import (
    BUILD_LOCK,
    Network,
    build_network,
    call_builder,
    call_model,
    deserialize_standard_model,
    get_input_spec,
    serialize_standard_model,
    use_seed,
)
from ensemble.errors import InputError
from ensemble.models.specs import COMPILED_OPTIMIZER, Hyperparameters, Shape, UserArchitecture
from ensemble.option_formatting import format_option
from ensemble.options import MemberOptions

_LARGE_CONSTANT = 10
_MIN_FROZEN_PARAMETERS = 16_384  # fewer do not justify a separate file
_CROSS_ENTROPY_CLASSES = (keras.losses.CategoricalCrossentropy, keras.losses.SparseCategoricalCrossentropy)
_CROSS_ENTROPY_FUNCTIONS = (keras.losses.categorical_crossentropy, keras.losses.sparse_categorical_crossentropy)
_ARITHMETIC_OPERATIONS = {"Mul", "RealDiv", "Sub", "AddV2", "BiasAdd"}
_LEARNED_OPERATIONS = {"Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum"}
_UNSEEDED_OPERATIONS = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle"}


def wrap_user_model(model: keras.Model, shape: Shape, num_classes: int) -> Network:
    probe = np.random.default_rng(0).random((4, *shape), np.float32)
    outputs = call_model(model, tf.constant(probe), training=False)
    if not tf.is_tensor(outputs) or tuple(outputs.shape) != (4, num_classes):
        output_shape = tuple(outputs.shape[1:]) if tf.is_tensor(outputs) else type(outputs).__name__
        raise ValueError(f"it must return one output for each of the {num_classes} classes, but returns {output_shape}")
    values = np.asarray(tf.cast(outputs, tf.float32))
    ends_in_softmax = bool((values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=0.01))
    graph = _trace(lambda images: call_model(model, images, training=False), shape)
    if _find_source_tensor(graph.outputs[0]).op.type == "Sigmoid":  # two untrained sigmoids also sum to about 1
        raise ValueError("it ends in a sigmoid, but it must return logits or softmax probabilities")
    return Network(model, _has_pixel_rescaling(graph), ends_in_softmax)


def _has_pixel_rescaling(graph: tf.Graph) -> bool:
    """Return whether the first arithmetic on the pixels, in a layer or in plain code, implies a range of 0..255."""
    dependent_tensors = {graph.inputs[0].name}
    for operation in graph.get_operations():
        if operation.type in _LEARNED_OPERATIONS or dependent_tensors.isdisjoint(
            tensor.name for tensor in operation.inputs
        ):
            continue
        dependent_tensors.update(tensor.name for tensor in operation.outputs)
        if operation.type not in _ARITHMETIC_OPERATIONS:
            continue
        for tensor in operation.inputs:
            constant = tf.get_static_value(_find_source_tensor(tensor)) if tensor.dtype.is_floating else None
            magnitude = 0.0 if constant is None else float(np.max(np.abs(constant), initial=0))
            if magnitude > _LARGE_CONSTANT:
                return operation.type != "Mul"  # a large offset or divisor implies 0..255, a large factor 0..1
            if operation.type == "Mul" and 0 < magnitude < 1 / _LARGE_CONSTANT:
                return True
    return False


def _find_source_tensor(tensor: tf.Tensor) -> tf.Tensor:
    """Follow `tensor` back through operations that preserve the magnitude of its values."""
    while tensor.op.type in ("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze", "BroadcastTo", "Neg"):
        tensor = tensor.op.inputs[0]
    return tensor


def check_is_resumable(network: Network, shape: Shape) -> None:
    graph = _trace(lambda images: network.compute_logits(images, training=True), shape)
    operation_types = {operation.type for operation in graph.get_operations()}
    variable_ids = {id(variable.value) for variable in network.variables.values()}
    if operation_types & _UNSEEDED_OPERATIONS or any(id(variable) not in variable_ids for variable in graph.variables):
        raise ValueError(
            "it keeps random or other state outside its Keras variables, which checkpoints cannot store. "
            "Use built-in layers, add_weight, or keras.random with a SeedGenerator that the layer owns"
        )


@use_default_keras_config()
def has_batch_dependence(model_spec: ModelSpec) -> bool:
    """Return whether an image's output in training depends on the rest of its batch, as with batch normalization."""
    network, spec = build_network(model_spec), get_input_spec(model_spec, 4)
    weights, outputs = network.get_weights(), []
    images = np.random.default_rng(0).integers(0, 256, spec.shape.as_list())
    for other_images in (images[1:], images[1:] // 4):
        network.load_weights(weights)  # so that dropout drops the same units
        outputs.append(
            network.compute_logits(tf.constant(np.concatenate([images[:1], other_images])), training=True)[0]
        )
    return not np.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-6)


def _trace(function: ModelBuilder, shape: Shape) -> tf.Graph:
    with BUILD_LOCK:
        return tf.function(function).get_concrete_function(tf.TensorSpec((2, *shape))).graph


def import_builder(spec: str) -> ModelBuilder:
    """Import `file.py:name` or `module:name`. `spec` must come from the user, never from a stored run."""
    source, _, name = spec.rpartition(":")
    with _wrap_user_model_errors(spec):
        if source.endswith(".py"):
            path = Path(source).expanduser().resolve()
            module = _import_file(path, path.read_bytes())
        else:
            if "" not in sys.path:  # gives the installed command the search path of `python -m ensemble`
                sys.path.append("")
            module = importlib.import_module(source)
        return getattr(module, name)


@cache
def _import_file(path: Path, content: bytes) -> object:
    """Cache by `content`, so that a notebook session reloads an edited file."""
    spec = importlib.util.spec_from_file_location(f"ensemble_model_{path.stem}".replace(".", "_"), path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for imports of sibling modules
    exec(compile(content, path, "exec"), vars(module))
    return module


def describe_user_model(name: str, builder: ModelBuilder, shape: Shape, num_classes: int) -> UserArchitecture:
    with _wrap_user_model_errors(name), warnings.catch_warnings(action="ignore"):
        with use_seed(0):
            model = call_builder(builder, shape, num_classes)
        network = wrap_user_model(model, shape, num_classes)
        check_is_resumable(network, shape)
        config, has_same_weights = serialize_standard_model(model), False
        if config:
            with use_seed(0):
                rebuilt = Network(deserialize_standard_model(config, shape))
            has_same_weights = all(map(np.array_equal, model.get_weights(), rebuilt.model.get_weights()))
            if _get_trainable_flags(rebuilt) != _get_trainable_flags(network):  # a config cannot freeze part of a layer
                config, has_same_weights = None, False
        if not config:
            with use_seed(0):
                second_model = call_builder(builder, shape, num_classes)
            if set(map(id, model.trainable_variables)) & set(map(id, second_model.trainable_variables)):
                raise ValueError("it reuses layers created outside the builder, so members would share their weights")
        shapes = tuple(tuple(variable.shape) for variable in model.variables)
        frozen = _list_frozen_variables(network)
        return UserArchitecture(
            config, has_same_weights, shapes, network.rescales_pixels, network.ends_in_softmax, frozen
        )


def _list_frozen_variables(network: Network) -> tuple[str, ...]:
    frozen_layers = [layer for layer in list_all_layers(network.model) if not layer.trainable]
    frozen_ids = {id(weight) for layer in frozen_layers for weight in layer.weights if not weight.trainable}
    names = tuple(name for name, variable in network.variables.items() if id(variable) in frozen_ids)
    parameter_count = sum(math.prod(network.variables[name].shape) for name in names)
    return names if parameter_count >= _MIN_FROZEN_PARAMETERS else ()


def _get_trainable_flags(network: Network) -> dict[str, bool]:
    return {name: variable.trainable for name, variable in network.variables.items()}


def load_model_file(path: Path) -> tuple[ModelSpec, dict[str, np.ndarray]]:
    if path.suffix.lower() != ".keras":
        raise InputError(f"{path} is not a .keras file, the only format that Keras loads in safe mode.")

    def load(**_: object) -> keras.Model:
        return keras.saving.load_model(path.resolve(strict=True), compile=False, safe_mode=True)

    with _wrap_user_model_errors(str(path)):
        model = load()
        shape = _infer_image_shape(model)
        num_classes = call_model(model, tf.zeros((1, *shape)), training=False).shape[-1]
        network = wrap_user_model(model, shape, num_classes)
    architecture = UserArchitecture(None, False, (), network.rescales_pixels, network.ends_in_softmax)
    return ModelSpec(str(path), architecture, shape, num_classes, load), network.get_weights()


def _infer_image_shape(model: keras.Model) -> Shape:
    inputs = getattr(model, "inputs", None)
    shape = tuple(inputs[0].shape[1:]) if inputs and len(inputs) == 1 else ()
    if None not in shape:
        if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
            return math.isqrt(shape[0]), math.isqrt(shape[0]), 1
        if len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3)):
            return shape[0], shape[1], shape[2] if len(shape) == 3 else 1
    raise ValueError(f"it must take one grayscale or color image of a fixed size, but its input shape is {shape}")


@contextmanager
def _wrap_user_model_errors(name: str) -> Iterator[None]:
    """Report any exception from user code as an `InputError`, and restore the Keras settings that it changes."""
    try:
        with use_default_keras_config():
            yield
    except Exception as error:
        raise InputError(f"Cannot use the model {name}: {error} ({type(error).__name__}).") from error


def apply_compile_config(
    hyperparameters: Hyperparameters, model: keras.Model, options: MemberOptions
) -> Hyperparameters:
    """Apply the model's `compile` config, which `options` override. Reject what would not train as under `fit`."""
    if type(model).train_step is not keras.Model.train_step or type(model).compute_loss is not keras.Model.compute_loss:
        raise InputError("its custom `train_step` or `compute_loss` would be ignored. Use `add_loss` for extra losses")
    if not model.compiled:
        return hyperparameters
    hyperparameters = replace(hyperparameters, label_smoothing=_get_label_smoothing(model.loss))
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)  # float16 wraps it in a loss scaler
    if options.optimizer or optimizer is None:
        return hyperparameters
    name, config = type(optimizer).__name__, optimizer.get_config()
    if getattr(keras.optimizers, name, None) is not type(optimizer) or config["use_ema"]:
        hint = f"Choose one with {format_option('optimizer')}"
        raise InputError(f"its optimizer, {name}, is not a built-in Keras optimizer or sets `use_ema`. {hint}")
    learning_rate = config.pop("learning_rate")
    if not (options.learning_rate or isinstance(learning_rate, float)):
        hint = f"Specify {format_option('learning_rate')} and {format_option('schedule')}"
        raise InputError(f"its optimizer has a learning rate schedule, which is not supported. {hint}")
    return replace(
        hyperparameters,
        optimizer=COMPILED_OPTIMIZER,
        learning_rate=options.learning_rate or float(f"{learning_rate:.7g}"),  # undoes the float32 rounding
        keras_optimizer={"class_name": name, "config": json.loads(json.dumps(config))},
    )


def _get_label_smoothing(loss: object) -> float:
    loss = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    if loss is None or loss in _CROSS_ENTROPY_FUNCTIONS:
        return 0.0
    if isinstance(loss, _CROSS_ENTROPY_CLASSES) and type(loss) in _CROSS_ENTROPY_CLASSES:
        config = loss.get_config()
        if config["reduction"] in ("sum_over_batch_size", "mean") and config.get("ignore_class") is None:
            return float(config.get("label_smoothing", 0))
    raise InputError(
        f"it is compiled with the loss {getattr(loss, 'name', None) or getattr(loss, '__name__', loss)}, but members "
        f"train on mean cross-entropy. Omit the loss. Use {format_option('class_weights', True)} for rare classes"
    )
