"""Data is reloaded from a manifest, whatever the readers would infer."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from data.source_files import create_noise_images, write_class_directories, write_csv, write_idx
from PIL import Image
from pyarrow import parquet
from support import assert_same_final_state, run_cli, train

import ensemble
from ensemble.data import SPLITS, DataOptions, load_dataset, reload_dataset
from ensemble.data.loading import load_from_manifest
from ensemble.errors import InputError

IMAGES, LABELS = create_noise_images(30), np.arange(30) % 2
MINIMAL_OPTIONS = {"model": "softmax", "members": 1, "save_every": 1}


def write_directory(root, labels=LABELS):
    write_class_directories(root / "data", IMAGES, labels)
    (root / "data/0/empty.png").touch()
    (root / "data/0/notes.md").touch()
    return root / "data"


def write_archive(root, labels=LABELS):
    shutil.make_archive(root / "data", "zip", write_directory(root))
    return root / "data.zip"


def write_file_table(root, labels=LABELS):
    write_class_directories(root, IMAGES, ["images"] * 30)
    rows = [[f"images/{index}.png", label, index // 3] for index, label in enumerate(labels)]
    return write_csv(root / "labels.csv", [["file", "label", "site"], *rows, ["images/absent.png", 0, 0]])


def write_table_directory(root, labels=LABELS):
    return write_file_table(root, labels).parent


def write_pixel_table(root, labels=LABELS):
    header = ["id", "label", "split", *(f"pixel{index}" for index in range(64))]
    rows = [[i, label, "train" if i % 5 else "test", *IMAGES[i].ravel()] for i, label in enumerate(labels)]
    return write_csv(root / "pixels.csv", [header, *rows], ";")


def write_npz(root, labels=LABELS):
    np.savez(root / "data.npz", x_train=IMAGES[5:], y_train=labels[5:], x_test=IMAGES[:5], y_test=labels[:5])
    return root / "data.npz"


def write_idx_pair(root, labels=LABELS):
    return write_idx(root, IMAGES, labels)


def write_parquet_shards(root, labels=LABELS):
    write_class_directories(root, IMAGES, [".images"] * 30)
    cells = [(root / f".images/{index}.png").read_bytes() for index in range(30)]
    for shard in range(2):
        table = pa.table({"image": cells[shard::2], "label": [*labels[shard * 15 :][:14], None]})
        parquet.write_table(table, root / f"train-{shard}.parquet")
    return root


WRITERS = [
    *(write_directory, write_archive, write_file_table, write_table_directory),
    *(write_pixel_table, write_npz, write_idx_pair, write_parquet_shards),
]


def describe_dataset(dataset):
    splits = [dataset.get_split(name) for name in SPLITS]
    return (
        [
            (split.images[:].tobytes(), split.labels.tolist(), split.group_ids.tolist(), list(split.sources))
            for split in splits
        ],
        (dataset.fingerprint, dataset.kind, dataset.notes, dataset.skipped, dataset.summary, dataset.unlabeled_paths),
    )


def disable_inference(monkeypatch):
    def raise_error(*_):
        raise AssertionError("the readers were used")

    monkeypatch.setattr("ensemble.data.loading._read_training_data", raise_error)


@pytest.mark.parametrize("write", WRITERS)
def test_manifest_reloads_moved_data_as_the_readers_do(write, working_directory, monkeypatch):
    Path("before").mkdir()
    source = write(Path("before"))
    options = DataOptions(group_column="site" if write is write_file_table else None)
    original = load_dataset(source, options=options)
    assert str(working_directory) not in zlib.decompress(original.manifest["document"]).decode()
    Path("before").rename("after")
    moved = working_directory / "after" / source.relative_to("before")
    expected = describe_dataset(reload_dataset(moved, None, options, original.split_assignment))
    disable_inference(monkeypatch)
    reloaded = load_from_manifest(moved, None, original.manifest, original.split_assignment)
    assert reloaded.fingerprint == original.fingerprint
    assert describe_dataset(reloaded) == expected


@pytest.mark.parametrize("write", WRITERS[2:])
def test_manifest_is_not_used_after_a_label_changes(write, tmp_path):
    original = load_dataset(source := write(tmp_path))
    write(tmp_path, np.where(np.arange(30) == 7, 0, LABELS))
    assert load_from_manifest(source, None, original.manifest, original.split_assignment) is None


def test_run_continues_branches_and_distills_without_inference(working_directory, monkeypatch):
    write_class_directories(working_directory, IMAGES[6:], LABELS[6:])
    test_data = write_class_directories(working_directory / ".test", IMAGES[:6], LABELS[:6])
    for run, steps in (("expected", 3), ("resumed", 2)):
        train(data=".", test_data=test_data, run=run, steps=steps, **MINIMAL_OPTIONS)
    assert run_cli("data", ".").exit_code == 0  # writes a sample sheet below the source
    disable_inference(monkeypatch)
    train(run="resumed", resume=True, steps=3)
    assert_same_final_state("checkpoints/resumed", "checkpoints/expected", members=1)
    train(run="resumed", restore_step=2, as_="branch")
    ensemble.distill("branch", as_="student", steps=1, quiet=True)
    assert train(run="student", resume=True, steps=2).step == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda: Image.fromarray(IMAGES[0] // 2).save("data/0/0.png"),
        lambda: Image.fromarray(IMAGES[0] // 2).save("data/0/new.png"),
        lambda: Image.fromarray(IMAGES[0] // 2).save("data/0/empty.png"),
        lambda: Path("data/0/0.png").unlink(),
        lambda: Path("data/0/0.png").rename("data/1/0.png"),
    ],
    ids=["edited", "added", "repaired", "removed", "relabeled"],
)
def test_changed_directory_is_rejected(change, working_directory):
    train(data=write_directory(working_directory), steps=1, **MINIMAL_OPTIONS)
    change()
    with pytest.raises(InputError, match="content has changed"):
        train(resume=True, steps=2)


def test_run_records_a_new_manifest_after_files_are_renamed(working_directory, monkeypatch):
    train(data=write_directory(working_directory), steps=1, **MINIMAL_OPTIONS)
    Path("data/0/0.png").rename("data/0/renamed.png")
    train(resume=True, steps=2)
    disable_inference(monkeypatch)
    assert train(resume=True, steps=3).step == 3
