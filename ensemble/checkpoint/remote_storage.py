"""A store in a bucket. Each process has a private working copy, and the bucket is the source of truth."""

import atexit
import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache
from itertools import compress
from math import inf
from pathlib import Path

from filelock import FileLock

from ensemble.checkpoint import lease
from ensemble.checkpoint.catalog import CATALOG_FILE
from ensemble.checkpoint.files import PARTIAL_SUFFIX, wrap_write_errors, write_atomically
from ensemble.checkpoint.lease import LEASE_DIRECTORY, Lease
from ensemble.checkpoint.local_storage import LocalStorage, StoreInUseError
from ensemble.checkpoint.object_store import Bucket
from ensemble.errors import EnsembleError
from ensemble.system import get_cache_directory

MAX_UPLOAD_LAG_SECONDS = 30.0  # beyond this, saving blocks
DELETION_DELAY_SECONDS = 30.0  # between a checkpoint's removal from the catalog and its deletion
UNFINISHED_MARKER = f".unfinished{PARTIAL_SUFFIX}"  # exists while a store is being created or deleted
_REQUEST_DIRECTORY = "requests"  # pin requests to the lease holder, which alone may edit the catalog


class Uploader:
    """Sync a working copy to its bucket in the background, in an order that is safe to interrupt at any point.

    A round uploads JSON files, checkpoints in write order and then the catalog, and deletes last. Files pruned
    meanwhile are not sent.
    """

    def __init__(self, directory: Path, bucket: Bucket) -> None:
        self._directory, self._bucket = directory, bucket
        self._condition, self._pid = threading.Condition(), os.getpid()
        self._queued: dict[str, float] = {}  # write time by file name
        self._sending: dict[str, float] = {}
        self._removed: dict[str, float] = {}
        self._sent: set[str] = set()
        self._closing = self._stopped = False
        self._notified_threads: set[int] = set()  # the threads in which the failure has been raised
        self._failure: EnsembleError | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def enqueue(self, name: str) -> None:
        with self._condition:
            self._removed.pop(name, None)
            self._queued.setdefault(name, time.monotonic())
            self._condition.notify_all()

    def remove(self, name: str, is_in_bucket: bool) -> None:
        with self._condition:
            self._queued.pop(name, None)
            if name not in self._sending:
                (self._directory / name).unlink(missing_ok=True)
            if is_in_bucket or name in self._sent or name in self._sending:
                self._removed[name] = time.monotonic()

    def wait_for_backlog(self) -> None:
        self._wait_until(lambda: time.monotonic() - min(self._sending.values(), default=inf) < MAX_UPLOAD_LAG_SECONDS)

    def flush(self) -> None:
        self._wait_until(lambda: not self._queued and not self._sending)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no upload thread to wait for
            return
        with self._condition:
            self._closing = True
            self._condition.notify_all()
        if threading.get_ident() not in self._notified_threads:  # raising again would mask the caller's fuller error
            self._wait_until(lambda: self._stopped)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._failure or is_done())
        if self._failure:
            self._notified_threads.add(threading.get_ident())
            raise self._failure

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._sync_once()
        except (EnsembleError, OSError) as error:
            with self._condition:
                self._failure = EnsembleError(f"{error} The bucket is valid as of the last completed upload.")
                self._condition.notify_all()

    def _sync_once(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._queued or self._closing, timeout=DELETION_DELAY_SECONDS)
            self._sending, self._queued, is_last = self._queued, {}, self._closing
            # Read the catalog now, while every file that it lists is uploaded or in this round, and none has expired.
            catalog = (self._directory / CATALOG_FILE).read_bytes() if CATALOG_FILE in self._sending else None
            cutoff = time.monotonic() - DELETION_DELAY_SECONDS
            expired_names = [name for name, removed_at in self._removed.items() if is_last or removed_at < cutoff]
        for name in sorted(self._sending, key=lambda name: not name.endswith(".json")):
            if name != CATALOG_FILE:
                (self._bucket / name).upload(self._directory / name)
        if catalog is not None:
            (self._bucket / CATALOG_FILE).write(catalog)
        _delete_objects(self._bucket, expired_names)
        with self._condition:
            for name in self._sending.keys() & self._removed.keys():
                (self._directory / name).unlink(missing_ok=True)
            self._sent = (self._sent | self._sending.keys()).difference(expired_names)
            for name in expired_names:
                self._removed.pop(name, None)
            self._sending, self._stopped = {}, is_last
            self._condition.notify_all()


class RemoteStorage(LocalStorage):
    def __init__(self, bucket: Bucket) -> None:
        directory = _get_process_directory(os.getpid()) / uuid.uuid4().hex
        super().__init__(directory / bucket.prefix.rpartition("/")[2])
        with wrap_write_errors(self.path):
            self.path.mkdir(parents=True)
        weakref.finalize(self, _remove_working_copy, directory, os.getpid()).atexit = False
        self.bucket = self._guarded_bucket = bucket
        self._sizes: dict[str, int] = {}  # of all objects in the bucket or queued for upload
        self._listed: set[str] = set()
        self._etags: dict[str, str] = {}  # as of the last listing, or empty if this process has written the file since
        self._uploader: Uploader | None = None
        self._is_fresh = False

    def get_location(self, name: str = "") -> str:
        return str(self.bucket / name)

    def list_names(self, subdirectory: str = "") -> list[str]:
        with self.lock():
            prefix = f"{subdirectory.rstrip('/')}/" if subdirectory else ""
            return list({name[len(prefix) :].partition("/")[0] for name in self._sizes if name.startswith(prefix)})

    def list_top_level(self) -> list[str]:
        return self.bucket.list_children()

    def get_modification_time(self, name: str) -> float:
        return time.time()  # the listing records only sizes

    def get_size(self, name: str) -> int:
        return self._sizes[name]

    def exists(self, name: str) -> bool:
        return name in self._sizes

    def read_prefix(self, name: str, byte_count: int) -> bytes:
        if super().exists(name):
            return super().read_prefix(name, byte_count)
        return (self._sizes[name] and (self.bucket / name).read(byte_count)) or b""  # an empty object has no range

    def fetch(self, name: str) -> Path:
        path = self.path / name
        if not path.exists():
            partial_path = self.path.parent / uuid.uuid4().hex
            with wrap_write_errors(path), suppress(FileNotFoundError):
                path.parent.mkdir(exist_ok=True)
                (self.bucket / name).download(partial_path)
                partial_path.replace(path)
        return path

    def evict(self, name: str) -> None:
        if not self._uploader:
            (self.path / name).unlink(missing_ok=True)

    def notify_written(self, name: str) -> None:
        self._sizes[name], self._etags[name] = super().get_size(name), ""
        self._active_uploader.enqueue(name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            del self._sizes[name]
            self._active_uploader.remove(name, name in self._listed)

    def move(self, name: str, target: str) -> None:
        self.flush()
        (self._guarded_bucket / name).copy_to(self._guarded_bucket / target)
        (self._guarded_bucket / name).delete()
        self._sizes[target] = self._sizes.pop(name)
        (self.path / name).unlink(missing_ok=True)

    def wait_for_backlog(self) -> None:
        if self._uploader:
            self._uploader.wait_for_backlog()

    def flush(self) -> None:
        if self._uploader:
            self._uploader.flush()

    @property
    def _active_uploader(self) -> Uploader:
        assert self._uploader, "only the holder of the lease writes"
        return self._uploader

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Give a reader one listing for the block. It cannot block the writer, which delays deletions instead."""
        with super().lock():
            if self._is_fresh or self._uploader:
                yield
                return
            self._refresh_listing()
            self._is_fresh = True
            try:
                yield
            finally:
                self._is_fresh = False

    def _refresh_listing(self) -> None:
        catalog = (self.bucket / CATALOG_FILE).read()  # first, so that the listing includes all of its checkpoints
        objects = self.bucket.list_objects()
        self._sizes = {name: size for name, (size, _) in objects.items()}
        previous_etags, self._etags = self._etags, {name: etag for name, (_, etag) in objects.items()}
        for name, etag in previous_etags.items():
            if name.endswith(".json") or etag != self._etags.get(name):
                (self.path / name).unlink(missing_ok=True)
        if catalog is not None:
            write_atomically(self.path / CATALOG_FILE, catalog)
        self._listed = set(self._sizes)

    @contextmanager
    def lock_for_edit(self) -> Iterator[None]:
        with nullcontext() if self._uploader else self.acquire_writer_lock(), self.lock():
            yield

    @contextmanager
    def acquire_writer_lock(self) -> Iterator[None]:
        with self._acquire_lease():
            with super().lock():
                self._refresh_listing()
            self._uploader = Uploader(self.path, self._guarded_bucket)
            try:
                with closing(self._uploader):
                    yield
            finally:
                self._uploader = None

    def has_writer(self) -> bool:
        return Lease(self.bucket).is_probably_held()

    def has_delayed_deletions(self) -> bool:
        return not self._uploader and self.has_writer()

    def is_editable(self) -> bool:
        return not self.has_writer()

    def check_not_in_use(self) -> None:
        """Only acquiring the lease distinguishes a live writer from a dead one."""

    @contextmanager
    def serve_requests(self, handlers: Mapping[str, Callable[[str], object]]) -> Iterator[None]:
        def poll() -> None:
            while not stopped.wait(lease.LEASE_RENEWAL_SECONDS):
                with suppress(EnsembleError):  # the uploader reports a failing bucket
                    for name in (self.bucket / _REQUEST_DIRECTORY).list_sizes():
                        action, _, step = name.partition("-")
                        with suppress(EnsembleError, KeyError):
                            handlers[action](step)
                        self.flush()
                        (self.bucket / _REQUEST_DIRECTORY / name).delete()

        stopped, thread = threading.Event(), threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def send_request(self, action: str, step: int) -> None:
        """Wait until the writer has handled the request or it times out. The catalog shows the result."""
        request = self.bucket / _REQUEST_DIRECTORY / f"{action}-{step}"
        request.write(b"")
        try:
            deadline = time.monotonic() + 2 * lease.LEASE_TIMEOUT_SECONDS
            while request.read() is not None and time.monotonic() < deadline:
                time.sleep(lease.LEASE_RENEWAL_SECONDS / 5)
        finally:
            request.delete()

    def remove_partial_files(self, subdirectories: Iterable[str]) -> None:
        if self._sizes.pop(UNFINISHED_MARKER, None) is not None:
            (self._guarded_bucket / UNFINISHED_MARKER).delete()

    def delete(self, select: Callable[[Iterable[str]], list[str]], subdirectory_pattern: re.Pattern[str]) -> bool:
        with self._acquire_lease() as held_lease:
            names = self._list_data_objects()
            if len(select(names)) == len(names):
                self._clear_objects(names)
                names = [UNFINISHED_MARKER]
            _delete_objects(self._guarded_bucket, select(names))
            held_lease.release(delete=True)
        return bool(self.bucket.list_sizes())

    def check_bucket_exists(self) -> None:
        self.bucket.check_exists()

    def prepare_root(self) -> None:
        self.bucket.check_exists()

    def list_stores(self, marker: str, fallback_marker: str) -> set[str]:
        def is_store(name: str) -> bool:
            entries = (self.bucket / name).list_children()
            return marker in entries or (fallback_marker in entries and UNFINISHED_MARKER not in entries)

        if not (names := self.bucket.list_children()):
            self.bucket.check_exists()
        with ThreadPoolExecutor(16) as pool:
            return set(compress(names, pool.map(is_store, names)))

    def is_name_available(self, name: str, marker: str) -> bool:
        return _is_available(self.bucket / name, marker)

    def create_store(
        self, names: Iterator[str], build: Callable[[Path], None], marker: str, wait: bool
    ) -> LocalStorage:
        staging = RemoteStorage(self.bucket)  # for its working directory
        build(staging.path)
        while True:
            storage = RemoteStorage(self.bucket / next(names))
            with nullcontext() if wait else suppress(StoreInUseError):
                storage._upload_new_store(staging.path, marker, wait)
                return storage

    def _upload_new_store(self, source: Path, marker: str, wait: bool) -> None:
        """Upload a new store from `source`. It exists once it has the file `marker`, which is uploaded last."""
        with self._acquire_lease(wait):
            if not _is_available(self.bucket, marker):
                raise StoreInUseError(self.get_location())
            self._clear_objects(self._list_data_objects())
            files = [path for path in source.rglob("*") if path.is_file() and path.suffix != ".lock"]
            for path in sorted(files, key=lambda path: path == source / marker):
                (self._guarded_bucket / path.relative_to(source).as_posix()).upload(path)
            (self._guarded_bucket / UNFINISHED_MARKER).delete()
        self.path.rmdir()
        source.rename(self.path)

    def _list_data_objects(self) -> list[str]:
        return [name for name in self.bucket.list_sizes() if not name.startswith(f"{LEASE_DIRECTORY}/")]

    def _clear_objects(self, names: list[str]) -> None:
        """Write UNFINISHED_MARKER, then delete the other objects of `names`."""
        (self._guarded_bucket / UNFINISHED_MARKER).write(b"")
        names = sorted(names, key=lambda name: (name == CATALOG_FILE, not name.endswith(".json")))
        _delete_objects(self._guarded_bucket, (name for name in names if name != UNFINISHED_MARKER))

    @contextmanager
    def _acquire_lease(self, wait: bool = True) -> Iterator[Lease]:
        held_lease = Lease(self.bucket)
        held_lease.acquire(wait)
        self._guarded_bucket = held_lease.guarded_bucket
        try:
            yield held_lease
        finally:
            held_lease.release()


def _delete_objects(bucket: Bucket, names: Iterable[str]) -> None:
    for name in names:
        (bucket / name).delete()


def _is_available(bucket: Bucket, marker: str) -> bool:
    """Return whether the prefix is empty or contains only a store whose creation or deletion was interrupted."""
    names = set(bucket.list_children()) - {LEASE_DIRECTORY}
    return not names or (UNFINISHED_MARKER in names and marker not in names)


def open_storage(location: str | os.PathLike[str]) -> LocalStorage:
    bucket = Bucket.from_location(location)
    return RemoteStorage(bucket) if bucket else LocalStorage(Path(location))


def _remove_working_copy(directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not a forked child
        shutil.rmtree(directory, ignore_errors=True)


@cache
def _get_process_directory(pid: int) -> Path:
    """Create the directory for the working copies of process `pid`, and remove those of dead processes."""
    root = get_cache_directory() / "buckets"
    directory = root / uuid.uuid4().hex
    with wrap_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory.with_suffix(".lock"), thread_local=False)
        lock.acquire()
        for sibling in root.iterdir():
            if sibling.is_dir():
                with suppress(OSError), FileLock(sibling.with_suffix(".lock"), blocking=False):
                    _remove_process_directory(sibling)
        directory.mkdir()

    @atexit.register
    def clean_up() -> None:
        if os.getpid() == pid:  # not a forked child
            _remove_process_directory(directory)
            lock.release()

    return directory


def _remove_process_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        directory.with_suffix(".lock").unlink()
