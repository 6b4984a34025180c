"""Convert options to a `RunConfig`, and check and apply the options of a resumed run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ensemble.data import Dataset
from ensemble.errors import InputError
from ensemble.models import builtins
from ensemble.models.backbones import defaults
from ensemble.models.specs import Architecture, Augmentation, Hyperparameters, PretrainedArchitecture, UserArchitecture
from ensemble.option_fields import iter_declared_options
from ensemble.option_formatting import format_option
from ensemble.options import TrainOptions
from ensemble.runs.config import ModelConfig, RunConfig, RunMetadata, ScheduleChange

DEFAULT_MEMBERS = 5
# The thread count changes rounding and the feature cache key, so it must not depend on the member count.
DEFAULT_THREADS = 1
_DEFAULT_BATCH_SIZE, _MAX_PIXELS_PER_STEP = 64, 1 << 26
_SAVE_INTERVALS = (1, 2, 5, 10, 25, 50, 100, 200)  # each divides the milestones

# For each config class, option name -> the field that stores its value. `_get_field_values` reads this table in one
# direction, and `get_run_options` and `get_model_options` in the other; they add the options that need conversion.
OPTION_FIELDS: dict[type, dict[str, str]] = {
    RunConfig: {name: name for name in ("seed", "class_weights", "folds", "metric", "bagging", "cycles")}
    | {name: name for name in ("save_every", "keep", "milestones", "threads", "precision")},
    Hyperparameters: {name: name for name in ("steps", "batch_size", "learning_rate", "optimizer")},
    Augmentation: {"shift": "shift", "rotate": "rotate", "zoom": "zoom", "flip": "flip"},
}
UNSTORED_OPTIONS = {
    *("epochs", "time_limit", "augment"),  # resolved to `steps`, `members` and the augmentation limits
    *("run", "resume", "resume_or_start", "restore_step", "as_"),  # select the run
    *("checkpoints", "logs", "weights", "workers", "cluster", "quiet"),  # do not affect the result
}
FIXED_OPTIONS = tuple(field.name for field, declaration in iter_declared_options(TrainOptions) if declaration.fixed)


def _get_field_values(options: TrainOptions, config_class: type) -> dict[str, Any]:
    explicit = options.get_non_default()
    return {field: explicit[name] for name, field in OPTION_FIELDS[config_class].items() if name in explicit}


def _get_option_values(config: object) -> dict[str, Any]:
    return {name: getattr(config, field) for name, field in OPTION_FIELDS[type(config)].items()}


def get_run_options(metadata: RunMetadata) -> dict[str, Any]:
    """Return the stored value of each option that applies to the whole run."""
    return {
        **_get_option_values(metadata.settings),
        "group_pattern": None,  # absent from earlier runs
        **metadata.data.options,  # a serialized DataOptions
        "data": metadata.data.sources,
        "test_data": metadata.data.test_sources,
        "model": [model.name for model in metadata.settings.models],
        "fine_tune": any(map(is_fine_tuned, metadata.settings.models)),
        "members": metadata.settings.members,
        "init_from": metadata.initialised_from and metadata.initialised_from.run,
    }


def get_model_options(model: ModelConfig) -> dict[str, Any]:
    """Return the stored value of each option that is resolved per model."""
    has_one_learning_rate = all(change.learning_rate == model.recipe.learning_rate for change in model.changes)
    replan = ",".join(f"{change.since}:{change.steps}" for change in model.changes)
    return {
        **_get_option_values(model.recipe),
        "schedule": "cycle" if model.recipe.anneals else "constant",
        **_get_option_values(model.recipe.augmentation),
        "dropout": None if isinstance(model.architecture, UserArchitecture) else model.architecture.dropout_rates,
        "replan": replan if replan and has_one_learning_rate else None,
    }


def resolve_member_count(options: TrainOptions, model_count: int) -> int:
    if options.folds:
        _check_members_divisible_by_folds(options.members, options.folds)
        return options.members or options.folds * math.ceil(model_count / options.folds)
    return options.members or max(1 if options.cycles else DEFAULT_MEMBERS, model_count)


def check_batch_pixel_limit(options: TrainOptions) -> None:
    """Reject a batch above `_MAX_PIXELS_PER_STEP`. A step needs about 60 bytes per pixel."""
    size, batch_size = options.image_size, options.batch_size or _DEFAULT_BATCH_SIZE
    if size and batch_size > (max_batch_size := _MAX_PIXELS_PER_STEP // math.prod(size)):
        raise InputError(
            f"Images of {size[0]}×{size[1]} are too large for batches of {batch_size}: the limit is "
            f"{_MAX_PIXELS_PER_STEP:,} pixels per step, which need several GB of memory. "
            f"Use a smaller {format_option('image_size')}, or {format_option('batch_size', max_batch_size)}."
        )


def _check_members_divisible_by_folds(members: int | None, folds: int) -> None:
    if members and folds and members % folds:
        raise InputError(
            f"{format_option('members')} must be a multiple of {format_option('folds', folds)}, "
            f"so that every image is held out equally often. Received {members}."
        )


def convert_options_to_config(
    options: TrainOptions,
    architectures: Sequence[tuple[str, Architecture]],
    dataset: Dataset,
    threads: int,
    precision: str,
    slot_count: int,
) -> RunConfig:
    models = tuple(_build_model_config(options, name, architecture, dataset) for name, architecture in architectures)
    steps = min(model.recipe.steps for model in models)
    if options.cycles and options.cycles > steps:
        raise InputError(f"{format_option('cycles', options.cycles)} must not exceed the step count, which is {steps}.")
    save_every = 500 if steps >= 1000 else max(count for count in _SAVE_INTERVALS if count <= max(1, steps / 4))
    values: dict[str, Any] = {"seed": 0, "save_every": save_every, "keep": 10, "milestones": True}
    values |= _get_field_values(options, RunConfig) | {"threads": threads, "precision": precision}
    return RunConfig(models, (resolve_member_count(options, slot_count),), **values)


def _build_model_config(options: TrainOptions, name: str, architecture: Architecture, dataset: Dataset) -> ModelConfig:
    example_count = len(dataset.train)
    hyperparameters = get_default_hyperparameters(name, architecture, example_count, dataset.kind, options.batch_size)
    hyperparameters = _apply_hyperparameter_options(hyperparameters, options, example_count)
    if isinstance(architecture, PretrainedArchitecture):
        hyperparameters = replace(hyperparameters, views=defaults.count_views(hyperparameters.augmentation))
    changes = tuple(ScheduleChange(*pair, hyperparameters.learning_rate) for pair in options.replanned_totals)
    return ModelConfig(name, _apply_dropout_option(architecture, options), hyperparameters, changes)


def get_default_hyperparameters(
    name: str, architecture: Architecture, example_count: int, kind: str, batch_size: int | None
) -> Hyperparameters:
    if isinstance(architecture, PretrainedArchitecture):
        return defaults.get_default_hyperparameters(architecture, example_count, batch_size)
    return builtins.get_default_hyperparameters(name, example_count, kind, batch_size)


def _resolve_total_steps(options: TrainOptions, batch_size: int, example_count: int) -> int | None:
    if options.epochs:
        return builtins.convert_epochs_to_steps(options.epochs, example_count, batch_size)
    return options.steps


def _apply_hyperparameter_options(base: Hyperparameters, options: TrainOptions, example_count: int) -> Hyperparameters:
    augmentation = Augmentation() if options.augment is False else base.augmentation
    merged = replace(base, **_get_field_values(options, Hyperparameters))
    batch_size = min(merged.batch_size, example_count)
    return replace(
        merged,
        steps=_resolve_total_steps(options, batch_size, example_count) or merged.steps,
        batch_size=batch_size,
        anneals=options.schedule == "cycle" if options.schedule else merged.anneals,
        augmentation=replace(augmentation, **_get_field_values(options, Augmentation)),
    )


def _apply_dropout_option(architecture: Architecture, options: TrainOptions) -> Architecture:
    if not options.dropout_rates:
        return architecture
    if isinstance(architecture, UserArchitecture):
        raise InputError(f"{format_option('dropout')} applies only to built-in models. Set it in your model's code.")
    return architecture.with_dropout(options.dropout_rates)


def check_resume_options(metadata: RunMetadata, options: TrainOptions) -> None:
    explicit, shape = options.get_non_default(), metadata.data.shape
    # These options are compared with the values that they resolved to.
    resolved: dict[str, Any] = {"image_size": shape[:2], "channels": shape[2]}
    resolved |= {"precision": metadata.machines[0]["precision"]} if metadata.machines else {}
    resolved |= {"schedule": "cycle"} if metadata.settings.cycles else {}
    for model in metadata.settings.models:
        stored = get_run_options(metadata) | get_model_options(model) | resolved
        hyperparameters = _apply_hyperparameter_options(model.recipe, options, metadata.data.sizes["train"])
        architecture = _apply_dropout_option(model.architecture, options)
        applied = get_model_options(ModelConfig(model.name, architecture, hyperparameters))
        requested = {name: explicit[name] for name in FIXED_OPTIONS if name in explicit}
        requested |= {name: applied[name] for name in ("batch_size", *OPTION_FIELDS[Augmentation], "dropout")}
        for name, value in requested.items():
            if value != stored.get(name):
                raise InputError(
                    f"{format_option(name)} cannot change: the run has {stored.get(name)}, "
                    f"and this command gives {value}. Omit the option, or start a new run."
                )
        steps, learning_rate = model.recipe.steps, model.recipe.learning_rate
        if options.replan and (options.steps, options.learning_rate or learning_rate) != (steps, learning_rate):
            raise InputError(
                f"With {format_option('replan')}, {format_option('steps')} and {format_option('learning_rate')} must "
                f"equal the run's initial values: {steps} and {learning_rate:g}. "
                f"Omit {format_option('replan')} to change them for the remaining steps."
            )
    members = metadata.settings.members
    _check_members_divisible_by_folds(options.members, metadata.settings.folds)
    if options.members and options.members < members:
        raise InputError(f"{format_option('members')} cannot decrease: the run has {members}, not {options.members}.")


def is_fine_tuned(model: ModelConfig) -> bool:
    return isinstance(model.architecture, PretrainedArchitecture) and model.architecture.tuned_blocks > 0


def apply_resume_options(metadata: RunMetadata, options: TrainOptions, furthest_step: int) -> RunConfig:
    """Apply a new step count or learning rate from `furthest_step`. Earlier steps of all members keep the old one."""
    config, explicit, example_count = metadata.settings, options.get_non_default(), metadata.data.sizes["train"]
    mutable_fields = {name: field for name, field in OPTION_FIELDS[RunConfig].items() if name not in FIXED_OPTIONS}
    values = {field: explicit[name] for name, field in mutable_fields.items() if name in explicit}
    if options.members and options.members > config.members:
        values["sizes"] = (*config.sizes, options.members)
    models = tuple(_apply_schedule_options(model, options, furthest_step, example_count) for model in config.models)
    return replace(config, models=models, **values)


def _apply_schedule_options(
    model: ModelConfig, options: TrainOptions, furthest_step: int, example_count: int
) -> ModelConfig:
    current = model.phases[-1]
    steps = _resolve_total_steps(options, model.recipe.batch_size, example_count) or current.steps
    learning_rate = options.learning_rate or current.learning_rate
    if options.replan or (steps, learning_rate) == (current.steps, current.learning_rate):
        return model
    if steps < min(furthest_step, current.steps):
        raise InputError(
            f"The total cannot be {steps} steps: the run has reached step {furthest_step}. "
            f"Use {format_option('restore_step')} to branch from an earlier step."
        )
    return _append_schedule_change(model, ScheduleChange(furthest_step, steps, learning_rate))


def _append_schedule_change(model: ModelConfig, change: ScheduleChange) -> ModelConfig:
    return replace(model, changes=(*(earlier for earlier in model.changes if earlier.since < change.since), change))


def replace_total_steps(config: RunConfig, start_step: int, total_steps: int) -> RunConfig:
    """Skip a model whose step count is below both the old maximum and `total_steps`."""
    bound = min(total_steps, max(model.phases[-1].steps for model in config.models))
    models = tuple(
        _append_schedule_change(model, ScheduleChange(start_step, total_steps, last.learning_rate))
        if (last := model.phases[-1]).steps >= bound
        else model
        for model in config.models
    )
    return replace(config, models=models)


def truncate_schedule_changes(config: RunConfig, step: int) -> RunConfig:
    """Return the config that a branch from `step` inherits."""
    models = []
    for model in config.models:
        models.append(replace(model, changes=tuple(change for change in model.changes if change.since <= step)))
    return replace(config, models=tuple(models))
