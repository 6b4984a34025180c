"""The lease of a bucket under delayed requests, lost responses and takeovers, against moto's S3 server."""

import json
import time

import pytest
from support import wait_until

from ensemble import EnsembleError
from ensemble.checkpoint import lease
from ensemble.checkpoint.lease import Lease
from ensemble.checkpoint.local_storage import StoreInUseError
from ensemble.checkpoint.object_store import Bucket
from ensemble.checkpoint.remote_storage import RemoteStorage


@pytest.fixture
def bucket(s3, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(lease, "LEASE_RENEWAL_SECONDS", 1000)
    return Bucket.from_location(s3.address)


def acquire_lease(bucket, wait=True):
    holder = Lease(bucket)
    holder.acquire(wait)
    return holder


def run_before_request(s3, method, prefix, action):
    """Delay the next matching request until `action(path, environ)` has returned."""
    actions = [action]

    def intercept(request_method, path, environ):
        if request_method == method and path.startswith(prefix) and actions:
            actions.pop()(path, environ)

    s3.before = intercept


def delete_store(bucket):
    return RemoteStorage(bucket).delete(list, None)


@pytest.mark.parametrize("is_store_replaced", [False, True])
def test_delayed_claim_does_not_win_against_later_holder(s3, bucket, is_store_replaced):
    holders = []

    def change_holder(*_):
        acquire_lease(bucket).release()
        if is_store_replaced:
            delete_store(bucket)
        holders.append(acquire_lease(bucket))

    acquire_lease(bucket).release()
    run_before_request(s3, "PUT", "lease/", change_holder)
    with pytest.raises(StoreInUseError):
        acquire_lease(bucket)
    holders[0].check()


def test_claim_whose_response_was_lost_is_recognized(s3, bucket):
    run_before_request(
        s3, "PUT", "lease/", lambda path, request: (bucket / path).write(request["wsgi.input"].getvalue())
    )
    acquire_lease(bucket).check()


def test_expired_holder_does_not_own_claim_with_same_number_in_new_store(bucket):
    expired_holder = acquire_lease(bucket)
    delete_store(bucket)
    holder = acquire_lease(bucket)
    with pytest.raises(EnsembleError, match="took over"):
        expired_holder.check()
    expired_holder.release()
    holder.check()


def test_delete_stops_when_it_loses_lease(s3, bucket):
    for name in "abc":
        (bucket / name).write(b"data")
    run_before_request(s3, "DELETE", "a", lambda *_: acquire_lease(bucket))
    with pytest.raises(EnsembleError, match="took over"):
        delete_store(bucket)
    assert (bucket / "b").read() == (bucket / "c").read() == b"data"


def test_retry_of_write_checks_lease_again(s3, bucket):
    expired_holder = acquire_lease(bucket)
    failure = ("500 Internal Server Error", "InternalError", "")
    s3.before = lambda method, path, _: path == "catalog.json" and acquire_lease(bucket) and failure
    with pytest.raises(EnsembleError, match="took over"):
        (expired_holder.guarded_bucket / "catalog.json").write(b"{}")


def test_renewals_do_not_accumulate_in_versioned_bucket(s3, bucket, monkeypatch):
    import boto3

    client = boto3.client("s3")
    client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    monkeypatch.setattr(lease, "LEASE_RENEWAL_SECONDS", 0.01)
    holder = acquire_lease(bucket)
    wait_until(lambda: len(s3.paths("PUT")) > 10)
    holder.release()
    listing = client.list_object_versions(Bucket=s3.bucket)
    assert len(listing["Versions"]) == 3 and "DeleteMarkers" not in listing  # claim, release and last heartbeat


@pytest.mark.parametrize("is_released", [False, True])
def test_lease_objects_of_earlier_formats_are_honored(bucket, monkeypatch, is_released):
    record = json.dumps({"holder": "earlier", "time": time.time()}).encode()
    (bucket / "lease/9").write(record)  # left by a kill during a renewal
    (bucket / "lease/10").write(b"" if is_released else record)
    with monkeypatch.context() as patch:
        patch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1000)
        assert Lease(bucket).is_probably_held() != is_released
    acquire_lease(bucket, wait=not is_released).check()
    assert list(bucket.list_sizes()) == ["lease/11"]
