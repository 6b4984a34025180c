"""Every release must open and resume the stored run of each format version. Never regenerate these runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import run_cli, run_cli_json, train

import ensemble
from ensemble.checkpoint.serialization import FORMAT_VERSION

STORED_RUNS = Path(__file__).parent.parent / "stored_runs"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_run_reproduces_predictions_and_resumes(working_directory, version):
    shutil.copytree(STORED_RUNS / f"version-{version}", working_directory, dirs_exist_ok=True)
    expected = np.load("expected.npz")
    assert run_cli("checkpoints", "verify").exit_code == 0
    (row,) = run_cli_json("runs")["runs"]
    assert (row["members"], row["step"], row["steps"], row["state"]) == (2, 20, 30, "stopped")
    assert "pinned" in run_cli_json("checkpoints", "list", step=10)["checkpoints"][0]["kept"]
    np.testing.assert_allclose(ensemble.load().evaluate().probabilities, expected["at_20"], atol=1e-5)
    np.testing.assert_allclose(ensemble.load().evaluate(calibrate=True).combined, expected["calibrated"], atol=1e-5)
    # The tolerance covers another CPU's rounding. A different batch order or learning rate exceeds it by far.
    np.testing.assert_allclose(train(resume=True).result.probabilities, expected["at_30"], atol=5e-3)


def test_stored_manifest_loads_without_the_readers(working_directory, monkeypatch):
    shutil.copytree(STORED_RUNS / "version-3", working_directory, dirs_exist_ok=True)
    monkeypatch.setattr("ensemble.data.loading._read_training_data", None)
    np.testing.assert_allclose(ensemble.load().evaluate().probabilities, np.load("expected.npz")["at_20"], atol=1e-5)


def test_stored_hashes_match_near_duplicates(working_directory):
    shutil.copytree(STORED_RUNS / "version-3", working_directory, dirs_exist_ok=True)
    for path in list(Path("photos").glob("*/*.png")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".jpg"), quality=90)
        path.unlink()
    assert ensemble.load().evaluate("photos", report=False).left_out == 12
