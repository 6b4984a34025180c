import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_final_state, list_steps, load_mnist, run_cli, run_cli_json, train

import ensemble
from ensemble.api.provenance import get_train_options
from ensemble.option_formatting import format_flags
from ensemble.runs.catalog import Score
from ensemble.runs.root import open_run


def write_digit_directory(directory, rows):
    test = load_mnist().test
    for row in rows:
        (class_directory := Path(directory, str(test.labels[row]))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(test.images[row, ..., 0]).save(class_directory / f"{row}.png")
    return directory


def test_outputs_for_directories_with_the_same_name_do_not_collide(finished_run):
    directories = (
        write_digit_directory("june/photos", range(100)),
        write_digit_directory("july/photos", range(100, 190)),
    )
    loaded = ensemble.load()
    for member in (0, 1):
        loaded.export(f"{member}.keras", member=member)
    evaluations = [loaded.evaluate(directory) for directory in directories] + [
        loaded.evaluate(),
        loaded.evaluate(coverage=0.8),
    ]
    evaluations += [ensemble.evaluate_files(["0.keras"], directory) for directory in directories]
    evaluations.append(ensemble.evaluate_files(["1.keras"], directories[0]))
    documents = [json.loads(evaluation.report.with_suffix(".json").read_text()) for evaluation in evaluations]
    assert len({evaluation.report for evaluation in evaluations}) == 7
    assert [document["examples"] for document in documents] == [100, 90, 130, 130, 100, 90, 100]
    assert loaded.evaluate(directories[0]).report == evaluations[0].report
    assert len({run_cli_json("data", directory)["sheet"] for directory in directories}) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"model": "softmax", "members": 1},
        {"model": "dnn", "members": 2, "steps": 6, "batch_size": 7, "dropout": (0.1, 0.2), "image_size": (12, 14)}
        | {"seed": 3, "rotate": 5, "class_weights": True, "schedule": "cycle", "learning_rate": 0.002},
    ],
)
def test_report_command_reproduces_the_run_and_omits_defaults(working_directory, digits_path, options):
    train(data=digits_path, **options)
    reported_options = get_train_options(open_run(Path("checkpoints"), "run-1").metadata)
    assert reported_options == {"data": digits_path, **options}
    assert shlex.join(format_flags(**reported_options)) in ensemble.load().evaluate().report.read_text()
    assert run_cli("train", **reported_options).exit_code == 0
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", options["members"])


@pytest.mark.parametrize(("learning_rate", "has_command"), [(None, True), (0.1, False)])
def test_report_omits_train_command_after_learning_rate_change(
    working_directory, digits_path, learning_rate, has_command
):
    train(data=digits_path, model="softmax", members=1, steps=4)
    report = train(resume=True, steps=6, learning_rate=learning_rate).evaluate().report.read_text()
    assert ("ensemble train" in report.partition('id="reproduction"')[2]) == has_command


def test_evaluate_compares_any_number_of_steps_or_runs(finished_run):
    document = run_cli_json("evaluate", step=[20, 40, 60])
    assert [run["step"] for run in document["runs"]] == [20, 40, 60]
    assert {member["model"] for member in document["runs"][0]["members"]} == {"fast"}
    assert "one per run" in run_cli("evaluate", run=["run-1"] * 2, step=[20, 40, 60]).stderr


def test_out_of_fold_accuracy_is_at_chance_with_shuffled_labels(working_directory):
    labels = np.random.default_rng(0).permutation(load_mnist().train.labels[:200])
    np.savez("shuffled.npz", x=load_mnist().train.images[:200], y=labels)
    training = run_cli("train", "--json", data="shuffled.npz", model="mlp", folds=3, steps=150)
    document = json.loads(training.stdout)
    folds = document["out_of_fold"]
    assert (document["split"], folds["examples"]) == ("out-of-fold", 200)
    assert folds["accuracy"] == document["ensemble"]["accuracy"]
    assert max(metrics["accuracy"] for metrics in (folds, *document["members"])) < 0.25
    assert "accuracy 100.00%; out-of-fold accuracy" in training.stderr and "validation" not in training.stderr
    assert "cannot be written" not in training.stderr and "better than the baseline" in document["verdict"]["sentence"]
    for reevaluation in (run_cli_json("evaluate"), run_cli_json("evaluate", split="train")):
        assert reevaluation["out_of_fold"] == folds and reevaluation["members"] == document["members"]
    assert "Members, out-of-fold" in Path(reevaluation["report"]).read_text()
    assert "Out of fold" in run_cli("runs").stdout and "Out-of-fold" in run_cli("checkpoints", "list").stdout
    assert "has no validation split" in run_cli("evaluate", split="validation").stderr
    assert "has no test split" in run_cli("evaluate", split="test").stderr
    assert "only some members" in run_cli("evaluate", unfamiliar="shuffled.npz").stderr
    assert run_cli_json("data", "shuffled.npz", folds=3)["splits"] == {"train": 200, "validation": 0, "test": 0}


def test_cross_validation_with_a_test_split_reports_test_and_out_of_fold_metrics(working_directory, digits_path):
    document = train(data=digits_path, model="softmax", folds=2, members=4, steps=20).result.to_json()
    assert (document["split"], document["examples"], document["out_of_fold"]["examples"]) == ("test", 130, 300)


def test_out_of_bag_accuracy_excludes_duplicates_of_sampled_images(working_directory):
    images = load_mnist().train.images[:100]
    labels = np.random.default_rng(0).permutation(load_mnist().train.labels[:100])
    data = np.concatenate([images] * 2), np.tile(labels, 2)
    assert train(data=data, model="mlp", members=3, steps=100, bagging=True).result.out_of_bag_accuracy < 0.3


@pytest.mark.parametrize(("metric", "step"), [("accuracy", 2), ("balanced-accuracy", 4), ("nll", 6), ("auroc", 8)])
def test_metric_selects_and_retains_the_best_step(working_directory, digits_path, metric, step):
    train(data=digits_path, model="softmax", members=1, steps=10, save_every=2, metric=metric)
    run, evaluation = open_run(Path("checkpoints"), "run-1"), ensemble.load().evaluate(split="validation", report=False)
    last = run.read_catalog().scores[-1]
    assert (last.balanced_accuracy, last.auroc) == (evaluation.ensemble.balanced_accuracy, evaluation.ensemble.auroc)
    with run.edit_catalog() as catalog:
        metrics_by_step = {2: (0.9, 1, 0, 0), 4: (0, 1, 0.9, 0), 6: (0, 0.1, 0, 0), 8: (0, 1, 0, 0.9), 10: (0, 1, 0, 0)}
        catalog.scores[:] = [Score(score_step, 1, *values) for score_step, values in metrics_by_step.items()]
    assert run_cli("checkpoints", "prune", keep=1).exit_code == 0
    assert ensemble.load(step="best").step == step and list_steps(run.directory) == [step, 10]


def test_external_data_excludes_validation_images_used_for_selection(finished_run, digits_path):
    stored = np.load(digits_path)
    all_examples = tuple(np.concatenate([stored[f"{name}_train"], stored[f"{name}_test"]]) for name in "xy")
    counts = [
        len(ensemble.load(step=step).evaluate(all_examples, report=False, **options).labels)
        for step, options in ((None, {}), ("best", {}), (None, {"calibrate": True}), (None, {"coverage": 0.8}))
    ]
    assert counts == [160, 130, 130, 130]
