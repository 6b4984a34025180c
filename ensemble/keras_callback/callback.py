"""`CheckpointCallback`: bit-identical resumption of a user's `model.fit`."""

import math
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from functools import partial, reduce
from types import FrameType
from typing import Any, ClassVar

import keras  # imported directly, so that the caller's backend configuration applies
import numpy as np

from ensemble.checkpoint.manager import CheckpointManager, Restored
from ensemble.checkpoint.tensors import Tensors
from ensemble.errors import InputError, Stopped
from ensemble.keras_callback import fit_state
from ensemble.options import PathLike
from ensemble.training.scheduler import handle_stop_signals

_POSITION_KEY = "fit/position"
_FINISHED_KEY = "fit/finished"  # present if `fit` returned after this step
# "model/" holds the weights on which the metrics were measured. These prefixes mark the variables that differ in:
_RESUME_PREFIX = "resume/"  # the state from which training continues
_FINAL_PREFIX = "final/"  # the state in which `fit` left the model


@dataclass
class _Position:
    epoch: int
    batch: int  # the index of the next batch to train on
    batch_count: int  # per epoch, or 0 if unknown
    has_begun: bool  # whether `on_epoch_begin` has run for this epoch


class CheckpointCallback(keras.callbacks.Callback):
    """Save every `save_every` steps or every "epoch", on a signal and at the end. The next `fit` resumes from there.

    The other options are those of CheckpointManager. With `best`, such as "val_loss", every epoch's end is saved too.
    """

    _active_callbacks: ClassVar[dict[tuple[str, int], "CheckpointCallback"]] = {}  # by location and thread

    def __init__(
        self,
        folder: PathLike,
        save_every: int | str = 500,
        keep: int | None = None,
        *,
        milestones: bool | None = None,
        best: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__()
        if save_every != "epoch" and not (isinstance(save_every, int | np.integer) and save_every > 0):
            raise InputError(f'`save_every` must be a positive integer or "epoch". Received: {save_every!r}.')
        self.manager = CheckpointManager(folder, keep=keep, milestones=milestones, best=best, mode=mode)
        self.step = 0
        self._save_interval = math.inf if save_every == "epoch" else int(save_every)
        self._saves_epochs = save_every == "epoch" or best is not None
        self._best = best
        self._resources = ExitStack()
        # Appended to the callbacks of `fit`, so that its hooks run last, wherever the user lists this callback.
        self._last_callback = keras.callbacks.LambdaCallback(
            on_train_begin=self._load_remaining_state,
            on_train_batch_end=self._save_if_stopped,
            on_test_begin=self._record_validated_weights,
            on_epoch_end=self._finish_epoch,
            on_train_end=self._finish_fit,
        )

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras calls no hook when `fit` raises, so in a notebook the previous attempt may still hold the writer lock.
        key = (self.manager.location, threading.get_ident())
        if key in self._active_callbacks:
            self._active_callbacks[key]._resources.close()
        self._fit = fit = fit_state.RunningFit()
        self._signal: int | None = None
        self._metrics: dict[str, float] = {}
        self._is_batch_requested = True
        self._pid = os.getpid()
        self._validated_weights: Tensors = {}
        self._overwritten_variables: Tensors = {}
        self._last_state: Tensors = {}  # after the last epoch, before Keras or a callback finalizes the weights
        self._final_overrides: Tensors | None = None
        self._position = _Position(fit.initial_epoch, 0, self.params.get("steps") or 0, False)
        with ExitStack() as resources:
            resources.enter_context(self.manager).claim()
            self._restored = self.manager.restore()
            self.step = self._last_save_step = self._checkpoint_step = self._restored.step if self._restored else 0
            if self._restored:
                resources.callback(fit.set_initial_epoch, None)
                self._resume_from(self._restored)
            self._update_count = fit.count_updates()
            self._constant_masks = fit_state.find_nonfinite_constants(self.model, allow_nan=True)
            self._initial_variable_count: int | None = len(self.model.variables)
            for callback in fit.callbacks:
                if isinstance(callback, keras.callbacks.SwapEMAWeights):
                    resources.enter_context(fit_state.wrap_ema_finalization(callback, self._record_ema_overwrites))
            resources.enter_context(handle_stop_signals(self._handle_signal))
            resources.callback(self._active_callbacks.pop, key)
            self._active_callbacks[key], self._resources = self, resources.pop_all()
        fit.filter_batches(self._iter_executions)
        if self._last_callback not in fit.callbacks:
            fit.callbacks.append(self._last_callback)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._position.epoch, self._position.has_begun = epoch, True
        self._fit.set_initial_epoch(None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        end_batch = min(batch + 1, self._position.batch_count or batch + 1)  # a multi-step execution can overshoot
        previous_count, self._update_count = self._update_count, self._fit.count_updates()
        batch_count, update_count = end_batch - self._position.batch, self._update_count - previous_count
        self.step += update_count if 0 < update_count < batch_count else batch_count
        self._position.batch, self._metrics, self._is_batch_requested = end_batch, _extract_scalar_metrics(logs), False
        self._validated_weights = {}
        if self._initial_variable_count is not None:
            if len(self.model.variables) != self._initial_variable_count:  # the first step built the model
                self._constant_masks = fit_state.find_nonfinite_constants(self.model, allow_nan=False)
            self._initial_variable_count = None
            if not self._checkpoint_step:  # a directory from a version without this check still resumes
                with ExitStack() as on_error:
                    on_error.push(self._resources)
                    self._fit.check_resumable()
                    on_error.pop_all()

    def on_train_end(self, logs: Any = None) -> None:
        self._save_final_state()

    def _load_remaining_state(self, logs: Any = None) -> None:
        if self._restored:
            fit_state.load_callback_state(self._fit.callbacks, self._restored.tensors)
            if not self._position.has_begun:
                self._fit.load_generators(self._restored.tensors)

    def _save_if_stopped(self, batch: int, logs: Any = None) -> None:
        """Save a stop within an epoch now, since Keras still runs validation and `on_epoch_end`."""
        if self._fit.model.stop_training:  # on JAX, `self.model` would synchronize all variables after every step
            if self._position.batch == self._position.batch_count:
                self._fit.finish_epoch()
            else:
                self._save(self._get_state())

    def _record_validated_weights(self, logs: Any = None) -> None:
        self._validated_weights = fit_state.get_weights(self.model)

    def _record_ema_overwrites(self, finalize: Callable[[], None]) -> None:
        previous_state = fit_state.get_model_state(self.model)
        finalize()
        self._overwritten_variables = fit_state.select_changed(previous_state, fit_state.get_model_state(self.model))

    def _finish_epoch(self, epoch: int, logs: Any = None) -> None:
        if self._is_batch_requested or self._position.batch == self._position.batch_count:  # not stopped mid-epoch
            self._position = _Position(epoch + 1, 0, self._position.batch_count, False)
            self._metrics = _extract_scalar_metrics(logs)
            if self._best and self._best not in self._metrics:
                warnings.warn(f"This epoch has no {self._best!r}, only {', '.join(self._metrics)}.", stacklevel=1)
            if self.step and (self.model.stop_training or epoch + 1 >= self.params["epochs"]):
                self._last_state = self._get_state() | self._overwritten_variables
            elif self._saves_epochs and self.step:  # a save within the epoch, at this step, lacks these metrics
                self._last_save_step = min(self._last_save_step, self.step - 1)

    def _save_final_state(self) -> None:
        """Save the last step, unless it is already saved with the model's current variables."""
        if self._last_state:
            overrides = fit_state.select_changed(fit_state.get_model_state(self.model), self._last_state, _FINAL_PREFIX)
            previous, self._final_overrides = self._final_overrides, overrides
            if previous is None or previous.keys() != overrides.keys() or fit_state.select_changed(overrides, previous):
                self._save(self._last_state | overrides | {_FINISHED_KEY: np.array(True)})
                self.manager.wait()

    def _finish_fit(self, logs: Any = None) -> None:
        with self._resources:
            self._save_final_state()
            if self._restored and _FINISHED_KEY in self._restored.tensors:  # no step was left to train
                self._load_model(self._restored, _RESUME_PREFIX, _FINAL_PREFIX)
        self._restored = self._final_overrides = None
        self._last_state, self._validated_weights, self._overwritten_variables = {}, {}, {}
        self._raise_pending_signal()

    def _resume_from(self, restored: Restored) -> None:
        source, fit = f"Step {restored.step} in {self.manager.location}", self._fit
        if _POSITION_KEY not in restored.tensors:
            raise InputError(f"{source} was not saved by a CheckpointCallback. Use another directory.")
        position = _Position(*restored.tensors[_POSITION_KEY].tolist())
        fit.build(restored.tensors)
        fit_state.check_compatible(self.model, restored.tensors, source)
        if position.batch and position.batch_count != self._position.batch_count:
            raise InputError(
                f"{source} was saved within an epoch of {position.batch_count} batches, but an epoch now has "
                f"{self._position.batch_count}. Resume with the same data and batch size, or use another directory."
            )
        position.batch_count, epochs = self._position.batch_count, self.params["epochs"]
        if position.epoch >= epochs or fit_state.has_stopped_early(fit.callbacks, restored.tensors):
            self._load_model(restored, _RESUME_PREFIX, _FINAL_PREFIX)  # for the `on_train_end` of other callbacks
            self._log(f"{source} is the last step of this training, so nothing is trained.")
            fit.set_initial_epoch(max(epochs, 1))
            return
        if position.epoch >= fit.initial_epoch:
            self._log(f"{source}: resuming in epoch {position.epoch + 1}, after batch {position.batch}.")
            fit.replay_epochs(position.epoch - fit.initial_epoch, restored.tensors)
            fit.set_initial_epoch(position.epoch)
            self._position = position
        self._load_model(restored, _RESUME_PREFIX)

    def _load_model(self, restored: Restored, *prefixes: str) -> None:
        fit_state.load_model_state(self.model, reduce(fit_state.apply_overrides, prefixes, restored.tensors))

    def _iter_executions(self, epoch: Iterator[Any]) -> Iterator[Any]:
        """Yield the executions to train on. Saving here, between steps, follows the hooks of all other callbacks."""
        restored, self._restored = self._restored, None
        for execution in epoch:
            if restored and execution[0] < self._position.batch:
                try:
                    self._fit.skip_execution(execution)
                except StopIteration:
                    self._resources.close()
                    raise InputError(
                        f"Step {self.step} in {self.manager.location} follows batch {self._position.batch}, but the "
                        f"epoch now ends by batch {execution[0]}. Resume with the same data, or use another directory."
                    ) from None
                continue
            if restored and _Position(*restored.tensors[_POSITION_KEY].tolist()).has_begun:
                self._load_model(restored, _RESUME_PREFIX)  # undo a repeated learning rate update in `on_epoch_begin`
                self._fit.load_generators(restored.tensors)
                self._fit.set_last_step(restored.metrics)
            restored = None
            is_due = self.step // self._save_interval > self._last_save_step // self._save_interval
            is_due |= self._saves_epochs and not self._position.batch
            if (is_due or self._signal) and self.step > self._last_save_step:
                self._save(self._get_state())
            self._raise_pending_signal()
            yield execution
            self._is_batch_requested = True

    def _get_state(self) -> Tensors:
        state = fit_state.get_model_state(self.model) | fit_state.get_callback_state(self._fit.callbacks)
        return state | self._fit.get_state() | {_POSITION_KEY: np.array(astuple(self._position), np.int64)}

    def _save(self, state: Tensors) -> None:
        diverged = fit_state.find_diverged_variable(state, self._constant_masks)
        if diverged or not math.isfinite(self._metrics.get("loss", 0)):
            warnings.warn(f"{diverged or 'The loss'} is not finite, so no checkpoint is saved or pruned.", stacklevel=1)
        else:
            weights = {name: state[name] for name in self._validated_weights}
            overrides = fit_state.select_changed(weights, self._validated_weights, _RESUME_PREFIX)
            self.manager.save(self.step, state | self._validated_weights | overrides, self._metrics)
            self._checkpoint_step = self.step
        self._last_save_step = self.step

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        is_running = self._pid == os.getpid() and self._fit.is_running(frame)  # a forked child inherits the frames
        if self._signal is None and is_running:
            self._signal = signal_number
        elif signal_number == signal.SIGINT or not is_running:  # a second Ctrl-C, or `fit` has failed
            self._resources.close()
            signal.raise_signal(signal_number)

    def _raise_pending_signal(self) -> None:
        """Finish pending saves, then pass the deferred signal to its original handler."""
        if signal_number := self._signal:
            self._resources.close()
            self._log(f"\nStopped at step {self.step}. Run the same script again to resume.")
            signal.raise_signal(signal_number)
            message = f"Stopped at step {self.step}. Step {self._checkpoint_step} is saved in {self.manager.location}."
            raise Stopped(message, signal_number)

    def _log(self, text: str) -> None:
        if self.params.get("verbose"):
            with suppress(OSError):  # the terminal may be closed
                print(text, flush=True)


def _extract_scalar_metrics(logs: Any) -> dict[str, float]:
    scalars = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
    return {name: float(value) for name, value in scalars.items() if np.asarray(value).dtype.kind in "fiub"}


def shuffled(*arrays: Any, batch_size: int = 32, seed: int = 0) -> Any:
    """Return batches of (x, y) or (x, y, weights) for `fit`, in an order determined by `seed` and the epoch."""
    import tensorflow as tf

    lengths = {len(array) for array in keras.tree.flatten(arrays)}
    if len(lengths) != 1:
        raise InputError(f"The arrays must have the same length. Received lengths: {sorted(lengths)}.")
    tensors, length = keras.tree.map_structure(tf.constant, arrays), lengths.pop()
    order = tf.data.Dataset.range(length).shuffle(length, seed, reshuffle_each_iteration=True).batch(batch_size)
    return order.map(lambda rows: keras.tree.map_structure(partial(tf.gather, indices=rows), tensors)).prefetch(2)
