"""Open, list and scan paths. An archive is treated as a directory, so pets.zip/cats/1.jpg is a valid path."""

import contextlib
import functools
import gzip
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

import numpy as np

from ensemble.data import image_sources
from ensemble.data.image_sources import MAX_IMAGE_BYTES, EncodedImages, compute_file_stamp
from ensemble.data.preprocessing.decode import IMAGE_SUFFIXES
from ensemble.data.readers.archives import ARCHIVE_SUFFIX, CORRUPTION_ERRORS, Archive
from ensemble.errors import InputError

MAX_DEPTH = 100  # directory levels, on disk or in an archive
SAMPLE_SHEET_MARKER = "ensemble sample sheet"  # the Software field of the PNG that `data` writes
_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
# These files mark a run, its logs, an exported model or a Python environment.
_NON_DATA_MARKER = re.compile(
    r"splits\.safetensors|events\.out\.tfevents\..*|projector_config\.pbtxt|saved_model\.pb|pyvenv\.cfg"
)


@dataclass(frozen=True)
class DirectoryEntries:
    """Paths are strings, because creating a Path costs more than loading a cached image."""

    directories: list[str]
    files: list[str]
    special_files: list[str]  # pipes, devices and broken links


def get_basename(path: str) -> str:
    return path.rpartition(os.sep)[2]


def get_parent(path: str) -> str:
    return path.rpartition(os.sep)[0]


def is_archive(path: str) -> bool:
    return ARCHIVE_SUFFIX.search(get_basename(path)) is not None and is_file(path)


def is_file(path: str) -> bool:
    if os.path.isfile(path):  # noqa: PTH113
        return True
    archive = _find_containing_archive(path)
    return archive is not None and archive.members.get(path) is not None


def is_directory(path: str) -> bool:
    if Path(path).is_dir() or is_archive(path):
        return True
    archive = _find_containing_archive(path)
    return archive is not None and path in _index_directories(archive)


def exists(path: str | os.PathLike[str]) -> bool:
    """A path inside an archive is assumed to exist, because checking could require decompression."""
    text = os.fspath(path)
    prefix_ends = [len(text), *(match.end() for match in ARCHIVE_SUFFIX.finditer(text))]
    return any(Path(text[:end]).exists() for end in prefix_ends)


def list_entries(path: str) -> DirectoryEntries:
    if archive := _open_archive(path) if is_archive(path) else _find_containing_archive(path):
        return _index_directories(archive)[path]
    directories, files, special_files = list[str](), list[str](), list[str]()
    with wrap_read_errors(path), os.scandir(path) as listing:
        for entry in listing:
            try:
                (files if entry.is_file() else directories if entry.is_dir() else special_files).append(entry.path)
            except OSError:  # a symlink loop
                special_files.append(entry.path)
    return DirectoryEntries(directories, files, special_files)


@contextlib.contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    """Decompress gzip, detected by content because browsers decompress a download but keep its .gz suffix."""
    with wrap_read_errors(path), _open_raw(path) as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped else file


def open_image_files(paths: list[str]) -> EncodedImages:
    by_directory = {parent: _find_containing_archive(parent + os.sep) for parent in set(map(get_parent, paths))}
    if not any(by_directory.values()):
        return image_sources.open_image_files(paths)
    archives = [by_directory[get_parent(path)] for path in paths]
    sizes = [archive.get_size(path) if archive else 1 for archive, path in zip(archives, paths, strict=True)]

    def read(index: int) -> bytes:
        if sizes[index] > MAX_IMAGE_BYTES:
            raise ValueError("it is larger than 1 GiB")
        archive = archives[index]
        return archive.read(paths[index]) if archive else Path(paths[index]).read_bytes()

    return EncodedImages(paths, np.array(sizes), read, compute_content_stamp(paths))


def compute_content_stamp(paths: Sequence[str]) -> bytes:
    """Return a stamp that changes whenever the content of `paths` may have changed."""

    def get_disk_path(path: str) -> str:
        archive = _find_containing_archive(path)
        return get_disk_path(archive.path) if archive else path

    by_directory = {get_parent(path): path for path in paths}
    archived = {parent: get_disk_path(path) for parent, path in by_directory.items() if _find_containing_archive(path)}
    disk_paths = sorted({archived.get(get_parent(path), path) for path in paths})
    return compute_file_stamp(disk_paths) + os.fsencode("\0".join(paths))


def find_ambiguous_entries(paths: Sequence[str]) -> list[str]:
    """Return the paths that name several archive entries with different content."""
    archives = {directory: _find_containing_archive(directory + os.sep) for directory in set(map(get_parent, paths))}
    if not any(archive and archive.replaced_members for archive in archives.values()):
        return []
    return [path for path in paths if (archive := archives[get_parent(path)]) and archive.is_ambiguous(path)]


def clear_archive_cache() -> None:
    """Make the next read reopen its archives. Only archives that images still reference stay open."""
    _open_archive.cache_clear()
    _index_directories.cache_clear()


@contextlib.contextmanager
def wrap_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise InputError(f"{path} is truncated. Download or copy it again.") from error
    except (*CORRUPTION_ERRORS, NotImplementedError) as error:
        raise InputError(f"{path} is corrupt ({error}). Download or copy it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _open_raw(path: str) -> IO[bytes]:
    if (archive := _find_containing_archive(path)) and archive.members.get(path):
        return archive.open(path)
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise InputError(f"{path} is not a regular file. Save its content as one.")  # a pipe would block forever
    return Path(path).open("rb")


def _find_containing_archive(path: str) -> Archive | None:
    """Return the innermost archive that contains `path`."""
    for match in reversed(list(ARCHIVE_SUFFIX.finditer(path))):
        if match.end() < len(path) and is_file(path[: match.end()]):
            return _open_archive(path[: match.end()])
    return None


@functools.cache
def _open_archive(path: str) -> Archive:
    parent = _find_containing_archive(path)
    if parent and parent.parent:
        raise InputError(f"{path} is nested in two other archives, and the limit is one. Extract {parent.parent.path}.")
    with wrap_read_errors(path):
        return Archive(path, _open_raw(path), parent)


@functools.cache
def _index_directories(archive: Archive) -> dict[str, DirectoryEntries]:
    directories = {archive.path: DirectoryEntries([], [], [])}

    def ensure_directory(path: str) -> DirectoryEntries:
        if path not in directories:
            directories[path] = DirectoryEntries([], [], [])
            ensure_directory(get_parent(path)).directories.append(path)
        return directories[path]

    for path, member in archive.members.items():
        if path.count(os.sep) - archive.path.count(os.sep) > MAX_DEPTH:
            raise InputError(f"{archive.path} has directories nested past the limit of {MAX_DEPTH}.")
        if path != archive.path + os.sep:
            entries = ensure_directory(get_parent(path))
            (entries.files if member else entries.special_files).append(path)
    return directories


@dataclass(eq=False)
class DirectoryNode:
    path: str
    name: str
    subdirectories: list["DirectoryNode"] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    special_files: list[str] = field(default_factory=list)  # pipes or devices with an image suffix
    has_run_output: bool = False  # whether `ensemble` commands have written here

    def walk(self) -> Iterator["DirectoryNode"]:
        yield self
        for node in self.subdirectories:
            yield from node.walk()

    def list_images(self) -> list[str]:
        return [path for node in self.walk() for path in node.images]

    def list_other_files(self) -> list[str]:
        return [path for node in self.walk() for path in node.other_files]

    def has_images(self) -> bool:
        return any(node.images for node in self.walk())

    def list_image_subdirectories(self) -> list["DirectoryNode"]:
        return [node for node in self.subdirectories if node.has_images()]


def scan_directory(path: str, follow_sibling_links: bool = False, limit_depth: bool = True) -> DirectoryNode:
    """Scan `path`, skipping system files and run output. Open archives only if there are no other images."""
    root = _scan_recursively(path, (), follow_sibling_links, limit_depth)
    for _ in range(2):
        if not root.has_images():
            for node in list(root.walk()):
                for archive_path in list(filter(is_archive, node.other_files)):
                    node.other_files.remove(archive_path)
                    if not is_directory(ARCHIVE_SUFFIX.sub("", archive_path)):  # otherwise it is already extracted
                        node.subdirectories.append(_scan_recursively(archive_path, ()))
    return root


def _scan_recursively(
    path: str, ancestors: tuple[str, ...], follow_sibling_links: bool = False, limit_depth: bool = False
) -> DirectoryNode:
    if limit_depth and len(ancestors) > MAX_DEPTH:
        raise InputError(
            f"{ancestors[0]} has directories nested past the limit of {MAX_DEPTH} levels, below {ancestors[2]}. "
            "Move or remove them."
        )
    entries = list_entries(path)
    name = ARCHIVE_SUFFIX.sub("", get_basename(path)) if is_archive(path) else get_basename(path)
    node = DirectoryNode(path, name, has_run_output=any(file.endswith(".lock") for file in entries.files))
    for file in _filter_visible(entries.files):
        (node.images if file.lower().endswith(IMAGE_SUFFIXES) else node.other_files).append(file)
    if ancestors and any(_NON_DATA_MARKER.fullmatch(get_basename(file)) for file in node.other_files):
        return DirectoryNode(path, name, has_run_output=True)
    if sheets := {image for image in node.images if os.sep + "data-" in image and _is_sample_sheet(image)}:
        node.images, node.has_run_output = [image for image in node.images if image not in sheets], True
    special_files = _filter_visible(entries.special_files)
    node.special_files = [file for file in special_files if file.lower().endswith(IMAGE_SUFFIXES)]

    ancestors = (*ancestors, os.path.realpath(path))
    directories = _filter_visible(entries.directories)
    siblings = {ancestors[-1] + os.sep + get_basename(directory) for directory in directories}
    for directory in directories:
        # Follow symlinks, except those to an ancestor or a sibling.
        target = os.path.realpath(directory)
        prefix = target.rstrip(os.sep) + os.sep
        is_ancestor = any((ancestor + os.sep).startswith(prefix) for ancestor in ancestors)
        if is_ancestor or (not follow_sibling_links and target in siblings and Path(directory).is_symlink()):
            continue
        child = _scan_recursively(directory, ancestors, follow_sibling_links, limit_depth)
        if child.has_run_output and not child.has_images():
            node.has_run_output = True
        else:
            node.subdirectories.append(child)
    return node


def _filter_visible(paths: list[str]) -> list[str]:
    names = {path: get_basename(path).lower() for path in paths}
    return sorted(path for path, name in names.items() if name[0] != "." and name not in _IGNORED_NAMES)


def _is_sample_sheet(path: str) -> bool:
    if not re.fullmatch(r"data-.*\.png", get_basename(path)):
        return False
    if get_basename(get_parent(path)) == "logs":  # earlier releases wrote it there, without the marker
        return True
    with open_file(path) as file:
        return SAMPLE_SHEET_MARKER.encode() in file.read(256)
