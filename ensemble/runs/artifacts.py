"""Store and reload a run's data location, split assignment and pretrained backbones."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.data import (
    SPLITS,
    DataOptions,
    Dataset,
    PreprocessingConfig,
    ProgressCallback,
    Source,
    Split,
    SplitAssignment,
    duplicates,
    is_named_dataset,
    loading,
    migration,
)
from ensemble.data.image_sources import make_indexed_names
from ensemble.data.preprocessing.scale import Scale
from ensemble.data.readers import filesystem
from ensemble.data.splits import assign_folds
from ensemble.errors import EnsembleError, InputError
from ensemble.option_formatting import format_option
from ensemble.options import ModelChoice
from ensemble.runs.config import DataConfig
from ensemble.runs.root import open_run
from ensemble.runs.run import ARRAYS_FILE, SPLITS_FILE, Run

if TYPE_CHECKING:
    from ensemble.engines.model_spec import ModelSpec

_MANIFEST_PREFIX = "manifest/"
_BACKBONE_FILE = "backbone-{}.safetensors"  # stored once per run, so that it is never downloaded again


def describe_data(dataset: Dataset, data: Source, test_data: Source | None, options: DataOptions) -> DataConfig:
    from_arrays = not all(isinstance(source, str | os.PathLike | None) for source in (data, test_data))
    return DataConfig(
        sources=() if from_arrays else _get_source_paths(data),
        test_sources=() if from_arrays else _get_source_paths(test_data),
        options=asdict(options),
        preparation=asdict(dataset.preprocessing),
        classes=dataset.classes,
        kind=dataset.kind,
        fingerprint=dataset.fingerprint,
        sizes={name: len(dataset.get_split(name)) for name in SPLITS},
        groups=dataset.groups,
    )


def _get_source_paths(source: Source | None) -> tuple[str, ...]:
    """Return the absolute path and the path as typed, because a run is often moved together with its data."""
    if not isinstance(source, str | os.PathLike):
        return ()
    if is_named_dataset(source):
        return (str(source),)
    return tuple(dict.fromkeys([str(Path(source).expanduser().absolute()), str(source)]))


def store_dataset(run: Run, dataset: Dataset, source: Run | None) -> None:
    """A run that is initialized or distilled from `source` inherits its membership, even of deleted images."""
    assignments = [dataset.split_assignment, *([read_split_assignment(source)] if source else [])]
    hashes = np.concatenate([assignment.hashes for assignment in assignments])
    keys = {name: np.concatenate([assignment.keys[name] for assignment in assignments]) for name in SPLITS}
    tensors = {f"membership/{name}": np.unique(keys[name]) for name in SPLITS}
    tensors |= {
        "hashes": hashes[np.unique(hashes["key"], return_index=True)[1]].view(np.uint8),
        "links": dataset.split_assignment.duplicate_pairs,
        "validation_labels": dataset.validation.labels,
        "validation_groups": dataset.validation.group_ids,
        "class_counts": np.bincount(dataset.train.labels, minlength=len(dataset.classes)),
    }
    if dataset.split_assignment.group_pairs is not None:
        tensors["group_links"] = dataset.split_assignment.group_pairs
    if run.config.folds:
        tensors["folds"] = assign_folds(dataset.train.labels, dataset.train.group_ids, run.config.folds)
    run.write_file(SPLITS_FILE, tensors | _get_manifest_tensors(dataset))
    if not run.metadata.data.sources:
        arrays: Tensors = {}
        for name in SPLITS:
            split = dataset.get_split(name)
            fields = {"images": split.images, "labels": split.labels, "keys": split.keys, "units": split.group_ids}
            arrays |= {f"{name}/{field}": array[:] for field, array in fields.items()}
        run.write_file(ARRAYS_FILE, arrays)


def update_splits_file(run: Run, dataset: Dataset) -> None:
    """Convert the splits file of a continued run to the current format, with the manifest of the reloaded `dataset`."""
    stored = run.read_file(SPLITS_FILE)
    tensors = migration.migrate_split_tensors(stored)
    if dataset.manifest:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_MANIFEST_PREFIX)}
        tensors |= _get_manifest_tensors(dataset)
    if not (assignment := _read_assignment_with_hashes(run)).notes:
        tensors["hashes"] = assignment.hashes.view(np.uint8)
        tensors |= {f"membership/{name}": assignment.keys[name] for name in SPLITS}
    if stored.keys() != tensors.keys() or not all(np.array_equal(stored[name], tensors[name]) for name in stored):
        run.write_file(SPLITS_FILE, tensors)


def _get_manifest_tensors(dataset: Dataset) -> Tensors:
    return {_MANIFEST_PREFIX + name: array for name, array in dataset.manifest.items()}


def _read_splits(run: Run) -> Tensors:
    return migration.migrate_split_tensors(run.read_file(SPLITS_FILE))


def read_split_assignment(run: Run) -> SplitAssignment:
    """Hashes and group names that the run's format did not store are computed from its data."""
    assignment, config = _read_assignment_with_hashes(run), run.metadata.data
    if assignment.group_pairs is not None or not assignment.group_column:
        return assignment
    try:
        return migration.add_group_names(assignment, *locate_sources(run), DataOptions(**config.options))
    except InputError as error:
        note = f"The run stored no group ids, so new images of its training groups cannot be excluded. {error}"
        return replace(assignment, notes=(*assignment.notes, note))


def _read_assignment_with_hashes(run: Run) -> SplitAssignment:
    stored, config = _read_stored_assignment(run), run.metadata.data
    if not migration.needs_hashes(stored, config.kind, run.metadata.teacher is not None):
        return stored
    if teacher := _find_teacher(run):
        return read_split_assignment(teacher)
    if not config.sources:
        return migration.add_hashes_from_arrays(stored, _read_stored_dataset(run))
    try:
        return migration.add_hashes_from_source(stored, *locate_sources(run), DataOptions(**config.options))
    except InputError:
        return migration.add_missing_data_note(stored)


def _find_teacher(run: Run) -> Run | None:
    """Return the teacher of a local student, if it is in the same directory and is not itself a student."""
    if run.metadata.teacher:
        with suppress(EnsembleError):
            teacher = open_run(run.directory.parent, run.metadata.teacher.run)
            if teacher.metadata.data.fingerprint == run.metadata.data.fingerprint and not teacher.metadata.teacher:
                return teacher
    return None


def _read_stored_assignment(run: Run, tensors: Tensors | None = None) -> SplitAssignment:
    tensors = tensors or _read_splits(run)
    keys = {name: tensors[f"membership/{name}"] for name in SPLITS}
    hashes = tensors["hashes"].view(duplicates.PERCEPTUAL_HASH_DTYPE)
    options, summary = DataOptions(**run.metadata.data.options), run.metadata.data.groups
    column = options.group_column or (summary.column if summary else None)
    grouping = tensors.get("group_links"), column, options.group_pattern
    return SplitAssignment(keys, get_preprocessing_config(run), hashes, tensors["links"], (), *grouping)


def read_validation_labels(run: Run) -> np.ndarray:
    return run.read_file(SPLITS_FILE)["validation_labels"]


def read_folds(run: Run) -> np.ndarray | None:
    """Return the fold of each training image, or None without cross-validation."""
    return run.read_file(SPLITS_FILE).get("folds")


def read_class_counts(run: Run) -> np.ndarray | None:
    """Return the class counts of the training split, or None for format 1."""
    return run.read_file(SPLITS_FILE).get("class_counts")


def get_preprocessing_config(run: Run) -> PreprocessingConfig:
    stored = migration.migrate_preprocessing_config(run.metadata.data.preparation)
    scale = stored.pop("scale", None)
    return PreprocessingConfig(**stored, scale=scale and Scale(**scale))


def reload_dataset(
    run: Run, data: Source | None = None, test_data: Source | None = None, progress: ProgressCallback | None = None
) -> tuple[Dataset, DataConfig]:
    """Load the run's data from its recorded or a new location. Return it with the updated `DataConfig`."""
    config = run.metadata.data
    if data is None and not config.sources:
        if test_data is not None:
            raise InputError(
                f"{format_option('test_data')} cannot change: run {run.name} stores its test data. "
                f"Evaluating with {format_option('data')} scores it on other data."
            )
        return _read_stored_dataset(run), config
    data = _find_existing_source(run, config.sources, "data") if data is None else data
    if test_data is None and config.test_sources:
        test_data = _find_existing_source(run, config.test_sources, "test_data")
    dataset = _load_from_sources(run, data, test_data, progress)
    paths, test_paths = _get_source_paths(data), _get_source_paths(test_data)
    if dataset.fingerprint != config.fingerprint:
        image_count = sum(len(dataset.get_split(name)) for name in SPLITS)
        skipped = "".join(f" {example.source} is skipped: {example.reason}." for example in dataset.skipped[:3])
        raise InputError(
            f"The data's content has changed. Run {run.name} was trained on {(config.sources or ['arrays'])[0]} "
            f"({sum(config.sizes.values()):,} images, fingerprint {config.fingerprint[:12]}), and "
            f"{(paths or ['the arrays'])[0]} now has {image_count:,} images, fingerprint {dataset.fingerprint[:12]}."
            f"{skipped} Training with {format_option('init_from', run.name)} starts a new run "
            f"on it from these weights, and evaluating with {format_option('data')} scores the run on it."
        )
    if config.sources and paths and paths[0] != config.sources[0]:
        config = replace(config, sources=paths)
    if test_paths and test_paths[:1] != config.test_sources[:1]:
        config = replace(config, test_sources=test_paths)
    assignment = replace(dataset.split_assignment, group_pairs=run.read_file(SPLITS_FILE).get("group_links"))
    return replace(dataset, split_assignment=assignment, groups=config.groups), config


def _load_from_sources(run: Run, data: Source, test_data: Source | None, progress: ProgressCallback | None) -> Dataset:
    """Load from the manifest. If the source's files differ from the recorded ones, use the readers."""
    tensors, config = _read_splits(run), run.metadata.data
    stored, options = _read_stored_assignment(run, tensors), DataOptions(**config.options)
    prefix = _MANIFEST_PREFIX
    manifest = {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}
    if dataset := loading.load_from_manifest(data, test_data, manifest, stored, progress):
        return dataset
    if migration.is_legacy(stored):
        return migration.reload_legacy_dataset(data, test_data, options, stored, config.fingerprint, progress)
    return loading.reload_dataset(data, test_data, options, stored, progress)


def locate_sources(run: Run) -> tuple[str, str | None]:
    """Return the current paths of the run's data and of its separate test data."""
    config = run.metadata.data
    test = _find_existing_source(run, config.test_sources, "test_data") if config.test_sources else None
    return _find_existing_source(run, config.sources, "data"), test


def _find_existing_source(run: Run, paths: tuple[str, ...], option_name: str) -> str:
    if not paths:
        raise InputError(f"Run {run.name} was trained on arrays. Pass the new data with {format_option(option_name)}.")
    for path in paths:
        if is_named_dataset(path) or filesystem.exists(path):
            return path
    flag = format_option(option_name)
    raise InputError(f"The data of run {run.name} is no longer at {paths[0]}. Pass its new path with {flag}.")


def _read_stored_dataset(run: Run) -> Dataset:
    tensors, config = run.read_file(ARRAYS_FILE), run.metadata.data

    def read_split(name: str) -> Split:
        images, labels, keys = (tensors[f"{name}/{field}"] for field in ("images", "labels", "keys"))
        sources = make_indexed_names(name, config.sizes[name])
        return Split(images, labels, sources, keys, raw_group_ids=tensors.get(f"{name}/units"))

    train, validation, test = map(read_split, SPLITS)
    stored = _read_stored_assignment(run)
    fields = config.classes, stored.preprocessing, train, validation, test, config.kind, config.fingerprint, (), stored
    return Dataset(*fields, groups=config.groups)


def load_model_specs(run: Run, backbones: dict[str, Tensors], models: Sequence[ModelChoice]) -> "tuple[ModelSpec, ...]":
    from ensemble.engines.model_spec import attach_builders, restore_model_specs

    data, stored = run.metadata.data, [(model.name, model.architecture) for model in run.config.models]
    return attach_builders(restore_model_specs(stored, data.shape, len(data.classes), backbones), models)


def read_backbones(run: Run) -> dict[str, Tensors]:
    names = {model.name for model in run.config.models if model.head}
    return {name: run.read_file(_BACKBONE_FILE.format(name)) for name in names}


def write_backbones(run: Run, backbones: dict[str, Tensors]) -> None:
    for name, tensors in backbones.items():
        run.write_file(_BACKBONE_FILE.format(name), tensors)
