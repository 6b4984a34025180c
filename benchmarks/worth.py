"""The default five members against one member with five times the steps, and so the same CPU time.

python benchmarks/worth.py DATA ... [--model NAME] [--folder DIR]
"""

import argparse
import tempfile
from pathlib import Path

import ensemble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="DATA")
    parser.add_argument("--model")
    parser.add_argument(
        "--folder", dest="directory", type=Path, help="keep the runs here, and use those that are there"
    )
    arguments = parser.parse_args()
    print("| accuracy / NLL | Model | Five members | One, five times as long |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.directory or Path(temporary)
        shared = {"checkpoints": directory / "checkpoints", "logs": directory / "logs", "threads": 1, "quiet": True}
        for data in arguments.sets:
            name = Path(data).name
            five = ensemble.train(data, model=arguments.model, run=name, resume_or_start=True, **shared)
            model = five.result.members[0].model
            longer = {"model": model, "members": 1, "steps": 5 * five.step}
            one = ensemble.train(data, run=f"{name}-one", resume_or_start=True, **longer, **shared)
            cells = [f"{trained.result.accuracy:.2%} / {trained.result.ensemble.nll:.4f}" for trained in (five, one)]
            print(f"| {name} | {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
