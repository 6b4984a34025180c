"""Detect augmented variants of one picture: mirrored, rotated, cropped, shifted, recolored, blurred or noisy.

Within a class, the central disk of each image is searched for among disks at many positions and scales of the other
images, by descriptors that are invariant to rotation and mirroring. The best candidates are aligned by an affine
transform, and match if their fine detail correlates. benchmarks/variants.py measures the thresholds.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import ndimage
from threadpoolctl import threadpool_limits

from ensemble.data import duplicates, splits
from ensemble.data.decoded_images import DecodedImages
from ensemble.data.preprocessing.batches import map_in_threads

SIDE, CENTER = 48, 23.5  # of a thumbnail. Coordinates are relative to its center, in units of half of its side.
MIN_SIDE = 16  # a smaller image has too little detail to identify it
RADIUS, RING_COUNT, HARMONIC_COUNT = 0.8, 5, 6
ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
WAVES = np.exp(1j * np.arange(HARMONIC_COUNT)[:, None] * ANGLES).astype(np.complex64)
OFFSETS = sorted(itertools.product(np.arange(-3, 4) / 10, repeat=2), key=lambda offset: np.hypot(*offset))[:45]
DISKS = np.array([(scale, y, x) for scale in (1, 0.86, 0.73) for y, x in OFFSETS])  # the central disk is first
BATCH_SIZE, SAMPLE_BATCH_COUNT, MAX_FULL_SEARCH_SIZE = 64, 3, 512  # a larger class is searched if its sample matches
MAX_CELL_COUNT, PROBE_COUNT, MAX_COMPARISON_COUNT = 1024, 128, 1536
SHORTLIST_SIZE, REFERENCE_COUNT = 32, 4
CANDIDATE_RANKS = [0, 1, 2, 4, 8, 16]  # the later ranks link subgroups, such as the mirror images of each of two crops
MIN_DISK_CORRELATION, MIN_COARSE_CORRELATION = 0.68, 0.55
WEAK_CORRELATION, STRONG_SCORE, MATCH_SCORES = 0.4, 0.7, (0.4, 0.6, 0.8)
MAX_GROUP_SIZE = 64
MIN_DETAIL_RMS = 0.3  # in gray levels; rounding alone causes half of this


def find_variant_pairs(decoded: DecodedImages) -> np.ndarray:
    """Return row pairs of shape (count, 2), whose connected components are the variants of one picture."""
    rows = np.flatnonzero(decoded.source_splits == decoded.source_splits[0])
    images, sides = decoded.select_images(), decoded.short_sides[rows]
    side = min(float(np.median(sides)), *images.shape[1:3])
    if side < MIN_SIDE or not duplicates.can_detect_near_duplicates(decoded.select_images(rows), sides):
        return np.zeros((0, 2), np.int64)

    def match_class(rows: np.ndarray) -> np.ndarray:
        rows = rows[np.unique(decoded.keys[rows], return_index=True)[1]]  # independent of the source's row order
        return rows[match_thumbnails(np.stack([compute_thumbnail(images[row]) for row in rows.tolist()]), side)]

    with threadpool_limits(1):  # the matrices are too small for BLAS threads
        return np.concatenate(list(map_in_threads(match_class, splits.group_rows(decoded.labels))))


def compute_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Return gray values, with the black fill of a rotation or shift replaced by its nearest pixel."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("L")
    gray = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    is_fill = gray <= 4
    if (gray <= 24).mean() / 2 < is_fill.mean() < 0.4:  # a shadow has more dark pixels than black ones
        is_fill = ndimage.binary_dilation(is_fill, iterations=2)
        return gray[tuple(ndimage.distance_transform_edt(is_fill, return_distances=False, return_indices=True))]
    return gray


def match_thumbnails(thumbnails: np.ndarray, side: float) -> np.ndarray:
    """Return the row pairs of variants among the shuffled `thumbnails` of one class, of images of `side` pixels."""
    zoom = max(1, SIDE / side)  # the scale of the finest detail, which in smooth images must exceed rounding noise
    while zoom < 3 and _compute_band(thumbnails[:BATCH_SIZE], zoom / 2, 3)[:, 8:-8, 8:-8].std() < MIN_DETAIL_RMS:
        zoom *= 1.5
    count, iterator = len(thumbnails), _iter_candidates(thumbnails, zoom)
    is_sampled = count > MAX_FULL_SEARCH_SIZE
    batches = list(itertools.islice(iterator, SAMPLE_BATCH_COUNT if is_sampled else None))
    _, scores, correlations, is_moved = map(np.concatenate, zip(*batches, strict=True))
    # Variants match strongly, and mostly after a geometric change. Where weak matches prevail, the class holds distinct
    # images of one subject, such as a letter or a manufactured part, and its strong matches are such images too.
    is_strong, weak_count = scores > STRONG_SCORE, (correlations > WEAK_CORRELATION).any(axis=1).sum()
    strong_count, moved_count = is_strong.any(axis=1).sum(), (is_strong & is_moved).any(axis=1).sum()
    if strong_count < 3 * is_sampled or (strong_count <= 0.8 * weak_count and moved_count <= 0.5 * weak_count):
        return np.zeros((0, 2), np.int64)
    others, scores, _, _ = map(np.concatenate, zip(*batches, *iterator, strict=True))
    pairs = []
    # A higher threshold divides a group that is too large. Coarse detail correlates more by chance.
    for threshold in np.maximum(MATCH_SCORES, min(0.9, 0.3 * zoom)):
        matches = np.column_stack([np.nonzero(scores > threshold)[0], others[scores > threshold]])
        groups = duplicates.find_connected_components(count, matches)
        pairs.append(matches[np.bincount(groups)[groups[matches[:, 0]]] <= min(MAX_GROUP_SIZE, count // 2)])
    return np.unique(np.concatenate(pairs), axis=0)


def _iter_candidates(thumbnails: np.ndarray, zoom: float) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield for each batch the candidates' rows, scores and correlations, and whether aligning them moves them."""
    batches = np.split(np.arange(len(thumbnails)), range(BATCH_SIZE, len(thumbnails), BATCH_SIZE))
    centers = np.concatenate([_compute_harmonics(thumbnails[rows], 1)[:, 0] for rows in batches])
    descriptors = _compute_descriptors(centers)
    centroids = descriptors[: min(MAX_CELL_COUNT, len(descriptors) // 8 + 1)]
    cells = np.concatenate([(descriptors[rows] @ centroids.T).argmax(axis=1) for rows in batches])
    centroids, cell_rows = centroids[np.unique(cells)], splits.group_rows(cells)
    for rows in batches:
        harmonics, indices = _compute_harmonics(thumbnails[rows], len(DISKS)), np.arange(len(rows))[:, None]
        queries = np.stack(list(map(_compute_descriptors, harmonics)))  # per image, to bound the temporary arrays
        others = np.stack([_search_index(query, descriptors, centroids, cell_rows) for query in queries])
        disks = (descriptors[others] @ queries.mT).argmax(axis=2)
        similarities, transforms = _estimate_transforms(harmonics[indices, disks], centers[others], disks)
        similarities[others == rows[:, None]] = 0
        similarities[:, -REFERENCE_COUNT:] = -1  # sorts the references last
        order = np.argsort(-similarities, axis=1).take(np.r_[CANDIDATE_RANKS, -REFERENCE_COUNT:0], axis=1)
        others, transforms, correlations = others[indices, order], transforms[indices, order], np.zeros(order.shape)
        is_reference = order >= SHORTLIST_SIZE
        for is_reference_pass in (False, True):
            is_selected = similarities[indices, order] > MIN_DISK_CORRELATION
            if is_reference_pass:
                is_selected = is_reference & (correlations > min(MATCH_SCORES)).any(axis=1, keepdims=True)
            for stage in ((1.6, 1, 6), (max(0.7, zoom / 2), 1, 3), (zoom / 2, 3, 0)):  # from coarse to fine
                index = np.nonzero(is_selected)
                pairs = np.stack([rows[index[0]], others[index]])
                values, transforms[index] = _align_images(thumbnails, pairs, transforms[index], *stage)
                is_selected[index] = values > MIN_COARSE_CORRELATION
            correlations[index] = values
        # The score is the part of a correlation beyond that with the references, which only resemble the image.
        baseline = correlations[:, -REFERENCE_COUNT:].max(axis=1, keepdims=True).clip(0, 0.99)
        is_moved = np.abs(transforms - np.eye(2, 3)).max(axis=(2, 3)) > 0.06
        yield others, (correlations - baseline) / (1 - baseline), correlations, is_moved


def _compute_band(images: np.ndarray, sigma: float, order: int) -> np.ndarray:
    fine, coarse = _build_blur_matrix(sigma), _build_blur_matrix(2.3 * sigma)  # symmetric matrices
    band = fine @ images.astype(np.float32) @ fine
    for _ in range(order):
        band -= coarse @ band @ coarse
    return band


def _filter_band(images: np.ndarray, sigma: float, order: int) -> np.ndarray:
    """Band-pass `images` and equalize their local contrast, so that no single outline dominates."""
    band, window = _compute_band(images, sigma, order), _build_blur_matrix(4 * sigma)
    return band / np.sqrt(window @ band**2 @ window + 0.02)


@functools.cache
def _build_blur_matrix(sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma, axis=0)


@functools.cache
def _build_harmonic_basis() -> np.ndarray:
    """Return the linear map from 16×16 pixels to the angular Fourier coefficients of each ring of each disk."""
    radii = np.arange(1, RING_COUNT + 1) / RING_COUNT
    ring_points = RADIUS * radii[:, None] * np.array([np.cos(ANGLES), np.sin(ANGLES)])[:, None]
    points = DISKS[:, :1, None, None] * ring_points + DISKS[:, 1:, None, None]
    weights = np.exp(-((points[..., None] * 8 + 7.5 - np.arange(16)) ** 2) / 0.7)
    waves = WAVES.conj() * np.sqrt(radii)[:, None, None]
    waves[:, 0] /= np.sqrt(2)  # every other harmonic also stands for its conjugate
    basis = np.stack([np.complex64((y.mT[:, None] * waves[:, :, None]) @ x[:, None]) for y, x in weights])
    return np.ascontiguousarray(basis.transpose(3, 4, 0, 2, 1)).reshape(256, -1).view(np.float32)


def _compute_harmonics(thumbnails: np.ndarray, disk_count: int) -> np.ndarray:
    """Return unit vectors of shape (count, `disk_count`, HARMONIC_COUNT, RING_COUNT)."""
    pixels = _filter_band(thumbnails, 1.5, 1)[:, 1::3, 1::3].reshape(-1, 256)
    harmonics = pixels @ _build_harmonic_basis()[:, : 2 * disk_count * HARMONIC_COUNT * RING_COUNT]
    harmonics = _normalize_vectors(harmonics.reshape(len(pixels), disk_count, -1))
    return harmonics.view(np.complex64).reshape(len(pixels), disk_count, HARMONIC_COUNT, RING_COUNT)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-9)[..., None]


def _compute_descriptors(harmonics: np.ndarray) -> np.ndarray:
    """Return the real parts of products between rings, which neither rotation nor mirroring changes."""
    inner, outer = np.triu_indices(RING_COUNT)
    products = (harmonics[..., inner] * harmonics[..., outer].conj()).real.reshape(*harmonics.shape[:-2], -1)
    return _normalize_vectors(products / np.sqrt(np.abs(products) + 1e-3))


def _search_index(
    query: np.ndarray, descriptors: np.ndarray, centroids: np.ndarray, cell_rows: list[np.ndarray]
) -> np.ndarray:
    """Return the rows of `descriptors` that best match any disk in `query`, followed by the reference rows."""
    cells = np.argsort(-(query @ centroids.T).max(axis=0))[:PROBE_COUNT]
    rows = np.concatenate([cell_rows[cell] for cell in cells])[:MAX_COMPARISON_COUNT]
    rows = rows[np.argsort(-(query @ descriptors[rows].T).max(axis=0))]
    ranks = min(MAX_GROUP_SIZE, len(rows) // 2) + np.arange(REFERENCE_COUNT)
    return rows.take(np.r_[:SHORTLIST_SIZE, ranks], mode="clip")


def _estimate_transforms(harmonics: np.ndarray, centers: np.ndarray, disks: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the highest correlation over rotations and mirroring, and the 2×3 map from each center to its disk."""
    spectra = np.stack([np.vecdot(centers, harmonics), np.vecdot(centers.conj(), harmonics)], axis=-2)
    correlations = (spectra @ WAVES).real.reshape(*disks.shape, -1)
    is_mirrored, angle_indices = np.divmod(correlations.argmax(axis=-1), len(ANGLES))
    scale, y, x = np.moveaxis(DISKS[disks], -1, 0)
    cos, sin, sign = scale * np.cos(ANGLES[angle_indices]), scale * np.sin(ANGLES[angle_indices]), 1 - 2 * is_mirrored
    transforms = np.stack([cos, -sign * sin, y, sin, sign * cos, x], axis=-1, dtype=np.float32)
    return correlations.max(axis=-1), transforms.reshape(*disks.shape, 2, 3)


def _align_images(
    thumbnails: np.ndarray, pairs: np.ndarray, transforms: np.ndarray, sigma: float, order: int, step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Refine `transforms` by inverse compositional Gauss-Newton steps. Return the correlations and the transforms."""
    stride = 3 if sigma > 1.5 else 2
    grid = np.mgrid[1:SIDE:stride, 1:SIDE:stride].reshape(2, -1)
    y, x = grid = grid[:, np.hypot(*grid - CENTER) < 0.9 * CENTER]
    points = np.vstack([(grid - CENTER) * 2 / SIDE, np.ones(len(y))]).astype(np.float32)
    rows, (sources, targets) = np.unique(pairs, return_inverse=True)  # each row is in many pairs
    bands = _filter_band(thumbnails[rows], sigma, order)
    (warped, is_inside), target = _interpolate_pixels(bands, sources, transforms @ points), bands[:, y, x][targets]
    gradients = [bands[:, y + 1, x] - bands[:, y - 1, x], bands[:, y, x + 1] - bands[:, y, x - 1]]
    jacobians = np.concatenate([gradient[:, None] * points * (SIDE / 4) for gradient in gradients], axis=1)
    solvers = (np.linalg.inv(jacobians @ jacobians.mT + np.eye(6, dtype=np.float32)) @ jacobians)[targets]
    for _ in range(step_count):
        update = (solvers @ ((warped - target) * is_inside)[..., None]).reshape(-1, 2, 3)
        transforms = transforms - transforms[..., :2] @ update
        warped, is_inside = _interpolate_pixels(bands, sources, transforms @ points)
    correlations = np.vecdot(_normalize_vectors(warped * is_inside), _normalize_vectors(target * is_inside))
    return correlations * (is_inside.mean(axis=1) > 0.7), transforms


def _interpolate_pixels(images: np.ndarray, rows: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bilinear samples of `images[rows]` at `points` of shape (count, 2, point count), and which are inside."""
    points = points * (SIDE / 2) + CENTER
    clipped = points.clip(0, SIDE - 1.001)
    corners = np.floor(clipped)
    (y, x), (dy, dx) = corners.astype(np.intp).swapaxes(0, 1), (clipped - corners).swapaxes(0, 1)
    indices = (rows[:, None] * SIDE + y) * SIDE + x
    top, bottom = (images.take(row) * (1 - dx) + images.take(row + 1) * dx for row in (indices, indices + SIDE))
    return top + (bottom - top) * dy, (clipped == points).all(axis=1)
