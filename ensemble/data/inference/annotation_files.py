"""Read labels and splits from the tables and split files (meta/test.txt, splits.json) in an image directory."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ensemble.data.inference.image_paths import ImagePathIndex
from ensemble.data.labels import format_quoted_list, get_spelling_key
from ensemble.data.preprocessing.decode import IMAGE_SUFFIXES
from ensemble.data.readers.file_tables import TableListing, find_file_column, is_table, list_examples, open_table
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, get_parent, is_file, open_file
from ensemble.data.readers.parquet import has_image_column
from ensemble.data.readers.raw_dataset import (
    Example,
    MissingLabelsError,
    ReadOptions,
    infer_split_from_name,
    infer_split_from_path,
    is_split_name,
)
from ensemble.data.readers.tables import Table, has_image_suffix
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

_MAX_TABLES_PER_DIRECTORY = 40  # more indicate per-image files, such as bounding boxes
_NOTICE_FILE = re.compile(r"readme|licen[cs]e|credits|attribution", re.IGNORECASE)
_UNSUPPORTED_LABEL_SUFFIXES = (".json", ".xml", ".xlsx", ".xls", ".ods", ".mat")
_LABEL_FILE = re.compile(r"label|annotation|truth|^train", re.IGNORECASE)
_TRAINING_TABLE = re.compile(r"(train(ing)?(?!.*(submi|pred)).*|labels)\.", re.IGNORECASE)
_OUTPUT_FIELDS = re.compile(rb'"(confidence|suggested|fingerprint)"')
_SPLIT_PRECEDENCE = {None: -1, "train": 0, "validation": 1, "held out": 2, "test": 3, "unlabelled": -1}
_SPLIT_ORDER = ("train", "validation", "held out", "test")  # an image in two lists gets the later split
_SPLIT_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json")
_BINARY_SUFFIXES = (".mat", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".xlsx", ".xls")
_UNSUPPORTED_SPLIT_SUFFIXES = (*_BINARY_SUFFIXES, ".xml", ".yaml", ".yml")
_LIST_WORD = re.compile(r"splits?|partitions?|setid|lists?|indices|idx|ids")
_NEUTRAL_NAME = re.compile(  # what may remain of a split file's name after `_LIST_WORD` is removed
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?|h[eo]ld[ _-]?out"
    r"|images?|imgs?|files?|names?|data|sets?|fold|[\W\d_])*"
)
_PREDICTION_FIELDS = re.compile(rb'source[",].*[",](confidence|suggested|predicted)\b', re.DOTALL)
_MAX_CELL_COUNT = 16  # a wider row contains pixels or features
_MAX_OVERLAP_FRACTION = 0.25
_MIN_COVERAGE = 0.9

Entry = tuple[str, str | None]  # an image's name or path, and its split


@dataclass
class DirectoryTables:
    listings: list[TableListing] = field(default_factory=list)
    listing_errors: dict[str, InputError] = field(default_factory=dict)  # tables that list images but are invalid
    read_errors: dict[str, InputError] = field(default_factory=dict)

    @property
    def labeled_listings(self) -> list[TableListing]:
        return [table for table in self.listings if not table.label_error]


def find_tables(root: DirectoryNode, options: ReadOptions) -> DirectoryTables:
    image_index = ImagePathIndex(root.path, root)
    tables, readable_tables = DirectoryTables(), []
    for path in _iter_candidate_files(root, is_table):
        if has_image_column(path):
            continue
        try:
            readable_tables.append(open_table(path))
        except InputError as error:
            if not path.lower().endswith(".txt") or _is_possible_label_file(path):
                tables.read_errors[path] = error
    for table in _exclude_prediction_tables(readable_tables, options):
        try:
            if file_column := find_file_column(table, image_index, is_explicit=False):
                listing = _build_listing(*file_column, image_index, options)
                tables.listings += [] if _is_class_index(listing) else [listing]
        except InputError as error:
            tables.listing_errors[table.path] = error
    return tables


def merge_table_labels(examples: list[Example], tables: list[TableListing], path: str) -> tuple[list[Example], bool]:
    """Return `examples` with the labels, splits and groups of `tables`, and whether directories are still classes."""
    rows = _index_by_image(tables)
    pairs = {
        (example.label, row.label): example
        for example in examples
        if example.label and (row := rows.get(example.path)) and row.label
    }
    keys = {tuple(map(get_spelling_key, pair)) for pair in pairs}
    directory_keys, table_keys = {key for key, _ in keys}, {key for _, key in keys}
    are_classes = not (len(directory_keys) == 1 < len(table_keys))  # false for images/ beside samples/
    if are_classes and not len(keys) == len(directory_keys) == len(table_keys):
        conflict = max(pairs, key=lambda pair: get_spelling_key(pair[0]) != get_spelling_key(pair[1]))
        table_path = next(table.path for table in tables if not table.label_error)
        raise _create_conflict_error(path, table_path, pairs[conflict].source, *conflict)
    class_names: dict[str | None, str] = {label: name for name, label in pairs} if are_classes else {}
    merged = []
    for example in examples:
        directory_label = example.label if are_classes else None
        if row := rows.pop(example.path, None):
            label = directory_label or class_names.get(row.label, row.label)
            merged.append(Example(example.path, example.source, label, row.split or example.split, row.group))
        elif directory_label or example.split not in (None, "train"):
            merged.append(example._replace(label=directory_label))
    # An image outside the split directories is used only if its row has a split.
    has_splits = any(example.split for example in examples)
    extra_rows = [row for row in rows.values() if row.split or not has_splits]
    merged += [row._replace(label=class_names.get(row.label, row.label)) for row in extra_rows]
    return merged, are_classes and any(example.label for example in examples)


def check_class_names(examples: list[Example], tables: list[TableListing], directory: str) -> None:
    """Raise InputError if a table labels an image with the name of another class directory."""
    labels = {example.path: example.label for example in examples if example.label} if tables else {}
    classes = set(map(get_spelling_key, set(labels.values())))
    for table in tables:
        pairs = {(labels[row.path], row.label): row for row in table.examples if row.label and row.path in labels}
        table_classes = {get_spelling_key(label) for _, label in pairs}
        if all(map(str.isdecimal, table_classes)) and not table_classes <= classes:
            continue  # another numbering, such as 1 to 3 for the directories 0 to 2
        for (directory_label, label), row in pairs.items():
            if get_spelling_key(label) in classes and get_spelling_key(label) != get_spelling_key(directory_label):
                raise _create_conflict_error(directory, table.path, row.source, directory_label, label)


def _create_conflict_error(directory: str, table: str, source: str, directory_label: str, label: str) -> InputError:
    options = " or ".join(format_option("labels_from", value) for value in ("folders", "tables"))
    return InputError(
        f"The subdirectories of {directory} and the table {table} give different labels: {source} is in "
        f"{directory_label!r}, but is listed as {label!r}. Choose with {options}."
    )


def describe_unread_label_file(
    root: DirectoryNode, tables: DirectoryTables, split_files: Collection[str]
) -> str | None:
    """Return the reason that a probable label file was not read, or None. `split_files` have been read."""
    for path, error in tables.read_errors.items():
        if _is_possible_label_file(path):
            return str(error)
    paths = _iter_candidate_files(
        root, lambda path: path.lower().endswith(_UNSUPPORTED_LABEL_SUFFIXES) and path not in split_files
    )
    for path in filter(_is_possible_label_file, paths):
        return f"{path} has an unsupported format. Save it as CSV in UTF-8, with a file name and a label per row."
    return None


def _iter_candidate_files(root: DirectoryNode, predicate: Callable[[str], bool]) -> Iterator[str]:
    for directory in root.walk():
        if len(paths := list(filter(predicate, directory.other_files))) <= _MAX_TABLES_PER_DIRECTORY:
            yield from (path for path in paths if not _NOTICE_FILE.match(get_basename(path)))


def _is_possible_label_file(path: str) -> bool:
    """Return whether the file is named like a label file or lists images. Prediction output is excluded."""
    head = b""
    with contextlib.suppress(InputError), open_file(path) as file:  # for an unreadable file, only the name is checked
        head = file.read(1 << 20).replace(b"\0", b"").lower()  # UTF-16 has a zero byte per ASCII character
    if _OUTPUT_FIELDS.search(head) or "submi" in get_basename(path).lower():
        return False
    image_count = sum(head.count(suffix.encode()) for suffix in IMAGE_SUFFIXES)
    return bool(_LABEL_FILE.search(get_basename(path))) or image_count > 4


def _exclude_prediction_tables(tables: list[Table], options: ReadOptions) -> Iterator[Table]:
    """Yield `tables` except for sample submissions, tables derived from them, and this package's prediction output."""

    def get_signature(table: Table) -> tuple[object, ...]:
        return table.header, [row[0] for row in table.head]

    samples = [get_signature(table) for table in tables if "submi" in get_basename(table.path).lower()]
    for table in tables:
        names = table.normalized_names
        is_output = "source" in names[:2] and not {"confidence", "suggested", "predicted"}.isdisjoint(names)
        # Training and test images are often both numbered from 0, so train.csv may have the sample's ids.
        if not is_output and (get_signature(table) not in samples or options.get_rule(is_training_table)(table.path)):
            yield table


def is_training_table(path: str) -> bool:
    return _TRAINING_TABLE.match(get_basename(path)) is not None


def _build_listing(table: Table, column: int, image_index: ImagePathIndex, options: ReadOptions) -> TableListing:
    split = infer_split_from_path(table.path.removeprefix(image_index.path))
    # A test table may lack columns of the training table.
    if table.get_missing_column_error(options.group_column, "group_column"):
        options = replace(options, group_column=None)
    if error := table.get_missing_column_error(options.label_column, "label_column"):
        listing = list_examples(table, column, image_index, replace(options, label_column=None))
        listing = replace(listing, examples=[row._replace(label=None) for row in listing.examples], label_error=error)
    else:
        listing = list_examples(table, column, image_index, options)
    return replace(listing, examples=[row if row.split else row._replace(split=split) for row in listing.examples])


def _is_class_index(table: TableListing) -> bool:
    """Return whether `table` maps class ids to names. With numbered images, it resembles a label table."""
    labels = {row.label for row in table.examples if row.source.isdecimal() and not row.split}
    return len(labels) == len(table.examples) > 1


def _index_by_image(tables: list[TableListing]) -> dict[str, Example]:
    """Return one merged row per image path. An image in two tables is held out if either table holds it out."""
    rows: dict[str, Example] = {}
    table_paths: dict[str, str] = {}
    conflict_count = 0
    for table in tables:
        for row in table.examples:
            table_paths.setdefault(row.path, table.path)
            if (first := rows.setdefault(row.path, row)) is row:
                continue
            if first.label and row.label and get_spelling_key(first.label) != get_spelling_key(row.label):
                raise InputError(
                    f"{row.source} is {first.label!r} in {table_paths[row.path]}, but {row.label!r} in {table.path}. "
                    f"Choose one table, such as {format_option('data', table.path)}."
                )
            conflict_count += {first.split, row.split} == {"train", "test"}
            split = max(first.split, row.split, key=_SPLIT_PRECEDENCE.__getitem__)
            rows[row.path] = first._replace(label=first.label or row.label, split=split, group=first.group or row.group)
    if conflict_count * 4 > len(rows):
        raise InputError(
            f"The tables {format_quoted_list([table.path for table in tables], 4)} assign the same images to different "
            f"splits. Choose with {format_option('data')} and {format_option('test_data')}, "
            f"or pass {format_option('labels_from', 'folders')}."
        )
    return rows


@dataclass
class SplitLists:
    splits: dict[str, str] = field(default_factory=dict)  # by image path
    paths: list[str] = field(default_factory=list)  # the files that were read
    error: str | None = None  # the reason that the source's split cannot be applied


def read_split_lists(root: DirectoryNode, examples: Sequence[Example], listings: Sequence[TableListing]) -> SplitLists:
    """Read the split files in `root`. `listings` are the tables whose rows are already resolved to images."""
    result, image_index = SplitLists(), ImagePathIndex(root.path, root)
    labels = {example.path: example.label for example in examples if example.label}
    tables = {table.path: table for table in listings if any(row.split for row in table.examples)}
    overlap, errors = set(), {}
    for path in root.list_other_files():
        if not _is_possible_split_file(path, image_index):
            continue
        try:
            if path in tables:
                entries = [(row.path, row.split) for row in tables[path].examples]
            else:
                entries = _read_entries(path, image_index, labels)
        except InputError as error:
            errors[path] = error
            continue
        assigned = [(image, split) for image, split in entries if image in labels and split in _SPLIT_ORDER]
        result.paths += [path] if assigned else []
        if _get_file_split(path) == "train" and "val" in get_basename(path).lower():
            assigned = [entry for entry in assigned if entry[1] != "train"]  # trainval.txt includes validation images
        for image, split in assigned:
            if (previous := result.splits.setdefault(image, split)) != split:
                overlap.add(image)
                result.splits[image] = max(previous, split, key=_SPLIT_ORDER.index)

    file_splits = list(map(_get_file_split, result.paths))
    has_one_file_per_split = len(set(filter(None, file_splits))) == len(file_splits)
    if not has_one_file_per_split and len(overlap) > _MAX_OVERLAP_FRACTION * len(result.splits):
        message = f"The lists {format_quoted_list(result.paths, 4)} assign {len(overlap):,} images to multiple splits."
        return SplitLists({}, result.paths, f"{message} Keep the lists of one fold.")
    # An unreadable file is harmless if its split is known from another file or a directory.
    known_splits = {"train", *result.splits.values(), *(example.split for example in examples)}
    has_test_split = "test" in result.splits.values() or any(row.label and row.split == "test" for row in examples)
    for path, cause in errors.items():
        file_split = _get_file_split(path)
        if not (file_split in known_splits if file_split else has_test_split):
            result.error = f"{path} appears to define a split, but cannot be read. {cause}"
    return result


def drop_unrelated_lists(listings: list[TableListing], examples: Sequence[Example]) -> list[TableListing]:
    """Drop tables such as test_errors.txt, which add only the split in their name, unless lists cover `examples`."""

    def is_unrelated(table: TableListing) -> bool:
        split = infer_split_from_name(get_basename(table.path))
        stem = re.sub("labels?|annotations?", "", _parse_name(table.path)[0])
        if split in (None, "train") or _parse_split(stem) or any(row.split != split for row in table.examples):
            return False
        other_rows = [row for listing in listings if listing is not table for row in listing.examples]
        if labeled_paths := {row.path for row in (*examples, *other_rows) if row.label}:
            return labeled_paths.issuperset(row.path for row in table.examples)
        return isinstance(table.label_error, MissingLabelsError)

    covered_paths = {row.path for table in listings for row in table.examples if row.split}
    has_coverage = len(covered_paths) >= _MIN_COVERAGE * len(examples)
    return [table for table in listings if has_coverage or not is_unrelated(table)]


def _parse_name(path: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(get_basename(path))  # noqa: PTH122
    return stem.lower(), suffix.lower()


def _is_possible_split_file(path: str, image_index: ImagePathIndex) -> bool:
    stem, suffix = _parse_name(path)
    if suffix in _SPLIT_FILE_SUFFIXES:
        has_split_name = "split" in stem or _is_named_as_split_file(stem) or _parse_split(stem) is not None
        # test_001.txt contains the boxes or the caption of test_001.jpg.
        return has_split_name and not (re.search(r"\d", stem) and image_index.find_matches(stem))
    return suffix in _UNSUPPORTED_SPLIT_SUFFIXES and _is_named_as_split_file(stem)


def _is_named_as_split_file(stem: str) -> bool:
    """Return True for splits, setid and test_ids, but not for split_log, file_list or test."""
    remainder, word_count = _LIST_WORD.subn(" ", stem)
    has_split_word = re.search(r"split|partition|setid|train|val|test", stem)
    return bool(word_count and has_split_word and _NEUTRAL_NAME.fullmatch(remainder))


def _get_file_split(path: str) -> str | None:
    return _parse_split(_parse_name(path)[0])


def _parse_split(stem: str) -> str | None:
    """Return the split of a name such as trainlist01 or testimages. test_results and train_test_split have none."""
    remainder = _LIST_WORD.sub(" ", stem.replace("eval_partition", ""))  # CelebA's file covers every split
    tokens = re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?", r" \g<0> ", remainder)
    return infer_split_from_name(tokens) if _NEUTRAL_NAME.fullmatch(remainder) else None


def _read_entries(path: str, image_index: ImagePathIndex, labels: dict[str, str]) -> list[Entry]:
    """Return each listed image's path and split, or nothing if the file is not a list of images."""
    stem, suffix = _parse_name(path)
    if suffix in _UNSUPPORTED_SPLIT_SUFFIXES or re.search("indices|idx", stem):
        raise InputError("Save it as train.txt and test.txt, with one image path per line.")
    with open_file(path) as file:
        if _PREDICTION_FIELDS.search(file.read(4096)):
            return []
    split = _parse_split(stem)
    if suffix == ".json":
        raw_entries = _read_json_entries(path, split, image_index, labels)
    elif stem == "train_test_split" and is_file(index_path := get_parent(path) + os.sep + "images.txt"):
        # CUB-200: images.txt has "ID PATH" rows, and this file has "ID IS_TRAINING" rows.
        names = {row[0]: row[-1] for row in map(str.split, _read_lines(index_path))}
        flags = {"1": "train", "0": "test"}
        raw_entries = [(names.get(row[0], ""), flags.get(row[-1])) for row in map(str.split, _read_lines(path))]
    else:
        raw_entries = [_parse_line(line, split, image_index) for line in _read_lines(path)]
    matches = [(_find_image(name, row_split, image_index), row_split) for name, row_split in raw_entries if row_split]
    entries: list[Entry] = [(image, row_split) for image, row_split in matches if image]
    is_index_list = split is not None and len(raw_entries) > 1 and all(name.isdecimal() for name, _ in raw_entries)
    if not entries and raw_entries and (_is_named_as_split_file(stem) or is_index_list):
        raise InputError("Expected an image path in each entry, and a split name in the entry or the file name.")
    return entries


def _read_text(path: str) -> str:
    with open_file(path) as file:
        content = file.read()
    return content.decode(json.detect_encoding(content), "surrogateescape" if b"\0" not in content else "replace")


def _read_lines(path: str) -> list[str]:
    return [line for line in map(str.strip, _read_text(path).splitlines()) if line]


def _parse_line(line: str, split: str | None, image_index: ImagePathIndex) -> Entry:
    cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line, maxsplit=_MAX_CELL_COUNT)]
    if len(cells) == 1:
        cells = line.rsplit(maxsplit=1) if has_image_suffix(line.rsplit(maxsplit=1)[0]) else line.split()
    if len(cells) > _MAX_CELL_COUNT:
        return "", None
    if split and image_index.find_matches(line):
        return line, split
    split = split or next((infer_split_from_name(cell) for cell in cells if is_split_name(cell)), None)
    # In a row that has a name, a number is a row index or a class.
    stems = [cell for cell in cells if not cell.isdecimal() and image_index.find_matches(cell)]
    return [*filter(has_image_suffix, cells), *stems, *cells][0], split


def _read_json_entries(
    path: str, split: str | None, image_index: ImagePathIndex, labels: dict[str, str]
) -> list[Entry]:
    try:
        document = json.loads(_read_text(path))
        if isinstance(document, list) and split and any(isinstance(item, int) for item in document):
            raise InputError("Expected image paths, but found numbers.")
        if split is None or not isinstance(document, dict):
            return list(_walk_json(document, split))
        # Food-101 lists each split's images by class. Other keys may be labels that are not read.
        entries = []
        for key, value in document.items():
            for name, entry_split in _walk_json(value, split):
                label = labels.get(_find_image(name, split, image_index) or "")
                if label and get_spelling_key(label) != get_spelling_key(key) and not _NEUTRAL_NAME.fullmatch(key):
                    raise InputError(f"It lists {name!r} under {key!r}, but the image's class is {label!r}.")
                entries.append((name, entry_split))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"It is not valid JSON: {error}.") from error
    return entries


def _walk_json(value: Any, split: str | None) -> Iterator[Entry]:
    """Yield the entries of [NAME], {SPLIT: [NAME]} and {NAME: SPLIT}, at any depth of objects."""
    if isinstance(value, list):
        for item in value:
            fields = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
            if any(isinstance(cell, str) and has_image_suffix(cell) for cell in fields):
                raise InputError("Its entries have several fields. Save it as CSV with file, label and split columns.")
            yield (item, split) if isinstance(item, str) else ("", None)  # a number may be an index or a file name
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, str) and is_split_name(item):
                yield key, infer_split_from_name(item)
            else:
                yield from _walk_json(item, _parse_split(key.lower()) or split)


def _find_image(name: str, split: str, image_index: ImagePathIndex) -> str | None:
    paths = image_index.find_matches(name) if name else []
    if len(paths) > 1:
        directories = {path: get_parent(path.removeprefix(image_index.path)) for path in paths}
        paths = [path for path in paths if infer_split_from_path(directories[path]) == split] or paths
    if len(paths) > 1:
        raise InputError(f"{name!r} matches both {paths[0]} and {paths[1]}. Write each image's path in full.")
    return paths[0] if paths else None
