"""Install the package outside the checkout, using the dependencies that are already installed."""

import json
import os
import shutil
import subprocess
import sys

from support import ROOT


def run_command(*arguments, **options):
    return subprocess.run([*map(str, arguments)], check=True, capture_output=True, text=True, **options).stdout


def test_wheel_built_from_a_git_url_trains_and_evaluates_in_an_empty_directory(tmp_path):
    source, wheels, target, empty = (tmp_path / name for name in ("source", "wheels", "target", "empty"))
    shutil.copytree(ROOT / "ensemble", source / "ensemble")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run_command(*git, *arguments)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    run_command(*pip, "wheel", *offline, "--no-build-isolation", "-w", wheels, f"git+{source.as_uri()}")
    run_command(*pip, "install", *offline, "--target", target, *wheels.iterdir())

    empty.mkdir()
    subprocess_options = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert run_command(
        sys.executable, "-c", "import ensemble; print(ensemble.__file__)", **subprocess_options
    ).startswith(str(target))
    run_command(
        target / "bin/ensemble", "train", "--model", "softmax", "--members", 2, "--steps", 100, **subprocess_options
    )
    report = json.loads(run_command(sys.executable, "-m", "ensemble", "evaluate", "--json", **subprocess_options))
    assert report["ensemble"]["accuracy"] > 0.85 and (empty / report["report"]).exists()
    assert (target / "ensemble/data/mnist/README.md").exists()
