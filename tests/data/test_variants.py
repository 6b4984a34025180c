import numpy as np
import pytest
from data.synthetic_images import create_photos
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from ensemble.data import duplicates
from ensemble.data.dataset import DEFAULT_OPTIONS
from ensemble.data.decoded_images import decode_for_new_run
from ensemble.data.grouping import variants
from ensemble.data.readers.dispatch import read_source

PHOTOS = create_photos(40, side=64)
AUGMENTATIONS = {
    "mirror": ImageOps.mirror,
    "right_angle": lambda image: image.rotate(90),
    "rotate": lambda image: image.rotate(25, Image.Resampling.BILINEAR),
    "crop": lambda image: image.resize(image.size, box=(14, 2, 62, 50)),
    "shift": lambda image: image.rotate(0, translate=(8, -6)),
    "recolor": lambda image: ImageEnhance.Brightness(image.convert("L").convert("RGB")).enhance(0.6),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(0.8)),
    "combined": lambda image: ImageOps.flip(image.rotate(-15, Image.Resampling.BILINEAR)).resize(
        image.size, box=(4, 8, 58, 62)
    ),
}


def augment_images(images, name):
    return np.stack([AUGMENTATIONS[name](Image.fromarray(image)) for image in images])


def find_groups(images, labels=None):
    raw = read_source((images, np.arange(len(images)) % 2 if labels is None else labels), DEFAULT_OPTIONS)
    pairs = variants.find_variant_pairs(decode_for_new_run(raw, DEFAULT_OPTIONS, None, None, None))
    return duplicates.find_connected_components(len(images), pairs).tolist()


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_variant_joins_only_its_original(name):
    assert find_groups(np.concatenate([PHOTOS, augment_images(PHOTOS, name)])) == [*range(40)] * 2


def test_slight_crops_of_smooth_images_join_their_originals():
    cells = np.random.default_rng(0).integers(0, 140, (20, 5, 5, 3), np.uint8)
    images = np.stack([Image.fromarray(pixels).resize((64, 64)) for pixels in cells])
    crops = np.stack([Image.fromarray(pixels).resize((64, 64), box=(4, 4, 60, 60)) for pixels in images])
    assert find_groups(np.concatenate([images, crops])) == [*range(20)] * 2


def test_orientations_of_two_crops_form_one_group():
    crops = [PHOTOS[:8], augment_images(PHOTOS[:8], "crop")]
    images = [np.rot90(crop[:, ::step], turn, (1, 2)) for crop in crops for step in (1, -1) for turn in range(4)]
    assert find_groups(np.concatenate(images)) == [*range(8)] * 16


def test_groups_are_independent_of_row_order():
    images = np.concatenate([PHOTOS, augment_images(PHOTOS[:10], "combined")])
    order = np.random.default_rng(0).permutation(50)
    groups = np.array(find_groups(images[order], order % 2))
    assert (order[groups] % 40).tolist() == (order % 40).tolist()
    assert len(set(groups)) == 40


def test_variants_beyond_the_sample_are_found(monkeypatch):
    for name, value in {"MAX_FULL_SEARCH_SIZE": 16, "BATCH_SIZE": 8, "SAMPLE_BATCH_COUNT": 1}.items():
        monkeypatch.setattr(variants, name, value)
    assert find_groups(np.concatenate([PHOTOS, augment_images(PHOTOS, "rotate")])) == [*range(40)] * 2


def test_drawings_of_one_shape_are_not_grouped():
    rng, images = np.random.default_rng(0), []
    for index in range(80):
        image = Image.new("L", (64, 64), int(rng.integers(80)))
        circle = (*rng.uniform(24, 40, 2), rng.uniform(10, 22))
        ImageDraw.Draw(image).regular_polygon(circle, 3 + index % 2, rng.uniform(0, 360), int(rng.integers(150, 255)))
        images.append(image)
    assert find_groups(np.stack(images)) == [*range(80)]


def test_images_of_one_scene_are_not_grouped():
    assert find_groups((0.8 * PHOTOS[0] + 0.2 * create_photos(40, side=64, seed=1)).astype(np.uint8)) == [*range(40)]


def test_small_grayscale_images_are_not_compared():
    images = create_photos(20, side=28)[..., 0]
    assert find_groups(np.concatenate([images, images[:, ::-1]])) == [*range(40)]


def test_uniform_images_and_a_class_of_one_image_are_not_grouped():
    images = np.concatenate([PHOTOS[:1], np.arange(5, dtype=np.uint8)[:, None, None, None] * np.ones_like(PHOTOS[:1])])
    assert find_groups(images, np.array([0, 1, 1, 1, 1, 1])) == [*range(6)]
