"""Lazy sources of images: arrays that are read in chunks, encoded files, and selections of their rows."""

import bisect
import hashlib
import io
import itertools
import math
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from ensemble.data.preprocessing import scale
from ensemble.data.preprocessing.config import ImageShape
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

CHUNK_BYTES = 1 << 22
MAX_IMAGES = 100_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_PRELOAD_BYTES = 1 << 19
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_INVALID_STAT = (-1, 0, 0)

ImageContent = bytes | str  # a path for a large file, of which only the header or the first page may be needed


@dataclass(frozen=True)
class ChunkedArray:
    """An array in its stored layout. Each call of `iter_chunks` iterates once over the first axis."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    iter_chunks: Callable[[], Iterator[np.ndarray]]

    def read_all(self) -> np.ndarray:
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *self.iter_chunks()])


@dataclass(frozen=True)
class ArrayImages:
    """Images of one shape. Each call of `iter_chunks` yields all of them, channels last and not rescaled."""

    name: str
    count: int
    shape: ImageShape
    dtype: np.dtype
    iter_chunks: Callable[[], Iterator[np.ndarray]]

    def __len__(self) -> int:
        return self.count

    @cached_property
    def value_ranges(self) -> np.ndarray:
        """One record per image. For uint8, reading stops once the values are known to exceed 0..1."""
        ranges, bright_count = [], 0
        for chunk in self.iter_chunks():
            ranges.append(scale.compute_value_ranges(chunk))
            if not np.isfinite([ranges[-1]["low"], ranges[-1]["high"]]).all():
                raise InputError(f"{self.name}: some pixels are NaN or infinite.")
            bright_count += int((ranges[-1]["high"] > 1).sum())
            if self.dtype == np.uint8 and bright_count > scale.compute_max_outliers(self.count):
                break
        return np.concatenate(ranges)


def as_chunked_array(values: Any, name: str) -> ChunkedArray:
    try:
        array = np.atleast_1d(np.asarray(values))
    except ValueError as error:
        raise InputError(f"{name}: the images differ in size. Save them as files, or resize them.") from error
    step = _compute_rows_per_chunk(array.shape, array.dtype)
    offsets = range(0, len(array), step)
    return ChunkedArray(name, array.shape, array.dtype, lambda: (array[start : start + step] for start in offsets))


def read_chunks(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, name: str) -> Iterator[np.ndarray]:
    """Read an array whose `shape` comes from an untrusted header, with bounded allocations."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    header = f"its header declares {' × '.join(map(str, shape))} values"
    if shape[0] > MAX_IMAGES or row_bytes > MAX_IMAGE_BYTES:
        raise InputError(f"{name}: {header}. The limits are {MAX_IMAGES:,} images and 1 GiB per image.")
    step = _compute_rows_per_chunk(shape, dtype)
    for start in range(0, shape[0], step):
        row_count = min(step, shape[0] - start)
        data = file.read(row_count * row_bytes)
        if len(data) < row_count * row_bytes:
            rows_read = start + len(data) // row_bytes
            raise InputError(f"{name} is truncated: {header}, but it holds only {rows_read:,} of {shape[0]:,} rows.")
        yield np.frombuffer(data, dtype).reshape(row_count, *shape[1:])
    # Reading to the end also makes gzip and zip verify their checksums.
    if file.read(1):
        raise InputError(f"{name} is corrupt: {header}, but it holds more.")


def _compute_rows_per_chunk(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, CHUNK_BYTES // max(1, math.prod(shape[1:]) * dtype.itemsize))


def as_array_images(
    array: ChunkedArray, size: tuple[int, int] | None = None, *, transposed: bool = False
) -> ArrayImages:
    """Infer the layout of `array`. `size` is the (height, width) of flattened images, if known."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{array.name}: pixels must be numbers, but these have type {array.dtype}.")
    if 0 in array.shape:
        raise InputError(f"{array.name} contains no images.")
    image_axes, channels_first = _infer_layout(array, size)
    axes = [0, 2, 3, 1] if channels_first else [0, 1, 2, 3]
    if transposed:
        axes[1], axes[2] = axes[2], axes[1]

    def iter_chunks() -> Iterator[np.ndarray]:
        for chunk in array.iter_chunks():
            yield chunk.reshape(-1, *image_axes).transpose(axes)

    height, width, channels = (image_axes[axis - 1] for axis in axes[1:])
    return ArrayImages(array.name, array.shape[0], (height, width, channels), array.dtype, iter_chunks)


def infer_row_shape(length: int, size: tuple[int, int] | None) -> ImageShape | None:
    """Return the shape of an image that is flattened to `length` values: of the given `size`, or else square."""
    for channels in (1, 3):
        if size and size[0] * size[1] * channels == length:
            return *size, channels
    for channels in (1, 3):
        side = math.isqrt(max(0, length) // channels)
        if side > 1 and side * side * channels == length:
            return side, side, channels
    return None


def find_layout(images: np.ndarray, size: tuple[int, int] | None) -> tuple[tuple[int, ...], bool]:
    """Return the three axes of one of `images` as they are stored, and whether the channels come first."""
    return _infer_layout(as_chunked_array(images, "images"), size)


def _infer_layout(array: ChunkedArray, size: tuple[int, int] | None) -> tuple[tuple[int, ...], bool]:
    axes = array.shape[1:]
    if len(axes) == 1 or (len(axes) == 2 and axes[1] == 1):
        shape = infer_row_shape(axes[0], size)
        if shape is None:
            hint = f"Specify their height and width with {format_option('image_size')}."
            raise InputError(f"{array.name}: rows of {axes[0]} values are not square images. {hint}")
        height, width, channels = shape
        if channels == 3 and _is_planar(next(array.iter_chunks())[:100], height, width):
            return (3, height, width), True
        return shape, False
    if len(axes) == 2:
        return (*axes, 1), False
    if len(axes) == 3 and axes[2] in (1, 3):
        return axes, False
    if len(axes) == 3 and (axes[0] in (1, 3) or axes[2] == 4 or axes[0] == 4):
        return axes, axes[0] in (1, 3) or axes[2] != 4
    expected = "(images, height, width), optionally with 1, 3 or 4 channels, or one flattened row per image"
    raise InputError(f"{array.name}: expected the shape {expected}, but received shape {array.shape}.")


def _is_planar(rows: np.ndarray, height: int, width: int) -> bool:
    """Detect planar RGB rows, as in CIFAR. Reshaping with the wrong layout increases the total variation."""
    values = rows.astype(np.float32)
    planar, interleaved = (
        float(np.abs(np.diff(images, axis=1)).sum() + np.abs(np.diff(images, axis=2)).sum())
        for images in (values.reshape(-1, height, width), values.reshape(-1, height, width, 3))
    )
    return planar < 0.9 * interleaved  # with this margin, noise is read as interleaved


class LazyRows:
    """A selection of `rows` from the concatenation of `arrays`, which copies nothing until it is indexed."""

    def __init__(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> None:
        self._arrays, self._rows = arrays, rows
        self.shape, self.dtype = (len(rows), *arrays[0].shape[1:]), arrays[0].dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice | np.ndarray) -> np.ndarray:
        rows = np.asarray(self._rows[index])
        result = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        for array in self._arrays:
            in_array = (rows >= 0) & (rows < len(array))
            if in_array.all():
                return np.asarray(array[rows])
            result[in_array] = array[rows[in_array]]
            rows = rows - len(array)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class LazyNames(Sequence[str]):
    def __init__(self, count: int, get_name: Callable[[int], str]) -> None:
        self._indices, self._get_name = range(count), get_name

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._get_name, self._indices[index]))
        return self._get_name(self._indices[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a closure cannot be pickled


def make_indexed_names(name: str, count: int) -> LazyNames:
    return LazyNames(count, lambda index: f"{name}[{index}]")


def select_names(lists: Sequence[Sequence[str]], rows: np.ndarray) -> LazyNames:
    """Select `rows` from the concatenation of `lists`."""
    offsets = np.cumsum([0, *map(len, lists)])

    def get_name(index: int) -> str:
        list_index = int(np.searchsorted(offsets, rows[index], side="right")) - 1
        return lists[list_index][int(rows[index] - offsets[list_index])]

    return LazyNames(len(rows), get_name)


@dataclass(frozen=True, eq=False)
class Locator:
    """Rows of a file that holds many images, with the parameters that read them without inference."""

    format: str  # a key of `manifest.CONTAINER_OPENERS`
    path: str
    parameters: dict[str, Any]  # JSON-serializable, and stored in runs
    rows: np.ndarray | None = None  # None selects all rows
    label_paths: tuple[str, ...] = ()  # other files that determine the labels


@dataclass(frozen=True, eq=False)
class EncodedImages:
    names: Sequence[str]  # for messages
    sizes: np.ndarray  # approximate, in bytes
    read: Callable[[int], ImageContent]  # thread-safe; raises OSError or ValueError for an unreadable image
    stamp: bytes  # changes whenever the content may have
    locators: tuple[Locator, ...] = ()  # empty if `names` are the paths of image files

    def __len__(self) -> int:
        return len(self.sizes)


ImageSource = ArrayImages | EncodedImages


def open_image_files(paths: Sequence[str]) -> EncodedImages:
    stats = _read_file_stats(paths)
    sizes = stats[:, 0].tolist()

    def read(index: int) -> ImageContent:
        if sizes[index] < 0:
            os.stat(paths[index])  # noqa: PTH116
            raise ValueError("it is not a regular file")  # reading a pipe would block
        if sizes[index] > MAX_PRELOAD_BYTES:
            return paths[index]
        # Half the cost of open(), which matters for files of a few hundred bytes.
        descriptor = os.open(paths[index], _READ_FLAGS)
        try:
            return os.read(descriptor, sizes[index])
        finally:
            os.close(descriptor)

    return EncodedImages(paths, stats[:, 0], read, _hash_file_stats(paths, stats))


def encode_pillow_images(images: Any) -> EncodedImages:
    """Encode `images` losslessly, so that they are preprocessed exactly as files are."""
    if not all(isinstance(image, Image.Image) for image in images):
        raise InputError("A list must contain PIL images alone, without paths or arrays.")
    lock = threading.Lock()  # an image that is listed twice has one file handle

    def read(index: int) -> ImageContent:
        with lock:
            image, content = ImageOps.exif_transpose(images[index]), io.BytesIO()
        is_png_mode = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        image.save(content, "PNG" if is_png_mode else "TIFF", compress_level=0)
        return content.getvalue()

    sizes = np.array([image.width * image.height * 3 for image in images])
    return EncodedImages([f"images[{index}]" for index in range(len(images))], sizes, read, os.urandom(16))


def concatenate_encoded_images(parts: Sequence[EncodedImages]) -> EncodedImages:
    offsets = [0, *itertools.accumulate(map(len, parts))]

    def read(index: int) -> ImageContent:
        part_index = bisect.bisect_right(offsets, index) - 1
        return parts[part_index].read(index - offsets[part_index])

    names = select_names([part.names for part in parts], np.arange(offsets[-1]))
    sizes, stamp = np.concatenate([part.sizes for part in parts]), b"".join(part.stamp for part in parts)
    return EncodedImages(names, sizes, read, stamp, tuple(locator for part in parts for locator in part.locators))


def compute_file_stamp(paths: Sequence[str]) -> bytes:
    return _hash_file_stats(paths, _read_file_stats(paths))


def _hash_file_stats(paths: Sequence[str], stats: np.ndarray) -> bytes:
    return hashlib.sha256(os.fsencode("\0".join(paths)) + stats.tobytes()).digest()


def _read_file_stats(paths: Sequence[str]) -> np.ndarray:
    """Return the size, mtime and ctime of each file. The ctime detects edits that preserve the other two."""

    def read_stat(path: str) -> tuple[int, int, int]:
        try:
            info = os.stat(path)  # noqa: PTH116
        except OSError:
            return _INVALID_STAT
        return (info.st_size, info.st_mtime_ns, info.st_ctime_ns) if stat.S_ISREG(info.st_mode) else _INVALID_STAT

    return np.array(list(map(read_stat, paths)), np.int64).reshape(-1, 3)
