"""The main commands and Python calls on a set, and on a tenth of it. Every size starts with an empty cache.

python benchmarks/scaling.py DIRECTORY [FLAGS OF train ...]

DIRECTORY holds train/ and test/, with one subdirectory per class. A Python call is timed once TensorFlow is imported.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from commands import run_cli
from huggingface_hub import constants
from photos import create_subset

import ensemble


def list_commands(data: Path, flags: list[str]) -> dict[str, list[Any]]:
    run = ["--run", "first"]
    return {
        "data": ["data", data],
        "train": ["train", "--data", data, *run, *flags],
        "train, another seed": ["train", "--data", data, "--seed", 1, *flags],
        "train --init-from": ["train", "--init-from", "first", *flags],
        "evaluate": ["evaluate", *run],
        "evaluate --data": ["evaluate", *run, "--data", data / "test"],
        "predict": ["predict", data / "test", *run, "--out", "labels.csv"],
        "distill": ["distill", *run],
        "export": ["export", *run, "--out", "model.keras"],
        "checkpoints verify": ["checkpoints", "verify", *run],
    }


def list_python_calls(data: Path, directory: Path) -> dict[str, Callable[[], object]]:
    load = partial(ensemble.load, "first", checkpoints=directory / "checkpoints", logs=directory / "logs")
    loaded, images = load(), sorted((data / "test").glob("*/*"))
    loaded.predict(images[:64])  # which imports and compiles
    return {
        "load": load,
        "Ensemble.evaluate": loaded.evaluate,
        "Ensemble.predict, one image": partial(loaded.predict, images[0]),
        "Ensemble.export": partial(loaded.export, directory / "model.keras"),
    }


def time_commands(data: Path, directory: Path, flags: list[str]) -> dict[str, str]:
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    results = {}
    for name, command_line in list_commands(data, flags).items():
        result = run_cli(directory, *command_line)
        results[name] = f"{result.seconds:.1f} s, {result.megabytes / 1024:.1f} GB"
    return results


def time_python_calls(data: Path, directory: Path) -> dict[str, str]:
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    results = {}
    for name, call in list_python_calls(data, directory).items():
        start_time = time.perf_counter()
        call()
        results[name] = f"{time.perf_counter() - start_time:.2f} s"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photos", type=Path)
    arguments, flags = parser.parse_known_args()
    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # it would move with XDG_CACHE_HOME
    with tempfile.TemporaryDirectory() as temporary:
        root, full_set = Path(temporary), arguments.photos.absolute()
        tenth = create_subset(full_set, lambda _, count: count // 10, root / "photos")
        sizes = [(tenth, root / "tenth"), (full_set, root / "whole")]
        # The commands come first, since a child would inherit this process's peak memory.
        columns = [time_commands(*paths, flags) for paths in sizes]
        columns = [column | time_python_calls(*paths) for column, paths in zip(columns, sizes, strict=True)]
    for name in columns[0]:
        print(f"| `{name}` | {columns[0][name]} | {columns[1][name]} |")


if __name__ == "__main__":
    main()
