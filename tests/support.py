"""Shared test helpers: small data sets, the CLI, and comparison of runs."""

import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from typer.testing import CliRunner

import ensemble
from ensemble.cli import app
from ensemble.data import load_dataset
from ensemble.option_formatting import format_flags

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}


@cache
def load_mnist():
    return load_dataset("mnist")


def write_digits(path, train, test):
    images, labels = load_mnist().train.images[:, :, :, 0], load_mnist().train.labels
    np.savez(path, x_train=images[:train], y_train=labels[:train], x_test=images[-test:], y_test=labels[-test:])
    return path


def train(**options):
    return ensemble.train(**options, quiet=True)


def run_cli(*arguments, **options):
    """Run a command in this process, which avoids importing TensorFlow again."""
    return CliRunner().invoke(app, [*map(str, arguments), *format_flags(**options)], catch_exceptions=False)


def run_cli_json(*arguments, **options):
    result = run_cli(*arguments, "--json", **options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def spawn_cli(*arguments, preexec_fn=None, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "ensemble", *map(str, arguments), *format_flags(**options)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=preexec_fn,
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {seconds} s."
        time.sleep(0.01)
    return result


def get_checkpoint_path(run, member, step):
    return Path(run) / f"member-{member}" / f"step-{step:07d}.safetensors"


def list_steps(run, member=0):
    return sorted(int(path.stem[5:]) for path in Path(run).glob(f"member-{member}/step-*.safetensors"))


def is_bit_identical(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(first[name].tobytes() == second[name].tobytes() for name in first)


def assert_same_final_state(run, other, members=3):
    for member in range(members):
        last = list_steps(other, member)[-1]
        assert list_steps(run, member)[-1] == last
        assert is_bit_identical(get_checkpoint_path(run, member, last), get_checkpoint_path(other, member, last)), (
            f"member {member}"
        )


def read_directory(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in files}


def flip_bit(path, position=-100):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
