import hashlib

import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_class_directories
from data.synthetic_images import create_photos, reencode_images
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph

from ensemble.data import (
    SPLITS,
    DataOptions,
    duplicates,
    load_dataset,
    load_evaluation_set,
    load_unsplit_dataset,
    reload_dataset,
)
from ensemble.errors import InputError

IMAGES, LABELS = create_photos(60), np.arange(60) % 3


def load_for_evaluation(source, run):
    return load_evaluation_set(source, run.preprocessing, run.classes, run.split_assignment)


@pytest.fixture(scope="module")
def run():
    return load_dataset((IMAGES, LABELS))


@pytest.mark.parametrize(("size_ratio", "quality"), [(1, 60), (0.8, 90), (0.5, 60)])
def test_evaluation_excludes_near_duplicates_of_training_images(run, size_ratio, quality):
    examples = load_for_evaluation((reencode_images(IMAGES, size_ratio, quality), LABELS), run)
    assert (len(examples.split), examples.train_overlap_count, examples.validation_overlap_count) == (12, 48, 6)
    with pytest.raises(InputError, match="trained on all 48"):
        load_for_evaluation((reencode_images(run.train.images, size_ratio, quality), run.train.labels), run)


@pytest.mark.parametrize("size", [24, 64])
def test_near_duplicates_of_large_jpegs_match_across_decoding_scales(size, tmp_path):
    binary = (IMAGES[:12, :, :, :1] > 127).astype(np.uint8).repeat(11, axis=1).repeat(11, axis=2)[..., 0] * 255
    originals = binary[:, :1025, :1025]
    directory = write_class_directories(tmp_path / "set", originals, LABELS[:12], ".jpg")
    run = load_dataset(directory, options=DataOptions(image_size=size))
    reencoded = write_class_directories(tmp_path / "again", reencode_images(originals, 0.5), LABELS[:12], ".jpg")
    assert load_for_evaluation(reencoded, run).train_overlap_count == len(run.train)


def test_distinct_images_are_not_near_duplicates(run):
    marked = IMAGES.copy()
    marked[:, 40:48, 40:48] //= 2
    tinted = (IMAGES + np.array([20, -10, 0])).clip(0, 255).astype(np.uint8)  # the same luminance
    for images in (create_photos(60, seed=1), tinted, IMAGES // 4 * 3, np.roll(IMAGES, 6, axis=2), marked):
        assert load_for_evaluation((images, LABELS), run).train_overlap_count == 0


def test_low_contrast_textures_with_equal_illumination_do_not_match():
    illumination = create_noise_images(60, (4, 4, 1)).repeat(24, axis=1).repeat(24, axis=2) // 2
    first, second = (
        illumination + create_noise_images(60, (16, 16, 1), seed).repeat(6, axis=1).repeat(6, axis=2) // 48
        for seed in (1, 2)
    )
    assert load_for_evaluation((second, LABELS), load_dataset((first, LABELS))).train_overlap_count == 0


def test_upscaled_near_duplicate_matches():
    small = create_photos(60, side=32)
    blurred = reencode_images(reencode_images(small, 0.5, 90), 2, 90)
    assert load_for_evaluation((blurred, LABELS), load_dataset((small, LABELS))).train_overlap_count == 48


def test_near_duplicates_share_a_split_in_any_order(tmp_path):
    write_class_directories(tmp_path / "set", IMAGES, LABELS)
    write_class_directories(tmp_path / "set", reencode_images(IMAGES, 0.6), LABELS, ".jpg")
    dataset = load_dataset(tmp_path / "set")
    stems = [{source.split(".")[0] for source in dataset.get_split(name).sources} for name in SPLITS]
    assert list(map(len, stems)) == [48, 6, 6]
    assert np.bincount(dataset.train.group_ids).tolist() == [2] * 48
    assert any("Duplicates or near-duplicates" in note and "60" in note for note in dataset.notes)
    reloaded = reload_dataset(tmp_path / "set", None, DataOptions(), dataset.split_assignment)
    assert reloaded.fingerprint == dataset.fingerprint and np.array_equal(
        reloaded.train.group_ids, dataset.train.group_ids
    )

    combined, labels = np.concatenate([IMAGES, reencode_images(IMAGES, 1)]), np.tile(LABELS, 2)
    assert load_dataset((combined, labels)).fingerprint == load_dataset((combined[::-1], labels[::-1])).fingerprint


def test_source_test_split_is_complete_and_its_near_duplicates_are_skipped():
    source = (IMAGES, LABELS), (reencode_images(IMAGES[:20]), LABELS[:20])
    dataset = load_dataset(source)
    assert get_split_sizes(dataset) == (36, 4, 20)
    assert reload_dataset(source, None, DataOptions(), dataset.split_assignment).fingerprint == dataset.fingerprint
    unsplit = load_unsplit_dataset(source)
    assert get_split_sizes(unsplit.dataset) == (80, 0, 0) and unsplit.source_splits.tolist() == [0] * 60 + [2] * 20
    assert [rows.tolist() for rows in unsplit.duplicate_groups] == [[index, 60 + index] for index in range(20)]


def test_near_duplicates_inherit_the_previous_split(run, tmp_path):
    smaller = write_class_directories(tmp_path / "set", reencode_images(IMAGES), LABELS)
    later = load_dataset(smaller, options=DataOptions(image_size=(64, 64)), split_assignment=run.split_assignment)
    for name in SPLITS:
        indices = [
            {source.strip("]png.").split(separator)[1] for source in dataset.get_split(name).sources}
            for dataset, separator in ((run, "["), (later, "/"))
        ]
        assert indices[0] == indices[1]


def test_small_grayscale_images_are_compared_exactly(digits):
    x, y = digits
    run = load_dataset(digits)
    assert not len(run.split_assignment.hashes)
    assert load_for_evaluation((reencode_images(x, 1, 95), y), run).train_overlap_count == 0
    large = load_dataset((x.repeat(3, axis=1).repeat(3, axis=2), y), options=DataOptions(image_size=(28, 28)))
    assert load_for_evaluation(
        (reencode_images(x.repeat(3, axis=1).repeat(3, axis=2)), y), large
    ).train_overlap_count == len(large.train)


@pytest.mark.parametrize("images_per_class", [10, 80])
def test_cluster_of_similar_images_is_not_one_duplicate_group(images_per_class):
    labels = np.arange(3 * images_per_class) % 3
    frames = (IMAGES[labels] * 0.9 + create_noise_images(3 * images_per_class, (96, 96, 1)) / 12).astype(np.uint8)
    dataset = load_dataset((frames, labels))
    assert len(set(dataset.train.group_ids)) == len(dataset.train) == 3 * images_per_class * 0.8
    assert any("similar to many others" in note for note in dataset.notes)
    new_frames = (IMAGES[labels] * 0.9 + create_noise_images(3 * images_per_class, (96, 96, 1), seed=1) / 12).astype(
        np.uint8
    )
    assert load_for_evaluation((new_frames, labels), dataset).train_overlap_count == 0
    assert load_for_evaluation((reencode_images(frames, 1, 98), labels), dataset).train_overlap_count > 0.9 * len(
        dataset.train
    )


def create_thumbnails(images):
    return duplicates.compute_thumbnails(images, np.arange(len(images)), np.full(len(images), images.shape[1]))


def test_hashes_are_bit_identical_on_every_machine():
    rng = np.random.RandomState(0)
    images = (rng.randint(0, 256, (40, 16, 16, 3)) // np.arange(1, 41)[:, None, None, None]).astype(np.uint8)
    thumbnails = create_thumbnails(images)
    thumbnails["side"][::2] = 200
    thumbnails["grey"][1:20:2] = thumbnails["grey"][1]  # makes these images `common`
    digest = hashlib.sha256(duplicates.compute_perceptual_hashes(thumbnails).tobytes()).hexdigest()
    assert digest[:16] == "6a62d3632c6d315f", "Stored runs depend on this hash function"


@pytest.mark.parametrize(("side", "contrast_divisor"), [(32, 1), (96, 1), (96, 8)])
def test_linear_decoder_cannot_reconstruct_thumbnails_from_hashes(side, contrast_divisor):
    thumbnails = create_thumbnails(create_photos(700, side) // contrast_divisor)
    residues = duplicates.compute_perceptual_hashes(thumbnails)["residues"].reshape(700, -1)
    features = np.exp(2j * np.pi * residues / duplicates.RESIDUE_LEVELS).view(float)
    targets = (thumbnails["grey"] - thumbnails["grey"].mean(axis=0)).reshape(700, -1)
    decoded = features[600:] @ np.linalg.lstsq(features[:600], targets[:600])[0]
    assert np.corrcoef(decoded.ravel(), targets[600:].ravel())[0, 1] < 0.1


def test_match_hashes_returns_rows_across_periods_and_batches(monkeypatch):
    monkeypatch.setattr(duplicates, "CHUNK_SIZE", 16)
    images = IMAGES // (1 + LABELS).astype(np.uint8)[:, None, None, None]
    hashes = duplicates.compute_perceptual_hashes(create_thumbnails(images[:40]))
    assert len(set(hashes["periods"][:, 0])) >= 3
    thumbnails = create_thumbnails(reencode_images(images[::-1], quality=80))
    assert sorted(duplicates.match_hashes(thumbnails, hashes).tolist()) == [[row, 59 - row] for row in range(20, 60)]
    assert duplicates.match_hashes(thumbnails[:0], hashes).shape == (0, 2)
    assert duplicates.match_hashes(thumbnails, duplicates.compute_perceptual_hashes(thumbnails[:0])).shape == (0, 2)


def test_similar_images_of_equal_size_have_a_lower_tolerance():
    scene = create_photos(1, side=40) * 0.8
    stored, new = (
        create_thumbnails(
            (scene + create_noise_images(30, (20, 20, 1), seed).repeat(2, axis=1).repeat(2, axis=2) / 12).astype(
                np.uint8
            )
        )
        for seed in (1, 2)
    )
    hashes = duplicates.compute_perceptual_hashes(stored)
    assert len(duplicates.match_hashes(new, hashes)) == 0
    new["side"] = 39
    assert len(duplicates.match_hashes(new, hashes)) > 0


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_connected_components_match_scipy(pairs):
    pairs = np.array(pairs, int).reshape(-1, 2)
    expected = csgraph.connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(30, 30)), directed=False)[
        1
    ]
    actual = duplicates.find_connected_components(30, pairs)
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("turn_count", range(4))
def test_match_hashes_finds_mirrored_and_rotated_images(step, turn_count):
    hashes = duplicates.compute_perceptual_hashes(create_thumbnails(IMAGES[:10]))
    thumbnails = create_thumbnails(np.rot90(IMAGES[:20, ::step], turn_count, (1, 2)))
    assert duplicates.match_hashes(thumbnails, hashes).tolist() == [[row, row] for row in range(10)]
