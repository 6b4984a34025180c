"""Print the results of training, evaluation, comparison, distillation and audits."""

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from ensemble.evaluation.comparison import Comparison
from ensemble.evaluation.conclusions import collect_warnings
from ensemble.evaluation.label_audit import Audit
from ensemble.evaluation.metric_specs import METRICS, format_metric, format_percent
from ensemble.evaluation.metrics import format_sample_size
from ensemble.evaluation.result import Evaluation
from ensemble.option_formatting import pluralize
from ensemble.reporting import summary
from ensemble.reporting.encoding import escape_line
from ensemble.reporting.summary import CLASS_AVERAGE_METRICS, MEMBER_TABLE_METRICS, format_metrics
from ensemble.reporting.terminal.console import build_key_value_grid, build_table, format_warnings

_MAX_DISPLAYED_LABELS = 15


def build_distillation_table(
    teacher: Evaluation, student: Evaluation, teacher_speed: float, student_speed: float
) -> Table:
    mean = teacher.member_mean
    gain = teacher.accuracy - mean["accuracy"]
    table = build_table("Test split", "Accuracy", "NLL", "Images/s")
    if student.accuracy < mean["accuracy"]:
        table.caption = "The student is less accurate than the mean member."
    elif gain > 0:
        table.caption = f"The student keeps {(student.accuracy - mean['accuracy']) / gain:.0%} of the gain."
    table.add_row("Teacher's mean member", *format_metrics(mean, ("accuracy", "nll")))
    for role, evaluation, speed in (("Teacher", teacher, teacher_speed), ("Student", student, student_speed)):
        name = Text(f"{role}, {escape_line(evaluation.run)}")
        table.add_row(name, *format_metrics(evaluation.ensemble, ("accuracy", "nll")), f"{speed:,.0f}")
    return table


def show_audit(console: Console, audit: Audit) -> None:
    title = Text(escape_line(f"Audit of {audit.name}"), "bold")
    console.print(title, Text(summary.format_audit_scope(audit), "dim"), sep="\n")
    if errors := audit.wrong_labels:
        table = build_table("Image", "Split", "Label", "Suggested", "Probability", numeric=["Probability"])
        for error in errors[:_MAX_DISPLAYED_LABELS]:
            cells = (Text(escape_line(text)) for text in (error.source, error.split, error.label, error.suggested))
            table.add_row(*cells, format_percent(error.score, 0))
        if len(errors) > _MAX_DISPLAYED_LABELS:
            table.caption = f"The {_MAX_DISPLAYED_LABELS} most likely of {len(errors):,}."
        console.print(table)
    findings = summary.summarize_audit_findings(audit)
    console.print(build_key_value_grid((name, f"{count:,} {description}") for name, count, description in findings))
    console.print(Text(), Text(summary.format_audit_method(audit)), *format_warnings(audit.notes), sep="\n")
    if audit.report:
        for name, path in (("Report", audit.report), ("All findings", audit.report.with_suffix(".csv"))):
            console.print(Text(f"{name}: {path}"), soft_wrap=True)


def show_training(console: Console, evaluation: Evaluation) -> None:
    if evaluation.leaderboard:
        _show_leaderboard(console, evaluation)
    timing = [] if evaluation.seconds is None else [("Time taken", _format_duration(evaluation.seconds))]
    console.print(
        _build_member_table(evaluation, None), build_key_value_grid(_format_summary_rows(evaluation) + timing)
    )
    _print_conclusions(console, evaluation, [evaluation.verdict.sentence] if evaluation.judges is not None else [])


def _show_leaderboard(console: Console, evaluation: Evaluation) -> None:
    """Show the candidates that members use, and the best of each model. The report has all of them."""
    entries, table = evaluation.leaderboard, build_table(*summary.LEADERBOARD_HEADINGS)
    best_by_model = {entry.model: entry for entry in reversed(entries) if not entry.dropped}
    for entry in entries:
        if entry.members or entry in best_by_model.values():
            table.add_row(*map(Text, summary.format_leaderboard_row(entry)), style="" if entry.members else "dim")
    scope = Text(summary.format_leaderboard_scope(evaluation), "dim")
    title = "Leaderboard" + " (the report of evaluate has all rows)" * (table.row_count < len(entries))
    console.print(Text(title, "bold"), scope, table, sep="\n")
    if dropped := summary.format_dropped_backbones(entries):
        console.print(Text(dropped, "dim"))
    console.print()


def show_equivalent_command(console: Console, command: str) -> None:
    console.print(Text(f"\nThe same run, without a time limit:\n  {escape_line(command)}"), soft_wrap=True)


def show_evaluation(console: Console, evaluation: Evaluation) -> None:
    table = _build_member_table(evaluation, evaluation.verdict.best)
    console.print(table, build_key_value_grid(_format_summary_rows(evaluation)))
    _print_conclusions(console, evaluation, [evaluation.verdict.sentence])


def show_comparison(console: Console, comparison: Comparison) -> None:
    entries = comparison.entries
    show_class_averages = any(_should_show_class_averages(entry.evaluation) for entry in entries)
    columns = ("accuracy", "errors", "nll", *CLASS_AVERAGE_METRICS) if show_class_averages else MEMBER_TABLE_METRICS
    table = build_table("Run", *(METRICS[name].display_name.removesuffix(" accuracy") for name in columns))
    rows, remarks = [], []
    for entry in entries:
        evaluation, test, is_best = (
            entry.evaluation,
            comparison.compare_with_best(entry),
            entry is comparison.best_entry,
        )
        cells = format_metrics(entry.metrics, columns)
        table.add_row(Text(escape_line(entry.name)), *cells, style="bold green" if is_best else "")
        p_value = f"; vs. {comparison.best_entry.name}, {test.formatted_p_value}" * (not is_best)
        rows += [
            (summary.format_title(evaluation), summary.format_scope(evaluation)),
            ("", f"95% interval {summary.format_interval(entry.interval)}{p_value}"),
        ]
        remarks += [f"{entry.name}: {remark}" for remark in evaluation.remarks]
        if excluded_count := len(evaluation.labels) - comparison.examples:
            remarks.append(f"{entry.name}: excluded {pluralize(excluded_count, 'example')} that another run lacks.")
    view = Group(
        *(line for entry in entries for line in _format_accuracy_gap(entry.evaluation, f"{entry.name}: ")),
        Text(f"{len(entries)} runs on the same {format_sample_size(entries[0].group_ids)}", style="bold"),
        table,
        build_key_value_grid(rows),
        Text(),
        Text(escape_line(comparison.sentence)),
        *format_warnings(remarks),
    )
    console.print(view)


def _build_member_table(evaluation: Evaluation, best: int | None) -> RenderableType:
    weights = evaluation.combiner.weights
    headings = [METRICS[name].display_name for name in MEMBER_TABLE_METRICS]
    table = build_table("Member", *headings, *(["Weight"] if weights else []))
    for index, (info, metrics) in enumerate(zip(evaluation.members, evaluation.member_metrics, strict=True)):
        name = Text.assemble(escape_line(info.label), (" (best on validation)" if index == best else "", "dim"))
        table.add_row(name, *format_metrics(metrics), *([f"{weights[index]:.2f}"] if weights else []))
    table.add_section()
    if len(evaluation.probabilities) > 1:
        table.add_row("Mean member", *format_metrics(evaluation.member_mean))
    table.add_row(summary.get_ensemble_label(evaluation), *format_metrics(evaluation.ensemble), style="bold green")
    title = Text(escape_line(summary.format_title(evaluation)), style="bold")
    scope = Text(escape_line(summary.format_scope(evaluation)), style="dim")
    return Group(*_format_accuracy_gap(evaluation), title, scope, table)


def _format_accuracy_gap(evaluation: Evaluation, prefix: str = "") -> list[Text]:
    return format_warnings([prefix + evaluation.accuracy_gap.sentence, ""]) if evaluation.accuracy_gap else []


def _should_show_class_averages(evaluation: Evaluation) -> bool:
    return evaluation.is_uneven or evaluation.metric.replace("-", "_") in CLASS_AVERAGE_METRICS


def _format_summary_rows(evaluation: Evaluation) -> list[tuple[str, str]]:
    rows = [("95% interval", summary.format_interval(evaluation.interval))]
    if len(evaluation.probabilities) > 1:
        rows.append(("Gain", summary.format_gain(evaluation)))
        rows += [("", gain)] if (gain := summary.format_best_member_gain(evaluation)) else []
    if _should_show_class_averages(evaluation):
        metrics = evaluation.ensemble
        rows += [(METRICS[name].display_name, format_metric(name, metrics[name])) for name in CLASS_AVERAGE_METRICS]
        rows.append(("Baseline", f"{format_percent(evaluation.baseline)}, {summary.format_baseline(evaluation)}"))
    return rows + summary.format_optional_metrics(evaluation)


def _print_conclusions(console: Console, evaluation: Evaluation, sentences: list[str]) -> None:
    lines = [*(Text(escape_line(sentence)) for sentence in sentences), *format_warnings(evaluation.remarks)]
    warnings = collect_warnings(evaluation)
    if lines or warnings:
        console.print(Group(Text(), *lines))
    for advice in warnings:
        console.print(*format_warnings([advice.text]))
        if advice.command:  # soft-wrapped, so that it can be copied as one line
            console.print(Text(f"  {escape_line(advice.command)}"), soft_wrap=True)


def _format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes} min {remainder} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
