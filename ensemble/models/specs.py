"""Architectures and hyperparameters as plain values. A run stores them, so new defaults never change it."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from ensemble.errors import InputError
from ensemble.option_formatting import format_option

if TYPE_CHECKING:
    import numpy as np
Shape = tuple[int, int, int]
POOLED = "pooled"  # the last layer of a backbone
COMPILED_OPTIMIZER = "compiled"  # the optimizer that a user's builder passed to `compile`


class Images(Protocol):
    """Model inputs: images or their features, which need not be in memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: "slice | np.ndarray", /) -> "np.ndarray": ...


@dataclass(frozen=True)
class Block:
    """A convolution (a dense layer if `kernel` is 0), then pooling, normalization, ReLU and dropout."""

    width: int
    kernel: int = 0
    stride: int = 1
    padding: str = "same"
    pool: bool = False
    norm: bool = False
    dropout: float = 0.0

    def compute_output_size(self, size: int) -> int:
        if self.padding == "valid":
            size -= self.kernel - 1
        return math.ceil(math.ceil(size / self.stride) / (2 if self.pool else 1))


@dataclass(frozen=True)
class BuiltInArchitecture:
    blocks: tuple[Block, ...]
    starts_from_zeros: bool = False

    @property
    def dropout_rates(self) -> list[float]:
        return [block.dropout for block in self.blocks]

    def with_dropout(self, rates: tuple[float, ...]) -> "BuiltInArchitecture":
        """Apply one rate to all layers that have dropout, or one rate per layer."""
        indices = [index for index, block in enumerate(self.blocks) if block.dropout]
        if not indices or len(rates) == len(self.blocks):
            indices = list(range(len(self.blocks)))
        if not indices:
            raise InputError(f"{format_option('dropout')} does not apply: this model has no hidden layer.")
        if len(rates) not in (1, len(indices)):
            counts = " or ".join(map(str, sorted({1, len(indices), len(self.blocks)}))) + " rates"
            raise InputError(f"{format_option('dropout')} takes {counts} for this model, not {len(rates)}.")
        blocks = list(self.blocks)
        for index, dropout_rate in zip(indices, rates * len(indices), strict=False):
            blocks[index] = replace(blocks[index], dropout=dropout_rate)
        return replace(self, blocks=tuple(blocks))


@dataclass(frozen=True)
class UserArchitecture:
    """The properties of a user's Keras model, inferred when the run is created."""

    config: dict[str, Any] | None  # None if the model contains custom code
    config_gives_initial_weights: bool  # false for pretrained weights, which only the builder has
    variable_shapes: tuple[tuple[int, ...], ...]
    rescales_pixels: bool
    ends_in_softmax: bool
    frozen: tuple[str, ...] = field(default=(), compare=False)  # tensors that the run stores once


@dataclass(frozen=True)
class PretrainedArchitecture:
    """A small head on a frozen backbone, whose last blocks may be trained with it."""

    backbone: str
    size: tuple[int, int]  # the backbone's input size, to which it resizes images
    tuned_blocks: int
    hidden: int  # units in the head's hidden layer, if it has one
    dropout: float
    features: tuple[int, ...] = ()  # the shape of the head's input for one image
    digest: str = ""  # of the backbone's weights
    layers: tuple[str, ...] = (POOLED,)  # concatenated to form the head's input
    starts_from_ridge: bool = False  # otherwise the output layer starts from zeros

    @property
    def dropout_rates(self) -> list[float]:
        return [self.dropout]

    def with_dropout(self, rates: tuple[float, ...]) -> "PretrainedArchitecture":
        """Apply the last of `rates` to the head."""
        return replace(self, dropout=rates[-1])


Architecture = BuiltInArchitecture | UserArchitecture | PretrainedArchitecture


@dataclass(frozen=True)
class Augmentation:
    """The maximum magnitude of each random transform."""

    shift: float = 0.0  # fraction of the image's side, rounded to whole pixels
    rotate: float = 0.0  # degrees
    zoom: float = 0.0  # fraction of the image's size
    flip: bool = False  # horizontal


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: str
    learning_rate: float
    batch_size: int
    steps: int
    anneals: bool = False  # the learning rate warms up and decays to zero; otherwise it is constant
    weight_decay: float = 0.0  # each step shrinks kernels by weight_decay * learning_rate
    betas: tuple[float, float] = (0.9, 0.999)
    augmentation: Augmentation = Augmentation()
    settling: float = 0.0  # the final fraction of each cycle, in which images are not shifted, rotated or zoomed
    views: int = 0  # on a frozen backbone: the augmented copies of each image, whose features are computed once
    tuning_share: float = 1.0  # the learning rate factor for a backbone's tuned blocks
    keras_optimizer: dict[str, Any] | None = None  # the class and the config of a compiled optimizer
    label_smoothing: float = 0.0
