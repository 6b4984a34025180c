"""A real Dask scheduler and workers on 127.0.0.1, each started from the command line in a separate directory.

The scheduler cannot import this package.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import distributed
import numpy as np
import pytest
from models import own_models
from models.tiny_backbones import write_tiny_backbones
from support import (
    ENVIRONMENT,
    assert_same_final_state,
    get_checkpoint_path,
    list_steps,
    run_cli,
    spawn_cli,
    train,
    wait_until,
)

from ensemble import EnsembleError
from ensemble.api.train import train_with_listener
from ensemble.options import TrainOptions
from ensemble.training.events import Notice, TrainingProgress
from ensemble.training.executors import dask_cluster

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


class Cluster:
    def __init__(self, tmp_path_factory):
        self.tmp_path_factory, self.address, self.stack, self.directories = (
            tmp_path_factory,
            get_free_address(),
            ExitStack(),
            [],
        )
        self.scheduler = self.start("scheduler", "--port", self.address.rpartition(":")[2], package="raise ImportError")
        self.client = self.stack.enter_context(distributed.Client(self.address, timeout=60, set_as_default=False))

    def start(self, *arguments, package=None):
        self.directories.append(directory := self.tmp_path_factory.mktemp("dask"))
        if package is not None:  # a module in the working directory shadows the installed package
            (directory / "ensemble.py").write_text(package)
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *LOOPBACK],
            cwd=directory,
            env=os.environ | ENVIRONMENT,
            stderr=subprocess.DEVNULL,
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def add_worker(self, package=None):
        return self.start("worker", self.address, "--nthreads", "1", "--no-nanny", package=package)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory)
    with cluster.stack:
        cluster.add_worker()
        cluster.client.wait_for_workers(1, timeout=60)
        yield cluster


@pytest.fixture
def empty_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory)
    with cluster.stack:
        yield cluster


def test_cluster_is_bit_identical_to_local_and_workers_write_no_files(
    working_directory, cluster, train_options, reference_run
):
    assert run_cli("train", **train_options | {"threads": None}, cluster=cluster.address).exit_code == 0
    assert_same_final_state("checkpoints/run-1", reference_run)
    assert not [path for directory in cluster.directories[1:] for path in directory.iterdir()]
    assert list(working_directory.glob("logs/run-1/member-2/events*"))


def test_cluster_cross_validation_matches_local_predictions(working_directory, cluster, digits_path):
    options = {"data": digits_path, "model": "softmax", "folds": 2, "steps": 6}
    remote, local = train(**options, cluster=cluster.client).result, train(**options).result
    assert remote.out_of_fold.combined.tobytes() == local.out_of_fold.combined.tobytes()
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2", members=2)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_cluster_backbone_members_are_bit_identical_to_local(working_directory, cluster, fine_tune):
    data = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8), np.arange(24) % 2
    options = {"data": data, "model": "convnext", "weights": write_tiny_backbones("tiny"), "members": 2, "steps": 2}
    train(**options, fine_tune=fine_tune, cluster=cluster.client)
    train(**options, fine_tune=fine_tune)
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2", members=2)


def test_user_model_and_data_are_sent_once_per_worker(working_directory, cluster, digits_path):
    Path("mine.py").write_text(Path(own_models.__file__).read_text())
    options = {"data": digits_path, "model": "mine.py:Custom", "members": 2, "steps": 12, "save_every": 4}
    with distributed.get_task_stream(cluster.client) as stream:
        train(**options, cluster=cluster.client)
    tasks = [task["key"].rpartition("-")[0] for task in stream.data]
    assert (tasks.count("install_job"), tasks.count("run_segment")) == (1, 6)
    train(**options)
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2", members=2)


def test_worker_killed_mid_segment_is_replaced_by_new_worker(working_directory, empty_cluster, digits_path):
    options = {"data": digits_path, "model": "dnn", "members": 2, "steps": 600, "save_every": 300}
    first_worker, notices = empty_cluster.add_worker(), []

    def on_event(event):
        if isinstance(event, Notice):
            notices.append(event.text)
        if isinstance(event, TrainingProgress) and event.latest_metrics and first_worker.poll() is None:
            first_worker.kill()
            first_worker.wait()
            empty_cluster.add_worker()

    train_with_listener(TrainOptions(**options, cluster=empty_cluster.address), on_event)
    assert first_worker.returncode == -signal.SIGKILL and any("disconnected" in notice for notice in notices)
    train(**options)
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2", members=2)


def test_run_resumes_after_driver_is_stopped_or_killed(working_directory, cluster, digits_path):
    options = {"data": digits_path, "model": "dnn", "members": 2, "steps": 100_000, "save_every": 300, "threads": 1}
    for number, code in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        target_step = max(list_steps("checkpoints/job", 1), default=0) // 300 * 300 + 300
        driver = spawn_cli("train", **options, run="job", resume_or_start=True, cluster=cluster.address)
        wait_until(get_checkpoint_path("checkpoints/job", 1, target_step).exists)
        driver.send_signal(number)
        assert "Traceback" not in driver.communicate(timeout=60)[1] and driver.returncode == code
    total_steps = max(list_steps("checkpoints/job", member)[-1] for member in (0, 1)) + 10
    train(resume=True, steps=total_steps)
    train(**options | {"steps": total_steps}, run="reference")
    assert_same_final_state("checkpoints/job", "checkpoints/reference", members=2)


def test_segment_lost_after_capacity_check_is_resubmitted(working_directory, cluster, digits_path, monkeypatch):
    get_capacity, lost = dask_cluster.DaskExecutor.get_capacity, []

    def count_and_lose(self):
        capacity = get_capacity(self)
        if self.submitted_segments and not lost:
            lost.append(self.submitted_segments[0])
            lost[0].remote.cancel()
            wait_until(lost[0].result.done)
            return capacity + 1  # so that a segment is submitted before the next count
        return capacity

    monkeypatch.setattr(dask_cluster.DaskExecutor, "get_capacity", count_and_lose)
    options = {"data": digits_path, "model": "softmax", "members": 3, "steps": 4, "save_every": 2}
    train(**options, cluster=cluster.client)
    train(**options)
    assert_same_final_state("checkpoints/run-1", "checkpoints/run-2")


def test_wait_for_paused_worker_times_out(working_directory, cluster, digits_path, monkeypatch):
    def set_pause_fraction(fraction):
        cluster.client.run(lambda dask_worker: setattr(dask_worker.memory_manager, "memory_pause_fraction", fraction))
        wait_until(lambda: bool(cluster.client.sync(cluster.client.scheduler.ncores_running)) == (fraction > 1))

    submit = dask_cluster.DaskExecutor.submit

    def pause_and_submit(self, segment):
        if segment.start.step:
            set_pause_fraction(1e-9)
            monkeypatch.setattr(dask_cluster, "NO_WORKER_TIMEOUT_SECONDS", 0)
        return submit(self, segment)

    monkeypatch.setattr(dask_cluster.DaskExecutor, "submit", pause_and_submit)
    try:
        with pytest.raises(EnsembleError, match="paused for lack of memory"):
            train(data=digits_path, model="softmax", members=1, steps=4, save_every=2, cluster=cluster.client)
    finally:
        set_pause_fraction(100)
    assert list_steps("checkpoints/run-1") == [2]


def test_killed_dask_scheduler_raises_connection_error(working_directory, empty_cluster, digits_path):
    empty_cluster.add_worker()
    options = TrainOptions(digits_path, model="dnn", members=1, steps=100_000, cluster=empty_cluster.address)
    with pytest.raises(EnsembleError, match="is not responding"):
        train_with_listener(
            options,
            lambda event: (
                isinstance(event, TrainingProgress) and event.latest_metrics and empty_cluster.scheduler.kill()
            ),
        )


def test_unusable_cluster_reports_cause(working_directory, empty_cluster, digits_path, monkeypatch):
    def get_error_output(address=empty_cluster.address):
        result = run_cli("train", data=digits_path, cluster=address)
        assert result.exit_code in (1, 2) and not list(working_directory.iterdir())
        return result.stderr

    monkeypatch.setattr(dask_cluster, "NO_WORKER_TIMEOUT_SECONDS", 0.5)
    with monkeypatch.context() as patch:
        patch.setattr("ensemble.training.executors.hosts.CONNECT_TIMEOUT_SECONDS", 1)
        assert "Cannot reach a Dask scheduler" in get_error_output(get_free_address())
    assert "has no workers" in get_error_output()
    for package, cause in (
        ("raise ImportError", "lacks the ensemble package"),
        ("__version__ = '0.0'", "has ensemble 0.0"),
    ):
        worker = empty_cluster.add_worker(package)
        wait_until(empty_cluster.client.nthreads)
        assert cause in get_error_output()
        worker.kill()
        wait_until(lambda: not empty_cluster.client.nthreads())
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert ".[cluster]" in get_error_output()
