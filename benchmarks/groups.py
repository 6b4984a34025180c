"""Reported accuracy against accuracy on new images, with and without group detection.

    python benchmarks/groups.py DIRECTORY [--parts signs grocery ...] [--model MODEL] [--seeds N]

DIRECTORY holds signs, grocery, flowers and cifar10, each with train/ and test/. A run is given only a random 90% of
train/, because splits depend on content and not on --seed, and test/ provides the new images.

signs, grocery      real groups
augmented           100 flowers in six variants each, with shuffled names. Each new image is one variant of a flower.
flowers, cifar10    independent images, at most --per-class of each class
scaling             CPU time of sequence detection in 10,000 and 100,000 frames that pan across the flowers
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from variants import combine_augmentations

import ensemble
from ensemble.data.decoded_images import decode_for_new_run
from ensemble.data.grouping.sequences import find_sequence_pairs
from ensemble.data.readers.dispatch import read_source
from ensemble.options import NO_GROUPING, DataOptions

PARTS = ("signs", "grocery", "augmented", "flowers", "cifar10", "scaling")


def link_subsample(source: Path, output_directory: Path, seed: int, fraction: float, per_class: int) -> Path:
    rng = np.random.default_rng(seed)
    for label in sorted(source.iterdir()):
        (output_directory / label.name).mkdir(parents=True)
        files = sorted(label.iterdir())[:per_class]
        for index in rng.permutation(len(files))[: round(fraction * len(files))]:
            (output_directory / label.name / files[index].name).symlink_to(files[index])
    return output_directory


def write_variants(source: Path, output_directory: Path, seed: int, per_class: int, variant_count: int) -> Path:
    rng = np.random.default_rng(seed)
    for label in sorted(source.iterdir()):
        (output_directory / label.name).mkdir(parents=True)
        files = sorted(label.iterdir())
        for index in rng.permutation(len(files))[:per_class].repeat(variant_count):
            variant = combine_augmentations(Image.open(files[index]).convert("RGB"), rng)
            variant.save(output_directory / label.name / f"{rng.integers(10**12)}.jpg", quality=90)
    return output_directory


def measure_run(directory: Path, train: Path, new: Path, model: str | None, detect: bool) -> tuple[float, ...]:
    """Return the reported accuracy, the accuracy on `new`, and the fractions of images in groups and in training."""
    directories = {"checkpoints": directory / "checkpoints", "logs": directory / "logs"}
    group_column = None if detect else NO_GROUPING
    trained = ensemble.train(train, model=model, group_column=group_column, quiet=True, **directories)
    data = json.loads((directory / "checkpoints" / trained.run / "run.json").read_text())["data"]
    counts = np.array([data["groups"]["image_count"] if data["groups"] else 0, data["sizes"]["train"]])
    return trained.result.accuracy, trained.evaluate(new, report=False).accuracy, *counts / sum(data["sizes"].values())


def benchmark_accuracy(directory: Path, part: str, arguments: argparse.Namespace) -> None:
    source = arguments.sets.absolute() / ("flowers" if part == "augmented" else part)
    seeds = range(arguments.seeds)
    if part == "augmented":
        new = write_variants(source / "test", directory / "new", 0, arguments.per_class, 1)
        subsets = [write_variants(source / "train", directory / f"seed{seed}", seed, 20, 6) for seed in seeds]
    else:
        new = link_subsample(source / "test", directory / "new", 0, 1, arguments.per_class)
        subsets = [
            link_subsample(source / "train", directory / f"seed{seed}", seed, 0.9, arguments.per_class)
            for seed in seeds
        ]
    for detect in (False, True):
        results = 100 * np.array([measure_run(directory, train, new, arguments.model, detect) for train in subsets])
        (reported, actual, grouped, trained), gaps = results.mean(0), results[:, 0] - results[:, 1]
        print(
            f"{part:10} detection {'on ' if detect else 'off'}  reported {reported:5.1f}%  new images {actual:5.1f}%  "
            f"gap {gaps.mean():+5.1f} ({gaps.min():+.1f} to {gaps.max():+.1f})  grouped {grouped:5.1f}%  "
            f"in training {trained:.0f}%",
            flush=True,
        )


def benchmark_scaling(flowers: Path) -> None:
    """Time the worst case, in which every image is part of a sequence."""
    photos = [np.asarray(Image.open(file).convert("RGB").resize((128, 128))) for file in sorted(flowers.glob("*/*"))]
    for count in (10_000, 100_000):
        indices, offsets = np.divmod(np.arange(count), 100)
        corners = zip(indices % len(photos), offsets // 10, offsets % 10, strict=True)
        frames = np.stack([photos[index][top : top + 64, left : left + 64] for index, top, left in corners])
        raw = read_source((frames, indices % 10), DataOptions())
        decoded = decode_for_new_run(raw, DataOptions(), None, None, None)
        start_time = time.process_time()
        pair_count = len(find_sequence_pairs(decoded))
        print(f"{count:7,} images  {pair_count:6,} links  {time.process_time() - start_time:5.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", help="a value of train's --model")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--per-class", type=int, default=200, help="use the first N images of each class")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as temporary:
            if part == "scaling":
                benchmark_scaling(arguments.sets / "flowers" / "train")
            else:
                benchmark_accuracy(Path(temporary), part, arguments)


if __name__ == "__main__":
    main()
