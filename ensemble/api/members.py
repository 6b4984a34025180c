"""The members of a run at one step, loaded in memory, and the fitting of their combination."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ensemble.checkpoint.catalog import CheckpointKey
from ensemble.checkpoint.tensors import Tensors
from ensemble.data import Dataset, ProgressCallback
from ensemble.data.image_sources import LazyRows
from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.predictor import Predictor, predict_members
from ensemble.errors import InputError
from ensemble.evaluation.calibration import fit_greedy_weights, fit_temperature, get_fitting_slice, get_holdout_slice
from ensemble.evaluation.combiners import Combiner, combine
from ensemble.evaluation.predictions import compute_conformal_threshold, compute_least_confidence
from ensemble.evaluation.shift import ConformalCalibration
from ensemble.models.specs import Images
from ensemble.option_formatting import format_option
from ensemble.options import CombineOptions, ModelChoice, Step
from ensemble.runs import artifacts
from ensemble.runs.artifacts import load_model_specs, read_backbones
from ensemble.runs.catalog import Selection
from ensemble.runs.checkpoint import Checkpoint, History, read_validation_probabilities
from ensemble.runs.model_names import format_model_name, list_model_names
from ensemble.runs.run import SPLITS_FILE, Run
from ensemble.training.job import select_validation_fold

if TYPE_CHECKING:
    from ensemble.training.train import TrainedModels


def create_combiner(selection: Selection) -> Combiner:
    rule = selection.combination.combine
    return Combiner("mean" if rule == "greedy" else rule, selection.weights, selection.temperature)


def fit_selection(
    selection: Selection, candidates: Mapping[CheckpointKey, np.ndarray], labels: np.ndarray
) -> Selection:
    """Fit on the validation probabilities in `candidates`, excluding the half that conformal sets use."""
    rows = get_fitting_slice(len(labels))
    probabilities = np.stack([candidate[rows] for candidate in candidates.values()])
    if selection.combination.combine == "greedy":
        weights = fit_greedy_weights(probabilities, labels[rows], selection.combination.max_members)
        keys = tuple(key for key, weight in zip(candidates, weights, strict=True) if weight)
        selection = replace(selection, parts=keys, weights=tuple(weights[weights > 0].tolist()))
        probabilities = probabilities[weights > 0]
    if selection.combination.calibrate:
        temperature = fit_temperature(combine(probabilities, create_combiner(selection)), labels[rows])
        selection = replace(selection, temperature=temperature)
    return selection


@dataclass
class MemberState:
    """A checkpoint without its optimizer state."""

    weights: Tensors
    history: History
    validation_probabilities: np.ndarray | None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, run: Run) -> "MemberState":
        return cls(checkpoint.weights, checkpoint.history, read_validation_probabilities(run, checkpoint))


class RunMembers:
    """Reads all checkpoints eagerly under the run's lock, so that later training and pruning cannot affect it."""

    def __init__(
        self, run: Run, step: Step, models: Sequence[ModelChoice] = (), trained: "TrainedModels | None" = None
    ) -> None:
        """`trained` holds the dataset and compiled models from training, which are reused."""
        self.run, self.models, self.is_best = run, models, step == "best"
        with run.lock():
            self.catalog = run.read_catalog()
            self.metadata, self.config = run.metadata, run.config
            self.member_count = self.catalog.count_ready_members(self.config)
            self.step = run.resolve_step(step, self.catalog, self.member_count)
            checkpoints = run.read_step(self.step, self.member_count)
            self.states = {checkpoint.key: MemberState.from_checkpoint(checkpoint, run) for checkpoint in checkpoints}
        if self.is_best:
            self._check_has_validation(format_option("step", "best"))
        self.checkpoint_keys = tuple(self.states)
        self._trained, self._dataset = trained, trained.dataset if trained else None
        self._backbones = None if trained else read_backbones(run)  # read now, since the run may be deleted later
        self._progress: ProgressCallback | None = None

    @contextmanager
    def report_progress(self, progress: ProgressCallback | None) -> Iterator[None]:
        """Call `progress` during the predictions within the block."""
        self._progress = progress
        try:
            yield
        finally:
            self._progress = None

    @property
    def backbones(self) -> dict[str, Tensors]:
        return read_backbones(self.run) if self._backbones is None else self._backbones

    @property
    def notes(self) -> tuple[str, ...]:
        if self.member_count == self.config.members:
            return self.metadata.notes
        note = f"This is the ensemble of {self.member_count} members, as it was before growing."
        new_count = self.config.members - self.member_count
        return (*self.metadata.notes, f"{note} The {new_count} new members have not reached its step.")

    @property
    def has_dataset(self) -> bool:
        return self._dataset is not None

    def load_dataset(self, progress: ProgressCallback | None = None) -> Dataset:
        self._dataset = self._dataset or artifacts.reload_dataset(self.run, progress=progress)[0]
        return self._dataset

    @cached_property
    def validation_labels(self) -> np.ndarray:
        return artifacts.read_validation_labels(self.run)

    @property
    def validation_group_ids(self) -> np.ndarray:
        """Without the dataset, each example of a run that stores no group IDs is its own group."""
        if self._dataset:
            return self._dataset.validation.group_ids
        return self.run.read_file(SPLITS_FILE).get("validation_groups", np.arange(len(self.validation_labels)))

    @cached_property
    def model_specs(self) -> tuple[ModelSpec, ...]:
        if self._trained:
            return self._trained.model_specs
        get_engine().set_intra_op_threads(1)
        return load_model_specs(self.run, self.backbones, self.models)

    @cached_property
    def predictors(self) -> list[Predictor]:
        return self._trained.predictors if self._trained else list(map(Predictor, self.model_specs))

    def predict_probabilities(
        self, keys: Sequence[CheckpointKey], images: Images, cached: bool = True, precision: str = "float32"
    ) -> np.ndarray:
        members = [(self.predictors[self.config.get_model_index(key[0])], self.states[key].weights) for key in keys]
        return predict_members(members, images, len(self.metadata.data.classes), self._progress, cached, precision)

    def predict_validation(self, keys: Sequence[CheckpointKey]) -> np.ndarray:
        """Return validation probabilities, computing those that the checkpoints do not store."""
        if not len(self.validation_labels):  # each checkpoint then stores the probabilities of its held-out fold
            return np.empty((len(keys), 0, len(self.metadata.data.classes)), np.float32)
        probabilities = []
        for key in keys:
            state = self.states[key]
            if state.validation_probabilities is None:
                images = self.load_dataset().validation.images
                state.validation_probabilities = self.predict_probabilities([key], images)[0]
            probabilities.append(state.validation_probabilities)
        return np.stack(probabilities)

    def predict_held_out_fold(self, key: CheckpointKey) -> tuple[np.ndarray, np.ndarray]:
        """Return the training rows that the member of `key` did not train on, and its probabilities for them."""
        fold = select_validation_fold(self.config, self._folds, self.validation_labels, key[0])
        if fold is not None and (stored := self.states[key].validation_probabilities) is not None:
            return fold, stored
        rows = np.flatnonzero(self._folds == key[0] % self.config.folds)
        return rows, self.predict_probabilities([key], LazyRows([self.load_dataset().train.images], rows))[0]  # type: ignore[list-item]

    @cached_property
    def _folds(self) -> np.ndarray | None:
        return artifacts.read_folds(self.run)

    def _check_has_validation(self, option: str) -> None:
        if not len(self.validation_labels):
            raise InputError(
                f"{option} requires images that no member trained on, but {self.run.name} has no validation split. "
                f"Add one to the data, or train without {format_option('folds')}."
            )

    def select(self, combination: CombineOptions) -> Selection:
        unfitted = Selection(self.step, self.member_count, combination, self.checkpoint_keys)
        if not combination.needs_fitting:
            return unfitted
        option = format_option("calibrate") if combination.calibrate else format_option("combine", "greedy")
        self._check_has_validation(option)
        candidates = dict(zip(self.checkpoint_keys, self.predict_validation(self.checkpoint_keys), strict=True))
        with self.run.lock():
            fitted_selections = self.run.read_catalog().fitted
            stored = {(fitted.step, fitted.members, fitted.combination): fitted for fitted in fitted_selections}
            selection = stored.get((self.step, self.member_count, combination))
            if selection is None:
                if combination.all_checkpoints:
                    candidates |= self._predict_earlier_checkpoints()
                selection = fit_selection(unfitted, dict(sorted(candidates.items())), self.validation_labels)
                self.run.add_selection(selection)
            for key in set(selection.parts) - self.states.keys():
                self.states[key] = MemberState.from_checkpoint(self.run.read_checkpoint(*key), self.run)
        return selection

    def _predict_earlier_checkpoints(self) -> dict[CheckpointKey, np.ndarray]:
        scheduled, probabilities = self.run.read_catalog().scheduled, {}
        keys = {key for key in scheduled if key[0] < self.member_count and key[1] <= self.step}
        for key in keys - set(self.checkpoint_keys):
            is_loaded = key in self.states  # by an earlier selection
            if not is_loaded:
                self.states[key] = MemberState.from_checkpoint(self.run.read_checkpoint(*key), self.run)
            probabilities[key] = self.predict_validation([key])[0]
            if not is_loaded:
                del self.states[key]  # bounds memory, since there may be thousands
        return probabilities

    def calibrate_conformal_sets(self, selection: Selection, coverage: float) -> ConformalCalibration:
        self._check_has_validation(format_option("coverage"))
        if self.is_best:
            raise InputError(
                f"{format_option('coverage')} requires validation examples that were not used for selection, but "
                f"{format_option('step', 'best')} is selected on all of them. Omit {format_option('step')}."
            )
        labels = self.validation_labels
        rows = get_holdout_slice(len(labels)) if selection.combination.needs_fitting else slice(None)
        combined = combine(self.predict_validation(selection.parts)[:, rows], create_combiner(selection))
        threshold, group_ids = compute_conformal_threshold(combined, labels[rows], coverage), self.validation_group_ids
        return ConformalCalibration(coverage, threshold, compute_least_confidence(combined), group_ids[rows])

    @cached_property
    def _has_several_models(self) -> bool:
        return len(list_model_names(self.config)) > 1

    def format_member_name(self, key: CheckpointKey) -> str:
        """Return the member's index, plus its model and step if they are needed to distinguish it."""
        member, step = key
        model = f" {format_model_name(self.config, self.config.get_model(member))}" * self._has_several_models
        return f"{member}{model}" + (f" @ {step}" if self.config.cycles or key not in self.checkpoint_keys else "")
