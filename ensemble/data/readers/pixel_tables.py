"""Read CSV files with one image per row, and infer which columns are pixels, label, split and group."""

import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ensemble.data import cache
from ensemble.data.grouping.columns import read_group_cells
from ensemble.data.image_sources import (
    ArrayImages,
    ChunkedArray,
    Locator,
    as_array_images,
    infer_row_shape,
    make_indexed_names,
)
from ensemble.data.inference.table_columns import (
    create_ambiguity_error,
    find_named_label_column,
    find_named_split_columns,
    find_split_columns,
    is_metadata_column,
    is_split_candidate,
    parse_target_cells,
    read_splits,
)
from ensemble.data.labels import Labels, encode_strings, format_quoted_list, get_natural_sort_key
from ensemble.data.readers.filesystem import compute_content_stamp, get_basename
from ensemble.data.readers.idx import apply_emnist_mapping, is_emnist
from ensemble.data.readers.raw_dataset import (
    MissingLabelsError,
    RawDataset,
    ReadOptions,
    build_splits,
    build_unlabeled_dataset,
    format_count_note,
    format_unlabeled_note,
    mark_unlabeled_as_skipped,
)
from ensemble.data.readers.tables import (
    INDEX_COLUMN_NAMES,
    CsvTable,
    Line,
    Table,
    TargetColumn,
    is_packed_pixels,
    is_total,
    normalize_column_name,
    open_csv_table,
    parse_number,
    split_line,
)
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

CHUNK_CELL_COUNT = 1 << 22
_MAX_TOTAL_ROWS = 5  # rows of totals at the end of a table

TextColumns = dict[int, list[str]]  # the cells of the non-pixel columns


@dataclass(frozen=True)
class PixelTableColumns:
    pixels: list[int]
    label: int | None
    group: int | None
    is_label_positional: bool
    unused: list[int]  # named columns that are not pixels; `find_split_columns` may still claim them


def infer_pixel_table_columns(table: Table, options: ReadOptions) -> PixelTableColumns:
    is_training = options.prediction_shape is None
    group = table.find_column(options.group_column, "group_column")
    label = find_named_label_column(table, options, [group])
    head = {i: [row[i] for row in table.head] for i in range(table.column_count) if i not in (label, group)}
    split = next(iter(find_named_split_columns(table, head)), None)
    remaining = [column for column in range(table.column_count) if column not in (label, split, group)]
    while remaining and not any(row[remaining[-1]] for row in [*table.head, table.header or table.head[0]]):
        remaining.pop()  # every line ends with a separator
    unused = []
    if header := table.header:
        remaining = [column for column in remaining if normalize_column_name(header[column]) not in INDEX_COLUMN_NAMES]
        # Pixel columns have numbered names, such as pixel0 or 1x1.
        non_pixel = [column for column in remaining if not any(map(str.isdigit, header[column]))]
        if len(non_pixel) * 2 < len(remaining):
            remaining = [column for column in remaining if column not in non_pixel]
            candidates = [column for column in non_pixel if not is_metadata_column(table, column)]
            candidates = [column for column in candidates if not is_split_candidate(table, column)] or candidates
            if label is None and len(candidates) == 1:
                label = candidates[0]
                non_pixel.remove(label)
            elif label is None and non_pixel and is_training:
                raise create_ambiguity_error(table, candidates or non_pixel)
            unused = non_pixel

    # Any other non-pixel columns, at most an index and a label, can only be inferred from the column count.
    needs_label = is_training and label is None
    for extra_count in range(needs_label, 2 + (label is None)):
        if infer_row_shape(len(remaining) - extra_count, options.image_size) is None:
            continue
        has_index = extra_count == 2 or (extra_count == 1 and label is not None)
        if has_index and not _is_index_column(table, remaining[0]):
            continue
        remaining = remaining[has_index:]
        is_positional = extra_count > has_index
        if is_positional:
            label = remaining.pop(-1 if _is_label_last(table, remaining) else 0)
        return PixelTableColumns(_sort_pixel_columns(table, remaining), label, group, is_positional, unused)

    if needs_label and infer_row_shape(len(remaining), options.image_size):
        raise MissingLabelsError(f"{table.path} has {len(remaining):,} pixels per row but no labels.")
    raise InputError(
        f"{table.path}: its {table.column_count:,} columns are neither the pixels of a square image with a label, nor "
        f"the names of image files. For non-square images, pass height and width with {format_option('image_size')}."
    )


def _sort_pixel_columns(table: Table, columns: list[int]) -> list[int]:
    """Sort by numbered names, because a table that was sorted as text has pixel10 before pixel2."""
    header = table.header
    if header is None:
        return columns
    patterns = {re.sub(r"[0-9]+", "0", header[column]) for column in columns}
    if len(patterns) > 1 or patterns.pop().count("0") != 1:
        return columns
    return sorted(columns, key=lambda column: get_natural_sort_key(header[column]))


def _is_index_column(table: Table, column: int) -> bool:
    """Require only distinct values, because a shuffled or filtered DataFrame keeps its row numbers."""
    return len({row[column] for row in table.head}) == len(table.head)


def _is_label_last(table: Table, columns: list[int]) -> bool:
    """Return whether the last column is text, or varies while the corner pixels are constant."""
    if any(parse_number(row[columns[0]]) is None for row in table.head):
        return False
    if all(parse_number(row[columns[-1]]) is None for row in table.head):
        return True
    first, second, before_last, last = ({row[columns[index]] for row in table.head} for index in (0, 1, -2, -1))
    return len(first | second | before_last) == 1 and len(last) > 2


def check_inferred_label_column(
    table: Table, columns: PixelTableColumns, targets: list[str], pixels: ChunkedArray, options: ReadOptions
) -> None:
    """Raise InputError if the column inferred as the label is distributed like an index or a pixel."""
    if not columns.is_label_positional:
        return
    labels = encode_strings(targets)
    count, class_count = len(labels.codes), len(labels.names)
    if class_count == count > 20:
        raise MissingLabelsError(f"{table.path} has no labels: its first column differs in every row, like an index.")
    if columns.label is not None and columns.label < columns.pixels[0]:
        edge_columns = [0, len(columns.pixels) - 2, -1]
        edges = np.concatenate([chunk[:, edge_columns] for chunk in itertools.islice(pixels.iter_chunks(), 100)])
        last = edges[:, -1]
        _, sizes = np.unique(last, return_counts=True)
        # Labels have few values, all frequent. A corner pixel has many values or is nearly constant.
        resembles_labels = len(sizes) > 1 and sizes.max() < 0.7 * len(last)
        is_constant = np.bincount(labels.codes).max() / count > 0.95
        is_ambiguous = resembles_labels and (class_count > 3 * len(sizes) or (is_constant and len(sizes) <= 50))
        if is_ambiguous or options.get_rule(is_last_column_outlier)(labels, edges):
            raise InputError(
                f"{table.path}: the last column looks more like the label than the first. "
                f"Select it with {format_option('label_column', 'last')} "
                f"or {format_option('label_column', str(columns.label + 1))}."
            )


def is_last_column_outlier(labels: Labels, edges: np.ndarray) -> bool:
    """Return whether the first column is distributed like its neighbor, as a pixel is, and the last is not.

    `labels` is the first column. `edges` holds the second, the penultimate and the last column.
    """
    values = [parse_number(name) for name in labels.names]
    second, penultimate, last = edges.T
    if None in values or not 1 < len(np.unique(last)) <= max(len(values), 20):
        return False
    first = np.array(values, edges.dtype if edges.dtype.kind == "f" else float)[labels.codes[: len(edges)]]
    sampling_error = 2 / np.sqrt(len(edges))
    return bool(_compute_ks_distance(last, penultimate) > max(2 * _compute_ks_distance(first, second), sampling_error))


def _compute_ks_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Kolmogorov-Smirnov statistic of two samples of equal length."""
    points = np.union1d(first, second)
    ranks = [np.searchsorted(np.sort(sample), points, side="right") for sample in (first, second)]
    return float(np.abs(ranks[0] - ranks[1]).max() / len(first))


@dataclass
class _ParsedCsv:
    iter_chunks: Callable[[], Iterator[np.ndarray]]
    text_columns: TextColumns
    column_sums: np.ndarray  # one per pixel column
    tail: np.ndarray  # the last `_MAX_TOTAL_ROWS` rows
    line_numbers: list[int] = field(default_factory=list)
    row_sums: list[float] = field(default_factory=list)
    errors: dict[int, InputError] = field(default_factory=dict)  # by line; raised only if the row is used
    comment_lines: set[int] = field(default_factory=set)  # lines with a single cell of text
    dtype: np.dtype = field(default=np.dtype(np.int16))  # never uint8, which would imply a range of 0..255


_OPEN_TABLES: weakref.WeakValueDictionary[tuple[bytes, str], _ParsedCsv] = weakref.WeakValueDictionary()


def read_pixel_table(table: CsvTable, options: ReadOptions) -> RawDataset:
    layout = {"separator": table.separator, "header": table.header, "width": table.column_count}
    layout["first_line"] = next(table.iter_lines())[0]
    table = _expand_packed_pixels(table)
    columns = infer_pixel_table_columns(table, options)
    parsed = _parse_table(table, columns)
    names = make_indexed_names(get_basename(table.path), len(parsed.line_numbers))
    totals = _find_total_rows(parsed, columns)
    used = [i for i, line in enumerate(parsed.line_numbers) if i not in totals and line not in parsed.comment_lines]
    transposed = is_emnist(table.path)
    if options.prediction_shape:
        images = as_array_images(_select_rows(table, parsed, used), options.image_size, transposed=transposed)
        return build_unlabeled_dataset(table.path, images)

    assert columns.label is not None
    labels: list[str | None] = [None] * len(names)
    label_cells = [parsed.text_columns[columns.label][row] for row in used]
    for row, label in zip(used, parse_target_cells(label_cells), strict=True):
        labels[row] = label
    unlabeled = [names[row] for row in used if labels[row] is None]
    if not (used := [row for row in used if labels[row] is not None]):
        raise MissingLabelsError(f"{table.path} has no labels in its column {table.get_title(columns.label)!r}.")
    lines = [parsed.line_numbers[row] for row in used]
    texts = {column: [values[row] for row in used] for column, values in parsed.text_columns.items()}
    split_columns = find_split_columns(table, texts, [columns.label, columns.group], options)
    splits = read_splits(table, split_columns, texts, lines)
    parameters = layout | {"pixel_columns": columns.pixels, "size": options.image_size, "transposed": transposed}

    def select_images(rows: list[int]) -> ArrayImages:
        pixels = _select_rows(table, parsed, rows)
        check_inferred_label_column(table, columns, [str(labels[row]) for row in rows], pixels, options)
        return as_array_images(pixels, options.image_size, transposed=transposed)

    groups = read_group_cells(table, parsed.text_columns, [columns.label], options)
    row_splits, locator = dict(zip(used, splits, strict=True)), Locator("csv", table.path, parameters)
    raw_splits = build_splits(table.path, select_images, names, labels, row_splits, groups, locator)
    if is_emnist(table.path):
        raw_splits = {name: apply_emnist_mapping(split, table.path) for name, split in raw_splits.items()}
    unused = [table.get_title(column) for column in columns.unused if column not in split_columns]
    unused = [title for title in unused if not groups or title not in groups[0]]
    notes = [f"Columns of {table.path} that are not used: {format_quoted_list(unused)}."] if unused else []
    total_lines = [table.format_location(parsed.line_numbers[row]) for row in sorted(totals)]
    return RawDataset(
        raw_splits,
        f"one image per row, with the label in column {table.get_title(columns.label)!r}",
        (*notes, *format_count_note("Rows of totals, not used", total_lines), *format_unlabeled_note(unlabeled)),
        mark_unlabeled_as_skipped(unlabeled),
        has_columns=True,
        target_columns=(TargetColumn(table, columns.label, lines, [labels[row] for row in used]),),
    )


def open_csv_rows(locator: Locator) -> ArrayImages:
    assert locator.rows is not None
    pixels = _select_rows(*parse_csv(locator), locator.rows.tolist())
    return as_array_images(pixels, locator.parameters["size"], transposed=locator.parameters["transposed"])


def parse_csv(locator: Locator) -> tuple[CsvTable, _ParsedCsv]:
    """Parse all rows of the file. The splits of one file share the result while any of them is open."""
    layout = locator.parameters
    table = open_csv_table(locator.path, layout["separator"], layout["header"], layout["width"], layout["first_line"])
    table, key = _expand_packed_pixels(table), (compute_content_stamp([locator.path]), repr(layout))
    if (parsed := _OPEN_TABLES.get(key)) is None:
        columns = PixelTableColumns(layout["pixel_columns"], None, None, False, [])
        parsed = _OPEN_TABLES[key] = _parse_table(table, columns)
    return table, parsed


def _expand_packed_pixels(table: CsvTable) -> CsvTable:
    """Expand a column of space-separated pixels into one column per pixel."""
    packed = next((index for index, cell in enumerate(table.head[0]) if is_packed_pixels(cell)), None)
    if packed is None:
        return table

    def expand_row(row: list[str]) -> list[str]:
        return [*row[:packed], *row[packed + 1 :], *(row[packed].split() if packed < len(row) else [])]

    def iter_lines() -> Iterator[Line]:
        return ((line, "\t".join(expand_row(row)) + "\n") for line, row in table.iter_rows())

    names = " ".join(f"pixel{index}" for index in range(len(table.head[0][packed].split())))
    header = table.header and expand_row([*table.header[:packed], names, *table.header[packed + 1 :]])
    width = len(expand_row(table.head[0]))
    head = [row for row in map(expand_row, table.head) if len(row) == width]
    return replace(table, header=header, head=head, separator="\t", iter_lines=iter_lines)


def _find_total_rows(parsed: _ParsedCsv, columns: PixelTableColumns) -> set[int]:
    """Return rows that are labeled as totals, and trailing rows that equal the column sums or means."""
    count = len(parsed.line_numbers)
    total_rows = set()
    for texts in parsed.text_columns.values():
        for cell, cell_count in Counter(texts).items():
            if is_total(cell) and (cell_count == 1 or "sub" in cell.lower()):
                # A class may have such a name too, so the position or the magnitude must confirm it.
                mask, magnitudes = np.array([text == cell for text in texts]), np.abs(parsed.row_sums)
                is_trailing = cell_count == 1 and mask[-_MAX_TOTAL_ROWS:].any()
                if is_trailing or (not mask.all() and magnitudes[mask].mean() > 1.5 * np.median(magnitudes[~mask])):
                    total_rows.update(np.flatnonzero(mask).tolist())
    labels = Counter(parsed.text_columns[columns.label]) if columns.label is not None else Counter()
    for last in range(1, min(_MAX_TOTAL_ROWS, count - 3) + 1):
        if columns.label is not None and labels[parsed.text_columns[columns.label][-last]] > 1:
            break
        sums = parsed.column_sums - parsed.tail[-last:].sum(axis=0)
        matches_sums = np.allclose(parsed.tail[-last], sums, rtol=1e-3, atol=0.01)
        matches_means = bool(labels) and np.allclose(parsed.tail[-last], sums / (count - last), rtol=1e-3, atol=0.005)
        if sums.any() and (matches_sums or matches_means):
            total_rows |= set(range(count - last, count))
    return total_rows


def _select_rows(table: CsvTable, parsed: _ParsedCsv, rows: list[int]) -> ChunkedArray:
    if parsed.errors and (error := next(filter(None, (parsed.errors.get(parsed.line_numbers[i]) for i in rows)), None)):
        raise error
    mask = np.zeros(len(parsed.line_numbers), bool)
    mask[rows] = True

    def iter_chunks() -> Iterator[np.ndarray]:
        start = 0
        for chunk in parsed.iter_chunks():
            chunk_mask, start = mask[start : start + len(chunk)], start + len(chunk)
            if chunk_mask.any():
                yield (chunk if chunk_mask.all() else chunk[chunk_mask]).astype(parsed.dtype, copy=False)

    return ChunkedArray(table.path, (len(rows), len(parsed.column_sums)), parsed.dtype, iter_chunks)


def _parse_table(table: CsvTable, columns: PixelTableColumns) -> _ParsedCsv:
    """Parse the text once, spooling the values to disk because their dtype is known only at the end."""
    offsets: list[int] = []
    file = cache.open_scratch_file()

    def iter_chunks() -> Iterator[np.ndarray]:
        for offset in offsets:
            file.seek(offset)
            yield np.load(file, allow_pickle=False)

    weakref.finalize(iter_chunks, file.close)
    texts: TextColumns = {column: [] for column in sorted(set(range(table.column_count)) - set(columns.pixels))}
    parsed = _ParsedCsv(iter_chunks, texts, np.zeros(len(columns.pixels)), np.zeros((0, len(columns.pixels))))
    remaining = table.iter_lines()
    while lines := list(itertools.islice(remaining, max(1, CHUNK_CELL_COUNT // table.column_count))):
        values = np.concatenate(list(_parse_lines(lines, table, columns, parsed)))
        parsed.line_numbers += [line for line, _ in lines]
        parsed.row_sums += values.sum(axis=1, dtype=np.float64).tolist()
        parsed.column_sums += values.sum(axis=0, dtype=np.float64)
        parsed.tail = np.concatenate([parsed.tail, values[-_MAX_TOTAL_ROWS:]])[-_MAX_TOTAL_ROWS:]
        parsed.dtype = np.promote_types(parsed.dtype, values.dtype)
        offsets.append(file.tell())
        with cache.wrap_disk_space_errors():
            np.save(file, values, allow_pickle=False)
    return parsed


def _parse_lines(
    lines: list[Line], table: CsvTable, columns: PixelTableColumns, parsed: _ParsedCsv
) -> Iterator[np.ndarray]:
    """Bisect `lines` around a line that PyArrow rejects, then parse it in Python for a precise error."""
    if result := _parse_with_pyarrow(lines, table, columns, list(parsed.text_columns)):
        for column, cells in result[1].items():
            parsed.text_columns[column] += cells
        yield result[0]
    elif len(lines) > 64:
        for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]):
            yield from _parse_lines(half, table, columns, parsed)
    else:
        yield np.stack([_parse_line(line, text, table, columns, parsed) for line, text in lines])


def _parse_with_pyarrow(
    lines: list[Line], table: CsvTable, columns: PixelTableColumns, text_columns: list[int]
) -> tuple[np.ndarray, TextColumns] | None:
    import pyarrow as pa
    from pyarrow import csv

    texts = [" ".join(text.split()) + "\n" if table.separator == " " else text for _, text in lines]
    content = pa.py_buffer("".join(texts).encode())
    names = [str(column) for column in range(table.column_count)]
    sample = "".join(row[column] for row in table.head[:5] for column in columns.pixels)
    for pixel_type in [pa.uint8()] * sample.isdecimal() + [pa.float32()]:
        types = dict.fromkeys(names, pixel_type) | {names[column]: pa.string() for column in text_columns}
        try:
            rows = csv.read_csv(
                content,
                csv.ReadOptions(column_names=names, block_size=1 << 22),
                csv.ParseOptions(delimiter=table.separator),
                csv.ConvertOptions(column_types=types, null_values=[], decimal_point="," if "," in sample else "."),
            )
        except pa.ArrowInvalid:
            continue
        pixels = rows.select(columns.pixels).to_batches()
        values = np.concatenate([batch.to_tensor(row_major=True).to_numpy() for batch in pixels])
        if len(values) != len(lines) or not np.isfinite(values).all():  # an unclosed quote merges lines
            return None
        return values, {i: [cell.strip().strip('"') for cell in rows.column(i).to_pylist()] for i in text_columns}
    return None


def _parse_line(line: int, text: str, table: CsvTable, columns: PixelTableColumns, parsed: _ParsedCsv) -> np.ndarray:
    row = split_line(text, table.separator)
    if row == table.header or (sum(map(bool, row)) == 1 and parse_number("".join(row)) is None):
        parsed.comment_lines.add(line)
    if len(row) < table.column_count or any(row[table.column_count :]):
        parsed.errors[line] = table.create_width_error(line, row)
    row += [""] * (table.column_count - len(row))
    numbers = [parse_number(row[column]) for column in columns.pixels]
    if None in numbers:
        column = columns.pixels[numbers.index(None)]
        error = InputError(f"{table.format_location(line)}, column {column + 1}: {row[column]!r} is not a number.")
        parsed.errors.setdefault(line, error)
    for column, cells in parsed.text_columns.items():
        cells.append(row[column])
    if is_total(row[0]) and line in parsed.errors and (0 in columns.pixels or not all(row)):
        parsed.comment_lines.add(line)  # "Total" may be in a pixel column
    return np.array([value or 0 for value in numbers], np.float32)
