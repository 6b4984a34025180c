import numpy as np
import pytest

from ensemble.data import load_dataset


@pytest.fixture(autouse=True)
def isolate_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))


@pytest.fixture(scope="session")
def mnist():
    return load_dataset("mnist")


@pytest.fixture
def digits(mnist):
    """Sixty real digits, 28 × 28, and their labels."""
    rows = np.sort(np.concatenate([np.flatnonzero(mnist.test.labels == digit)[:6] for digit in range(10)]))
    return mnist.test.images[rows][..., 0], mnist.test.labels[rows]


@pytest.fixture
def clean(digits):
    """The fingerprint that `digits` must have in every source format."""
    return load_dataset(digits).fingerprint
