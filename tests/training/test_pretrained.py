"""Members on pretrained backbones. The test backbones are tiny and random."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from models.tiny_backbones import write_tiny_backbones
from safetensors.numpy import load_file
from support import (
    assert_same_final_state,
    flip_bit,
    get_checkpoint_path,
    is_bit_identical,
    run_cli,
    run_cli_json,
    train,
)

import ensemble
from ensemble import DamagedCheckpoint, EnsembleError, InputError, Stopped
from ensemble.api.train import train_with_listener
from ensemble.engines import features
from ensemble.engines.tensorflow.backbones import TensorFlowFeatureExtractor
from ensemble.engines.tensorflow.backend import keras
from ensemble.models.backbones import defaults
from ensemble.options import TrainOptions
from ensemble.runs.run import Run
from ensemble.training import model_selection
from ensemble.training.events import PreprocessingProgress

RUN = Path("checkpoints/run-1")


def create_tinted_images(count, seed=0):
    """Return noise images whose class is their brightest channel."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 120, (count, 20, 24, 3), np.uint8)
    images[np.arange(count), ..., labels] += 120
    return images, labels


@pytest.fixture
def photos(working_directory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(working_directory / "cache"))
    images, labels = create_tinted_images(60)
    np.savez("photos.npz", x=images, y=labels)
    return {
        "data": "photos.npz",
        "weights": write_tiny_backbones("tiny"),
        "model": "pretrained",
        "members": 2,
        "steps": 20,
        "save_every": 10,
    }


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the image count of each backbone call."""
    counts, extract = [], TensorFlowFeatureExtractor.__call__

    def record_count(self, images):
        counts.append(len(images) * (images.dtype == np.uint8))  # an extractor checks itself on float images
        return extract(self, images)

    monkeypatch.setattr(TensorFlowFeatureExtractor, "__call__", record_count)
    return counts


@pytest.fixture
def offline(monkeypatch):
    def raise_unavailable(name, *_):
        raise model_selection.WeightsUnavailable(f"Cannot download {name}.")

    monkeypatch.setattr(model_selection, "fetch_weights", raise_unavailable)


def test_pretrained_uses_both_backbones_and_features_are_extracted_once(photos, batch_sizes):
    result = run_cli("train", **photos | {"members": 4, "steps": 100, "save_every": 100}, precision="float32")
    assert result.exit_code == 0 and sum(batch_sizes) == 2 * 60
    report = run_cli_json("evaluate")
    assert [member["model"].partition("/")[0] for member in report["members"]] == ["dinov2", "convnext"] * 2
    assert report["ensemble"]["accuracy"] == 1
    assert get_checkpoint_path(RUN, 0, 100).stat().st_size < (RUN / "backbone-convnext.safetensors").stat().st_size / 5
    assert not is_bit_identical(get_checkpoint_path(RUN, 0, 100), get_checkpoint_path(RUN, 2, 100))

    images, labels = create_tinted_images(60)
    extra = create_tinted_images(6, seed=1)
    grown = np.concatenate([extra[0], images]), np.concatenate([extra[1], labels])
    train(**photos | {"data": grown}, precision="float32")
    # The 12 held-out images lack the layers that were not selected, and may have moved to the training split.
    assert 2 * 66 <= sum(batch_sizes) <= 2 * (66 + 12)


def test_moved_run_resumes_predicts_and_exports_offline(photos, monkeypatch):
    train(**photos | {"members": 3}, run="reference", shift=0.1, flip=True)
    train(**photos | {"members": 1}, shift=0.1, flip=True)
    for directory in ("tiny", "cache"):
        shutil.rmtree(directory)
    monkeypatch.setattr(model_selection, "fetch_weights", None)
    train(restore_step=10, model="auto")
    shutil.move("checkpoints/run-2", "checkpoints/moved")
    shutil.rmtree(RUN)
    grown = train(run="moved", resume=True, members=3, model="pretrained")
    assert_same_final_state("checkpoints/moved", "checkpoints/reference")

    images = create_tinted_images(5, seed=2)[0]
    grown.export("all.keras")
    exported = keras.saving.load_model("all.keras")
    np.testing.assert_allclose(exported(images.astype("f4")), grown.predict(images).probabilities, atol=1e-5)
    assert sorted(layer.name for layer in exported.layers if layer.name.startswith(("convnext", "dinov2"))) == [
        "convnext_128",
        "dinov2_168",
    ]
    flip_bit(Path("checkpoints/moved/backbone-dinov2.safetensors"))
    with pytest.raises(DamagedCheckpoint, match="backbone-dinov2"):
        ensemble.load("moved")


@pytest.mark.parametrize(("augmentation", "views"), [({"flip": True}, 1), ({"rotate": 20}, 2)])
def test_augmentation_adds_training_views(photos, batch_sizes, augmentation, views):
    options = photos | {"model": "convnext@64", "members": 1, "precision": "float32"}
    train(**options, augment=False)
    before = sum(batch_sizes)
    train(**options, **{"shift": 0.0, "rotate": 0.0, "zoom": 0.0, "flip": False} | augmentation)
    assert sum(batch_sizes) - before == views * Run(RUN).metadata.data.sizes["train"]
    assert not is_bit_identical(get_checkpoint_path(RUN, 0, 20), get_checkpoint_path("checkpoints/run-2", 0, 20))


def test_interrupted_feature_extraction_keeps_cached_features(photos, batch_sizes, monkeypatch):
    monkeypatch.setattr(features, "_CACHE_FLUSH_INTERVAL_SECONDS", -1)
    options = photos | {"model": "convnext/pooled", "members": 1, "precision": "float32", "augment": False}

    def interrupt(event):
        if isinstance(event, PreprocessingProgress) and "convnext" in event.description and event.completed >= 16:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(Stopped, match="resume=True"):
        train_with_listener(TrainOptions(**options), interrupt)
    batch_sizes.clear()
    train(resume=True)
    assert sum(batch_sizes) <= 60 - 16


def test_fine_tuning_updates_last_blocks_resumes_and_exports(photos):
    tuned = train(**photos | {"steps": 4, "save_every": 2, "model": "convnext", "members": 1}, fine_tune=True)
    early, late = (load_file(get_checkpoint_path(RUN, 0, step)) for step in (2, 4))
    kernels = [name for name in early if name.startswith("model/") and name.endswith("kernel")]
    deltas = [np.abs(late[name] - early[name]).max() for name in kernels]
    assert len(deltas) > 3 and 0 < min(deltas) <= max(deltas[:3]) < deltas[-1] / 3
    train(restore_step=2, fine_tune=True)
    assert_same_final_state("checkpoints/run-2", RUN, members=1)
    images = create_tinted_images(3)[0]
    tuned.export("tuned.keras")
    actual = keras.saving.load_model("tuned.keras")(images.astype("f4"))
    np.testing.assert_allclose(actual, tuned.predict(images).probabilities, atol=1e-5)


def test_backbones_support_mixed_models_distillation_and_warm_start(photos, monkeypatch):
    mixed = train(**photos | {"model": ["dinov2@56", "softmax"]})
    monkeypatch.setattr(model_selection, "fetch_weights", None)
    student = ensemble.distill(steps=60, quiet=True).student
    assert (len(student), student._members.model_specs[0].name, student.result.accuracy) == (1, "dinov2", 1)
    warm_started = train(init_from="run-1", steps=1, learning_rate=1e-30)
    np.testing.assert_allclose(warm_started.result.probabilities, mixed.result.probabilities, atol=1e-6)


def test_distillation_reuses_cached_teacher_features(photos, batch_sizes, monkeypatch):
    train(**photos | {"model": "dinov2@56"}, precision="bfloat16")
    batch_sizes.clear()
    monkeypatch.setattr("ensemble.api.distill._measure_throughput", lambda *_: 1.0)
    assert ensemble.distill(precision="bfloat16", quiet=True).student.result.accuracy == 1
    assert not batch_sizes


def test_auto_falls_back_to_fast_without_weights_and_adds_note(photos, offline):
    options = photos | {"weights": None, "model": None, "members": 1, "steps": 2}
    output = run_cli("train", **options).stdout
    assert "1 member of fast" in output and output.count("Cannot download mobilenet") == 2
    assert "Trained from scratch" in run_cli_json("evaluate")["notes"][0]
    for overrides in ({"model": "dinov2"}, {"model": "pretrained"}, {"fine_tune": True}, {"weights": "absent"}):
        with pytest.raises(EnsembleError, match="Cannot download"):
            train(**options | overrides)
    assert [path.name for path in Path("checkpoints").glob("run-*")] == ["run-1"]


def test_digits_use_fast_without_fetching_weights(working_directory, digits_path, monkeypatch):
    monkeypatch.setattr(model_selection, "fetch_weights", None)
    assert "1 member of fast" in run_cli("train", data=digits_path, members=1, steps=1).stdout
    with pytest.raises(InputError, match="needs a backbone"):
        train(data=digits_path, model="fast", fine_tune=True)


@pytest.mark.parametrize(
    ("shape", "count", "sizes"),
    [
        ((168, 168, 3), 1000, [(168, 168), (160, 160)]),
        ((32, 32, 3), 1000, [(168, 168), (128, 128)]),
        ((32, 32, 3), 60_000, [(154, 154), (96, 96)]),
        ((224, 4000, 1), 60_000, [(224, 448), (224, 448)]),
    ],
)
def test_backbone_input_size_depends_on_image_size_and_count(shape, count, sizes):
    choices = map(defaults.BackboneChoice, ("dinov2", "convnext"))
    split_sizes = {"train": 100, "test": count - 100}
    assert [defaults.create_architecture(choice, shape, split_sizes, False).size for choice in choices] == sizes


@pytest.mark.parametrize(("train_size", "expected"), [(4000, (True, 0)), (4001, (False, 0)), (8000, (False, 256))])
def test_head_depends_only_on_training_split_size(train_size, expected):
    split_sizes = {"train": train_size, "validation": 500, "test": 10_000}
    head = defaults.create_architecture(defaults.BackboneChoice("dinov2"), (32, 32, 3), split_sizes, False)
    assert (head.starts_from_ridge, head.hidden) == expected
