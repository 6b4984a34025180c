import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_csv
from PIL import Image

from ensemble.data import DataOptions, load_dataset
from ensemble.data.readers import pixel_tables
from ensemble.errors import InputError

NAMES = [f"pixel{index}" for index in range(784)]
LEXICOGRAPHIC_ORDER = sorted(range(784), key=str)

# A header or None, and a function from (index, label, pixels) to a row.
LAYOUTS = {
    "kaggle": (["label", *NAMES], lambda i, y, x: [y, *x]),
    "no header": (None, lambda i, y, x: [y, *x]),
    "label last": ([*NAMES, "Class"], lambda i, y, x: [*x, y]),
    "label last, no header": (None, lambda i, y, x: [*x, y]),
    "unusual label name": ([*NAMES, "Ziffer"], lambda i, y, x: [*x, y]),
    "index": (["", "label", *NAMES], lambda i, y, x: [i, y, *x]),
    "index, no header": (None, lambda i, y, x: [i, y, *x]),
    "row names of R": (['"label"', *NAMES], lambda i, y, x: [f'"{i}"', y, *x]),
    "numbered header": (["", *range(785)], lambda i, y, x: [i, y, *x]),
    "other columns": (["id", "file", "label", *NAMES], lambda i, y, x: [i, "a.png", y, *x]),
    "0..1": (None, lambda i, y, x: [f"{y}.0", *(round(value / 255, 4) for value in x)]),
    "exponents": (None, lambda i, y, x: [f"{value:.2e}" for value in (y, *x)]),
    "separator at the end": (["label", *NAMES], lambda i, y, x: [y, *x, ""]),
    "sorted as text": (["label", *sorted(NAMES)], lambda i, y, x: [y, *(x[index] for index in LEXICOGRAPHIC_ORDER)]),
}


def build_rows(digits, layout="kaggle"):
    header, row = LAYOUTS[layout]
    pairs = zip(digits[1].tolist(), digits[0].reshape(-1, 784).tolist(), strict=True)
    rows = [row(i, y, x) for i, (y, x) in enumerate(pairs)]
    return [header, *rows] if header else rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_pixel_layout_gives_the_same_fingerprint(layout, digits, clean, tmp_path):
    assert load_dataset(write_csv(tmp_path / "a.csv", build_rows(digits, layout))).fingerprint == clean


@pytest.mark.parametrize("separator", [";", "\t", " ", ", "])
def test_spreadsheet_titles_and_blank_rows_are_ignored(separator, digits, clean, tmp_path):
    rows = [["\ufeffDigits of 2024"], [], *build_rows(digits), [""] * 785]
    assert load_dataset(write_csv(tmp_path / "a.csv", rows, separator, "\r\n")).fingerprint == clean


def test_decimal_commas_are_parsed(digits, clean, tmp_path):
    rows = [[str(cell).replace(".", ",") for cell in row] for row in build_rows(digits, "0..1")]
    assert load_dataset(write_csv(tmp_path / "a.csv", rows, ";")).fingerprint == clean


def test_pixel_range_is_inferred_from_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_tables, "CHUNK_CELL_COUNT", 65)
    images, labels = create_noise_images(10), np.arange(10) % 2
    images[0] %= 2
    path = write_csv(tmp_path / "a.csv", np.column_stack([labels, images.reshape(10, -1)]))
    assert load_dataset(path).fingerprint == load_dataset((images, labels)).fingerprint


def test_ambiguous_label_column_requires_label_column_option(tmp_path):
    images, labels = create_noise_images(90), np.arange(90) % 3
    path = write_csv(tmp_path / "a.csv", np.column_stack([images.reshape(90, -1), labels]))
    with pytest.raises(InputError, match="label_column='last'"):
        load_dataset(path)
    dataset = load_dataset(path, options=DataOptions(label_column="last"))
    assert dataset.fingerprint == load_dataset((images, labels)).fingerprint


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda row: row[:100], "line 6: expected 785 values, found 100"),
        (lambda row: [*row, 0], "line 6: expected 785 values, found 786"),
        (lambda row: [*row[:-1], "n/a"], "line 6, column 785: 'n/a' is not a number"),
        (lambda row: [*row[:-1], "NaN"], "line 6, column 785: 'NaN' is not a number"),
    ],
)
def test_invalid_row_is_reported_with_line_number(corrupt, cause, digits, tmp_path):
    rows = build_rows(digits)
    rows[5] = corrupt(rows[5])
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        load_dataset(write_csv(tmp_path / "a.csv", rows))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>", "HTML page"),
        (b"file,label\n", "no rows"),
        ("file,label".encode("utf-16"), "not UTF-8"),
        (b"0,0,0,9\n0,0,7,0\n", "no labels"),
        (b"file,label\nmissing.png,cat\n", "line 2: there is no image 'missing.png'"),
        (b"file,age,site\na.png,3,x\n", "'age', 'site' with `label_column`"),
    ],
)
def test_invalid_file_is_reported_with_the_cause(content, cause, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        load_dataset(tmp_path / "a.csv")


@pytest.fixture
def files(digits, tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(digits[0]):
        Image.fromarray(image).save(tmp_path / f"images/{index}.png")
    return list(enumerate(digits[1].tolist()))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (["filename", "label"], lambda i, y: [f"images/{i}.png", y]),
        ([], lambda i, y: [y, f"images\\{i}.png"]),
        (["id", "species"], lambda i, y: [i, y]),
        (["", "path", "remark", "class"], lambda i, y: [i, f"{i}.png", '"two,\nlines"', y]),
    ],
)
def test_every_file_table_layout_gives_the_same_fingerprint(header, row, files, clean, tmp_path):
    path = write_csv(tmp_path / "a.csv", [header, *(row(i, y) for i, y in files)])
    assert load_dataset(path).fingerprint == clean


def test_split_column_assigns_splits(files, tmp_path):
    rows = [[f"{i}.png", y, "Test" if i % 6 == 0 else "train"] for i, y in files]
    dataset = load_dataset(write_csv(tmp_path / "a.csv", [["file", "label", "split"], *rows]))
    assert list(dataset.test.sources) == [f"{i}.png" for i in range(0, 60, 6)]


def test_group_stays_in_one_split(files, tmp_path):
    rows = [["file", "label", "Patient"], *([f"{i}.png", y, f"p{i // 4}"] for i, y in files)]
    path = write_csv(tmp_path / "a.csv", rows)
    dataset = load_dataset(path, options=DataOptions(group_column="patient"))
    assert sum(get_split_sizes(dataset)) == 60 and min(get_split_sizes(dataset)) >= 4
    for split in (dataset.validation, dataset.test):
        patients = np.array([int(name.removesuffix(".png")) // 4 for name in split.sources])
        assert set(np.unique(patients, return_counts=True)[1]) == {4}
    with pytest.raises(InputError, match="no column 'site' for `group_column`"):
        load_dataset(path, options=DataOptions(group_column="site"))


@pytest.mark.parametrize("label_last", [False, True])
@pytest.mark.parametrize(
    "build_totals",
    [
        lambda x: [("Total", x.sum(0))],
        lambda x: [("Insgesamt", x.sum(0)), ("Mittel", x.mean(0))],
        lambda x: [("Average", x.mean(0).round(1)), ("Grand total:", [""] * 784)],
        lambda x: [(270, x.sum(0))],
        lambda x: [("", x.sum(0))],
    ],
)
def test_total_rows_are_not_classes(build_totals, label_last, digits, clean, tmp_path):
    x = (digits[0].reshape(60, -1) / 255).round(4)
    rows = [("label", NAMES), *zip(digits[1], x, strict=True), *build_totals(x)]
    path = write_csv(tmp_path / "a.csv", [[*row, label] if label_last else [label, *row] for label, row in rows])
    assert load_dataset(path).fingerprint == clean


def test_class_may_be_named_total(tmp_path):
    rows = [[["date", "total"][index % 2], *image.ravel()] for index, image in enumerate(create_noise_images(10))]
    assert sum(get_split_sizes(load_dataset(write_csv(tmp_path / "a.csv", rows)))) == 10


def test_unlabeled_pixel_rows_are_skipped(digits, clean, tmp_path):
    rows = [*build_rows(digits), ["", *[7] * 784], ["NA", *[9] * 784], ["Saved on Monday"]]
    dataset = load_dataset(write_csv(tmp_path / "a.csv", rows))
    assert (dataset.fingerprint, [example.source for example in dataset.skipped]) == (clean, ["a.csv[60]", "a.csv[61]"])


def test_packed_pixels_with_split_column_are_read(tmp_path):
    images, labels, usage = create_noise_images(20), np.arange(20) % 2, ["PublicTest"] * 4 + ["Training"] * 16
    rows = [[y, " ".join(map(str, x.ravel())), use] for x, y, use in zip(images, labels, usage, strict=True)]
    dataset = load_dataset(write_csv(tmp_path / "a.csv", [["emotion", "pixels", "Usage"], *rows]))
    assert dataset.fingerprint == load_dataset(((images[4:], labels[4:]), (images[:4], labels[:4]))).fingerprint


def test_unlabeled_pixel_table_is_listed_in_unlabeled_paths(digits, clean, tmp_path):
    (directory := tmp_path / "set").mkdir()
    write_csv(directory / "train.csv", build_rows(digits))
    test = write_csv(directory / "test.csv", [row[1:] for row in build_rows(digits)])
    write_csv(directory / "sample_submission.csv", [["ImageId", "Label"], [1, 0]])
    dataset = load_dataset(directory)
    assert (dataset.fingerprint, dataset.unlabeled_paths) == (clean, (str(test),))
