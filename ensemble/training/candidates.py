"""Turn the model choices of a new run into candidates, and select or inherit the models of its members."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ensemble.checkpoint.tensors import Tensors
from ensemble.data import Dataset
from ensemble.engines.features import Backbone
from ensemble.engines.model_spec import ModelSpec, create_model_spec, matches_backbone_choices, restore_model_specs
from ensemble.errors import InputError
from ensemble.models.backbones import defaults
from ensemble.models.backbones.forward import list_candidate_layers
from ensemble.models.builtins import expand_model_choices
from ensemble.models.specs import UserArchitecture
from ensemble.option_formatting import format_option
from ensemble.options import ModelChoice, TrainOptions
from ensemble.runs.artifacts import read_backbones
from ensemble.runs.config import DataConfig
from ensemble.runs.run import Run
from ensemble.training.config import convert_options_to_config
from ensemble.training.events import Listener
from ensemble.training.executors.hosts import Host
from ensemble.training.member_selection import MemberSelection, select_members


@dataclass(frozen=True)
class RunInputs:
    """Everything that the config of a new run is derived from."""

    options: TrainOptions
    source_run: Run | None  # the run named by `init_from`
    dataset: Dataset
    data_config: DataConfig
    choices: list[list[ModelChoice]]  # for each slot; members use the slots in turn
    backbone_weights: dict[str, Tensors]
    host: Host
    thread_count: int
    notes: tuple[str, ...]
    is_temporary: bool = False  # see `PreparedRun`


def select_run_members(inputs: RunInputs, emit: Listener, max_backbones: int = 2) -> MemberSelection:
    if inputs.source_run:
        return _inherit_members(inputs, inputs.source_run)
    slots, dataset = list_candidates(inputs), inputs.dataset
    specs = [spec for slot in slots for spec in slot]
    # This rejects options that a candidate cannot use before any is scored.
    architectures, precision = [(spec.name, spec.architecture) for spec in specs], resolve_precision(inputs, specs)
    config = convert_options_to_config(inputs.options, architectures, dataset, inputs.thread_count, precision, 1)
    precision = config.precision if inputs.is_temporary else config.feature_precision
    max_steps = max(model.recipe.steps for model in config.models)
    return select_members(slots, dataset, config.folds, precision, emit, max_backbones, max_steps)


def list_candidates(inputs: RunInputs) -> list[list[ModelSpec]]:
    """Return the candidates of each slot. A frozen backbone has several, unless its layers are named."""
    data, fine_tune, weights = inputs.data_config, inputs.options.fine_tune, inputs.backbone_weights

    def list_specs(choice: ModelChoice) -> Sequence[ModelSpec]:
        if not (parsed := defaults.parse_backbone_choice(choice)):
            return [create_model_spec(choice, data.shape, len(data.classes), data.kind)]
        head = defaults.create_architecture(parsed, data.shape, data.sizes, fine_tune)
        candidates = [head.layers]
        if not (parsed.layers or fine_tune):  # joined layers train too slowly on a large dataset
            candidates = list_candidate_layers(parsed.name, weights[parsed.name])
            candidates = [layers for layers in candidates if head.starts_from_ridge or len(layers) == 1]
        heads = [(parsed.name, replace(head, layers=layers)) for layers in candidates]
        return restore_model_specs(heads, data.shape, len(data.classes), weights, backbones)

    backbones: dict[object, Backbone] = {}
    return [[spec for choice in slot for spec in list_specs(choice)] for slot in inputs.choices]


def _inherit_members(inputs: RunInputs, source: Run) -> MemberSelection:
    """Give each member the model of the same member of `source`. A name may resolve to another model for new data."""
    config, data, choices = source.config, inputs.data_config, [choice for (choice,) in inputs.choices]
    architectures = [  # new classes need the longer recipe of a head without a ridge start
        (model.name, replace(model.head, starts_from_ridge=False) if model.head else model.architecture)
        for model in config.models
    ]
    stored = restore_model_specs(architectures, data.shape, len(data.classes), read_backbones(source))
    user_names = [spec.name for spec in stored if isinstance(spec.architecture, UserArchitecture)]
    if user_names and not expand_model_choices(inputs.options.models):
        option = format_option("model", user_names[0])
        raise InputError(f"A stored run never imports code. Name the model again: {option}")
    built_in: dict[ModelChoice, ModelSpec] = {spec.name: spec for spec in stored if spec.name not in user_names}
    specs = [
        replace(built_in[choice])
        if isinstance(choice, str) and choice in built_in
        else create_model_spec(choice, data.shape, len(data.classes), data.kind)
        for choice in choices
        if not defaults.parse_backbone_choice(choice)
    ]
    if inputs.backbone_weights:
        if len(specs) != sum(not spec.backbone for spec in stored) or not matches_backbone_choices(stored, choices):
            labels = ", ".join(spec.label for spec in stored)
            raise InputError(f"{format_option('init_from')} needs the same models: {source.name} has {labels}.")
        specs = [spec if spec.backbone else specs.pop(0) for spec in stored]
    period = sum(map(len, config.model_orders)) or len(stored) * config.folds  # the new run has no folds
    order = tuple(map(config.get_model_index, range(period)))
    return MemberSelection(tuple(specs), (order,) if order and len(specs) == len(stored) else ())


def resolve_precision(inputs: RunInputs, specs: Sequence[ModelSpec]) -> str:
    if inputs.options.precision not in (None, "auto"):
        return str(inputs.options.precision)
    has_user_model = any(isinstance(spec.architecture, UserArchitecture) for spec in specs)  # may lack bfloat16
    return "bfloat16" if inputs.host.has_bfloat16 and not has_user_model else "float32"
