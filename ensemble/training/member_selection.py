"""Score candidate models out of fold on the training split, and select the order in which members use them."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ensemble.data import Dataset
from ensemble.data.image_sources import LazyRows
from ensemble.data.preprocessing.batches import map_in_threads
from ensemble.data.splits import assign_folds, group_rows
from ensemble.engines.features import Backbone, standardize_features
from ensemble.engines.model_spec import ModelSpec
from ensemble.models.backbones.defaults import BASELINE_BACKBONE
from ensemble.models.backbones.ridge import compute_brier_score, fit_ridge, limit_blas_threads
from ensemble.models.builtins import get_default_hyperparameters
from ensemble.models.specs import Images
from ensemble.runs.checkpoint import VALIDATION_PROBABILITIES_KEY, Checkpoint
from ensemble.runs.config import CandidateScore, ModelConfig, RunConfig
from ensemble.training.config import DEFAULT_MEMBERS, DEFAULT_THREADS
from ensemble.training.events import Listener, PreprocessingProgress, make_progress_callback
from ensemble.training.executors.hosts import LocalHost
from ensemble.training.job import Job, ModelInputs, Segment, WeightInitializer
from ensemble.training.segment import SegmentRunner

TRIAL_SIZE, SAMPLE_SIZE = 200, 1500  # images on which all backbones, and then the remaining candidates, are compared
_MAX_SAMPLE_CLASSES = 20  # a few examples of every class would say less than many examples of some classes
SCRATCH_FOLDS = 2
# Factors on the Brier score that account for each backbone's time. Averaging two equally good backbones doubles the
# time and typically lowers the score by only a sixth, so the slower one must do more than that.
_COST_FACTORS = {"convnext": 1.05, "dinov2": 1.3}
_COST_OFFSET = 0.002  # per backbone; without errors, relative differences between scores are noise
_REPEAT_PENALTY = 2.0  # the Brier score of one confident error: within that noise, different backbones are safer

Slot = Sequence[ModelSpec]  # the candidates for a member; members use the slots in turn
Predictions = dict[ModelSpec, np.ndarray]


@dataclass(frozen=True)
class MemberSelection:
    model_specs: tuple[ModelSpec, ...]
    model_orders: tuple[tuple[int, ...], ...] = ()  # see `RunConfig`
    leaderboard: tuple[CandidateScore, ...] = ()


def select_members(
    slots: Sequence[Slot],
    dataset: Dataset,
    folds: int,
    precision: str,
    emit: Listener,
    max_backbones: int = 2,
    max_steps: float = math.inf,
) -> MemberSelection:
    """Select among the candidates of each slot, with at most `max_backbones` besides the baseline.

    Each of the `folds` of a cross-validation gets its own selection, which sees none of that fold's labels.
    A candidate that trains from scratch is scored after at most `max_steps`.
    """
    if all(len(slot) == 1 for slot in slots):
        return MemberSelection(tuple(slot[0] for slot in slots))
    train, scorer = dataset.train, _CandidateScorer(dataset, precision, emit, max_steps)
    fold_ids = assign_folds(train.labels, train.group_ids, folds) if folds else np.full(len(train), -1)
    orders, leaderboards = [], []
    with limit_blas_threads():
        for fold in range(folds or 1):
            rotated = [*slots[fold % len(slots) :], *slots[: fold % len(slots)]]
            order, leaderboard = _select_order(rotated, scorer, np.flatnonzero(fold_ids != fold), max_backbones)
            orders.append(order)
            leaderboards.append(leaderboard)
    specs = list(dict.fromkeys(spec for order in orders for spec in order))
    return MemberSelection(tuple(specs), tuple(tuple(map(specs.index, order)) for order in orders), leaderboards[0])


def _select_order(
    slots: Sequence[Slot], scorer: "_CandidateScorer", rows: np.ndarray, max_backbones: int
) -> tuple[list[ModelSpec], tuple[CandidateScore, ...]]:
    candidates = [spec for slot in slots if len(slot) > 1 for spec in slot]
    heads, labels = [spec for spec in candidates if spec.backbone], scorer.dataset.train.labels
    trial_rows, sample_rows = (_sample_rows(rows, labels, size) for size in (TRIAL_SIZE, SAMPLE_SIZE))
    trial: Predictions = {}
    can_drop_backbones = len(slots) == 1 and len({spec.name for spec in heads}) > 1
    if can_drop_backbones and len(rows) > 2 * TRIAL_SIZE:  # with fewer rows, a trial saves little time
        trial = scorer.predict_out_of_fold(heads, trial_rows)
        names = _select_backbones(trial, _encode_labels(labels[trial_rows]), max_backbones)
        slots = [[spec for spec in candidates if not spec.backbone or spec.name in names]]
    final = scorer.predict_out_of_fold([spec for slot in slots if len(slot) > 1 for spec in slot], sample_rows)
    order = _select_greedily(slots, final, _encode_labels(labels[sample_rows]))[0]

    def compute_accuracy(probabilities: np.ndarray, scored_rows: np.ndarray) -> float:
        return float(np.mean(probabilities.argmax(1) == _encode_labels(labels[scored_rows]).argmax(1)))

    def score_candidate(spec: ModelSpec) -> CandidateScore:
        probabilities, scored_rows = (final[spec], sample_rows) if spec in final else (trial[spec], trial_rows)
        accuracy = compute_accuracy(probabilities, scored_rows)
        brier = compute_brier_score(probabilities, _encode_labels(labels[scored_rows]))
        trial_accuracy = compute_accuracy(trial[spec], trial_rows) if spec in trial else None
        features, size = ("+".join(spec.layers), spec.backbone.size) if spec.backbone else (None, ())
        return CandidateScore(spec.name, features, accuracy, brier, len(scored_rows), trial_accuracy, size)

    scores = sorted(map(score_candidate, candidates), key=lambda score: (-score.example_count, score.brier))
    return order, tuple(scores)


def _sample_rows(rows: np.ndarray, labels: np.ndarray, size: int) -> np.ndarray:
    """Return about `size` of `rows`, which are in random order, with equally many of each sampled class."""
    if len(rows) <= size:
        return rows
    by_class = group_rows(labels[rows])
    class_size = size // min(len(by_class), _MAX_SAMPLE_CLASSES)
    samples = [by_class[index][:class_size] for index in np.random.RandomState(0).permutation(len(by_class))]
    class_count = np.searchsorted(np.cumsum(list(map(len, samples))), size) + 1
    return rows[np.sort(np.concatenate(samples[:class_count]))]


def _encode_labels(labels: np.ndarray) -> np.ndarray:
    """Return one-hot targets with a column for each class in `labels`."""
    return (labels[:, None] == np.unique(labels)).astype(np.float32)


def _select_greedily(
    slots: Sequence[Slot], predictions: Predictions, targets: np.ndarray
) -> tuple[list[ModelSpec], float]:
    """Add the candidate that most improves the mean prediction, with replacement. Also return the Brier score."""
    order: list[ModelSpec] = []
    total, count = np.zeros_like(targets), 0
    for slot in [*slots] * math.ceil(DEFAULT_MEMBERS / len(slots)):
        uses = Counter(spec.name for spec in order)
        scores = {
            spec: compute_brier_score((total + predictions[spec]) / (count + 1), targets)
            + _REPEAT_PENALTY * uses[spec.name] / (count + 1) / len(targets)
            for spec in slot
            if spec in predictions
        }
        order.append(min(scores, key=scores.__getitem__, default=slot[0]))
        if scores:
            total, count = total + predictions[order[-1]], count + 1
    return order, compute_brier_score(total / max(count, 1), targets)


def _select_backbones(predictions: Predictions, targets: np.ndarray, max_backbones: int) -> set[str]:
    """Return the backbones with the lowest Brier score, after a penalty for each one except the baseline."""
    names = dict.fromkeys(spec.name for spec in predictions)
    baseline, others = names.keys() & {BASELINE_BACKBONE}, [name for name in names if name != BASELINE_BACKBONE]

    def compute_cost(subset: set[str]) -> float:
        brier = _select_greedily([[spec for spec in predictions if spec.name in subset]], predictions, targets)[1]
        factors = [_COST_FACTORS[name] for name in subset - baseline]
        return brier * math.prod(factors) + _COST_OFFSET * len(factors)

    subsets = (baseline | set(subset) for count in range(max_backbones + 1) for subset in combinations(others, count))
    return min(filter(None, subsets), key=compute_cost)


@dataclass(frozen=True)
class _CandidateScorer:
    dataset: Dataset
    precision: str
    emit: Listener
    max_steps: float

    def predict_out_of_fold(self, candidates: Sequence[ModelSpec], rows: np.ndarray) -> Predictions:
        """Hold out one group at a time, or the same few folds for all candidates if one trains from scratch."""
        train = self.dataset.train
        images, labels, fold_ids = LazyRows([train.images], rows), train.labels[rows], train.group_ids[rows]  # type: ignore[list-item]
        predictions: Predictions = {}
        for spec in (spec for spec in candidates if not spec.backbone):
            fold_ids = assign_folds(labels, fold_ids, min(SCRATCH_FOLDS, len(np.unique(fold_ids))))
            predictions[spec] = self._cross_validate(spec, images[:], labels, fold_ids)[:, np.unique(labels)]
        for backbone in dict.fromkeys(spec.backbone for spec in candidates if spec.backbone):
            heads = [spec for spec in candidates if spec.backbone is backbone]
            predictions |= self._predict_with_heads(backbone, heads, images, _encode_labels(labels), fold_ids)
        return predictions

    def _predict_with_heads(
        self, backbone: Backbone, heads: list[ModelSpec], images: Images, targets: np.ndarray, fold_ids: np.ndarray
    ) -> Predictions:
        layers = [layer for spec in heads for layer in spec.layers]
        features = backbone.extract_features(images, layers, self.precision, make_progress_callback(self.emit))

        def compute_gram(layer: str) -> np.ndarray:
            standardized = standardize_features(features[layer], *backbone.compute_statistics([layer], features[layer]))
            return standardized @ standardized.T

        def predict_with_head(spec: ModelSpec) -> np.ndarray:
            return fit_ridge(np.sum([grams[layer] for layer in spec.layers], 0), targets, fold_ids).probabilities

        grams = dict(zip(features, map_in_threads(compute_gram, features), strict=True))
        return dict(zip(heads, map_in_threads(predict_with_head, heads), strict=True))

    def _cross_validate(self, spec: ModelSpec, images: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Train on this machine, so that the selection is the same with a cluster."""
        fold_count = int(folds.max()) + 1
        probabilities = np.zeros((len(labels), spec.num_classes), np.float32)
        if fold_count < 2:
            return probabilities
        recipe = get_default_hyperparameters(spec.name, int(np.sum(folds > 0)), self.dataset.kind)
        recipe = replace(recipe, steps=int(min(recipe.steps, self.max_steps)))
        model = ModelConfig(spec.name, spec.architecture, recipe)
        config = RunConfig(
            (model,), (fold_count,), 0, recipe.steps, 1, False, DEFAULT_THREADS, self.precision, folds=fold_count
        )
        job = Job(config, (spec,), {0: ModelInputs(images, images[:0])}, labels, labels[:0], folds=folds)
        initializer = WeightInitializer(job)
        with closing(LocalHost().create_executor(SegmentRunner(job), None)) as executor:
            starts = (Checkpoint(fold, 0, initializer(fold)) for fold in range(fold_count))
            futures = [executor.submit(Segment(config, start, recipe.steps, math.inf)) for start in starts]
            for fold, future in enumerate(futures):
                self.emit(PreprocessingProgress(fold, fold_count, f"Cross-validating {spec.name}"))
                probabilities[folds == fold] = future.result().tensors[VALIDATION_PROBABILITIES_KEY]
        self.emit(PreprocessingProgress(fold_count, fold_count, f"Cross-validating {spec.name}"))
        return probabilities
