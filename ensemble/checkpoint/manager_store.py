"""The store of a CheckpointManager: the checkpoints of a single member, with the metrics of each step."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from ensemble.checkpoint.catalog import Catalog, CheckpointKey
from ensemble.checkpoint.local_storage import LocalStorage
from ensemble.checkpoint.remote_storage import open_storage
from ensemble.checkpoint.retention import RetentionPolicy, apply_step_rules, select_best_steps
from ensemble.checkpoint.serialization import decode_document, wrap_read_errors
from ensemble.checkpoint.store import CHECKPOINT_NAME_PATTERN, Store
from ensemble.errors import EnsembleError, InputError
from ensemble.options import PathLike, Step

if TYPE_CHECKING:
    from ensemble.checkpoint.tensors import Metadata, Tensors

POLICY_FILE = "manager.json"
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


@dataclass(frozen=True)
class ManagerPolicy:
    """The contents of manager.json, stored so that `checkpoints prune` applies the manager's policy."""

    keep: int = 10
    milestones: bool = True
    best: str | None = None  # a metric's name
    mode: str = "min"


@dataclass
class ManagerCatalog(Catalog):
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # by str(step), since JSON keys are strings

    def merge(self, added: Self) -> None:
        super().merge(added)
        self.metrics |= added.metrics

    def remove(self, keys: set[CheckpointKey]) -> None:
        super().remove(keys)
        for _, step in keys:
            self.metrics.pop(str(step), None)

    @property
    def steps(self) -> list[int]:
        return sorted(step for _, step in self.scheduled)

    @property
    def metric_names(self) -> list[str]:
        return sorted(set().union(*self.metrics.values()))

    def find_best_candidates(self, policy: ManagerPolicy) -> list[int]:
        """Return the best step of each metric that never occurs with `policy.best`, which may be a misspelling."""
        if policy.best is None:
            return []
        distinct_names = {name for metrics in self.metrics.values() if policy.best in metrics for name in metrics}
        names = set(self.metric_names) - distinct_names
        return [step for name in names for step in self.find_best_steps(replace(policy, best=name))]

    def find_best_steps(self, policy: ManagerPolicy) -> list[int]:
        sign = 1 if policy.mode == "max" else -1
        values = {int(step): metrics[policy.best] for step, metrics in self.metrics.items() if policy.best in metrics}
        return select_best_steps({step: sign * value for step, value in values.items()})


class ManagerStore(Store[ManagerCatalog]):
    """The `id` is constant, so that checkpoints can be copied between directories and outlive manager.json."""

    def __init__(self, storage: LocalStorage) -> None:
        super().__init__(storage, ManagerCatalog)
        self.reload()

    def reload(self) -> None:
        location = self.storage.get_location(POLICY_FILE)
        with self.lock(), wrap_read_errors(location, lambda: "It contains only the retention policy: delete it."):
            names = self.storage.list_names()
            if POLICY_FILE in names:
                self.policy = decode_document(self.storage.fetch(POLICY_FILE).read_bytes(), ManagerPolicy, location)
            else:  # keep all checkpoints whose policy is lost
                has_checkpoints = any(map(CHECKPOINT_NAME_PATTERN.fullmatch, names))
                self.policy = ManagerPolicy(keep=0) if has_checkpoints else ManagerPolicy()

    @property
    def id(self) -> str:
        return "manager"

    @property
    def subdirectories(self) -> list[str]:
        return [""]

    @property
    def retention(self) -> RetentionPolicy:
        return RetentionPolicy(self.policy.keep, self.policy.milestones)

    def apply_retention_rules(
        self, catalog: ManagerCatalog, retention: RetentionPolicy
    ) -> dict[str, list[CheckpointKey]]:
        retained = apply_step_rules(catalog.scheduled, retention)
        retained["best"] = [(0, step) for step in catalog.find_best_steps(self.policy)]
        retained["best candidate"] = [(0, step) for step in catalog.find_best_candidates(self.policy)]
        retained["pinned"] = [(0, step) for step in catalog.pins]
        return retained

    def create_catalog_entry(self, key: CheckpointKey, tensors: "Tensors", metadata: "Metadata") -> ManagerCatalog:
        return ManagerCatalog(scheduled={key}, metrics={str(key[1]): json.loads(metadata["metrics"])})

    def is_foreign(self, key: CheckpointKey, is_listed: bool) -> bool:
        name = self.get_file_name(*key)
        if not self.storage.exists(name):
            return False
        header_size = int.from_bytes(self.storage.read_prefix(name, 8), "little")
        try:
            header = json.loads(self.storage.read_prefix(name, 8 + header_size * (header_size < _MAX_HEADER_BYTES))[8:])
            metadata = dict(header.get("__metadata__") or {})
        except (ValueError, TypeError, AttributeError):  # a corrupt checkpoint if the catalog lists it
            return not is_listed
        return metadata.get("run_id") != self.id or (not is_listed and metadata.get("step") != str(key[1]))

    def check_replaceable(self, step: int) -> None:
        """Raise InputError if saving step would overwrite a file that no manager wrote."""
        key = (0, step)
        if self.storage.exists(self.get_file_name(*key)):  # the lock would wait for the write in progress
            with self.lock():
                if self.is_foreign(key, key in self.get_cached_catalog().scheduled):
                    conflict = f"exists and is not a CheckpointManager checkpoint of step {step}"
                    raise InputError(f"{self.get_location(*key)} {conflict}. Move that file, or use another directory.")

    def commit_step(self, step: int, tensors: "Tensors", structure: str, metrics: dict[str, float]) -> None:
        """Write a checkpoint. If step is already saved, it retains the metrics that `metrics` omits."""
        try:
            self.check_replaceable(step)
            with self.lock():
                metrics = self.get_cached_catalog().metrics.get(str(step), {}) | metrics
            self.commit((0, step), tensors, {"metrics": json.dumps(metrics), "state": structure})
        except EnsembleError as error:
            raise EnsembleError(f"Step {step} was not saved. {error}") from error

    def find_step(self, step: Step, catalog: ManagerCatalog) -> tuple[int, list[CheckpointKey]]:
        steps, location = catalog.steps, self.storage.get_location()
        if step is None:
            matches = steps[-1:]
        elif str(step) == "best":
            matches = catalog.find_best_steps(self.policy)
        elif str(step).isdecimal():
            matches = [int(step)] if int(step) in steps else []
        else:
            raise InputError(f"`step` must be a number or 'best'. Received: {step!r}.")
        if matches:
            return matches[0], [(0, matches[0])]
        if step == "best":
            cause = f"no step has the metric {self.policy.best!r}" if self.policy.best else "`best` is not set"
            raise InputError(f"{location} has no best step: {cause}. Metrics: {catalog.metric_names}.")
        available = "…, " * (len(steps) > 50) + (", ".join(map(str, steps[-50:])) or "none")
        requested = "step" if step is None else f"step {step}"
        raise InputError(f"{location} has no {requested}. Available steps: {available}.")

    def create_metrics_lookup(self, catalog: ManagerCatalog) -> Callable[[int], dict[str, Any]]:
        def get_metrics(step: int) -> dict[str, Any]:
            metrics = catalog.metrics.get(str(step), {})
            return {"metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()}}

        return get_metrics

    def set_policy(self, policy: ManagerPolicy) -> None:
        with self.storage.lock_for_edit():
            self.write_document(POLICY_FILE, policy)
            self.policy = policy
            self.append_to_catalog(ManagerCatalog())


def find_manager_store(location: PathLike) -> ManagerStore | None:
    """Return None if no manager has saved at `location`."""
    storage = open_storage(location)
    names = storage.list_top_level()
    return ManagerStore(storage) if POLICY_FILE in names or any(map(CHECKPOINT_NAME_PATTERN.fullmatch, names)) else None
