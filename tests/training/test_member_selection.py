"""Runs whose members are selected by out-of-fold scores. The test backbones are tiny and random."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from models.tiny_backbones import write_tiny_backbones
from PIL import Image
from safetensors.numpy import load_file
from support import assert_same_final_state, get_checkpoint_path, train
from threadpoolctl import threadpool_limits

import ensemble
from ensemble import InputError
from ensemble.api.train import train_with_listener
from ensemble.engines.features import Backbone
from ensemble.engines.tensorflow.backbones import TensorFlowFeatureExtractor
from ensemble.engines.tensorflow.backend import keras
from ensemble.models.backbones.weights import WeightsUnavailable
from ensemble.options import TrainOptions
from ensemble.runs.run import Run
from ensemble.training import member_selection, model_selection
from ensemble.training.events import PreprocessingProgress

SIDE = 68  # too large for the scratch CNN to be a candidate, which keeps these tests quick


def create_patch_images(count, class_count=3, side=SIDE, seed=0):
    """Return noise images whose class is the position of a bright patch."""
    labels, size = np.arange(count) % class_count, side // 4
    images = np.random.default_rng(seed).integers(0, 120, (count, side, side, 3), np.uint8)
    for image, (row, column) in zip(images, np.transpose(np.divmod(labels, 2)) + 1, strict=True):
        image[row * size : (row + 1) * size, column * size : (column + 1) * size] += 120
    return images, labels


def create_noise_images(count):
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (count, SIDE, SIDE, 3), np.uint8), rng.permutation(count) % 2


def open_run(name="run-1"):
    return Run(Path("checkpoints") / name)


def list_member_heads(name="run-1", members=None):
    config = open_run(name).config
    return [(model.name, model.architecture.layers) for model in map(config.get_model, members or range(10))]


def build_linear_model(input_shape, num_classes):
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(num_classes)])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_tiny_backbones(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def options(working_directory, weights):
    return {"data": create_patch_images(48), "weights": weights, "model": "mobilenet", "members": 1, "steps": 2}


def test_growth_branch_and_repeated_command_are_bit_identical(options, monkeypatch):
    options |= {"data": create_noise_images(40), "model": ["mobilenet@64", "dinov2@56"], "save_every": 1}
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("first").absolute()))
    with threadpool_limits(2):
        train(**options | {"members": 7}, run="reference")
    assert len(set(list_member_heads("reference"))) > 1
    with threadpool_limits(1):
        train(**options | {"members": 3}, run="grown", resume_or_start=True)
        assert open_run("grown").metadata.leaderboard == open_run("reference").metadata.leaderboard
        # With an empty cache, each backbone computes only the selected layers.
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("second").absolute()))
        train(**options | {"members": 7}, run="grown", resume_or_start=True)
    assert_same_final_state("checkpoints/grown", "checkpoints/reference", members=7)
    train(run="grown", restore_step=1, as_="branch")
    assert_same_final_state("checkpoints/branch", "checkpoints/reference", members=7)


def test_only_layers_of_existing_members_are_computed(options, monkeypatch):
    train(**options | {"data": create_noise_images(40), "model": None})
    assert len(open_run().config.models) > 1
    requests, extract = [], Backbone.extract_features

    def record_request(self, images, layers, *arguments):
        requests.append((self.name, set(layers)))
        return extract(self, images, layers, *arguments)

    monkeypatch.setattr(Backbone, "extract_features", record_request)
    train(resume=True, steps=3).predict(create_noise_images(2)[0])
    name, layers = list_member_heads()[0]
    assert requests and all(request == (name, set(layers)) for request in requests)


def test_patch_position_selects_grid_layer_regardless_of_test_split(options):
    images, labels = create_patch_images(60)
    result = train(**options | {"data": (images[:48], labels[:48])}, test_data=(images[48:], labels[48:])).result
    assert result.accuracy == 1 and list_member_heads()[0][1] != ("pooled",)
    train(**options | {"data": (images[:48], labels[:48])}, test_data=create_noise_images(12))
    assert open_run("run-2").metadata.leaderboard == open_run().metadata.leaderboard
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)


def test_fold_members_ignore_labels_of_their_fold(options, monkeypatch):
    # Folds are stratified, so they would otherwise change with the labels.
    for module in ("training.member_selection", "runs.artifacts"):
        monkeypatch.setattr(f"ensemble.{module}.assign_folds", lambda labels, *_: np.arange(len(labels)) % 2)
    images, labels = create_noise_images(200)
    options |= {"model": "mobilenet@64", "folds": 2, "members": 2}
    trained = train(**options | {"data": (images, labels)})
    assert 0.4 < trained.result.accuracy < 0.6
    fold = {image.tobytes() for image in trained._members.load_dataset().train.images[:][::2]}
    changed = np.where([image.tobytes() in fold for image in images], np.arange(200) % 2, labels)
    train(**options | {"data": (images, changed)})
    assert list_member_heads("run-2", range(0, 10, 2)) == list_member_heads("run-1", range(0, 10, 2))
    assert open_run("run-2").metadata.leaderboard == open_run().metadata.leaderboard
    first, second = (load_file(get_checkpoint_path(f"checkpoints/{run}", 0, 2)) for run in ("run-1", "run-2"))
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "overrides",
    [
        {"bagging": True, "members": 3, "class_weights": True},
        {"cycles": 2, "rotate": 2, "dropout": 0.1, "learning_rate": 1e-4},
    ],
)
def test_selected_heads_learn_with_training_options(options, overrides):
    images, labels = create_patch_images(12, seed=1)
    assert train(**options | overrides).predict(images).probabilities.argmax(1).tolist() == labels.tolist()


def test_three_images_per_class_suffice(options):
    images, labels = create_patch_images(6, class_count=2)
    images[labels == 1, ..., 0] = 0
    assert (
        train(**options | {"data": (images, labels)}).predict(images).probabilities.argmax(1).tolist()
        == labels.tolist()
    )


def test_class_with_one_group_is_learned(options):
    images, labels = create_patch_images(48)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{2 if label == 2 else index}_{index}.png")
    trained = train(**options | {"data": "photos"}, group_pattern=r"(\d+)_")
    assert trained.predict(images).probabilities.argmax(1).tolist() == labels.tolist()


def test_warm_start_from_folds_keeps_members_and_adds_classes(options):
    options |= {"model": ["mobilenet@64", build_linear_model]}
    train(**options | {"members": 4}, folds=2)
    grown = {"data": create_patch_images(48, class_count=4), "members": 5, "init_from": "run-1"}
    assert len(train(**options | grown, learning_rate=1e-30)) == 5
    for member in range(4):
        old, new = (load_file(get_checkpoint_path(f"checkpoints/{run}", member, 2)) for run in ("run-1", "run-2"))
        name = next(name for name in old if name.startswith("model/") and name.endswith("kernel"))
        np.testing.assert_array_equal(new[name][:, :3], old[name])
    with pytest.raises(InputError, match="needs the same models"):
        train(**options | grown | {"model": "convnext"})


def test_default_student_keeps_the_first_head_and_others_get_more_steps(options, monkeypatch):
    monkeypatch.setattr("ensemble.api.distill._measure_throughput", lambda *_: 1.0)
    train(**options | {"model": "mobilenet@64"})
    ensemble.distill(run="run-1", quiet=True)
    assert open_run("run-2").config.models[0].architecture == open_run().config.models[0].architecture
    ensemble.distill(run="run-1", model="softmax", quiet=True)
    assert [open_run(name).config.get_total_steps(0) for name in ("run-2", "run-3")] == [6, 900]


def test_classifier_selects_heads(options):
    classifier = ensemble.Classifier(**{name: options[name] for name in ("model", "weights", "members", "steps")})
    assert classifier.fit(*options["data"]).score(*create_patch_images(12, seed=1)) == 1


def test_small_images_add_scratch_candidate_bounded_by_steps(options, monkeypatch):
    stop_steps, segment = [], member_selection.Segment
    monkeypatch.setattr(member_selection, "Segment", lambda *values: stop_steps.append(values[2]) or segment(*values))
    weights = write_tiny_backbones("tiny")
    for name in ("dinov2", "convnext"):
        (weights / f"{name}.safetensors").unlink()
    train(**options | {"data": create_patch_images(30, side=12), "model": None, "weights": weights})
    metadata = open_run().metadata
    assert {score.model for score in metadata.leaderboard} == {"mobilenet", "fast"} and stop_steps == [2] * 2
    assert "without dinov2 and convnext" in metadata.notes[0]


def test_failed_download_limits_other_backbones_to_the_cache(options, monkeypatch):
    timeouts, fetch = {}, model_selection.fetch_weights

    def fetch_cached_weights(name, _, timeout):
        timeouts[name] = timeout
        if name != "convnext":
            raise WeightsUnavailable(f"Cannot download {name}.")
        return fetch(name, options["weights"])

    monkeypatch.setattr(model_selection, "fetch_weights", fetch_cached_weights)
    train(**options | {"model": None, "weights": None})
    assert [name for name, timeout in timeouts.items() if timeout] == ["mobilenet"]
    assert {name for name, _ in list_member_heads()} == {"convnext"}


def test_signal_during_selection_writes_no_run_and_keeps_features(options, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    counts, extract = [], TensorFlowFeatureExtractor.__call__

    def record_count(self, images):
        counts.append(len(images) * (images.dtype == np.uint8))  # an extractor checks itself on float images
        return extract(self, images)

    monkeypatch.setattr(TensorFlowFeatureExtractor, "__call__", record_count)

    def interrupt(event):
        if (
            isinstance(event, PreprocessingProgress)
            and "Features" in event.description
            and event.completed == event.total
        ):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_with_listener(TrainOptions(**options), interrupt)
    assert not list(Path("checkpoints").glob("*run*"))
    interrupted_count = sum(counts)
    train_with_listener(TrainOptions(**options), lambda _: None).evaluate(report=False)
    assert interrupted_count == open_run().metadata.data.sizes["train"] and sum(counts) == 48
