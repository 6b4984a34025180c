"""The schema of run.json, and the cycles and save steps that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.data.dataset import GroupSummary
from ensemble.models.specs import Architecture, Hyperparameters, PretrainedArchitecture, Shape


@dataclass(frozen=True)
class ScheduleChange:
    """The total steps and peak learning rate that apply from step `since`."""

    since: int
    steps: int
    learning_rate: float


@dataclass(frozen=True)
class ModelConfig:
    name: str
    architecture: Architecture
    recipe: Hyperparameters
    changes: tuple[ScheduleChange, ...] = ()

    @property
    def head(self) -> PretrainedArchitecture | None:
        return self.architecture if isinstance(self.architecture, PretrainedArchitecture) else None

    @property
    def starts_from_ridge(self) -> bool:
        return bool(self.head and self.head.starts_from_ridge)

    @cached_property
    def phases(self) -> tuple[ScheduleChange, ...]:
        return (ScheduleChange(0, self.recipe.steps, self.recipe.learning_rate), *self.changes)


@dataclass(frozen=True)
class RunConfig:
    models: tuple[ModelConfig, ...]  # assigned to members round-robin, unless there are `model_orders`
    sizes: tuple[int, ...]  # the member count initially and after each increase
    seed: int
    save_every: int
    keep: int
    milestones: bool
    threads: int
    precision: str
    class_weights: bool = False
    bagging: bool = False
    cycles: int = 0  # of a snapshot ensemble, otherwise 0
    softening: float = 1.0  # the distillation temperature
    folds: int = 0  # of a cross-validation, assigned to members round-robin; otherwise 0
    metric: str = "accuracy"  # selects the best step
    model_orders: tuple[tuple[int, ...], ...] = ()  # per fold, the indices into `models` that its members use in turn

    @property
    def members(self) -> int:
        return self.sizes[-1]

    @property
    def feature_precision(self) -> str:
        """The precision of training image features. Cross-validation scores those images, so it needs float32."""
        return "float32" if self.folds else self.precision

    def get_model_index(self, member: int) -> int:
        """With folds, each round starts at the next model, so that every fold is paired with every model."""
        if self.model_orders:
            position, fold = divmod(member, len(self.model_orders))
            return self.model_orders[fold][position % len(self.model_orders[fold])]
        return (sum(divmod(member, self.folds)) if self.folds else member) % len(self.models)

    def get_model(self, member: int) -> ModelConfig:
        return self.models[self.get_model_index(member)]

    def is_annealed(self, model: ModelConfig) -> bool:
        """Snapshot ensembles anneal regardless of the model's hyperparameters."""
        return model.recipe.anneals or bool(self.cycles)

    def get_total_steps(self, member: int) -> int:
        return self.get_model(member).phases[-1].steps

    @property
    def total_steps_by_member(self) -> list[int]:
        return [self.get_total_steps(member) for member in range(self.members)]


@dataclass(frozen=True)
class DataConfig:
    sources: tuple[str, ...]  # a name, or a path both absolute and as typed; empty for arrays, which the run stores
    test_sources: tuple[str, ...]
    options: dict[str, Any]
    preparation: dict[str, Any]
    classes: tuple[str, ...]
    kind: str
    fingerprint: str
    sizes: dict[str, int]
    groups: GroupSummary | None = None

    @property
    def shape(self) -> Shape:
        return self.preparation["height"], self.preparation["width"], self.preparation["channels"]

    @property
    def scoring_split(self) -> str:
        """The split that checkpoints are scored on. Only a cross-validation can lack a validation split."""
        return "out-of-fold" if self.sizes.get("validation") == 0 else "validation"


@dataclass(frozen=True)
class RunOrigin:
    run: str
    step: int
    members: int


@dataclass(frozen=True)
class CandidateScore:
    """The out-of-fold scores of a candidate. Those of a dropped backbone are from the smaller trial sample."""

    model: str
    features: str | None
    accuracy: float
    brier: float
    example_count: int
    trial_accuracy: float | None  # on the sample on which all backbones were compared
    size: tuple[int, ...] = ()  # the backbone's input height and width


@dataclass(frozen=True)
class RunMetadata:
    id: str  # in every checkpoint's header, to detect files from another run
    settings: RunConfig
    data: DataConfig
    machines: tuple[dict[str, str], ...]  # each kind of machine that has trained the run
    parent: RunOrigin | None = None
    teacher: RunOrigin | None = None
    initialised_from: RunOrigin | None = None
    notes: tuple[str, ...] = ()  # shown with every result
    leaderboard: tuple[CandidateScore, ...] = ()  # best first; with folds, from the selection for the first fold
    requested_models: tuple[str, ...] | None = None  # the `model` option; empty for auto, and None before format 4
    is_time_limited: bool = False  # whether a time limit constrained the selection


@dataclass(frozen=True)
class Cycle:
    start: int
    end: int
    peak_fraction: float  # of the peak learning rate


def compute_cycles(model: ModelConfig, count: int) -> list[Cycle]:
    """Return the learning rate cycles in order. A new step total starts a cycle and may truncate the previous one."""
    cycles: list[Cycle] = []
    total = 0
    for phase in model.phases:
        if phase.steps == total:
            continue
        start, total = min(phase.since, total), phase.steps
        added_steps = total - start
        # A short extension could not recover from the full learning rate.
        peak_fraction = 1.0 if count else added_steps / total
        cycle_count = max(1, round(count * added_steps / model.recipe.steps))
        bounds = [start + added_steps * index // cycle_count for index in range(cycle_count + 1)]
        cycles = [cycle for cycle in cycles if cycle.start < start]
        cycles += [Cycle(begin, end, peak_fraction) for begin, end in pairwise(bounds) if end > begin]
    return cycles


def get_snapshot_steps(config: RunConfig, member: int) -> list[int]:
    if not config.cycles:
        return []
    cycles = compute_cycles(config.get_model(member), config.cycles)
    return [cycle.end for cycle, next_cycle in pairwise(cycles) if cycle.end == next_cycle.start]


def get_next_save_step(config: RunConfig, member: int, step: int) -> int:
    regular = (step // config.save_every + 1) * config.save_every
    ends = [phase.steps for phase in config.get_model(member).phases]
    return min(end for end in (regular, *ends, *get_snapshot_steps(config, member)) if end > step)


def get_ensemble_keys(config: RunConfig, step: int, members: int) -> list[CheckpointKey]:
    """Return the checkpoints of the ensemble at `step`. A finished member contributes its last step."""
    keys = []
    for member in range(members):
        end = [phase.steps for phase in config.get_model(member).phases if phase.since < step][-1]
        member_step = min(step, end)
        keys += [(member, snapshot) for snapshot in get_snapshot_steps(config, member) if snapshot < member_step]
        keys.append((member, member_step))
    return keys
