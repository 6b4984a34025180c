"""tf.data sets and PIL images."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_final_state, load_mnist, train

import ensemble
from ensemble.data.readers import arrays
from ensemble.engines.tensorflow.backend import keras, tf

IMAGES, LABELS = load_mnist().train.images[:100], load_mnist().train.labels[:100]
PAIRS = (IMAGES, LABELS)
FAST_OPTIONS = {"model": "softmax", "members": 1, "steps": 5}
pytestmark = pytest.mark.usefixtures("working_directory")
from_tensor_slices = tf.data.Dataset.from_tensor_slices


def test_tf_dataset_variants_train_bit_identically_to_arrays():
    train(data=PAIRS, **FAST_OPTIONS)
    datasets = [
        from_tensor_slices(PAIRS).shuffle(100),
        from_tensor_slices((IMAGES[..., 0], LABELS)).batch(28),
        from_tensor_slices((IMAGES / np.float32(255), np.eye(10)[LABELS])).batch(10),
        from_tensor_slices({"image": IMAGES, "label": LABELS.astype(str)}).filter(lambda _: True),
    ]
    for dataset in datasets:
        assert_same_final_state(
            Path("checkpoints", train(data=dataset, **FAST_OPTIONS).run), "checkpoints/run-1", members=1
        )
    assert train(resume=True, steps=6).step == 6
    assert (
        len(
            train(
                data=(from_tensor_slices(PAIRS).skip(30), from_tensor_slices(PAIRS).take(30)), **FAST_OPTIONS
            ).result.labels
        )
        == 30
    )


@pytest.mark.parametrize("label_mode", ["int", "binary", "categorical"])
def test_keras_directory_dataset_keeps_its_class_names(label_mode):
    for index, image in enumerate(IMAGES[:40]):
        Path(name := "dark" if index % 2 else "light").mkdir(exist_ok=True)
        Image.fromarray(image[..., 0] if index % 2 else 255 - image[..., 0]).save(f"{name}/{index}.png")
    dataset = keras.utils.image_dataset_from_directory(".", label_mode=label_mode, image_size=(20, 20), verbose=False)
    assert train(data=dataset, **FAST_OPTIONS).predict(["dark/1.png", "light/0.png"]).labels == ["dark", "light"]


def test_invalid_tf_dataset_is_rejected(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_TF_DATASET_IMAGES", 150)
    for dataset, cause in (
        (from_tensor_slices(PAIRS).repeat(), "repeat"),
        (from_tensor_slices(PAIRS).repeat().filter(lambda *_: True), "is infinite"),
        (from_tensor_slices(IMAGES), "pairs"),
        (from_tensor_slices(PAIRS).take(0), "empty"),
        (from_tensor_slices(PAIRS).map(lambda image, label: (image[tf.cast(label, tf.int32) :], label)), "Resize"),
    ):
        with pytest.raises(ensemble.InputError, match=cause):
            train(data=dataset, **FAST_OPTIONS)


def test_pil_images_and_their_files_give_equal_predictions():
    trained, exif = train(data=PAIRS, **FAST_OPTIONS), Image.Exif()
    exif[0x0112] = 6
    digit = Image.fromarray(IMAGES[0, ..., 0]).resize((50, 60))
    paths = ["L.png", "P.gif", "RGBA.png", "RGB.jpg", "CMYK.tif"]
    for path in paths:
        digit.convert(Path(path).stem).save(path, exif=exif)
    expected = trained.predict(paths).probabilities
    # Pillow 11 misreads a rotated TIFF that is opened by path.
    opened = [Image.open(io.BytesIO(Path(path).read_bytes())) for path in paths]
    assert np.array_equal(trained.predict(opened).probabilities, expected)
    np.testing.assert_allclose(trained.predict(Image.open("L.png")).probabilities, expected[:1], atol=1e-6)
    with pytest.raises(ensemble.InputError, match="PIL images alone"):
        trained.predict(["L.png", digit])
