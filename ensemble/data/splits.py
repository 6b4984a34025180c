"""Assign images to splits and to cross-validation folds.

The assignment depends only on image content, not on a seed, file names or the order of rows.
"""

import numpy as np

from ensemble.data import duplicates
from ensemble.data.dataset import SPLITS, SplitAssignment
from ensemble.errors import InputError
from ensemble.option_formatting import format_option

TRAIN, VALIDATION, TEST, UNKNOWN = range(4)
SKIPPED = -1

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_COUNT = {TEST: 10_000, VALIDATION: 5_000}
MIN_CLASS_SIZE_FOR_ALL_SPLITS = 5  # a class of this size has an image in every split, and most remain in training
MIN_GROUPS_FOR_ABSENT_CLASSES = 20  # a split with fewer groups takes one of each class, even beyond its nominal size
MAX_GROUP_SIZE_PER_QUOTA = 2.5  # a group that exceeds a split's nominal size by this factor stays in training


def compute_split_groups(keys: np.ndarray, duplicate_pairs: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return an ID per image that is equal for images connected by duplicates or by the names in `groups`."""
    unique_keys, key_indices = np.unique(keys, return_inverse=True)
    pairs = np.searchsorted(unique_keys, duplicate_pairs).clip(max=len(unique_keys) - 1)
    pairs = pairs[(unique_keys[pairs] == duplicate_pairs).all(axis=1)]
    if groups is not None:
        pairs = np.concatenate([pairs, key_indices[duplicates.link_equal_values(groups)[groups != ""]]])
    return duplicates.find_connected_components(len(unique_keys), pairs)[key_indices]


def group_rows(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the ascending row indices of each distinct value of `group_ids`."""
    order = np.argsort(group_ids, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1)


def lookup_splits(
    keys: np.ndarray, split_assignment: SplitAssignment | None, thumbnails: np.ndarray | None = None
) -> np.ndarray:
    """Return each key's split in `split_assignment`, or with `thumbnails` the lowest over its near-duplicates too."""
    splits = np.full(len(keys), UNKNOWN)
    if split_assignment is None:
        return splits
    for split in (TEST, VALIDATION, TRAIN):
        splits[np.isin(keys, split_assignment.keys[SPLITS[split]])] = split
    if thumbnails is not None:
        new_rows, stored_rows = duplicates.match_hashes(thumbnails, split_assignment.hashes).T
        np.minimum.at(splits, new_rows, lookup_splits(split_assignment.hashes["key"][stored_rows], split_assignment))
    return propagate_splits(splits, np.unique(keys, return_inverse=True)[1])


def propagate_splits(splits: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return, for each image, the lowest of `splits` in its group: TRAIN < VALIDATION < TEST < UNKNOWN."""
    group_splits = np.full(group_ids.max(initial=0) + 1, UNKNOWN)
    np.minimum.at(group_splits, group_ids, splits)
    return group_splits[group_ids]


def assign_splits(
    source_splits: np.ndarray,
    previous_splits: np.ndarray,
    group_ids: np.ndarray,
    split_hashes: np.ndarray,
    labels: np.ndarray,
    name: str,
    create_missing: bool = True,
) -> np.ndarray:
    """Return each image's split, or SKIPPED. `previous_splits` are from an earlier run and override `source_splits`.

    With `create_missing`, a split that the source lacks takes training images in the order of `split_hashes`.
    """
    # If the source's splits overlap, the test set stays complete, so that results remain comparable.
    last_splits = np.zeros(group_ids.max() + 1, int)
    np.maximum.at(last_splits, group_ids, source_splits)
    is_kept = source_splits == last_splits[group_ids]

    inherited = propagate_splits(previous_splits, group_ids)
    is_fixed = inherited != UNKNOWN
    splits = np.where(previous_splits != UNKNOWN, previous_splits, np.where(is_fixed, inherited, source_splits))
    splits[~is_kept] = SKIPPED
    if not (splits == TRAIN).any():
        cause = "each is a duplicate of a validation or test image, or is in the same group as one"
        raise InputError(f"{name}: no training images remain, because {cause}.")

    def count_per_class(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[mask], minlength=labels.max() + 1)

    class_sizes = count_per_class(is_kept & (source_splits == TRAIN))
    for split in (TEST, VALIDATION) if create_missing else ():
        if not (splits[source_splits == split] == split).any():
            free_rows = np.flatnonzero((splits == TRAIN) & ~is_fixed)
            split_counts, train_counts = count_per_class(splits == split), count_per_class(splits == TRAIN)
            deficits = _compute_class_quotas(class_sizes, train_counts, split) - split_counts
            limits = np.stack([train_counts - 1, train_counts - class_sizes // 2 - 1])
            is_absent = split_counts == 0
            rows = _select_held_out_rows(free_rows, group_ids, split_hashes, labels, deficits, limits, is_absent)
            splits[rows] = split
        if not (splits == split).any():
            raise InputError(
                f"{name} has too few distinct images or groups to create a {SPLITS[split]} split and still train on "
                "every class. Add images. Duplicates, and images of one group, count as one."
            )
    return splits


def _compute_class_quotas(class_sizes: np.ndarray, train_counts: np.ndarray, split: int) -> np.ndarray:
    """Return the number of images per class that `split` should have, by the largest remainder method."""
    total = min(MAX_HELD_OUT_COUNT[split], max(1, round(class_sizes.sum() * HELD_OUT_FRACTION)))
    quotas, remainders = np.divmod(class_sizes * total, max(1, class_sizes.sum()))
    # Ties go to the class with the most training images.
    quotas[np.lexsort((-train_counts, -remainders))[: total - quotas.sum()]] += 1
    return np.maximum(quotas, class_sizes >= MIN_CLASS_SIZE_FOR_ALL_SPLITS)


def _select_held_out_rows(
    rows: np.ndarray,
    group_ids: np.ndarray,
    hashes: np.ndarray,
    labels: np.ndarray,
    deficits: np.ndarray,
    limits: np.ndarray,
    is_absent: np.ndarray,
) -> np.ndarray:
    """Return a stratified sample of the groups of `rows` whose expected size per class is `deficits`.

    `limits` has the per-class maximum for any selection in row 0, and for groups of several images in row 1.
    `is_absent` marks the classes that the split lacks so far.
    """
    _, groups, sizes = np.unique(group_ids[rows], return_inverse=True, return_counts=True)
    labels, deficits, class_count = labels[rows], deficits.clip(0), len(deficits)
    order, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
    # A group's stratum is its rarest class. Its hash is a sum, because a minimum would favor large groups.
    strata = labels[np.lexsort((labels, np.bincount(labels)[labels], groups))[starts]]
    group_order = np.lexsort((strata, np.add.reduceat(hashes[rows][order], starts)))
    is_selected = np.zeros(len(sizes), bool)

    def select_group(group: int, limit_row: int) -> bool:
        counts = np.bincount(labels[order[starts[group] : starts[group] + sizes[group]]], minlength=class_count)
        if fits := bool((counts <= limits[limit_row].clip(0)).all()):
            limits[:] -= counts
            is_selected[group] = True
        return fits

    # The groups of a class are equally likely, whatever their size. Rounding errors carry over to the next class.
    is_eligible = sizes <= MAX_GROUP_SIZE_PER_QUOTA * deficits.sum()
    rates = (deficits / np.bincount(labels, is_eligible[groups], class_count).clip(1)).clip(max=1)
    expected_counts = np.bincount(strata[groups], rates[labels] * (is_eligible / sizes)[groups], class_count)
    quotas = np.diff(np.rint(np.cumsum(expected_counts).round(6)), prepend=0)  # independent of summation order
    # The test split may already have taken one of the groups.
    has_enough_groups = np.bincount(strata, minlength=class_count) >= MIN_CLASS_SIZE_FOR_ALL_SPLITS - 1
    if quotas.sum() < MIN_GROUPS_FOR_ABSENT_CLASSES:
        quotas = np.maximum(quotas, has_enough_groups & is_absent & (deficits > 0))
    for group in group_order[is_eligible[group_order]].tolist():
        if quotas[strata[group]] > 0 and select_group(group, int(sizes[group] > 1)):
            quotas[strata[group]] -= 1
    if is_absent.all() and not is_selected.any():  # every group is far larger than the quota, so select the smallest
        any(select_group(group, 0) for group in group_order[np.argsort(sizes[group_order], kind="stable")])
    return rows[is_selected[groups]]


def shuffle_rows(rows: np.ndarray, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `rows` in a deterministic order that is independent of class and of split assignment."""
    # Split assignment prefers small keys. Multiplication modulo 2**64 removes that bias.
    return rows[np.lexsort((labels[rows], keys[rows] * np.uint64(0x9E3779B97F4A7C15)))]


def assign_folds(labels: np.ndarray, group_ids: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each image's fold, stratified by class. Images with the same group ID are in the same fold."""
    groups = group_rows(group_ids)
    if len(groups) < fold_count:
        requirement = f"requires at least {fold_count} distinct images or groups"
        raise InputError(f"{format_option('folds', fold_count)} {requirement}, but there are {len(groups)}.")
    class_sizes = np.bincount(labels)
    class_fractions, fold_sizes = np.zeros((fold_count, len(class_sizes))), np.zeros(fold_count)
    folds = np.empty(len(labels), np.int32)
    for rows in sorted(groups, key=lambda rows: (-len(rows), rows[0])):  # largest first, for balance
        group_labels = labels[rows]
        fold = np.lexsort((fold_sizes, class_fractions[:, group_labels].sum(axis=1)))[0]
        np.add.at(class_fractions[fold], group_labels, 1 / class_sizes[group_labels])
        fold_sizes[fold] += len(rows)
        folds[rows] = fold
    return folds
