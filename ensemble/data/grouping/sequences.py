"""Detect sequences: runs of similar images that are adjacent in file order, such as video frames or MRI slices.

A link joins two consecutive images of one class and source split. Its rank is the fraction of that class that is
nearer to them than they are to each other, so the mean rank of independent images is 0.5 whatever they show.
"""

import numpy as np

from ensemble.data.decoded_images import DecodedImages
from ensemble.data.duplicates import NO_DUPLICATE_PAIRS
from ensemble.data.labels import get_natural_sort_key
from ensemble.data.splits import compute_split_groups, group_rows

MAX_MEAN_RANK, MIN_Z_SCORE = 0.3, 5  # the minimum effect and the significance that indicate sequences
MAX_LINK_RANK = 0.3  # generous, because a missing link leaks and a spurious link only joins two groups
TESTED_LINK_COUNT, REFERENCE_COUNT, CHUNK_SIZE = 200, 64, 256
LAYOUT_SIZE = 64  # the leading values of a descriptor, which hold the thumbnail


def find_sequence_pairs(decoded: DecodedImages, duplicate_pairs: np.ndarray = NO_DUPLICATE_PAIRS) -> np.ndarray:
    """Return the row pairs, of shape (n, 2), that link consecutive images of a sequence."""
    pairs, duplicate_ids = [np.zeros((0, 2), np.int64)], compute_split_groups(decoded.keys, duplicate_pairs)
    for split_rows in group_rows(decoded.source_splits):
        orders = [_sort_by_name(decoded, split_rows[rows]) for rows in group_rows(decoded.labels[split_rows])]
        # Adjacent duplicates, such as 1.jpg and 1.png, are no evidence of a sequence, so only the first is kept.
        orders = [rows[np.sort(np.unique(duplicate_ids[rows], return_index=True)[1])] for rows in orders]
        orders = [rows for rows in orders if len(rows) > 2]
        samples = [_rank_links(decoded, rows, _sample_indices(len(rows) - 1, TESTED_LINK_COUNT)) for rows in orders]
        # Small classes are significant only together, and a single class may be the only one with sequences.
        has_sequences = bool(samples) and _is_significant(np.concatenate(samples))
        for rows, sample in zip(orders, samples, strict=True):
            if has_sequences or _is_significant(sample):
                links = np.arange(len(rows) - 1)
                links = _select_links(sample if len(sample) == len(links) else _rank_links(decoded, rows, links))
                pairs.append(np.column_stack([rows[links], rows[links + 1]]))
    return np.concatenate(pairs)


def _sort_by_name(decoded: DecodedImages, rows: np.ndarray) -> np.ndarray:
    sort_keys = list(map(get_natural_sort_key, decoded.select_sources(rows)))
    return rows[sorted(range(len(rows)), key=sort_keys.__getitem__)]


def _sample_indices(length: int, max_count: int) -> np.ndarray:
    return np.sort(np.random.RandomState(0).permutation(length)[:max_count])  # NumPy guarantees this stream


def _is_significant(ranks: np.ndarray) -> bool:
    """Test the mean of `ranks` against that of a uniform distribution, whose variance is 1 / 12."""
    return bool(ranks.mean() <= min(MAX_MEAN_RANK, 0.5 - MIN_Z_SCORE / np.sqrt(12 * len(ranks))))


def _rank_links(decoded: DecodedImages, rows: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return the rank of each link from `rows[link]` to `rows[link + 1]`, averaged over both of its images."""
    reference_indices = _sample_indices(len(rows), REFERENCE_COUNT)
    references = compute_descriptors(decoded, rows[reference_indices])
    ranks = []
    for start in range(0, len(links), CHUNK_SIZE):
        endpoints = links[start : start + CHUNK_SIZE] + np.arange(2)[:, None]
        indices, inverse = np.unique(endpoints, return_inverse=True)
        descriptors = compute_descriptors(decoded, rows[indices])
        products = np.einsum("ik,jk->ij", descriptors, references)  # BLAS threads stall on a busy machine
        distances = (descriptors**2).sum(1)[:, None] + (references**2).sum(1) - 2 * products
        link_distances = ((descriptors[inverse[0]] - descriptors[inverse[1]]) ** 2).sum(1)
        is_nearer = (1 + np.sign(link_distances[:, None] - distances[inverse])) / 2  # a tie counts half
        ranks.append(is_nearer.mean(axis=(0, 2), where=endpoints[..., None] != reference_indices))
    return np.concatenate(ranks)


def compute_descriptors(decoded: DecodedImages, rows: np.ndarray) -> np.ndarray:
    """Return a normalized 8×8 thumbnail, a color histogram and a chromaticity histogram of each image.

    The values are small integers, so that float32 distances are exact and equal on every machine.
    """
    count, height, width, _ = (images := decoded.select_images(rows)).shape
    y, x = np.arange(32) * height // 32, np.arange(32) * width // 32
    sampled = np.stack([images[index][y].take(x, axis=1) for index in range(count)])  # one full image at a time
    red, green, blue = np.broadcast_to(sampled.transpose(3, 0, 1, 2).astype(np.int16, "C"), (3, count, 32, 32))
    total = red + green + blue + 4
    thumbnails = total.reshape(count, 8, 4, 32).sum(axis=2).reshape(count, 64, 4).sum(axis=2)
    thumbnails = 64 * thumbnails - thumbnails.sum(axis=1, keepdims=True)
    parts = [180 * thumbnails / np.sqrt((thumbnails**2).sum(axis=1, keepdims=True) + 1)]
    color_bins = (red >> 5) * 64 + (green >> 5) * 8 + (blue >> 5)
    chromaticity_bins = (red + 1) * 32 // total * 32 + (blue + 1) * 32 // total
    for bins, bin_count in ((color_bins, 512), (chromaticity_bins, 1024)):
        histograms = np.bincount((bins + np.arange(count)[:, None, None] * bin_count).ravel(), None, count * bin_count)
        parts.append(8 * np.sqrt(histograms.reshape(count, -1), dtype=np.float32))
    return np.rint(np.hstack(parts, dtype=np.float32))


def _select_links(ranks: np.ndarray) -> np.ndarray:
    """Return the links to keep, by ascending rank, while each run is shorter than a quarter of its class.

    A class then has at least five runs, and keeps most of its images in training when two are held out.
    """
    other_ends, links = list(range(len(ranks) + 1)), []  # valid at the first and last image of each run
    for link in np.argsort(ranks, kind="stable")[: (ranks <= MAX_LINK_RANK).sum()].tolist():
        first, last = other_ends[link], other_ends[link + 1]
        if 4 * (last - first + 1) < len(other_ends):
            other_ends[first], other_ends[last] = last, first
            links.append(link)
    return np.sort(np.array(links, np.int64))
