"""Write evaluation and audit reports: a self-contained HTML page with no scripts, a JSON file and a CSV file."""

import base64
import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ensemble.checkpoint.files import make_directory, open_atomic
from ensemble.data import Split
from ensemble.data.splits import group_rows
from ensemble.evaluation.analysis import Analysis, analyze_evaluation
from ensemble.evaluation.diagnostics import get_half_size_score
from ensemble.evaluation.label_audit import Audit
from ensemble.evaluation.metric_specs import METRICS, format_metric, format_percent
from ensemble.evaluation.metrics import gather_label_probabilities
from ensemble.evaluation.predictions import compute_agreement, compute_entropy
from ensemble.evaluation.result import Evaluation
from ensemble.option_formatting import format_command, pluralize
from ensemble.reporting import summary
from ensemble.reporting.encoding import encode_image, escape_csv_formula, escape_line
from ensemble.reporting.html import charts

THUMBNAIL_SIDE = 336  # twice the CSS width, for high-density screens
MAX_LOSSLESS_SIDE = 64  # larger images are stored as JPEG, which bounds the page's size
# These limit the audit page to a few megabytes. The CSV file has every finding.
MAX_LABELS, MAX_GROUPS, MAX_GROUP_SIZE = 120, 18, 6
_FINDING_NAMES = {"conflicts": "conflict", "leaks": "leak", "copies": "copy", "group_leaks": "group leak"}
MAX_CLASS_ROWS, MAX_EXAMPLE_GROUPS = 200, 3


def render_template(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("ensemble.reporting.html"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_escape_template_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=format_percent, pluralize=pluralize, commas="{:,}".format)
    environment.globals.update(summary=summary, METRICS=METRICS, format_metric=format_metric)
    return environment.get_template(template).render(values)


def write_report_files(path: Path, page: str, document: Mapping[str, object], rows: Iterable[Iterable[object]]) -> None:
    """Write all three files before replacing any, so that a full disk leaves the previous report intact."""
    make_directory(path.parent)
    with ExitStack() as stack:
        # An undecodable file name holds lone surrogates, which UTF-8 cannot encode.
        open_text = partial(open_atomic, mode="w", encoding="utf-8", errors="backslashreplace", newline="")
        files = [stack.enter_context(open_text(file)) for file in (path, *map(path.with_suffix, (".json", ".csv")))]
        files[0].write(page)
        files[1].write(json.dumps(document, ensure_ascii=False, allow_nan=False) + "\n")
        csv.writer(files[2]).writerows(rows)
        for file in files:
            file.flush()


def _escape_template_value(value: object) -> object:
    return escape_line(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def format_image_attributes(examples: Split, row: int) -> Markup:
    image = examples.load_display_image(row, THUMBNAIL_SIDE)
    image_format = "png" if max(image.size) <= MAX_LOSSLESS_SIDE else "jpeg"
    data = base64.b64encode(encode_image(image, image_format, quality=80)).decode()
    return Markup(f'class="{image_format}" src="data:image/{image_format};base64,{data}"')


def write_audit_report(audit: Audit, path: Path) -> None:
    limits = {"labels": MAX_LABELS, "groups": MAX_GROUPS, "group_size": MAX_GROUP_SIZE}
    format_image = partial(format_image_attributes, audit.folds.examples)
    page = render_template("audit.html", audit=audit, format_image=format_image, limits=limits)
    rows = ([escape_csv_formula(str(cell)) for cell in row] for row in _iter_finding_rows(audit))
    write_report_files(path, page, audit.to_json(), rows)


def _iter_finding_rows(audit: Audit) -> Iterator[tuple[object, ...]]:
    yield "finding", "source", "split", "label", "suggested", "score", "group"
    for error in audit.wrong_labels:
        yield "wrong label", error.source, error.split, error.label, error.suggested, f"{error.score:.6g}", ""
    group_numbers = {tuple(rows): number for number, rows in enumerate([*audit.groups, *audit.crossing_groups], 1)}
    for kind, groups in audit.groups_by_kind.items():
        for rows in groups:
            group_number = group_numbers[tuple(rows)]
            for row in rows:
                example = audit.folds.sources[row], audit.splits[row], audit.get_label(row)
                yield _FINDING_NAMES[kind], *example, "", "", group_number


def write_report(evaluation: Evaluation, path: Path) -> None:
    analysis = analyze_evaluation(evaluation)
    classes = analysis.classes
    if len(classes) > 12:
        classes = sorted(classes, key=lambda score: 2 if score.recall is None else score.recall)
    page = render_template(
        "report.html",
        evaluation=evaluation,
        analysis=analysis,
        charts=charts,
        classes=classes[:MAX_CLASS_ROWS],
        confusions=analysis.confusion.find_largest_errors(),
        half_size=get_half_size_score(analysis.sizes),
        pair_disagreement=analysis.pairwise_disagreement[np.triu_indices(len(analysis.pairwise_disagreement), 1)],
        rejection=min(analysis.coverage, key=lambda point: abs(point.coverage - 0.95)),
        format_image=partial(format_image_attributes, evaluation.examples),
        max_group_size=MAX_GROUP_SIZE,
        example_groups=_select_example_groups(evaluation.groups[1]) if evaluation.groups else [],
        format_image_attributes=format_image_attributes,
        count_votes=partial(_count_votes, evaluation),
        commands=list(filter(None, (_format_reproduction_command(evaluation), evaluation.provenance.get("command")))),
    )
    write_report_files(path, page, analysis.to_json() | {"report": str(path)}, _iter_prediction_rows(analysis))


def _select_example_groups(examples: Split) -> list[np.ndarray]:
    """Return the rows of groups from the largest to about the median size. Single images are not groups."""
    groups = sorted((rows for rows in group_rows(examples.group_ids) if len(rows) > 1), key=len, reverse=True)
    return groups[:: max(1, len(groups) // 4)][:MAX_EXAMPLE_GROUPS]


def _format_reproduction_command(evaluation: Evaluation) -> str | None:
    if not (training := evaluation.training) or training.reproduction_options is None:
        return None
    return format_command("train", **{**training.reproduction_options, **training.directories})


def _count_votes(evaluation: Evaluation, row: int) -> list[tuple[str, int]]:
    """Return the three classes that the most members predict, with their vote counts."""
    votes = np.bincount(evaluation.member_predicted[:, row])
    top_classes = np.argsort(-votes, kind="stable")[:3]
    return [(evaluation.classes[index], votes[index]) for index in top_classes if votes[index]]


def _iter_prediction_rows(analysis: Analysis) -> Iterator[Iterable[object]]:
    evaluation = analysis.evaluation
    combined, labels, predicted = evaluation.combined, evaluation.labels, evaluation.predicted
    names = [escape_csv_formula(name) for name in evaluation.classes]
    scores = {
        "confidence": gather_label_probabilities(combined, predicted),
        "label_probability": gather_label_probabilities(combined, labels),
        "entropy": compute_entropy(combined),
        "disagreement": analysis.disagreement,
        "agreement": compute_agreement(evaluation.probabilities, combined),
    }
    columns = {
        "index": range(len(labels)),
        "source": map(escape_csv_formula, evaluation.sources),
        "label": (names[index] for index in labels.tolist()),
        "predicted": (names[index] for index in predicted.tolist()),
        "correct": evaluation.correct.astype(int).tolist(),
        **{name: [f"{value:.6g}" for value in values.tolist()] for name, values in scores.items()},
        "suspect_label": np.bincount(analysis.notable_examples["suspect_labels"], minlength=len(labels)).tolist(),
    }
    yield columns
    yield from zip(*columns.values(), strict=True)
