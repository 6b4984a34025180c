"""The forward pass of a backbone as a list of stages (stem, blocks, pooling), and the feature layers that it yields.

The layer "pooled" is the embedding followed by texture features, which help with scans and surfaces. A layer such as
"block8" is that block's feature map averaged over a grid, which keeps the spatial layout that letters and signs need.
"""

import math
from collections.abc import Sequence

import numpy as np

from ensemble.checkpoint.tensors import Tensors
from ensemble.errors import InputError
from ensemble.models.backbones import convnext, dinov2, mobilenet
from ensemble.models.backbones.operations import PIXEL_OFFSET, Linear, Operations, Stage, Tensor, make_bicubic_resampler
from ensemble.models.specs import POOLED

Size = tuple[int, int]
_FAMILIES = {"mobilenet": mobilenet, "dinov2": dinov2, "convnext": convnext}
_GRID_SIZE = 4


def apply_frozen_stages(
    name: str, tensors: Tensors, size: Size, tuned_blocks: int, layers: Sequence[str], ops: Operations, pixels: Tensor
) -> list[Tensor]:
    """Return each of `layers`, without running later stages. With tuned blocks, the only layer is their input."""
    family, stages = _FAMILIES[name], _split_stages(name, tensors, tuned_blocks)[0]
    indices = [len(stages) - 1 if layer == POOLED else int(layer.removeprefix("block")) for layer in layers]
    maps, outputs = _resize_images(ops, pixels - ops.to_constant(np.array([PIXEL_OFFSET], np.float32)), size), []
    for stage in stages[: max(indices) + 1]:
        outputs.append(maps := stage(ops, maps))
    if tuned_blocks:
        return [maps]

    def compute_layer(layer: str, index: int) -> Tensor:
        if layer != POOLED:
            return _average_over_grid(ops, family.to_feature_map(ops, tensors, outputs[index], size))
        texture = family.compute_texture_features(ops, _select_block(outputs[:-1], family.TEXTURE_DEPTH))
        return ops.numpy.concatenate([outputs[index], *texture], axis=-1)

    return list(map(compute_layer, layers, indices))


def apply_tuned_stages(name: str, tensors: Tensors, tuned_blocks: int, ops: Operations, maps: Tensor) -> Tensor:
    for stage in _split_stages(name, tensors, tuned_blocks)[1]:
        maps = stage(ops, maps)
    return maps


def get_embedding_size(name: str, tensors: Tensors) -> int:
    return _FAMILIES[name].get_embedding_size(tensors)


def compute_layer_shapes(name: str, tensors: Tensors, size: Size, tuned_blocks: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of every layer for one image, without building the model."""
    family, frozen_stages = _FAMILIES[name], _split_stages(name, tensors, tuned_blocks)[0]
    shapes = family.compute_block_shapes(tensors, size)
    if tuned_blocks:
        return {POOLED: shapes[len(frozen_stages) - 1]}
    texture_size = family.TEXTURE_VECTORS * _select_block(shapes, family.TEXTURE_DEPTH)[-1]
    layer_shapes: dict[str, tuple[int, ...]] = {POOLED: (get_embedding_size(name, tensors) + texture_size,)}
    for index, (*sides, width) in enumerate(family.compute_map_shapes(tensors, size)[1:], 1):
        layer_shapes[f"block{index}"] = (math.prod(min(side, _GRID_SIZE) for side in sides) * width,)
    return layer_shapes


def list_candidate_layers(name: str, tensors: Tensors) -> list[tuple[str, ...]]:
    """Return the inputs of the heads that member selection compares. The last one joins two layers."""
    family = _FAMILIES[name]
    blocks = [f"block{index}" for index in range(len(family.list_stages(tensors)) - 1)]
    grids = list(dict.fromkeys(_select_block(blocks, depth) for depth in family.GRID_DEPTHS))
    return [(POOLED,), *((grid,) for grid in grids), (grids[len(grids) // 2], POOLED)]


def _select_block[T](blocks: Sequence[T], depth: float) -> T:
    """`blocks` starts with the stem, and `depth` is a fraction of the block count."""
    return blocks[max(1, round(depth * (len(blocks) - 1)))]


def _average_over_grid(ops: Operations, maps: Tensor) -> Tensor:
    """Use a matrix product, because the sides of `maps` need not be multiples of the grid size."""

    def compute_cell_weights(side: int) -> np.ndarray:
        edges, pixels = np.linspace(0, side, min(side, _GRID_SIZE) + 1), np.arange(side)[:, None]
        overlaps = (np.minimum(pixels + 1, edges[1:]) - np.maximum(pixels, edges[:-1])).clip(0)
        return overlaps / overlaps.sum(0)

    _, rows, columns, width = maps.shape
    kernel = np.kron(compute_cell_weights(rows), compute_cell_weights(columns)).astype(np.float32)
    channels = ops.numpy.transpose(ops.numpy.reshape(maps, (-1, rows * columns, width)), (0, 2, 1))
    cells = ops.apply_dense(channels, Linear(kernel, np.zeros(kernel.shape[1], np.float32)))
    return ops.numpy.reshape(cells, (-1, width * kernel.shape[1]))


def _split_stages(name: str, tensors: Tensors, tuned_blocks: int) -> tuple[list[Stage], list[Stage]]:
    stages = _FAMILIES[name].list_stages(tensors)
    if tuned_blocks > len(stages) - 2:
        raise InputError(f"Cannot tune {tuned_blocks} blocks of {name}, which has {len(stages) - 2}.")
    frozen_count = len(stages) - 1 - tuned_blocks if tuned_blocks else len(stages)
    return stages[:frozen_count], stages[frozen_count:]


def _resize_images(ops: Operations, pixels: Tensor, size: Size) -> Tensor:
    """Resize with two matrix products, because resize operations differ between runtimes."""
    _, height, width, _ = pixels.shape
    if (height, width) == tuple(size):
        return pixels
    for axes, old_size, new_size in (((0, 3, 1, 2), width, size[1]), ((0, 1, 3, 2), height, size[0])):
        resampler = make_bicubic_resampler(old_size, new_size, antialias=True)
        pixels = ops.apply_dense(ops.numpy.transpose(pixels, axes), resampler)
    return ops.numpy.transpose(pixels, (0, 3, 2, 1))
