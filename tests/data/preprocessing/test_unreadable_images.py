import os

import numpy as np
import pytest
from data.source_files import create_noise_images, write_class_directories
from PIL import Image

from ensemble.data import PreprocessingConfig, load_dataset, load_evaluation_set, stream_images
from ensemble.errors import InputError


@pytest.fixture
def directory(digits, tmp_path):
    return write_class_directories(tmp_path / "digits", *digits)


def test_few_unreadable_files_are_skipped_and_reported(directory, clean):
    (directory / "1/empty.jpg").write_bytes(b"")
    (directory / "2/page.jpg").write_text("<html>404</html>")
    (directory / "4/truncated.png").write_bytes((directory / "7/0.png").read_bytes()[:60])
    for _ in ("decoded", "cached"):
        dataset = load_dataset(directory)
        assert dataset.fingerprint == clean and any("skipped: 3" in note for note in dataset.notes)
        reasons = {example.source: example.reason for example in dataset.skipped}
        assert list(reasons) == ["1/empty.jpg", "2/page.jpg", "4/truncated.png"] and "empty" in reasons["1/empty.jpg"]
    assert np.array_equal(dataset.train.load_display_image(30), dataset.train.images[30, ..., 0])
    examples = load_evaluation_set(directory, dataset.preprocessing, dataset.classes, None)
    assert len(examples.split) == 60 and any("skipped: 3" in note for note in examples.notes)


def test_many_unreadable_files_or_an_unreadable_class_are_rejected(directory):
    (directory / "other").mkdir()
    (directory / "other/a.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"no image of 'other' can be read\. other/a\.png"):
        load_dataset(directory)
    for index in range(3):
        (directory / f"1/{index}.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"4 of 64 images cannot be read.*1/0\.jpg"):
        load_dataset(directory)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".gif", ".bmp", ".avif", ".ppm"])
@pytest.mark.filterwarnings("ignore")
def test_corrupt_files_are_reported_as_image_errors(suffix, tmp_path):
    Image.fromarray(create_noise_images(1, (8, 8, 3))[0]).save(tmp_path / f"0{suffix}")
    valid, rng = np.fromfile(tmp_path / f"0{suffix}", np.uint8), np.random.default_rng(0)
    for index in range(1, 60):
        corrupt = valid.copy()
        corrupt[rng.integers(len(valid), size=2)] = rng.integers(8, size=2)
        corrupt[: len(valid) if index % 2 else rng.integers(len(valid))].tofile(tmp_path / f"{index}{suffix}")
    (batch,) = stream_images([tmp_path], PreprocessingConfig(8, 8, 3), keep_going=True)
    assert len(batch.images) == 60 and batch.errors[0] is None and any(batch.errors)


def test_unreadable_image_keeps_its_index_in_a_stream(directory, digits):
    files = sorted(map(str, directory.glob("*/*.png")))
    (directory / "bad.png").write_bytes(b"no")
    with pytest.raises(InputError, match=r"bad\.png cannot be read: it is corrupt"):
        list(stream_images([directory / "bad.png"], PreprocessingConfig(28, 28, 1)))
    inputs = [*files[:30], directory / "bad.png", *files[30:]]
    batches = list(stream_images(inputs, PreprocessingConfig(28, 28, 1), keep_going=True, batch_size=25))
    assert [source for batch in batches for source in batch.sources] == list(map(str, inputs))
    assert [bool(error) for batch in batches for error in batch.errors] == [index == 30 for index in range(61)]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="not a regular file"):
        list(stream_images([tmp_path / "pipe.png"], PreprocessingConfig(8, 8, 1)))
