"""The retention rules that a run adds to the store's. Each is a pure function of the config and the catalog."""

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.runs.catalog import RunCatalog
from ensemble.runs.config import RunConfig, get_ensemble_keys, get_snapshot_steps


def select_snapshots(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    return [(member, step) for member in range(config.members) for step in get_snapshot_steps(config, member)]


def select_latest(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    """Select each member's resume point, and the latest scheduled step that all members have."""
    keys = list(enumerate(catalog.get_latest_steps(config.members)))
    for members in _get_active_sizes(config, catalog):
        for step in catalog.list_complete_steps(config, members, scheduled_only=True)[-1:]:
            keys += get_ensemble_keys(config, step, members)
    return keys


def select_best(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    steps = {members: catalog.find_best_step(config, members) for members in _get_active_sizes(config, catalog)}
    return [key for members, step in steps.items() if step for key in get_ensemble_keys(config, step, members)]


def select_pinned(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    return [key for step in catalog.pins for key in get_ensemble_keys(config, step, config.members)]


def select_unscored(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    steps = find_unscored_steps(config, catalog)
    return [key for step in steps for key in get_ensemble_keys(config, step, config.members)]


def select_fitted(config: RunConfig, catalog: RunCatalog) -> list[CheckpointKey]:
    return [key for selection in catalog.fitted for key in selection.parts]


RETENTION_RULES = {
    "snapshot": select_snapshots,
    "newest": select_latest,
    "best": select_best,
    "pinned": select_pinned,
    "unscored": select_unscored,
    "fitted": select_fitted,
}


def find_unscored_steps(config: RunConfig, catalog: RunCatalog) -> list[int]:
    """Return the unscored steps that every member has either saved or not yet passed."""
    latest_steps = catalog.get_latest_steps(config.members)
    return [
        step
        for step in sorted({step for _, step in catalog.scheduled})
        if not catalog.get_score(step, config.members)
        and all(
            (member, member_step) in catalog.scheduled or latest_steps[member] <= member_step
            for member, member_step in get_ensemble_keys(config, step, config.members)
        )
    ]


def _get_active_sizes(config: RunConfig, catalog: RunCatalog) -> set[int]:
    """While added members catch up, the previous ensemble is retained too."""
    return {catalog.count_ready_members(config), config.members}
