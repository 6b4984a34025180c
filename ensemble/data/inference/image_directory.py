"""Read a directory of image files, with labels from subdirectories, tables or file names, in that order."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ensemble.data.dataset import SkippedExample
from ensemble.data.inference import annotation_files, directory_layout
from ensemble.data.inference.annotation_files import DirectoryTables
from ensemble.data.inference.directory_layout import DirectoryLayout
from ensemble.data.inference.table_columns import AmbiguousLabelsError, SplitColumnError
from ensemble.data.labels import format_quoted_list, get_natural_sort_key, get_spelling_key, normalize_name
from ensemble.data.readers import filesystem
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, get_parent
from ensemble.data.readers.raw_dataset import (
    Example,
    MissingLabelsError,
    RawDataset,
    ReadOptions,
    build_raw_dataset,
    build_unlabeled_dataset,
    format_count_note,
    infer_split_from_path,
)
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

_EXPECTED_LAYOUT = "Expected one subdirectory per class, such as cats/ and dogs/, or a table of file names and labels."
_DIRECTORY_SUMMARY = "one directory per class"
_UNSUPPORTED_IMAGE = re.compile(r"\.(dcm|nii|dng|cr[23]|nef|arw|raw|jp2|jxl|exr|psd)\Z")
_DATA_FILE_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".mat", ".zip", ".gz", ".tar", ".7z", ".rar")
_SEPARATORS = " ._-()"
_GENERIC_WORD = (  # default names from cameras, phones and scripts
    r"(img|image|imgs|dsc[fn]?|dcim|pxl|pic|pict|picture|photo|screenshot|screen shot|whatsapp|frame|scan|sample|file"
    r"|copy|aug|train|test|val|valid)"
)
_GENERIC_AFFIXES = re.compile(rf"^({_GENERIC_WORD}([ ._-]+|$))+|([ ._-]+{_GENERIC_WORD})+$", re.IGNORECASE)
_MAX_OUTLIER_FRACTION = 0.02
# The words before a number (cat.12.jpg) or a code (cat_3f9a.jpg), and the words after the last number (12_cat.jpg).
_WORD_PATTERNS = {"name-start": (r"^(\D*)(?:\d+(?![^\W_])|$)", r"^(\D*)[ ._-]"), "name-end": (r"\d(\D*)$",)}
# Numbers and codes may be dates or patient ids, so these patterns require `labels_from`.
_FIELD_PATTERNS = {"name-start": r"^([^\W_]+)", "name-end": r"([^\W_]+)$"}

OptionalLabels = list[str | None]


def infer_file_name_labels(paths: Sequence[str], position: str | None) -> tuple[str, OptionalLabels] | None:
    """Return the position of the labels in the file names and the labels, or None. `position` selects one."""
    candidates = {}
    for pattern_position, pattern in _list_patterns(paths, position):
        if pattern_position not in candidates and (labels := _validate_name_labels(_extract_labels(paths, pattern))):
            candidates[pattern_position] = labels
    if len(candidates) > 1 and candidates["name-start"] != candidates["name-end"]:
        choices = ", or ".join(_format_choice(*candidate) for candidate in candidates.items())
        raise InputError(f"The file names in {get_parent(paths[0])} contain two sets of labels: {choices}.")
    return next(iter(candidates.items()), None)


def match_file_name_labels(paths: Sequence[str], classes: Collection[str], position: str | None) -> OptionalLabels:
    """Return the labels of held-out images if most file names contain one of `classes`, or else an empty list."""
    known_keys = set(map(get_spelling_key, classes))
    for _, pattern in _list_patterns(paths, position):
        labels = _extract_labels(paths, pattern)
        known_labels = {label for label in set(labels) if label and get_spelling_key(label) in known_keys}
        if sum(label in known_labels for label in labels) * 2 > len(labels):
            return labels
    return []


def format_file_name_hint(paths: Sequence[str]) -> str:
    candidates = filter(None, (infer_file_name_labels(paths, position) for position in _FIELD_PATTERNS))
    choices = ", or ".join(_format_choice(*candidate) for candidate in candidates)
    return f" The file names could give the labels {choices}." if choices else ""


def _list_patterns(paths: Sequence[str], position: str | None) -> list[tuple[str, str]]:
    """Return the (position, pattern) pairs in order of preference."""
    if position is None:
        return [(key, pattern) for key, patterns in _WORD_PATTERNS.items() for pattern in patterns]
    patterns = [*_WORD_PATTERNS[position], _FIELD_PATTERNS[position]]
    # In c1_007 and c2_012, the first number may be part of the label.
    has_numbered_prefix = all(re.match(r"[^\W\d_]+\d+[ ._-]+\d", get_basename(path)) for path in paths)
    return [(position, pattern) for pattern in (reversed(patterns) if has_numbered_prefix else patterns)]


def _extract_labels(paths: Sequence[str], pattern: str) -> OptionalLabels:
    matches = map(re.compile(pattern).search, (get_basename(path).rpartition(".")[0] for path in paths))
    texts = (match[1].strip(_SEPARATORS) if match else "" for match in matches)
    return [normalize_name(_GENERIC_AFFIXES.sub("", text)) or None for text in texts]


def _validate_name_labels(labels: OptionalLabels) -> OptionalLabels | None:
    """Return `labels` with unique ones set to None, if those are rare and there are few classes."""
    keys = {label: get_spelling_key(label) for label in set(labels) if label}
    counts = Counter(keys[label] for label in labels if label)
    repeated = [label if label and counts[keys[label]] > 1 else None for label in labels]
    class_count = sum(count > 1 for count in counts.values())
    has_few_outliers = repeated.count(None) <= max(len(labels) >= 20, _MAX_OUTLIER_FRACTION * len(labels))
    return repeated if has_few_outliers and 2 <= class_count <= len(labels) / 3 else None


def _format_choice(position: str, labels: OptionalLabels) -> str:
    return f"{format_quoted_list(sorted(set(filter(None, labels))), 3)} with {format_option('labels_from', position)}"


def _format_class_hint() -> str:
    return f"If it is a class, pass {format_option('labels_from', 'folders')}."


@dataclass
class _InferenceState:
    examples: list[Example] = field(default_factory=list)
    label_descriptions: list[str] = field(default_factory=list)
    labels_from: str = "folders"  # the option value that reproduces these labels
    notes: list[str] = field(default_factory=list)
    missing: list[SkippedExample] = field(default_factory=list)

    @property
    def classes(self) -> set[str]:
        return {example.label for example in self.examples if example.label}


def read_image_directory(root: DirectoryNode, options: ReadOptions) -> RawDataset:
    if not root.has_images():
        raise MissingLabelsError(f"{root.path} contains no images. {_EXPECTED_LAYOUT}{_describe_other_files(root)}")
    mask_directories, mask_paths = options.get_rule(directory_layout.remove_masks)(root)
    if options.prediction_shape:
        directories = sorted(root.walk(), key=lambda node: list(map(get_natural_sort_key, Path(node.path).parts)))
        paths = [path for directory in directories for path in sorted(directory.images, key=get_natural_sort_key)]
        return build_unlabeled_dataset(root.path, filesystem.open_image_files(paths))

    labels_from = options.labels_from
    tables = annotation_files.find_tables(root, options) if labels_from in (None, "tables") else DirectoryTables()
    if options.label_column and (tables.listings or tables.listing_errors):
        labels_from = "tables"
    try:
        layout = directory_layout.infer_layout(root, labels_from is not None)
        state = _read_directory_labels(layout, options, with_classes=labels_from in (None, "folders"))
    except InputError:
        if not tables.labeled_listings:
            raise
        layout = DirectoryLayout(root, [(None, root)])
        state = _read_directory_labels(layout, options, with_classes=False)
    for path, error in tables.listing_errors.items():
        # Without its table, a split would be lost.
        if not state.classes and (not tables.labeled_listings or infer_split_from_path(path.removeprefix(root.path))):
            raise error
    has_held_out_directory = any(example.label and example.split not in (None, "train") for example in state.examples)
    options.get_rule(validate_tables)(tables, state, root)
    _add_tables(state, tables, root)
    if labels_from not in (None, "tables"):  # a table that does not supply the labels still supplies groups
        listings = annotation_files.find_tables(root, options).listings
        groups = {row.path: row.group for listing in listings for row in listing.examples if row.group}
        state.examples = [example._replace(group=groups.get(example.path)) for example in state.examples]
    if labels_from not in ("folders", "tables"):
        _add_file_name_labels(state, labels_from)
    if not state.classes:
        _assign_single_class(state, layout, tables, labels_from, root, options)
    split_lists = annotation_files.SplitLists()
    if not has_held_out_directory:
        split_lists = options.get_rule(annotation_files.read_split_lists)(root, state.examples, tables.listings)
    may_have_label_file = labels_from is None and not tables.labeled_listings
    if may_have_label_file and (cause := annotation_files.describe_unread_label_file(root, tables, split_lists.paths)):
        raise InputError(
            f"{cause} If it does not contain the labels and the classes are "
            f"{format_quoted_list(sorted(state.classes), 3)}, pass {format_option('labels_from', state.labels_from)}."
        )
    _apply_split_lists(state, split_lists, tables, root, options)

    used = {example.path for example in state.examples}
    unused = [directory for directory in layout.unused if used.isdisjoint(directory.list_images())]
    state.notes += [f"{directory.path} is not used, because it is outside the splits." for directory in unused]
    if len(layout.splits) > 1 and layout.splits[0][1].path == layout.root.path != layout.splits[1][1].path:
        state.notes.append(f"{layout.splits[1][1].path} is read as a split. {_format_class_hint()}")
    state.notes += format_count_note(
        "Mask or annotation directories, not used", [node.path for node in mask_directories]
    )
    state.notes += format_count_note("Segmentation masks, not used", mask_paths)
    used.update(path for directory in unused for path in directory.list_images())
    unused_paths = [path for path in root.list_images() if path not in used]
    state.notes += format_count_note("Images outside any class, not used", unused_paths)
    special_files = [path for directory in root.walk() for path in directory.special_files]
    state.missing += [SkippedExample(path, "it is not a regular file") for path in special_files]
    summary = " and ".join(state.label_descriptions)
    if layout.has_splits:
        labeled_splits = {example.split for example in state.examples if example.label}
        summary += f", in {format_quoted_list([node.name for split, node in layout.splits if split in labeled_splits])}"
    dataset = build_raw_dataset(layout.root.path, state.examples, state.missing, summary, options)
    return replace(
        dataset,
        splits={name: replace(split, is_ordered=False) for name, split in dataset.splits.items()},
        notes=(*state.notes, *dataset.notes),
        unlabeled_paths=dataset.unlabeled_paths or tuple(_find_unlabeled_tables(tables, state)),
        has_columns=bool(tables.listings),
    )


def _read_directory_labels(layout: DirectoryLayout, options: ReadOptions, with_classes: bool) -> _InferenceState:
    state, prefer_classes = _InferenceState(), options.labels_from is not None
    prefix_length = len(os.path.join(layout.root.path, ""))  # noqa: PTH118
    split_paths: dict[str | None, str] = {}
    skipped = []
    for split, directory in sorted(layout.splits, key=lambda pair: pair[0] != "train"):
        classes: list[DirectoryNode] = []
        if with_classes and split != "unlabelled":
            directory, classes = directory_layout.find_class_directories(directory, state.classes, prefer_classes)
        if not classes:
            state.examples += [Example(path, path[prefix_length:], None, split) for path in directory.list_images()]
            continue
        if split_paths.setdefault(split, directory.path) != directory.path:
            raise InputError(
                f"{split_paths[split]} and {directory.path} are both the {split} split. "
                f"Choose with {format_option('data')} and {format_option('test_data')}."
            )
        unlabeled = _find_unlabeled_directories(classes, options)
        state.notes += [f"{child.path} is read as unlabeled images. {_format_class_hint()}" for child in unlabeled]
        for child in classes:
            label = None if child in unlabeled else normalize_name(child.name)
            state.examples += [Example(path, path[prefix_length:], label, split) for path in child.list_images()]
            skipped += child.list_other_files()
        for child in directory.subdirectories if split in (None, "train") else []:
            if not child.has_images():
                _check_imageless_directory(child, directory)
            skipped += [] if child in classes else child.list_other_files()
        state.label_descriptions = [_DIRECTORY_SUMMARY]
    state.notes += format_count_note("Files without an image extension, not used", skipped)
    return state


def _check_imageless_directory(directory: DirectoryNode, parent: DirectoryNode) -> None:
    """Raise InputError if `directory` is an empty class or a class in an unsupported format."""
    files = directory.list_other_files()
    # Deleting a run leaves an empty log directory.
    if not (files or parent.has_run_output or directory.name in ("checkpoints", "logs")):
        raise InputError(f"The class directory {directory.path} contains no images. Add images or remove it.")
    if unsupported := next((path for path in files if _UNSUPPORTED_IMAGE.search(path.lower())), None):
        raise InputError(
            f"The class directory {directory.path} contains only unsupported images, such as {unsupported}."
        )


def validate_tables(tables: DirectoryTables, state: _InferenceState, root: DirectoryNode) -> None:
    """Drop unrelated lists from `tables`. Raise InputError for an invalid split column or a label conflict."""
    for error in tables.listing_errors.values():
        if isinstance(error, SplitColumnError):
            hint = f" To train without that split, pass {format_option('labels_from', 'folders')}."
            raise InputError(f"{error}{hint if state.classes else ''}")
    tables.listings = annotation_files.drop_unrelated_lists(tables.listings, state.examples)
    annotation_files.check_class_names(state.examples, tables.listings, root.path)


def _find_unlabeled_directories(directories: list[DirectoryNode], options: ReadOptions) -> list[DirectoryNode]:
    if options.labels_from is not None:
        return []
    return options.get_rule(directory_layout.find_unlabeled_directories)(directories, options.known_classes)


def _add_tables(state: _InferenceState, tables: DirectoryTables, root: DirectoryNode) -> None:
    errors = (*tables.listing_errors.values(), *tables.read_errors.values())
    state.notes += [f"A table is not used. {error}" for error in errors]
    if not tables.listings:
        return
    labeled = tables.labeled_listings
    original = state.examples
    state.examples, are_directories_classes = annotation_files.merge_table_labels(original, tables.listings, root.path)
    if not labeled:  # the tables only assign splits, so unlisted images are kept
        listed_paths = {example.path for example in state.examples}
        state.examples += [example for example in original if example.path not in listed_paths]
    state.missing += [example for table in tables.listings for example in table.missing]
    state.label_descriptions = state.label_descriptions if are_directories_classes else []
    names = [table.path.removeprefix(root.path + os.sep) for table in labeled or tables.listings]
    if labeled:
        state.label_descriptions.append(f"labels in {labeled[0].label_location} of {format_quoted_list(names, 3)}")
    elif {example.split for example in state.examples} != {example.split for example in original}:
        state.label_descriptions.append(f"the splits in {format_quoted_list(names, 3)}")


def _apply_split_lists(
    state: _InferenceState,
    split_lists: annotation_files.SplitLists,
    tables: DirectoryTables,
    root: DirectoryNode,
    options: ReadOptions,
) -> None:
    """Assign the listed splits. An unusable list raises InputError, unless `options.labels_from` is set."""
    if split_lists.error and options.labels_from is None:
        option = format_option("labels_from", "tables" if tables.labeled_listings else state.labels_from)
        raise InputError(f"{split_lists.error} To train without that split, pass {option}.")
    if split_lists.error:
        state.notes.append(f"A split file is not used. {split_lists.error}")
    # A split that a table has assigned takes precedence.
    paths = {example.path for example in state.examples if example.split in (None, "train")}
    splits = {path: split for path, split in split_lists.splits.items() if path in paths and split != "train"}
    if splits:
        state.examples = [row._replace(split=splits.get(row.path, row.split)) for row in state.examples]
        names = [path.removeprefix(root.path + os.sep) for path in split_lists.paths]
        state.label_descriptions.append(f"the splits in {format_quoted_list(names, 3)}")


def _add_file_name_labels(state: _InferenceState, position: str | None) -> None:
    """Label unlabeled training data by file name, and each held-out split whose names contain the training classes."""
    labels: dict[str, str | None] = {}
    examples, classes = state.examples, state.classes
    if not classes:
        paths = [example.path for example in examples if example.split in (None, "train")]
        paths = paths or [example.path for example in examples]
        if (inferred := infer_file_name_labels(paths, position)) is None:
            return
        state.labels_from, training_labels = inferred
        labels.update(zip(paths, training_labels, strict=True))
        classes = set(filter(None, training_labels))
    labeled_splits = {example.split for example in examples if example.label}
    for split in {example.split for example in examples} - labeled_splits - {None, "train", "unlabelled"}:
        paths = [example.path for example in examples if example.split == split]
        labels.update(zip(paths, match_file_name_labels(paths, classes, position), strict=False))
    if labels:
        state.examples = [example._replace(label=labels.get(example.path, example.label)) for example in examples]
        sample = next(example for example in state.examples if labels.get(example.path))
        state.label_descriptions.insert(0, f"labels in file names ({get_basename(sample.path)} is {sample.label!r})")


def _assign_single_class(
    state: _InferenceState,
    layout: DirectoryLayout,
    tables: DirectoryTables,
    labels_from: str | None,
    root: DirectoryNode,
    options: ReadOptions,
) -> None:
    """Treat a single subdirectory as one class, which suffices for evaluation. Otherwise, raise InputError."""
    errors = [table.label_error for table in tables.listings if table.label_error]
    ambiguities = [error for error in errors if isinstance(error, AmbiguousLabelsError)]
    if ambiguities or (errors and labels_from == "tables"):
        raise (ambiguities or errors)[0]
    if tables.read_errors:
        raise next(iter(tables.read_errors.values()))
    children = layout.root.list_image_subdirectories()
    paths = [example.path for example in state.examples if example.split in (None, "train")]
    hint = format_file_name_hint(paths) if paths else ""
    is_single_class = len(children) == 1 and not layout.root.images and directory_layout.can_be_class(children[0])
    if _find_unlabeled_directories(children, options):
        is_single_class = False
    if is_single_class and not hint and not errors and labels_from in (None, "folders"):
        state.examples = [example._replace(label=normalize_name(children[0].name)) for example in state.examples]
        state.label_descriptions = [_DIRECTORY_SUMMARY]
        return
    if len(children) > 1 and not layout.has_splits:
        names = format_quoted_list([child.name for child in children], 3)
        hint += f" If {names} are classes, pass {format_option('labels_from', 'folders')}."
    message = f"{layout.root.path} contains images, but no class directories or other labels."
    raise MissingLabelsError(f"{message} {_EXPECTED_LAYOUT}{hint}{_describe_other_files(root)}")


def _describe_other_files(root: DirectoryNode) -> str:
    names = [get_basename(path) for path in root.list_other_files() if path.lower().endswith(_DATA_FILE_SUFFIXES)]
    return f" If the data is in {format_quoted_list(names, 3)}, extract it or save its labels as CSV." if names else ""


def _find_unlabeled_tables(tables: DirectoryTables, state: _InferenceState) -> list[str]:
    """Return the tables that list only unlabeled test images."""
    unlabeled_paths = {row.path for row in state.examples if row.label is None}
    return [
        table.path
        for table in tables.listings
        if all(row.split in ("test", "unlabelled") and row.path in unlabeled_paths for row in table.examples)
    ]
