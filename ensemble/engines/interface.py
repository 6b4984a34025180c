"""The interface between training or prediction and a numerical framework. Only NumPy arrays cross it.

Importing this module imports no framework. `get_engine` does.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.models.specs import Augmentation, Hyperparameters

if TYPE_CHECKING:
    from ensemble.engines.features import Backbone
    from ensemble.engines.model_spec import ModelSpec


@dataclass(frozen=True)
class TrainStepConfig:
    hyperparameters: Hyperparameters
    precision: str
    temperature: float  # divides the logits in knowledge distillation; otherwise 1
    class_weights: np.ndarray | None


class TrainStep(Protocol):
    """One compiled model with its optimizer, into which any member's state can be loaded."""

    def load_state(self, tensors: Tensors, reset_optimizer: bool) -> None: ...

    def get_state(self) -> Tensors:
        """Return the weights and the optimizer slots under their checkpoint names."""

    def train_batch(
        self, inputs: np.ndarray, targets: np.ndarray, transforms: np.ndarray | None, learning_rate: float, step: int
    ) -> tuple[float, float]:
        """Update the state and return the loss and accuracy. `targets` are probabilities and `step` counts from 1."""


class PredictStep(Protocol):
    """One compiled forward pass in float32."""

    graph: Any  # the framework's computation graph, for TensorBoard

    def load_weights(self, weights: Tensors) -> None: ...

    def predict_batch(self, inputs: np.ndarray, embeddings: bool = False) -> np.ndarray:
        """Return the probabilities, or with `embeddings` the inputs of the last dense layer."""


class FeatureExtractor(Protocol):
    """The frozen part of a backbone. It is thread-safe, and an image's features do not depend on its batch."""

    batch_size: int

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """Return one array per layer. A layer's bits do not depend on which others are computed."""


class Engine(Protocol):
    runtime_errors: tuple[type[Exception], ...]  # raised by failed operations; all but MemoryError have a `message`

    @property
    def default_worker_count(self) -> int: ...

    def describe_machine(self) -> dict[str, str]:
        """Return the device and the library versions, which determine whether results are bit-identical."""

    def supports_bfloat16(self) -> bool:
        """Return whether the device computes in bfloat16 without emulation."""

    def get_gpu_warning(self) -> str | None:
        """Return a message if the machine has a GPU that this engine cannot use."""

    def get_cache_key(self) -> object:
        """Return a value whose `repr` changes with every setting that affects the rounding of features."""

    def set_intra_op_threads(self, thread_count: int) -> int:
        """Request `thread_count` threads per operation and return the count that is in effect."""

    def use_current_thread(self) -> AbstractContextManager[None]:
        """Return the context in which a `TrainStep` or `PredictStep` must be created and called."""

    def measure_flops(self) -> float:
        """Return the float32 operations per second of matrix products on all workers."""

    def create_initial_weights(self, model_spec: "ModelSpec", seed: int) -> Tensors: ...

    def create_train_step(self, model_spec: "ModelSpec", config: TrainStepConfig, weights: Tensors) -> TrainStep: ...

    def create_predict_step(self, model_spec: "ModelSpec", weights: Tensors) -> PredictStep: ...

    def create_feature_extractor(
        self, backbone: "Backbone", layers: Sequence[str], precision: str
    ) -> FeatureExtractor: ...

    def apply_tuned_blocks(self, backbone: "Backbone", features: np.ndarray) -> np.ndarray:
        """Return the embeddings of `features`, with the pretrained weights of the tuned blocks."""

    def transform_images(self, images: np.ndarray, transforms: np.ndarray, limits: Augmentation) -> np.ndarray:
        """Apply one affine transform to each image, as `TrainStep.train_batch` does."""


def get_engine() -> Engine:
    from ensemble.engines.tensorflow.engine import TensorFlowEngine

    return TensorFlowEngine()
