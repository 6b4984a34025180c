"""Display training progress: a live dashboard in terminals and notebooks, and log lines elsewhere."""

import time
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from ensemble.evaluation.metric_specs import format_percent
from ensemble.option_formatting import pluralize
from ensemble.reporting.encoding import escape_line
from ensemble.reporting.terminal.console import build_table, format_warnings
from ensemble.runs.catalog import Score
from ensemble.runs.checkpoint import History, MetricRecord
from ensemble.runs.model_names import list_model_names
from ensemble.training.events import (
    CheckpointSaved,
    EnsembleScored,
    Event,
    Notice,
    PreprocessingProgress,
    TotalStepsChanged,
    TrainingEnded,
    TrainingProgress,
    TrainingStarted,
)

# By scoring split: the score headings, their short form, and the label of the last row.
_LABELS_BY_SPLIT = {
    "validation": (("Val. loss", "Val. acc."), "Val.", "Ensemble"),
    "out-of-fold": (("Fold loss", "Fold acc."), "Fold", "All folds"),
}
_COMPACT_TABLE_OPTIONS: dict[str, Any] = {"box": box.SIMPLE_HEAD, "show_edge": False, "padding": 0, "expand": True}
_RESERVED_LINE_COUNT = 11  # the header, the progress bar, the table borders and the ensemble row
_MAX_LOG_INTERVAL_SECONDS = 30  # after this long without output, unscheduled checkpoints are logged too
_NOTEBOOK_REFRESH_SECONDS = 0.5


class Dashboard:
    def __init__(self, started: TrainingStarted) -> None:
        config = started.run.config
        self.scoring_split = started.run.metadata.data.scoring_split
        scores, short_heading, self.ensemble_label = _LABELS_BY_SPLIT[self.scoring_split]
        self.headings = ("Member", "Step", "Loss", "Train acc.", *scores, "Checkpoint")
        self.short_headings = ("#", "Step", "Loss", "Train", short_heading, "Saved")
        self.saved_steps, self.steps = list(started.member_steps), list(started.member_steps)
        self.last_steps = config.total_steps_by_member
        self.training: dict[int, MetricRecord] = {}
        self.validation: dict[int, MetricRecord] = {}
        for member, history in enumerate(started.histories):
            self._update_history(member, history)
        self.score = started.scores[-1] if started.scores else None
        columns = (
            BarColumn(None),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            "elapsed,",
            TimeRemainingColumn(),
            "left",
        )
        self.bar = Progress(*columns, expand=True, speed_estimate_period=120)
        self.task = self.bar.add_task("", total=sum(self.last_steps), completed=sum(self.steps))

    def _update_history(self, member: int, history: History) -> None:
        if history.training:
            self.training[member] = history.training[-1]
        if history.validation:
            self.validation[member] = history.validation[-1]

    def update(self, event: TrainingProgress | CheckpointSaved | EnsembleScored | TotalStepsChanged) -> None:
        match event:
            case TrainingProgress(points):
                for member, point in points.items():
                    if point[0] > self.saved_steps[member]:
                        self.steps[member], self.training[member] = point[0], point
            case CheckpointSaved(checkpoint):
                self.steps[checkpoint.member] = self.saved_steps[checkpoint.member] = checkpoint.step
                self._update_history(checkpoint.member, checkpoint.history)
            case EnsembleScored(score):
                self.score = score
            case TotalStepsChanged(last_steps=last_steps):
                self.last_steps = last_steps
        self.bar.update(self.task, total=sum(self.last_steps), completed=sum(self.steps))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        max_rows = max(2, console.height - _RESERVED_LINE_COUNT)
        yield self.bar
        if len(self.steps) <= max_rows:
            yield self._build_full_table()
        else:
            yield from self._render_compact_table(max_rows, max(1, options.max_width // 40))

    def _build_full_table(self) -> Table:
        table = build_table(*self.headings, expand=True)
        table.columns[0].no_wrap = True  # a wrapped row would exceed the terminal's height
        for member in range(len(self.steps)):
            table.add_row(*self._format_cells(member), style=self._get_row_style(member))
        table.add_section()
        score = self.score
        cells = (str(score.step), "", "", f"{score.nll:.4f}", format_percent(score.accuracy)) if score else ("",) * 5
        table.add_row(self.ensemble_label, *cells, str(min(self.saved_steps) or ""), style="bold green")
        return table

    def _render_compact_table(self, max_rows: int, column_count: int) -> RenderResult:
        """Render members in several columns. If they do not all fit, render the page with the active members."""
        count = len(self.steps)
        rows = min(max_rows, -(-count // column_count))
        active_members = [member for member in range(count) if self.steps[member] > self.saved_steps[member]]
        next_member = min(
            range(count),
            key=lambda member: (self.saved_steps[member] == self.last_steps[member], self.saved_steps[member]),
        )
        first = min(max(0, count - rows * column_count), (active_members or [next_member])[0] // rows * rows)
        last = min(count, first + rows * column_count)
        grid = Table.grid(padding=(0, 2), expand=True)
        tables = []
        for top in range(first, last, rows):
            tables.append(build_table(*self.short_headings, numeric=self.short_headings, **_COMPACT_TABLE_OPTIONS))
            for member in range(top, min(top + rows, last)):
                cells = self._format_cells(member)
                tables[-1].add_row(*cells[:4], *cells[5:], style=self._get_row_style(member))
        grid.add_row(*tables)
        yield grid
        if last - first < count:
            yield Text(f"Members {first} to {last - 1} of {count}", "dim")
        score = self.score
        text = f"step {score.step}, {_format_score(score, self.scoring_split)}" if score else "waiting for all members"
        yield Text(f"{self.ensemble_label}: {text}", "bold green")

    def _format_cells(self, member: int) -> list[str]:
        cells = [str(member), str(self.steps[member])]
        for point in (self.training.get(member), self.validation.get(member)):
            cells += [f"{point[1]:.4f}", format_percent(point[2])] if point else ["", ""]
        return [*cells, str(self.saved_steps[member] or "")]

    def _get_row_style(self, member: int) -> str:
        return "cyan" if self.steps[member] > self.saved_steps[member] else ""


class _NotebookLive:
    """A transient `Live` for one output of a notebook cell. Rich's own needs ipywidgets there."""

    def __init__(self, renderable: RenderableType) -> None:
        self._renderable = Padding(renderable, 0)  # Padding renders as HTML
        self._handle: Any = None
        self._next_refresh = 0.0

    def start(self, refresh: bool) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(self._renderable, display_id=True)
        elif refresh and time.monotonic() > self._next_refresh:
            self._next_refresh = time.monotonic() + _NOTEBOOK_REFRESH_SECONDS
            self._handle.update(self._renderable)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)
            self._handle = None


def _create_live(renderable: RenderableType, console: Console) -> Live | _NotebookLive:
    if console.is_jupyter:
        return _NotebookLive(renderable)
    return Live(renderable, console=console, refresh_per_second=2, transient=True)


class ProgressBar:
    """A progress callback whose bar is visible only while `completed` < `total`."""

    def __init__(self, console: Console) -> None:
        self._bar = Progress("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._task = self._bar.add_task("", start=False)
        self._display = _create_live(self._bar, console) if _is_live(console) else None
        self._is_visible = False

    def __call__(self, completed: int, total: int, description: str = "Decoding images") -> None:
        if not self._is_visible:
            self._bar.reset(self._task)
        self._bar.update(self._task, description=description, completed=completed, total=total)
        if completed >= total:
            self.close()
        elif self._display:
            self._is_visible = True
            self._display.start(refresh=True)

    def close(self) -> None:
        if self._display:
            self._is_visible = False
            self._display.stop()


def _format_score(score: Score, split: str) -> str:
    return f"{split} loss {score.nll:.4f}, accuracy {format_percent(score.accuracy)}"


def _is_live(console: Console) -> bool:
    return (console.is_interactive or console.is_jupyter) and not console.quiet


class ConsoleListener:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._preprocessing_bar = ProgressBar(console)
        self._live: Live | _NotebookLive | None = None
        self._dashboard: Dashboard | None = None
        self._last_print_time = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case PreprocessingProgress(completed, total, description):
                self._preprocessing_bar(completed, total, description)
            case Notice(text):
                self._print_line(text, "yellow")
            case TrainingStarted():
                self._start(event)
            case TotalStepsChanged(first_step, total):
                text = f"To meet the time limit, the total is {pluralize(total, 'step')} from step {first_step:,}."
                self._print_line(text, "yellow")
                if self._dashboard:
                    self._dashboard.update(event)
            case TrainingProgress() | CheckpointSaved() | EnsembleScored() if self._dashboard and self._live:
                self._dashboard.update(event)
                self._live.start(refresh=True)
            case CheckpointSaved(checkpoint) if (
                checkpoint.is_scheduled or time.monotonic() > self._last_print_time + _MAX_LOG_INTERVAL_SECONDS
            ):
                line = f"member {checkpoint.member} step {checkpoint.step} saved"
                if checkpoint.is_scheduled:
                    _, loss, accuracy = checkpoint.history.training[-1]
                    line += f": training loss {loss:.4f}, accuracy {format_percent(accuracy)}"
                    line += f"; {self._scoring_split} accuracy {format_percent(checkpoint.history.validation[-1][2])}"
                self._print_line(line)
            case EnsembleScored(score):
                label = "ensemble" if self._scoring_split == "validation" else "all folds"
                self._print_line(f"{label} step {score.step}: {_format_score(score, self._scoring_split)}")
            case TrainingEnded():
                self.close()

    def _start(self, event: TrainingStarted) -> None:
        self._preprocessing_bar.close()
        config, data = event.run.config, event.run.metadata.data
        self._scoring_split = data.scoring_split
        models = ", ".join(list_model_names(config))
        total = max(config.total_steps_by_member)
        span = f"step {min(event.member_steps)} to {total}" if any(event.member_steps) else pluralize(total, "step")
        span += f", {config.folds} folds" * bool(config.folds)
        self._print_line(f"{event.run.name}: {pluralize(config.members, 'member')} of {models}, {span}", "bold")
        sizes = " / ".join(f"{size:,}" for size in data.sizes.values())
        shape = "×".join(map(str, data.shape))
        device = "".join(f" on {machine['device']}" for machine in event.run.metadata.machines[-1:])
        self._print_line(f"{sizes} images of {shape} · {len(data.classes)} classes · {config.precision}{device}", "dim")
        if _is_live(self._console):
            self._dashboard = Dashboard(event)
            self._live = _create_live(self._dashboard, self._console)
            self._live.start(refresh=True)

    def _print_line(self, text: str, style: str = "") -> None:
        self._last_print_time = time.monotonic()
        self._console.print(Text(escape_line(text), style), soft_wrap=not _is_live(self._console))

    def close(self) -> None:
        self._preprocessing_bar.close()
        if self._live:
            self._live.stop()


class AuditProgress:
    """A listener that displays an audit's cross-validation as a single progress bar."""

    def __init__(self, console: Console) -> None:
        self._console, self._bar = console, ProgressBar(console)
        self._steps: dict[int, int] = {}
        self._total = 0

    def __call__(self, event: Event) -> None:
        match event:
            case PreprocessingProgress(completed, total, description):
                self._bar(completed, total, description)
            case Notice(text):
                self._console.print(*format_warnings([text]))
            case TrainingStarted(run):
                self._steps, self._total = {}, sum(run.config.total_steps_by_member)
            case TrainingProgress(points):
                self._steps |= {member: point[0] for member, point in points.items()}
                self._bar(sum(self._steps.values()), self._total, "Cross-validating")
            case TrainingEnded():
                self.close()

    def close(self) -> None:
        self._bar.close()
