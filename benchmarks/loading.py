"""How fast data loads: directories, archives and Parquet against Keras, CSV files, and ten times the data.

python benchmarks/loading.py PHOTOS [SMALL] [--digits 30000] [--large 40]

PHOTOS and SMALL are directories of JPEG files with one subdirectory per class.
The 12-megapixel files are mosaics of PHOTOS.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageChops

from ensemble.data import DataOptions, load_dataset

REPEATS = 2
PHOTO_SIDE = 160
PEAK_MEMORY_SCRIPT = (
    "import resource, sys, ensemble.data; ensemble.data.load_dataset(sys.argv[1]); "
    "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)"
)


def write_digits(directory: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / str(label) / f"{index}.png")
    return directory


def write_large_photos(directory: Path, photos: list[Path], count: int) -> Path:
    """Write 4,000 × 3,000 JPEG files of about 3 MB with sensor noise, like those of a phone camera."""
    random = np.random.default_rng(0)
    noise = Image.fromarray(random.normal(128, 4, (3000, 4000)).astype(np.uint8)).convert("RGB")
    for index in range(count):
        mosaic = Image.new("RGB", (1000, 750))
        for tile_index, photo_index in enumerate(random.integers(len(photos), size=12)):
            mosaic.paste(
                Image.open(photos[photo_index]).resize((250, 250)), (tile_index % 4 * 250, tile_index // 4 * 250)
            )
        path = directory / str(index % 2) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        ImageChops.add(mosaic.resize(noise.size), noise, offset=-128).save(path, quality=90)
    return directory


def create_containers(directory: Path) -> dict[str, Path]:
    paths = sorted(directory.glob("*/*"))
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": None} for path in paths],
        "label": [path.parent.name for path in paths],
    }
    pq.write_table(pa.table(columns), directory.with_suffix(".parquet"), row_group_size=100)
    archives = {
        format_name: Path(shutil.make_archive(str(directory), format_name, directory))
        for format_name in ("zip", "gztar")
    }
    return {
        "directory": directory,
        "zip": archives["zip"],
        "tar.gz": archives["gztar"],
        "Parquet": directory.with_suffix(".parquet"),
    }


def write_csv(path: Path, images: np.ndarray, labels: np.ndarray, fractions: bool = False) -> Path:
    formatted_values = np.array([str(value / 255 if fractions else value) for value in range(256)], object)
    with path.open("w") as file:
        print("label", *(f"pixel{index}" for index in range(images[0].size)), sep=",", file=file)
        for image, label in zip(images, labels, strict=True):
            print(label, ",".join(formatted_values[image.ravel()]), sep=",", file=file)
    return path


class Timing(NamedTuple):
    clock: float
    cpu: float


def time_fastest_repeat(function: Callable[[], object], setup: Callable[[], object] = lambda: None) -> Timing:
    times = []
    for _ in range(REPEATS):
        setup()
        clock, cpu = time.perf_counter(), time.process_time()
        function()
        times.append(Timing(time.perf_counter() - clock, time.process_time() - cpu))
    return min(times)


def clear_cache() -> None:
    shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)


def time_cold_load(source: Path, side: int | None = None) -> Timing:
    return time_fastest_repeat(lambda: load_dataset(source, options=DataOptions(image_size=side)), clear_cache)


def time_keras_epoch(directory: Path, side: int, **settings: object) -> Timing:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import keras

    def iterate_epoch() -> None:
        for _ in keras.utils.image_dataset_from_directory(
            directory, image_size=(side, side), verbose=False, **settings
        ):
            pass

    return time_fastest_repeat(iterate_epoch)


def compare_with_keras(
    name: str, paths_by_format: dict[str, Path], side: int, **keras_settings: object
) -> dict[str, Timing]:
    directory = paths_by_format["directory"]
    keras_timing = time_keras_epoch(directory, side, **keras_settings)
    print(
        f"\n{len(list(directory.glob('*/*'))):,} {name}, at {side} pixels\n"
        f"  one Keras epoch {keras_timing.clock:6.2f} s"
    )
    first = {format_name: time_cold_load(path, side) for format_name, path in paths_by_format.items()}
    load_again = partial(load_dataset, directory, options=DataOptions(image_size=side))
    load_again()
    for format_name, timing in (first | {"directory, cached": time_fastest_repeat(load_again)}).items():
        ratios = f"{keras_timing.clock / timing.clock:4.1f}× as fast, {keras_timing.cpu / timing.cpu:4.1f}× by CPU time"
        print(f"  {format_name:17} {timing.clock:6.2f} s  {ratios}")
    return first


def measure_peak_megabytes(source: Path) -> int:
    clear_cache()
    # A shell in between, since a child inherits its parent's peak.
    return int(
        subprocess.check_output(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", PEAK_MEMORY_SCRIPT, source])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("small", type=Path, nargs="?", help="images of 32 pixels, such as CIFAR-10's")
    parser.add_argument("--digits", type=int, default=30_000)
    parser.add_argument("--large", type=int, default=40)
    arguments = parser.parse_args()
    mnist = load_dataset("mnist")
    images = np.concatenate([mnist.train.images, mnist.validation.images])
    labels = np.concatenate([mnist.train.labels, mnist.validation.labels])

    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        print(f"Whole loads with an empty cache, the best of {REPEATS}")
        count = arguments.digits
        digits = create_containers(write_digits(root / "all", images[:count], labels[:count]))
        # The same channels, and the large batches at which Keras is fastest on digits.
        seconds = compare_with_keras("MNIST digits as PNG", digits, 28, color_mode="grayscale", batch_size=256)
        if arguments.small:
            compare_with_keras("small JPEGs", {"directory": arguments.small}, 32, batch_size=256)
        compare_with_keras("photographs", {"directory": arguments.photos}, 64)
        compare_with_keras(
            "photographs", create_containers(shutil.copytree(arguments.photos, root / "photos")), PHOTO_SIDE
        )
        large = write_large_photos(root / "large", sorted(arguments.photos.glob("*/*")), arguments.large)
        compare_with_keras("photographs of 12 megapixels", create_containers(large), PHOTO_SIDE)

        print(f"\nCSV of {len(images):,} digits")
        print(f"  whole numbers     {time_cold_load(write_csv(root / 'whole.csv', images, labels)).clock:6.2f} s")
        digits["CSV"] = write_csv(root / "all.csv", images, labels, fractions=True)
        seconds["CSV"] = time_cold_load(digits["CSV"])
        print(f"  fractions         {seconds['CSV'].clock:6.2f} s")

        print("\nTen times the digits")
        tenth = create_containers(write_digits(root / "tenth", images[: count // 10], labels[: count // 10]))
        tenth["CSV"] = write_csv(root / "tenth.csv", images[:6000], labels[:6000], fractions=True)
        for format_name, path in digits.items():
            growth = seconds[format_name].clock / time_cold_load(tenth[format_name]).clock
            memory = f"{measure_peak_megabytes(tenth[format_name])} to {measure_peak_megabytes(path)} MB"
            print(f"  {format_name:17} {growth:4.1f}× as long, and from {memory}")


if __name__ == "__main__":
    main()
