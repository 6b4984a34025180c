"""Read IDX files, the format of MNIST and related datasets."""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, cast

import numpy as np

from ensemble.data.image_sources import (
    ArrayImages,
    ChunkedArray,
    Locator,
    as_array_images,
    make_indexed_names,
    read_chunks,
)
from ensemble.data.labels import Labels, format_quoted_list
from ensemble.data.readers import filesystem
from ensemble.data.readers.filesystem import get_basename, get_parent
from ensemble.data.readers.raw_dataset import (
    RawDataset,
    RawSplit,
    ReadOptions,
    build_unlabeled_dataset,
    group_rows_by_split,
    infer_split_from_name,
)
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

_FILE_NAME = re.compile(r"(?P<prefix>.*?)(?P<role>images|labels)[-._]idx[1-4]([-._]\w+?)?(\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: str) -> bool:
    """Return whether `path` is an IDX file or a directory that contains one."""
    return bool(_index_files(path)) if filesystem.is_directory(path) else _has_idx_name(path)


def is_emnist(path: str) -> bool:
    return get_basename(path).lower().startswith("emnist")


def read_idx(path: str, options: ReadOptions) -> RawDataset:
    paths = _list_image_files(path) if filesystem.is_directory(path) else [path]
    by_split = group_rows_by_split(
        [infer_split_from_name(get_basename(file)) if file != path else None for file in paths]
    )
    if options.prediction_shape:
        files = [paths[row] for row in by_split.get("test", range(len(paths)))]
        splits = {file: build_unlabeled_dataset(file, _open_images(file)).splits["test"] for file in files}
        return RawDataset(splits, "IDX files")
    for split, rows in by_split.items():
        if len(rows) > 1:
            names = format_quoted_list([get_basename(paths[row]) for row in rows])
            raise InputError(
                f"{path} contains more than one set of {split} images: {names}. Pass one images file with "
                f"{format_option('data')}, and its test images with {format_option('test_data')}."
            )
    splits = {split: _read_split(paths[rows[0]]) for split, rows in by_split.items()}
    return RawDataset(splits, "IDX files of images and labels")


def open_idx_rows(locator: Locator) -> ArrayImages:
    return as_array_images(_open_array(locator.path), transposed=locator.parameters["transposed"])


def get_mapping_path(path: str) -> str:
    """Return the path of EMNIST's table of character codes for the data file `path`."""
    return path.removesuffix(get_basename(path)) + "-".join([*get_basename(path).split("-")[:2], "mapping.txt"])


def apply_emnist_mapping(raw_split: RawSplit, path: str) -> RawSplit:
    """Replace numeric labels with characters if EMNIST's mapping file is next to `path`."""
    mapping, labels = get_mapping_path(path), raw_split.labels
    if not filesystem.is_file(mapping):
        return replace(raw_split, kind="handwriting")
    with filesystem.open_file(mapping) as file:
        content = file.read()
    try:
        rows = [line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
        characters = {row[0]: chr(int(row[1])) for row in rows}
        names = tuple(characters[name] for name in labels.names)
    except (ValueError, LookupError) as error:
        raise InputError(f"{mapping} does not have a character code for each label of {path}.") from error
    return replace(raw_split, targets=Labels(names, labels.codes), kind="handwriting")


def _has_idx_name(path: str) -> bool:
    return not get_basename(path).startswith(".") and _FILE_NAME.fullmatch(get_basename(path)) is not None


def _list_image_files(directory: str) -> list[str]:
    files = _index_files(directory)
    for (prefix, role), path in files.items():
        if role == "labels" and (prefix, "images") not in files:
            raise InputError(f"{path} has no images file beside it. Expected {prefix}images-idx3-ubyte.")
    return [path for (_, role), path in files.items() if role == "images"]


def _index_files(directory: str) -> dict[tuple[str, str], str]:
    """Map (prefix, role) to each IDX file. An uncompressed file takes precedence over its .gz."""
    files = filesystem.list_entries(directory).files
    paths = [path for path in files if "idx" in path[-40:].lower() and _has_idx_name(path)]
    return {_parse_file_name(path): path for path in sorted(paths, key=lambda path: (path[-3:].lower() != ".gz", path))}


def _parse_file_name(path: str) -> tuple[str, str]:
    name = cast(re.Match[str], _FILE_NAME.fullmatch(get_basename(path)))
    return name["prefix"].lower(), name["role"].lower()


def _read_split(path: str) -> RawSplit:
    pixels = _open_images(path)
    prefix, _ = _parse_file_name(path)
    labels_path = _index_files(get_parent(path) or ".").get((prefix, "labels"))
    if labels_path is None:
        raise InputError(f"{path} has no labels file beside it. Expected {prefix}labels-idx1-ubyte.")
    labels = _open_array(labels_path).read_all()
    if len(labels) != len(pixels):
        raise InputError(f"{path} has {len(pixels):,} images, but {labels_path} has {len(labels):,} labels.")
    locator = Locator("idx", path, {"transposed": is_emnist(path)}, label_paths=(labels_path,))
    sources = make_indexed_names(get_basename(path), len(pixels))
    raw_split = RawSplit(path, pixels, labels, sources, locator=locator)
    return apply_emnist_mapping(raw_split, path) if is_emnist(path) else raw_split


def _open_images(path: str) -> ArrayImages:
    array = _open_array(path)
    if len(array.shape) == 1:
        raise InputError(f"{path} contains labels, not images.")
    return as_array_images(array, transposed=is_emnist(path))


def _open_array(path: str) -> ChunkedArray:
    with filesystem.open_file(path) as file:
        shape, dtype = _read_header(file, path)

    def iter_chunks() -> Iterator[np.ndarray]:
        with filesystem.open_file(path) as file:
            yield from read_chunks(file, *_read_header(file, path), path)

    return ChunkedArray(path, shape, dtype, iter_chunks)


def _read_header(file: IO[bytes], path: str) -> tuple[tuple[int, ...], np.dtype]:
    magic = _read_exactly(file, 4)
    zeros, code, axes = struct.unpack(">HBB", magic)
    if zeros != 0 or code not in _DTYPES or not 1 <= axes <= 4:
        if b"<" in magic + file.read(4):
            raise InputError(f"{path} is an HTML page, not an IDX file. Download it again.")
        raise InputError(f"{path} is not an IDX file: it starts with the bytes {magic.hex(' ')}.")
    return struct.unpack(f">{axes}I", _read_exactly(file, 4 * axes)), np.dtype(_DTYPES[code])


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data
