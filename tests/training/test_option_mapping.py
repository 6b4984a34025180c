from dataclasses import fields
from pathlib import Path

from support import train

from ensemble.options import TrainOptions
from ensemble.runs.root import open_run
from ensemble.training.config import UNSTORED_OPTIONS, get_model_options, get_run_options


def test_every_option_is_read_back_from_the_run_or_declared_unstored(working_directory, digits_path):
    options = {"seed": 3, "class_weights": True, "metric": "nll", "bagging": True, "cycles": 2, "members": 1}
    options |= {"save_every": 3, "keep": 4, "milestones": False, "precision": "float32", "replan": "1:6"}
    options |= {"steps": 4, "batch_size": 8, "learning_rate": 0.02, "optimizer": "sgd", "schedule": "cycle"}
    options |= {"shift": 0.1, "rotate": 5.0, "zoom": 0.2, "flip": True, "model": ["softmax"], "channels": 1}
    train(data=digits_path, **options)
    metadata = open_run(Path("checkpoints"), None).metadata
    stored = get_run_options(metadata) | get_model_options(metadata.settings.models[0])
    assert stored.keys() == {field.name for field in fields(TrainOptions)} - UNSTORED_OPTIONS
    assert {name: stored[name] for name in options} == options
