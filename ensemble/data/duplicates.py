"""Detect near-duplicates: versions of one image that differ in size, format or compression.

Sorting by locality-sensitive hashes of thumbnails yields candidate pairs, whose distance is compared with the noise
that re-encoding can cause. benchmarks/near_duplicates.py measures the thresholds.

Thumbnails show the image, so they are never stored. A run stores a perceptual hash: random projections of the thumbnail
modulo a period below the image's own variation. Small differences survive the modulo operation and content does not.
"""

import math

import numpy as np

from ensemble.data.image_sources import LazyRows

# `side` is the original image's shorter side. `reach` is an upper bound on the distance of its near-duplicates.
THUMBNAIL_DTYPE = np.dtype(
    [("key", "<u8"), ("side", "<u4"), ("reach", "<f4"), ("grey", "u1", (16, 16)), ("colour", "u1", (4, 4, 3))]
)
NO_THUMBNAILS = np.zeros(0, THUMBNAIL_DTYPE)
# Index 0 of `periods` and `residues` is the coarse sketch and index 1 the fine sketch: see `_project_thumbnails`.
# `contrast` is the RMS of `_remove_block_means`. `common` marks an image that resembles many others in its dataset.
PERCEPTUAL_HASH_DTYPE = np.dtype(
    [
        ("key", "<u8"),
        ("side", "<u4"),
        ("reach", "<f4"),
        ("contrast", "<f4"),
        ("common", "u1"),
        ("periods", "u1", 2),
        ("residues", "u1", (2, 64)),
    ]
)
NO_HASHES = np.zeros(0, PERCEPTUAL_HASH_DTYPE)
NO_DUPLICATE_PAIRS = np.zeros((0, 2), np.uint64)

MAX_EXACT_MATCH_SIDE = 32  # grayscale images up to this side, such as MNIST's, are compared exactly
SORT_COUNT, NEIGHBOR_COUNT = 32, 4
HASH_BITS, MAX_HAMMING_DISTANCE = 256, 48
MAX_DUPLICATE_GROUP_SIZE = 50  # a larger group is a cluster of distinct images of one scene, as from a fixed camera
MAX_EFFECTIVE_SIDE = 96  # noise does not fall above this side, since a near-duplicate may be decoded at a lower scale
CHUNK_SIZE = 1 << 13

# Longer periods match noisier near-duplicates, but let a search recover the projections and thus the image.
# Rows: a side below MAX_EFFECTIVE_SIDE, the same for a `common` image, a longer side. Columns: coarse, fine sketch.
MAX_PERIODS = np.array([[56, 28], [56, 22], [28, 36]])
PERIODS_PER_CONTRAST = np.array([[1.75, 0.625], [1.5, 1.125], [1.125, 1.5]])
PERIODS = np.array([2, 3, 4, 6, 8, 11, 16, 22, 28, 36, 44, 56])  # few values, since each needs its own index search
PROJECTION_GAINS = np.array([128, 2])  # the RMS of a projection per gray level of RMS difference, for each sketch
RESIDUE_LEVELS = 16
# As fractions of the period. The estimated distance of unrelated images is 1 / sqrt(12) = 0.29.
MAX_COARSE_DISTANCE, MAX_RESOLVED_DISTANCE = 0.17, 0.24
ESTIMATION_MARGIN = 1.08  # about one standard error of a distance that is estimated from 64 residues
MAX_INDEX_SORT_COUNT, MAX_INDEX_HAMMING_DISTANCE = 160, 19


def can_detect_near_duplicates(images: np.ndarray | LazyRows, sides: np.ndarray) -> bool:
    if np.median(sides) > MAX_EXACT_MATCH_SIDE:
        return True
    sample = (images[row] for row in range(0, len(images), max(1, len(images) // 100)))
    return any((image[..., 1:] != image[..., :1]).any() for image in sample)


def compute_thumbnails(images: np.ndarray, keys: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return one record per image. All sums are of integers, so the result is bit-identical on every machine."""
    _, height, width, channels = images.shape
    row_bounds, column_bounds = _compute_cell_bounds(height), _compute_cell_bounds(width)
    area = np.outer(np.diff(column_bounds), np.diff(row_bounds)).astype(np.float32)[..., None, None]
    thumbnails = np.zeros(len(keys), THUMBNAIL_DTYPE)
    thumbnails["key"], thumbnails["side"], thumbnails["reach"] = keys, sides, np.inf
    step = max(1, (1 << 16) // (16 * width))
    for start in range(0, len(keys), step):
        chunk = images[start : start + step]
        rows = np.stack([chunk[:, top:bottom].sum(axis=1, dtype=np.uint16) for top, bottom in row_bounds])
        columns = np.ascontiguousarray(rows.transpose(2, 0, 3, 1))  # NumPy is fast only along a long last axis
        sums = np.stack([columns[left:right].sum(axis=0, dtype=np.float32) for left, right in column_bounds])
        cells = np.rint(sums / area).transpose(3, 1, 0, 2)
        gray = cells[..., 0] if channels == 1 else (77 * cells[..., 0] + 150 * cells[..., 1] + 29 * cells[..., 2]) / 256
        thumbnails["grey"][start : start + step] = np.rint(gray)
        thumbnails["colour"][start : start + step] = np.rint(_downsample_2x(_downsample_2x(cells)))
    return thumbnails


def find_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the near-duplicate row pairs among `thumbnails` of distinct images. Lower `reach` within clusters."""
    pairs, is_common = _find_candidate_pairs(thumbnails)
    distances = np.empty(len(pairs))
    for chunk in _make_chunk_slices(len(pairs)):
        left, right = pairs[chunk].T
        distances[chunk] = _compute_distances(thumbnails[left], thumbnails[right], is_common[left])
    pairs, distances = pairs[distances < np.inf], distances[distances < np.inf]
    groups = find_connected_components(len(thumbnails), pairs)
    # A group that makes up most of a class more likely holds similar images than versions of one image.
    cells, counts = np.unique(np.column_stack([groups, labels]), axis=0, return_counts=True)
    dominates_class = (counts >= 5) & (2 * counts > np.bincount(labels)[cells[:, 1]])
    in_cluster = np.isin(groups, cells[dominates_class, 0]) | (np.bincount(groups)[groups] > MAX_DUPLICATE_GROUP_SIZE)
    sums, pair_counts = (np.bincount(groups[pairs[:, 0]], weights, len(groups)) for weights in (distances, None))
    thumbnails["reach"][in_cluster] = sums[groups[in_cluster]] / pair_counts[groups[in_cluster]] / 2
    return np.unique(pairs[distances < thumbnails["reach"][pairs[:, 0]]], axis=0)


def compute_perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return one hash per thumbnail of a dataset. Call `find_near_duplicates` first, because it sets `reach`."""
    hashes = np.zeros(len(thumbnails), PERCEPTUAL_HASH_DTYPE)
    for name in ("key", "side", "reach"):
        hashes[name] = thumbnails[name]
    hashes["common"] = _find_candidate_pairs(thumbnails)[1]
    for chunk in _make_chunk_slices(len(hashes)):
        batch, records = thumbnails[chunk], hashes[chunk]
        records["contrast"] = _compute_rms(_remove_block_means(batch["grey"].astype(np.float32)))
        records["periods"] = _select_periods(records)
        records["residues"] = _compute_phases(_project_thumbnails(batch), records["periods"]) * RESIDUE_LEVELS
    return hashes


def match_hashes(new_thumbnails: np.ndarray, stored_hashes: np.ndarray) -> np.ndarray:
    """Return the (new row, stored row) pairs that are near-duplicates, also if mirrored or rotated by right angles."""
    matches, oriented = [], new_thumbnails.copy()
    for index in range(8):  # transposing and flipping in turn visits each orientation once
        matches.append(_match_upright_hashes(oriented, stored_hashes))
        for name in ("grey", "colour"):
            oriented[name] = oriented[name][:, ::-1] if index % 2 else oriented[name].swapaxes(1, 2)
    return np.unique(np.concatenate(matches), axis=0)


def _match_upright_hashes(new_thumbnails: np.ndarray, stored_hashes: np.ndarray) -> np.ndarray:
    projections = np.empty((len(new_thumbnails), 2, 64), np.int32)
    for chunk in _make_chunk_slices(len(projections)):
        projections[chunk] = _project_thumbnails(new_thumbnails[chunk])
    matches = [np.zeros((0, 2), np.int64)]
    for period in np.unique(stored_hashes["periods"][:, 0]).tolist():
        stored_rows = np.flatnonzero(stored_hashes["periods"][:, 0] == period)
        modulus = period * int(PROJECTION_GAINS[0])
        new_phases = (projections[:, 0] % modulus * 256 // modulus).astype(np.uint8)
        stored_phases = (2 * stored_hashes["residues"][stored_rows, 0] + 1) * (128 // RESIDUE_LEVELS)
        candidates = _search_index(new_phases, stored_phases)
        candidates[:, 1] = stored_rows[candidates[:, 1]]
        for chunk in _make_chunk_slices(len(candidates)):
            pairs = candidates[chunk]
            new, stored = pairs.T
            matches.append(pairs[_verify_matches(projections[new], new_thumbnails["side"][new], stored_hashes[stored])])
    return np.concatenate(matches)


def link_equal_values(values: np.ndarray) -> np.ndarray:
    """Pair each index with the first index that has the same value."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(values)), first_indices[inverse]])


def find_connected_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each node, the lowest index in its component of the graph whose edges are `pairs`."""
    roots = np.arange(node_count)
    while (roots[pairs[:, 0]] != roots[pairs[:, 1]]).any():
        pair_roots = roots[pairs]
        np.minimum.at(roots, pair_roots.max(axis=1), pair_roots.min(axis=1))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


def _make_chunk_slices(row_count: int) -> list[slice]:
    return [slice(start, start + CHUNK_SIZE) for start in range(0, row_count, CHUNK_SIZE)]


def _compute_cell_bounds(length: int) -> np.ndarray:
    """Return the start and end of 16 cells along `length` pixels. Cells overlap if `length` is below 16."""
    edges = np.arange(17) * length // 16
    return np.column_stack([edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)])


def _downsample_2x(images: np.ndarray) -> np.ndarray:
    rows = images[:, ::2] + images[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2]) / 4


def _find_candidate_pairs(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return candidate row pairs, the lower row first, and a mask of the images that resemble many others."""
    downsampled = np.empty((len(thumbnails), 8, 8), np.float32)
    for chunk in _make_chunk_slices(len(thumbnails)):
        downsampled[chunk] = _downsample_2x(thumbnails["grey"][chunk].astype(np.float32))
    pairs = _find_hash_neighbors(downsampled)
    # In a large group of similar images, near-duplicates are separable only after subtracting the group's mean.
    groups = find_connected_components(len(thumbnails), pairs)
    is_common = np.bincount(groups)[groups] > 2 * NEIGHBOR_COUNT
    rows = np.flatnonzero(is_common)
    _, group_indices, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), 8, 8))
    np.add.at(sums, group_indices, downsampled[rows])
    means = (np.rint(4 * sums / sizes[:, None, None]) / 4).astype(np.float32)
    residual_pairs = rows[_find_hash_neighbors(downsampled[rows] - means[group_indices])]
    return np.concatenate([pairs, residual_pairs]), is_common


def _find_hash_neighbors(images: np.ndarray) -> np.ndarray:
    """Return the row pairs of 8×8 `images` whose hashes are similar, in O(n log n) time for any input."""
    rng = np.random.RandomState(0)  # NumPy guarantees this stream
    planes = rng.randint(0, 2, (2 * 7 * 8, HASH_BITS)).astype(np.float32) * 2 - 1
    hashes = np.empty((len(images), HASH_BITS // 8), np.uint8)
    for chunk in _make_chunk_slices(len(images)):
        # Hash gradients, because many images have a similar brightness distribution: light above and dark below.
        gradients = np.hstack([np.diff(images[chunk], axis=axis).reshape(-1, 7 * 8) for axis in (1, 2)])
        hashes[chunk] = np.packbits(gradients @ planes > 0, axis=1)
    hash_words, rows = hashes.view(np.uint64).T.copy(), np.arange(len(images), dtype=np.uint64)
    pair_codes = [np.zeros(0, np.int64)]
    for _ in range(SORT_COUNT):
        prefix = np.ascontiguousarray(hashes[:, rng.permutation(hashes.shape[1])[:4]]).view(">u4")[:, 0]
        order = (np.sort(prefix.astype(np.uint64) << 32 | rows) & 0xFFFFFFFF).astype(np.int64)
        sorted_words = hash_words.take(order, axis=1)
        for offset in range(1, NEIGHBOR_COUNT + 1):
            differing_bits = sorted_words[:, offset:] ^ sorted_words[:, :-offset]
            distances = np.bitwise_count(differing_bits).sum(axis=0, dtype=np.uint16)
            matches = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
            left, right = order[matches], order[matches + offset]
            pair_codes.append(np.minimum(left, right) * len(images) + np.maximum(left, right))
    codes = np.sort(np.concatenate(pair_codes))
    return np.column_stack(np.divmod(codes[np.diff(codes, prepend=-1) != 0], max(1, len(images))))


def _compute_distances(left: np.ndarray, right: np.ndarray, is_common: np.ndarray) -> np.ndarray:
    """Return the RMS distance of each thumbnail pair in gray levels, or infinity if it is not a near-duplicate."""
    noise = _estimate_noise(left["side"], right["side"], is_common)
    left_gray, right_gray = left["grey"].astype(np.float32), right["grey"].astype(np.float32)
    difference = left_gray - right_gray
    distance = _compute_rms(difference)
    is_match = (
        (distance < np.minimum(noise / 4.5, np.minimum(left["reach"], right["reach"])))
        & (np.abs(difference).max(axis=(1, 2)) <= noise)
        & (_compute_rms(_downsample_2x(difference)) <= 1.5 + noise / 11)
        & (_compute_rms(left["colour"].astype(np.float32) - right["colour"]) <= 4 + noise / 16)
    )
    # Any two low-contrast textures are close, so their high-frequency components must also correlate.
    left_gray, right_gray = _remove_block_means(left_gray[is_match]), _remove_block_means(right_gray[is_match])
    norms = np.sqrt((left_gray**2).sum(axis=1) * (right_gray**2).sum(axis=1))
    is_match[is_match] = (left_gray * right_gray).sum(axis=1) > _compute_min_correlation(noise[is_match]) * norms
    return np.where(is_match, distance, np.inf)


def _estimate_noise(sides: np.ndarray, other_sides: np.ndarray, is_common: np.ndarray) -> np.ndarray:
    """Return the maximum change that re-encoding causes in one cell: larger in a small image, and if it was resized."""
    # Two images of equal size may both have been resized to it, but that is assumed only of a distinctive image.
    resized = (sides != other_sides) | ~is_common
    side = np.minimum(sides, other_sides)
    return 4 + np.where(resized, 1800 / np.minimum(side, MAX_EFFECTIVE_SIDE), 400 / side)


def _compute_min_correlation(noise: np.ndarray) -> np.ndarray:
    return 0.965 - np.minimum(noise / 250, 0.5) ** 2


def _remove_block_means(gray: np.ndarray) -> np.ndarray:
    """Subtract the mean of each 4×4 block, and flatten each image."""
    means = _downsample_2x(_downsample_2x(gray)).repeat(4, axis=1).repeat(4, axis=2)
    return (gray - means).reshape(-1, 16 * 16).astype(np.float64)


def _compute_rms(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def _project_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return integer projections of shape (count, 2, 64). All sums are exact, so they are equal on every machine.

    A coarse projection is a signed sum of all 8×8 gray and 4×4 chroma cells. A fine projection is a signed sum of only
    four of the 16×16 gray cells, so that a local change remains an outlier.
    """
    rng = np.random.RandomState(1)  # NumPy guarantees this stream
    signs = rng.randint(0, 2, (64 + 48, 64)).astype(np.float32) * 2 - 1
    cell_indices = rng.permutation(256).reshape(4, 64)
    gray, color = thumbnails["grey"].astype(np.float32), thumbnails["colour"].astype(np.float32)
    chroma = color - np.roll(color, 1, axis=3)
    coarse = np.hstack([16 * _downsample_2x(gray).reshape(-1, 64), 4 * chroma.reshape(-1, 48)]) @ signs
    cells = gray.reshape(-1, 256)[:, cell_indices]
    return np.stack([coarse, cells[:, 0] + cells[:, 1] + cells[:, 2] - cells[:, 3]], axis=1).astype(np.int32)


def _select_periods(hashes: np.ndarray) -> np.ndarray:
    """Return the period of each sketch in gray levels, of shape (count, 2)."""
    rows = np.where(hashes["side"] < MAX_EFFECTIVE_SIDE, hashes["common"], 2)
    periods = np.minimum(MAX_PERIODS[rows], PERIODS_PER_CONTRAST[rows] * hashes["contrast"][:, None])
    return PERIODS[np.searchsorted(PERIODS, np.minimum(periods, 5 * hashes["reach"][:, None]))]


def _compute_phases(projections: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return each projection modulo its period, as a fraction of the period."""
    moduli = (periods * PROJECTION_GAINS)[..., None]
    return projections % moduli / moduli


def _search_index(new_phases: np.ndarray, stored_phases: np.ndarray) -> np.ndarray:
    """Return (new row, stored row) pairs with similar uint8 phases, in n log n time, by sorting on their top bits."""
    rng = np.random.RandomState(0)
    new_bits, stored_bits = new_phases >= 128, stored_phases >= 128
    new_codes, stored_codes = (np.packbits(bits).view(np.uint64) for bits in (new_bits, stored_bits))
    stored_count, pair_codes = len(stored_codes), []
    for _ in range(min(MAX_INDEX_SORT_COUNT, 2 * math.isqrt(stored_count))):
        mask = np.packbits(rng.permutation(64) < 24).view(np.uint64)
        shift = int(rng.randint(1, 64))  # rotating varies which bits are the most significant
        new_keys, stored_keys = ((codes << shift | codes >> 64 - shift) & mask for codes in (new_codes, stored_codes))
        order = np.argsort(stored_keys, kind="stable")
        positions = np.searchsorted(stored_keys[order], new_keys) + np.arange(-NEIGHBOR_COUNT, NEIGHBOR_COUNT)[:, None]
        differences = stored_codes[order].take(positions, mode="clip") ^ new_codes
        indices = np.flatnonzero(np.bitwise_count(differences) <= MAX_INDEX_HAMMING_DISTANCE)
        new, stored = indices % max(1, len(new_codes)), order.take(positions.take(indices), mode="clip")
        errors = (new_phases.take(new, axis=0) - stored_phases.take(stored, axis=0)).view(np.int8).astype(np.float32)
        is_near = np.einsum("ij,ij->i", errors, errors) < 64 * (256 * ESTIMATION_MARGIN * MAX_COARSE_DISTANCE) ** 2
        pair_codes.append(new[is_near] * stored_count + stored[is_near])
    return np.column_stack(np.divmod(np.unique(np.concatenate(pair_codes)), stored_count))


def _verify_matches(projections: np.ndarray, sides: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return whether each new image, given by `projections` and `sides`, is a near-duplicate of its row in `hashes`."""
    periods = hashes["periods"].astype(np.int64)
    errors = (_compute_phases(projections, periods) - (hashes["residues"] + 0.5) / RESIDUE_LEVELS + 0.5) % 1 - 0.5
    variances = (errors**2).mean(axis=2) - 1 / (12 * RESIDUE_LEVELS**2)  # without the quantization error
    coarse_distance, fine_distance = np.sqrt(variances.clip(0)).T

    # The limits of `_compute_distances`, as fractions of each period.
    noise = _estimate_noise(sides, hashes["side"], hashes["common"] > 0)
    limit = np.minimum(hashes["reach"], hashes["contrast"] * np.sqrt(2 - 2 * _compute_min_correlation(noise)))
    coarse_limit, fine_limit = ESTIMATION_MARGIN * np.minimum(limit, [1.5 + noise / 11, noise / 4.5]) / periods.T
    # A local change is an outlier among the fine errors. The limit is below `noise`, because large errors wrap around.
    cell_errors = np.abs(errors[:, 1]) * periods[:, 1:] * PROJECTION_GAINS[1]
    return (
        (coarse_distance < np.minimum(coarse_limit, MAX_COARSE_DISTANCE))
        & ((fine_distance < fine_limit) | (fine_limit > MAX_RESOLVED_DISTANCE))
        & (cell_errors.max(axis=1) <= noise / 3 + 6 * np.median(cell_errors, axis=1))
    )
