"""The state of a running Keras `fit`: its variables as named arrays, and its position in the data.

PRIVATE INTERFACES: this is the only module of the package that uses private names of Keras.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR, global_seed_generator
from keras.src.trainers.epoch_iterator import EpochIterator

from ensemble.checkpoint.tensors import Tensors
from ensemble.errors import EnsembleError, InputError
from ensemble.keras_callback.random_state import get_generator_states, load_generator_states

_BACKEND = keras.backend.backend()
_VARIABLE_GROUPS = ("model/", "optimizer/", "attributes/")
_STATEFUL_RANDOM_OPERATION = re.compile("Random(?!Dataset|IndexShuffle)|(Parameterized)?TruncatedNormal|Multinomial")
# The Keras callbacks whose state affects training, and the attributes that hold it.
_STATE_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


def get_model_state(model: Any) -> Tensors:
    return _to_numpy(_get_variables(model) | _index_variables("metrics", model.metrics_variables))


def get_weights(model: Any) -> Tensors:
    return _to_numpy(_index_variables("model", model.variables))


def _to_numpy(variables: dict[str, Any]) -> Tensors:
    return {name: keras.ops.convert_to_numpy(variable) for name, variable in variables.items()}


def select_changed(tensors: Tensors, reference: Tensors, prefix: str = "") -> Tensors:
    """Return the tensors that are not bit-identical in reference, with prefix before their names."""
    names = [name for name in tensors if name not in reference or tensors[name].tobytes() != reference[name].tobytes()]
    return {prefix + name: tensors[name] for name in names}


def apply_overrides(tensors: Tensors, prefix: str) -> Tensors:
    """Replace each tensor NAME with the tensor prefix + NAME, if there is one."""
    return tensors | {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def find_nonfinite_constants(model: Any, allow_nan: bool) -> Tensors:
    """Return a mask of the infinities of each model variable. allow_nan adds the NaNs of non-trainable variables."""
    masks = {}
    for name, variable in _index_variables("model", model.variables).items():
        if "float" in variable.dtype:
            tensor = keras.ops.convert_to_numpy(variable)
            mask = ~np.isfinite(tensor) if allow_nan and not variable.trainable else np.isinf(tensor)
            if mask.any():
                masks[name] = mask
    return masks


def find_diverged_variable(tensors: Tensors, constant_masks: Tensors) -> str | None:
    """Return the name of a model or optimizer variable with a non-finite value outside constant_masks."""
    for name, tensor in tensors.items():
        if name.startswith(("model/", "optimizer/")) and "float" in tensor.dtype.name and not np.isfinite(tensor).all():
            if name.startswith("model/"):
                is_constant = bool((np.isfinite(tensor) | constant_masks.get(name, False)).all())
            else:  # the moving average of an infinite weight is infinite too
                is_constant = any(np.array_equal(np.isinf(tensor), mask) for mask in constant_masks.values())
            if not is_constant:
                return name
    return None


def check_compatible(model: Any, tensors: Tensors, source: str) -> None:
    saved_names = {_get_variable_key(name): name for name in tensors if name.startswith(_VARIABLE_GROUPS)}
    prefix = f"{source} does not match the model"
    for name, variable in _get_variables(model, tensors).items():
        tensor = tensors.get(saved_names.pop(_get_variable_key(name), ""))
        actual = "absent" if tensor is None else f"{tensor.dtype.name} {tensor.shape}"
        if actual != (expected := f"{keras.backend.standardize_dtype(variable.dtype)} {tuple(variable.shape)}"):
            raise InputError(f"{prefix}: {name} is {actual} in the checkpoint and {expected} in the model.")
    for name in saved_names.values():
        raise InputError(f"{prefix}: {name} is {tensors[name].shape} in the checkpoint and absent in the model.")


def load_model_state(model: Any, tensors: Tensors) -> None:
    saved = {_get_variable_key(name): tensor for name, tensor in tensors.items()}
    metrics = _index_variables("metrics", model.metrics_variables)
    if any(np.shape(saved.get(_get_variable_key(name), [[[]]])) != tuple(metrics[name].shape) for name in metrics):
        metrics = {}  # the compiled metrics have changed, so they cover only the rest of this epoch
    for name, variable in (_get_variables(model, tensors) | metrics).items():
        value = saved[_get_variable_key(name)]
        if hasattr(variable, "assign"):
            variable.assign(value)
        else:  # a PyTorch buffer
            variable.copy_(keras.ops.convert_to_tensor(value))


def _get_variables(model: Any, checkpoint: Tensors | None = None) -> dict[str, Any]:
    variables = _index_variables("model", model.variables)  # includes the state of the layers' random generators
    variables |= _index_variables("optimizer", getattr(model.optimizer, "variables", ()))
    if checkpoint and not any(name.startswith("attributes/") for name in checkpoint):  # absent in earlier versions
        return variables
    others = [variable for optimizer in _list_optimizers(model) for variable in optimizer.variables]
    for value in _list_attributes(model):
        if isinstance(value, keras.layers.TorchModuleWrapper):  # buffers, such as batch normalization statistics
            persistent_ids = set(map(id, value.module.state_dict(keep_vars=True).values()))
            others += [buffer for buffer in value.module.buffers() if id(buffer) in persistent_ids]
        elif _BACKEND == "tensorflow" and isinstance(value, (tf := sys.modules["tensorflow"]).random.Generator):
            others.append(value.state)
        elif _BACKEND == "tensorflow" and isinstance(value, tf.Variable) and value.dtype != tf.string:
            others.append(value)
    known_ids = set(map(id, variables.values()))
    return variables | _index_variables("attributes", [other for other in others if id(other) not in known_ids])


def _list_attributes(model: Any) -> list[Any]:
    """Return the layers and their distinct attribute values, with containers flattened, in a reproducible order."""
    layers = model._flatten_layers()
    pending, found = [*layers, *(value for layer in layers for _, value in sorted(vars(layer).items()))], {}
    for value in pending:
        if id(value) not in found and isinstance(value, dict | list | tuple):
            pending.extend(value.values() if isinstance(value, dict) else value)
        found[id(value)] = value
    return list(found.values())


def _list_optimizers(model: Any) -> list[Any]:
    return [value for value in _list_attributes(model) if isinstance(value, keras.Optimizer)]


def _index_variables(group: str, variables: Sequence[Any]) -> dict[str, Any]:
    return {f"{group}/{index:03d}/{getattr(item, 'path', 'variable')}": item for index, item in enumerate(variables)}


def _get_variable_key(name: str) -> str:
    """Return "group/index". Paths are unstable, because Keras numbers layer names per process."""
    return "/".join(name.split("/")[:2])


def get_callback_state(callbacks: Sequence[Any]) -> Tensors:
    tensors: Tensors = {}
    for prefix, callback, names in _list_stateful_callbacks(callbacks):
        tensors |= {prefix + name: np.array(value) for name in names if (value := getattr(callback, name)) is not None}
        for index, weights in enumerate(getattr(callback, "best_weights", None) or ()):
            tensors[f"{prefix}best_weights/{index:06d}"] = weights
    return tensors


def load_callback_state(callbacks: Sequence[Any], tensors: Tensors) -> None:
    for prefix, callback, names in _list_stateful_callbacks(callbacks):
        for name in names:
            if prefix + name in tensors:
                setattr(callback, name, tensors[prefix + name].item())
        if weights := [tensors[name] for name in sorted(tensors) if name.startswith(f"{prefix}best_weights/")]:
            callback.best_weights = weights


def has_stopped_early(callbacks: Sequence[Any], tensors: Tensors) -> bool:
    return any(tensors.get(f"{prefix}stopped_epoch", 0) for prefix, _, _ in _list_stateful_callbacks(callbacks))


def _list_stateful_callbacks(callbacks: Sequence[Any]) -> list[tuple[str, Any, tuple[str, ...]]]:
    return [
        (f"callbacks/{callback_type.__name__}-{index}/", callback, names)
        for callback_type, names in _STATE_ATTRIBUTES.items()
        for index, callback in enumerate(callback for callback in callbacks if isinstance(callback, callback_type))
    ]


@contextmanager
def wrap_ema_finalization(callback: Any, wrapper: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """Pass wrapper the method with which a SwapEMAWeights callback discards the training weights in the last epoch."""
    finalize = callback._finalize_ema_values
    callback._finalize_ema_values = lambda: wrapper(finalize)
    try:
        yield
    finally:
        vars(callback).pop("_finalize_ema_values", None)


class RunningFit:
    """The `fit` call on the stack. Keras has no public access to its batches or to the other callbacks."""

    def __init__(self) -> None:
        for frame in _iter_frames(inspect.currentframe()):
            if frame.f_code.co_name == "fit" and isinstance(frame.f_locals.get("epoch_iterator"), EpochIterator):
                self._frame, frame_locals = frame, frame.f_locals
                self.model, self._epoch_iterator = frame_locals["self"], frame_locals["epoch_iterator"]
                self.callbacks: list[Any] = frame_locals["callbacks"].callbacks
                self.initial_epoch: int = frame_locals["initial_epoch"]
                break
        else:
            raise EnsembleError("CheckpointCallback requires Keras `fit`. In a custom loop, use CheckpointManager.")
        batches, adapter = self._epoch_iterator, self._epoch_iterator.data_adapter
        self._has_custom_step = getattr(self.model.train_step, "__func__", None) is not keras.Model.train_step
        self._is_array, is_tf_data = (type(adapter).__name__ == f"{kind}Adapter" for kind in ("ArrayData", "TFDataset"))
        # The state of a generator from which a background thread draws is undefined. The replay reproduces it.
        self._is_prefetched = _BACKEND == "tensorflow" or is_tf_data or bool(getattr(adapter, "enqueuer", None))
        self._event_count = 0
        self._event_states: Tensors = {}
        self._previous_states: Tensors = {}
        self._replayed: Tensors = {}
        if not (self._is_array or is_tf_data or (self._is_prefetched and batches.steps_per_epoch)):
            for owner, name in (batches, "_get_iterator"), (adapter, "on_epoch_begin"), (adapter, "on_epoch_end"):
                setattr(owner, name, partial(self._run_data_event, getattr(owner, name)))

    def is_running(self, frame: FrameType | None) -> bool:
        return self._frame in _iter_frames(frame)

    def check_resumable(self) -> None:
        """Reject training state that cannot be saved. TensorFlow's graph exists only after the first step."""
        prefix = "CheckpointCallback cannot resume this model exactly"
        for value in _list_attributes(self.model) if _BACKEND == "torch" else ():
            if isinstance(value, sys.modules["torch"].optim.Optimizer):
                raise InputError(f"{prefix}: it holds torch.optim.{type(value).__name__}. Use a Keras optimizer.")
        if _BACKEND == "tensorflow" and inspect.isfunction(self.model.train_function):
            step = inspect.getclosurevars(self.model.train_function).nonlocals.get("one_step_on_data")
            functions: Any = getattr(getattr(step, "__wrapped__", None), "_list_all_concrete_functions", list)()
            for function in functions[-1:]:  # the first trace also contains the variables' initializers
                graph = function.graph.as_graph_def()
                for node in (*graph.node, *(node for inner in graph.library.function for node in inner.node_def)):
                    if _STATEFUL_RANDOM_OPERATION.match(node.op):
                        raise InputError(
                            f"{prefix}: the state of the tf.random operation {node.name} cannot be saved. "
                            "Use keras.random, with a keras.random.SeedGenerator attribute as its `seed`."
                        )

    def get_state(self) -> Tensors:
        """Return the global generators' state, and the indices of the variables that each optimizer updates."""
        tensors = {f"random/{name}": state for name, state in get_generator_states().items()}
        if self._is_prefetched:
            tensors = {name: tensors[name] for name in tensors if name.startswith(f"random/{_BACKEND}.")}
        if generator := get_global_attribute(GLOBAL_SEED_GENERATOR):
            tensors |= _to_numpy({"random/keras": generator.state})
        indices = {id(variable): index for index, variable in enumerate(self.model.variables)}
        for index, optimizer in enumerate(_list_optimizers(self.model)):
            if optimizer.built and all(id(variable) in indices for variable in optimizer._trainable_variables):
                tensors[f"fit/targets/{index}"] = np.array(
                    [indices[id(v)] for v in optimizer._trainable_variables], int
                )
        return tensors | self._event_states

    def load_generators(self, tensors: Tensors) -> None:
        """End the replay, and continue from the saved state of the global generators."""
        self._replayed = {}
        if "random/keras" in tensors:
            global_seed_generator().state.assign(tensors["random/keras"])
        load_generator_states(tensors, "random/")

    def _run_data_event(self, method: Callable[[], Any]) -> Any:
        """Record or replay the global generators where the data may shuffle, since dropout also draws from them."""
        prefix, self._event_count = f"random/events/{self._event_count}/", self._event_count + 1
        load_generator_states(self._replayed, prefix)
        previous_states, self._previous_states = self._previous_states, get_generator_states()
        self._event_states |= select_changed(self._previous_states, previous_states, prefix)
        return method()

    def build(self, tensors: Tensors) -> None:
        """Create the variables that Keras defers to the first step, without reading the data."""
        model, is_tensorflow = self.model, _BACKEND == "tensorflow"
        with model.distribute_strategy.scope() if is_tensorflow else nullcontext():
            _build_optimizers(model, tensors)
            saved_count = sum(name.startswith((*_VARIABLE_GROUPS, "metrics/")) for name in tensors)
            if is_tensorflow and len(_get_variables(model, tensors)) + len(model.metrics_variables) < saved_count:
                spec = self._epoch_iterator._distributed_dataset.element_spec
                if type(model).call is keras.Model.call:  # only `train_step` knows how to build the layers
                    step = partial(model.distribute_strategy.run, model.train_step)
                    sys.modules["tensorflow"].function(lambda data: step((data,))).get_concrete_function(spec)
                else:
                    model._symbolic_build(data_batch=spec)
                _build_optimizers(model, tensors)

    def count_updates(self) -> int:
        """Return the optimizer's step count if an execution can be shorter than Keras reports, and otherwise 0."""
        if (
            self._has_custom_step
            or self.model.steps_per_execution == 1
            or self._epoch_iterator.data_adapter.num_batches
        ):
            return 0
        getattr(self.model, "state_sync", bool)()
        return int(getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)._iterations)

    def set_initial_epoch(self, epoch: int | None) -> None:
        self.model._initial_epoch = epoch

    def set_last_step(self, logs: dict[str, float]) -> None:
        """Set the results of the last step, which `fit` reads even if the resumed epoch has no batch left."""
        self._frame.f_locals["logs"] = logs
        if _BACKEND == "jax":
            groups = [f"{group}_variables" for group in ("trainable", "non_trainable", "optimizer", "metrics")]
            self.model._jax_state = dict(zip(groups, self.model._get_jax_state(True, True, True, True), strict=True))

    def filter_batches(self, filter_executions: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        """Pass each epoch's executions, (first batch, last batch, data), through `filter_executions`."""
        original = self._epoch_iterator._enumerate_iterator
        self._epoch_iterator._enumerate_iterator = lambda: filter_executions(original())

    def finish_epoch(self) -> None:
        """Run the data's end-of-epoch code, which Keras omits if training stops on the last batch."""
        next(self._epoch_iterator._epoch_iterator, None)

    def skip_execution(self, execution: tuple[int, int, Iterator[Any]]) -> None:
        """Read an execution's data as the backend's trainer does. Raise StopIteration if there is none."""
        first, last, data = execution
        next(data)  # on JAX, one item holds the whole execution
        with self._epoch_iterator.catch_stop_iteration() if _BACKEND == "torch" else suppress(StopIteration):
            for _ in range(0 if _BACKEND == "jax" else last - first):
                next(data)

    def replay_epochs(self, count: int, tensors: Tensors) -> None:
        """Read and discard `count` epochs, since a shuffle, cache or generator may depend on every earlier read."""
        self._replayed, batches = tensors, self._epoch_iterator
        is_stateless = self._is_array and not batches.steps_per_epoch and batches.steps_per_execution == 1
        for _ in range(count):
            with batches.catch_stop_iteration():
                for execution in batches._enumerate_iterator():
                    if not is_stateless:
                        self.skip_execution(execution)


def _build_optimizers(model: Any, tensors: Tensors) -> None:
    if len(variables := model.variables) == sum(name.startswith("model/") for name in tensors):
        for index, optimizer in enumerate(_list_optimizers(model)):
            if not optimizer.built and f"fit/targets/{index}" in tensors:
                optimizer.build([variables[target] for target in tensors[f"fit/targets/{index}"]])


def _iter_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
