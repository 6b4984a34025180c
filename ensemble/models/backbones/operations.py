"""The operations that each engine implements for backbones, and linear maps with folded scales and shifts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ensemble.checkpoint.tensors import Tensors

Tensor = Any  # a Keras or TensorFlow tensor, with the batch first and the channels last
LAYER_NORM_EPSILON = 1e-6
PIXEL_OFFSET = 128  # subtracted from the pixels to reduce rounding error
_IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)


@dataclass(frozen=True)
class Linear:
    kernel: np.ndarray  # its last two axes are the inputs and the outputs
    bias: np.ndarray

    @classmethod
    def from_tensors(cls, tensors: Tensors, name: str, input_norm: str | None = None) -> "Linear":
        """Read the layer `name`, and fold in the scale and shift of the preceding layer `input_norm`."""
        weight = tensors[f"{name}.weight"]
        linear = cls(weight.transpose(*range(2, weight.ndim), 1, 0), tensors[f"{name}.bias"])
        return linear.fold_input_affine(*get_scale_and_shift(tensors, input_norm)) if input_norm else linear

    def fold_input_affine(self, scale: np.ndarray, shift: np.ndarray) -> "Linear":
        """Return the linear map `x -> self(x * scale + shift)`."""
        bias_offset = np.einsum("...io,i->...o", self.kernel, shift)  # BLAS rounding depends on the thread count
        return Linear(self.kernel * scale[:, None], self.bias + bias_offset.reshape(-1, len(self.bias)).sum(0))

    def scale_outputs(self, scale: np.ndarray | float) -> "Linear":
        return Linear(self.kernel * scale, self.bias * scale)

    def fold_pixel_normalization(self, channels: int) -> "Linear":
        """Adapt a first layer to pixels minus `PIXEL_OFFSET`. One channel is treated as three equal channels."""
        folded = self.fold_input_affine(1 / _IMAGENET_STD, (PIXEL_OFFSET - _IMAGENET_MEAN) / _IMAGENET_STD)
        return folded if channels == 3 else Linear(folded.kernel.sum(-2, keepdims=True), folded.bias)


def get_scale_and_shift(tensors: Tensors, norm: str) -> tuple[np.ndarray, np.ndarray]:
    return tensors[f"{norm}.weight"], tensors[f"{norm}.bias"]


def make_bicubic_resampler(old_size: int, new_size: int, antialias: bool) -> Linear:
    """Return a map that resamples one axis. Without `antialias`, it equals PyTorch's bicubic interpolation."""
    filter_scale = max(1, old_size / new_size) if antialias else 1
    radius = int(2 * filter_scale) + 1
    positions = np.arange(-radius, old_size + radius)
    distance = np.abs(positions[:, None] + 0.5 - (np.arange(new_size) + 0.5) * old_size / new_size) / filter_scale
    near, far = np.polyval([1.25, -2.25, 0, 1], distance), np.polyval([-0.75, 3.75, -6, 3], distance)
    taps = np.select([distance <= 1, distance < 2], [near, far])
    kernel = np.zeros((old_size, new_size))
    np.add.at(kernel, positions.clip(0, old_size - 1), taps / taps.sum(0))
    return Linear(kernel.astype(np.float32), np.zeros(new_size, np.float32))


class Operations(Protocol):
    numpy: Any  # the engine's namespace with NumPy's reshape, transpose, concatenate, split and pad

    def to_constant(self, values: np.ndarray) -> Tensor: ...

    def apply_dense(self, maps: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        """`activation` is gelu, relu, hard_swish or hard_sigmoid, here and in the convolutions."""

    def convolve(self, maps: Tensor, linear: Linear, stride: int, activation: str | None = None) -> Tensor:
        """Pad each side with half the kernel size in zeros, as PyTorch does, unless `stride` is the kernel size."""

    def convolve_depthwise(
        self, maps: Tensor, linear: Linear, stride: int = 1, activation: str | None = None
    ) -> Tensor:
        """Pad as `convolve` does."""

    def normalize(self, maps: Tensor) -> Tensor:
        """Apply layer normalization without a scale or shift."""

    def reduce_mean(self, maps: Tensor) -> Tensor:
        """Return the mean over all axes except the batch and the channels."""

    def reduce_std(self, maps: Tensor) -> Tensor:
        """Return the standard deviation over all axes except the batch and the channels."""

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All arguments have shape (batch, heads, tokens, channels), and `queries` is already scaled."""


Stage = Callable[[Operations, Tensor], Tensor]
