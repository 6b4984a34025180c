"""The policy that decides whether an output file may replace an existing path."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import PathLike
from ensemble.system import get_cache_directory

_RUN_MARKER_FILES = ("run.json", "catalog.json", "splits.safetensors", "member-0")
_MANAGER_FILES = ("manager.json", "catalog.json")
_HINT = "Choose another path"


def check_overwrite(
    path: Path,
    is_own_output: Callable[[Path], bool],
    inputs: Iterable[PathLike],
    force: bool,
    protection_reason: str | None = None,
) -> None:
    """Raise `InputError` unless `path` is new, is this program's unchanged output, or `force` is set.

    Inputs, symlinks, the contents of a run, and an existing path with a `protection_reason` are never replaced.
    """
    link_path = path.absolute().parent.resolve() / path.name  # `path` itself may be a symlink
    for directory in (*path.resolve().parents, *link_path.parents):
        if _is_run(directory):
            raise InputError(f"{path} is inside the run {directory.name}, where only training writes. {_HINT}.")
    if not path.exists(follow_symlinks=False):
        return
    if not path.exists():
        raise _create_symlink_error(path)
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device, not a file. {_HINT}.")
    is_recognized = False
    with suppress(OSError, ValueError):  # an unreadable file is not recognized
        is_recognized = is_own_output(path)
    for source in map(Path, inputs):
        if source.exists() and (_is_within(source, path) or (not is_recognized and _contains(source, path))):
            raise InputError(f"Writing {path} would replace the input {source}, or part of it. {_HINT}.")
    if path.is_dir() and (_is_within(Path.cwd(), path) or any(map(_is_run, (path, *path.rglob("*/"))))):
        raise InputError(f"{path} contains a run or the working directory, so it is never replaced. {_HINT}.")
    if path.name in _MANAGER_FILES and all(path.with_name(name).exists() for name in _MANAGER_FILES):
        raise InputError(f"{path} belongs to a CheckpointManager directory. {_HINT}.")
    if path.is_symlink():
        raise _create_symlink_error(path)
    if protection_reason:
        raise InputError(f"{path} {protection_reason}, so it is never replaced. {_HINT}, or move it.")
    if not (is_recognized or force):
        hint = f"{_HINT}, or replace it with {format_option('force', True)}"
        raise InputError(f"{path} exists and is not recognized as this program's unchanged output. {hint}.")


def record_output(path: Path) -> None:
    """Record the file's SHA-256 in the cache directory, because a CSV file has no field for a checksum."""
    with suppress(OSError):  # without the record, replacing the file requires `force`
        record_path = _get_record_path(path)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.touch()


def is_recorded_output(path: Path) -> bool:
    """Return whether the file is byte-identical to one that was passed to `record_output`."""
    return _get_record_path(path).exists()


def _get_record_path(path: Path) -> Path:
    with path.open("rb") as file:
        return get_cache_directory() / "output-digests" / hashlib.file_digest(file, "sha256").hexdigest()


def _create_symlink_error(path: Path) -> InputError:
    return InputError(f"{path} is a symlink to {path.readlink()}. Specify its target or another path.")


def _contains(source: Path, path: Path) -> bool:
    """Return whether `path` is inside `source`, or inside the target of a symlink in it."""
    targets = (entry for entry in source.rglob("*") if entry.is_symlink() and entry.exists())
    return _is_within(path, source) or any(_is_within(path, target) for target in targets)


def _is_run(directory: Path) -> bool:
    """Require two marker files, so that a corrupt run matches and another program's run.json does not."""
    with suppress(OSError):
        return sum((directory / name).exists() for name in _RUN_MARKER_FILES) >= 2
    return False


def _is_within(path: Path, directory: Path) -> bool:
    """Compare by file identity, because links and letter case give one file several paths."""
    return any(ancestor.samefile(directory) for ancestor in (path, *path.resolve().parents))
