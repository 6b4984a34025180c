"""Commands on runs that are stored in moto's S3 server."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bucket_server import KEY, SECRET
from runs.run_factories import create_checkpoint, create_test_run
from support import ENVIRONMENT, ROOT, assert_same_final_state, run_cli, run_cli_json, spawn_cli, train, wait_until

import ensemble
from ensemble.checkpoint import lease
from ensemble.checkpoint.object_store import Bucket
from ensemble.option_formatting import format_flags
from ensemble.runs.root import open_run

pytestmark = pytest.mark.usefixtures("working_directory")


def download_run(s3, name):
    bucket = Bucket.from_location(s3.address) / name
    for file in bucket.list_sizes():
        (path := Path("downloaded", name, file)).parent.mkdir(parents=True, exist_ok=True)
        (bucket / file).download(path)
    return Path("downloaded", name)


def test_killed_trainer_resumes_bit_identically_on_another_machine(s3, train_options, reference_run, monkeypatch):
    options = train_options | {"run": "job", "resume_or_start": True, "keep": 1, "checkpoints": s3.address}
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path("first-disk").absolute()))
        process = spawn_cli("train", **options)
    s3.before = lambda method, path, _: path == "job/member-1/step-0000040.safetensors" and process.kill()
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL
    s3.before = lambda *_: None
    for disk in ("first-disk", "logs"):
        shutil.rmtree(disk)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0)
    train(**options)
    assert s3.paths("PUT").count("job/splits.safetensors") == 1
    assert_same_final_state(download_run(s3, "job"), reference_run)
    assert run_cli("checkpoints", "verify", checkpoints="downloaded").exit_code == 0
    assert sorted(path.name for path in Path().iterdir()) == ["downloaded", "logs"]


def test_sigterm_uploads_the_last_save(s3, digits_path):
    options = {"data": digits_path, "model": "softmax", "members": 1, "steps": 99, "checkpoints": s3.address}
    command = [sys.executable, ROOT / "tests/training/blocking_cli.py", "13", "train", *format_flags(**options)]
    process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: Path("blocked-0").exists() or process.poll())
    assert run_cli_json("runs", checkpoints=s3.address)["runs"][0]["state"] == "training"
    process.terminate()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and errors.endswith(f"--resume --checkpoints {s3.address}\n"), errors
    assert open_run(Path(s3.address), None).read_catalog().between == {(0, 13)}
    assert run_cli_json("runs", checkpoints=s3.address)["runs"][0]["state"] == "stopped"


def test_every_command_works_on_uploaded_run(s3, reference_run):
    for path in reference_run.rglob("*.*"):
        (Bucket.from_location(s3.address) / "run-1" / path.relative_to(reference_run).as_posix()).upload(path)
    location = {"checkpoints": s3.address}
    (row,) = run_cli_json("runs", **location)["runs"]
    assert row == run_cli_json("runs", checkpoints=reference_run.parent)["runs"][0]
    listed = run_cli_json("checkpoints", "list", **location)["checkpoints"]
    assert listed[0]["path"] == f"{s3.address}/run-1/member-0/step-0000020.safetensors"
    assert not any(path.endswith(".safetensors") for path in s3.paths("GET"))

    assert run_cli_json("checkpoints", "pin", 20, **location)["pinned"] == [20]
    expected = ensemble.load(checkpoints=reference_run.parent).evaluate(report=False).probabilities
    assert np.array_equal(ensemble.load(**location).evaluate(calibrate=True, report=False).probabilities, expected)
    assert run_cli_json("checkpoints", "unfit", **location)["removed"] == 1
    train(restore_step=40, **location)
    assert_same_final_state(download_run(s3, "run-2"), reference_run)
    removed = run_cli_json("checkpoints", "prune", run="run-1", keep=1, **location)["removed"]
    assert all(Bucket.from_location(row["path"]).read() is None for row in removed)
    assert run_cli("runs", "delete", "run-1", yes=True, **location).exit_code == 0
    assert (Bucket.from_location(s3.address) / "run-1").list_sizes() == {}
    assert run_cli_json("checkpoints", "verify", **location) == {"run": "run-2", "checked": 7, "damaged": []}
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_storage_error_stops_training_and_is_reported(s3, digits_path):
    denied = ("403 Forbidden", "AccessDenied", f"The key {SECRET} has expired")
    s3.before = lambda method, path, _: method == "PUT" and "step-0000004" in path and denied
    result = run_cli(
        "train", data=digits_path, model="softmax", members=1, steps=10, save_every=2, checkpoints=s3.address
    )
    assert result.exit_code == 1 and "The key *** has expired" in result.stderr and "--resume" in result.stderr
    assert run_cli("checkpoints", "verify", checkpoints=s3.address).exit_code == 0


def test_interrupted_creation_leaves_run_name_available(s3):
    def populate(run):
        run.write_file("splits.safetensors", {})
        run.save(create_checkpoint(0, 1))

    s3.before = lambda method, path, _: method == "PUT" and "run.json" in path and ("403 Forbidden", "AccessDenied", "")
    with pytest.raises(ensemble.EnsembleError, match="Cannot write"):
        create_test_run(Path(s3.address), fill=populate)
    s3.before = lambda *_: None
    assert run_cli_json("runs", checkpoints=s3.address)["runs"] == []
    run = create_test_run(Path(s3.address))
    assert (run.name, run.list_stored_keys(), create_test_run(Path(s3.address)).name) == ("run-1", set(), "run-2")


def test_name_of_run_without_metadata_is_not_available(s3):
    create_test_run(Path(s3.address), "job", lambda run: run.write_file("splits.safetensors", {}))
    (Bucket.from_location(s3.address) / "job/run.json").delete()
    result = run_cli("train", run="job", resume_or_start=True, checkpoints=s3.address)
    assert result.exit_code == 1 and f"{s3.address}/job/run.json is missing" in result.stderr


def test_unreachable_server_is_reported_without_credentials():
    environment = (
        os.environ | ENVIRONMENT | {"AWS_ENDPOINT_URL": f"http://{KEY}:{SECRET}@127.0.0.1:{get_closed_port()}"}
    )
    command = [sys.executable, "-m", "ensemble", "runs", "--checkpoints", "s3://bucket/runs"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and result.stderr.startswith("Error: Cannot list s3://bucket/runs")
    assert SECRET not in result.stderr


def get_closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]
