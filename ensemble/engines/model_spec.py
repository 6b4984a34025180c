"""The specification from which an engine builds one of a run's models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.engines.features import Backbone, ConcatenatedFeatures, ProgressCallback
from ensemble.engines.interface import get_engine
from ensemble.errors import InputError
from ensemble.models import builtins
from ensemble.models.backbones.defaults import BackboneChoice, parse_backbone_choice
from ensemble.models.specs import Architecture, Images, PretrainedArchitecture, Shape, UserArchitecture
from ensemble.option_formatting import format_option
from ensemble.options import ModelChoice

ModelBuilder = Callable[..., Any]  # a user's function that returns a `keras.Model`
_MAX_IMAGES_FOR_PARALLEL_BACKBONES = 4  # so few images occupy only one thread per backbone


@dataclass(frozen=True, eq=False)
class ModelSpec:
    name: str
    architecture: Architecture
    shape: Shape
    num_classes: int
    builder: ModelBuilder | None = None
    backbone: Backbone | None = None  # for a pretrained model, whose network is only the head

    @property
    def layers(self) -> tuple[str, ...]:
        return self.architecture.layers if isinstance(self.architecture, PretrainedArchitecture) else ()

    @property
    def label(self) -> str:
        return str(BackboneChoice(self.name, layers=self.layers))

    @property
    def is_stock(self) -> bool:
        """Whether the model can be built without user code."""
        return not isinstance(self.architecture, UserArchitecture) or self.architecture.config is not None

    def check_can_build(self, adds_members: bool) -> None:
        architecture = self.architecture
        if isinstance(architecture, UserArchitecture) and (
            not architecture.config or (adds_members and not architecture.config_gives_initial_weights)
        ):
            self.require_builder()

    def require_builder(self) -> ModelBuilder:
        if self.builder is None:
            reason = "initializes its own weights" if self.is_stock else "contains custom code"
            raise InputError(
                f"The model {self.name} {reason}, and opening a run never imports code. "
                f"If you trust that code, specify it again: {format_option('model', self.name)}"
            )
        return self.builder


def create_model_spec(choice: ModelChoice, shape: Shape, num_classes: int, kind: str = "unknown") -> ModelSpec:
    if isinstance(choice, str) and choice in builtins.BUILTIN_NAMES:
        return ModelSpec(choice, builtins.create_architecture(choice, shape, num_classes, kind), shape, num_classes)
    from ensemble.engines.tensorflow.user_models import describe_user_model, import_builder  # imports TensorFlow

    builder: ModelBuilder = import_builder(choice) if isinstance(choice, str) else choice
    name = get_model_name(choice)
    return ModelSpec(name, describe_user_model(name, builder, shape, num_classes), shape, num_classes, builder)


def get_model_name(choice: ModelChoice) -> str:
    if isinstance(choice, str):
        return choice
    return f"{getattr(choice, '__module__', '')}:{getattr(choice, '__name__', type(choice).__name__)}"


def restore_model_specs(
    models: Iterable[tuple[str, Architecture]],
    shape: Shape,
    num_classes: int,
    weights: Mapping[str, Tensors],
    backbones: dict[object, Backbone] | None = None,
) -> tuple[ModelSpec, ...]:
    """Build a spec from each name and architecture. Heads on the same frozen stages share one of `backbones`."""
    backbones = {} if backbones is None else backbones

    def restore_model_spec(name: str, architecture: Architecture) -> ModelSpec:
        if not isinstance(architecture, PretrainedArchitecture):
            return ModelSpec(name, architecture, shape, num_classes)
        key = name, architecture.size, architecture.tuned_blocks
        backbone = backbones[key] = backbones.get(key) or Backbone(architecture, shape, weights[name])
        if unknown := [layer for layer in architecture.layers if layer not in backbone.layer_shapes]:
            raise InputError(f"{name} has no layer {unknown[0]}. Choose from {', '.join(backbone.layer_shapes)}.")
        shapes = [backbone.layer_shapes[layer] for layer in architecture.layers]
        features = (*shapes[0][:-1], sum(layer_shape[-1] for layer_shape in shapes))
        architecture = replace(architecture, features=features, digest=backbone.digest)
        return ModelSpec(name, architecture, shape, num_classes, backbone=backbone)

    return tuple(restore_model_spec(*model) for model in models)


def extract_inputs(
    model_specs: Sequence[ModelSpec],
    images: Images,
    precision: str = "float32",
    progress: ProgressCallback | None = None,
    use_cache: bool = True,
) -> list[Images]:
    """Return the inputs of each model: `images`, or features for which each backbone runs only once."""
    layers = group_layers_by_backbone(model_specs)

    def extract_features(backbone: Backbone) -> dict[str, np.ndarray]:
        return backbone.extract_features(images, layers[backbone], precision, progress, use_cache)

    with ThreadPoolExecutor(get_engine().default_worker_count) as pool:
        mapper = pool.map if len(images) <= _MAX_IMAGES_FOR_PARALLEL_BACKBONES else map
        features = dict(zip(layers, mapper(extract_features, layers), strict=True))
    return [
        ConcatenatedFeatures([features[spec.backbone][layer] for layer in spec.layers]) if spec.backbone else images
        for spec in model_specs
    ]


def group_layers_by_backbone(model_specs: Sequence[ModelSpec]) -> dict[Backbone, list[str]]:
    layers: dict[Backbone, list[str]] = {}
    for spec in model_specs:
        if spec.backbone:
            layers[spec.backbone] = sorted({*layers.get(spec.backbone, ()), *spec.layers})
    return layers


def attach_builders(stored: tuple[ModelSpec, ...], model_choices: Sequence[ModelChoice]) -> tuple[ModelSpec, ...]:
    """Return `stored` with the builders of `model_choices`. Raise `InputError` if the models differ."""
    if not (choices := builtins.expand_model_choices(model_choices)):
        return stored
    networks = [spec for spec in stored if not spec.backbone]
    requested = [
        create_model_spec(choice, stored[0].shape, stored[0].num_classes)
        for choice in choices
        if not parse_backbone_choice(choice)
    ]
    has_same_networks = len(requested) == len(networks) and all(map(_is_same_model, networks, requested))
    if not (has_same_networks and matches_backbone_choices(stored, choices)):
        old_names, new_names = ", ".join(spec.label for spec in stored), ", ".join(map(get_model_name, choices))
        detail = "its layers have changed" if old_names == new_names else f"this command gives {new_names}"
        raise InputError(f"{format_option('model')} cannot change: the run has {old_names}, but {detail}.")
    builders = {old: new.builder for old, new in zip(networks, requested, strict=True)}
    return tuple(replace(spec, builder=builders.get(spec)) for spec in stored)


def matches_backbone_choices(specs: Sequence[ModelSpec], choices: Sequence[ModelChoice]) -> bool:
    """Return whether each head among `specs` matches a backbone among `choices`, and vice versa."""
    heads = {(spec.name, spec.backbone.size[0], spec.layers) for spec in specs if spec.backbone}
    matches = [
        {head for head in heads if head == (choice.name, choice.side or head[1], choice.layers or head[2])}
        for choice in filter(None, map(parse_backbone_choice, choices))
    ]
    return all(matches) and set().union(*matches) == heads


def _is_same_model(stored: ModelSpec, requested: ModelSpec) -> bool:
    """Compare user models by architecture instead of by name, so that their file can be moved."""
    old, new = stored.architecture, requested.architecture
    if isinstance(old, UserArchitecture) and isinstance(new, UserArchitecture):
        return replace(old, config=None) == replace(new, config=None) and _is_same_config(old.config, new.config)
    return stored.name == requested.name


def _is_same_config(old: Any, new: Any) -> bool:
    """Compare configs, ignoring auto-generated names and the keys that other Keras releases add."""
    if isinstance(old, dict) and isinstance(new, dict):
        ignored_keys = {"name", "shared_object_id", "keras_history", "input_layers", "output_layers"}
        return all(_is_same_config(old[key], new[key]) for key in (old.keys() & new.keys()) - ignored_keys)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same_config, old, new))
    return bool(old == new)
