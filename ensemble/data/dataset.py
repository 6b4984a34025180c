"""The types that loading returns, and a sample sheet of a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ensemble.data.duplicates import NO_DUPLICATE_PAIRS, NO_HASHES
from ensemble.data.image_sources import LazyRows
from ensemble.data.preprocessing.config import ImageShape, PreprocessingConfig
from ensemble.data.preprocessing.decode import to_pillow_image
from ensemble.errors import InputError
from ensemble.options import DataOptions
from ensemble.options import Source as Source

SPLITS = ("train", "validation", "test")
DEFAULT_OPTIONS = DataOptions()
SHEET_SAMPLES_PER_CLASS, SHEET_MAX_CLASSES = 12, 200
SHEET_CELL_SIZE, SHEET_PADDING = 64, 4  # in pixels; images are enlarged by an integer factor to about the cell size

ProgressCallback = Callable[..., None]  # called with (completed, total), and the task's name unless it is decoding
# Maps the typical image shape and the image count to a (height, width). None selects `compute_default_size`.
ImageSizeSelector = Callable[[ImageShape, int], tuple[int, int] | None]
Manifest = dict[str, np.ndarray]  # see manifest.py; empty if the source needs none


@dataclass(frozen=True)
class SkippedExample:
    source: str  # the name of a file or a row
    reason: str


@dataclass(frozen=True)
class GroupSummary:
    count: int  # excludes single images and mere duplicates that no rule names
    method: str
    image_count: int
    examples: tuple[str, ...]  # images of the largest group
    column: str | None

    def __str__(self) -> str:
        examples = ", ".join(self.examples)
        return f"{self.count:,} with {self.image_count:,} images, by {self.method}. The largest includes {examples}."


@dataclass(frozen=True, eq=False)
class SplitAssignment:
    """The split of each image. A run stores it, so that an image and its near-duplicates never change splits."""

    keys: dict[str, np.ndarray]  # by split: the keys of its images and the hashes of its group names
    preprocessing: PreprocessingConfig  # with which `keys` and `hashes` were computed
    hashes: np.ndarray = field(default_factory=NO_HASHES.copy)  # perceptual, one per distinct image
    duplicate_pairs: np.ndarray = field(default_factory=NO_DUPLICATE_PAIRS.copy)  # the keys of near-duplicates
    notes: tuple[str, ...] = ()  # the limitations of a migrated assignment
    group_pairs: np.ndarray | None = None  # the keys of grouped images; None for a run that predates group detection
    group_column: str | None = None  # named or detected
    group_pattern: str | None = None


@dataclass(frozen=True, eq=False)
class Split:
    images: np.ndarray | LazyRows  # uint8, examples × height × width × channels
    labels: np.ndarray  # int32 class indices
    sources: Sequence[str]
    keys: np.ndarray  # a uint64 hash of each image's preprocessed pixels
    load_original: Callable[[int, int], Image.Image | None] | None = None  # see `load_display_image`
    raw_group_ids: np.ndarray | None = None  # see `group_ids`

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def group_ids(self) -> np.ndarray:
        """Consecutive IDs from 0. Duplicates and images of one group have the same ID and must stay together."""
        return np.unique(self.keys if self.raw_group_ids is None else self.raw_group_ids, return_inverse=True)[1]

    def load_display_image(self, index: int, max_side: int = 512) -> Image.Image:
        """Return an L or RGB image within `max_side` pixels, from its file or else from the preprocessed pixels."""
        image = (self.load_original and self.load_original(index, max_side)) or to_pillow_image(self.images[index])
        image.thumbnail((max_side, max_side))
        return image


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: tuple[str, ...]
    preprocessing: PreprocessingConfig
    train: Split
    validation: Split
    test: Split
    kind: str  # "handwriting", "fashion", "photos" or "unknown"
    fingerprint: str  # of the content alone: pixels, labels, classes, splits and their order
    notes: tuple[str, ...]
    split_assignment: SplitAssignment
    skipped: tuple[SkippedExample, ...] = ()
    summary: str = ""  # how the source was interpreted
    unlabeled_paths: tuple[str, ...] = ()  # of test images without labels
    manifest: Manifest = field(default_factory=dict)
    groups: GroupSummary | None = None

    def get_split(self, name: str) -> Split:
        check_split_name(name)
        return getattr(self, name)


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    split: Split
    train_overlap_count: int = 0  # images excluded because the run trained on them or on near-duplicates
    validation_overlap_count: int = 0  # images of `split` that are in the run's validation split
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class UnsplitDataset:
    dataset: Dataset  # with every readable image in the training split
    source_splits: np.ndarray  # each image's split in the source, as an index into SPLITS
    duplicate_groups: tuple[np.ndarray, ...]  # the rows of each group of duplicates
    crossing_groups: tuple[np.ndarray, ...] = ()  # the rows of each other group that spans the source's splits


def format_skipped_examples(skipped: Sequence[SkippedExample], max_count: int = 3) -> str:
    text = " ".join(f"{example.source} cannot be read: {example.reason}." for example in skipped[:max_count])
    return text if len(skipped) <= max_count else f"{text} And {len(skipped) - max_count:,} more."


def check_split_name(name: str) -> None:
    if name not in SPLITS:
        raise InputError(f"split must be one of {', '.join(SPLITS)}, but received {name!r}.")


def render_sample_sheet(dataset: Dataset) -> Image.Image:
    """Draw one row of training images per class, next to the class name."""
    height, width, _ = dataset.preprocessing.shape
    long_side = max(height, width)
    zoom = max(1, SHEET_CELL_SIZE // long_side) if long_side <= 2 * SHEET_CELL_SIZE else 2 * SHEET_CELL_SIZE / long_side
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    font = ImageFont.load_default(14)
    # Pillow's default font has few non-ASCII glyphs, so the index distinguishes such classes.
    names = enumerate(dataset.classes[:SHEET_MAX_CLASSES])
    captions = [name[:30] if name.isascii() else f"#{index} {name[:30]}" for index, name in names]
    left = round(max(map(font.getlength, captions))) + 4 * SHEET_PADDING
    column_width, row_height = size[0] + SHEET_PADDING, max(size[1], 16) + SHEET_PADDING
    sheet_size = left + SHEET_SAMPLES_PER_CLASS * column_width, len(captions) * row_height + SHEET_PADDING
    sheet = Image.new("RGB", sheet_size, (235, 235, 240))
    draw = ImageDraw.Draw(sheet)
    for row, caption in enumerate(captions):
        top = SHEET_PADDING + row * row_height
        draw.text((2 * SHEET_PADDING, top + size[1] // 2 - 8), caption, "black", font)
        sample_rows = np.flatnonzero(dataset.train.labels == row)[:SHEET_SAMPLES_PER_CLASS]
        for column, pixels in enumerate(dataset.train.images[sample_rows]):
            image = to_pillow_image(pixels).resize(size, Image.Resampling.NEAREST)
            sheet.paste(image, (left + column * column_width, top))
    return sheet
