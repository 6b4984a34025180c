"""Describe how a run was trained, from its metadata: as `train` options and as a summary table."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import ensemble
from ensemble.engines.interface import get_engine
from ensemble.evaluation.result import LeaderboardEntry
from ensemble.models import builtins
from ensemble.models.backbones import defaults
from ensemble.models.specs import BuiltInArchitecture, PretrainedArchitecture
from ensemble.option_formatting import format_command
from ensemble.options import DirectoryOptions, TrainOptions
from ensemble.runs.config import DataConfig, ModelConfig, RunConfig, RunMetadata
from ensemble.runs.model_names import format_model_name, list_member_models
from ensemble.training.config import (
    DEFAULT_MEMBERS,
    FIXED_OPTIONS,
    OPTION_FIELDS,
    get_default_hyperparameters,
    get_model_options,
    get_run_options,
)

_MACHINE_OPTIONS = ("threads", "precision")


class _ArraysPlaceholder:
    """Represents array data in a generated command."""

    def __repr__(self) -> str:
        return "(images, labels)"


def get_train_options(metadata: RunMetadata) -> dict[str, Any]:
    """Return the options that describe the run, omitting defaults. See also `get_reproduction_options`."""
    config, stored = metadata.settings, get_run_options(metadata)
    models = list_member_models(config)
    choices = _list_pinned_choices(metadata) if _must_pin_models(metadata) else metadata.requested_models or ()
    uses_default_count = not (config.cycles or config.folds or metadata.initialised_from)
    options = {
        "data": _select_source_path(stored["data"]) or _ArraysPlaceholder(),
        "test_data": _select_source_path(stored["test_data"]),
        **metadata.data.options,
        "model": _format_model_option(choices),
        "fine_tune": stored["fine_tune"] or None,
        "members": None if config.members == DEFAULT_MEMBERS and uses_default_count else config.members,
        "init_from": stored["init_from"],
    }
    for name, field in OPTION_FIELDS[RunConfig].items():
        is_default = not stored[name] or stored[name] == getattr(RunConfig, field, None)
        if name in FIXED_OPTIONS and name not in _MACHINE_OPTIONS and not is_default:
            options[name] = stored[name]
    for model in models:
        values, default_values = get_model_options(model), _get_default_options(model, metadata)
        if model.recipe.keras_optimizer:
            values["optimizer"] = None  # an explicit optimizer would override `compile`
        options |= {name: value for name, value in values.items() if value != default_values[name]}
    plans = {(model.recipe.steps, get_model_options(model)["replan"]) for model in models}
    steps, replan = plans.pop()
    if replan and not plans:  # the flags apply to all models
        options |= {"steps": steps, "replan": replan}
    return {
        name: tuple(value) if isinstance(value, list) and name != "model" else value  # a list is a repeated flag
        for name, value in options.items()
        if value is not None
    }


def get_reproduction_options(metadata: RunMetadata) -> dict[str, Any] | None:
    """Return the options that train bit-identical weights, or None if no single command does."""
    config, options = metadata.settings, get_train_options(metadata)
    if metadata.teacher or (config.folds and config.model_orders and _must_pin_models(metadata)):
        return None  # `model` cannot give each fold its own order
    for model in list_member_models(config):  # the flags apply to all models
        values = {name: getattr(model.recipe, name) for name in ("steps", "batch_size", "learning_rate")}
        if (model.changes and "replan" not in options) or any(options.get(k, v) != v for k, v in values.items()):
            return None
    return options


def get_follow_up_options(metadata: RunMetadata) -> dict[str, Any]:
    """Return options that select the layers again. Pinned layers would leak labels into a cross-validation."""
    options, is_selected = get_train_options(metadata), metadata.settings.model_orders or metadata.leaderboard
    if options.get("fine_tune"):  # selects no layers
        return options
    choices = (metadata.requested_models or ()) if is_selected else _list_pinned_choices(metadata)
    unpinned = (choice.partition("/")[0] if defaults.parse_backbone_choice(choice) else choice for choice in choices)
    return options | {"model": _format_model_option(list(dict.fromkeys(unpinned)))}


def _must_pin_models(metadata: RunMetadata) -> bool:
    """Whether `requested_models` may give other members. A warm start inherits its members even with a time limit."""
    return not metadata.settings.model_orders or (metadata.is_time_limited and not metadata.initialised_from)


def _list_pinned_choices(metadata: RunMetadata) -> list[str]:
    """Return values of `model` that need no selection, and that give the same members when used in turn."""
    config = metadata.settings
    models = list_member_models(config)[: len(config.model_orders[0])] if config.model_orders else config.models
    choices = [_format_pinned_choice(model, metadata) for model in models]
    return choices[:1] if len(set(choices)) == 1 else choices


def _format_pinned_choice(model: ModelConfig, metadata: RunMetadata) -> str:
    if not (head := model.head):
        return model.name
    return _format_backbone_choice(model.name, head.size, () if head.tuned_blocks else head.layers, metadata.data)


def _format_backbone_choice(name: str, size: tuple[int, ...], layers: tuple[str, ...], data: DataConfig) -> str:
    has_default_size = size in ((), _create_default_head(name, data).size)
    return str(defaults.BackboneChoice(name, None if has_default_size else size[0], layers))


def _format_model_option(choices: Sequence[str]) -> str | list[str] | None:
    if tuple(choices) == defaults.PRETRAINED_NAMES:
        return builtins.PRETRAINED
    return list(choices) if len(choices) > 1 else next((choice for choice in choices if choice != builtins.AUTO), None)


def build_leaderboard(metadata: RunMetadata) -> tuple[LeaderboardEntry, ...]:
    choices = [_format_pinned_choice(model, metadata) for model in list_member_models(metadata.settings)]
    entries: dict[str, LeaderboardEntry] = {}
    for score in metadata.leaderboard:  # a repeated `model` value repeats its candidates
        fields, name = asdict(score), score.model
        size, dropped = fields.pop("size"), score.example_count < metadata.leaderboard[0].example_count
        if score.features:
            name = _format_backbone_choice(name, size, tuple(score.features.split("+")), metadata.data)
        entries.setdefault(name, LeaderboardEntry(name, **fields, members=choices.count(name), dropped=dropped))
    return tuple(entries.values())


def format_equivalent_command(metadata: RunMetadata, options: TrainOptions) -> str | None:
    """Return a command without a time limit that trains bit-identical weights on this machine, if one exists."""
    if (train_options := get_reproduction_options(metadata)) is None:
        return None
    names = (*_MACHINE_OPTIONS, "weights")
    train_options |= {name: value for name, value in options.get_non_default().items() if name in names}
    return format_command("train", **train_options, **options.to_subset(DirectoryOptions).get_non_default())


def _select_source_path(sources: tuple[str, ...]) -> str | None:
    """Return the path as the user passed it if it still resolves to the data, otherwise the absolute path."""
    if not sources:
        return None
    return sources[-1] if Path(sources[-1]).absolute() == Path(sources[0]) else sources[0]


def _create_default_head(name: str, data: DataConfig) -> PretrainedArchitecture:
    return defaults.create_architecture(defaults.BackboneChoice(name), data.shape, data.sizes, fine_tune=False)


def _get_default_options(model: ModelConfig, metadata: RunMetadata) -> dict[str, Any]:
    data, architecture = metadata.data, model.architecture
    if isinstance(architecture, BuiltInArchitecture):
        architecture = builtins.create_architecture(model.name, data.shape, len(data.classes), data.kind)
    if model.head:  # its recipe follows the stored layers, which a warm start or an earlier release may have chosen
        architecture = replace(model.head, dropout=_create_default_head(model.name, data).dropout)
    get_defaults = partial(get_default_hyperparameters, model.name, architecture, data.sizes["train"], data.kind)
    recipe = replace(get_defaults(None), steps=get_defaults(model.recipe.batch_size).steps)
    default_model = replace(model, architecture=architecture, recipe=recipe)
    return get_model_options(default_model) | {"replan": get_model_options(model)["replan"]}


def describe_run(metadata: RunMetadata) -> dict[str, Any]:
    """Return `metadata` for the report's JSON file, with the rows for its HTML page under "summary"."""
    fields = asdict(metadata)
    del fields["leaderboard"]  # already in the evaluation's document
    for model in fields["settings"]["models"]:
        model["architecture"].pop("config", None)  # very long, and already in run.json
    return {name: value for name, value in fields.items() if value} | {"summary": dict(_iter_summary_rows(metadata))}


def _iter_summary_rows(metadata: RunMetadata) -> Iterable[tuple[str, str]]:
    config, data = metadata.settings, metadata.data
    sizes = ", ".join(f"{size:,} {split}" for split, size in data.sizes.items())
    yield "Data", f"{(data.sources or ['arrays'])[0]} (fingerprint {data.fingerprint[:12]})"
    yield "Images", f"{sizes}; {'×'.join(map(str, data.shape))}; {len(data.classes)} classes"
    if data.groups:
        yield "Groups", str(data.groups)
    for model in list_member_models(config):
        recipe = model.recipe
        text = f"{recipe.steps:,} steps of {recipe.batch_size} images, {recipe.optimizer} at {recipe.learning_rate:g}"
        for change in model.changes:
            text += f"; from step {change.since:,}, to {change.steps:,} at {change.learning_rate:g}"
        yield f"Model {format_model_name(config, model)}", text
    yield "Members", f"{config.members}, with seed {config.seed}"
    origins = {
        "Branch of": metadata.parent,
        "Distilled from": metadata.teacher,
        "Started from": metadata.initialised_from,
    }
    yield from ((name, f"{origin.run} at step {origin.step:,}") for name, origin in origins.items() if origin)
    if metadata.machines:
        yield "Trained with", ", ".join(f"{name} {value}" for name, value in metadata.machines[-1].items())


def get_library_versions() -> dict[str, str]:
    machine = get_engine().describe_machine()
    libraries = {name: machine[name] for name in ("tensorflow", "keras", "numpy")}
    return {"ensemble": ensemble.__version__, "python": platform.python_version(), **libraries}
