"""Write predictions with the columns and row order of a competition's sample submission."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ensemble.data.inference.image_paths import ImagePathIndex
from ensemble.data.labels import format_quoted_list, get_spelling_key, normalize_cell
from ensemble.data.readers.file_tables import is_table, open_table
from ensemble.data.readers.filesystem import DirectoryNode
from ensemble.data.readers.raw_dataset import infer_split_from_name
from ensemble.data.readers.tables import CsvTable, Table, is_total, parse_number
from ensemble.errors import InputError
from ensemble.evaluation.predictions import Predictions
from ensemble.option_formatting import pluralize

_LABEL_COLUMN = -1  # a sentinel class index for the column that holds the predicted label
_TARGET_COLUMN_PATTERN = re.compile("class|label|category|pred|target")
_ID_COLUMN_PATTERN = re.compile(r".*(id|file|filename|path|image|img|name)")
_DEFAULT_INDEX_NAMES = ("", "unnamed0", "index", "indexlevel0")  # as pandas writes them
_PROBABILITY = re.compile(r"prob(abilit|a?s?(?![a-z]))", re.IGNORECASE)
_NEGATION = re.compile(" (not?|non|without|free) ")
_BOOLEAN_LITERALS = (("False", "True"), ("false", "true"), ("FALSE", "TRUE"))
_BINARY_CLASS_NAMES = {"0": "1", "-1": "1", "false": "true", "no": "yes", "neg": "pos", "negative": "positive"}


class SampleSubmission:
    """A sample submission matched to the classes and images. It is built before prediction, to fail early."""

    def __init__(self, sample: Path, classes: Sequence[str], inputs: Sequence[str], sources: Sequence[str]) -> None:
        table = open_table(str(sample.absolute()))
        if not isinstance(table, CsvTable) or table.header is None:
            raise InputError(f"{sample} is not a sample submission, which is a CSV file with a header.")
        self.separator = table.separator
        self.header = table.header[: max(index for index, name in enumerate(table.header) if name) + 1]
        self.id_column = next((index for index, name in enumerate(table.normalized_names) if _is_id(name, classes)), 0)
        self.rows = _read_data_rows(table, self.id_column)
        self.ids = [row[self.id_column] for row in self.rows]
        other_columns = [index for index in range(len(self.header)) if index != self.id_column]
        self.target_columns = _find_target_columns(table, other_columns, classes)
        self.class_indices = _map_columns_to_classes(table, self.target_columns, classes)
        self.sources = _match_ids_to_sources(table, self.id_column, self.ids, inputs, sources)
        self.boolean_literals, content = None, "one probability per class"
        if len(self.class_indices) == 1:
            self.boolean_literals = _find_boolean_literals(table, self.target_columns[0], classes)
            prefix, class_index = (
                "whether it is" if self.boolean_literals else "the probability of",
                self.class_indices[0],
            )
            content = "its predicted label" if class_index == _LABEL_COLUMN else f"{prefix} {classes[class_index]!r}"
        self.notes: tuple[str, ...] = (f"It has {pluralize(len(self.ids), 'row')}, each with {content}.",)
        if unmatched_count := len(set(sources) - set(self.sources)):
            self.notes += (f"Images skipped because they have no id in {sample}: {unmatched_count:,}.",)

    def matches_file(self, path: Path) -> bool:
        table, column = open_table(str(path.absolute())), self.id_column
        return table.header == self.header and [row[column] for row in _read_data_rows(table, column)] == self.ids


class SubmissionWriter:
    def __init__(self, file: IO[str], submission: SampleSubmission) -> None:
        self._csv = csv.writer(file, delimiter=submission.separator, lineterminator="\n")
        self._submission = submission
        self._cells = {source: [""] * len(submission.class_indices) for source in submission.sources}

    def add(self, batch: Predictions) -> None:
        for source, label, row in zip(batch.sources, batch.labels, batch.probabilities, strict=True):
            if source in self._cells and label is not None:
                self._cells[source] = [self._format_cell(index, label, row) for index in self._submission.class_indices]

    def _format_cell(self, class_index: int, label: str, probabilities: np.ndarray) -> str:
        if class_index == _LABEL_COLUMN:
            return label
        if self._submission.boolean_literals:
            return self._submission.boolean_literals[int(probabilities.argmax() == class_index)]
        return f"{probabilities[class_index]:.7g}"

    def finish(self) -> None:
        submission = self._submission
        self._csv.writerow(submission.header)
        for row, source in zip(submission.rows, submission.sources, strict=True):
            cells = dict(enumerate(row)) | dict(zip(submission.target_columns, self._cells[source], strict=True))
            self._csv.writerow(cells.get(index, "") for index in range(len(submission.header)))


def _read_data_rows(table: Table, id_column: int) -> list[list[str]]:
    rows = (row for _, row in table.iter_rows() if len(row) > id_column and row != table.header)
    return [row for row in rows if row[id_column] and not is_total(row[id_column])]


def _find_target_columns(table: Table, columns: list[int], classes: Sequence[str]) -> list[int]:
    """Return the `columns` that take predictions. The others hold text, such as comments, and are copied."""
    if not columns:
        raise InputError(f"{table.path} has no column besides the id.")
    class_keys = set(map(get_spelling_key, classes))
    return [
        column
        for column, title in zip(columns, map(table.get_title, columns), strict=True)
        if _TARGET_COLUMN_PATTERN.match(table.normalized_names[column])
        or get_spelling_key(title) in class_keys
        or (_find_boolean_literals(table, column, classes) and _find_class_in_title(title, classes) is not None)
        or all(parse_number(row[column]) is not None or row[column] in classes for row in table.head)
    ] or columns


def _is_id(name: str, classes: Sequence[str]) -> bool:
    return bool(_ID_COLUMN_PATTERN.fullmatch(name)) and not _TARGET_COLUMN_PATTERN.match(name) and name not in classes


def _map_columns_to_classes(table: Table, columns: list[int], classes: Sequence[str]) -> list[int]:
    """Return the class index for each of `columns`, or `_LABEL_COLUMN` for a column that takes the label."""
    titles = list(map(table.get_title, columns))
    class_indices = {get_spelling_key(name): index for index, name in enumerate(classes)}
    class_indices |= {name: index for index, name in enumerate(classes)}
    # For example, class_0 and class_1 name the classes 0 and 1.
    prefix = re.sub(r"(?<=[\W_])[^\W_]+$|\d+$", "", os.path.commonprefix(titles)) if len(titles) > 1 else ""  # noqa: RUF071
    for names in (titles, [title.removeprefix(prefix) for title in titles]):
        matches = [class_indices.get(name, class_indices.get(get_spelling_key(name))) for name in names]
        indices = [index for index in matches if index is not None]
        if len(indices) == len(matches) and (len(matches) == 1 or sorted(indices) == list(range(len(classes)))):
            return indices
    if len(columns) != 1:
        raise InputError(
            f"{table.path} has the columns {format_quoted_list(titles)} besides the id. "
            f"Expected one for the label, or one for each of the run's classes, {format_quoted_list(classes)}."
        )
    return [_map_single_column(table, columns[0], classes)]


def _map_single_column(table: Table, column: int, classes: Sequence[str]) -> int:
    """Return `_LABEL_COLUMN`, unless the title or cells of `column` show that it refers to one class."""
    title, cells = table.get_title(column), {normalize_cell(row[column]) for row in table.head} - {""}
    placeholders, class_index = cells - set(classes), _find_class_in_title(title, classes)
    are_numbers = all(parse_number(cell) is not None for cell in cells)
    if not (
        any(0 < (parse_number(cell) or 0) < 1 for cell in placeholders)
        or _find_boolean_literals(table, column, classes)
        or (are_numbers and _PROBABILITY.search(title))
        or (are_numbers and placeholders and class_index is not None)
    ):
        return _LABEL_COLUMN
    if class_index is not None:
        return class_index
    if len(classes) != 2:
        raise InputError(f"{table.path} expects one probability, but the run has {len(classes)} classes.")
    keys = [name.lower() for name in classes]
    for negative, positive in _BINARY_CLASS_NAMES.items():
        if set(keys) == {negative, positive}:
            return keys.index(positive)
    raise InputError(
        f"The column {title!r} of {table.path} does not specify whether it refers to {classes[0]!r} or {classes[1]!r}. "
        f"Rename it to that class in the sample, and back to {title!r} in the submission."
    )


def _find_class_in_title(title: str, classes: Sequence[str]) -> int | None:
    """Return the index of the one class named in `title` (has_cancer), or None if it is negated (not_cancer)."""

    def normalize(text: str) -> str:
        return " ".join(["", *re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()), ""])

    matches = [name for name in classes if normalize(name) in normalize(title)]
    match = max(matches, key=len, default=None)
    if match is None or sum(normalize(name) not in normalize(match) or len(name) == len(match) for name in matches) > 1:
        return None
    return None if _NEGATION.search(normalize(title).replace(normalize(match), " ")) else list(classes).index(match)


def _find_boolean_literals(table: Table, column: int, classes: Sequence[str]) -> tuple[str, str] | None:
    """Return the (false, true) literals in `column`, if it is boolean and they are not class names."""
    cells = {row[column] for row in table.head} - set(classes)
    return next((pair for pair in _BOOLEAN_LITERALS if cells and cells <= set(pair)), None)


def _match_ids_to_sources(
    table: Table, column: int, ids: list[str], inputs: Sequence[str], sources: Sequence[str]
) -> list[str]:
    """Return each id's image: by a column of the input tables, by file name, or else by row number."""
    id_name, id_columns = table.normalized_names[column], _read_id_columns(inputs, table.normalized_names[column], ids)
    candidates = {f"the column {name!r}": _match_by_value(ids, values, sources) for name, values in id_columns.items()}
    if not sources[0].endswith("[0]") and len(id_columns.get(id_name, ())) != len(sources):
        candidates = {"the file names": _match_by_file_name(ids, sources)} | candidates
    complete = {title: matches for title, matches in candidates.items() if set(map(len, matches)) == {1}}
    if complete:
        title, selected = next(iter(complete.items()))
        if conflict := next((other for other, matches in complete.items() if matches != selected), None):
            raise InputError(
                f"The ids in {table.path} match both {title} and {conflict}, with different images. "
                f"Rename the id column of {inputs[0]} to {table.get_title(column)!r}."
            )
    elif candidates:
        selected = max(candidates.values(), key=lambda matches: sum(map(bool, matches)))
    else:
        # Rows have no names, so the ids must number all of them, from 0 or from 1.
        numbers = [int(name) if name.isdecimal() else -1 for name in ids]
        if sorted(numbers) not in (list(range(len(sources))), list(range(1, len(sources) + 1))):
            raise InputError(f"The {len(ids):,} ids of {table.path} do not number the {len(sources):,} input rows.")
        first = min(numbers)
        return [sources[number - first] for number in numbers]
    if missing := [name for name, images in zip(ids, selected, strict=True) if not images]:
        raise InputError(
            f"{len(missing):,} of the {len(ids):,} ids in {table.path} match no input image: "
            f"{format_quoted_list(missing, 5)}. They were compared with {' and '.join(candidates)}."
        )
    for name, images in zip(ids, selected, strict=True):
        if len(images) > 1:
            raise InputError(
                f"The id {name!r} in {table.path} matches {images[0]} and {images[1]}. Pass only the test images."
            )
    return [images[0] for images in selected]


def _match_by_value(ids: list[str], values: list[str], sources: Sequence[str]) -> list[list[str]]:
    sources_by_id: dict[str, list[str]] = {}
    if len(values) == len(sources):  # otherwise the reader skipped rows, and values and sources are not aligned
        for value, source in zip(values, sources, strict=True):
            sources_by_id.setdefault(normalize_cell(value), []).append(source)
    return [sources_by_id.get(normalize_cell(name), []) for name in ids]


def _match_by_file_name(ids: list[str], sources: Sequence[str]) -> list[list[str]]:
    """Return each id's images. If an id matches both test images and others, match only test images."""

    def match_ids(paths: Iterable[str]) -> list[list[str]]:
        images = ImagePathIndex("", DirectoryNode("", "", images=list(dict.fromkeys(paths))))
        return [images.find_matches(name) for name in ids]

    def get_split(path: str) -> str | None:
        return next(filter(None, map(infer_split_from_name, Path(path.removeprefix(root)).parts[:-1])), None)

    root = os.path.commonprefix(list(sources)).rpartition(os.sep)[0]  # noqa: RUF071
    splits = {source: get_split(source) for source in sources}
    if {"train", "test"} <= set(splits.values()) and not any("/" in name or "\\" in name for name in ids):
        test_matches = match_ids(source for source in sources if splits[source] == "test")
        other_matches = match_ids(source for source in sources if splits[source] != "test")
        if any(map(all, zip(test_matches, other_matches, strict=True))):
            return test_matches
    return match_ids(sources)


def _read_id_columns(inputs: Sequence[str], id_name: str, ids: list[str]) -> dict[str, list[str]]:
    """Return the input tables' column `id_name` or, without it, every column that identifies their rows."""
    columns: dict[str, list[str]] = {}
    for path in inputs if all(map(is_table, inputs)) else ():
        table = open_table(str(Path(path).absolute()))
        names = dict(enumerate(table.normalized_names)) if table.header else {0: "1"}
        # Names with digits are pixel columns, unless they end like an id.
        indices = [
            index
            for index, name in names.items()
            if not table.header or name == id_name or _is_id(name, ()) or not any(map(str.isdigit, name))
        ]
        for _, row in table.iter_rows():
            for index in indices if row != table.header else ():
                if index < len(row) and row[index] and not is_total(row[index]):
                    columns.setdefault(names[index], []).append(row[index])
    if id_name in columns:
        return {id_name: columns[id_name]}
    return {name: values for name, values in columns.items() if _is_key_column(name, values, ids)}


def _is_key_column(name: str, values: list[str], ids: list[str]) -> bool:
    """Return whether a column has mostly distinct values, and either the name of an id or most of the `ids`."""
    distinct_values = set(map(normalize_cell, values))
    if len(distinct_values) * 2 <= len(values) or _TARGET_COLUMN_PATTERN.match(name):
        return False
    if name in _DEFAULT_INDEX_NAMES:  # in order, it is only the row number
        return all(values != list(map(str, range(start, start + len(values)))) for start in (0, 1))
    return _is_id(name, ()) or len(distinct_values & set(map(normalize_cell, ids))) * 2 > len(ids)
