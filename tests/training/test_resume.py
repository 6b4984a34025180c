"""Restoring, branching, growing and extending."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    assert_same_final_state,
    get_checkpoint_path,
    is_bit_identical,
    list_steps,
    read_directory,
    run_cli,
    run_cli_json,
    train,
    write_digits,
)

import ensemble
from ensemble import InputError, Stopped
from ensemble.api.train import train_with_listener
from ensemble.engines.tensorflow import train_step as step_module
from ensemble.options import TrainOptions
from ensemble.runs.run import Run
from ensemble.training import scheduler
from ensemble.training.events import CheckpointSaved


def stop_after(member, step, **options):
    """Raise SIGINT once the checkpoint of `member` at `step` is saved."""

    def on_event(event):
        if isinstance(event, CheckpointSaved) and (event.checkpoint.member, event.checkpoint.step) == (member, step):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Stopped):
        train_with_listener(TrainOptions(**options), on_event)


@pytest.mark.parametrize("workers", [1, 3])
def test_restore_creates_bit_identical_branch(finished_run, workers):
    before = read_directory(finished_run)
    result = run_cli("train", restore_step=20, workers=workers)
    assert "run-2 branches from run-1 at step 20" in result.stdout
    assert_same_final_state("checkpoints/run-2", finished_run)
    assert read_directory(finished_run) == before
    names = " ".join(load_file(get_checkpoint_path(finished_run, 0, 60)))
    assert all(substring in names for substring in ("moving_mean", "seed_generator_state", "optimizer/"))
    hyperparameters = Run(finished_run).config.models[0].recipe
    assert (
        hyperparameters.augmentation.shift
        and 20 * hyperparameters.batch_size % Run(finished_run).metadata.data.sizes["train"]
    )


def test_bfloat16_resume_is_bit_identical(working_directory, train_options):
    train(**train_options | {"members": 1, "steps": 4, "save_every": 2}, precision="bfloat16")
    train(restore_step=2)
    assert Run(working_directory / "checkpoints/run-2").config.precision == "bfloat16"
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)


def test_initial_weights_differ_by_member_and_seed(finished_run, train_options):
    train(**train_options | {"steps": 20}, seed=1, optimizer="sgd", learning_rate=1e-30)
    train(**train_options | {"steps": 20}, seed=0, optimizer="sgd", learning_rate=1e-30)
    initial_states = [
        load_file(get_checkpoint_path(f"checkpoints/{run}", member, 20))
        for run in ("run-2", "run-3")
        for member in range(3)
    ]
    assert len({state["model/block1/kernel"].tobytes() for state in initial_states}) == 6


def test_restoring_latest_step_does_not_branch(finished_run, reference_run):
    for member in range(3):
        get_checkpoint_path(finished_run, member, 60).unlink()
    assert run_cli_json("train", restore_step=40)["run"] == "run-1"
    assert_same_final_state(finished_run, reference_run)


def test_missing_restore_step_lists_available_steps(finished_run):
    result = run_cli("train", restore_step=30)
    assert result.exit_code == 2 and "20, 40, 60" in result.stderr
    assert [path.name for path in finished_run.parent.glob("run-*")] == ["run-1"]


def test_resuming_finished_run_trains_nothing(finished_run):
    before = read_directory(finished_run)
    result = run_cli("train", resume=True)
    assert "nothing is trained" in result.stdout and "Ensemble" in result.stdout
    assert read_directory(finished_run) == before


def test_resume_requires_run_and_resume_or_start_does_not(working_directory, train_options, reference_run):
    assert run_cli("train", resume=True).exit_code == 2
    stop_after(0, 20, **train_options, run="job", resume_or_start=True)
    assert "--resume" in run_cli("train", run="job").stderr
    train(**train_options, run="job", resume_or_start=True)
    assert_same_final_state("checkpoints/job", reference_run)


@pytest.mark.parametrize(
    ("option", "old", "new"),
    [
        ({"seed": 7}, "has 0", "gives 7"),
        ({"model": "mlp"}, "has fast", "gives mlp"),
        ({"batch_size": 8}, "has 16", "gives 8"),
        ({"optimizer": "sgd"}, "has muon", "gives sgd"),
        ({"threads": 2}, "has 1", "gives 2"),
        ({"flip": True}, "has False", "gives True"),
        ({"dropout": 0.45}, "has", "0.45"),
        ({"members": 2}, "has 3", "not 2"),
        ({"steps": 40}, "step 60", "40 steps"),
    ],
)
def test_changed_fixed_option_is_rejected_with_both_values(finished_run, option, old, new):
    before = read_directory(finished_run)
    result = run_cli("train", resume=True, **option)
    assert result.exit_code == 2 and old in result.stderr and new in result.stderr
    assert read_directory(finished_run) == before


def test_growing_trains_only_new_members_and_equals_fresh_run(working_directory, train_options, reference_run):
    train(**train_options | {"members": 2}, keep=1)
    old = get_checkpoint_path("checkpoints/run-1", 0, 60).stat().st_mtime_ns
    stop_after(2, 20, resume=True, members=3)
    report = run_cli_json("evaluate")
    assert (len(report["members"]), report["step"]) == (2, 60) and "before growing" in report["notes"][0]
    assert len(train(resume=True)) == 3
    assert_same_final_state("checkpoints/run-1", reference_run)
    assert get_checkpoint_path("checkpoints/run-1", 0, 60).stat().st_mtime_ns == old


def test_added_member_follows_earlier_schedule_changes(finished_run, train_options):
    train(resume=True, steps=80, learning_rate=0.002)
    train(**train_options | {"members": 2}, run="late")
    train(run="late", resume=True, steps=80, learning_rate=0.002)
    train(run="late", resume=True, members=3)
    assert_same_final_state("checkpoints/late", finished_run)


def test_schedule_change_applies_from_furthest_member_step(working_directory, train_options, reference_run):
    stop_after(0, 40, **train_options, workers=1)
    train(resume=True, learning_rate=0.001)
    for member in range(3):
        assert is_bit_identical(
            get_checkpoint_path("checkpoints/run-1", member, 40), get_checkpoint_path(reference_run, member, 40)
        )
        assert not is_bit_identical(
            get_checkpoint_path("checkpoints/run-1", member, 60), get_checkpoint_path(reference_run, member, 60)
        )


def test_branch_with_new_learning_rate_survives_parent_deletion(finished_run, reference_run):
    train(restore_step=40, learning_rate=0.001, as_="slower")
    shutil.rmtree(finished_run)
    assert not is_bit_identical(
        get_checkpoint_path("checkpoints/slower", 0, 60), get_checkpoint_path(reference_run, 0, 60)
    )
    assert train(resume=True, steps=70, members=4).step == 70
    assert is_bit_identical(get_checkpoint_path("checkpoints/slower", 0, 40), get_checkpoint_path(reference_run, 0, 40))
    assert run_cli_json("runs")["runs"][0]["parent"] == {"run": "run-1", "step": 40}


def test_unscheduled_saves_do_not_change_result(working_directory, train_options, reference_run, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SEGMENT_SECONDS", 0)
    stored_steps = []
    train_with_listener(
        TrainOptions(**train_options | {"members": 1}),
        lambda event: isinstance(event, CheckpointSaved) and stored_steps.append(list_steps("checkpoints/run-1")),
    )
    assert len(stored_steps) == 60
    assert all(sum(step % 20 > 0 for step in steps) <= 2 for steps in stored_steps)  # pruned after the next save
    assert list_steps("checkpoints/run-1") == [20, 40, 60]
    assert_same_final_state("checkpoints/run-1", reference_run, members=1)
    assert (
        Run(working_directory / "checkpoints/run-1").read_checkpoint(0, 60).history
        == Run(reference_run).read_checkpoint(0, 60).history
    )


def test_run_resumes_after_move_and_rename(finished_run, reference_run):
    Path("elsewhere").mkdir()
    shutil.move(finished_run, "elsewhere/réseau [1]")
    get_checkpoint_path("elsewhere/réseau [1]", 1, 60).unlink()
    assert train(resume=True, checkpoints="elsewhere").run == "réseau [1]"
    assert_same_final_state("elsewhere/réseau [1]", reference_run)


def test_resume_on_different_machine_reports_not_bit_identical(finished_run):
    metadata = json.loads((finished_run / "run.json").read_text())
    metadata["machines"][0]["device"] = "an older CPU"
    (finished_run / "run.json").write_text(json.dumps(metadata))
    result = run_cli("train", resume=True, steps=62)
    assert result.exit_code == 0 and "not bit-identical: device was an older CPU" in result.stdout


def test_moved_data_is_accepted_and_changed_data_is_rejected(working_directory):
    train(data=write_digits("old.npz", 100, 20), model="softmax", members=1, steps=4)
    Path("old.npz").rename("new.npz")
    with pytest.raises(InputError, match=r"no longer at .*old\.npz"):
        train(resume=True)
    assert train(resume=True, data="new.npz", steps=6).step == 6
    assert len(ensemble.load().evaluate().labels) == 20
    arrays = dict(np.load("new.npz"))
    arrays["x_train"][3, 0, 0] += 1
    np.savez("new.npz", **arrays)
    with pytest.raises(InputError, match="content has changed"):
        train(resume=True, steps=8)


def test_retention_persists_across_resume_and_best_step_resolves(working_directory, digits_path):
    train(data=digits_path, model="softmax", members=2, steps=1200, save_every=100, keep=2)
    assert run_cli("checkpoints", "pin", step=1100).exit_code == 0
    train(resume=True, steps=1600)
    best = max(
        Run(working_directory / "checkpoints/run-1").read_catalog().scores,
        key=lambda score: (score.accuracy, -score.nll),
    ).step
    assert list_steps("checkpoints/run-1") == sorted({best, 1000, 1100, 1500, 1600})
    assert run_cli_json("evaluate", step="best")["step"] == best


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_inline_and_pooled_steps_are_bit_identical(working_directory, train_options, monkeypatch, precision):
    options = train_options | {"members": 1, "steps": 4, "precision": precision, "model": "best"}
    train(**options)
    monkeypatch.setattr(step_module, "_MIN_STEPS_FOR_INLINE_CALL", 0)
    train(**options)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)
