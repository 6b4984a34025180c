"""Import and configure TensorFlow and Keras. Import them from here: the settings must precede their first import."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ensemble.engines.tensorflow import internals
from ensemble.errors import EnsembleError
from ensemble.system import has_cpu_bfloat16

__all__ = ["keras", "tf"]

# Start-up banners and "no GPU" messages. All other lines are shown.
_IGNORED_LOG_PATTERN = re.compile(
    r"^(WARNING: All log messages before absl.*|I\d{4} .*|To enable the following instructions.*"
    r"|.*failed call to cuInit.*(\(303\)|NO_DEVICE).*(\n=== Source Location Trace.*(\n\S+:\d+)*)?"
    r"|.*Unable to register cu\w+ factory.*)\n+",
    re.MULTILINE,
)
_EXECUTOR = "SINGLE_THREADED_EXECUTOR"


@contextmanager
def filter_native_stderr() -> Iterator[None]:
    """Filter the standard error output of C++ code, which no Python setting controls."""
    if sys.platform == "win32" or sys.stderr is None:  # replacing the descriptor breaks a Windows console stream
        yield
        return
    sys.stderr.flush()
    original_descriptor = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as captured_file:
        os.dup2(captured_file.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
            captured_file.seek(0)
            sys.stderr.write(_IGNORED_LOG_PATTERN.sub("", captured_file.read()))


@contextmanager
def _override_keras_backend() -> Iterator[None]:
    """Override keras.json through KERAS_BACKEND, then restore the variable, which child processes would inherit."""
    previous = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        yield
    finally:
        del os.environ["KERAS_BACKEND"]
        if previous is not None:
            os.environ["KERAS_BACKEND"] = previous


def _configure_gpus() -> list["tf.config.PhysicalDevice"]:
    """Enable memory growth on the visible GPUs and return them."""
    gpus = tf.config.get_visible_devices("GPU")
    for gpu in gpus:
        with suppress(RuntimeError, ValueError):  # the GPU is already initialized or has a memory limit
            tf.config.experimental.set_memory_growth(gpu, True)
    return list(gpus)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

with filter_native_stderr(), _override_keras_backend():
    import tensorflow as tf  # isort: skip
    import keras

    GPUS = _configure_gpus()
    USES_ONEDNN = internals.uses_onednn()  # may be off if TensorFlow was imported before this package

# Keras recompiles each grouped convolution, and TensorFlow then warns about code that the user cannot change.
tf.get_logger().addFilter(lambda record: "_conv_xla" not in record.getMessage())

if (_backend_name := keras.backend.backend()) != "tensorflow":
    raise EnsembleError(f"Keras is already running on {_backend_name}. Restart with KERAS_BACKEND=tensorflow.")


def has_native_cpu_bfloat16() -> bool:
    """Without the instructions and oneDNN, TensorFlow emulates bfloat16, slowly and with larger rounding errors."""
    return USES_ONEDNN and has_cpu_bfloat16()


def _set_tf32(enabled: bool) -> bool:
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(enabled)
    return bool(was_enabled)


class _ProcessConfig:
    """Overrides process-wide settings from the entry of the first thread to the exit of the last."""

    def __init__(self) -> None:
        self._lock, self._entry_count, self._restore_stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            if self._entry_count > 1:
                return
            for name, value in {"floatx": "float32", "image_data_format": "channels_last", "epsilon": 1e-7}.items():
                setter = getattr(keras.config, f"set_{name}")
                self._restore_stack.callback(setter, getattr(keras.config, name)())
                setter(value)
            if GPUS:
                self._restore_stack.callback(internals.set_determinism, internals.set_determinism(True))
                self._restore_stack.callback(_set_tf32, _set_tf32(False))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._restore_stack.close()


_PROCESS_CONFIG = _ProcessConfig()


@contextmanager
def use_default_keras_config() -> Iterator[None]:
    """Use Keras's defaults and deterministic GPU arithmetic, then restore the caller's settings."""
    policy = keras.config.dtype_policy()  # thread-local
    with _PROCESS_CONFIG:
        keras.config.set_dtype_policy("float32")
        try:
            yield
        finally:
            keras.config.set_dtype_policy(policy)


def set_intra_op_threads(thread_count: int) -> int:
    """Return the thread count in effect. The pool cannot be resized after TensorFlow's first operation."""
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    tf.constant(0)  # starts the pool, so that the count cannot change later
    return tf.config.threading.get_intra_op_parallelism_threads() or os.cpu_count() or 1


@contextmanager
def use_single_threaded_executor() -> Iterator[None]:
    """Run a compiled function's operations sequentially in a fixed order, so that a worker uses one core."""
    with use_default_keras_config(), ExitStack() as stack:
        if not GPUS:
            stack.enter_context(tf.experimental.function_executor_type(_EXECUTOR))
            stack.enter_context(internals.disable_memory_optimizer())
        yield


def wrap_inline_call(function: "tf.types.experimental.ConcreteFunction") -> Callable[..., list["tf.Tensor"]]:
    """Run `function`, which returns a list, on the calling thread. Requires `use_single_threaded_executor`.

    A normal call waits for a thread of TensorFlow's pool. A raw operation runs inline with bit-identical results,
    but TensorFlow retains a few megabytes for it until the process exits, so use this only for frequent calls.
    """
    if GPUS:
        return function
    captured_inputs, dtypes = function.captured_inputs, [output.dtype for output in function.outputs]
    options = {"Tout": dtypes, "f": function, "config_proto": internals.get_call_config(), "executor_type": _EXECUTOR}
    return lambda *inputs: tf.raw_ops.StatefulPartitionedCall(args=[*inputs, *captured_inputs], **options)
