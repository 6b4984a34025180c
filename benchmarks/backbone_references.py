"""Write the features that the publishers' own code gives, which the tests compare the backbones with.

python benchmarks/backbone_references.py tests/models/backbones/references.npz
"""

import sys

import numpy as np
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

from ensemble.models.backbones.weights import RELEASES

SIZES = {"mobilenet": (168, 128), "dinov2": (168, 140), "convnext": (160, 128)}  # not square, to detect swapped axes


def create_test_image() -> np.ndarray:
    """Return colored squares with added noise."""
    random = np.random.default_rng(0)
    squares = random.integers(0, 200, (6, 5, 3)).repeat(4, 0).repeat(4, 1)
    return (squares + random.integers(0, 56, squares.shape)).astype(np.uint8)


def preprocess_image(image: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
    pixels = torch.tensor(image).permute(2, 0, 1)[None] / 255
    mean, std = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return (torch.nn.functional.interpolate(pixels, size, mode="bicubic") - mean) / std


def average_over_grid(maps: torch.Tensor) -> torch.Tensor:
    """Average `maps` (channels first) over 4 × 4 cells of equal area, by splitting every pixel into 4 × 4."""
    return torch.nn.functional.adaptive_avg_pool2d(maps.repeat_interleave(4, 1).repeat_interleave(4, 2), 4).flatten()


def compute_dinov2_layers(pixels: torch.Tensor) -> dict[str, torch.Tensor]:
    release = RELEASES["dinov2"]
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformer = transformers.Dinov2Model.from_pretrained(release.repository, config=config, revision=release.revision)
    outputs = transformer.eval()(pixels, output_hidden_states=True)
    tokens = outputs.last_hidden_state[0]
    patches = [torch.nn.functional.layer_norm(state[0, 1:], (384,), eps=1e-6) for state in outputs.hidden_states]
    grids = {f"block{n}": average_over_grid(patches[n].T.reshape(384, pixels.shape[2] // 14, -1)) for n in (4, 8, 12)}
    return grids | {"pooled": torch.cat([tokens[0], tokens[1:].mean(0), patches[9].std(0, correction=0)])}


def compute_timm_layers(name: str, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
    release = RELEASES[name]
    source = {"file": hf_hub_download(release.repository, "model.safetensors", revision=release.revision)}
    model_name = release.repository.removeprefix("timm/")
    network = timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=source, num_classes=0)
    stages = network.blocks if name == "mobilenet" else [stage.blocks for stage in network.stages]
    maps = [pixels[0]]
    for block in (block for stage in stages for block in stage):
        block.register_forward_hook(lambda block, inputs, output: maps.append(output[0].clone()))
    embedding = network.eval()(pixels)[0]
    pooled = torch.cat([embedding, maps[12].mean((1, 2)), maps[12].std((1, 2), correction=0)])
    return {f"block{n}": average_over_grid(maps[n]) for n in (6, 12, 15)} | {"pooled": pooled}


@torch.no_grad()
def main(output_path: str) -> None:
    image = create_test_image()
    arrays = {"image": image}
    for name, size in SIZES.items():
        pixels = preprocess_image(image, size)
        layers = compute_dinov2_layers(pixels) if name == "dinov2" else compute_timm_layers(name, pixels)
        arrays |= {f"{name}_{layer}": values.numpy() for layer, values in layers.items()}
        arrays[f"{name}_size"] = np.array(size)
    np.savez_compressed(output_path, **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
