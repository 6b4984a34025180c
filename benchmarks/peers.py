"""This package and its peers on the same work: steps per second, time to accuracy, and prediction.

    pip install -r benchmarks/requirements.txt
    python benchmarks/peers.py [--torch-python PYTHON] [--rounds 3] [--float32] [--steps-only] [--folder DIR]

Each peer is tried with each of its settings in the first round, and keeps its fastest.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from commands import measure_command, train_and_print

from ensemble.data import load_dataset
from ensemble.system import count_usable_cores, get_cpu_name, has_cpu_bfloat16

CONTENDERS = Path(__file__).absolute().parent / "contenders"
STEPS = 50  # of each of five members, in one round
ENSEMBLE_STEPS = 250  # only this package saves (twice per member), which would dominate a shorter round
CLASSIC_STEPS = 5 * 11_000
QUICK = "--members 2 --steps 450 --batch-size 128 --learning-rate 0.012 --save-every 450"


def run_contender(
    python: str, script: str, *command_line: Any, directory: Path | None = None, **environment: str
) -> float:
    return float(
        measure_command([python, CONTENDERS / script, *command_line], directory, **environment).output.split()[-1]
    )


def list_peer_settings(data: Path, torch_python: str, bfloat16: bool) -> dict[str, dict[str, Any]]:
    fit = partial(run_contender, sys.executable, "keras_fit.py", data, STEPS)
    tuned, voting = (
        partial(run_contender, torch_python, f"torch_{name}.py", data, STEPS) for name in ("tuned", "ensemble")
    )
    types = {"float32": "float32"} | ({"bfloat16": "mixed_bfloat16"} if bfloat16 else {})
    return {
        "ensemble": {
            "defaults": partial(
                run_contender,
                sys.executable,
                "ensemble_train.py",
                data,
                ENSEMBLE_STEPS,
                "auto" if bfloat16 else "float32",
            )
        },
        "Keras fit": {"oneDNN off": partial(fit, "float32", 1, TF_ENABLE_ONEDNN_OPTS="0")}
        | {f"{name}, oneDNN, 10 steps a call": partial(fit, policy, 10) for name, policy in types.items()},
        "torchensemble": {f"n_jobs={jobs}": partial(voting, jobs) for jobs in sorted({1, count_usable_cores()})},
        "PyTorch by hand": {name: partial(tuned, name, count_usable_cores()) for name in types},
    }


def format_range(values: list[float], format_spec: str) -> str:
    return f"{statistics.median(values):{format_spec}} ({min(values):{format_spec}} to {max(values):{format_spec}})"


def compare_steps(directory: Path, torch_python: str, rounds: int, bfloat16: bool) -> float:
    """Return the seconds per step of Keras."""
    train, data = load_dataset("mnist").train, directory / "steps.npz"
    parts = {"train": slice(0, STEPS * 100), "val": slice(-200, -100), "test": slice(-100, None)}
    np.savez(data, **{f"x_{name}": train.images[rows, ..., 0] for name, rows in parts.items()},
             **{f"y_{name}": train.labels[rows] for name, rows in parts.items()})  # fmt: skip
    best, times = {}, {}
    for peer, settings in list_peer_settings(data, torch_python, bfloat16).items():
        seconds_by_setting = {name: run() for name, run in settings.items()}
        print(
            f"{peer}: " + "; ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in seconds_by_setting.items()),
            flush=True,
        )
        best[peer], times[peer] = (
            settings[min(seconds_by_setting, key=seconds_by_setting.__getitem__)],
            [min(seconds_by_setting.values())],
        )
    for _ in range(rounds - 1):
        for peer, run in best.items():
            times[peer].append(run())
    print(f"\nclassic, 5 members: ms for one step of one member, median and range of {rounds} rounds")
    for peer, seconds in times.items():
        ratios = [
            peer_value / ensemble_value for peer_value, ensemble_value in zip(seconds, times["ensemble"], strict=True)
        ]
        print(
            f"{peer:16} {format_range([duration * 1000 for duration in seconds], '.1f'):22} "
            f"speedup {format_range(ratios, '.2f')}×"
        )
    return statistics.median(times["Keras fit"])


def compare_time_to_accuracy(directory: Path, keras_seconds: float) -> None:
    print(f"\nAt that rate Keras needs {keras_seconds / 60:.0f} min for five classic members. Whole commands:")
    for name, flags in (("quick", QUICK.split()), ("default", [])):
        runs = [train_and_print(directory, f"{name}-{seed}", "--seed", seed, *flags) for seed in range(3)]
        accuracy = statistics.mean(run.json["ensemble"]["accuracy"] for run in runs)
        print(f"{name}: mean {accuracy:.3%} in 1/{format_range([keras_seconds / run.seconds for run in runs], '.0f')}")
    four, five = (train_and_print(directory, f"members-{count}", "--members", count).seconds for count in (4, 5))
    print(f"Five members take {five / four:.2f}× the time of four")


def compare_predicting(directory: Path, rounds: int) -> None:
    for members, run in ((5, "default-0"), (1, "alone")):
        if members == 1:
            train_and_print(directory, run, "--members", 1, "--steps", 50)
        predict = partial(run_contender, sys.executable, "prediction.py", run, directory=directory)
        pairs = [(predict("ensemble"), predict("keras")) for _ in range(rounds)]
        ensemble_value, peer_value = (format_range([pair[side] for pair in pairs], ".2f") for side in (0, 1))
        ratio = format_range([peer_value / ensemble_value for ensemble_value, peer_value in pairs], ".2f")
        print(
            f"Predicting 10,000 images with {members}: {ensemble_value} s against Keras's {peer_value} s; {ratio}×",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch and torchensemble")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--float32", action="store_true", help="leave bfloat16 unused on all sides")
    parser.add_argument("--steps-only", action="store_true")
    parser.add_argument("--folder", dest="directory", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    bfloat16 = has_cpu_bfloat16() and not arguments.float32
    print(f"{get_cpu_name()}, {count_usable_cores()} cores, {'with' if bfloat16 else 'without'} bfloat16")
    with tempfile.TemporaryDirectory() as temporary:
        directory = (arguments.directory or Path(temporary)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        keras_step = compare_steps(directory, arguments.torch_python, arguments.rounds, bfloat16)
        if not arguments.steps_only:
            compare_time_to_accuracy(directory, keras_step * CLASSIC_STEPS)
            compare_predicting(directory, arguments.rounds)


if __name__ == "__main__":
    main()
