"""File operations that are atomic under a kill or a power failure."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ensemble.errors import EnsembleError

PARTIAL_SUFFIX = ".partial"
_SHARING_VIOLATION_TIMEOUT_SECONDS = 3.0


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file that has one writer at a time. The next write reuses the temporary file of a killed process."""
    with open_atomic(path, "wb", single_writer=True) as file:
        file.write(content)


@contextmanager
def open_atomic(
    path: Path, mode: str, *, durable: bool = True, single_writer: bool = False, **options: Any
) -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` on success. It is synced to disk if `durable`.

    The temporary file has a unique name, unless `single_writer`.
    """
    prefix = "" if single_writer else f".{uuid.uuid4().hex[:8]}"
    temporary = path.with_name(f"{prefix}.{path.name}{PARTIAL_SUFFIX}")
    with wrap_write_errors(path):
        try:
            with temporary.open(mode, **options) as file:
                yield file
                file.flush()
                if durable:
                    _sync(file.fileno())
            move_durably(temporary, path) if durable else temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def append_durably(path: Path, content: bytes) -> None:
    with wrap_write_errors(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        _sync(file.fileno())


def move_durably(source: Path, target: Path) -> None:
    _retry_on_sharing_violation(lambda: source.replace(target))
    _sync_directory(target.parent)


def remove_file(path: Path) -> None:
    """Delete `path`. After a sharing violation on Windows, leave it for the next pruning."""
    with wrap_write_errors(path):
        try:
            _retry_on_sharing_violation(lambda: path.unlink(missing_ok=True))
        except PermissionError as error:
            if not _is_sharing_violation(error):
                raise


def make_directory(directory: Path) -> None:
    with wrap_write_errors(directory):
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            _sync_directory(directory.parent)


def check_writable(directory: Path) -> None:
    """Create and delete a probe file. On Windows, `tempfile` would retry indefinitely in a read-only directory."""
    with wrap_write_errors(directory):
        existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        probe = existing / f".{uuid.uuid4().hex}.probe"
        probe.touch()
        probe.unlink()


def _retry_on_sharing_violation(operation: Callable[[], object]) -> None:
    """Retry `operation`: Windows cannot replace or delete a file that a reader or a virus scanner has open."""
    deadline = time.monotonic() + _SHARING_VIOLATION_TIMEOUT_SECONDS
    while True:
        try:
            operation()
            return
        except PermissionError as error:
            if not _is_sharing_violation(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _is_sharing_violation(error: OSError) -> bool:
    return getattr(error, "winerror", None) in (5, 32)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # unsupported on network mounts
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_directory(directory: Path) -> None:
    if os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some mounts cannot sync a directory
            raise
    finally:
        os.close(descriptor)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EnsembleError(f"Cannot write {path}: {error.strerror or error}.") from error
