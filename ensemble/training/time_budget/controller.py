"""Keep a run within its time limit: the deadline, the cost model, and step count changes during training."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.runs.config import RunConfig
from ensemble.training.config import DEFAULT_MEMBERS
from ensemble.training.events import Event, Listener, PreprocessingProgress

TARGET_FRACTION = 0.96  # of the time limit, as are the next three
OVERRUN_FRACTION = 1.05  # a plan that would end later is shortened
_EARLY_FINISH_FRACTION = 0.8  # a plan that would end earlier is extended
_GRACE_FRACTION = 0.05
MIN_STEPS, MAX_MEMBERS = 10, 10
MAX_STEPS_FACTOR = 4  # times the default step count; above it, more members help more than more steps
_MIN_STEPS_FRACTION_PER_MEMBER = 0.5  # of the default step count; below it, more steps help more than more members
SHUTDOWN_SECONDS = 1.2  # final logs, the results table, and interpreter startup and exit
_PREDICTION_COST_FRACTION = 0.5  # the cost of predicting an image, relative to training on it
_ESTIMATED_SAVE_COUNT = 5  # each save includes a validation pass
_SEGMENTS_PER_MEMBER = 40  # keeps the members at similar steps, so that the step count can still change
_MIN_SEGMENT_SECONDS = 0.5
MIN_RATE_SAMPLE_SECONDS = 1.5


class TimeLimitTooShortError(InputError):
    def __init__(self, message: str, required_limit: str = "") -> None:
        super().__init__(message)
        self.required_limit = required_limit  # an estimate, formatted as `time_limit` takes it


class Deadline:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit_seconds, self._clock, self._start_time = seconds, clock, clock()

    @property
    def elapsed_seconds(self) -> float:
        return self._clock() - self._start_time

    def get_remaining_seconds(self, fraction: float = TARGET_FRACTION) -> float:
        return fraction * self.limit_seconds - self.elapsed_seconds

    def build_too_short_error(self, task: str, seconds: float) -> TimeLimitTooShortError:
        limit = format_option("time_limit", format_time_limit(self.limit_seconds))
        required_limit = format_time_limit(self.elapsed_seconds + seconds)
        message = f"{limit} is too short on this machine: {task} would require about {required_limit} in total."
        return TimeLimitTooShortError(f"{message} Nothing was trained.", required_limit)

    def create_progress_check(self, task: str, reserve_seconds: float = 0.0) -> Callable[[float, float], None]:
        """Return a callback (completed, total) that raises once the measured rate cannot leave `reserve_seconds`."""
        first_sample: list[tuple[float, float]] = []

        def check(completed: float, total: float) -> None:
            if completed >= total:  # another pass may follow, after other work
                first_sample.clear()
                return
            if not first_sample or completed < first_sample[0][1]:
                first_sample[:] = [(self.elapsed_seconds, completed)]
            seconds, increment = self.elapsed_seconds - first_sample[0][0], completed - first_sample[0][1]
            if seconds > MIN_RATE_SAMPLE_SECONDS and increment:
                required_seconds = (total - completed) * seconds / increment + reserve_seconds
                if required_seconds > self.get_remaining_seconds(OVERRUN_FRACTION):
                    raise self.build_too_short_error(task, required_seconds)

        return check

    def wrap_decoding_listener(self, emit: Listener) -> Listener:
        check = self.create_progress_check("reading the images")

        def on_event(event: Event) -> None:
            if isinstance(event, PreprocessingProgress) and event.description == PreprocessingProgress.description:
                check(event.completed, event.total)
            emit(event)

        return on_event


def format_time_limit(seconds: float) -> str:
    """Format `seconds` as a value of `time_limit`, rounded up."""
    for unit, length in (("h", 3600), ("m", 60)):
        if seconds % length == 0 or seconds > 10 * length:
            return f"{math.ceil(seconds / length)}{unit}"
    return f"{math.ceil(seconds)}s"


@dataclass(frozen=True)
class CostModel:
    seconds_per_step: float  # of one member, while all workers are busy
    worker_count: int
    batch_size: int
    validation_count: int  # images that a member predicts at each save
    test_count: int  # images that a member predicts after training

    def estimate_finalization_seconds(self, members: int) -> float:
        steps = self._convert_predictions_to_steps(self.test_count + self.validation_count)
        return SHUTDOWN_SECONDS + members * steps * self.seconds_per_step / self.worker_count

    def estimate_steps(self, seconds: float, members: int) -> int:
        training_seconds = seconds - self.estimate_finalization_seconds(members)
        steps = training_seconds * min(members, self.worker_count) / members / self.seconds_per_step
        return int(steps - self._convert_predictions_to_steps(self.validation_count) * (_ESTIMATED_SAVE_COUNT - 1))

    def estimate_seconds(self, steps: int, members: int) -> float:
        overhead_steps = self._convert_predictions_to_steps(self.validation_count) * (_ESTIMATED_SAVE_COUNT - 1)
        training_seconds = (steps + overhead_steps) * self.seconds_per_step * members / min(members, self.worker_count)
        return training_seconds + self.estimate_finalization_seconds(members)

    def _convert_predictions_to_steps(self, image_count: int) -> float:
        return _PREDICTION_COST_FRACTION * image_count / self.batch_size


def choose_members_and_steps(
    costs: CostModel, seconds: float, member_counts: Sequence[int], default_steps: int, max_steps: int
) -> tuple[int, int]:
    """Return (members, steps). More `seconds` never yield fewer members or fewer steps in total."""

    def has_enough_steps(members: int) -> bool:
        required_steps = max_steps if members > DEFAULT_MEMBERS else default_steps * _MIN_STEPS_FRACTION_PER_MEMBER
        has_free_worker = members <= min(costs.worker_count, DEFAULT_MEMBERS)
        return costs.estimate_steps(seconds, members) >= (MIN_STEPS if has_free_worker else required_steps)

    members = max(filter(has_enough_steps, member_counts), default=min(member_counts))
    return members, round_down_steps(min(costs.estimate_steps(seconds, members), max_steps))


def round_down_steps(steps: int) -> int:
    """Round to a number that is easy to read and type."""
    return steps - steps % (50 if steps >= 2500 else 10 if steps >= 500 else 1)


class StepBudgetController:
    def __init__(self, deadline: Deadline, finalization_seconds: float, max_steps: int = 0) -> None:
        """`finalization_seconds` are reserved after the last step. A plan is never extended beyond `max_steps`."""
        self.deadline, self._finalization_seconds, self._max_steps = deadline, finalization_seconds, max_steps
        self._progress_samples: list[tuple[float, int]] = []  # (elapsed seconds, steps summed over members)

    def get_segment_seconds(self, members: int, workers: int) -> float:
        return max(_MIN_SEGMENT_SECONDS, self.deadline.limit_seconds / _SEGMENTS_PER_MEMBER * min(1, workers / members))

    def record_progress(self, member_steps: Sequence[int]) -> None:
        self._progress_samples.append((self.deadline.elapsed_seconds, sum(member_steps)))

    def recommend_total_steps(self, config: RunConfig, member_steps: Sequence[int]) -> int | None:
        """Return None if the current step count is acceptable or cannot change."""
        deadline, step_rate = self.deadline, self._estimate_steps_per_second()
        total, furthest = max(config.total_steps_by_member), max(member_steps)
        if not step_rate or furthest >= total or config.cycles:  # a truncated cycle yields no snapshot
            return None
        end_seconds = deadline.elapsed_seconds + self._estimate_remaining_seconds(config, member_steps, step_rate)
        end_fraction = end_seconds / deadline.limit_seconds
        available_steps = step_rate * (deadline.get_remaining_seconds() - self._finalization_seconds)
        feasible_total = round_down_steps(int((sum(member_steps) + available_steps) / len(member_steps)))
        if end_fraction > OVERRUN_FRACTION:
            reduced = max(feasible_total, furthest + max(1, furthest // 50))  # the learning rate must still decay to 0
            return reduced if reduced < 0.98 * total else None
        extended = min(feasible_total, self._max_steps)
        ends_early = end_fraction < _EARLY_FINISH_FRACTION
        return extended if ends_early and extended > 1.1 * total and furthest > total / 4 else None

    def should_abort(self, config: RunConfig, member_steps: Sequence[int]) -> bool:
        """Return whether the limit has expired far from the end, as when new members trail finished ones."""
        step_rate = self._estimate_steps_per_second()
        if not step_rate or self.deadline.get_remaining_seconds(OVERRUN_FRACTION) >= 0:
            return False
        seconds = self._estimate_remaining_seconds(config, member_steps, step_rate) - self._finalization_seconds
        return seconds > _GRACE_FRACTION * self.deadline.limit_seconds

    def _estimate_remaining_seconds(self, config: RunConfig, member_steps: Sequence[int], step_rate: float) -> float:
        return (sum(config.total_steps_by_member) - sum(member_steps)) / step_rate + self._finalization_seconds

    def _estimate_steps_per_second(self) -> float:
        """Average over a window as long as the remaining time, so that a brief stall does not change the plan."""
        samples, min_window = self._progress_samples, max(2.0, self.deadline.limit_seconds / 10)
        if not samples or samples[-1][0] - samples[0][0] < min_window:
            return 0.0
        end_time, end_steps = samples[-1]
        index = bisect_left(samples, (end_time - max(min_window, self.deadline.get_remaining_seconds()),))
        start_time, start_steps = samples[max(0, index - 1)]
        return (end_steps - start_steps) / (end_time - start_time)
