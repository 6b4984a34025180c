"""Sample batches and augmentations from the seed and the step alone, so that no iterator state is saved."""

from enum import IntEnum

import numpy as np

from ensemble.models.specs import Augmentation


class RandomStream(IntEnum):
    """Independent random streams. Stored runs depend on these values."""

    WEIGHTS = 0
    ORDER = 1
    AUGMENTATION = 2
    BAG = 3


def create_rng(seed: int, member: int, stream: RandomStream, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(member, stream, index)))


def sample_bootstrap_indices(seed: int, member: int, example_count: int) -> np.ndarray:
    return create_rng(seed, member, RandomStream.BAG).integers(example_count, size=example_count)


class BatchSampler:
    """Concatenates shuffled epochs. A batch may span two epochs, so no example is dropped."""

    def __init__(
        self, seed: int, member: int, size: int, batch_size: int, bagging: bool, subset: np.ndarray | None = None
    ) -> None:
        """Sample from `size` examples, or only from the indices in `subset`."""
        self.seed, self.member, self.batch_size = seed, member, batch_size
        if subset is None:
            subset = sample_bootstrap_indices(seed, member, size) if bagging else np.arange(size)
        self.example_indices = subset
        self.epoch, self.permutation = -1, self.example_indices

    def get_batch_indices(self, step: int) -> np.ndarray:
        """Return the batch for the update from `step` to `step + 1`."""
        position, end, chunks = step * self.batch_size, (step + 1) * self.batch_size, []
        while position < end:
            epoch, offset = divmod(position, len(self.example_indices))
            if epoch != self.epoch:
                rng = create_rng(self.seed, self.member, RandomStream.ORDER, epoch)
                self.epoch, self.permutation = epoch, rng.permutation(self.example_indices)
            chunks.append(self.permutation[offset : offset + end - position])
            position += len(chunks[-1])
        return np.concatenate(chunks)


def sample_affine_transforms(
    limits: Augmentation, rng: np.random.Generator, count: int, height: int, width: int
) -> np.ndarray:
    """Return, per image, the 8 projective coefficients that map an output pixel to its input coordinates."""
    shift_x, shift_y, rotation, zoom, flip = rng.uniform(-1, 1, (5, count))
    angle, scale = np.radians(rotation * limits.rotate), 1 + zoom * limits.zoom
    cos, sin = scale * np.cos(angle), scale * np.sin(angle)
    mirror = np.where(flip < 0, -1, 1) if limits.flip else 1
    x, y = (width - 1) / 2, (height - 1) / 2
    transforms = np.zeros((count, 8), np.float32)
    transforms[:, 0], transforms[:, 1], transforms[:, 3], transforms[:, 4] = cos * mirror, -sin, sin * mirror, cos
    transforms[:, 2] = x - cos * mirror * x + sin * y + np.rint(shift_x * (round(limits.shift * width) + 0.499))
    transforms[:, 5] = y - sin * mirror * x - cos * y + np.rint(shift_y * (round(limits.shift * height) + 0.499))
    return transforms
