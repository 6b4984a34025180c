import io

import pytest
from rich.console import Console
from runs.run_factories import create_test_run

from ensemble.reporting.terminal.progress import Dashboard
from ensemble.runs.catalog import Score
from ensemble.runs.checkpoint import History
from ensemble.training.events import TrainingProgress, TrainingStarted


@pytest.mark.parametrize(("members", "height"), [(1, 24), (5, 24), (50, 24), (50, 50), (50, 70)])
def test_dashboard_fits_terminal_and_shows_active_members(tmp_path, members, height):
    history = History(((10_500, 0.25, 0.9),), ((10_500, 0.125, 1.0),))
    run, scores = create_test_run(tmp_path, sizes=(members,)), [Score(10_500, members, 0.975, 0.0625)]
    dashboard = Dashboard(TrainingStarted(run, None, [], [10_500] * members, [history] * members, scores))
    dashboard.update(TrainingProgress({members - 1: (10_777, 0.1234, 0.4321)}))
    console = Console(file=io.StringIO(), width=80, height=height)
    console.print(dashboard)
    text = console.file.getvalue()
    assert len(text.splitlines()) <= height - 2 and "…" not in text
    assert all(value in text for value in ("10777", "0.1234", "43.21%", "100.00%", "97.50%", "0.0625", "left"))
