"""All uses of private TensorFlow and Keras APIs. Imports are deferred, because `backend` must import them first."""

import importlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The modules under which a serialized config lists Keras's built-in classes.
FUNCTIONAL_MODULE = "keras.src.models.functional"
OPERATION_MODULES = {"keras.src.ops.numpy", "keras.src.ops.nn"}


def uses_onednn() -> bool:
    return bool(importlib.import_module("tensorflow.python.util._pywrap_util_port").IsMklEnabled())


def set_determinism(enabled: bool) -> bool:
    """Return the previous value. The public API can only enable determinism."""
    config = importlib.import_module("tensorflow.python.framework.config")
    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism() if enabled else config.disable_op_determinism()
    return bool(was_enabled)


@contextmanager
def use_keras_seed_source(generator: random.Random) -> Iterator[None]:
    module: Any = importlib.import_module("keras.src.random.seed_generator")
    previous, module.python_random = module.python_random, generator
    try:
        yield
    finally:
        module.python_random = previous


@contextmanager
def disable_memory_optimizer() -> Iterator[None]:
    """In large graphs, it rewrites sums to use temporary variables, which the single-threaded executor cannot run."""
    context = importlib.import_module("tensorflow.python.eager.context").context()
    options, config = context.function_call_options, context.config
    previous_config, rewrite_options = options.config_proto_serialized, config.graph_options.rewrite_options
    rewrite_options.memory_optimization = rewrite_options.NO_MEM_OPT
    options.config_proto_serialized = config
    try:
        yield
    finally:
        options.config_proto_serialized = type(config).FromString(previous_config)


def get_call_config() -> bytes:
    """Return the serialized graph optimizer config that applies to function calls in the current context."""
    context = importlib.import_module("tensorflow.python.eager.context").context()
    return bytes(context.function_call_options.config_proto_serialized)


def get_softmax_logits(softmax: Any) -> Any | None:
    """Return the logits that Keras caches on a softmax output for `fit`, or None."""
    return getattr(softmax, "_keras_logits", None)


def list_all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())  # `model.layers` omits the sublayers of custom layers
