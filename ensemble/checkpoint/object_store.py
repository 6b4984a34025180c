"""Objects in a bucket, accessed through fsspec. Error messages never contain credentials."""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

from ensemble.errors import EnsembleError, InputError
from ensemble.system import BUCKET_PACKAGES, is_url, normalize_storage_path

RETRY_TIMEOUT_SECONDS = 60.0
FIRST_CONTACT_TIMEOUT_SECONDS = 3.0  # until a request has succeeded, so that a wrong endpoint is reported promptly
FIRST_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.1, 2.0
_reached_protocols: set[str] = set()
_SECRET_VARIABLES = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_.*(KEY|KEY_ID|SECRET|TOKEN|CONNECTION_STRING)")
_SECRET_TEXT = re.compile(r"(?<=//)[^/\s]+(?=@)|(?<=\?)\S+|\bA[KS]IA[0-9A-Z]{12,}")


class BucketError(EnsembleError):
    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


@dataclass(frozen=True)
class Bucket:
    """An object or a prefix. Every method retries transient errors, so a write may be applied more than once."""

    protocol: str
    prefix: str  # includes the bucket name
    before_attempt: Callable[[], None] | None = field(default=None, compare=False)  # may raise to cancel a request

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> "Bucket | None":
        """Return None for a local path."""
        return cls(*normalize_storage_path(location).split("://")) if is_url(location) else None

    def __str__(self) -> str:
        return f"{self.protocol}://{self.prefix}"

    def __truediv__(self, name: str) -> "Bucket":
        return replace(self, prefix=f"{self.prefix}/{name}".rstrip("/"))

    def list_objects(self) -> dict[str, tuple[int, str]]:
        """Return the size and ETag of every object under the prefix, by relative name."""
        objects = self._list_entries(is_recursive=True)
        return {name: (entry["size"], entry.get("ETag") or entry.get("etag", "")) for name, entry in objects.items()}

    def list_sizes(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self.list_objects().items()}

    def list_children(self) -> list[str]:
        with suppress(FileNotFoundError):
            return list(self._list_entries(is_recursive=False))
        return []

    def check_exists(self) -> None:
        """Raise InputError if the bucket does not exist."""
        try:
            self._list_entries(is_recursive=False)
        except FileNotFoundError:
            name = self.prefix.partition("/")[0]
            raise InputError(f"There is no bucket {self.protocol}://{name}. Create it first.") from None
        except BucketError as error:
            if error.is_transient:  # otherwise the credentials may be valid only for a longer prefix
                raise

    def read(self, byte_count: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError):  # max_concurrency=1 avoids a HEAD request for the size
            return bytes(self._read(lambda client: client.cat_file(self.prefix, end=byte_count, max_concurrency=1)))
        return None

    def download(self, path: Path) -> None:
        self._read(lambda client: client.get_file(self.prefix, str(path)), is_transfer=True)

    def write(self, content: bytes, mode: str = "overwrite") -> str | None:
        """Return the version id in a versioned S3 bucket. With mode="create", an existing object is a BucketError."""
        response = self._call("write", lambda client: client.pipe_file(self.prefix, content, mode=mode))
        version_id = response.get("VersionId") if isinstance(response, dict) else None
        return None if version_id == "null" else version_id  # while versioning is suspended, all writes have this id

    def upload(self, path: Path) -> None:
        self._call("write", lambda client: client.put_file(str(path), self.prefix), is_transfer=True)

    def copy_to(self, target: "Bucket") -> None:
        def copy(client: Any) -> None:
            if BUCKET_PACKAGES[self.protocol] != "adlfs":
                return client.cp_file(self.prefix, target.prefix)
            with client.open(self.prefix) as source, client.open(target.prefix, "wb") as destination:
                shutil.copyfileobj(source, destination)  # adlfs's cp_file returns before the copy is complete

        self._call("write", copy, is_transfer=True)

    def delete(self, version_id: str | None = None) -> None:
        options = {"VersionId": version_id} if version_id else {}
        with suppress(FileNotFoundError):
            self._call("delete", lambda client: client.rm_file(self.prefix, **options))

    def _list_entries(self, is_recursive: bool) -> dict[str, dict]:
        """List by relative name. Raise FileNotFoundError if the bucket does not exist."""
        bucket_name, _, key_prefix = f"{self.prefix}/".partition("/")

        def list_prefix(client: Any) -> Any:
            # Given an empty directory's path instead of prefix=, s3fs and gcsfs send requests outside of it.
            if (package := BUCKET_PACKAGES[self.protocol]) == "adlfs":
                with suppress(FileNotFoundError):
                    if not is_recursive:
                        return client.ls(self.prefix, detail=True)
                    found = client.find(self.prefix, detail=True)
                    return found.values() if isinstance(found, dict) else []  # a list if the prefix is an object
                client.info(bucket_name)  # adlfs raises the same error for an empty prefix and a missing container
                return []
            if is_recursive:
                return client.find(bucket_name, prefix=key_prefix, detail=True).values()
            if package == "s3fs" and key_prefix:
                return client.find(bucket_name, prefix=key_prefix, detail=True, maxdepth=1, withdirs=True).values()
            return client.ls(bucket_name, detail=True, **({"prefix": key_prefix} if key_prefix else {}))

        entries = [entry for entry in self._call("list", list_prefix) if entry["name"].startswith(f"{self.prefix}/")]
        by_name = {entry["name"].removeprefix(f"{self.prefix}/"): entry for entry in entries}
        return {name: entry for name, entry in by_name.items() if not {"", ".", ".."} & set(re.split(r"[/\\]", name))}

    def _read(self, request: Callable[[Any], Any], is_transfer: bool = False) -> Any:
        try:
            return self._call("read", request, is_transfer)
        except BucketError as error:
            # S3 answers 403 for a missing key if the credentials may not list the whole bucket.
            parent, _, name = self.prefix.rpartition("/")
            if not error.is_transient and name not in replace(self, prefix=parent).list_children():
                raise FileNotFoundError(name) from None
            raise

    def _call(self, operation: str, request: Callable[[Any], Any], is_transfer: bool = False) -> Any:
        """Call `request` with the filesystem, and retry transient errors with exponential backoff."""
        deadline, delay_seconds = inf, FIRST_RETRY_DELAY_SECONDS
        while True:
            if self.before_attempt:
                self.before_attempt()
            try:
                result = request(_get_filesystem(self.protocol, is_transfer))
            except ImportError:
                package = BUCKET_PACKAGES[self.protocol]
                extra = 'the s3 extra, `pip install ".[s3]"`, or ' if package == "s3fs" else ""
                message = f"{self.protocol}:// needs {package}. Install {extra}`pip install {package}`."
                raise InputError(message) from None
            except Exception as error:  # each fsspec backend has different exception types
                if isinstance(error, FileNotFoundError) and operation != "write":
                    raise
                # The timeout starts at the first failure, because one attempt can take longer than it.
                is_reached, is_transient = self.protocol in _reached_protocols, _is_transient(error)
                timeout_seconds = RETRY_TIMEOUT_SECONDS if is_reached else FIRST_CONTACT_TIMEOUT_SECONDS
                deadline = min(deadline, time.monotonic() + timeout_seconds)
                if not is_transient or time.monotonic() > deadline:
                    cause = _redact_secrets(str(getattr(error, "strerror", None) or error) or type(error).__name__)
                    raise BucketError(f"Cannot {operation} {self}: {cause.rstrip('.')}.", is_transient) from None
            else:
                _reached_protocols.add(self.protocol)
                return result
            time.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RETRY_DELAY_SECONDS)


def _is_transient(error: Exception) -> bool:
    response = getattr(error.__cause__, "response", None)
    response = response if isinstance(response, dict) else {}  # botocore's, which s3fs wraps
    if response.get("Error", {}).get("Code") == "NoSuchUpload":  # completed, but the response was lost
        return True
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return not (
        isinstance(error, PermissionError | FileNotFoundError | FileExistsError)
        or (status or getattr(error, "status_code", None) or getattr(error, "code", None)) in (401, 403, 412, 501)
        or getattr(error, "errno", None) == errno.ENOSPC
        or "Credential" in type(error).__name__
        or str(error).startswith("Forbidden")  # gcsfs's 403 is a plain OSError
    )


def _get_filesystem(protocol: str, is_transfer: bool) -> Any:
    """File transfers have their own instance and connection pool, so that they cannot delay a lease renewal."""
    import fsspec

    options = {"use_listings_cache": False, "max_paths": int(is_transfer)}  # max_paths only separates the instances
    if BUCKET_PACKAGES[protocol] != "s3fs":
        return fsspec.filesystem(protocol, **options)
    # By default botocore and s3fs each retry five times, which takes minutes. A transfer keeps some of botocore's
    # retries, which repeat one part instead of the whole file.
    retries = {"mode": "standard", "total_max_attempts": 3 if is_transfer else 1}
    user_config = fsspec.config.apply_config(fsspec.get_filesystem_class("s3"), {}).get("config_kwargs") or {}
    filesystem = fsspec.filesystem("s3", config_kwargs={"retries": retries, **user_config}, **options)
    filesystem.retries = 1
    return filesystem


def _redact_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET_VARIABLES.fullmatch(name):
            text = text.replace(value, "***")
    return _SECRET_TEXT.sub("***", text)
