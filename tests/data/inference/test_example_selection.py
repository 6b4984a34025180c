"""Selection of the example files in a directory or an archive, and rejection of ambiguous sources."""

import io
import tarfile
import warnings
import zipfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from data.synthetic_images import create_photos
from PIL import Image

from ensemble.data.loading import load_evaluation_set, load_unsplit_dataset
from ensemble.data.migration import FORMAT_2_RULES
from ensemble.data.readers.dispatch import read_images, read_source
from ensemble.errors import InputError
from ensemble.options import DataOptions

PHOTOS = create_photos(3, side=64)
MASKS = np.where(PHOTOS[..., 0] > 140, 255, 0).astype(np.uint8)


def write_images(directory, pattern, labels=("cat", "dog"), images=PHOTOS):
    for label in labels:
        for index, pixels in enumerate(images):
            path = directory / pattern.format(label=label, index=index)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return directory


def count_labels(source, rule_overrides=None, **options):
    raw_splits = read_source(source, DataOptions(**options), rule_overrides=rule_overrides).splits.values()
    return Counter(raw_split.labels.names[code] for raw_split in raw_splits for code in raw_split.labels.codes)


def count_prediction_inputs(source):
    return sum(len(raw_split.images) for raw_split in read_images(source, (8, 8, 3)))


@pytest.mark.parametrize(
    "name", ["{}_mask.png", "{}_mask_1.png", "{}-seg.png", "{}_GT.bmp", "mask_{}.png", "{}_mask.jpg", "{}.mask.tif"]
)
def test_sibling_masks_are_excluded(name, tmp_path):
    write_images(tmp_path, "{label}/scan {index}.png")
    write_images(tmp_path, "{label}/" + name.format("scan {index}"), images=MASKS)
    assert count_labels(tmp_path) == {"cat": 3, "dog": 3}
    assert count_labels(tmp_path, rule_overrides=FORMAT_2_RULES) == {"cat": 6, "dog": 6}


@pytest.mark.parametrize("name", ["{index}_mask.jpg", "mask_{index}.jpg", "{index}_gt.jpg"])
def test_photographs_named_like_masks_are_examples(name, tmp_path):
    write_images(write_images(tmp_path, "{label}/{index}.jpg"), "{label}/" + name)
    assert count_labels(tmp_path) == {"cat": 6, "dog": 6}


def test_masks_without_a_sibling_image_are_examples(tmp_path):
    assert count_labels(write_images(tmp_path, "{label}/{index}_mask.png", images=MASKS)) == {"cat": 3, "dog": 3}


@pytest.mark.parametrize("labels", [("with_mask", "without_mask", "other_images"), ("mask", "face_images")])
def test_mask_classes_beside_an_images_directory_are_examples(labels, tmp_path):
    write_images(tmp_path, "{label}/{index}.png", labels)
    assert count_labels(tmp_path) == dict.fromkeys(labels, 3)
    assert count_prediction_inputs(tmp_path) == 3 * len(labels)


def test_format_2_reader_drops_mask_directories_by_name(tmp_path):
    write_images(tmp_path, "{label}/{index}.png", ("with_mask", "cat", "other_images"))
    (tmp_path / "with_mask/notes.md").touch()
    assert count_labels(tmp_path, rule_overrides=FORMAT_2_RULES) == {"cat": 3, "other_images": 3}


def test_mask_directory_with_another_name_is_detected_by_content(tmp_path):
    write_images(tmp_path, "{label}/images/{index}.png")
    write_images(tmp_path, "{label}/lung masks/{index}.png", images=MASKS)
    assert count_labels(tmp_path) == {"cat": 3, "dog": 3}


@pytest.mark.parametrize("name", ["no_label", "No-Label", "unlabeled", "_unlabelled", "not labeled"])
def test_unlabeled_directory_is_not_a_class(name, tmp_path):
    write_images(tmp_path, "train/{label}/{index}.png", ("cat", "dog", name))
    write_images(tmp_path, "test/{label}/{index}.png", ("cat", "dog", name))
    assert count_labels(tmp_path) == {"cat": 6, "dog": 6}
    assert count_labels(tmp_path / "train") == {"cat": 3, "dog": 3}
    assert (
        count_labels(tmp_path, labels_from="folders")[name]
        == count_labels(tmp_path, rule_overrides=FORMAT_2_RULES)[name]
        == 6
    )
    assert count_prediction_inputs(tmp_path) == 18


def test_no_label_beside_with_label_is_a_class(tmp_path):
    labels = ("no_label", "with_label")
    assert count_labels(write_images(tmp_path, "{label}/{index}.png", labels)) == dict.fromkeys(labels, 3)


def write_label_table(directory, labels):
    rows = [f"{name}/{index}.png,{label}\n" for name, label in labels.items() for index in range(3)]
    (directory / "labels.csv").write_text("file,label\n" + "".join(rows))


@pytest.mark.parametrize(
    "labels", [{"cat": "dog", "dog": "cat"}, {"cat": "Dog"}, {"cat": "dog", "dog": "fox"}, {"0": "1", "1": "0"}]
)
def test_table_that_names_another_class_directory_is_rejected(labels, tmp_path):
    directories = ("0", "1") if "0" in labels else ("cat", "dog")
    write_label_table(write_images(tmp_path, "{label}/{index}.png", directories), labels)
    with pytest.raises(InputError, match=r"give different labels.*labels_from='tables'"):
        count_labels(tmp_path)
    assert count_labels(tmp_path, labels_from="tables") == dict.fromkeys(labels.values(), 3)
    assert count_labels(tmp_path, rule_overrides=FORMAT_2_RULES) == dict.fromkeys(directories, 3)


@pytest.mark.parametrize("labels", [{"n01": "cat", "n02": "dog"}, {"0": "1", "1": "2"}])
def test_table_may_rename_class_directories(labels, tmp_path):
    write_label_table(write_images(tmp_path, "{label}/{index}.png", labels), labels)
    assert count_labels(tmp_path) == dict.fromkeys(labels, 3)


def write_archive(path, entries):
    if path.suffix == ".zip":
        with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(path, "w") as archive:
            for name, content in entries:
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in entries:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


ENTRIES = [("cat/1.png", b"a"), ("dog/1.png", b"b"), ("labels.csv", b"file,label\ncat/1.png,cat\ndog/1.png,dog\n")]


@pytest.mark.parametrize("archive_name", ["data.zip", "data.tgz"])
@pytest.mark.parametrize("entry_name", ["cat/1.png", "./cat/1.png", "labels.csv"])
def test_archive_entries_with_one_name_and_different_content_are_rejected(archive_name, entry_name, tmp_path):
    path = write_archive(tmp_path / archive_name, [(entry_name, b"c"), *ENTRIES])
    for source in (path, path / "labels.csv"):
        with pytest.raises(InputError, match="several archive entries"):
            count_labels(source)
    assert count_labels(path, rule_overrides=FORMAT_2_RULES) == {"cat": 1, "dog": 1}


@pytest.mark.parametrize("archive_name", ["data.zip", "data.tgz"])
def test_identical_or_unused_duplicate_entries_are_accepted(archive_name, tmp_path):
    path = write_archive(tmp_path / archive_name, [*ENTRIES, *ENTRIES, ("README.md", b"a"), ("README.md", b"b")])
    assert count_labels(path) == {"cat": 1, "dog": 1}


def test_directory_depth_is_limited(tmp_path):
    write_images(tmp_path, "{label}/" + "d/" * 99 + "{index}.png")
    assert count_labels(tmp_path) == {"cat": 3, "dog": 3}
    (tmp_path / "cat" / ("d/" * 100)).mkdir()
    with pytest.raises(InputError, match="limit of 100 levels"):
        count_labels(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/masks/{index}.png",
        "{label}/{index}.png",
        "{label}/{index}_lesion.bmp",
        "{label} GT/{index}.png",
        "masks/{label}/{index}.png",
    ],
)
def test_masks_paired_with_photographs_are_excluded(pattern, tmp_path):
    write_images(write_images(tmp_path, "{label}/{index}.jpg"), pattern, images=MASKS)
    assert count_labels(tmp_path) == {"cat": 3, "dog": 3}


def test_binary_images_without_paired_photographs_are_examples(tmp_path):
    write_images(tmp_path, "{label}/{index}.png", ("o", "o_umlaut"), MASKS)
    write_images(tmp_path, "{label}/{index}.jpg", ("photo",))
    assert count_labels(tmp_path) == {"o": 3, "o_umlaut": 3, "photo": 3}


@pytest.mark.parametrize("labels", [("good", "no_label"), ("no_label",)])
def test_known_class_is_not_an_unlabeled_directory(labels, tmp_path):
    write_images(tmp_path, "{label}/{index}.png", labels)
    dataset = read_source(tmp_path, DataOptions(), known_classes=("good", "no_label"))
    assert dataset.splits["train"].labels.names == labels


def test_format_2_run_evaluates_on_labels_with_thousands_separators(tmp_path):
    for index, pixels in enumerate(PHOTOS):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    (tmp_path / "a.csv").write_text('file,label\n0.png,500\n1.png,"2,000"\n2.png,"1,000"\n')
    preprocessing, classes = load_unsplit_dataset(tmp_path).dataset.preprocessing, ("1", "2", "500")
    examples = load_evaluation_set(tmp_path / "a.csv", replace(preprocessing, decoder_version=2), classes, None)
    assert examples.split.labels.tolist() == [2, 1, 0]
    with pytest.raises(InputError, match="lacks: '1,000', '2,000'"):
        load_evaluation_set(tmp_path / "a.csv", preprocessing, classes, None)
