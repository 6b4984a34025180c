import os
from pathlib import Path

import pytest

from ensemble import InputError
from ensemble.export.description import write_description
from ensemble.export.formats import check_export_path
from ensemble.export.overwrite_policy import check_overwrite

FILES = ["output.csv", "user.csv", "labels.csv", "set/labels.csv", "set/output.csv", "other/run.json", "notes/a.txt"]
RUN_FILES = ["runs/one/catalog.json", "runs/one/member-0/step"]  # a corrupt run without run.json


@pytest.mark.parametrize(
    ("path", "error", "forced_error"),
    [
        ("new.csv", None, None),
        ("output.csv", None, None),
        ("set/new.csv", None, None),
        ("set/output.csv", None, None),
        ("other/new.csv", None, None),
        ("user.csv", "not recognized as this program's", None),
        ("notes", "not recognized as this program's", None),
        *((path, "the input", "the input") for path in ("labels.csv", "set/labels.csv", "set", "soft.csv", "hard.csv")),
        *(
            (path, "inside the run one", "inside the run one")
            for path in (*RUN_FILES, "runs/one/new/a.csv", "link/new.csv")
        ),
        *((path, "contains a run", "contains a run") for path in ("runs", "runs/one")),
        ("pipe", "a pipe", "a pipe"),
    ],
)
def test_overwrite_allows_recognized_output_and_protects_inputs_and_runs(working_directory, path, error, forced_error):
    for name in FILES + RUN_FILES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("output" if "output" in name else "user data")
    Path("soft.csv").symlink_to("labels.csv")
    Path("hard.csv").hardlink_to("labels.csv")
    Path("link").symlink_to("runs/one")
    os.mkfifo("pipe")
    for force, message in ((False, error), (True, forced_error)):
        arguments = Path(path), lambda file: file.read_text() == "output", ["labels.csv", "set", "mnist"], force
        if message is None:
            check_overwrite(*arguments)
        else:
            with pytest.raises(InputError, match=message):
                check_overwrite(*arguments)


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("link.csv", "symlink"),
        ("dangling.csv", "symlink"),
        ("table.csv", "the input"),
        ("kept/catalog.json", "Manager"),
    ],
)
def test_force_preserves_symlinks_linked_data_and_manager_files(working_directory, path, message):
    create_files("target.csv", "table.csv", "data/a.png", "kept/catalog.json", "kept/manager.json")
    for link, target in {"link.csv": "target.csv", "dangling.csv": "absent", "data/labels.csv": "../table.csv"}.items():
        Path(link).symlink_to(target)
    with pytest.raises(InputError, match=message):
        check_overwrite(Path(path), lambda _: False, ["data"], force=True)


@pytest.mark.parametrize(
    ("path", "format", "user_file"),
    [
        ("images", "savedmodel", "images/0.png"),
        ("images/0.png", "litert", "images/0.png"),
        ("labels", "savedmodel", "labels.json"),
        *(("served", "savedmodel", f"served/{name}") for name in ("a.txt", "assets/a.txt", "variables/a.txt")),
    ],
)
def test_forced_export_replaces_only_a_model(working_directory, path, format, user_file):
    create_files("served/saved_model.pb", "served/variables/variables.index", "other.tflite")
    check_export_path(Path("served"), "savedmodel", force=True)
    check_export_path(Path("other.tflite"), "litert", force=True)
    write_description(Path("served"), dict.fromkeys(["run", "step", "format", "classes", "preparation"]))
    create_files(user_file)
    with pytest.raises(InputError, match="never replaced"):
        check_export_path(Path(path), format, force=True)
