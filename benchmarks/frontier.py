"""Test accuracy against the time of whole commands, with an empty feature cache, beside fastai on the same weights.

    pip install -r benchmarks/requirements.txt
    python benchmarks/frontier.py DIRECTORY... [--points default fastai ...] [--limits 15 60] [--torch-python PYTHON]
    python benchmarks/frontier.py --plot frontier.svg

Each DIRECTORY holds train/ and test/, with one subdirectory per class. Every point is saved in --results, where it
replaces an earlier measurement, and the table and the plot show all of them. --plot alone needs only matplotlib.

fastai            the reference: ConvNeXt at 160 pixels, one frozen epoch, with no backward pass through the backbone
fastai-norms      the same with fastai's default, which also trains the normalization layers
fastai-mobilenet  MobileNet at 168 pixels, frozen
fastai-tuned      ConvNeXt with fine_tune(2), which trains all layers
fastai-tuned-mobilenet  MobileNet with fine_tune(2)
mobilenet         --model mobilenet
half              --time-limit of half the time of `fastai`
default           no flags
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

from commands import measure_command, run_cli

FASTAI_SCRIPT = Path(__file__).absolute().parent / "contenders" / "fastai_tuning.py"
CONVNEXT, MOBILENET = "convnext_tiny.fb_in22k", "mobilenetv3_large_100.ra_in1k"
FASTAI_FLAGS = {
    "fastai": [CONVNEXT],
    "fastai-norms": [CONVNEXT, "--train-norms"],
    "fastai-mobilenet": [MOBILENET, "--side", 168],
    "fastai-tuned": [CONVNEXT, "--train-norms", "--unfrozen-epochs", 2, "--learning-rate", 2e-3],
    "fastai-tuned-mobilenet": [MOBILENET, "--side", 168, "--train-norms", "--unfrozen-epochs", 2],
}
COMMANDS = {"mobilenet": "`--model mobilenet`", "half": "`--time-limit` of half fastai's time", "default": "default"}
POINTS = (*FASTAI_FLAGS, *COMMANDS)
MIN_TIME_LIMIT = 10

Point = dict[str, float]
Results = dict[str, dict[str, Point]]  # by dataset name and point name


def download_weights() -> None:
    from huggingface_hub import constants, hf_hub_download

    from ensemble.models.backbones.weights import RELEASE_NAMES, fetch_weights

    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE  # it would move with XDG_CACHE_HOME
    for name in RELEASE_NAMES:
        fetch_weights(name)
    for model in (CONVNEXT, MOBILENET):  # timm reads the latest revision
        hf_hub_download(f"timm/{model}", "model.safetensors")


def measure_fastai(python: str, dataset: Path, name: str) -> Point:
    from ensemble.system import has_cpu_bfloat16

    command = [python, FASTAI_SCRIPT, dataset, *FASTAI_FLAGS[name], *["--bfloat16"] * has_cpu_bfloat16()]
    result = measure_command(command, HF_HUB_OFFLINE="1")
    return {"seconds": result.seconds, "accuracy": float(result.output.split()[-1]), "megabytes": result.megabytes}


def measure_ensemble(dataset: Path, *flags: object) -> Point:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        result = run_cli(Path(directory), "train", "--data", dataset, "--json", *flags)
    return {
        "seconds": result.seconds,
        "accuracy": result.json["ensemble"]["accuracy"],
        "best_member": max(member["accuracy"] for member in result.json["members"]),
        "megabytes": result.megabytes,
    }


def measure_point(python: str, dataset: Path, name: str, points: dict[str, Point]) -> Point:
    if name in FASTAI_FLAGS:
        return measure_fastai(python, dataset, name)
    if name == "half":
        if "fastai" not in points:
            sys.exit(f"The point half needs the point fastai on {dataset.name}.")
        name = f"{max(MIN_TIME_LIMIT, int(points['fastai']['seconds'] / 2))}s"
    flags = {"default": [], "mobilenet": ["--model", "mobilenet"]}
    return measure_ensemble(dataset, *flags.get(name, ["--time-limit", name]))


def compute_ratios(point: Point, reference: Point) -> tuple[float, float]:
    """Return the ratios of the times and of the error rates."""
    return point["seconds"] / reference["seconds"], (1 - point["accuracy"]) / max(1 - reference["accuracy"], 1e-9)


def print_table(results: Results) -> None:
    print("| Dataset | Command | Seconds | Accuracy | Best member | Time against fastai | Errors against fastai |")
    print("|---" * 7 + "|")
    for dataset, points in results.items():
        for name, point in sorted(points.items(), key=lambda item: (item[0] in FASTAI_FLAGS, item[1]["seconds"])):
            label = name if name in FASTAI_FLAGS else COMMANDS.get(name, f"`--time-limit {name}`")
            best = f"{point['best_member']:.1%}" if "best_member" in point else ""
            ratios = map("{:.2f}".format, compute_ratios(point, points["fastai"])) if "fastai" in points else ("", "")
            cells = dataset, label, f"{point['seconds']:.0f}", f"{point['accuracy']:.1%}", best, *ratios
            print(f"| {' | '.join(cells)} |")
    for name, label in COMMANDS.items():
        compared = [points for points in results.values() if {name, "fastai"} <= points.keys()]
        if compared:
            times, errors = zip(*(compute_ratios(points[name], points["fastai"]) for points in compared), strict=True)
            print(f"| mean of {len(compared)} | {label} | | | | {mean(times):.2f} | {mean(errors):.2f} |")


def plot_results(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator, PercentFormatter

    plt.rcParams |= {"font.size": 9, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    row_count = (len(results) + 1) // 2
    figure = plt.figure(figsize=(8, 2.6 * row_count + 0.5), layout="constrained")
    markers = {
        "default": ("*", "ensemble, default"),
        "mobilenet": ("D", "ensemble, --model mobilenet"),
        "fastai": ("s", "fastai, frozen ConvNeXt"),
        "fastai-norms": ("P", "fastai, with normalization layers"),
        "fastai-mobilenet": ("v", "fastai, frozen MobileNet"),
        "fastai-tuned": ("^", "fastai, fine-tuned ConvNeXt"),
        "fastai-tuned-mobilenet": ("X", "fastai, fine-tuned MobileNet"),
    }
    legend = {}
    for index, (dataset, points) in enumerate(results.items()):
        axes = figure.add_subplot(row_count, 2, index + 1, title=dataset, xscale="log")
        pairs = {name: (point["seconds"], point["accuracy"]) for name, point in points.items()}
        if curve := sorted(pair for name, pair in pairs.items() if name not in markers or name == "default"):
            (legend["ensemble, --time-limit"],) = axes.plot(*zip(*curve, strict=True), "o-", color="C0", markersize=4)
        for name, (marker, label) in markers.items():
            if name in pairs:
                color, size = "C1" if name in FASTAI_FLAGS else "C0", 12 if name == "default" else 6
                (legend[label],) = axes.plot(*pairs[name], marker, color=color, markersize=size)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g} s", minor_formatter="")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.supylabel("Test accuracy", fontsize=9)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--points", nargs="*", choices=POINTS, default=POINTS)
    parser.add_argument("--limits", nargs="+", type=int, default=[], help="more time limits, in seconds")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with fastai and timm")
    parser.add_argument("--results", type=Path, default=Path("frontier.json"))
    parser.add_argument("--plot", type=Path, help="a PNG or SVG file")
    arguments = parser.parse_args()
    results: Results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    if arguments.datasets:
        download_weights()
    for dataset in map(Path.absolute, arguments.datasets):
        points = results.setdefault(dataset.name, {})
        for name in (*sorted(arguments.points, key=POINTS.index), *(f"{limit}s" for limit in arguments.limits)):
            point = points[name] = measure_point(arguments.torch_python, dataset, name, points)
            arguments.results.write_text(json.dumps(results, indent=1))
            print(f"{dataset.name:12} {name:17} {point['accuracy']:.2%} {point['seconds']:6.1f} s", flush=True)
    print_table(results)
    if arguments.plot:
        plot_results(results, arguments.plot)


if __name__ == "__main__":
    main()
