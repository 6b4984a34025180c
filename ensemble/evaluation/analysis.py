"""Compute the report's data once for its HTML, JSON and CSV files."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ensemble.evaluation.calibration import CombinerRecommendation, recommend_combiner
from ensemble.evaluation.combiners import combine
from ensemble.evaluation.conclusions import Advice, collect_advice
from ensemble.evaluation.diagnostics import (
    ClassScore,
    ConfusionMatrix,
    CoveragePoint,
    EnsembleSizeScore,
    ReliabilityBin,
    compute_accuracy_by_coverage,
    compute_class_scores,
    compute_confusion_matrix,
    compute_pairwise_disagreement,
    compute_reliability_bins,
    find_confident_errors,
    find_disputed_examples,
    score_ensemble_sizes,
)
from ensemble.evaluation.label_audit import find_label_errors
from ensemble.evaluation.predictions import compute_mutual_information
from ensemble.evaluation.result import Evaluation, to_json_value

TARGET_RECALL_PERCENTAGES = (80, 90, 95, 99)  # integers, so that the required example count is exact
MAX_CURVE_POINTS = 400
MAX_DISPLAYED_EXAMPLES = 18
MAX_DENSE_CLASSES = 1000  # the JSON file has the dense confusion matrix up to this class count


@dataclass(frozen=True)
class OperatingPoint:
    """The result of predicting the positive class if its probability is at least `threshold`."""

    threshold: float
    recall: float
    precision: float | None  # None if no example reaches `threshold`
    false_positive_rate: float


@dataclass(frozen=True)
class RecallThreshold:
    wanted_recall: float
    validation: OperatingPoint
    evaluated: OperatingPoint


@dataclass(frozen=True)
class BinaryAnalysis:
    """`curve` runs from the highest threshold down. Without validation examples there are no `thresholds`."""

    positive: str
    average_precision: float
    curve: list[OperatingPoint]
    thresholds: list[RecallThreshold]


def analyze_binary_classification(evaluation: Evaluation) -> BinaryAnalysis | None:
    if len(evaluation.classes) != 2 or len(np.unique(evaluation.labels)) != 2:
        return None
    positive = 1 - evaluation.commonest
    scores, is_positive = evaluation.combined[:, positive], evaluation.labels == positive
    points = compute_operating_points(scores, is_positive, np.unique(scores)[::-1])
    recall_steps = np.diff([point.recall for point in points], prepend=0)
    average_precision = float(recall_steps @ np.array([point.precision for point in points]))
    indices = np.linspace(0, len(points) - 1, min(len(points), MAX_CURVE_POINTS)).round().astype(int)
    curve, thresholds = [points[index] for index in indices], _select_thresholds(evaluation, positive)
    return BinaryAnalysis(evaluation.classes[positive], average_precision, curve, thresholds)


def compute_operating_points(
    scores: np.ndarray, is_positive: np.ndarray, thresholds: np.ndarray
) -> list[OperatingPoint]:
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    counts = ((len(values) - np.searchsorted(values, thresholds)).tolist() for values in (positives, negatives))
    return [
        OperatingPoint(threshold, tp / len(positives), tp / (tp + fp) if tp + fp else None, fp / len(negatives))
        for threshold, tp, fp in zip(thresholds.tolist(), *counts, strict=True)
    ]


def _select_thresholds(evaluation: Evaluation, positive: int) -> list[RecallThreshold]:
    """Return, for each target recall, the highest threshold that reaches it on the validation split."""
    if evaluation.validation is None or len(np.unique(evaluation.validation[1])) != 2:
        return []
    members, labels = evaluation.validation
    scores = combine(members, evaluation.combiner)[:, positive]
    descending = np.sort(scores[labels == positive])[::-1]
    thresholds = descending[[math.ceil(recall * len(descending) / 100) - 1 for recall in TARGET_RECALL_PERCENTAGES]]
    on_validation = compute_operating_points(scores, labels == positive, thresholds)
    on_evaluated = compute_operating_points(evaluation.combined[:, positive], evaluation.labels == positive, thresholds)
    return [
        RecallThreshold(recall / 100, *pair)
        for recall, *pair in zip(TARGET_RECALL_PERCENTAGES, on_validation, on_evaluated, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Analysis:
    """`disagreement` has a value for each example. `notable_examples` holds ranked example indices."""

    evaluation: Evaluation
    advice: list[Advice]
    sizes: list[EnsembleSizeScore]
    pairwise_disagreement: np.ndarray
    recommendation: CombinerRecommendation
    reliability: list[ReliabilityBin]
    coverage: list[CoveragePoint]
    confusion: ConfusionMatrix
    classes: list[ClassScore]
    detection: BinaryAnalysis | None
    disagreement: np.ndarray
    notable_examples: dict[str, np.ndarray]

    def to_json(self) -> dict[str, Any]:
        evaluation, recommendation, training = self.evaluation, self.recommendation, self.evaluation.training
        sections = {
            "advice": self.advice,
            "by_size": self.sizes,
            "pairwise_disagreement": self.pairwise_disagreement,
            "combiners": {
                "candidates": recommendation.candidates,
                "recommended": recommendation.selected and recommendation.selected.flags,
                "sentence": recommendation.sentence,
            },
            "reliability": self.reliability,
            "accuracy_by_coverage": self.coverage,
            "per_class": self.classes,
            "detection": self.detection,
            "notable": {
                name: [{"index": row, "source": evaluation.sources[row]} for row in self.get_displayed_examples(name)]
                for name in self.notable_examples
            },
            "curves": {
                "members": training.member_curves if training else [],
                "ensemble": training and training.ensemble_curve,
            },
            "provenance": evaluation.provenance,
        }
        matrix, class_count = self.confusion, len(self.classes)
        dense = matrix.to_dense(np.arange(class_count)).tolist() if class_count <= MAX_DENSE_CLASSES else None
        cells = np.column_stack([matrix.rows, matrix.columns, matrix.counts]).tolist()
        return evaluation.to_json() | to_json_value(sections) | {"confusion": dense, "confusion_cells": cells}

    def get_displayed_examples(self, name: str) -> list[int]:
        return self.notable_examples[name][:MAX_DISPLAYED_EXAMPLES].tolist()


def analyze_evaluation(evaluation: Evaluation) -> Analysis:
    probabilities, combined, labels = evaluation.probabilities, evaluation.combined, evaluation.labels
    disagreement = compute_mutual_information(probabilities, evaluation.combiner.weights)
    return Analysis(
        evaluation=evaluation,
        advice=collect_advice(evaluation),
        sizes=score_ensemble_sizes(probabilities, labels),
        pairwise_disagreement=compute_pairwise_disagreement(evaluation.member_predicted),
        recommendation=recommend_combiner(evaluation),
        reliability=compute_reliability_bins(combined, labels, evaluation.examples.group_ids),
        coverage=compute_accuracy_by_coverage(combined, labels),
        confusion=compute_confusion_matrix(evaluation.predicted, labels, len(evaluation.classes)),
        classes=compute_class_scores(evaluation.predicted, labels, evaluation.classes),
        detection=analyze_binary_classification(evaluation),
        disagreement=disagreement,
        notable_examples={
            "confident_mistakes": find_confident_errors(combined, labels),
            "disputed": find_disputed_examples(evaluation.member_predicted, disagreement),
            "suspect_labels": find_label_errors(combine(probabilities), labels)[0],  # unweighted, as in an audit
        },
    )
