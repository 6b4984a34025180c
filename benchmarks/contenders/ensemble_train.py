"""Seconds for one step of one `classic` member, through the whole trainer. Arguments: DATA.npz STEPS PRECISION"""

import sys
import tempfile
import time

from ensemble.api.train import train_with_listener
from ensemble.options import TrainOptions
from ensemble.training.events import CheckpointSaved, Event, TrainingProgress

steps = int(sys.argv[2])
timestamps: list[tuple[float, int]] = []  # a time, and the steps done by then
saves: list[float] = []


def record_event(event: Event) -> None:
    if isinstance(event, TrainingProgress):
        timestamps.append((time.perf_counter(), sum(point[0] for point in event.latest_metrics.values())))
    elif isinstance(event, CheckpointSaved):
        saves.append(time.perf_counter())


with tempfile.TemporaryDirectory() as directory:
    options = {"model": "classic", "members": 5, "steps": steps, "save_every": steps // 2, "precision": sys.argv[3]}
    train_with_listener(TrainOptions(sys.argv[1], checkpoints=directory, logs=directory, **options), record_event)
start_time, done = next(
    entry for entry in timestamps if entry[1] >= 10
)  # compiling is excluded, as it is for the peers
print((saves[-1] - start_time) / (5 * steps - done))
