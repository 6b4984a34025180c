"""Find, name, create and summarize the runs in a directory or bucket."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ensemble.checkpoint.catalog import CATALOG_FILE
from ensemble.checkpoint.files import make_directory, write_atomically
from ensemble.checkpoint.remote_storage import open_storage
from ensemble.checkpoint.serialization import encode_document
from ensemble.errors import EnsembleError, InputError
from ensemble.option_formatting import format_option
from ensemble.runs.catalog import RunCatalog
from ensemble.runs.config import RunMetadata
from ensemble.runs.model_names import list_model_names
from ensemble.runs.run import METADATA_FILE, SPLITS_FILE, Run


def format_root(root: Path) -> str:
    return open_storage(root).get_location()


def get_run_directory(root: Path, name: str) -> Path:
    if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*", name) or len(name.encode(errors="replace")) > 200:
        raise InputError(
            f"{name!r} is not a valid run name. A name has 1 to 200 bytes, no / \\ or :, and no leading dot. "
            f"{format_option('checkpoints')} sets the directory."
        )
    return root / name


def list_run_names(root: Path) -> list[str]:
    """Include runs whose run.json is missing, so that they are reported and not silently skipped."""
    names = [name for name in open_storage(root).list_stores(METADATA_FILE, SPLITS_FILE) if not name.startswith(".")]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def open_run(root: Path, name: str | None, *, default_to_latest: bool = True, for_writing: bool = False) -> Run:
    """Open the run `name` or, by default, the latest trained. Without `default_to_latest`, it must be the only run.

    The default skips distilled and diverged runs. With `for_writing` they raise, to avoid modifying the wrong run.
    """
    names = list_run_names(root)
    if name is not None:
        if get_run_directory(root, name).name in names:
            return Run(root / name)
        raise InputError(f"There is no run {name} in {format_root(root)}. Runs there: {', '.join(names) or 'none'}.")
    hint = f"Choose one with {format_option('run')}: {', '.join(names)}."
    if not names:
        flag = format_option("checkpoints")
        raise InputError(f"There is no run in {format_root(root)}. Start one with `train`, or set {flag}.")
    if not default_to_latest and len(names) > 1:
        raise InputError(f"There are several runs. {hint}")
    for candidate in sorted(names, key=lambda name: -_get_training_time(root / name)):
        run = Run(root / candidate)
        reason = "is distilled" if run.metadata.teacher else "has diverged" if run.read_catalog().diverged else None
        if reason is None:
            return run
        if for_writing:
            raise InputError(f"The run trained last, {candidate}, {reason}, so there is no default. {hint}")
    raise InputError(f"A distilled or diverged run is never the default. {hint}")


def _get_training_time(directory: Path) -> float:
    """Fall back to the checkpoints' modification times, and then to the current time."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        storage = open_storage(directory)
        return RunCatalog.parse(storage.fetch(CATALOG_FILE).read_bytes(), storage.get_location(CATALOG_FILE)).trained_at
    run = Run(directory)
    file_names = (run.get_file_name(*key) for key in run.list_stored_keys())
    return max(map(run.storage.get_modification_time, file_names), default=time.time())


def check_name_available(root: Path, name: str) -> None:
    if not _is_name_available(root, name):
        flag = format_option("resume", True)
        raise InputError(f"Run {name} already exists. Continue it with {flag}, or choose another name.")


def _is_name_available(root: Path, name: str) -> bool:
    return open_storage(root).is_name_available(get_run_directory(root, name).name, METADATA_FILE)


def prepare_root(root: Path) -> None:
    """Check that `root` is writable and remove partially created runs. Call it before the slow data loading."""
    open_storage(root).prepare_root()


def create_run(root: Path, logs: Path, name: str | None, metadata: RunMetadata, populate: Callable[[Run], None]) -> Run:
    """Create the run atomically: a killed process leaves a complete run or none."""

    def build(directory: Path) -> None:
        make_directory(directory)
        write_atomically(directory / METADATA_FILE, encode_document(metadata, indent=1))
        run = Run(directory)
        run.append_to_catalog(RunCatalog())
        populate(run)
        run.append_to_catalog(RunCatalog(trained_at=time.time()))

    names = _iter_available_names(root, logs, name)
    return Run(open_storage(root).create_store(names, build, METADATA_FILE, wait=name is not None))


def _iter_available_names(root: Path, logs: Path, name: str | None) -> Iterator[str]:
    """A generator, so that the names are checked while `create_store` holds the lock."""
    if name is not None:
        check_name_available(root, name)
        yield name
        return
    # Start above the highest number, because branches and students may still refer to a deleted run's name.
    numbers = [int(run[4:]) for run in list_run_names(root) if re.fullmatch(r"run-[0-9]{1,9}", run)]
    numbered = (f"run-{number}" for number in itertools.count(max(numbers, default=0) + 1))
    yield from (name for name in numbered if not (logs / name).exists() and _is_name_available(root, name))


def summarize_runs(root: Path) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(16) as pool:  # in a bucket, each run takes a few round trips
        return list(pool.map(_try_summarize_run, (root / name for name in list_run_names(root))))


def _try_summarize_run(directory: Path) -> dict[str, Any]:
    try:
        return summarize_run(Run(directory))
    except EnsembleError as error:  # one unreadable run must not hide the others
        return {"run": directory.name, "members": None, "step": None, "state": "unreadable", "error": str(error)}


def summarize_run(run: Run) -> dict[str, Any]:
    with run.lock():
        catalog, metadata = run.read_catalog(), run.metadata
        size = sum(run.get_sizes(run.list_stored_keys()).values()) + sum(map(run.storage.get_size, run.list_files()))
    config = metadata.settings
    members = catalog.count_ready_members(config)
    scores = catalog.list_scores(members)
    if run.storage.has_writer():
        state = "training"
    elif catalog.diverged:
        state = "diverged"
    else:
        state = "stopped" if catalog.list_unfinished_members(config) else "finished"
    origins = {name: getattr(metadata, name) for name in ("parent", "teacher", "initialised_from")}
    date = datetime.fromtimestamp(catalog.trained_at).astimezone() if catalog.trained_at else None
    return {
        "run": run.name,
        "models": list_model_names(config),
        "data": metadata.data.sources[0] if metadata.data.sources else "arrays",
        "trained_at": date and date.isoformat(timespec="seconds"),
        "members": config.members,
        "step": max(catalog.list_complete_steps(config, members), default=0),
        "steps": max(config.total_steps_by_member),
        "state": state,
        "validation_accuracy": scores[-1].accuracy if scores else None,
        "scored_on": metadata.data.scoring_split,
        "bytes": size,
        **{name: origin and {"run": origin.run, "step": origin.step} for name, origin in origins.items()},
    }
