import base64
import csv
import io
import json
import re
import resource
from html.parser import HTMLParser

import numpy as np
import pytest
from evaluation.evaluation_factories import (
    create_binary_predictions,
    create_evaluation,
    create_out_of_fold_evaluation,
    create_predictions,
    create_training_summary,
    quick_settings,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ensemble.errors import EnsembleError
from ensemble.evaluation.result import LearningCurve, MemberInfo
from ensemble.reporting.html.report import write_report
from ensemble.reporting.html.svg import build_linear_axis

ROWS = [(step, 1 / step, 1 - 0.5 / step) for step in range(1, 300)]
CURVES = {
    "member_curves": [LearningCurve("0", ROWS, ROWS[::50])],
    "ensemble_curve": LearningCurve("all", (), ROWS[::50]),
}


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data)

    def get_attribute_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logs" / "step-1.5.html"


def read_csv_rows(path):
    with path.with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json_document(path):
    return json.loads(path.with_suffix(".json").read_text(encoding="utf-8"), parse_constant=pytest.fail)


def test_report_starts_with_verdict_and_is_self_contained(path):
    provenance = {"command": "ensemble evaluate", "summary": {"Seed": "31"}, "settings": {"hidden": 1}}
    evaluation = create_evaluation(
        *create_predictions(),
        validation=create_predictions(seed=1),
        provenance=provenance,
        training=create_training_summary([9] * 4, **CURVES),
    )
    write_report(evaluation, path)
    page = ParsedPage(path)
    assert f"{evaluation.accuracy:.2%} accuracy on the test split" in page.text[:400]
    assert evaluation.verdict.sentence in page.text[:400]
    assert "ensemble.train(data='photos')ensemble evaluate Seed31" in page.text and "hidden" not in page.text
    assert page.get_attribute_values("class").count("split") == sum(tag == "h3" for tag, _ in page.elements)
    assert "Rejecting the least confident 5%" in page.text and "3 members · combined by mean" in page.text
    assert len(page.get_attribute_values("aria-label")) == 10
    assert all(url.startswith("data:image/") for url in page.get_attribute_values("src"))
    assert page.get_attribute_values("href") == [f"#{name}" for name in page.get_attribute_values("id")]
    assert not re.search(r"<script|<link|url\(|@import|https?:", path.read_text(encoding="utf-8"))


def test_json_and_csv_are_consistent(path):
    evaluation = create_evaluation(*create_predictions(), validation=create_predictions(seed=1))
    write_report(evaluation, path)
    assert sorted(file.name for file in path.parent.iterdir()) == [
        f"step-1.5.{suffix}" for suffix in ("csv", "html", "json")
    ]
    document, rows = read_json_document(path), read_csv_rows(path)
    assert document.items() >= (evaluation.to_json() | {"report": str(path), "advice": document["advice"]}).items()
    assert [row["source"] for row in rows] == evaluation.sources
    correct_count = sum(row["label"] == row["predicted"] for row in rows)
    assert correct_count == sum(int(row["correct"]) for row in rows) == np.trace(document["confusion"])
    losses = [-np.log(float(row["label_probability"])) for row in rows]
    assert np.mean(losses) == pytest.approx(document["ensemble"]["nll"], abs=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_thumbnail_matches_its_caption(path, channels):
    images = np.random.default_rng(0).integers(256, size=(4, 5, 7, channels), dtype=np.uint8)
    write_report(create_evaluation(*create_binary_predictions([True, True, False, True]), images=images), path)
    page = ParsedPage(path)
    (url,) = page.get_attribute_values("src")
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))
    np.testing.assert_array_equal(pixels, images[2].squeeze())
    assert "label 0 predicted 1 80.0% image-2" in page.text


def test_user_text_is_escaped_in_all_report_files(path):
    names = ("<u>x</u>", "[red]", "=1+1", "고양이", "a\tb", '"><u a="', "{{ 7 }}&lt;", "bad\udcff")
    evaluation = create_evaluation(
        *create_predictions(members=8, classes=8),
        validation=create_predictions(members=8, classes=8, seed=1),
        run=names[0],
        split=names[0],
        classes=names,
        members=tuple(MemberInfo(index, name, 1) for index, name in enumerate(names)),
        sources=names * 25,
        training=create_training_summary(
            [9] * 8, {"data": names[0]}, member_curves=[LearningCurve(name, ROWS, ROWS) for name in names]
        ),
        provenance={"summary": {name: name for name in names}},
        notes=names,
    )
    write_report(evaluation, path)
    page = ParsedPage(path)
    assert "u" not in {tag for tag, _ in page.elements}
    assert page.get_attribute_values("a") == []
    for name in (*names[:4], r"a\tb", *names[5:7], r"bad\udcff"):
        assert page.texts.count(name) >= 7  # a note, two tables, and both sides of two charts
    assert read_json_document(path)["classes"] == list(names)
    cells = {*names[:2], "'=1+1", *names[3:7], r"bad\udcff"}
    for column in ("source", "label", "predicted"):
        assert {row[column] for row in read_csv_rows(path)} == cells


@pytest.mark.parametrize(
    "predictions",
    [
        create_binary_predictions([True]),
        create_binary_predictions([False], [False]),
        create_binary_predictions([True] * 9, [True] * 9),
        (np.array([[[1, 0], [0, 1]]] * 7, dtype=np.float32), np.array([0, 1])),
        create_predictions(examples=3, classes=30),
    ],
)
def test_degenerate_results_render_without_nan_or_infinity(path, predictions):
    curves = [
        LearningCurve("0", [(1, float("nan"), 1.0), (2, 0.0, 1.0)], [(2, float("inf"), 0.0)]),
        LearningCurve("1", (), ()),
    ]
    write_report(
        create_evaluation(
            *predictions,
            validation=predictions,
            training=create_training_summary([1] * predictions[0].shape[2], member_curves=curves),
        ),
        path,
    )
    page = ParsedPage(path)
    coordinates = " ".join(
        page.get_attribute_values("points") + page.get_attribute_values("cx") + page.get_attribute_values("cy")
    )
    assert not re.search(r"\b(nan|inf)\b", page.text + coordinates)
    assert read_json_document(path)["examples"] == len(predictions[1])


def test_many_members_classes_and_large_images_stay_under_3_mb(path):
    noise = np.random.default_rng(0).integers(256, size=(160, 160, 3), dtype=np.uint8)
    members, labels = create_predictions(members=50, examples=600, classes=120, margin=5)
    labels[:20] = 0
    members[:, :20] = np.eye(120)[1]
    evaluation = create_evaluation(
        members,
        labels,
        classes=tuple(f"a rather long name for class {index}" for index in range(120)),
        images=np.broadcast_to(noise, (600, *noise.shape)),
        training=create_training_summary(
            [9] * 120, member_curves=[LearningCurve(str(index), ROWS, ROWS) for index in range(50)]
        ),
    )
    write_report(evaluation, path)
    assert len(ParsedPage(path).get_attribute_values("src")) == 54
    recalls = sorted(
        (row["recall"], int(row["name"].split()[-1]))
        for row in read_json_document(path)["per_class"]
        if row["examples"]
    )
    texts = [text for text in ParsedPage(path).texts if text.strip()]
    assert texts[texts.index("Recall") + 1].endswith(f"class {recalls[0][1]}")  # the lowest recall comes first
    assert path.stat().st_size < 3_000_000
    assert len(read_json_document(path)["confusion"]) == 120


def test_full_disk_leaves_previous_report_intact(path):
    write_report(create_evaluation(*create_predictions()), path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # the page fits, and the CSV does not
    try:
        with pytest.raises(EnsembleError, match="too large"):
            write_report(create_evaluation(*create_predictions(examples=20_000)), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_thumbnails_are_loaded_from_original_files(path):
    write_report(
        create_evaluation(
            *create_binary_predictions([False]), load_original=lambda row, side: Image.new("RGB", (900, 600))
        ),
        path,
    )
    (url,) = ParsedPage(path).get_attribute_values("src")
    assert Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size == (336, 224)


def test_binary_report_has_curves_and_thresholds(path):
    write_report(
        create_evaluation(*create_predictions(classes=2), validation=create_predictions(classes=2, seed=1)), path
    )
    page, rows = ParsedPage(path), read_json_document(path)["detection"]["thresholds"]
    assert {"Recall vs. false positive rate", "Precision vs. recall"} <= set(page.get_attribute_values("aria-label"))
    assert len(rows) == 4 and all(f"{row['validation']['threshold']:.6g}" in page.texts for row in rows)


@pytest.mark.parametrize("members", [3, 6])
def test_out_of_fold_report_is_not_labeled_as_ensemble(path, members):
    evaluation = create_out_of_fold_evaluation(*create_predictions(members=members), folds=3)
    write_report(evaluation, path)
    page = ParsedPage(path)
    assert f"{evaluation.accuracy:.2%} accuracy out of fold" in page.text and "Ensemble" not in page.text
    assert page.get_attribute_values("href") == [f"#{name}" for name in page.get_attribute_values("id")]


@quick_settings
@given(st.lists(st.floats(0, 1), min_size=1, max_size=4))
def test_percent_axis_spans_values_and_stays_within_100_percent(values):
    axis = build_linear_axis(values, percent=True)
    assert all(-1e-5 <= axis.normalize(value) <= 1 + 1e-5 for value in values)
    assert 0 <= axis.low < axis.high <= 1 + 1e-9
    assert [float(text[:-1]) / 100 for _, text in axis.ticks] == pytest.approx([tick for tick, _ in axis.ticks])
