"""Workloads that were not tuned for, against plain Keras, both through the Python API.

    python benchmarks/wide.py

Keras gets the same layers, batch size and steps, Adam, no augmentation, and TensorFlow's own threads. Both sides
validate once, save each member and score the test split. Importing TensorFlow is excluded for both.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from commands import measure_command

import ensemble

USER_MODEL = f"{Path(__file__).absolute().parent / 'contenders/keras_models.py'}:build_small_cnn"
# name: training images, their shape, classes, model, members, steps
CASES: dict[str, tuple[int, tuple[int, int, int], int, str, int, int]] = {
    "200 images": (200, (28, 28, 1), 10, "fast", 3, 100),
    "32×32 color, 100 classes": (2000, (32, 32, 3), 100, "fast", 3, 60),
    "96×96 color": (600, (96, 96, 3), 5, "fast", 2, 40),
    "softmax": (5000, (28, 28, 1), 10, "softmax", 3, 1000),
    "dnn": (5000, (28, 28, 1), 10, "dnn", 3, 400),
    "a user's model": (2000, (28, 28, 1), 10, USER_MODEL, 2, 150),
    "one member": (2000, (28, 28, 1), 10, "fast", 1, 300),
}
TASKS = ("train", "evaluate", "predict", "export")


def time_functions(*functions: Callable[[], object]) -> list[float]:
    timestamps = [time.perf_counter()]
    for function in functions:
        function()
        timestamps.append(time.perf_counter())
    return np.diff(timestamps).tolist()


def run_ensemble(case: str, data: Any) -> list[float]:
    *_, model, members, steps = CASES[case]
    options = {"model": model, "members": members, "steps": steps, "save_every": steps, "batch_size": 64}
    return time_functions(
        partial(ensemble.train, "data.npz", **options, precision="float32", quiet=True),
        lambda: ensemble.load().evaluate(),
        lambda: ensemble.load().predict(data["x_test"]),
        lambda: ensemble.load().export("ensemble.keras"),
    )


def run_keras(case: str, data: Any) -> list[float]:
    import keras

    from ensemble.engines.model_spec import create_model_spec
    from ensemble.engines.tensorflow.network import build_network

    _, shape, classes, name, members, steps = CASES[case]
    model_spec = create_model_spec(name, shape, classes)
    template = build_network(model_spec).model
    template = template.to_standard_model() if hasattr(template, "to_standard_model") else template
    rows = np.arange(steps * 64) % len(data["y_train"])

    def train() -> None:
        images, labels = data["x_train"][rows], data["y_train"][rows]
        for member in range(members):
            model = keras.models.clone_model(template)
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
            model.fit(images, labels, 64, validation_data=(data["x_val"], data["y_val"]), verbose=0)
            model.save(f"{member}.keras")
            model.predict(data["x_test"], 128, verbose=0)

    def load() -> list[keras.Model]:
        return [keras.saving.load_model(f"{member}.keras", compile=False) for member in range(members)]

    def predict() -> np.ndarray:
        return np.mean([keras.ops.softmax(model.predict(data["x_test"], 128, verbose=0)) for model in load()], axis=0)

    def export() -> None:
        images, outputs = keras.Input(shape), []
        for index, model in enumerate(load()):
            model.name = f"member_{index}"
            outputs.append(keras.layers.Softmax()(model(images)))
        keras.Model(images, keras.layers.Average()(outputs) if members > 1 else outputs[0]).save("plain.keras")

    return time_functions(train, lambda: (predict().argmax(axis=1) == data["y_test"]).mean(), predict, export)


def main() -> None:
    print(f"| seconds, ensemble / Keras | {' | '.join(TASKS)} |\n|---|---|---|---|---|")
    for case, (count, shape, classes, *_) in CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            random, arrays = np.random.default_rng(0), {}
            for part, size in (("train", count), ("val", count // 5), ("test", count)):
                arrays[f"x_{part}"] = random.integers(0, 256, (size, *shape), np.uint8)
                arrays[f"y_{part}"] = np.arange(size) % classes
            np.savez(Path(directory, "data.npz"), **arrays)
            sides = [
                measure_command([sys.executable, Path(__file__).absolute(), side, case], Path(directory)).json
                for side in SIDES
            ]
        cells = [f"{first:.2f} / {second:.2f}" for first, second in zip(*sides, strict=True)]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


SIDES = {"ensemble": run_ensemble, "keras": run_keras}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        import ensemble.models.backend

        print(json.dumps(SIDES[sys.argv[1]](sys.argv[2], dict(np.load("data.npz")))))
