"""Read tables that list image files, and distinguish them from tables of pixels."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ensemble.data.dataset import SkippedExample
from ensemble.data.grouping.columns import read_group_cells
from ensemble.data.inference import table_columns
from ensemble.data.inference.image_paths import ImagePathIndex, has_too_many_missing, locate_images
from ensemble.data.inference.table_columns import find_split_columns, get_cells, read_splits
from ensemble.data.labels import format_quoted_list, get_spelling_key
from ensemble.data.readers import filesystem
from ensemble.data.readers.filesystem import get_basename, get_parent, scan_directory
from ensemble.data.readers.parquet import is_parquet, read_text_columns
from ensemble.data.readers.pixel_tables import read_pixel_table
from ensemble.data.readers.raw_dataset import (
    Example,
    MissingLabelsError,
    RawDataset,
    ReadOptions,
    build_raw_dataset,
    build_unlabeled_dataset,
    infer_split_from_name,
    infer_split_from_path,
)
from ensemble.data.readers.tables import (
    CsvTable,
    Row,
    Table,
    check_closed_quotes,
    has_image_suffix,
    is_text_table,
    is_total,
    parse_number,
    read_text_table,
)
from ensemble.errors import InputError

# As returned by `normalize_column_name`, in order of priority.
_FILE_COLUMN_NAMES = ("filename", "file", "filepath", "path", "imagepath", "image", "imagename", "imageid", "id")
_FILE_COLUMN_PATTERN = re.compile(r"(im(a?ge?)?|photo|pic(ture)?|file|f)?(file)?(s|ids?|idcode|names?|paths?)?|.*id")
_MAX_ID_TABLE_COLUMNS = 15  # a wider table with an id column is a table of pixels
_MIN_PIXEL_COUNT = 64


@dataclass(frozen=True)
class TableListing:
    path: str
    examples: list[Example]
    missing: list[SkippedExample]
    label_location: str  # such as "column 'breed'"
    label_error: InputError | None  # the reason if the table has no labels


def find_file_column(table: Table, path_index: ImagePathIndex, is_explicit: bool = True) -> tuple[Table, int] | None:
    """Return the table and its column of file names, or None. A header such as `id` suffices only if `is_explicit`."""
    names, columns = table.normalized_names, range(table.column_count)
    preferred = [names.index(name) for name in _FILE_COLUMN_NAMES if name in names]
    if table.column_count > 200 and not _is_one_hot(table):
        return None  # a table of pixels may have a column of file names
    for column in [*preferred, *columns]:
        if any(has_image_suffix(row[column]) for row in table.head[:5]):
            return table, column
    has_numbered_names = sum(any(map(str.isdigit, name)) for name in names) * 2 > table.column_count
    is_wide = table.column_count > _MAX_ID_TABLE_COLUMNS
    if is_wide and (has_numbered_names or not table.header) and not _is_one_hot(table):
        return None
    # File names without a suffix are recognized by the column name, or because matching files exist.
    id_columns = [column for column, name in enumerate(names) if name and _FILE_COLUMN_PATTERN.fullmatch(name)]
    text_columns = [column for column in columns if parse_number(table.head[0][column]) is None]
    numeric_columns = [0] if text_columns == [1] and table.column_count == 2 and not table.header else []
    candidates = list(dict.fromkeys([*preferred, *id_columns, *text_columns, *numeric_columns]))
    if is_explicit and preferred and (len(candidates) == 1 or table.column_count == 2):
        return table, preferred[0]
    for column in candidates:
        cells = {row[column] for row in table.head}
        if len(cells) * 2 > len(table.head) and sum(map(bool, map(path_index.find_matches, cells))) * 2 > len(cells):
            is_header_data = table.header and path_index.find_matches(table.header[column])
            return _convert_header_to_row(table) if is_header_data else table, column
    return (table, preferred[0]) if is_explicit and preferred and not is_wide else None


def read_file_table(table: Table, column: int, path_index: ImagePathIndex, options: ReadOptions) -> RawDataset:
    listing = list_examples(table, column, path_index, options)
    examples = listing.examples
    if options.prediction_shape:
        return build_unlabeled_dataset(table.path, filesystem.open_image_files([example.path for example in examples]))
    if listing.label_error:
        raise listing.label_error
    if len({example.split for example in examples}) == 1:
        examples = [example._replace(split=None) for example in examples]
    summary = f"images named in a table, with labels in {listing.label_location}"
    dataset = build_raw_dataset(table.path, examples, listing.missing, summary, options)
    unlabeled_paths = dataset.unlabeled_paths or _find_test_directories(path_index.path, examples)
    return replace(dataset, unlabeled_paths=unlabeled_paths, has_columns=True)


def list_examples(table: Table, column: int, path_index: ImagePathIndex, options: ReadOptions) -> TableListing:
    rows = _select_file_rows(table, column, path_index)
    options.get_rule(check_closed_quotes)(table, rows[-1])
    group = table.find_column(options.group_column, "group_column")
    reserved_columns = [column, group, table.find_column(options.label_column, "label_column")]
    cells = get_cells(table, rows)
    split_columns = [] if options.prediction_shape else find_split_columns(table, cells, reserved_columns, options)
    splits = read_splits(table, split_columns, cells, [line for line, _ in rows])

    labels: list[str | None] = [None] * len(rows)
    label_location, label_error = "", None
    try:
        if not options.prediction_shape:
            excluded = [column, group, *split_columns]
            targets, location, columns = table_columns.read_targets(table, rows, excluded, options)
            # This cannot be deferred: it decides whether a table among class directories supplies the labels.
            for target_column in columns:
                table_columns.validate_target_column(target_column, options)
            labels, label_location = targets, location
    except (MissingLabelsError, table_columns.AmbiguousLabelsError) as error:
        label_error = error

    names = [row[column] for _, row in rows]
    paths = options.get_rule(locate_images)(table.path, names, splits, path_index, options)
    indices = [i for i, path in enumerate(paths) if path is None and (labels[i] or not any(labels[:1] + labels[-1:]))]
    missing = [(names[index], table.format_location(rows[index][0])) for index in indices]
    missing_classes = set(labels) - {label for label, path in zip(labels, paths, strict=True) if path} - {None}
    if missing and (options.prediction_shape or missing_classes or has_too_many_missing(len(missing), len(rows))):
        if isinstance(label_error, table_columns.AmbiguousLabelsError) and len(missing) == len(rows):
            raise label_error
        message = f"{missing[0][1]}: there is no image {missing[0][0]!r} in or below {path_index.path}"
        if len(missing) > 1:
            message += f". Of {len(rows):,} images, {len(missing):,} are missing"
            if missing_classes and len(missing) < len(rows):
                message += f", with all of {format_quoted_list(sorted(map(str, missing_classes)))}"
        raise InputError(f"{message}.")
    if not split_columns:
        root = path_index.path
        by_path = {path: infer_split_from_path(get_parent(path.removeprefix(root))) for path in paths if path}
        if len(set(by_path.values())) > 1 and None not in by_path.values():
            splits = [by_path[path] if path else None for path in paths]
    groups = read_group_cells(table, cells, reserved_columns, options)
    examples = [
        Example(path, row[column], label, split, groups[index] if groups else None)
        for index, ((_, row), path, label, split) in enumerate(zip(rows, paths, labels, splits, strict=True))
        if path
    ]
    if not options.prediction_shape:
        examples = _deduplicate_examples(table, examples)
    skipped = [SkippedExample(name, f"{line} names it, but there is no such file") for name, line in missing]
    return TableListing(table.path, examples, skipped, label_location, label_error)


def _select_file_rows(table: Table, column: int, path_index: ImagePathIndex) -> list[Row]:
    """Return the rows of `table` without spreadsheet totals, comments and repeated headers."""
    rows = []
    with_suffix = has_image_suffix(table.head[0][column])
    for line, row in table.iter_rows():
        if any(row[table.column_count :]):
            raise table.create_width_error(line, row)
        row = row + [""] * (table.column_count - len(row))
        name = row[column]
        if not has_image_suffix(name):
            is_remark = with_suffix and sum(map(bool, row)) == 1
            if not name or is_remark or row == table.header:
                continue
        rows.append((line, row))
    first_cell_counts = Counter(row[0] for _, row in rows)

    def is_totals_row(row: list[str]) -> bool:
        name = row[column]
        if has_image_suffix(name) or not (is_total(name) or is_total(row[0])):
            return False
        # A class may be named "average", while the count in a single "Total,60" may equal an image's id.
        is_count = parse_number(name) is not None and first_cell_counts[row[0]] == 1
        return is_count or not ("/" in name or path_index.find_matches(name))

    if not (rows := [(line, row) for line, row in rows if not is_totals_row(row)]):
        raise InputError(f"{table.path} names no images.")
    return rows


def _deduplicate_examples(table: Table, examples: list[Example]) -> list[Example]:
    unique: dict[tuple[str, str | None], Example] = {}
    for example in examples:
        first, label = unique.setdefault((example.path, example.split), example), example.label
        if first.label is None:
            unique[example.path, example.split] = example
        elif label and label != first.label and get_spelling_key(label) != get_spelling_key(first.label):
            raise table_columns.create_multiple_labels_error(table.path, [example.source], [first.label, label])
    return list(unique.values())


def _is_one_hot(table: Table) -> bool:
    nonzero_cells = [[cell for cell in row if parse_number(cell) != 0 and cell] for row in table.head]
    return table.header is not None and all(len(row) <= 2 for row in nonzero_cells)


def _convert_header_to_row(table: Table) -> Table:
    header = table.header or []

    def iter_rows() -> Iterator[Row]:
        rows = table.iter_rows()
        line, row = next(rows)
        yield from ((line - 1, header), (line, row))
        yield from rows

    return Table(table.path, None, [header, *table.head], iter_rows, table.row_unit)


def _find_test_directories(directory: str, examples: list[Example]) -> tuple[str, ...]:
    """Return the subdirectories of `directory` with unlabeled test images, as in a competition dataset."""
    used = {get_parent(example.path) for example in examples}
    test_directories = []
    for path in sorted(filesystem.list_entries(directory or "/").directories):
        if infer_split_from_name(get_basename(path)) in ("test", "unlabelled"):
            image_directories = [node.path for node in scan_directory(path).walk() if node.images]
            if len(image_directories) == 1 and image_directories[0] not in used:
                test_directories.append(path)
    return tuple(test_directories)


def is_table(path: str) -> bool:
    return is_text_table(path) or is_parquet(path)


def is_pixel_table(path: str) -> bool:
    """Return whether `path`, found by a directory scan, is unambiguously a CSV file of pixels."""
    if not is_text_table(path) or ".txt" in path[-7:].lower() or "submi" in get_basename(path).lower():
        return False
    try:
        row = read_text_table(path).head[0]
    except InputError:
        return False
    return sum(parse_number(token) is not None for cell in row for token in cell.split()) >= _MIN_PIXEL_COUNT


def open_table(path: str) -> Table:
    return read_text_columns(path)[0] if is_parquet(path) else read_text_table(path)


def read_table(path: str, options: ReadOptions) -> RawDataset:
    table, path_index = open_table(path), ImagePathIndex.from_table_path(path)
    if match := find_file_column(table, path_index):
        return read_file_table(*match, path_index, options)
    if not isinstance(table, CsvTable):
        raise InputError(f"{path} has no column of images or image file names.")
    return read_pixel_table(table, options)
