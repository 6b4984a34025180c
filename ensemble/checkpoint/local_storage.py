"""A store's files and locks in a local directory. remote_storage.py implements the same interface for a bucket."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ensemble.checkpoint import files
from ensemble.errors import EnsembleError

_LOCK_TIMEOUT_SECONDS = 600
_STAGING_DIRECTORY = f".new-run{files.PARTIAL_SUFFIX}"
_PARTIAL_FILE_PATTERN = re.compile(rf"\.((run|catalog|manager)\.json|.+\.safetensors){files.PARTIAL_SUFFIX}")


class StoreInUseError(EnsembleError):
    def __init__(self, location: str) -> None:
        super().__init__(f"{location} is in use: another process is training there.")


class LocalStorage:
    """File names are relative to `path`, such as "member-0/step-0000500.safetensors"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / "catalog.lock", timeout=_LOCK_TIMEOUT_SECONDS)

    def get_location(self, name: str = "") -> str:
        """Return the path or URL of `name` for messages."""
        return str(self.path / name)

    def list_names(self, subdirectory: str = "") -> list[str]:
        try:
            return os.listdir(self.path / subdirectory)  # noqa: PTH208 (one Path per entry is slow)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise EnsembleError(f"Cannot read {self.get_location(subdirectory)}: {error.strerror}.") from error

    def list_top_level(self) -> list[str]:
        """Return the top-level names without reading the catalog or any subdirectory."""
        return self.list_names()

    def get_modification_time(self, name: str) -> float:
        return (self.path / name).stat().st_mtime

    def get_size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def read_prefix(self, name: str, byte_count: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                return file.read(byte_count)
        except OSError as error:
            raise EnsembleError(f"Cannot read {self.get_location(name)}: {error.strerror}.") from error

    def fetch(self, name: str) -> Path:
        """Return a local path from which `name` can be read, if it exists."""
        return self.path / name

    def evict(self, name: str) -> None:
        """Discard the local copy that `fetch` made."""

    def notify_written(self, name: str) -> None:
        """Record a write of `name`. Call it after every write under `path`."""

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            files.remove_file(self.path / name)

    def move(self, name: str, target: str) -> None:
        files.make_directory((self.path / target).parent)
        with files.wrap_write_errors(self.path / target):
            files.move_durably(self.path / name, self.path / target)

    def wait_for_backlog(self) -> None:
        """Block while pending uploads lag too far behind. Call it before a save."""

    def flush(self) -> None:
        """Wait until all writes are durable."""

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Block saving and pruning by others. A read-only directory needs no lock."""
        with ExitStack() as stack:
            if os.access(self.path, os.W_OK):
                with files.wrap_write_errors(self.path):
                    stack.enter_context(self._lock)
            yield

    def lock_for_edit(self) -> AbstractContextManager[None]:
        """Lock the catalog for a change by any process, whether or not it is the writer."""
        return self.lock()

    @contextmanager
    def acquire_writer_lock(self) -> Iterator[None]:
        """Become the only writer. The operating system releases the lock of a killed process."""
        lock = FileLock(self.path / "trainer.lock", thread_local=False)
        with files.wrap_write_errors(self.path):
            try:
                acquired_lock = lock.acquire(timeout=0.2)  # `has_writer` holds the lock briefly
            except Timeout:
                raise StoreInUseError(self.get_location()) from None
        with acquired_lock:
            yield

    def has_writer(self) -> bool:
        try:
            with suppress(PermissionError), FileLock(self.path / "trainer.lock", blocking=False):
                pass
        except OSError as error:
            return isinstance(error, Timeout)
        return False

    def has_delayed_deletions(self) -> bool:
        """Return whether another process may have pruned files that it has not deleted yet."""
        return False

    def is_editable(self) -> bool:
        """Return whether a process that is not the writer can edit the catalog now."""
        return os.access(self.path, os.W_OK)

    def check_not_in_use(self) -> None:
        if self.has_writer():
            raise StoreInUseError(self.get_location())

    def serve_requests(self, handlers: Mapping[str, Callable[[str], object]]) -> AbstractContextManager[None]:
        """As the writer, apply the edits of `send_request`. On a disk, every process makes its own edits."""
        return nullcontext()

    def send_request(self, action: str, step: int) -> None:
        """Ask the writer for an edit, after `lock_for_edit` raised StoreInUseError."""
        raise StoreInUseError(self.get_location())

    def remove_partial_files(self, subdirectories: Iterable[str]) -> None:
        """Remove only the store's temporary files, since a manager's directory may contain other files."""
        for prefix in {"", *subdirectories}:
            self.remove(prefix + name for name in self.list_names(prefix) if _PARTIAL_FILE_PATTERN.fullmatch(name))

    def delete(self, select: Callable[[Iterable[str]], list[str]], subdirectory_pattern: re.Pattern[str]) -> bool:
        """Delete the files that `select` returns, in that order. Return whether other files remain."""
        with files.wrap_write_errors(self.path):
            names, subdirectories = list_entries(self.path, subdirectory_pattern)
        if self.path.is_symlink() or len(select(names)) == len(names):
            self._delete_atomically()
        else:
            with self.acquire_writer_lock(), self.lock():
                self.remove(name for name in select(names) if not name.endswith(".lock"))
            self.remove(["catalog.lock", "trainer.lock"])
            remove_empty_directories(subdirectories)
        return self.path.exists()

    def _delete_atomically(self) -> None:
        """Rename the directory before deleting it, so that a kill never leaves a partial store."""
        trash_path = self.path.with_name(f".deleted-{self.path.name}{files.PARTIAL_SUFFIX}")
        with files.wrap_write_errors(self.path), ExitStack() as locks:
            shutil.rmtree(trash_path, ignore_errors=True)
            locks.enter_context(self.acquire_writer_lock())
            locks.enter_context(self.lock())
            if os.name == "nt":  # Windows cannot rename a directory that contains an open file
                locks.close()
            files.move_durably(self.path, trash_path)
            locks.close()
            trash_path.unlink() if trash_path.is_symlink() else shutil.rmtree(trash_path)

    # Operations on a root, whose subdirectories are stores. A store exists once it has its marker file.

    def check_bucket_exists(self) -> None:
        """Raise InputError if the location is in a bucket that does not exist."""

    def prepare_root(self) -> None:
        """Check that stores can be created here, and remove what an interrupted creation or deletion left."""
        files.check_writable(self.path)
        if leftovers := [*self.path.glob(_STAGING_DIRECTORY), *self.path.glob(f".deleted-*{files.PARTIAL_SUFFIX}")]:
            with files.wrap_write_errors(self.path), FileLock(self.path / ".lock"):
                for directory in leftovers:
                    shutil.rmtree(directory, ignore_errors=True)

    def list_stores(self, marker: str, fallback_marker: str) -> set[str]:
        """Return the store names. `fallback_marker` identifies a store that has lost its `marker` file."""
        return {path.parent.name for name in (marker, fallback_marker) for path in self.path.glob(f"*/{name}")}

    def is_name_available(self, name: str, marker: str) -> bool:
        return not (self.path / name).exists()

    def create_store(
        self, names: Iterator[str], build: Callable[[Path], None], marker: str, wait: bool
    ) -> "LocalStorage":
        """Call `build` on a staging directory, then publish it atomically under the first of `names`.

        If another process holds that name, `wait` waits for its lease to expire. Otherwise the next name is tried.
        """
        staging = self.path / _STAGING_DIRECTORY
        files.make_directory(self.path)
        with files.wrap_write_errors(self.path), FileLock(self.path / ".lock"):
            directory = self.path / next(names)
            shutil.rmtree(staging, ignore_errors=True)
            try:
                build(staging)
                files.move_durably(staging, directory)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        return LocalStorage(directory)


def list_entries(directory: Path, subdirectory_pattern: re.Pattern[str]) -> tuple[list[str], list[Path]]:
    """Return the relative paths of the entries, descending only into matching subdirectories, and those directories."""
    entries = list(directory.iterdir())
    matches = [path for path in entries if subdirectory_pattern.fullmatch(path.name)]
    subdirectories = [path for path in matches if path.is_dir() and not path.is_symlink()]
    entries = [*set(entries) - set(subdirectories), *(path for parent in subdirectories for path in parent.iterdir())]
    return [path.relative_to(directory).as_posix() for path in entries], subdirectories


def remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
