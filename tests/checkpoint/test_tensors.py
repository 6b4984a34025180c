import errno
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from ensemble import DamagedCheckpoint, EnsembleError, InputError
from ensemble.checkpoint.tensors import DTYPE_CODES, copy_tensors, read_tensors, write_tensors

TENSORS = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T, "count": np.array(7), "none": np.zeros((0, 2))}


@pytest.fixture
def path(tmp_path):
    write_tensors(tmp_path / "file", TENSORS, {"note": "é"})
    return tmp_path / "file"


def test_round_trip_returns_writable_arrays(path):
    tensors, metadata = read_tensors(path)
    assert tensors["kernel"].tolist() == [[0, 3], [1, 4], [2, 5]] and tensors["kernel"].flags.writeable
    assert (tensors["count"].shape, tensors["none"].shape, metadata["note"]) == ((), (0, 2), "é")


def test_safetensors_library_reads_all_written_dtypes(tmp_path):
    tensors = {name: np.arange(-3, 5).astype(getattr(ml_dtypes, name, name)) for name in DTYPE_CODES}
    write_tensors(tmp_path / "file", tensors | {"swapped": np.arange(3, dtype=">i4")})
    loaded, _ = read_tensors(tmp_path / "file")
    with safe_open(tmp_path / "file", "numpy") as file:
        assert file.get_tensor("swapped").tolist() == loaded["swapped"].tolist() == [0, 1, 2]
        for name, tensor in tensors.items():
            assert (loaded[name].dtype, loaded[name].tobytes()) == (tensor.dtype, tensor.tobytes())
            assert file.get_slice(name).get_dtype() == DTYPE_CODES[name]
            assert (
                name.startswith(("float8_", "float6_", "float4_"))
                or file.get_tensor(name).tobytes() == tensor.tobytes()
            )


def test_sub_byte_dtypes_are_packed_into_whole_bytes(path):
    write_tensors(path, {"x": np.array([0.5, -6], ml_dtypes.float4_e2m1fn)})
    assert path.read_bytes()[-2:] in (b" \xf1", b"}\xf1")
    with pytest.raises(InputError, match="'x' cannot be saved: 3 elements of float4_e2m1fn"):
        copy_tensors({"x": np.zeros(3, ml_dtypes.float4_e2m1fn)}, {})


def test_every_bit_flip_is_detected(path):
    valid_content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, bit in np.ndindex(len(valid_content), 8):
            os.pwrite(file.fileno(), bytes([valid_content[offset] ^ 1 << bit]), offset)
            with pytest.raises(DamagedCheckpoint, match="file is corrupt"):
                read_tensors(path)
            os.pwrite(file.fileno(), valid_content, 0)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_sha256_checksum_of_stored_run_is_verified(path, version):
    shutil.copy(min((Path(__file__).parents[1] / f"stored_runs/version-{version}").rglob("step-*")), path)
    assert read_tensors(path)[1]["format_version"] == str(version)
    content = path.read_bytes()
    altered_version = content.replace(b'"format_version":"%d"' % version, b'"format_version":"0"')
    for corrupt_content in (content[:-1] + bytes([content[-1] ^ 1]), altered_version):
        path.write_bytes(corrupt_content)
        with pytest.raises(DamagedCheckpoint, match="checksum"):
            read_tensors(path)


def test_truncation_and_trailing_byte_are_detected(path):
    valid_content = path.read_bytes()
    for content in [*(valid_content[:length] for length in range(len(valid_content))), valid_content + b"\0"]:
        path.write_bytes(content)
        with pytest.raises(DamagedCheckpoint, match="file is corrupt"):
            read_tensors(path)


@pytest.mark.parametrize("offset", [1000, 3 << 20, -1])
def test_threaded_checksum_covers_whole_file(path, offset):
    large_tensors = {"b": np.arange(700_000), "a": np.ones(300_001, np.uint8)}
    write_tensors(path, large_tensors)
    assert np.array_equal(read_tensors(path)[0]["b"], large_tensors["b"])
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match="checksum"):
        read_tensors(path)


def test_swapped_chunks_are_detected(path):
    write_tensors(path, {"x": np.repeat(np.uint8([1, 2]), 1 << 20)})
    content = path.read_bytes()
    path.write_bytes(content[: -2 << 20] + content[-1 << 20 :] + content[-2 << 20 : -1 << 20])
    with pytest.raises(DamagedCheckpoint, match="checksum"):
        read_tensors(path)


@pytest.mark.parametrize("preadv", ["available", "missing", "short read"])
def test_tensors_across_chunks_are_restored(path, monkeypatch, preadv):
    random = np.random.default_rng(0)
    sizes = [*random.integers(0, 9, 1500), 5 << 20, 700_001, 0, 900_000]
    expected = {f"{index:04}": random.integers(0, 256, size, np.uint8) for index, size in enumerate(sizes)}
    write_tensors(path, expected)
    if preadv == "missing":
        monkeypatch.delattr(os, "preadv")
    elif preadv == "short read":
        monkeypatch.setattr(os, "preadv", lambda *_: 1)
    tensors, _ = read_tensors(path)
    assert all(np.array_equal(tensors[name], expected[name]) and tensors[name].flags.writeable for name in expected)


def test_retained_array_keeps_little_memory_alive(path):
    write_tensors(path, {str(index): np.zeros(1 << 20, np.uint8) for index in range(40)} | {"step": np.array(1)})
    tensors, _ = read_tensors(path)
    assert tensors["step"].base is None and tensors["0"].base.nbytes <= 32 << 20


def test_threaded_copy_is_independent_of_its_source():
    shapes = {"scalar": (), "row": (1, 100_001), "odd": (100_003,), "matrix": (3001, 1000), "large": (5_000_001,)}
    arrays = {name: np.random.default_rng(0).random(shape).T for name, shape in shapes.items()}
    copies = {}
    for _ in range(2):  # with new buffers, then with reused ones
        expected, copies = {name: array.copy() for name, array in arrays.items()}, copy_tensors(arrays, copies)
        for array in arrays.values():
            array += 1
        assert all(np.array_equal(copies[name], expected[name]) for name in shapes)


def test_read_error_in_a_thread_is_not_reported_as_corruption(path, monkeypatch):
    def fail_in_last_chunk(descriptor, buffers, offset, preadv=os.preadv):
        if offset > 7 << 20:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset)

    write_tensors(path, {"x": np.zeros(8 << 20, np.uint8)})
    monkeypatch.setattr(os, "preadv", fail_in_last_chunk)
    with pytest.raises(EnsembleError, match=r"Cannot read .* Input/output error") as error_info:
        read_tensors(path)
    assert not isinstance(error_info.value, DamagedCheckpoint)


def test_newer_format_is_rejected_but_not_reported_as_corrupt(path):
    save_file({"count": np.array([7])}, path, {"format_version": "99", "checksum": "another algorithm"})
    with pytest.raises(EnsembleError, match="format version 99") as error_info:
        read_tensors(path)
    assert not isinstance(error_info.value, DamagedCheckpoint)
