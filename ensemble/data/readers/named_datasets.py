"""Read the built-in datasets, which are selected by name."""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.data import cache
from ensemble.data.image_sources import as_array_images, as_chunked_array
from ensemble.data.labels import CIFAR_CLASSES, FASHION_CLASSES, Labels
from ensemble.data.readers.idx import read_idx
from ensemble.data.readers.raw_dataset import RawDataset, ReadOptions, build_array_split, build_unlabeled_dataset
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

DATASET_KINDS = {"mnist": "handwriting", "fashion-mnist": "fashion", "cifar10": "photos"}
_CLASSES = {"mnist": tuple("0123456789"), "fashion-mnist": FASHION_CLASSES, "cifar10": CIFAR_CLASSES}
_ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")


def is_named_dataset(data: object) -> bool:
    # A directory with such a name is written ./mnist.
    return isinstance(data, str) and data in DATASET_KINDS


def read_named_dataset(name: str, options: ReadOptions) -> RawDataset:
    download_directory = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets" / name
    if name == "mnist":
        splits = read_idx(str(Path(__file__).parents[1] / "mnist"), ReadOptions()).splits
    elif len(list(download_directory.glob("*-ubyte.gz"))) == 4:
        splits = read_idx(str(download_directory), ReadOptions()).splits
    else:
        x_train, y_train, x_test, y_test = _load_arrays(name)
        splits = {}
        for split, images, labels in (("train", x_train, y_train), ("test", x_test, y_test)):
            array = as_chunked_array(images, f"{name}:x_{split}")
            splits[split] = build_array_split(array.name, as_array_images(array), labels)
    if options.prediction_shape:
        return build_unlabeled_dataset(name, splits["test"].images)
    for split, raw_split in splits.items():
        labels = Labels(tuple(_CLASSES[name][int(number)] for number in raw_split.labels.names), raw_split.labels.codes)
        splits[split] = replace(raw_split, targets=labels, kind=DATASET_KINDS[name])
    return RawDataset(splits, "a built-in dataset")


def _load_arrays(name: str) -> list[Any]:
    """CIFAR-10 is a pickle. Keras verifies its SHA-256 and unpickles only arrays; later reads use the cache."""
    arrays = [cache.load_array(f"{name}-{key}") for key in _ARRAY_NAMES]
    if any(array is None for array in arrays):
        train, test = _download_dataset(name)
        arrays = [*train, *test]
        for key, array in zip(_ARRAY_NAMES, arrays, strict=True):
            cache.save_array(f"{name}-{key}", np.asarray(array))
    return arrays


def _download_dataset(name: str) -> Any:
    os.environ["KERAS_BACKEND"] = "tensorflow"  # keras.json may name a backend that is not installed
    import keras

    try:
        # Keras prints its progress bar to stdout, which is reserved for results.
        with contextlib.redirect_stdout(sys.stderr):
            splits = getattr(keras.datasets, name.replace("-", "_")).load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise InputError(
            f"{name} could not be downloaded: {error}. Check the network connection, "
            f"or pass the path of a local copy with {format_option('data')}. mnist needs no download."
        ) from error
    # Keras follows the caller's `image_data_format`.
    return [(np.moveaxis(images, 1, -1) if images.shape[1] == 3 else images, labels) for images, labels in splits]
