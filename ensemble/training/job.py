"""The input of a worker: a `Job`, sent once, then one `Segment` at a time. Also the members' initial weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.data import Dataset, Split
from ensemble.data.image_sources import LazyRows
from ensemble.engines.features import standardize_features
from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import ModelSpec, extract_inputs
from ensemble.errors import InputError
from ensemble.evaluation.combiners import apply_temperature, combine, join_folds
from ensemble.models.backbones.ridge import fit_ridge, limit_blas_threads
from ensemble.models.specs import Hyperparameters, Images
from ensemble.option_formatting import format_option
from ensemble.runs.checkpoint import Checkpoint, MetricRecord
from ensemble.runs.config import RunConfig
from ensemble.runs.run import Run
from ensemble.training.events import Listener, make_progress_callback
from ensemble.training.sampler import RandomStream, create_rng, sample_affine_transforms, sample_bootstrap_indices


@dataclass(frozen=True)
class ModelInputs:
    """Images, or backbone features followed by the features of each augmented view."""

    train: Images
    validation: Images

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy by slicing, to exclude the test images that share a memory-mapped file."""
        return ModelInputs, (np.asarray(self.train[:]), np.asarray(self.validation[:]))


@dataclass(frozen=True)
class Job:
    """Holds no test data, so nothing in training can depend on it."""

    config: RunConfig
    model_specs: tuple[ModelSpec, ...]
    inputs: dict[int, ModelInputs]  # by model index, for models with unfinished members
    labels: np.ndarray
    validation_labels: np.ndarray
    teacher_probabilities: np.ndarray | None = None  # distillation targets, which replace `labels`
    folds: np.ndarray | None = None  # the cross-validation fold of each training image
    group_ids: np.ndarray | None = None  # of the training images

    @property
    def class_weights(self) -> np.ndarray | None:
        """The weights under which every class contributes equally to the loss, if the run uses them."""
        class_count = self.model_specs[0].num_classes
        counts = np.maximum(np.bincount(self.labels, minlength=class_count), 1)
        return (len(self.labels) / (class_count * counts)).astype(np.float32) if self.config.class_weights else None

    def get_targets(self, indices: np.ndarray, temperature: float) -> np.ndarray:
        if self.teacher_probabilities is not None:
            return apply_temperature(self.teacher_probabilities[indices], temperature)
        return (self.labels[indices, None] == np.arange(self.model_specs[0].num_classes)).astype(np.float32)

    def get_train_indices(self, member: int) -> np.ndarray | None:
        """Return the indices outside the held-out fold of `member`, or None without cross-validation."""
        return None if self.folds is None else np.flatnonzero(self.folds != member % self.config.folds)

    def get_validation_fold(self, member: int) -> np.ndarray | None:
        return select_validation_fold(self.config, self.folds, self.validation_labels, member)

    def get_validation_data(self, member: int) -> tuple[Images, np.ndarray]:
        inputs, fold = self.inputs[self.config.get_model_index(member)], self.get_validation_fold(member)
        if fold is None:
            return inputs.validation, self.validation_labels
        return LazyRows([inputs.train], fold), self.labels[fold]  # type: ignore[list-item]

    def combine_validation_predictions(
        self, members: list[int], probabilities: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ensemble's probabilities and their labels, given each member's validation `probabilities`."""
        folds = [fold for member in members if (fold := self.get_validation_fold(member)) is not None]
        if not folds:
            return combine(np.stack(probabilities)), self.validation_labels
        return combine(join_folds(folds, probabilities)[0]), self.labels


def select_validation_fold(
    config: RunConfig, folds: np.ndarray | None, validation_labels: np.ndarray, member: int
) -> np.ndarray | None:
    """Return the training indices on which `member` is validated, or None if it uses the validation split."""
    if folds is None or len(validation_labels):
        return None
    return np.flatnonzero(folds == member % config.folds)


@dataclass(frozen=True)
class Segment:
    config: RunConfig  # newer than `Job.config` if the time limit has changed the step count
    start: Checkpoint
    stop_step: int
    max_seconds: float  # the segment ends early, and is saved, at `max_seconds` or `max_steps`
    max_steps: float = math.inf


class SegmentChannel(Protocol):
    """Connects a running segment to the scheduler, which saves the fallback if a stop interrupts validation."""

    def report(self, member: int, record: MetricRecord) -> None: ...
    def set_fallback_checkpoint(self, checkpoint: Checkpoint) -> None: ...
    def should_stop(self) -> bool: ...


class AugmentedViews:
    """The original images, then each augmented view. Views are seeded by image key, so runs share cached features."""

    def __init__(self, split: Split, hyperparameters: Hyperparameters) -> None:
        self._split, self._hyperparameters = split, hyperparameters

    def __len__(self) -> int:
        return len(self._split) * (1 + self._hyperparameters.views)

    def __getitem__(self, indices: slice | np.ndarray) -> np.ndarray:
        indices = np.arange(len(self))[indices] if isinstance(indices, slice) else indices
        views, source_indices = np.divmod(indices, len(self._split))
        images = np.array(self._split.images[source_indices])
        for index in np.flatnonzero(views):
            key = int(self._split.keys[source_indices[index]])
            images[index] = self._create_view(images[index], key, int(views[index]))
        return images

    def _create_view(self, image: np.ndarray, key: int, view: int) -> np.ndarray:
        limits = replace(self._hyperparameters.augmentation, flip=False)
        transform = sample_affine_transforms(limits, np.random.default_rng([key, view]), 1, *image.shape[:2])
        image = np.rint(get_engine().transform_images(image[None], transform, limits)[0])
        return image[:, ::-1] if self._hyperparameters.augmentation.flip and view % 2 else image


def create_job(
    config: RunConfig,
    model_specs: Sequence[ModelSpec],
    dataset: Dataset,
    members: Iterable[int],
    emit: Listener,
    folds: np.ndarray | None,
    teacher_probabilities: np.ndarray | None = None,
    is_temporary: bool = False,
) -> Job:
    """Build the job for `members`, and extract the backbone features that they need."""
    inputs, progress = {}, make_progress_callback(emit)
    model_indices = sorted({config.get_model_index(member) for member in members})
    precision = config.precision if is_temporary else config.feature_precision
    if heads := [index for index in model_indices if model_specs[index].backbone]:
        specs = [model_specs[index] for index in heads]
        views = AugmentedViews(dataset.train, config.models[heads[0]].recipe)  # all heads have the same augmentation
        train_inputs = extract_inputs(specs, views, precision, progress)
        validation_inputs = extract_inputs(specs, dataset.validation.images, "float32", progress)
        inputs = dict(zip(heads, map(ModelInputs, train_inputs, validation_inputs), strict=True))
    inputs = dict.fromkeys(model_indices, ModelInputs(dataset.train.images, dataset.validation.images)) | inputs
    labels = dataset.train.labels, dataset.validation.labels
    return Job(config, tuple(model_specs), inputs, *labels, teacher_probabilities, folds, dataset.train.group_ids)


class WeightInitializer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._get_head_tensors = cache(self._compute_head_tensors)

    def __call__(self, member: int) -> Tensors:
        config = self._job.config
        model_index = config.get_model_index(member)
        weights = _create_seeded_weights(config, self._job.model_specs[model_index], member)
        head_tensors = self._get_head_tensors(model_index, member if config.bagging else member % (config.folds or 1))
        return {name: head_tensors.get(name.rpartition("/")[2], tensor) for name, tensor in weights.items()}

    def _compute_head_tensors(self, model_index: int, member: int) -> Tensors:
        """Return the tensors that depend on the training examples of `member`, by variable name."""
        job, backbone = self._job, self._job.model_specs[model_index].backbone
        if not (backbone and (head := job.config.models[model_index].head)):
            return {}
        inputs, rows = job.inputs[model_index].train, job.get_train_indices(member)
        if not head.starts_from_ridge:
            rows = (np.arange(len(inputs)) if rows is None else rows)[: 256 if head.tuned_blocks else 4096]
        elif rows is None:
            rows = np.arange(len(job.labels))
            if job.config.bagging:
                rows = np.unique(sample_bootstrap_indices(job.config.seed, member, len(rows)))
        features = get_engine().apply_tuned_blocks(backbone, inputs[rows]) if head.tuned_blocks else inputs[rows]
        mean, variance = backbone.compute_statistics(head.layers, features)
        tensors = {"moving_mean": mean, "moving_variance": variance}
        if head.starts_from_ridge:
            assert job.group_ids is not None
            features = standardize_features(features, mean, variance)
            with limit_blas_threads():
                fit = fit_ridge(features @ features.T, job.get_targets(rows, temperature=1), job.group_ids[rows])
                tensors["kernel"] = features.T @ fit.coefficients
            tensors["bias"] = fit.bias if job.class_weights is None else fit.bias + np.log(job.class_weights)
        return tensors


def make_weight_initializer(run: Run, job: Job) -> Callable[[int], Tensors]:
    initializer, origin = WeightInitializer(job), run.metadata.initialised_from
    warm_count = origin.members if origin else 0
    return lambda member: run.read_file(_get_warm_start_name(member)) if member < warm_count else initializer(member)


def _create_seeded_weights(config: RunConfig, model_spec: ModelSpec, member: int) -> Tensors:
    seed = int(create_rng(config.seed, member, RandomStream.WEIGHTS).integers(2**62))
    return get_engine().create_initial_weights(model_spec, seed)


def _get_warm_start_name(member: int) -> str:
    return f"initial-{member}.safetensors"


def store_warm_start(
    run: Run, model_specs: Sequence[ModelSpec], member: int, source_weights: Tensors, source_classes: Sequence[str]
) -> None:
    """Store `source_weights` in `run`. Outputs are matched by class name, and a new class gets seeded weights."""
    weights = _create_seeded_weights(run.config, model_specs[run.config.get_model_index(member)], member)
    classes = run.metadata.data.classes
    class_map = {index: source_classes.index(name) for index, name in enumerate(classes) if name in source_classes}
    last_kernel_index = max(index for index, tensor in enumerate(weights.values()) if tensor.ndim > 1)
    for index, (name, tensor) in enumerate(weights.items()):
        if name.endswith("/seed_generator_state"):
            continue
        is_per_class = index >= last_kernel_index and tensor.shape[-1:] == (len(classes),)
        expected = (*tensor.shape[:-1], len(source_classes)) if is_per_class else tensor.shape
        actual = source_weights[name].shape if name in source_weights else "absent"
        if actual != expected:
            mismatch = f"tensor {name} is {actual} in the source run, expected {expected}"
            raise InputError(f"{format_option('init_from')} needs the same model: {mismatch}.")
        if is_per_class:
            weights[name] = np.array(tensor)
            weights[name][..., list(class_map)] = source_weights[name][..., list(class_map.values())]
        else:
            weights[name] = source_weights[name]
    run.write_file(_get_warm_start_name(member), weights)
