"""Load labeled images from any source as uint8 pixels in deterministic splits."""
# ruff: noqa: F401

from ensemble.data.dataset import (
    SPLITS,
    DataOptions,
    Dataset,
    EvaluationSet,
    ImageSizeSelector,
    ProgressCallback,
    SkippedExample,
    Source,
    Split,
    SplitAssignment,
    UnsplitDataset,
    render_sample_sheet,
)
from ensemble.data.loading import (
    ImageBatch,
    find_classes,
    load_dataset,
    load_evaluation_set,
    load_unsplit_dataset,
    reload_dataset,
    stream_images,
)
from ensemble.data.preprocessing.config import PreprocessingConfig
from ensemble.data.readers.named_datasets import is_named_dataset
