"""Parallel float32 inference for the members of an ensemble."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from ensemble.engines.features import ProgressCallback
from ensemble.engines.interface import PredictStep, get_engine
from ensemble.engines.model_spec import ModelSpec, extract_inputs
from ensemble.models.specs import BuiltInArchitecture, Images

Weights = dict[str, np.ndarray]
_PIXELS_PER_BATCH = 50_000  # keeps a batch's feature maps in the CPU cache
_BATCHES_PER_TASK = 6
_MIN_BATCHES_FOR_NEW_REPLICA = 40  # below this, compiling a replica takes longer than the inference


class ReplicaPool[T]:
    """Compiled copies of a model, created on demand by threads and shared by all members."""

    def __init__(self) -> None:
        self._idle: list[T] = []

    def __len__(self) -> int:
        return len(self._idle)

    @contextmanager
    def acquire(self, create_replica: Callable[[], T]) -> Iterator[T]:
        with get_engine().use_current_thread():
            try:
                replica = self._idle.pop()
            except IndexError:
                replica = create_replica()
            try:
                yield replica
            finally:
                self._idle.append(replica)


class Predictor:
    """Runs one architecture with any member's weights."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self.model_spec, self.backbone = model_spec, model_spec.backbone
        self.replicas: ReplicaPool[PredictStep] = ReplicaPool()
        if self.backbone:
            self.batch_size = 8 if self.backbone.tuned_blocks else 1024
        else:
            spec = model_spec.architecture
            is_dense = isinstance(spec, BuiltInArchitecture) and not any(block.kernel for block in spec.blocks)
            self.batch_size = max(8, _PIXELS_PER_BATCH // math.prod(model_spec.shape[:2])) * (16 if is_dense else 1)

    @contextmanager
    def _acquire_replica(self, weights: Weights) -> Iterator[PredictStep]:
        with self.replicas.acquire(lambda: get_engine().create_predict_step(self.model_spec, weights)) as replica:
            replica.load_weights(weights)
            yield replica

    def predict_batches(
        self, weights: Weights, images: Images, rows: range, embeddings: bool = False
    ) -> Iterator[np.ndarray]:
        with self._acquire_replica(weights) as replica:
            for start in rows[:: self.batch_size]:
                yield replica.predict_batch(images[start : min(start + self.batch_size, rows.stop)], embeddings)

    def compute_embeddings(self, weights: Weights, images: np.ndarray) -> np.ndarray:
        inputs = extract_inputs([self.model_spec], images)[0]
        return np.concatenate(list(self.predict_batches(weights, inputs, range(len(images)), embeddings=True)))

    def get_graph(self, weights: Weights) -> Any:
        with self._acquire_replica(weights) as replica:
            return replica.graph


def predict_members(
    members: Sequence[tuple[Predictor, Weights]],
    images: Images,
    num_classes: int,
    progress: ProgressCallback | None = None,
    use_cache: bool = True,
    precision: str = "float32",
) -> np.ndarray:
    """Return probabilities of shape (members, examples, classes). Each backbone runs only once."""
    predictors, worker_count = list(dict(members)), get_engine().default_worker_count
    specs = [predictor.model_spec for predictor in predictors]
    inputs = dict(zip(predictors, extract_inputs(specs, images, precision, progress, use_cache), strict=True))
    probabilities = np.empty((len(members), len(images), num_classes), np.float32)

    def fill_rows(index: int, rows: range) -> None:
        predictor, weights = members[index]
        batches = predictor.predict_batches(weights, inputs[predictor], rows)
        probabilities[index, rows.start : rows.stop] = np.concatenate(list(batches))

    tasks = []
    for index, (predictor, _) in enumerate(members):
        stride = predictor.batch_size * _BATCHES_PER_TASK
        tasks += [(index, range(start, min(start + stride, len(images)))) for start in range(0, len(images), stride)]
    is_small_job = len(images) * len(members) < predictors[0].batch_size * _MIN_BATCHES_FOR_NEW_REPLICA
    with ThreadPoolExecutor(max(1, len(predictors[0].replicas)) if is_small_job else worker_count) as pool:
        list(pool.map(lambda task: fill_rows(*task), tasks))
    return probabilities
