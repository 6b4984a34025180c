import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_class_directories
from PIL import Image

from ensemble.data import DataOptions, PreprocessingConfig, load_dataset, stream_images
from ensemble.errors import InputError

NAMES = ["tulip", "rose", "daisy"]  # not in alphabetical order
IMAGES, CODES = create_noise_images(30), np.arange(30) % 3


def write_parquet(path, images, classes=("label",), image_column="image", **columns):
    def encode_cell(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None} if classes else buffer.getvalue()

    features = {name: {"_type": "ClassLabel", "names": NAMES} for name in classes}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({image_column: [*map(encode_cell, images)], **columns}, metadata=metadata), path, row_group_size=7
    )
    return path


@pytest.fixture
def expected():
    return load_dataset((IMAGES, np.array(NAMES)[CODES])).fingerprint


def test_shards_are_concatenated_and_codes_map_to_class_names(expected, tmp_path):
    for code in range(3):  # each shard holds one class
        rows = code == CODES
        write_parquet(
            tmp_path / f"set/data/train-0000{code}-of-00003.parquet", IMAGES[rows], label=CODES[rows], site=CODES[rows]
        )
    write_class_directories(tmp_path / "set", create_noise_images(2), ["assets", "figures"])
    assert load_dataset(tmp_path / "set").fingerprint == expected


def test_missing_shards_are_reported(expected, tmp_path):
    path = write_parquet(tmp_path / "set/data/train-00001-of-00003-0123456789abcdef.parquet", IMAGES, label=CODES)
    with pytest.raises(InputError, match="lacks 2 of 3 shards: 'train-00000-of-00003', 'train-00002-of-00003'"):
        load_dataset(tmp_path / "set")
    assert load_dataset(path).fingerprint == expected
    path.rename(path.with_name("train-00001-of-00001.parquet"))
    assert load_dataset(tmp_path / "set").fingerprint == expected


def test_binary_images_and_string_labels_need_no_metadata(expected, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", IMAGES, (), "photo", species=np.array(NAMES)[CODES])
    assert load_dataset(path).fingerprint == expected


def test_test_split_with_hidden_labels_is_listed_in_unlabeled_paths(tmp_path):
    write_parquet(tmp_path / "set/default/train/0000.parquet", IMAGES, label=CODES)
    write_parquet(
        tmp_path / "set/default/validation/0000.parquet", create_noise_images(4, seed=1), label=[0, 1, None, -1]
    )
    test = write_parquet(tmp_path / "set/default/test/0000.parquet", create_noise_images(5, seed=2), label=[-1] * 5)
    dataset = load_dataset(tmp_path / "set")
    assert (get_split_sizes(dataset), dataset.unlabeled_paths, len(dataset.skipped)) == ((27, 2, 3), (str(test),), 2)
    for source in (test, tmp_path / "set"):
        [batch] = stream_images([source], PreprocessingConfig(8, 8, 1))
        assert np.array_equal(batch.images[..., 0], create_noise_images(5, seed=2))


def test_multiple_label_columns_or_datasets_require_a_selection(expected, tmp_path):
    for name in ("full", "cropped"):
        path = write_parquet(
            tmp_path / f"set/{name}/train.parquet", IMAGES, ("fine", "coarse"), fine=CODES, coarse=CODES // 2
        )
    with pytest.raises(InputError, match="'fine', 'coarse' with `label_column`"):
        load_dataset(path)
    with pytest.raises(InputError, match="more than one dataset"):
        load_dataset(tmp_path / "set")
    assert load_dataset(path, options=DataOptions(label_column="fine")).fingerprint == expected


def test_multiple_labels_per_row_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"row 1: .* several labels, 'tulip', 'rose'"):
        load_dataset(write_parquet(tmp_path / "a.parquet", IMAGES[:2], label=[[0], [0, 1]]))


def test_file_table_may_be_parquet(expected, tmp_path):
    write_class_directories(tmp_path / "set", IMAGES, ["images"] * 30)
    columns = {"file_name": [f"images/{index}.png" for index in range(30)], "label": np.array(NAMES)[CODES]}
    pq.write_table(pa.table(columns), tmp_path / "set/metadata.parquet")
    assert load_dataset(tmp_path / "set").fingerprint == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PAR1", "truncated"), (b"", "truncated"), (b"version https://git-lfs.github.com", "LFS pointer")],
)
def test_invalid_parquet_file_is_reported(content, cause, tmp_path):
    (tmp_path / "a.parquet").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.parquet.*{cause}"):
        load_dataset(tmp_path)
