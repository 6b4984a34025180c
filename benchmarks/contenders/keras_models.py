"""The textbook models, written the plain Keras way."""

import keras
from keras import layers


def build_classic(input_shape: tuple[int, ...] = (28, 28, 1), num_classes: int = 10) -> keras.Model:
    stack = [keras.Input(input_shape), layers.Rescaling(1 / 255)]
    for width in (32, 64, 128):
        stack += [layers.Conv2D(width, 3, padding="same", activation="relu"), layers.MaxPooling2D(padding="same")]
        stack += [layers.Dropout(0.3)]
    stack += [layers.Flatten(), layers.Dense(625, "relu"), layers.Dropout(0.5)]
    return keras.Sequential([*stack, layers.Dense(num_classes, dtype="float32")])


def build_small_cnn(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    """An example of a user-defined model."""
    stack = [keras.Input(input_shape), layers.Rescaling(1 / 255)]
    for width in (16, 32):
        stack += [layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.3), layers.Dense(num_classes)])
