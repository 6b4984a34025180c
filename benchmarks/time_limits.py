"""Test accuracy and the whole command's time against --time-limit, as a table and a plot.

    python benchmarks/time_limits.py DATA=15s,45s,2m ... [--plot FILE.png] [--folder DIR]

Every run starts with an empty cache. Results that DIR already holds are used as they are.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from commands import ENSEMBLE, measure_command
from huggingface_hub.constants import HF_HOME

from ensemble.options import TrainOptions


def get_result(data: str, limit: str, directory: Path) -> dict[str, Any]:
    name = f"{Path(data).name}-{limit}"
    if not (stored := directory / f"{name}.json").exists():
        with tempfile.TemporaryDirectory() as cache:
            source = Path(data).absolute() if Path(data).exists() else data
            command = [*ENSEMBLE, "train", "--data", source, "--time-limit", limit, "--run", name, "--json"]
            run = measure_command(command, directory, XDG_CACHE_HOME=cache, HF_HOME=HF_HOME)
        stored.write_text(
            json.dumps(run.json | {"whole": run.seconds, "limit": TrainOptions(time_limit=limit).time_limit_seconds})
        )
    result = json.loads(stored.read_text())
    models = " and ".join(dict.fromkeys(member["model"] for member in result["members"]))
    plan = f"{len(result['members'])} of {models}, {result['step']:,} steps"
    plan += ", changed on the way" * ("--replan" in str(result["plain_command"]))
    metrics_text = f"{result['ensemble']['accuracy']:.2%} | {result['ensemble']['nll']:.4f}"
    print(
        f"| {Path(data).name} | {limit} | {result['whole'] / result['limit']:.0%} | {plan} | {metrics_text} |",
        flush=True,
    )
    return result


def plot_accuracy(results: dict[str, dict[str, dict[str, Any]]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 2.9), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        limits, scores = [run["limit"] for run in runs.values()], [run["ensemble"] for run in runs.values()]
        axes.fill_between(limits, *([100 * score["interval"][end] for score in scores] for end in (0, 1)), alpha=0.2)
        axes.semilogx(limits, [100 * score["accuracy"] for score in scores], "o-")
        axes.set(title=name, xlabel="--time-limit")
        axes.set_xticks(limits, list(runs))
        axes.minorticks_off()
    figure.axes[0].set_ylabel("Test accuracy in %, and 95% interval")
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", metavar="DATA=LIMITS")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--folder", dest="directory", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    print("| Set | Limit | Used | Members | Test accuracy | NLL |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        directory = (arguments.directory or Path(temporary)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        results = {
            Path(data).name: {limit: get_result(data, limit, directory) for limit in limits.split(",")}
            for data, _, limits in (argument.rpartition("=") for argument in arguments.sets)
        }
    if arguments.plot:
        plot_accuracy(results, arguments.plot)


if __name__ == "__main__":
    main()
