"""How each metric is displayed and ranked. Run listings use this module, so it must not import NumPy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


def format_percent(fraction: float, decimals: int = 2) -> str:
    """Format `fraction` as a percentage without rounding it up to 100%."""
    return f"{min(fraction, 1 - 10 ** -(decimals + 2)) if fraction < 1 else 1:.{decimals}%}"


def _format_score(value: float) -> str:
    """Format a value in [0, 1] without rounding it up to 1."""
    return f"{min(value, 0.9999) if value < 1 else value:.4f}"


def _format_count(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"


@dataclass(frozen=True)
class MetricSpec:
    display_name: str
    format: Callable[[float], str] = "{:.4f}".format
    higher_is_better: bool = False
    is_class_average: bool = False


METRICS = {
    "accuracy": MetricSpec("Accuracy", format_percent, higher_is_better=True),
    "errors": MetricSpec("Errors", _format_count),
    "nll": MetricSpec("NLL"),  # in nats
    "brier": MetricSpec("Brier"),  # summed over classes
    "ece": MetricSpec("ECE"),  # top-label, with equal-width bins
    "balanced_accuracy": MetricSpec("Balanced accuracy", format_percent, higher_is_better=True, is_class_average=True),
    "macro_f1": MetricSpec("Macro F1", _format_score, higher_is_better=True, is_class_average=True),
    # One-vs-rest. It is None if all examples have the same label.
    "auroc": MetricSpec("AUROC", _format_score, higher_is_better=True, is_class_average=True),
}


def format_metric(name: str, value: float | None) -> str:
    return "–" if value is None or math.isnan(value) else METRICS[name].format(value)


def get_ranking_key(metrics: Mapping[str, Any], metric_option: str) -> tuple[float, float]:
    """Return a key that is highest for the best `metrics` by `metric_option`. The lower NLL breaks ties."""
    name = metric_option.replace("-", "_")
    value = metrics[name] or 0
    return value if METRICS[name].higher_is_better else -value, -metrics["nll"]
