"""Signals and kills of real training processes."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import (
    ENVIRONMENT,
    assert_same_final_state,
    get_checkpoint_path,
    list_steps,
    run_cli,
    run_cli_json,
    spawn_cli,
    train,
    wait_until,
)

from ensemble.api.train import train_with_listener
from ensemble.option_formatting import format_flags
from ensemble.options import TrainOptions
from ensemble.training.executors.hosts import ThreadChannel

RUN = Path("checkpoints/run-1")
pytestmark = pytest.mark.usefixtures("working_directory")


@contextmanager
def spawn_blocked_trainer(step, options, **popen_options):
    """Start a trainer that blocks at `step`, so that tests do not depend on the machine's speed."""
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("blocking_cli.py"), str(step), "train", *format_flags(**options)],
        env=os.environ | ENVIRONMENT,
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | popen_options,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_resume_after_repeated_kills_is_bit_identical(train_options, reference_run):
    conditions = [RUN.exists, get_checkpoint_path(RUN, 0, 20).exists, lambda: max(list_steps(RUN, 1), default=0) >= 40]
    for condition in conditions:
        with spawn_blocked_trainer(
            59, train_options | {"workers": 3, "keep": 1, "run": "run-1", "resume_or_start": True}
        ) as process:
            wait_until(condition)
        assert process.returncode == -signal.SIGKILL
    (RUN / "member-0/.step-0000060.safetensors.partial").write_bytes(b"half")
    train(resume=True)
    assert_same_final_state(RUN, reference_run)
    assert not list(RUN.rglob("*.partial"))


@pytest.fixture
def small_options(train_options):
    return train_options | {"model": "dnn", "members": 2, "workers": 2, "steps": 20, "save_every": 10}


def is_every_member_blocked():
    return Path("blocked-0").exists() and Path("blocked-1").exists()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_signal_saves_all_members_at_current_step(small_options, number, code):
    with spawn_blocked_trainer(
        13, small_options, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as process:
        wait_until(is_every_member_blocked)
        result = run_cli("train", resume=True)
        assert result.exit_code == 1 and "in use" in result.stderr
        assert run_cli_json("runs")["runs"][0]["state"] == "training"
        process.send_signal(number)
        _, stderr = process.communicate()
    assert process.returncode == code
    assert stderr.endswith("Continue with:\n  python -m ensemble train --run run-1 --resume\n")
    assert stderr.count("\n") == 2, "no TensorFlow startup logs"
    assert list_steps(RUN, 0) == list_steps(RUN, 1) == [10, 13]
    train(resume=True)
    train(**small_options, run="reference")
    assert_same_final_state(RUN, "checkpoints/reference", members=2)


def test_closed_terminal_saves_all_members_at_current_step(small_options):
    def attach_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(slave_fd)

    master_fd, slave_fd = pty.openpty()
    os.set_blocking(master_fd, False)

    def read_terminal_and_check_blocked():
        with suppress(BlockingIOError):
            os.read(master_fd, 1 << 16)
        return is_every_member_blocked()

    with spawn_blocked_trainer(
        13, small_options, stdout=slave_fd, stderr=slave_fd, preexec_fn=attach_terminal
    ) as process:
        os.close(slave_fd)
        wait_until(read_terminal_and_check_blocked)
        os.close(master_fd)
        assert process.wait() == 129
    assert list_steps(RUN, 0) == list_steps(RUN, 1) == [10, 13]


def test_training_survives_closed_stdout_and_ignored_sighup(small_options):
    with spawn_blocked_trainer(
        13, small_options, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ) as process:
        wait_until(is_every_member_blocked)
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        Path("released").touch()
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert list_steps(RUN, 0) == list_steps(RUN, 1) == [10, 20]


def test_failing_listener_loses_no_progress(small_options, monkeypatch):
    report, blocked_members = ThreadChannel.report, set()

    def report_and_wait(self, member, record):
        report(self, member, record)
        if record[0] == 13:
            blocked_members.add(member)
            wait_until(self.should_stop)

    monkeypatch.setattr(ThreadChannel, "report", report_and_wait)
    with pytest.raises(SystemExit):
        train_with_listener(TrainOptions(**small_options), lambda event: len(blocked_members) == 2 and sys.exit(1))
    assert list_steps(RUN, 0) == list_steps(RUN, 1) == [10, 13]


def test_concurrent_commands_create_two_runs_and_evaluate_works_during_pruning(digits_path):
    options = {"data": digits_path, "model": "softmax", "members": 2, "steps": 10**6, "save_every": 2, "keep": 1}
    processes = [spawn_cli("train", **options) for _ in range(2)]
    try:
        wait_until(lambda: all(len(list_steps(f"checkpoints/{run}", 1)) > 1 for run in ("run-1", "run-2")))
        steps = set()
        wait_until(lambda: steps.add(run_cli_json("evaluate", run="run-1")["step"]) or len(steps) == 4)
        assert run_cli("checkpoints", "verify", run="run-1").exit_code == 0
        assert run_cli("checkpoints", "prune", run="run-1").exit_code == 0
        assert [process.poll() for process in processes] == [None, None]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
