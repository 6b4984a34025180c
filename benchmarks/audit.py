"""The audit on planted wrong labels, beside cleanlab on the same probabilities, and its time beside `train`.

    python benchmarks/audit.py DIRECTORY [--per-class N] [--seeds 30 31] [--time]

DIRECTORY has one subdirectory per class. A tenth of the labels is changed at random, in a copy.
cleanlab must be installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues

import ensemble


def copy_with_label_noise(source: Path, target: Path, per_class: int | None, noise_fraction: float, seed: int) -> Path:
    """Copy the images. The file name of each image with a changed label starts with "wrong"."""
    classes = sorted(path for path in source.iterdir() if path.is_dir())
    files = [
        (label, file) for label, directory in enumerate(classes) for file in sorted(directory.iterdir())[:per_class]
    ]
    random = np.random.default_rng(seed)
    changed = set(random.choice(len(files), round(noise_fraction * len(files)), replace=False).tolist())
    for index, (label, file) in enumerate(files):
        shift = random.integers(1, len(classes)) if index in changed else 0
        directory = target / classes[(label + shift) % len(classes)].name
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"{'wrong' if shift else 'right'}-{index}{file.suffix}")
    return target


def format_audit_row(title: str, data: Path) -> str:
    audit = ensemble.audit(data, logs=data.parent / "logs", quiet=True)
    folds = audit.folds
    is_mislabeled = np.array([Path(source).name.startswith("wrong") for source in folds.sources])
    audit_indices = [finding.index for finding in audit.wrong_labels]
    cleanlab_indices = np.flatnonzero(find_label_issues(folds.labels, folds.combined, n_jobs=1))
    cells = [f"{is_mislabeled[indices].sum()} among {len(indices)}" for indices in (audit_indices, cleanlab_indices)]
    return f"| {title} | {is_mislabeled.sum()} of {len(is_mislabeled):,} | {' | '.join(cells)} |"


def time_command(directory: Path, *command_line: object) -> float:
    """With an empty cache, so that each command passes every image through the backbones."""
    hub = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    environment = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=directory), "HF_HOME": hub}
    command, start_time = [sys.executable, "-m", "ensemble", *map(str, command_line)], time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--seeds", type=int, nargs="*", default=[30, 31], help="The rule was chosen on those below 30.")
    parser.add_argument("--time", action="store_true", help="Time `audit` and `train`, in place of counting.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)

        def create_noisy_copy(noise_fraction: float, seed: int) -> Path:
            return copy_with_label_noise(
                options.directory, directory / f"{noise_fraction}-{seed}", options.per_class, noise_fraction, seed
            )

        if options.time:
            data = create_noisy_copy(0.1, options.seeds[0])
            train, audit = time_command(directory, "train", "--data", data), time_command(directory, "audit", data)
            print(f"train {train:.1f} s, audit {audit:.1f} s: {audit / train:.2f} times as long")
            return
        print("| labels | wrong | found among named: audit | cleanlab |\n|---|---|---|---|")
        for seed in options.seeds:
            print(format_audit_row(f"changed with seed {seed}", create_noisy_copy(0.1, seed)), flush=True)
        print(format_audit_row("as they are", create_noisy_copy(0, 0)))


if __name__ == "__main__":
    main()
