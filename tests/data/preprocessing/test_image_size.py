import tracemalloc

import numpy as np
import pytest
from data.source_files import create_noise_images, write_class_directories
from PIL import Image

import ensemble
from ensemble.data import DataOptions, load_dataset
from ensemble.errors import InputError


def test_size_selector_receives_typical_shape_and_image_count(tmp_path):
    images, labels, calls = create_noise_images(12, (90, 120, 3)), np.arange(12) % 2, []

    def select_size(shape, count):
        calls.append((shape, count))
        return 80, 80

    write_class_directories(tmp_path / "set/train", images[:8], labels[:8])
    write_class_directories(tmp_path / "set/test", images[8:], labels[8:])
    for source in (tmp_path / "set", tmp_path / "set", (images, labels)):
        dataset = load_dataset(source, select_image_size=select_size)
        assert dataset.test.images.shape[1:] == (80, 80, 3) and "80×80" in dataset.notes[0]
        assert load_dataset(source, select_image_size=lambda *_: None).preprocessing.shape == (48, 64, 3)
        assert load_dataset(
            source, options=DataOptions(image_size=9), select_image_size=select_size
        ).preprocessing.shape == (9, 9, 3)
    assert calls == [((90, 120, 3), 12)] * 3


def test_display_image_is_read_from_its_file_if_that_exists(tmp_path):
    images = create_noise_images(12, (90, 120, 3))
    train = load_dataset(write_class_directories(tmp_path / "set", images, np.arange(12) % 2)).train
    path = tmp_path / "set" / train.sources[3]
    assert np.array_equal(train.load_display_image(3), images[int(path.stem)])
    assert train.load_display_image(3, 40).size == (40, 30)
    path.unlink()
    assert np.array_equal(train.load_display_image(3), train.images[3])


def test_photos_are_downscaled_and_small_images_are_not_upscaled(tmp_path):
    labels = np.arange(6) % 2
    wide = load_dataset(
        write_class_directories(tmp_path / "wide", create_noise_images(6, (150, 200, 3)), labels, ".jpg")
    )
    assert wide.preprocessing.shape == (48, 64, 3) and "48×64" in wide.notes[0]
    write_class_directories(tmp_path / "wide", create_noise_images(6, (200, 150, 3)), labels, ".JPEG")
    assert load_dataset(tmp_path / "wide").preprocessing.shape == (64, 64, 3)
    small = write_class_directories(tmp_path / "small", create_noise_images(6, (9, 12)), labels)
    assert load_dataset(small).preprocessing.shape == (9, 12, 1)
    assert load_dataset(small, options=DataOptions(image_size=(5, 6), channels=3)).train.images.shape == (4, 5, 6, 3)


def test_large_images_are_in_memory_only_once():
    # The images must outweigh the variant search, whose 60 MB do not depend on their size.
    images, labels = create_noise_images(200, (560, 560, 3)), np.arange(200) % 2
    tracemalloc.start()
    dataset = load_dataset((images, labels), options=DataOptions(image_size=560))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * images.nbytes
    rows = [int(source.removeprefix("images[")[:-1]) for source in dataset.train.sources]
    assert np.array_equal(dataset.train.images, images[rows])


def test_one_color_image_makes_the_dataset_rgb(tmp_path):
    directory = write_class_directories(tmp_path / "set", create_noise_images(200), np.arange(200) % 2)
    Image.new("RGB", (8, 8), "red").save(directory / "0/1.png")
    assert load_dataset(directory, options=DataOptions(channels=1)).preprocessing.channels == 1
    assert load_dataset(directory).preprocessing.channels == 3
    load_dataset(directory, progress=pytest.fail)


def test_oversized_batch_is_rejected_before_reading_images(tmp_path):
    with pytest.raises(InputError, match=r"2048×2048 are too large.*batch_size=16"):
        ensemble.train(tmp_path / "missing", image_size=2048, checkpoints=tmp_path, logs=tmp_path)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_runs_at_different_sizes_have_the_same_splits(suffix, tmp_path):
    images, labels = create_noise_images(30, (260, 260, 3)), np.arange(30) % 2
    for source in (write_class_directories(tmp_path / "set", images, labels, suffix), (images, labels)):
        runs = [load_dataset(source, options=DataOptions(image_size=size)) for size in (64, 168, 260)]
        assert len({(frozenset(run.test.sources), frozenset(run.validation.sources)) for run in runs}) == 1
    assert (load_dataset(tmp_path / "set").fingerprint == runs[0].fingerprint) == (suffix == ".png")
