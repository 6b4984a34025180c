"""CheckpointManager against moto's S3 server. The bucket tests of the commands are in tests/runs/."""

import itertools
import sys
import threading
import traceback

import numpy as np
import pytest
from bucket_server import KEY, SECRET
from support import wait_until

from ensemble import CheckpointManager, EnsembleError, InputError
from ensemble.checkpoint import lease, remote_storage
from ensemble.checkpoint.manager_store import find_manager_store
from ensemble.checkpoint.object_store import Bucket

ACCESS_DENIED = ("403 Forbidden", "AccessDenied", f"No entry for {KEY} with {SECRET}")


def save_steps(manager, *steps):
    for step in steps:
        manager.save(step, {"w": np.full(3, step)})


def list_bucket_steps(s3):
    return sorted(int(name[5:12]) for name in Bucket.from_location(s3.address).list_sizes() if name.startswith("step-"))


def test_new_manager_resumes_from_bucket_and_lists_without_downloading(s3):
    with CheckpointManager(s3.address, keep=2) as manager:
        save_steps(manager, 1, 2, 3)
    with CheckpointManager(s3.address) as manager:
        assert manager.steps() == list_bucket_steps(s3) == [2, 3]
        assert not any("step-" in path for path in s3.paths("GET"))
        assert manager.restore().tensors["w"].tolist() == [3, 3, 3]
        save_steps(manager, 4)
    assert list_bucket_steps(s3) == [3, 4]


def test_corrupt_object_is_reported_by_url_and_quarantined(s3):
    with CheckpointManager(s3.address) as manager:
        save_steps(manager, 1, 2)
    (Bucket.from_location(s3.address) / "step-0000002.safetensors").write(b"garbage")
    with CheckpointManager(s3.address) as manager, pytest.warns(match=f"{s3.address}/step-0000002"):
        assert manager.restore().step == 1
        save_steps(manager, 2)
    assert (Bucket.from_location(s3.address) / "set-aside/step-0000002.1.damaged").read() == b"garbage"
    assert CheckpointManager(s3.address).restore(2).step == 2


def test_failure_at_any_write_is_redacted_and_leaves_store_valid(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    with CheckpointManager(s3.address, keep=1) as manager:
        save_steps(manager, 1)
    for write_limit in itertools.count():
        step, writes = manager.steps()[-1] + 1, itertools.count()
        s3.before = lambda method, *_, limit=write_limit, writes=writes: (
            method[0] in "PD" and next(writes) >= limit and ACCESS_DENIED
        )
        try:
            with CheckpointManager(s3.address) as manager:
                save_steps(manager, step)
        except EnsembleError as error:
            assert "No entry for *** with ***" in str(error)
            assert not any(secret in "".join(traceback.format_exception(error)) for secret in (KEY, SECRET))
        else:
            break
        s3.before = lambda *_: None
        # A set, because the older checkpoint may not be pruned yet.
        assert {error_message for _, error_message in find_manager_store(s3.address).verify()} == {None}
    assert write_limit > 5 and list_bucket_steps(s3) == [step]


def test_upload_backlog_blocks_saving(s3, monkeypatch):
    monkeypatch.setattr(remote_storage, "MAX_UPLOAD_LAG_SECONDS", 1e-9)
    upload_started, upload_allowed = threading.Event(), threading.Event()
    s3.before = lambda method, path, _: "step-" in path and (upload_started.set() or not upload_allowed.wait(30))
    with CheckpointManager(s3.address) as manager:
        save_steps(manager, 1)
        upload_started.wait(30)
        save_thread = threading.Thread(target=save_steps, args=(manager, 2, 3, 4, 5))
        save_thread.start()
        save_thread.join(0.3)
        assert save_thread.is_alive() and CheckpointManager(s3.address).steps() == []
        upload_allowed.set()
        save_thread.join()
    assert list_bucket_steps(s3) == [1, 2, 3, 4, 5]


def test_deletion_of_pruned_checkpoint_is_delayed(s3):
    with CheckpointManager(s3.address, keep=1) as manager:
        for step in (1, 2):
            save_steps(manager, step)
            manager.wait()
        assert (CheckpointManager(s3.address).steps(), list_bucket_steps(s3)) == ([2], [1, 2])


def test_concurrent_writer_is_rejected(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_RENEWAL_SECONDS", 0.1)
    with CheckpointManager(s3.address) as first:
        save_steps(first, 1)
        with pytest.raises(EnsembleError, match="in use"):
            save_steps(CheckpointManager(s3.address), 2)
        save_steps(first, 2)
    assert list_bucket_steps(s3) == [1, 2]


def test_writer_serves_pin_requests(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_RENEWAL_SECONDS", 0.1)
    with CheckpointManager(s3.address, keep=1) as writer:
        save_steps(writer, 1)
        writer.wait()
        CheckpointManager(s3.address).pin(1)
        save_steps(writer, 2)
    assert list_bucket_steps(s3) == [1, 2]


def test_writer_with_expired_lease_cannot_commit(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    expired_writer = CheckpointManager(s3.address, keep=1)
    save_steps(expired_writer, 1)
    expired_writer.wait()
    with CheckpointManager(s3.address) as manager:
        save_steps(manager, 2)
    with pytest.raises(EnsembleError, match="took over"), expired_writer:
        save_steps(expired_writer, 3)
    assert manager.steps() == list_bucket_steps(s3) == [2]


def test_exactly_one_contender_acquires_lease(s3):
    winners = []

    def try_acquire(candidate):
        try:
            candidate.acquire(wait=False)
            winners.append(candidate)
        except EnsembleError as error:
            assert "in use" in str(error)

    threads = [
        threading.Thread(target=try_acquire, args=[lease.Lease(Bucket.from_location(s3.address))]) for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
    (winner,) = winners
    winner.release()
    assert not winner.is_probably_held()


def test_server_without_conditional_writes_is_rejected(s3):
    s3.before = lambda method, path, environ: environ.pop("HTTP_IF_NONE_MATCH", None) and None
    with pytest.raises(InputError, match="ignores conditional writes"):
        save_steps(CheckpointManager(s3.address), 1)
    assert Bucket.from_location(s3.address).list_sizes() == {}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1/runs", "begins with ftp:"),
        ("memory://runs", "begins with memory:"),
        ("simplecache::s3://bucket", "begins with simplecache:"),
        (f"s3://{KEY}:a/{SECRET}@bucket/runs", "environment"),
        (f"s3://bucket/runs?secret={SECRET}", "environment"),
        ("s3://", "bucket/prefix"),
        ("s3://no-such-bucket/runs", "no bucket s3://no-such-bucket"),
    ],
)
def test_invalid_url_is_rejected_without_leaking_credentials(s3, working_directory, url, message):
    with pytest.raises(InputError, match=message) as error_info:
        CheckpointManager(url)
    assert SECRET not in str(error_info.value) and not list(working_directory.iterdir())


def test_missing_dependency_error_names_package(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(InputError, match="pip install s3fs"):
        CheckpointManager(s3.address)
