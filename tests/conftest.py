import os
import shutil
import signal

import bucket_server
import pytest
from hypothesis import settings
from support import write_digits

import ensemble
from ensemble.engines.tensorflow.backend import set_intra_op_threads

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# One thread, like the processes that tests start, so that results are bit-identical. It is set before collection,
# because a test module's first TensorFlow operation fixes the thread count.
set_intra_op_threads(1)

# A background job starts with SIGINT ignored, and `nohup` with SIGHUP. Child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # Whatever the machine's own settings, no test can reach a real object store.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(bucket_server.build_environment(port=9))


@pytest.fixture(scope="session")
def _s3():
    with bucket_server.Server() as server:
        os.environ.update(bucket_server.build_environment(server.port))
        yield server


@pytest.fixture
def s3(_s3):
    """moto's server on loopback, with a new bucket at `s3.address`."""
    _s3.create_new_bucket()
    return _s3


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def digits_path(tmp_path_factory):
    """300 MNIST digits to train and validate on, and 130 to test on."""
    return str(write_digits(tmp_path_factory.mktemp("data") / "digits.npz", 300, 130))


@pytest.fixture(scope="session")
def train_options(digits_path):
    """The default model, with dropout and augmentation. No save falls on the end of an epoch."""
    return {"data": digits_path, "members": 3, "steps": 60, "save_every": 20, "batch_size": 16, "threads": 1}


@pytest.fixture(scope="session")
def _reference_directory(tmp_path_factory, train_options):
    directory = tmp_path_factory.mktemp("reference")
    ensemble.train(**train_options, checkpoints=directory / "checkpoints", logs=directory / "logs", quiet=True)
    return directory


@pytest.fixture
def reference_run(_reference_directory):
    """The directory of an uninterrupted run with `train_options`. It must not be modified."""
    return _reference_directory / "checkpoints" / "run-1"


@pytest.fixture
def finished_run(_reference_directory, working_directory):
    """A copy of that run, as run-1 of the working directory."""
    shutil.copytree(_reference_directory, working_directory, dirs_exist_ok=True)
    return working_directory / "checkpoints" / "run-1"
