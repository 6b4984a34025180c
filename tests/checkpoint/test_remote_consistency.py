"""A bucket gives the same results as a disk when its objects change outside of a manager."""

import numpy as np
import pytest

from ensemble import CheckpointManager, EnsembleError
from ensemble.checkpoint import lease
from ensemble.checkpoint.object_store import Bucket


def save_step(location, step, value):
    with CheckpointManager(location) as manager:
        manager.restore()
        manager.save(step, {"w": np.full(3, value)})
    return manager


def test_open_managers_read_step_that_was_saved_again(s3):
    managers = [save_step(s3.address, 1, 10), CheckpointManager(s3.address)]
    assert [manager.restore().tensors["w"][0] for manager in managers] == [10, 10]
    save_step(s3.address, 1, 20)
    assert [manager.restore().tensors["w"][0] for manager in managers] == [20, 20]
    s3.requests.clear()
    managers[1].restore()
    assert "step-0000001.safetensors" not in s3.paths("GET")


def test_copied_checkpoints_are_adopted_and_other_files_are_ignored(s3, tmp_path):
    bucket = Bucket.from_location(s3.address)
    save_step(s3.address, 5, 5)
    for step in (2, 7):
        save_step(tmp_path, step, step)
        (bucket / f"step-000000{step}.safetensors").upload(tmp_path / f"step-000000{step}.safetensors")
    (bucket / "step-0000009.safetensors").write(b"another program's file")
    assert CheckpointManager(s3.address).steps() == [2, 5, 7]
    manager = save_step(s3.address, 8, 8)
    assert [manager.restore(step).tensors["w"][0] for step in manager.steps()] == [2, 5, 7, 8]
    assert (bucket / "step-0000009.safetensors").read() == b"another program's file"


def test_restore_and_next_writer_agree_on_checkpoint_that_dead_writer_did_not_list(s3, monkeypatch):
    writer = save_step(s3.address, 1, 1)
    writer.claim()
    writer.wait()
    s3.before = lambda method, *_: (
        method == "PUT" and "step-0000002.safetensors" in s3.paths("PUT") and ("403 Forbidden", "AccessDenied", "")
    )
    with pytest.raises(EnsembleError), writer:
        writer.save(2, {"w": np.full(3, 2)})
    s3.before = lambda *_: None
    assert CheckpointManager(s3.address).restore().step == 2  # before the lease has expired
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    assert save_step(s3.address, 3, 3).steps() == [1, 2, 3]
