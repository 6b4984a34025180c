"""Every way to build, combine and shrink an ensemble, on MNIST and Fashion-MNIST, as one Markdown table.

    python benchmarks/methods.py [--fashion DATA] [--folder DIR]

Existing runs in DIR are reused.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ensemble
from ensemble.runs.root import list_run_names, open_run

COMBINER_OPTIONS: dict[str, dict[str, Any]] = {
    "mean (the default)": {},
    "`--combine logits`": {"combine": "logits"},
    "`--combine vote`": {"combine": "vote"},
    "`--combine greedy`": {"combine": "greedy"},
    "greedy, `--all-checkpoints`": {"combine": "greedy", "all_checkpoints": True},
    "greedy, `--max-members 2`": {"combine": "greedy", "max_members": 2},
    "`--calibrate`": {"calibrate": True},
}
TRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "`--bagging`": {"bagging": True},
    "`--cycles 5`: one member's cost": {"cycles": 5},
    "`--model fast --model dnn --members 2`": {"model": ["fast", "dnn"], "members": 2},
}


def format_metrics(accuracy: float, nll: float, ece: float, **_others: float) -> str:
    return f"{accuracy:.2%} / {nll:.4f} / {ece:.4f}"


def iter_method_results(name: str, data: str, unfamiliar: str, directory: Path) -> Iterator[tuple[str, str]]:
    directories: dict[str, Any] = {"checkpoints": directory / "checkpoints", "logs": directory / "logs"}

    def train_run(run: str, **options: Any) -> ensemble.Ensemble:
        return ensemble.train(data, run=run, resume_or_start=True, threads=1, quiet=True, **options, **directories)

    def format_result(loaded: ensemble.Ensemble, **options: Any) -> str:
        result = loaded.evaluate(report=False, **options) if options or not loaded.result else loaded.result
        out_of_bag_text = f", out of bag {result.out_of_bag_accuracy:.2%}" if result.out_of_bag_accuracy else ""
        return format_metrics(**result.ensemble) + out_of_bag_text

    baseline = train_run(name)
    assert baseline.result is not None
    yield "mean member", format_metrics(**baseline.result.member_mean)
    for method, options in COMBINER_OPTIONS.items():
        yield method, format_result(baseline, **options)
    for index, (method, options) in enumerate(TRAINING_OPTIONS.items()):
        yield method, format_result(train_run(f"{name}-{index}", **options))
    if f"{name}-student" not in list_run_names(directories["checkpoints"]):
        ensemble.distill(name, as_=f"{name}-student", threads=1, quiet=True, **directories)
    yield "`distill`", format_result(train_run(f"{name}-student"))
    student = open_run(directories["checkpoints"], f"{name}-student").config.models[0].recipe
    no_teacher_options = {"members": 1, "steps": student.steps, "batch_size": student.batch_size, "dropout": 0.0}
    yield (
        "the student's recipe without a teacher",
        format_result(train_run(f"{name}-alone", **no_teacher_options, **vars(student.augmentation))),
    )
    for requested_coverage in (0.9, 0.99):
        coverage = baseline.evaluate(coverage=requested_coverage, report=False).coverage or {}
        yield (
            f"`--coverage {requested_coverage}`: covered, labels a set",
            f"{coverage['covered']:.2%}, {coverage['mean_set_size']:.2f}",
        )
    aurocs = baseline.evaluate(unfamiliar=unfamiliar, report=False).unfamiliar or {}
    yield "`--unfamiliar` the other set: AUROC by " + ", ".join(aurocs), ", ".join(f"{a:.4f}" for a in aurocs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion", default="fashion-mnist", help="a directory with Fashion-MNIST, to avoid the download"
    )
    parser.add_argument("--folder", dest="directory", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.directory or Path(temporary)
        print("| accuracy / NLL / ECE | MNIST | Fashion-MNIST |\n|---|---|---|")
        columns = (
            iter_method_results("default-0", "mnist", arguments.fashion, directory),
            iter_method_results("fashion", arguments.fashion, "mnist", directory),
        )
        for (method, mnist_cell), (_, fashion_cell) in zip(*columns, strict=True):
            print(f"| {method} | {mnist_cell} | {fashion_cell} |", flush=True)


if __name__ == "__main__":
    main()
