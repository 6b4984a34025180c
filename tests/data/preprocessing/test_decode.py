import numpy as np
import pillow_heif
import pytest
from data.source_files import create_noise_images
from PIL import Image, ImageOps

from ensemble.data import PreprocessingConfig, image_sources, stream_images


def read_pixels(path, channels=1):
    (batch,) = stream_images([path], PreprocessingConfig(28, 28, channels))
    return batch.images[0].squeeze()


def create_drawing(intensity, alpha):
    return Image.fromarray(np.stack([np.full_like(alpha, intensity)] * 3 + [alpha], axis=-1))


def create_palette_image(gray):
    """Use an explicit palette, because quantize() may merge levels. It is reversed, so ignoring it fails."""
    image = Image.fromarray(255 - gray)
    image.putpalette(np.arange(255, -1, -1, dtype=np.uint8).repeat(3).tobytes())
    return image


CONVERTERS = {
    "color.png": lambda x: Image.fromarray(x).convert("RGB"),
    "palette.png": create_palette_image,
    "palette.gif": Image.fromarray,
    "cmyk.tif": lambda x: Image.fromarray(x).convert("CMYK"),
    "opaque.png": lambda x: Image.fromarray(x).convert("LA"),
    "16-bit.png": lambda x: Image.fromarray(x.astype(np.uint16) * 257),
    "16-bit.tif": lambda x: Image.fromarray(x.astype(np.uint16) << 8),
    "float.tif": lambda x: Image.fromarray((x / 255).astype(np.float32)),
    "white on transparent.png": lambda x: create_drawing(255, x),
    "black on transparent.png": lambda x: create_drawing(0, 255 - x),
}


@pytest.fixture(params=["preloaded", "by path"])
def preload_mode(request, monkeypatch):
    monkeypatch.setattr(image_sources, "MAX_PRELOAD_BYTES", 1 << 19 if request.param == "preloaded" else 0)


@pytest.mark.parametrize("name", CONVERTERS)
def test_all_image_modes_yield_the_same_pixels(name, digits, tmp_path):
    CONVERTERS[name](digits[0][0]).save(tmp_path / name)
    assert np.array_equal(read_pixels(tmp_path / name), digits[0][0])


def test_one_bit_images_map_to_0_and_255(digits, tmp_path):
    Image.fromarray(digits[0][0] > 127).save(tmp_path / "a.png")
    assert np.array_equal(read_pixels(tmp_path / "a.png"), (digits[0][0] > 127) * 255)


@pytest.mark.parametrize(("file_format", "tolerance"), [("PNG", 0), ("TIFF", 0), ("JPEG", 3)])
def test_orientation_is_applied_regardless_of_file_suffix(file_format, tolerance, preload_mode, digits, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(digits[0][0])).save(tmp_path / "a.png", file_format, exif=exif, quality=100)
    assert np.abs(read_pixels(tmp_path / "a.png").astype(int) - digits[0][0]).max() <= tolerance


def test_resizing_matches_the_described_steps(tmp_path):
    image = Image.fromarray(create_noise_images(1, (90, 70, 3))[0])
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_pixels(tmp_path / "a.png", 3), image.resize((28, 28), Image.Resampling.BILINEAR))
    assert any("BILINEAR" in step for step in PreprocessingConfig(28, 28, 3).describe_steps())


def test_heic_orientation_is_applied(preload_mode, digits, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = Image.fromarray(np.rot90(digits[0][0])).convert("RGB")
    pillow_heif.encode("RGB", (28, 28), rotated.tobytes(), tmp_path / "a.HEIC", quality=-1, exif=exif.tobytes())
    assert np.abs(read_pixels(tmp_path).astype(int) - digits[0][0]).max() <= 2


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_exif_is_ignored(file_format, tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 3, 0x010F: "maker", 0x011A: 72.0, 0x8769: {0x829A: 0.5}})
    image, rng = Image.fromarray(create_noise_images(1, (28, 28))[0]), np.random.default_rng(0)
    for index in range(150):
        corrupt = np.frombuffer(exif.tobytes(), np.uint8).copy()
        corrupt[rng.integers(6, len(corrupt), 3)] = rng.choice([0, 1, 2, 3, 5, 7, 11, 255], 3)
        image.save(tmp_path / f"{index}.jpg", file_format, exif=corrupt.tobytes())
    (batch,) = stream_images([tmp_path], PreprocessingConfig(28, 28, 1), keep_going=True)
    assert batch.errors == [None] * 150
    assert len(np.unique(np.sort(batch.images.reshape(150, -1)), axis=0)) == 1  # the same pixels, possibly rotated


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
@pytest.mark.parametrize("shape", [(28, 28), (28, 28, 3), (37, 51, 3)])
def test_small_jpeg_is_decoded_unchanged(options, shape, tmp_path):
    Image.fromarray(create_noise_images(1, shape)[0]).save(tmp_path / "a.jpg", **options)
    (batch,) = stream_images([tmp_path], PreprocessingConfig(*shape[:2], 3 if len(shape) == 3 else 1))
    with Image.open(tmp_path / "a.jpg") as image:
        assert np.array_equal(batch.images.squeeze(), image)


@pytest.mark.parametrize(("format_1", "min_side"), [(False, 128), (True, 224)])
def test_large_jpeg_is_decoded_at_the_described_scale(format_1, min_side, tmp_path):
    Image.fromarray(create_noise_images(1, (531, 601, 3))[0]).save(tmp_path / "a.jpg")
    preprocessing = PreprocessingConfig(28, 28, 3, decoder_version=1 if format_1 else 2)
    with Image.open(tmp_path / "a.jpg") as image:
        _, box = image.draft(None, (min_side, min_side))
        expected = image.resize((28, 28), Image.Resampling.BILINEAR, None if format_1 else box)
    assert np.array_equal(next(stream_images([tmp_path], preprocessing)).images[0], expected)
    assert f"({min_side}, {min_side})" in preprocessing.describe_steps()[0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_scale_decoding_preserves_alignment(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    squares = Image.fromarray(create_noise_images(1, (9, 9))[0]).resize((1025, 1091), Image.Resampling.NEAREST)
    squares.save(tmp_path / "a.jpg", exif=exif, quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = ImageOps.exif_transpose(image).resize((28, 28), Image.Resampling.BILINEAR)
    assert np.abs(read_pixels(tmp_path).astype(int) - expected).max() <= 6
