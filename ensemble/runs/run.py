"""A run: a checkpoint store with several members, their config and shared files, and its crash recovery."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.checkpoint.files import open_atomic
from ensemble.checkpoint.local_storage import LocalStorage, StoreInUseError
from ensemble.checkpoint.object_store import BucketError
from ensemble.checkpoint.remote_storage import open_storage
from ensemble.checkpoint.retention import RetentionPolicy, apply_step_rules
from ensemble.checkpoint.serialization import decode_document, wrap_read_errors
from ensemble.checkpoint.store import QUARANTINE_DIRECTORY, Store
from ensemble.errors import DamagedCheckpoint, InputError
from ensemble.option_formatting import format_command
from ensemble.options import Step
from ensemble.runs.catalog import RunCatalog, Score, Selection, find_complete_steps
from ensemble.runs.config import RunConfig, RunMetadata, get_ensemble_keys, get_snapshot_steps
from ensemble.runs.retention import RETENTION_RULES

if TYPE_CHECKING:  # these import NumPy, which listing runs does not need
    from ensemble.checkpoint.tensors import Metadata, Tensors
    from ensemble.runs.checkpoint import Checkpoint

METADATA_FILE = "run.json"
SPLITS_FILE, ARRAYS_FILE, TEACHER_FILE = "splits.safetensors", "arrays.safetensors", "teacher.safetensors"
VALIDATION_FILE_PREFIX = "validation-"


class Run(Store[RunCatalog]):
    def __init__(self, location: Path | LocalStorage) -> None:
        super().__init__(location if isinstance(location, LocalStorage) else open_storage(location), RunCatalog)
        self.reload()

    def reload(self) -> None:
        location = self.storage.get_location(METADATA_FILE)
        with wrap_read_errors(location, self._describe_recovery_options):
            self.metadata = decode_document(self.storage.fetch(METADATA_FILE).read_bytes(), RunMetadata, location)

    @property
    def id(self) -> str:
        return self.metadata.id

    @property
    def subdirectories(self) -> list[str]:
        return [f"member-{member}/" for member in range(self.config.members)]

    @property
    def retention(self) -> RetentionPolicy:
        return RetentionPolicy(self.config.keep, self.config.milestones)

    def apply_retention_rules(self, catalog: RunCatalog, retention: RetentionPolicy) -> dict[str, list[CheckpointKey]]:
        run_rules = {reason: rule(self.config, catalog) for reason, rule in RETENTION_RULES.items()}
        return apply_step_rules(catalog.scheduled, retention) | run_rules

    def create_catalog_entry(self, key: CheckpointKey, tensors: "Tensors", metadata: "Metadata") -> RunCatalog:
        from ensemble.runs.checkpoint import Checkpoint

        return RunCatalog(scheduled={key}) if Checkpoint(*key, tensors).is_scheduled else RunCatalog(between={key})

    def find_step(self, step: Step, catalog: RunCatalog) -> tuple[int, list[CheckpointKey]]:
        members = catalog.count_ready_members(self.config)
        number = self.resolve_step(step, catalog, members)
        return number, get_ensemble_keys(self.config, number, members)

    def create_metrics_lookup(self, catalog: RunCatalog) -> Callable[[int], dict[str, Any]]:
        scores = catalog.list_scores(catalog.count_ready_members(self.config))
        accuracies, split = {score.step: score.accuracy for score in scores}, self.metadata.data.scoring_split
        return lambda step: {"ensemble_validation_accuracy": accuracies.get(step), "scored_on": split}

    @property
    def config(self) -> RunConfig:
        return self.metadata.settings

    def update_metadata(self, metadata: RunMetadata) -> None:
        with self.storage.lock_for_edit():
            self.write_document(METADATA_FILE, metadata)
            self.metadata = metadata

    def _describe_recovery_options(self) -> str:
        members = [name for name in self.storage.list_names() if name.startswith("member-")]
        files = [[name for name in self.storage.list_names(member) if name.startswith("step-")] for member in members]
        restore = "It contains the run's configuration: restore it from a backup to recover the run."
        if not any(files):
            return f"{restore} There are no checkpoints, so `runs delete` loses nothing."
        member, names = max(zip(members, files, strict=True), key=lambda pair: max(pair[1], default=""))
        return (
            f"{restore} Without it the run cannot be resumed, but its {sum(map(len, files))} checkpoints are intact "
            f"and open with safetensors.numpy.load_file, e.g. {self.storage.get_location(f'{member}/{max(names)}')}. "
            "Repeating the run's command with another name trains the same weights again."
        )

    def list_files(self) -> list[str]:
        return sorted(name for name in self.storage.list_names() if name.endswith(".safetensors") and name[0] != ".")

    def read_file(self, name: str) -> "Tensors":
        from ensemble.checkpoint.tensors import read_tensors

        return read_tensors(self.storage.fetch(name), self.storage.get_location(name))[0]

    def write_file(self, name: str, tensors: "Tensors") -> None:
        from ensemble.checkpoint.tensors import write_tensors

        with self.storage.lock_for_edit():
            write_tensors(self.directory / name, tensors)
            self.storage.notify_written(name)

    def copy_files(self, source: "Run") -> None:
        """Copy the shared files of `source` into this new run, verifying each so that corruption is not copied."""
        from ensemble.data.migration import migrate_split_tensors

        for name in source.list_files():
            if name.startswith(VALIDATION_FILE_PREFIX):  # for steps that only `source` has reached
                continue
            tensors = source.read_file(name)
            if name == SPLITS_FILE:  # converted, so that format 2's thumbnails are not copied
                self.write_file(name, migrate_split_tensors(tensors))
                continue
            with source.storage.fetch(name).open("rb") as original, open_atomic(self.directory / name, "wb") as copy:
                shutil.copyfileobj(original, copy)

    def verify(self, only: Iterable[CheckpointKey] | None = None) -> Iterator[tuple[str, str | None]]:
        yield from super().verify(only)
        for name in sorted({*self.list_files(), SPLITS_FILE}) if only is None else ():
            try:
                self.read_file(name)
            except DamagedCheckpoint as error:
                yield self.storage.get_location(name), str(error)
            else:
                yield self.storage.get_location(name), None

    def save(self, checkpoint: "Checkpoint") -> None:
        from ensemble.runs.checkpoint import extract_large_validation, store_frozen_weights

        tensors, metadata = store_frozen_weights(self, checkpoint.member, extract_large_validation(self, checkpoint))
        self.commit(checkpoint.key, tensors, {"history": checkpoint.history.to_json(), **metadata})

    def read_checkpoint(self, member: int, step: int) -> "Checkpoint":
        from ensemble.runs.checkpoint import Checkpoint, History, read_frozen_weights

        tensors, metadata = self.load((member, step))
        tensors |= read_frozen_weights(self, metadata)
        return Checkpoint(member, step, tensors, History.from_json(metadata["history"]))

    def list_steps_to_score(self, saved: CheckpointKey | None = None) -> list[int]:
        """Return the complete, unscored steps. With `saved`, check only the steps that it can have completed."""
        config = self.config
        with self.lock():
            catalog = self.get_cached_catalog()
            if saved and saved[1] not in _get_reused_steps(config, saved[0]):
                is_complete = catalog.scheduled.issuperset(get_ensemble_keys(config, saved[1], config.members))
                steps = [saved[1]] if is_complete else []
            else:
                steps = catalog.list_complete_steps(config, config.members, scheduled_only=True)
            return [step for step in steps if not catalog.get_score(step, config.members)]

    def add_score(self, score: Score) -> None:
        self.append_to_catalog(RunCatalog(scores=[score]))

    def add_selection(self, selection: Selection) -> None:
        """Do nothing if the run is currently read-only; the selection is then fitted again on its next use."""
        if not self.storage.is_editable():
            return
        with suppress(BucketError, StoreInUseError), self.edit_catalog() as catalog:
            if set(selection.parts) <= set(catalog.checkpoints):  # a trainer may have pruned them since loading
                catalog.fitted.append(selection)

    def resolve_step(self, step: Step, catalog: RunCatalog, members: int) -> int:
        """Return the number of the complete step `step`, or raise InputError with the available steps."""
        steps = catalog.list_complete_steps(self.config, members)
        if not steps:
            command = self._resume_command
            raise InputError(f"Run {self.name} has no step that every member has saved. Continue it: {command}")
        if step is None:
            return steps[-1]
        if step == "best":
            if best := catalog.find_best_step(self.config, members):
                return best
        elif not str(step).isdecimal():
            raise InputError(f"A step is a number or 'best', not {step!r}.")
        elif int(step) in steps:
            return int(step)
        available = self._describe_available_steps(catalog, members)
        raise InputError(f"Run {self.name} has no step {step} for every member. {available}")

    def read_step(self, step: int, members: int) -> Iterator["Checkpoint"]:
        """Yield the checkpoints of the ensemble at `step`. Raise DamagedCheckpoint at the first corrupt one."""
        for key in get_ensemble_keys(self.config, step, members):
            try:
                yield self.read_checkpoint(*key)
            except DamagedCheckpoint as error:
                catalog = self.read_catalog()
                catalog.remove({key})
                hint = f"This rebuilds a member's latest step: {self._resume_command}"
                raise DamagedCheckpoint(f"{error} {self._describe_available_steps(catalog, members)} {hint}") from error

    def _describe_available_steps(self, catalog: RunCatalog, members: int) -> str:
        steps = find_complete_steps(self.config, members, self.list_stored_keys().intersection(catalog.checkpoints))
        return f"Available steps: {', '.join(map(str, steps)) or 'none'}."

    @property
    def _resume_command(self) -> str:
        root = self.storage.get_location().removesuffix(self.name)[:-1] or "."
        return format_command("train", run=self.name, resume=True, checkpoints=None if root == "checkpoints" else root)


def _get_reused_steps(config: RunConfig, member: int) -> list[int]:
    """Return the member's steps that are also part of later ensemble steps."""
    return [*(phase.steps for phase in config.get_model(member).phases), *get_snapshot_steps(config, member)]


def recover_run(run: Run) -> list[str]:
    """Quarantine corrupt checkpoints so that every member can resume. Return notes for the user."""
    notes = []
    with run.edit_catalog() as catalog:
        listed, stored_keys = catalog.checkpoints, run.list_stored_keys()
        for member in range(run.config.members):
            steps = [step for owner, step in listed if owner == member]
            unusable, errors = _find_unusable_steps(run, catalog, member, steps, stored_keys)
            for step in unusable:
                run.quarantine_checkpoint((member, step), catalog)
            notes += errors
            if steps and steps[-1] in unusable:
                resume_step = max(set(steps) - unusable, default=0)
                notes.append(f"Member {member} is rolled back to step {resume_step}.")
            if any((member, step) in stored_keys for step in unusable):
                notes[-1] += f" Its unusable checkpoints are now in {run.storage.get_location(QUARANTINE_DIRECTORY)}."
        max_step = max(catalog.get_latest_steps(run.config.members))
        catalog.scores = [score for score in catalog.scores if score.step <= max_step]
    return notes


def _find_unusable_steps(
    run: Run, catalog: RunCatalog, member: int, steps: list[int], stored_keys: set[CheckpointKey]
) -> tuple[set[int], list[str]]:
    """Check the snapshots, and the other checkpoints from the latest back to the first valid one."""
    snapshots = get_snapshot_steps(run.config, member)
    unusable: set[int] = set()
    errors, has_valid_checkpoint = [], False
    for step in reversed(steps):
        if has_valid_checkpoint and step not in snapshots and (member, step) in stored_keys:
            continue
        try:  # a kill may occur between a step's second save, with validation, and the catalog update
            catalog.add((member, step), run.read_checkpoint(member, step).is_scheduled)
            has_valid_checkpoint = True
        except DamagedCheckpoint as error:
            errors.append(str(error))
            unusable.add(step)
            if step in snapshots:  # the ensemble needs it, so the member must retrain from before it
                unusable.update(later for later in steps if later > step)
                has_valid_checkpoint = False
    return unusable, errors
