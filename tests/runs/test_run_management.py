"""The `runs` and `runs delete` commands, and the size of a run's checkpoints."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from runs.run_factories import create_test_run
from support import ROOT, get_checkpoint_path, read_directory, run_cli, run_cli_json, train
from typer.testing import CliRunner

import ensemble
from ensemble.checkpoint.object_store import Bucket
from ensemble.cli import app
from ensemble.runs import checkpoint
from ensemble.runs.run import Run


def test_runs_command_shows_model_data_and_date(finished_run, digits_path):
    (row,) = run_cli_json("runs")["runs"]
    assert (row["models"], row["data"]) == (["fast"], digits_path)
    assert datetime.fromisoformat(row["trained_at"]).timestamp() == int(Run(finished_run).read_catalog().trained_at)
    assert all(text in run_cli("runs").stdout for text in ("3 × fast", "digits.npz", row["trained_at"][:10]))


def test_delete_requires_confirmation_and_preserves_branches_and_user_files(finished_run):
    train(restore_step=60, as_="branch")
    ensemble.load("run-1").evaluate()
    Path("logs/run-1/notes.txt").write_text("mine")
    before = read_directory(".")
    for answer in ("n\n", ""):
        assert CliRunner().invoke(app, ["runs", "delete", "run-1"], input=answer).exit_code == 2
    assert read_directory(".") == before
    assert CliRunner().invoke(app, ["runs", "delete", "run-1"], input="y\n").exit_code == 0
    assert read_directory(".") == {
        path: content for path, content in before.items() if "run-1" not in path.parts or path.name == "notes.txt"
    }
    assert run_cli_json("evaluate")["run"] == "branch"
    assert run_cli_json("runs", "delete", "branch", yes=True) == {"deleted": "branch"}
    assert not Path("logs/branch").exists()


def test_delete_rejects_non_runs_and_runs_in_use(finished_run):
    Path("checkpoints/photos").mkdir()
    for name in ("photos", "..", "run-2"):
        assert run_cli("runs", "delete", name, yes=True).exit_code == 2
    with Run(finished_run).open_for_writing():
        assert "in use" in run_cli("runs", "delete", "run-1", yes=True).stderr
    (finished_run / "run.json").unlink()
    assert run_cli("runs", "delete", "run-1", yes=True).exit_code == 0
    assert [path.name for path in Path("checkpoints").iterdir() if path.is_dir()] == ["photos"]


def test_resume_after_divergence_does_not_modify_previous_run(finished_run):
    run_cli("train", restore_step=40, learning_rate=1e30)
    before = read_directory(finished_run)
    result = run_cli("train", resume=True, learning_rate=0.01)
    assert result.exit_code == 2 and "run-2, has diverged" in result.stderr and read_directory(finished_run) == before


def test_large_validation_probabilities_are_stored_separately_with_equal_metrics(
    working_directory, digits_path, monkeypatch
):
    def compute_metrics(name):
        train(data=digits_path, model="softmax", members=1, steps=6, save_every=2, run=name)
        train(run=name, resume=True, members=2)  # scores the first member's earlier steps again
        greedy = ensemble.load(name).evaluate(combine="greedy", all_checkpoints=True, report=False)
        scores = Run(working_directory / "checkpoints" / name).read_catalog().scores
        return [score.nll for score in scores], greedy.combined

    inline = compute_metrics("inline")
    monkeypatch.setattr(checkpoint, "MAX_INLINE_VALIDATION_BYTES", 0)
    separate = compute_metrics("separate")
    assert len(separate[0]) == 6 and separate[0] == pytest.approx(inline[0]) and np.allclose(separate[1], inline[1])
    sizes = [get_checkpoint_path(f"checkpoints/{name}", 0, 6).stat().st_size for name in ("inline", "separate")]
    assert sizes[0] - sizes[1] > 1000 and len(list(working_directory.glob("checkpoints/separate/validation-*"))) == 2
    monkeypatch.setattr("ensemble.runs.artifacts.reload_dataset", None)
    assert ensemble.load("separate").predict(np.zeros((1, 28, 28), np.uint8), calibrate=True).labels


def test_new_run_does_not_reuse_name_of_deleted_parent(finished_run, train_options):
    train(restore_step=40, steps=41)
    run_cli("runs", "delete", "run-1", yes=True)
    assert train(**train_options | {"model": "softmax", "steps": 1}).run == "run-3"


def test_delete_preserves_user_files_in_the_run_and_its_logs(finished_run):
    report = ensemble.load().evaluate().report
    run_names = ["notes.txt", "merged.safetensors", "member-0/best.safetensors", "plots/run.json"]
    log_names = ["member-0/notes.txt", "member-1/labels.tsv", "ensemble/plot.png", "report-final.html"]
    user_paths = [Path("checkpoints/run-1", name) for name in run_names]
    user_paths += [Path("logs/run-1", name) for name in [*log_names, "report-final.json"]]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(report.with_suffix(".json").read_bytes())
    (finished_run / "member-1/.0123abcd.step-0000080.safetensors.partial").touch()
    result = run_cli("runs", "delete", "run-1", yes=True)
    assert result.exit_code == 0 and result.stdout.count("is preserved") == 2
    assert set(read_directory(".")) - {Path("checkpoints/.lock")} == set(user_paths)
    assert run_cli_json("runs")["runs"] == []
    assert {path.name for path in finished_run.iterdir()} == {Path(name).parts[0] for name in run_names}


def test_delete_preserves_user_objects_in_a_bucket(s3, working_directory):
    (create_test_run(Path(s3.address)).storage.bucket / "notes.txt").write(b"user content")
    assert run_cli("runs", "delete", "run-1", yes=True, checkpoints=s3.address).exit_code == 0
    assert list((Bucket.from_location(s3.address) / "run-1").list_sizes()) == ["notes.txt"]


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_delete_removes_every_file_of_a_stored_run(working_directory, version):
    shutil.copytree(ROOT / "tests/stored_runs" / version / "checkpoints", "checkpoints")
    assert run_cli("runs", "delete", "run-1", yes=True).exit_code == 0 and not Path("checkpoints/run-1").exists()
