from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models.tiny_backbones import create_tiny_tensors
from PIL import Image

from ensemble.engines.features import Backbone
from ensemble.engines.tensorflow.backbones import TensorFlowFeatureExtractor, build_frozen_model, build_tuned_model
from ensemble.errors import InputError
from ensemble.models.backbones.forward import apply_frozen_stages, get_embedding_size, list_candidate_layers
from ensemble.models.backbones.operations import make_bicubic_resampler
from ensemble.models.backbones.weights import RELEASE_NAMES, fetch_weights
from ensemble.models.specs import POOLED, PretrainedArchitecture

SIZE = (70, 98)
parametrize_backbones = pytest.mark.parametrize("name", RELEASE_NAMES)


def create_random_images(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def create_backbone(name, image_shape, size=SIZE, tuned_blocks=0, tensors=None):
    architecture = PretrainedArchitecture(name, size, tuned_blocks, 0, dropout=0.0)
    return Backbone(architecture, image_shape, tensors or create_tiny_tensors(name))


def extract_pooled_layer(backbone, images):
    return TensorFlowFeatureExtractor(backbone, [POOLED])(images)[0]


@parametrize_backbones
def test_published_weights_match_reference_features_at_any_batch_position(name):
    """benchmarks/backbone_references.py generates references.npz."""
    references = np.load(Path(__file__).with_name("references.npz"))
    image, size = references["image"], tuple(references[f"{name}_size"].tolist())
    backbone = create_backbone(name, image.shape, size, tensors=fetch_weights(name))
    layers = sorted({layer for candidate in list_candidate_layers(name, backbone.tensors) for layer in candidate})
    images = np.stack([image, 255 - image, image, image, image])
    outputs = TensorFlowFeatureExtractor(backbone, layers)(images)
    keras_outputs = build_frozen_model(backbone, layers)(image[None].astype(np.float32))
    for layer, features in zip(layers, outputs, strict=True):
        expected = references[f"{name}_{layer}"]
        np.testing.assert_allclose(features[0], expected, rtol=1e-4, atol=2e-3)
        np.testing.assert_allclose(keras_outputs[layer][0], expected, rtol=1e-4, atol=2e-3)
        assert features.shape[1:] == backbone.layer_shapes[layer]
        assert (features[2:] == features[0]).all()
    assert (TensorFlowFeatureExtractor(backbone, layers[:1])(images[:1])[0] == outputs[0][:1]).all()


@parametrize_backbones
def test_layer_is_independent_of_other_requested_layers(name):
    """The feature cache stores each layer separately."""
    images = create_random_images(2, 30, 40, 3)
    backbone = create_backbone(name, images.shape[1:])
    outputs = TensorFlowFeatureExtractor(backbone, list(backbone.layer_shapes))(images)
    features = dict(zip(backbone.layer_shapes, outputs, strict=True))
    assert {layer: values.shape[1:] for layer, values in features.items()} == backbone.layer_shapes
    for layer in ("block1", "block3", POOLED):
        assert (TensorFlowFeatureExtractor(backbone, [layer])(images)[0] == features[layer]).all()


@pytest.mark.parametrize("name", ["mobilenet", "dinov2"])
def test_position_dependent_rounding_affects_only_its_layer(name, monkeypatch):
    def add_rounding_errors(*arguments):
        outputs, batch_size = apply_frozen_stages(*arguments), arguments[-1].shape[0]
        offsets = {"block1": np.arange(batch_size, dtype=np.float32)[:, None], "block2": float(batch_size)}
        return [output + offsets[layer] for layer, output in zip(arguments[4], outputs, strict=True)]

    monkeypatch.setattr("ensemble.models.backbones.forward.apply_frozen_stages", add_rounding_errors)
    images = create_random_images(2, 30, 40, 3)[[0, 1, 0]]
    backbone = create_backbone(name, images.shape[1:])
    first, second = TensorFlowFeatureExtractor(backbone, ["block1", "block2"])(images)
    assert (first[2] == first[0]).all() and (first[1] != first[0]).any()
    assert (first == TensorFlowFeatureExtractor(backbone, ["block1"])(images)[0]).all()
    assert (second == TensorFlowFeatureExtractor(backbone, ["block2"])(images)[0]).all()


@parametrize_backbones
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_features_are_independent_of_batch_and_thread(name, precision):
    images = create_random_images(19, 30, 40, 3)
    backbone = create_backbone(name, images.shape[1:])
    extractor = TensorFlowFeatureExtractor(backbone, [POOLED], precision)
    (batched,) = extractor(images)
    with ThreadPoolExecutor(4) as pool:
        unbatched = np.concatenate([outputs[0] for outputs in pool.map(extractor, images[:, None])])
    assert batched.dtype == np.float32 and (batched == unbatched).all()
    assert len(np.unique(batched, axis=0)) == len(images)
    np.testing.assert_allclose(batched, extract_pooled_layer(backbone, images), rtol=0.05, atol=0.2)


@parametrize_backbones
@pytest.mark.parametrize("tuned_blocks", [1, 3])
def test_frozen_and_tuned_stages_compose_to_full_backbone(name, tuned_blocks):
    images = create_random_images(3, *SIZE, 3)
    backbone = create_backbone(name, images.shape[1:], tuned_blocks=tuned_blocks)
    tuned, pooled = build_tuned_model(backbone), extract_pooled_layer(create_backbone(name, images.shape[1:]), images)
    expected = pooled[:, : get_embedding_size(name, backbone.tensors)]
    np.testing.assert_allclose(tuned(extract_pooled_layer(backbone, images)), expected, rtol=1e-4, atol=1e-4)
    assert tuned.trainable_weights and not tuned.non_trainable_weights


@parametrize_backbones
def test_grayscale_image_matches_its_rgb_conversion(name):
    grayscale = create_random_images(2, 20, 20, 1)
    expected = extract_pooled_layer(create_backbone(name, (20, 20, 3)), grayscale.repeat(3, axis=-1))
    keras_model = build_frozen_model(create_backbone(name, (20, 20, 1)), [POOLED])
    np.testing.assert_allclose(keras_model(grayscale.astype(np.float32))[POOLED], expected, rtol=1e-4, atol=1e-4)
    assert not keras_model.trainable_weights


def test_mobilenet_avoids_slow_single_image_batches_at_large_input_size():
    assert TensorFlowFeatureExtractor(create_backbone("mobilenet", (20, 20, 3), (448, 448)), [POOLED]).batch_size == 2


def test_tuned_block_count_above_depth_is_rejected():
    with pytest.raises(InputError, match="Cannot tune 5 blocks of dinov2, which has 4"):
        create_backbone("dinov2", (20, 20, 3), tuned_blocks=5)


def test_antialiased_downsampling_matches_pillow():
    stripes = np.tile(np.float32([0, 0, 255]), 100)[None]
    expected = np.asarray(Image.fromarray(stripes).resize((47, 1), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(
        (stripes @ make_bicubic_resampler(300, 47, antialias=True).kernel)[0, 2:-2], expected[0, 2:-2], atol=2
    )
