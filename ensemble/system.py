"""Paths, URLs and hardware properties. This module does not import TensorFlow."""

import math
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ensemble.errors import InputError

# One slash matches, since `Path` drops the second. A single letter is a Windows drive, not a scheme.
_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.:-]+:[/\\]|[\w.-]+@[\w.-]+:", re.IGNORECASE)
# The object stores that support conditional writes, which a lease requires, and the package for each.
BUCKET_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL_PATTERN.match(os.fspath(path)))


def normalize_storage_path(path: Any) -> Any:
    """Normalize a local path or a bucket URL. Errors never include the URL, which may contain credentials."""
    if not is_url(path):
        return normalize_local_path(path)
    protocol, _, rest = os.fspath(path).partition(":")
    segments = [name for name in re.split(r"[/\\]", rest) if name]
    if (protocol := protocol.lower()) not in BUCKET_PACKAGES:
        raise InputError(
            f"Checkpoints cannot be stored at a URL that begins with {protocol}:. Use a directory, or an object store "
            "with conditional writes: s3://, gs:// or az://."
        )
    if not segments or re.search(r"[@?]", rest) or ":" in segments[0] or {".", ".."} & set(segments):
        raise InputError(
            f"The URL must be {protocol}://bucket/prefix, with no @, no ?, and no . or .. segment. Set credentials and "
            "the endpoint in environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    return f"{protocol}://{'/'.join(segments)}"


def normalize_local_path(path: Any) -> Any:
    """Expand ~ in a path or a list of paths, and reject URLs. Return other values, such as arrays, unchanged."""
    if isinstance(path, list | tuple) and path and isinstance(path[0], str | os.PathLike):
        return type(path)(map(normalize_local_path, path))
    if not isinstance(path, str | os.PathLike):
        return path
    text = os.fspath(path)
    if is_url(text):
        redacted_url = re.sub(r"(?<=/)[^/].*@|(?<=\?).*", "***", text)
        raise InputError(f"{redacted_url} is a URL, but a local path is required here.")
    if text.startswith(("~/", "~\\")) or text == "~":
        return Path(text).expanduser() if isinstance(path, Path) else str(Path(text).expanduser())
    return path


def format_relative_path(path: str) -> str:
    """Return `path` relative to the working directory if it is inside it."""
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path


def count_usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores in the CPU affinity mask, capped by the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    process_cgroup = Path(_search_file(r"^0::/(.*)$", "/proc/self/cgroup"))
    limits = [[cgroups / group / "cpu.max"] for group in (process_cgroup, *process_cgroup.parents)]
    limits.append([cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"])
    for files in limits:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def get_cpu_name() -> str:
    """Include the family and model numbers, since virtual machines report one name for many CPU generations."""
    name, family, model = (_read_cpu_info(field) for field in ("model name", "cpu family", "model"))
    return f"{name} ({family}/{model})" if name else platform.processor() or platform.machine()


def has_cpu_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_read_cpu_info("flags").split())


def _read_cpu_info(field: str) -> str:
    return _search_file(rf"^{field}\s*: (.*)$", "/proc/cpuinfo")


@cache
def _search_file(pattern: str, file: str) -> str:
    match = Path(file).exists() and re.search(pattern, Path(file).read_text(), re.MULTILINE)
    return match[1] if match else ""


def get_cache_directory() -> Path:
    # platformdirs reads this variable on some systems only.
    if cache_home := os.environ.get("XDG_CACHE_HOME"):
        return Path(cache_home, "ensemble")
    from platformdirs import user_cache_path

    return user_cache_path("ensemble", appauthor=False)
