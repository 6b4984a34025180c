"""Run the CLI with the arguments after STEP, and block every member at STEP until training stops or is released."""

import sys
import time
from pathlib import Path

from ensemble.cli import main
from ensemble.training.executors.hosts import ThreadChannel

STEP, report = int(sys.argv.pop(1)), ThreadChannel.report


def report_and_wait(self, member, record):
    report(self, member, record)
    if record[0] == STEP:
        Path(f"blocked-{member}").touch()
        while not self.should_stop() and not Path("released").exists():
            time.sleep(0.01)


ThreadChannel.report = report_and_wait
main()
