"""Overheads outside training: start-up, stopping, saving, logging, listing and evaluation, and how they scale.

python benchmarks/overheads.py [NAME ...]
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import numpy as np
from commands import ENSEMBLE, measure_command, run_cli

from ensemble.data import load_dataset
from ensemble.runs.run import Run

# Runs the CLI and exits at the first training step.
FIRST_STEP = """
import os
from ensemble.cli import main
from ensemble.reporting.terminal.progress import ConsoleListener
ConsoleListener.__call__ = lambda self, event: getattr(event, "latest_metrics", None) and os._exit(0)
main()
"""
# Runs the CLI, then prints the CPU time of the named methods and of the whole process.
CPU_FRACTION_SCRIPT = """
import atexit, time
from {module} import {owner}
from ensemble.cli import main
spent = [0.0]
def timed(function):
    def wrapper(*arguments, **options):
        start_time = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            spent[0] += time.thread_time() - start_time
    return wrapper
for name in {names}:
    setattr({owner}, name, timed(getattr({owner}, name)))
start_time = time.process_time()
atexit.register(lambda: print(spent[0], time.process_time() - start_time))
main()
"""


def time_fastest_repeat(command: list[object], directory: Path, repeats: int = 3) -> float:
    return min(measure_command(command, directory).seconds for _ in range(repeats))


def benchmark_startup(directory: Path) -> None:
    print(f"--help: {time_fastest_repeat([*ENSEMBLE, '--help'], directory):.2f} s")
    imported = time_fastest_repeat([sys.executable, "-c", "import os, tensorflow; os._exit(0)"], directory)
    print(f"importing TensorFlow: {imported:.1f} s")
    for members in (5, 50):
        run = ["--run", f"members-{members}"]
        result = run_cli(directory, "train", *run, "--members", members, "--steps", 20, "--save-every", 20)
        train = [sys.executable, "-c", FIRST_STEP, "train"]
        fresh = time_fastest_repeat([*train, "--members", members], directory) - imported
        resumed = time_fastest_repeat([*train, *run, "--resume", "--steps", 200], directory, 2) - imported
        print(f"{members} members: first step {fresh:+.1f} s after that, resumed {resumed:+.1f} s")
        print(f"{members} members, 20 steps: {result.seconds:.1f} s, {result.megabytes:.0f} MB")


def benchmark_stop(directory: Path) -> None:
    process = subprocess.Popen([*ENSEMBLE, "train", "--model", "classic"], cwd=directory, stdout=subprocess.DEVNULL)
    time.sleep(12)
    process.send_signal(signal.SIGTERM)
    print(f"SIGTERM to exit, classic: {timeit.timeit(process.wait, number=1):.1f} s, exit code {process.returncode}")


def _measure_cpu_fraction(directory: Path, module: str, owner: str, names: list[str], *flags: object) -> str:
    script = CPU_FRACTION_SCRIPT.format(module=module, owner=owner, names=names)
    function_seconds, total = map(
        float, measure_command([sys.executable, "-c", script, "train", *flags], directory).output.split()[-2:]
    )
    return f"{function_seconds:.2f} of {total:.0f} CPU seconds, {function_seconds / total:.2%}"


def benchmark_saving(directory: Path) -> None:
    flags = ["--model", "classic", "--members", 2, "--steps", 500, "--save-every", 500]
    print(
        "saving, reading back and pruning, classic:",
        _measure_cpu_fraction(directory, "ensemble.runs.run", "Run", ["save", "read_checkpoint", "prune"], *flags),
    )


def benchmark_logging(directory: Path) -> None:
    print(
        "logging, default run:",
        _measure_cpu_fraction(
            directory, "ensemble.reporting.tensorboard.listener", "TensorBoardListener", ["__call__"]
        ),
    )


def benchmark_listing(directory: Path) -> None:
    run_cli(
        directory, "train", "--run", "many", "--model", "softmax", "--steps", 1, "--keep", 0, "--checkpoints", "many"
    )
    run = Run(directory / "many/many")
    for member in range(5):
        first = run.read_checkpoint(member, 1)
        for step in range(2, 401):
            run.save(replace(first, step=step))
    run_cli(directory, "train", "--resume", "--steps", 401, "--checkpoints", "many")
    for command_line in (["runs"], ["checkpoints", "list"], ["checkpoints", "list", "--json"]):
        seconds = time_fastest_repeat([*ENSEMBLE, *command_line, "--checkpoints", "many"], directory)
        print(f"{' '.join(command_line)} with {len(run.list_stored_keys()):,} checkpoints: {seconds:.2f} s")


def benchmark_evaluation(directory: Path) -> None:
    test = load_dataset("mnist").test
    np.savez(directory / "large.npz", x=np.tile(test.images, (10, 1, 1, 1)), y=np.tile(test.labels, 10))
    for run, members, data in (("five", 5, []), ("fifty", 50, []), ("five", 5, ["--data", "large.npz"])):
        name = f"members-{members}"
        if not (directory / "checkpoints" / name).exists():
            run_cli(directory, "train", "--run", name, "--members", members, "--steps", 20, "--save-every", 20)
        result = run_cli(directory, "evaluate", "--run", name, "--json", *data)
        size = (directory / result.json["report"]).stat().st_size / 1e6
        print(f"evaluate, {run} members, {result.json['examples']:,} examples: {result.seconds:.1f} s, {size:.2f} MB")


def benchmark_prediction(directory: Path) -> None:
    run_cli(directory, "train", "--run", "linear", "--model", "softmax")
    for repeat_count in (10, 100):
        np.save(directory / "images.npy", np.tile(load_dataset("mnist").test.images, (repeat_count, 1, 1, 1)))
        result = run_cli(directory, "predict", "images.npy", "--run", "linear", "--out", "labels.csv")
        print(
            f"predict {repeat_count * 10_000:,} images, 5 softmax members: "
            f"{result.seconds:.1f} s, {result.megabytes:.0f} MB"
        )


def main() -> None:
    benchmarks = {
        "starting": benchmark_startup, "stopping": benchmark_stop, "saving": benchmark_saving,
        "logging": benchmark_logging, "listing": benchmark_listing, "evaluating": benchmark_evaluation,
        "predicting": benchmark_prediction,
    }  # fmt: skip
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(benchmarks))
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().names or benchmarks:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
