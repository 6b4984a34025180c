"""Load runs of formats 1 and 2, which have no manifest.

Such a run stores its keys per split, its classes and its fingerprint. Each candidate reader is tried until one
reproduces that fingerprint. The preprocessing's `decoder_version` identifies the format that first read the data.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from ensemble.checkpoint.tensors import read_tensors, write_tensors
from ensemble.data import duplicates, loading, splits
from ensemble.data.dataset import SPLITS, DataOptions, Dataset, ProgressCallback, Source, SplitAssignment
from ensemble.data.grouping.columns import NO_GROUP, hash_group_names, read_group_cells
from ensemble.data.image_sources import ArrayImages, EncodedImages, Locator, make_indexed_names, select_names
from ensemble.data.inference import annotation_files, directory_layout, image_directory, image_paths, table_columns
from ensemble.data.inference.image_paths import ImagePathIndex
from ensemble.data.labels import merge_equal_labels, normalize_cell, normalize_name
from ensemble.data.preprocessing import batches as batching
from ensemble.data.readers import dispatch, filesystem, pixel_tables
from ensemble.data.readers.dispatch import read_source
from ensemble.data.readers.file_tables import find_file_column
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, scan_directory
from ensemble.data.readers.idx import apply_emnist_mapping, is_emnist, is_idx
from ensemble.data.readers.named_datasets import is_named_dataset
from ensemble.data.readers.pixel_tables import infer_pixel_table_columns, open_csv_rows, parse_csv
from ensemble.data.readers.raw_dataset import (
    Example,
    RawDataset,
    RawSplit,
    RawSplits,
    ReadOptions,
    build_example_splits,
    infer_split_from_path,
)
from ensemble.data.readers.tables import (
    INDEX_COLUMN_NAMES,
    CsvTable,
    Table,
    check_closed_quotes,
    has_image_suffix,
    is_text_table,
    is_total,
    read_text_table,
)
from ensemble.errors import InputError

_THOUSANDS = re.compile(r"^(-?[1-9]\d{0,2})[.,]000$")
# The names that format 1 recognized.
_LABEL_NAMES = ("label", "labels", "class", "classname", "target", "category", "digit", "classid", "y")
_SPLIT_NAMES = ("split", "set", "subset")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def migrate_preprocessing_config(stored: dict[str, Any]) -> dict[str, Any]:
    migrated = dict(stored)
    migrated.setdefault("decoder_version", 1 if migrated.pop("format_1", True) else 2)
    return migrated


def migrate_split_tensors(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert the content of `splits.safetensors`. Format 1 lacks links and hashes, and format 2 has thumbnails."""
    migrated = dict(tensors)
    migrated.setdefault("links", duplicates.NO_DUPLICATE_PAIRS)
    migrated.setdefault("hashes", duplicates.NO_HASHES.view(np.uint8))
    if (thumbnails := migrated.pop("thumbnails", None)) is not None:
        hashes = duplicates.compute_perceptual_hashes(thumbnails.view(duplicates.THUMBNAIL_DTYPE))
        migrated["hashes"] = hashes.view(np.uint8)
    return migrated


def migrate_classifier_state(state: dict[str, Any], splits_file: str) -> dict[str, Any]:
    """Convert a pickled `Classifier`. Format 2 lacks `_columns` and `_layout`, and has thumbnails of the images."""
    if "_files" not in state or "_layout" in state:
        return state
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, splits_file)
        path.write_bytes(state["_files"][splits_file])
        write_tensors(path, migrate_split_tensors(read_tensors(path)[0]))
        files = state["_files"] | {splits_file: path.read_bytes()}
    return state | {"_files": files, "_columns": None, "_layout": (state["_shape"], False)}


def is_legacy(assignment: SplitAssignment) -> bool:
    return assignment.preprocessing.decoder_version < 3


def needs_hashes(assignment: SplitAssignment, kind: str, is_student: bool) -> bool:
    """Format 1 stored no thumbnails, and neither did a distilled run of format 2."""
    is_affected = assignment.preprocessing.decoder_version < (3 if is_student else 2)
    return is_affected and not len(assignment.hashes) and kind not in ("handwriting", "fashion")


def add_hashes_from_arrays(assignment: SplitAssignment, dataset: Dataset) -> SplitAssignment:
    parts = [dataset.get_split(name) for name in SPLITS]
    images, keys = np.concatenate([part.images for part in parts]), np.concatenate([part.keys for part in parts])
    sides = np.full(len(keys), min(images.shape[1:3]))
    if not duplicates.can_detect_near_duplicates(images, sides):
        return assignment
    thumbnails = duplicates.compute_thumbnails(images, keys, sides)
    return replace(assignment, hashes=duplicates.compute_perceptual_hashes(thumbnails))


def add_hashes_from_source(
    assignment: SplitAssignment, data: Source, test_data: Source | None, options: DataOptions
) -> SplitAssignment:
    """Compute the hashes of those images of the run that are still in `data`."""
    reader = next(_list_readers(assignment))
    _, decoded = loading.reload_decoded_images(data, test_data, options, assignment.preprocessing, None, reader)
    thumbnails, _ = loading.find_duplicate_pairs(decoded)
    missing = np.setdiff1d(assignment.keys["train"], decoded.keys) if len(thumbnails) else ()
    notes = (_format_missing_note(f"{len(missing):,} of its training images are"),) if len(missing) else ()
    is_known = splits.lookup_splits(thumbnails["key"], assignment) != splits.UNKNOWN
    return replace(assignment, hashes=duplicates.compute_perceptual_hashes(thumbnails[is_known]), notes=notes)


def add_group_names(
    assignment: SplitAssignment, data: Source, test_data: Source | None, options: DataOptions
) -> SplitAssignment:
    """Add the names in `options.group_column`, which a run without `group_pairs` did not store."""
    reader = next(_list_readers(assignment)) if is_legacy(assignment) else read_source
    _, decoded = loading.reload_decoded_images(data, test_data, options, assignment.preprocessing, None, reader)
    hashes = hash_group_names(decoded.get_group_columns()[str(options.group_column)])
    image_splits = np.where(hashes == NO_GROUP, splits.UNKNOWN, splits.lookup_splits(decoded.keys, assignment))
    keys = {name: np.union1d(assignment.keys[name], hashes[image_splits == i]) for i, name in enumerate(SPLITS)}
    return replace(assignment, keys=keys)


def add_missing_data_note(assignment: SplitAssignment) -> SplitAssignment:
    *size, channels = assignment.preprocessing.shape
    is_exact = channels == 1 and max(size) <= duplicates.MAX_EXACT_MATCH_SIDE
    return assignment if is_exact else replace(assignment, notes=(_format_missing_note("its data is"),))


def _format_missing_note(subject: str) -> str:
    return (
        f"The run's format stored no perceptual hashes, and {subject} missing from the original path. "
        "Resized or re-encoded near-duplicates of those images cannot be detected, and would inflate the metrics."
    )


def truncate_thousands(raw_splits: RawSplits, classes: Sequence[str]) -> RawSplits:
    """Rename the label `1,000` to `1` unless it is in `classes`, since formats 1 and 2 stored it so."""

    def rename(name: str) -> str:
        return name if name in classes else _THOUSANDS.sub(r"\1", name)

    return {split: _rename_labels(raw_split, rename) for split, raw_split in raw_splits.items()}


def _rename_labels(raw_split: RawSplit, rename: Callable[[str], str]) -> RawSplit:
    names = tuple(map(rename, raw_split.labels.names))
    if names == raw_split.labels.names:  # the source's class order is kept
        return raw_split
    return replace(raw_split, targets=merge_equal_labels(names, raw_split.labels.codes))


def reload_legacy_dataset(
    data: Source,
    test_data: Source | None,
    options: DataOptions,
    assignment: SplitAssignment,
    fingerprint: str,
    progress: ProgressCallback | None,
) -> Dataset:
    """Return the candidate dataset with `fingerprint`, or else the first reader's dataset or error."""
    first_result: Dataset | InputError | None = None
    for reader in _list_readers(assignment):
        try:
            dataset = loading.reload_dataset(data, test_data, options, assignment, progress, reader)
        except InputError as error:
            first_result = first_result or error
            continue
        if dataset.fingerprint == fingerprint:
            return dataset
        first_result = first_result or dataset
    assert first_result is not None
    if isinstance(first_result, Dataset):
        return first_result
    raise first_result


def _list_readers(assignment: SplitAssignment) -> Iterator[loading.SourceReader]:
    if assignment.preprocessing.decoder_version == 1:
        yield read_format_1
    yield _read_format_2
    yield partial(_read_format_2_without_totals, assignment)
    yield read_source


# Format 2


def _skip_rule(*_arguments: object) -> None:
    """Replace a check or a predicate that formats 1 and 2 lacked."""


def _locate_images(
    table: str,
    names: Sequence[str],
    row_splits: Sequence[str | None],
    image_index: ImagePathIndex,
    _options: ReadOptions,
) -> list[str | None]:
    """Locate the files without checking for ambiguous names, and without preferring a test directory."""
    paths = image_paths.find_in_default_directory(table, names)
    if not image_paths.has_too_many_missing(paths.count(None), len(names)):
        return paths
    default_split = infer_split_from_path(table.removeprefix(image_index.path)) or "train"
    search_splits = [split or default_split for split in row_splits]
    search_results = image_paths.search_image_paths(table, names, search_splits, image_index)
    return search_results if search_results.count(None) < paths.count(None) else paths


def _remove_masks(root: DirectoryNode) -> tuple[list[DirectoryNode], list[str]]:
    """Match directories by name alone, which also removes with_mask/ beside other_images/."""
    return directory_layout.remove_annotation_directories(root, lambda *_: True), []


def _select_split_columns(table: Table, cells: table_columns.ColumnCells, _options: ReadOptions) -> list[int]:
    return table_columns.find_named_split_columns(table, cells)[:1]


# Each current rule that format 2 lacked or applied differently, with its replacement. See `ReadOptions.get_rule`.
FORMAT_2_RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    check_closed_quotes: _skip_rule,
    dispatch.check_unique_entries: _skip_rule,
    dispatch.scan_source_directory: partial(scan_directory, limit_depth=False),
    image_directory.validate_tables: _skip_rule,
    annotation_files.is_training_table: _skip_rule,
    table_columns.check_classes: _skip_rule,
    directory_layout.find_unlabeled_directories: lambda *_: [],
    image_paths.locate_images: _locate_images,
    directory_layout.remove_masks: _remove_masks,
    pixel_tables.is_last_column_outlier: _skip_rule,
    table_columns.select_split_columns: _select_split_columns,
    annotation_files.read_split_lists: lambda *_: annotation_files.SplitLists(),
}


def _read_format_2(data: Source, options: DataOptions, progress: ProgressCallback | None) -> RawDataset:
    dataset = read_source(data, options, progress=progress, rule_overrides=FORMAT_2_RULES)
    raw_splits = dict(dataset.splits)
    for split, raw_split in raw_splits.items():
        if dataset.has_columns or isinstance(raw_split.images, ArrayImages):
            raw_splits[split] = _rename_labels(raw_split, _normalize_label)
    return replace(dataset, splits=raw_splits)


def _read_format_2_without_totals(
    assignment: SplitAssignment, data: Source, options: DataOptions, progress: ProgressCallback | None
) -> RawDataset:
    """Drop each row that format 2 may have treated as a spreadsheet total, unless it is in `assignment`."""
    dataset = _read_format_2(data, options, progress)
    if not dataset.has_columns:
        return dataset
    total_sources, raw_splits = _find_total_sources(dataset), dict(dataset.splits)
    with suppress(InputError):  # the first cell counted even if it was not the label
        total_sources |= _find_total_sources(_read_format_2(data, replace(options, label_column="1"), progress))
    for split, raw_split in raw_splits.items():
        is_dropped = np.array([source in total_sources for source in raw_split.sources])
        if is_dropped.any() and not (isinstance(raw_split.images, EncodedImages) and raw_split.images.locators):
            batches = batching.iter_batches(raw_split.images, assignment.preprocessing)
            keys = np.concatenate([batching.compute_image_keys(batch.images) for batch in batches])
            is_dropped &= splits.lookup_splits(keys, assignment) == splits.UNKNOWN
            if not is_dropped.all():
                raw_splits[split] = _select_rows(raw_split, np.flatnonzero(~is_dropped))
    return replace(dataset, splits=raw_splits)


def _find_total_sources(dataset: RawDataset) -> set[str]:
    sources = set()
    for raw_split in dataset.splits.values():
        is_total_class = np.array(list(map(is_total, raw_split.labels.names)))[raw_split.labels.codes]
        sources |= {name for name, flag in zip(raw_split.sources, is_total_class, strict=True) if flag}
        if isinstance(raw_split.images, EncodedImages):
            sources |= {name for name in raw_split.sources if is_total(name) and not has_image_suffix(name)}
        if (locator := raw_split.locator) and locator.format == "csv" and locator.parameters["header"] is None:
            has_packed_pixels = locator.parameters["width"] < len(locator.parameters["pixel_columns"])
            sources |= {f"{get_basename(locator.path)}[0]"} if has_packed_pixels else set()  # parsed as a header
    return sources


def _select_rows(raw_split: RawSplit, rows: np.ndarray) -> RawSplit:
    images: ArrayImages | EncodedImages
    if isinstance(raw_split.images, EncodedImages):
        images, locator = filesystem.open_image_files([raw_split.images.names[row] for row in rows]), None
    else:
        assert raw_split.locator and raw_split.locator.rows is not None
        locator = replace(raw_split.locator, rows=raw_split.locator.rows[rows])
        images = open_csv_rows(locator)
    labels = [raw_split.labels.names[code] for code in raw_split.labels.codes[rows]]
    groups = None if raw_split.groups is None else [raw_split.groups[row] for row in rows]
    sources = select_names([raw_split.sources], rows)
    return replace(raw_split, images=images, targets=labels, sources=sources, groups=groups, locator=locator)


# Format 1


def read_format_1(data: Source, options: DataOptions, progress: ProgressCallback | None = None) -> RawDataset:
    """Read `data` by the rules of format 1, in which each spelling of a label was a separate class."""
    dataset = None
    if isinstance(data, str | os.PathLike) and not is_named_dataset(data):
        filesystem.clear_archive_cache()
        input_path = Path(data).expanduser()
        path = (
            os.path.realpath(input_path) if input_path.is_dir() else str(input_path.parent.resolve() / input_path.name)
        )
        if filesystem.is_directory(path) and not is_idx(path):
            dataset = _read_class_directories(path)
        elif is_text_table(path):
            read_options = ReadOptions(options.image_size, options.label_column, options.group_column)
            dataset = _read_table(read_text_table(path), read_options)
    dataset = dataset or _read_format_2(data, options, progress)
    return replace(dataset, classes=dataset.splits.get("train", next(iter(dataset.splits.values()))).labels.names)


def _read_class_directories(path: str) -> RawDataset | None:
    def has_class_directories(directory: DirectoryNode) -> bool:
        return len(directory.subdirectories) > len(directory.images)

    def get_split(directory: DirectoryNode) -> str | None:
        tokens = reversed(re.split(r"[^a-z0-9]+", directory.name.lower()))
        return next((_SPLIT_WORDS[token] for token in tokens if token in _SPLIT_WORDS), None)

    root = scan_directory(path, follow_sibling_links=True, limit_depth=False)
    while len(root.subdirectories) == 1 and has_class_directories(root.subdirectories[0]):
        root = root.subdirectories[0]
    candidates = [(get_split(child), child) for child in root.subdirectories if has_class_directories(child)]
    examples = [
        Example(image, image.removeprefix(root.path + os.sep), normalize_name(class_directory.name), split)
        for split, directory in [(split, child) for split, child in candidates if split] or [("train", root)]
        for class_directory in _list_class_directories(directory)
        for image in class_directory.list_images()
    ]
    raw_splits = build_example_splits(root.path, examples)
    raw_splits = {split: replace(raw_split, is_ordered=False) for split, raw_split in raw_splits.items()}
    return RawDataset(raw_splits, "one directory per class") if examples else None


def _list_class_directories(directory: DirectoryNode) -> list[DirectoryNode]:
    """In format 1, even a symbolic link to `directory` itself was a class."""
    links = {path for path in filesystem.list_entries(directory.path).directories if get_basename(path)[0] != "."}
    links = {path for path in links - {node.path for node in directory.subdirectories} if Path(path).is_symlink()}
    linked = [scan_directory(path, follow_sibling_links=True, limit_depth=False) for path in links]
    return sorted([*directory.subdirectories, *linked], key=lambda node: node.path)


def _read_table(table: Table, options: ReadOptions) -> RawDataset:
    image_index = ImagePathIndex.from_table_path(table.path)
    table, file_index = find_file_column(table, image_index) or (table, None)
    group = table.find_column(options.group_column, "group_column")
    label = table.find_column(options.label_column, "label_column")
    names = ["" if column in (file_index, group) else name for column, name in enumerate(table.normalized_names)]
    if label is None:
        label = next((names.index(name) for name in _LABEL_NAMES if name in names), None)
    if file_index is None:
        return _read_pixel_table(cast(CsvTable, table), label, options)

    cells = zip(names, table.head[0], strict=True)
    is_split = [name in _SPLIT_NAMES and cell.lower() in _SPLIT_WORDS for name, cell in cells]
    split = is_split.index(True) if any(is_split) and is_split.index(True) != label else None
    if label is None:
        columns = [column for column in range(table.column_count) if column not in (file_index, group, split)]
        columns = [column for column in columns if not table.header or names[column] not in INDEX_COLUMN_NAMES]
        # Format 1 required exactly one such column, after an index.
        label = next((column for column in reversed(columns) if any(row[column] for row in table.head)), None)
    rows = [row for _, row in table.iter_rows() if len(row) == table.column_count]
    row_splits = ["train" if split is None else _SPLIT_WORDS.get(row[split].lower()) for row in rows]
    paths = _locate_images(table.path, [row[file_index] for row in rows], row_splits, image_index, options)
    if label is None or None in row_splits or None in paths:
        raise InputError(f"The data's content has changed: a row of {table.path} lacks its label, split or image file.")
    examples = []
    for row, row_split, path in zip(rows, row_splits, paths, strict=True):
        row_group = None if group is None else {str(options.group_column): normalize_cell(row[group])}
        examples.append(Example(str(path), row[file_index], _normalize_label(row[label]), row_split, row_group))
    summary = f"images named in a table, with labels in column {table.get_title(label)!r}"
    return RawDataset(build_example_splits(table.path, examples), summary, has_columns=True)


def _read_pixel_table(table: CsvTable, label: int | None, options: ReadOptions) -> RawDataset:
    """Format 1 used every row, and had no split column."""
    group = table.find_column(options.group_column, "group_column")
    if label is None and table.header:
        names = table.normalized_names
        named = [column for column, name in enumerate(names) if name.isalpha() and name not in INDEX_COLUMN_NAMES]
        if len(named) * 2 < table.column_count:
            label = next((column for column in named if column != group), None)
    if label is not None:
        options = replace(options, label_column=str(label + 1))
    columns = infer_pixel_table_columns(table, options)
    assert columns.label is not None
    parameters: dict[str, Any] = {"separator": table.separator, "header": table.header, "width": table.column_count}
    parameters |= {"first_line": next(table.iter_lines())[0], "pixel_columns": columns.pixels}
    parameters |= {"size": options.image_size, "transposed": is_emnist(table.path)}
    locator = Locator("csv", table.path, parameters)
    _, parsed = parse_csv(locator)
    locator = replace(locator, rows=np.arange(len(parsed.line_numbers)))
    raw_split = RawSplit(
        table.path,
        open_csv_rows(locator),
        list(map(_normalize_label, parsed.text_columns[columns.label])),
        make_indexed_names(get_basename(table.path), len(parsed.line_numbers)),
        None if group is None else read_group_cells(table, parsed.text_columns, (), options),
        locator=locator,
    )
    if is_emnist(table.path):
        raw_split = apply_emnist_mapping(raw_split, table.path)
    summary = f"one image per row, with the label in column {table.get_title(columns.label)!r}"
    return RawDataset({"train": raw_split}, summary, has_columns=True)


def _normalize_label(cell: str) -> str:
    """Formats 1 and 2 read `10,000` and `10.000` as `10`."""
    return _THOUSANDS.sub(r"\1", normalize_cell(cell))
