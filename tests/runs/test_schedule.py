from dataclasses import replace

import pytest
from runs.run_factories import create_model_config, create_run_config

from ensemble.models.specs import Augmentation
from ensemble.runs.config import ScheduleChange, get_ensemble_keys, get_next_save_step
from ensemble.training.lr_schedule import compute_augmentation_limits, compute_learning_rates


def list_learning_rates(config, end):
    return compute_learning_rates(config, 0, range(end))


def test_learning_rate_warms_up_to_peak_and_decays_to_zero():
    learning_rates = list_learning_rates(create_run_config(create_model_config(1000)), 1000)
    assert max(learning_rates) == pytest.approx(1, abs=0.01) and learning_rates.index(max(learning_rates)) == 100
    assert 0 < learning_rates[0] < 0.01 and 0 < learning_rates[-1] < 0.01


def test_constant_learning_rate_changes_at_step_of_schedule_change():
    config = create_run_config(create_model_config(4, [ScheduleChange(2, 6, 0.5)], anneals=False))
    assert list_learning_rates(config, 6) == [1, 1, 0.5, 0.5, 0.5, 0.5]


def test_new_peak_learning_rate_scales_rest_of_cycle():
    before, after = (
        list_learning_rates(create_run_config(create_model_config(1000)), 1000),
        list_learning_rates(create_run_config(create_model_config(1000, [ScheduleChange(600, 1000, 0.5)])), 1000),
    )
    assert after[:600] == before[:600]
    assert after[600:] == pytest.approx([learning_rate / 2 for learning_rate in before[600:]])


def test_extension_is_new_cycle_with_peak_proportional_to_its_length():
    learning_rates = list_learning_rates(
        create_run_config(create_model_config(1000, [ScheduleChange(1000, 4000, 1.0)])), 4000
    )
    assert learning_rates[:1000] == list_learning_rates(create_run_config(create_model_config(1000)), 1000)
    assert max(learning_rates[1000:]) == pytest.approx(0.75, abs=0.01) and learning_rates[-1] < 0.001


def test_snapshots_are_at_cycle_ends_including_extensions():
    config = create_run_config(create_model_config(900, [ScheduleChange(900, 1500, 1.0)]), cycles=3)
    assert get_ensemble_keys(config, 900, 1) == [(0, 300), (0, 600), (0, 900)]
    assert [step for _, step in get_ensemble_keys(config, 1500, 1)] == [300, 600, 900, 1200, 1500]
    assert [get_next_save_step(config, 0, step) for step in (0, 300, 500, 900)] == [300, 500, 600, 1000]
    assert all(list_learning_rates(config, 1500)[end - 1] < 0.01 for end in (300, 600, 900, 1200, 1500))


def test_finished_member_contributes_its_last_step_after_extension():
    extension = ScheduleChange(2000, 3000, 1.0)
    config = create_run_config(create_model_config(700, [extension]), create_model_config(2000, [extension]))
    assert get_ensemble_keys(config, 500, 2) == [(0, 500), (1, 500)]
    assert get_ensemble_keys(config, 2000, 2) == [(0, 700), (1, 2000)]
    assert get_ensemble_keys(config, 2500, 2) == [(0, 2500), (1, 2500)]
    assert min(list_learning_rates(config, 3000)) > 0


@pytest.mark.parametrize(
    ("settling", "anneals", "flip_only_steps"), [(0.2, True, [8, 9, 26, 27, 28, 29]), (0.0, True, []), (0.2, False, [])]
)
def test_cycles_end_with_flip_only_augmentation(settling, anneals, flip_only_steps):
    extended = create_model_config(10, [ScheduleChange(10, 30, 1.0)], anneals)
    limits = Augmentation(0.1, 10, 0.1, flip=True)
    config = create_run_config(
        replace(extended, recipe=replace(extended.recipe, augmentation=limits, settling=settling))
    )
    expected = [Augmentation(flip=True) if step in flip_only_steps else limits for step in range(30)]
    assert compute_augmentation_limits(config, 0, range(30)) == expected
