"""Load a source as a dataset for training or evaluation, or stream its images for prediction."""

import contextlib
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from PIL import Image

from ensemble.data import duplicates, splits
from ensemble.data.dataset import (
    DEFAULT_OPTIONS,
    SPLITS,
    Dataset,
    EvaluationSet,
    ImageSizeSelector,
    Manifest,
    ProgressCallback,
    SplitAssignment,
    UnsplitDataset,
    check_split_name,
)
from ensemble.data.decoded_images import (
    DecodedImages,
    decode_for_evaluation,
    decode_for_existing_run,
    decode_for_new_run,
)
from ensemble.data.grouping.columns import NO_GROUP
from ensemble.data.grouping.detection import Groups, detect_groups
from ensemble.data.image_sources import EncodedImages, ImageSource, concatenate_encoded_images, encode_pillow_images
from ensemble.data.labels import format_quoted_list, format_spelling_notes, infer_class_names
from ensemble.data.manifest import build_manifest, open_manifest
from ensemble.data.preprocessing import batches
from ensemble.data.preprocessing.config import ImageShape, PreprocessingConfig
from ensemble.data.readers.dispatch import check_exists, read_images, read_source
from ensemble.data.readers.raw_dataset import ROBOFLOW_NAMES, RawDataset
from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import NO_GROUPING, DataOptions, Source

MAX_STREAM_BATCH_BYTES = 1 << 26

InputPath = str | os.PathLike[str]
Inputs = Sequence[InputPath] | InputPath | np.ndarray
SourceReader = Callable[..., RawDataset]  # with the signature of `read_source`


@dataclass(frozen=True, eq=False)
class ImageBatch:
    images: np.ndarray  # uint8, images × height × width × channels
    sources: list[str]
    adapted: np.ndarray  # whether each image's polarity and framing were matched to the training data
    errors: list[str | None]  # the reason for each unreadable image, whose pixels are 0


def stream_images(
    inputs: Inputs,
    preprocessing: PreprocessingConfig,
    *,
    adapt: bool = True,
    keep_going: bool = False,
    batch_size: int = 4096,
) -> Iterator[ImageBatch]:
    """Yield batches of at most `batch_size` images. Unless `keep_going`, an unreadable image raises InputError."""
    batch_size = max(1, min(batch_size, MAX_STREAM_BATCH_BYTES // math.prod(preprocessing.shape)))
    for source, names in _iter_image_sources(inputs, preprocessing.shape):
        offset, chunks = 0, _iter_preprocessed_chunks(source, preprocessing, adapt)
        for images, adapted, errors in _iter_fixed_size_batches(batch_size, chunks):
            batch = ImageBatch(images, list(names[offset : offset + len(images)]), adapted, errors.tolist())
            for name, error in zip(batch.sources, batch.errors, strict=True):
                if error and not keep_going:
                    raise InputError(f"{name} cannot be read: {error}.")
            offset += len(images)
            yield batch


def _iter_image_sources(inputs: Inputs, shape: ImageShape) -> Iterator[tuple[ImageSource, Sequence[str]]]:
    if isinstance(inputs, str | os.PathLike | Image.Image):
        inputs = [inputs]
    if len(inputs) == 0:
        raise InputError("The input is empty. Expected at least one image.")
    if isinstance(inputs[0], Image.Image) or isinstance(inputs[-1], Image.Image):
        encoded = encode_pillow_images(inputs)
        yield encoded, encoded.names
        return
    sources: Sequence[Any] = [inputs]
    if isinstance(inputs[0], str | os.PathLike):
        sources = list(inputs)
        for path in sources:  # report a missing path before any image is decoded
            check_exists(path)
    parts = (part for source in sources for part in read_images(source, shape))
    for are_encoded, group in itertools.groupby(parts, lambda part: isinstance(part.images, EncodedImages)):
        if are_encoded:  # files that are listed individually are batched together
            encoded_parts = list(group)
            names = [name for part in encoded_parts for name in part.sources]
            yield concatenate_encoded_images([cast(EncodedImages, part.images) for part in encoded_parts]), names
        else:
            yield from ((part.images, part.sources) for part in group)


def _iter_preprocessed_chunks(
    source: ImageSource, config: PreprocessingConfig, adapt: bool
) -> Iterator[list[np.ndarray]]:
    for batch in batches.iter_batches(source, config):
        adapted = np.zeros(len(batch.images), bool)
        if adapt:
            batch, adapted = batches.adapt_handwriting(batch, config)
        errors = np.full(len(adapted), None)
        errors[list(batch.errors)] = [batches.format_error_reason(error) for error in batch.errors.values()]
        yield [batch.images, adapted, errors]


def _iter_fixed_size_batches(size: int, chunks: Iterator[list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    """Regroup `chunks` into batches of `size`. Large photos are decoded in chunks too small for fast inference."""
    pending: list[list[np.ndarray]] = []
    count = 0
    for chunk in chunks:
        pending.append(chunk)
        count += len(chunk[0])
        if count >= size:
            arrays = list(map(np.concatenate, zip(*pending, strict=True)))
            for start in range(0, count - size + 1, size):
                yield [array[start : start + size] for array in arrays]
            pending, count = [[array[count - count % size :] for array in arrays]], count % size
    if count:
        yield list(map(np.concatenate, zip(*pending, strict=True)))


def load_dataset(
    data: Source,
    test_data: Source | None = None,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    split_assignment: SplitAssignment | None = None,
    select_image_size: ImageSizeSelector | None = None,
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Read, preprocess and split labeled images. Images in an earlier run's `split_assignment` keep their split."""
    raw = _read_training_data(data, test_data, options, progress)
    previous_scale = split_assignment.preprocessing.scale if split_assignment else None
    decoded = decode_for_new_run(raw, options, select_image_size, previous_scale, progress)
    thumbnails, pairs = find_duplicate_pairs(decoded)
    groups = detect_groups(decoded, pairs, options, compare_pixels=len(thumbnails) > 0)
    image_splits = _find_previous_splits(decoded, split_assignment)
    try:
        previous_splits = _propagate_previous_splits(image_splits, groups, split_assignment)
        split_rows = _assign_splits(raw, decoded, previous_splits, groups.ids, options)
    except InputError as error:
        if groups.summary is None:
            raise
        option = format_option("group_column", NO_GROUPING)
        raise InputError(f"{error} Groups: {groups.summary} {option} disables grouping.") from None
    notes = [*_iter_split_notes(decoded, split_rows, pairs), *_iter_group_notes(thumbnails, groups)]
    if split_assignment:
        new_count = (image_splits == splits.UNKNOWN).sum()
        notes += [f"Images that are new since the earlier run: {new_count:,} of {len(image_splits):,}."]
        notes += split_assignment.notes
    dataset = _build_dataset(raw, decoded, split_rows, groups.ids, pairs, notes)
    keys = {}
    for name, rows in zip(SPLITS, split_rows, strict=True):
        name_hashes = (np.setdiff1d(column[rows], np.uint64(NO_GROUP)) for column in groups.name_hashes)
        keys[name] = np.concatenate([decoded.keys[rows], *name_hashes])
    hashes = duplicates.compute_perceptual_hashes(thumbnails)
    assignment = replace(dataset.split_assignment, keys=keys, hashes=hashes, group_pairs=groups.key_pairs)
    manifest = build_manifest(data, test_data, raw, decoded.classes, decoded.keys, split_rows, groups.ids)
    return replace(dataset, split_assignment=assignment, manifest=manifest, groups=groups.summary)


def reload_dataset(
    data: Source,
    test_data: Source | None,
    options: DataOptions,
    split_assignment: SplitAssignment,
    progress: ProgressCallback | None = None,
    read: SourceReader = read_source,
) -> Dataset:
    """Load a run's data again through the readers, with the splits and groups that `split_assignment` records."""
    raw, decoded = reload_decoded_images(data, test_data, options, split_assignment.preprocessing, progress, read)
    previous_splits, pairs = splits.lookup_splits(decoded.keys, split_assignment), split_assignment.duplicate_pairs
    if split_assignment.group_pairs is None:
        names = decoded.get_group_columns().get(options.group_column or ROBOFLOW_NAMES)
        group_ids = splits.compute_split_groups(decoded.keys, pairs, names)
    else:
        group_ids = splits.compute_split_groups(decoded.keys, np.concatenate([pairs, split_assignment.group_pairs]))
    split_rows = _assign_splits(raw, decoded, previous_splits, group_ids, options)
    dataset = _build_dataset(raw, decoded, split_rows, group_ids, pairs, _iter_split_notes(decoded, split_rows, pairs))
    manifest = build_manifest(data, test_data, raw, decoded.classes, decoded.keys, split_rows, group_ids)
    return replace(dataset, manifest=manifest)


def load_from_manifest(
    data: Source,
    test_data: Source | None,
    manifest: Manifest,
    split_assignment: SplitAssignment,
    progress: ProgressCallback | None = None,
) -> Dataset | None:
    """Load the recorded examples without inference. Return None if the source's signature or any key differs."""
    try:
        if (raw := open_manifest(manifest, data, test_data, progress)) is None:
            return None
        classes = raw.splits["train"].labels.names
        decoded = decode_for_existing_run(raw.splits, classes, split_assignment.preprocessing, progress)
    except InputError:  # the readers report the cause
        return None
    if not np.array_equal(decoded.keys, manifest["keys"]):
        return None
    split_rows = [manifest[f"order/{name}"].astype(np.int64) for name in SPLITS]
    group_ids, pairs = manifest["units"].astype(np.int64), split_assignment.duplicate_pairs
    dataset = _build_dataset(raw, decoded, split_rows, group_ids, pairs, _iter_split_notes(decoded, split_rows, pairs))
    return replace(dataset, manifest=manifest)


def load_unsplit_dataset(
    data: Source,
    test_data: Source | None = None,
    options: DataOptions = DEFAULT_OPTIONS,
    *,
    select_image_size: ImageSizeSelector | None = None,
    progress: ProgressCallback | None = None,
) -> UnsplitDataset:
    raw = _read_training_data(data, test_data, options, progress)
    decoded = decode_for_new_run(raw, options, select_image_size, None, progress)
    thumbnails, pairs = find_duplicate_pairs(decoded)
    all_rows = np.arange(len(decoded.keys))
    groups = detect_groups(decoded, pairs, options, compare_pixels=len(thumbnails) > 0)
    split_rows = [all_rows, all_rows[:0], all_rows[:0]]
    dataset = _build_dataset(raw, decoded, split_rows, groups.ids, pairs, _iter_group_notes(thumbnails, groups))
    duplicate_ids, source_splits = splits.compute_split_groups(decoded.keys, pairs), decoded.source_splits
    duplicate_groups = sorted((rows for rows in splits.group_rows(duplicate_ids) if len(rows) > 1), key=min)
    shared_groups = sorted((rows for rows in splits.group_rows(groups.ids) if len(rows) > 1), key=min)
    crossing = tuple(rows for rows in shared_groups if np.ptp(source_splits[rows]) and np.ptp(duplicate_ids[rows]))
    return UnsplitDataset(replace(dataset, groups=groups.summary), source_splits, tuple(duplicate_groups), crossing)


def load_evaluation_set(
    data: Source,
    preprocessing: PreprocessingConfig,
    classes: Sequence[str],
    split_assignment: SplitAssignment | None,
    *,
    split: str | None = None,
    options: DataOptions = DEFAULT_OPTIONS,
    adapt: bool = True,
    progress: ProgressCallback | None = None,
) -> EvaluationSet:
    """Load labeled images, preprocessed as for `predict`, except the run's training images and their groups.

    `split=None` selects the source's test split if it has one, and otherwise all images. A `split` that the source
    lacks is created as for training. `split="train"` excludes nothing.
    """
    options = _override_shape(options, preprocessing)
    options = inherit_group_options([data], options, split_assignment, classes)
    if split is not None:
        check_split_name(split)
    raw = read_source(data, options, progress=progress, known_classes=classes)
    raw_splits, name = raw.splits, split or "test"
    if preprocessing.has_legacy_decoder:
        from ensemble.data.migration import truncate_thousands  # which imports this module

        raw_splits = truncate_thousands(raw_splits, classes)
    has_split = name != "train" and name in raw_splits
    selected = {name: raw_splits[name]} if has_split else raw_splits
    decoded = decode_for_evaluation(selected, classes, preprocessing, adapt, progress)
    keys, labels, hashes = decoded.keys, decoded.labels, decoded.split_hashes
    rows, previous = np.arange(len(keys)), _find_previous_splits(decoded, split_assignment)
    if preprocessing.handwriting:  # an inverted training image matches only after adaptation
        images = decoded.select_images()
        adapted_keys = [batches.compute_image_keys(images[start : start + 4096]) for start in rows[::4096]]
        previous = np.minimum(previous, splits.lookup_splits(np.concatenate(adapted_keys), split_assignment))
    thumbnails, pairs = find_duplicate_pairs(decoded)
    groups = detect_groups(decoded, pairs, options, compare_pixels=len(thumbnails) > 0, strict=False)
    previous = _propagate_previous_splits(previous, groups, split_assignment)
    if split and not has_split:
        assigned = splits.assign_splits(decoded.source_splits, previous, groups.ids, hashes, labels, decoded.name)
        rows = splits.shuffle_rows(np.flatnonzero(assigned == SPLITS.index(split)), keys, labels)
    kept_rows = rows if split == "train" else rows[previous[rows] != splits.TRAIN]
    if not len(kept_rows):
        cause = f"The run trained on all {len(rows):,} images of {decoded.name}, or on near-duplicates of them"
        raise InputError(f"{cause} or on their groups, so none remains for evaluation.")
    notes = (*raw.notes, *decoded.notes, *(split_assignment.notes if split_assignment else ()))
    validation_count = int((previous[kept_rows] == splits.VALIDATION).sum())
    examples = decoded.select_split(kept_rows, groups.ids)
    return EvaluationSet(examples, len(rows) - len(kept_rows), validation_count, notes)


def inherit_group_options(
    sources: list[Source], options: DataOptions, assignment: SplitAssignment | None, classes: Sequence[str] = ()
) -> DataOptions:
    """Default to the grouping of the run with `assignment`. If a source lacks its column, one is detected."""
    if assignment is None or options.group_column or options.group_pattern:
        return options
    inherited = replace(options, group_column=assignment.group_column, group_pattern=assignment.group_pattern)
    if inherited.group_column in (None, NO_GROUPING):
        return inherited
    with contextlib.suppress(InputError):
        raw_datasets = [read_source(source, inherited, known_classes=classes) for source in sources]
        if any(split.groups for split in raw_datasets[0].splits.values()):
            return inherited
    return options


def find_classes(data: Source, options: DataOptions = DEFAULT_OPTIONS) -> tuple[str, ...]:
    """Return the classes that training on `data` would have, without decoding its image files."""
    raw_splits = read_source(data, options).splits
    return infer_class_names(raw_splits.get("train", next(iter(raw_splits.values()))).labels)


def _override_shape(options: DataOptions, preprocessing: PreprocessingConfig) -> DataOptions:
    return replace(options, image_size=preprocessing.shape[:2], channels=preprocessing.channels)


def _read_training_data(
    data: Source,
    test_data: Source | None,
    options: DataOptions,
    progress: ProgressCallback | None,
    read: SourceReader = read_source,
) -> RawDataset:
    raw = read(data, options, progress=progress)
    raw_splits = raw.splits
    if "train" not in raw_splits:
        if len(raw_splits) > 1:
            raise InputError(f"{raw_splits['test'].name} is a test split, and the source has no training images.")
        raw_splits = {"train": next(iter(raw_splits.values()))}
    train = raw_splits["train"]
    if options.group_column not in (None, NO_GROUPING) and train.groups is None:
        raise InputError(f"{format_option('group_column')} needs a table, but {train.name} is not one.")
    if options.label_column and not raw.has_columns:
        raise InputError(f"{format_option('label_column')} needs a table, but {train.name} is not one.")
    if len(classes := raw.classes or infer_class_names(train.labels)) < 2:
        message = f"{train.name} has only the class {format_quoted_list(classes)}. Training requires at least two."
        hint = f" If the labels are in another column, pass {format_option('label_column')}."
        raise InputError(message + hint if raw.has_columns else message)
    if test_data is not None:
        raw_test = read(test_data, options, progress=progress)
        raw_splits["test"] = next(raw_test.splits[name] for name in reversed(SPLITS) if name in raw_test.splits)
        raw = replace(raw, notes=raw.notes + raw_test.notes, skipped=raw.skipped + raw_test.skipped)
    return replace(raw, splits={name: raw_splits[name] for name in SPLITS if name in raw_splits})


def reload_decoded_images(
    data: Source,
    test_data: Source | None,
    options: DataOptions,
    preprocessing: PreprocessingConfig,
    progress: ProgressCallback | None,
    read: SourceReader,
) -> tuple[RawDataset, DecodedImages]:
    raw = _read_training_data(data, test_data, _override_shape(options, preprocessing), progress, read)
    classes = raw.classes or infer_class_names(raw.splits["train"].labels)
    return raw, decode_for_existing_run(raw.splits, classes, preprocessing, progress)


def find_duplicate_pairs(decoded: DecodedImages) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnails of the distinct images, and the key pairs of near-duplicates."""
    rows = np.flatnonzero(decoded.source_splits == decoded.source_splits[0])
    if not duplicates.can_detect_near_duplicates(decoded.select_images(rows), decoded.short_sides[rows]):
        return duplicates.NO_THUMBNAILS, duplicates.NO_DUPLICATE_PAIRS
    order = np.lexsort((decoded.labels, decoded.short_sides, decoded.keys))  # independent of the source's row order
    rows = order[np.unique(decoded.keys[order], return_index=True)[1]]
    thumbnails = decoded.compute_thumbnails()[rows]
    return thumbnails, thumbnails["key"][duplicates.find_near_duplicates(thumbnails, decoded.labels[rows])]


def _find_previous_splits(decoded: DecodedImages, assignment: SplitAssignment | None) -> np.ndarray:
    """Return the split that each image, or a near-duplicate of it, has in `assignment`."""
    if assignment is None:
        return splits.lookup_splits(decoded.keys, None)
    has_hashes, stored, current = len(assignment.hashes) > 0, assignment.preprocessing, decoded.preprocessing
    previous = splits.lookup_splits(decoded.keys, assignment, decoded.compute_thumbnails() if has_hashes else None)
    if (stored.scale, stored.decoder_version) != (current.scale, current.decoder_version):
        with contextlib.suppress(InputError):  # that run did not train on images that it cannot read
            thumbnails = decoded.compute_thumbnails(stored)
            previous = np.minimum(previous, splits.lookup_splits(thumbnails["key"], assignment, thumbnails))
    return previous


def _propagate_previous_splits(previous: np.ndarray, groups: Groups, assignment: SplitAssignment | None) -> np.ndarray:
    """Return, for each image, the lowest split that an image or a name of its group has in `assignment`."""
    by_name = (splits.lookup_splits(hashes, assignment) for hashes in groups.name_hashes)
    return splits.propagate_splits(np.min([previous, *by_name], axis=0), groups.ids)


def _assign_splits(
    raw: RawDataset, decoded: DecodedImages, previous_splits: np.ndarray, group_ids: np.ndarray, options: DataOptions
) -> list[np.ndarray]:
    """Return the ordered rows of each split."""
    labels, hashes = decoded.labels, decoded.split_hashes
    assigned = splits.assign_splits(
        decoded.source_splits,
        previous_splits,
        group_ids,
        hashes,
        labels,
        decoded.name,
        create_missing=not options.folds,
    )
    split_rows = []
    for index, name in enumerate(SPLITS):
        rows = np.flatnonzero(assigned == index)
        keeps_order = name == "test" and name in raw.splits and raw.splits[name].is_ordered
        split_rows.append(rows if keeps_order else splits.shuffle_rows(rows, decoded.keys, decoded.labels))
    return split_rows


def _build_dataset(
    raw: RawDataset,
    decoded: DecodedImages,
    split_rows: list[np.ndarray],
    group_ids: np.ndarray,
    pairs: np.ndarray,
    notes: Iterable[str],
) -> Dataset:
    by_name = {name: decoded.select_split(rows, group_ids) for name, rows in zip(SPLITS, split_rows, strict=True)}
    header = [decoded.classes, decoded.preprocessing.shape, list(map(len, split_rows))]
    digest = hashlib.sha256(json.dumps(header).encode())
    for split in by_name.values():
        digest.update(split.keys.astype("<u8").tobytes() + split.labels.astype("<i4").tobytes())
    # Deduplicate, because a manifest's notes already include the spelling notes.
    source_notes = dict.fromkeys([*raw.notes, *format_spelling_notes(raw.splits["train"].labels, decoded.classes)])
    keys = {name: split.keys for name, split in by_name.items()}
    return Dataset(
        classes=decoded.classes,
        preprocessing=decoded.preprocessing,
        train=by_name["train"],
        validation=by_name["validation"],
        test=by_name["test"],
        kind=decoded.kind,
        fingerprint=digest.hexdigest(),
        notes=(*source_notes, *decoded.notes, *notes),
        split_assignment=SplitAssignment(keys, decoded.preprocessing, duplicate_pairs=pairs),
        skipped=raw.skipped + decoded.skipped,
        summary=raw.summary,
        unlabeled_paths=raw.unlabeled_paths,
    )


def _iter_group_notes(thumbnails: np.ndarray, groups: Groups) -> Iterator[str]:
    if groups.summary:
        yield f"Groups, each kept in one split and one fold: {groups.summary}"
    elif count := np.isfinite(thumbnails["reach"]).sum():
        yield (
            f"{count:,} images are similar to many others, so only the closest count as near-duplicates. If they are "
            f"video frames or views of one object, {format_option('group_column')} keeps them in the same split."
        )


def _iter_split_notes(decoded: DecodedImages, split_rows: list[np.ndarray], pairs: np.ndarray) -> Iterator[str]:
    def format_count(count: int, example_rows: np.ndarray) -> str:
        return f"{count:,}, such as {' and '.join(decoded.select_sources(example_rows))}."

    assigned = np.full(len(decoded.keys), splits.SKIPPED)
    for split, rows in enumerate(split_rows):
        assigned[rows] = split
    is_kept = assigned != splits.SKIPPED
    if len(skipped := np.flatnonzero(~is_kept)):
        reason = "a held-out image is a duplicate or is in the same group"
        yield f"Training or validation images skipped because {reason}: {format_count(len(skipped), skipped[:1])}"
    # Training images also fill the splits that the source lacks, which is no move.
    is_declared = (decoded.source_splits != splits.TRAIN) | np.isin(assigned, decoded.source_splits)
    if len(moved := np.flatnonzero(is_kept & is_declared & (assigned != decoded.source_splits))):
        destination = "the split that they or their groups had in the earlier run"
        yield f"Images moved from the source's split to {destination}: {format_count(len(moved), moved[:3])}"
    duplicate_ids, rows = splits.compute_split_groups(decoded.keys, pairs), np.flatnonzero(is_kept)
    order = rows[np.lexsort((decoded.labels[rows], duplicate_ids[rows]))]
    if len(repeats := np.flatnonzero(np.diff(duplicate_ids[order]) == 0)):
        yield f"Duplicates or near-duplicates, kept in one split: {format_count(len(repeats), order[repeats[0] :][:2])}"
    if len(conflicts := repeats[np.diff(decoded.labels[order])[repeats] != 0]):
        yield f"Duplicates with different labels: {format_count(len(conflicts), order[conflicts[0] :][:2])}"
    for split, name in enumerate(SPLITS):
        counts = np.bincount(decoded.labels[assigned == split], minlength=len(decoded.classes))
        if counts.any() and (absent := [decoded.classes[index] for index in np.flatnonzero(counts == 0).tolist()]):
            yield f"The {name} split has no image of {format_quoted_list(absent)}."
