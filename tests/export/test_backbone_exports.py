import numpy as np
import onnxruntime
import pytest
from models.tiny_backbones import write_tiny_backbones

import ensemble
from ensemble.engines.tensorflow.backend import keras, tf

MODELS = ["mobilenet/block2", "mobilenet/block3+block4", "dinov2@28/block2+pooled", "convnext@32/block2", "cnn2"]
MODELS += ["mobilenet@40/block6+pooled"]
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 20, 24, 3), np.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        options = {"model": MODELS, "members": len(MODELS), "weights": write_tiny_backbones("tiny"), "steps": 2}
        yield ensemble.train((IMAGES, np.arange(40) % 3), **options, augment=False, precision="float32", quiet=True)


def predict_with_keras(path, images):
    model = keras.saving.load_model(path)
    backbones = {layer.name: layer for layer in model.layers if layer.name.startswith("mobilenet")}
    block_counts = {
        name: sum(isinstance(layer, keras.layers.DepthwiseConv2D) for layer in backbone.layers)
        for name, backbone in backbones.items()
    }
    assert block_counts == {"mobilenet_128": 4, "mobilenet_40": 7}  # one copy per size, cut after the deepest layer
    return model(images)


def predict_with_savedmodel(path, images):
    model = tf.saved_model.load(str(path))  # its variables are deleted with it
    return model.serve(images)


def predict_with_litert(path, images):
    (probabilities,) = tf.lite.Interpreter(str(path)).get_signature_runner()(images=images).values()
    return probabilities


PREDICTORS = {
    "keras": predict_with_keras,
    "savedmodel": predict_with_savedmodel,
    "litert": predict_with_litert,
    "onnx": lambda path, images: onnxruntime.InferenceSession(path).run(None, {"images": images})[0],
}


@pytest.mark.parametrize("format", PREDICTORS)
def test_export_of_mixed_backbones_and_layers_matches_predict(trained, format, tmp_path):
    trained.export(path := tmp_path / f"model.{format}", format=format)
    probabilities = PREDICTORS[format](path, IMAGES[:5].astype(np.float32))
    np.testing.assert_allclose(probabilities, trained.predict(IMAGES[:5]).probabilities, atol=1e-4)
