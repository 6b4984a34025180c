"""Plot the charts of the evaluation report."""

import math
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from markupsafe import Markup

from ensemble.evaluation.analysis import Analysis, BinaryAnalysis
from ensemble.evaluation.diagnostics import CoveragePoint, EnsembleSizeScore, ReliabilityBin
from ensemble.evaluation.metric_specs import METRICS, format_metric, format_percent
from ensemble.evaluation.result import Evaluation, TrainingSummary
from ensemble.option_formatting import pluralize
from ensemble.reporting.html.svg import Axis, Plot, Point, build_linear_axis, build_log_axis, draw_heatmap
from ensemble.reporting.summary import get_ensemble_label

MAX_CURVE_POINTS = 80
MAX_CURVES = 100
MAX_HEATMAP_SIDE = 100


def plot_member_metrics(evaluation: Evaluation, metric: str) -> Markup:
    """Plot each member as a dot above the ensemble. `metric` is "accuracy" or "nll"."""
    values = [metrics[metric] for metrics in evaluation.member_metrics]
    label, ensemble_value = get_ensemble_label(evaluation), evaluation.ensemble[metric]
    interval = evaluation.interval if metric == "accuracy" else ()
    x = _build_metric_axis([*values, ensemble_value, *interval], metric)
    plot = Plot(x, Axis(0, 3, [(0.6, label), (2, "Members")]), height=165, left=84)
    marks = [plot.draw_line([(ensemble_value, 0), (ensemble_value, 3)], "guide")]
    bins = [round(x.normalize(value) * 45) for value in values]  # dots in one bin would overlap, so they are stacked
    bin_sizes, drawn_counts = Counter(bins), Counter[int]()
    for info, value, index in zip(evaluation.members, values, bins, strict=True):
        offset = (drawn_counts[index] - (bin_sizes[index] - 1) / 2) * min(0.26, 1.7 / bin_sizes[index])
        drawn_counts[index] += 1
        tooltip = f"Member {info.label}: {format_metric(metric, value)}"
        marks.append(plot.draw_dot((value, 2 + offset), "member", tooltip, 4.5 if len(values) <= 12 else 3.2))
    if interval:
        marks.append(plot.draw_line([(bound, 0.6) for bound in interval], "ensemble", "95% interval"))
    tooltip = f"{label}: {format_metric(metric, ensemble_value)}"
    marks.append(plot.draw_dot((ensemble_value, 0.6), "ensemble", tooltip, 6.5))
    return plot.render(f"{x.title} of the members and of the ensemble", marks)


def plot_ensemble_sizes(sizes: Sequence[EnsembleSizeScore], metric: str) -> Markup:
    counts = [point.members for point in sizes]
    values = [getattr(point, metric) for point in sizes]
    ranges = [getattr(point, f"{metric}_range") for point in sizes]
    y = _build_metric_axis([bound for bounds in ranges for bound in bounds], metric)
    plot = Plot(build_linear_axis(counts, "Members", min_step=1), y)
    marks = [plot.draw_band(counts, ranges), plot.draw_line(zip(counts, values, strict=True), "ensemble")]
    marks += [
        plot.draw_dot((count, value), "ensemble", f"{pluralize(count, 'member')}: {format_metric(metric, value)}")
        for count, value in zip(counts, values, strict=True)
    ]
    return plot.render(f"{y.title} by ensemble size", marks)


def plot_learning_curves(training: TrainingSummary | None, metric: str) -> Markup | None:
    """Plot the training and validation curves of "loss" or "accuracy". Return None if there are none."""
    if training is None:
        return None
    members = training.member_curves[:MAX_CURVES]
    series = [(f"{curve.name}, training", "training", curve.training) for curve in members]
    series += [(f"{curve.name}, {training.scored_on}", "member", curve.validation) for curve in members]
    series.append((f"All members, {training.scored_on}", "ensemble", training.ensemble_curve.validation))
    column = 1 if metric == "loss" else 2
    lines = [(name, style, points) for name, style, rows in series if (points := _downsample_curve(rows, column))]
    if not lines:
        return None
    last_step = max(points[-1][0] for _, _, points in lines)
    if metric == "loss":
        y = build_log_axis((value for _, _, points in lines for _, value in points), "Loss")
    else:
        # Exclude the first 10% of steps, whose low accuracy would dominate the axis range.
        later_values = [value for _, _, line in lines for step, value in line if step >= line[-1][0] / 10]
        y = _build_metric_axis(later_values, metric)
    plot = Plot(build_linear_axis([0, last_step], "Step", min_step=1), y)
    modifier = " translucent" if len(members) > 12 else ""
    marks = [plot.draw_line(points, style + modifier * (style != "ensemble"), name) for name, style, points in lines]
    return plot.render(f"{y.title} during training", marks)


def plot_reliability(bins: Sequence[ReliabilityBin]) -> Markup:
    plot = Plot(build_linear_axis([0, 1], "Confidence", percent=True), _build_metric_axis([0, 1], "accuracy"))
    marks = [plot.draw_line([(0, 0), (1, 1)], "guide")]
    max_count = max(point.examples for point in bins)
    for point in bins:
        marks.append(plot.draw_line([(point.confidence, bound) for bound in point.interval], "whisker"))
        scores = f"confidence {format_percent(point.confidence, 1)}, accuracy {format_percent(point.accuracy, 1)}"
        tooltip = f"{pluralize(point.examples, 'example')}: {scores}"
        radius = 2 + 4.5 * math.log1p(point.examples) / math.log1p(max_count)
        marks.append(plot.draw_dot((point.confidence, point.accuracy), "ensemble", tooltip, radius))
    return plot.render("Accuracy vs. confidence", marks)


def plot_coverage(points: Sequence[CoveragePoint]) -> Markup:
    x = build_linear_axis([0.5, 1, points[-1].coverage], "Coverage (fraction accepted)", percent=True)
    plot = Plot(x, _build_metric_axis([point.accuracy for point in points], "accuracy"))
    line = plot.draw_line([(point.coverage, point.accuracy) for point in points], "ensemble")
    dot = plot.draw_dot((1, points[0].accuracy), "ensemble", f"All examples: {format_percent(points[0].accuracy)}")
    return plot.render("Accuracy vs. coverage", [line, dot])


def plot_roc_curve(detection: BinaryAnalysis) -> Markup:
    return _plot_operating_points(detection, ("false_positive_rate", "recall"), [(0, 0), (1, 1)])


def plot_precision_recall(detection: BinaryAnalysis) -> Markup:
    prevalence = detection.curve[-1].precision or 0
    return _plot_operating_points(detection, ("recall", "precision"), [(0, prevalence), (1, prevalence)])


def _plot_operating_points(detection: BinaryAnalysis, fields: tuple[str, str], chance_line: list[Point]) -> Markup:
    x, y = (build_linear_axis([0, 1], field.replace("_", " ").capitalize(), percent=True) for field in fields)
    plot, get_point = Plot(x, y), attrgetter(*fields)
    points = list(map(get_point, detection.curve))
    start = (0, 0 if fields[1] == "recall" else points[0][1])
    marks = [plot.draw_line(chance_line, "guide"), plot.draw_line([start, *points], "ensemble")]
    marks += [
        plot.draw_dot(get_point(row.evaluated), "training", f"Threshold for {row.wanted_recall:.0%} recall", 4.5)
        for row in detection.thresholds
        if row.evaluated.precision is not None
    ]
    return plot.render(f"{y.title} vs. {x.title.lower()}", marks)


def plot_confusion_matrix(analysis: Analysis) -> Markup:
    """Plot at most `MAX_HEATMAP_SIDE` classes, preferring those involved in the most errors."""
    evaluation = analysis.evaluation
    errors = np.concatenate([evaluation.labels[~evaluation.correct], evaluation.predicted[~evaluation.correct]])
    error_counts = np.bincount(errors, minlength=len(evaluation.classes))
    class_indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_HEATMAP_SIDE])
    counts, names = analysis.confusion.to_dense(class_indices), [evaluation.classes[index] for index in class_indices]
    return draw_heatmap(
        counts,
        names,
        ("True class", "Predicted class"),
        format_value=str,
        format_tooltip=lambda row, column: f"{counts[row, column]:,} × {names[row]} predicted as {names[column]}",
        description="Confusion matrix",
    )


def plot_disagreement(analysis: Analysis) -> Markup:
    fractions = analysis.pairwise_disagreement[:MAX_HEATMAP_SIDE, :MAX_HEATMAP_SIDE]
    names = [info.label for info in analysis.evaluation.members[:MAX_HEATMAP_SIDE]]
    decimals = 2 if fractions.max() < 0.1 else 1
    return draw_heatmap(
        fractions,
        names,
        ("Member", "Member"),
        format_value=lambda fraction: format_percent(fraction, decimals),
        format_tooltip=lambda row, column: (
            f"{format_percent(fractions[row, column])}: {names[row]} and {names[column]}"
        ),
        description="Disagreement between each pair of members",
        min_value=fractions[fractions > 0].min(initial=fractions.max()),
    )


def _build_metric_axis(values: Sequence[float], metric: str) -> Axis:
    return build_linear_axis(values, METRICS[metric].display_name, percent=METRICS[metric].format is format_percent)


def _downsample_curve(rows: Sequence[tuple[int, float, float]], column: int) -> list[tuple[float, float]]:
    """Return the finite (step, value) pairs, averaged in chunks if there are more than `MAX_CURVE_POINTS`."""
    points = np.array(rows, dtype=float).reshape(-1, 3)[:, [0, column]]
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) > MAX_CURVE_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, MAX_CURVE_POINTS)])
    return [(step, value) for step, value in points.tolist()]
