"""Seconds to predict MNIST's test images with a run's members: ensemble, or Keras on the exported members.

Arguments: RUN ensemble|keras
"""

import sys
import timeit

import ensemble
from ensemble.data import load_dataset

images = load_dataset("mnist").test.images
if sys.argv[2] == "ensemble":
    loaded = ensemble.load(sys.argv[1])
    print(min(timeit.repeat(lambda: loaded.predict(images), number=1, repeat=3)))
else:
    import keras

    keras.ops.zeros(1)  # starts TensorFlow with its own choice of threads
    loaded, models, pixels = ensemble.load(sys.argv[1]), [], images.astype("float32")
    for member in range(len(loaded)):
        loaded.export("member.keras", member=member)
        models.append(keras.saving.load_model("member.keras"))

    def time_keras_prediction(keras_models: list[keras.Model], size: int) -> float:
        return min(
            timeit.repeat(
                lambda: [model.predict(pixels, size, verbose=0) for model in keras_models], number=1, repeat=2
            )
        )

    print(
        time_keras_prediction(
            models, min((64, 128, 256, 1024), key=lambda size: time_keras_prediction(models[:1], size))
        )
    )
