"""The built-in models and their default hyperparameters, adapted to the dataset's shape, size and kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ensemble.errors import InputError
from ensemble.models.backbones.defaults import BACKBONE_NAMES, PRETRAINED_NAMES, parse_backbone_choice
from ensemble.models.specs import Augmentation, Block, BuiltInArchitecture, Hyperparameters, Shape
from ensemble.option_formatting import format_option
from ensemble.options import ModelChoice

AUTO, PRETRAINED = "auto", "pretrained"
LONG_RUN_SHIFT = 0.04  # long runs overfit without this augmentation
_MNIST_EXAMPLES = 55_000
_MAX_FEATURE_MAP_SIZE = 16
_UNAUGMENTED_FRACTION = 0.15  # of a cycle
_SameConv = partial(Block, kernel=3, norm=True)
_ValidConv = partial(Block, kernel=3, padding="valid", norm=True)
_PooledConv = partial(Block, kernel=3, pool=True)


@dataclass(frozen=True)
class TextbookModel:
    blocks: tuple[Block, ...]
    optimizer: str
    learning_rate: float
    batch_size: int
    epochs: int = 0
    steps: int = 0
    starts_from_zeros: bool = False


@dataclass(frozen=True)
class TunedModel:
    """The layers for 28×28 images and the hyperparameters for a dataset of MNIST's size."""

    convolutions: tuple[Block, ...]
    dense_units: int  # 0 for none, unless there are many classes
    dropout: float  # of the last hidden layer
    batch_size: int
    steps: int
    learning_rate: float
    weight_decay: float
    augmentation: Augmentation
    ends_without_augmentation: bool = True


_CNN2_BLOCKS = (_PooledConv(32), _PooledConv(64))
_CLASSIC_BLOCKS = (*(_PooledConv(width, dropout=0.3) for width in (32, 64, 128)), Block(625, dropout=0.5))
TEXTBOOK_MODELS = {
    "softmax": TextbookModel((), "sgd", 0.5, 100, steps=1000, starts_from_zeros=True),
    "mlp": TextbookModel((Block(512),), "rmsprop", 0.001, 128, epochs=10),
    "dnn": TextbookModel((Block(256, dropout=0.3),) * 2, "adam", 0.001, 100, epochs=15),
    "cnn2": TextbookModel(_CNN2_BLOCKS, "sgd", 0.1, 100, epochs=15),
    "cnn2-dense": TextbookModel((*_CNN2_BLOCKS, Block(256, dropout=0.3)), "adam", 0.001, 100, epochs=15),
    "classic": TextbookModel(_CLASSIC_BLOCKS, "adam", 0.001, 100, epochs=20),
}
# Images of an unknown kind are never flipped, because the label may depend on the orientation.
TUNED_MODELS = {
    "fast": TunedModel(
        (_SameConv(32, pool=True), _ValidConv(64, pool=True), _SameConv(64), _ValidConv(96)),
        dense_units=128,
        dropout=0.1,
        batch_size=72,
        steps=2500,
        learning_rate=0.009,
        weight_decay=0.3,
        augmentation=Augmentation(shift=0.04),
        ends_without_augmentation=False,
    ),
    "best": TunedModel(
        (
            *(_ValidConv(32, pool=True), _ValidConv(48), _ValidConv(96, pool=True)),
            *(_SameConv(128), _ValidConv(160), _ValidConv(192, pool=True)),
        ),
        dense_units=0,
        dropout=0.1,
        batch_size=128,
        steps=5500,
        learning_rate=0.008,
        weight_decay=0.3,
        augmentation=Augmentation(shift=0.1, rotate=10, zoom=0.15),
    ),
}
_FAST, _BEST = TUNED_MODELS["fast"], TUNED_MODELS["best"]
# MNIST-like images are small and their classes differ in fine detail, so this model pools later.
_BEST_ON_MNIST_FAMILY = replace(
    _BEST,
    convolutions=(_SameConv(16), _SameConv(32, pool=True), _SameConv(64, pool=True), _SameConv(128), _ValidConv(128)),
    dense_units=192,
    dropout=0.2,
)
_TUNED_MODELS_BY_KIND = {
    # Handwriting is simple and has blank margins, so it needs no padding and fewer layers.
    ("fast", "handwriting"): replace(
        _FAST,
        convolutions=(_ValidConv(16, pool=True, kernel=5), _ValidConv(32), _ValidConv(48, pool=True)),
        batch_size=56,
        learning_rate=0.006,
        weight_decay=0.2,
        augmentation=Augmentation(shift=0.07, rotate=10, zoom=0.1),
        ends_without_augmentation=True,
    ),
    ("best", "handwriting"): replace(
        _BEST_ON_MNIST_FAMILY, weight_decay=0.2, augmentation=Augmentation(shift=0.1, rotate=15, zoom=0.15)
    ),
    ("fast", "fashion"): replace(_FAST, augmentation=Augmentation(flip=True), ends_without_augmentation=True),
    ("best", "fashion"): replace(_BEST_ON_MNIST_FAMILY, augmentation=Augmentation(shift=0.04, flip=True)),
    ("fast", "photos"): replace(_FAST, augmentation=Augmentation(shift=0.07, flip=True)),
    ("best", "photos"): replace(_BEST, augmentation=replace(_BEST.augmentation, flip=True)),
}
BUILTIN_NAMES = (*TUNED_MODELS, *TEXTBOOK_MODELS)


def check_model_name(name: str) -> None:
    valid_names = (AUTO, PRETRAINED, *BACKBONE_NAMES, *BUILTIN_NAMES)
    if name not in valid_names and ":" not in name and not parse_backbone_choice(name):
        raise InputError(f"Unknown model {name!r}. Choose from {', '.join(valid_names)}, or specify file.py:name.")


def expand_model_choices(choices: Sequence[ModelChoice]) -> list[ModelChoice]:
    """Replace "pretrained" with the backbone names, and "auto" with nothing."""
    if AUTO in choices and len(choices) > 1:
        raise InputError(f"{format_option('model', AUTO)} selects all models and cannot be combined with others.")
    groups = (PRETRAINED_NAMES if choice == PRETRAINED else [choice] for choice in choices if choice != AUTO)
    return [choice for group in groups for choice in group]


def create_architecture(name: str, shape: Shape, num_classes: int, kind: str = "unknown") -> BuiltInArchitecture:
    if textbook := TEXTBOOK_MODELS.get(name):
        return BuiltInArchitecture(textbook.blocks, textbook.starts_from_zeros)
    return _adapt_to_image_shape(_get_tuned_model(name, kind), shape, num_classes)


def _get_tuned_model(name: str, kind: str) -> TunedModel:
    return _TUNED_MODELS_BY_KIND.get((name, kind), TUNED_MODELS[name])


def get_default_hyperparameters(
    name: str, example_count: int, kind: str, batch_size: int | None = None
) -> Hyperparameters:
    """Return the defaults of the built-in model `name`, or those for user models if `name` is not built in."""
    if textbook := TEXTBOOK_MODELS.get(name):
        batch_size = min(batch_size or textbook.batch_size, example_count)
        steps = textbook.steps or convert_epochs_to_steps(textbook.epochs, example_count, batch_size)
        return Hyperparameters(textbook.optimizer, textbook.learning_rate, batch_size, steps)
    if name not in TUNED_MODELS:
        batch_size = min(batch_size or 64, example_count)
        return Hyperparameters("adam", 0.001, batch_size, max(_scale_steps(2500, example_count, batch_size), 500))
    tuned_model = _get_tuned_model(name, kind)
    batch_size = min(batch_size or tuned_model.batch_size, example_count)
    return Hyperparameters(
        "muon",
        tuned_model.learning_rate,
        batch_size,
        _scale_steps(tuned_model.steps, example_count, batch_size),
        anneals=True,
        weight_decay=tuned_model.weight_decay,
        betas=(0.85, 0.98),
        augmentation=tuned_model.augmentation,
        settling=_UNAUGMENTED_FRACTION if tuned_model.ends_without_augmentation else 0.0,
    )


def convert_epochs_to_steps(epochs: float, example_count: int, batch_size: int) -> int:
    return math.ceil(epochs * example_count / batch_size)


def _scale_steps(mnist_steps: int, example_count: int, batch_size: int) -> int:
    """Give small datasets more epochs in fewer steps, and every dataset at least two epochs."""
    steps = mnist_steps * max(0.12, math.sqrt(example_count / _MNIST_EXAMPLES))
    return 50 * max(round(steps / 50), math.ceil(convert_epochs_to_steps(2, example_count, batch_size) / 50))


def _adapt_to_image_shape(tuned_model: TunedModel, shape: Shape, num_classes: int) -> BuiltInArchitecture:
    """Add pooling blocks for large images and padding for small ones."""
    first_block, *other_blocks = tuned_model.convolutions
    max_side, min_side = max(shape[:2]), min(shape[:2])
    if max_side > 48:  # without a stride, the first two layers would dominate the step time
        first_block = replace(first_block, kernel=5, stride=2, padding="same")
    pool_count = max(0, math.ceil(math.log2(max_side / (2 * first_block.stride * _MAX_FEATURE_MAP_SIZE))))
    blocks = []
    for block in (first_block, *[_SameConv(first_block.width, pool=True)] * pool_count, *other_blocks):
        blocks.append(block if min_side >= block.kernel else replace(block, padding="same"))
        min_side = blocks[-1].compute_output_size(min_side)
    width = max(tuned_model.dense_units, min(2 * num_classes, 512))
    if tuned_model.dense_units or width > blocks[-1].width:
        blocks.append(Block(width, norm=True))
    return BuiltInArchitecture((*blocks[:-1], replace(blocks[-1], dropout=tuned_model.dropout)))
