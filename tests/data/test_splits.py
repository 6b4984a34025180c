import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble.data import SPLITS, load_dataset, load_evaluation_set, splits
from ensemble.errors import InputError

property_settings = settings(derandomize=True, max_examples=40, deadline=None)
class_sizes = st.lists(st.integers(3, 40), min_size=2, max_size=6)


def create_examples(counts, seed=0):
    return create_noise_images(sum(counts), seed=seed), np.repeat(np.arange(len(counts)), counts)


def get_split_keys(dataset):
    return [set(dataset.get_split(name).keys.tolist()) for name in SPLITS]


@property_settings
@given(class_sizes)
def test_splits_are_nonempty_and_stratified(counts):
    dataset = load_dataset(create_examples(counts))
    assert min(get_split_sizes(dataset)) > 0 and sum(get_split_sizes(dataset)) == sum(counts)
    assert len(dataset.train) > sum(counts) / 2
    assert np.bincount(dataset.train.labels, minlength=len(counts)).min() > 0
    for split in (dataset.validation, dataset.test):
        assert np.abs(np.bincount(split.labels, minlength=len(counts)) - np.divide(counts, 10)).max() <= 1.5


@property_settings
@given(class_sizes, st.integers(0, 99))
def test_duplicates_share_a_split_in_any_order(counts, seed):
    images, labels = create_examples(counts)
    rng = np.random.default_rng(seed)
    rows = np.concatenate([np.arange(len(labels)), rng.integers(len(labels), size=len(labels))])
    dataset = load_dataset((images[rows], labels[rows]))
    assert sum(map(len, get_split_keys(dataset))) == len(labels)
    rng.shuffle(rows)
    assert load_dataset((images[rows], labels[rows])).fingerprint == dataset.fingerprint
    assert load_dataset((images[rows], labels[rows]), split_assignment=dataset.split_assignment).fingerprint == (
        dataset.fingerprint
    )


@property_settings
@given(class_sizes, st.integers(1, 60))
def test_existing_images_keep_their_split_when_data_is_added(counts, added):
    old, new = create_examples(counts), create_examples([added, added, added], seed=1)
    before = load_dataset(old)
    extended = np.concatenate([new[0], old[0]]), np.concatenate([new[1], old[1]])
    after = load_dataset(extended, split_assignment=before.split_assignment)
    assert all(earlier <= later for earlier, later in zip(get_split_keys(before), get_split_keys(after), strict=True))
    assert len(after.test) >= round(len(extended[1]) / 10) - 1


def test_split_groups_are_transitive_over_duplicates_and_groups():
    keys, duplicate_pairs = np.array([1, 2, 2, 3, 4, 5, 6], np.uint64), np.array([[4, 3], [5, 99]], np.uint64)
    group_ids = splits.compute_split_groups(keys, duplicate_pairs, np.array(["a", "a", "b", "b", "", "", ""]))
    assert len(set(group_ids[:5])) == 1 and len(set(group_ids)) == 3


def test_duplicate_of_test_image_is_excluded_from_training():
    images, labels = create_examples([20, 20])
    source = (images, labels), (images[18:22], labels[18:22])
    dataset = load_dataset(source)
    assert get_split_sizes(dataset) == (32, 4, 4) and "skipped" in dataset.notes[0]
    assert load_dataset(source, split_assignment=dataset.split_assignment).fingerprint == dataset.fingerprint
    with pytest.raises(InputError, match="no training images remain"):
        load_dataset((images, labels), (images, labels))


def test_previous_training_image_never_moves_to_the_test_split():
    source = create_examples([20, 20])
    before = load_dataset(source)
    test = (
        np.concatenate([before.train.images[:2, ..., 0], create_noise_images(3, seed=1)]),
        [*before.train.labels[:2], 0, 0, 1],
    )
    after = load_dataset(source, test, split_assignment=before.split_assignment)
    assert get_split_keys(after)[0] == get_split_keys(before)[0]


def test_too_few_distinct_images_are_rejected():
    with pytest.raises(InputError, match="too few distinct images"):
        load_dataset((np.repeat(create_noise_images(2), 9, axis=0), np.repeat([0, 1], 9)))


def test_fingerprint_depends_on_pixels_labels_and_class_names(digits, clean):
    x, y = digits
    brighter, relabeled = x.copy(), y.copy()
    brighter[0, 0, 0], relabeled[0] = 1, 1
    others = {load_dataset(source).fingerprint for source in ((brighter, y), (x, relabeled), (x, y + 1))}
    assert len(others | {clean}) == 4


def test_evaluation_excludes_training_images():
    source = create_examples([20, 20])
    run = load_dataset(source)
    stored = run.preprocessing, run.classes, run.split_assignment
    examples = load_evaluation_set(source, *stored)
    assert (len(examples.split), examples.train_overlap_count, examples.validation_overlap_count) == (8, 32, 4)
    assert np.array_equal(load_evaluation_set(source, *stored, split="validation").split.keys, run.validation.keys)
    with pytest.raises(InputError, match="trained on all 32"):
        load_evaluation_set((run.train.images, run.train.labels), *stored)


def test_evaluation_uses_source_test_split_at_the_run_shape():
    run = load_dataset(create_examples([5, 5, 5]))
    source = create_examples([3, 3], seed=1), (create_noise_images(2, (16, 16, 3)), [2, 2])
    examples = load_evaluation_set(source, run.preprocessing, run.classes, run.split_assignment).split
    assert (examples.images.shape, examples.labels.tolist()) == ((2, 8, 8, 1), [2, 2])


def assign_group_splits(group_ids, labels, seed):
    hashes = np.random.default_rng(seed).integers(2**64, size=len(labels), dtype=np.uint64)
    previous_splits = np.full(len(labels), splits.UNKNOWN)
    return splits.assign_splits(np.zeros(len(labels), int), previous_splits, group_ids, hashes, labels, "data")


@property_settings
@given(st.integers(2, 30), st.integers(5, 30), st.integers(2, 9), st.integers(0, 99))
def test_large_groups_are_held_out_whole_and_stratified(class_count, groups_per_class, size, seed):
    group_ids = np.arange(class_count * groups_per_class).repeat(size)
    assigned = assign_group_splits(group_ids, group_ids // groups_per_class, seed).reshape(class_count, -1, size)
    assert (assigned == assigned[..., :1]).all()
    for split in (splits.VALIDATION, splits.TEST):
        group_counts = (assigned[..., 0] == split).sum(axis=1)
        assert group_counts.min() >= 1 or group_counts.sum() >= splits.MIN_GROUPS_FOR_ABSENT_CLASSES
        assert np.abs(group_counts - groups_per_class / 10).max() <= 1.5
    assert (assigned == splits.TRAIN).mean(axis=(1, 2)).min() > 0.5


def test_groups_are_held_out_regardless_of_their_size():
    sizes = np.tile([1, 1, 1, 1, 1, 3, 3, 3, 8, 8], 20)
    group_ids = np.arange(len(sizes)).repeat(sizes)
    is_test = np.array([assign_group_splits(group_ids, group_ids // 10, seed) == splits.TEST for seed in range(50)])
    for size in (1, 3, 8):
        assert is_test[:, sizes[group_ids] == size].mean() == pytest.approx(0.1, abs=0.02)


def test_groups_that_span_classes_are_held_out_at_the_nominal_size():
    group_ids = np.arange(40).repeat(12)
    assigned = assign_group_splits(group_ids, np.random.default_rng(0).integers(4, size=480), seed=0)
    assert np.bincount(assigned).tolist() == [384, 48, 48]


def test_dominant_group_stays_in_training():
    group_ids = np.arange(200).clip(min=60)
    for seed in range(30):
        assigned = assign_group_splits(group_ids, np.arange(200) // 150, seed)
        assert (assigned[:61] == splits.TRAIN).all() and np.bincount(assigned).tolist() == [160, 20, 20]
