"""Log a run for TensorBoard: one directory per member and one for the ensemble, with shared tags so curves overlay."""

import itertools
import time
from bisect import bisect_right, insort
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter, itemgetter
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ensemble.data import render_sample_sheet
from ensemble.errors import DamagedCheckpoint
from ensemble.reporting.encoding import encode_image
from ensemble.reporting.tensorboard.projector import Projector
from ensemble.runs.checkpoint import Checkpoint
from ensemble.runs.config import get_ensemble_keys
from ensemble.training.events import (
    CheckpointSaved,
    EnsembleScored,
    Event,
    Listener,
    Notice,
    TrainingEnded,
    TrainingStarted,
)
from ensemble.training.lr_schedule import compute_learning_rates

_SECONDS_BETWEEN_PROJECTIONS = 5.0  # which only matters when checkpoints come faster than that
_SAMPLE_IMAGES_TAG = "training images"


class EventLog:
    """An event directory that is continued across launches. It logs only durable points that it does not have yet."""

    def __init__(self, directory: Path, run_id: str, checkpoint_step: int) -> None:
        self._last_steps: dict[str, int] = {}
        for path in sorted(directory.glob("events.out.tfevents.*")):
            for event in LegacyEventFileLoader(str(path.absolute())).Load():  # it stops at a corrupt record
                self._last_steps |= {value.tag: min(event.step, checkpoint_step) for value in event.summary.value}
        directory.mkdir(parents=True, exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.path = directory.absolute() / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{run_id}"
        self._writer = RecordWriter(self.path.open("wb"))
        self._write(file_version="brain.Event:2")
        # Makes TensorBoard purge later points, which exist if a corrupt checkpoint caused a rollback.
        self._write(step=checkpoint_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def is_unlogged(self, tag: str, step: int) -> bool:
        return step > self._last_steps.get(tag, -1)

    def select_unlogged[T](self, tag: str, points: Sequence[T], get_step: Callable[[T], int]) -> Sequence[T]:
        """Return the unlogged suffix of the sorted `points`. Bisection avoids a linear scan at every save."""
        return points[bisect_right(points, self._last_steps.get(tag, -1), key=get_step) :]

    def add_scalar(self, tag: str, step: int, value: float) -> None:
        self._add(tag, step, simple_value=value)

    def add_histogram(self, tag: str, step: int, values: np.ndarray) -> None:
        values = values.astype(np.float64).ravel()
        counts, edges = np.histogram(values, 30)
        histogram = HistogramProto(
            min=values.min(),
            max=values.max(),
            num=values.size,
            sum=values.sum(),
            sum_squares=(values**2).sum(),
            bucket_limit=edges[1:],
            bucket=counts,
        )
        self._add(tag, step, histo=histogram)

    def add_image(self, tag: str, image: Image.Image) -> None:
        jpeg = encode_image(image, "jpeg")  # TensorBoard computes checksums in Python, which takes seconds for a PNG
        self._add(tag, 0, image=Summary.Image(height=image.height, width=image.width, encoded_image_string=jpeg))

    def add_graph(self, serialized_graph_def: bytes) -> None:
        self._write(graph_def=serialized_graph_def)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, tag: str, step: int, **content: object) -> None:
        if self.is_unlogged(tag, step):
            self._last_steps[tag] = step
            self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, **content)]))

    def _write(self, **content: object) -> None:
        self._writer.write(event_pb2.Event(wall_time=time.time(), **content).SerializeToString())


class TensorBoardListener:
    """Logging errors never stop training. Failed or deleted logs are rewritten at the next checkpoint."""

    def __init__(self, directory: Path, display: Listener) -> None:
        self.directory, self.display = directory, display
        self.logs: dict[str, EventLog] = {}
        self.has_warned = False

    def __call__(self, event: Event) -> None:
        match event:
            case TrainingStarted():
                self.started, self.run, self.scoring_split = event, event.run, event.run.metadata.data.scoring_split
                self.member_steps, self.histories = list(event.member_steps), list(event.histories)
                self.scores = list(event.scores)
            case CheckpointSaved(checkpoint):
                self.member_steps[checkpoint.member] = checkpoint.step
                self.histories[checkpoint.member] = checkpoint.history
            case EnsembleScored(score):
                insort(self.scores, score, key=attrgetter("step"))
            case TrainingEnded():
                return self._close()
            case _:
                return None
        try:
            self._write(event)
        except Exception as error:
            self._close()
            if not self.has_warned:
                self.has_warned = True
                self.display(Notice(f"Training continues, but logs in {self.directory} cannot be written: {error}"))

    def _write(self, event: Event) -> None:
        if not self.logs or not all(log.path.exists() for log in self.logs.values()):
            self._open()
        match event:
            case CheckpointSaved(checkpoint):
                self._log_checkpoint(checkpoint)
            case EnsembleScored():
                self._log_scores()
                self._write_embeddings(event)

    def _open(self) -> None:
        self._close()
        self._move_stale_logs()
        sizes = self.run.config.sizes
        self.ensemble_log_name = "ensemble" if len(sizes) == 1 else f"ensemble-of-{sizes[-1]}"
        self.projector = Projector(self.directory / self.ensemble_log_name, self.started.dataset)
        self.next_projection = 0.0
        # Backfill from the checkpoints what a killed process did not log or a branch inherits.
        for member, checkpoint_step in enumerate(self.member_steps):
            if checkpoint_step:
                self._log_history(member)
        self._log_scores()

    def _close(self) -> None:
        while self.logs:
            with suppress(OSError):  # every write was flushed or has already failed
                self.logs.popitem()[1].close()

    def _move_stale_logs(self) -> None:
        """Rename the logs of a deleted run with the same name, so that its curves do not mix with the new ones."""
        if any(path.suffix != f".{self.run.metadata.id}" for path in self.directory.glob("*/events.out.tfevents.*")):
            names = (self.directory.with_name(f"{self.directory.name}.old-{number}") for number in itertools.count(1))
            self.directory.rename(next(name for name in names if not name.exists()))

    def _get_event_log(self, name: str, checkpoint_step: int) -> EventLog:
        if name not in self.logs:
            self.logs[name] = EventLog(self.directory / name, self.run.metadata.id, checkpoint_step)
        return self.logs[name]

    def _log_history(self, member: int) -> EventLog:
        log, history = self._get_event_log(f"member-{member}", self.member_steps[member]), self.histories[member]
        for split, points in (("training", history.training), (self.scoring_split, history.validation)):
            for step, loss, accuracy in log.select_unlogged(f"accuracy/{split}", points, itemgetter(0)):
                log.add_scalar(f"loss/{split}", step, loss)
                log.add_scalar(f"accuracy/{split}", step, accuracy)
        steps = [step for step, _, _ in log.select_unlogged("learning_rate", history.training, itemgetter(0))]
        learning_rates = compute_learning_rates(self.run.config, member, [step - 1 for step in steps])
        for step, learning_rate in zip(steps, learning_rates, strict=True):
            log.add_scalar("learning_rate", step, learning_rate)
        log.flush()
        return log

    def _log_checkpoint(self, checkpoint: Checkpoint) -> None:
        log = self._log_history(checkpoint.member)
        if checkpoint.is_scheduled:
            for name, tensor in checkpoint.weights.items():
                if tensor.dtype.kind == "f" and tensor.size:
                    log.add_histogram(name.removeprefix("model/"), checkpoint.step, tensor)
            log.flush()

    def _log_scores(self) -> None:
        log = self._get_event_log(self.ensemble_log_name, self.scores[-1].step if self.scores else 0)
        for score in log.select_unlogged(f"accuracy/{self.scoring_split}", self.scores, attrgetter("step")):
            log.add_scalar(f"loss/{self.scoring_split}", score.step, score.nll)
            log.add_scalar(f"accuracy/{self.scoring_split}", score.step, score.accuracy)
        log.flush()

    def _write_embeddings(self, event: EnsembleScored) -> None:
        config, step = self.run.config, event.score.step
        is_last = step >= max(config.total_steps_by_member)
        if time.monotonic() < self.next_projection and not is_last:
            return
        self.next_projection = time.monotonic() + _SECONDS_BETWEEN_PROJECTIONS
        log, predictor = self.logs[self.ensemble_log_name], self.started.predictors[0]
        with suppress(DamagedCheckpoint):  # pruned by another process since it was scored
            weights = self.run.read_checkpoint(*get_ensemble_keys(config, step, 1)[-1]).weights
            self.projector.write(event.probabilities, predictor.compute_embeddings(weights, self.projector.images))
            if log.is_unlogged(_SAMPLE_IMAGES_TAG, 0):
                log.add_graph(predictor.get_graph(weights).as_graph_def().SerializeToString())
                log.add_image(_SAMPLE_IMAGES_TAG, render_sample_sheet(self.started.dataset))
                log.flush()
