import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_class_directories, write_csv, write_idx

from ensemble.data import PreprocessingConfig, load_dataset, stream_images
from ensemble.data.readers import archives
from ensemble.errors import InputError


def create_archive(directory, form="zip"):
    path = shutil.make_archive(str(directory), form, directory.parent, directory.name)
    shutil.rmtree(directory)
    return directory.parent / path


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_and_directory_give_the_same_fingerprint(form, digits, clean, tmp_path):
    path = create_archive(write_class_directories(tmp_path / "set", *digits), form)
    assert load_dataset(path).fingerprint == load_dataset(path / "set").fingerprint == clean
    assert {entry.name for entry in tmp_path.iterdir()} == {path.name, "cache"}


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("content", ["idx", "npz", "npy", "csv"])
def test_every_format_is_read_from_an_archive(form, content, digits, clean, tmp_path):
    (x, y), directory = digits, tmp_path / "set"
    (directory / "raw").mkdir(parents=True)
    {
        "idx": lambda: write_idx(directory / "raw", x, y),
        "npz": lambda: np.savez(directory / "a.npz", x=x, y=y),
        "npy": lambda: (np.save(directory / "X.npy", x), np.save(directory / "Y.npy", y)),
        "csv": lambda: write_csv(directory / "a.csv", np.column_stack([y, x.reshape(60, -1)])),
    }[content]()
    assert load_dataset(create_archive(directory, form)).fingerprint == clean


def test_competition_download_with_nested_archives_is_read(tmp_path):
    images, root = create_noise_images(40), tmp_path / "contest"
    create_archive(write_class_directories(root, images[:30], ["train"] * 30) / "train")
    create_archive(write_class_directories(root, images[30:], ["test"] * 10) / "test")
    write_csv(root / "train.csv", [["id", "label"], *([i, i % 2] for i in range(30))])
    dataset = load_dataset(create_archive(root))
    assert dataset.fingerprint == load_dataset((images[:30], np.arange(30) % 2)).fingerprint
    [batch] = stream_images(dataset.unlabeled_paths, PreprocessingConfig(8, 8, 1))
    assert np.array_equal(batch.images[..., 0], images[30:])


def test_archive_next_to_its_extracted_images_is_not_a_class(digits, clean, tmp_path):
    directory = write_class_directories(tmp_path / "set", *digits)
    shutil.move(shutil.make_archive(str(tmp_path / "download"), "zip", directory), directory)
    assert load_dataset(directory).fingerprint == clean


def test_modified_archive_invalidates_the_cache(tmp_path):
    first = load_dataset(
        create_archive(write_class_directories(tmp_path / "set", create_noise_images(10), [0, 1] * 5, ".bmp"), "tar")
    )
    second = load_dataset(
        create_archive(
            write_class_directories(tmp_path / "set", create_noise_images(10, seed=1), [0, 1] * 5, ".bmp"), "tar"
        )
    )
    assert first.fingerprint != second.fingerprint


def test_windows_and_macos_member_names_are_decoded(tmp_path):
    directory = write_class_directories(tmp_path / "set", create_noise_images(10), [0] * 10)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index, path in enumerate(directory.glob("*/*")):
            archive.writestr(f"set\\{['cafXX', 'tea'][index % 2]}\\{index}.png", path.read_bytes())
        archive.writestr("__MACOSX/set/tea/._1.png", b"")
    unflagged = (tmp_path / "a.zip").read_bytes().replace(b"cafXX", "café".encode())
    (tmp_path / "a.zip").write_bytes(unflagged)
    assert load_dataset(tmp_path / "a.zip").classes == ("café", "tea")


def test_member_paths_cannot_escape_the_archive(tmp_path):
    directory = write_class_directories(tmp_path / "deep/set", create_noise_images(40), [0, 1] * 20)
    with tarfile.open(tmp_path / "deep/a.tar.gz", "w:gz") as archive:
        archive.add(directory, "set")
        for name in ("../escaped.txt", str(tmp_path / "escaped.txt")):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("set/0/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(directory / "1/1.png")
        archive.addfile(link)
    dataset = load_dataset(tmp_path / "deep/a.tar.gz")
    assert sum(get_split_sizes(dataset)) == 40 and dataset.skipped[0].source.endswith("link.png")
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_archive_over_extraction_limit_is_rejected(form, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MIN_EXTRACTION_LIMIT_BYTES", 1 << 22)
    directory = write_class_directories(tmp_path / "set", create_noise_images(10), [0, 1] * 5)
    (directory / "0/zeros.png").write_bytes(bytes(1 << 23))
    with pytest.raises(InputError, match="exceeds the extraction limit"):
        load_dataset(create_archive(directory, form))


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("length", [0, 100, 4096])
def test_truncated_archive_is_rejected(form, length, digits, tmp_path):
    path = create_archive(write_class_directories(tmp_path / "set", *digits), form)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        load_dataset(path)


def test_tar_truncated_between_members_is_rejected(digits, tmp_path):
    path = create_archive(write_class_directories(tmp_path / "set", *digits), "tar")
    with tarfile.open(path) as archive:
        end = archive.getmembers()[-2].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(InputError, match="truncated"):
        load_dataset(path)
