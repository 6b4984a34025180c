import csv
from pathlib import Path

from data.source_files import create_noise_images, write_csv
from PIL import Image

import ensemble


def test_audit_reports_only_the_patient_that_spans_two_splits(working_directory):
    rows = [["file", "label", "patient", "split"]]
    for row, pixels in enumerate(create_noise_images(60)):  # patient 15 has the rows 45 to 47
        Image.fromarray(pixels).save(f"{row}.png")
        rows.append([f"{row}.png", "ab"[row % 2], f"p{row // 3}", "train" if row < 47 else "test"])
    write_csv(working_directory / "a.csv", rows)
    audit = ensemble.audit("a.csv", model="softmax")
    expected = ["45.png", "46.png", "47.png"]
    assert list(map(sorted, audit.group_leaks)) == [expected] and not audit.leaks
    with Path(audit.report).with_suffix(".csv").open(newline="") as file:
        assert sorted(row["source"] for row in csv.DictReader(file) if row["finding"] == "group leak") == expected
