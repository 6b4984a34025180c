"""Dispatch segments, lowest step first and without a barrier, save their checkpoints, and stop on signals.

Only the scheduler's thread writes. A member's next segment starts from its saved file, so memory holds at most one
unsaved checkpoint per worker, and a slow disk applies backpressure.
"""

import heapq
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import FrameType

import numpy as np

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.errors import DamagedCheckpoint, Diverged, EnsembleError
from ensemble.evaluation.metrics import compute_metrics
from ensemble.option_formatting import format_option
from ensemble.runs.catalog import Score
from ensemble.runs.checkpoint import VALIDATION_PROBABILITIES_KEY, Checkpoint, read_validation_probabilities
from ensemble.runs.config import get_ensemble_keys, get_next_save_step
from ensemble.runs.run import Run
from ensemble.training import events
from ensemble.training.config import replace_total_steps
from ensemble.training.executors.hosts import Executor
from ensemble.training.job import Job, Segment, make_weight_initializer
from ensemble.training.time_budget.controller import StepBudgetController, format_time_limit

MAX_SEGMENT_SECONDS = 300.0
_MIN_TIME_SLICE_SECONDS = 0.25  # a save takes a few hundredths of a second


@contextmanager
def handle_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM, and also SIGHUP and SIGBREAK unless they are ignored, as under `nohup`."""
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [number for number in optional if signal.getsignal(number) != signal.SIG_IGN]
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler or signal.SIG_DFL)


class _Interrupted(BaseException):
    """Raised by the signal handler inside `_run_interruptibly`."""


class Scheduler:
    def __init__(
        self,
        run: Run,
        executor: Executor,
        job: Job,
        validate: Callable[[Checkpoint], np.ndarray],
        emit: events.Listener,
        controller: StepBudgetController | None = None,
    ) -> None:
        self.run, self.executor, self.job, self.listener, self.budget_controller = run, executor, job, emit, controller
        self.get_initial_weights, self.validate = make_weight_initializer(run, job), validate
        self.validation_cache: dict[int, tuple[int, np.ndarray]] = {}  # member -> (latest step, probabilities)
        catalog = run.read_catalog()
        self.member_steps = catalog.get_latest_steps(run.config.members)
        unfinished_members = catalog.list_unfinished_members(run.config)
        self.waiting = sorted((self.member_steps[member], member) for member in unfinished_members)
        self.running: dict[Future[Checkpoint], tuple[int, float]] = {}  # future -> (start step, start time)
        self.seconds_per_step = 0.0  # of the latest segment
        self.is_replanning = False  # pauses dispatch until the running segments finish
        self.failure: BaseException | None = None
        self.signal_number: int | None = None
        self.is_interruptible = False

    def train(self) -> int | None:
        """Train every member to its last step. Return the signal number if a signal stopped training."""
        with handle_stop_signals(self._handle_signal):
            self._score_and_prune()
            while self.running or (self.waiting and not self._is_stopping):
                try:
                    self._advance()
                except Exception as error:
                    self._fail(error)
            try:
                self.run.storage.flush()  # inside the handler's scope, so no signal interrupts an upload
            except EnsembleError as error:
                self._fail(error)
        if self.failure:
            raise self.failure
        return self.signal_number

    @property
    def _is_stopping(self) -> bool:
        return bool(self.failure or self.signal_number)

    def _advance(self) -> None:
        if self._is_stopping:
            self.executor.stop()
        self._dispatch()
        completed, _ = wait(self.running or [Future()], timeout=0.2, return_when=FIRST_COMPLETED)
        self._emit(events.TrainingProgress(dict(self.executor.latest_metrics)))
        for future in completed:
            start_step, start_time = self.running.pop(future)
            checkpoint = future.result()
            self.member_steps[checkpoint.member] = checkpoint.step
            if checkpoint.step > start_step:
                self.seconds_per_step = (time.monotonic() - start_time) / (checkpoint.step - start_step)
            try:
                self._dispatch()  # keeps the worker busy during the save
            finally:
                if checkpoint.step > start_step or checkpoint.is_scheduled:
                    self.run.save(checkpoint)
                    if (probabilities := checkpoint.tensors.get(VALIDATION_PROBABILITIES_KEY)) is not None:
                        self.validation_cache[checkpoint.member] = checkpoint.step, probabilities
                    self._emit(events.CheckpointSaved(checkpoint))
            if not (checkpoint.is_scheduled and checkpoint.step == self.run.config.get_total_steps(checkpoint.member)):
                heapq.heappush(self.waiting, (checkpoint.step, checkpoint.member))
            self._dispatch()
            if checkpoint.step:
                self._score_and_prune(checkpoint.key)
        if self.budget_controller and not self._is_stopping:
            self._adapt_total_steps(self.budget_controller)

    def _adapt_total_steps(self, controller: StepBudgetController) -> None:
        """Change the step count from the furthest member's step, which is known only when no segment is running."""
        config, metrics = self.run.config, self.executor.latest_metrics
        member_steps = [max(step, metrics.get(member, (0,))[0]) for member, step in enumerate(self.member_steps)]
        if self.seconds_per_step and not self.is_replanning:  # compilation is over and dispatch is not paused
            controller.record_progress(member_steps)
        total_steps = controller.recommend_total_steps(config, member_steps)
        self.is_replanning = bool(total_steps and self.running)
        if total_steps and not self.running:
            new_config = replace_total_steps(config, max(member_steps), total_steps)
            self.run.update_metadata(replace(self.run.metadata, settings=new_config))
            self._emit(events.TotalStepsChanged(max(member_steps), total_steps, new_config.total_steps_by_member))
        elif not total_steps and controller.should_abort(config, member_steps):
            limit = format_option("time_limit", format_time_limit(controller.deadline.limit_seconds))
            raise EnsembleError(f"{limit} expired at step {min(member_steps)}, and the step count cannot be reduced.")

    def _dispatch(self) -> None:
        try:
            capacity = self.executor.get_capacity()
        except Exception as error:  # running segments must still be collected
            self._fail(error)
            return
        while self.waiting and not (self._is_stopping or self.is_replanning) and len(self.running) < capacity:
            step, member = heapq.heappop(self.waiting)
            if step:
                start = self.run.read_checkpoint(member, step)
            elif weights := self._run_interruptibly(partial(self.get_initial_weights, member)):
                start = Checkpoint(member, 0, weights)
            else:
                return
            # A checkpoint that was saved without validation at a scheduled step still needs its score.
            config = self.run.config
            stop_step = get_next_save_step(config, member, step if start.is_scheduled or not step else step - 1)
            segment = Segment(config, start, stop_step, self._compute_segment_timeout(member, stop_step, capacity))
            if self.budget_controller and len(config.models) > 1:  # a finished member would freeze the step count
                segment = replace(segment, max_steps=config.get_total_steps(member) / 10)
            self.running[self.executor.submit(segment)] = step, time.monotonic()

    def _compute_segment_timeout(self, member: int, stop_step: int, workers: int) -> float:
        """Time-slice the final segments, so that the last member does not train alone while other workers idle."""
        config, seconds = self.run.config, MAX_SEGMENT_SECONDS
        if self.budget_controller:
            seconds = min(seconds, self.budget_controller.get_segment_seconds(config.members, workers))
        other_count = len(self.running) + len(self.waiting)
        time_slice = self.seconds_per_step * (stop_step - self.member_steps[member]) / 2
        is_final = stop_step == config.get_total_steps(member)
        if is_final and workers <= other_count < 2 * workers - 1 and time_slice > _MIN_TIME_SLICE_SECONDS:
            seconds = min(seconds, time_slice)
        return seconds

    def _score_and_prune(self, saved: CheckpointKey | None = None) -> None:
        for step in self.run.list_steps_to_score(saved):
            with suppress(DamagedCheckpoint):
                self._score(step)
        self.run.prune()

    def _score(self, step: int) -> None:
        members = self.run.config.members
        keys = get_ensemble_keys(self.run.config, step, members)
        probabilities = [self._get_validation_probabilities(*key) for key in keys]
        combined, labels = self.job.combine_validation_predictions([member for member, _ in keys], probabilities)
        metrics = compute_metrics(combined, labels)
        score = Score(step, members, metrics.accuracy, metrics.nll, metrics.balanced_accuracy, metrics.auroc)
        self.run.add_score(score)
        self._run_interruptibly(partial(self._emit, events.EnsembleScored(score, combined)))  # may compile a model

    def _get_validation_probabilities(self, member: int, step: int) -> np.ndarray:
        if member in self.validation_cache and self.validation_cache[member][0] == step:
            return self.validation_cache[member][1]
        try:
            checkpoint = self.run.read_checkpoint(member, step)
        except DamagedCheckpoint as error:
            with self.run.edit_catalog() as catalog:
                self.run.quarantine_checkpoint((member, step), catalog)
            self._emit(events.Notice(f"{error} It is quarantined, and its step gets no score."))
            raise
        stored = read_validation_probabilities(self.run, checkpoint)
        return self.validate(checkpoint) if stored is None else stored

    def _run_interruptibly[T](self, function: Callable[[], T]) -> T | None:
        """Return None on a stop signal, so that a slow `function` cannot delay this thread's saves."""
        with suppress(_Interrupted):
            try:
                self.is_interruptible = True
                return None if self.signal_number else function()
            finally:
                self.is_interruptible = False
        return None

    def _emit(self, event: events.Event) -> None:
        try:
            self.listener(event)
        except (Exception, SystemExit) as error:  # rich exits when its output is closed
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Record the first failure. The other members are still saved at their current steps."""
        self.failure = self.failure or error
        if isinstance(error, Diverged):
            with suppress(EnsembleError), self.run.edit_catalog() as catalog:
                catalog.diverged = True

    def _handle_signal(self, number: int, _frame: object) -> None:
        self.signal_number = self.signal_number or number
        if self.is_interruptible:
            self.is_interruptible = False
            raise _Interrupted
