import numpy as np
from support import run_cli


def test_failed_allocation_is_reported_without_a_traceback(working_directory, monkeypatch):
    monkeypatch.setattr("ensemble.runs.root.summarize_runs", lambda root: np.empty(1 << 60, np.uint8))
    result = run_cli("runs")
    assert result.exit_code == 1 and result.stderr.startswith("Error: Out of memory: Unable to allocate")
