import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from data.source_files import create_noise_images, get_split_sizes, write_idx
from support import ROOT

from ensemble.data import is_named_dataset, load_dataset, load_evaluation_set
from ensemble.data.preprocessing import handwriting
from ensemble.errors import InputError


def patch_keras(monkeypatch, load_data):
    source = SimpleNamespace(load_data=load_data)
    datasets = SimpleNamespace(cifar10=source, fashion_mnist=source)
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(datasets=datasets))


def fail_download():
    raise Exception("URL fetch failure")


def test_mnist_has_standard_splits(mnist):
    assert get_split_sizes(mnist) == (55_000, 5_000, 10_000)
    assert (mnist.kind, mnist.classes, mnist.notes) == ("handwriting", tuple("0123456789"), ())
    assert mnist.test.labels[:4].tolist() == [7, 2, 1, 0]
    assert mnist.test.sources[17] == "t10k-images-idx3-ubyte.gz[17]"


def test_every_slice_of_validation_split_has_every_class(mnist):
    for labels in np.split(mnist.validation.labels, 10):
        assert np.bincount(labels, minlength=10).min() > 25


def test_importing_loads_no_heavy_library():
    code = "import sys, ensemble.data; print({'keras', 'tensorflow', 'scipy'} & set(sys.modules))"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).strip() == "set()"


def test_only_a_string_is_a_dataset_name():
    assert [is_named_dataset(data) for data in ("cifar10", Path("cifar10"), "./mnist")] == [True, False, False]
    with pytest.raises(InputError, match=r"minst does not exist.*fashion-mnist"):
        load_dataset("minst")


def test_cifar_is_downloaded_once_without_writing_to_stdout(monkeypatch, capsys):
    def download():
        print("Downloading")
        labels = np.arange(40)[:, None] % 10
        train_images, test_images = create_noise_images(40, (32, 32, 3)), create_noise_images(10, (32, 32, 3), seed=1)
        return (train_images, labels), (test_images, labels[:10])

    patch_keras(monkeypatch, download)
    first = load_dataset("cifar10")
    patch_keras(monkeypatch, fail_download)
    assert load_dataset("cifar10").fingerprint == first.fingerprint
    assert (first.kind, first.classes[3], first.preprocessing.shape) == ("photos", "cat", (32, 32, 3))
    assert capsys.readouterr().out == ""


def test_download_ignores_user_keras_config(tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "jax", "image_data_format": "channels_first"}')
    code = """
import numpy as np, sys
from ensemble.data.readers import named_datasets
def load_data():
    import keras
    assert (keras.backend.backend(), keras.config.image_data_format()) == ("tensorflow", "channels_first")
    return [(np.zeros((2, 3, 32, 32), np.uint8), np.zeros(2))] * 2
named_datasets.getattr = lambda *_: sys.modules[__name__]  # replaces the Keras module, which would use the network
print(named_datasets._download_dataset("cifar10")[0][0].shape)
"""
    environment = os.environ | {"KERAS_HOME": str(tmp_path), "KERAS_BACKEND": ""}
    shape = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT, env=environment)
    assert shape.strip() == "(2, 32, 32, 3)"


def test_failed_download_suggests_local_copy(monkeypatch):
    patch_keras(monkeypatch, fail_download)
    with pytest.raises(InputError, match=r"fashion-mnist could not be downloaded.*local copy"):
        load_dataset("fashion-mnist")


def test_fashion_mnist_is_read_from_keras_cache_and_matches_numeric_labels(monkeypatch, tmp_path):
    patch_keras(monkeypatch, fail_download)
    directory = tmp_path / "keras/datasets/fashion-mnist"
    write_idx(directory, create_noise_images(40, (28, 28)), np.arange(40) % 10)
    write_idx(directory, create_noise_images(10, (28, 28), seed=1), np.arange(10), "t10k-{}-idx{}-ubyte.gz")
    named, files = load_dataset("fashion-mnist"), load_dataset(directory)
    assert (named.kind, named.classes[9], files.kind) == ("fashion", "Ankle boot", "unknown")
    for source, run in ((directory, named), ("fashion-mnist", files)):
        labels = load_evaluation_set(source, run.preprocessing, run.classes, None).split.labels
        assert labels.tolist() == list(range(10))
    monkeypatch.setattr(handwriting, "FASHION_MNIST_KEYS", files.test.keys[:1])
    assert load_dataset(directory).kind == "fashion"
