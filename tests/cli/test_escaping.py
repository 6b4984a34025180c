"""Control characters in user text never reach the terminal."""

import subprocess
import sys

import pytest
from rich.text import Text
from support import ENVIRONMENT, run_cli

from ensemble import InputError
from ensemble.cli.output import CommandOutput
from ensemble.reporting.terminal.console import build_table, create_api_console

RAW_NAME, ESCAPED_NAME = "\x1b[2J\x9b\u202e\udcff", r"\x1b[2J\x9b\u202e\udcff"


def test_error_message_is_escaped_and_keeps_its_lines(working_directory):
    assert str(InputError(f"{RAW_NAME}\r\n  é")) == f"{ESCAPED_NAME}\\r\n  é"
    assert ESCAPED_NAME in run_cli("data", RAW_NAME).stderr


@pytest.mark.parametrize("create_console", [lambda: CommandOutput(False).console, lambda: create_api_console(False)])
def test_console_escapes_text_and_tables_but_keeps_styles(create_console, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    table = build_table("Heading that is wider than the cell")
    table.add_row(Text(RAW_NAME))
    create_console().print(Text(RAW_NAME, "bold"), table)
    printed = capsys.readouterr().out
    assert printed.count(ESCAPED_NAME) == 2 and f"\x1b[1m{ESCAPED_NAME}" in printed


def test_command_line_escapes_warnings():
    script = f"import warnings, ensemble.cli as cli; cli.app = lambda **_: warnings.warn({RAW_NAME!a}); cli.main()"
    result = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
    assert f"UserWarning: {ESCAPED_NAME}" in result.stderr
