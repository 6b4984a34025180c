"""Recall, false grouping and scaling of the detection of augmented variants.

python benchmarks/variants.py DIRECTORY... [--scaling]

Each directory is a labeled set of independent images. Recall is the fraction of variants that join their original when
each of 200 pictures has one variant. "whole" is the fraction of 100 pictures whose six random variants, without the
original, form one group. --scaling times the search on blends of the first set's images. Times are CPU times.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage

from ensemble.data import duplicates, load_unsplit_dataset
from ensemble.data.grouping import variants


def warp_image(image, random, angle=0, shift=0, mode="constant"):
    radians, center = np.radians(random.uniform(-angle, angle)), np.array(image.size[::-1]) / 2
    matrix = np.array([[np.cos(radians), -np.sin(radians)], [np.sin(radians), np.cos(radians)]])
    offset = center - matrix @ center + 2 * center * random.uniform(-shift, shift, 2)
    bands = [ndimage.affine_transform(np.asarray(band), matrix, offset, order=1, mode=mode) for band in image.split()]
    return Image.fromarray(np.dstack(bands))


def crop_image(image, random):
    size = np.array(image.size) * (random.uniform(0.72, 0.95) + random.uniform(-0.04, 0.04, 2))
    corner = (image.size - size) * random.random(2)
    return image.resize(image.size, Image.Resampling.BILINEAR, (*corner, *corner + size))


def recolor_image(image, random):
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(0.6, 1.4))
    hue, *bands = image.convert("HSV").split()
    shift = int(random.integers(-25, 26))
    return Image.merge("HSV", [hue.point(lambda value: (value + shift) % 256), *bands]).convert("RGB")


def add_noise(image, random):
    pixels = np.asarray(image)
    return Image.fromarray(random.normal(pixels, image.width / 12).clip(0, 255).astype(np.uint8))


def combine_augmentations(image, random):
    names = [name for name in AUGMENTATIONS if name != "combined"]
    for index in np.sort(random.choice(len(names), random.integers(2, 4), replace=False)):
        image = AUGMENTATIONS[names[index]](image, random)
    return image


AUGMENTATIONS = {
    "mirror": lambda image, _: ImageOps.mirror(image),
    "90°": lambda image, random: image.rotate(90 * random.integers(1, 4), expand=True),
    "crop": crop_image,
    "rotate": lambda image, random: warp_image(image, random, angle=30, mode=random.choice(["constant", "reflect"])),
    "shift": lambda image, random: warp_image(image, random, shift=0.15, mode=random.choice(["constant", "nearest"])),
    "recolor": recolor_image,
    "blur": lambda image, random: image.filter(ImageFilter.GaussianBlur(random.uniform(0.002, 0.01) * image.width)),
    "noise": add_noise,
    "combined": combine_augmentations,
}


def compute_thumbnail(image):
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return variants.compute_thumbnail(np.asarray(Image.open(content)))


def find_groups(thumbnails, labels, side):
    order, pairs = np.random.default_rng(0).permutation(len(labels)), []
    for label in np.unique(labels):
        rows = order[labels[order] == label]
        pairs.append(rows[variants.match_thumbnails(thumbnails[rows], side)])
    return duplicates.find_connected_components(len(labels), np.concatenate(pairs))


def build_cases(directory):
    """Return the thumbnails and labels of the unchanged set, each augmentation and six variants, and the side."""
    split, random = load_unsplit_dataset(directory).dataset.train, np.random.default_rng(0)
    rows = random.permutation(len(split.labels))[:10_000]
    cases = {
        "unchanged": (np.stack([variants.compute_thumbnail(split.images[row]) for row in rows]), split.labels[rows])
    }
    images = [split.load_display_image(row, 128).convert("RGB") for row in rows[:200]]
    images = [ImageOps.contain(image, (128, 128)) if max(image.size) > 128 else image for image in images]
    labels, originals = split.labels[rows[:200]], list(map(compute_thumbnail, images))
    for name, augment in AUGMENTATIONS.items():
        augmented = [compute_thumbnail(augment(image, random)) for image in images]
        cases[name] = np.stack(originals + augmented), np.tile(labels, 2)
    augmented = [compute_thumbnail(combine_augmentations(image, random)) for image in images[:100] * 6]
    return cases | {"whole": (np.stack(augmented), np.tile(labels[:100], 6))}, min(split.images.shape[1:3])


def print_accuracy(name, cases, side):
    results = []
    for case, (thumbnails, labels) in cases.items():
        start = time.process_time()
        groups = find_groups(thumbnails, labels, side)
        milliseconds, sizes = 1000 * (time.process_time() - start) / len(labels), np.bincount(groups)
        if case == "unchanged":
            results.append(f"grouped {np.mean(sizes[groups] > 1):.1%} (largest {sizes.max()}, {milliseconds:.2f} ms)")
        else:
            copies = groups.reshape(6 if case == "whole" else 2, -1)
            results.append(f"{case} {(copies == copies[0]).all(axis=0).mean():.0%}")
    print(f"{name}: {', '.join(results)}, alone {np.mean(sizes[groups] == 1):.1%}", flush=True)


def print_scaling(thumbnails, side):
    """Time distinct pictures and pairs of variants. Each picture blends three thumbnails, in one of ten classes."""
    random = np.random.default_rng(0)
    for count in (10_000, 100_000):
        pictures = sum(
            np.rot90(thumbnails, turn, (1, 2))[random.integers(len(thumbnails), size=count)] // 3 for turn in range(3)
        )
        half, labels = count // 2, np.arange(count) % 10
        mirrored = np.concatenate([pictures[:half], np.roll(pictures[:half, :, ::-1], 3, axis=1)])
        for name, images in (("distinct images", pictures), ("images in pairs of variants", mirrored)):
            start = time.process_time()
            groups = find_groups(images, labels, side)
            recall = np.mean(groups[:half] == groups[half:])
            print(f"{count:,} {name}: {time.process_time() - start:.1f} s, paired {recall:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    for directory in arguments.directories:
        cases, side = build_cases(directory)
        print_accuracy(directory.name, cases, side)
        if arguments.scaling and directory == arguments.directories[0]:
            print_scaling(cases["unchanged"][0], side)


if __name__ == "__main__":
    main()
