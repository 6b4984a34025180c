"""`Classifier`: a scikit-learn estimator. It has no base class, so that scikit-learn is optional."""

import tempfile
from contextlib import closing
from dataclasses import fields
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, Self

import numpy as np

from ensemble.api.ensemble import Ensemble, load
from ensemble.api.train import train_and_report, train_with_listener
from ensemble.data.image_sources import find_layout
from ensemble.data.migration import migrate_classifier_state
from ensemble.errors import InputError
from ensemble.options import DataOptions, TrainOptions
from ensemble.reporting.terminal.console import create_api_console
from ensemble.reporting.terminal.progress import ConsoleListener
from ensemble.runs.artifacts import ARRAYS_FILE
from ensemble.runs.run import SPLITS_FILE

_EXCLUDED_OPTIONS = {"data", "test_data", "label_column", "group_column", "group_pattern"}  # `fit` takes arrays
_EXCLUDED_OPTIONS |= {"resume", "restore_step", "as_", "init_from"}  # and starts a new run
_DEFAULTS = {field.name: field.default for field in fields(TrainOptions) if field.name not in _EXCLUDED_OPTIONS}
_DEFAULTS |= {"checkpoints": None, "logs": None, "quiet": True}


class Classifier:
    """An estimator with the parameters of `train`. It keeps no files unless `checkpoints` or `logs` is set."""

    _columns: list[Any] | None = None

    def __init__(self, **parameters: Any) -> None:
        if unknown := parameters.keys() - _DEFAULTS.keys():
            raise TypeError(f"Classifier has no parameter {min(unknown)!r}.")
        vars(self).update(_DEFAULTS | parameters)

    __init__.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in _DEFAULTS.items()]
    )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - _DEFAULTS.keys():
            raise InputError(f"Classifier has no parameter {min(unknown)!r}.")
        vars(self).update(parameters)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X`, which holds images or flattened images, and the labels `y`."""
        images, (classes, codes) = _to_numeric_array(X), np.unique(np.ravel(y), return_inverse=True)
        if len(images) != len(codes):
            raise InputError(f"X has {len(images)} images and y has {len(codes)} labels. The counts must be equal.")
        if classes.dtype.kind == "f" and (classes != np.rint(classes)).any():
            raise InputError("y must contain class labels, but it has continuous or missing values.")
        scale = _infer_value_range(images)
        pixels = _to_uint8(images, scale)
        test_rows = [np.argmax(codes == np.bincount(codes).argmax())]  # a placeholder, since the caller evaluates
        with tempfile.TemporaryDirectory() as temp_directory:
            trained = self._train(((pixels, codes), (pixels[test_rows], codes[test_rows])), temp_directory)
            self._files = _read_inference_files(trained)
        self._ensemble: Ensemble | None = trained
        self._scale, self.classes_, self.n_features_in_ = scale, classes, images[0].size
        self._layout = find_layout(pixels, DataOptions(image_size=self.get_params()["image_size"]).image_size)
        self._columns = _get_columns(X)
        return self

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names of `X` in `fit`. As in scikit-learn, it is defined only if they are all strings."""
        if not _is_feature_name_list(self._columns):
            raise AttributeError("feature_names_in_ is defined only after `fit` on a DataFrame with string columns.")
        return np.array(self._columns, object)

    def _train(self, data: Any, temp_directory: str) -> Ensemble:
        keywords = self.get_params()
        # A grid search passes NumPy scalars.
        keywords |= {name: value.item() for name, value in keywords.items() if isinstance(value, np.generic)}
        has_logs = keywords["logs"] is not None
        keywords |= {name: Path(temp_directory, name) for name in ("checkpoints", "logs") if keywords[name] is None}
        options, console = TrainOptions(data, **keywords), create_api_console(keywords["quiet"])
        if has_logs:
            return train_and_report(options, console)
        with closing(ConsoleListener(console)) as listener:
            return train_with_listener(options, listener)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities with columns in the order of `classes_`."""
        ensemble = self._get_ensemble()
        _validate_columns(_get_columns(X), self._columns)
        images = self._reshape_images(_to_numeric_array(X))
        # As uint8, a very dark batch could be mistaken for binary images.
        pixels = _to_uint8(images, self._scale) / np.float32(255)
        predictions = ensemble.predict(pixels, adapt=False)
        for index, reason in predictions.errors.items():
            raise InputError(f"Image {index} cannot be classified: {reason}.")
        probabilities = predictions.probabilities.astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def _reshape_images(self, images: np.ndarray) -> np.ndarray:
        """Apply the layout of `fit`. Only flattening and axes of length 1 may differ, since they reorder no value."""
        shape, channels_first = self._layout
        axes, expected_axes = ([length for length in dims if length != 1] for dims in (images.shape[1:], shape))
        is_layout_unknown = len(expected_axes) == 1 and len(axes) == 2  # flat rows in format 2; one channel
        if images[0].size != self.n_features_in_ or not (len(axes) <= 1 or axes == expected_axes or is_layout_unknown):
            raise InputError(
                f"The images of X are shaped {images.shape[1:]}, and those of `fit` were {shape}. "
                f"Pass that shape and axis order, or flat rows of {self.n_features_in_} values."
            )
        images = images.reshape(-1, *shape)
        return images.transpose(0, 2, 3, 1) if channels_first else images

    def predict(self, X: Any) -> np.ndarray:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        return float(np.average(self.predict(X) == np.ravel(y), weights=sample_weight))

    def _get_ensemble(self) -> Ensemble:
        if not hasattr(self, "classes_"):
            raise _get_not_fitted_error_class()("This Classifier is not fitted yet. Call `fit` first.")
        if self._ensemble is None:
            with tempfile.TemporaryDirectory() as temp_directory:
                for name, content in self._files.items():
                    path = Path(temp_directory, "fitted", name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                self._ensemble = load("fitted", model=self.get_params()["model"], checkpoints=temp_directory)
        return self._ensemble

    def __getstate__(self) -> dict[str, Any]:
        """Store the run's files instead of the compiled models, which cannot be pickled."""
        return {name: None if name == "_ensemble" else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_classifier_state(state, SPLITS_FILE))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        target_tags, input_tags = TargetTags(required=True), InputTags(three_d_array=True)
        return Tags("classifier", target_tags, classifier_tags=ClassifierTags(), input_tags=input_tags)

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in self.get_params().items() if value is not _DEFAULTS[name])
        return f"Classifier({', '.join(changed)})"


def _read_inference_files(trained: Ensemble) -> dict[str, bytes]:
    """Return the contents of the files that prediction needs, which excludes the training images."""
    run, keys = trained._members.run, trained._members.checkpoint_keys
    paths = [path for path in run.directory.iterdir() if path.is_file() and path.name != ARRAYS_FILE]
    paths += [run.get_path(*key) for key in keys]
    return {path.relative_to(run.directory).as_posix(): path.read_bytes() for path in paths}


def _get_columns(X: Any) -> list[Any] | None:
    # An Arrow table's `columns` holds the data.
    return next((list(getattr(X, name)) for name in ("column_names", "columns") if hasattr(X, name)), None)


def _is_feature_name_list(columns: list[Any] | None) -> bool:
    return columns is not None and all(isinstance(column, str) for column in columns)


def _validate_columns(columns: list[Any] | None, expected: list[Any] | None) -> None:
    """Raise InputError if `columns` reorders `expected`, or if both hold feature names that differ."""
    if columns is None or expected is None or columns == expected:
        return
    message = "The feature names should match those that were passed during fit.\n"
    unseen, missing = set(columns) - set(expected), set(expected) - set(columns)
    if not unseen and not missing:
        raise InputError(f"{message}Feature names must be in the same order as they were in fit.")
    if _is_feature_name_list(columns) and _is_feature_name_list(expected):
        raise InputError(f"{message}Unseen in fit: {sorted(unseen)[:5]}. Missing from X: {sorted(missing)[:5]}.")


def _to_numeric_array(images: Any) -> np.ndarray:
    array = np.asarray(images.toarray() if hasattr(images, "toarray") else images)
    if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size or not np.isfinite(array).all():
        raise InputError(f"X must hold images as finite numbers, but is {array.dtype} shaped {array.shape}.")
    return array


def _infer_value_range(images: np.ndarray) -> tuple[float, float]:
    """Return the values that map to black and white. An earlier pipeline step may produce any range."""
    low, high = float(images.min()), float(images.max())
    if low >= 0 and high <= 1:
        return 0, 1
    if images.dtype == np.uint8 or (low >= 0 and 127 < high <= 255):
        return 0, 255
    black, white = np.percentile(images, [0.1, 99.9])  # standardization turns rarely nonzero pixels into outliers
    return (float(black), float(white)) if black < white else (low, max(high, low + 1))


def _to_uint8(images: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    low, high = scale
    if images.dtype == np.uint8 and scale == (0, 255):
        return images
    return np.asarray(np.rint((images.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255), np.uint8)


def _get_not_fitted_error_class() -> type[Exception]:
    try:
        from sklearn.exceptions import NotFittedError
    except ImportError:
        return InputError
    return NotFittedError
