import errno
import math
import os
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ENVIRONMENT, flip_bit, run_cli, run_cli_json

from ensemble import CheckpointManager, DamagedCheckpoint, EnsembleError, InputError
from ensemble.checkpoint import store


def save_steps(directory, steps, losses=None, **options):
    with CheckpointManager(directory, **options) as manager:
        for step, loss in zip(steps, losses or steps, strict=True):
            manager.save(step, {"w": np.full(3, step)}, {"loss": loss})
    return manager


def get_step_path(directory, step):
    return directory / f"step-{step:07d}.safetensors"


def test_round_trip_and_reading_creates_no_files(tmp_path):
    manager = CheckpointManager(tmp_path / "new")
    assert (manager.steps(), manager.restore()) == ([], None) and not list(tmp_path.iterdir())
    bfloat16_array = np.arange(4).astype(ml_dtypes.bfloat16)
    with manager:
        manager.save(
            np.int64(0), {"bfloat16": bfloat16_array, "scalar": 0.5, "ünï/code": [[1, 2]]}, {"loss": np.float32(0.25)}
        )
    restored = CheckpointManager(tmp_path / "new").restore()
    assert (restored.step, restored.metrics, restored.tensors["scalar"]) == (0, {"loss": 0.25}, 0.5)
    assert restored.tensors["bfloat16"].dtype == bfloat16_array.dtype and restored.tensors["bfloat16"].tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("min_threaded_bytes", [0, 1 << 30])
def test_save_is_asynchronous_and_copies_arrays(tmp_path, monkeypatch, min_threaded_bytes):
    monkeypatch.setattr("ensemble.checkpoint.tensors._MIN_THREADED_COPY_BYTES", min_threaded_bytes)
    weights, commit_semaphore, commit = np.arange(7.0), threading.Semaphore(0), store.Store.commit
    monkeypatch.setattr(
        store.Store, "commit", lambda *arguments: commit_semaphore.acquire(timeout=30) and commit(*arguments)
    )
    with CheckpointManager(tmp_path) as manager:
        for step in range(5):  # buffers are reused from the third save on
            manager.save(step, {"w": weights, "n": step})
            weights += 1
            assert not get_step_path(tmp_path, step).exists()
            commit_semaphore.release()
    for step in range(5):
        tensors = manager.restore(step).tensors
        assert tensors["w"].tolist() == list(range(step, step + 7)) and tensors["n"] == step


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": 2}, [1000, 2000, 2500, 3000]),
        ({"keep": 2, "milestones": False}, [2500, 3000]),
        ({"keep": 1, "milestones": False, "best": "loss"}, [1500, 3000]),
        ({"keep": 1, "milestones": False, "best": "loss", "mode": "max"}, [2000, 3000]),
        ({"keep": 0, "milestones": False}, [500, 1000, 1500, 2000, 2500, 3000]),
    ],
)
def test_retention_options(tmp_path, options, expected):
    manager = save_steps(tmp_path, range(500, 3001, 500), [math.nan, 2, 1, 9, 3, 4], **options)
    assert manager.steps() == expected == sorted(int(path.stem[5:]) for path in tmp_path.glob("step-*"))


def test_omitted_options_keep_stored_policy(tmp_path):
    save_steps(tmp_path, range(12), keep=0, best="loss")
    manager = save_steps(tmp_path, [12])
    assert len(manager.steps()) == 13 and manager.restore("best").step == 0
    (tmp_path / "manager.json").unlink()
    assert len(save_steps(tmp_path, [13]).steps()) == 14


def test_corrupt_step_is_skipped_with_warning_unless_requested(tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    flip_bit(get_step_path(tmp_path, 3), -1)
    get_step_path(tmp_path, 2).unlink()
    with CheckpointManager(tmp_path, keep=2) as manager:
        with pytest.raises(DamagedCheckpoint, match=r"step-0000003\.safetensors is corrupt"):
            manager.restore(step=3)
        with pytest.raises(InputError, match=r"no step 7\. Available steps: 1, 2, 3"):
            manager.restore(step=7)
        with pytest.warns(UserWarning) as caught_warnings:
            assert manager.restore().step == 1
        assert ["0000003" in str(caught_warnings[0].message), "0000002" in str(caught_warnings[1].message)] == [
            True,
            True,
        ]
        manager.save(5, {})
        assert manager.steps() == [1, 5] and len(list(tmp_path.glob("set-aside/*"))) == 1


def test_save_rejects_existing_or_lower_step(tmp_path):
    save_steps(tmp_path, [10, 20])
    with CheckpointManager(tmp_path) as manager:
        for step in (5, 10, 20):
            with pytest.raises(InputError, match="already has step 20"):
                manager.save(step, {})
        for value in (1, 2):  # a loop's final save often repeats the previous step
            manager.save(30, {"w": value})
        assert manager.restore().tensors["w"] == 2 and manager.restore(20).tensors["w"][0] == 20


@pytest.mark.parametrize("next_call", ["steps", "restore", "wait", "close"])
def test_write_error_is_raised_once_by_next_call(tmp_path, monkeypatch, next_call):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with CheckpointManager(tmp_path, keep=1) as manager:
        manager.save(1, {"w": 1})
        manager.wait()
        with monkeypatch.context() as patch, pytest.raises(EnsembleError, match=r"Step 2 was not saved.*No space"):
            patch.setattr(os, "fsync", fail_fsync)
            manager.save(2, {"w": 2})
            getattr(manager, next_call)()
        assert manager.steps() == [1]
        manager.save(2, {"w": 2})
    assert manager.steps() == [2]


def test_foreign_partial_files_are_not_removed(tmp_path):
    (tmp_path / "other").mkdir()
    partial_path = tmp_path / ".step-0000009.safetensors.partial"
    foreign_paths = [tmp_path / ".download.partial", tmp_path / "other" / partial_path.name]
    for path in (partial_path, *foreign_paths):
        path.touch()
    save_steps(tmp_path, [1])
    assert not partial_path.exists() and all(path.exists() for path in foreign_paths)


def test_second_manager_can_read_and_pin_but_not_save(tmp_path):
    with CheckpointManager(tmp_path, keep=1) as first, CheckpointManager(tmp_path) as second:
        first.save(1, {})
        first.wait()
        with pytest.raises(EnsembleError, match="in use"):
            second.save(2, {})
        second.pin(1)
        for step in (2, 3):
            first.save(step, {})
        assert first.steps() == second.steps() == [1, 3]


@pytest.mark.parametrize(
    ("step", "tensors", "metrics", "message"),
    [
        (-1, {}, None, "non-negative integer"),
        (1.5, {}, None, "non-negative integer"),
        (1, {}, {"loss": np.ones(2)}, "scalar numbers"),
    ],
)
def test_invalid_save_arguments_raise_synchronously(tmp_path, step, tensors, metrics, message):
    with CheckpointManager(tmp_path) as manager, pytest.raises(InputError, match=message):
        manager.save(step, tensors, metrics)


def test_invalid_options_are_rejected(tmp_path):
    (tmp_path / "run.json").touch()
    for options, message in [({"best": "score"}, "Cannot infer `mode`"), ({"keep": -1}, "keep"), ({}, "is a run")]:
        with pytest.raises(InputError, match=message):
            CheckpointManager(tmp_path, **options)


def test_checkpoints_commands_support_manager_directory(tmp_path):
    directory = tmp_path / "manager"
    save_steps(directory, [1, 2, 3, 4], [math.inf, 1, 5, 6], best="loss")
    assert run_cli_json("checkpoints", "pin", 1, checkpoints=tmp_path, run="manager")["pinned"] == [1]
    assert [row["step"] for row in run_cli_json("checkpoints", "prune", keep=1, checkpoints=directory)["removed"]] == [
        3
    ]
    rows = run_cli_json("checkpoints", "list", checkpoints=directory)["checkpoints"]
    assert [(row["kept"][-1], row["metrics"]["loss"]) for row in rows] == [("pinned", None), ("best", 1), ("recent", 6)]
    assert "loss 6" in run_cli("checkpoints", "list", checkpoints=directory).stdout
    assert run_cli_json("checkpoints", "verify", checkpoints=directory)["checked"] == 3
    flip_bit(get_step_path(directory, 4), -1)
    assert [run_cli("checkpoints", command, checkpoints=directory).exit_code for command in ("verify", "prune")] == [
        1,
        1,
    ]


@settings(max_examples=5)
@given(
    actions=st.lists(st.sampled_from(["save", "save", "save", "pin", "reopen", "truncate"]), min_size=15, max_size=30)
)
def test_appended_catalog_matches_expected_steps(tmp_path_factory, actions):
    directory, steps, pins = tmp_path_factory.mktemp("long"), [], set()
    with pytest.MonkeyPatch.context() as patch, CheckpointManager(directory, keep=6) as manager:
        patch.setattr(store, "_MAX_REWRITTEN_ENTRIES", 0)
        for step, action in enumerate(["save", *actions]):
            if action == "save":
                manager.save(step, {}, {"loss": step})
                steps.append(step)
            elif action == "pin":
                manager.pin(steps[-1])
                pins.add(steps[-1])
            else:
                manager.close()
                with (directory / "catalog.json").open("ab") as catalog:
                    catalog.write(b'{"format_ver' * (action == "truncate"))
            manager.wait()
            rows = run_cli_json("checkpoints", "list", checkpoints=directory) if step == len(actions) else None
            assert CheckpointManager(directory).steps() == sorted({*steps[-6:], *pins})
    assert not rows["missing"] and all(row["metrics"] == {"loss": row["step"]} for row in rows["checkpoints"])


def test_save_to_large_catalog_appends_without_listing_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_MAX_REWRITTEN_ENTRIES", 5)
    with CheckpointManager(tmp_path, keep=0) as manager:
        for step in range(10):
            manager.save(step, {})
        manager.wait()
        previous_content = (tmp_path / "catalog.json").read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(os, "listdir", None)
            manager.save(10, {})
            manager.wait()
        assert (tmp_path / "catalog.json").read_bytes().startswith(previous_content) and len(manager.steps()) == 11


SCRIPT = """
import multiprocessing, os, sys, numpy, ensemble
manager = ensemble.CheckpointManager(sys.argv[1])
manager.save(1, {"w": numpy.ones(2_000_000)})
assert not {"tensorflow", "keras"} & set(sys.modules)
if sys.argv[2] == "SIGTERM":
    os.kill(os.getpid(), 15)
    assert False
worker = multiprocessing.get_context("fork").Process(target=int)
worker.start()
worker.join()
manager.save(2, {"w": numpy.ones(2_000_000)})
"""


@pytest.mark.parametrize(("exit_mode", "exit_code"), [("end", 0), ("SIGTERM", 128 + signal.SIGTERM)])
def test_unclosed_manager_finishes_saves_at_exit(s3, exit_mode, exit_code):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, s3.address, exit_mode], env=os.environ | ENVIRONMENT, timeout=60
    )
    assert result.returncode == exit_code
    restored = CheckpointManager(s3.address).restore()
    assert (restored.step, restored.tensors["w"].sum()) == (1 if exit_code else 2, 2_000_000)
