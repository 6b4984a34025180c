"""Synthetic photos and their near-duplicates."""

import io

import numpy as np
from PIL import Image


def create_photos(count, side=96, seed=0):
    """Sum three octaves of noise, so that images have structure at several scales."""
    rng = np.random.default_rng(seed)

    def create_octave(cells):
        small = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(small.resize((side, side), Image.Resampling.BICUBIC))

    return np.stack(
        [
            (0.5 * create_octave(4) + 0.35 * create_octave(9) + 0.15 * create_octave(30)).astype(np.uint8)
            for _ in range(count)
        ]
    )


def reencode_images(images, size_ratio=0.8, quality=60):
    def reencode(pixels):
        size = round(pixels.shape[1] * size_ratio), round(pixels.shape[0] * size_ratio)
        Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([reencode(pixels) for pixels in images])
