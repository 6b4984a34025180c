"""MobileNetV3-Large (Howard et al., 2019), a small convolutional network."""

from functools import partial

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.models.backbones import convnext
from ensemble.models.backbones.operations import Linear, Operations, Stage, Tensor
from ensemble.models.backbones.weights import list_mobilenet_blocks

TEXTURE_DEPTH, TEXTURE_VECTORS = 4 / 5, 2
GRID_DEPTHS = (2 / 5, 4 / 5, 1)
_DOWNSAMPLING_BLOCKS = ("blocks.1.0", "blocks.2.0", "blocks.3.0", "blocks.5.0")
_FIRST_HARD_SWISH_BLOCK = "blocks.3.0"
_BATCH_NORM_EPSILON = 1e-5

compute_texture_features, to_feature_map = convnext.compute_texture_features, convnext.to_feature_map


def list_stages(tensors: Tensors) -> list[Stage]:
    blocks = [partial(_apply_block, tensors, name) for name in list_mobilenet_blocks(tensors)]
    return [partial(_apply_stem, tensors), *blocks, partial(_apply_pooling, tensors)]


def get_embedding_size(tensors: Tensors) -> int:
    return len(tensors["conv_head.bias"])


def compute_block_shapes(tensors: Tensors, size: tuple[int, int]) -> list[tuple[int, ...]]:
    """Return the output shapes of the stem and of each block."""
    shapes: list[tuple[int, ...]] = [(-(-size[0] // 2), -(-size[1] // 2), len(tensors["bn1.bias"]))]
    for name in list_mobilenet_blocks(tensors):
        stride, bias = 1 + (name in _DOWNSAMPLING_BLOCKS), tensors.get(f"{name}.bn3.bias", tensors[f"{name}.bn2.bias"])
        shapes.append((*(-(-side // stride) for side in shapes[-1][:2]), len(bias)))
    return shapes


compute_map_shapes = compute_block_shapes


def _apply_stem(tensors: Tensors, ops: Operations, pixels: Tensor) -> Tensor:
    """The pixel normalization cannot be folded into the convolution, because the padding follows it."""
    identity = Linear(np.eye(3, dtype=np.float32), np.zeros(3, np.float32))
    maps = ops.apply_dense(pixels, identity.fold_pixel_normalization(pixels.shape[-1]))
    return ops.convolve(maps, _fold_batch_norm(tensors, "conv_stem", "bn1"), 2, "hard_swish")


def _apply_block(tensors: Tensors, name: str, ops: Operations, maps: Tensor) -> Tensor:
    activation = "relu" if name < _FIRST_HARD_SWISH_BLOCK else "hard_swish"
    layers = ("conv_pw", "conv_dw", "conv_pwl") if f"{name}.bn3.bias" in tensors else ("conv_dw", "conv_pw")
    *expansion, depthwise, projection = (
        _fold_batch_norm(tensors, f"{name}.{layer}", f"{name}.bn{number}") for number, layer in enumerate(layers, 1)
    )
    hidden = ops.convolve(maps, expansion[0], 1, activation) if expansion else maps
    hidden = ops.convolve_depthwise(hidden, depthwise, 1 + (name in _DOWNSAMPLING_BLOCKS), activation)
    if f"{name}.se.conv_reduce.bias" in tensors:  # squeeze and excitation
        gates = ops.numpy.reshape(ops.reduce_mean(hidden), (-1, 1, 1, hidden.shape[-1]))
        gates = ops.convolve(gates, Linear.from_tensors(tensors, f"{name}.se.conv_reduce"), 1, "relu")
        hidden = hidden * ops.convolve(gates, Linear.from_tensors(tensors, f"{name}.se.conv_expand"), 1, "hard_sigmoid")
    hidden = ops.convolve(hidden, projection, 1)
    return maps + hidden if name == "blocks.0.0" or not name.endswith(".0") else hidden


def _apply_pooling(tensors: Tensors, ops: Operations, maps: Tensor) -> Tensor:
    maps = ops.convolve(maps, _fold_batch_norm(tensors, "blocks.6.0.conv", "blocks.6.0.bn1"), 1, "hard_swish")
    head = Linear.from_tensors(tensors, "conv_head")
    return ops.apply_dense(ops.reduce_mean(maps), Linear(head.kernel[0, 0], head.bias), "hard_swish")


def _fold_batch_norm(tensors: Tensors, convolution: str, norm: str) -> Linear:
    scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
    bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
    return Linear(tensors[f"{convolution}.weight"].transpose(2, 3, 1, 0) * scale, bias)
