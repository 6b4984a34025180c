"""The default command on photographs, beside `--model fast` and plain Keras. Whole commands are timed.

    python benchmarks/photos.py DIRECTORY [--parts default fast ...] [--per-class N]

DIRECTORY holds train/ and test/, with one subdirectory per class. The weights are downloaded before any clock starts.

default     the first run, with an empty cache, and a second one
float32     the same, as on a CPU without bfloat16
fast        --model fast
fine-tune   --fine-tune
predict     one image and --images of them, with the run of `default`
keras       transfer learning in plain Keras on our ConvNeXt's weights; frontier.py compares with fastai
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from commands import measure_command, run_cli, train_and_print
from huggingface_hub import constants
from PIL import Image

from ensemble.models.backbones.weights import RELEASE_NAMES, fetch_weights
from ensemble.system import count_usable_cores, get_cpu_name, has_cpu_bfloat16

CONTENDERS = Path(__file__).absolute().parent / "contenders"
FLAGS = {
    "default": [],
    "float32": ["--precision", "float32"],
    "fast": ["--model", "fast"],
    "fine-tune": ["--fine-tune"],
}
PARTS = (*FLAGS, "predict", "keras")


def create_subset(photos: Path, get_limit: Callable[[str, int], int], output_directory: Path) -> Path:
    """Link the first `get_limit(split_name, class_size)` images of each class."""
    for split in ("train", "test"):
        for label in (photos / split).iterdir():
            (output_directory / split / label.name).mkdir(parents=True)
            files = sorted(label.iterdir())
            for file in files[: get_limit(split, len(files))]:
                (output_directory / split / label.name / file.name).symlink_to(file)
    return output_directory


def benchmark_training(directory: Path, photos: Path, part: str) -> None:
    os.environ["XDG_CACHE_HOME"] = str(directory / f"cache-{part}")
    train_and_print(directory, part, "--data", photos, *FLAGS[part])
    if part in ("default", "float32"):
        train_and_print(directory, f"{part}-again", "--data", photos, "--seed", 1, *FLAGS[part])


def benchmark_prediction(directory: Path, photos: Path, count: int) -> None:
    """Rotate each image slightly, so that none is in the training split or the cache."""
    (directory / "new").mkdir()
    files = itertools.cycle(sorted(photos.glob("test/*/*")))
    for index, angle in enumerate(np.random.default_rng(0).uniform(-20, 20, count)):
        Image.open(next(files)).convert("RGB").rotate(angle).save(directory / "new" / f"{index}.jpg")
    for images, source in ((1, "new/0.jpg"), (count, "new")):
        result = run_cli(directory, "predict", source, "--run", "default", "--out", f"{images}.csv")
        print(f"predict on {images:<13,} {result.seconds:6.1f} s  {result.megabytes:5.0f} MB", flush=True)


def benchmark_keras(photos: Path) -> None:
    result = measure_command([sys.executable, CONTENDERS / "keras_transfer.py", photos, 128, "float32"])
    accuracy = float(result.output.split()[-1])
    print(f"{'keras':24} {accuracy:.2%}  {result.seconds:6.1f} s  {result.megabytes:5.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--per-class", type=int, help="train on the first N images of each class")
    parser.add_argument("--images", type=int, default=10_000, help="how many to predict")
    arguments = parser.parse_args()
    parts = arguments.parts
    if "predict" in parts and "default" not in parts:
        parser.error("predict needs the run of default")
    print(f"{get_cpu_name()}, {count_usable_cores()} cores, {'with' if has_cpu_bfloat16() else 'without'} bfloat16")
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # it would move with XDG_CACHE_HOME
    for name in RELEASE_NAMES:
        fetch_weights(name)
    with tempfile.TemporaryDirectory() as temporary:
        directory, photos = Path(temporary), arguments.photos.absolute()
        if arguments.per_class:
            photos = create_subset(
                photos, lambda split, count: arguments.per_class if split == "train" else count, directory / "photos"
            )
        for part in (part for part in FLAGS if part in parts):
            benchmark_training(directory, photos, part)
        if "predict" in parts:
            benchmark_prediction(directory, photos, arguments.images)
        if "keras" in parts:
            benchmark_keras(photos)


if __name__ == "__main__":
    main()
