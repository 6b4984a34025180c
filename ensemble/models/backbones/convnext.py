"""ConvNeXt (Liu et al., 2022), a convolutional network."""

from functools import partial

from ensemble.checkpoint.tensors import Tensors
from ensemble.models.backbones.operations import Linear, Operations, Stage, Tensor, get_scale_and_shift
from ensemble.models.backbones.weights import list_numbered_prefixes

TEXTURE_DEPTH, TEXTURE_VECTORS = 2 / 3, 2
GRID_DEPTHS = (1 / 3, 2 / 3, 5 / 6)


def list_stages(tensors: Tensors) -> list[Stage]:
    stages = list_numbered_prefixes(tensors, "stages")
    names = [name for stage in stages for name in list_numbered_prefixes(tensors, f"{stage}.blocks")]
    blocks = [partial(_apply_block, tensors, name) for name in names]
    return [partial(_apply_stem, tensors), *blocks, partial(_apply_pooling, tensors)]


def get_embedding_size(tensors: Tensors) -> int:
    return len(tensors["head.norm.bias"])


def compute_texture_features(ops: Operations, maps: Tensor) -> list[Tensor]:
    return [ops.reduce_mean(maps), ops.reduce_std(maps)]


def compute_block_shapes(tensors: Tensors, size: tuple[int, int]) -> list[tuple[int, ...]]:
    """Return the output shapes of the stem and of each block."""
    blocks = [
        (size[0] // (4 << index), size[1] // (4 << index), len(tensors[f"{name}.gamma"]))
        for index, stage in enumerate(list_numbered_prefixes(tensors, "stages"))
        for name in list_numbered_prefixes(tensors, f"{stage}.blocks")
    ]
    return [blocks[0], *blocks]


compute_map_shapes = compute_block_shapes


def to_feature_map(_ops: Operations, _tensors: Tensors, maps: Tensor, _size: tuple[int, int]) -> Tensor:
    return maps


def _apply_stem(tensors: Tensors, ops: Operations, pixels: Tensor) -> Tensor:
    projection = Linear.from_tensors(tensors, "stem.0").fold_pixel_normalization(pixels.shape[-1])
    return _apply_layer_norm(tensors, "stem.1", ops, ops.convolve(pixels, projection, len(projection.kernel)))


def _apply_block(tensors: Tensors, name: str, ops: Operations, maps: Tensor) -> Tensor:
    downsample = name.replace("blocks.0", "downsample")
    if f"{downsample}.1.weight" in tensors:  # the first block of every stage except the first
        linear = Linear.from_tensors(tensors, f"{downsample}.1", input_norm=f"{downsample}.0")
        maps = ops.convolve(ops.normalize(maps), linear, len(linear.kernel))
    expansion = Linear.from_tensors(tensors, f"{name}.mlp.fc1", input_norm=f"{name}.norm")
    projection = Linear.from_tensors(tensors, f"{name}.mlp.fc2").scale_outputs(tensors[f"{name}.gamma"])
    hidden = ops.normalize(ops.convolve_depthwise(maps, Linear.from_tensors(tensors, f"{name}.conv_dw")))
    return maps + ops.apply_dense(ops.apply_dense(hidden, expansion, "gelu"), projection)


def _apply_pooling(tensors: Tensors, ops: Operations, maps: Tensor) -> Tensor:
    return _apply_layer_norm(tensors, "head.norm", ops, ops.reduce_mean(maps))


def _apply_layer_norm(tensors: Tensors, name: str, ops: Operations, maps: Tensor) -> Tensor:
    scale, shift = map(ops.to_constant, get_scale_and_shift(tensors, name))
    return ops.normalize(maps) * scale + shift
