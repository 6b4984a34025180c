"""Versioned JSON serialization of dataclasses."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ensemble.errors import EnsembleError

FORMAT_VERSION = 4
_get_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def check_version(version: int, location: object) -> None:
    if version > FORMAT_VERSION:
        supported = f"this release supports up to {FORMAT_VERSION}"
        raise EnsembleError(f"{location} has format version {version}, but {supported}. Upgrade ensemble to open it.")


def encode_document(value: Any, indent: int | None = None) -> bytes:
    document = {"format_version": FORMAT_VERSION, **_to_json_value(value)}
    return json.dumps(document, indent=indent, default=_to_json_value).encode()


def decode_document[T](content: bytes, target_type: type[T], location: str) -> T:
    value = json.loads(content)
    check_version(value.pop("format_version"), location)
    return from_json_value(target_type, value)


@contextmanager
def wrap_read_errors(location: str, describe_recovery: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise EnsembleError(f"{location} is missing. {describe_recovery()}") from None
    except OSError as error:
        raise EnsembleError(f"Cannot read {location}: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise EnsembleError(f"{location} is corrupt ({error}). {describe_recovery()}") from error


def _to_json_value(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    return {name: getattr(value, name) for name in _get_field_types(type(value))}


def from_json_value(target_type: Any, value: Any) -> Any:
    """Convert JSON dicts and lists back to the dataclasses, tuples and sets of `target_type`."""
    if not isinstance(value, list | dict):
        return value
    origin, arguments = get_origin(target_type), get_args(target_type)
    if origin is UnionType:
        types = [option for option in arguments if option is not NoneType]
        matches = [option for option in types if is_dataclass(option) and set(value) <= _get_field_types(option).keys()]
        return from_json_value((matches or types)[0], value)
    if is_dataclass(target_type):
        fields = {name: from_json_value(_get_field_types(target_type)[name], value[name]) for name in value}
        return target_type(**fields)  # type: ignore[operator]
    if origin in (list, set) or (origin is tuple and arguments[-1] is ...):
        return origin(from_json_value(arguments[0], item) for item in value)
    return tuple(value) if origin is tuple else value
