"""The writer lock of a store in a bucket. It needs only create-if-absent and consistent listings.

A claim is the object lease/N, which names its holder and is emptied on release. Invariant: a process holds the lease
only while the highest claim is the object that it created. Only a conditional write puts a holder into a claim, so a
delayed or repeated request can end a lease but never gives it two holders. The holder checks this before each write.

The holder overwrites lease/0 as a heartbeat, which affects only how long others wait. They take over when nothing in
lease/ has changed for LEASE_TIMEOUT_SECONDS by their own clock, so clocks need not be synchronized.
"""

import json
import logging
import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace

from ensemble.checkpoint.local_storage import StoreInUseError
from ensemble.checkpoint.object_store import Bucket, BucketError
from ensemble.errors import EnsembleError, InputError

LEASE_DIRECTORY = "lease"
LEASE_RENEWAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 30.0
_HEARTBEAT = 0  # claims start at 1
_Listing = dict[int, tuple[int, str]]  # size and ETag by object number


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._holder, self._pid = bucket, uuid.uuid4().hex, os.getpid()
        self._generation, self._claim = 0, (0, "")
        self._renewal_lock, self._released = threading.RLock(), threading.Event()
        self.guarded_bucket = replace(bucket, before_attempt=self.check)  # for the holder's writes and deletions

    def acquire(self, wait: bool = True) -> None:
        before = self._list_objects()
        if _is_held(before) and not wait:
            raise StoreInUseError(str(self._bucket))
        before = self._wait_for_expiry(before) if _is_held(before) else before
        previous, content = max(before, default=0), self._encode_record()
        claim, write_error = self._get_object(previous + 1), None
        try:
            claim.write(content, mode="create")
        except BucketError as error:  # also after a retry of a write that succeeded, so the content decides
            write_error = error
        after, stored_content = self._list_objects(), claim.read()
        if stored_content != content:
            raise write_error if write_error and stored_content is None else StoreInUseError(str(self._bucket))
        # While the write was delayed, others may have claimed and deleted this number, or replaced the whole store.
        if max(after, default=0) != previous + 1 or (previous and after.get(previous) != before[previous]):
            claim.delete()
            raise StoreInUseError(str(self._bucket))
        self._generation, self._claim = previous + 1, after[previous + 1]
        self._check_writes_are_conditional(claim, content)
        for generation in after.keys() - {_HEARTBEAT, self._generation}:
            self._get_object(generation).delete()
        threading.Thread(target=self._renew_periodically, daemon=True).start()

    def check(self) -> None:
        """Raise if another process has taken over."""
        if max(self._list_objects().items(), default=None) != (self._generation, self._claim):
            raise EnsembleError(f"Another process took over {self._bucket} after this process's lease expired.")

    def release(self, delete: bool = False) -> None:
        """With `delete`, leave no object in lease/."""
        if os.getpid() != self._pid or self._released.is_set():  # a forked child does not hold its parent's lease
            return
        self._released.set()
        directory = self.guarded_bucket / LEASE_DIRECTORY
        with self._renewal_lock, suppress(EnsembleError):  # the lease then expires
            if delete:
                (directory / str(_HEARTBEAT)).delete()
                (directory / str(self._generation)).delete()
            else:
                (directory / str(self._generation)).write(b"")

    def is_probably_held(self) -> bool:
        """Estimate without waiting, from the holder's timestamps, whether the lease is held."""
        if not _is_held(objects := self._list_objects()):
            return False
        records = (json.loads(self._get_object(number).read() or "{}") for number in (_HEARTBEAT, max(objects)))
        return any(time.time() - record.get("time", 0) < LEASE_TIMEOUT_SECONDS for record in records)

    def _wait_for_expiry(self, objects: _Listing) -> _Listing:
        message = f"Waiting up to {LEASE_TIMEOUT_SECONDS:.0f} s for the existing lease on {self._bucket} to expire."
        logging.getLogger("ensemble").warning(message)
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(LEASE_RENEWAL_SECONDS / 5)
            if not _is_held(latest := self._list_objects()):
                return latest
            if latest != objects:
                raise StoreInUseError(str(self._bucket))
        return objects

    def _check_writes_are_conditional(self, claim: Bucket, content: bytes) -> None:
        try:
            claim.write(content, mode="create")
        except BucketError as error:
            if error.is_transient:
                raise
            return
        claim.delete()
        raise InputError(
            f"The server of {self._bucket} ignores conditional writes (If-None-Match), so it cannot prevent "
            "concurrent writers. Upgrade it, or use another server."
        )

    def _renew_periodically(self) -> None:
        heartbeat, version_id = self.guarded_bucket / LEASE_DIRECTORY / str(_HEARTBEAT), None
        while not self._released.wait(LEASE_RENEWAL_SECONDS):
            with self._renewal_lock, suppress(EnsembleError):  # the writer's own `check` reports a lost lease
                if not self._released.is_set():
                    previous_id, version_id = version_id, heartbeat.write(self._encode_record())
                    if previous_id and previous_id != version_id:  # a versioned bucket would keep every heartbeat
                        self._get_object(_HEARTBEAT).delete(previous_id)

    def _list_objects(self) -> _Listing:
        objects = (self._bucket / LEASE_DIRECTORY).list_objects()
        return {int(name): details for name, details in objects.items() if name.isdecimal()}

    def _get_object(self, number: int) -> Bucket:
        return self._bucket / LEASE_DIRECTORY / str(number)

    def _encode_record(self) -> bytes:
        return json.dumps({"holder": self._holder, "time": time.time()}).encode()


def _is_held(objects: _Listing) -> bool:
    generation = max(objects, default=_HEARTBEAT)
    return generation != _HEARTBEAT and objects[generation][0] > 0
