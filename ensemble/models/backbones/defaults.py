"""When to use pretrained backbones, and their default image size, head and hyperparameters."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ensemble.errors import InputError
from ensemble.models.specs import POOLED, Augmentation, Hyperparameters, PretrainedArchitecture, Shape

BACKBONE_NAMES = ("mobilenet", "dinov2", "convnext")
PRETRAINED_NAMES = ("dinov2", "convnext")  # members use these in turn, so the usually better one is first
BASELINE_BACKBONE = "mobilenet"  # too cheap to be worth dropping
SMALL_IMAGE_SIZE = 64
_DEFAULT_IMAGE_SIZE = 168
_MAX_INPUT_SIZE = 448  # the memory of attention grows with the fourth power of the size
STRIDES = {"mobilenet": 8, "dinov2": 14, "convnext": 32}
_FLOPS_PER_PIXEL = {"mobilenet": 20_000, "dinov2": 235_000, "convnext": 180_000}
_LARGE_DATASET_SIZE = 20_000  # images; over ten minutes on two cores at the default sizes
_MIN_EXAMPLES_FOR_HIDDEN_LAYER = 8_000  # training images; with fewer, a linear head is as good or better
_TUNED_BLOCKS = {"mobilenet": 3, "dinov2": 2, "convnext": 3}
_TUNED_LEARNING_RATE_FACTORS = {"mobilenet": 0.1, "dinov2": 0.02, "convnext": 0.1}  # DINOv2's weights are smaller
_MAX_RIDGE_EXAMPLES = 4_000  # training images; the time of the closed form grows with the cube of their count
_CHOICE = re.compile(rf"({'|'.join(BACKBONE_NAMES)})(?:@(\d{{1,9}}))?(?:/(\w+(?:\+\w+)*))?")


class BackboneChoice(NamedTuple):
    """A value of the `model` option such as dinov2, or dinov2@112/block8+pooled with an input size and layers."""

    name: str
    side: int | None = None
    layers: tuple[str, ...] = ()  # empty if they are selected

    def __str__(self) -> str:
        return self.name + f"@{self.side}" * bool(self.side) + f"/{'+'.join(self.layers)}" * bool(self.layers)


def parse_backbone_choice(choice: object) -> BackboneChoice | None:
    if not (isinstance(choice, str) and (match := _CHOICE.fullmatch(choice))):
        return None
    name, side, layers = match.groups()
    stride = STRIDES[name]
    if side and (int(side) % stride or not stride <= int(side) <= _MAX_INPUT_SIZE):
        raise InputError(f"The input size in {choice} must be a multiple of {stride} up to {_MAX_INPUT_SIZE}.")
    return BackboneChoice(name, int(side) if side else None, tuple(layers.split("+")) if layers else ())


def should_use_backbones(shape: Shape, kind: str) -> bool:
    """Return False for small grayscale images, such as MNIST's, on which training from scratch is more accurate."""
    return kind not in ("handwriting", "fashion") and (shape[2] == 3 or max(shape[:2]) > 32)


def select_image_size(shape: Shape, image_count: int) -> tuple[int, int] | None:
    """Return the preprocessing size. Small images keep their size, because the backbone upsamples them."""
    side = (
        _DEFAULT_IMAGE_SIZE
        if image_count <= _LARGE_DATASET_SIZE
        else _get_default_input_size("dinov2", shape, image_count)
    )
    return (side, side) if max(shape[:2]) > side else shape[:2]


def create_architecture(
    choice: BackboneChoice, shape: Shape, split_sizes: Mapping[str, int], fine_tune: bool
) -> PretrainedArchitecture:
    """Follow an image side above `_DEFAULT_IMAGE_SIZE`, which occurs only if the user requested it."""
    name, stride, example_count = choice.name, STRIDES[choice.name], split_sizes["train"]
    default = _get_default_input_size(name, shape, sum(split_sizes.values()))  # the backbone runs on every split
    height, width = (
        choice.side or (min(side, _MAX_INPUT_SIZE) // stride * stride if side > _DEFAULT_IMAGE_SIZE else default)
        for side in shape[:2]
    )
    hidden = 256 if example_count >= _MIN_EXAMPLES_FOR_HIDDEN_LAYER and not fine_tune else 0
    return PretrainedArchitecture(
        name,
        (height, width),
        _TUNED_BLOCKS[name] if fine_tune else 0,
        hidden,
        dropout=0.3,
        layers=choice.layers or (POOLED,),
        starts_from_ridge=example_count <= _MAX_RIDGE_EXAMPLES and not fine_tune,
    )


def estimate_flops(architecture: PretrainedArchitecture) -> int:
    """Return the approximate number of floating-point operations per image."""
    return _FLOPS_PER_PIXEL[architecture.backbone] * architecture.size[0] * architecture.size[1]


def _get_default_input_size(name: str, shape: Shape, image_count: int) -> int:
    """DINOv2 loses much accuracy at small input sizes, even on small images. ConvNeXt loses little."""
    is_large_dataset, is_small_image = image_count > _LARGE_DATASET_SIZE, max(shape[:2]) <= SMALL_IMAGE_SIZE
    if name == "dinov2":
        return 168 - STRIDES[name] * is_large_dataset
    if name == "mobilenet":
        return 128 if is_large_dataset or is_small_image else _DEFAULT_IMAGE_SIZE
    return 160 - STRIDES[name] * (is_large_dataset + (max(shape[:2]) <= 128))


def get_default_hyperparameters(
    architecture: PretrainedArchitecture, example_count: int, batch_size: int | None
) -> Hyperparameters:
    if architecture.tuned_blocks:
        factor = _TUNED_LEARNING_RATE_FACTORS[architecture.backbone]
        defaults, epochs = Hyperparameters("adam", 0.004, 16, 200, weight_decay=0.1, tuning_share=factor), 3
    elif architecture.starts_from_ridge:
        defaults, epochs = Hyperparameters("adam", 0.001, 64, 100, weight_decay=0.1), 0
    elif architecture.hidden:
        defaults, epochs = Hyperparameters("adam", 0.001, 128, 500, weight_decay=0.5), 8
    else:
        defaults, epochs = Hyperparameters("adam", 0.004, 64, 300, weight_decay=0.1), 5
    batch_size = min(batch_size or defaults.batch_size, example_count)
    steps = max(defaults.steps, 50 * round(epochs * example_count / batch_size / 50))
    return replace(defaults, batch_size=batch_size, steps=steps, anneals=True, betas=(0.9, 0.99))


def count_views(limits: Augmentation) -> int:
    """Return the number of augmented copies of each image. A flip alone has only one."""
    return 2 if limits.shift or limits.rotate or limits.zoom else int(limits.flip)
