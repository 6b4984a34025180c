"""Layouts of public datasets. No image is decoded, so the image files are empty."""

import json
import os
import re
from collections import Counter

import pytest

from ensemble.data import SkippedExample
from ensemble.data.migration import read_format_1
from ensemble.data.readers.dispatch import read_images, read_source
from ensemble.errors import InputError
from ensemble.options import DataOptions

CLASSES = ("cat", "dog", "fox")


def expand(pattern, count=9, start=0):
    """Format `pattern` with each image index {i}, its class {c} and the class index {k}."""
    return [pattern.format(i=i, c=CLASSES[i % 3], k=i % 3) for i in range(start, start + count)]


def format_table(path, header, row, count=9, start=0):
    return path, "\n".join([header] * bool(header) + expand(row, count, start)) + "\n"


def write_files(root, entries):
    for entry in entries:
        for path in [entry] if isinstance(entry, str | tuple) else entry:
            path, content = (path, "") if isinstance(path, str) else path
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(content)
    return root


def read_checked(source, **options):
    """Assert that image i has class i % 3. Return the size of each split, and the raw dataset."""
    dataset = read_source(source, DataOptions(**options))
    for raw_split in dataset.splits.values():
        for path, code in zip(raw_split.images.names, raw_split.labels.codes, strict=True):
            number = int(re.findall(r"\d+", path)[-1])
            assert raw_split.labels.names[code] in (CLASSES[number % 3], str(number % 3)), path
    return {split: len(raw_split.images) for split, raw_split in dataset.splits.items()}, dataset


TRAIN_ONLY = {"train": 9}
TWO_SPLITS = {"train": 9, "test": 3}
THREE_SPLITS = {"train": 9, "validation": 6, "test": 3}
ONE_HOT = "filename, cat, dog, fox, Unlabeled\n" + "".join(
    f"{i}.jpg, {', '.join(str(int(i % 3 == k)) for k in range(3))}, 0\n" for i in range(9)
)

# The files, the expected split sizes, and the expected `unlabeled_paths`.
LAYOUTS = {
    "Training and Testing": ([expand("a/b/Training/{c}/{i}.jpg"), expand("a/b/Testing/{c}/{i}.jpg", 3)], TWO_SPLITS),
    "joined words": ([expand("TrainingSet/{c}/{i}.jpg"), expand("testdata/{c}/{i}.jpg", 3)], TWO_SPLITS),
    "dev and holdout": (
        [expand("train/{c}/{i}.jpg"), expand("dev/{c}/{i}.jpg", 6), expand("hold-out/{c}/{i}.jpg", 3)],
        THREE_SPLITS,
    ),
    "eval beside test": (
        [expand("train/{c}/{i}.jpg"), expand("eval/{c}/{i}.jpg", 6), expand("test/{c}/{i}.jpg", 3)],
        THREE_SPLITS,
    ),
    "splits within images": (
        [expand("images/train/{c}/{i}.jpg"), expand("images/test/{c}/{i}.jpg", 3), expand("labels/train/{i}.txt")],
        TWO_SPLITS,
    ),
    "splits within classes": ([expand("{c}/train/{i}.jpg"), expand("{c}/test/{i}.jpg", 3)], TWO_SPLITS),
    "nested copy": (
        [expand(f"{prefix}train/{{c}}/{{i}}.jpg") for prefix in ("", "xray/")]
        + [expand(f"{prefix}test/{{c}}/{{i}}.jpg", 3) for prefix in ("", "xray/")],
        TWO_SPLITS,
    ),
    "samples beside the dataset": (
        [expand("set/train/{c}/{i}.jpg"), expand("set/test/{c}/{i}.jpg", 3), "samples/a.jpg", "preview.png"],
        TWO_SPLITS,
    ),
    "a copy among the classes": ([expand("{c}/{i}.jpg"), expand("pets/{c}/{i}.jpg")], TRAIN_ONLY),
    "test beside the classes": ([expand("{c}/{i}.jpg"), expand("test/{i}.jpg", 3)], TRAIN_ONLY, "test"),
    "test beside the images": ([expand("images/{c}/{i}.jpg"), expand("test/{c}/{i}.jpg", 3)], TWO_SPLITS),
    "a list of classes": (
        [
            expand("images/{i}.jpg"),
            format_table("a.csv", "", "{i},{c}"),
            format_table("classes.csv", "id,name", "{k},the {c}", 3),
        ],
        TRAIN_ONLY,
    ),
    "masks within classes": ([expand("{c}/images/{i}.png"), expand("{c}/masks/m{i}_1.png")], TRAIN_ONLY),
    "masks beside classes": ([expand("Images/{c}/{i}.png"), expand("Annotation/{c}/{i}.png")], TRAIN_ONLY),
    "code beside classes": ([expand("{c}/{i}.jpg"), "src/train.py", "env/pyvenv.cfg", "env/lib/a.png"], TRAIN_ONLY),
    "a test split of one class": ([expand("train/{c}/{i}.jpg"), "test/cat/3.jpg"], {"train": 9, "test": 1}),
    "test images in one directory": (
        [expand("train/{c}/{i}.jpg"), expand("test/unknown/{i}.jpg", 3)],
        TRAIN_ONLY,
        "test/unknown",
    ),
    "test images named by class": ([expand("train/{c}/{i}.jpg"), expand("test/{c}_test_{i}.jpg", 3)], TWO_SPLITS),
    "names, and test1": ([expand("train/train/{c}.{i}.jpg"), expand("test1/{i}.jpg", 3)], TRAIN_ONLY, "test1"),
    "names in each split": ([expand("train/{c}{i}.jpg"), expand("test/{c} ({i}).jpg", 3)], TWO_SPLITS),
    "names at the end": ([expand("IMG_{i}_{c}.jpg")], TRAIN_ONLY),
    "names after a camera prefix": ([expand("img-{c}-{i}.jpg")], TRAIN_ONLY),
    "names before a code": ([expand("{c}_a{i}f{i}.jpg")], TRAIN_ONLY),
    "names beside trimaps": ([expand("images/{c}_{i}.jpg"), expand("annotations/trimaps/{c}_{i}.png")], TRAIN_ONLY),
    "names in numbered batches": ([expand("batch1/{c}_{i}.jpg", 5), expand("batch2/{c}_{i}.jpg", 4, 5)], TRAIN_ONLY),
    "a competition": (
        [
            expand("train/{i}.jpg"),
            expand("test/{i}.jpg", 3),
            format_table("labels.csv", "id,breed", "{i},{c}"),
            format_table("sample_submission.csv", "id,breed", "{i},cat", 3),
            format_table("mine.csv", "id,breed", "{i},dog", 3),
            format_table("out.csv", "source,label,confidence", "test/{i}.jpg,dog,0.5", 3),
        ],
        TRAIN_ONLY,
        "test",
    ),
    "one table per split, one directory": (
        [
            expand("images/{i}.jpg", 18),
            format_table("train.csv", "image,label", "{i}.jpg,{k}"),
            format_table("val.tsv", "image\tlabel", "{i}.jpg\t{k}", 6, 9),
            format_table("test.txt", "", "images/{i}.jpg {k}", 3, 15),
        ],
        THREE_SPLITS,
    ),
    "a test table without labels": (
        [
            expand("images/Im_{i}.jpg", 12),
            format_table("train.csv", "image_id,label", "Im_{i},{c}"),
            format_table("test.csv", "image_id", "Im_{i}", 3, 9),
        ],
        TRAIN_ONLY,
        "test.csv",
    ),
    "tables in a separate directory": (
        [
            expand("Train/{i}.jpg"),
            expand("Test/{i}.jpg", 3),
            format_table("meta/Training_set.csv", "filename,label", "{i}.jpg,{c}"),
            format_table("meta/Testing_set.csv", "filename,label", "{i}.jpg,{c}", 3),
        ],
        TWO_SPLITS,
    ),
    "one-hot in each split": (
        [
            expand("train/{i}.jpg"),
            ("train/_classes.csv", ONE_HOT),
            expand("test/{i}.jpg"),
            ("test/_classes.csv", ONE_HOT),
        ],
        {"train": 9, "test": 9},
    ),
    "JSON Lines": (
        [
            expand("train/{i}.png", 10),
            format_table("train/metadata.jsonl", "", '{{"file_name": "{i}.png", "label": ["{c}"]}}'),
        ],
        TRAIN_ONLY,
    ),
    "images in numbered parts": (
        [
            expand("skin_part_1/s{i}.jpg", 5),
            expand("skin_part_2/s{i}.jpg", 4, 5),
            format_table("metadata.csv", "lesion_id,image_id,label", "L{i},s{i},{c}"),
        ],
        TRAIN_ONLY,
    ),
    "a table labels the test split": (
        [
            expand("Train/{k}/{i}.png"),
            expand("Test/{i}.png", 3),
            expand("Meta/{i}.png", 3),
            *(
                format_table(f"{name}.csv", "Width,Roi.X1,ClassId,Path", f"3{{i}},5,{{k}},{name}/{path}", count)
                for name, path, count in (("Train", "{k}/{i}.png", 9), ("Test", "{i}.png", 3), ("Meta", "{i}.png", 3))
            ),
        ],
        TWO_SPLITS,
    ),
    "lists give the splits": (
        [
            expand("images/{c}/{i}.jpg", 12),
            format_table("meta/train.txt", "", "{c}/{i}"),
            format_table("meta/test.txt", "", "{c}/{i}", 3, 9),
            format_table("meta/classes.txt", "", "{c}", 3),
        ],
        TWO_SPLITS,
    ),
    "table consistent with directories": (
        [expand("{c}/{i}.jpg"), format_table("index.csv", "path,class_id", "{c}/{i}.jpg,{k}", 6)],
        TRAIN_ONLY,
    ),
    "captions beside classes": (
        [expand("{c}/{i}.jpg", 21), format_table("a.csv", "file,text", "{i}.jpg,a {i}", 21)],
        {"train": 21},
    ),
    "folds and credits beside classes": (
        [
            expand("{c}/{i}.jpg"),
            format_table("a.csv", "file,fold,author", "{i}.jpg,1,Ann"),
            format_table("LICENSE.txt", "", "{c}/{i}.jpg CC-BY"),
        ],
        TRAIN_ONLY,
    ),
    "paths from another machine": (
        [expand("photos/{i}.JPG"), format_table("a.csv", "path,label", "C:\\Users\\me\\set\\00{i}.jpg,{c}")],
        TRAIN_ONLY,
    ),
    "is_valid": (
        [
            expand("{i}.jpg", 12),
            ("a.csv", "path,kind,is_valid\n" + "".join(f"{i}.jpg,{i % 3},{i > 8}\n" for i in range(12))),
        ],
        {"train": 9, "validation": 3},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_inferred(name, tmp_path):
    entries, expected_sizes, *unlabeled_paths = LAYOUTS[name]
    sizes_by_split, dataset = read_checked(write_files(tmp_path, entries))
    assert sizes_by_split == expected_sizes
    assert [os.path.relpath(path, tmp_path) for path in dataset.unlabeled_paths] == unlabeled_paths
    for path in dataset.unlabeled_paths:
        assert [len(raw_split.images) for raw_split in read_images(path, (8, 8, 1))] == [3]


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["bus", "car", "bullet_train", "test_tube"],
        ["test_negative", "test_positive"],
        ["control", "test"],
        ["beaker", "flask", "test_tube"],
        ["mask", "no_mask"],
        ["images", "text"],
        ["logs", "planks"],
        ["class_1", "class_2"],
    ],
)
def test_class_names_may_resemble_reserved_names(names, tmp_path):
    write_files(tmp_path, [expand(name + "/{i}.jpg", 3) for name in names])
    assert read_source(tmp_path, DataOptions()).splits["train"].labels.names == tuple(sorted(names))


def test_multiword_labels_are_extracted_from_file_names(tmp_path):
    write_files(tmp_path, [expand(name + "_{i}.jpg", 4) for name in ("great_dane", "great_pyrenees", "Maine_Coon")])
    labels = read_source(tmp_path, DataOptions()).splits["train"].labels
    assert labels.names == ("great_dane", "great_pyrenees", "Maine_Coon")


# The files, the expected error pattern, and the options or the subpath that resolve the ambiguity.
AMBIGUOUS_LAYOUTS = {
    "conflict resolved by table": (
        [expand("day/{i}.jpg", 5), expand("night/{i}.jpg", 4, 5), format_table("a.csv", "file,species", "{i}.jpg,{c}")],
        "labels_from='folders'.*labels_from='tables'",
        {"labels_from": "tables"},
    ),
    "conflict resolved by directories": (
        [expand("{c}/{i}.jpg"), ("a.csv", "file,label\n0.jpg,a\n1.jpg,a\n3.jpg,b\n")],
        "give different labels",
        {"labels_from": "folders"},
    ),
    "words at both ends": (
        [[f"{CLASSES[i % 3]}_{i}_{'left' if i < 5 else 'right'}.jpg" for i in range(9)]],
        "'cat'.*name-start.*'left'.*name-end",
        {"labels_from": "name-start"},
    ),
    "ambiguous numeric prefix": (
        [expand("{k}_{i}.png")],
        "'0', '1', '2' with.*name-start",
        {"labels_from": "name-start"},
    ),
    "two columns": (
        [expand("{i}.jpg"), format_table("a.csv", "file,species,site", "{i}.jpg,{c},x{k}")],
        "'species', 'site' with `label_column`",
        {"label_column": "species"},
    ),
    "two columns named as labels": (
        [
            expand("{i}.jpg"),
            ("a.csv", "file,class,category\n" + "".join(f"{i}.jpg,{i % 2},{i % 3}\n" for i in range(9))),
        ],
        "'class', 'category' with `label_column`",
        {"label_column": "category"},
    ),
    "a split or a class": ([expand("train/{c}/{i}.jpg"), "bus/1.jpg"], "data=.*train.*labels_from='folders'", "train"),
    "outer or inner directories": (
        [expand("colour/{c}/{i}.jpg"), expand("grey/{c}/{i}.jpg")],
        "'cat'.*'colour', 'grey'.*data=.*labels_from='folders'",
        "grey",
    ),
    "dataset beside samples": (
        [expand("pets/{c}/{i}.jpg"), "samples/1.jpg"],
        "data=.*pets.*labels_from='folders'",
        "pets",
    ),
    "two training splits": (
        [expand("train/{c}/{i}.jpg"), expand("train_augmented/{c}/{i}.jpg"), expand("test/{c}/{i}.jpg")],
        "both the train split.*`data` and `test_data`",
        "train",
    ),
    "two datasets": (
        [expand(f"{size}/{split}/{{c}}/{{i}}.jpg") for size in ("large", "small") for split in ("train", "test")],
        "several datasets.*large.*small",
        "small/train",
    ),
    "two tables": (
        [
            expand("{i}.jpg"),
            format_table("a.csv", "file,label", "{i}.jpg,{c}"),
            format_table("b.csv", "file,label", "{i}.jpg,cat"),
        ],
        r"'dog' in .*a\.csv, but 'cat' in .*b\.csv",
        "a.csv",
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_LAYOUTS)
def test_ambiguous_layout_error_names_the_resolving_option(name, tmp_path):
    entries, message, choice = AMBIGUOUS_LAYOUTS[name]
    with pytest.raises(InputError, match=message):
        read_checked(write_files(tmp_path, entries))
    assert (read_checked(tmp_path / choice) if isinstance(choice, str) else read_checked(tmp_path, **choice))[
        0
    ] == TRAIN_ONLY


@pytest.mark.parametrize(
    "names",
    [
        expand("IMG_{i}.jpg") + expand("DSC_{i}.jpg"),
        expand("train_{i}.jpg") + expand("test_{i}.jpg"),
        expand("patient{k}_{i}.jpg"),
        expand("2024010{k}_{i}.jpg"),
        ["anna_1.jpg", "ben_1.jpg", "carl_1.jpg", "carl_2.jpg"],
    ],
)
def test_ambiguous_file_names_are_not_used_as_labels(names, tmp_path):
    with pytest.raises(InputError, match="no class directories or other labels"):
        read_checked(write_files(tmp_path, [names]))


def read_rows(directory, *lines, **options):
    write_files(directory, [expand("{i}.jpg", 40), ("a.csv", "\n".join(lines))])
    return read_checked(directory / "a.csv", **options)


def test_coordinate_column_is_not_a_label(tmp_path):
    assert read_rows(tmp_path, "file,x,y,species", *expand("{i}.jpg,4,7,{c}"))[0] == TRAIN_ONLY
    assert read_rows(tmp_path, "file,y,patient", *expand("{i}.jpg,{k},p"))[0] == TRAIN_ONLY
    with pytest.raises(InputError, match="'y', 'species' with `label_column`"):
        read_rows(tmp_path, "file,y,species", *expand("{i}.jpg,{k},{c}"))


@pytest.mark.parametrize("column", ["split", "Set", "Usage"])
def test_split_column_is_detected_regardless_of_first_cell(column, tmp_path):
    header, training_rows = f"file,label,{column}", expand("{i}.jpg,{c},Train", 9, 3)
    assert read_rows(tmp_path, header, *expand("{i}.jpg,{c},holdout", 3), *training_rows)[0] == TWO_SPLITS
    with pytest.raises(InputError, match=f"line 2: 'spare' in the column '{column}' is not a split"):
        read_rows(tmp_path, header, *expand("{i}.jpg,{c},spare", 3), *training_rows)


@pytest.mark.parametrize("footer", ["Total,9", ",9", "Exported on Monday", "Sum:,9", "file,label"])
def test_table_footer_is_ignored(footer, tmp_path):
    sizes, dataset = read_rows(tmp_path, "file,label", *expand("{i}.jpg,{k}"), footer)
    assert (sizes, dataset.skipped) == (TRAIN_ONLY, ())


@pytest.mark.parametrize("missing_cell", [",", "", ",?", ",-", ",N/A", ",unlabeled"])
def test_unlabeled_rows_are_skipped(missing_cell, tmp_path):
    sizes, dataset = read_rows(
        tmp_path, "file,label", f"20.jpg{missing_cell}", *expand("{i}.jpg,{c}"), f"21.jpg{missing_cell}"
    )
    assert (sizes, [example.source for example in dataset.skipped]) == (TRAIN_ONLY, ["20.jpg", "21.jpg"])


@pytest.mark.parametrize(
    "lines",
    [
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,cat dog"],
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,cat;dog"],
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,cat+dog"],
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,cat / dog"],
        ["file,label", *expand("{i}.jpg,{c}"), '9.jpg,"cat, dog"'],
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,\"['cat', 'dog']\""],
        ["file,label", *expand("{i}.jpg,{c}"), "9.jpg,cat", "9.jpg,dog"],
        ["file,cat,dog", "0.jpg,1,0", "1.jpg,0,1", "9.jpg,1,1"],
        ["file,tags", "9.jpg,cat dog", "1.jpg,cat fox", "2.jpg,dog fox", "3.jpg,cat dog fox"],
    ],
)
def test_multiple_labels_error_names_the_image(lines, tmp_path):
    with pytest.raises(InputError, match=r"9\.jpg has several labels, 'cat', 'dog'"):
        read_rows(tmp_path, *lines)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("-1 0 1 2", "0 1 2"),
        ("-1 1", "1 -1"),
        ("-1 0 1", "0 1 -1"),
        ("+ - 1 2", "1 2 + -"),
        ("- crack", "- crack"),
        ("A A+ C C++", "A A+ C C++"),
    ],
)
def test_symbol_is_a_class_unless_it_marks_a_missing_value(cells, classes, tmp_path):
    rows = [f"{index}.jpg,{label}" for index, label in enumerate(cells.split())]
    write_files(tmp_path, [expand("{i}.jpg"), ("a.csv", "\n".join(["file,label", *rows]))])
    assert read_source(tmp_path, DataOptions()).splits["train"].labels.names == tuple(classes.split())


@pytest.mark.parametrize("header", ["file,annotator,choice", "file,category,label_name", "file,species,y"])
def test_constant_column_is_not_a_label(header, tmp_path):
    assert read_rows(tmp_path, header, *expand("{i}.jpg,pet,{c}"))[0] == TRAIN_ONLY


def test_binary_coordinate_column_is_not_a_label(tmp_path):
    for x in (2, 4):
        rows = [f"{i}.jpg,{i % x},{i % 2},{CLASSES[i % 3]}" for i in range(9)]
        assert read_rows(tmp_path, "file,x,y,species", *rows)[0] == TRAIN_ONLY


NON_ASCII_ROWS = "\n".join(expand("{i}.jpg,caf\u00e9"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", NON_ASCII_ROWS.encode("utf-16")),
        ("a.csv", NON_ASCII_ROWS.encode("cp1252")),
        ("export.json", json.dumps(expand("{i}.jpg")).encode()),
        ("labels.xlsx", b"PK"),
    ],
)
@pytest.mark.parametrize(("pattern", "choice"), [("{c}/{i}.jpg", "folders"), ("{c}_{i}.jpg", "name-start")])
def test_unreadable_label_file_is_rejected(name, content, pattern, choice, tmp_path):
    (write_files(tmp_path, [expand(pattern)]) / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} .*CSV in UTF-8.*labels_from='{choice}'"):
        read_checked(tmp_path)
    assert read_checked(tmp_path, labels_from=choice)[0] == TRAIN_ONLY


def test_unrelated_files_and_prediction_output_are_ignored(tmp_path):
    predictions = json.dumps([{"source": name, "confidence": 1} for name in expand("{i}.jpg")])
    write_files(
        tmp_path, [expand("{c}/{i}.jpg"), ("labels.json", predictions), ("info.json", "{}"), ("costs.xlsx", "PK")]
    )
    (tmp_path / "notes.txt").write_bytes("caf\u00e9".encode("cp1252"))
    assert read_checked(tmp_path)[0] == TRAIN_ONLY


def test_unreadable_text_file_is_reported_without_other_labels(tmp_path):
    (write_files(tmp_path, [expand("images/{i}.jpg")]) / "labels.txt").write_bytes(NON_ASCII_ROWS.encode("utf-16"))
    with pytest.raises(InputError, match=r"labels\.txt is not UTF-8"):
        read_checked(tmp_path)


def test_roboflow_variants_of_an_image_share_a_group(tmp_path):
    write_files(
        tmp_path,
        [[f"{name}/{index}_jpg.rf.{code}.jpg" for name in CLASSES for index in (1, 2) for code in "abc"], "cat/3.jpg"],
    )
    groups = read_source(tmp_path, DataOptions()).splits["train"].groups
    assert sorted(Counter(map(str, groups)).values()) == [1, *[3] * 6] and groups[6] is None
    assert read_format_1(tmp_path, DataOptions()).splits["train"].groups is None


def test_label_may_contain_another_label(tmp_path):
    write_files(
        tmp_path,
        [expand("{i}.jpg"), ("a.csv", 'file,label\n0.jpg,dog\n1.jpg,hot dog\n2.jpg,"tench, Tinca"\n0.jpg,dog')],
    )
    raw_split = read_source(tmp_path, DataOptions()).splits["train"]
    assert Counter(raw_split.labels.names[code] for code in raw_split.labels.codes) == Counter(
        ["dog", "hot dog", "tench, Tinca"]
    )


def test_all_zero_one_hot_rows_are_skipped_unless_frequent(tmp_path):
    one_hot_rows = [f"{i}.jpg,{int(i % 3 == 0)},{int(i % 3 == 1)},{int(i % 3 == 2)}" for i in range(9)]
    assert (
        read_rows(tmp_path, "file,cat,dog,fox", *one_hot_rows, "9.jpg,0,0,0", *expand("{i}.jpg,,,", 9, 10))[0]
        == TRAIN_ONLY
    )
    with pytest.raises(InputError, match="If these rows are a class"):
        read_rows(tmp_path, "file,cat,dog,fox", *one_hot_rows, *expand("{i}.jpg,0,0,0", 9, 10))


def test_missing_files_are_skipped_unless_frequent_or_an_entire_class(tmp_path):
    sizes, dataset = read_rows(tmp_path, "file,label", "missing.jpg,cat", *expand("{i}.jpg,{c}", 40))
    assert (sizes, [example.source for example in dataset.skipped]) == ({"train": 40}, ["missing.jpg"])
    with pytest.raises(InputError, match=r"line 42: there is no image '40\.jpg'.*9 are missing"):
        read_rows(tmp_path, "file,label", *expand("{i}.jpg,{c}", 49))
    with pytest.raises(InputError, match=r"no image 'missing\.jpg'"):
        read_rows(tmp_path, "file,label", *expand("{i}.jpg,{c}", 40), "missing.jpg,owl")


def test_missing_training_image_does_not_resolve_to_test_image(tmp_path):
    write_files(
        tmp_path,
        [expand("train/{i}.jpg", 9), expand("test/{i}.jpg", 10), format_table("a.csv", "id,label", "{i},{c}", 10)],
    )
    sizes, dataset = read_checked(tmp_path / "a.csv")
    assert (sizes, dataset.unlabeled_paths) == (TRAIN_ONLY, (str(tmp_path / "test"),))


def test_json_record_may_omit_its_label(tmp_path):
    rows = [{"file_name": "9.jpg"}, *({"file_name": f"{i}.jpg", "label": i % 3} for i in range(9))]
    write_files(tmp_path, [expand("{i}.jpg", 10), ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))])
    assert read_checked(tmp_path / "a.jsonl")[0] == TRAIN_ONLY


def test_fifo_is_skipped_and_internal_symlinks_are_not_classes(tmp_path):
    write_files(tmp_path, [expand("{c}/{i}.jpg")])
    for name in ("cat/pipe.jpg", "pipe.csv"):
        os.mkfifo(tmp_path / name)
    for name, target in {"self": ".", "up": "..", "latest": "cat", "dog/again": ".", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    sizes, dataset = read_checked(tmp_path)
    assert (sizes, dataset.skipped) == (
        TRAIN_ONLY,
        (SkippedExample(str(tmp_path / "cat/pipe.jpg"), "it is not a regular file"),),
    )
    with pytest.raises(InputError, match="not a regular file"):
        read_checked(tmp_path / "pipe.csv")


def test_class_directories_may_be_external_symlinks(tmp_path):
    write_files(tmp_path, [expand("store/{c}/{i}.jpg"), "set/notes.md"])
    for name in CLASSES:
        (tmp_path / "set" / name).symlink_to(tmp_path / "store" / name)
    assert read_checked(tmp_path / "set")[0] == TRAIN_ONLY


@pytest.mark.parametrize(
    ("entries", "source", "expected_sizes"),
    [
        ([expand("{c}/train/{i}.jpg"), expand("{c}/test/{i}.jpg", 3)], "", {"train": 12}),
        ([expand("{c}/images/{i}.jpg"), expand("{c}/masks/{i}.jpg")], "", {"train": 18}),
        ([expand("train/{c}/{i}.jpg"), expand("test/{c}/{i}.jpg", 3), expand("dev/{c}/{i}.jpg")], "", TWO_SPLITS),
        ([expand("{c}/{i}.jpg"), format_table("a.csv", "file,label", "{i}.jpg,x{i}")], "", TRAIN_ONLY),
        ([expand("{i}.jpg"), format_table("a.csv", "file,x,y,species", "{i}.jpg,0,{k},x")], "a.csv", TRAIN_ONLY),
        (
            [expand("{i}.jpg"), ("a.csv", "file,label,split\n0.jpg,0,holdout\n1.jpg,1,train\n1.jpg,1,test")],
            "a.csv",
            {"train": 3},
        ),
    ],
)
def test_format_1_reader_preserves_original_splits(entries, source, expected_sizes, tmp_path):
    raw_splits = read_format_1(write_files(tmp_path, entries) / source, DataOptions()).splits
    assert {split: len(raw_split.images) for split, raw_split in raw_splits.items()} == expected_sizes
    assert set(raw_splits["train"].labels.names) <= {*CLASSES, "0", "1", "2"}


def test_format_1_reader_treats_self_symlink_as_class(tmp_path):
    (write_files(tmp_path, [expand("{c}/{i}.jpg")]) / "self").symlink_to(".")
    labels = read_format_1(tmp_path, DataOptions()).splits["train"].labels
    assert (labels.names, len(labels.codes)) == ((*CLASSES, "self"), 18)


def test_missing_labels_error_names_candidate_files(tmp_path):
    write_files(tmp_path, [expand("images/{i}.jpg"), "labels.xlsx"])
    with pytest.raises(InputError, match=r"no class directories.*labels\.xlsx"):
        read_checked(tmp_path)


def test_class_with_only_unsupported_images_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"owl contains only unsupported images.*1\.CR2"):
        read_checked(write_files(tmp_path, [expand("{c}/{i}.jpg"), "owl/1.CR2"]))
