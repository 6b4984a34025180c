"""Train, checkpoint, resume and evaluate ensembles of image classifiers."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ensemble.errors import DamagedCheckpoint, Diverged, EnsembleError, InputError, Stopped

if TYPE_CHECKING:
    from ensemble.api.audit import audit
    from ensemble.api.classifier import Classifier
    from ensemble.api.distill import distill
    from ensemble.api.ensemble import Ensemble, load
    from ensemble.api.model_files import evaluate_files, load_files
    from ensemble.api.train import train
    from ensemble.checkpoint.manager import CheckpointManager
    from ensemble.evaluation.comparison import compare
    from ensemble.evaluation.label_audit import Audit
    from ensemble.evaluation.predictions import Predictions
    from ensemble.evaluation.result import Evaluation
    from ensemble.keras_callback.callback import CheckpointCallback, shuffled

# TensorFlow disables its oneDNN kernels on many CPUs, and reads this variable only at its first import.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

__version__ = "0.5.0"
__all__ = [
    "Audit", "CheckpointCallback", "CheckpointManager", "Classifier", "DamagedCheckpoint", "Diverged", "Ensemble",
    "EnsembleError", "Evaluation", "InputError", "Predictions", "Stopped", "audit", "compare", "distill",
    "evaluate_files", "load", "load_files", "shuffled", "train",
]  # fmt: skip

_MODULE_BY_NAME = {
    "audit": "api.audit",
    "Audit": "evaluation.label_audit",
    "CheckpointCallback": "keras_callback.callback",
    "shuffled": "keras_callback.callback",
    "CheckpointManager": "checkpoint.manager",
    "Classifier": "api.classifier",
    "distill": "api.distill",
    "Ensemble": "api.ensemble",
    "load": "api.ensemble",
    "evaluate_files": "api.model_files",
    "load_files": "api.model_files",
    "Predictions": "evaluation.predictions",
    "train": "api.train",
    "compare": "evaluation.comparison",
    "Evaluation": "evaluation.result",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and listings never wait for TensorFlow."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ensemble' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ensemble.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
