"""The learning rate and the augmentation limits at each step."""

from collections.abc import Iterable
from itertools import pairwise

from ensemble.models.specs import Augmentation
from ensemble.runs.config import Cycle, RunConfig, compute_cycles

WARMUP_FRACTION = 0.1  # of a cycle


def compute_learning_rates(config: RunConfig, member: int, steps: Iterable[int]) -> list[float]:
    """Return the learning rate of the update from each step in `steps` to the next."""
    model = config.get_model(member)
    peaks = [(min(new.since, old.steps), new.learning_rate) for old, new in pairwise(model.phases)]
    cycles = compute_cycles(model, config.cycles)

    def compute_learning_rate(step: int) -> float:
        peak = next((peak for start, peak in reversed(peaks) if start <= step), model.recipe.learning_rate)
        if not config.is_annealed(model):
            return peak
        cycle, progress = _locate_step_in_cycle(cycles, step)
        return peak * cycle.peak_fraction * min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))

    return [compute_learning_rate(step) for step in steps]


def compute_augmentation_limits(config: RunConfig, member: int, steps: Iterable[int]) -> list[Augmentation]:
    """Return the limits for each step in `steps`. The last `settling` fraction of a cycle only flips images."""
    model = config.get_model(member)
    limits, cycles = model.recipe.augmentation, compute_cycles(model, config.cycles)
    cutoff = 1 - (model.recipe.settling if config.is_annealed(model) else 0)
    flip_only = Augmentation(flip=limits.flip)
    return [flip_only if _locate_step_in_cycle(cycles, step)[1] > cutoff else limits for step in steps]


def _locate_step_in_cycle(cycles: list[Cycle], step: int) -> tuple[Cycle, float]:
    """Return the cycle that contains `step`, and its completed fraction."""
    cycle = next(cycle for cycle in reversed(cycles) if cycle.start <= step)
    return cycle, (step + 0.5 - cycle.start) / (cycle.end - cycle.start)
