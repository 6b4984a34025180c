"""Option declarations. One dataclass field defines an option's Python keyword, validation and CLI flag."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from enum import StrEnum
from typing import Any, Concatenate

from ensemble.errors import InputError
from ensemble.option_formatting import format_option
from ensemble.system import normalize_local_path

PATH_METAVARS = {"PATH", "DIRECTORY", "FILE", "DATA"}


class Panel(StrEnum):
    """The sections of `--help`, in display order."""

    RESUMING = "Resuming"
    RECIPE = "Hyperparameters (defaults depend on the model)"
    DATA = "Data"
    AUGMENTATION = "Augmentation (defaults depend on the model)"
    ENSEMBLE = "Ensemble"
    COMBINING = "Combining members"
    MODEL_FILES = "External models"
    SAVING = "Checkpoints"
    MACHINE = "Hardware"
    FILES = "Files and output"


@dataclass(frozen=True)
class OptionSpec:
    help: str
    metavar: str = " "
    panel: Panel | None = None
    limits: tuple[float, float] | None = None  # inclusive; an int maximum requires an int value
    choices: tuple[object, ...] = ()
    fixed: bool = False  # cannot change when a run is resumed
    parse: Callable[[str], Any] | None = None  # converts the flag's string
    repeats: bool = False  # the flag can be repeated
    negated: bool = False  # only the --no- flag exists

    def validate(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise InputError(f"Unknown {format_option(name)} {value!r}. Choose from {choices}.")
        if self.limits is None:
            return
        low, high = self.limits
        if isinstance(high, int):
            has_valid_type, expected = isinstance(value, int), f"an integer from {low} to {high:,}"
        else:
            has_valid_type = isinstance(value, int | float) and math.isfinite(value)
            expected = "a positive number" if 0 < low < 1e-3 else f"from {low:g} to {high:g}"
        if not (has_valid_type and low <= value <= high):
            raise create_value_error(name, expected, value)


def create_value_error(name: str, expected: str, value: object) -> InputError:
    return InputError(f"{format_option(name)} must be {expected}, not {value!r}.")


def declare_option(*arguments: Any, default: Any = None, **keywords: Any) -> Any:
    """Return a dataclass field with an OptionSpec of these arguments. A field without one has no CLI flag."""
    return field(default=default, metadata={"spec": OptionSpec(*arguments, **keywords)})


def iter_declared_options(options: Any) -> Iterator[tuple[Field[Any], OptionSpec]]:
    return ((option, option.metadata["spec"]) for option in fields(options) if option.metadata)


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for option, spec in iter_declared_options(self):
            if (value := getattr(self, option.name)) is not None:
                spec.validate(option.name, value)
                if spec.metavar in PATH_METAVARS:
                    object.__setattr__(self, option.name, normalize_local_path(value))

    def to_subset[T: "Options"](self, options_class: type[T]) -> T:
        return options_class(**{option.name: getattr(self, option.name) for option in fields(options_class)})

    def get_non_default(self) -> dict[str, Any]:
        values = ((option, getattr(self, option.name)) for option, _ in iter_declared_options(self))
        return {option.name: value for option, value in values if not _is_default(value, option.default)}


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (default is not None and str(value) == str(default))


def with_option_keywords[**P, T: Options, Result](
    options_class: Callable[P, T],
) -> Callable[[Callable[[T], Result]], Callable[P, Result]]:
    """Decorate a function of one `options_class` object so that it takes the fields of that class."""
    return lambda function: _expand_options(function, options_class, 0)


def with_method_option_keywords[**P, T: Options, Owner, Result](
    options_class: Callable[P, T],
) -> Callable[[Callable[[Owner, T], Result]], Callable[Concatenate[Owner, P], Result]]:
    return lambda method: _expand_options(method, options_class, 1)


def _expand_options(function: Any, options_class: Any, leading_count: int) -> Any:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments[:leading_count], options_class(*arguments[leading_count:], **keywords))

    signature, class_signature = inspect.signature(function), inspect.signature(options_class)
    parameters = [*list(signature.parameters.values())[:leading_count], *class_signature.parameters.values()]
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(call, name, getattr(function, name))
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call
