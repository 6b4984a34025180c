import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ensemble.engines.tensorflow.backend import tf
from ensemble.engines.tensorflow.train_step import apply_affine_transforms
from ensemble.models.specs import Augmentation
from ensemble.training.sampler import BatchSampler, sample_affine_transforms


@given(example_count=st.integers(1, 40), batch_size=st.integers(1, 40), step=st.integers(0, 39))
def test_epoch_is_a_permutation_and_batch_depends_only_on_step(example_count, batch_size, step):
    sampler = BatchSampler(0, 0, example_count, batch_size, bagging=False)
    batches = [sampler.get_batch_indices(index) for index in range(40)]
    indices = np.concatenate(batches)
    epochs = indices[: len(indices) // example_count * example_count].reshape(-1, example_count)
    assert (np.sort(epochs) == np.arange(example_count)).all()
    assert np.array_equal(
        BatchSampler(0, 0, example_count, batch_size, bagging=False).get_batch_indices(step), batches[step]
    )


def test_bootstrap_sample_covers_about_two_thirds_of_examples():
    bags = [set(BatchSampler(0, member, 1000, 5000, bagging=True).get_batch_indices(0)) for member in (0, 1)]
    assert all(600 < len(bag) < 665 for bag in bags) and bags[0] != bags[1]


def collect_dot_positions(limits):
    images = np.zeros((400, 10, 20, 1), np.float32)
    images[:, 5, 4] = 1
    transforms = sample_affine_transforms(limits, np.random.default_rng(0), 400, 10, 20)
    transformed = apply_affine_transforms(tf.constant(images), tf.constant(transforms), limits)
    return {(row, column) for _, row, column, _ in np.argwhere(transformed.numpy() == 1).tolist()}


def test_shifts_are_bounded_integers_and_flips_are_horizontal():
    assert collect_dot_positions(Augmentation(shift=0.1)) == {
        (row, column) for row in (4, 5, 6) for column in range(2, 7)
    }
    assert collect_dot_positions(Augmentation(flip=True)) == {(5, 4), (5, 15)}


def test_integer_shift_path_equals_interpolation():
    rng, limits = np.random.default_rng(0), Augmentation(shift=0.3, flip=True)
    images = tf.constant(rng.integers(0, 256, (50, 9, 12, 3), np.uint8))
    transforms = tf.constant(sample_affine_transforms(limits, rng, 50, 9, 12))
    assert np.array_equal(
        apply_affine_transforms(images, transforms, limits),
        apply_affine_transforms(images, transforms, Augmentation(rotate=1)),
    )
