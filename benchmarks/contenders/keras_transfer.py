"""Test accuracy of plain transfer learning in Keras: features once, then a head. Arguments: DIRECTORY SIDE POLICY

The model is `keras.applications.ConvNeXtTiny`, given the same weights as our ConvNeXt.
"""

import sys

import keras
import numpy as np

from ensemble.models.backbones.weights import fetch_weights

directory, side = sys.argv[1], int(sys.argv[2])
keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy(sys.argv[3])
base = keras.applications.ConvNeXtTiny(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg")
tensors = list(fetch_weights("convnext").values())
in_order = tensors[:4] + tensors[6:] + tensors[4:6]  # the last normalisation is listed after the stem
base.set_weights([tensor.transpose(*range(2, tensor.ndim), 1, 0) if tensor.ndim > 1 else tensor for tensor in in_order])


def extract_features(split: str) -> tuple[np.ndarray, np.ndarray]:
    images = keras.utils.image_dataset_from_directory(f"{directory}/{split}", image_size=(side, side), shuffle=False)
    batches = [(base.predict_on_batch(pixels), labels) for pixels, labels in images]
    return tuple(np.concatenate(part).astype("float32") for part in zip(*batches, strict=True))


train, labels = extract_features("train")
head = keras.Sequential([keras.layers.Dropout(0.2), keras.layers.Dense(int(labels.max()) + 1, dtype="float32")])
head.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
head.fit(train, labels, epochs=20, verbose=0)
print(head.evaluate(*extract_features("test"), verbose=0)[1])
