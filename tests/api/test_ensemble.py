import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.stats import entropy
from sklearn.metrics import roc_auc_score
from support import get_checkpoint_path, list_steps, load_mnist, run_cli, run_cli_json, train

import ensemble
from ensemble import InputError
from ensemble.data import load_dataset
from ensemble.engines.tensorflow.backend import keras
from ensemble.runs.run import Run

IMAGES = load_mnist().test.images[:40]


def test_ensemble_probabilities_are_the_mean_of_member_softmax(finished_run, digits_path):
    test = load_dataset(digits_path).test
    loaded = ensemble.load()
    members = loaded.predict(test.images, adapt=False).members
    report = run_cli_json("evaluate")
    mean = members.mean(axis=0)
    assert (report["run"], report["step"], report["split"], report["examples"]) == ("run-1", 60, "test", 130)
    assert report["ensemble"]["accuracy"] == (mean.argmax(axis=1) == test.labels).mean() > 0.7
    assert report["ensemble"]["nll"] == pytest.approx(-np.log(mean[np.arange(130), test.labels]).mean(), rel=1e-5)
    assert [member["accuracy"] for member in report["members"]] == (members.argmax(2) == test.labels).mean(1).tolist()
    page = Path(report["report"])
    assert "python -m ensemble evaluate --run run-1 --step 60" in page.read_text()
    assert page.with_suffix(".json").exists() and page.with_suffix(".csv").exists()


def test_test_split_does_not_affect_training_or_fitting(finished_run, digits_path, train_options):
    arrays = dict(np.load(digits_path))
    np.savez("other.npz", **arrays | {"y_test": np.roll(arrays["y_test"], 1)})
    runs = (ensemble.load(), train(**train_options | {"data": "other.npz"}))
    first, second = (run.predict(IMAGES, combine="greedy", calibrate=True, coverage=0.8) for run in runs)
    assert np.array_equal(first.probabilities, second.probabilities) and first.sets == second.sets


def test_evaluate_on_external_data_excludes_training_images(finished_run, digits_path):
    train_split, test = load_dataset(digits_path).train, load_mnist().test
    np.savez(
        "mixed.npz",
        x=np.concatenate([train_split.images[:25], IMAGES]),
        y=np.concatenate([train_split.labels[:25], test.labels[:40]]),
    )
    report = run_cli_json("evaluate", data="mixed.npz")
    assert (report["examples"], report["left_out"]) == (40, 25)
    assert "25 images that the run trained on" in run_cli("evaluate", data="mixed.npz").stdout


def test_two_runs_or_steps_are_compared_on_the_same_examples(finished_run):
    report = run_cli_json("evaluate", "--step", 20, "--step", 60)
    assert report["examples"] == 130 and report["only_second_right"] > report["only_first_right"]


def test_fitted_combiner_is_opt_in_and_retains_its_checkpoints(finished_run):
    run, baseline = Run(finished_run), ensemble.load().predict(IMAGES).probabilities
    options = {"combine": "greedy", "all_checkpoints": True, "max_members": 2, "calibrate": True}
    fitted = ensemble.load(step=40).predict(IMAGES, **options)
    (selection,) = run.read_catalog().fitted
    assert len(fitted.members) == len(selection.parts) <= 2 and selection.temperature != 1
    assert np.array_equal(ensemble.load().predict(IMAGES).probabilities, baseline)
    assert np.array_equal(ensemble.load(step=40).predict(IMAGES, **options).probabilities, fitted.probabilities)
    with run.edit_catalog() as catalog:
        catalog.scores = [replace(score, accuracy=score.step / 100) for score in catalog.scores]
    run_cli("checkpoints", "prune", keep=1)
    assert all(get_checkpoint_path(finished_run, *key).exists() for key in selection.parts)
    assert run_cli_json("checkpoints", "unfit")["removed"] == 1
    run_cli("checkpoints", "prune", keep=1)
    assert all(list_steps(finished_run, member) == [60] for member in range(3))


def test_unfamiliar_images_and_coverage_are_reported(finished_run):
    np.save("noise.npy", np.random.default_rng(0).integers(0, 60, (50, 28, 28), dtype=np.uint8))
    report = run_cli_json("evaluate", unfamiliar="noise.npy", coverage=0.9)
    loaded = ensemble.load()
    in_distribution, noise = (
        loaded.evaluate(report=False).combined,
        loaded.predict("noise.npy", adapt=False).probabilities,
    )
    expected = roc_auc_score(
        [0] * len(in_distribution) + [1] * len(noise), entropy(np.concatenate([in_distribution, noise]), axis=1)
    )
    assert report["unfamiliar"]["entropy"] == pytest.approx(expected, abs=1e-3)
    assert report["coverage"]["covered"] > 0.7
    with pytest.raises(InputError, match="not used for selection"):
        ensemble.load(step="best").predict(IMAGES, coverage=0.9)


def test_predictions_match_across_table_csv_and_json(finished_run):
    Path("in").mkdir()
    for index in range(3):
        Image.fromarray(IMAGES[index, ..., 0]).save(f"in/{index} [red]<b>.png")
    expected = ensemble.load().predict(IMAGES[:3])
    document = run_cli_json("predict", "in", out="out/labels.csv", coverage=0.9)
    rows = list(csv.DictReader(Path("out/labels.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [row["label"] for row in document["predictions"]] == expected.labels
    np.testing.assert_allclose(
        [row["members"] for row in document["predictions"]], expected.members.swapaxes(0, 1), atol=1e-6
    )
    assert json.loads(rows[0]["set"]) == document["predictions"][0]["set"]
    assert "0 [red]<b>.png" in run_cli("predict", "in").stdout


def test_corrupt_image_gets_an_error_row_and_other_images_are_classified(finished_run):
    Image.fromarray(IMAGES[0, ..., 0]).save("good.png")
    Path("bad.png").write_text("not an image")
    result = run_cli("predict", "bad.png", "good.png", "--json", out="some.csv", coverage=0.9, combine="vote")
    assert result.exit_code == 1 and "bad.png cannot be read" in result.stderr
    (expected,) = ensemble.load().predict(IMAGES[:1], combine="vote").labels
    bad, good = json.loads(result.stdout)["predictions"]
    assert (bad["label"], bad["probabilities"], good["label"], "error" in good) == (None, None, expected, False)
    with Path("some.csv").open(newline="") as file:
        rows = [(row["label"], row["error"], row["p(9)"] != "") for row in csv.DictReader(file)]
    assert rows == [("", bad["error"], False), (expected, "", True)] and "not an image" in bad["error"]
    with pytest.warns(UserWarning, match="bad.png"):
        predictions = ensemble.load().predict(["good.png", "bad.png"], combine="vote")
    assert (
        predictions.labels == [expected, None]
        and list(predictions.errors) == [1]
        and np.isnan(predictions.confidence[1])
    )
    with pytest.raises(InputError, match=r"bad\.png cannot be read"):
        ensemble.load().predict("bad.png")


def test_off_center_dark_on_white_digit_is_adapted_and_classified(finished_run):
    loaded = ensemble.load()
    baseline = loaded.predict(IMAGES)
    index = int(baseline.confidence.argmax())
    page = Image.new("L", (500, 400), 255)
    page.paste(ImageOps.invert(Image.fromarray(IMAGES[index, ..., 0]).resize((220, 220), Image.BICUBIC)), (270, 10))
    page.save("drawn.jpg")
    assert not baseline.adapted.any()
    assert loaded.predict("drawn.jpg").labels == [str(load_mnist().test.labels[index])]
    assert "--no-adapt" in run_cli("predict", "drawn.jpg").stdout
    assert not run_cli_json("predict", "drawn.jpg", "--no-adapt")["predictions"][0]["adapted"]


def test_external_keras_models_are_evaluated_as_an_ensemble(finished_run, digits_path):
    loaded = ensemble.load()
    loaded.export("a.keras", member=0)
    flat = keras.Sequential([keras.Input((784,)), keras.layers.Dense(10)])
    flat.save("b.keras")
    evaluation = ensemble.evaluate_files(["a.keras", "b.keras"], digits_path)
    np.testing.assert_allclose(evaluation.probabilities[0], loaded.evaluate().probabilities[0], atol=1e-5)
    expected = keras.ops.softmax(flat(evaluation.images.reshape(-1, 784) / 255))
    np.testing.assert_allclose(evaluation.probabilities[1], expected, atol=1e-5)

    keras.Sequential([keras.Input((784,)), keras.layers.Lambda(lambda pixels: pixels[:, :10])]).save("code.keras")
    result = run_cli("evaluate", model_file="code.keras", data=digits_path)
    assert result.exit_code == 2 and "code.keras" in result.stderr and "Lambda" in result.stderr


def test_run_trained_on_arrays_stores_them_for_evaluate_and_resume(working_directory):
    names = np.array(["한글", "=1+1", "[red]"])[load_mnist().train.labels[:200] % 3]
    trained = train(data=(load_mnist().train.images[:200] / 255, names), model="softmax", members=2, steps=20)
    assert set(trained.classes) == {"한글", "=1+1", "[red]"}
    assert np.array_equal(ensemble.load().evaluate().combined, trained.result.combined)
    assert run_cli_json("train", resume=True, steps=30)["step"] == 30
