"""DINOv2 (Oquab et al., 2023), a vision transformer."""

import math
from functools import partial

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.models.backbones.operations import (
    Linear,
    Operations,
    Stage,
    Tensor,
    get_scale_and_shift,
    make_bicubic_resampler,
)
from ensemble.models.backbones.weights import list_numbered_prefixes

TEXTURE_DEPTH, TEXTURE_VECTORS = 3 / 4, 1
GRID_DEPTHS = (1 / 3, 2 / 3, 1)
_HEAD_WIDTH = 64


def list_stages(tensors: Tensors) -> list[Stage]:
    blocks = [partial(_apply_block, tensors, name) for name in list_numbered_prefixes(tensors, "encoder.layer")]
    return [partial(_apply_stem, tensors), *blocks, partial(_apply_pooling, tensors)]


def get_embedding_size(tensors: Tensors) -> int:
    return 2 * len(tensors["layernorm.bias"])


def compute_texture_features(ops: Operations, tokens: Tensor) -> list[Tensor]:
    return [ops.reduce_std(ops.numpy.split(ops.normalize(tokens), [1], axis=1)[1])]


def compute_block_shapes(tensors: Tensors, size: tuple[int, int]) -> list[tuple[int, ...]]:
    """Return the output shapes of the stem and of each block."""
    return [(1 + rows * columns, width) for rows, columns, width in compute_map_shapes(tensors, size)]


def compute_map_shapes(tensors: Tensors, size: tuple[int, int]) -> list[tuple[int, ...]]:
    width, _, patch_size, _ = tensors["embeddings.patch_embeddings.projection.weight"].shape
    return [(size[0] // patch_size, size[1] // patch_size, width)] * (len(list_stages(tensors)) - 1)


def to_feature_map(ops: Operations, tensors: Tensors, tokens: Tensor, size: tuple[int, int]) -> Tensor:
    """Normalize the patch tokens, because a few have very large norms."""
    patches = ops.numpy.split(ops.normalize(tokens), [1], axis=1)[1]
    return ops.numpy.reshape(patches, (-1, *compute_map_shapes(tensors, size)[0]))


def _apply_stem(tensors: Tensors, ops: Operations, pixels: Tensor) -> Tensor:
    projection = Linear.from_tensors(tensors, "embeddings.patch_embeddings.projection")
    maps = ops.convolve(pixels, projection.fold_pixel_normalization(pixels.shape[-1]), len(projection.kernel))
    _, rows, columns, width = maps.shape
    tokens = ops.numpy.pad(ops.numpy.reshape(maps, (-1, rows * columns, width)), ((0, 0), (1, 0), (0, 0)))
    return tokens + ops.to_constant(_interpolate_position_embeddings(tensors, rows, columns))


def _interpolate_position_embeddings(tensors: Tensors, rows: int, columns: int) -> np.ndarray:
    """Return the class token, followed by the position embeddings resampled to `rows` × `columns`."""
    embeddings = tensors["embeddings.position_embeddings"][0]
    grid_size = math.isqrt(len(embeddings) - 1)
    grid = embeddings[1:].reshape(grid_size, grid_size, -1)
    grid = np.einsum("yxc,yr->rxc", grid, make_bicubic_resampler(grid_size, rows, antialias=False).kernel)
    grid = np.einsum("rxc,xk->rkc", grid, make_bicubic_resampler(grid_size, columns, antialias=False).kernel)
    return np.concatenate([embeddings[:1] + tensors["embeddings.cls_token"][0], grid.reshape(rows * columns, -1)])[None]


def _apply_block(tensors: Tensors, name: str, ops: Operations, tokens: Tensor) -> Tensor:
    tokens = tokens + _apply_attention(tensors, name, ops, ops.normalize(tokens))
    expansion = Linear.from_tensors(tensors, f"{name}.mlp.fc1", input_norm=f"{name}.norm2")
    projection = Linear.from_tensors(tensors, f"{name}.mlp.fc2").scale_outputs(tensors[f"{name}.layer_scale2.lambda1"])
    return tokens + ops.apply_dense(ops.apply_dense(ops.normalize(tokens), expansion, "gelu"), projection)


def _apply_attention(tensors: Tensors, name: str, ops: Operations, tokens: Tensor) -> Tensor:
    _, length, width = tokens.shape
    heads = max(1, width // _HEAD_WIDTH)

    def compute_heads(role: str, scale: float = 1.0) -> Tensor:
        linear = Linear.from_tensors(tensors, f"{name}.attention.attention.{role}", input_norm=f"{name}.norm1")
        projected = ops.apply_dense(tokens, linear.scale_outputs(scale))
        return ops.numpy.transpose(ops.numpy.reshape(projected, (-1, length, heads, width // heads)), (0, 2, 1, 3))

    attended = ops.apply_attention(
        compute_heads("query", math.sqrt(heads / width)), compute_heads("key"), compute_heads("value")
    )
    merged = ops.numpy.reshape(ops.numpy.transpose(attended, (0, 2, 1, 3)), (-1, length, width))
    output = Linear.from_tensors(tensors, f"{name}.attention.output.dense")
    return ops.apply_dense(merged, output.scale_outputs(tensors[f"{name}.layer_scale1.lambda1"]))


def _apply_pooling(tensors: Tensors, ops: Operations, tokens: Tensor) -> Tensor:
    """Concatenate the class token and the mean of the patch tokens."""
    scale, shift = (ops.to_constant(np.tile(values, (1, 2))) for values in get_scale_and_shift(tensors, "layernorm"))
    token_groups = ops.numpy.split(ops.normalize(tokens), [1], axis=1)
    return ops.numpy.concatenate([ops.reduce_mean(group) for group in token_groups], axis=-1) * scale + shift
