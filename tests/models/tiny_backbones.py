"""Very small MobileNet, DINOv2 and ConvNeXt backbones with random weights."""

import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ensemble.models.backbones import weights

MOBILENET_BLOCKS = {f"blocks.{stage}.0": (16, 3, 0, 8) for stage in range(5)} | {"blocks.5.0": (16, 5, 8, 16)}
LAYOUTS = {
    "mobilenet": weights.make_mobilenet_layout(MOBILENET_BLOCKS | {"blocks.5.1": (32, 3, 8, 16)}, 32, 48),
    "dinov2": weights.make_dinov2_layout(width=16, depth=4, grid=5),
    "convnext": weights.make_convnext_layout(widths=(8, 8, 16, 32), depths=(1, 1, 1, 2)),
}


def create_tiny_tensors(name, seed=0):
    rng = np.random.default_rng(seed)

    def draw_tensor(key, shape):
        values = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            return values / math.sqrt(math.prod(shape[1:]))
        return values / 10 + (1 if key.endswith("weight") else 0 if key.endswith(("bias", "mean")) else 0.5)

    return {key: draw_tensor(key, shape) for key, shape in LAYOUTS[name].items()}


def write_tiny_backbones(directory, seed=0):
    """Write the weights to `directory` and return it, for use as `weights=`."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for name in LAYOUTS:
        save_file(create_tiny_tensors(name, seed), directory / f"{name}.safetensors")
    return directory
