import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from ensemble.data import SPLITS, DataOptions, load_dataset, load_evaluation_set, load_unsplit_dataset, reload_dataset
from ensemble.data.grouping.columns import NO_GROUP, hash_group_names
from ensemble.data.migration import add_group_names
from ensemble.errors import InputError
from tests.data.source_files import create_noise_images, write_csv
from tests.data.synthetic_images import create_photos

ROWS = range(120)  # 20 patients with 6 images each
IMAGES = create_noise_images(120)


def get_patient(row):
    return f"p{row // 6}"


def get_label(row):
    return "ab"[row // 6 % 2]


def write_table(path, rows=ROWS, **columns):
    """Write the images of `rows` and a table with one column per function of the row."""
    records = []
    for row in rows:
        name = f"{get_patient(row)}_{row}.png"
        Image.fromarray(IMAGES[row]).save(path.parent / name)
        records.append({"file": name, "label": get_label(row)} | {key: get(row) for key, get in columns.items()})
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif path.suffix == ".parquet":
        for record in records:
            record["image"] = {"bytes": (path.parent / record.pop("file")).read_bytes(), "path": None}
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        write_csv(path, [list(records[0]), *(list(record.values()) for record in records)])
    return path


def get_patients(split):
    rows = {image.tobytes(): row for row, image in enumerate(IMAGES)}
    return {rows[image.tobytes()] // 6 for image in split.images[:]}


def assert_grouped_by_patient(dataset):
    assert sum(len(get_patients(dataset.get_split(name))) for name in SPLITS) == 20
    assert all(len(get_patients(split)) == split.group_ids.max() + 1 for split in map(dataset.get_split, SPLITS))


def test_flag_column_does_not_hide_id_column_with_same_stem(tmp_path):
    path = write_table(tmp_path / "a.csv", patient=lambda row: ("yes", "no")[row % 2], patient_id=get_patient)
    assert_grouped_by_patient(load_dataset(path))


@pytest.mark.parametrize(
    ("name", "title"), [("a.csv", "PatientID"), ("a.csv", "subject"), ("a.jsonl", "video_id"), ("a.parquet", "case_id")]
)
def test_id_column_is_the_default_group(tmp_path, name, title):
    dataset = load_dataset(write_table(tmp_path / name, **{title: get_patient}))
    assert_grouped_by_patient(dataset)
    assert (dataset.groups.count, dataset.groups.method) == (20, f"column {title!r}")
    assert any(dataset.groups.examples[0] in note for note in dataset.notes)


def test_id_column_of_a_pixel_table_is_the_default_group(tmp_path):
    header = ["label", "patient_id", *(f"pixel{index}" for index in range(64))]
    write_csv(tmp_path / "a.csv", [header, *([get_label(row), row // 6, *IMAGES[row].ravel()] for row in ROWS)])
    assert_grouped_by_patient(load_dataset(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    "columns",
    [
        {"subject": lambda row: get_label(row).upper() * 3},
        {"patient": str},
        {"video": lambda _: "one"},
        {"person": lambda row: row % 2},
        {"group": lambda row: f"arm{row % 3}"},
    ],
    ids=["label", "unique", "constant", "flag", "attribute"],
)
def test_other_columns_are_not_groups(tmp_path, columns):
    assert load_dataset(write_table(tmp_path / "a.csv", **columns)).groups is None


def test_table_supplies_groups_when_directories_supply_labels(tmp_path):
    names = [f"{get_label(row)}/{row}.png" for row in ROWS]
    for name, image in zip(names, IMAGES, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    write_csv(tmp_path / "metadata.csv", [["file", "subject"], *([names[row], get_patient(row)] for row in ROWS)])
    assert_grouped_by_patient(load_dataset(tmp_path, options=DataOptions(labels_from="folders")))
    assert load_dataset(tmp_path, options=DataOptions(labels_from="tables")).groups is None


def test_nested_columns_resolve_to_the_coarser(tmp_path):
    path = write_table(tmp_path / "a.csv", lesion_id=lambda row: row // 2, patient_id=get_patient)
    assert load_dataset(path).groups.column == "patient_id"


def test_crossed_columns_are_refused_unless_an_option_decides(tmp_path):
    path = write_table(tmp_path / "a.csv", video=lambda row: row % 7, patient=get_patient)
    with pytest.raises(InputError, match=r"'video'.*'patient'"):
        load_dataset(path)
    assert_grouped_by_patient(load_dataset(path, options=DataOptions(group_column="patient")))
    assert load_dataset(path, options=DataOptions(group_column="none")).groups is None


def write_table_without_label_header(path, title):
    write_table(path, **{title: get_patient})
    path.write_text(path.read_text().replace("label", "diagnosis", 1))
    return path


@pytest.mark.parametrize("title", ["lesion_id", "VideoID", "Case No"])
def test_sample_id_column_is_not_a_label_candidate(tmp_path, title):
    dataset = load_dataset(write_table_without_label_header(tmp_path / "a.csv", title))
    assert list(dataset.classes) == ["a", "b"]
    assert_grouped_by_patient(dataset)


def test_person_id_column_remains_a_label_candidate(tmp_path):
    with pytest.raises(InputError, match="'diagnosis', 'person_id'"):
        load_dataset(write_table_without_label_header(tmp_path / "a.csv", "person_id"))


@pytest.mark.parametrize(("last_patient", "expected_count"), [("p0", 4), ("", 4), ("p4", 5)])
def test_variants_do_not_merge_distinct_ids(tmp_path, last_patient, expected_count):
    photos = np.stack(create_photos(24, 64))
    rows = [["file", "label", "patient"]]
    for row, pixels in enumerate([*photos, *photos[:, :, ::-1]]):  # a mirror image belongs to the next patient
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
        rows.append([f"{row}.png", "ab"[row // 12 % 2], f"p{(row + row // 24) % 4}"])
    rows[-1][-1] = last_patient
    write_csv(tmp_path / "a.csv", rows)
    groups = load_dataset(tmp_path / "a.csv").groups
    assert (groups.count, groups.image_count) == (expected_count, 48)


def test_spellings_of_an_id_share_a_hash():
    hashes = hash_group_names(np.array(["007", "7", " 7.0", "Ann Lee", "ann_lee", "70", "", "NaN", "Unknown"]))
    assert hashes[0] == hashes[1] == hashes[2] != hashes[5] and hashes[3] == hashes[4] != NO_GROUP
    assert (hashes[6:] == NO_GROUP).all()


def test_pattern_groups_paths(tmp_path):
    path = write_table(tmp_path / "a.csv")
    assert_grouped_by_patient(load_dataset(path, options=DataOptions(group_pattern=r"(p\d+)_")))
    with pytest.raises(InputError, match=r"does not match 60 of 120 paths, such as p10_60\.png"):
        load_dataset(path, options=DataOptions(group_pattern=r"(p\d)_"))


@pytest.mark.parametrize(
    ("pattern", "column", "message"), [("(", None, "regular"), ("p", None, "capture group"), ("(p)", "x", "not both")]
)
def test_invalid_pattern_is_refused(pattern, column, message):
    with pytest.raises(InputError, match=message):
        DataOptions(group_pattern=pattern, group_column=column)


def test_too_few_groups_names_the_rule_and_the_option(tmp_path):
    with pytest.raises(InputError, match=r"column 'video'.*none"):
        load_dataset(write_table(tmp_path / "a.csv", video=lambda row: f"v{row // 60}"))


@pytest.mark.parametrize("images_per_patient", [1, 4])
def test_new_images_of_a_group_inherit_its_split(tmp_path, images_per_patient):
    first_rows = [row for row in ROWS if row % 6 < images_per_patient]
    first = load_dataset(write_table(tmp_path / "a.csv", first_rows, patient=get_patient))
    path = write_table(tmp_path / "b.csv", ROWS[5::6], SubjectID=lambda row: get_patient(row).upper())
    second = load_dataset(path, split_assignment=first.split_assignment)
    assert get_patients(second.train) == get_patients(first.train)
    assert "Images that are new since the earlier run: 20 of 20." in second.notes
    examples = load_evaluation_set(path, first.preprocessing, first.classes, first.split_assignment)
    assert get_patients(examples.split) == set(range(20)) - get_patients(first.train)


def test_variants_of_training_images_are_not_evaluated():
    photos, labels = np.stack(create_photos(40, 64)), np.arange(40) % 2
    first = load_dataset((photos, labels))
    data = np.concatenate([photos, photos[:, :, ::-1]]), np.tile(labels, 2)
    examples = load_evaluation_set(data, first.preprocessing, first.classes, first.split_assignment)
    assert examples.train_overlap_count == 2 * len(first.train)
    assert (np.bincount(examples.split.group_ids) == 2).all()


def test_reload_uses_stored_groups_and_detects_none(tmp_path):
    path = write_table(tmp_path / "a.csv", patient=get_patient)
    grouped, ungrouped = load_dataset(path), load_dataset(path, options=DataOptions(group_column="none"))
    predating = replace(ungrouped.split_assignment, group_pairs=None)
    for dataset, assignment in [(grouped, grouped.split_assignment), (ungrouped, predating)]:
        reloaded = reload_dataset(path, None, DataOptions(), assignment)
        assert reloaded.fingerprint == dataset.fingerprint
        np.testing.assert_array_equal(reloaded.train.group_ids, dataset.train.group_ids)


def test_group_names_are_recovered_for_a_run_without_them(tmp_path):
    path, options = write_table(tmp_path / "a.csv", site=get_patient), DataOptions(group_column="site")
    dataset = load_dataset(path, options=options)
    predating = replace(dataset.split_assignment, keys={name: dataset.get_split(name).keys for name in SPLITS})
    recovered = add_group_names(predating, path, None, options)
    assert all(set(recovered.keys[name]) == set(dataset.split_assignment.keys[name]) for name in SPLITS)


def test_groups_that_cross_source_splits_are_listed(tmp_path):
    path = write_table(tmp_path / "a.csv", patient=get_patient, split=lambda row: "test" if row > 110 else "train")
    unsplit = load_unsplit_dataset(path)
    (rows,) = unsplit.crossing_groups
    assert {unsplit.dataset.train.sources[row] for row in rows} == {f"p18_{row}.png" for row in range(108, 114)}
