"""Isolation from the caller's Keras and device settings. GPUs are simulated by patching TensorFlow's device queries."""

import os
import sys

import numpy as np
import pytest
from models import own_models
from support import assert_same_final_state, load_mnist, train
from tensorflow.python.framework import kernels

from ensemble.engines.tensorflow import backend, internals, train_step
from ensemble.engines.tensorflow.backend import keras, tf
from ensemble.engines.tensorflow.engine import TensorFlowEngine
from ensemble.models.specs import Augmentation

GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")


def get_keras_settings():
    return keras.config.dtype_policy().name, keras.config.floatx(), keras.config.image_data_format()


def set_keras_settings(policy, floatx, layout):
    keras.config.set_dtype_policy(policy)
    keras.config.set_floatx(floatx)
    keras.config.set_image_data_format(layout)


def test_caller_keras_settings_are_preserved_and_do_not_affect_models_or_exports(working_directory, digits_path):
    options = {"data": digits_path, "model": ["cnn2", own_models.stock, own_models.Custom], "steps": 3, "members": 3}
    images = load_mnist().test.images[:9]
    expected = train(**options).predict(images, adapt=False).members
    original, caller_settings = get_keras_settings(), ("mixed_float16", "float64", "channels_first")
    set_keras_settings(*caller_settings)
    try:
        trained = train(**options)
        actual = trained.predict(images, adapt=False).members
        for member in (0, 1):
            trained.export(f"{member}.keras", member=member)
        assert get_keras_settings() == caller_settings
    finally:
        set_keras_settings(*original)
    assert_same_final_state("checkpoints/run-2", "checkpoints/run-1")
    assert np.array_equal(actual, expected)
    for member in (0, 1):
        exported = keras.saving.load_model(f"{member}.keras")(images.astype("float32"))
        np.testing.assert_allclose(exported, expected[member], atol=1e-6)


def test_gpu_determinism_is_restored_after_outermost_context(monkeypatch):
    monkeypatch.setattr(backend, "GPUS", [GPU])
    with backend.use_default_keras_config():
        with backend.use_default_keras_config():
            pass
        assert internals.set_determinism(True) and not tf.config.experimental.tensor_float_32_execution_enabled()
    assert not internals.set_determinism(False) and tf.config.experimental.tensor_float_32_execution_enabled()
    assert TensorFlowEngine().default_worker_count == 1


@pytest.mark.parametrize("visible", [[GPU], []])
def test_gpu_configuration_respects_memory_limit_and_hidden_devices(monkeypatch, visible):
    def raise_error(*_):
        raise ValueError("Cannot set memory growth on device when virtual devices configured")

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [GPU])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: visible)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", raise_error)
    assert backend._configure_gpus() == visible


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels")
def test_shift_on_gpu_gathers_dtype_with_gpu_kernel(monkeypatch):
    monkeypatch.setattr(train_step, "GPUS", [GPU])
    shift_images = tf.function(
        lambda images, transforms: train_step.apply_affine_transforms(images, transforms, Augmentation(shift=0.1))
    )
    graph = shift_images.get_concrete_function(tf.TensorSpec((2, 8, 8, 1), tf.uint8), tf.TensorSpec((2, 8))).graph
    used_dtypes = {op.get_attr("Tparams") for op in graph.get_operations() if op.type == "GatherV2"}
    registered = kernels.get_registered_kernels_for_op("GatherV2").kernel
    constraints = [
        constraint for kernel in registered if kernel.device_type == "GPU" for constraint in kernel.constraint
    ]
    type_lists = [constraint.allowed_values.list.type for constraint in constraints if constraint.name == "Tparams"]
    assert used_dtypes and used_dtypes <= {tf.as_dtype(enum) for type_list in type_lists for enum in type_list}


@pytest.mark.parametrize("onednn", [True, False])
def test_cpu_bfloat16_requires_onednn(monkeypatch, onednn):
    monkeypatch.setattr(backend, "GPUS", [])
    monkeypatch.setattr(backend, "has_cpu_bfloat16", lambda: True)
    monkeypatch.setattr(backend, "USES_ONEDNN", onednn)
    assert TensorFlowEngine().supports_bfloat16() == onednn


@pytest.mark.parametrize(("platform", "is_replaced"), [("linux", True), ("win32", False)])
def test_stderr_descriptor_is_replaced_except_on_windows(monkeypatch, platform, is_replaced):
    original = os.fstat(2).st_ino
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        with backend.filter_native_stderr():
            during = os.fstat(2).st_ino
    assert (during != original) == is_replaced
