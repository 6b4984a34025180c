import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import own_models
from safetensors.numpy import load_file
from support import assert_same_final_state, get_checkpoint_path, load_mnist, run_cli, train

import ensemble
from ensemble import InputError
from ensemble.data import load_dataset
from ensemble.engines.tensorflow.backend import keras
from ensemble.engines.tensorflow.user_models import wrap_user_model

MODELS_FILE = Path(own_models.__file__)
pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def short_run_options(digits_path):
    return {"data": digits_path, "members": 2, "steps": 12, "save_every": 5, "batch_size": 16}


def test_standard_model_resumes_grows_and_evaluates_without_source_file(short_run_options):
    shutil.copy(MODELS_FILE, "mine.py")
    train(**short_run_options | {"members": 3}, model="mine.py:stock", run="fresh")
    train(**short_run_options, model="mine.py:stock", run="first")
    Path("mine.py").write_text("raise SystemExit('this must never be imported')")
    train(run="first", restore_step=5, members=2, as_="again")
    train(run="again", resume=True, members=3)
    assert_same_final_state("checkpoints/again", "checkpoints/fresh")
    assert run_cli("evaluate", run="first").exit_code == 0
    states = [load_file(get_checkpoint_path("checkpoints/fresh", member, 12)) for member in (0, 1)]
    (seed_name,) = [name for name in states[0] if "seed" in name]
    assert states[0][seed_name][0] != states[1][seed_name][0]


@pytest.mark.parametrize("name", ["Custom", "build_with_lambda", "build_with_unnamed_weights"])
def test_custom_code_must_be_specified_again_and_resumes_bit_identically(short_run_options, name):
    spec = f"{MODELS_FILE}:{name}"
    train(**short_run_options, model=spec)
    for command in (["evaluate"], ["train", "--restore-step", 5]):
        result = run_cli(*command)
        assert result.exit_code == 2 and f"--model {spec}" in result.stderr
    train(restore_step=5, model=f"models.own_models:{name}")
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=2)
    train(**short_run_options, model="softmax")
    assert run_cli("evaluate", "--run", "run-1", "--run", "run-3", model=spec).exit_code == 0
    with pytest.raises(InputError, match="cannot change"):
        train(run="run-1", resume=True, model=f"{MODELS_FILE}:stock")


def test_stored_config_with_external_code_is_rejected(short_run_options):
    train(**short_run_options, model=own_models.stock)
    path = Path("checkpoints/run-1/run.json")
    metadata = json.loads(path.read_text())
    layer = metadata["settings"]["models"][0]["architecture"]["config"]["config"]["layers"][1]
    layer.update(module="planted", class_name="Layer")
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="references code outside"):
        ensemble.load().evaluate()


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
def test_regularizers_constraints_frozen_layers_and_optimizers_match_keras_fit(digits_path, optimizer):
    split = load_dataset(digits_path).train
    options = {"members": 1, "steps": 5, "batch_size": len(split), "optimizer": optimizer, "learning_rate": 0.01}
    train(data=digits_path, model=own_models.build_constrained, **options)
    model = own_models.build_constrained((28, 28, 1), 10)
    frozen = model.get_weights()[0]
    keras_optimizer = keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.01}})
    model.compile(keras_optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(split.images / 255, split.labels, batch_size=len(split), epochs=5, verbose=0)
    tensors = load_file(get_checkpoint_path("checkpoints/run-1", 0, 5))
    actual_weights = [tensors[name] for name in sorted(tensors) if name.startswith("model/")]
    for actual, expected in zip(actual_weights, model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert np.array_equal(actual_weights[0], frozen)


def test_softmax_and_rescaling_are_applied_exactly_once(short_run_options):
    layers = keras.layers
    builders = [
        own_models.create_linear_builder(),
        own_models.create_linear_builder(last="softmax"),
        own_models.create_linear_builder(last="log_softmax"),
        own_models.create_linear_builder(lambda: layers.Rescaling(1 / 255)),
        own_models.create_linear_builder(lambda: layers.Lambda(lambda images: images / 255)),
        own_models.create_linear_builder(
            lambda: layers.Normalization(axis=None, mean=100, variance=255**2), lambda: layers.Rescaling(1, 100 / 255)
        ),
    ]
    predictions = [
        train(**short_run_options | {"members": 1}, model=builder).predict(load_mnist().test.images[:20])
        for builder in builders
    ]
    for prediction in predictions[1:]:
        np.testing.assert_allclose(prediction.probabilities, predictions[0].probabilities, atol=1e-4)


@pytest.mark.parametrize("factor", [1, 255])
def test_pixel_range_is_inferred_from_keras_applications_preprocessing(factor):
    images = keras.Input((4, 4, 3))
    preprocessed = keras.applications.resnet.preprocess_input(images * factor)
    model = keras.Model(images, keras.layers.Dense(2)(keras.layers.Flatten()(preprocessed)))
    assert wrap_user_model(model, (4, 4, 3), 2).rescales_pixels == (factor == 1)


def test_recurrent_model_trains_and_resumes(short_run_options):
    train(**short_run_options | {"members": 1}, model=own_models.build_recurrent, learning_rate=1)
    train(restore_step=5)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1", members=1)


def test_adapted_normalization_layer_keeps_statistics(short_run_options):
    def build(input_shape, num_classes):
        normalization = keras.layers.Normalization()
        normalization.adapt(load_mnist().train.images[:100])
        return own_models.create_linear_builder(lambda: normalization)(input_shape, num_classes)

    trained = train(**short_run_options | {"steps": 40}, model=build)
    trained.export("model.keras")
    images = load_mnist().test.images[:20]
    exported = keras.saving.load_model("model.keras")(images.astype("float32"))
    assert trained.result.accuracy > 0.5
    np.testing.assert_allclose(ensemble.load().predict(images, adapt=False).probabilities, exported, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{MODELS_FILE}:build_with_unseeded_dropout", "checkpoints cannot store"),
        (f"{MODELS_FILE}:build_with_too_few_outputs", "each of the 10 classes"),
        (f"{MODELS_FILE}:build_with_sigmoid", "ends in a sigmoid"),
        (f"{MODELS_FILE}:build_with_shared_layer", "members would share their weights"),
        (f"{MODELS_FILE}:absent", "no attribute 'absent'"),
        ("absent.py:model", "No such file"),
    ],
)
def test_invalid_model_is_rejected_before_run_is_created(short_run_options, working_directory, spec, message):
    with pytest.raises(InputError, match=message):
        train(**short_run_options, model=spec)
    assert not list(working_directory.iterdir())
