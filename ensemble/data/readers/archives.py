"""Read zip and tar archives without extracting them. A member name never becomes a path on disk."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import threading
import weakref
import zipfile
import zlib
from contextvars import ContextVar
from typing import IO, Any, cast

from ensemble.data import cache
from ensemble.data.dataset import ProgressCallback
from ensemble.errors import InputError

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))(?=$|[/\\])", re.IGNORECASE)
CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError)

# The extraction limit is the larger of these two.
MIN_EXTRACTION_LIMIT_BYTES = 1 << 30
MAX_COMPRESSION_RATIO = 100
MAX_FILE_COUNT = 20_000_000

# Reports progress through a tar file. Any path may lead into one, so this is not passed as a parameter.
PROGRESS_CALLBACK: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)
_PROGRESS_DESCRIPTION = "Reading the archive, in MB"
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def compute_extraction_limit(compressed_size: int) -> int:
    return max(MIN_EXTRACTION_LIMIT_BYTES, MAX_COMPRESSION_RATIO * compressed_size)


class Archive:
    """`members` maps each path below `path` to its entry, or to None if the entry is not a regular file."""

    def __init__(self, path: str, file: IO[bytes], parent: "Archive | None") -> None:
        self.path, self.parent = path, parent
        self.members: dict[str, Any] = {}
        self.replaced_members: dict[str, list[Any]] = {}  # earlier entries whose path a later entry reuses
        self._lock = threading.Lock()
        self._register_finalizer(file)
        if parent:  # every seek in a compressed member would decompress it from the start
            compressed_file, file = file, self._register_finalizer(cache.open_scratch_file())
            with cache.wrap_disk_space_errors():
                shutil.copyfileobj(compressed_file, file)
        self._compressed_size = file.seek(0, os.SEEK_END)
        self._limit_bytes = self._remaining_bytes = compute_extraction_limit(self._compressed_size)
        file.seek(0)
        signature = file.read(8)
        file.seek(0)
        if signature.lstrip().startswith(b"<"):
            raise InputError(f"{path} is an HTML page, not an archive. Download it again.")
        try:
            self._reader = self._list_zip(file) if signature.startswith(b"PK") else self._list_tar(file, signature)
        except (*CORRUPTION_ERRORS, OSError, ValueError, NotImplementedError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path} is truncated, corrupt or not an archive ({error}). Download it again.") from error

    def get_size(self, path: str) -> int:
        member = self.members[path]
        return member.file_size if isinstance(member, zipfile.ZipInfo) else member.size

    def open(self, path: str) -> IO[bytes]:
        if isinstance(self._reader, zipfile.ZipFile):
            return self._reader.open(self.members[path])
        return cast(IO[bytes], self._reader.extractfile(self.members[path]))

    def read(self, path: str) -> bytes:
        """Return the content of the member `path`. Thread-safe."""
        member = self.members[path]
        if isinstance(self._reader, tarfile.TarFile):
            return self._read_range(member.offset_data, member.size)
        try:
            with self._lock:  # ZipFile counts its open members without a lock
                return self._reader.read(member)
        except (*CORRUPTION_ERRORS, NotImplementedError) as error:
            raise ValueError(f"the archive entry is corrupt ({error})") from error

    def is_ambiguous(self, path: str) -> bool:
        """Return whether several entries with different content have this path."""
        replaced = self.replaced_members.get(path)
        return replaced is not None and len(set(map(self._compute_checksum, [*replaced, self.members[path]]))) > 1

    def _compute_checksum(self, member: Any) -> int | None:
        if isinstance(member, zipfile.ZipInfo):
            return member.CRC
        return zlib.crc32(self._read_range(member.offset_data, member.size)) if member else None

    def _add_member(self, name: str, member: Any) -> None:
        path = self._resolve_member_path(name)
        if path in self.members:
            self.replaced_members.setdefault(path, []).append(self.members[path])
        self.members[path] = member

    def _read_range(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._uncompressed_file.seek(offset)
            return self._uncompressed_file.read(size)

    def _register_finalizer(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self, file.close)
        return file

    def _consume_quota(self, size: int) -> None:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0 or len(self.members) >= MAX_FILE_COUNT:
            raise InputError(
                f"{self.path} exceeds the extraction limit of {self._limit_bytes / 2**30:,.1f} GiB "
                f"({MAX_COMPRESSION_RATIO} times its size, and at least 1 GiB) or {MAX_FILE_COUNT:,} files. "
                "If you trust it, extract it and pass the directory."
            )
        if self.parent:
            self.parent._consume_quota(size)

    def _resolve_member_path(self, name: str) -> str:
        # Windows tools write backslashes.
        return self.path + posixpath.normpath("/" + name.replace("\\", "/").lstrip("/")).replace("/", os.sep)

    def _list_zip(self, file: IO[bytes]) -> zipfile.ZipFile | tarfile.TarFile:
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise InputError(f"{self.path} needs a password. Extract it and pass the directory.")
            if not member.filename.endswith(("/", "\\")):
                self._add_member(_decode_zip_name(member), member)
        self._consume_quota(sum(member.file_size for member in archive.infolist()))
        return archive

    def _list_tar(self, file: IO[bytes], signature: bytes) -> zipfile.ZipFile | tarfile.TarFile:
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if signature.startswith(magic)), None)
        self._uncompressed_file = self._register_finalizer(cache.open_scratch_file()) if decompress else file
        source: Any = _SpooledDecompressor(decompress(file), self._uncompressed_file) if decompress else file
        megabytes, reported, progress = self._compressed_size >> 20, 0, PROGRESS_CALLBACK.get()
        archive = tarfile.open(fileobj=source, mode="r:")  # noqa: SIM115
        end = 0
        for member in archive:
            # Check the declared size before decompressing the member.
            self._consume_quota(member.offset_data + member.size - end)
            end = member.offset_data + member.size
            if progress and megabytes > file.tell() >> 20 > reported:
                progress(reported := file.tell() >> 20, megabytes, _PROGRESS_DESCRIPTION)
            if member.islnk() or member.issym():
                base = posixpath.dirname(member.name) if member.issym() else ""
                target = self.members.get(self._resolve_member_path(posixpath.join(base, member.linkname)))
                self._add_member(member.name, target)
            elif not member.isdir():
                self._add_member(member.name, member if member.isreg() and not member.issparse() else None)
        # tarfile treats a missing or corrupt header as the end of the archive.
        source.seek(archive.offset)
        if source.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        if decompress:
            source.read(1 << 20)  # reading past the padding verifies the checksum
        if progress and reported:
            progress(megabytes, megabytes, _PROGRESS_DESCRIPTION)
        archive.fileobj = self._uncompressed_file
        return archive


class _SpooledDecompressor(io.RawIOBase):
    """A seekable view of a compressed stream, which is decompressed into a file on demand."""

    def __init__(self, compressed_file: IO[bytes], uncompressed_file: IO[bytes]) -> None:
        self._compressed_file, self._uncompressed_file = compressed_file, uncompressed_file
        self._offset = self._copied_bytes = 0

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        if size > MIN_EXTRACTION_LIMIT_BYTES >> 6:
            raise tarfile.ReadError("a header is too long")
        while self._copied_bytes < self._offset + size and (block := self._compressed_file.read(1 << 20)):
            with cache.wrap_disk_space_errors():
                self._uncompressed_file.seek(self._copied_bytes)
                self._copied_bytes += self._uncompressed_file.write(block)
        self._uncompressed_file.seek(self._offset)
        data = self._uncompressed_file.read(size)
        self._offset += len(data)
        return data


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the UTF-8 flag."""
    if member.flag_bits & 0x800 or member.filename.isascii():
        return member.filename
    try:
        return member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
