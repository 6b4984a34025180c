"""Train and write a competition submission, with the data directory as the working directory."""

import csv
import io
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from data.source_files import create_noise_images, write_class_directories, write_csv
from support import run_cli, run_cli_json

import ensemble
from ensemble.errors import InputError
from ensemble.reporting.submission import SampleSubmission, SubmissionWriter

FAST_OPTIONS = {"model": "softmax", "steps": 40, "members": 1}
TRUE_LABELS = {"10": "light", "2": "dark", "1": "light", "0": "dark"}  # not in the files' order


def create_dark_and_light_images(count, seed):
    """Return dark images at even indices and light images at odd indices."""
    return create_noise_images(count, seed=seed) // 4 + (np.arange(count) % 2 * 180).astype(np.uint8)[:, None, None]


@pytest.fixture(scope="module")
def trained_competition(tmp_path_factory):
    directory = tmp_path_factory.mktemp("competition")
    write_class_directories(directory / "train", create_dark_and_light_images(40, 0), ["dark", "light"] * 20)
    write_class_directories(directory, create_dark_and_light_images(4, 1), ["test"] * 4)
    (directory / "test/3.png").rename(directory / "test/10.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return directory, run_cli("train", data=".", **FAST_OPTIONS).stdout


@pytest.fixture
def competition(trained_competition, working_directory):
    shutil.copytree(trained_competition[0], working_directory, dirs_exist_ok=True)


def predict_submission(header, placeholder, ids=TRUE_LABELS, images="test", **options):
    write_csv(Path("sample.csv"), [header, *([name, *placeholder] for name in ids)])
    return run_cli("predict", images, submission="sample.csv", out="submission.csv", **options)


def read_submission():
    return list(csv.reader(Path("submission.csv").read_text().splitlines()))


def test_train_and_data_suggest_predicting_the_unlabeled_directory(trained_competition, competition):
    assert "predict test --run run-1 --out" in trained_competition[1]
    output = run_cli("data", ".").stdout
    assert "Read as one directory per class, in 'train'." in output and "predict test\n" in output


def test_submission_follows_sample_order_and_terminal_shows_a_summary(competition):
    result = predict_submission(["id", "shade", "Usage"], ["dark", "Public"])
    assert read_submission() == [["id", "shade", "Usage"], *([*row, "Public"] for row in TRUE_LABELS.items())]
    assert "4 images labeled" in result.stdout and ".png" not in result.stdout


@pytest.mark.parametrize(
    ("header", "placeholder", "light_column"),
    [
        (["Light", "Dark"], [0, 0], 1),
        (["p_dark", "p_light"], [0, 0], 2),
        (["is_light"], [0.5], 1),
        (["lightProbability"], [0], 1),
        (["light"], [0], 1),
    ],
)
def test_probability_columns_are_matched_to_classes_by_name(header, placeholder, light_column, competition):
    predict_submission(["image", *header], placeholder, [f"{name}.png" for name in TRUE_LABELS])
    expected = ensemble.load().predict([f"test/{name}.png" for name in TRUE_LABELS]).probabilities[:, 1]
    assert read_submission()[0] == ["image", *header] and [row[0] for row in read_submission()[1:]] == [
        f"{name}.png" for name in TRUE_LABELS
    ]
    assert np.allclose([float(row[light_column]) for row in read_submission()[1:]], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("classes", "column_name", "placeholder", "expected_cell"),
    [
        (["cancer", "normal"], "has_cancer", 0.5, "0.75"),
        (["cancer", "normal"], "is_cancer", False, "True"),
        (["cancer", "normal"], "normal", "FALSE", "FALSE"),
        (["cancer", "normal"], "label", 0, "cancer"),
        (["cancer", "no_cancer"], "p_no_cancer", 0, "0.25"),
        (["0", "1"], "target", 0.5, "0.25"),
        (["0", "1"], "probability", 0, "0.25"),
        (["0", "1"], "has_cactus", 0, "0"),
        (["Yes", "no"], "target", 0.5, "0.75"),
        (["cancer", "normal"], "target", 0.5, None),
        (["cancer", "normal"], "not_cancer", 0.5, None),
        (["cancer", "normal"], "cancer_or_normal", 0.5, None),
    ],
)
def test_single_column_refers_to_the_class_in_its_name(classes, column_name, placeholder, expected_cell, tmp_path):
    write_csv(tmp_path / "sample.csv", [["id", column_name], [1, placeholder]])
    arguments, file = (tmp_path / "sample.csv", classes, [], ["1.png"]), io.StringIO()
    if expected_cell is None:
        with pytest.raises(InputError, match="whether it refers to 'cancer' or 'normal'"):
            SampleSubmission(*arguments)
        return
    writer = SubmissionWriter(file, SampleSubmission(*arguments))
    writer.add(SimpleNamespace(sources=["1.png"], labels=classes[:1], probabilities=np.array([[0.75, 0.25]])))
    writer.finish()
    assert file.getvalue() == f"id,{column_name}\n1,{expected_cell}\n"


def test_pixel_rows_are_matched_by_id_column_or_row_number(competition):
    names, rows = [f"pixel{index}" for index in range(64)], create_dark_and_light_images(3, 2).reshape(3, -1).tolist()
    write_csv(Path("bare.csv"), [names, *rows])
    write_csv(Path("named.csv"), [["id", *names], *([name, *row] for name, row in zip((3, 1, 2), rows, strict=True))])
    for images, labels in (("bare.csv", ["dark", "light", "dark"]), ("named.csv", ["light", "dark", "dark"])):
        predict_submission(["id", "label"], [0], [1, 2, 3], images, force=True)
        assert [row[1] for row in read_submission()[1:]] == labels


@pytest.mark.parametrize(
    ("header", "ids", "cause"),
    [
        (["id", "label"], [*TRUE_LABELS, "77"], "match no input image"),
        (["id", "dark", "grey"], TRUE_LABELS, "one for each of the run's"),
    ],
)
def test_mismatched_sample_submission_writes_nothing(header, ids, cause, competition):
    result = predict_submission(header, [0] * (len(header) - 1), ids)
    assert result.exit_code == 2 and cause in " ".join(result.stderr.split()) and not Path("submission.csv").exists()


def test_corrupt_image_has_an_empty_submission_row(competition):
    Path("test/2.png").write_bytes(b"")
    assert predict_submission(["id", "label"], [0]).exit_code == 1
    assert [row[1] for row in read_submission()[1:]] == ["light", "", "light", "dark"]


def test_overwriting_a_submission_requires_force_and_the_sample_is_protected(trained_competition, monkeypatch):
    monkeypatch.chdir(trained_competition[0])  # the submission is then inside the run's data directory
    try:
        assert [predict_submission(["id", "label"], [0], force=force).exit_code for force in (None, None, True)] == [
            0,
            2,
            0,
        ]
        assert run_cli("predict", "test", submission="sample.csv", out="sample.csv", force=True).exit_code == 2
    finally:
        Path("submission.csv").unlink()


def test_outputs_inside_the_data_directory_do_not_change_the_dataset(working_directory):
    write_class_directories(working_directory, create_dark_and_light_images(40, 0), ["dark", "light"] * 20)
    directories = {"checkpoints": "saved", "logs": "board"}
    before = run_cli_json("data", ".", logs="sheets")["fingerprint"]
    run_cli_json("train", data=".", **FAST_OPTIONS, **directories)
    ensemble.load(checkpoints="saved").predict("dark", out="predictions.csv")
    run_cli_json("evaluate", **directories)
    assert run_cli_json("train", resume=True, steps=50, **directories)["step"] == 50
    assert run_cli("runs", "delete", "run-1", yes=True, **directories).exit_code == 0
    after = run_cli_json("data", ".")
    assert (after["fingerprint"], after["classes"]) == (before, ["dark", "light"])


@pytest.mark.parametrize(
    ("column_name", "values", "expected_rows"),
    [
        *((name, [3, 1, 2], [1, 2, 0]) for name in ("id", "key", "")),
        ("", [0, 1, 2], [0, 1, 2]),
        ("label", [3, 1, 2], [0, 1, 2]),
        ("id", [2, 0, 1], None),
        ("id", [7, 8, 9], None),
        ("key", [3, 1, 9], None),
    ],
)
def test_differently_named_id_column_is_matched_by_value_or_refused(
    column_name, values, expected_rows, working_directory
):
    write_csv(Path("test.csv"), [[column_name, "pixel0", "pixel1"], *([value, 0, 0] for value in values)])
    write_csv(Path("sample.csv"), [["ImageId", "Label"], *([index, "a"] for index in (1, 2, 3))])
    sources = [f"test.csv[{row}]" for row in range(3)]
    arguments = Path("sample.csv"), ["a", "b"], ["test.csv"], sources
    if expected_rows is None:
        with pytest.raises(InputError, match=f"compared with the column '{column_name}'"):
            SampleSubmission(*arguments)
    else:
        assert SampleSubmission(*arguments).sources == [sources[row] for row in expected_rows]


def test_ids_that_match_file_names_and_a_column_differently_are_refused(working_directory):
    write_csv(Path("test.csv"), [["id", "file"], [1, "2.png"], [2, "1.png"]])
    write_csv(Path("sample.csv"), [["ImageId", "Label"], [1, "a"], [2, "a"]])
    with pytest.raises(InputError, match="both the file names and the column 'id'"):
        SampleSubmission(Path("sample.csv"), ["a", "b"], ["test.csv"], ["2.png", "1.png"])


@pytest.mark.parametrize("inputs", [["shards"], ["shards/test-0.csv", "shards/test-1.csv"]])
def test_ids_are_matched_by_value_across_tables(inputs, competition):
    header, rows = (
        ["id", *(f"pixel{index}" for index in range(64))],
        create_dark_and_light_images(4, 2).reshape(4, -1).tolist(),
    )
    Path("shards").mkdir()
    write_csv(Path("shards/test-0.csv"), [header, [4, *rows[0]], [1, *rows[1]]])
    write_csv(Path("shards/test-1.csv"), [header, [3, *rows[2]], [2, *rows[3]]])
    write_csv(Path("sample.csv"), [["ImageId", "Label"], *([index, 0] for index in range(1, 5))])
    run_cli("predict", *inputs, submission="sample.csv", out="submission.csv")
    assert [row[1] for row in read_submission()[1:]] == ["light", "light", "dark", "dark"]


def test_ids_resolve_to_test_images_when_training_images_share_their_names(competition):
    predict_submission(["id", "label"], [0], images=".")
    assert dict(read_submission()[1:]) == TRUE_LABELS
    result = predict_submission(
        ["id", "label"], [0], [*TRUE_LABELS, "5"], images=".", force=True
    )  # 5.png is only in train/
    assert result.exit_code == 2 and "match no input image" in result.stderr
