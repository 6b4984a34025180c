"""The images, labels and splits that a table resolves to. Image files are empty, since none is decoded."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.source_files import create_noise_images

from ensemble.data.labels import check_training_labels, encode_array
from ensemble.data.migration import FORMAT_2_RULES
from ensemble.data.readers.dispatch import read_images, read_source
from ensemble.data.readers.file_tables import read_table
from ensemble.data.readers.raw_dataset import ReadOptions
from ensemble.errors import InputError
from ensemble.options import DataOptions

FORMATS = ["files", "jsonl", "pixels", "parquet"]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def create_images(directory, names):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / (name if isinstance(name, str) else f"{name}.png")).touch()


def write_table(directory, table_format, columns):
    """Write `columns` beside one image per row, and return the table's path."""
    rows = list(zip(*columns.values(), strict=True))
    if table_format == "parquet":
        pq.write_table(pa.table({"image": [b""] * len(rows), **columns}), directory / "a.parquet")
        return directory / "a.parquet"
    if table_format == "pixels":
        pixel_rows = [[*row, *image.ravel()] for row, image in zip(rows, create_noise_images(len(rows)), strict=True)]
        return write_rows(directory / "a.csv", [[*columns, *(f"pixel{index}" for index in range(64))], *pixel_rows])
    create_images(directory, range(len(rows)))
    header, rows = ["file", *columns], [[f"{index}.png", *row] for index, row in enumerate(rows)]
    if table_format == "files":
        return write_rows(directory / "a.csv", [header, *rows])
    (directory / "a.jsonl").write_text("\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows))
    return directory / "a.jsonl"


def read_raw_splits(path, **options):
    return read_source(path, DataOptions(**options)).splits


def count_labels(path, **options):
    labels = read_raw_splits(path, **options)["train"].labels
    return Counter(labels.names[code] for code in labels.codes)


def get_directories(raw_splits):
    return {Path(path).parent.name for raw_split in raw_splits for path in raw_split.images.names}


def write_ids(path, count):
    return write_rows(path, [["id", "label"], *([index, "ab"[index % 2]] for index in range(count))])


@pytest.mark.parametrize("training_directory", ["train", "images", "."])
@pytest.mark.parametrize("name", ["sample_submission.csv", "solution.csv", "test.csv"])
def test_ids_of_test_tables_resolve_to_test_images(name, training_directory, tmp_path):
    create_images(tmp_path / training_directory, range(30))
    create_images(tmp_path / "test_imgs", range(10))
    path = write_ids(tmp_path / name, 10)
    assert get_directories(read_images(path, (8, 8, 1))) == {"test_imgs"}
    assert get_directories(read_raw_splits(path).values()) == {"test_imgs"}


@pytest.mark.parametrize("training_count", [10, 30])
def test_ids_matching_two_splits_are_rejected(training_count, tmp_path):
    create_images(tmp_path / "train", range(training_count))
    create_images(tmp_path / "test", range(10))
    assert get_directories(read_raw_splits(write_ids(tmp_path / "all.csv", training_count)).values()) == {"train"}
    path = write_ids(tmp_path / "truth.csv", 10)
    with pytest.raises(InputError, match=r"'0' may be .*train.0\.png or .*test.0\.png"):
        read_images(path, (8, 8, 1))
    if training_count == 10:
        write_ids(tmp_path / "train.csv", 10)
    with pytest.raises(InputError, match="'train' or 'test' in the table's file name"):
        read_raw_splits(path)
    assert get_directories(read_table(str(path), ReadOptions(rule_overrides=FORMAT_2_RULES)).splits.values()) == {
        "train"
    }


def test_id_matching_two_suffixes_is_rejected(tmp_path):
    create_images(tmp_path / "images", ["0.png", "0.jpg", "1.png", "1.jpg"])
    with pytest.raises(InputError, match=r"'0' may be .*0\.png or .*0\.jpg"):
        read_raw_splits(write_ids(tmp_path / "a.csv", 2))


@pytest.mark.parametrize("word", ["average", "total", "Sum", "mean", "subtotal", "total loss"])
@pytest.mark.parametrize("id_format", ["{}", "img{}", None])
def test_class_named_like_a_totals_row_is_kept(word, id_format, tmp_path):
    labels = ["good", word, "poor"] * 4
    if id_format:
        ids = [id_format.format(index) for index in range(1, 13)]
        create_images(tmp_path / "images", [f"{image_id}.png" for image_id in ids])
        rows = [["label", "image_id"], *zip(labels, ids, strict=True), ["Grand total", 12]]
    else:
        rows = [
            *([label, *image.ravel()] for label, image in zip(labels, create_noise_images(12), strict=True)),
            ["Saved today"],
        ]
    assert count_labels(write_rows(tmp_path / "a.csv", rows)) == Counter(labels)


def test_subtotal_rows_of_pixels_are_dropped(tmp_path):
    rows = []
    for label, images in enumerate(create_noise_images(12).reshape(3, 4, -1)):
        rows += [*([label, *image] for image in images), ["Subtotal", *images.sum(axis=0)]]
    assert count_labels(write_rows(tmp_path / "a.csv", rows)) == {"0": 4, "1": 4, "2": 4}


@pytest.mark.parametrize("table_format", ["files", "pixels"])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["5", "10", "2,500", "5,000", "10,000"], None),
        (["1,000", "2,000"], None),
        (["5", "10", "5.000", "10.000"], None),
        (["0.000", "1.000", "2.000"], ["0", "1", "2"]),
        (["0,000", "1,000", "2,000"], ["0", "1", "2"]),
        (["1", "9" * 5000], None),
        (["1", "９" * 5000], ["1", "9" * 5000]),
        (["golden retriever", "labrador retriever", "bull terrier", "pit bull"], None),
        (["red apple", "green apple", "red pepper", "green pepper", "apple pie"], None),
        (["turn left", "keep left", "left curve", "turn right", "keep right", "right curve"], None),
        (["apple", "fresh apple", "rotten apple", "pear", "fresh pear", "rotten pear"], None),
        (["sandy loam", "sandy clay", "clay loam", "silt"], None),
        (["golden retriever", "labrador retriever", "golden labrador", "poodle"], None),
        (["3+3", "3+4", "4+3", "4+4", "negative"], None),
        (["left to right", "right to left", "static"], None),
        (["Paris, France", "Lyon, France", "Paris, Texas", "Austin, Texas"], None),
        ([str(index * 7) for index in range(30)], None),
    ],
)
def test_valid_classes_are_preserved(labels, expected, table_format, tmp_path):
    expected = set(expected or labels)
    assert set(count_labels(write_table(tmp_path, table_format, {"label": labels * 3}))) == expected
    assert set(encode_array(labels, "y").names) == expected


@pytest.mark.parametrize("table_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "values"),
    [("label", [0, 0.25, 0.5, 1]), ("patientAge", list(range(30))), ("Pawpularity", list(range(1, 31)))],
)
def test_numeric_score_is_rejected_without_label_column(name, values, table_format, tmp_path):
    path = write_table(tmp_path, table_format, {name: values * 3})
    with pytest.raises(InputError, match=f"column '{name}'.*numeric score.*label_column"):
        read_raw_splits(path)
    assert len(count_labels(path, label_column=name)) == len(values)


@pytest.mark.parametrize("table_format", FORMATS)
@pytest.mark.parametrize("delimiter", [" ", ",", ", ", ";", "|", "/", " + "])
def test_tag_lists_are_rejected(delimiter, table_format, tmp_path):
    tags = [("sea", "sunset"), ("sea", "boat"), ("forest", "sunset"), ("boat", "sunset"), ("sunset", "sea")]
    with pytest.raises(InputError, match="several labels, 'sea', 'sunset'"):
        read_raw_splits(write_table(tmp_path, table_format, {"label": [*map(delimiter.join, tags)] * 2}))


@pytest.mark.parametrize("table_format", FORMATS)
def test_list_values_are_rejected_in_explicit_label_column(table_format, tmp_path):
    path = write_table(tmp_path, table_format, {"tags": [["sea", "red boat"], ["forest"]] * 2})
    with pytest.raises(InputError, match="several labels, 'sea', 'red boat'"):
        read_raw_splits(path, label_column="tags")


def test_rare_numbers_are_rejected_for_training_but_class_ids_are_not():
    generator = np.random.default_rng(0)
    ages, prices = generator.integers(18, 80, 150), generator.integers(1000, 90000, 150)
    for values, column in ((ages, None), (prices, None), (prices, "sale_price")):
        with pytest.raises(InputError, match="numeric score"):
            check_training_labels(encode_array(values, "y"), "y", column)
    long_tail = np.concatenate([np.arange(100), generator.integers(0, 10, 100)])
    for values, column in ((np.arange(50_000) % 10_000 * 3, None), (long_tail, None), (prices, "product")):
        check_training_labels(encode_array(values, "y"), "y", column)


@pytest.mark.parametrize("pixel_range", [(60, 140), (0, 1)])
@pytest.mark.parametrize("period", [5, 2])
def test_label_in_last_column_is_not_parsed_as_a_pixel(period, pixel_range, tmp_path):
    pixels = np.random.default_rng(0).integers(*pixel_range, (200, 64))
    labels = (np.arange(200) % period == 0).astype(int)
    expected = Counter(map(str, labels))
    assert count_labels(write_rows(tmp_path / "a.csv", np.column_stack([labels, pixels]))) == expected
    path = write_rows(tmp_path / "b.csv", np.column_stack([pixels, labels]))
    with pytest.raises(InputError, match="label_column='last'"):
        read_raw_splits(path)
    assert count_labels(path, label_column="last") == expected


@pytest.mark.parametrize("url", ["/data/upload/1/0a1b2c3d-my_{}.jpg", "/data/local-files/?d=images/my%20{}.jpg"])
@pytest.mark.parametrize("source", ["project-1.csv", "."])
def test_label_studio_export_loads(url, source, tmp_path):
    create_images(tmp_path / "images", [f"my {index}.jpg" for index in range(6)])
    header = ["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time"]
    rows = [[i, f"user{i % 3}", "ab"[i % 2], f"2025-03-0{i + 1}", i, url.format(i), i / 7] for i in range(6)]
    write_rows(tmp_path / "project-1.csv", [header, *rows])
    raw_split = read_raw_splits(tmp_path / source)["train"]
    labels = {
        Path(path).name: raw_split.labels.names[code]
        for path, code in zip(raw_split.images.names, raw_split.labels.codes, strict=True)
    }
    assert labels == {f"my {index}.jpg": "ab"[index % 2] for index in range(6)}


def expand_splits(training, validation, test):
    """Return 60, 6 and 4 cells, so that the first rows of a table contain only the training value."""
    return [training] * 60 + [validation] * 6 + [test] * 4


THREE_SPLITS, TWO_SPLITS = {"train": 60, "validation": 6, "test": 4}, {"train": 66, "test": 4}


@pytest.mark.parametrize("table_format", FORMATS)
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"fold_name": ("train", "val", "test")}, THREE_SPLITS),
        ({"dataset": ("train", "train", "train"), "role": ("Training", "dev", "PublicTest")}, THREE_SPLITS),
        ({"is_train": (1, 0, 0), "is_val": (0, 1, 0), "is_test": (0, 0, 1)}, THREE_SPLITS),
        ({"is_test": ("no", "no", "yes")}, TWO_SPLITS),
        ({"is_training_image": (1, 1, 0)}, TWO_SPLITS),
        ({"holdout": (False, False, True)}, TWO_SPLITS),
        ({"in_test_set": (0, 0, 1)}, TWO_SPLITS),
        ({"fold": (0, 1, 2)}, {"train": 70}),
    ],
)
def test_split_column_is_applied(columns, expected, table_format, tmp_path):
    columns = {"species": ["cat", "dog"] * 35} | {name: expand_splits(*values) for name, values in columns.items()}
    options = {"label_column": "species"} if "fold" in columns else {}
    raw_splits = read_raw_splits(write_table(tmp_path, table_format, columns), **options)
    assert {split: len(raw_split.images) for split, raw_split in raw_splits.items()} == expected


@pytest.mark.parametrize("table_format", FORMATS)
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"partition": (0, 1, 2)}, "'0' in the column 'partition' is not a split"),
        ({"role": ("train", "spare", "test")}, "'spare' in the column 'role' is not a split"),
        ({"old": ("train", "test", "test"), "new": ("train", "val", "test")}, "'old', 'new' define different splits"),
    ],
)
def test_unreadable_split_is_rejected(columns, message, table_format, tmp_path):
    columns = {"label": ["cat", "dog"] * 35} | {name: expand_splits(*values) for name, values in columns.items()}
    path = write_table(tmp_path, table_format, columns)
    with pytest.raises(InputError, match=message):
        read_raw_splits(path)
    assert list(read_source(path, DataOptions(), rule_overrides=FORMAT_2_RULES).splits) == ["train"]


@pytest.mark.parametrize(
    "columns",
    [
        {"bus": [1, 0, 0], "car": [0, 1, 0], "train": [0, 0, 1]},
        {"label": ["train", "test", "test"]},
        {"vehicle": ["train", "bus", "test_car"]},
        {"label": ["a", "b", "a"], "valid": [1, 1, 0], "dataset": ["north", "south", "south"]},
        {"label": ["a", "b", "a"], "covid_test": [1, 0, 0], "prediction": [1, 1, 0]},
    ],
)
def test_other_columns_do_not_define_a_split(columns, tmp_path):
    assert count_labels(write_table(tmp_path, "files", columns)).total() == 3


@pytest.mark.parametrize("header", [[["label", "pixels"]], []])
def test_large_pixel_cell_loads_and_restores_the_field_limit(header, tmp_path):
    images, limit = create_noise_images(3, (224, 224)), csv.field_size_limit()
    rows = [[label, " ".join(map(str, image.ravel()))] for label, image in zip("aba", images, strict=True)]
    raw_split = read_raw_splits(write_rows(tmp_path / "a.csv", header + rows))["train"]
    assert (raw_split.labels.codes.tolist(), csv.field_size_limit()) == ([0, 1, 0], limit)


@pytest.mark.parametrize("row_count", [5, 20_000])
def test_unclosed_quote_is_rejected(row_count, tmp_path):
    (tmp_path / "a.csv").write_text('file,label\n0.png,"a\n' + "1.png,b\n" * row_count)
    with pytest.raises(InputError, match="line 2: a quotation mark is never closed"):
        read_raw_splits(tmp_path / "a.csv")


@pytest.mark.parametrize("table_format", ["files", "pixels"])
def test_line_break_in_a_quoted_cell_does_not_split_the_row(table_format, tmp_path):
    columns = {"label": ["a", "b", "a", "b"], "remark": ["", "first,\nsecond", '5" wide', "x\ny\nz"]}
    assert count_labels(write_table(tmp_path, table_format, columns)) == {"a": 2, "b": 2}


def test_tags_in_varying_counts_are_rejected(tmp_path):
    labels = ["clear primary", "clear primary water", "clear primary road", "clear primary road water", "cloudy"]
    with pytest.raises(InputError, match="several labels, 'clear', 'primary'"):
        read_raw_splits(write_table(tmp_path, "files", {"label": labels * 2}))


@pytest.mark.parametrize("name", ["landmark_id", "ClassIndex", "species", "y"])
def test_many_integers_under_a_class_name_are_classes(name, tmp_path):
    assert len(count_labels(write_table(tmp_path, "files", {name: list(range(30)) * 3}))) == 30


def test_known_classes_are_not_a_numeric_score(tmp_path):
    classes = list(map(str, range(30)))
    dataset = read_source(write_table(tmp_path, "files", {"age": classes * 3}), DataOptions(), known_classes=classes)
    assert list(dataset.splits["train"].labels.names) == classes


@pytest.mark.parametrize("name", ["train.csv", "trainLabels.csv", "labels.csv"])
def test_training_table_with_the_ids_of_the_sample_submission_gives_labels(name, tmp_path):
    for directory, table, count in (("train", name, 60), ("test", "sample_submission.csv", 90)):
        create_images(tmp_path / directory, range(count))
        write_ids(tmp_path / table, count)
    assert count_labels(tmp_path) == {"a": 30, "b": 30}
    assert get_directories(read_raw_splits(tmp_path).values()) == {"train"}
