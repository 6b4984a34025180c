import inspect
from dataclasses import dataclass

import pytest
import typer
from support import run_cli
from typer.testing import CliRunner

import ensemble
from ensemble import InputError
from ensemble.cli.flags import with_flags
from ensemble.option_fields import Options, declare_option, with_option_keywords


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    retry_count: int | None = declare_option("Number of retries.", "N", limits=(1, 9))
    cache: bool = declare_option("Disable the cache.", default=True, negated=True)


def test_field_defines_keyword_flag_help_and_validation():
    received = []

    def run_example(options: ExampleOptions):
        received.append(options)

    app = typer.Typer()
    app.command()(with_flags(run_example))
    CliRunner().invoke(app, ["--retry-count", "2", "--no-cache"], catch_exceptions=False)
    function = with_option_keywords(ExampleOptions)(run_example)
    function(retry_count=2, cache=False)
    assert received == [ExampleOptions(retry_count=2, cache=False)] * 2
    assert "Number of retries." in CliRunner().invoke(app, ["--help"]).stdout
    assert list(inspect.signature(function).parameters) == ["retry_count", "cache"]
    with pytest.raises(InputError, match="`retry_count` must be an integer from 1 to 9"):
        ExampleOptions(retry_count=10)


@pytest.mark.parametrize(
    ("options", "python_message", "shell_message"),
    [
        ({"save_every": 0}, "`save_every` must", "--save-every must"),
        ({"augment": False, "shift": 0.1}, "`augment=False` contradicts `shift`", "--no-augment contradicts --shift"),
        ({"resume": True, "seed": 7}, "`seed` cannot change", "--seed cannot change"),
    ],
)
def test_errors_name_keywords_in_python_and_flags_in_the_cli(finished_run, options, python_message, shell_message):
    with pytest.raises(InputError) as caught:
        ensemble.train(**options)
    assert python_message in str(caught.value) and "--" not in str(caught.value)
    assert shell_message in run_cli("train", **options).stderr
