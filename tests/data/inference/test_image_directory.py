import shutil
import unicodedata

import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_class_directories

from ensemble.data import find_classes, load_dataset, render_sample_sheet
from ensemble.errors import InputError


@pytest.fixture
def directory(digits, tmp_path):
    return write_class_directories(tmp_path / "digits", *digits)


def test_system_files_do_not_change_dataset(directory, clean):
    for name in (".DS_Store", "3/._0.png", "3/Thumbs.db", "__MACOSX/3/1.png", "3/.ipynb_checkpoints/1.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"junk")
    (directory / "7/0.png").rename(directory / "7/zero.PNG")
    (directory / "7/up").symlink_to(directory)
    dataset = load_dataset(directory)
    assert (dataset.fingerprint, dataset.kind, dataset.notes) == (clean, "handwriting", ())


def test_unused_files_are_reported(directory):
    (directory / "3/scan.dcm").write_bytes(b"")
    shutil.copy(directory / "7/0.png", directory / "loose.png")
    notes = " ".join(load_dataset(directory).notes)
    assert "scan.dcm" in notes and "loose.png" in notes


def test_classes_are_naturally_sorted_and_nfc_normalized(tmp_path):
    names = ["1", "2", "10", "café", "고양이"]
    write_class_directories(
        tmp_path / "a", create_noise_images(15), [unicodedata.normalize("NFD", name) for name in names] * 3
    )
    write_class_directories(tmp_path / "b", create_noise_images(2, seed=1), ["고양이", "10"])
    dataset = load_dataset(tmp_path / "a", tmp_path / "b")
    assert dataset.classes == find_classes(tmp_path / "a") == tuple(names)
    assert dict(zip(dataset.test.sources, dataset.test.labels, strict=True)) == {
        "고양이/0.png": 4,
        "10/1.png": 2,
    }


def test_nested_split_directories_match_case_insensitively(tmp_path):
    for seed, (name, count) in enumerate({"Train": 10, "VAL": 3, "test": 4}.items()):
        write_class_directories(
            tmp_path / "set/unpacked" / name, create_noise_images(count, seed=seed), np.arange(count) % 2
        )
    assert get_split_sizes(load_dataset(tmp_path / "set")) == (10, 3, 4)


def test_class_may_be_named_train(tmp_path):
    write_class_directories(tmp_path / "set", create_noise_images(10), ["bus", "train"] * 5)
    assert load_dataset(tmp_path / "set").classes == ("bus", "train")


def test_split_directories_are_not_used_as_classes(tmp_path):
    with pytest.raises(InputError, match="no class directories"):
        load_dataset(write_class_directories(tmp_path / "set", create_noise_images(10), ["test", "train"] * 5))


def test_unknown_test_class_is_rejected(directory, tmp_path):
    with pytest.raises(InputError, match="other has classes that the training data lacks: 'x'"):
        load_dataset(directory, write_class_directories(tmp_path / "other", create_noise_images(2), ["1", "x"]))


def test_empty_class_directory_is_rejected(directory):
    (directory / "blank").mkdir()
    with pytest.raises(InputError, match="blank contains no images"):
        load_dataset(directory)


def test_sample_sheet_has_one_row_per_class():
    images = np.concatenate([create_noise_images(20) // 8, 255 - create_noise_images(20) // 8])
    sheet = np.asarray(render_sample_sheet(load_dataset((images, ["dark"] * 20 + ["밝은"] * 20))))
    assert sheet[10:60, -60:-10].max() < 32 and sheet[-60:-10, -60:-10].min() > 223


def test_jpeg_mnist_is_detected_as_handwriting(digits, tmp_path):
    assert load_dataset(write_class_directories(tmp_path / "set", *digits, ".jpg")).kind == "handwriting"
