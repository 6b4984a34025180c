"""The `Engine` protocol implemented with TensorFlow."""

import os
import shutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.engines.features import Backbone
from ensemble.engines.interface import FeatureExtractor, PredictStep, TrainStep, TrainStepConfig
from ensemble.engines.model_spec import ModelSpec
from ensemble.engines.tensorflow import backbones, backend
from ensemble.engines.tensorflow.backbones import TensorFlowFeatureExtractor
from ensemble.engines.tensorflow.backend import keras, tf
from ensemble.engines.tensorflow.network import (
    BUILD_LOCK,
    Network,
    build_network,
    call_builder,
    get_input_spec,
    use_seed,
)
from ensemble.engines.tensorflow.train_step import TensorFlowTrainStep, apply_affine_transforms
from ensemble.models.specs import Augmentation, UserArchitecture
from ensemble.system import count_usable_cores, get_cpu_name

_BENCHMARK_MATMUL_SHAPE = (256, 384, 1536)  # typical of a backbone's layers


class TensorFlowEngine:
    runtime_errors: tuple[type[Exception], ...] = (tf.errors.OpError, MemoryError)

    @property
    def _gpu(self) -> dict[str, Any] | None:
        return tf.config.experimental.get_device_details(backend.GPUS[0]) if backend.GPUS else None

    @property
    def default_worker_count(self) -> int:
        """Threads on one GPU would only queue for it, and each would hold a copy of the model."""
        return 1 if backend.GPUS else count_usable_cores()

    def describe_machine(self) -> dict[str, str]:
        return {
            "device": get_cpu_name() if self._gpu is None else self._gpu.get("device_name", "GPU"),
            "tensorflow": tf.__version__,
            "oneDNN": "on" if backend.USES_ONEDNN else "off",
            "keras": keras.__version__,
            "numpy": np.__version__,
        }

    def supports_bfloat16(self) -> bool:
        if self._gpu is None:
            return backend.has_native_cpu_bfloat16()
        return bool(self._gpu.get("compute_capability", (0,))[0] >= 8)

    def get_gpu_warning(self) -> str | None:
        """TensorFlow reports an unusable GPU only at a log level that `backend` suppresses."""
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if is_hidden or not shutil.which("nvidia-smi") or tf.config.list_physical_devices("GPU"):
            return None
        advice = "On Windows it requires WSL 2" if sys.platform == "win32" else 'In the checkout: pip install ".[gpu]"'
        return f"This machine has an NVIDIA GPU that TensorFlow cannot use, so training runs on the CPU. {advice}"

    def get_cache_key(self) -> object:
        thread_count = tf.config.threading.get_intra_op_parallelism_threads()
        return self._gpu or get_cpu_name(), tf.__version__, backend.USES_ONEDNN, thread_count

    def set_intra_op_threads(self, thread_count: int) -> int:
        return backend.set_intra_op_threads(thread_count)

    def use_current_thread(self) -> AbstractContextManager[None]:
        return backend.use_single_threaded_executor()

    def measure_flops(self) -> float:
        rows, inner, columns = _BENCHMARK_MATMUL_SHAPE
        left, right = tf.ones((rows, inner)), tf.ones((inner, columns))
        tf.matmul(left, right)  # warm-up
        start_time, count = time.monotonic(), 50 * self.default_worker_count
        with ThreadPoolExecutor(self.default_worker_count) as pool:
            list(pool.map(lambda _: tf.matmul(left, right)[0, 0].numpy(), range(count)))
        return 2 * rows * inner * columns * count / (time.monotonic() - start_time)

    def create_initial_weights(self, model_spec: ModelSpec, seed: int) -> Tensors:
        architecture = model_spec.architecture
        if not isinstance(architecture, UserArchitecture) or architecture.config_gives_initial_weights:
            network = build_network(model_spec, seed=seed)
        else:
            with use_seed(seed):
                network = Network(call_builder(model_spec.require_builder(), model_spec.shape, model_spec.num_classes))
        weights = network.get_weights()
        # A fixed `Dropout(seed=...)` would otherwise drop the same units in every member.
        rng = np.random.default_rng(seed)
        for name in weights:
            if name.endswith("/seed_generator_state"):
                weights[name] = np.array([rng.integers(2**31), 0], weights[name].dtype)
        return weights

    def create_train_step(self, model_spec: ModelSpec, config: TrainStepConfig, weights: Tensors) -> TrainStep:
        return TensorFlowTrainStep(model_spec, config, weights)

    def create_predict_step(self, model_spec: ModelSpec, weights: Tensors) -> PredictStep:
        return TensorFlowPredictStep(model_spec, weights)

    def create_feature_extractor(self, backbone: Backbone, layers: Sequence[str], precision: str) -> FeatureExtractor:
        return TensorFlowFeatureExtractor(backbone, layers, precision)

    def apply_tuned_blocks(self, backbone: Backbone, features: np.ndarray) -> np.ndarray:
        return backbones.apply_tuned_blocks(backbone, features)

    def transform_images(self, images: np.ndarray, transforms: np.ndarray, limits: Augmentation) -> np.ndarray:
        return apply_affine_transforms(tf.constant(images), tf.constant(transforms), limits).numpy()


class TensorFlowPredictStep:
    def __init__(self, model_spec: ModelSpec, weights: Tensors) -> None:
        self._network, self._weights = build_network(model_spec), weights
        self._network.load_weights(weights)  # before tracing, which freezes the weight copies that some layers keep
        with BUILD_LOCK:
            function = tf.function(self._compute_outputs, autograph=self._network.has_custom_code)
            self._function = function.get_concrete_function(get_input_spec(model_spec, None))
        self.graph = self._function.graph

    def _compute_outputs(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self._network.compute_logits(inputs, training=False)
        matmuls = [op for op in logits.graph.get_operations() if op.type == "MatMul"]
        last_is_dense = matmuls and matmuls[-1].outputs[0].shape[-1] == logits.shape[-1]
        return tf.nn.softmax(logits), matmuls[-1].inputs[0] if last_is_dense else logits

    def load_weights(self, weights: Tensors) -> None:
        if weights is not self._weights:
            self._network.load_weights(weights)
            self._weights = weights

    def predict_batch(self, inputs: np.ndarray, embeddings: bool = False) -> np.ndarray:
        return self._function(tf.constant(inputs))[int(embeddings)].numpy()
