"""`CheckpointManager`: asynchronous checkpoints for any training loop."""

import json
import numbers
import os
import signal
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ensemble.checkpoint.files import make_directory
from ensemble.checkpoint.manager_store import ManagerStore
from ensemble.checkpoint.remote_storage import open_storage
from ensemble.checkpoint.shutdown import register_shutdown_hook, report_failure
from ensemble.checkpoint.state import SavedState, flatten_state
from ensemble.checkpoint.tensors import Tensors, copy_tensors
from ensemble.errors import DamagedCheckpoint, InputError
from ensemble.options import PathLike, Step
from ensemble.system import is_url

_OMITTED: Any = object()  # None is a valid state
_MAX_PENDING_SAVES = 2  # each holds a copy of the state
_MODE_KEYWORDS = {"min": {"loss", "error", "nll"}, "max": {"accuracy", "acc", "auc", "auroc", "f1"}}
_active_managers: "weakref.WeakSet[CheckpointManager]" = weakref.WeakSet()
_release_events: set[threading.Event] = set()  # one per claimed directory


@dataclass
class Restored:
    step: int
    _saved: SavedState = field(repr=False)
    metrics: dict[str, float]

    @cached_property
    def state(self) -> Any:
        """The saved structure and leaf types. Built on first use, since it may import PyTorch or JAX."""
        return self._saved.build()

    @cached_property
    def tensors(self) -> Tensors:
        """The saved arrays as a flat dict of NumPy arrays."""
        return self._saved.get_tensors()


class CheckpointManager:
    """Save and restore nested state and metrics in `folder`, a directory or a URL such as s3://bucket/prefix.

    It retains the latest `keep` checkpoints (default 10; 0 keeps all), steps 1000, 2000, 4000 and so on unless
    `milestones` is False, pinned steps, and the step with the best value of the metric `best`. `mode` is "min" or "max"
    and is required only if the metric's name does not imply it. An omitted option keeps its stored value.

    Any number of managers can read a directory. The first to save holds the writer lock until it is closed.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        milestones: bool | None = None,
        best: str | None = None,
        mode: str | None = None,
    ) -> None:
        keep = None if keep is None else _validate_nonnegative_int("keep", keep)
        rules = {"keep": keep, "milestones": milestones, "best": best}
        self._policy_overrides: dict[str, Any] = {name: value for name, value in rules.items() if value is not None}
        if best is not None or mode is not None:
            self._policy_overrides["mode"] = _resolve_mode(best, mode)
        self._path_or_url = folder if is_url(folder) else Path(folder).expanduser().absolute()
        storage = open_storage(self._path_or_url)
        storage.check_bucket_exists()  # otherwise a misspelled bucket name would look like an empty store
        self.location, self._creator_pid = storage.get_location(), os.getpid()
        if "run.json" in storage.list_names():
            raise InputError(f"{self.location} is a run of `train`. Use a separate directory for the manager.")
        self._current_step = -1  # the last step that this manager saved or restored
        self._corrupt_steps: set[int] = set()
        self._initialize_process_state(ManagerStore(storage))

    def _initialize_process_state(self, store: ManagerStore) -> None:
        self._store, self._pid = store, os.getpid()
        self._resources = ExitStack()
        self._writer: ThreadPoolExecutor | None = None
        self._pending_writes: deque[Future[Tensors]] = deque()
        self._reusable_buffers: Tensors = {}  # the arrays of the last finished write
        self._latest_step = -1  # the highest step in the store
        self._unraised_errors: deque[str] = deque()  # as text, since a traceback would keep the manager alive
        self._closing = self._terminated = False
        weakref.finalize(self, _finalize_manager, self._pid, self._resources, self._unraised_errors).atexit = False

    def _reload_after_fork(self) -> None:
        """Reopen the store in a forked child: the inherited locks, threads and pending writes belong to the parent."""
        if self._pid != os.getpid():
            self._initialize_process_state(ManagerStore(open_storage(self._path_or_url)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(
        self, step: int, state: Any = _OMITTED, metrics: Mapping[str, float] | None = None, *, tensors: Any = _OMITTED
    ) -> None:
        """Copy `state` (alias: `tensors`) and write it in the background. A write error is raised by a later call."""
        if (state is _OMITTED) == (tensors is _OMITTED):
            raise InputError("Pass exactly one of `state` and its alias `tensors`.")
        step, metrics = _validate_nonnegative_int("step", step), _validate_metrics({} if metrics is None else metrics)
        arrays, structure = flatten_state(tensors if state is _OMITTED else state)
        writer = self._acquire_writer()
        self._wait_for_writes(_MAX_PENDING_SAVES - 1)
        if self._corrupt_steps or (step <= self._latest_step and not step == self._latest_step == self._current_step):
            self._prepare_save(step)
        self._store.check_replaceable(step)
        buffers, self._reusable_buffers = self._reusable_buffers, {}
        self._pending_writes.append(writer.submit(self._write, step, copy_tensors(arrays, buffers), structure, metrics))
        self._latest_step = self._current_step = step
        if self._pid != self._creator_pid:  # a forked child usually ends with `os._exit`, which waits for no thread
            self.wait()

    def restore(self, step: Step = None, *, template: Any = None) -> Restored | None:
        """Return the latest valid checkpoint, or None. If `step` is a number or "best", return that one or raise.

        With a `template`, `.state` has its container and leaf types, and a mismatch raises InputError.
        """
        self._wait_for_writes(0)
        with self._store.lock():
            catalog = self._store.read_catalog()
            self._store.policy = replace(self._store.policy, **self._policy_overrides)
            if step is not None:
                return self._load(self._store.find_step(step, catalog)[0], template)
            for candidate in reversed(catalog.steps):
                try:
                    return self._load(candidate, template)
                except DamagedCheckpoint as error:
                    self._corrupt_steps.add(candidate)
                    warnings.warn(f"{error} This checkpoint is skipped.", stacklevel=2)
        return None

    def steps(self) -> list[int]:
        self._wait_for_writes(0)
        return self._store.read_catalog().steps

    def pin(self, step: Step) -> None:
        """Exclude `step` from pruning until it is unpinned."""
        self._wait_for_writes(0)
        self._store.pin(step)

    def unpin(self, step: Step) -> None:
        self._wait_for_writes(0)
        self._store.unpin(step)

    def claim(self) -> None:
        """Acquire the writer lock now instead of at the first save."""
        self._acquire_writer()

    def wait(self) -> None:
        """Wait until all saves are on the disk or in the bucket."""
        self._wait_for_writes(0)
        self._store.storage.flush()

    def close(self) -> None:
        """Wait for pending saves and release the writer lock. The manager remains usable."""
        if self._pid != os.getpid():  # inherited through a fork, and not used since
            return
        self._closing = True
        try:
            with self._resources:
                wait(self._pending_writes)  # for all of them, even if the first has failed
                self._wait_for_writes(0)
                if self._writer:
                    self._warn_if_best_metric_is_missing()
        finally:
            self._pending_writes.clear()
            self._unraised_errors.clear()
            self._writer, self._reusable_buffers, self._closing = None, {}, False
            if self._terminated:
                signal.raise_signal(signal.SIGTERM)

    def _warn_if_best_metric_is_missing(self) -> None:
        with self._store.lock():
            catalog, best = self._store.get_cached_catalog(), self._store.policy.best
        if best and catalog.metric_names and best not in catalog.metric_names:
            message = f"No step in {self.location} has best={best!r}. Metrics: {catalog.metric_names}."
            warnings.warn(message, stacklevel=3)

    def _load(self, step: int, template: Any) -> Restored:
        tensors, metadata = self._store.load((0, step))
        saved = SavedState(tensors, metadata.get("state"))
        restored = Restored(step, saved, json.loads(metadata["metrics"]))
        if template is not None:
            restored.state = saved.build(template)
        self._current_step = step
        return restored

    def _acquire_writer(self) -> ThreadPoolExecutor:
        self._reload_after_fork()
        if self._writer is None:
            make_directory(self._store.directory)
            with ExitStack() as resources:
                released = threading.Event()
                resources.callback(_release_events.discard, released)
                resources.callback(released.set)
                resources.enter_context(self._store.open_for_writing())
                self._store.set_policy(replace(self._store.policy, **self._policy_overrides))
                self._latest_step = max(self._store.get_cached_catalog().steps, default=-1)
                writer = ThreadPoolExecutor(1)
                resources.callback(writer.shutdown, wait=False)
                resources.callback(_remove_sigterm_handler, _install_sigterm_handler())
                self._resources.push(resources.pop_all())
            self._writer = writer
            _active_managers.add(self)
            _release_events.add(released)
        return self._writer

    def _prepare_save(self, step: int) -> None:
        """Quarantine corrupt steps, and reject a `step` that would replace a valid one or be pruned immediately."""
        self._wait_for_writes(0)
        with self._store.edit_catalog() as catalog:
            for saved_step in reversed(catalog.steps):
                if saved_step >= step or saved_step in self._corrupt_steps:
                    if self._store.get_integrity_error((0, saved_step)):
                        self._store.quarantine_checkpoint((0, saved_step), catalog)
                    elif saved_step > step or saved_step == step != self._current_step:
                        conflict = f"Cannot save step {step}: {self.location} already has step {saved_step}."
                        raise InputError(f"{conflict} Resume from `restore()`, or use another directory.")
        self._corrupt_steps.clear()

    def _write(self, step: int, tensors: Tensors, structure: str, metrics: dict[str, float]) -> Tensors:
        try:
            self._store.commit_step(step, tensors, structure, metrics)
            self._store.prune()
        except Exception as error:
            self._unraised_errors.append(str(error) or repr(error))
            raise
        return tensors

    def _wait_for_writes(self, max_pending: int) -> None:
        """Wait until at most `max_pending` writes remain, and raise the error of a failed write."""
        self._reload_after_fork()
        while self._pending_writes and (len(self._pending_writes) > max_pending or self._pending_writes[0].done()):
            error = self._pending_writes[0].exception()  # before `popleft`, since the wait can be interrupted
            future = self._pending_writes.popleft()
            if error:
                self._unraised_errors.popleft()
                self._latest_step = sys.maxsize  # unknown, so the next save reads the catalog
            self._reusable_buffers = future.result()
        self._store.storage.wait_for_backlog()


def _finalize_manager(pid: int, resources: ExitStack, unraised_errors: deque[str]) -> None:
    """Release the directory of a garbage-collected manager, and report the errors that no call raised."""
    if pid == os.getpid():
        for message in unraised_errors:
            report_failure(message)
        _close_and_report(resources)


def _close_and_report(resource: CheckpointManager | ExitStack) -> None:
    try:
        resource.close()
    except Exception as error:
        report_failure(str(error) or repr(error))


def _close_all() -> None:
    release_events = list(_release_events)
    for manager in list(_active_managers):
        _close_and_report(manager)
    for released in release_events:  # a finalizer may still be uploading in a writer thread
        released.wait()


def _handle_sigterm(signal_number: int, _frame: object) -> None:
    """Exit through `with` blocks and exit handlers, as Ctrl-C does, so that pending saves finish."""
    signal.signal(signal_number, signal.SIG_DFL)
    for manager in _active_managers:
        if manager._closing:
            manager._terminated = True
            return
    sys.exit(128 + signal_number)


def _install_sigterm_handler() -> bool:
    """Install the handler only if SIGTERM has its default action. Return whether it was installed."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return False
    signal.signal(signal.SIGTERM, _handle_sigterm)
    return True


def _remove_sigterm_handler(was_installed: bool) -> None:
    is_installed = was_installed and signal.getsignal(signal.SIGTERM) == _handle_sigterm
    if is_installed and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _reset_after_fork() -> None:
    """Forget the parent's managers: a forked child, such as a data loader's worker, has no writer threads."""
    _active_managers.clear()
    _release_events.clear()
    _remove_sigterm_handler(True)


register_shutdown_hook(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _validate_nonnegative_int(name: str, value: Any) -> int:
    number = np.asarray(value)  # accepts the integer scalars of any framework
    if number.ndim or number.dtype.kind not in "iu" or number < 0:
        raise InputError(f"`{name}` must be a non-negative integer. Received: {value!r}.")
    return int(number)


def _validate_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not hasattr(metrics, "items"):
        raise InputError(f'`metrics` must be a mapping such as {{"loss": 0.3}}. Received: {metrics!r}.')
    for name, value in metrics.items():
        if not isinstance(name, str) or not (isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()):
            raise InputError(f"`metrics` must map strings to scalar numbers. Received: {name!r}: {value!r}.")
    # PyTorch warns about `float` of a tensor that requires gradients, such as a loss.
    return {name: float(value.detach() if hasattr(value, "detach") else value) for name, value in metrics.items()}


def _resolve_mode(best: str | None, mode: str | None) -> str:
    if best is None or mode not in (None, "min", "max"):
        raise InputError(f'`mode` must be "min" or "max" and requires `best`. Received: {mode=}, {best=}.')
    tokens = set(best.lower().replace("/", "_").replace("-", "_").split("_"))
    modes = [mode] if mode else [name for name, keywords in _MODE_KEYWORDS.items() if keywords & tokens]
    if len(modes) != 1:
        raise InputError(f'Cannot infer `mode` from {best=}. Pass `mode="min"` or `mode="max"`.')
    return modes[0]
