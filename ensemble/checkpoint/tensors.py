"""Safetensors files of named arrays, with a checksum over the header and the data.

`safetensors.numpy.save_file` (0.8) cannot replace this writer. A kill leaves its randomly named temporary file, which
looks like a user's file.
"""

import hashlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from ensemble.checkpoint.files import open_atomic
from ensemble.checkpoint.serialization import FORMAT_VERSION, check_version
from ensemble.errors import DamagedCheckpoint, EnsembleError, InputError

Tensors = dict[str, np.ndarray]
Metadata = dict[str, str]
HEADER_KEY = "__metadata__"
DTYPE_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    **{f"float8_{name}": f"F8_{name.upper()}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
    "complex64": "C64",
}
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # bits per element in a file; ml_dtypes uses a byte
_CHECKSUM_PREFIX = "xxh3-128:"  # a checksum without it is a SHA-256
_CHUNK_BYTES = 1 << 20  # part of the format; small enough to be hashed while it is in the processor's cache
_MIN_THREADED_IO_BYTES = 4 << 20
_MIN_THREADED_COPY_BYTES = 32 << 20
_MIN_SHARED_BYTES = 256 << 10
_BLOCK_BYTES = 32 << 20
_THREAD_COUNT = min(4, os.cpu_count() or 1)


def write_tensors(path: Path, tensors: Tensors, metadata: Metadata | None = None) -> None:
    entries, contents, size = {}, [], 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # widest first keeps all aligned
        tensor = np.asarray(tensors[name], tensors[name].dtype.newbyteorder("="), order="C")
        code, content = _get_dtype_code(tensor.dtype), _as_bytes(tensor)
        if code in _PACKED_BITS:
            content = _repack_bits(content, 8, _PACKED_BITS[code]).data
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (size, size := size + len(content))}
        contents.append(content)
    placeholder = _CHECKSUM_PREFIX + "0" * 32
    reserved = {"format_version": str(FORMAT_VERSION), "checksum": placeholder}
    metadata = reserved | (metadata or {}) | reserved  # first in the header, where `replace` finds them
    header = json.dumps({HEADER_KEY: metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    digests = _map_chunks(lambda _, parts: _hash_parts(parts), contents)
    header = header.replace(placeholder.encode(), _compute_checksum(header, placeholder, digests).encode(), 1)
    with open_atomic(path, "wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, *contents])


def read_tensors(path: Path, location: str | None = None) -> tuple[Tensors, Metadata]:
    """Read and verify `path`. If it is a local copy, `location` names the original in error messages."""
    location = location or str(path)
    try:
        with path.open("rb") as file:
            return _read_and_verify(file, location)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{location} is missing.") from None
    except OSError as error:
        raise EnsembleError(f"Cannot read {location}: {error.strerror or error}.") from error
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{location} is corrupt: it is truncated or modified ({error}).") from error


def _read_and_verify(file: Any, location: str) -> tuple[Tensors, Metadata]:
    header_size = int.from_bytes(file.read(8), "little")
    size = os.fstat(file.fileno()).st_size - 8 - header_size
    if size < 0:
        raise ValueError("the header is incomplete")
    entries = json.loads(header := file.read(header_size))
    metadata = entries.pop(HEADER_KEY)
    checksum, version = metadata.pop("checksum"), int(metadata["format_version"])
    tensors, contents = _allocate_tensors(entries, size)
    digests = _read_chunks(file, contents.values())
    for name, entry in entries.items():
        if entry["dtype"] in _PACKED_BITS:
            _as_bytes(tensors[name])[:] = _repack_bits(contents[name], _PACKED_BITS[entry["dtype"]], 8).data
    # With FORMAT_VERSION substituted, the checksum matches for a corrupt version number but not for a newer format.
    known_version = str(min(version, FORMAT_VERSION))
    if checksum.startswith(_CHECKSUM_PREFIX):
        header = header.replace(f'"{version}"'.encode(), f'"{known_version}"'.encode(), 1)
        actual_checksum = _compute_checksum(header, checksum, digests)
    else:
        actual_checksum = _compute_sha256(metadata | {"format_version": known_version}, tensors)
    if actual_checksum != checksum:
        check_version(version, location)
        raise DamagedCheckpoint(f"{location} is corrupt: its checksum does not match.")
    if version > FORMAT_VERSION:
        raise DamagedCheckpoint(f"{location} is corrupt: its format version was changed to {version}.")
    return tensors, metadata


def _allocate_tensors(entries: dict[str, Any], size: int) -> tuple[Tensors, dict[str, memoryview]]:
    """Check that `entries` cover `size` bytes. Return empty tensors, and the memory for their bytes in file order."""
    layout, lengths, offset = {}, {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        shape, dtype = layout[name] = entry["shape"], _parse_dtype(entry["dtype"])
        lengths[name] = math.prod(shape) * _PACKED_BITS.get(entry["dtype"], 8 * dtype.itemsize) // 8
        if entry["data_offsets"] != [offset, offset := offset + lengths[name]] or lengths[name] < 0:
            raise ValueError(f"the offsets of {name!r} do not match its shape")
    if offset != size:
        raise ValueError("the file size does not match the header")
    tensors = _allocate_arrays(layout)
    return tensors, {name: _as_bytes(tensor)[: lengths[name]] for name, tensor in tensors.items()}


def _allocate_arrays(layout: Mapping[str, tuple[Any, np.dtype]]) -> Tensors:
    """Allocate an array for each shape and dtype. Page faults dominate filling it, unless it is in huge pages.

    NumPy requests those from 4 MB on, so medium arrays share blocks. Small ones do not, and so keep no block alive.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in layout.items()}
    shared_sizes = {name: size + -size % 64 for name, size in sizes.items() if _MIN_SHARED_BYTES <= size < _BLOCK_BYTES}
    arrays, block, remaining = {}, np.empty(0, np.uint8), sum(shared_sizes.values())
    for name, (shape, dtype) in layout.items():
        if size := shared_sizes.get(name, 0):
            if size > len(block):
                block = np.empty(min(remaining, _BLOCK_BYTES), np.uint8)
            arrays[name], block, remaining = np.ndarray(shape, dtype, block), block[size:], remaining - size
        else:
            arrays[name] = np.empty(shape, dtype)
    return arrays


def _read_chunks(file: Any, contents: Iterable[memoryview]) -> list[bytes]:
    """Fill `contents` from the current position of `file`, and return the digest of each chunk."""
    start, lock = file.tell(), threading.Lock()

    def read_chunk(offset: int, parts: list[memoryview]) -> bytes:
        can_read_at_offset = hasattr(os, "preadv") and len(parts) <= 1024  # not on Windows, or above IOV_MAX
        if not can_read_at_offset or os.preadv(file.fileno(), parts, start + offset) < sum(map(len, parts)):
            with lock:
                file.seek(start + offset)
                for part in parts:
                    file.readinto(part)
        return _hash_parts(parts)

    return _map_chunks(read_chunk, contents)


def _map_chunks(function: Callable[[int, list[memoryview]], bytes], contents: Iterable[memoryview]) -> list[bytes]:
    """Call `function` with the offset and the parts of each chunk of the concatenated `contents`."""
    chunks: list[list[memoryview]] = []
    size = 0
    for content in contents:
        while content:
            if size % _CHUNK_BYTES == 0:
                chunks.append([])
            chunks[-1].append(part := content[: _CHUNK_BYTES - size % _CHUNK_BYTES])
            content, size = content[len(part) :], size + len(part)
    thread_count = _THREAD_COUNT if size > _MIN_THREADED_IO_BYTES else 1
    return _map_in_threads(lambda index: function(index * _CHUNK_BYTES, chunks[index]), len(chunks), thread_count)


def _map_in_threads(function: Callable[[int], Any], count: int, thread_count: int) -> list[Any]:
    """Map `function` over range(count). A ThreadPoolExecutor would reject the writes that are pending at exit."""
    results, errors = [None] * count, []

    def map_shard(shard_index: int) -> None:
        try:
            for index in range(count * shard_index // thread_count, count * (shard_index + 1) // thread_count):
                results[index] = function(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=map_shard, args=(index,)) for index in range(1, thread_count)]
    for thread in threads:
        thread.start()
    map_shard(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def _hash_parts(parts: list[memoryview]) -> bytes:
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _compute_checksum(header: bytes, stored_checksum: str, chunk_digests: list[bytes]) -> str:
    content = header.replace(stored_checksum.encode(), b"", 1) + b"".join(chunk_digests)
    return _CHECKSUM_PREFIX + xxh3_128(content).hexdigest()


def _compute_sha256(metadata: Metadata, tensors: Tensors) -> str:
    layout = {name: [tensor.dtype.name, tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(_as_bytes(tensors[name]))
    return digest.hexdigest()


@cache  # `dtype.name` takes longer than copying a small array
def _get_dtype_code(dtype: np.dtype) -> str:
    return DTYPE_CODES[dtype.name]


@cache
def _parse_dtype(code: str) -> np.dtype:
    if code.startswith(("BF", "F4", "F6_", "F8")):
        import ml_dtypes  # noqa: F401 (registers these dtypes with NumPy)
    return np.dtype(_DTYPE_NAMES[code])


def _as_bytes(tensor: np.ndarray) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data


def _repack_bits(content: memoryview, source_bits: int, target_bits: int) -> np.ndarray:
    """Truncate or zero-extend each element from `source_bits` to `target_bits`, least significant bit first."""
    bits = np.unpackbits(np.asarray(content), bitorder="little").reshape(-1, source_bits)[:, :target_bits]
    return np.packbits(bits, axis=1 if target_bits == 8 else None, bitorder="little").reshape(-1)


def copy_tensors(tensors: Mapping[str, Any], buffers: Tensors) -> Tensors:
    """Copy `tensors` for a background write. Reuse matching `buffers`: fresh memory is several times slower to fill."""
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    for name, array in arrays.items():
        if array.size * _PACKED_BITS.get(_get_dtype_code(array.dtype), 8) % 8:
            raise InputError(f"{name!r} cannot be saved: {array.size} elements of {array.dtype} are not whole bytes.")
    # A JAX array is immutable, and is not donated while NumPy has a view of it.
    copies = {name: arrays.pop(name) for name, value in tensors.items() if type(value).__module__.startswith("jaxlib")}
    new_layout = {}
    for name, array in arrays.items():
        buffer = buffers.get(name)
        if buffer is not None and buffer.flags.writeable and (buffer.shape, buffer.dtype) == (array.shape, array.dtype):
            copies[name] = buffer
        else:
            new_layout[name] = array.shape, array.dtype
    copies |= _allocate_arrays(new_layout)
    is_large = sum(array.nbytes for array in arrays.values()) > _MIN_THREADED_COPY_BYTES
    thread_count = _THREAD_COUNT if is_large else 1

    def copy_shard(shard_index: int) -> None:
        for name, array in arrays.items():
            if array.nbytes >= _MIN_SHARED_BYTES:
                rows = slice(len(array) * shard_index // thread_count, len(array) * (shard_index + 1) // thread_count)
                copies[name][rows] = array[rows]
            elif shard_index == 0:
                copies[name][...] = array

    _map_in_threads(copy_shard, thread_count, thread_count)
    return copies
