"""Read arrays from Python, a finite tf.data.Dataset, or .npy and .npz files, which are streamed without pickle."""

import contextlib
import hashlib
import re
import sys
import tokenize
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from ensemble.data.image_sources import (
    ArrayImages,
    ChunkedArray,
    Locator,
    as_array_images,
    as_chunked_array,
    read_chunks,
)
from ensemble.data.labels import format_quoted_list
from ensemble.data.preprocessing.config import ImageShape
from ensemble.data.readers import filesystem
from ensemble.data.readers.archives import CORRUPTION_ERRORS
from ensemble.data.readers.raw_dataset import (
    MissingLabelsError,
    RawDataset,
    ReadOptions,
    build_array_split,
    build_unlabeled_dataset,
    group_rows_by_split,
    infer_split_from_name,
)
from ensemble.errors import InputError

MAX_TF_DATASET_IMAGES, MAX_TF_DATASET_BYTES = 5_000_000, 16 << 30
_IMAGE_TOKENS = {"x", "image", "images", "imgs", "data", "features"}
_LABEL_TOKENS = {"y", "label", "labels", "target", "targets"}
_EXPECTED_ARRAYS_MESSAGE = "Expected x_train and y_train, optionally with x_val, y_val, x_test and y_test; or x and y."


def is_tf_dataset(data: object) -> bool:
    # A caller that has a dataset has already imported TensorFlow.
    return "tensorflow" in sys.modules and isinstance(data, sys.modules["tensorflow"].data.Dataset)


def convert_tf_dataset(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return images and labels sorted by content, so that a shuffled `dataset` gives a reproducible run."""
    if dataset.cardinality() == sys.modules["tensorflow"].data.INFINITE_CARDINALITY:
        raise InputError("The tf.data.Dataset is infinite. Remove its `repeat`: training iterates over epochs itself.")
    examples: list[tuple[np.ndarray, np.ndarray]] = []
    for image, label in _iter_tf_examples(dataset):
        if examples and image.shape != (expected_shape := examples[0][0].shape):
            raise InputError(f"The tf.data.Dataset has images of {expected_shape} and {image.shape}. Resize them.")
        if len(examples) >= MAX_TF_DATASET_IMAGES or len(examples) * image.nbytes > MAX_TF_DATASET_BYTES:
            raise InputError("The tf.data.Dataset is infinite or too large for memory. Pass its files instead.")
        examples.append((image, label))
    if not examples:
        raise InputError("The tf.data.Dataset is empty.")
    examples.sort(key=lambda pair: hashlib.sha256(pair[0].tobytes() + repr(pair[1].tolist()).encode()).digest())
    images, labels = (np.stack(column) for column in zip(*examples, strict=True))
    if class_names := getattr(dataset, "class_names", None):  # set by `image_dataset_from_directory`
        codes = labels.argmax(axis=1) if labels[0].size > 1 else labels.ravel().astype(int)
        labels = np.array(class_names)[codes]
    return images, labels


def _iter_tf_examples(dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for element in dataset.as_numpy_iterator():
        if isinstance(element, dict) and element.keys() >= {"image", "label"}:
            element = element["image"], element["label"]
        if not isinstance(element, tuple) or len(element) != 2:
            raise InputError("A tf.data.Dataset must yield (image, label) pairs, or dicts with those two keys.")
        image, label = map(np.asarray, element)
        # Three axes are either one image with channels or a batch of grayscale images.
        is_single_image = image.ndim == 3 and image.shape[-1] in (1, 3, 4)
        if label.shape[:1] == image.shape[:1] and image.ndim > 1 and not is_single_image:
            yield from zip(image, map(np.asarray, label), strict=True)
        else:
            yield image, label


def read_arrays(data: Any, options: ReadOptions) -> RawDataset:
    if options.prediction_shape:
        images = _prepare_prediction_pixels(as_chunked_array(data, "images"), options.prediction_shape)
        return build_unlabeled_dataset("images", images)
    data = convert_tf_dataset(data) if is_tf_dataset(data) else data
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            "Data must be a name, a path, a tf.data.Dataset, (images, labels) "
            f"or ((x_train, y_train), (x_test, y_test)), not {type(data).__name__}."
        )
    data = [convert_tf_dataset(item) if is_tf_dataset(item) else item for item in data]
    if all(isinstance(pair, tuple) and len(pair) == 2 for pair in data):
        pairs = {"train": ("x_train", *data[0]), "test": ("x_test", *data[1])}
    else:
        pairs = {"train": ("images", *data)}
    splits = {
        split: build_array_split(name, as_array_images(as_chunked_array(images, name), options.image_size), labels)
        for split, (name, images, labels) in pairs.items()
    }
    return RawDataset(splits, "arrays of images and labels")


def is_numpy_file(path: str) -> bool:
    return path.lower().endswith((".npy", ".npz"))


def contains_numpy_files(path: str) -> bool:
    """Return whether `path` is a directory with one file per array, such as x.npy and y.npy."""
    files = filesystem.list_entries(path).files if filesystem.is_directory(path) else []
    return any(is_numpy_file(file) and _LABEL_TOKENS & _split_name(filesystem.get_basename(file)) for file in files)


def read_numpy(path: str, options: ReadOptions) -> RawDataset:
    arrays = _list_arrays(path)
    images = _select_arrays_by_split(list(arrays), _IMAGE_TOKENS, path)
    contents = f"{path} contains the arrays {format_quoted_list(list(arrays))}."
    if shape := options.prediction_shape:
        candidates = [images["test"]] if "test" in images else list(images.values()) or list(arrays)
        if len(candidates) != 1:
            raise InputError(f"{contents} Expected x_test, x, or only one array.")
        return build_unlabeled_dataset(path, _prepare_prediction_pixels(_open_array(*arrays[candidates[0]]), shape))
    if len(arrays) == 1:
        raise MissingLabelsError(
            f"{path} contains one array and no labels. Pass a .npz file, or a directory with x.npy and y.npy."
        )
    labels = _select_arrays_by_split(list(arrays), _LABEL_TOKENS, path)
    if not labels or not labels.keys() <= images.keys() or images.keys() - labels.keys() - {"test"}:
        raise InputError(f"{contents} {_EXPECTED_ARRAYS_MESSAGE}")
    splits = {}
    for split, name in labels.items():
        file_path, member = arrays[images[split]]
        parameters = {"member": member, "size": options.image_size}
        locator = Locator("numpy", file_path, parameters, label_paths=(arrays[name][0],))
        pixels = open_numpy_rows(locator)
        splits[split] = build_array_split(pixels.name, pixels, _open_array(*arrays[name]).read_all(), locator)
    pairs = ", ".join(f"{images[split]} with {name}" for split, name in labels.items())
    unlabeled_paths = (path,) if images.keys() != labels.keys() else ()
    return RawDataset(splits, f"the arrays {pairs}", unlabeled_paths=unlabeled_paths)


def open_numpy_rows(locator: Locator) -> ArrayImages:
    return as_array_images(_open_array(locator.path, locator.parameters["member"]), locator.parameters["size"])


def _list_arrays(path: str) -> dict[str, tuple[str, str | None]]:
    """Map the name of each array in the file or directory `path` to its file and, for .npz, its member name."""
    if filesystem.is_directory(path):
        files = sorted(filter(is_numpy_file, filesystem.list_entries(path).files))
        contents = [(filesystem.get_basename(file)[:-4], list(_list_arrays(file).values())) for file in files]
        return {name: locations[0] for name, locations in contents if len(locations) == 1}
    if path.lower().endswith(".npy"):
        return {filesystem.get_basename(path)[:-4]: (path, None)}
    with _open_numpy_file(path, None) as file, zipfile.ZipFile(file) as archive:
        return {name[:-4]: (path, name[:-4]) for name in archive.namelist() if name.endswith(".npy")}


def _split_name(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|^[xXyY](?=train|test|val)", r"\g<0> ", name)
    return set(re.split(r"[^a-z]+", spaced.lower()))


def _select_arrays_by_split(names: list[str], tokens: set[str], path: str) -> dict[str, str]:
    excluded = _LABEL_TOKENS - tokens  # image_labels contains labels, not images
    selected = [name for name in names if tokens & _split_name(name) and not excluded & _split_name(name)]
    by_split = group_rows_by_split([infer_split_from_name(re.sub("^[xXyY]", "", name)) for name in selected])
    for rows in by_split.values():
        if len(rows) > 1:
            first, second = selected[rows[0]], selected[rows[1]]
            raise InputError(f"{path} contains both {first!r} and {second!r}. {_EXPECTED_ARRAYS_MESSAGE}")
    return {split: selected[rows[0]] for split, rows in by_split.items() if split != "unlabelled"}


def _prepare_prediction_pixels(array: ChunkedArray, shape: ImageShape) -> ArrayImages:
    if 0 not in array.shape and _is_one_image(array.shape, shape):
        array = as_chunked_array(array.read_all()[None], array.name)
    return as_array_images(array, shape[:2])


def _is_one_image(shape: tuple[int, ...], expected_shape: ImageShape) -> bool:
    height, width, channels = expected_shape
    row_lengths = (height * width, height * width * 3, 28 * 28)
    if len(shape) == 2:
        # Rows that include a label must be rejected, not read as one image.
        return shape[1] not in row_lengths and shape[1] - 1 not in row_lengths
    if len(shape) == 3:
        is_channels_last = shape[2] in (1, 3, 4) and shape[1] not in row_lengths and shape[1:] != (height, width)
        return is_channels_last or shape[0] == channels == 3
    return len(shape) == 1


def _open_array(path: str, member: str | None) -> ChunkedArray:
    name = path if member is None else f"{path}:{member}"
    with _open_numpy_file(path, member) as file:
        shape, fortran_order, dtype = _read_header(file, name)

    def create_stream(shape: tuple[int, ...]) -> ChunkedArray:
        def iter_chunks() -> Iterator[np.ndarray]:
            with _open_numpy_file(path, member) as file:
                _read_header(file, name)
                yield from read_chunks(file, shape, dtype, name)

        return ChunkedArray(name, shape, dtype, iter_chunks)

    if not fortran_order:
        return create_stream(shape)
    # Each image of a Fortran-ordered array is spread over the whole file, so it cannot be streamed.
    return as_chunked_array(create_stream(shape[::-1]).read_all().T, name)


def _read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if dtype.hasobject:
        raise InputError(f"{name} contains Python objects, which need pickle and could run code. Save numbers or text.")
    return shape or (1,), fortran_order, dtype


@contextlib.contextmanager
def _open_numpy_file(path: str, member: str | None) -> Iterator[IO[bytes]]:
    with filesystem.open_file(path) as file:
        try:
            if member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(f"{member}.npy") as member_file:
                    yield member_file
        except InputError:
            raise
        except (*CORRUPTION_ERRORS, tokenize.TokenError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is truncated, corrupt or not a NumPy file ({error}).") from error
