"""`Store`: checkpoints and their catalog, the base class of a run and of a CheckpointManager's directory.

A checkpoint is durable before the catalog lists it, and is removed from the catalog before it is deleted, so a kill
at any point leaves a resumable store. Every change is made here, under the storage lock.
"""

import itertools
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble.checkpoint.catalog import CATALOG_FILE, Catalog, CheckpointKey
from ensemble.checkpoint.files import append_durably, make_directory, write_atomically
from ensemble.checkpoint.local_storage import LocalStorage, StoreInUseError
from ensemble.checkpoint.retention import RetentionPolicy, collect_retention_reasons
from ensemble.checkpoint.serialization import encode_document, wrap_read_errors
from ensemble.errors import DamagedCheckpoint, EnsembleError, InputError
from ensemble.options import Step

if TYPE_CHECKING:  # imports NumPy, which a listing does not need
    from ensemble.checkpoint.tensors import Metadata, Tensors

QUARANTINE_DIRECTORY = "set-aside"
CHECKPOINT_NAME_PATTERN = re.compile(r"step-(\d{7}|[1-9]\d{7,})\.safetensors")
_MAX_REWRITTEN_ENTRIES = 200  # a catalog up to this size is rewritten at every change, so it stays one JSON document


class Store[C: Catalog](ABC):
    def __init__(self, storage: LocalStorage, catalog_type: type[C]) -> None:
        self.storage, self._catalog_type = storage, catalog_type
        self.directory, self.name = storage.path, storage.path.name
        self._cached_catalog: tuple[object, C] | None = None  # file signature and contents after the last write
        self._appended_line_count = 0

    @property
    @abstractmethod
    def id(self) -> str:
        """The identifier in every checkpoint's header, which detects a file from another store."""

    @property
    @abstractmethod
    def subdirectories(self) -> list[str]:
        """The file name prefix of each member: a directory with a trailing slash, or "" for the top level."""

    @property
    @abstractmethod
    def retention(self) -> RetentionPolicy: ...

    @abstractmethod
    def reload(self) -> None:
        """Reread the files that define `id`, `subdirectories` and `retention`."""

    @abstractmethod
    def apply_retention_rules(self, catalog: C, retention: RetentionPolicy) -> dict[str, list[CheckpointKey]]:
        """Return the retained keys by rule name."""

    @abstractmethod
    def create_catalog_entry(self, key: CheckpointKey, tensors: "Tensors", metadata: "Metadata") -> C: ...

    @abstractmethod
    def find_step(self, step: Step, catalog: C) -> tuple[int, list[CheckpointKey]]:
        """Return the number and the keys of `step`, or raise an error that lists the available steps."""

    @abstractmethod
    def create_metrics_lookup(self, catalog: C) -> Callable[[int], dict[str, Any]]:
        """Return a function from a step to its metrics in a listing."""

    def is_foreign(self, key: CheckpointKey, is_listed: bool) -> bool:
        """Return whether another program wrote the file of `key`. Such a file is never replaced, moved or deleted."""
        return False

    def get_file_name(self, member: int, step: int) -> str:
        return f"{self.subdirectories[member]}step-{step:07d}.safetensors"

    def get_path(self, member: int, step: int) -> Path:
        return self.directory / self.get_file_name(member, step)

    def get_location(self, member: int, step: int) -> str:
        return self.storage.get_location(self.get_file_name(member, step))

    def list_stored_keys(self) -> set[CheckpointKey]:
        with self.lock():
            return {
                (member, int(match[1]))
                for member, subdirectory in enumerate(self.subdirectories)
                for match in map(CHECKPOINT_NAME_PATTERN.fullmatch, self.storage.list_names(subdirectory))
                if match
            }

    def get_sizes(self, keys: Iterable[CheckpointKey]) -> dict[CheckpointKey, int]:
        return {key: self.storage.get_size(self.get_file_name(*key)) for key in sorted(keys)}

    def lock(self) -> AbstractContextManager[None]:
        return self.storage.lock()

    def write_document(self, name: str, document: Any) -> None:
        """Write a dataclass as the JSON file `name`. Call it inside `storage.lock_for_edit()`."""
        write_atomically(self.directory / name, encode_document(document, indent=1))
        self.storage.notify_written(name)

    @contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Hold the writer lock. All saves are durable when the block ends."""
        with self.storage.acquire_writer_lock():
            with self.lock():
                self.storage.remove_partial_files(self.subdirectories)
                self.reload()
            with self.storage.serve_requests({"pin": self.pin, "unpin": self.unpin}):
                yield

    def load(self, key: CheckpointKey) -> "tuple[Tensors, Metadata]":
        from ensemble.checkpoint.tensors import read_tensors

        location = self.get_location(*key)
        tensors, metadata = read_tensors(self.storage.fetch(self.get_file_name(*key)), location)
        if not self._get_identity(key).items() <= metadata.items():
            raise DamagedCheckpoint(f"{location} was replaced by a checkpoint of another run, member or step.")
        return tensors, metadata

    def commit(self, key: CheckpointKey, tensors: "Tensors", metadata: "Metadata") -> None:
        from ensemble.checkpoint.tensors import write_tensors

        self.storage.wait_for_backlog()
        with self.storage.lock_for_edit():
            catalog, path = self.get_cached_catalog(), self.get_path(*key)
            make_directory(path.parent)
            write_tensors(path, tensors, metadata | self._get_identity(key))
            self.storage.notify_written(self.get_file_name(*key))
            added = self.create_catalog_entry(key, tensors, metadata)
            added.trained_at = time.time()
            self._record_change(catalog, added)

    def _get_identity(self, key: CheckpointKey) -> dict[str, str]:
        return {"run_id": self.id, "member": str(key[0]), "step": str(key[1])}

    def get_integrity_error(self, key: CheckpointKey) -> str | None:
        try:
            self.load(key)
        except DamagedCheckpoint as error:
            return str(error)
        return None

    def quarantine_checkpoint(self, key: CheckpointKey, catalog: C) -> None:
        """Move a checkpoint to QUARANTINE_DIRECTORY and remove it from `catalog`. Call it inside `edit_catalog`."""
        if key in self.list_stored_keys() and not self.is_foreign(key, is_listed=True):
            stem = self.get_file_name(*key).removesuffix(".safetensors").replace("/", "-")
            existing_names = self.storage.list_names(QUARANTINE_DIRECTORY)
            names = (f"{stem}.{index}.damaged" for index in itertools.count(1))
            name = next(name for name in names if name not in existing_names)
            self.storage.move(self.get_file_name(*key), f"{QUARANTINE_DIRECTORY}/{name}")
        catalog.remove({key})

    def verify(self, only: Iterable[CheckpointKey] | None = None) -> Iterator[tuple[str, str | None]]:
        """Yield each checkpoint's location and integrity error. Saving and pruning may run concurrently."""
        for key in sorted(only or self.read_catalog().checkpoints):
            error_message = self.get_integrity_error(key)
            self.storage.evict(self.get_file_name(*key))
            if error_message is None or key in self.read_catalog().checkpoints:
                yield self.get_location(*key), error_message

    def get_retention_reasons(
        self, catalog: C, policy: RetentionPolicy | None = None
    ) -> dict[CheckpointKey, list[str]]:
        keys_by_rule = self.apply_retention_rules(catalog, policy or self.retention)
        return collect_retention_reasons(catalog.scheduled | catalog.between, keys_by_rule)

    def prune(self, retention: RetentionPolicy | None = None, dry_run: bool = False) -> dict[CheckpointKey, int]:
        """Delete the checkpoints that no rule retains, and return their sizes in bytes."""
        retention = retention or self.retention
        with self.lock() if dry_run else self.storage.lock_for_edit():
            catalog = self.get_cached_catalog()
            if not retention.keep and not catalog.between:
                return {}
            existing = catalog  # a missing file must not displace an older checkpoint
            if missing_keys := set(catalog.checkpoints) - self.list_stored_keys():
                existing = self.read_catalog()
                existing.remove(missing_keys)
            expired_keys = set(existing.checkpoints) - self.get_retention_reasons(existing, retention).keys()
            sizes = self.get_sizes(key for key in expired_keys if not self.is_foreign(key, is_listed=True))
            if expired_keys and not dry_run:
                self._record_change(catalog, expired_keys)  # after a kill here, the next pruning deletes the files
                self.storage.remove(self.get_file_name(*key) for key in sizes)
            return sizes

    def verify_latest_checkpoints(self) -> None:
        """Raise before manual pruning if a latest checkpoint is corrupt: an older one may be the only valid one."""
        catalog = self.read_catalog()
        for key in {*dict(sorted(catalog.scheduled)).items(), *dict(catalog.checkpoints).items()}:
            if error_message := self.get_integrity_error(key):
                raise DamagedCheckpoint(f"{error_message} Nothing was pruned. Resume training to repair the run.")

    def pin(self, step: Step) -> int:
        return self._update_pins("pin", self._pin, step)

    def unpin(self, step: Step) -> int:
        return self._update_pins("unpin", self._unpin, step)

    def _update_pins(self, action: str, change: Callable[[Step, C], int], step: Step) -> int:
        try:
            with self.edit_catalog() as catalog:
                return change(step, catalog)
        except StoreInUseError:
            step_number = change(step, self.read_catalog())  # raises the errors that the writer would raise
            self.storage.send_request(action, step_number)
            if (step_number in self.read_catalog().pins) != (action == "pin"):
                raise EnsembleError(f"The process training {self.name} did not {action} step {step_number}.") from None
            return step_number

    def _pin(self, step: Step, catalog: C) -> int:
        step_number, keys = self.find_step(step, catalog)
        for key in keys:
            self.load(key)
        catalog.pins = sorted({*catalog.pins, step_number})
        return step_number

    def _unpin(self, step: Step, catalog: C) -> int:
        step_number = int(str(step)) if str(step).isdecimal() else self.find_step(step, catalog)[0]
        if step_number not in catalog.pins:
            pinned = ", ".join(map(str, catalog.pins)) or "none"
            raise InputError(f"Step {step_number} of {self.name} is not pinned. Pinned steps: {pinned}.")
        catalog.pins.remove(step_number)
        return step_number

    def read_catalog(self) -> C:
        """Return a mutable copy of the stored catalog, plus any valid checkpoint that it does not list."""
        with self.lock():
            self.reload()
            location, exists = self.storage.get_location(CATALOG_FILE), CATALOG_FILE in self.storage.list_names()
            with wrap_read_errors(location, lambda: "Delete it to have it rebuilt from the checkpoints."):
                content = self.storage.fetch(CATALOG_FILE).read_bytes() if exists else None
                catalog = self._catalog_type() if content is None else self._catalog_type.parse(content, location)
            for key in self._find_unlisted_keys(catalog):
                with suppress(DamagedCheckpoint):  # not a file that this store wrote
                    catalog.merge(self.create_catalog_entry(key, *self.load(key)))
            if not exists:  # the pins were lost too, so pin every step that no permanent rule retains
                reasons = self.get_retention_reasons(catalog)
                catalog.pins = sorted({key[1] for key in catalog.scheduled if {*reasons.get(key, ())} <= {"unscored"}})
            return catalog

    def _find_unlisted_keys(self, catalog: C) -> list[CheckpointKey]:
        """Return the checkpoints that a kill left unlisted or that a user copied in."""
        keys = self.list_stored_keys() - catalog.scheduled - catalog.between
        if keys and self.storage.has_delayed_deletions():  # a member's latest step is never pruned
            latest_steps = dict(catalog.checkpoints)
            keys = {(member, step) for member, step in keys if step > latest_steps.get(member, -1)}
        return [key for key in keys if not self.is_foreign(key, is_listed=False)]

    def get_cached_catalog(self) -> C:
        """Return the catalog, rereading it only if another process has changed it. Call it under the lock."""
        if self._cached_catalog and self._cached_catalog[0] == self._get_catalog_signature():
            return self._cached_catalog[1]
        return self.read_catalog()

    @contextmanager
    def edit_catalog(self) -> Iterator[C]:
        with self.storage.lock_for_edit():
            catalog = self.read_catalog()
            yield catalog
            self._write_catalog(catalog, None)
            self._cached_catalog = None  # the caller can still mutate it

    def append_to_catalog(self, added: C) -> None:
        with self.storage.lock_for_edit():
            self._record_change(self.get_cached_catalog(), added)

    def _record_change(self, catalog: C, change: C | set[CheckpointKey]) -> None:
        """Apply `change` in amortized constant time: append it, and write a snapshot only once the log is long."""
        is_cached, self._cached_catalog = self._cached_catalog and self._cached_catalog[1] is catalog, None
        catalog.remove(change) if isinstance(change, set) else catalog.merge(change)
        line = json.dumps(sorted(change)).encode() if isinstance(change, set) else encode_document(change)
        should_append = is_cached and catalog.entry_count > max(_MAX_REWRITTEN_ENTRIES, self._appended_line_count * 2)
        self._write_catalog(catalog, line if should_append else None)

    def _write_catalog(self, catalog: C, line: bytes | None) -> None:
        if line is None:
            write_atomically(self.directory / CATALOG_FILE, encode_document(catalog) + b"\n")
        else:
            append_durably(self.directory / CATALOG_FILE, line + b"\n")
        self._appended_line_count = 0 if line is None else self._appended_line_count + 1
        self._cached_catalog = self._get_catalog_signature(), catalog
        self.storage.notify_written(CATALOG_FILE)

    def _get_catalog_signature(self) -> object:
        with suppress(FileNotFoundError):
            status = (self.directory / CATALOG_FILE).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None
