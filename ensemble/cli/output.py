"""Command output, and the tables of classes, runs and checkpoints."""

import json
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TextIO

from rich.filesize import decimal
from rich.text import Text

from ensemble.option_formatting import format_command
from ensemble.reporting.encoding import escape_line
from ensemble.reporting.terminal.console import EscapingConsole, build_table
from ensemble.system import format_relative_path

if TYPE_CHECKING:
    from ensemble.data import Dataset

_MAX_TABLE_ROWS = 60  # rich takes a millisecond per row
_ORIGIN_LABELS = {"parent": "from", "teacher": "distilled from", "initialised_from": "initialized from"}
_STATE_STYLES = {"training": "cyan", "finished": "green", "stopped": "yellow", "diverged": "red"}


class CommandOutput:
    """With `as_json`, stdout receives only the JSON document and all other output goes to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.stdout: TextIO = sys.stdout
        self.console = EscapingConsole(stderr=as_json, markup=False, emoji=False, highlight=False)

    def print_text(self, text: str, style: str = "") -> None:
        self.console.print(Text(text, style), soft_wrap=True)

    def print_json(self, content: dict[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(content, allow_nan=False), file=self.stdout)


def show_dataset(output: CommandOutput, name: str, dataset: "Dataset", counts: dict[str, list[int]]) -> None:
    """`counts` holds the number of examples per class, for each split."""
    headings = tuple(split.capitalize() for split in counts)
    table = build_table("Class", *headings, numeric=headings)
    for label, *row in zip(dataset.classes, *counts.values(), strict=True):
        table.add_row(Text(escape_line(label)), *(f"{count:,}" for count in row))
    table.add_section()
    table.add_row("All", *(f"{sum(column):,}" for column in counts.values()), style="bold")
    shape = "×".join(map(str, dataset.preprocessing.shape))
    output.print_text(f"{escape_line(name)}: {len(dataset.classes)} classes, images of {shape}", "bold")
    if dataset.summary:
        output.print_text(f"Read as {escape_line(dataset.summary)}.")
    output.console.print(table)
    for note in dataset.notes:
        output.print_text(escape_line(note), "yellow")
    if max(counts["train"]) >= 5 * min(counts["train"]):
        output.print_text("The classes are imbalanced. `train --class-weights` weights them equally.", "yellow")
    for path in dataset.unlabeled_paths:
        command = format_command("predict", format_relative_path(path))
        output.print_text(f"To classify the unlabeled images after training: {escape_line(command)}")


def show_runs(output: CommandOutput, rows: list[dict[str, Any]], root: str) -> None:
    headings = ("Run", "Model", "Data", "Trained", "Step", "State", "Val. acc.", "Size")
    table = build_table(*headings, numeric=("Step", "Val. acc.", "Size"))
    table.collapse_padding = True  # to fit 80 columns
    for row in rows:
        table.add_row(*_format_run_cells(row))
    output.console.print(table if rows else Text(f"There is no run in {root}. Start one with `train`."))
    if any(row.get("scored_on") == "out-of-fold" for row in rows):
        output.print_text("* Out of fold: the run has no validation split.", "dim")
    for row in rows:
        if "error" in row:
            output.print_text(row["error"], "red")
        for name, label in _ORIGIN_LABELS.items():
            if row.get(name):
                output.print_text(f"{row['run']}: {label} {row[name]['run']} @ {row[name]['step']}", "dim")


def _format_run_cells(row: dict[str, Any]) -> list[Any]:
    if "error" in row:
        return [Text(escape_line(row["run"])), "", "", "", "", Text(row["state"], "red")]
    accuracy, data = row["validation_accuracy"], PurePath(row["data"])
    # A space before the layers lets the narrow column wrap there.
    models = ", ".join(PurePath(model).name if ":" in model else model.replace("/", " ") for model in row["models"])
    return [
        Text(escape_line(row["run"])),
        Text(escape_line(f"{row['members']} × {models}")),
        Text(escape_line("/".join(data.parts[-2:]) if data.stem.lower() in ("train", "data", "images") else data.name)),
        (row["trained_at"] or "")[:16].replace("T", " "),
        str(row["step"]) if row["step"] == row["steps"] else f"{row['step']}/{row['steps']}",
        Text(row["state"], _STATE_STYLES[row["state"]]),
        "" if accuracy is None else f"{accuracy:.2%}" + "*" * (row["scored_on"] != "validation"),
        decimal(row["bytes"]),
    ]


def show_checkpoints(output: CommandOutput, title: str, rows: list[dict[str, Any]]) -> None:
    output.print_text(f"{title}: {len(rows)} checkpoints, {decimal(sum(row['bytes'] for row in rows))}", "bold")
    rows_by_step = defaultdict(list)
    for row in rows:
        rows_by_step[row["step"]].append(row)
    lines = [_format_step_cells(step_rows) for _, step_rows in sorted(rows_by_step.items())]
    if len(lines) > _MAX_TABLE_ROWS:
        plain_rows = [list(lines[0]), *(list(line.values()) for line in lines)]
        print("\n".join(" ".join(f"{cell:<11}" for cell in line).rstrip() for line in plain_rows))
    elif lines:
        table = build_table(*lines[0], numeric=("Step", "Size", "Validation", "Out-of-fold"))
        for line in lines:
            table.add_row(*map(Text, line.values()))
        output.console.print(table)


def _format_step_cells(step_rows: list[dict[str, Any]]) -> dict[str, str]:
    """Return the cells of one step's table row, keyed by column heading."""
    first, cells = step_rows[0], {"Step": str(step_rows[0]["step"])}
    if "metrics" not in first:
        cells["Members"] = _format_ranges([row["member"] for row in step_rows])
    cells["Size"] = decimal(sum(row["bytes"] for row in step_rows))
    if "metrics" in first:
        metrics = {name: "not finite" if value is None else f"{value:.4g}" for name, value in first["metrics"].items()}
        cells["Metrics"] = escape_line(", ".join(f"{name} {value}" for name, value in metrics.items()))
    elif "kept" in first:
        accuracy = first["ensemble_validation_accuracy"]
        cells[first["scored_on"].capitalize()] = "" if accuracy is None else f"{accuracy:.2%}"
    if "kept" in first:
        cells["Retained by"] = ", ".join(dict.fromkeys(reason for row in step_rows for reason in row["kept"]))
    return cells


def _format_ranges(numbers: list[int]) -> str:
    """Format [0, 1, 2, 5] as "0–2, 5"."""
    spans = [[number for _, number in span] for _, span in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
