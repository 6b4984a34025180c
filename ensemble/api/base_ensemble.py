"""`predict`, `evaluate` and `export`, shared by a run's members and by model files."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ensemble.api import provenance
from ensemble.api.members import create_combiner
from ensemble.checkpoint.files import check_writable, make_directory, open_atomic
from ensemble.data import PreprocessingConfig, stream_images
from ensemble.data.dataset import SkippedExample, format_skipped_examples
from ensemble.data.readers.dispatch import read_images
from ensemble.data.readers.file_tables import is_pixel_table
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.predictor import Weights
from ensemble.errors import InputError
from ensemble.evaluation.predictions import Predictions, compute_ood_auroc, join_predictions
from ensemble.evaluation.result import Evaluation
from ensemble.evaluation.shift import ConformalCalibration
from ensemble.export.description import generate_usage_code
from ensemble.export.overwrite_policy import check_overwrite, is_recorded_output, record_output
from ensemble.option_fields import with_method_option_keywords
from ensemble.option_formatting import format_option, format_shell_command, use_shell_syntax
from ensemble.options import CombineOptions, EvaluateOptions, ExportOptions, PathLike, PredictOptions
from ensemble.reporting.encoding import build_file_stem, escape_line
from ensemble.reporting.prediction_writers import CsvWriter, JsonWriter, PredictionWriter, is_unedited_prediction_file
from ensemble.reporting.submission import SampleSubmission, SubmissionWriter
from ensemble.runs.catalog import Selection

_CUSTOM_LAYERS_WARNING = (
    "A .keras file with custom layers needs their code to load. SavedModel, LiteRT and ONNX do not."
)


class BaseEnsemble(ABC):
    run: str
    step: int | None
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    _preprocessing: PreprocessingConfig
    _input_paths: Sequence[PathLike]  # no output may replace these
    _logs: Path

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _select_members(
        self, options: CombineOptions, coverage: float | None = None
    ) -> tuple[Selection, ConformalCalibration | None]:
        """Return the members to combine, and the conformal calibration for `coverage`."""

    @abstractmethod
    def _predict_members(self, selection: Selection, images: np.ndarray) -> np.ndarray:
        """Return probabilities shaped (members, images, classes)."""

    @abstractmethod
    def _list_models(self, selection: Selection) -> list[tuple[str, ModelSpec, Weights]]:
        """Return the display name, model specification and weights of each selected member."""

    @abstractmethod
    def _evaluate_data(self, options: EvaluateOptions) -> tuple[Evaluation, Selection]:
        """Apply every option except `unfamiliar` and `report`."""

    @abstractmethod
    def _get_report_options(self, options: EvaluateOptions) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the options that locate the run, and the options that identify this report."""

    @property
    def _output_header(self) -> dict[str, Any]:
        """The first keys of the JSON files that this ensemble writes."""
        return {"run": self.run, "step": self.step, "classes": self.classes}

    @with_method_option_keywords(PredictOptions)
    def predict(self, options: PredictOptions) -> Predictions:
        """Classify image files, directories, a CSV or .npy file, or an array of one or more images.

        An unreadable image is listed in `errors` and has no label. Raise InputError if no image is readable.
        """
        predictions = join_predictions(list(self.predict_batches(**vars(options))))
        skipped = [SkippedExample(predictions.sources[index], reason) for index, reason in predictions.errors.items()]
        if len(skipped) == len(predictions):
            raise InputError(format_skipped_examples(skipped))
        if skipped:
            reasons = escape_line(format_skipped_examples(skipped))
            warnings.warn(f"Skipped images: {len(skipped):,}. {reasons}", stacklevel=3)
        return predictions

    @with_method_option_keywords(PredictOptions)
    def predict_batches(self, options: PredictOptions) -> Iterator[Predictions]:
        """Like `predict`, but yield a few thousand images at a time, in bounded memory."""
        batches = self._generate_predictions(options, *self._select_members(options, options.coverage))
        return batches if options.out is None else self._write_predictions(batches, Path(options.out), options)

    def _generate_predictions(
        self, options: PredictOptions, selection: Selection, calibration: ConformalCalibration | None
    ) -> Iterator[Predictions]:
        combiner, threshold = create_combiner(selection), calibration.threshold if calibration else None
        uncertain_count = image_count = 0
        for batch in stream_images(options.images, self._preprocessing, adapt=options.adapt, keep_going=True):
            probabilities = self._predict_members(selection, batch.images)
            errors = {index: reason for index, reason in enumerate(batch.errors) if reason}
            probabilities[:, list(errors)] = float("nan")
            result = Predictions(self.classes, batch.sources, probabilities, batch.adapted, combiner, threshold, errors)
            if calibration:
                uncertain_count += calibration.count_uncertain(result.probabilities)
                image_count += len(result) - len(errors)
                result = replace(result, notes=calibration.describe_limits(uncertain_count, image_count))
            yield result

    def _write_predictions(
        self, batches: Iterator[Predictions], out: Path, options: PredictOptions
    ) -> Iterator[Predictions]:
        """Yield `batches` while writing them. `out` is replaced atomically after the last batch."""
        images = options.images
        inputs = [images] if isinstance(images, str | os.PathLike) else images
        paths = [os.fspath(path) for path in inputs] if len(inputs) and isinstance(inputs[0], str | os.PathLike) else []
        protected = list(self._input_paths)
        protected += [f"{path}.json" for path in self._input_paths if os.fspath(path).endswith(".keras")]
        # Of a directory's CSV and JSON files, only tables of pixels are read.
        protects_directories = out.is_file() and is_pixel_table(str(out.absolute()))
        protected += [path for path in paths if protects_directories or not Path(path).is_dir()]
        submission = None
        if options.submission:
            splits = [split for path in paths or [images] for split in read_images(path, self._preprocessing.shape)]
            names, sources = [split.name for split in splits], [source for split in splits for source in split.sources]
            submission = SampleSubmission(Path(options.submission), self.classes, names, sources)
            protected.append(options.submission)

        def is_replaceable(path: Path) -> bool:
            """A matching format only shows that `path` is not input data, so replacing it still requires `force`."""
            if submission:
                return options.force and submission.matches_file(path)
            return is_recorded_output(path) or (options.force and is_unedited_prediction_file(path))

        check_overwrite(out, is_replaceable, protected, options.force)
        make_directory(out.absolute().parent)
        with open_atomic(out, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer: PredictionWriter
            if submission:
                writer = SubmissionWriter(file, submission)
            else:
                writer = CsvWriter(file) if out.suffix.lower() == ".csv" else JsonWriter(file, self._output_header)
            for batch in batches:
                writer.add(batch)
                yield replace(batch, notes=(*batch.notes, *submission.notes)) if submission else batch
            writer.finish()
            file.flush()
            check_overwrite(out, is_replaceable, protected, options.force)  # `out` may have been edited meanwhile
            if not submission:
                record_output(Path(file.name))

    @with_method_option_keywords(EvaluateOptions)
    def evaluate(self, options: EvaluateOptions) -> Evaluation:
        """Score the ensemble on `data`, or on a split of its run's data, by default the test split."""
        if options.report:
            check_writable(self._logs)
        evaluation, selection = self._evaluate_data(options)
        if options.unfamiliar is not None:
            if evaluation.judges is not None:
                raise create_out_of_fold_error(format_option("unfamiliar"))
            batches = stream_images(options.unfamiliar, self._preprocessing, adapt=False)
            unfamiliar = np.concatenate([self._predict_members(selection, batch.images) for batch in batches], axis=1)
            auroc = compute_ood_auroc(evaluation.probabilities, unfamiliar, evaluation.combiner)
            evaluation = replace(evaluation, unfamiliar=auroc)
        return self._add_report(evaluation, options) if options.report else evaluation

    def _add_report(self, evaluation: Evaluation, options: EvaluateOptions) -> Evaluation:
        from ensemble.reporting.html.report import write_report

        run_options, report_options = self._get_report_options(options)
        path = self._logs / self.run / f"{_build_report_stem(evaluation, report_options)}.html"
        versions, training = provenance.get_library_versions(), evaluation.training
        summary = {"Evaluated with": ", ".join(map(" ".join, versions.items()))}
        additions = {
            "command": format_shell_command("evaluate", **run_options, **report_options),
            "versions": versions,
            "summary": evaluation.provenance.get("summary", {}) | summary,
        }
        evaluation = replace(evaluation, report=path, provenance={**evaluation.provenance, **additions})
        # A report shows shell commands, unless the run's data is arrays, which only Python can pass.
        with nullcontext() if training and not isinstance(training.options["data"], str) else use_shell_syntax():
            write_report(evaluation, path)
        return evaluation

    @with_method_option_keywords(ExportOptions)
    def export(self, options: ExportOptions) -> Path:
        """Write the ensemble, or one member, as one model. Return the path of its JSON description."""
        from ensemble.export.formats import build_ensemble_model, check_export_path, infer_format, write_model

        if options.member is not None and not 0 <= options.member < len(self):
            raise InputError(f"There is no member {options.member}. The members are 0 to {len(self) - 1}.")
        if options.member is not None and options.to_subset(CombineOptions).get_non_default():
            raise InputError(f"{format_option('member')} exports one member, so it accepts no combining options.")
        out, preprocessing = Path(options.out), self._preprocessing
        format = options.format or infer_format(out)
        check_export_path(out, format, self._input_paths, options.force)
        selection, _ = self._select_members(options)
        models, combiner = self._list_models(selection), create_combiner(selection)
        models = models if options.member is None else [models[options.member]]
        description = self._output_header | {
            "format": format,
            "members": [name for name, _, _ in models],
            "combine": asdict(combiner),
            "input": {"shape": [None, *preprocessing.shape], "dtype": "float32", "range": [0, 255]},
            "output": "probabilities, in the order of the classes",
            "preparation": preprocessing.describe_steps(),
            "scale": preprocessing.scale and asdict(preprocessing.scale),
            "preparation_values": asdict(preprocessing),
            "usage": generate_usage_code(out, format, preprocessing),
        }
        if format == "keras" and self.step is not None and not all(spec.is_stock for _, spec, _ in models):
            warnings.warn(_CUSTOM_LAYERS_WARNING, stacklevel=3)
        return write_model(build_ensemble_model([model[1:] for model in models], combiner), out, format, description)


def create_out_of_fold_error(subject: str) -> InputError:
    return InputError(
        f"{subject} applies to the whole ensemble, but out-of-fold predictions use only some members per image. "
        f"Pass held-out images with {format_option('data')}."
    )


def _build_report_stem(evaluation: Evaluation, options: Mapping[str, Any]) -> str:
    """Return a stem that is unique to the options and examples, so that no report overwrites a different one."""
    named_options = {
        name: options.get(name) for name in ("combine", "max_members", "all_checkpoints", "calibrate", "split")
    }
    rule, max_members, all_checkpoints, calibrate, _ = named_options.values()
    name_parts = ["report", evaluation.step, evaluation.split, rule != "mean" and rule, max_members]
    name_parts += [all_checkpoints and "all", calibrate and "calibrated"]
    hashed = [part for item in sorted(options.items()) if item[0] not in named_options for part in item]
    return build_file_stem(name_parts, hashed and [*hashed, Path.cwd(), evaluation.examples.keys, evaluation.labels])
