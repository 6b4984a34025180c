import gzip
import struct

import numpy as np
import pytest
from data.source_files import encode_idx, write_idx

from ensemble.data import load_dataset
from ensemble.errors import InputError


@pytest.mark.parametrize("name", ["train-{}-idx{}-ubyte.gz", "train-{}.idx{}-ubyte", "my_{}_idx{}_ubyte"])
def test_common_file_names_are_read_as_directory_or_file(name, digits, clean, tmp_path):
    path = write_idx(tmp_path / "set", *digits, name)
    assert load_dataset(path).fingerprint == load_dataset(path.parent).fingerprint == clean


def test_emnist_is_transposed_and_letter_labels_start_at_one(digits, tmp_path):
    x, y = digits
    write_idx(tmp_path, x.transpose(0, 2, 1), y + 1, "emnist-letters-train-{}-idx{}-ubyte.gz")
    dataset = load_dataset(tmp_path)
    assert dataset.fingerprint == load_dataset((x, y + 1)).fingerprint
    assert dataset.kind == "handwriting"
    (tmp_path / "emnist-letters-mapping.txt").write_text("".join(f"{i} {64 + i} 0\n" for i in range(1, 27)))
    assert load_dataset(tmp_path).classes == tuple("ABCDEFGHIJ")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: gzip.compress(data)[:2000], "truncated"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "corrupt"),
        (lambda data: b"", "truncated"),
        (lambda data: b"\n<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (lambda data: b"PK\x03\x04" + data, "not an IDX file"),
        (lambda data: data[:-784], "holds only 59 of 60"),
        (lambda data: data + bytes(784), "holds more"),
        (lambda data: data[:4] + struct.pack(">I", 2**31) + data[8:], "2,147,483,648 images"),
        (lambda data: data[:4] + struct.pack(">I", 59) + data[8:-784], "59 images, but .* 60 labels"),
    ],
)
def test_corrupt_file_is_reported_with_the_cause(corrupt, cause, digits, tmp_path):
    path = write_idx(tmp_path, *digits)
    path.write_bytes(corrupt(encode_idx(digits[0])))
    with pytest.raises(InputError, match=f"train-images.*{cause}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("role", "axes"), [("images", 3), ("labels", 1)])
def test_missing_images_or_labels_file_is_an_error(role, axes, digits, tmp_path):
    write_idx(tmp_path, *digits)
    write_idx(tmp_path, *digits, "t10k-{}-idx{}-ubyte")
    (tmp_path / f"t10k-{role}-idx{axes}-ubyte").unlink()
    with pytest.raises(InputError, match=f"Expected t10k-{role}"):
        load_dataset(tmp_path)


def test_two_datasets_in_one_directory_are_rejected(digits, tmp_path):
    for name in ("emnist-digits", "emnist-letters"):
        write_idx(tmp_path, digits[0], np.arange(60) % 2, name + "-train-{}-idx{}-ubyte")
    with pytest.raises(InputError, match="more than one set"):
        load_dataset(tmp_path)
