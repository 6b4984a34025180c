"""CheckpointManager loses no checkpoint silently and modifies no file of another program."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from safetensors.numpy import save
from support import ENVIRONMENT

from ensemble import CheckpointManager, InputError
from ensemble.checkpoint.object_store import Bucket

FOREIGN_CHECKPOINT = save({"weights": np.ones(3)})


def run_script(source, location):
    header = "import atexit, gc, multiprocessing, os, resource, sys, numpy, ensemble\nlocation = sys.argv[1]\n"
    command = [sys.executable, "-c", header + textwrap.dedent(source), str(location)]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=100)


def save_steps(location, steps, **options):
    with CheckpointManager(location, **options) as manager:
        for step in steps:
            manager.save(step, {"weights": step})
    return manager.steps()


@pytest.mark.parametrize(
    ("last_statement", "expected_code"),
    [
        ("pass", 1),
        ("manager._pending_writes[0].exception(); manager._writer.shutdown(); del manager; gc.collect()", 1),
        ("with contextlib.suppress(ensemble.EnsembleError): manager.wait()", 0),
    ],
)
def test_unraised_save_error_sets_exit_code(tmp_path, last_statement, expected_code):
    source = f"""
        import contextlib
        log_file = open(location + "/log.txt", "w")
        atexit.register(log_file.write, "handler ran")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        manager = ensemble.CheckpointManager(location)
        manager.save(1, dict(weights=numpy.zeros(100_000)))
        {last_statement}
    """
    result = run_script(source, tmp_path)
    assert result.returncode == result.stderr.count("Step 1 was not saved") == expected_code
    assert (tmp_path / "log.txt").read_text() == "handler ran"


def test_save_in_forked_child_raises_or_writes(tmp_path):
    source = """
        def save_in_child(step):
            if not os.fork():
                try:
                    manager.save(step, {})
                except ensemble.EnsembleError as error:
                    print("in use" in str(error), flush=True)
                os._exit(0)
            os.wait()

        manager = ensemble.CheckpointManager(location)
        manager.save(1, {})
        save_in_child(2)
        manager.save(3, {})
        manager.close()
        save_in_child(4)
        print(manager.steps())
    """
    assert run_script(source, tmp_path).stdout == "True\n[1, 3, 4]\n"


def test_exit_of_forked_child_preserves_parent_lease_and_working_copy(s3):
    source = """
        from ensemble.checkpoint.manager_store import find_manager_store

        def train():
            with ensemble.CheckpointManager(location) as manager:
                manager.save(1, {})
                manager.wait()
                if not os.fork():
                    return
                print(os.wait()[1], find_manager_store(location).storage.has_writer())
                manager.save(2, {})

        train()
        gc.collect()
    """
    result = run_script(source, s3.address)
    assert (result.returncode, result.stdout) == (0, "0 True\n")
    assert CheckpointManager(s3.address).steps() == [1, 2]


def test_garbage_collected_manager_finishes_upload(s3):
    source = """
        manager = ensemble.CheckpointManager(location)
        manager.save(1, {})
        future = manager._pending_writes[0]
        del manager
        future.result()
    """
    assert run_script(source, s3.address).returncode == 0
    assert CheckpointManager(s3.address).steps() == [1]


def test_misspelled_best_metric_retains_best_step(tmp_path):
    with (
        pytest.warns(match="best='val_loss'.*val/loss"),
        CheckpointManager(tmp_path, keep=1, best="val_loss") as manager,
    ):
        for step, loss in enumerate([3, 1, 2, 4]):
            manager.save(step, {}, {"val/loss": loss})
    assert manager.steps() == [1, 3]
    assert CheckpointManager(tmp_path, best="val/loss").restore("best").step == 1


def test_intermittent_best_metric_retains_no_extra_step(tmp_path):
    with CheckpointManager(tmp_path, keep=1, best="val_loss") as manager:
        for step in range(6):
            manager.save(step, {}, {"loss": step} | ({"val_loss": 1} if step == 3 else {}))
    assert manager.steps() == [3, 5]


@pytest.mark.parametrize("second_metrics", [None, {"accuracy": 0.5}])
def test_second_save_retains_omitted_metrics(tmp_path, second_metrics):
    with CheckpointManager(tmp_path, keep=1, best="loss") as manager:
        manager.save(1, {}, {"loss": 1})
        manager.save(1, {}, second_metrics)
        manager.save(2, {}, {"loss": 2})
        assert manager.restore("best").metrics == {"loss": 1} | (second_metrics or {})


@pytest.mark.parametrize("content", [FOREIGN_CHECKPOINT, b"another format", b""], ids=["safetensors", "text", "empty"])
def test_foreign_file_is_not_overwritten(tmp_path, content):
    (path := tmp_path / "step-0000002.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=path.name):
        save_steps(tmp_path, [1, 2], keep=1)
    assert save_steps(tmp_path, [3]) == [3] and path.read_bytes() == content


@pytest.mark.parametrize("next_step", [1, 3])
def test_foreign_file_that_replaced_a_checkpoint_is_not_moved_or_pruned(tmp_path, next_step):
    save_steps(tmp_path, [2], keep=1)
    (path := tmp_path / "step-0000002.safetensors").write_bytes(FOREIGN_CHECKPOINT)
    assert save_steps(tmp_path, [next_step]) == [next_step] and path.read_bytes() == FOREIGN_CHECKPOINT


def test_foreign_object_in_bucket_is_preserved(s3):
    save_steps(s3.address, [1])
    (foreign := Bucket.from_location(s3.address) / "step-0000002.safetensors").write(FOREIGN_CHECKPOINT)
    with pytest.raises(InputError, match="step-0000002"):
        save_steps(s3.address, [2])
    assert foreign.read() == FOREIGN_CHECKPOINT
