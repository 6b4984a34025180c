"""Test accuracy of whole commands. Each is run once, and every run is printed.

python benchmarks/accuracy.py textbook|few|fashion|best|best-cifar ... [--fashion DATA] [--cifar DATA] [--folder DIR]
"""

import argparse
import tempfile
from pathlib import Path

from commands import run_cli, train_and_print
from loading import write_digits

from ensemble.data import load_dataset
from ensemble.models.builtins import TEXTBOOK_MODELS


def benchmark_small_digit_set(directory: Path) -> None:
    train = load_dataset("mnist").train
    train_and_print(
        directory, "few", "--data", write_digits(directory / "digits", train.images[:200], train.labels[:200])
    )
    report = run_cli(directory, "evaluate", "--run", "few", "--data", "mnist", "--json").json
    print(f"  on MNIST's {report['examples']:,} test images: {report['ensemble']['accuracy']:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=["textbook", "few", "fashion", "best", "best-cifar"])
    parser.add_argument(
        "--fashion", default="fashion-mnist", help="a directory with Fashion-MNIST, to avoid the download"
    )
    parser.add_argument("--cifar", default="cifar10", help="a directory with CIFAR-10")
    parser.add_argument("--folder", dest="directory", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    fashion = ["--data", arguments.fashion]
    best = ["--model", "best"]
    flags_by_benchmark = {"fashion": fashion, "best": best, "best-cifar": [*best, "--data", arguments.cifar]}
    with tempfile.TemporaryDirectory() as temporary:
        directory = (arguments.directory or Path(temporary)).absolute()
        for benchmark_name in arguments.what:
            if benchmark_name == "textbook":
                for model in TEXTBOOK_MODELS:
                    train_and_print(directory, model, "--model", model, "--members", 1, "--threads", 1)
            elif benchmark_name == "few":
                benchmark_small_digit_set(directory)
            else:
                train_and_print(directory, benchmark_name, *flags_by_benchmark[benchmark_name])


if __name__ == "__main__":
    main()
