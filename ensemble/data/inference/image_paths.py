"""Resolve the image names in a table to file paths."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote

from ensemble.data.labels import normalize_cell
from ensemble.data.readers import filesystem
from ensemble.data.readers.filesystem import DirectoryNode, get_basename, get_parent, scan_directory
from ensemble.data.readers.raw_dataset import ReadOptions, infer_split_from_name, infer_split_from_path, is_split_name
from ensemble.data.readers.tables import has_image_suffix
from ensemble.errors import InputError

_COMMON_SUFFIXES = (".png", ".jpg", ".jpeg", ".JPG", ".tif", ".tiff", ".bmp", ".webp")
_TABLE_DIRECTORY_NAME = re.compile(r"annotations?|labels?|meta(data)?|csvs?|splits?|lists?|tables?", re.IGNORECASE)
_TEST_TABLE = re.compile(r"submi(ssion|t)|solution", re.IGNORECASE)
_LABEL_STUDIO_URL = re.compile(r"(?:.*/)?(?:upload/(?:\d+/)?[0-9a-f]{8}-|local-files/\?d=)(.+)")
MAX_MISSING_FRACTION = 0.05  # of a table's images; applies beyond TOLERATED_MISSING_COUNT
TOLERATED_MISSING_COUNT = 3


def has_too_many_missing(missing_count: int, total_count: int) -> bool:
    return missing_count > max(min(TOLERATED_MISSING_COUNT, total_count // 5), MAX_MISSING_FRACTION * total_count)


class ImagePathIndex:
    """Index of the images below `path` by file stem. The directory is scanned at the first lookup."""

    def __init__(self, path: str, tree: DirectoryNode | None = None) -> None:
        self.path, self._tree = path, tree

    @classmethod
    def from_table_path(cls, table: str) -> "ImagePathIndex":
        directory = get_parent(table)
        return cls(get_parent(directory) if _TABLE_DIRECTORY_NAME.fullmatch(get_basename(directory)) else directory)

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        paths_by_stem: dict[str, list[str]] = {}
        for path in (self._tree or scan_directory(self.path or os.sep)).list_images():
            paths_by_stem.setdefault(_normalize_stem(get_basename(path)), []).append(path)
        return paths_by_stem

    def find_matches(self, name: str) -> list[str]:
        """Return the paths that best match the end of `name`. Case, suffix and leading zeros may differ."""
        matches = self._match_path(name)
        if not matches and (url := _LABEL_STUDIO_URL.fullmatch(name)):
            # Label Studio prefixes a hash to the name of an upload, and replaces its spaces with underscores.
            return self._match_path(original := unquote(url[1])) or self._match_path(original.replace("_", " "))
        return matches

    def _match_path(self, name: str) -> list[str]:
        *directories, file_name = _normalize_case(normalize_cell(name)).replace("\\", "/").split("/")
        candidates = self._paths_by_stem.get(_normalize_stem(file_name), [])
        if len(candidates) < 2 and not directories:
            return candidates

        def score_match(path: str) -> tuple[int, bool, bool]:
            *parts, last = _normalize_case(path).replace("\\", "/").split("/")
            shared_depth = sum(parts[-depth:] == directories[-depth:] for depth in range(1, len(directories) + 1))
            return shared_depth, last == file_name, last.rpartition(".")[0] == file_name

        best_score = max(map(score_match, candidates), default=(0, False, False))
        # cats/1.jpg is not dogs/1.jpg, although a path from another machine may match only in its name.
        if directories and not best_score[0] and directories[-1] in self._directory_names:
            return []
        return [path for path in candidates if score_match(path) == best_score]

    @cached_property
    def _directory_names(self) -> set[str]:
        directories = {get_parent(path) for paths in self._paths_by_stem.values() for path in paths}
        return {_normalize_case(get_basename(directory)) for directory in directories}


def locate_images(
    table: str, names: Sequence[str], splits: Sequence[str | None], image_index: ImagePathIndex, options: ReadOptions
) -> list[str | None]:
    """Return the path of each name, or None. The per-row `splits` distinguish train/1.jpg from test/1.jpg."""
    paths = find_in_default_directory(table, names)
    _check_unique_suffix(table, names, paths)
    table_split = _get_split(table, image_index) or ("test" if _TEST_TABLE.search(get_basename(table)) else None)
    if table_split == "test" and not any(splits):
        paths = _select_test_paths(names, paths, image_index)
    if has_too_many_missing(paths.count(None), len(names)):
        searched = search_image_paths(table, names, [split or table_split or "train" for split in splits], image_index)
        if not table_split and not any(splits):
            _check_training_assumption(table, names, searched, image_index, options)
        if searched.count(None) < paths.count(None):
            return searched
    return paths


def _get_split(path: str, image_index: ImagePathIndex) -> str | None:
    return infer_split_from_path(path.removeprefix(image_index.path))


def _create_ambiguity_error(table: str, name: str, paths: Sequence[str], hint: str = "") -> InputError:
    return InputError(f"{table}: {name!r} may be {paths[0]} or {paths[1]}. Write each image's path in full{hint}.")


def _check_unique_suffix(table: str, names: Sequence[str], paths: Sequence[str | None]) -> None:
    """Raise InputError if one of the first ids matches files with different suffixes, such as 1.jpg and 1.png."""
    for name, path in zip(names[:20], paths, strict=False):
        if path and has_image_suffix(path) and not has_image_suffix(name):
            stem, _, suffix = path.rpartition(".")
            others = [
                stem + other_suffix for other_suffix in _COMMON_SUFFIXES if other_suffix.lower() != f".{suffix.lower()}"
            ]
            if other := next(filter(filesystem.is_file, others), None):
                raise _create_ambiguity_error(table, name, [path, other])


def _select_test_paths(names: Sequence[str], paths: list[str | None], image_index: ImagePathIndex) -> list[str | None]:
    """Return the files of a test table's bare `names` in a test directory, if `paths` are outside one."""
    first_path = next(filter(None, paths), None)
    if first_path is None or _get_split(get_parent(first_path), image_index) == "test" or re.search(r"[/\\]", names[0]):
        return paths
    for directory in sorted(filesystem.list_entries(image_index.path or os.sep).directories):
        if is_split_name(get_basename(directory)) and infer_split_from_name(get_basename(directory)) == "test":
            matches = map(ImagePathIndex(directory).find_matches, names)
            test_paths = [candidates[0] if len(candidates) == 1 else None for candidates in matches]
            if not has_too_many_missing(test_paths.count(None), len(names)):
                return test_paths
    return paths


def _check_training_assumption(
    table: str, names: Sequence[str], paths: Sequence[str | None], image_index: ImagePathIndex, options: ReadOptions
) -> None:
    """Raise InputError if `paths` were chosen as training images, but another split also matches `names`."""

    def is_training(path: str) -> bool:
        return _get_split(get_parent(path), image_index) == "train"

    conflicts = [
        (name, [path, other])
        for name, path in zip(names, paths, strict=True)
        if path
        and is_training(path)
        and (other := next(filterfalse(is_training, image_index.find_matches(name)), None))
    ]
    if not conflicts or has_too_many_missing(len(names) - len(conflicts), len(names)):
        return
    used = set(filter(None, paths))
    directories = set(map(get_parent, used))
    image_count = sum(sum(map(has_image_suffix, filesystem.list_entries(path).files)) for path in directories)
    siblings = map(get_basename, filesystem.list_entries(get_parent(table) or os.sep).files)
    has_training_table = any(
        infer_split_from_name(name) == "train" for name in siblings if name.lower().endswith(".csv")
    )
    # The assumption is safe only for a sole table that labels all training images.
    if options.prediction_shape or has_training_table or has_too_many_missing(image_count - len(used), image_count):
        raise _create_ambiguity_error(table, *conflicts[0], ", or put 'train' or 'test' in the table's file name")


def find_in_default_directory(table: str, names: Sequence[str]) -> list[str | None]:
    """Resolve all `names` in the first default directory that contains one of the first 20."""
    parent, stem = Path(table).resolve().parent, Path(table).stem
    default_names = ("", stem, f"{stem}_images", stem.removesuffix("_labels"), "images")
    directories = [
        directory for name in dict.fromkeys(default_names) if filesystem.is_directory(directory := str(parent / name))
    ]
    for directory in (directory for name in names[:20] for directory in directories if _find_file(directory, name)):
        return [_find_file(directory, name) for name in names]
    return [None] * len(names)


def _find_file(directory: str, name: str) -> str | None:
    name = name.replace("\\", "/").removeprefix("./")
    for variant in dict.fromkeys((name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))):
        for suffix in ("",) if has_image_suffix(name) else ("", *_COMMON_SUFFIXES):
            path = os.path.join(directory, variant + suffix)  # noqa: PTH118
            if filesystem.is_file(path):
                return os.path.normpath(path) if ".." not in name else os.path.realpath(path)
    return None


def search_image_paths(
    table: str, names: Sequence[str], splits: Sequence[str], image_index: ImagePathIndex
) -> list[str | None]:
    paths: list[str | None] = []
    shadowed = set()  # these directories reuse the names of a better match, so they cannot supply a missing file
    for name, split in zip(names, splits, strict=True):
        matches = image_index.find_matches(name)
        if len(matches) > 1:
            prefix = get_parent(table) + os.sep
            ranks = [(_get_split(get_parent(path), image_index) == split, path.startswith(prefix)) for path in matches]
            best = [path for path, rank in zip(matches, ranks, strict=True) if rank == max(ranks)]
            if len(best) > 1:
                raise _create_ambiguity_error(table, name, best)
            shadowed |= {(split, get_parent(path)) for path in matches if get_parent(path) != get_parent(best[0])}
            matches = best
        paths.append(matches[0] if matches else None)
    return [
        None if path and (split, get_parent(path)) in shadowed and "/" not in name else path
        for path, split, name in zip(paths, splits, names, strict=True)
    ]


def _normalize_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _normalize_stem(name: str) -> str:
    stem = _normalize_case(name.rpartition(".")[0] if has_image_suffix(name) else name)
    return stem.lstrip("0") or "0" if stem.isdecimal() else stem  # spreadsheets drop leading zeros
