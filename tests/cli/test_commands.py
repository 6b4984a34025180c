import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ENVIRONMENT, ROOT, get_checkpoint_path, list_steps, read_directory, run_cli, run_cli_json, spawn_cli


def test_new_process_trains_on_bundled_mnist_and_prints_one_json_document(working_directory):
    process = spawn_cli("train", "--json", model="softmax", members=2)
    output, errors = process.communicate()
    report = json.loads(output)
    assert (report["run"], report["step"], report["examples"]) == ("run-1", 1000, 10_000)
    assert [member["member"] for member in report["members"]] == [0, 1] and report["ensemble"]["accuracy"] > 0.91
    assert errors.startswith("run-1: 2 members of softmax, 1,000 steps\n55,000 / 5,000 / 10,000 images")
    assert "\x1b" not in errors and list_steps("checkpoints/run-1") == [500, 1000]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["runs"], ["checkpoints", "list"], ["checkpoints", "verify"]]
)
def test_help_and_listings_never_import_tensorflow(finished_run, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ensemble", *arguments]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "typer" in result.stderr and "tensorflow" not in result.stderr


def test_native_stderr_filter_keeps_tensorflow_errors(capfd):
    from ensemble.engines.tensorflow.backend import filter_native_stderr

    with filter_native_stderr():
        os.write(2, b"I0000 00:00:1 port.cc:153] oneDNN is on\nE0000 00:00:2 loader.cc:1] out of memory\n")
    assert capfd.readouterr().err == "E0000 00:00:2 loader.cc:1] out of memory\n"


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ({"members": 0}, 2, "--members must be an integer from 1"),
        ({"model": "resnet"}, 2, "Choose from auto, pretrained"),
        ({"learning_rate": "nan"}, 2, "--learning-rate must be a positive number"),
        ({"dropout": 1}, 2, "--dropout"),
        ({"steps": 5, "epochs": 1}, 2, "not both"),
        ({"run": "../out"}, 2, "is not a valid run name"),
        ({"data": "absent"}, 2, "absent"),
        ({"data": "truncated"}, 2, "train-images-idx3-ubyte.gz"),
        ({"checkpoints": "file/runs"}, 1, "Cannot write file/runs"),
        ({"logs": "file"}, 1, "Cannot write file"),
    ],
)
def test_invalid_input_prints_one_error_and_creates_no_files(working_directory, options, code, cause):
    Path("file").touch()
    shutil.copytree(ROOT / "ensemble/data/mnist", "truncated")
    os.truncate("truncated/train-images-idx3-ubyte.gz", 100_000)
    result = run_cli("train", **options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (code, "", 1) and cause in result.stderr
    assert sorted(path.name for path in working_directory.iterdir()) == ["file", "truncated"]


def test_run_and_checkpoint_listings_have_stable_json_keys(finished_run):
    (run,) = run_cli_json("runs")["runs"]
    assert (run["run"], run["members"], run["step"], run["state"]) == ("run-1", 3, 60, "finished")
    listed = run_cli_json("checkpoints", "list")["checkpoints"]
    assert [(row["member"], row["step"]) for row in listed] == [(m, s) for m in range(3) for s in (20, 40, 60)]
    assert all(Path(row["path"]).stat().st_size == row["bytes"] for row in listed)
    assert "0–2" in run_cli("checkpoints", "list").stdout and "finished" in run_cli("runs").stdout


def test_one_unreadable_run_does_not_hide_the_others(finished_run):
    shutil.copytree(finished_run, "checkpoints/[bold]copy")
    Path("checkpoints/[bold]copy/run.json").write_text("")
    assert [run["state"] for run in run_cli_json("runs")["runs"]] == ["unreadable", "finished"]
    assert "[bold]copy" in run_cli("runs").stdout


def test_prune_lists_removed_checkpoints_and_keeps_pinned_steps(finished_run):
    before = read_directory(finished_run / "member-0")
    planned = run_cli_json("checkpoints", "prune", "--dry-run", keep=1)["removed"]
    assert read_directory(finished_run / "member-0") == before and 20 in {row["step"] for row in planned}
    run_cli("checkpoints", "pin", 20)
    assert run_cli_json("checkpoints", "prune", keep=1)["removed"] == [row for row in planned if row["step"] != 20]
    assert get_checkpoint_path(finished_run, 0, 20).exists()
    run_cli("checkpoints", "unpin", step=20)
    assert "Removing from run-1: 3 checkpoints" in run_cli("checkpoints", "prune", keep=1).stdout
    assert run_cli("checkpoints", "pin", 20).exit_code == 2


def test_prune_and_export_require_run_flag_with_several_runs(finished_run):
    shutil.copytree(finished_run, "checkpoints/copy")
    for arguments in (["checkpoints", "prune"], ["export", "--out", "a.keras"]):
        assert "--run" in run_cli(*arguments).stderr


def test_data_reports_splits_shape_and_classes(working_directory):
    report = run_cli_json("data")
    assert report["splits"] == {"train": 55_000, "validation": 5_000, "test": 10_000}
    assert (report["shape"], report["classes"]) == ([28, 28, 1], list("0123456789")) and Path(report["sheet"]).exists()


def test_data_reports_the_default_model_image_size_for_photos(working_directory):
    noise = np.random.default_rng(0).integers(0, 256, (20, 200, 240, 3), np.uint8)
    np.savez("photos.npz", x=noise, y=np.arange(20) % 2)
    assert run_cli_json("data", "photos.npz")["shape"] == [168, 168, 3]


def test_signal_exit_code_is_kept_when_native_code_raises_another_error():
    script = """
import signal, ensemble.cli as cli
def app(prog_name):
    try:
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        raise ImportError("initialization failed")
cli.app = app
cli.main()
"""
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | ENVIRONMENT, capture_output=True)
    assert (result.returncode, result.stderr) == (143, b"")
