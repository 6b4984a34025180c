"""Splits that a source defines in list files. No image is decoded, so the image files are empty."""

import json

import pytest

from ensemble.data.migration import FORMAT_2_RULES
from ensemble.data.readers.dispatch import read_source
from ensemble.errors import InputError
from ensemble.options import DataOptions

CLASSES = ("cat", "dog")
TRAIN, VALIDATION, TEST, ALL = range(12), range(12, 16), range(16, 24), range(24)


def format_rows(pattern, indices):
    return [pattern.format(label=CLASSES[index % 2], index=index, code=index % 2 + 1) for index in indices]


def format_lines(pattern, indices):
    return "\n".join(format_rows(pattern, indices)) + "\n"


def write_source(directory, files, image_pattern="images/{label}/{index:06}.jpg"):
    for name, content in (dict.fromkeys(format_rows(image_pattern, ALL), "") | files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


def read_splits(directory, rule_overrides=None, **options):
    raw_splits = read_source(directory, DataOptions(**options), rule_overrides=rule_overrides).splits
    return {
        split: sorted(int(path[-10:-4]) for path in raw_split.images.names) for split, raw_split in raw_splits.items()
    }


PATH, STEM = "{label}/{index:06}.jpg", "{label}/{index:06}"
TWO_SPLITS = {"train": [*TRAIN, *VALIDATION], "test": [*TEST]}
THREE_SPLITS = {"train": [*TRAIN], "validation": [*VALIDATION], "test": [*TEST]}
SPLIT_INDICES = {"train": TRAIN, "val": VALIDATION, "test": TEST}
READABLE = {
    "Food-101": (
        {
            "meta/train.txt": format_lines(STEM, range(16)),
            "meta/test.txt": format_lines(STEM, TEST),
            "meta/train.json": {label: format_rows(STEM, range(code, 16, 2)) for code, label in enumerate(CLASSES)},
            "meta/test.json": {label: format_rows(STEM, TEST[code::2]) for code, label in enumerate(CLASSES)},
        },
        TWO_SPLITS,
    ),
    "VOC": (
        {
            f"ImageSets/Main/{name}.txt": format_lines("{index:06}", indices)
            for name, indices in (SPLIT_INDICES | {"trainval": range(16)}).items()
        },
        THREE_SPLITS,
    ),
    "DTD": ({f"labels/{name}1.txt": format_lines(PATH, rows) for name, rows in SPLIT_INDICES.items()}, THREE_SPLITS),
    "MIT Indoor": (
        {"TrainImages.txt": format_lines(PATH, TRAIN), "TestImages.txt": format_lines(PATH, TEST)},
        TWO_SPLITS,
    ),
    "held out": ({"held_out.txt": format_lines(PATH, TEST)}, TWO_SPLITS),
    "UCF": ({"testlist01.txt": format_lines(PATH, TEST)}, TWO_SPLITS),
    "CUB": (
        {
            "images.txt": format_lines("1{index} " + PATH, ALL),
            "train_test_split.txt": format_lines("1{index} 1", range(16)) + format_lines("1{index} 0", TEST),
        },
        TWO_SPLITS,
    ),
    "JSON by split": (
        {"splits.json": {name: format_rows(PATH, rows) for name, rows in SPLIT_INDICES.items()}},
        THREE_SPLITS,
    ),
    "JSON by image": ({"split.json": dict.fromkeys(format_rows(PATH, TEST), "test")}, TWO_SPLITS),
    "split column": (
        {"splits.csv": "file,split\n" + format_lines(PATH + ",train", TRAIN) + format_lines(PATH + ",test", TEST)},
        TWO_SPLITS,
    ),
    "list with absent images": ({"test.txt": format_lines(PATH, range(16, 60))}, TWO_SPLITS),
    "unreadable copy of a list": ({"test.txt": format_lines(PATH, TEST), "test_list.mat": ""}, TWO_SPLITS),
}


@pytest.mark.parametrize("labels_from", [None, "folders"])
@pytest.mark.parametrize("name", READABLE)
def test_split_lists_are_applied(name, labels_from, tmp_path):
    files, expected = READABLE[name]
    assert read_splits(write_source(tmp_path, files), labels_from=labels_from) == expected


def test_oxford_pets_lists_split_images_labeled_by_name(tmp_path):
    row = "{label}_{index:06} {code} {code} 1"
    files = {"annotations/trainval.txt": format_lines(row, range(16)), "annotations/test.txt": format_lines(row, TEST)}
    write_source(tmp_path, files, "images/{label}_{index:06}.jpg")
    assert read_splits(tmp_path) == read_splits(tmp_path, labels_from="name-start") == TWO_SPLITS


UNUSABLE = {
    "setid.mat": {"setid.mat": ""},
    "index.csv": {"index.csv": "file,split\n" + format_lines(PATH + ",train", TRAIN) + format_lines(PATH + ",b", TEST)},
    "test_indices.txt": {"test_indices.txt": "1\n2\n"},
    "test.txt": {"test.txt": "101\n102\n"},
    "test.json": {"test.json": [1, 2]},
    "splits.json": {"splits.json": {"train": [0, 1], "test": [2]}},
    "train_test_split.txt": {"train_test_split.txt": "1 0\n2 1\n"},
    "val0.txt": {
        f"{name}{fold}.txt": format_lines(PATH, [index for index in ALL if (index // 12 == fold) == (name == "val")])
        for name in ("train", "val")
        for fold in range(2)
    },
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable_split_file_is_rejected_unless_labels_from_is_set(name, tmp_path):
    write_source(tmp_path, UNUSABLE[name])
    with pytest.raises(InputError, match=f"{name}.*labels_from='folders'"):
        read_splits(tmp_path)
    assert read_splits(tmp_path, labels_from="folders") == {"train": [*ALL]}


def test_partition_file_is_not_a_list_of_held_out_images(tmp_path):
    write_source(tmp_path, {"list_eval_partition.txt": format_lines(PATH + " 0", TRAIN)})
    assert read_splits(tmp_path, labels_from="folders") == {"train": [*ALL]}


def test_unrelated_files_define_no_split(tmp_path):
    files = {
        "test.csv": "source,label,confidence\n" + format_lines("images/" + PATH + ",cat,0.9", TEST),
        "test.json": [{"source": path, "confidence": 0.9} for path in format_rows(PATH, TEST)],
        "test.txt": "hello\n",
        "splits.json": {"train": 0.8, "test": 0.2},
        "split_log.txt": "done\n",
        "test.npy": "",
    }
    assert read_splits(write_source(tmp_path, files)) == {"train": [*ALL]}


def test_per_image_annotation_file_defines_no_split(tmp_path):
    files = {"cat/test_000000.txt": "0 0.5 0.5 0.1 0.1\n1 0.5 0.5 0.2 0.2\n"}
    assert read_splits(write_source(tmp_path, files, "{label}/test_{index:06}.jpg")) == {"train": [*ALL]}


def test_format_2_reader_ignores_additional_split_files(tmp_path):
    write_source(tmp_path, READABLE["VOC"][0] | UNUSABLE["setid.mat"])
    assert read_splits(tmp_path, rule_overrides=FORMAT_2_RULES) == {"train": [*ALL]}


@pytest.mark.parametrize("name", ["test_errors.txt", "val_notes.csv"])
def test_list_with_another_word_in_its_name_defines_a_split_only_if_lists_cover_the_images(name, tmp_path):
    write_source(tmp_path, {name: format_lines(PATH, TEST)})
    assert read_splits(tmp_path) == {"train": [*ALL]}
    assert read_splits(tmp_path, rule_overrides=FORMAT_2_RULES)["train"] == [*range(16)]
    write_source(tmp_path, {"train_clean.txt": format_lines(PATH, range(16))})
    assert read_splits(tmp_path)["train"] == [*range(16)]
