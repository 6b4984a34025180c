"""Tables as rows of text, column lookup, and the parsers for CSV and JSON Lines."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import IO, Any

from ensemble.data.labels import format_quoted_list, normalize_name
from ensemble.data.preprocessing.decode import IMAGE_SUFFIXES
from ensemble.data.readers import filesystem
from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import NO_GROUPING

HEAD_ROW_COUNT = 50
# As returned by `normalize_column_name`. Label names are in order of priority.
INDEX_COLUMN_NAMES = ("", "unnamed0", "unnamed01", "index", "indexlevel0", "id", "imageid", "row", "rowid")
LABEL_COLUMN_NAMES = ("label", "labels", "class", "classname", "target", "category", "digit", "classid")
_TOTAL = re.compile(r"((sub|grand)[ -]?)?totals?\b.*|sum|average|avg|mean|count|summe|gesamt|合計|合计|합계", re.I)
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES = (".csv", ".tsv", ".txt", *_JSON_SUFFIXES)
_PADDING = ',;\t|" \r\n'
_MAX_CELL_LENGTH = 2**31 - 1
_MAX_MULTILINE_CELL_LENGTH = 1 << 17
_FIELD_LIMIT_LOCK = threading.Lock()

Row = tuple[int, list[str]]  # the row number used in messages, and the cells
Line = tuple[int, str]


@dataclass(frozen=True)
class Table:
    path: str
    header: list[str] | None
    head: list[list[str]]  # the first rows of data
    iter_rows: Callable[[], Iterator[Row]]
    row_unit: str  # "line" or "row"

    @property
    def column_count(self) -> int:
        return len(self.head[0])

    @property
    def normalized_names(self) -> list[str]:
        return [normalize_column_name(name) for name in self.header or [""] * self.column_count]

    def get_title(self, column: int) -> str:
        return self.header[column] if self.header else str(column + 1)

    def format_location(self, number: int) -> str:
        return f"{self.path}, {self.row_unit} {number}"

    def find_column(self, requested: str | None, option_name: str) -> int | None:
        """Return the index of the column `requested`: a header name, a 1-based number or "last"."""
        if requested is None or (option_name, requested) == ("group_column", NO_GROUPING):
            return None
        header = self.header or []
        for normalize in (normalize_name, normalize_column_name):
            if normalize(requested) in (names := [normalize(name) for name in header]):
                return names.index(normalize(requested))
        if requested == "last":
            return self.column_count - 1
        if requested.isdecimal() and 1 <= int(requested) <= self.column_count:
            return int(requested) - 1
        hint = f"Its columns are {format_quoted_list(header)}" if header else "It has no header: pass a number from 1"
        raise InputError(f"{self.path} has no column {requested!r} for {format_option(option_name)}. {hint}.")

    def get_missing_column_error(self, requested: str | None, option_name: str) -> InputError | None:
        try:
            self.find_column(requested, option_name)
        except InputError as error:
            return error
        return None

    def create_width_error(self, number: int, row: Sequence[str]) -> InputError:
        return InputError(f"{self.format_location(number)}: expected {self.column_count:,} values, found {len(row):,}.")


@dataclass(frozen=True)
class TargetColumn:
    """The raw targets in one column of `table`, with the context that validation errors cite."""

    table: Table
    index: int
    lines: Sequence[int]
    values: Sequence[str | None]
    rows: Sequence[Row] = ()  # empty for a table of pixels


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", normalize_name(name).casefold())


def parse_number(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


@lru_cache(maxsize=256)
def parse_boolean(cell: str) -> bool | None:
    """Return the value of a true, false, 1, 0 or empty cell, and None for any other."""
    text = unicodedata.normalize("NFKC", cell).lower()
    value = {"true": 1.0, "false": 0.0, "": 0.0}.get(text, parse_number(text))
    return bool(value) if value in (0, 1) else None


def has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def is_total(cell: str) -> bool:
    """Return whether `cell` is a spreadsheet's label for a row of totals."""
    return _TOTAL.fullmatch(cell.strip(" :")) is not None


@dataclass(frozen=True)
class CsvTable(Table):
    """A CSV table, which also provides unsplit lines for a faster parser."""

    separator: str
    iter_lines: Callable[[], Iterator[Line]]


def is_text_table(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(_SUFFIXES)


def read_text_table(path: str) -> Table:
    lines = list(itertools.islice(_iter_lines(path), HEAD_ROW_COUNT))
    if not lines:
        raise InputError(f"{path} is empty.")
    if lines[0][1].lstrip().startswith("<"):
        raise InputError(f"{path} is an HTML page, not a table. Download it again.")
    if path.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        return _read_json_lines_table(path)
    with _wrap_csv_errors(path):
        return _read_csv_table(path, _detect_separator([line for _, line in lines]))


def open_csv_table(path: str, separator: str, header: list[str] | None, width: int, first_line: int) -> CsvTable:
    """Open a CSV file whose layout is known."""
    rows = partial(_iter_rows, path, separator, first_line)
    head = list(itertools.islice((row for _, row in rows() if len(row) == width), HEAD_ROW_COUNT))
    lines = partial(_read_records, path, separator, width, first_line)
    return CsvTable(path, header, head, rows, "line", separator, lines)


def split_line(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.strip(" \r\n")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in _read_row(reader) or []]


def is_packed_pixels(cell: str) -> bool:
    """Return whether `cell` holds a whole image as space-separated numbers."""
    return cell.count(" ") > 62 and None not in map(parse_number, cell.split())


def _read_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Return the next row, or None at the end. The csv module's field limit is process-wide, so it is restored."""
    with _FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)


def format_cell(value: Any) -> str:
    """Convert a typed `value` to the text that a CSV file would contain."""
    if isinstance(value, list | dict):
        if isinstance(value, list) and len(value) < 2:
            return format_cell(value[0]) if value else ""
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _read_json_lines_table(path: str) -> Table:
    def iter_records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in _iter_lines(path):
            try:
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line} is not JSON: {error}.") from error
            if not isinstance(record, dict):
                raise InputError(f'{path}, line {line}: expected an object, such as {{"file": "1.jpg", "label": 0}}.')
            yield line, record

    header = list({key: None for _, record in iter_records() for key in record})  # a row may lack its label
    rows = lambda: ((line, [format_cell(record.get(key)) for key in header]) for line, record in iter_records())  # noqa: E731
    return Table(path, header, [row for _, row in itertools.islice(rows(), HEAD_ROW_COUNT)], rows, "line")


def _read_csv_table(path: str, separator: str) -> CsvTable:
    rows = list(itertools.islice(_iter_rows(path, separator), HEAD_ROW_COUNT))
    if not rows:
        raise InputError(f"{path} is empty.")
    max_cell_count = max(_count_filled_cells(row) for _, row in rows)
    # Skip titles and comments above the table: they have few cells and no data.
    while _count_filled_cells(rows[0][1]) * 2 <= max_cell_count and not _is_data_row(rows[0][1]):
        del rows[0]
    header = None
    if _is_header(rows[0][1], [row for _, row in rows[1:]]):
        header = rows.pop(0)[1]
        header[0] = header[0].removeprefix("#").strip()  # numpy.savetxt writes it as a comment
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
    first_line = rows[0][0]
    head = [row for _, row in rows if not is_total(row[0])] or [row for _, row in rows]
    width = max(Counter(map(len, head)).items(), key=lambda pair: pair[::-1])[0]
    head = [row for row in head if len(row) == width]
    if header is not None and len(header) != width:
        if len(header) > width and any(header[width:]):
            if not any(map(has_image_suffix, head[0])):
                raise InputError(f"{path}, line {first_line}: expected {len(header):,} values, found {width:,}.")
            head = [row + [""] * (len(header) - width) for row in head]  # rows that still lack their label
        else:
            # Either the rows end in a separator, or they start with a row name, as R writes them.
            padding = [""] * (width - len(header))
            header = ([*padding, *header] if head[0][-1] else [*header, *padding])[:width]
    lines = partial(_read_records, path, separator, width, first_line)
    return CsvTable(path, header, head, partial(_iter_rows, path, separator, first_line), "line", separator, lines)


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most lines equally. The comma ranks low, as it may be a decimal mark."""

    def count_consistent_lines(separator: str) -> int:
        widths = [len(split_line(line, separator)) for line in lines if separator in line]
        recent = lines[-9:]
        splits_majority = sum(separator in line for line in recent) * 2 > len(recent)
        return max(Counter(width for width in widths if width > 1).values(), default=0) if splits_majority else 0

    best = max("\t;,|", key=count_consistent_lines)
    if count_consistent_lines(best):
        return best
    if (in_header := [separator for separator in "\t;,|" if separator in lines[0]]) and " " not in lines[-1].strip():
        return in_header[0]  # most rows still lack their label
    # Under a one-word header, spaces are part of the file names.
    allows_spaces = " " in lines[0].strip() or not has_image_suffix(lines[-1].strip())
    return " " if count_consistent_lines(" ") and allows_spaces else ","


def _count_filled_cells(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_data_row(row: list[str]) -> bool:
    return any(map(has_image_suffix, row)) or sum(parse_number(cell) is not None for cell in row) > 1


def _is_header(row: list[str], next_rows: list[list[str]]) -> bool:
    if any(map(has_image_suffix, row)) or any(map(is_packed_pixels, row)):
        return False
    numbers = [value for cell in row if (value := parse_number(cell)) is not None]
    if len(numbers) * 2 < _count_filled_cells(row) or any(map(has_image_suffix, next_rows[0] if next_rows else [])):
        return True
    # pandas numbers the columns of a frame that has no names.
    return len(numbers) > 8 and any(numbers == list(range(start, start + len(numbers))) for start in (0, 1))


def _iter_rows(path: str, separator: str, first_line: int = 1) -> Iterator[Row]:
    with _open_text(path) as file:
        lines = (line.strip(" \n") + "\n" for line in file)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        start = 1
        while (row := _read_row(reader)) is not None:
            is_multiline = reader.line_num > start
            if is_multiline and any(len(cell) > _MAX_MULTILINE_CELL_LENGTH and cell.endswith("\n") for cell in row):
                raise InputError(f"{path}, line {start}: a quotation mark is never closed.")
            if start >= first_line and any(row := [cell.strip() for cell in row]):
                yield start, row
            start = reader.line_num + 1  # a quoted cell may contain line breaks


def _read_records(path: str, separator: str, width: int, first_line: int) -> Iterator[Line]:
    """Yield the unsplit text of each row, joining the lines of a quoted cell that has line breaks."""
    pending: list[Line] = []
    for line in _iter_lines(path, first_line):
        has_odd_quotes = line[1].count('"') % 2 == 1
        if not pending and not has_odd_quotes:
            yield line
            continue
        pending.append(line)
        if (has_odd_quotes and len(pending) > 1) or len(pending) > HEAD_ROW_COUNT:
            text = "".join(part for _, part in pending)
            rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            # Stray quotes in two full rows must not merge them.
            is_one_row = len(_read_row(rows) or []) == width and _read_row(rows) is None
            yield from [(pending[0][0], text)] if is_one_row and text.count(separator) < 2 * (width - 1) else pending
            pending = []
    yield from pending


def check_closed_quotes(table: Table, last_row: Row) -> None:
    """Raise InputError if an unclosed quote made the rest of a CSV file one cell of `last_row`."""
    first_line, row = last_row
    if isinstance(table, CsvTable) and any("\n" in cell for cell in row):
        quote_count = sum(text.count('"') for _, text in _iter_lines(table.path, first_line))
        if quote_count % 2:
            raise InputError(f"{table.format_location(first_line)}: a quotation mark is never closed.")


def _iter_lines(path: str, first_line: int = 1) -> Iterator[Line]:
    with _open_text(path) as file:
        yield from (line for line in enumerate(file, 1) if line[0] >= first_line and line[1].lstrip(_PADDING))


@contextlib.contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    with _wrap_csv_errors(path), filesystem.open_file(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        yield text


@contextlib.contextmanager
def _wrap_csv_errors(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from error
