import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from runs.run_factories import create_checkpoint, create_model_config, create_run_config, create_test_run
from support import run_cli, run_cli_json

from ensemble import EnsembleError, InputError
from ensemble.runs.catalog import Score
from ensemble.runs.checkpoint import History
from ensemble.runs.root import open_run
from ensemble.runs.run import Run, recover_run


def create_scored_run(root, steps):
    run = create_test_run(root, sizes=(1,), keep=1)
    for step in steps:
        run.save(create_checkpoint(0, step))
    with run.edit_catalog() as catalog:
        catalog.scores = [Score(step, 1, step / 100, 0) for step in steps]
    return run


@pytest.mark.parametrize("name", ["..", "../out", "/tmp/out", "a/b", "a\\b", "C:x", ".hidden", "", "a\0", "x" * 300])
def test_run_name_cannot_escape_root_directory(tmp_path, name):
    with pytest.raises(InputError, match="is not a valid run name"):
        create_test_run(tmp_path / "runs", name)


def test_generated_name_is_unused_in_checkpoints_and_logs(tmp_path):
    (tmp_path / "logs" / "run-2").mkdir(parents=True)
    assert [create_test_run(tmp_path).name for _ in range(2)] == ["run-1", "run-3"]


def test_concurrently_created_runs_get_distinct_names(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: create_test_run(tmp_path).name, range(8)))) == 8


def test_default_run_is_latest_trained_non_diverged_run(tmp_path):
    first, _, third = (create_test_run(tmp_path) for _ in range(3))
    first.save(create_checkpoint(0, 1))
    third.save(create_checkpoint(0, 1))
    with third.edit_catalog() as catalog:
        catalog.diverged = True
    assert open_run(tmp_path, None).name == "run-1"
    with pytest.raises(InputError, match="several runs"):
        open_run(tmp_path, None, default_to_latest=False)


def test_default_run_for_writing_never_falls_back_to_older_run(tmp_path):
    first, second = create_test_run(tmp_path), create_test_run(tmp_path)
    with second.edit_catalog() as catalog:
        catalog.diverged = True
    with pytest.raises(InputError, match="trained last, run-2, has diverged"):
        open_run(tmp_path, None, for_writing=True)
    assert run_cli("checkpoints", "unfit", checkpoints=tmp_path).exit_code == 2
    first.save(create_checkpoint(0, 1))
    assert open_run(tmp_path, None, for_writing=True).name == "run-1"


@pytest.mark.parametrize("content", [None, "", '{"format_version": 2, "id": "i', "[]", '{"format_version": 2}'])
def test_unreadable_metadata_reports_recovery_options_and_is_not_skipped(tmp_path, content):
    create_scored_run(tmp_path, [1])
    run = create_scored_run(tmp_path, [1, 2])
    run.write_file("splits.safetensors", {})
    metadata_path = run.directory / "run.json"
    metadata_path.unlink() if content is None else metadata_path.write_text(content)
    for name in (None, "run-2"):
        with pytest.raises(EnsembleError, match=r"run\.json is (missing|corrupt).* 2 checkpoints are") as error:
            open_run(tmp_path, name)
        assert str(run.get_path(0, 2)) in str(error.value)
    assert [row["state"] for row in run_cli_json("runs", checkpoints=tmp_path)["runs"]] == ["stopped", "unreadable"]
    Run(tmp_path / "run-1").save(create_checkpoint(0, 2))
    assert open_run(tmp_path, None).name == "run-1"


def test_pruning_deletes_only_what_the_run_wrote(tmp_path):
    run = create_scored_run(tmp_path, [1, 2, 3])
    foreign_files = [
        run.get_path(0, 1).with_name("notes.txt"),
        run.get_path(0, 0),
        run.get_path(0, 1).with_name("step-1.safetensors"),
    ]
    for path in foreign_files:
        path.write_bytes(run.get_path(0, 2).read_bytes())
    assert list(run.prune()) == [(0, 1), (0, 2)]
    assert run.prune() == {}
    assert all(path.exists() for path in foreign_files)


def test_pruning_retains_older_checkpoint_if_newer_file_is_missing(tmp_path):
    run = create_scored_run(tmp_path, [1, 2, 3])
    run.get_path(0, 3).unlink()
    assert list(run.prune()) == [(0, 1)]


def test_pruning_waits_for_a_pin_in_progress(tmp_path):
    run = create_scored_run(tmp_path, [1, 2, 3])
    pruner = threading.Thread(target=Run(run.directory).prune)
    with run.edit_catalog() as catalog:
        pruner.start()
        pruner.join(0.3)
        catalog.pins.append(1)
    pruner.join()
    assert run.list_stored_keys() == {(0, 1), (0, 3)}


def test_missing_catalog_is_rebuilt_from_checkpoints(tmp_path):
    run = create_scored_run(tmp_path, [1, 2])
    run.save(create_checkpoint(0, 3, scheduled=False))
    (run.directory / "catalog.json").write_text("{")
    with pytest.raises(EnsembleError, match="Delete it to have it rebuilt"):
        run.read_catalog()
    (run.directory / "catalog.json").unlink()
    assert (sorted(run.read_catalog().scheduled), run.read_catalog().between) == ([(0, 1), (0, 2)], {(0, 3)})


def test_rebuilt_catalog_preserves_pins(tmp_path):
    run = create_scored_run(tmp_path, [1, 2, 3])
    run.pin(1)
    run.prune()
    (run.directory / "catalog.json").unlink()
    for step in (1, 3):
        run.add_score(Score(step, 1, step / 100, 0))
    assert run.prune() == {} and run.read_catalog().pins == [1]


def test_recovery_marks_step_resaved_with_validation_as_scheduled(tmp_path):
    run = create_test_run(tmp_path, sizes=(1,))
    run.save(create_checkpoint(0, 1, scheduled=False))
    before = (run.directory / "catalog.json").read_bytes()
    run.save(create_checkpoint(0, 1))
    (run.directory / "catalog.json").write_bytes(before)
    recover_run(run)
    assert run.read_catalog().scheduled == {(0, 1)}


def test_step_is_ready_to_score_after_its_last_checkpoint_is_saved(tmp_path):
    run, ready = create_test_run(tmp_path), []
    run.update_metadata(
        replace(run.metadata, settings=create_run_config(create_model_config(2), create_model_config(4)))
    )
    for key in [(1, 1), (0, 1), (1, 3), (1, 2), (0, 2), (1, 4)]:
        run.save(create_checkpoint(*key))
        ready.append(run.list_steps_to_score(key))
        for step in ready[-1]:
            run.add_score(Score(step, 2, 0, 0))
    assert ready == [[], [1], [], [], [2, 3], [4]]


def test_history_is_downsampled_only_above_record_limit():
    history = History()
    for step in range(1, 1501):
        history = History.from_json(history.with_step(step, 0.5).with_record(step).to_json())
        steps = [record[0] for record in history.training]
        assert len(steps) == step if step <= 500 else 250 < len(steps) <= 500
    assert steps[-50:] == list(range(1451, 1501)) and max(np.diff([0, *steps])) < 15


def test_newer_format_version_is_rejected(tmp_path):
    metadata_path = create_test_run(tmp_path).directory / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"format_version": 99, "novelty": 1}))
    with pytest.raises(EnsembleError, match="format version 99"):
        open_run(tmp_path, "run-1")
