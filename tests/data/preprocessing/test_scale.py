import struct
import zlib

import numpy as np
import pytest
from data.image_files import save_16_bit_png
from data.source_files import create_noise_images, write_class_directories
from PIL import Image

from ensemble.data import (
    DataOptions,
    PreprocessingConfig,
    load_dataset,
    load_evaluation_set,
    reload_dataset,
    stream_images,
)
from ensemble.data.preprocessing.scale import Scale
from ensemble.errors import InputError


def preprocess(inputs, preprocessing):
    return np.concatenate([batch.images for batch in stream_images(inputs, preprocessing, adapt=False)])


def write_16_bit_tiff(path, values, compressed):
    height, width, _ = values.shape
    data = zlib.compress(values.astype("<u2").tobytes()) if compressed else values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", 8) + entries + bytes(4))


WRITERS_16_BIT_COLOR = {
    "rgb.png": save_16_bit_png,
    "rgba.png": lambda path, x: save_16_bit_png(path, np.dstack([x, np.full(x.shape[:2], 65535)])),
    "plain.tif": lambda path, x: write_16_bit_tiff(path, x, False),
    "packed.tif": lambda path, x: write_16_bit_tiff(path, x, True),
    "rgb.ppm": lambda path, x: path.write_bytes(b"P6 8 8 65535\n" + x.astype(">u2").tobytes()),
}
RANGES = {
    "10 bits": (lambda x: x.astype(np.uint16) * 4, Scale(0, 1023)),
    "12 bits": (lambda x: x.astype(np.int32) * 16 + 7, Scale(0, 4095)),
    "14 bits as floats": (lambda x: x * 64.0, Scale(0, 16383)),
    "-1..1": (lambda x: x / 127.5 - 1, Scale(-1, 1)),
}


@pytest.mark.parametrize("name", RANGES)
def test_stored_array_scale_applies_to_a_single_dark_image(name, digits, clean, tmp_path):
    (x, y), (convert, scale) = digits, RANGES[name]
    dataset = load_dataset((convert(x), y))
    assert (dataset.fingerprint, dataset.preprocessing.scale) == (clean, scale)
    assert np.array_equal(preprocess(convert(x[:1] // 40), dataset.preprocessing)[..., 0], x[:1] // 40)
    Image.fromarray(x[0]).save(tmp_path / "a.png")
    for ordinary in (x[:1], [tmp_path / "a.png"], x[:1] / (1 if scale.white == 1 else 255)):
        assert np.array_equal(preprocess(ordinary, dataset.preprocessing)[..., 0], x[:1])


def test_run_on_standardized_arrays_rejects_ordinary_pixels(digits, tmp_path):
    x, y = digits
    standardized = (x - 33.3) / 78.6
    preprocessing = load_dataset((standardized, y)).preprocessing
    assert np.array_equal(preprocess(standardized[:3], preprocessing)[..., 0], x[:3])
    assert np.array_equal(preprocess((x[:1] // 9 - 33.3) / 78.6, preprocessing)[..., 0], x[:1] // 9)
    assert any("-0.423664..2.82061" in step for step in preprocessing.describe_steps())
    for ordinary in (x, [write_class_directories(tmp_path / "files", x, y)]):
        with pytest.raises(InputError, match="standardized"):
            preprocess(ordinary, preprocessing)
    with pytest.raises(InputError, match="range from 0 to 255"):
        preprocess(x.astype(float), preprocessing)


@pytest.mark.parametrize("trained", ["standardized", "-1..1"])
def test_array_with_a_different_scale_is_rejected(trained, digits):
    x, y = digits
    scaled = {"standardized": (x - 33.3) / 78.6, "-1..1": x / 127.5 - 1}
    preprocessing = load_dataset((scaled.pop(trained), y)).preprocessing
    for other in (x / 255, x / 300 + 0.1, x[:1] / 255, *scaled.values()):
        with pytest.raises(InputError, match="Apply the same scaling"):
            preprocess(other, preprocessing)
    assert preprocess(x[:1] / 300 + 0.1, preprocessing).min() > 0  # a single low-contrast image


def test_per_pixel_standardization_preserves_gray_levels(mnist):
    x = mnist.test.images[:3000].astype(np.float32)
    dataset = load_dataset(((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6), mnist.test.labels[:3000]))
    assert dataset.preprocessing.scale.white < 9 and len(dataset.skipped) < 30


@pytest.mark.parametrize("convert", [lambda x: x / 255, lambda x: x.astype(int), lambda x: x / 127.5 - 1])
def test_outlier_row_does_not_determine_the_scale(convert, digits, clean):
    x, y = convert(digits[0]), digits[1]
    with_total = np.concatenate([x, x.sum(axis=0)[None]])
    dataset = load_dataset((with_total, [*y, 0]))
    assert dataset.fingerprint == clean and [example.source for example in dataset.skipped] == ["images[60]"]
    (batch,) = stream_images(with_total, dataset.preprocessing, keep_going=True)
    assert np.array_equal(batch.images[:60, ..., 0], digits[0]) and "the dataset's scale" in batch.errors[60]


def test_one_scale_applies_to_all_16_bit_files(tmp_path):
    maxima = np.repeat([200, 1500, 4095], 5)
    values = (create_noise_images(15) / 255 * maxima[:, None, None]).astype(np.uint16)
    values[0, 0, 0] = 65535  # a hot pixel
    directory = write_class_directories(tmp_path / "set", values, maxima, ".tif")
    dataset = load_dataset(directory)
    assert dataset.preprocessing.scale == Scale(0, 4095) and not dataset.skipped
    expected = (values // 16).clip(max=255)[..., None]
    assert np.array_equal(
        dataset.train.images, expected[[int(name[-6:-4].strip("/")) for name in dataset.train.sources]]
    )
    assert np.array_equal(preprocess([directory / "200/1.tif"], dataset.preprocessing), expected[1:2])
    assert np.array_equal(dataset.train.load_display_image(0), dataset.train.images[0, ..., 0])
    assert reload_dataset(directory, None, DataOptions(), dataset.split_assignment).fingerprint == dataset.fingerprint
    assert load_evaluation_set(
        directory, dataset.preprocessing, dataset.classes, dataset.split_assignment
    ).train_overlap_count == len(dataset.train)
    Image.fromarray(create_noise_images(1)[0].astype(np.uint16) * 257).save(tmp_path / "out_of_range.png")
    with pytest.raises(InputError, match=r"out_of_range\.png.*scale is 0\.\.4095"):
        preprocess([tmp_path / "out_of_range.png"], dataset.preprocessing)


@pytest.mark.parametrize("name", WRITERS_16_BIT_COLOR)
def test_16_bit_color_with_low_values_is_not_black(name, tmp_path):
    images = create_noise_images(12, (8, 8, 3))
    for index, image in enumerate(images):
        (tmp_path / f"set/{index % 2}").mkdir(parents=True, exist_ok=True)
        WRITERS_16_BIT_COLOR[name](tmp_path / f"set/{index % 2}/{index}{name}", image.astype(np.uint16) * 4 + 1)
    assert load_dataset(tmp_path / "set").fingerprint == load_dataset((images, np.arange(12) % 2)).fingerprint


def test_16_bit_gray_with_alpha_keeps_its_lower_byte(tmp_path):
    gray = create_noise_images(1)[0]
    save_16_bit_png(tmp_path / "a.png", np.dstack([gray.astype(int) * 4, np.full((8, 8), 65535)]))
    assert np.array_equal(preprocess([tmp_path], PreprocessingConfig(8, 8, 1, scale=Scale(0, 1023)))[0, ..., 0], gray)


def test_8_bit_run_infers_the_scale_of_16_bit_inputs(digits, tmp_path):
    x, preprocessing = digits[0], PreprocessingConfig(28, 28, 1)
    assert np.array_equal(preprocess(x.astype(np.uint16) << 8, preprocessing)[..., 0], x)
    Image.fromarray(x[0].astype(np.uint16) * 16).save(tmp_path / "scan.png")
    for inputs, cause in (
        ([tmp_path], r"scan\.png.*12-bit"),
        (x.astype(np.uint16) * 16, "12-bit"),
        (x / 127.5 - 1, "from -1 to 1"),
    ):
        with pytest.raises(InputError, match=cause):
            preprocess(inputs, preprocessing)


def test_later_run_keeps_the_previous_scale():
    labels = np.arange(20) % 2
    first = load_dataset((create_noise_images(20).astype(np.uint16) * 16, labels))
    darker = load_dataset(
        (create_noise_images(20, seed=1).astype(np.uint16) * 2, labels), split_assignment=first.split_assignment
    )
    assert darker.preprocessing.scale == Scale(0, 4095)


@pytest.mark.parametrize("bright_count", [5, 55])
def test_array_with_two_scales_is_rejected(bright_count, digits):
    x, y = digits
    with pytest.raises(
        InputError, match=f"mixes two scales: {60 - bright_count} images are in 0..1, such as image {bright_count}"
    ):
        load_dataset((np.concatenate([x[:bright_count], x[bright_count:] / 255]), y))


def test_narrow_range_with_large_offset_preserves_gray_levels(digits, clean):
    assert load_dataset((1e6 + digits[0] / 255, digits[1])).fingerprint == clean
