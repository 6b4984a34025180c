"""Events that training emits to its listeners. Training itself prints nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ensemble.data import Dataset
from ensemble.engines.predictor import Predictor
from ensemble.runs.catalog import Score
from ensemble.runs.checkpoint import Checkpoint, History, MetricRecord
from ensemble.runs.run import Run


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class PreprocessingProgress:
    completed: int
    total: int
    description: str = "Decoding images"


@dataclass(frozen=True)
class TrainingStarted:
    run: Run
    dataset: Dataset
    predictors: list[Predictor]
    member_steps: list[int]
    histories: list[History]
    scores: list[Score]


@dataclass(frozen=True)
class TrainingProgress:
    latest_metrics: dict[int, MetricRecord]  # member -> (step, loss, accuracy)


@dataclass(frozen=True)
class CheckpointSaved:
    checkpoint: Checkpoint


@dataclass(frozen=True)
class EnsembleScored:
    score: Score
    probabilities: np.ndarray  # combined, on the validation split


@dataclass(frozen=True)
class TotalStepsChanged:
    """The time limit changed the step count."""

    start_step: int
    total_steps: int
    last_steps: list[int]  # indexed by member


@dataclass(frozen=True)
class TrainingEnded:
    """Always follows `TrainingStarted`, also after an error or a signal."""


Event = (
    Notice
    | PreprocessingProgress
    | TrainingStarted
    | TrainingProgress
    | CheckpointSaved
    | EnsembleScored
    | TotalStepsChanged
    | TrainingEnded
)
Listener = Callable[[Event], None]


def make_progress_callback(emit: Listener) -> Callable[..., None]:
    return lambda *counts: emit(PreprocessingProgress(*counts))
