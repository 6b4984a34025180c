"""The backbones and input sizes that a time limit can choose from, and the time that they take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ensemble.engines.features import Backbone
from ensemble.engines.interface import get_engine
from ensemble.models.backbones import defaults
from ensemble.models.backbones.defaults import BASELINE_BACKBONE, STRIDES, parse_backbone_choice
from ensemble.models.backbones.forward import list_candidate_layers
from ensemble.models.builtins import expand_model_choices, get_default_hyperparameters
from ensemble.models.specs import PretrainedArchitecture
from ensemble.options import ModelChoice
from ensemble.training.candidates import RunInputs, resolve_precision
from ensemble.training.config import DEFAULT_MEMBERS, convert_options_to_config
from ensemble.training.events import Event, Listener, PreprocessingProgress
from ensemble.training.member_selection import SAMPLE_SIZE, SCRATCH_FOLDS, TRIAL_SIZE
from ensemble.training.time_budget.controller import MIN_RATE_SAMPLE_SECONDS, OVERRUN_FRACTION, Deadline

# Input sizes relative to the defaults, by increasing accuracy. ConvNeXt loses less than DINOv2 at small sizes.
_AUTOMATIC_SCALES: tuple[dict[str, float], ...] = (
    *({BASELINE_BACKBONE: scale} for scale in (0.35, 0.5, 0.67, 0.83, 1)),
    *({"convnext": scale} for scale in (0.6, 0.8)),
    {"dinov2": 0.67, "convnext": 0.8},
    *({name: 1.0} for name in ("convnext", "dinov2")),  # cheaper than the next one only with cached features
    *({"dinov2": scale, "convnext": round(scale / 0.2) * 0.2} for scale in (0.75, 0.83, 0.92, 1)),
)
_NAMED_SCALES = (0.5, 0.6, 0.67, 0.75, 0.83, 0.92)
_BACKBONE_FLOPS_FRACTION = 0.9  # a backbone's throughput, relative to a matrix product
_BFLOAT16_TIME_FACTOR = 0.6  # relative to float32
_COMPILE_SECONDS = 1.5  # for each backbone
_HEAD_TRAINING_SECONDS, _HEAD_SECONDS_PER_EXAMPLE = 4.0, 2e-4
_CANDIDATES_PER_BACKBONE, _SCRATCH_MEMBER_COUNT = 5, 3  # the latter is assumed, since the selection decides it
_SCRATCH_FLOPS_PER_IMAGE = 80e6  # a training step of `fast`, which strides through larger images


@dataclass(frozen=True)
class BackbonePlan:
    choices: list[list[ModelChoice]]  # see `RunInputs`
    max_backbones: int = 2  # see `select_members`


def can_choose_models(inputs: RunInputs) -> bool:
    return not (expand_model_choices(inputs.options.models) or inputs.options.fine_tune or inputs.source_run)


def list_backbone_plans(inputs: RunInputs) -> list[BackbonePlan]:
    """Order the plans by expected accuracy. The last one is that of a run without a time limit."""

    def scale_choice(choice: ModelChoice, scale: float) -> ModelChoice:
        parsed = parse_backbone_choice(choice)
        if not parsed or parsed.side or inputs.options.image_size or scale == 1:
            return choice
        side, stride = max(_create_architecture(inputs, parsed).size), STRIDES[parsed.name]
        return str(parsed._replace(side=max(1, round(scale * side / stride)) * stride))

    if inputs.source_run:
        plans = []
    elif can_choose_models(inputs):
        names = list(inputs.backbone_weights)
        # Without the baseline's weights, ConvNeXt is the cheapest, and without those DINOv2.
        baseline = min(names, key=[BASELINE_BACKBONE, "convnext", "dinov2"].index)
        scales = ({baseline: 1.0} | scales for scales in _AUTOMATIC_SCALES if scales.keys() & names)
        slots = [[scale_choice(name, scale[name]) for name in names if name in scale] for scale in scales]
        plans = [*(BackbonePlan([slot], max_backbones=1) for slot in slots), BackbonePlan([[*names]])]
    else:
        plans = [BackbonePlan([[scale_choice(slot[0], scale)] for slot in inputs.choices]) for scale in _NAMED_SCALES]
    return [*plans, BackbonePlan(inputs.choices)]


def _create_architecture(inputs: RunInputs, choice: defaults.BackboneChoice) -> PretrainedArchitecture:
    data = inputs.data_config
    return defaults.create_architecture(choice, data.shape, data.sizes, inputs.options.fine_tune)


@dataclass(frozen=True)
class BackboneCosts:
    seconds_per_image: dict[str, float]  # by backbone name
    feature_seconds: float
    total_seconds: float


class BackboneCostEstimator:
    """Estimates from one matrix product, because compiling an unused backbone would waste seconds."""

    def __init__(self, inputs: RunInputs) -> None:
        self._inputs, self._digests = inputs, dict.fromkeys(inputs.backbone_weights, "")
        self._flops_per_second = get_engine().measure_flops() * _BACKBONE_FLOPS_FRACTION
        self._get_uncached_fractions = cache(self._estimate_uncached_fractions)

    def estimate_plan(self, plan: BackbonePlan) -> BackboneCosts:
        inputs, example_count = self._inputs, len(self._inputs.dataset.train)
        if inputs.source_run and (heads := [model.head for model in inputs.source_run.config.models if model.head]):
            return self.estimate_heads([replace(head, starts_from_ridge=False) for head in heads])
        choices = [parse_backbone_choice(choice) for slot in plan.choices for choice in slot]
        heads = [_create_architecture(inputs, choice) for choice in choices if choice]
        has_trial = can_choose_models(inputs) and example_count > 2 * TRIAL_SIZE and not inputs.options.folds
        costs = self.estimate_heads(heads, plan.max_backbones if has_trial else len(heads))
        sample_size, selection_count = min(example_count, SAMPLE_SIZE), inputs.options.folds or 1
        flops = selection_count * len(heads) * _CANDIDATES_PER_BACKBONE * _estimate_ridge_flops(sample_size)
        if can_choose_models(inputs) and None in choices:  # the folds of each selection, then the members
            fold_sizes = [sample_size - sample_size // SCRATCH_FOLDS] * SCRATCH_FOLDS * selection_count
            for count in (*fold_sizes, *[example_count] * _SCRATCH_MEMBER_COUNT):
                recipe = get_default_hyperparameters("fast", count, inputs.dataset.kind)
                flops += recipe.steps * recipe.batch_size * _SCRATCH_FLOPS_PER_IMAGE
        return replace(costs, total_seconds=costs.total_seconds + flops / self._flops_per_second)

    def estimate_heads(self, heads: Sequence[PretrainedArchitecture], max_backbones: int = 99) -> BackboneCosts:
        """Assume that the `max_backbones` slowest pass the trial, and that the others see only its images."""
        inputs, dataset = self._inputs, self._inputs.dataset
        models = [(head.backbone, head) for head in heads]
        config = convert_options_to_config(inputs.options, models, dataset, 1, resolve_precision(inputs, []), 1)
        view_count = 1 + config.models[0].recipe.views
        counts = np.array([len(dataset.train) * view_count, len(dataset.validation) + len(dataset.test)])
        factors = np.array([_BFLOAT16_TIME_FACTOR if config.feature_precision == "bfloat16" else 1, 1])
        seconds_per_image, baseline_seconds, optional_seconds, compile_seconds = {}, 0.0, [], 0.0
        for head in {(head.backbone, head.size): head for head in heads}.values():
            seconds = factors * defaults.estimate_flops(head) / self._flops_per_second
            seconds_per_image[head.backbone] = seconds @ counts / counts.sum()
            uncached_counts = counts * self._get_uncached_fractions(head, config.feature_precision)
            compile_seconds += _COMPILE_SECONDS * uncached_counts.any()
            trial_seconds = seconds[0] * max(0, uncached_counts[0] - max(0, counts[0] - TRIAL_SIZE))
            if head.backbone == BASELINE_BACKBONE:
                baseline_seconds += seconds @ uncached_counts
            else:
                baseline_seconds += trial_seconds
                optional_seconds.append(seconds @ uncached_counts - trial_seconds)
        head_seconds = _HEAD_TRAINING_SECONDS + _HEAD_SECONDS_PER_EXAMPLE * len(dataset.train)
        if heads[0].starts_from_ridge:
            fit_count = max(config.folds, DEFAULT_MEMBERS - 1)  # members with the same layers share a fit
            head_seconds += fit_count * _estimate_ridge_flops(len(dataset.train)) / self._flops_per_second
        feature_seconds = baseline_seconds + sum(sorted(optional_seconds, reverse=True)[:max_backbones])
        return BackboneCosts(seconds_per_image, feature_seconds, feature_seconds + compile_seconds + head_seconds)

    def _estimate_uncached_fractions(self, head: PretrainedArchitecture, precision: str) -> list[float]:
        """For the training and the test split. A selection that ran before has cached one of the candidate layers."""
        name, dataset, weights = head.backbone, self._inputs.dataset, self._inputs.backbone_weights[head.backbone]
        backbone = Backbone(replace(head, digest=self._digests[name]), self._inputs.data_config.shape, weights)
        self._digests[name] = backbone.digest
        layers = {*head.layers, *([] if head.tuned_blocks else sum(list_candidate_layers(name, weights), ()))}
        fractions = []
        for split, split_precision in ((dataset.train, precision), (dataset.test, "float32")):
            images = split.images[np.arange(0, len(split), max(1, len(split) // 16))]
            fractions.append(min(backbone.estimate_uncached_fraction(images, key, split_precision) for key in layers))
        return fractions

    def watch_progress(self, costs: BackboneCosts, deadline: Deadline, emit: Listener) -> Listener:
        """Raise once the measured speed cannot meet `deadline`. Later estimates then use that speed."""
        self._get_uncached_fractions.cache_clear()
        previous, previous_time, estimated_seconds, actual_seconds = PreprocessingProgress(0, 0), 0.0, 0.0, 0.0

        def on_event(event: Event) -> None:
            nonlocal previous, previous_time, estimated_seconds, actual_seconds
            emit(event)
            if not isinstance(event, PreprocessingProgress):
                return
            seconds_per_image = costs.seconds_per_image.get(event.description.split()[-1])
            if seconds_per_image and previous.completed < previous.total:  # the first batch includes compilation
                estimated_seconds += (event.completed - previous.completed) * seconds_per_image
                actual_seconds += deadline.elapsed_seconds - previous_time
            previous, previous_time = event, deadline.elapsed_seconds
            if actual_seconds > max(MIN_RATE_SAMPLE_SECONDS, estimated_seconds):
                slowdown = actual_seconds / estimated_seconds
                seconds = (costs.feature_seconds - estimated_seconds) * slowdown
                # Near the end, no other plan would finish earlier.
                if seconds > max(deadline.get_remaining_seconds(OVERRUN_FRACTION) - _HEAD_TRAINING_SECONDS, 2):
                    self._flops_per_second /= slowdown
                    seconds += costs.total_seconds - costs.feature_seconds
                    raise deadline.build_too_short_error("the features", seconds)

        return on_event


def _estimate_ridge_flops(example_count: int) -> float:
    """The Gram matrix and its inverses, as the size of a matrix product that takes equally long."""
    return example_count**2 * (10_000 + 10 * example_count)
