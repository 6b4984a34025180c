"""External Keras models: the class order and pixel range are inferred correctly, or the model is rejected."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import run_cli, run_cli_json

import ensemble
from ensemble.engines.tensorflow.backend import keras
from ensemble.evaluation import metrics

CLASS_NAMES = ["1", "2", "10"]


@pytest.fixture(autouse=True)
def images(working_directory):
    """Each class has one bright channel."""
    noise = np.random.default_rng(0).integers(20, 60, (3, 12, 8, 8, 3), np.uint8)
    for channel, name in enumerate(CLASS_NAMES):
        Path("set", name).mkdir(parents=True)
        noise[channel, ..., channel] += 150
        for index, pixels in enumerate(noise[channel]):
            Image.fromarray(pixels).save(f"set/{name}/{index}.png")
    return noise


def save_model(order, bias=(0, 0, 0), path="model.keras"):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)])
    model.set_weights([np.eye(3)[:, [CLASS_NAMES.index(name) for name in order]], np.array(bias)])
    model.save(path)
    return path


def test_class_order_is_lexicographic_for_directories_and_numeric_for_arrays(images):
    keras_order = keras.utils.image_dataset_from_directory("set", verbose=False).class_names
    assert keras_order != CLASS_NAMES
    assert run_cli_json("evaluate", model_file=save_model(keras_order), data="set")["ensemble"]["accuracy"] == 1
    arrays = images.reshape(-1, 8, 8, 3), np.repeat([1, 2, 10], 12)
    assert ensemble.evaluate_files([save_model(CLASS_NAMES)], arrays).accuracy == 1


@pytest.mark.parametrize("order", ["1,2,10", "10,2,1"])
def test_non_keras_class_order_requires_classes_option(order):
    options = {"model_file": save_model(order.split(",")), "data": "set"}
    result = run_cli("evaluate", **options)
    assert result.exit_code == 2 and f"--classes {order}" in result.stderr
    assert run_cli_json("evaluate", **options, classes=order)["ensemble"]["accuracy"] == 1


def test_model_with_0_to_255_inputs_requires_max_pixel():
    path = save_model(sorted(CLASS_NAMES), bias=(9, 0, 0))
    with pytest.raises(ensemble.InputError, match="max_pixel=255"):
        ensemble.evaluate_files([path], "set")
    assert ensemble.evaluate_files([path], "set", max_pixel=255).accuracy == 1


@pytest.mark.parametrize(
    ("class_count", "class_size", "signal"), [(2, 20, 0), (10, 10, 0), (100, 2, 0.3), (5, 200, 0.1)]
)
def test_low_accuracy_is_not_mistaken_for_a_wrong_class_order(class_count, class_size, signal):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(class_count), class_size)
    for _ in range(50):
        predicted = np.where(
            random.random(len(labels)) < signal, labels, random.integers(class_count, size=len(labels))
        )
        is_correct = metrics.score_best_class_order(predicted, labels, class_count)
        assert not metrics.is_better_by_sign_test(is_correct, predicted == labels)


def test_model_files_predict_and_export_with_embedded_class_names(images):
    files = [save_model(CLASS_NAMES, path="a.keras"), save_model(CLASS_NAMES, (0.1, 0, 0), "b.keras")]
    assert run_cli_json("predict", "set/10/0.png", model_file=files)["predictions"][0]["label"] == "2"
    for out in ("both.keras", "both.onnx"):
        assert run_cli("export", model_file=files, classes="1,2,10", out=out).exit_code == 0
    expected = ensemble.load_files(files).predict(images[2]).probabilities
    session = onnxruntime.InferenceSession("both.onnx")
    np.testing.assert_allclose(session.run(None, {"images": images[2].astype("f")})[0], expected, atol=1e-6)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASS_NAMES
    moved = ensemble.load_files(Path("both.keras").rename("moved.keras")).predict(images[2])
    np.testing.assert_allclose(moved.probabilities, expected, atol=1e-6)
    assert set(moved.labels) == {"10"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["export", "--out", "model.keras", "--force"], "the input"),
        (["predict", "set", "--calibrate"], "no validation split"),
        (["predict", "set", "--run", "one"], "instead of a run"),
        (["predict", "set", "--classes", "a,a,b"], "each of the 3 outputs once"),
        (["evaluate"], "Pass --data"),
    ],
)
def test_unsupported_options_are_rejected(arguments, cause):
    result = run_cli(*arguments, model_file=save_model(CLASS_NAMES))
    assert result.exit_code == 2 and cause in result.stderr
