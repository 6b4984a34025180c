"""Test against a real TensorBoard server on loopback, with both of its event loaders."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from PIL import Image
from support import get_checkpoint_path, load_mnist, train, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ensemble
from ensemble.api.train import train_with_listener
from ensemble.options import TrainOptions
from ensemble.reporting.tensorboard.listener import TensorBoardListener
from ensemble.training.events import CheckpointSaved


@contextmanager
def serve_tensorboard(logs, load_fast):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = ["--logdir", logs, "--host", "127.0.0.1", "--port", str(port), "--load_fast", load_fast]
    process = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stderr=subprocess.DEVNULL)

    def get(route, **query):
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/data/plugin/{route}?{urlencode(query)}"
            return build_opener(ProxyHandler({})).open(url).read()

    try:
        yield get
    finally:
        process.terminate()
        process.wait()


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_logs_are_complete_after_crash_and_directory_move(finished_run, load_fast):
    train(restore_step=40, as_="branch")
    (events,) = Path("logs/run-1/member-0").iterdir()
    os.truncate(events, events.stat().st_size // 2)  # simulates a killed process
    get_checkpoint_path(finished_run, 1, 60).unlink()  # rolls this member back behind its log
    train(run="run-1", resume=True, steps=80)
    shutil.move("logs", "moved")

    with serve_tensorboard("moved", load_fast) as get:

        def get_logged_steps(run, tag):
            return [point[1] for point in json.loads(get("scalars/scalars", run=run, tag=tag) or "[]")]

        for run, end in [("run-1/member-0", 80), ("run-1/member-1", 80), ("branch/member-2", 60)]:
            wait_until(lambda run=run, end=end: end in get_logged_steps(run, "learning_rate"))
            for tag in ("loss/training", "accuracy/training", "learning_rate"):
                assert get_logged_steps(run, tag) == list(range(2, end + 1, 2)), (run, tag)
            assert get_logged_steps(run, "accuracy/validation") == list(range(20, end + 1, 20))
        run = "run-1/ensemble"
        assert wait_until(lambda: get_logged_steps(run, "accuracy/validation")[3:]) == [80]
        assert b"block1" in get("graphs/graph", run=run)
        assert json.loads(get("images/images", run=run, tag="training images", sample=0))
        assert len(json.loads(get("histograms/histograms", run="run-1/member-2", tag="block1/kernel"))) == 4

        validation = ensemble.load("run-1").evaluate(split="validation", report=False)
        names = [
            embedding["tensorName"]
            for embedding in json.loads(wait_until(lambda: get("projector/info", run=run)))["embeddings"]
        ]
        outputs, hidden = (np.frombuffer(get("projector/tensor", run=run, name=name), np.float32) for name in names)
        np.testing.assert_allclose(outputs.reshape(-1, 10), validation.combined, atol=1e-4)
        assert hidden.size > outputs.size and hidden.size % len(validation.labels) == 0
        rows = [line.split("\t") for line in get("projector/metadata", run=run, name=names[0]).decode().splitlines()]
        assert [row[0] for row in rows] == ["true", *map(str, validation.labels)]
        sprite = Image.open(io.BytesIO(get("projector/sprite_image", run=run, name=names[0])))
        assert sprite.width == sprite.height
        assert np.array_equal(np.asarray(sprite)[:28, 28:56, :1], validation.images[1])


def test_tab_in_class_name_does_not_shift_projector_columns(working_directory):
    names = np.array(["a\tb", "새\n줄"])[load_mnist().train.labels[:100] % 2]
    train(data=(load_mnist().train.images[:100], names), model="softmax", members=1, steps=2)
    lines = Path("logs/run-1/ensemble/labels.tsv").read_text().splitlines()
    assert {line.count("\t") for line in lines} == {3}
    assert len(lines) == 1 + len(Path("logs/run-1/ensemble/outputs.tsv").read_text().splitlines())


def test_stale_logs_are_moved_when_run_name_is_reused(finished_run, digits_path):
    shutil.rmtree(finished_run)
    train(data=digits_path, model="softmax", members=1, steps=2, run="run-1")
    assert Path("logs/run-1.old-1/member-2").exists() and not Path("logs/run-1/member-2").exists()


def train_with_broken_logs(break_logs, **options):
    """Train, and call `break_logs` when member 0 has saved step 20."""
    notices = []
    listener = TensorBoardListener(Path("logs/run-1"), notices.append)

    def emit(event):
        listener(event)
        if isinstance(event, CheckpointSaved) and (event.checkpoint.member, event.checkpoint.step) == (0, 20):
            break_logs()

    return train_with_listener(
        TrainOptions(model="softmax", members=2, steps=60, save_every=20, **options), emit
    ), notices


def test_deleted_logs_are_rewritten_completely(working_directory, digits_path):
    trained, notices = train_with_broken_logs(lambda: shutil.rmtree("logs"), data=digits_path)
    assert (trained.step, notices) == (60, [])
    for name in ("member-0", "member-1", "ensemble"):
        logged = EventAccumulator(f"logs/run-1/{name}").Reload().Scalars("accuracy/validation")
        assert [point.step for point in logged] == [20, 40, 60]
    assert Path("logs/run-1/ensemble/sprite.png").exists()


def test_unwritable_logs_warn_once_and_training_continues(working_directory, digits_path):
    def replace_logs_with_file():
        shutil.rmtree("logs")
        Path("logs").touch()

    trained, (notice,) = train_with_broken_logs(replace_logs_with_file, data=digits_path)
    assert trained.step == 60 and "cannot be written" in notice.text
