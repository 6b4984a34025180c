"""gs:// and az:// against emulators on loopback. Each is skipped unless its port is set. With gcsfs and adlfs:

fake-gcs-server -scheme http -host 127.0.0.1 -port 4443 -backend memory -external-url http://127.0.0.1:4443 &
AZURITE_ACCOUNTS=test:a2V5 azurite-blob --blobPort 10000 --inMemoryPersistence --disableTelemetry \\
    --skipApiVersionCheck &
FAKE_GCS_PORT=4443 AZURITE_PORT=10000 pytest -n0 tests/checkpoint/test_emulators.py
"""

import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

import ensemble
from ensemble import CheckpointManager, EnsembleError, InputError
from ensemble.checkpoint.object_store import Bucket, BucketError


def configure_client(monkeypatch, protocol, port):
    endpoint = f"http://127.0.0.1:{port}"
    # With explicit credentials and no telemetry, neither client contacts a cloud metadata server.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    connection_string = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey=a2V5;BlobEndpoint={endpoint}/test"
    options = {
        "gs": {"token": "anon", "endpoint_url": endpoint, "project": "test"},
        "az": {"connection_string": connection_string},
    }[protocol]
    for alias in {"gs": ["gs", "gcs"], "az": ["az", "abfs"]}[protocol]:
        monkeypatch.setitem(fsspec.config.conf, alias, options)


@pytest.fixture(params=[("gs", "FAKE_GCS_PORT"), ("az", "AZURITE_PORT")], ids=["gs", "az"])
def bucket(request, monkeypatch):
    protocol, port_variable = request.param
    if port_variable not in os.environ:
        pytest.skip(f"{port_variable} is not set")
    configure_client(monkeypatch, protocol, int(os.environ[port_variable]))
    fsspec.filesystem(protocol).mkdir(name := f"bucket-{uuid.uuid4().hex}")
    return Bucket(protocol, f"{name}/team/runs")


def save_steps(manager, *steps, size=3):
    for step in steps:
        manager.save(step, {"w": np.full(size, step)})


@pytest.mark.parametrize("size", [3, 8_000_000])  # 64 MB is uploaded in several parts
def test_manager_saves_prunes_and_restores(bucket, size):
    with CheckpointManager(str(bucket), keep=1) as manager:
        assert manager.steps() == []
        save_steps(manager, 1, 2, size=size)
    assert np.array_equal(CheckpointManager(str(bucket)).restore().tensors["w"], np.full(size, 2))
    assert [name for name in bucket.list_sizes() if name.startswith("step-")] == ["step-0000002.safetensors"]


def test_concurrent_writer_is_rejected(bucket):
    with CheckpointManager(str(bucket)) as first:
        save_steps(first, 1)
        with pytest.raises(EnsembleError, match="in use"):
            save_steps(CheckpointManager(str(bucket)), 2)


def test_corrupt_object_is_quarantined(bucket):
    with CheckpointManager(str(bucket)) as manager:
        save_steps(manager, 1, 2)
    (bucket / "step-0000002.safetensors").write(b"garbage")
    with CheckpointManager(str(bucket)) as manager, pytest.warns(match="step-0000002"):
        assert manager.restore().step == 1
        save_steps(manager, 2)
    assert (bucket / "set-aside/step-0000002.1.damaged").read() == b"garbage"


def test_object_operations(bucket):
    Bucket(bucket.protocol, f"{bucket.prefix}-2/sibling").write(b"")
    assert bucket.list_children() == [] and bucket.list_sizes() == {} and (bucket / "a").read() is None
    (bucket / "a").write(b"123", mode="create")
    (bucket / "directory/empty").write(b"")
    with pytest.raises(BucketError) as error_info:
        (bucket / "a").write(b"456", mode="create")
    assert not error_info.value.is_transient
    assert [(bucket / "a").read(count) for count in (None, 2, 8)] == [b"123", b"12", b"123"]
    assert (bucket / "directory/empty").read() == b""
    assert sorted(bucket.list_children()) == ["a", "directory"]
    assert Bucket(bucket.protocol, bucket.prefix.partition("/")[0]).list_children() == ["team"]
    assert bucket.list_sizes() == {"a": 3, "directory/empty": 0}
    assert (bucket / "a").list_children() == [] and (bucket / "a").list_sizes() == {}
    previous = bucket.list_objects()["a"]
    (bucket / "a").write(b"456")
    assert bucket.list_objects()["a"] != previous
    for _ in range(2):
        (bucket / "a").delete()
    assert bucket.list_children() == ["directory"]


def test_missing_bucket_is_reported(bucket):
    with pytest.raises(InputError, match="no bucket"):
        CheckpointManager(f"{bucket.protocol}://no-such-bucket/runs")


def test_denied_request_is_not_retried(bucket, monkeypatch):
    class DenyingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_POST = do_PUT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), DenyingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        configure_client(monkeypatch, bucket.protocol, server.server_port)
        try:
            for request in (bucket.list_sizes, bucket.list_children, bucket.read, lambda: bucket.write(b"")):
                with pytest.raises(BucketError) as error_info:
                    request()
                assert not error_info.value.is_transient
        finally:
            server.shutdown()


def test_run_is_trained_and_loaded(bucket, digits_path, working_directory):
    ensemble.train(data=digits_path, members=1, steps=4, save_every=2, checkpoints=str(bucket), run="job", quiet=True)
    assert ensemble.load(checkpoints=str(bucket)).evaluate(report=False).probabilities.shape == (1, 130, 10)
