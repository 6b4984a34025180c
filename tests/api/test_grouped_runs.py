import numpy as np

import ensemble
from ensemble.runs.artifacts import reload_dataset
from ensemble.runs.root import open_run
from tests.data.test_groups import ROWS, get_patient, get_patients, write_table

OPTIONS = {"model": "softmax", "members": 1, "steps": 2, "quiet": True}


def test_training_groups_are_never_scored_through_a_chain_of_runs(working_directory):
    first_path = write_table(working_directory / "a.csv", [row for row in ROWS if row % 6 < 4], site=get_patient)
    first = ensemble.train(first_path, group_column="site", **OPTIONS)
    second_path = write_table(working_directory / "b.csv", [row for row in ROWS if row % 6 == 4], patient=get_patient)
    second = ensemble.train(second_path, init_from=first.run, **OPTIONS)
    run = open_run(working_directory / "checkpoints", first.run)
    dataset, _ = reload_dataset(run)
    evaluation = second.evaluate(
        write_table(working_directory / "c.csv", ROWS[5::6], subject=get_patient), report=False
    )
    scored = {int(source[1:].partition("_")[0]) for source in evaluation.sources}
    assert scored == set(range(20)) - get_patients(dataset.train)

    first_path.write_text(first_path.read_text() + "\n")  # changes the signature, so the manifest is not used
    reloaded, _ = reload_dataset(run)
    np.testing.assert_array_equal(reloaded.train.group_ids, dataset.train.group_ids)
    assert reloaded.groups == dataset.groups and reloaded.groups.count == 20
