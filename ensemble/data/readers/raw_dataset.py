"""The input and output types of every reader, their builders, and the parsing of split names."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from ensemble.data.dataset import SkippedExample
from ensemble.data.image_sources import ArrayImages, EncodedImages, Locator, make_indexed_names, select_names
from ensemble.data.labels import Labels, Targets, encode_labels
from ensemble.data.preprocessing.config import ImageShape
from ensemble.data.readers import filesystem
from ensemble.data.readers.tables import TargetColumn
from ensemble.errors import InputError

ROBOFLOW_NAMES = "Roboflow file names"  # a pseudo-column of group names

GroupCells = dict[str, str]  # one image's candidate group names, by column title

_SPLIT_BY_TOKEN = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
    "trainval": "train",
    **dict.fromkeys(("validate", "validating", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), "held out"),
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled", "inference"), "unlabelled"),
}
_SPLIT_TOKEN = re.compile(f"({'|'.join(_SPLIT_BY_TOKEN)})(?:s|sets?|data|dataset|images|imgs)?")


def infer_split_from_name(name: str) -> str | None:
    """Return the split in a name such as seg_test: one of the three splits, "held out", "unlabelled" or None."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    tokens = re.findall(r"t10k|[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced))
    splits = [_SPLIT_BY_TOKEN[match[1]] for match in map(_SPLIT_TOKEN.fullmatch, tokens) if match]
    if "train" in splits:
        return None if "test" in splits else "train"  # train_val is training data; train_test is ambiguous
    return splits[-1] if splits else None


def is_split_name(name: str) -> bool:
    """Return True for test and Test_Images, but False for test_tube."""
    return _SPLIT_TOKEN.fullmatch(re.sub(r"[\W\d_]+", "", name.lower())) is not None


@lru_cache(maxsize=1024)
def infer_split_from_path(path: str) -> str | None:
    """Return the first split named in the relative `path`. Later components may be class names."""
    return next(filter(None, map(infer_split_from_name, Path(path).parts)), None)


def group_rows_by_split(splits: Sequence[str | None]) -> dict[str, list[int]]:
    """Map None to "train", and "held out" to "test", or to "validation" if there is only a test split."""
    present = set(splits)
    aliases = {None: "train", "held out": "validation" if "test" in present else "test"}
    if {"held out", "validation", "test"} <= present:
        aliases["held out"] = "test"  # excludes it from both training and tuning
    rows: dict[str, list[int]] = {}
    for row, split in enumerate(splits):
        rows.setdefault(aliases.get(split) or str(split), []).append(row)
    return rows


class MissingLabelsError(InputError):
    """The source has images but no labels, like a competition's test set."""


@dataclass(frozen=True)
class ReadOptions:
    image_size: tuple[int, int] | None = None  # for reshaping flat rows of pixels
    label_column: str | None = None
    group_column: str | None = None
    labels_from: str | None = None
    prediction_shape: ImageShape | None = None  # if set, read only images, for a run with this input shape
    known_classes: tuple[str, ...] = ()  # of the run being evaluated; these names are always classes
    rule_overrides: Mapping[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)

    def get_rule[Rule: Callable[..., Any]](self, rule: Rule) -> Rule:
        """Return the function `rule`, or its replacement if the data is read for a run of an earlier format."""
        return cast(Rule, self.rule_overrides.get(rule, rule))


@dataclass(frozen=True, eq=False)
class RawSplit:
    """One split as stored in its source, before any image is decoded, resized or skipped."""

    name: str
    images: ArrayImages | EncodedImages
    targets: Targets
    sources: Sequence[str]
    groups: Sequence[GroupCells | None] | None = None  # one entry per image
    is_ordered: bool = True  # True for rows, False for the files of a directory
    kind: str = "unknown"  # inferred from the source's name
    locator: Locator | None = None  # for `ArrayImages` that are stored in a file

    @cached_property
    def labels(self) -> Labels:
        labels = encode_labels(self.targets, self.name)
        if len(self.images) != len(labels.codes):
            raise InputError(f"{self.name} has {len(self.images):,} images but {len(labels.codes):,} labels.")
        return labels


RawSplits = dict[str, RawSplit]  # by split name; a source without splits has only "train"


@dataclass(frozen=True, eq=False)
class RawDataset:
    splits: RawSplits
    summary: str  # the detected layout, such as "one directory per class"
    notes: tuple[str, ...] = ()
    skipped: tuple[SkippedExample, ...] = ()
    unlabeled_paths: tuple[str, ...] = ()  # test images without labels
    has_columns: bool = False  # whether the labels came from a table
    classes: tuple[str, ...] = ()  # overrides `class_names`, which merges the spellings of a class
    target_columns: tuple[TargetColumn, ...] = ()  # not yet validated


Reader = Callable[[str, ReadOptions], RawDataset]


def build_splits(
    name: str,
    select_images: Callable[[list[int]], ArrayImages | EncodedImages],
    sources: Sequence[str],
    targets: Sequence[str | None],
    row_splits: Mapping[int, str | None],
    groups: Sequence[GroupCells | None] | None,
    locator: Locator | None = None,
) -> RawSplits:
    """Group the rows in `row_splits` by split. `sources`, `targets` and `groups` are indexed by row."""
    used_rows, splits = list(row_splits), {}
    by_split = group_rows_by_split(list(row_splits.values()))
    for split, indices in by_split.items():
        if split == "unlabelled":
            continue
        rows = [used_rows[index] for index in indices]
        has_groups = groups is not None and any(groups[row] is not None for row in rows)
        splits[split] = RawSplit(
            name if len(by_split) == 1 else f"{name} ({split})",
            select_images(rows),
            [str(targets[row]) for row in rows],
            [sources[row] for row in rows] if isinstance(sources, list) else select_names([sources], np.array(rows)),
            [groups[row] for row in rows] if groups and has_groups else None,
            locator=locator and replace(locator, rows=np.array(rows)),
        )
    return splits


def build_array_split(name: str, pixels: ArrayImages, labels: Any, locator: Locator | None = None) -> RawSplit:
    return RawSplit(name, pixels, np.asarray(labels), make_indexed_names(name, len(pixels)), locator=locator)


def build_unlabeled_dataset(name: str, images: ArrayImages | EncodedImages) -> RawDataset:
    sources = make_indexed_names(name, len(images)) if isinstance(images, ArrayImages) else images.names
    placeholder_labels = Labels(("",), np.zeros(len(images), np.int32))
    return RawDataset({"test": RawSplit(name, images, placeholder_labels, sources)}, "images to label")


class Example(NamedTuple):  # lighter than a dataclass, which matters at a million files
    path: str
    source: str  # the name shown in reports
    label: str | None = None
    split: str | None = None
    group: GroupCells | None = None


def build_raw_dataset(
    name: str, examples: Sequence[Example], missing: Sequence[SkippedExample], summary: str, options: ReadOptions
) -> RawDataset:
    """Skip unlabeled images, unless they form a separate split, which is reported in `unlabeled_paths`."""
    labeled = [example for example in examples if example.label is not None and example.split != "unlabelled"]
    if not options.group_column:
        labeled = [_assign_roboflow_group(example) if ".rf." in example.path else example for example in labeled]
    labeled_splits = {example.split for example in labeled} | {None, "train"}
    unlabeled = [example.source for example in examples if example.label is None and example.split in labeled_splits]
    unlabeled_paths = []
    for split in dict.fromkeys(example.split for example in examples if example.split not in labeled_splits):
        members = [example for example in examples if example.split == split]
        directory = os.path.commonpath([filesystem.get_parent(example.path) for example in members])
        if any(example.path.startswith(directory + os.sep) for example in labeled):
            unlabeled += [example.source for example in members]
        else:
            unlabeled_paths.append(directory)
    notes = format_unlabeled_note(unlabeled)
    notes += format_count_note("Skipped images that are listed but unreadable", [example.source for example in missing])
    skipped = (*missing, *mark_unlabeled_as_skipped(unlabeled))
    return RawDataset(build_example_splits(name, labeled), summary, tuple(notes), skipped, tuple(unlabeled_paths))


def build_example_splits(name: str, examples: Sequence[Example]) -> RawSplits:
    return build_splits(
        name,
        lambda rows: filesystem.open_image_files([examples[row].path for row in rows]),
        [example.source for example in examples],
        [example.label for example in examples],
        {row: example.split for row, example in enumerate(examples)},
        [example.group for example in examples],
    )


def _assign_roboflow_group(example: Example) -> Example:
    """Roboflow saves each augmented variant as NAME_jpg.rf.HASH.jpg. NAME is unique only within a class."""
    original_name, is_variant, _ = filesystem.get_basename(example.path).partition(".rf.")
    group = (example.group or {}) | {ROBOFLOW_NAMES: f"{example.label}/{original_name}"}
    return example._replace(group=group) if is_variant else example


def mark_unlabeled_as_skipped(sources: Sequence[str]) -> tuple[SkippedExample, ...]:
    return tuple(SkippedExample(source, "it has no label") for source in sources)


def format_unlabeled_note(sources: Sequence[str]) -> list[str]:
    return format_count_note("Skipped images that have no label", sources)


def format_count_note(description: str, sources: Sequence[str]) -> list[str]:
    return [f"{description}: {len(sources):,}, such as {sources[0]}."] if sources else []
