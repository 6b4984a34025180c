"""Write predictions as a table, CSV or JSON, one batch at a time to bound memory."""

import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ensemble.evaluation.metric_specs import format_percent
from ensemble.evaluation.predictions import Predictions
from ensemble.option_formatting import format_option, pluralize
from ensemble.reporting.encoding import escape_csv_formula, escape_line
from ensemble.reporting.terminal.console import build_table

_UNCERTAINTY_COLUMNS = ("confidence", "agreement", "entropy", "disagreement")
_CSV_COLUMNS = ("source", "label", *_UNCERTAINTY_COLUMNS, "adapted")
_MAX_DISPLAYED_ROWS = 100
_MAX_DISPLAYED_LABELS = 20


def is_unedited_prediction_file(path: Path) -> bool:
    """Return whether `path` was written by `CsvWriter` or `JsonWriter` and no label has been edited since."""
    with path.open(encoding="utf-8", newline="") as file:
        start = file.read(1 << 20)
        file.seek(0)
        header = start.partition("\r\n")[0]
        if header.startswith(",".join(_CSV_COLUMNS) + ",") and header.endswith((")", ')"')):
            return _is_unedited_csv(file)
        if prefix := re.match(r'(\{"run": ".*?", "step": \w+, "classes": \[.*?\]), "predictions": \[', start):
            classes = json.loads(prefix[1] + "}")["classes"]
            lines = (line.removeprefix(prefix[0]) for line in file)
            rows = (json.JSONDecoder().raw_decode(line)[0] for line in lines)
            return all(_is_top_label(row.get("label"), classes, row.get("probabilities")) for row in rows)
    return False


def _is_unedited_csv(file: IO[str]) -> bool:
    with suppress(csv.Error):
        header = next(rows := csv.reader(file))
        first_class_column = [name.startswith("p(") for name in header].index(True)
        classes = [escape_csv_formula(name[2:-1]) for name in header[first_class_column:]]
        return all(
            len(row) == len(header)
            and _is_top_label(row[1], classes, [float(cell) for cell in row[first_class_column:] if cell])
            for row in rows
        )
    return False


def _is_top_label(label: str | None, classes: list[str], probabilities: list[float] | None) -> bool:
    if not probabilities:  # an unreadable image
        return not label
    maximum = max(probabilities)
    return any(name == label for name, value in zip(classes, probabilities, strict=True) if value == maximum)


class PredictionWriter(Protocol):
    def add(self, batch: Predictions) -> None: ...

    def finish(self) -> None:
        """Write any content that follows the last batch."""
        return


class CsvWriter(PredictionWriter):
    def __init__(self, file: IO[str]) -> None:
        self._csv, self._has_header = csv.writer(file), False

    def add(self, batch: Predictions) -> None:
        set_column = [] if batch.threshold is None else ["set"]
        header = [*_CSV_COLUMNS, "error", *set_column, *(f"p({name})" for name in batch.classes)]
        if not self._has_header:
            self._csv.writerow(header)
            self._has_header = True
        for row in batch.rows():
            if "error" in row:
                values = {name: escape_csv_formula(row[name]) for name in ("source", "error")}
                self._csv.writerow(values.get(name, "") for name in header)
                continue
            cells = [escape_csv_formula(row["source"]), escape_csv_formula(row["label"])]
            cells += [*(f"{row[name]:.6g}" for name in _UNCERTAINTY_COLUMNS), "yes" if row["adapted"] else "no", ""]
            cells += [json.dumps(row[name], ensure_ascii=False) for name in set_column]
            self._csv.writerow(cells + [f"{probability:.7g}" for probability in row["probabilities"]])


class JsonWriter(PredictionWriter):
    def __init__(self, file: IO[str], header: Mapping[str, Any]) -> None:
        self._file, self._separator = file, ""
        file.write(json.dumps({**header, "predictions": []}).removesuffix("]}"))

    def add(self, batch: Predictions) -> None:
        for row in batch.rows(with_members=True):
            self._file.write(self._separator + json.dumps(row))
            self._separator = ",\n"

    def finish(self) -> None:
        self._file.write("]}\n")


class PreviewWriter(PredictionWriter):
    """Renders the first `_MAX_DISPLAYED_ROWS` predictions in the terminal."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._row_count = self._adapted_count = self._member_count = 0

    def add(self, batch: Predictions) -> None:
        if len(self._rows) < _MAX_DISPLAYED_ROWS:
            self._rows += islice(batch.rows(), _MAX_DISPLAYED_ROWS - len(self._rows))
        self._row_count += len(batch)
        self._adapted_count += int(batch.adapted.sum())
        self._member_count = len(batch.members)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        numeric = ("Confidence", "Agree", "Entropy", "Disagreement")
        table = build_table("Image", "Label", *numeric, numeric=numeric)
        for row in self._rows:
            if "error" in row:
                table.add_row(Text(escape_line(row["source"])), Text("unreadable", "red"))
                continue
            label = Text(escape_line(row["label"]), "bold")
            if "set" in row:
                label.append(escape_line(f" {{{', '.join(row['set'])}}}"), "not bold")
            agreement = f"{round(row['agreement'] * self._member_count)}/{self._member_count}"
            source = Text(escape_line(row["source"]) + " *" * row["adapted"])
            uncertainty = (f"{row[name]:.3f}" for name in ("entropy", "disagreement"))
            table.add_row(source, label, format_percent(row["confidence"], 1), agreement, *uncertainty)
        yield table
        if self._row_count > len(self._rows):
            option = format_option("out", "FILE.csv")
            yield Text(f"Showing the first {len(self._rows)} of {self._row_count:,} rows. Use {option} to write all.")
        if self._adapted_count:
            yield Text(f"* {_describe_adaptation(self._adapted_count)}", "yellow")


class LabelCountWriter(PredictionWriter):
    """Renders the count of each predicted label in the terminal, for when the rows are written to a file."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._confidence_sums: dict[str, float] = defaultdict(float)
        self._adapted_count = 0

    def add(self, batch: Predictions) -> None:
        for label, confidence in zip(batch.labels, batch.confidence.tolist(), strict=True):
            if label is not None:
                self._counts[label] += 1
                self._confidence_sums[label] += confidence
        self._adapted_count += int(batch.adapted.sum())

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table, total = build_table("Label", "Images", "Fraction", "Mean confidence"), self._counts.total()
        rows = [(label, count, self._confidence_sums[label]) for label, count in self._counts.most_common()]
        if len(rows) > _MAX_DISPLAYED_LABELS:
            _, counts, confidences = zip(*rows[_MAX_DISPLAYED_LABELS - 1 :], strict=True)
            rows[_MAX_DISPLAYED_LABELS - 1 :] = [(f"{len(counts):,} others", sum(counts), sum(confidences))]
        for label, count, confidence in rows:
            fractions = format_percent(count / total, 1), format_percent(confidence / count, 1)
            table.add_row(Text(escape_line(label)), f"{count:,}", *fractions)
        yield table
        yield Text(f"{pluralize(total, 'image')} labeled.")
        if self._adapted_count:
            yield Text(_describe_adaptation(self._adapted_count), "yellow")


def _describe_adaptation(count: int) -> str:
    return (
        f"{pluralize(count, 'image')} matched to the training data's polarity and framing: light on dark, scaled and "
        f"centered. Use {format_option('adapt', False)} to disable this."
    )
