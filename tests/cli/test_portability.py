"""Shell quoting, output encodings, URLs and Windows paths."""

import io
import os
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import ENVIRONMENT, run_cli

import ensemble
from ensemble.cli import app
from ensemble.option_formatting import join_shell_words
from ensemble.options import DirectoryOptions
from ensemble.reporting.terminal.console import wrap_output_stream
from ensemble.system import normalize_local_path


def iter_commands(group=None, arguments=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        yield from (
            iter_commands(command, (*arguments, name))
            if hasattr(command, "commands")
            else [((*arguments, name), command)]
        )


def test_every_command_accepts_version_flag():
    for arguments in [(), *(arguments for arguments, _ in iter_commands())]:
        assert run_cli(*arguments, "--version").stdout == f"ensemble {ensemble.__version__}\n"


def test_dir_and_help_show_the_public_names():
    assert set(dir(ensemble)) == {*ensemble.__all__, "__version__"}
    assert "start a run, or resume, branch or grow" in pydoc.render_doc(ensemble)


def test_every_path_flag_rejects_an_unsupported_url(working_directory):
    tested_names = set()
    for arguments, command in iter_commands():
        for parameter in command.params:
            if not any(metavar in (parameter.metavar or "") for metavar in ("PATH", "DIRECTORY", "FILE", "DATA")):
                continue
            if parameter.metavar == "FILE.py:NAME":
                continue
            required = [other for other in command.params if other.required and other is not parameter]
            values = [(other, "1") for other in required] + [(parameter, "nowhere://bucket/x.csv")]
            flags = [
                word for option, value in values for word in (option.opts[0], value) if word == value or word[0] == "-"
            ]
            result = run_cli(*arguments, *flags)
            assert result.exit_code == 2 and " URL" in result.stderr, (arguments, flags, result.stderr)
            tested_names.add(parameter.name)
    assert tested_names >= {"checkpoints", "logs", "data", "test_data", "out", "model_file", "unfamiliar"}
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("url", ["gs://a/b", Path("gs://a/b"), "zip::https://a/b", "me@host:runs", ["a", "ftp://b"]])
def test_local_path_rejects_every_url_form(url):
    with pytest.raises(ensemble.InputError, match="is a URL"):
        normalize_local_path(url)


def test_drives_colons_and_home_are_paths():
    assert all(
        normalize_local_path(path) == path for path in ("C:/runs", "C:\\runs", "12:30/a.png", "a@2x.png", "~draft.png")
    )
    assert DirectoryOptions(checkpoints="~/runs").root == Path.home() / "runs"


def test_commands_are_quoted_for_windows(monkeypatch):
    arguments = ["--data", "C:\\sets\\cats", "my photos", "a&b", "D:\\old runs\\"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = join_shell_words(arguments)
    assert line == '--data C:\\sets\\cats "my photos" "a&b" "D:\\old runs\\\\"'


@pytest.mark.parametrize(
    ("encoding", "expected"), [("cp932", "2×2 - 0-2 猫"), ("cp949", "2×2 · 0-2 猫"), ("ascii", "2x2 - 0-2 \\u732b")]
)
def test_unencodable_symbols_fall_back_to_ascii(encoding, expected):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print("2×2 · 0–2 猫", end="", file=wrap_output_stream(stream), flush=True)
    assert stream.buffer.getvalue().decode(encoding) == expected


def test_command_succeeds_with_cp932_output_and_closed_standard_streams(finished_run):
    command = [sys.executable, "-m", "ensemble", "checkpoints", "list"]
    environment = os.environ | ENVIRONMENT | {"PYTHONIOENCODING": "cp932"}
    assert b"0-2" in subprocess.check_output(command, env=environment)
    subprocess.run(command, env=environment, check=True, preexec_fn=lambda: os.closerange(0, 3))
