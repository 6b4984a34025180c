"""Write images in the supported source formats."""

import gzip
import struct

import numpy as np
from PIL import Image


def create_noise_images(count, shape=(8, 8), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def write_class_directories(root, images, labels, suffix=".png"):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{index}{suffix}")
    return root


def encode_idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(directory, images, labels, name="train-{}-idx{}-ubyte.gz"):
    directory.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if name.endswith(".gz") else bytes
    (directory / name.format("labels", 1)).write_bytes(pack(encode_idx(labels)))
    (directory / name.format("images", 3)).write_bytes(pack(encode_idx(images)))
    return directory / name.format("images", 3)


def write_csv(path, rows, separator=",", end="\n"):
    path.write_bytes("".join(separator.join(map(str, row)) + end for row in rows).encode())
    return path


def get_split_sizes(dataset):
    return len(dataset.train), len(dataset.validation), len(dataset.test)
