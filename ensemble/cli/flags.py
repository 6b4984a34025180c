"""Generate a command's CLI flags from the option classes in its signature."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import MISSING, Field, is_dataclass
from functools import wraps
from typing import Annotated, Any, get_args

import typer

from ensemble import __version__
from ensemble.cli.output import CommandOutput
from ensemble.option_fields import PATH_METAVARS, OptionSpec, Panel, iter_declared_options
from ensemble.option_formatting import format_flag
from ensemble.system import normalize_local_path


def declare_flag(help: str, *names: str, panel: str | None = None, metavar: str = " ", **keywords: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False, **keywords)


JsonFlag = Annotated[
    bool, declare_flag("Print JSON to stdout and other output to stderr.", "--json", panel=Panel.FILES)
]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ensemble {__version__}")
        raise typer.Exit


VersionFlag = Annotated[bool, declare_flag("Show the version.", "--version", is_eager=True, callback=_show_version)]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adapt `command` to typer: an options class expands to its flags, and an `output` parameter to `--json`."""
    declared = dict(inspect.signature(command).parameters)
    has_output = declared.pop("output", None) is not None
    annotations: dict[str, Any] = {name: parameter.annotation for name, parameter in declared.items()}

    @wraps(command)
    def run(*, version: bool, json: bool = False, **arguments: Any) -> None:
        for name, annotation in annotations.items():
            if is_dataclass(annotation):
                arguments[name] = _pop_options(annotation, arguments)
            elif get_args(annotation)[1].metavar in PATH_METAVARS:
                arguments[name] = normalize_local_path(arguments[name])
        if has_output:
            arguments["output"] = CommandOutput(json)
        with redirect_stdout(sys.stderr if json else sys.stdout):  # a user's model may also print
            command(**arguments)

    parameters = [_create_parameter("version", False, VersionFlag)]
    for parameter in declared.values():
        if is_dataclass(parameter.annotation):
            positional_first = sorted(
                iter_declared_options(parameter.annotation), key=lambda pair: bool(pair[0].kw_only)
            )
            parameters += [_create_flag_parameter(*entry) for entry in positional_first]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    if has_output:
        parameters.append(_create_parameter("json", False, JsonFlag))
    run.__signature__ = inspect.Signature(sorted(parameters, key=_get_panel_index))  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _create_flag_parameter(field: Field[Any], spec: OptionSpec) -> inspect.Parameter:
    types = get_args(field.type) or (field.type,)
    flag_type: Any = next((type_ for type_ in (bool, float, int) if type_ in types and str not in types), str)
    name, default = format_flag(field.name), inspect.Parameter.empty if field.default is MISSING else field.default
    if spec.negated:
        name, default = format_flag(f"no_{field.name}"), False
    elif flag_type is bool and default is None:
        name += "/" + format_flag(f"no_{field.name}")
    flag_type = str if spec.parse else list[str] if spec.repeats else flag_type
    annotation = Annotated[flag_type | None, declare_flag(spec.help, name, panel=spec.panel, metavar=spec.metavar)]
    return _create_parameter(field.name, default, annotation)


def _create_parameter(name: str, default: Any, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _pop_options(options_class: Any, arguments: dict[str, Any]) -> Any:
    """Remove the flag values of `options_class` from `arguments`, and return an instance built from them."""
    values = {}
    for field, spec in iter_declared_options(options_class):
        value = arguments.pop(field.name)
        if spec.negated:
            value = False if value else field.default
        values[field.name] = spec.parse(value) if spec.parse and value is not None else value
    return options_class(**values)


def _get_panel_index(parameter: inspect.Parameter) -> int:
    return (None, *Panel).index(get_args(parameter.annotation)[1].rich_help_panel)
