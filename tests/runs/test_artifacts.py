"""The runs in version-1-data were created by the release that wrote format 1. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from data.source_files import write_class_directories
from data.synthetic_images import create_photos, reencode_images
from PIL import Image
from support import run_cli_json, train

import ensemble

STORED_RUNS = Path(__file__).parents[1] / "stored_runs/version-1-data"
MINIMAL_OPTIONS = {"model": "softmax", "members": 1, "steps": 1}
LABELS = np.arange(12) % 2


@pytest.fixture
def format_1_runs(working_directory):
    shutil.copytree(STORED_RUNS, working_directory, dirs_exist_ok=True)
    originals = [np.asarray(Image.open(f"photos/{label}/{index}.jpg")) for index, label in enumerate(LABELS)]
    write_class_directories(working_directory / "again", reencode_images(originals), LABELS, ".jpg")


def list_evaluated_files(run, data=None):
    return sorted(Path(source).name for source in ensemble.load(run).evaluate(data, report=False).examples.sources)


@pytest.mark.parametrize("run", ["photos", "totals"])
def test_format_1_run_resumes_with_unchanged_pixels(run, format_1_runs):
    assert train(run=run, resume=True, steps=2).step == 2


def test_format_1_run_detects_near_duplicates_from_source_images(format_1_runs):
    held_out = list_evaluated_files("photos", "photos")
    assert len(held_out) == 4 and list_evaluated_files("photos", "again") == held_out
    train(data="again", run="later", init_from="photos", steps=1)
    assert list_evaluated_files("later") == list_evaluated_files("photos")

    for index in (0, 2, 4):
        Path(f"photos/0/{index}.jpg").unlink()
    assert any(
        "of its training images are missing from the original path" in note
        for note in ensemble.load("photos").evaluate("again").notes
    )
    shutil.rmtree("photos")
    assert any(
        "its data is missing from the original path" in note for note in ensemble.load("photos").evaluate("again").notes
    )


def test_run_detects_near_duplicates_of_deleted_and_inherited_training_images(working_directory):
    first, second = create_photos(12), create_photos(12, seed=1)
    train(data=write_class_directories(working_directory / "first", first, LABELS), run="first", **MINIMAL_OPTIONS)
    train(data=(second, LABELS), run="second", init_from="first", steps=1)
    shutil.rmtree("first")
    for images in (first, second):
        assert ensemble.load("second").evaluate((reencode_images(images), LABELS), report=False).left_out == 8


def test_stored_scale_is_used_by_predict_and_export(working_directory):
    values = (create_photos(12, side=16)[..., 0] // np.where(LABELS, 1, 20)[:, None, None]).astype(np.uint16) * 16
    directory = write_class_directories(working_directory / "camera", values, LABELS, ".tif")
    (directory / "0/empty.tif").touch()
    assert run_cli_json("data", directory)["left_out"] == [{"source": "0/empty.tif", "reason": "it is empty"}]
    train(data=directory, **MINIMAL_OPTIONS)
    loaded = ensemble.load()
    expected = loaded.predict((values[:1] // 16).astype(np.uint8)).probabilities
    assert np.array_equal(loaded.predict(directory / "0/0.tif").probabilities, expected)
    assert "Divide values of 0..4095 by 16" in loaded.export("model.keras").read_text()


def test_student_and_its_warm_start_exclude_near_duplicates_of_training_images(working_directory):
    images = create_photos(12)
    train(data=write_class_directories(working_directory / "data", images, LABELS), run="teacher", **MINIMAL_OPTIONS)
    ensemble.distill("teacher", as_="student", steps=1, quiet=True)
    write_class_directories(working_directory / "again", reencode_images(images), LABELS, ".jpg")
    train(data="again", run="warm", init_from="student", steps=1)
    assert list_evaluated_files("warm") == [name.replace(".png", ".jpg") for name in list_evaluated_files("teacher")]
    shutil.rmtree("data")
    assert ensemble.load("student").evaluate("again", report=False).left_out == 8
