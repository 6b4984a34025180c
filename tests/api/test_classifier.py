import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from data.synthetic_images import create_photos
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import load_mnist

import ensemble

IMAGES, LABELS = load_mnist().train.images[:300, ..., 0], load_mnist().train.labels[:300]
FAST_OPTIONS = {"model": "softmax", "members": 1, "steps": 60, "save_every": 60}
STORED_ESTIMATORS = Path(__file__).parents[1] / "stored_estimators"
pytestmark = pytest.mark.usefixtures("working_directory")


def test_sklearn_cross_validation_grid_search_and_pipeline_leave_no_files(working_directory, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory))
    rows, labels = load_digits(return_X_y=True)
    classifier = ensemble.Classifier(**FAST_OPTIONS)
    assert is_classifier(classifier) and clone(classifier).get_params() == classifier.get_params()
    assert cross_val_score(make_pipeline(StandardScaler(), classifier), rows, labels, cv=2).min() > 0.6
    search = GridSearchCV(classifier, {"steps": np.array([1, 60])}, cv=2, scoring="neg_log_loss").fit(rows, labels)
    assert search.best_params_ == {"steps": 60} and search.score(rows, labels) > -1
    assert not list(working_directory.iterdir()) and not capsys.readouterr().out


@pytest.mark.parametrize(
    "names", [np.arange(12, dtype=np.int16) * -3, np.array([*"aAbBcCdD", "", "nan", "1", "01"]), np.arange(12) < 5]
)
def test_predict_preserves_label_values_and_dtype(names):
    class_indices = np.arange(240) % 12
    images = np.random.default_rng(0).integers(0, 30, (240, 4, 4), np.uint8)
    images.reshape(240, 16)[np.arange(240), class_indices] = 255
    predicted = ensemble.Classifier(**FAST_OPTIONS).fit(images, names[class_indices]).predict(images)
    assert predicted.dtype == names.dtype and np.array_equal(predicted, names[class_indices])


def create_upsampled_images():
    """Return 16x16 images and their 48x48 versions, whose 16x16 thumbnails would equal them."""
    thumbnails = np.random.default_rng(0).integers(0, 256, (20, 16, 16), np.uint8)
    return thumbnails, thumbnails.repeat(3, axis=1).repeat(3, axis=2)


def test_pickle_preserves_predictions_and_contains_no_training_image():
    thumbnails, images = create_upsampled_images()
    fitted = ensemble.Classifier(**FAST_OPTIONS | {"members": 2}).fit(images, np.arange(20) % 2)
    pickled = pickle.dumps(fitted)
    assert np.array_equal(pickle.loads(pickled).predict_proba(images), fitted.predict_proba(images))
    assert not any(image[0].tobytes() in pickled for image in (*thumbnails, *images))


def test_format_2_pickle_predicts_and_drops_its_thumbnails():
    """The estimator was fitted on `create_upsampled_images` with alternating labels."""
    thumbnails, images = create_upsampled_images()
    stored = (STORED_ESTIMATORS / "version-2.pickle").read_bytes()
    expected = np.loadtxt(STORED_ESTIMATORS / "version-2-probabilities.txt")
    repickled = pickle.dumps(pickle.loads(stored))
    assert thumbnails[0].tobytes() in stored and not any(thumbnail.tobytes() in repickled for thumbnail in thumbnails)
    for content in (stored, repickled):
        np.testing.assert_allclose(pickle.loads(content).predict_proba(images), expected, atol=1e-5)


def test_dataframe_columns_must_match_those_of_fit():
    rows, labels = load_digits(return_X_y=True)
    frame = pd.DataFrame(rows).add_prefix("pixel")
    fitted = pickle.loads(pickle.dumps(ensemble.Classifier(**FAST_OPTIONS).fit(frame, labels)))
    assert fitted.feature_names_in_.tolist() == list(frame.columns)
    assert fitted.score(frame, labels) == fitted.score(rows, labels) > 0.6
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(frame[sorted(frame.columns)])
    with pytest.raises(ValueError, match=r"Unseen in fit: \['label'\]. Missing from X: \['pixel0'\]"):
        fitted.predict(frame.rename(columns={"pixel0": "label"}))

    numbered = pd.DataFrame(rows)
    assert not hasattr(fitted.fit(numbered, labels), "feature_names_in_")
    assert fitted.score(numbered.rename(columns=lambda column: column + 1), labels) > 0.6
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(numbered.iloc[:, ::-1])


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels last", "channels first"])
def test_axis_order_must_match_that_of_fit(axes, is_flat):
    images = create_photos(30, 24) // 4
    images[0::2, ..., 0] += 150
    images[1::2, ..., 2] += 150
    images = images.transpose(axes)
    rows = images.reshape(30, -1)
    fitted = ensemble.Classifier(**FAST_OPTIONS).fit(rows if is_flat else images, np.arange(30) % 2)
    assert np.array_equal(fitted.predict_proba(rows), fitted.predict_proba(images))
    assert fitted.score(images, np.arange(30) % 2) > 0.8
    with pytest.raises(ValueError, match="axis order"):
        fitted.predict(images.transpose(0, 3, 2, 1))


def test_pixel_range_from_fit_applies_to_every_batch():
    fitted = ensemble.Classifier(**FAST_OPTIONS).fit(IMAGES.astype(float), LABELS)
    dark = IMAGES[:1] / 255
    single, batched = fitted.predict_proba(dark), fitted.predict_proba(np.concatenate([dark, IMAGES[:5]]))
    np.testing.assert_allclose(single[0], batched[0], atol=1e-6)


def test_explicit_checkpoints_and_logs_directories_are_kept():
    ensemble.Classifier(**FAST_OPTIONS, checkpoints="runs", logs="curves").fit(IMAGES, LABELS)
    assert ensemble.load(checkpoints="runs").step == 60 and Path("curves/run-1").is_dir()


def test_invalid_calls_raise_descriptive_errors():
    classifier = ensemble.Classifier(**FAST_OPTIONS)
    with pytest.raises(NotFittedError):
        classifier.predict(IMAGES)
    with pytest.raises(ValueError, match="no parameter 'step'"):
        classifier.set_params(step=1)
    with pytest.raises(ValueError, match="continuous"):
        classifier.fit(IMAGES, LABELS / 3)
    with pytest.raises(ValueError, match="shaped"):
        classifier.fit(IMAGES, LABELS).predict(IMAGES[:, :9])
