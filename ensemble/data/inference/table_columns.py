"""Infer the label column and the split columns of a table, and parse their cells."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ensemble.data.labels import (
    MAX_SMALL_CLASS_COUNT,
    describe_numbers,
    find_missing_values,
    find_tag_lists,
    format_quoted_list,
    is_quantity,
    normalize_labels,
    normalize_name,
)
from ensemble.data.readers.raw_dataset import MissingLabelsError, ReadOptions, infer_split_from_name, is_split_name
from ensemble.data.readers.tables import (
    INDEX_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    Row,
    Table,
    TargetColumn,
    has_image_suffix,
    parse_boolean,
    parse_number,
)
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

# Column names are matched against `Table.normalized_names`.
_GEOMETRY_COLUMN = re.compile(r"(bbox|box|roi|center|centre|pos|img|image|c)?([xy](min|max|[0-2])?|[wh]|width|height)")
_PROVENANCE_COLUMN = re.compile(r"k?fold|patient(id)?|author|photographer|licen[cs]e|url")
_SAMPLE_ID_COLUMN = re.compile(r"(patient|lesion|specimen|slide|video|clip|case|study|series|exam|scan)(u?id|no)")
_LABEL_STUDIO_NAMES = ("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement")
_UNLABELED_VALUES = ("unlabeled", "unlabelled", "todo", "tbd")
_DASHES = ("-", "--", "---", "\N{EN DASH}", "\N{EM DASH}")
_LIST_LITERAL = re.compile(r"""(?:\{"choices": ?)?\[([^][]+)\]\}?|[({](['"][^:]+['"])[)}]""")
_LIST_ITEM = re.compile(r""""[^"]*"|'[^']*'|[^\s,]+""")
_SPLIT_NAMES = ("split", "set", "subset", "dataset", "datasplit", "splitname", "usage", "partition", "phase")
_CODED_SPLIT_NAME = re.compile(r".*(split|partition)(id|name|type)?|(sub)?set(id)?|train(or|val|valid)?test")
_FLAG_AFFIXES = re.compile(r"^(is|in|(used?)?(for|in))+|(flag|split|image|sample|row)$")
_FLAG_WORDS = {"yes": True, "y": True, "t": True, "x": True, "no": False, "n": False, "f": False}
_MAX_SPLIT_VALUES = 20

ReservedColumns = Collection[int | None]
ColumnCells = Mapping[int, Sequence[str]]  # the cells of each column, by column index


class AmbiguousLabelsError(InputError):
    """The table may contain labels, but `label_column` must select their column."""


class SplitColumnError(InputError):
    """A table defines a split that cannot be read."""


def _format_titles(table: Table, columns: Sequence[int], max_count: int = 10) -> str:
    return format_quoted_list([table.get_title(column) for column in columns], max_count)


def create_ambiguity_error(table: Table, columns: Sequence[int]) -> AmbiguousLabelsError:
    titles, option = _format_titles(table, columns), format_option("label_column")
    return AmbiguousLabelsError(f"{table.path}: choose the label among the columns {titles} with {option}.")


def read_targets(
    table: Table, rows: list[Row], reserved: ReservedColumns, options: ReadOptions
) -> tuple[list[str | None], str, tuple[TargetColumn, ...]]:
    """Return each row's raw target or None, a description of their location, and the columns to validate."""
    column = find_named_label_column(table, options, reserved)
    if column is not None and options.label_column is None:
        column = _replace_constant_column(table, rows, column, reserved)
    if column is None:
        candidates = _find_candidate_columns(table, rows, reserved)
        flags = [
            index for index in candidates if sum(parse_boolean(row[index]) is None for _, row in rows) * 10 <= len(rows)
        ]
        if (
            table.header
            and len(flags) > 1
            and (labels := _read_one_hot_targets(table, rows, flags, flags == candidates))
        ):
            return labels, f"the one-hot columns {_format_titles(table, flags, 4)}", ()
        candidates = [index for index in candidates if not is_metadata_column(table, index, reserved)] or candidates
        candidates = [index for index in candidates if _has_varying_values(rows, index)] or candidates
        names = table.normalized_names  # unlike the id of a person or an animal, that of a sample is not a class
        candidates = [index for index in candidates if not _SAMPLE_ID_COLUMN.fullmatch(names[index])] or candidates
        text_columns = [index for index in candidates if _has_text(rows, index)]
        if not table.header and len(text_columns) == 1:
            candidates = text_columns  # the numeric columns are a bounding box
        if not candidates:
            raise MissingLabelsError(f"{table.path} lists images but has no labels.")
        if len(candidates) > 1:
            raise create_ambiguity_error(table, candidates)
        column = candidates[0]
    labels = parse_target_cells([row[column] for _, row in rows])
    if not any(labels):
        raise MissingLabelsError(f"{table.path} has no labels in its column {table.get_title(column)!r}.")
    target_column = TargetColumn(table, column, [line for line, _ in rows], labels, rows)
    return labels, f"column {table.get_title(column)!r}", (target_column,)


def validate_target_column(column: TargetColumn, options: ReadOptions) -> None:
    """Raise InputError unless each value of `column` is one class."""
    if options.label_column is None and column.rows:
        _reject_label_lists(column.table, column.rows, column.index, column.values)
    options.get_rule(check_classes)(column, options)


def check_classes(column: TargetColumn, options: ReadOptions) -> None:
    """Raise InputError if `column` contains a numeric score or lists of tags."""
    table = column.table
    counts, title = Counter(filter(None, column.values)), table.get_title(column.index)
    if counts.keys() <= set(options.known_classes):
        return
    is_explicit = options.label_column is not None
    if not is_explicit and is_quantity(counts, title, by_elimination=bool(table.header)):
        raise AmbiguousLabelsError(
            f"{table.path}, column {title!r}: {describe_numbers(counts)} Group the values into ranges or, "
            f"if each value is a class, pass {format_option('label_column', title)}."
        )
    lists = {
        label: items
        for label in counts
        if (match := _LIST_LITERAL.fullmatch(label)) and len(items := _LIST_ITEM.findall(match[1] or match[2])) > 1
    }
    hint = ""
    if not lists and (not is_explicit or len(counts) > MAX_SMALL_CLASS_COUNT):
        lists = find_tag_lists(counts) or ({} if is_explicit else _find_delimited_lists(counts))
        fix = f"pass {format_option('label_column', title)}"
        fix = "join its words with underscores" if len(counts) > MAX_SMALL_CLASS_COUNT else fix
        hint = f" If each cell is one class, {fix}."
    for line, label in zip(column.lines, column.values, strict=True):
        if label in lists:
            items = [item.strip("\"'") for item in lists[label]]
            raise create_multiple_labels_error(table.format_location(line), [""], items, hint)


def _find_delimited_lists(labels: Collection[str]) -> dict[str, list[str]]:
    return {label: items for label in labels if len(items := re.findall(r"[^;|]+", label)) > 1}


def find_named_label_column(table: Table, options: ReadOptions, reserved: ReservedColumns) -> int | None:
    """Return `options.label_column`, or else the column whose header is in `LABEL_COLUMN_NAMES`."""
    if options.label_column is not None:
        return table.find_column(options.label_column, "label_column")
    names = ["" if index in reserved else name for index, name in enumerate(table.normalized_names)]
    matches = [index for expected in LABEL_COLUMN_NAMES for index, name in enumerate(names) if name == expected]
    if not matches:
        return None
    if names.count(name := names[matches[0]]) > 1:
        raise InputError(f"{table.path} has several {name!r} columns. Set {format_option('label_column')} to a number.")
    if not name.startswith("label"):
        # A class name and its id are equivalent, whereas a class and a category are ambiguous.
        distinct_counts = [len({row[index] for row in table.head}) for index in matches]
        if len({tuple(row[index] for index in matches) for row in table.head}) > min(distinct_counts):
            raise create_ambiguity_error(table, matches)
    return matches[0]


def is_metadata_column(table: Table, column: int, reserved: ReservedColumns = ()) -> bool:
    """Return whether `column` contains provenance, a coordinate or a size. `y` is a coordinate only if `x` exists."""
    names = ["" if index in reserved else name for index, name in enumerate(table.normalized_names)]
    if names[column] == "y":
        return "x" in names
    if "annotationid" in names and names[column] in _LABEL_STUDIO_NAMES:
        return True
    return bool(_GEOMETRY_COLUMN.fullmatch(names[column]) or _PROVENANCE_COLUMN.fullmatch(names[column]))


def parse_target_cells(cells: Sequence[str]) -> list[str | None]:
    names = normalize_labels(set(cells))
    missing = find_missing_values(names.values())
    missing |= {name for name in names.values() if name.lower() in _UNLABELED_VALUES}
    others = set(names.values()) - missing - {"?", *_DASHES}
    if all(len(name) > 1 or name.isdecimal() for name in others):  # among single letters or symbols, ? is a class
        missing |= {"?", *_DASHES} if len(others) > 1 else {"?"}
    # Dataset hubs mask test labels as -1. With only 1, or 0 and 1, it is a class.
    numbers = others - {"-1"}
    if not numbers or (all(map(str.isdecimal, numbers)) and len(numbers) > 1 and numbers != {"0", "1"}):
        missing.add("-1")
    return [None if names[cell] in missing else names[cell] for cell in cells]


def _replace_constant_column(table: Table, rows: list[Row], column: int, reserved: ReservedColumns) -> int:
    """If `column` is constant, such as the dataset's topic, return the only text column that varies."""
    is_constant = rows[0][1][column] and not _has_varying_values(rows, column)
    if table.normalized_names[column].startswith("label") or not is_constant:
        return column
    candidates = _find_candidate_columns(table, rows, reserved)
    others = [index for index in candidates if _has_varying_values(rows, index) and _has_text(rows, index)]
    return others[0] if len(others) == 1 else column


def _has_varying_values(rows: list[Row], column: int) -> bool:
    return any(row[column] != rows[0][1][column] for _, row in rows)


def _has_text(rows: list[Row], column: int) -> bool:
    return any(row[column] and parse_number(row[column]) is None for _, row in rows)


def _find_candidate_columns(table: Table, rows: list[Row], reserved: ReservedColumns) -> list[int]:
    """Return the columns that could contain the label."""
    names = table.normalized_names
    columns = [
        index for index in range(table.column_count) if index not in reserved and any(row[index] for _, row in rows)
    ]
    if table.header:
        columns = [index for index in columns if names[index] not in INDEX_COLUMN_NAMES]
    elif len(columns) > 1 and [row[0] for row in table.head] == list(map(str, range(len(table.head)))):
        columns = [index for index in columns if index != 0]  # an index without a header
    return [
        index
        for index in columns
        if not is_metadata_column(table, index, reserved)  # a one-hot column may be named x or w
        or (len(names[index]) == 1 and {parse_boolean(row[index]) for _, row in rows} == {False, True})
        if not has_image_suffix(table.head[0][index])
        if not len({row[index] for _, row in rows}) == len(rows) > 20  # captions, timestamps and URLs are unique
    ]


def _read_one_hot_targets(
    table: Table, rows: list[Row], columns: list[int], is_forced: bool
) -> list[str | None] | None:
    """Return each row's class. Unless `is_forced`, return None if `columns` are not one-hot, but boolean attributes."""
    names = {column: normalize_name(table.get_title(column)) for column in columns}
    row_labels = [[name for column, name in names.items() if parse_boolean(row[column])] for _, row in rows]
    empty_rows = [row for row, labels in zip(rows, row_labels, strict=True) if not labels]
    zero_lines = [line for line, row in empty_rows if any(row[column] for column in columns)]
    if not is_forced and (zero_lines or any(len(labels) > 1 for labels in row_labels)):
        return None
    for (line, row), labels in zip(rows, row_labels, strict=True):
        if invalid := [column for column in columns if parse_boolean(row[column]) is None]:
            value, title = row[invalid[0]], table.get_title(invalid[0])
            raise InputError(f"{table.format_location(line)}: expected 0 or 1 in column {title!r}, received {value!r}.")
        if len(labels) > 1:
            raise create_multiple_labels_error(table.format_location(line), row, labels)
    if len(zero_lines) == len(rows):
        raise MissingLabelsError(f"{table.path} has no labels: its one-hot columns are 0 in every row.")
    if len(zero_lines) * 3 > len(rows):
        raise InputError(
            f"{table.format_location(zero_lines[0])}: the columns {format_quoted_list([*names.values()])} are all 0 in "
            f"{len(zero_lines):,} of {len(rows):,} rows. If these rows are a class, add a column for it, or choose one "
            f"column with {format_option('label_column')}. If they are unlabeled, leave their cells empty."
        )
    return [labels[0] if labels and labels[0].lower() not in _UNLABELED_VALUES else None for labels in row_labels]


def _reject_label_lists(table: Table, rows: Sequence[Row], column: int, labels: Sequence[str | None]) -> None:
    """Raise InputError for "cat;dog", and for "cat dog" or "cat+dog" if each word is a label, unlike "hot dog"."""
    distinct = set(filter(None, labels))
    tokens = {label: re.findall(r"""[^\s,;|\[\]"']+""", label) for label in distinct}
    terms = {label: re.split(r"\s*[+/&]\s*|\s+and\s+", label) for label in distinct}
    compounds = {label: parts for label, parts in terms.items() if len(set(parts)) > 1 and distinct.issuperset(parts)}
    is_plural = table.normalized_names[column].endswith(("tags", "labels", "classes", "categories", "ids"))
    has_shared_tokens = is_plural and len(set().union(*tokens.values())) < len(distinct)
    for (line, row), label in zip(rows, labels, strict=True):
        if label and (len(set(tokens[label])) > 1 or label in compounds):
            parts = [part.strip(" \"'") for part in re.split(r"[,;|]", label.strip("[]"))]
            if len(parts) > 1 and (re.search(r"[;|]|^\[", label) or distinct.issuperset(parts)):
                items = parts
            elif label in compounds:
                items = compounds[label]
            elif has_shared_tokens or distinct.issuperset(tokens[label]):
                items = tokens[label]
            else:
                continue
            hint = f" If {label!r} is one class, pass {format_option('label_column', table.get_title(column))}."
            raise create_multiple_labels_error(table.format_location(line), row, items, hint)


def create_multiple_labels_error(
    location: str, row: Sequence[str], labels: Sequence[str], hint: str = ""
) -> InputError:
    image = next(filter(has_image_suffix, row), row[0] if row[0] and row[0] not in labels else "the image")
    message = f"{location}: {image} has several labels, {format_quoted_list(labels)}."
    return InputError(f"{message} Each image needs exactly one class.{hint}")


def get_cells(table: Table, rows: Sequence[Row]) -> ColumnCells:
    return {column: [row[column] for _, row in rows] for column in range(table.column_count)}


def find_split_columns(table: Table, cells: ColumnCells, reserved: ReservedColumns, options: ReadOptions) -> list[int]:
    """Return one column of split names, one flag column per split, or no column. `cells` must cover all rows."""
    cells = {column: values for column, values in cells.items() if column not in reserved}
    return options.get_rule(select_split_columns)(table, cells, options)


def select_split_columns(table: Table, cells: dict[int, Sequence[str]], options: ReadOptions) -> list[int]:
    named = find_named_split_columns(table, cells)
    names = table.normalized_names
    label = next((names.index(name) for name in LABEL_COLUMN_NAMES if name in names), None)
    if options.label_column is None and label in cells:
        del cells[label]
    # A sole column named `test` or `set` is the label.
    is_sole = len(cells) == 1 and table.column_count <= 2 and label is None and options.label_column is None
    varying = {column: distinct for column, values in cells.items() if len(distinct := set(values)) > 1}
    flags = _find_flag_columns(table, cells, {} if is_sole else varying, named)
    named = [column for column in named if column in flags or not _has_is_prefix(table, column)]
    matches = [
        index for index in varying if index not in flags and (index in named or _has_split_values(varying[index]))
    ]
    matches = [column for column in matches if names[column] == "split"] or matches
    if len({tuple(map(infer_split_from_name, cells[column])) for column in matches}) > 1:
        raise SplitColumnError(
            f"{table.path}: the columns {_format_titles(table, matches)} define different splits. "
            "Rename the intended column to 'split'."
        )
    # Codes such as 0, 1 and 2 do not identify the splits, so `read_splits` rejects them.
    coded = [
        column
        for column, distinct in varying.items()
        if _CODED_SPLIT_NAME.fullmatch(names[column]) and len(distinct) <= 3 and not is_sole
    ]
    return matches[:1] or flags or coded[:1] or named[:1]


def find_named_split_columns(table: Table, cells: ColumnCells) -> list[int]:
    """Return the columns whose header is a common name for a split, such as `subset` or `is_valid`."""
    names, matches = table.normalized_names, []  # the property is O(column count), so read it once
    for column, values in cells.items():
        name = names[column]
        if name == "split" and not any(values):
            break
        has_split_names = name in _SPLIT_NAMES and any(map(infer_split_from_name, set(values)))
        if name == "split" or has_split_names or _has_is_prefix(table, column):
            matches.append(column)
    return matches


def is_split_candidate(table: Table, column: int) -> bool:
    """Return whether the header or the first rows of `column` suggest a split."""
    return bool(_get_flagged_split(table, column)) or all(is_split_name(row[column]) for row in table.head)


def read_splits(table: Table, columns: Sequence[int], cells: ColumnCells, lines: Sequence[int]) -> list[str | None]:
    """Return the split of each row, or None for each if `columns` is empty. `lines` has the rows' line numbers."""
    if not columns:
        return [None] * len(lines)
    flagged = [_get_flagged_split(table, column) for column in columns]
    unflagged = "train" if "train" not in flagged else "test" if "test" not in flagged else None

    def parse_split(values: tuple[str, ...]) -> str | None:
        flags = list(map(_parse_flag, values))
        if not flagged[0] or None in flags:
            return infer_split_from_name(values[0]) if len(values) == 1 else None
        selected = [split for split, flag in zip(flagged, flags, strict=True) if flag] or [unflagged]
        return selected[0] if len(selected) == 1 else None

    rows = list(zip(*(cells[column] for column in columns), strict=True))
    splits = {values: parse_split(values) for values in set(rows)}
    for line, values in zip(lines, rows, strict=True):
        if splits[values] is None:
            expected = "1 for the row's split and 0 otherwise" if flagged[0] else "train, validation or test"
            raise SplitColumnError(
                f"{table.format_location(line)}: {format_quoted_list(values)} in the column{'s' * (len(columns) > 1)} "
                f"{_format_titles(table, columns)} is not a split. Write {expected}, or rename the column."
            )
    return [splits[values] for values in rows]


def _has_split_values(distinct: set[str]) -> bool:
    """Return whether the `distinct` cells of a column name at least two splits. Unlike test, test_tube may not."""
    if len(distinct) > _MAX_SPLIT_VALUES or any(map(has_image_suffix, distinct)):
        return False
    exact = set(filter(is_split_name, distinct))
    if exact and all(map(infer_split_from_name, distinct - {""})):
        exact = distinct
    return len(set(map(infer_split_from_name, exact)) - {None}) > 1


def _find_flag_columns(table: Table, cells: ColumnCells, varying: dict[int, set[str]], named: list[int]) -> list[int]:
    """Return the boolean columns that are named for a split, such as `is_test` or `holdout`."""
    booleans = {
        column: [bool(_parse_flag(value)) for value in cells[column]]
        for column, distinct in varying.items()
        if all(_parse_flag(value) is not None for value in distinct)
    }
    flags = [column for column in booleans if _get_flagged_split(table, column)]
    if len(booleans) > len(flags) and all(sum(row) == 1 for row in zip(*booleans.values(), strict=True)):
        return []  # one-hot classes, such as bus, car and train

    # A `valid` column that is mostly true is a quality check.
    names = table.normalized_names
    flags = [
        column for column in flags if names[column] != "valid" or sum(booleans[column]) * 2 <= len(booleans[column])
    ]
    prefixed = [column for column in named if column in cells and _has_is_prefix(table, column)]
    return sorted({*prefixed, *flags})


def _has_is_prefix(table: Table, column: int) -> bool:
    title = table.get_title(column)
    return bool(re.match(r"[Ii]s[_ A-Z]", title) and infer_split_from_name(title))


def _get_flagged_split(table: Table, column: int) -> str | None:
    """Return the split that a true value in `column` selects, based on its header."""
    if _has_is_prefix(table, column):
        return infer_split_from_name(table.get_title(column))
    name = _FLAG_AFFIXES.sub("", re.sub(r"[\W_]+", "", table.get_title(column).lower()))
    split = infer_split_from_name(name) if is_split_name(name) else None
    return None if split == "unlabelled" else split  # a `prediction` column contains a model's output


def _parse_flag(cell: str) -> bool | None:
    return _FLAG_WORDS.get(cell.lower(), parse_boolean(cell))
