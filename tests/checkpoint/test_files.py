"""Atomic writes and locks, with the documented errors of other platforms and file systems injected."""

import errno
import fcntl
import os
import stat
import sys
from pathlib import Path

import pytest

from ensemble import EnsembleError
from ensemble.checkpoint import files
from ensemble.checkpoint.local_storage import LocalStorage


def inject_sharing_violations(monkeypatch, method, failure_count):
    original_method, remaining = getattr(Path, method), [failure_count]

    def fail_or_call(*arguments, **options):
        remaining[0] -= 1
        if remaining[0] >= 0:
            error = PermissionError(errno.EACCES, "The process cannot access the file")
            error.winerror = 32
            raise error
        return original_method(*arguments, **options)

    monkeypatch.setattr(Path, method, fail_or_call)


def test_write_retries_after_windows_sharing_violation(tmp_path, monkeypatch):
    inject_sharing_violations(monkeypatch, "replace", 2)
    files.write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def test_removal_skips_file_with_persistent_sharing_violation(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    inject_sharing_violations(monkeypatch, "unlink", 1)
    monkeypatch.setattr(files, "_SHARING_VIOLATION_TIMEOUT_SECONDS", -1)
    files.remove_file(tmp_path / "file")
    assert (tmp_path / "file").exists()
    files.remove_file(tmp_path / "file")
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("is_unsupported", [False, True])
def test_macos_uses_fullfsync_with_fsync_fallback(tmp_path, monkeypatch, is_unsupported):
    calls = []

    def mock_fcntl(descriptor, command):
        calls.append(command)
        if is_unsupported:
            raise OSError(errno.ENOTSUP, "not supported")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", mock_fcntl)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    files.write_atomically(tmp_path / "file", b"")
    assert calls == ([51, "fsync"] if is_unsupported else [51]) * 2


def test_write_succeeds_without_directory_fsync(tmp_path, monkeypatch):
    def mock_fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", mock_fsync)
    files.write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


def make_flock_fail(monkeypatch, error_code):
    def mock_flock(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", mock_flock)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_writer_lock_is_exclusive_without_flock(tmp_path, monkeypatch):
    make_flock_fail(monkeypatch, errno.ENOSYS)
    with (
        LocalStorage(tmp_path).acquire_writer_lock(),
        pytest.raises(EnsembleError, match="in use"),
        LocalStorage(tmp_path).acquire_writer_lock(),
    ):
        pass


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_failure_reports_os_error(tmp_path, monkeypatch, error_code):
    make_flock_fail(monkeypatch, error_code)
    with pytest.raises(EnsembleError, match=os.strerror(error_code)), LocalStorage(tmp_path).lock():
        pass


def test_overlapping_writers_of_one_path_do_not_mix(tmp_path):
    path = tmp_path / "out.csv"
    with files.open_atomic(path, "w") as first:
        first.write("first")
        with files.open_atomic(path, "w") as second:
            second.write("second writer")
        assert path.read_text() == "second writer"
    assert path.read_text() == "first" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "single_writer"), [("step-0000001.safetensors", False), ("catalog.json", True)])
def test_store_removes_the_temporary_file_of_a_killed_writer(tmp_path, name, single_writer):
    with files.open_atomic(tmp_path / name, "wb", single_writer=single_writer) as file:
        temporary_path = Path(file.name)
    temporary_path.touch()
    LocalStorage(tmp_path).remove_partial_files([])
    assert list(tmp_path.iterdir()) == [tmp_path / name]
