"""A member's checkpoint, with its frozen weights and large validation outputs stored in separate files."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.checkpoint.tensors import Tensors
from ensemble.errors import DamagedCheckpoint, EnsembleError
from ensemble.runs.run import VALIDATION_FILE_PREFIX, Run

MetricRecord = tuple[int, float, float]  # step, loss, accuracy
VALIDATION_PROBABILITIES_KEY = "validation/probabilities"
VALIDATION_DIGEST_KEY = "validation/name"  # replaces probabilities larger than `MAX_INLINE_VALIDATION_BYTES`
MAX_INLINE_VALIDATION_BYTES = 1 << 20
FROZEN_FILE_KEY = "frozen"  # the metadata key for the name of the frozen weights file
_MAX_RECORDS, _RECENT_RECORDS = 500, 50


@dataclass(frozen=True)
class History:
    """A member's learning curves. Every checkpoint stores them, so they survive a resume or a branch."""

    training: tuple[MetricRecord, ...] = ()
    validation: tuple[MetricRecord, ...] = ()
    unfinished: MetricRecord = (0, 0.0, 0.0)  # step count, loss sum and accuracy sum since the last training record

    def with_step(self, loss: float, accuracy: float) -> "History":
        count, losses, accuracies = self.unfinished
        return History(self.training, self.validation, (count + 1, losses + loss, accuracies + accuracy))

    def with_record(self, step: int) -> "History":
        """Append a training record with the means since the previous one."""
        count, losses, accuracies = self.unfinished
        if not count:
            return self
        record = (step, round(losses / count, 6), round(accuracies / count, 6))
        return History((*self.training, record), self.validation)

    def to_json(self) -> str:
        history = History(_downsample_records(self.training), _downsample_records(self.validation), self.unfinished)
        return json.dumps(vars(history), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "History":
        document = json.loads(text)
        training, validation = (tuple(map(tuple, document[name])) for name in ("training", "validation"))
        return cls(training, validation, tuple(document["unfinished"]))


@dataclass(frozen=True)
class Checkpoint:
    member: int
    step: int
    tensors: Tensors
    history: History = History()

    @property
    def key(self) -> CheckpointKey:
        return self.member, self.step

    @property
    def is_scheduled(self) -> bool:
        """False for a save between scheduled steps, which skips validation."""
        return VALIDATION_PROBABILITIES_KEY in self.tensors or VALIDATION_DIGEST_KEY in self.tensors

    @property
    def weights(self) -> Tensors:
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith("model/")}


def _downsample_records(records: tuple[MetricRecord, ...]) -> tuple[MetricRecord, ...]:
    """Bound the size of a curve. The most recent records are all kept, because the log writer reads them."""
    if len(records) <= _MAX_RECORDS:
        return records
    older, recent = records[:-_RECENT_RECORDS], records[-_RECENT_RECORDS:]
    by_bucket = {record[0] * (_MAX_RECORDS // 2) // older[-1][0]: record for record in older}
    return (*by_bucket.values(), *recent)


def store_frozen_weights(run: Run, member: int, tensors: Tensors) -> tuple[Tensors, dict[str, str]]:
    """Return the remaining tensors, and metadata that names the file. Equal weights share one file, named by hash."""
    frozen = {name: tensors[name] for name in getattr(run.config.get_model(member).architecture, "frozen", ())}
    if not frozen:
        return tensors, {}
    digest = hashlib.sha256()
    for name, tensor in frozen.items():
        digest.update(name.encode() + np.asarray(tensor).tobytes())
    file_name = f"frozen-{digest.hexdigest()[:16]}.safetensors"
    if file_name not in run.list_files():
        run.write_file(file_name, frozen)
    return {name: tensor for name, tensor in tensors.items() if name not in frozen}, {FROZEN_FILE_KEY: file_name}


def read_frozen_weights(run: Run, metadata: dict[str, str]) -> Tensors:
    if FROZEN_FILE_KEY not in metadata:
        return {}
    try:
        if metadata[FROZEN_FILE_KEY] not in run.list_files():
            raise DamagedCheckpoint(f"{run.storage.get_location(metadata[FROZEN_FILE_KEY])} is missing.")
        return run.read_file(metadata[FROZEN_FILE_KEY])
    except DamagedCheckpoint as error:  # converted, because otherwise every checkpoint would be quarantined
        raise EnsembleError(
            f"{error} It contains the model's frozen weights; the checkpoints themselves are valid. Restore it from "
            "a backup, or from a new run of the same model and seed, which writes the same file at its first save."
        ) from error


def extract_large_validation(run: Run, checkpoint: Checkpoint) -> Tensors:
    """Replace large probabilities with their digest. Those of the last step go in a file; others are recomputed."""
    tensors = dict(checkpoint.tensors)
    probabilities = tensors.get(VALIDATION_PROBABILITIES_KEY)
    if probabilities is not None and probabilities.nbytes > MAX_INLINE_VALIDATION_BYTES:
        probabilities = np.ascontiguousarray(tensors.pop(VALIDATION_PROBABILITIES_KEY))
        tensors[VALIDATION_DIGEST_KEY] = np.frombuffer(hashlib.sha256(probabilities.data).digest()[:8], np.uint8)
        if checkpoint.step == run.config.get_total_steps(checkpoint.member):
            run.write_file(_get_validation_file_name(tensors), {"probabilities": probabilities})
    return tensors


def read_validation_probabilities(run: Run, checkpoint: Checkpoint) -> np.ndarray | None:
    if VALIDATION_DIGEST_KEY in checkpoint.tensors:
        with suppress(DamagedCheckpoint):
            return run.read_file(_get_validation_file_name(checkpoint.tensors))["probabilities"]
    return checkpoint.tensors.get(VALIDATION_PROBABILITIES_KEY)


def _get_validation_file_name(tensors: Tensors) -> str:
    return f"{VALIDATION_FILE_PREFIX}{tensors[VALIDATION_DIGEST_KEY].tobytes().hex()}.safetensors"
