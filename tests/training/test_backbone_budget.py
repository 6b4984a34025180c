"""The backbones and input sizes that a time limit selects, on a simulated clock. The test backbones are tiny."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from models.tiny_backbones import write_tiny_backbones
from support import assert_same_final_state, train

from ensemble import InputError
from ensemble.api import train as training
from ensemble.api.provenance import get_train_options
from ensemble.engines import features
from ensemble.engines.features import Backbone
from ensemble.engines.interface import get_engine
from ensemble.models.backbones import defaults
from ensemble.models.specs import PretrainedArchitecture
from ensemble.runs.run import Run
from ensemble.training import member_selection
from ensemble.training.time_budget import backbone_costs, planner
from ensemble.training.time_budget.controller import CostModel, Deadline

FLOPS_PER_SECOND = 2e9  # about 0.3 s per image for MobileNet, and 3 s for DINOv2


class Planned(Exception):
    pass


@pytest.fixture
def machine(working_directory, monkeypatch):
    """Only feature extraction advances the clock."""
    machine, get_extractor = SimpleNamespace(now=0.0, slowdown=1.0), Backbone._get_extractor

    def get_timed_extractor(backbone, *arguments):
        flops = defaults.estimate_flops(PretrainedArchitecture(backbone.name, backbone.size, 0, 0, dropout=0))

        def extract_batch(images):
            machine.now += len(images) * machine.slowdown * flops / FLOPS_PER_SECOND
            return extractor(images)

        extractor, extract_batch.batch_size = get_extractor(backbone, *arguments), 4
        return extract_batch

    monkeypatch.setenv("XDG_CACHE_HOME", str(working_directory / "cache"))
    # A worker thread would advance the clock ahead of the progress that it reports.
    monkeypatch.setattr(features, "ThreadPoolExecutor", lambda _: SimpleNamespace(map=map, shutdown=lambda **_: None))
    monkeypatch.setattr(Backbone, "_get_extractor", get_timed_extractor)
    monkeypatch.setattr(type(get_engine()), "measure_flops", lambda _: FLOPS_PER_SECOND)
    monkeypatch.setattr(type(get_engine()), "default_worker_count", 1)
    monkeypatch.setattr(training, "Deadline", lambda seconds: Deadline(seconds, lambda: machine.now))
    monkeypatch.setattr(planner, "measure_training_costs", lambda *_: CostModel(0.2, 1, 16, 0, 0))
    for module in (member_selection, backbone_costs):
        monkeypatch.setattr(module, "TRIAL_SIZE", 12)
    return machine


@pytest.fixture
def photos(machine):
    labels = np.arange(60) % 3
    images = np.random.default_rng(0).integers(0, 120, (60, 20, 24, 3), np.uint8)
    images[np.arange(60), ..., labels] += 120
    np.savez("photos.npz", x=images.repeat(5, axis=1).repeat(4, axis=2), y=labels)
    return {"data": "photos.npz", "weights": write_tiny_backbones("tiny"), "members": 2, "precision": "float32"}


def get_planned_choices(monkeypatch, **options):
    def raise_choices(inputs, *_):
        raise Planned([choice for slot in inputs.choices for choice in slot])

    with monkeypatch.context() as context, pytest.raises(Planned) as planned:
        context.setattr(planner, "select_run_members", raise_choices)
        train(**options)
    return planned.value.args[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"time_limit": 15}, ["mobilenet@112"]),
        ({"time_limit": 50}, ["mobilenet"]),
        ({"time_limit": 100}, ["mobilenet", "convnext@96"]),
        ({"time_limit": 175}, ["mobilenet", "dinov2@126", "convnext@96"]),
        ({"time_limit": 1000}, ["mobilenet", "dinov2", "convnext"]),
        ({"time_limit": 125, "model": "dinov2"}, ["dinov2@112"]),
        ({"time_limit": 240, "model": ["dinov2", "convnext@160"]}, ["dinov2@84", "convnext@160"]),
    ],
)
def test_time_limit_selects_backbones_and_input_sizes(photos, monkeypatch, options, expected):
    assert get_planned_choices(monkeypatch, **photos, **options) == expected


@pytest.mark.parametrize("options", [{"model": "dinov2@168"}, {"model": "dinov2", "image_size": 96}])
def test_time_limit_never_reduces_requested_size(photos, options):
    with pytest.raises(InputError, match="too short on this machine: the features of dinov2"):
        train(**photos, **options, time_limit=125)


def test_first_plan_is_the_cheapest_without_baseline_weights(photos, monkeypatch):
    inputs = []
    monkeypatch.setattr(
        planner, "list_backbone_plans", lambda value: inputs.append(value) or backbone_costs.list_backbone_plans(value)
    )
    (photos["weights"] / "mobilenet.safetensors").unlink()
    get_planned_choices(monkeypatch, **photos, time_limit=1000)
    assert backbone_costs.list_backbone_plans(inputs[0])[0].choices == [["convnext@64"]]


def test_warm_start_rejects_backbone_that_source_run_lacks(photos):
    train(**photos, model="softmax", steps=1)
    with pytest.raises(InputError, match="needs the same models"):
        train(**photos, model="mobilenet", init_from="run-1", time_limit=1000)


def test_cached_features_allow_larger_input_size(photos, monkeypatch):
    train(**photos, model="mobilenet", steps=1)
    assert get_planned_choices(monkeypatch, **photos, time_limit=15) == ["mobilenet"]


def test_slow_machine_reduces_plan_and_run_is_reproducible(photos, machine):
    machine.slowdown = 3
    train(**photos, model="mobilenet", time_limit=40)
    metadata = Run(Path("checkpoints/run-1")).metadata
    assert 20 < machine.now < 40
    assert all(model.architecture.size < (168, 168) and model.recipe.steps == 100 for model in metadata.settings.models)
    train(**photos | get_train_options(metadata))
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=2)


def test_time_limit_without_time_for_backbone_trains_from_scratch(photos, monkeypatch):
    monkeypatch.setattr(type(get_engine()), "measure_flops", lambda _: FLOPS_PER_SECOND / 100)
    train(**photos, time_limit=15)
    metadata = Run(Path("checkpoints/run-1")).metadata
    assert [model.name for model in metadata.settings.models] == ["fast"] and max(metadata.data.shape) == 64
    assert any("no time for a backbone" in note for note in metadata.notes)


def test_network_and_head_get_separate_step_counts(photos):
    train(**photos, model=["mobilenet@32", "fast"], image_size=16, batch_size=4, time_limit=60)
    run = Run(Path("checkpoints/run-1"))
    head_steps, network_steps = run.read_catalog().get_latest_steps(2)
    assert head_steps == 100 and 130 < network_steps < 145  # 56 s for two members at 0.2 s per step
