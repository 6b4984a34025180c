"""`load_files` and `evaluate_files`: an ensemble of externally trained Keras models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.api.base_ensemble import BaseEnsemble
from ensemble.api.members import create_combiner
from ensemble.data import DataOptions, PreprocessingConfig, Source, Split, find_classes, load_evaluation_set
from ensemble.data.preprocessing.scale import Scale
from ensemble.engines.interface import get_engine
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.predictor import Predictor, Weights, predict_members
from ensemble.errors import InputError
from ensemble.evaluation import metrics
from ensemble.evaluation.result import Evaluation, MemberInfo
from ensemble.models.specs import UserArchitecture
from ensemble.option_fields import with_option_keywords
from ensemble.option_formatting import format_option
from ensemble.options import (
    DEFAULT_LOGS_DIRECTORY,
    CombineOptions,
    EvaluateOptions,
    LabelOptions,
    ModelFileOptions,
    PathLike,
)
from ensemble.runs.catalog import Selection
from ensemble.system import normalize_local_path

_PIXEL_RANGE_SAMPLE_SIZE = 300


@with_option_keywords(ModelFileOptions)
def load_files(options: ModelFileOptions) -> "ModelFiles":
    """Load .keras models in Keras's safe mode, to predict, evaluate and export as one ensemble."""
    return ModelFiles(options)


def evaluate_files(
    files: Sequence[PathLike], data: Source, *, logs: PathLike = DEFAULT_LOGS_DIRECTORY, **options: Any
) -> Evaluation:
    """Call `load_files` and `evaluate`, with the options of both."""
    keywords = {field.name: options.pop(field.name) for field in fields(ModelFileOptions) if field.name in options}
    return ModelFiles(ModelFileOptions(files, **keywords), Path(normalize_local_path(logs))).evaluate(data, **options)


@dataclass(frozen=True)
class _FileMember:
    model_spec: ModelSpec
    weights: Weights

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.model_spec)

    @property
    def expects_unit_range(self) -> bool:
        architecture = self.model_spec.architecture
        return isinstance(architecture, UserArchitecture) and not architecture.rescales_pixels

    def with_max_pixel(self, max_pixel: int) -> "_FileMember":
        architecture: Any = self.model_spec.architecture
        model_spec = replace(self.model_spec, architecture=replace(architecture, rescales_pixels=max_pixel == 255))
        return _FileMember(model_spec, self.weights)


class ModelFiles(BaseEnsemble):
    """The result of `load_files`. It has no validation split, so it rejects options that require one."""

    run, step = "model-files", None
    _input_paths: list[Path]

    def __init__(self, options: ModelFileOptions, logs: Path = DEFAULT_LOGS_DIRECTORY) -> None:
        self._options, self._logs, self._input_paths = options, logs, options.paths
        if not self._input_paths:
            raise InputError("Pass at least one model file.")
        from ensemble.engines.tensorflow.user_models import load_model_file
        from ensemble.export.formats import read_exported_classes

        get_engine().set_intra_op_threads(1)
        self._members = [_FileMember(*load_model_file(path)) for path in self._input_paths]
        exported_classes = [read_exported_classes(path) for path in self._input_paths]
        for index, classes in enumerate(exported_classes):
            if max_pixel := 255 if classes else options.max_pixel:  # this package's exports take 0..255
                self._members[index] = self._members[index].with_max_pixel(max_pixel)
        first = self._members[0].model_spec
        _require_same_value("image shape", {member.model_spec.shape for member in self._members})
        _require_same_value("number of outputs", {member.model_spec.num_classes for member in self._members})
        names = tuple(map(str, options.classes or ())) or _require_same_value("classes", set(exported_classes) - {None})
        self._class_names: tuple[str, ...] | None = names
        if self._class_names and not len(self._class_names) == len(set(self._class_names)) == first.num_classes:
            raise InputError(f"{format_option('classes')} must name each of the {first.num_classes} outputs once.")
        self.classes = self._class_names or tuple(map(str, range(first.num_classes)))
        configs = set(map(_read_exported_preprocessing, self._input_paths)) - {None}
        self._preprocessing = _require_same_value("preprocessing", configs) or PreprocessingConfig(*first.shape)
        self.notes = tuple(self._iter_notes())

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"ModelFiles({', '.join(map(str, self._input_paths))})"

    def _select_members(self, options: CombineOptions, coverage: float | None = None) -> tuple[Selection, None]:
        if options.needs_fitting or coverage is not None:
            raise InputError(
                f"Model files have no validation split, which {format_option('combine', 'greedy')}, "
                f"{format_option('calibrate', True)} and {format_option('coverage')} require."
            )
        return Selection(0, len(self), options, ()), None  # without checkpoints: every file is always selected

    def _predict_members(self, selection: Selection, images: np.ndarray) -> np.ndarray:
        return _predict_probabilities(self._members, images)

    def _list_models(self, selection: Selection) -> list[tuple[str, ModelSpec, Weights]]:
        return [(member.model_spec.name, member.model_spec, member.weights) for member in self._members]

    def _get_report_options(self, options: EvaluateOptions) -> tuple[dict[str, Any], dict[str, Any]]:
        normalized = {"model_file": self._input_paths, "classes": _format_classes(self._options.classes)}
        return {}, self._options.get_non_default() | normalized | options.get_non_default()

    def _evaluate_data(self, options: EvaluateOptions) -> tuple[Evaluation, Selection]:
        """Assume Keras's class order for this data, unless the files or `classes` name the outputs."""
        selection, _ = self._select_members(options, options.coverage)
        data_options = DataOptions(**options.to_subset(LabelOptions).get_non_default())
        if options.data is None:
            raise InputError(f"Model files do not include a dataset. Pass {format_option('data')}.")
        classes = self._class_names or find_classes(options.data, data_options)
        if len(classes) != len(self.classes):
            raise InputError(
                f"The data has {len(classes)} classes, and the models have {len(self.classes)} outputs. "
                f"Name the outputs with {format_option('classes')}."
            )
        loaded = load_evaluation_set(
            options.data,
            self._preprocessing,
            classes,
            None,
            split=options.split,
            options=data_options,
            adapt=options.adapt,
            progress=options.progress,
        )
        examples, probabilities = loaded.split, _predict_probabilities(self._members, loaded.split.images)
        order = self._class_names or _infer_keras_class_order(classes, examples)
        probabilities = probabilities[..., [order.index(name) for name in classes]]
        for member, predicted in zip(self._members, probabilities.argmax(axis=2), strict=True):
            self._check_pixel_range_and_class_order(member, predicted, examples, classes, order)
        notes = ["Model files do not record their training data, so no image was excluded."]
        if order != classes:
            notes.append(f"The outputs are assumed to be in Keras's class order: {', '.join(order)}.")
        evaluation = Evaluation(
            run=self.run,
            step=None,
            split=options.split or "data",
            classes=classes,
            members=tuple(MemberInfo(i, str(path), None, path.name) for i, path in enumerate(self._input_paths)),
            probabilities=probabilities,
            examples=examples,
            combiner=create_combiner(selection),
            notes=(*notes, *loaded.notes),
        )
        return evaluation, selection

    def _check_pixel_range_and_class_order(
        self, member: _FileMember, predicted: np.ndarray, examples: Split, classes: Sequence[str], order: Sequence[str]
    ) -> None:
        """Raise InputError if another pixel range or class order is significantly better. A file records neither."""
        name, labels, count = member.model_spec.name, examples.labels, len(classes)
        is_correct = metrics.score_best_class_order(predicted, labels, count)
        if member.expects_unit_range and not self._options.max_pixel:
            rows = np.arange(len(labels))[:: math.ceil(len(labels) / _PIXEL_RANGE_SAMPLE_SIZE)]
            predicted_255 = _predict_probabilities([member.with_max_pixel(255)], examples.images[rows])[0].argmax(
                axis=1
            )
            is_correct_255 = metrics.score_best_class_order(predicted_255, labels[rows], count)
            if metrics.is_better_by_sign_test(is_correct_255, is_correct[rows]):
                raise InputError(
                    f"{name} does not record its input range, and is much more accurate on 0..255 than on 0..1. "
                    f"Pass {format_option('max_pixel', 255)} or {format_option('max_pixel', 1)}."
                )
        if not self._class_names and metrics.is_better_by_sign_test(is_correct, predicted == labels):
            best_order = metrics.find_best_class_order(predicted, labels, count)
            likely_order = _format_classes([classes[best_order[classes.index(label)]] for label in order])
            raise InputError(
                f"The outputs of {name} are not in Keras's class order for this data. "
                f"Pass the class order used in training, which appears to be {format_option('classes', likely_order)}."
            )

    def _iter_notes(self) -> Iterator[str]:
        if not self._class_names:
            yield f"The files have no class names, so outputs are numbered. Name them with {format_option('classes')}."
        if not self._options.max_pixel and any(member.expects_unit_range for member in self._members):
            yield f"Models without rescaling get pixels in 0..1. For 0..255, pass {format_option('max_pixel', 255)}."


def _format_classes(classes: Sequence[object] | None) -> str | None:
    return None if classes is None else ",".join(map(str, classes))


def _predict_probabilities(members: Sequence[_FileMember], images: Any) -> np.ndarray:
    pairs = [(member.predictor, member.weights) for member in members]
    return predict_members(pairs, images, members[0].model_spec.num_classes)


def _require_same_value(description: str, values: set[Any]) -> Any:
    if len(values) > 1:
        received = " and ".join(sorted(map(str, values)))
        raise InputError(f"The models must have the same {description}, but have {received}.")
    return next(iter(values), None)


def _infer_keras_class_order(classes: tuple[str, ...], examples: Split) -> tuple[str, ...]:
    """Keras sorts class directories as strings, so 10 precedes 2. Labels in arrays and tables keep their order."""
    directories = Path(examples.sources[0]).parts[:-1]
    return tuple(sorted(classes)) if classes[examples.labels[0]] in directories else classes


def _read_exported_preprocessing(path: Path) -> PreprocessingConfig | None:
    from ensemble.export.description import get_description_path, is_unchanged_export, read_description

    values = read_description(get_description_path(path)).get("preparation_values")
    if not (values and is_unchanged_export(path)):
        return None
    return PreprocessingConfig(**values | {"scale": values["scale"] and Scale(**values["scale"])})
