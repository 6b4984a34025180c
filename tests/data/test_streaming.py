import tracemalloc

import numpy as np
import pytest
from data.source_files import create_noise_images, write_class_directories, write_csv, write_idx
from PIL import Image

from ensemble.data import PreprocessingConfig, load_dataset, load_evaluation_set, stream_images
from ensemble.errors import InputError

PREPROCESSING = PreprocessingConfig(28, 28, 1)


def read_images(inputs, preprocessing=PREPROCESSING, **options):
    batches = list(stream_images(inputs, preprocessing, **options))
    images = np.concatenate([batch.images for batch in batches])[..., 0]
    return images, np.concatenate([batch.adapted for batch in batches])


def test_all_input_formats_yield_the_same_images_in_order(digits, tmp_path):
    x, y = digits
    flat = x.reshape(60, -1)
    np.save(tmp_path / "a.npy", flat / 255)
    np.savez(tmp_path / "a.npz", x_train=x[:1], x_test=x)
    write_class_directories(tmp_path / "files", x, [f"day{index // 5}" for index in range(60)])
    for inputs in (
        x,
        [tmp_path / "a.npy"],
        [tmp_path / "a.npz"],
        [tmp_path / "files"],
        [write_idx(tmp_path / "idx", x, y).parent],
        [write_csv(tmp_path / "bare.csv", flat)],
        [write_csv(tmp_path / "labelled.csv", np.column_stack([y, flat]))],
        [write_csv(tmp_path / "id.csv", [["id", *range(784)], *np.column_stack([range(60), flat])])],
        [write_csv(tmp_path / "names.csv", [["file"], *([f"files/day{i // 5}/{i}.png"] for i in range(60))])],
    ):
        assert np.array_equal(read_images(inputs, batch_size=25)[0], x)


def test_batches_are_bounded_and_have_source_names(digits):
    batches = list(stream_images(digits[0], PREPROCESSING, batch_size=25))
    assert [len(batch.images) for batch in batches] == [25, 25, 10]
    assert batches[1].sources[0] == "images[25]"


def test_array_can_be_a_single_image(digits):
    x = digits[0][0]
    for image in (x, x.ravel(), x[..., None], x[None], np.stack([x] * 3, axis=-1)):
        assert np.array_equal(read_images(image)[0], x[None])
    assert read_images(create_noise_images(1, (50, 90))[0])[0].shape == (1, 28, 28)


def test_large_file_is_streamed_in_bounded_memory(tmp_path):
    np.save(tmp_path / "a.npy", np.full((60_000, 28, 28), 9, np.uint8))
    tracemalloc.start()
    count = sum(len(batch.images) for batch in stream_images([tmp_path / "a.npy"], PREPROCESSING))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 60_000 and peak < (tmp_path / "a.npy").stat().st_size / 2


def test_missing_path_is_reported_before_decoding(tmp_path):
    with pytest.raises(InputError, match=r"missing\.png does not exist"):
        next(stream_images(["mnist", tmp_path / "missing.png"], PREPROCESSING))
    with pytest.raises(InputError, match="contains no images"):
        read_images([tmp_path])


def test_mnist_images_are_not_adapted(mnist):
    images, adapted = read_images(["mnist"], mnist.preprocessing)
    assert not adapted.any() and np.array_equal(images, mnist.test.images[..., 0])


def test_inverted_digit_is_restored_only_for_handwriting(mnist, digits):
    inverted = 255 - digits[0]
    images, adapted = read_images(inverted, mnist.preprocessing)
    assert adapted.all() and np.array_equal(images, digits[0])
    for images, adapted in (read_images(inverted), read_images(inverted, mnist.preprocessing, adapt=False)):
        assert not adapted.any() and np.array_equal(images, 255 - digits[0])


@pytest.mark.parametrize("scene", ["paper", "uneven light", "table", "chalk"])
def test_large_off_center_digit_is_normalized_like_mnist(scene, mnist, digits, tmp_path):
    originals, rng = digits[0][:8], np.random.default_rng(0)
    for index, digit in enumerate(originals):
        ink = np.zeros((300, 400))
        ink[10:210, 190:390] = np.asarray(Image.fromarray(digit).resize((200, 200))) / 255
        illumination = np.linspace(120, 230, 400) if scene == "uneven light" else 230
        photo = illumination * (1 - 0.7 * ink) + rng.normal(0, 3, ink.shape)
        photo = {"table": np.pad(photo, 40, constant_values=60), "chalk": 255 - photo}.get(scene, photo)
        Image.fromarray(photo.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{index}.jpg")
    images, adapted = read_images([tmp_path], mnist.preprocessing)
    assert adapted.all()
    for image, original in zip(images, originals, strict=True):
        assert np.corrcoef(image.ravel(), original.ravel())[0, 1] > 0.75


def test_blank_image_stays_blank(mnist):
    assert not read_images(np.full((200, 300), 240, np.uint8), mnist.preprocessing)[0].any()


def test_digits_labeled_by_position_or_brightness_are_not_handwriting(digits):
    x, _ = digits
    for changed in (np.roll(x, 3, axis=2), x // 2, 255 - x):
        dataset = load_dataset((np.concatenate([x, changed]), np.repeat([0, 1], 60)))
        assert dataset.kind == "unknown" and not dataset.preprocessing.handwriting


def test_evaluation_adapts_scans_like_prediction(mnist, digits, tmp_path):
    x, y = digits
    scans = np.pad(255 - x.repeat(4, axis=1).repeat(4, axis=2), ((0, 0), (40, 0), (0, 60)), constant_values=255)
    directory = write_class_directories(tmp_path / "scans", scans, y)
    expected, adapted = read_images(scans, mnist.preprocessing)
    assert adapted.all()
    stored = mnist.preprocessing, mnist.classes, mnist.split_assignment
    assert np.array_equal(load_evaluation_set((scans, y), *stored).split.images[..., 0], expected)
    from_files = load_evaluation_set(directory, *stored).split
    assert np.array_equal(from_files.images[..., 0], expected[[int(name[2:-4]) for name in from_files.sources]])
    assert load_evaluation_set(directory, *stored, adapt=False).split.images.mean() > 200
    run = load_dataset((mnist.train.images[:200], mnist.train.labels[:200]), (scans, y))
    assert np.array_equal(run.test.images[..., 0], expected)
    with pytest.raises(InputError, match="trained on all 5"):
        load_evaluation_set((255 - mnist.train.images[:5], mnist.train.labels[:5]), *stored)
