"""User-defined Keras model builders."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def stock(input_shape, num_classes):
    images = keras.Input(input_shape)
    maps = layers.Conv2D(4, 3, strides=3)(images)
    maps = layers.Dropout(0.3, seed=1)(layers.BatchNormalization(momentum=0.8)(maps + layers.ReLU()(maps)))
    return keras.Model(images, layers.Dense(num_classes, activation="softmax")(layers.Flatten()(maps)))


class Custom(keras.Model):
    def __init__(self, input_shape, num_classes, **options):
        super().__init__(**options)
        self.norm, self.drop, self.head = layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(num_classes)

    def call(self, images, training=False):
        flat = keras.ops.reshape(images / 255.0, (-1, 784))
        return self.head(self.drop(self.norm(flat, training=training), training=training))


def build_constrained(input_shape, num_classes):
    """Return a model whose weights do not depend on a seed, so that `fit` can start from the same weights."""
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Flatten(),
            layers.Dense(8, activation="tanh", trainable=False),
            layers.Dense(
                8, kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer=keras.regularizers.L1(0.01)
            ),
            layers.Dense(num_classes, kernel_constraint=keras.constraints.MaxNorm(0.3)),
        ]
    )
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.2, weight.shape) for weight in model.get_weights()])
    return model


def create_linear_builder(*layer_factories, last=None):
    def build(input_shape, num_classes):
        return keras.Sequential(
            [
                keras.Input(input_shape),
                *(create_layer() for create_layer in layer_factories),
                layers.Flatten(),
                layers.Dense(num_classes, last),
            ]
        )

    return build


def build_with_lambda(input_shape, num_classes):
    return create_linear_builder(lambda: layers.Lambda(lambda images: images * 2))(input_shape, num_classes)


def build_with_unseeded_dropout(input_shape, num_classes):
    return create_linear_builder(lambda: layers.Lambda(lambda images: tf.nn.dropout(images, 0.5)))(
        input_shape, num_classes
    )


def build_recurrent(input_shape, num_classes):
    return create_linear_builder(lambda: layers.Reshape((28, 28)), lambda: layers.LSTM(4))(input_shape, num_classes)


def build_with_sigmoid(input_shape, num_classes):
    return create_linear_builder(last="sigmoid")(input_shape, num_classes)


def build_with_too_few_outputs(input_shape, num_classes):
    return create_linear_builder()(input_shape, 3)


class LayerScale(layers.Layer):
    """Keras generates a numbered name for the first weight, and for the layer whose name the second contains."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")
        self.offset = self.add_weight(shape=shape[-1:], initializer="zeros", name=f"{self.name}_offset")

    def call(self, maps):
        return maps * self.scale + self.offset


def build_with_unnamed_weights(input_shape, num_classes):
    return create_linear_builder(LayerScale)(input_shape, num_classes)


SHARED_LAYER = LayerScale()


def build_with_shared_layer(input_shape, num_classes):
    return create_linear_builder(lambda: SHARED_LAYER)(input_shape, num_classes)
