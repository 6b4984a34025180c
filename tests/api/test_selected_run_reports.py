"""The leaderboard, member names and commands of runs whose members were selected."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from models.tiny_backbones import write_tiny_backbones
from support import assert_same_final_state, run_cli, run_cli_json, train

from ensemble.api.provenance import get_follow_up_options, get_reproduction_options
from ensemble.models.backbones.defaults import get_default_hyperparameters
from ensemble.runs.run import Run
from ensemble.training.time_budget import planner
from ensemble.training.time_budget.backbone_costs import list_backbone_plans

RUN = Path("checkpoints/run-1")


@pytest.fixture
def options(working_directory):
    """The images are too large for the scratch candidate, and noisy enough that members use several candidates."""
    labels = np.arange(90) % 3
    images = np.random.default_rng(0).integers(0, 250, (90, 66, 66, 3), np.uint8)
    images[np.arange(90), ..., labels] += 2
    np.savez("tints.npz", x=images, y=labels)
    return {"data": "tints.npz", "weights": write_tiny_backbones("weights")}


def test_selected_run_reports_its_candidates_and_is_repeated_by_its_original_choices(options):
    result = train(**options, model="pretrained", members=3, steps=4).evaluate()
    document, metadata = result.to_json(), Run(RUN).metadata
    names = [f"{member['model']}/{member['features']}" for member in document["members"]]
    used = {entry["name"]: entry["members"] for entry in document["leaderboard"] if entry["members"]}
    assert used == {name: names.count(name) for name in names}
    assert result.members[1].label == "1 convnext"
    assert [name.partition("/")[0] for name in run_cli_json("runs")["runs"][0]["models"]][:2] == ["dinov2", "convnext"]
    assert all(entry.name in result.report.read_text() for entry in result.leaderboard)
    assert all(curve.starts_from_ridge for curve in result.training.member_curves)

    reproduction = get_reproduction_options(metadata)
    assert reproduction == {"data": "tints.npz", "model": "pretrained", "members": 3, "steps": 4}
    train(**options | reproduction)
    assert_same_final_state("checkpoints/run-2", RUN)
    assert "model" not in get_reproduction_options(replace(metadata, requested_models=()))
    with_folds = replace(metadata, settings=replace(metadata.settings, folds=3))
    assert get_reproduction_options(with_folds)["model"] == "pretrained"
    assert get_reproduction_options(replace(with_folds, is_time_limited=True)) is None


def test_time_limited_run_is_repeated_by_pinned_choices(options, monkeypatch):
    # Tiny backbones fit any limit, so remove the two plans that restrict nothing.
    monkeypatch.setattr(planner, "list_backbone_plans", lambda inputs: list_backbone_plans(inputs)[:-2])
    document = run_cli_json("train", **options, members=3, time_limit="10m")
    words = shlex.split(document["plain_command"])
    assert 1 <= words.count("--model") <= 3
    assert all("/" in words[index + 1] for index, word in enumerate(words) if word == "--model")
    repeated = run_cli_json(*words[3:])
    assert repeated["leaderboard"] == [] and repeated["members"] == document["members"]
    assert_same_final_state("checkpoints/run-2", RUN)
    (command,) = (advice["command"] for advice in document["advice"] if advice["topic"] == "small test")
    assert "--folds 5" in command and "--model" not in command


def test_leaderboard_distinguishes_input_sizes_of_one_backbone(options):
    entries = train(**options, model=["dinov2@28", "dinov2@42"], members=3, steps=1).result.leaderboard
    for prefix, member_count in (("dinov2@28/", 2), ("dinov2@42/", 1)):
        counts = [entry.members for entry in entries if entry.name.startswith(prefix)]
        assert (len(counts), sum(counts)) == (5, member_count)

    # Earlier releases counted the test images when they added a hidden layer, which has another default recipe.
    metadata = Run(RUN).metadata
    head = replace(metadata.settings.models[0].architecture, hidden=256, starts_from_ridge=False)
    recipe = get_default_hyperparameters(head, metadata.data.sizes["train"], None)
    model = replace(metadata.settings.models[0], architecture=head, recipe=recipe)
    metadata = replace(metadata, settings=replace(metadata.settings, models=(model,), model_orders=()))
    assert get_reproduction_options(metadata).keys() == {"data", "model", "members"}


def test_names_show_the_layers_that_distinguish_members(options):
    models = ["dinov2@28/pooled", "dinov2@28/pooled", "convnext/pooled", "dinov2@28/block2"]
    result = run_cli("train", **options, model=models, members=4, steps=2)
    assert "4 members of dinov2/pooled, convnext, dinov2/block2, 2 steps" in result.output
    assert "3 dinov2/block2" in result.output and "dinov2/block2" in run_cli_json("runs")["runs"][0]["models"]
    metadata = Run(RUN).metadata
    assert get_reproduction_options(metadata)["model"] == models
    assert get_follow_up_options(metadata)["model"] == ["dinov2@28", "convnext"]

    config = metadata.settings
    longer = replace(config.models[0], recipe=replace(config.models[0].recipe, steps=3))
    assert (
        get_reproduction_options(replace(metadata, settings=replace(config, models=(longer, *config.models[1:]))))
        is None
    )
