import csv
import json
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from models.tiny_backbones import write_tiny_backbones
from PIL import Image
from reporting.test_html_report import ParsedPage
from support import load_mnist, read_directory, run_cli, run_cli_json
from training.test_pretrained import create_tinted_images

import ensemble
from ensemble.reporting.terminal.progress import AuditProgress
from ensemble.training.events import CheckpointSaved

CLASS_NAMES = {0: "=zero", 1: "<b>one", 7: "[red]seven"}
MISLABELED = {"train/<b>one/bad-0.png": "=zero", "test/=zero/bad-1.png": "<b>one"}


@pytest.fixture
def digits(working_directory, monkeypatch):
    """Three separable classes, with two label errors, a duplicate, a label conflict and a leak."""
    split = load_mnist().train
    remaining_images = {
        name: list(split.images[split.labels == digit][:62, ..., 0]) for digit, name in CLASS_NAMES.items()
    }

    def save_image(pixels, *paths):
        for path in paths:
            Path("digits", path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path("digits", path))

    for path, true_label in MISLABELED.items():
        save_image(
            np.mean(remaining_images[true_label], axis=0).astype(np.uint8), path
        )  # the class mean is unambiguous
    save_image(remaining_images["=zero"].pop(), "train/=zero/copy-a.png", "train/=zero/copy-b.png")
    save_image(remaining_images["<b>one"].pop(), "train/<b>one/leak-a.png", "test/<b>one/leak-b.png")
    save_image(remaining_images["[red]seven"].pop(), "train/[red]seven/conflict-a.png", "train/=zero/conflict-b.png")
    for name, images in remaining_images.items():
        for index, pixels in enumerate(images):
            save_image(pixels, f"{'test' if index < 10 else 'train'}/{name}/{index}.png")
    (working_directory / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory / "temporary"))
    return Path("digits")


def get_sorted_stems(groups):
    return sorted(sorted(Path(source).stem for source in group) for group in groups)


def test_audit_finds_every_issue_type_in_all_splits_without_modifying_data(digits):
    before = read_directory(digits)
    result = run_cli("audit", digits, "--json", model="softmax")
    audit = json.loads(result.stdout)
    label_errors = {finding["source"]: finding for finding in audit["wrong_labels"]}
    assert {source: label_errors[source]["suggested"] for source in MISLABELED} == MISLABELED and len(
        label_errors
    ) <= 10
    assert [label_errors[source]["split"] for source in MISLABELED] == ["train", "test"]
    conflict, duplicate, leak = ([f"{stem}-a", f"{stem}-b"] for stem in ("conflict", "copy", "leak"))
    assert get_sorted_stems(audit["copies"]) == [conflict, duplicate, leak]
    assert get_sorted_stems(audit["conflicts"]) == [conflict] and get_sorted_stems(audit["leaks"]) == [leak]
    assert read_directory(digits) == before
    assert sorted(path.name for path in Path().iterdir()) == ["digits", "logs", "temporary"]
    assert not list(Path("temporary").glob("ensemble-*"))

    page = ParsedPage(report := Path(audit["report"]))
    assert len(page.get_attribute_values("src")) == len(label_errors) + 10 and all(
        source in page.texts for source in label_errors
    )
    assert "<b>one" in page.texts and "[red]seven" in result.stderr
    with report.with_suffix(".csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["source"] for row in rows if row["finding"] == "wrong label"] == list(label_errors)
    assert {(row["split"], row["label"]) for row in rows if row["finding"] == "conflict"} == {
        ("train", "'=zero"),
        ("train", "[red]seven"),
    }


def test_audit_output_is_not_read_as_a_label_table(digits, monkeypatch):
    monkeypatch.chdir(digits)
    shutil.rmtree("test")
    monkeypatch.chdir("train")
    first = ensemble.audit(".", model="softmax", folds=2, quiet=True)
    assert first.wrong_labels and run_cli_json("data", ".", folds=2)["splits"]["train"] == len(first.splits)


def test_random_labels_yield_a_note_instead_of_label_errors(working_directory):
    labels = np.random.default_rng(0).permutation(load_mnist().train.labels[:200])
    audit = ensemble.audit((load_mnist().train.images[:200], labels), model="softmax", folds=2, quiet=True)
    assert audit.wrong_labels == [] and "Agreement is too low" in audit.notes[0]


def test_second_pass_on_backbones_trains_on_corrected_labels_and_scores_original_labels(working_directory):
    images, true_labels = create_tinted_images(300)
    labels = np.where(np.arange(300) < 30, (true_labels + 1) % 3, true_labels)
    audit = ensemble.audit(
        (images, labels), model=["dinov2@56", "convnext@64"], weights=write_tiny_backbones("tiny"), folds=2, quiet=True
    )
    correct_findings = [
        finding
        for finding in audit.wrong_labels
        if finding.index < 30 and finding.suggested == str(true_labels[finding.index])
    ]
    assert len(correct_findings) >= 27 and len(audit.wrong_labels) <= 33
    assert audit.folds.labels.tolist() == labels.tolist() and audit.folds.probabilities.shape == (3, 300, 3)
    first, *second = audit.folds.probabilities[:, range(300), true_labels].mean(axis=1)
    assert min(second) > first


def test_interrupted_audit_leaves_no_files_and_no_resume_hint(digits, monkeypatch):
    def interrupt(listener, event):
        if isinstance(event, CheckpointSaved):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(AuditProgress, "__call__", interrupt)
    with pytest.raises(ensemble.Stopped, match=r"^Stopped. Nothing was written.$"):
        ensemble.audit(digits, model="softmax")
    assert not list(Path("temporary").glob("ensemble-*")) and not Path("logs").exists()
