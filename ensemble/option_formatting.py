"""Format options and commands for messages: in Python syntax, or in shell syntax while the CLI is running."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_uses_shell_syntax = False  # not a context variable, since worker threads must see it too
_METHODS = ("evaluate", "predict", "export")
_FUNCTIONS = ("train", "distill", "audit")


@contextmanager
def use_shell_syntax() -> Iterator[None]:
    global _uses_shell_syntax
    previous, _uses_shell_syntax = _uses_shell_syntax, True
    try:
        yield
    finally:
        _uses_shell_syntax = previous


def format_option(name: str, value: object = None) -> str:
    """Return `steps` or `steps=3` in Python syntax, and --steps or --steps 3 in shell syntax."""
    if _uses_shell_syntax:
        return format_flag(name) if value is None else join_shell_words(format_flags(**{name: value}))
    return f"`{name if value is None else _format_python_arguments(**{name: value})}`"


def format_command(command: str, *arguments: object, **options: object) -> str:
    """Return a command that the user can paste. Options that are None are omitted."""
    if _uses_shell_syntax or command not in (*_METHODS, *_FUNCTIONS):
        return format_shell_command(command, *arguments, **options)
    if command in _FUNCTIONS:
        return f"ensemble.{command}({_format_python_arguments(*arguments, **options)})"
    load_options = {name: options.pop(name, None) for name in ("run", "step", "model", "checkpoints", "logs")}
    load_call = f"ensemble.load({_format_python_arguments(**load_options)})"
    return f"{load_call}.{command}({_format_python_arguments(*arguments, **options)})"


def format_shell_command(command: str, *arguments: object, **options: object) -> str:
    words = [*command.split(), *map(_format_shell_value, arguments), *format_flags(**options)]
    return join_shell_words(["python", "-m", "ensemble", *words])


def join_shell_words(words: Iterable[str]) -> str:
    return " ".join(map(_quote_for_windows if sys.platform == "win32" else shlex.quote, words))


def _quote_for_windows(word: str) -> str:
    """Use double quotes, which both cmd and PowerShell accept. Double trailing backslashes, which would escape them."""
    if re.fullmatch(r"[\w\\/:.=+-]+", word):
        return word
    return '"' + word + "\\" * (len(word) - len(word.rstrip("\\"))) + '"'


def format_flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def format_flags(**options: object) -> list[str]:
    """Convert keywords to command-line arguments. A list value repeats its flag."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(format_flag(name if value else f"no_{name}"))
        elif value is not None:
            for item in value if isinstance(value, list) else [value]:
                words += [format_flag(name), _format_shell_value(item)]
    return words


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _format_shell_value(value: object) -> str:
    if isinstance(value, tuple) and all(isinstance(item, int | float) for item in value):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, str | int | float | os.PathLike) else "ARRAYS"


def _format_python_arguments(*arguments: object, **options: object) -> str:
    def format_value(value: object) -> str:
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)

    keywords = [f"{name}={format_value(value)}" for name, value in options.items() if value is not None]
    return ", ".join([*map(format_value, arguments), *keywords])
