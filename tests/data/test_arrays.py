import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes

from ensemble.data import DataOptions, cache, load_dataset
from ensemble.errors import InputError

FORMS = {
    "0..1": lambda x, y: (x / 255, y),
    "0..1 in half precision": lambda x, y: ((x / 255).astype(np.float16), y),
    "0..255 as floats": lambda x, y: (x.astype(np.float32), y.astype(float)),
    "16 bits": lambda x, y: (x.astype(np.uint16) * 257, y),
    "flat": lambda x, y: (x.reshape(-1, 784), y[:, None]),
    "channels first": lambda x, y: (x[:, None], y),
    "channels last": lambda x, y: (x[..., None].astype(np.int64), y),
    "column order": lambda x, y: (np.asfortranarray(x), y),
    "one-hot": lambda x, y: (x, np.eye(10)[y]),
    "text labels": lambda x, y: (x, y.astype(str)),
    "reversed": lambda x, y: (x[::-1], y[::-1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_array_format_gives_the_same_fingerprint(form, digits, clean, tmp_path):
    images, labels = FORMS[form](*digits)
    np.savez_compressed(tmp_path / "a.npz", x_train=images, y_train=labels)
    assert load_dataset((images, labels)).fingerprint == clean
    assert load_dataset(tmp_path / "a.npz").fingerprint == clean


def test_color_is_read_from_planar_and_interleaved_layouts(digits):
    x, y = digits
    color = np.stack([x, 255 - x, x // 2], axis=-1)
    planes = color.transpose(0, 3, 1, 2)
    expected = load_dataset((color, y)).fingerprint
    for images in (planes, planes.reshape(60, -1), color.reshape(60, -1)):
        assert load_dataset((images, y)).fingerprint == expected


def test_flat_non_square_images_require_image_size():
    images, labels = create_noise_images(10, (4, 5)), np.arange(10) % 2
    with pytest.raises(InputError, match="image_size"):
        load_dataset((images.reshape(10, 20), labels))
    reshaped = load_dataset((images.reshape(10, 20), labels), options=DataOptions(image_size=(4, 5)))
    assert reshaped.fingerprint == load_dataset((images, labels)).fingerprint


def test_non_contiguous_labels_keep_names_and_match_test_set_by_name():
    dataset = load_dataset(((create_noise_images(30), [3, 7, 10] * 10), (create_noise_images(2, seed=1), [10, 7])))
    assert dataset.classes == ("3", "7", "10")
    assert dataset.test.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda x, y: (np.where(x > 250, np.nan, x), y), "NaN"),
        (lambda x, y: (x, y[:-1]), "60 images but 59 labels"),
        (lambda x, y: (x, y + 0.5), "not an integer"),
        (lambda x, y: (x, np.ones((60, 3))), "not one-hot"),
        (lambda x, y: (x, y * 0), "only the class '0'"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: ([x[0], x[1, :5]], y[:2]), "differ in size"),
    ],
)
def test_invalid_arrays_are_rejected_with_the_cause(corrupt, cause, digits):
    with pytest.raises(InputError, match=cause):
        load_dataset(corrupt(*digits))


def test_npz_splits_are_preserved(tmp_path):
    x, y = create_noise_images(20), np.arange(20) % 2
    arrays = {"x_train": x[:12], "y_train": y[:12], "X_val": x[12:15], "Y_val": y[12:15]}
    np.savez(tmp_path / "a.npz", **arrays, test_images=x[15:], test_labels=y[15:])
    dataset = load_dataset(tmp_path / "a.npz")
    assert get_split_sizes(dataset) == (12, 3, 5)
    assert np.array_equal(dataset.test.images[..., 0], x[15:])


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=create_noise_images(2), y=np.array([{}, {}], object))
    with pytest.raises(InputError, match=r"a\.npz:y contains Python objects"):
        load_dataset(tmp_path / "a.npz")


def test_truncated_npz_and_unknown_array_names_are_reported(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, create_noise_images(9), np.arange(9))
    with pytest.raises(InputError, match=r"'arr_0', 'arr_1'\. Expected x_train"):
        load_dataset(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"a\.npz is truncated"):
        load_dataset(path)


def test_large_dataset_stays_on_disk_with_identical_content(digits, monkeypatch):
    source = digits, (255 - digits[0][:10], digits[1][:10])
    small = load_dataset(source)
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 1000)
    large = load_dataset(source)
    assert not isinstance(large.train.images, np.ndarray)
    assert large.fingerprint == small.fingerprint
    assert large.train.images.shape == small.train.images.shape
    for index in (np.array([5, 0, 5]), slice(2, 7), slice(0, 0), 3):
        assert np.array_equal(large.test.images[index], small.test.images[index])
