"""Read Parquet files with one encoded image per row, the format of the Hugging Face Hub."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ensemble.data import cache
from ensemble.data.grouping.columns import read_group_cells
from ensemble.data.image_sources import EncodedImages, Locator, make_indexed_names, select_names
from ensemble.data.inference import table_columns
from ensemble.data.inference.table_columns import find_split_columns, get_cells, read_splits
from ensemble.data.labels import format_quoted_list
from ensemble.data.readers import filesystem
from ensemble.data.readers.archives import compute_extraction_limit
from ensemble.data.readers.raw_dataset import (
    RawDataset,
    ReadOptions,
    build_splits,
    build_unlabeled_dataset,
    format_unlabeled_note,
    mark_unlabeled_as_skipped,
)
from ensemble.data.readers.tables import HEAD_ROW_COUNT, Table, format_cell, normalize_column_name
from ensemble.errors import InputError

_IMAGE_COLUMN_NAMES = ("image", "img", "jpg", "png", "pixelvalues")
_BATCH_BYTES = 1 << 24


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def has_image_column(path: str) -> bool:
    if not is_parquet(path):
        return False
    with _open_parquet(path) as parquet:
        return bool(_find_image_columns(parquet))


def read_parquet(path: str, options: ReadOptions) -> RawDataset:
    images = _ImageColumn(path)
    if options.prediction_shape:
        return build_unlabeled_dataset(path, images.select_rows(np.arange(images.row_count)))
    table, class_columns = read_text_columns(path)
    rows = list(table.iter_rows())
    group = table.find_column(options.group_column, "group_column")
    reserved_columns = [group, table.find_column(options.label_column, "label_column")]
    split_columns = find_split_columns(table, get_cells(table, rows), reserved_columns, options)
    # If some columns are declared as ClassLabel, the label is one of them.
    excluded = [column for column in range(table.column_count) if class_columns and column not in class_columns]
    labels, location, targets = table_columns.read_targets(table, rows, [group, *split_columns, *excluded], options)
    used = [row for row, label in enumerate(labels) if label is not None]
    splits = read_splits(table, split_columns, get_cells(table, [rows[row] for row in used]), used)

    sources = make_indexed_names(filesystem.get_basename(path), images.row_count)
    groups = read_group_cells(table, get_cells(table, rows), [target.index for target in targets], options)
    row_splits = dict(zip(used, splits, strict=True))
    by_split = build_splits(path, lambda rows: images.select_rows(np.array(rows)), sources, labels, row_splits, groups)
    unlabeled = [sources[row] for row, label in enumerate(labels) if label is None]
    summary = f"Parquet, with images in column {images.column!r} and labels in {location}"
    notes, skipped = tuple(format_unlabeled_note(unlabeled)), mark_unlabeled_as_skipped(unlabeled)
    return RawDataset(by_split, summary, notes, skipped, has_columns=True, target_columns=targets)


def open_parquet_rows(locator: Locator) -> EncodedImages:
    assert locator.rows is not None
    return _ImageColumn(locator.path, locator.parameters["column"]).select_rows(locator.rows)


def read_text_columns(path: str) -> tuple[Table, list[int]]:
    """Return the non-image columns as text, and the indices of those whose codes were replaced by class names."""
    with _open_parquet(path) as parquet:
        header = [name for name in parquet.schema_arrow.names if name not in _find_image_columns(parquet)]
        if parquet.metadata.num_rows == 0:
            raise InputError(f"{path} has no rows.")
        columns = parquet.read(header).to_pydict() or {"": [None] * parquet.metadata.num_rows}
        classes = _parse_class_names(parquet.schema_arrow.metadata or {})
    for column in classes.keys() & columns.keys():
        names: dict[int | None, str | None] = {-1: None, None: None, **dict(enumerate(classes[column]))}
        try:
            columns[column] = [
                [names[code] for code in cell] if isinstance(cell, list) else names[cell] for cell in columns[column]
            ]
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: the column {column!r} contains {error}, which has no class name.") from error
    rows = list(enumerate([*map(format_cell, row)] for row in zip(*columns.values(), strict=True)))
    table = Table(path, list(columns), [row for _, row in rows[:HEAD_ROW_COUNT]], lambda: iter(rows), "row")
    return table, [index for index, column in enumerate(columns) if column in classes]


def _parse_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        specs = {name: spec.get("feature", spec) for name, spec in features.items() if isinstance(spec, dict)}
        return {name: list(spec["names"]) for name, spec in specs.items() if spec.get("_type") == "ClassLabel"}
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _find_image_columns(parquet: Any) -> list[str]:
    import pyarrow as pa

    def is_bytes(dtype: Any) -> bool:
        if pa.types.is_struct(dtype):
            return dtype.get_field_index("bytes") >= 0
        return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_binary_view(dtype))

    return [column.name for column in parquet.schema_arrow if is_bytes(column.type)]


class _ImageColumn:
    """The images of one file. Parquet has no random access, so the first read copies them to a scratch file."""

    def __init__(self, path: str, column: str | None = None) -> None:
        with _open_parquet(path) as parquet:
            columns = [column] if column else _find_image_columns(parquet)
            self.row_count = parquet.metadata.num_rows
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            self._mean_row_bytes = max(1, sum(group.total_byte_size for group in groups) // max(1, self.row_count))
        preferred = [name for name in columns if normalize_column_name(name) in _IMAGE_COLUMN_NAMES]
        if len(preferred or columns) > 1:
            raise InputError(f"{path} has the image columns {format_quoted_list(columns)}. Rename one to 'image'.")
        self.path, self.column = path, (preferred or columns)[0]
        self._lock = threading.Lock()
        self._offsets: list[int] = []
        self._error: InputError | None = None

    def select_rows(self, rows: np.ndarray) -> EncodedImages:
        stamp = filesystem.compute_content_stamp([self.path]) + rows.astype("<i8").tobytes()
        names = select_names([make_indexed_names(self.path, self.row_count)], rows)
        locator = Locator("parquet", self.path, {"column": self.column}, rows)
        sizes = np.full(len(rows), self._mean_row_bytes)
        return EncodedImages(names, sizes, lambda index: self._read_cell(rows[index]), stamp, (locator,))

    def _read_cell(self, row: int) -> bytes:
        with self._lock:
            if not self._offsets:
                try:
                    self._copy_to_scratch_file()
                except InputError as error:
                    self._error = error
            if self._error:
                raise self._error
            self._file.seek(self._offsets[row])
            return self._file.read(self._offsets[row + 1] - self._offsets[row])

    def _copy_to_scratch_file(self) -> None:
        import pyarrow as pa

        self._file, self._offsets = cache.open_scratch_file(), [0]
        weakref.finalize(self, self._file.close)
        with filesystem.open_file(self.path) as file:
            limit = compute_extraction_limit(file.seek(0, os.SEEK_END))
        batch_size = min(1024, 1 + _BATCH_BYTES // self._mean_row_bytes)
        with _open_parquet(self.path) as parquet:
            for batch in parquet.iter_batches(batch_size, columns=[self.column]):
                cells = batch.column(0)
                if pa.types.is_struct(cells.type):
                    cells = cells.flatten()[cells.type.get_field_index("bytes")]
                with cache.wrap_disk_space_errors():
                    for cell in cells.to_pylist():
                        self._offsets.append(self._offsets[-1] + self._file.write(cell or b""))
                if self._offsets[-1] > limit:
                    raise InputError(f"{self.path} exceeds the extraction limit of {limit / 2**30:,.1f} GiB.")


@contextlib.contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow import parquet

    with filesystem.open_file(path) as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        try:
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except pa.ArrowException as error:
            raise InputError(f"{path} is truncated, corrupt or not a Parquet file ({error}).") from error
