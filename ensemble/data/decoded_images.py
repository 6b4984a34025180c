"""Decode and cache all splits of a source, and concatenate their readable images."""

import bisect
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import PIL
from PIL import Image

from ensemble.data import cache, duplicates
from ensemble.data.dataset import (
    SPLITS,
    ImageSizeSelector,
    ProgressCallback,
    SkippedExample,
    Split,
    format_skipped_examples,
)
from ensemble.data.image_sources import ArrayImages, EncodedImages, ImageSource, LazyRows, select_names
from ensemble.data.labels import check_training_labels, format_quoted_list, infer_class_names, match_classes
from ensemble.data.preprocessing import batches, handwriting, scale
from ensemble.data.preprocessing.config import DEFAULT_MAX_SIDE, PreprocessingConfig, compute_default_size
from ensemble.data.preprocessing.scale import Scale
from ensemble.data.readers.raw_dataset import RawDataset, RawSplit
from ensemble.data.readers.tables import normalize_column_name
from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.options import DataOptions

# Increment the number whenever a file would yield different pixels or image info.
DECODER_CACHE_VERSION = f"5 {PIL.__version__}"
MAX_UNREADABLE_COUNT, MAX_UNREADABLE_FRACTION = 2, 0.05  # exceeding both in one split is an error
_CACHED_ARRAYS = ("errors", "facts", "keys", "images")


@dataclass(frozen=True, eq=False)
class _DecodedSplit:
    images: np.ndarray
    keys: np.ndarray  # of the pixels before handwriting adaptation
    image_info: np.ndarray
    errors: dict[int, str]


class _SplitDecoder:
    def __init__(self, splits: dict[str, RawSplit], classes: Sequence[str], progress: ProgressCallback | None) -> None:
        self.raw_splits, self.classes, self._progress = list(splits.values()), tuple(classes), progress
        self.labels = np.concatenate([match_classes(split.labels, classes, split.name) for split in self.raw_splits])
        self.images = [split.images for split in self.raw_splits]
        self.offsets = np.cumsum([0, *map(len, self.images)]).tolist()
        self.source_splits = np.repeat([SPLITS.index(name) for name in splits], np.diff(self.offsets))

    def decode_split(
        self, index: int, config: PreprocessingConfig, adapt: bool = False, ignore_outliers: bool = True
    ) -> _DecodedSplit:
        source, adapt = self.images[index], adapt and config.handwriting
        parameters = (config.shape, config.scale, config.decoder_version, adapt and config.ink_share)
        cache_key = f"{os.path.realpath(self.raw_splits[index].name)} {parameters}"
        if isinstance(source, EncodedImages) and (cached := _load_from_cache(cache_key, source.stamp)):
            return cached
        cache.check_disk_space((self.offsets[-1] - self.offsets[index], *config.shape))
        keys, image_info, errors = [], [], {}

        def iter_chunks() -> Iterator[np.ndarray]:
            offset = 0
            for batch in batches.iter_batches(source, config, ignore_outliers=ignore_outliers):
                keys.append(batches.compute_image_keys(batch.images))
                image_info.append(batch.image_info)
                errors.update({offset + row: error for row, error in batch.errors.items()})
                offset += len(batch.images)
                if self._progress:
                    self._progress(self.offsets[index] + offset, self.offsets[-1])
                yield batches.adapt_handwriting(batch, config)[0].images if adapt else batch.images

        images = cache.concatenate_chunks(iter_chunks(), (len(source), *config.shape))
        reasons = {row: batches.format_error_reason(error) for row, error in errors.items()}
        decoded = _DecodedSplit(images, np.concatenate(keys), np.concatenate(image_info), reasons)
        # An OSError may be transient, so it is not cached.
        if isinstance(source, EncodedImages) and not any(isinstance(error, OSError) for error in errors.values()):
            _save_to_cache(cache_key, source.stamp, decoded)
        return decoded


class DecodedImages:
    """The readable images of all splits, concatenated."""

    def __init__(
        self, decoder: _SplitDecoder, config: PreprocessingConfig, splits: list[_DecodedSplit], notes: list[str]
    ) -> None:
        self._decoder, self._decoded_splits = decoder, splits
        self.name, self.classes, self.preprocessing = decoder.raw_splits[0].name, decoder.classes, config
        skipped: tuple[SkippedExample, ...] = ()
        for raw_split, split in zip(decoder.raw_splits, splits, strict=True):
            skipped += _collect_unreadable_examples(raw_split, split, decoder)
        self.skipped, self.notes = skipped, tuple(notes)
        if skipped:
            self.notes += (f"Unreadable images skipped: {len(skipped):,}. {format_skipped_examples(skipped)}",)
        error_rows = [decoder.offsets[index] + row for index, split in enumerate(splits) for row in split.errors]
        self._rows = np.delete(np.arange(decoder.offsets[-1]), error_rows)  # indices that count unreadable images too
        self.labels, self.source_splits = decoder.labels[self._rows], decoder.source_splits[self._rows]
        self.keys = np.concatenate([split.keys for split in splits])[self._rows]
        image_info = np.concatenate([split.image_info for split in splits])[self._rows]
        self.split_hashes = np.where(image_info["lot"], image_info["lot"], self.keys)  # the order of split assignment
        self.short_sides = image_info["side"]

    @property
    def kind(self) -> str:
        return _detect_dataset_kind(self._decoder.raw_splits[0], self._decoded_splits[0], self.keys)

    def select_images(self, rows: np.ndarray | slice = slice(None)) -> LazyRows:
        return LazyRows([split.images for split in self._decoded_splits], self._rows[rows])

    def select_sources(self, rows: np.ndarray) -> Sequence[str]:
        return select_names([split.sources for split in self._decoder.raw_splits], self._rows[rows])

    def get_group_columns(self) -> dict[str, np.ndarray]:
        """Return each image's cell, or an empty string, in each candidate group column."""
        rows = [cells or {} for split in self._decoder.raw_splits for cells in split.groups or [{}] * len(split.images)]
        spellings: dict[object, list[str]] = {}  # the tables of two splits may spell a title differently
        for header in dict.fromkeys(map(tuple, rows)):
            stems = [normalize_column_name(title).removesuffix("id") for title in header]
            for title, stem in zip(header, stems, strict=True):  # two titles of one table are two columns
                spellings.setdefault(stem if stems.count(stem) == 1 else (title,), []).append(title)
        return {
            titles[0]: np.array([next(filter(None, map(cells.get, titles)), "") for cells in rows])[self._rows]
            for titles in spellings.values()
        }

    def compute_thumbnails(self, preprocessing: PreprocessingConfig | None = None) -> np.ndarray:
        """Return one thumbnail per image. With `preprocessing`, decode the images again with that configuration."""
        thumbnails = []
        for index, split in enumerate(self._decoded_splits):
            decoded = self._decoder.decode_split(index, preprocessing) if preprocessing else split
            thumbnails.append(duplicates.compute_thumbnails(decoded.images, decoded.keys, decoded.image_info["side"]))
        return np.concatenate(thumbnails)[self._rows]

    def select_split(self, rows: np.ndarray, group_ids: np.ndarray | None = None) -> Split:
        images, source_rows = self.select_images(rows), self._rows[rows]
        # Small images are gathered into one array. Larger ones are read as fast without a copy.
        fits_in_memory = cache.can_fit_in_memory((len(self.keys), *images.shape[1:]))
        pixels = images[:] if fits_in_memory and max(images.shape[1:3]) <= DEFAULT_MAX_SIDE else images
        # `load_original` must not capture `self`, which would keep a second copy of the pixels in memory.
        encoded = [source if isinstance(source, EncodedImages) else None for source in self._decoder.images]
        offsets, config = self._decoder.offsets, self.preprocessing

        def load_original(index: int, min_side: int) -> Image.Image | None:
            split_index = bisect.bisect_right(offsets, source_rows[index]) - 1
            source, row = encoded[split_index], int(source_rows[index] - offsets[split_index])
            try:
                return batches.open_image(source, row, min_side, config) if source else None
            except (OSError, ValueError):
                return None

        selected_ids = None if group_ids is None else group_ids[rows]
        return Split(pixels, self.labels[rows], self.select_sources(rows), self.keys[rows], load_original, selected_ids)


def decode_for_new_run(
    raw: RawDataset,
    options: DataOptions,
    select_size: ImageSizeSelector | None,
    previous_scale: Scale | None,
    progress: ProgressCallback | None,
) -> DecodedImages:
    """Decode a new run's images. Values that `options` leaves unset are inferred from the training split alone."""
    train = raw.splits["train"]
    if raw.has_columns or train.is_ordered:  # the names of class directories are always classes
        check_training_labels(train.labels, train.name, options.label_column)
    decoder = _SplitDecoder(raw.splits, infer_class_names(train.labels), progress)
    initial, notes = _infer_shape(train.images, decoder.offsets[-1], options, select_size)
    if isinstance(train.images, ArrayImages):
        initial = replace(initial, scale=scale.select_scale(previous_scale, scale.infer_array_scale(train.images)))
    decoded, preprocessing = decoder.decode_split(0, initial), initial

    # Color or a higher bit depth may occur only in files that the sample missed. The split is then decoded again.
    if not options.channels and decoded.image_info["colour"].any():
        preprocessing = replace(preprocessing, channels=3)
    high_depth_ranges = decoded.image_info["extremes"][decoded.image_info["deep"]]
    if file_scale := scale.infer_file_scale(high_depth_ranges, len(decoded.keys)):
        preprocessing = replace(preprocessing, scale=scale.select_scale(previous_scale, file_scale))
    if preprocessing != initial:
        decoded = decoder.decode_split(0, preprocessing)
    if preprocessing.scale and preprocessing.scale != scale.UINT8_SCALE:
        notes.append(f"Pixel values of {preprocessing.scale} are mapped to 0..255.")

    if _detect_dataset_kind(train, decoded, decoded.keys) == "handwriting":
        extent = float(np.median(handwriting.measure_ink(_sample_images(decoded)).extent))
        preprocessing = replace(preprocessing, handwriting=True, ink_share=extent)
    held_out = [decoder.decode_split(index, preprocessing, adapt=True) for index in range(1, len(raw.splits))]
    return DecodedImages(decoder, preprocessing, [decoded, *held_out], notes)


def _infer_shape(
    images: ImageSource, image_count: int, options: DataOptions, select_size: ImageSizeSelector | None
) -> tuple[PreprocessingConfig, list[str]]:
    """Return a configuration with only its shape set, and a note if images are resized without `image_size`."""
    shape, has_mixed_sizes = batches.infer_typical_shape(images)
    size = options.image_size or (select_size and select_size(shape, image_count))
    height, width = size or compute_default_size(*shape[:2])
    notes = []
    if not options.image_size and (has_mixed_sizes or (height, width) != shape[:2]):
        notes.append(f"Images are resized to {height}×{width}. {format_option('image_size')} sets another size.")
    return PreprocessingConfig(height, width, options.channels or shape[2]), notes


def decode_for_existing_run(
    splits: dict[str, RawSplit], classes: Sequence[str], config: PreprocessingConfig, progress: ProgressCallback | None
) -> DecodedImages:
    """Reproduce a run's pixels. Decoder version 1 adapted no handwriting, and let outliers determine the scale."""
    decoder, after_v1 = _SplitDecoder(splits, classes, progress), config.decoder_version > 1
    decoded = [decoder.decode_split(index, config, after_v1 and index > 0, after_v1) for index in range(len(splits))]
    return DecodedImages(decoder, config, decoded, [])


def decode_for_evaluation(
    raw_splits: dict[str, RawSplit],
    classes: Sequence[str],
    preprocessing: PreprocessingConfig,
    adapt: bool,
    progress: ProgressCallback | None,
) -> DecodedImages:
    decoder = _SplitDecoder(raw_splits, classes, progress)
    decoded = [decoder.decode_split(index, preprocessing, adapt) for index in range(len(raw_splits))]
    return DecodedImages(decoder, preprocessing, decoded, [])


def _collect_unreadable_examples(
    raw_split: RawSplit, decoded: _DecodedSplit, decoder: _SplitDecoder
) -> tuple[SkippedExample, ...]:
    """Raise InputError if too many images, or all training images of a class, are unreadable."""
    skipped = tuple(SkippedExample(raw_split.sources[row], reason) for row, reason in decoded.errors.items())
    count, details = len(raw_split.images), format_skipped_examples(skipped)
    if len(skipped) > max(MAX_UNREADABLE_COUNT, MAX_UNREADABLE_FRACTION * count) or len(skipped) == count:
        problem = f"{len(skipped):,} of {count:,} images cannot be read, which is too many to skip"
        raise InputError(f"{raw_split.name}: {problem}. {details}")
    if skipped and raw_split is decoder.raw_splits[0]:  # a test set may lack a class
        labels = decoder.labels[:count]
        empty_labels = np.setdiff1d(labels, np.delete(labels, list(decoded.errors)))
        if classes := [decoder.classes[label] for label in empty_labels]:
            raise InputError(f"{raw_split.name}: no image of {format_quoted_list(classes)} can be read. {details}")
    return skipped


def _detect_dataset_kind(raw_split: RawSplit, decoded: _DecodedSplit, keys: np.ndarray) -> str:
    if raw_split.kind != "unknown" or decoded.images.shape[1:3] != (28, 28):
        return raw_split.kind
    return handwriting.detect_mnist_kind(_sample_images(decoded), keys)


def _sample_images(decoded: _DecodedSplit) -> np.ndarray:
    rows = np.delete(np.arange(len(decoded.keys)), list(decoded.errors))
    sample_size = min(len(rows), handwriting.DETECTION_SAMPLE_SIZE)
    return decoded.images[rows[np.linspace(0, len(rows) - 1, sample_size).astype(int)]]


def _save_to_cache(cache_key: str, stamp: bytes, decoded: _DecodedSplit) -> None:
    errors = np.array(json.dumps(list(decoded.errors.items())))
    for name, array in zip(_CACHED_ARRAYS, (errors, decoded.image_info, decoded.keys, decoded.images), strict=True):
        cache.save_array(f"{cache_key} {name}", array, DECODER_CACHE_VERSION.encode() + stamp)


def _load_from_cache(cache_key: str, stamp: bytes) -> _DecodedSplit | None:
    arrays = []
    for name in _CACHED_ARRAYS:
        if (array := cache.load_array(f"{cache_key} {name}", DECODER_CACHE_VERSION.encode() + stamp)) is None:
            return None
        arrays.append(array)
    errors, image_info, keys, images = arrays
    return _DecodedSplit(images, keys, image_info, dict(json.loads(errors.item())))
