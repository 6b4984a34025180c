import itertools
import shlex
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_final_state, run_cli, run_cli_json, train

from ensemble import EnsembleError, InputError, Stopped
from ensemble.api import train as training
from ensemble.api.provenance import get_train_options
from ensemble.options import TrainOptions
from ensemble.runs.run import Run
from ensemble.training.events import PreprocessingProgress, TotalStepsChanged
from ensemble.training.executors.hosts import ThreadExecutor
from ensemble.training.job import Job
from ensemble.training.time_budget import controller, planner
from ensemble.training.time_budget.controller import (
    CostModel,
    Deadline,
    TimeLimitTooShortError,
    choose_members_and_steps,
)


class SimulatedMachine:
    """A clock that advances only with training steps, so that tests do not depend on the real speed."""

    def __init__(self):
        self.now, self.estimated_step_seconds, self.actual_step_seconds = 0.0, 0.2, 0.2


@pytest.fixture
def machine(monkeypatch):
    machine, get_targets = SimulatedMachine(), Job.get_targets

    def advance_clock(*arguments, **keywords):
        machine.now += machine.actual_step_seconds
        return get_targets(*arguments, **keywords)

    monkeypatch.setattr(Job, "get_targets", advance_clock)
    monkeypatch.setattr(training, "Deadline", lambda seconds: Deadline(seconds, lambda: machine.now))
    monkeypatch.setattr(
        planner, "measure_training_costs", lambda *_: CostModel(machine.estimated_step_seconds, 1, 16, 0, 0)
    )
    monkeypatch.setattr(controller.StepBudgetController, "get_segment_seconds", lambda *_: 0.0)  # one step at a time
    return machine


def read_config(name):
    return Run(Path("checkpoints") / name).config


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [
        ("90s", 90),
        ("10m", 600),
        ("2h", 7200),
        ("1.5H", 5400),
        ("1h30m", 5400),
        (" 10 minutes", 600),
        (45, 45),
        (np.int64(45), 45),
        (timedelta(minutes=2), 120),
    ],
)
def test_time_limit_formats_are_parsed(limit, seconds):
    assert TrainOptions(time_limit=limit).time_limit_seconds == seconds


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(({"time_limit": limit}, "with its unit") for limit in ("10", "soon", "-5m", "500ms", "1:30", "")),
        *(({"time_limit": limit}, "from 10s") for limit in ("3s", "0m", "999d")),
        ({"time_limit": "1m", "steps": 5}, "chooses the steps"),
        *(({"steps": 50, "replan": plan}, "increasing steps") for plan in ("60:70", "20:10", "30:40,20:45", "x")),
        ({"replan": "10:20"}, "requires --steps"),
    ],
)
def test_invalid_time_limit_or_replan_is_rejected_before_writing(working_directory, flags, cause):
    result = run_cli("train", **flags)
    assert result.exit_code == 2 and cause in result.stderr
    assert not list(working_directory.iterdir())


@given(st.floats(1e-4, 1), st.integers(1, 16), st.floats(10, 1e5), st.floats(1, 10))
def test_plan_fits_limit_and_is_monotonic_in_time(step, workers, seconds, factor):
    costs = CostModel(step, workers, 64, 500, 1000)
    plans = [choose_members_and_steps(costs, limit, range(2, 11), 1000, 4000) for limit in (seconds, seconds * factor)]
    (members, steps), (more_members, more_steps) = plans
    # The plan is maximal: one more rounding unit of steps would exceed the limit.
    assert steps == 4000 or costs.estimate_seconds(max(steps, 0) + max(1, steps // 50) + 1, members) > seconds
    assert (steps >= 10) == (costs.estimate_seconds(10, 2) <= seconds)
    if steps >= 10:
        assert costs.estimate_seconds(steps, members) <= seconds * 1.0001
        assert more_members >= members
        assert more_steps >= steps or more_members > members


def test_printed_command_reproduces_measured_run(working_directory, digits_path):
    document = run_cli_json("train", data=digits_path, model="dnn", time_limit="2h")
    config = read_config("run-1")
    assert (config.members, config.get_total_steps(0)) == (10, 4 * 41)
    assert run_cli(*shlex.split(document["plain_command"])[3:]).exit_code == 0
    assert read_config("run-2") == config
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", 10)


@pytest.mark.parametrize(("step_seconds", "changes"), [(0.2, False), (0.5, True), (0.1, True)])
def test_run_meets_time_limit_at_any_speed_and_is_reproducible(
    working_directory, digits_path, machine, step_seconds, changes
):
    machine.actual_step_seconds = step_seconds
    train(data=digits_path, model="fast", members=3, batch_size=16, workers=1, time_limit="40s")
    assert 0.8 * 40 < machine.now + 1.2 < 1.1 * 40
    assert bool(read_config("run-1").models[0].changes) == changes
    options = get_train_options(Run(Path("checkpoints/run-1")).metadata)
    train(**options, run="plain")
    train(**options, run="plain", resume_or_start=True)
    assert read_config("plain") == read_config("run-1")
    assert_same_final_state("checkpoints/plain", "checkpoints/run-1")


@pytest.mark.parametrize("overrides", [{"steps": 30}, {"learning_rate": 0.5}])
def test_replan_rejects_changed_steps_or_learning_rate(working_directory, digits_path, overrides):
    plan = {"data": digits_path, "model": "softmax", "members": 1, "steps": 20, "learning_rate": 0.1, "replan": "5:10"}
    train(**plan)
    with pytest.raises(InputError, match=r"initial values: 20 and 0\.1"):
        train(**plan | overrides, resume=True)
    assert train(resume=True, steps=30).step == 30


def test_resume_after_step_count_change_is_bit_identical(working_directory, digits_path, machine):
    def stop(event):
        if isinstance(event, TotalStepsChanged):
            raise Stopped("", 2)

    machine.actual_step_seconds = 0.5
    with pytest.raises(Stopped):
        training.train_with_listener(
            TrainOptions(digits_path, model="fast", members=3, batch_size=16, time_limit="40s"), stop
        )
    (change,) = read_config("run-1").models[0].changes
    assert train(resume=True).step == change.steps > change.since
    train(**get_train_options(Run(Path("checkpoints/run-1")).metadata))
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1")


def test_time_limit_never_extends_resumed_run_and_aborts_on_expiry(finished_run, machine):
    assert train(resume=True, members=4, time_limit="1h").step == 60
    machine.actual_step_seconds = 1.0
    with pytest.raises(EnsembleError, match=r"(?s)expired at step.*resume"):
        train(resume=True, members=5, workers=1, time_limit="45s")
    assert machine.now < 60 * 0.2 + 1.1 * 45


def test_time_limit_selects_model_unless_named(working_directory, digits_path, machine):
    machine.estimated_step_seconds = machine.actual_step_seconds = 1.0
    train(data=digits_path, time_limit="40s", run="short")
    assert [(model.name, read_config("short").members) for model in read_config("short").models] == [("fast", 2)]

    class Planned(Exception):
        pass

    def get_plan_notice(**options):
        def on_event(event):
            if getattr(event, "text", "").startswith("For "):
                raise Planned(event.text)

        with pytest.raises(Planned) as planned:
            training.train_with_listener(TrainOptions(digits_path, time_limit="2h", **options), on_event)
        return str(planned.value)

    assert "5 members of best" in get_plan_notice()
    assert "3 members of fast" in get_plan_notice(model="fast", members=3)


def test_too_short_time_limit_is_rejected_without_creating_run(working_directory, digits_path, machine):
    machine.estimated_step_seconds = 30.0
    with pytest.raises(InputError, match="too short on this machine: 10 steps would require about 11m"):
        train(data=digits_path, time_limit="1m")
    assert not list(Path("checkpoints").glob("run-*"))


def test_plan_counts_workers_that_join_during_trial(working_directory, digits_path, monkeypatch):
    capacities, costs, measure = itertools.chain([0, 1], itertools.repeat(2)), [], planner.measure_training_costs

    def measure_and_stop(*arguments):
        costs.append(measure(*arguments))
        raise Stopped("", 2)

    monkeypatch.setattr(ThreadExecutor, "get_capacity", lambda _: next(capacities))
    monkeypatch.setattr(planner, "measure_training_costs", measure_and_stop)
    with pytest.raises(Stopped):
        train(data=digits_path, model="softmax", time_limit="30s")
    assert costs[0].worker_count == 2


def test_slow_pass_raises_before_deadline():
    machine = SimulatedMachine()
    check = Deadline(100, lambda: machine.now).create_progress_check("reading")
    for machine.now in range(3):
        check(machine.now * 20, 1000)
    machine.now = 10
    with pytest.raises(TimeLimitTooShortError, match="reading would require about 200s"):
        check(50, 1000)


def test_gap_between_passes_does_not_affect_measured_rate():
    machine, events = SimulatedMachine(), []
    on_event = Deadline(30, lambda: machine.now).wrap_decoding_listener(events.append)
    for machine.now, completed, total in [(1, 64, 660), (1.3, 660, 660), (7, 0, 0), (21, 32, 660), (21.1, 64, 660)]:
        on_event(PreprocessingProgress(completed, total))
    assert len(events) == 5


def test_plain_command_includes_options_with_different_defaults(finished_run, machine):
    machine.estimated_step_seconds = machine.actual_step_seconds = 0.4
    options = {"init_from": "run-1", "members": 5, "precision": "float32", "time_limit": "30s"}
    command = run_cli_json("train", **options)["plain_command"]
    assert run_cli(*shlex.split(command)[3:]).exit_code == 0
    assert_same_final_state("checkpoints/run-3", "checkpoints/run-2", 5)
    assert train(resume=True, learning_rate=0.001, time_limit="1h").plain_command is None


def test_time_limit_keeps_snapshot_count(working_directory, digits_path, machine):
    machine.actual_step_seconds = 0.1
    assert len(train(data=digits_path, model="dnn", cycles=3, time_limit="20s")) == 3


def test_fast_model_waits_for_slow_model_so_step_count_can_change(working_directory, digits_path, machine, monkeypatch):
    monkeypatch.setattr(controller.StepBudgetController, "get_segment_seconds", lambda *_: 300.0)
    machine.actual_step_seconds = 0.4
    train(data=digits_path, model=["softmax", "dnn"], members=2, workers=1, save_every=500, time_limit="60s")
    assert 0.8 * 60 < machine.now + 1.2 < 1.1 * 60
