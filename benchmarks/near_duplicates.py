"""Recall, false matches and scaling of near-duplicate detection.

python benchmarks/near_duplicates.py DIRECTORY... [--pairs OUTPUT_DIRECTORY]

Each directory is a labeled image set. Real sets contain true duplicates, so --pairs draws the detected pairs.
Recall and false matches are those of `evaluate --data`, which matches new images against a run's perceptual hashes.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from ensemble.data import SPLITS, UnsplitDataset, duplicates, load_dataset, load_evaluation_set, load_unsplit_dataset

SAMPLE_COUNT = 2000
FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS, Image.Resampling.BOX)


def write_near_duplicates(unsplit: UnsplitDataset, rows: np.ndarray, directory: Path) -> Path:
    """Save each image at half to full size, with a JPEG quality of 60 to 95."""
    random, images = np.random.default_rng(0), unsplit.dataset.train
    for row in rows.tolist():
        image, scale = images.load_display_image(row, 10_000), random.uniform(0.5, 1)
        image = image.resize((round(image.width * scale), round(image.height * scale)), random.choice(FILTERS))
        path = directory / unsplit.dataset.classes[images.labels[row]] / f"{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=int(random.integers(60, 96)))
    return directory


def draw_pairs(unsplit: UnsplitDataset, path: Path) -> None:
    sheet = Image.new("RGB", (6 * 200, -(-len(unsplit.duplicate_groups[:120]) // 6) * 100), "white")
    for index, rows in enumerate(unsplit.duplicate_groups[:120]):
        for column, row in enumerate(rows[:2]):
            sheet.paste(
                unsplit.dataset.train.load_display_image(row).resize((96, 96)),
                (index % 6 * 200 + column * 96, index // 6 * 100),
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def measure_matching(directory: Path, temporary_directory: Path, output_directory: Path | None) -> np.ndarray:
    unsplit, run = load_unsplit_dataset(directory), load_dataset(directory)
    keys, stored = unsplit.dataset.train.keys, (run.preprocessing, run.classes, run.split_assignment)
    random = np.random.default_rng(0)
    train_rows = random.permutation(np.flatnonzero(np.isin(keys, run.train.keys)))[:SAMPLE_COUNT]
    test_rows = random.permutation(np.flatnonzero(np.isin(keys, run.test.keys)))[:SAMPLE_COUNT]
    evaluated = load_evaluation_set(
        write_near_duplicates(unsplit, np.concatenate([train_rows, test_rows]), temporary_directory), *stored
    ).split
    scored = np.array([int(Path(source).stem) for source in evaluated.sources])
    grouped_count = sum(len(set(keys[rows])) - 1 for rows in unsplit.duplicate_groups)
    print(
        f"{directory.name:10} {len(keys):7,} images"
        f" | recall: {1 - np.isin(train_rows, scored).mean():7.2%} of {len(train_rows):,}"
        f" | false matches: {1 - np.isin(test_rows, scored).mean():5.2%} of {len(test_rows):,}"
        f" | the set's own images grouped with another: {grouped_count} ({grouped_count / len(keys):.3%})"
    )
    if output_directory and unsplit.duplicate_groups:
        draw_pairs(unsplit, output_directory / f"{directory.name}.png")
    return np.concatenate([run.get_split(name).images[:] for name in SPLITS])


def time_search(images: np.ndarray) -> None:
    """Time the search on up to 100,000 distinct images, made by rotating `images` in four ways."""
    side = min(images.shape[1:3])
    square = images[:, :side, :side]
    rotated = np.concatenate([np.rot90(square, turns, (1, 2))[: 100_000 // 4] for turns in range(4)])
    seconds = []
    for count in (len(rotated) // 10, len(rotated)):
        times = [time.process_time()]
        thumbnails = duplicates.compute_thumbnails(
            rotated[:count], np.arange(count, dtype=np.uint64), np.full(count, side)
        )
        duplicates.find_near_duplicates(thumbnails, np.zeros(count, int))
        times.append(time.process_time())
        hashes = duplicates.compute_perceptual_hashes(thumbnails)
        times.append(time.process_time())
        duplicates.match_hashes(thumbnails, hashes)
        seconds.append(np.diff([*times, time.process_time()]))
        print(
            "{:7,} images, CPU time: search {:.2f} s, hashing {:.2f} s, matching {:.2f} s".format(count, *seconds[-1])
        )
    print(
        "Time ratio at ten times the images: search {:.1f}, hashing {:.1f}, matching {:.1f}".format(
            *seconds[1] / seconds[0]
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--pairs", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = temporary
        sets = [
            measure_matching(directory_path, Path(temporary, str(index)), arguments.pairs)
            for index, directory_path in enumerate(arguments.directories)
        ]
    time_search(max(sets, key=len))


if __name__ == "__main__":
    main()
