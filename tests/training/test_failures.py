import errno
import os
import time

import pytest
from support import (
    assert_same_final_state,
    flip_bit,
    get_checkpoint_path,
    list_steps,
    read_directory,
    run_cli,
    run_cli_json,
    train,
)

from ensemble.runs.run import Run
from ensemble.training.segment import SegmentRunner

CORRUPTIONS = {
    "checksum": flip_bit,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_checkpoint_is_reported_by_path_and_repaired_on_resume(finished_run, reference_run, cause):
    path = get_checkpoint_path("checkpoints/run-1", 1, 60)
    CORRUPTIONS[cause](path)
    commands = [["evaluate"], ["export", "--out", "a.keras"], ["train", "--restore-step", 60]]
    for command in [*commands, ["checkpoints", "verify"], ["checkpoints", "prune", "--keep", 1]]:
        result = run_cli(*command)
        assert result.exit_code == 1 and str(path) in result.stderr and cause in result.stderr, command

    result = run_cli("train", resume=True)
    assert str(path) in result.stdout and "Member 1 is rolled back to step 40" in result.stdout
    assert len(list(finished_run.glob("set-aside/*"))) == (cause != "missing")
    assert_same_final_state(finished_run, reference_run)
    assert run_cli("checkpoints", "verify").exit_code == 0


def test_member_without_valid_checkpoint_is_retrained(finished_run, reference_run):
    for step in (20, 40, 60):
        flip_bit(get_checkpoint_path(finished_run, 2, step))
    assert "Member 2 is rolled back to step 0" in run_cli("train", resume=True).stdout
    assert_same_final_state(finished_run, reference_run)


def test_full_disk_stops_training_and_reports_cause(finished_run, monkeypatch):
    before, real_fsync = read_directory(finished_run / "member-0"), os.fsync

    def fail_large_fsync(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_large_fsync)
    result = run_cli("train", resume=True, steps=100, keep=1)
    assert result.exit_code == 1 and "No space left" in result.stderr and "--resume" in result.stderr
    assert read_directory(finished_run / "member-0").items() <= before.items() and list_steps(finished_run)[-1] == 60
    assert run_cli("checkpoints", "verify").exit_code == 0


def test_divergence_reports_last_valid_step_and_keeps_checkpoints(finished_run):
    result = run_cli("train", restore_step=40, learning_rate=1e30, keep=1)
    assert result.exit_code == 1 and "diverged" in result.stderr and "last valid step is 40" in result.stderr
    assert all(40 in list_steps("checkpoints/run-2", member) for member in range(3))
    assert run_cli_json("runs")["runs"][1]["state"] == "diverged"
    assert run_cli_json("evaluate")["run"] == "run-1"
    assert train(run="run-2", restore_step=40, learning_rate=0.001).result.accuracy > 0.5


def test_slow_disk_applies_backpressure(working_directory, digits_path, monkeypatch):
    unsaved, unsaved_counts = set(), []
    run, save = SegmentRunner.run, Run.save

    def run_and_count(*arguments):
        result = run(*arguments)
        unsaved.add((result.member, result.step))
        unsaved_counts.append(len(unsaved))
        return result

    def save_slowly(self, checkpoint):
        time.sleep(0.05)
        save(self, checkpoint)
        unsaved.remove((checkpoint.member, checkpoint.step))

    monkeypatch.setattr(SegmentRunner, "run", run_and_count)
    monkeypatch.setattr(Run, "save", save_slowly)
    train(data=digits_path, model="softmax", members=10, steps=3, save_every=1, workers=2)
    assert len(unsaved_counts) == 30 and max(unsaved_counts) <= 3
