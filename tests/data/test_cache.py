import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.source_files import create_noise_images, write_class_directories
from PIL import Image

from ensemble.data import DataOptions, cache, load_dataset, reload_dataset
from ensemble.errors import InputError
from ensemble.system import get_cache_directory


@pytest.fixture
def directory(digits, tmp_path):
    return write_class_directories(tmp_path / "digits", *digits)


def list_entries():
    return sorted(get_cache_directory().glob("*.npy"))


@pytest.mark.parametrize("min_mmap_bytes", [1, 1 << 24])
def test_every_corrupt_byte_of_an_entry_is_detected(min_mmap_bytes, monkeypatch):
    monkeypatch.setattr(cache, "MIN_MMAP_BYTES", min_mmap_bytes)
    array = np.arange(12, dtype=np.float32).reshape(3, 4).T
    cache.save_array("a/name", array, b"stamp")
    assert np.array_equal(cache.load_array("a/name", b"stamp"), array) and cache.load_array("a/name", b"other") is None
    (path,) = list_entries()
    valid = path.read_bytes()
    for offset in range(len(valid)):
        for corrupt in (valid[:offset], valid[:offset] + bytes([valid[offset] ^ 1]) + valid[offset + 1 :]):
            path.write_bytes(corrupt)
            assert cache.load_array("a/name", b"stamp") is None


def test_least_recently_used_entries_are_evicted(monkeypatch):
    monkeypatch.setenv("ENSEMBLE_CACHE_GIB", str(1 / 1024))
    array = np.zeros(100_000, np.uint8)
    get_cache_directory().mkdir(parents=True)
    (get_cache_directory() / "notes.txt").write_text("not a cache entry")
    for index in range(30):
        cache.save_array(str(index), array)
        for path in list_entries():  # age every entry by one second
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.load_array("0") is not None
        assert sum(path.stat().st_size for path in list_entries()) <= 1 << 20
    kept = [index for index in range(1, 30) if cache.load_array(str(index)) is not None]
    assert kept == list(range(30 - len(kept), 30)) and len(kept) >= 7
    cache.save_array("too large", np.zeros(1 << 21, np.uint8))
    assert cache.load_array("too large") is None and cache.load_array("29") is not None
    assert (get_cache_directory() / "notes.txt").exists()
    monkeypatch.setenv("ENSEMBLE_CACHE_GIB", "lots")
    with pytest.raises(InputError, match="ENSEMBLE_CACHE_GIB"):
        cache.save_array("a", array)


def test_reload_does_not_decode_again(directory, monkeypatch):
    calls = []
    dataset = load_dataset(directory, progress=lambda *call: calls.append(call))
    assert calls[-1] == (60, 60)
    monkeypatch.chdir(directory.parent)
    load_dataset("digits", progress=pytest.fail)
    reload_dataset(directory, None, DataOptions(), dataset.split_assignment, progress=pytest.fail)


def test_edit_with_unchanged_size_and_mtime_invalidates_the_entry(tmp_path):
    directory = write_class_directories(tmp_path / "set", create_noise_images(10), np.arange(10) % 2, ".bmp")
    before, original_stat, original_entries = (
        load_dataset(directory).fingerprint,
        (directory / "0/0.bmp").stat(),
        list_entries(),
    )
    Image.new("L", (8, 8)).save(directory / "0/0.bmp")
    os.utime(directory / "0/0.bmp", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_dataset(directory).fingerprint != before
    assert list_entries() == original_entries


def test_corrupt_or_unwritable_cache_does_not_change_the_dataset(directory, clean, monkeypatch):
    expected = load_dataset(directory).train.images
    for path in list_entries():
        content = bytearray(path.read_bytes())
        content[len(content) // 4 : len(content) // 2] = b"\7" * (len(content) // 2 - len(content) // 4)
        path.write_bytes(content)
        dataset = load_dataset(directory)
        assert dataset.fingerprint == clean and np.array_equal(dataset.train.images, expected)
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory / "7/0.png"))
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 1000)
    assert load_dataset(directory).fingerprint == clean


def test_concurrent_loads_share_the_cache(directory, clean):
    with ThreadPoolExecutor(4) as executor:
        assert {dataset.fingerprint for dataset in executor.map(load_dataset, [directory] * 8)} == {clean}


def test_oversized_dataset_is_rejected_before_decoding():
    with pytest.raises(InputError, match=r"70,000 images of 2048×2048 would take 273\.4 GiB"):
        load_dataset("mnist", options=DataOptions(image_size=(2048, 2048)), progress=pytest.fail)
