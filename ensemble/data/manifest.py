"""A run's list of examples, from which its data is reloaded without the readers' inference.

A manifest is a dict of arrays, described in docs/format.md. Its `document` is compressed JSON that locates every image.
Runs store the signature of their source, so the rules of `compute_signature` are part of the format.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from ensemble.data import cache
from ensemble.data.dataset import SPLITS, Manifest, ProgressCallback, SkippedExample, Source
from ensemble.data.image_sources import (
    ArrayImages,
    EncodedImages,
    ImageSource,
    LazyNames,
    Locator,
    compute_file_stamp,
    concatenate_encoded_images,
    select_names,
)
from ensemble.data.labels import Labels, format_spelling_notes, match_classes
from ensemble.data.preprocessing.decode import IMAGE_SUFFIXES
from ensemble.data.readers import archives, filesystem
from ensemble.data.readers.arrays import open_numpy_rows
from ensemble.data.readers.filesystem import get_basename, get_parent
from ensemble.data.readers.idx import get_mapping_path, open_idx_rows
from ensemble.data.readers.named_datasets import is_named_dataset
from ensemble.data.readers.parquet import open_parquet_rows
from ensemble.data.readers.pixel_tables import open_csv_rows
from ensemble.data.readers.raw_dataset import RawDataset, RawSplit

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))(?=$|[/\\])", re.IGNORECASE)
_DATA_FILE = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|xml|parquet|pq|np[yz])(\.gz)?$|[-._]idx[1-4]", re.IGNORECASE)
# A directory with one of these is a run, its logs, an exported model or a Python environment.
_OUTPUT_MARKER = re.compile(
    r"splits\.safetensors|events\.out\.tfevents\..*|projector_config\.pbtxt|saved_model\.pb|pyvenv\.cfg"
)
_SAMPLE_SHEET = re.compile(r"[/\\]logs[/\\]data-[^/\\]*\.png$")
_MIN_CACHED_DIGEST_BYTES = 1 << 24
CONTAINER_OPENERS: dict[str, Callable[[Locator], ImageSource]] = {
    "idx": open_idx_rows,
    "numpy": open_numpy_rows,
    "parquet": open_parquet_rows,
    "csv": open_csv_rows,
}

Document = dict[str, Any]


def compute_signature(root: str, used_paths: Collection[str], image_suffixes: tuple[str, ...]) -> str:
    """Hash the relative names of the image files of `root`, and the content of its tables and arrays.

    `used_paths` are the files that the examples are read from. Outside `root`, only their directories are listed.
    An archive contributes its content if it is used, and otherwise its size.
    """
    directories = set(map(get_parent, used_paths))
    archives = {directory: archive for directory in {root, *directories} if (archive := _find_archive(directory))}
    digested = {*archives.values(), *(path for path in used_paths if not path.lower().endswith(image_suffixes))}
    is_directory = Path(root).is_dir()
    if not is_directory:
        digested.add(archives.get(root, root))
    entries = []
    for path in _walk_files(root) if is_directory else ():
        if path.lower().endswith(image_suffixes):
            entries += [] if _SAMPLE_SHEET.search(path) else [path[len(root) :]]
        elif _DATA_FILE.search(get_basename(path)):
            digested.add(path)
        elif _ARCHIVE.search(get_basename(path)):
            entries.append(f"{path[len(root) :]} {Path(path).stat().st_size}")
    for directory in {get_parent(path) for path in used_paths if path not in digested} - archives.keys():
        if not (directory + os.sep).startswith(root + os.sep):
            prefix, paths = os.path.relpath(directory, root) + os.sep, _scan_directory(directory)[1]
            entries += [prefix + get_basename(path) for path in paths if path.lower().endswith(image_suffixes)]
    entries += [f"{os.path.relpath(path, root)} {_compute_file_digest(path)}" for path in digested]
    return hashlib.sha256(os.fsencode("\0".join(sorted(entries)).replace(os.sep, "/"))).hexdigest()


def _find_archive(path: str) -> str | None:
    """Return the outermost archive that `path` names or leads into."""
    prefixes = (path[: match.end()] for match in _ARCHIVE.finditer(path))
    return next((prefix for prefix in prefixes if Path(prefix).is_file()), None)


def _scan_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the visible subdirectories and regular files."""
    subdirectories, files = [], []
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):  # a symbolic link to itself
                if entry.name[0] != "." and entry.is_file():
                    files.append(entry.path)
                elif entry.name[0] != "." and entry.is_dir():
                    subdirectories.append(entry.path)
    return subdirectories, files


def _walk_files(root: str) -> Iterator[str]:
    """Follow symbolic links, except those to a directory that is being listed or to one of its ancestors."""
    pending: list[tuple[str, tuple[str, ...]]] = [(root, ())]
    while pending:
        directory, ancestors = pending.pop()
        target = os.path.join(os.path.realpath(directory), "")  # noqa: PTH118
        if any(ancestor.startswith(target) for ancestor in ancestors):
            continue
        subdirectories, files = _scan_directory(directory)
        if not ancestors or not any(_OUTPUT_MARKER.fullmatch(get_basename(path)) for path in files):
            yield from files
            pending += [(subdirectory, (*ancestors, target)) for subdirectory in subdirectories]


def _compute_file_digest(path: str) -> str:
    """Return an empty string for a file that is unreadable, or inside an archive, whose own digest covers it."""
    if not Path(path).is_file():
        return ""
    with suppress(OSError), Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size < _MIN_CACHED_DIGEST_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        entry, stamp = f"{path} sha256", compute_file_stamp([path])
        if (digest := cache.load_array(entry, stamp)) is None:
            digest = np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
            cache.save_array(entry, digest, stamp)
        return digest.tobytes().hex()
    return ""


class _SourceRoot:
    """The location of `data` or `test_data`. Stored paths and messages are relative to it."""

    def __init__(self, source: Source) -> None:
        path = Path(cast(str, source)).expanduser()
        self.path = os.path.realpath(path) if path.is_dir() else str(path.parent.resolve() / path.name)
        self._input_path = str(path)

    def relativize_path(self, path: str) -> str:
        if path.startswith(self.path + os.sep):
            return path[len(self.path) + 1 :].replace(os.sep, "/")
        if get_parent(path) == get_parent(self._input_path):  # a single file or its sibling, as the user typed it
            path = self.path if path == self._input_path else get_parent(self.path) + os.sep + get_basename(path)
        return os.path.relpath(path, self.path).replace(os.sep, "/")

    def resolve_path(self, relative_path: str) -> str:
        return os.path.normpath(self.path + os.sep + relative_path)

    def relativize_text(self, text: str) -> str:
        """Replace the root and its ancestors in a name or a message with placeholders."""
        # Readers name a single file by its input path, as in `digits.npz:x_train`.
        suffix = text[len(self._input_path) :]
        if self._input_path != self.path and text.startswith(self._input_path) and suffix[:1] in ("", ":", " "):
            return "\0=" + suffix
        if os.sep in text:
            for depth, ancestor in enumerate(self._list_ancestors()):
                text = re.sub(rf"(?<![^\s'\"(=]){re.escape(ancestor)}(?![\w-])", f"\0{depth}", text)
        return text

    def resolve_text(self, text: str) -> str:
        if "\0" in text:
            for depth, ancestor in enumerate(self._list_ancestors()):
                text = text.replace(f"\0{depth}", ancestor)
        return text.replace("\0=", self._input_path)

    def _list_ancestors(self) -> list[str]:
        return [self.path, *filter(None, (get_parent(self.path), get_parent(get_parent(self.path))))]


def build_manifest(
    data: Source,
    test_data: Source | None,
    raw: RawDataset,
    classes: Sequence[str],
    keys: np.ndarray,
    split_rows: list[np.ndarray],
    group_ids: np.ndarray,
) -> Manifest:
    """Record the location, target, key, split and split group of every example.

    The result is empty for arrays, which a run stores itself, and for a named dataset, which needs no inference.
    """
    roots = _get_roots(data, test_data)
    if not roots or any(isinstance(split.images, ArrayImages) and not split.locator for split in raw.splits.values()):
        return {}
    manifest, split_documents = {"keys": keys, "units": group_ids.astype(np.int32)}, {}
    manifest |= {f"order/{name}": rows.astype(np.int32) for name, rows in zip(SPLITS, split_rows, strict=True)}
    for name, split in raw.splits.items():
        root_index = len(roots) - 1 if name == "test" else 0
        split_documents[name] = {"root": root_index} | _encode_split(split, roots[root_index])
        manifest[f"targets/{name}"] = match_classes(split.labels, classes, split.name)

    def relativize(text: str) -> tuple[int, str]:
        root_index = len(roots) - 1 if roots[-1].path in text else 0
        return root_index, roots[root_index].relativize_text(text)

    document = {
        "classes": classes,
        "portions": split_documents,
        "image_suffixes": IMAGE_SUFFIXES,
        "summary": raw.summary,
        "notes": list(map(relativize, [*raw.notes, *format_spelling_notes(raw.splits["train"].labels, classes)])),
        "left_out": [(relativize(example.source), relativize(example.reason)) for example in raw.skipped],
        "unlabelled": list(map(relativize, raw.unlabeled_paths)),
    }
    document["signatures"] = _compute_signatures(document, roots)
    return manifest | {"document": np.frombuffer(zlib.compress(json.dumps(document).encode(), 1), np.uint8)}


def open_manifest(
    manifest: Manifest, data: Source, test_data: Source | None, progress: ProgressCallback | None
) -> RawDataset | None:
    """Return the recorded examples, or None if the signature of `data` or `test_data` has changed."""
    if not manifest or not (roots := _get_roots(data, test_data)):
        return None
    document = json.loads(zlib.decompress(manifest["document"].data))
    if len(roots) != len(document["signatures"]) or _compute_signatures(document, roots) != document["signatures"]:
        return None
    filesystem.clear_archive_cache()
    token = archives.PROGRESS_CALLBACK.set(progress)
    try:
        splits = {}
        for name, split_document in document["portions"].items():
            labels = Labels(tuple(document["classes"]), manifest[f"targets/{name}"])
            splits[name] = _decode_split(split_document, roots[split_document["root"]], labels)
    finally:
        archives.PROGRESS_CALLBACK.reset(token)

    def resolve(entry: tuple[int, str]) -> str:
        return roots[entry[0]].resolve_text(entry[1])

    notes, unlabeled_paths = tuple(map(resolve, document["notes"])), tuple(map(resolve, document["unlabelled"]))
    skipped = tuple(SkippedExample(*map(resolve, entry)) for entry in document["left_out"])
    return RawDataset(splits, document["summary"], notes, skipped, unlabeled_paths)


def _get_roots(data: Source, test_data: Source | None) -> list[_SourceRoot]:
    """Return an empty list unless every source is a path."""
    sources = [data] if test_data is None else [data, test_data]
    are_paths = all(isinstance(source, str | os.PathLike) and not is_named_dataset(source) for source in sources)
    return list(map(_SourceRoot, sources)) if are_paths else []


def _compute_signatures(document: Document, roots: list[_SourceRoot]) -> list[str]:
    used_paths: list[list[str]] = [[] for _ in roots]
    for split in document["portions"].values():
        containers = [path for file in split["containers"] for path in (file["path"], *file["label_paths"])]
        used_paths[split["root"]] += map(roots[split["root"]].resolve_path, containers or split["paths"])
    suffixes = tuple(document["image_suffixes"])
    return [compute_signature(root.path, paths, suffixes) for root, paths in zip(roots, used_paths, strict=True)]


def _encode_split(split: RawSplit, root: _SourceRoot) -> Document:
    images, offset, containers = split.images, 0, []
    for locator in images.locators if isinstance(images, EncodedImages) else [cast(Locator, split.locator)]:
        prefix = split.sources[offset].rpartition("[")[0]
        offset += len(images if locator.rows is None else locator.rows)
        mapping_paths = [get_mapping_path(locator.path)] if locator.parameters.get("transposed") else []
        containers.append(
            {
                "format": locator.format,
                "path": root.relativize_path(locator.path),
                "parameters": locator.parameters,
                "rows": None if locator.rows is None else np.diff(locator.rows, prepend=0).tolist(),
                "label_paths": list(map(root.relativize_path, [*locator.label_paths, *mapping_paths])),
                "source": None if prefix == get_basename(locator.path) else root.relativize_text(prefix),
            }
        )
    document: Document = {"name": root.relativize_text(split.name), "kind": split.kind, "containers": containers}
    if isinstance(images, EncodedImages) and not containers:
        # A source is usually a suffix of its path, which its length identifies. 0 selects the whole path.
        document["paths"] = list(map(root.relativize_path, images.names))
        document["sources"] = [
            0 if source == path else len(source) if relative.endswith(source) else root.relativize_text(source)
            for path, relative, source in zip(images.names, document["paths"], split.sources, strict=True)
        ]
    return document


def _decode_split(document: Document, root: _SourceRoot, labels: Labels) -> RawSplit:
    images: ImageSource
    sources: Sequence[str]
    if document["containers"]:
        parts, names = zip(*(_open_container(container, root) for container in document["containers"]), strict=True)
        images = parts[0] if len(parts) == 1 else concatenate_encoded_images(parts)
        sources = select_names(names, np.arange(len(images)))
    else:
        paths = list(map(root.resolve_path, document["paths"]))
        images = filesystem.open_image_files(paths)
        sources = [
            root.resolve_text(source) if isinstance(source, str) else relative[-source:] if source else path
            for path, relative, source in zip(paths, document["paths"], document["sources"], strict=True)
        ]
    return RawSplit(root.resolve_text(document["name"]), images, labels, sources, kind=document["kind"])


def _open_container(document: Document, root: _SourceRoot) -> tuple[Any, Sequence[str]]:
    """Return the selected images of a file that holds many, and their source names."""
    path, rows = root.resolve_path(document["path"]), document["rows"] and np.cumsum(document["rows"])
    images = CONTAINER_OPENERS[document["format"]](Locator(document["format"], path, document["parameters"], rows))
    prefix = get_basename(path) if document["source"] is None else root.resolve_text(document["source"])
    return images, LazyNames(len(images), lambda index: f"{prefix}[{index if rows is None else rows[index]}]")
