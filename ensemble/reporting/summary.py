"""Text about an evaluation or audit that the terminal and the HTML report both display."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ensemble.data import SPLITS
from ensemble.evaluation.label_audit import Audit
from ensemble.evaluation.metric_specs import METRICS, format_metric, format_percent
from ensemble.evaluation.metrics import format_sample_size
from ensemble.evaluation.result import Evaluation, LeaderboardEntry
from ensemble.option_formatting import pluralize

CLASS_AVERAGE_METRICS = tuple(name for name, spec in METRICS.items() if spec.is_class_average)
MEMBER_TABLE_METRICS = tuple(name for name in METRICS if name not in CLASS_AVERAGE_METRICS)
LEADERBOARD_HEADINGS = ("Candidate", "Accuracy", "Brier", "Members")


def format_metrics(metrics: Mapping[str, float], names: Sequence[str] = MEMBER_TABLE_METRICS) -> list[str]:
    return [format_metric(name, metrics[name]) for name in names]


def format_split_name(evaluation: Evaluation) -> str:
    return f"{evaluation.split} split" if evaluation.split in SPLITS else evaluation.split


def format_split_phrase(evaluation: Evaluation) -> str:
    """Return the phrase that follows a metric, such as "on the test split"."""
    if evaluation.judges is not None:
        return "out of fold"
    return f"on {'the ' * (evaluation.split in SPLITS)}{format_split_name(evaluation)}"


def get_ensemble_label(evaluation: Evaluation) -> str:
    """Return the name of the combined result. Out-of-fold metrics do not describe the full ensemble."""
    return "Ensemble" if evaluation.judges is None else "Out-of-fold"


def format_title(evaluation: Evaluation) -> str:
    return evaluation.run if evaluation.step is None else f"{evaluation.run} at step {evaluation.step:,}"


def format_scope(evaluation: Evaluation) -> str:
    parts = [f"{evaluation.split}: {format_sample_size(evaluation.examples.group_ids)}"]
    if evaluation.left_out:
        parts[0] += f" ({evaluation.left_out:,} skipped)"
    parts.append(pluralize(len(evaluation.members), "member"))
    if len(evaluation.probabilities) > 1:
        parts.append(f"combined by {evaluation.combiner.name}")
    if evaluation.combiner.temperature != 1:
        parts.append(f"temperature {evaluation.combiner.temperature:.2f}")
    return " · ".join(parts)


def format_interval(interval: tuple[float, float]) -> str:
    return f"{format_percent(interval[0])} to {format_percent(interval[1])}"


def format_gain(evaluation: Evaluation) -> str:
    mean = evaluation.member_mean
    text = f"{100 * (evaluation.accuracy - mean['accuracy']):+z.2f} points over the mean member"
    # Compare error rates, because an out-of-fold member is scored on fewer examples than the combined result.
    error_reduction = 1 - (1 - evaluation.accuracy) / (1 - mean["accuracy"]) if mean["errors"] else 0
    if abs(error_reduction) >= 0.005:
        text += f", {abs(error_reduction):.0%} {'fewer' if error_reduction > 0 else 'more'} errors"
    return text


def format_best_member_gain(evaluation: Evaluation) -> str | None:
    if (best := evaluation.most_accurate_member) is None:
        return None
    points = 100 * (evaluation.accuracy - evaluation.member_metrics[best].accuracy)
    member = f"the best member ({evaluation.members[best].label})"
    if points < 0:  # the maximum over members is optimistic, which matters only for a loss
        return f"a loss of {-points:.2f} points against {member}, which is picked on these same images"
    return f"{points:+.2f} points over {member}"


def format_leaderboard_row(entry: LeaderboardEntry) -> list[str]:
    scores = format_metrics(vars(entry), ("accuracy", "brier"))
    return [entry.name + " (trial)" * entry.dropped, *scores, str(entry.members or "")]


def format_leaderboard_scope(evaluation: Evaluation) -> str:
    entries = [entry for entry in evaluation.leaderboard if not entry.dropped]
    scope = f"{len(entries)} candidates, scored out of fold on {pluralize(entries[0].example_count, 'training image')}"
    return scope + " for the first fold" * (evaluation.judges is not None or evaluation.out_of_fold is not None)


def format_dropped_backbones(entries: Sequence[LeaderboardEntry]) -> str:
    """Compare the backbones by their best trial accuracy, the only score that all have on the same images."""
    if not entries[-1].dropped:
        return ""
    best: dict[bool, dict[str, str]] = {True: {}, False: {}}  # by `dropped`, then by model
    for entry in sorted(entries, key=lambda entry: (entry.trial_accuracy or 0, entry.model)):
        if entry.trial_accuracy is not None:
            best[entry.dropped][entry.model] = f"{entry.model} {entry.trial_accuracy:.1%}"
    dropped, kept = (", ".join(scores.values()) for scores in best.values())
    trial = f"a trial on {entries[-1].example_count:,} images"
    return f"Dropped after {trial}, for adding too little to the others: {dropped} (kept: {kept})."


def format_baseline(evaluation: Evaluation) -> str:
    return f"by always predicting “{evaluation.classes[evaluation.commonest]}”"


def format_optional_metrics(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return (name, text) for each optional metric that `evaluation` has."""
    lines = []
    if folds := evaluation.out_of_fold:
        examples = format_sample_size(folds.examples.group_ids, "training image")
        line = f"{format_percent(folds.accuracy)} of {examples}, 95% interval {format_interval(folds.interval)}"
        lines.append(("Out-of-fold accuracy", f"{line}. {folds.verdict.sentence}"))
    if evaluation.out_of_bag_accuracy is not None:
        lines.append(("Out-of-bag accuracy", format_percent(evaluation.out_of_bag_accuracy)))
    if coverage := evaluation.coverage:
        covered = f"cover {format_percent(coverage['covered'])} ({100 * coverage['asked']:g}% requested)"
        lines.append(("Conformal sets", f"{covered}, {coverage['mean_set_size']:.2f} labels on average"))
    if evaluation.unfamiliar:
        scores = ", ".join(f"{name} {value:.4f}" for name, value in evaluation.unfamiliar.items())
        lines.append(("Unfamiliar AUROC", scores))
    return lines


def format_audit_scope(audit: Audit) -> str:
    sizes = Counter(audit.splits)
    images = pluralize(len(audit.splits), "image")
    if len(sizes) > 1:
        images += f" ({', '.join(f'{sizes[name]:,} {name}' for name in SPLITS if name in sizes)})"
    return f"{images} · {len(audit.folds.classes):,} classes"


def format_audit_method(audit: Audit) -> str:
    agreement = format_percent(audit.folds.accuracy, 1)
    return f"Each image was predicted by members that did not train on it. They agree with {agreement} of the labels."


def summarize_audit_findings(audit: Audit) -> list[tuple[str, int, str]]:
    """Return (name, count, description) for each kind of finding."""
    groups = audit.groups_by_kind
    fraction = format_percent(len(audit.wrong_labels) / len(audit.splits), 1)
    return [
        ("Suspected label errors", len(audit.wrong_labels), f"({fraction} of the images)"),
        ("Conflicts", len(groups["conflicts"]), "(near-duplicates with different labels)"),
        ("Leaks", len(groups["leaks"]), "(near-duplicates in different splits)"),
        ("Group leaks", len(groups["group_leaks"]), "(groups in different splits)"),
        ("Near-duplicate groups", len(groups["copies"]), f"({pluralize(sum(map(len, audit.groups)), 'image')})"),
    ]
