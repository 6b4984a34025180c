import json
from pathlib import Path

import numpy as np
import pytest
from data import image_files
from data.image_files import AFFECTED_FILES, DISC, GREY, RGB, UNAFFECTED_FILES, write_file
from data.source_files import create_noise_images, write_class_directories
from PIL import Image

from ensemble.data import PreprocessingConfig, load_dataset, stream_images
from ensemble.data.preprocessing import batches
from ensemble.data.preprocessing.scale import Scale
from ensemble.errors import InputError

# Hashes of the pixels that the format 2 release gives, without a scale and with a 16-bit scale.
FORMAT_2_KEYS = json.loads(Path(__file__).with_name("format_2_keys.json").read_text())


def read_pixels(source, channels=3, **options):
    (batch,) = stream_images(source, PreprocessingConfig(16, 16, channels, **options))
    return batch.images[0]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_runs_get_the_pixels_of_format_2(version, tmp_path):
    for name, expected in FORMAT_2_KEYS.items():
        source = np.dstack([RGB, GREY // 6])[None] if name == "array" else write_file(tmp_path, name)
        images = [read_pixels(source, scale=scale, decoder_version=version) for scale in (None, Scale(0, 65535))]
        assert batches.compute_image_keys(np.stack(images)).tolist() == expected, name


def test_version_3_changes_only_the_affected_files(tmp_path):
    for name in (UNAFFECTED_FILES | AFFECTED_FILES).keys() - {"bands.tif"}:
        path = write_file(tmp_path, name)
        is_unchanged = np.array_equal(read_pixels(path), read_pixels(path, decoder_version=2))
        assert is_unchanged == (name in UNAFFECTED_FILES), name


@pytest.mark.parametrize("name", ["dark.png", "dark.tif", "dark.pgm"])
def test_dark_16_bit_file_is_black_in_an_8_bit_run(name, tmp_path):
    assert not read_pixels(write_file(tmp_path, name)).any()


def test_dark_16_bit_file_does_not_determine_the_scale_of_an_8_bit_dataset(tmp_path):
    directory = write_class_directories(tmp_path / "set", create_noise_images(40, (16, 16)), np.arange(40) % 2)
    write_file(directory / "0", "dark.png")
    dataset = load_dataset(directory)
    images = np.concatenate([split.images for split in (dataset.train, dataset.validation, dataset.test)])
    assert dataset.preprocessing.scale is None and (images.max(axis=(1, 2, 3)) == 0).sum() == 1


@pytest.mark.parametrize(
    "name",
    [
        *("depth.png", "depth-16-bit.png", "infrared.tif", "label-mask.png", "zero-alpha.png"),
        *("thumbnail.tif", "thumbnail-first.tif", "flagged-pages.tif"),
    ],
)
def test_alpha_data_and_thumbnail_pages_leave_rgb_intact(name, tmp_path):
    assert np.array_equal(read_pixels(write_file(tmp_path, name)), RGB)


@pytest.mark.parametrize("opacity", [128, 230])
def test_semi_transparent_cutout_hides_its_background(opacity):
    pixels = read_pixels(np.dstack([RGB, np.where(DISC > 0, opacity, 0).astype(np.uint8)])[None])
    assert np.ptp(pixels[DISC == 0]) == 0


def test_fourth_channel_of_an_array_follows_the_same_rule(tmp_path):
    assert np.array_equal(read_pixels(np.dstack([RGB, GREY // 6])[None]), RGB)
    assert np.array_equal(read_pixels(np.dstack([RGB, DISC])[None]), read_pixels(write_file(tmp_path, "cut-out.png")))


@pytest.mark.parametrize("pages", [(GREY, GREY.T), (GREY, GREY[:8]), (RGB, RGB[::2, ::2], GREY)])
def test_tiff_with_several_data_pages_is_rejected(pages, tmp_path):
    for index in range(6):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        image_files.save_pages(tmp_path / "ab"[index % 2] / f"{index}.tif", *pages)
    with pytest.raises(InputError, match="TIFF with 2 pages"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize(
    ("profile", "primaries", "to_linear"),
    [
        (image_files.ADOBE_PROFILE, image_files.ADOBE_PRIMARIES, lambda values: values**2.2),
        (image_files.P3_PROFILE, image_files.P3_PRIMARIES, image_files.decode_srgb),
    ],
    ids=["Adobe RGB", "Display P3"],
)
def test_rgb_profile_is_converted_to_srgb(profile, primaries, to_linear, suffix, tmp_path):
    image_files.save_image(path := tmp_path / f"a{suffix}", RGB, icc_profile=profile)
    with Image.open(path) as image:
        linear = to_linear(np.asarray(image) / 255) @ primaries @ np.linalg.inv(image_files.SRGB_PRIMARIES)
        assert np.array_equal(read_pixels(image), read_pixels(path))
    assert np.abs(read_pixels(path) - image_files.encode_srgb(linear)).max() <= 2


def test_gray_and_cmyk_profiles_are_converted_to_srgb(tmp_path):
    pixels = read_pixels(write_file(tmp_path, "grey-profile-16-bit.png"), channels=1)[..., 0]
    assert np.abs(pixels - image_files.encode_srgb((GREY / 255) ** 1.8)).max() <= 1
    luminance = ((100 - GREY / 2.55 + 16) / 116) ** 3
    error = read_pixels(write_file(tmp_path, "cmyk.tif")) - image_files.encode_srgb(luminance)[..., None]
    assert np.abs(error[GREY < 220]).max() <= 3
