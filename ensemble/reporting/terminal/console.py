"""Consoles that tolerate closed pipes and unencodable characters, and layouts that never parse text as markup."""

import errno
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ensemble.errors import escape_control_characters
from ensemble.reporting.encoding import escape_line

_ASCII_FALLBACKS = {"×": "x", "·": "-", "–": "-", "−": "-", "±": "+/-", "…": "...", "’": "'"}


class EscapingConsole(Console):
    """A console that escapes control characters in all text. Rich keeps styles and cursor movement apart from text."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(escape_control_characters(segment.text), segment.style)


class _FaultTolerantStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        # Windows reports a closed pipe as EINVAL. EIO means a closed terminal, but for a file it is a disk failure.
        self._closed_errnos = {errno.EPIPE, errno.ECONNRESET, errno.EINVAL, *([errno.EIO] * stream.isatty())}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._suppress_closed_stream_errors():
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write("".join(map(self._replace_unencodable, text)))
        return len(text)

    def flush(self) -> None:
        with self._suppress_closed_stream_errors():
            self._stream.flush()

    def _replace_unencodable(self, character: str) -> str:
        if character.encode(self._stream.encoding, "ignore"):
            return character
        return _ASCII_FALLBACKS.get(character) or character.encode("ascii", "backslashreplace").decode()

    @contextmanager
    def _suppress_closed_stream_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in self._closed_errnos:
                raise


def wrap_output_stream(stream: TextIO) -> TextIO:
    return cast(TextIO, _FaultTolerantStream(stream))


def create_api_console(quiet: bool) -> Console:
    """Return a console for the Python API, without replacing `sys.stdout`."""
    return Console(quiet=True) if quiet or sys.stdout is None else EscapingConsole(file=wrap_output_stream(sys.stdout))


def build_table(*headings: str, numeric: Container[str] | None = None, **options: Any) -> Table:
    """Return `Table(**options)`. `numeric` columns (default: all but the first) are right-aligned and never wrap."""
    options = {"box": box.ROUNDED} | options
    table = Table(border_style="dim", caption_justify="left", caption_style="none", **options)
    for heading in headings:
        if heading in (headings[1:] if numeric is None else numeric):
            table.add_column(heading, justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    return table


def build_key_value_grid(rows: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", overflow="fold")
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(Text(escape_line(name)), Text(escape_line(value)))
    return grid


def format_warnings(sentences: Iterable[str]) -> list[Text]:
    return [Text(escape_line(sentence), style="yellow") for sentence in sentences]
