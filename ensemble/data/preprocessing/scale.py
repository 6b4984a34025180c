"""Infer the value range that maps to black and white. One scale applies to a whole dataset."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ensemble.errors import InputError

if TYPE_CHECKING:
    from ensemble.data.image_sources import ArrayImages

# One record per image. `fractions` is whether any value is not an integer.
VALUE_RANGE_DTYPE = np.dtype([("low", "<f8"), ("high", "<f8"), ("fractions", "?")])
BIT_DEPTHS = (10, 12, 14, 16)
MAX_OUTLIER_PIXEL_FRACTION = 0.02  # this fraction of an image may be far outside the scale, as hot pixels are
MAX_STANDARD_DEVIATIONS = 8
MIN_IMAGES_FOR_SCALE_CHECK = 10
MAX_RARE_FILE_FRACTION = 0.05


@dataclass(frozen=True)
class Scale:
    black: float
    white: float
    standardised: bool = False  # if true, the mapping from an image file to these values is unknown

    @property
    def span(self) -> float:
        return self.white - self.black

    @property
    def bit_depth(self) -> int | None:
        return next((bits for bits in BIT_DEPTHS if self == Scale(0, 2**bits - 1)), None)

    def __str__(self) -> str:
        return f"{self.black:g}..{self.white:g}"

    def to_uint8(self, values: np.ndarray) -> np.ndarray:
        if self == UINT8_SCALE and values.dtype == np.uint8:
            return values
        if self.bit_depth:
            values = values.astype(np.float32) // 2 ** (self.bit_depth - 8)
        elif self != UINT8_SCALE:  # stored runs need single precision for 0..1
            values = (values.astype(np.float32 if self == UNIT_SCALE else float) - self.black) * (255 / self.span)
        return (np.rint(values) if values.dtype.kind == "f" else values).clip(0, 255).astype(np.uint8)

    def describe_mapping(self) -> str:
        if self.bit_depth:
            return f"Divide values of {self} by {2 ** (self.bit_depth - 8)} and round down"
        return f"Map values of {self} to round((value {0 - self.black:+.9g}) × 255 / {self.span:.9g})"

    def contains_range(self, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        return np.logical_and(low >= self.black - self.span / 4, high <= self.white + self.span / 4)

    def get_range_error(self, image: np.ndarray) -> str | None:
        """Return a message if clipping to the scale would change too many pixels of `image`."""
        if self.contains_range(image, image).mean() >= 1 - MAX_OUTLIER_PIXEL_FRACTION:
            return None
        return f"its values range from {image.min():g} to {image.max():g}, but the dataset's scale is {self}"


UINT8_SCALE, UNIT_SCALE, SIGNED_UNIT_SCALE, UINT16_SCALE = Scale(0, 255), Scale(0, 1), Scale(-1, 1), Scale(0, 65535)


def compute_value_ranges(images: np.ndarray) -> np.ndarray:
    rows = images.reshape(len(images), -1)
    ranges = np.zeros(len(rows), VALUE_RANGE_DTYPE)
    ranges["low"], ranges["high"] = rows.min(axis=1), rows.max(axis=1)
    if rows.dtype.kind == "f":
        ranges["fractions"] = (rows != np.rint(rows)).any(axis=1)
    return ranges


def compute_max_outliers(count: int) -> int:
    return max(1, count // 200) if count >= 10 else 0


def infer_scale(ranges: np.ndarray, outlier_count: int) -> Scale:
    """Infer a scale that ignores the `outlier_count` most extreme images, such as a row of totals."""
    lows, highs = np.sort(ranges["low"]), np.sort(ranges["high"])
    has_fractions = ranges["fractions"].sum() > outlier_count
    trimmed = _infer_scale_from_range(lows[outlier_count], highs[-1 - outlier_count], has_fractions)
    full = _infer_scale_from_range(lows[0], highs[-1], has_fractions)
    # Including the extreme images is harmless if the others keep enough gray levels.
    same_kind = (trimmed.bit_depth and full.bit_depth) or (trimmed.standardised and full.standardised)
    return full if same_kind and full.span < 5 * trimmed.span else trimmed


def _infer_scale_from_range(low: float, high: float, has_fractions: bool) -> Scale:
    if low >= -0.001:
        if high <= 1.001:
            return UNIT_SCALE
        # Non-integer values slightly above 1 were rescaled. Rounding them would give a black image.
        if high <= 255.001 and not (has_fractions and high < 8):
            return UINT8_SCALE
        if not has_fractions and high <= 65535:
            return Scale(0, next(2**bits - 1 for bits in BIT_DEPTHS if high < 2**bits))
    if -1.001 <= low < -0.9 and high <= 1.001:
        return SIGNED_UNIT_SCALE
    return Scale(float(low), float(max(high, low + 1e-6)), standardised=True)


def _select_input_scale(stored: Scale, inferred: Scale, dtype: np.dtype) -> Scale:
    """Return `stored`, unless `inferred` and `dtype` identify ordinary pixels in 0..1 or 0..255."""
    if stored.standardised:
        return stored
    if dtype == np.uint8 or (inferred == UINT8_SCALE and stored.white == 1):
        return UINT8_SCALE
    return UNIT_SCALE if inferred == UNIT_SCALE and dtype.kind == "f" and stored.white >= 255 else stored


def _format_bit_depth_error(high: float) -> str:
    return (
        f"its 16-bit values reach only {high:g}, which suggests 10-bit or 12-bit data, and the run was trained on "
        "8-bit images; scale them to 0..65535 or 0..255"
    )


def infer_file_scale(ranges: np.ndarray, file_count: int) -> Scale | None:
    """Return the scale to store for `file_count` image files, given the `ranges` of those with more than 8 bits."""
    if not len(ranges):
        return None
    inferred = infer_scale(ranges, compute_max_outliers(len(ranges)))
    # A few dark 16-bit files in an 8-bit set are no evidence of a lower bit depth, which would brighten them.
    if len(ranges) <= MAX_RARE_FILE_FRACTION * file_count and inferred.black == 0 and inferred.white <= 4095:
        return None
    return replace(inferred, standardised=False)


def resolve_file_scale(values: np.ndarray, stored: Scale | None, is_16_bit: bool) -> Scale:
    """Return the scale of one file with more than 8 bits in a run with `stored`. Raise ValueError if none fits."""
    if stored:
        resolved = _select_input_scale(stored, infer_scale(compute_value_ranges(values[None]), 0), values.dtype)
        if reason := resolved.get_range_error(values):
            raise ValueError(reason)
        return resolved
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise ValueError(f"its values range from {low} to {high}, outside 0..65535")
    if 255 < high < 4096 and (values % 256).any() and (values % 257).any():
        raise ValueError(_format_bit_depth_error(high))
    if high > 255 or is_16_bit:
        return UINT16_SCALE
    return UNIT_SCALE if values.dtype.kind == "f" and high <= 1 else UINT8_SCALE


def select_scale(previous: Scale | None, inferred: Scale | None) -> Scale | None:
    """Return the scale of a previous run if it fits the new data, and otherwise `inferred`."""
    if not previous or not inferred or previous.standardised != inferred.standardised:
        return inferred
    uses_range = previous.bit_depth or inferred.span > previous.span / 2
    return previous if uses_range and previous.contains_range(inferred.black, inferred.white) else inferred


def infer_array_scale(images: "ArrayImages") -> Scale | None:
    """Return the scale to store for training on `images`. None for 0..1 and 0..255, which are always detectable."""
    inferred = infer_scale(images.value_ranges, compute_max_outliers(len(images)))
    if not inferred.standardised:
        return None if inferred in (UNIT_SCALE, UINT8_SCALE) else inferred
    # Per-pixel standardization creates extreme values that would leave few gray levels for the rest.
    is_inlier = inferred.contains_range(images.value_ranges["low"], images.value_ranges["high"])
    moments = [
        [np.mean((chunk.astype(float) - inferred.black) ** power, (1, 2, 3)) for power in (1, 2)]
        for chunk in images.iter_chunks()
    ]
    mean, mean_square = np.concatenate(moments, axis=1)[:, is_inlier].mean(axis=1)
    # Round, because the last digits of a sum depend on the order of the rows.
    radius = float(f"{MAX_STANDARD_DEVIATIONS * math.sqrt(max(0, mean_square - mean**2)):.3g}") or inferred.span
    center = inferred.black + round(mean / radius, 3) * radius
    black, white = max(inferred.black, center - radius), min(inferred.white, center + radius)
    return replace(inferred, black=float(black), white=float(white))


def resolve_array_scale(images: "ArrayImages", stored: Scale | None, *, ignore_outliers: bool = True) -> Scale:
    """Return the scale of `images` in a run with the `stored` scale. Raise InputError if none fits."""
    inferred = infer_scale(images.value_ranges, compute_max_outliers(len(images)) if ignore_outliers else 0)
    if ignore_outliers and (inferred == UINT8_SCALE or inferred.bit_depth):
        _check_uniform_scale(images, inferred)
    if stored is not None:
        if stored.standardised and images.dtype == np.uint8:
            raise create_standardization_error(images.name, stored)
        if images.dtype != np.uint8:
            _check_matches_stored_scale(images, inferred, stored)
        return _select_input_scale(stored, inferred, images.dtype)
    if inferred in (UNIT_SCALE, UINT8_SCALE):
        return inferred
    low, high = images.value_ranges["low"].min(), images.value_ranges["high"].max()
    if inferred.bit_depth and images.dtype.kind == "u" and images.dtype.itemsize == 2:
        if inferred.bit_depth <= 12:
            raise InputError(f"{images.name}: {_format_bit_depth_error(high)}.")
        return UINT16_SCALE
    raise InputError(
        f"{images.name}: pixel values must be in 0..1 or 0..255, like the training images, but they range from "
        f"{low:g} to {high:g}. Pass the values without normalization."
    )


def _check_uniform_scale(images: "ArrayImages", inferred: Scale) -> None:
    """Reject images in 0..1, which would become black, if they are the majority or the others are integers."""
    ranges = images.value_ranges
    small, large = ranges["fractions"] & (ranges["high"] <= 1.001), ranges["high"] > 1.001
    if small.any() and (small.sum() > large.sum() or not ranges["fractions"][large].any()):
        raise InputError(
            f"{images.name} mixes two scales: {small.sum():,} images are in 0..1, such as image {small.argmax()}, "
            f"and {large.sum():,} are in {inferred}, such as image {large.argmax()}. Convert them to one scale."
        )


def _check_matches_stored_scale(images: "ArrayImages", inferred: Scale, stored: Scale) -> None:
    """Check against a `stored` scale that extends well below 0. A few images may merely have low contrast."""
    if stored.black > -stored.span / 20:
        return
    low, high = images.value_ranges["low"].min(), images.value_ranges["high"].max()
    has_enough_images = len(images) >= MIN_IMAGES_FOR_SCALE_CHECK
    if inferred == UNIT_SCALE:
        differs = (has_enough_images and high > 0) or (low == 0 and high > 0.5)
    elif inferred == SIGNED_UNIT_SCALE:
        differs = has_enough_images and stored.span > 3
    else:
        exceeds_range = not stored.contains_range(inferred.black, inferred.white)
        differs = has_enough_images and inferred.standardised and stored == SIGNED_UNIT_SCALE and exceeds_range
    if differs:
        raise InputError(
            f"{images.name}: its values range from {low:g} to {high:g}, but the training images have values of "
            f"{stored}. Apply the same scaling as for training."
        )


def create_standardization_error(name: str, stored: Scale) -> InputError:
    return InputError(
        f"{name} holds ordinary pixels, but the training images are standardized arrays with values of {stored}, "
        "and their transformation is unknown. Pass an array that is standardized in the same way."
    )
