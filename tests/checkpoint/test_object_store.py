"""Retries, permissions and client configuration, against moto's S3 server."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import parse_qs

import fsspec
import numpy as np
import pytest

from ensemble import CheckpointManager, EnsembleError
from ensemble.checkpoint import object_store
from ensemble.checkpoint.object_store import Bucket, BucketError
from ensemble.checkpoint.remote_storage import RemoteStorage

INTERNAL_ERROR = ("500 Internal Server Error", "InternalError", "Try again")
ACCESS_DENIED = ("403 Forbidden", "AccessDenied", "Access Denied")


def drop_connection(environ):
    with suppress(OSError):
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return INTERNAL_ERROR  # the client never receives it


def wait_for_client_timeout(environ):
    with suppress(OSError):
        environ["werkzeug.socket"].settimeout(20)
        environ["werkzeug.socket"].recv(1)
    return drop_connection(environ)


FAULTS = {
    "500": lambda _: INTERNAL_ERROR,
    "503": lambda _: ("503 Service Unavailable", "SlowDown", "Reduce your request rate"),
    "409": lambda _: ("409 Conflict", "ConditionalRequestConflict", "A conflicting operation is in progress"),
    "server timeout": lambda _: ("400 Bad Request", "RequestTimeout", "The connection was idle"),
    "client timeout": wait_for_client_timeout,
    "disconnect": drop_connection,
}


@pytest.fixture
def clock(monkeypatch):
    """Skip all backoff delays. Those of object_store advance `clock.seconds`, which replaces its clock."""
    clock, sleep = SimpleNamespace(seconds=0.0), asyncio.sleep

    def advance(seconds):
        clock.seconds += seconds

    fake_time = SimpleNamespace(sleep=advance, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(object_store, "time", fake_time)
    monkeypatch.setattr(asyncio, "sleep", lambda delay, result=None: sleep(0, result))
    return clock


@pytest.fixture
def bucket(s3):
    bucket = Bucket.from_location(s3.address)
    bucket.check_exists()  # so that the server counts as reached
    return bucket


def save_prune_and_restore(url):
    with CheckpointManager(url, keep=1) as manager:
        for step in (1, 2):
            manager.save(step, {"w": np.full(3, step)})
            manager.wait()
    with CheckpointManager(url) as manager:
        assert manager.steps() == [2]
        assert manager.restore().tensors["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("hook", "fault"),
    [("before", fault) for fault in FAULTS if fault != "client timeout"]
    + [("after", fault) for fault in ("500", "client timeout", "disconnect")],
)
def test_manager_survives_fault_at_every_request(s3, bucket, clock, monkeypatch, hook, fault):
    """The first attempt of every request fails, which covers all request positions in one run."""
    awaiting_retry, failed_methods = set(), set()

    def fail_first_attempt(method, path, environ):
        request = (method, path, environ["QUERY_STRING"])
        awaiting_retry.symmetric_difference_update({request})
        failed_methods.add(method)
        return request in awaiting_retry and FAULTS[fault](environ)

    if fault == "client timeout":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 0.15}})
    setattr(s3, hook, fail_first_attempt)
    save_prune_and_restore(s3.address)
    setattr(s3, hook, lambda *_: None)
    assert failed_methods >= {"GET", "PUT", "DELETE"}
    assert [name for name in bucket.list_sizes() if name.startswith("step-")] == ["step-0000002.safetensors"]
    assert not RemoteStorage(bucket).has_writer()


@pytest.fixture
def multipart_path(tmp_path, monkeypatch):
    """A file of 12 parts."""
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 1000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)
    (path := tmp_path / "large").write_bytes(np.random.default_rng(0).bytes(12_000))
    return path


@pytest.mark.parametrize("query", ["uploads", "partNumber=3", "uploadId"])
def test_multipart_upload_survives_lost_response(s3, bucket, clock, multipart_path, query):
    failures, completions = [INTERNAL_ERROR], []

    def lose_response(method, path, environ):
        if method == "POST" and "uploadId" in environ["QUERY_STRING"]:
            completions.append(environ["QUERY_STRING"])
        is_match = query in environ["QUERY_STRING"] and (method == "PUT") == query.startswith("part")
        return is_match and failures and failures.pop()

    s3.after = lose_response
    s3.before = lambda _, __, environ: (
        environ["QUERY_STRING"] in completions and ("404 Not Found", "NoSuchUpload", "The upload is complete")
    )
    (bucket / "large").upload(multipart_path)
    assert not failures and (bucket / "large").read() == multipart_path.read_bytes()


def test_stalled_upload_does_not_block_small_writes(s3, bucket, multipart_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 60}})  # longer than the stall
    started_parts, upload_allowed = threading.Semaphore(0), threading.Event()

    def stall_part(method, path, environ):
        if "partNumber" in environ["QUERY_STRING"]:
            started_parts.release()
            upload_allowed.wait(30)

    s3.before = stall_part
    with ThreadPoolExecutor() as pool:
        upload = pool.submit((bucket / "large").upload, multipart_path)
        assert all(started_parts.acquire(timeout=30) for _ in range(10))
        (bucket / "heartbeat").write(b"1")
        completed_paths = s3.paths("PUT")
        upload_allowed.set()
        upload.result()
    assert "large" not in completed_paths


def test_retry_timeout_starts_at_first_failure(s3, bucket, clock, tmp_path):
    failures = [INTERNAL_ERROR] * 3  # botocore's attempts

    def fail_slowly(*_):
        clock.seconds += 2 * object_store.RETRY_TIMEOUT_SECONDS
        return failures and failures.pop()

    s3.before = fail_slowly
    (path := tmp_path / "file").write_bytes(b"content")
    (bucket / "file").upload(path)
    assert (bucket / "file").read() == b"content"


@pytest.mark.parametrize(("reached_protocols", "expected_seconds"), [({"s3"}, 60), (set(), 3)])
def test_retries_end_at_timeout(s3, bucket, clock, monkeypatch, reached_protocols, expected_seconds):
    monkeypatch.setattr(object_store, "_reached_protocols", reached_protocols)
    s3.before = lambda *_: INTERNAL_ERROR
    with pytest.raises(BucketError, match=f"Cannot list {s3.address}: Try again"):
        bucket.list_sizes()
    assert expected_seconds < clock.seconds <= expected_seconds + 2


def test_permanent_errors_are_not_retried(s3, bucket, clock):
    (bucket / "file").write(b"first")
    with pytest.raises(BucketError):
        (bucket / "file").write(b"second", mode="create")
    s3.before = lambda method, path, _: path == "file" and ACCESS_DENIED
    with pytest.raises(BucketError, match="Access Denied"):
        (bucket / "file").read()
    assert clock.seconds == 0


def test_before_attempt_cancels_retry(s3, bucket, clock):
    failures = [INTERNAL_ERROR]

    def check_lease():
        if not failures:
            raise EnsembleError("lease lost")

    s3.before = lambda *_: failures and failures.pop()
    with pytest.raises(EnsembleError, match="lease lost"):
        (replace(bucket, before_attempt=check_lease) / "file").write(b"stale")
    assert bucket.list_sizes() == {}


def test_manager_sends_no_request_outside_its_prefix(s3):
    denied_requests = []

    def deny_outside_prefix(method, path, environ):
        listed_prefix = parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
        if path.startswith("/") and not listed_prefix.startswith("runs/"):
            denied_requests.append((method, path, listed_prefix))
            return ACCESS_DENIED
        # Without permission to list the bucket, S3 does not reveal that a key is missing.
        return method in ("GET", "HEAD") and not listed_prefix and path not in s3.paths("PUT") and ACCESS_DENIED

    s3.before = deny_outside_prefix
    save_prune_and_restore(s3.address)
    assert denied_requests == []


@pytest.mark.parametrize("prefix", ["", "runs"])
def test_listings_are_relative_to_prefix(s3, prefix):
    root = Bucket("s3", s3.bucket)
    for name in ("a", "directory/b"):
        (root / prefix / name).write(b"12")
    if prefix:
        (root / "runs-2/c").write(b"")
    assert sorted((root / prefix).list_children()) == ["a", "directory"]
    assert (root / prefix).list_sizes() == {"a": 2, "directory/b": 2}


def test_user_client_config_is_kept(s3, bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"user_agent_extra": "my-trainer"}})
    user_agents = []
    s3.before = lambda _, __, environ: user_agents.append(environ["HTTP_USER_AGENT"])
    bucket.list_sizes()
    assert len(user_agents) == 1 and "my-trainer" in user_agents[0]
