"""Select the models of a new run, from the options or from the dataset, and validate them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import TIMEOUT_MAX

from ensemble.checkpoint.tensors import Tensors
from ensemble.engines.model_spec import ModelSpec
from ensemble.errors import InputError
from ensemble.models.backbones import defaults
from ensemble.models.backbones.defaults import BACKBONE_NAMES, parse_backbone_choice
from ensemble.models.backbones.weights import WeightsUnavailable, fetch_weights
from ensemble.models.builtins import PRETRAINED, expand_model_choices
from ensemble.models.specs import Shape
from ensemble.option_formatting import format_option
from ensemble.options import ModelChoice, TrainOptions
from ensemble.runs.artifacts import read_backbones
from ensemble.runs.config import DataConfig, ModelConfig
from ensemble.runs.run import Run
from ensemble.training.time_budget.controller import Deadline

_DOWNLOAD_FRACTION = 0.5  # the fraction of the time limit that downloads may use


class ModelSelector:
    """Selects the models and the target image size from the images' original shape."""

    def __init__(
        self, options: TrainOptions, source: Run | None, weights: dict[str, Tensors], deadline: Deadline | None
    ) -> None:
        """A warm start inherits the models of `source`. `weights` holds the backbones that need no download."""
        self.options, self.source_run, self._weights, self._deadline = options, source, dict(weights), deadline
        self._weights_directory = None if options.weights is None else Path(options.weights)
        inherited = [model.name for model in source.config.models] if source else []
        self.requested_models = expand_model_choices(options.models) or expand_model_choices(
            inherited or ([PRETRAINED] if options.fine_tune else [])
        )
        self.fallback_reason: str | None = None  # why any of the default backbones are unavailable

    def load_backbone_weights(self, models: Sequence[ModelChoice], can_download: bool = True) -> dict[str, Tensors]:
        names = list(dict.fromkeys(choice.name for choice in map(parse_backbone_choice, models) if choice))
        for name in names:
            if name not in self._weights:
                timeout = self._deadline.get_remaining_seconds(_DOWNLOAD_FRACTION) if self._deadline else TIMEOUT_MAX
                self._weights[name] = fetch_weights(name, self._weights_directory, timeout if can_download else 0)
        return {name: self._weights[name] for name in names}

    def select_image_size(self, shape: Shape, image_count: int) -> tuple[int, int] | None:
        if max(shape[:2]) <= defaults.SMALL_IMAGE_SIZE:  # never resized, so no weights are needed yet
            return None
        models = self.requested_models
        uses_backbones = self.load_backbone_weights(models) if models else self._default_backbones
        return defaults.select_image_size(shape, image_count) if uses_backbones else None

    def select_choices(self, data: DataConfig) -> tuple[list[list[ModelChoice]], str | None]:
        """Return the choices for each slot, which members use in turn, and the reason if the user named none."""
        if self.requested_models:
            return [[choice] for choice in self.requested_models], None
        if not defaults.should_use_backbones(data.shape, data.kind):
            return [["fast"]], "Model: fast, from scratch, which suits small grayscale images."
        if not self._default_backbones:
            return [["fast"]], self.fallback_reason
        is_scratch_affordable = max(data.shape[:2]) <= defaults.SMALL_IMAGE_SIZE and self.options.batch_size != 1
        return [[*self._default_backbones, *["fast"] * is_scratch_affordable]], self.fallback_reason

    @cached_property
    def _default_backbones(self) -> list[str]:
        """The backbones whose weights are available."""
        errors: dict[str, WeightsUnavailable] = {}
        for name in BACKBONE_NAMES:
            try:
                self.load_backbone_weights([name], can_download=not errors)  # an unreachable hub costs one timeout
            except WeightsUnavailable as error:
                errors[name] = error
        names = [name for name in BACKBONE_NAMES if name not in errors]
        if first_error := next(iter(errors.values()), None):
            if self._weights_directory is not None and not names:  # a wrong `weights` path is a user error
                raise first_error
            self.fallback_reason = f"Members were selected without {' and '.join(errors)}. {first_error}"
            if not names:
                self.fallback_reason = (
                    f"Trained from scratch (fast), since the pretrained weights are unavailable. {first_error} "
                    "Backbones are usually far more accurate: train again once they can be downloaded, "
                    f"or with {format_option('weights', 'DIR')}."
                )
        return names


def load_model_selector(
    options: TrainOptions,
    source: Run | None = None,
    deadline: Deadline | None = None,
    weights: dict[str, Tensors] | None = None,
) -> ModelSelector:
    """Load the requested backbones, so that a failed download is reported before the images are decoded."""
    selector = ModelSelector(options, source, read_backbones(source) if source else weights or {}, deadline)
    if not selector.load_backbone_weights(selector.requested_models) and options.fine_tune:
        raise InputError(f"{format_option('fine_tune')} needs a backbone: {', '.join((PRETRAINED, *BACKBONE_NAMES))}.")
    return selector


def validate_model(model: ModelConfig, model_spec: ModelSpec, options: TrainOptions) -> ModelConfig:
    """Reject an unusable batch size, and apply the compile config of a user model."""
    from ensemble.engines.tensorflow.network import call_builder, use_seed
    from ensemble.engines.tensorflow.user_models import apply_compile_config, has_batch_dependence

    if model.recipe.batch_size == 1 and has_batch_dependence(model_spec):
        raise InputError(
            f"The model {model.name} has batch normalization, which cannot learn from batches of 1 image. Set "
            f"{format_option('batch_size')} to 8 or more, or choose a model such as {format_option('model', 'cnn2')}."
        )
    if model_spec.builder is None:
        return model
    with use_seed(0):
        keras_model = call_builder(model_spec.builder, model_spec.shape, model_spec.num_classes)
    try:
        return replace(model, recipe=apply_compile_config(model.recipe, keras_model, options))
    except InputError as error:
        raise InputError(f"Cannot train the model {model.name}: {error}.") from None
