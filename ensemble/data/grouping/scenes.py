"""Detect sets whose classes consist of a few scenes, such as shelves, each photographed several times.

Among independent images, the nearest image by layout is rarely also the nearest by color. Repeated scenes make it so.
"""

import numpy as np

from ensemble.data.decoded_images import DecodedImages
from ensemble.data.grouping.sequences import LAYOUT_SIZE, compute_descriptors
from ensemble.data.splits import TRAIN, group_rows

MIN_CLASS_SIZE, MAX_CLASS_SIZE = 10, 200  # in smaller classes chance agreement is high; the time is quadratic
MIN_IMAGE_COUNT, MAX_TESTED_CLASSES = 100, 100
MIN_EXCESS_AGREEMENT = 0.2  # above chance; at most 0.1 on the independent sets of benchmarks/groups.py
IMAGES_PER_SCENE, MIN_SCENES_PER_CLASS = 3, 4  # a class keeps two scenes in training


def find_scene_pairs(decoded: DecodedImages, group_ids: np.ndarray) -> np.ndarray:
    """Return the row pairs that join the groups in `group_ids` into scenes, within the source's training split."""
    rows = np.flatnonzero(decoded.source_splits == TRAIN)
    rows = rows[np.argsort(decoded.keys[rows], kind="stable")]  # independent of the source's row order
    rows = rows[np.sort(np.unique(group_ids[rows], return_index=True)[1])]
    classes = [rows[indices] for indices in group_rows(decoded.labels[rows])]
    classes = [rows for rows in classes if MIN_CLASS_SIZE <= len(rows) <= MAX_CLASS_SIZE]
    tested, pairs = classes[:MAX_TESTED_CLASSES], [np.zeros((0, 2), np.int64)]
    image_count = sum(map(len, tested))
    agreements = (_count_excess_agreement(compute_descriptors(decoded, rows)) for rows in tested)
    if image_count >= MIN_IMAGE_COUNT and sum(agreements) >= MIN_EXCESS_AGREEMENT * image_count:
        from scipy.cluster import hierarchy

        for rows in classes:
            scene_count = max(MIN_SCENES_PER_CLASS, len(rows) // IMAGES_PER_SCENE)
            scenes = hierarchy.fcluster(hierarchy.ward(compute_descriptors(decoded, rows)), scene_count, "maxclust")
            pairs += [np.column_stack([rows[scene[:-1]], rows[scene[1:]]]) for scene in group_rows(scenes)]
    return np.concatenate(pairs)


def _count_excess_agreement(descriptors: np.ndarray) -> float:
    """Count the images with the same unique nearest neighbor by layout and by color, minus the count by chance."""
    is_nearest = np.ones((len(descriptors),) * 2, bool)
    for part in np.split(descriptors, [LAYOUT_SIZE], axis=1):
        products = np.einsum("ik,jk->ij", part, part)
        distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
        np.fill_diagonal(distances, np.inf)
        is_nearest &= distances < np.partition(distances, 1, axis=1)[:, 1:2]
    return is_nearest.sum() - len(descriptors) / (len(descriptors) - 1)
