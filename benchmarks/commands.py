"""Run the CLI in a subprocess, and measure its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENSEMBLE = [sys.executable, "-m", "ensemble"]


@dataclass(frozen=True)
class CommandResult:
    seconds: float
    megabytes: float  # peak resident memory
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def measure_command(command: list[Any], directory: Path | None = None, **environment: str) -> CommandResult:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_time = time.perf_counter()
        command_line = [str(argument) for argument in command]
        process = subprocess.Popen(
            command_line, cwd=directory, stdout=output, stderr=errors, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command_line)} failed:\n{errors.read()}")
        return CommandResult(seconds, usage.ru_maxrss / 1024, output.read())


def run_cli(directory: Path, *command_line: Any) -> CommandResult:
    directory.mkdir(parents=True, exist_ok=True)
    return measure_command([*ENSEMBLE, *command_line], directory)


def train_and_print(directory: Path, run: str, *flags: Any) -> CommandResult:
    result = run_cli(directory, "train", "--run", run, "--json", *flags)
    report = result.json
    print(
        f"{run:24} {report['ensemble']['accuracy']:.2%}  mean member {report['member_mean']['accuracy']:.2%}  "
        f"NLL {report['ensemble']['nll']:.4f}  ECE {report['ensemble']['ece']:.4f}  "
        f"{result.seconds:6.1f} s  {result.megabytes:5.0f} MB",
        flush=True,
    )
    return result
