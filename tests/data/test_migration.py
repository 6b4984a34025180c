"""The runs in version-2-data were written by the format 2 release. Do not regenerate them."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from data.source_files import write_class_directories
from data.synthetic_images import reencode_images
from PIL import Image
from safetensors.numpy import load_file
from support import train

import ensemble
from ensemble.errors import InputError

STORED_RUNS = Path(__file__).parents[1] / "stored_runs"
LABELS = np.arange(12) % 2


@pytest.fixture(autouse=True)
def copy_stored_runs(working_directory):
    shutil.copytree(STORED_RUNS / "version-2-data", working_directory, dirs_exist_ok=True)
    shutil.copytree(STORED_RUNS / "version-1-data/photos", "photos")
    shutil.copytree("photos/0", "sorted/cat")
    shutil.copytree("photos/1", "sorted/no_label")


def assert_current_format(run):
    names = load_file(f"checkpoints/{run}/splits.safetensors").keys()
    assert {"hashes", "manifest/document"} <= names and "thumbnails" not in names


@pytest.mark.parametrize("run", ["thousands", "average", "subtotal", "no_label"])
def test_format_2_run_resumes_with_legacy_rules_and_stores_manifest(run, monkeypatch):
    assert train(run=run, resume=True, steps=2).step == 2
    assert_current_format(run)
    monkeypatch.setattr("ensemble.data.loading._read_training_data", None)
    assert train(run=run, resume=True, steps=3).step == 3


@pytest.mark.parametrize(
    ("run", "old", "new"),
    [("thousands", "0.jpg,5", "0.jpg,10"), ("average", "average", "poor"), ("subtotal", "\nsubtotal", "\na")],
)
def test_changed_label_is_rejected(run, old, new):
    table = Path(f"{run}.csv")
    table.write_text(table.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match="content has changed"):
        train(run=run, resume=True, steps=2)


def test_runs_derived_from_format_2_store_no_thumbnails():
    train(run="teacher", restore_step=1, as_="branch")
    train(run="warm", init_from="teacher", steps=1)
    ensemble.distill("teacher", as_="distilled", steps=1, quiet=True)
    for run in ("branch", "warm", "distilled"):
        assert_current_format(run)


@pytest.mark.parametrize("deleted", ["photos", "checkpoints/teacher"])
def test_student_of_format_2_excludes_near_duplicates_of_training_images(deleted, working_directory):
    originals = [np.asarray(Image.open(f"photos/{label}/{index}.jpg")) for index, label in enumerate(LABELS)]
    write_class_directories(working_directory / "again", reencode_images(originals), LABELS, ".jpg")
    shutil.rmtree(deleted)
    assert ensemble.load("student").evaluate("again", report=False).left_out == 8


def test_run_in_bucket_is_migrated_on_resume(s3):
    root = f"{s3.address}/checkpoints"
    fsspec.filesystem("s3").put("checkpoints/no_label", f"{root}/no_label", recursive=True)
    train(run="no_label", resume=True, steps=2, checkpoints=root)
    fsspec.filesystem("s3").get_file(f"{root}/no_label/splits.safetensors", "checkpoints/no_label/splits.safetensors")
    assert_current_format("no_label")
