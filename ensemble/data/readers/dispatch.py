"""Select the reader for a source, and combine data files such as train.csv and test.csv, or Parquet shards."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ensemble.data.dataset import ProgressCallback, Source
from ensemble.data.image_sources import EncodedImages, concatenate_encoded_images, select_names
from ensemble.data.inference import table_columns
from ensemble.data.inference.image_directory import read_image_directory
from ensemble.data.labels import format_quoted_list, get_natural_sort_key
from ensemble.data.preprocessing.config import ImageShape
from ensemble.data.readers import archives, arrays, file_tables, filesystem, idx, named_datasets, parquet
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, scan_directory
from ensemble.data.readers.raw_dataset import (
    MissingLabelsError,
    RawDataset,
    RawSplit,
    Reader,
    ReadOptions,
    build_unlabeled_dataset,
    group_rows_by_split,
    infer_split_from_path,
)
from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import DataOptions

_SHARD_NAME = re.compile(r"(?P<start>.*\D)(?P<number>\d+)-of-(?P<count>\d{1,6})(\D[^/\\]*)?")
# A path predicate and a reader for each format with many images per file. The first match is used.
FORMATS: tuple[tuple[Callable[[str], bool], Reader], ...] = (
    (idx.is_idx, idx.read_idx),
    (parquet.has_image_column, parquet.read_parquet),
    (arrays.contains_numpy_files, arrays.read_numpy),
    (arrays.is_numpy_file, arrays.read_numpy),
    (file_tables.is_pixel_table, file_tables.read_table),
)
_MAX_PREVIEW_COUNT = 9  # up to this many images next to data files are previews, not data


def read_data_files(directory: str, paths: list[str], read: Reader, options: ReadOptions) -> RawDataset:
    if not options.prediction_shape:
        _check_shards(directory, paths)
    if len(paths) == 1:
        return read(paths[0], options)
    paths = sorted(paths, key=get_natural_sort_key)
    splits = [infer_split_from_path(path.removeprefix(directory)) for path in paths]
    unused = [path for path, split in zip(paths, splits, strict=True) if not split and "train" in splits]
    notes = [f"{path} is not used, because it is outside the splits." for path in unused]
    if unused:
        paths, splits = [path for path, split in zip(paths, splits, strict=True) if split], list(filter(None, splits))
    by_split = {split: [paths[row] for row in rows] for split, rows in group_rows_by_split(splits).items()}
    if options.prediction_shape:
        selected = by_split.get("test") or by_split.get("unlabelled") or paths
        raw_splits = [raw_split for path in selected for raw_split in read(path, options).splits.values()]
        return RawDataset({raw_split.name: raw_split for raw_split in raw_splits}, "images to label")

    unlabeled_paths = by_split.pop("unlabelled", [])
    datasets: list[RawDataset] = []
    shards_by_split: dict[str, list[RawSplit]] = {}
    for split, shards in by_split.items():
        if len({re.sub(r"\d+|-[0-9a-f]{16}\b", "", path) for path in shards}) > 1:
            raise _create_multiple_datasets_error(directory, shards)
        for path in shards:
            try:
                dataset = read(path, options)
            except MissingLabelsError:
                if split == "train":
                    raise
                unlabeled_paths.append(path)
            else:
                datasets.append(dataset)
                for name, raw_split in dataset.splits.items():
                    shards_by_split.setdefault(split if name == "train" else name, []).append(raw_split)
    if not datasets:
        raise MissingLabelsError(f"{directory} contains images but no labels.")
    names = [path.removeprefix(directory).lstrip("/\\") for path in paths if path not in unlabeled_paths]
    return RawDataset(
        {split: _concatenate_shards(directory, shards) for split, shards in shards_by_split.items()},
        f"{datasets[0].summary}, from {format_quoted_list(names, 3)}",
        (*notes, *(note for dataset in datasets for note in dataset.notes)),
        tuple(example for dataset in datasets for example in dataset.skipped),
        tuple(unlabeled_paths),
        datasets[0].has_columns,
        target_columns=tuple(column for dataset in datasets for column in dataset.target_columns),
    )


def _check_shards(directory: str, paths: list[str]) -> None:
    """Raise InputError if a shard is missing, going by names such as train-00000-of-00003."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for shard in filter(None, map(_SHARD_NAME.fullmatch, paths)):
        numbers.setdefault((shard["start"], shard["count"]), set()).add(int(shard["number"]))
    for (prefix, count), present in numbers.items():
        first = int(int(count) in present)  # some tools count from 1
        if missing := sorted(set(range(first, first + int(count))) - present):
            names = [f"{get_basename(prefix)}{number:0{len(count)}}-of-{count}" for number in missing]
            raise InputError(
                f"{directory} lacks {len(missing):,} of {int(count):,} shards: {format_quoted_list(names, 3)}. "
                f"Download them or, to use only part of the dataset, remove -of-{count} from the file names."
            )


def _concatenate_shards(directory: str, shards: list[RawSplit]) -> RawSplit:
    if len(shards) == 1:
        return shards[0]
    images = [shard.images for shard in shards if isinstance(shard.images, EncodedImages)]
    if len(images) < len(shards):
        raise _create_multiple_datasets_error(directory, [shard.name for shard in shards])
    encoded = concatenate_encoded_images(images)
    groups = [cells for shard in shards for cells in shard.groups or [None] * len(shard.images)]
    return RawSplit(
        f"{shards[0].name} and {len(shards) - 1:,} more",
        encoded,
        [target for shard in shards for target in cast(list[str], shard.targets)],
        select_names([shard.sources for shard in shards], np.arange(len(encoded))),
        groups if any(groups) else None,
    )


def _create_multiple_datasets_error(directory: str, paths: Sequence[str]) -> InputError:
    return InputError(
        f"{directory} contains more than one dataset: {format_quoted_list(paths, 4)}. Pass one, or its directory, "
        f"with {format_option('data')}, and its test images with {format_option('test_data')}."
    )


def read_source(
    data: Source,
    options: DataOptions,
    progress: ProgressCallback | None = None,
    *,
    known_classes: Sequence[str] = (),
    rule_overrides: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
) -> RawDataset:
    read_options = ReadOptions(
        options.image_size,
        options.label_column,
        options.group_column,
        options.labels_from,
        known_classes=tuple(known_classes),
        rule_overrides=rule_overrides or {},
    )
    token = archives.PROGRESS_CALLBACK.set(progress)
    try:
        return _encode_classes(_dispatch_source(data, read_options), read_options)
    except MissingLabelsError:
        if not options.labels_from:
            raise
    finally:
        archives.PROGRESS_CALLBACK.reset(token)
    # A run's `labels_from` also applies to its evaluation data, which may have a different layout.
    dataset = _encode_classes(_dispatch_source(data, replace(read_options, labels_from=None)), read_options)
    flag = format_option("labels_from", options.labels_from)
    note = f"{flag} finds no labels here. The source is read as {dataset.summary}."
    return replace(dataset, notes=(note, *dataset.notes))


def has_columns(data: Source, options: DataOptions) -> bool:
    """Return whether the labels of `data` are in tables, so that the column options apply."""
    if not isinstance(data, str | os.PathLike) or named_datasets.is_named_dataset(data):
        return False
    return file_tables.is_table(os.fspath(data)) or read_source(data, options).has_columns


def read_images(data: Any, shape: ImageShape) -> list[RawSplit]:
    """Read images for prediction with input shape `shape`. If `data` has splits, return only the test split."""
    splits = _dispatch_source(data, ReadOptions(shape[:2], prediction_shape=shape)).splits
    return [splits["test"]] if "test" in splits else list(splits.values())


def check_exists(data: str | os.PathLike[str]) -> None:
    if not named_datasets.is_named_dataset(data) and not filesystem.exists(path := Path(data).expanduser()):
        raise _create_not_found_error(path)


def _encode_classes(dataset: RawDataset, options: ReadOptions) -> RawDataset:
    """Convert the readers' raw targets to classes. Raise InputError for scores and tag lists."""
    for column in dataset.target_columns:
        table_columns.validate_target_column(column, options)
    splits = {name: replace(split, targets=split.labels) for name, split in dataset.splits.items()}
    return replace(dataset, splits=splits, target_columns=())


def _dispatch_source(data: Any, options: ReadOptions) -> RawDataset:
    if named_datasets.is_named_dataset(data):
        return named_datasets.read_named_dataset(data, options)
    if not isinstance(data, str | os.PathLike):
        return arrays.read_arrays(data, options)
    filesystem.clear_archive_cache()
    user_path = Path(data).expanduser()
    # A canonical path gives the same cache key however it was typed. Predictions report the path as typed.
    keep_path = options.prediction_shape and user_path.is_dir()
    path = str(user_path if keep_path else user_path.parent.resolve() / user_path.name)
    with filesystem.wrap_read_errors(path):
        if filesystem.is_directory(path):
            path = path if options.prediction_shape else os.path.realpath(path)
            return idx.read_idx(path, options) if idx.is_idx(path) else _read_directory(path, options)
        if not filesystem.is_file(path) and not user_path.exists():
            raise _create_not_found_error(user_path)
    if file_tables.is_table(path) and not parquet.has_image_column(path):
        dataset = file_tables.read_table(path, options)
        images = [split.images for split in dataset.splits.values() if isinstance(split.images, EncodedImages)]
        options.get_rule(check_unique_entries)([path, *(name for encoded in images for name in encoded.names)])
        return dataset
    for matches, read in FORMATS:
        if matches(path):
            return read(str(user_path), options)
    if options.prediction_shape:
        return build_unlabeled_dataset(str(user_path), filesystem.open_image_files([str(user_path)]))
    raise InputError(
        f"{user_path} is not a supported format of labeled data. Pass a directory, a zip or tar archive, a table, or "
        "a Parquet, .npz or IDX file. Other archives, such as .7z and .rar, must be extracted first."
    )


def scan_source_directory(path: str) -> DirectoryNode:
    root = scan_directory(path)
    files = filesystem.find_ambiguous_entries(root.list_other_files())
    data_files = [file for file in files if file_tables.is_table(file) or any(matches(file) for matches, _ in FORMATS)]
    check_unique_entries([*root.list_images(), *data_files])
    return root


def _read_directory(path: str, options: ReadOptions) -> RawDataset:
    root = options.get_rule(scan_source_directory)(path)

    def try_read_data_files() -> RawDataset | None:
        candidates = [candidate for node in root.walk() for candidate in (node.path, *node.other_files)]
        for matches, read in FORMATS:
            paths = list(filter(matches, candidates))
            # The reader of a directory also reads the files in it.
            if paths := [match for match in paths if filesystem.get_parent(match) not in paths]:
                return read_data_files(path, paths, read, options)
        return None

    has_few_images = len(root.list_images()) <= (0 if options.prediction_shape else _MAX_PREVIEW_COUNT)
    if has_few_images and (dataset := try_read_data_files()):
        return dataset
    try:
        return read_image_directory(root, options)
    except MissingLabelsError:
        if not has_few_images and (dataset := try_read_data_files()):
            return dataset
        raise


def check_unique_entries(paths: list[str]) -> None:
    if ambiguous := filesystem.find_ambiguous_entries(paths):
        raise InputError(
            f"{ambiguous[0]} names several archive entries with different content (such names: {len(ambiguous):,}). "
            "Create the archive with a distinct name for each file, or extract it and pass the directory."
        )


def _create_not_found_error(path: Path) -> InputError:
    return InputError(f"{path} does not exist. The built-in datasets are {', '.join(named_datasets.DATASET_KINDS)}.")
