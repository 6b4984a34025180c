"""Detect MNIST-like datasets, and normalize a drawn or photographed character to their style."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ensemble.data.preprocessing.config import PreprocessingConfig

DETECTION_SAMPLE_SIZE = 500
INK_THRESHOLD = 48  # a darker pixel counts as compression noise or background
WORKING_SIDE = 400  # large enough to preserve a thin pen line, and fast to filter
STROKE_WIDTH_FRACTION = 0.11  # the width of MNIST's strokes, as a fraction of a digit's longer side
# The keys of Fashion-MNIST's first training image and first test image.
FASHION_MNIST_KEYS = np.array([0x98696D1A334ED45B, 0xE5BAF8D01E35C7FF], np.uint64)


@dataclass(frozen=True, eq=False)
class InkStatistics:
    """One value per image of light strokes on black. Lengths are fractions of the frame."""

    extent: np.ndarray  # the longer side of the bounding box
    offset: np.ndarray  # from the center of mass to the center of the frame
    peak: np.ndarray


def measure_ink(images: np.ndarray) -> InkStatistics:
    gray = images[..., 0] if images.shape[-1] == 1 else images.max(axis=-1)
    gray = gray * (gray >= INK_THRESHOLD)
    extents, offsets = [], []
    for subscripts in ("nyx->nx", "nyx->ny"):
        profile = np.einsum(subscripts, gray, dtype=np.int32)  # over twice as fast as `sum` on short rows
        length, has_ink = profile.shape[1], profile > 0
        extents.append((length - has_ink.argmax(axis=1) - has_ink[:, ::-1].argmax(axis=1)) / length)
        center = profile @ np.arange(length) / profile.sum(axis=1).clip(1)
        offsets.append(np.abs(center / length - 0.5))
    return InkStatistics(np.maximum(*extents), np.maximum(*offsets), gray.max(axis=(1, 2)))


def detect_mnist_kind(images: np.ndarray, keys: np.ndarray) -> str:
    """Classify a dataset from a sample of its 28×28 `images` and all its `keys`."""
    # The thresholds are strict: a false positive would invert or recenter images whose label depends on that.
    if not len(images) or (images != images[..., :1]).any():
        return "unknown"
    ink = measure_ink(images)
    side = np.rint(ink.extent * 28)
    # MNIST's digits are fitted into 20 pixels, antialiased and centered by mass.
    is_antialiased = ((images > 0) & (images < 200)).any(axis=(1, 2, 3))
    is_digit = (side >= 18) & (side <= 20) & (ink.offset * 28 <= 0.8) & (ink.peak >= 240) & is_antialiased
    coverage = (images > 127).mean(axis=(1, 2, 3))
    if is_digit.mean() >= 0.97 and np.median(coverage) < 0.2:
        return "handwriting"
    if np.isin(FASHION_MNIST_KEYS, keys).any() and (side >= 24).mean() >= 0.97:
        return "fashion"
    return "unknown"


def matches_training_style(images: np.ndarray, config: PreprocessingConfig) -> np.ndarray:
    """Return a mask of the images that need no adaptation. The bounds include every image of MNIST."""
    ink = measure_ink(images)
    background = np.median(_get_border_pixels(images.max(axis=-1)), axis=-1)
    is_framed = (ink.extent > 0.68 * config.ink_share) & (ink.extent < config.ink_share + 0.11)
    # EMNIST's larger characters are centered by their bounding box, so their center of mass may be far off.
    is_centered = ink.offset < (0.06 if config.ink_share < 0.8 else 0.25)
    is_blank = ~images.any(axis=(1, 2, 3))
    return is_blank | ((background < 8) & is_framed & is_centered & (ink.peak >= 200))


def normalize_character(image: Image.Image, config: PreprocessingConfig) -> np.ndarray:
    gray = image.convert("L")
    gray.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.BILINEAR)
    ink = _extract_ink(np.asarray(gray, np.float32))
    frame = _resize_and_center(_crop_character(ink), config) if ink.any() else np.zeros(config.shape[:2], np.uint8)
    return np.repeat(frame[..., None], config.channels, axis=-1)


def _get_border_pixels(images: np.ndarray) -> np.ndarray:
    edges = [images[..., 0, :], images[..., -1, :], images[..., :, 0], images[..., :, -1]]
    return np.concatenate(edges, axis=-1)


def _extract_ink(gray: np.ndarray) -> np.ndarray:
    """Return the stroke intensity of each pixel in 0..1, independent of polarity and illumination."""
    from scipy import ndimage

    if max(gray.shape) > 100:
        gray = ndimage.gaussian_filter(gray, 0.8)  # removes paper texture and sensor noise
    if _is_dark_on_light(gray):
        gray = 255 - gray
    # An opening wider than any stroke estimates the background. The padding preserves wide regions at the border.
    window = max(gray.shape) // 3 + 1
    background = ndimage.grey_opening(np.pad(gray, window, mode="edge"), size=window)[window:-window, window:-window]
    ink = gray - background
    noise = min(float(np.median(ink)), float(np.median(_get_border_pixels(ink))))
    ink = (ink - 2 * noise).clip(0)
    if ink.max() < 8:
        return np.zeros_like(ink)
    full_intensity = np.percentile(ink[ink > ink.max() / 3], 75)
    return np.where(ink > 0.12 * full_intensity, ink / full_intensity, 0).clip(max=1)


def _is_dark_on_light(gray: np.ndarray) -> bool:
    """Use the sign of the skewness: strokes are rare and differ most from the background."""
    from scipy import ndimage

    border = _get_border_pixels(gray)
    background = np.median(border)
    if (np.abs(border - background) < 4).mean() < 0.6 or min(gray.shape) > 100:
        # Uneven illumination: compare each pixel with its neighborhood.
        local = ndimage.median_filter(np.asarray(Image.fromarray(gray).resize((24, 24))), size=17)
        background = np.asarray(Image.fromarray(local).resize(gray.shape[::-1]))
    return bool(((gray - background) ** 3).sum() < 0)


def _crop_character(ink: np.ndarray) -> np.ndarray:
    """Crop to the character, remove specks and lines across the page, and dilate the strokes to MNIST's width."""
    from scipy import ndimage

    components, count = ndimage.label(ink > 0.35, np.ones((3, 3)))
    areas = np.bincount(components.ravel(), minlength=count + 1)
    areas[0] = 0
    edge_counts = sum(np.isin(np.arange(count + 1), edge) for edge in (*components[[0, -1]], *components.T[[0, -1]]))
    if (areas * (edge_counts == 0)).max() > 0.2 * areas.max():
        areas[edge_counts > 1] = 0
    strokes = (areas >= 0.06 * areas.max())[components]
    ink = ink * ndimage.binary_dilation(strokes, iterations=2)
    (box,) = ndimage.find_objects((ink > 0).astype(np.uint8))
    ink, strokes = ink[box], np.pad(strokes[box], 1)

    perimeter = np.count_nonzero(np.diff(strokes, axis=0)) + np.count_nonzero(np.diff(strokes, axis=1))
    width = 2.5 * strokes.sum() / perimeter  # counting along the grid overestimates a perimeter by about a quarter
    radius = round((STROKE_WIDTH_FRACTION * max(ink.shape) - width) / 2)
    if radius < 1:
        return ink
    distance = ndimage.distance_transform_edt(~np.pad(strokes[1:-1, 1:-1], radius))
    return (distance <= radius).astype(np.float32)


def _resize_and_center(character: np.ndarray, config: PreprocessingConfig) -> np.ndarray:
    frame = np.zeros(config.shape[:2], np.uint8)
    scale = config.ink_share * np.array(frame.shape) / max(character.shape)
    height, width = np.rint(scale * character.shape).astype(int).clip(1).tolist()
    image = Image.fromarray(character.astype(np.float32))
    resized = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)).clip(0)
    resized = np.rint(resized * 255 / min(1, resized.max())).clip(max=255)
    center = [np.average(np.arange(resized.shape[axis]), weights=resized.sum(axis=1 - axis)) for axis in (0, 1)]
    corner = np.rint(np.array(frame.shape) / 2 - center).astype(int)
    top, left = corner.clip(0, np.subtract(frame.shape, resized.shape))
    frame[top : top + height, left : left + width] = resized
    return frame
