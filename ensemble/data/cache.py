"""The user's array cache, and scratch files for arrays that do not fit in memory."""

import contextlib
import hashlib
import io
import math
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ensemble.checkpoint.files import PARTIAL_SUFFIX, check_writable, open_atomic
from ensemble.errors import EnsembleError, InputError
from ensemble.option_formatting import format_option
from ensemble.system import get_cache_directory

MAX_IN_MEMORY_BYTES = 1 << 30  # a larger pixel array stays on disk and is memory-mapped
MAX_PIXEL_BYTES = 128 << 30
DEFAULT_CACHE_GIB = 10
MIN_MMAP_BYTES = 1 << 24  # a smaller entry is read, because every mapping keeps a file descriptor open
DISK_BLOCK_BYTES = 4096  # the minimum disk usage of a file
USAGE_FILE = "usage"


def get_size_limit() -> float:
    text = os.environ.get("ENSEMBLE_CACHE_GIB") or DEFAULT_CACHE_GIB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"ENSEMBLE_CACHE_GIB must be a number of GiB, such as {DEFAULT_CACHE_GIB}, not {text!r}.")


def load_array(name: str, stamp: bytes = b"") -> np.ndarray | None:
    """Return a read-only array, or None if the entry is missing, is corrupt or was saved with another `stamp`."""
    path, digest = _get_entry_path(name), _compute_entry_digest(name, stamp)
    try:
        with path.open("rb") as file:
            is_small = os.fstat(file.fileno()).st_size < MIN_MMAP_BYTES
            data = memoryview(file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:
        return None
    if data[-4 - len(digest) : -4] != digest or data[-4:] != zlib.crc32(data[:-4]).to_bytes(4):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction is in order of mtime
    header = io.BytesIO(data[:DISK_BLOCK_BYTES])
    np.lib.format.read_magic(header)
    shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(data, dtype, math.prod(shape), header.tell()).reshape(shape)


def save_array(name: str, array: np.ndarray, stamp: bytes = b"") -> None:
    """Cache `array`. Write errors are ignored, because a cache miss costs only time."""
    if array.nbytes + DISK_BLOCK_BYTES > get_size_limit():
        return
    array, header = np.asarray(array, order="C"), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    with contextlib.suppress(OSError, EnsembleError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        _evict_entries(array.nbytes + DISK_BLOCK_BYTES)
        # The checksum detects a torn write, so no fsync is needed.
        with open_atomic(_get_entry_path(name), "wb", durable=False) as file:
            checksum = 0
            for part in (header.getvalue(), array.reshape(-1).view(np.uint8).data, _compute_entry_digest(name, stamp)):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(checksum.to_bytes(4))


def _get_entry_path(name: str) -> Path:
    return get_cache_directory() / f"{_compute_entry_digest(name, b'').hex()}.npy"


def _compute_entry_digest(name: str, stamp: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + stamp).digest()[:16]


def _evict_entries(size: int) -> None:
    """Free space for `size` bytes. Entries are listed only when the total in USAGE_FILE exceeds the limit."""
    total, limit = math.inf, get_size_limit()
    with contextlib.suppress(OSError, ValueError):
        total = int((get_cache_directory() / USAGE_FILE).read_bytes()) + size
    if total > limit:
        entries = []
        for path in get_cache_directory().iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                if path.name.endswith((".npy", PARTIAL_SUFFIX)):
                    entries.append((path.stat().st_mtime_ns, path.stat().st_size + DISK_BLOCK_BYTES, path))
        total = size + sum(entry_size for _, entry_size, _ in entries)
        for _, entry_size, path in sorted(entries):
            if total <= 0.9 * limit:  # the margin delays the next listing
                break
            path.unlink(missing_ok=True)
            total -= entry_size
    # Overwrite without truncating: an empty file would make another process list every entry.
    with os.fdopen(os.open(get_cache_directory() / USAGE_FILE, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(b"%20d" % total)


def can_fit_in_memory(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= MAX_IN_MEMORY_BYTES


def check_disk_space(shape: tuple[int, ...]) -> None:
    """Raise InputError if a uint8 array of `shape` fits neither in memory nor on disk."""
    if can_fit_in_memory(shape):
        return
    size, directory = math.prod(shape), _get_scratch_directory()
    free = shutil.disk_usage(directory).free
    if size > min(free, MAX_PIXEL_BYTES):
        limit = f"the limit is {MAX_PIXEL_BYTES >> 30} GiB"
        if size <= MAX_PIXEL_BYTES:
            limit = f"{directory} has {free / 2**30:,.1f} GiB free (XDG_CACHE_HOME sets the location)"
        usage = f"{shape[0]:,} images of {shape[1]}×{shape[2]} would take {size / 2**30:,.1f} GiB"
        raise InputError(f"{usage}, and {limit}. Choose a smaller {format_option('image_size')}.")


def open_scratch_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=_get_scratch_directory())


def _get_scratch_directory() -> Path:
    """Prefer the cache directory, because /tmp is often in memory."""
    with contextlib.suppress(OSError, EnsembleError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        check_writable(get_cache_directory())
        return get_cache_directory()
    return Path(tempfile.gettempdir())


def concatenate_chunks(chunks: Iterator[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return one uint8 array of `shape`, which is memory-mapped if it is large."""
    if can_fit_in_memory(shape):
        images, offset = np.empty(shape, np.uint8), 0
        for chunk in chunks:
            images[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return images
    # Writing through a memory map would turn a full disk into SIGBUS.
    with wrap_disk_space_errors(), open_scratch_file() as file:
        for chunk in chunks:
            file.write(chunk.tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=shape)


@contextlib.contextmanager
def wrap_disk_space_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EnsembleError(
            f"The images are too large for memory and cannot be stored in {get_cache_directory()}: {error.strerror}. "
            f"Set XDG_CACHE_HOME to a disk with free space, or lower {format_option('image_size')}."
        ) from error
