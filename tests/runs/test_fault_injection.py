"""Inject a full disk or a SIGKILL at every file operation in turn."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from runs.run_factories import create_checkpoint, create_test_run
from support import ENVIRONMENT

from ensemble import EnsembleError
from ensemble.options import TrainOptions
from ensemble.runs.catalog import Score
from ensemble.runs.root import list_run_names, prepare_root
from ensemble.runs.run import Run, recover_run
from ensemble.training.resume import create_branch

OPERATIONS = [(Path, "open"), (os, "fsync"), (Path, "replace"), (Path, "unlink"), (Path, "mkdir")]


def inject_fault(patch, fault_index, fault):
    """Call `fault` at operation `fault_index`. Return a list that then receives the operation's name."""
    calls, triggered = itertools.count(), []
    for owner, name in OPERATIONS:
        original = getattr(owner, name)

        def call_with_fault(*arguments, original=original, name=name, **options):
            is_read = name == "open" and (*arguments[1:], options.get("mode", "r"))[0][0] not in "wa"
            if not is_read and next(calls) == fault_index:
                triggered.append(name)
                fault()
            return original(*arguments, **options)

        patch(owner, name, call_with_fault)
    return triggered


def create_run_at_step_one(root):
    run = create_test_run(root, "run", sizes=(1,), keep=1)
    run.save(create_checkpoint(0, 1))
    with run.edit_catalog() as catalog:
        catalog.scores += [Score(1, 1, 0.1, 1), Score(2, 1, 0.2, 1)]
    return run


def save_and_prune(run):
    run.save(create_checkpoint(0, 2))
    run.prune()


def make_branch(run):
    create_branch(run, 1, TrainOptions(checkpoints=run.directory.parent, restore_step=1, as_="branch"))


def assert_runs_are_intact(root):
    prepare_root(root)
    for name in list_run_names(root):
        run = Run(root / name)
        with run.open_for_writing():
            assert recover_run(run) == []
            run.prune()
        (key,) = run.read_catalog().checkpoints
        assert run.list_stored_keys() == {key}
        assert run.read_checkpoint(*key).tensors["model/kernel"][0, 0] == key[1]
    assert "run" in list_run_names(root)
    assert not list(root.rglob("*.partial"))


@pytest.mark.parametrize("action", [save_and_prune, make_branch])
def test_disk_full_at_any_operation_is_reported_without_data_loss(tmp_path, action):
    def raise_disk_full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    operation_names = set()
    for fault_index in itertools.count():
        run = create_run_at_step_one(tmp_path / str(fault_index))
        with pytest.MonkeyPatch.context() as patches:
            triggered = inject_fault(patches.setattr, fault_index, raise_disk_full)
            try:
                action(run)
            except EnsembleError as error:
                assert "No space left" in str(error)
            else:
                assert not triggered
                break
        operation_names.update(triggered)
        assert_runs_are_intact(run.directory.parent)
    assert operation_names >= {"open", "fsync", "replace", "unlink"}


@pytest.mark.parametrize("action", [save_and_prune, make_branch])
def test_sigkill_at_any_operation_causes_no_data_loss(tmp_path, action):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], *sys.path])}
    subprocess.run([sys.executable, __file__, tmp_path, action.__name__], env=environment, check=True)
    roots = list(tmp_path.iterdir())
    assert len(roots) > 12
    for root in roots:
        assert_runs_are_intact(root)


def kill_at_every_operation(directory, action):
    """Run in a separate process, because forking is unsafe with TensorFlow loaded."""
    for fault_index in itertools.count():
        run = create_run_at_step_one(directory / str(fault_index))
        if os.fork() == 0:
            inject_fault(setattr, fault_index, lambda: os.kill(os.getpid(), 9))
            action(Run(run.directory))
            os._exit(0)
        status = os.wait()[1]
        assert status in (0, 9)
        if status == 0:
            return


if __name__ == "__main__":
    kill_at_every_operation(Path(sys.argv[1]), globals()[sys.argv[2]])
