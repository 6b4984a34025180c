"""Convert files or arrays to batches of preprocessed pixels, for training, evaluation and prediction."""

import contextlib
import hashlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from PIL import Image

from ensemble.data.image_sources import ArrayImages, EncodedImages, ImageContent, ImageSource
from ensemble.data.preprocessing import decode, handwriting, scale
from ensemble.data.preprocessing.config import DEFAULT_MAX_SIDE, ImageShape, PreprocessingConfig
from ensemble.system import count_usable_cores

SHAPE_SAMPLE_SIZE = 48  # files that are read to choose a default shape
MIN_THREADED_FILE_BYTES = 4096  # for smaller files, Python code dominates and threads contend for the GIL
MAX_THREADS = 16  # each may hold a decoded photo
BATCH_BYTES = 1 << 22
IMAGE_INFO_DTYPE = np.dtype(
    [
        ("side", "<u4"),  # the original's shorter side
        ("lot", "<u8"),  # a hash that is independent of `image_size`; 0 for an image within DEFAULT_MAX_SIDE
        ("colour", "?"),  # whether conversion to grayscale discarded color
        ("deep", "?"),  # whether the image has more than 8 bits, and thus `extremes`
        ("extremes", scale.VALUE_RANGE_DTYPE),
    ]
)


@dataclass(frozen=True, eq=False)
class PreprocessedBatch:
    images: np.ndarray  # uint8, images × height × width × channels; black where there is an error
    image_info: np.ndarray
    load_original: Callable[[int], Image.Image]  # loads one row at a higher resolution
    errors: dict[int, Exception] = field(default_factory=dict)


def iter_batches(
    source: ImageSource, config: PreprocessingConfig, *, ignore_outliers: bool = True
) -> Iterator[PreprocessedBatch]:
    """Without `ignore_outliers`, the most extreme value of an array determines its scale, as in format 1."""
    max_rows = max(1, BATCH_BYTES // int(np.prod(config.shape)))
    if isinstance(source, ArrayImages):
        input_scale = scale.resolve_array_scale(source, config.scale, ignore_outliers=ignore_outliers)
        return (
            _preprocess_arrays(chunk[start : start + max_rows], input_scale, config)
            for chunk in source.iter_chunks()
            for start in range(0, len(chunk), max_rows)
        )
    if config.scale and config.scale.standardised:
        raise scale.create_standardization_error(source.names[0], config.scale)
    mean_bytes = max(1, int(source.sizes.mean()))
    step = max(1, min(256, (1 << 19) // mean_bytes, max_rows))
    row_ranges = (range(start, min(start + step, len(source))) for start in range(0, len(source), step))
    preprocess = partial(_preprocess_files, source, config)
    is_serial = mean_bytes < MIN_THREADED_FILE_BYTES and max(config.shape) <= DEFAULT_MAX_SIDE
    return map(preprocess, row_ranges) if is_serial else map_in_threads(preprocess, row_ranges)


def adapt_handwriting(batch: PreprocessedBatch, config: PreprocessingConfig) -> tuple[PreprocessedBatch, np.ndarray]:
    """Return `batch` normalized to the run's handwriting style, and a mask of the images that were changed."""
    if not config.handwriting:
        return batch, np.zeros(len(batch.images), bool)
    is_adapted = ~handwriting.matches_training_style(batch.images, config)
    rows = np.flatnonzero(is_adapted)
    if not len(rows):
        return batch, is_adapted
    pixels = batch.images.copy()  # the batch may be a view of the caller's array
    pixels[rows] = 255 - pixels[rows]
    # Images that match after inversion need no further normalization.
    if remaining := rows[~handwriting.matches_training_style(pixels[rows], config)].tolist():
        images = map_in_threads(
            lambda row: handwriting.normalize_character(batch.load_original(row), config), remaining
        )
        pixels[remaining] = list(images)
    return replace(batch, images=pixels), is_adapted


def compute_image_keys(images: np.ndarray) -> np.ndarray:
    data, step = np.ascontiguousarray(images).reshape(-1).data, images[0].size
    digests = [_compute_digest(data[start : start + step]) for start in range(0, len(data), step)]
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def format_error_reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def open_image(source: EncodedImages, index: int, min_side: int, config: PreprocessingConfig) -> Image.Image:
    decoded = decode.decode_image(source.read(index), min_side, legacy=config.has_legacy_decoder)
    return decode.convert_to_8_bit(decoded, config.scale, legacy=config.has_legacy_decoder)


def infer_typical_shape(source: ImageSource) -> tuple[ImageShape, bool]:
    """Return the median shape of a sample of `source`, and whether the sample has mixed sizes."""
    if isinstance(source, ArrayImages):
        return (*source.shape[:2], min(source.shape[2], 3)), False
    sizes, has_color = [], False
    for index in np.linspace(0, len(source) - 1, min(len(source), SHAPE_SAMPLE_SIZE)).astype(int).tolist():
        with contextlib.suppress(OSError, ValueError):  # unreadable files are reported when all are decoded
            content = source.read(index)
            size, supports_color = decode.read_header(content)
            sizes.append(size)
            if supports_color and not has_color:
                has_color = decode.has_color(decode.decode_image(content, DEFAULT_MAX_SIDE))
    heights, widths = np.array(sizes or [(1, 1)]).T
    height, width = statistics.median_low(heights.tolist()), statistics.median_low(widths.tolist())
    if min((heights > widths).mean(), (heights < widths).mean()) >= 0.2:
        height = width = round(float(np.median(np.sqrt(heights * widths))))  # portraits and landscapes
    return (height, width, 3 if has_color else 1), bool(((heights != height) | (widths != width)).any())


def _preprocess_arrays(values: np.ndarray, input_scale: scale.Scale, config: PreprocessingConfig) -> PreprocessedBatch:
    shape, create_image = config.shape, partial(decode.to_pillow_image, legacy=config.has_legacy_decoder)
    errors: dict[int, Exception] = {}
    if not input_scale.contains_range(values.min(), values.max()):
        reasons = map(input_scale.get_range_error, values)
        errors = {row: ValueError(reason) for row, reason in enumerate(reasons) if reason}
    originals = pixels = input_scale.to_uint8(values)
    if pixels.shape[1:] != shape:
        pixels = np.stack([decode.resize_to_array(create_image(image), shape) for image in pixels])
    if errors:
        pixels = pixels.copy()
        pixels[list(errors)] = 0
    info = np.zeros(len(values), IMAGE_INFO_DTYPE)
    info["side"] = min(values.shape[1:3])
    if max(values.shape[1:3]) > DEFAULT_MAX_SIDE:
        info["lot"] = compute_image_keys(originals)
    return PreprocessedBatch(np.ascontiguousarray(pixels), info, lambda row: create_image(originals[row]), errors)


def _preprocess_files(source: EncodedImages, config: PreprocessingConfig, rows: range) -> PreprocessedBatch:
    images, info = np.zeros((len(rows), *config.shape), np.uint8), np.zeros(len(rows), IMAGE_INFO_DTYPE)
    info["side"] = min(config.shape[:2])
    batch = PreprocessedBatch(images, info, lambda row: open_image(source, rows[row], handwriting.WORKING_SIDE, config))
    for row, index in enumerate(rows):
        try:
            _decode_into_batch(batch, row, source.read(index), config)
        except (OSError, ValueError) as error:
            batch.errors[row] = error.with_traceback(None)
    return batch


def _decode_into_batch(batch: PreprocessedBatch, row: int, content: ImageContent, config: PreprocessingConfig) -> None:
    decoded = decode.decode_image(content, config.min_decode_side, legacy=config.has_legacy_decoder)
    info = batch.image_info[row]
    info["side"], info["colour"] = decoded.short_side, config.channels == 1 and decode.has_color(decoded)
    if decoded.high_depth_values is not None and np.isfinite(decoded.high_depth_values).all():
        info["deep"], info["extremes"] = True, scale.compute_value_ranges(decoded.high_depth_values[None])[0]
    image = decode.convert_to_8_bit(decoded, config.scale, legacy=config.has_legacy_decoder)
    box = None if config.decoder_version == 1 else decoded.box
    batch.images[row] = decode.resize_to_array(image, config.shape, box)
    if max(image.size) > DEFAULT_MAX_SIDE:
        # A JPEG's pixels depend on the scale at which it was decoded, so its bytes are hashed instead.
        digest = _compute_digest(decode.read_tail(content) if decoded.box else image.tobytes())
        info["lot"] = int.from_bytes(digest, "little")


def _compute_digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    thread_count = min(count_usable_cores(), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)
