"""Split nested state into named arrays and a JSON structure, and rebuild it.

A node of the structure is a JSON scalar, `[kind, keys, children]` for a container, or `[kind, tensor name, *flags]` for
an array. A kind only selects from the fixed types here: nothing that a checkpoint names is imported or called.
"""

import copy
import dataclasses
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import optree

from ensemble.checkpoint.state_leaves import (
    FLOAT4,
    convert_like,
    decode_leaf,
    encode_leaf,
    get_dtype_name,
    get_leaf_type,
)
from ensemble.checkpoint.tensors import DTYPE_CODES, HEADER_KEY, Tensors
from ensemble.errors import InputError

_MAPPING_TYPES: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter, "namedtuple": dict}
_CONTAINER_KINDS = {*_MAPPING_TYPES, "list", "tuple", "torch.Size"}
_JSON_SCALAR = str | int | float | None
_MIN_PACKED_LENGTH = 64  # a longer list of numbers is stored as one array, which keeps the header small

# The kind, the children by key, and a function that builds a container of the same type from other children.
type _Container = tuple[str, Mapping[Any, Any], Callable[[dict[Any, Any]], Any]]


def _split_container(value: Any) -> _Container | None:
    """Split one level only, since whole-tree flattening sorts dict keys and drops None."""
    value_type, jax = type(value), sys.modules.get("jax")
    if value_type in (dict, OrderedDict, Counter):
        return value_type.__name__, value, value_type
    if value_type in (list, tuple) or value_type is getattr(sys.modules.get("torch"), "Size", None):
        kind = value_type.__name__ if value_type in (list, tuple) else "torch.Size"
        return kind, dict(enumerate(value)), lambda items: value_type(items.values())
    kind = "namedtuple" if optree.is_namedtuple(value) else "dict"
    if jax and not isinstance(value, defaultdict | list) and not jax.tree_util.all_leaves([value]):
        pairs, definition = jax.tree_util.tree_flatten_with_path(value, lambda child: child is not value)
        keys = [getattr(path[0], "key", jax.tree_util.keystr(path, simple=True)) for path, _ in pairs]
        children = dict(zip(keys, (child for _, child in pairs), strict=True))
        if len(children) < len(pairs):  # a registration may repeat a key
            children = dict(enumerate(child for _, child in pairs))
        if not isinstance(value, Mapping) or children.keys() == value.keys():  # otherwise the keys would be lost
            return kind, children, lambda items: definition.unflatten(items.values())
    if dataclasses.is_dataclass(value_type):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return kind, children, lambda items: _copy_with(value, object.__setattr__, items)
    if isinstance(value, dict):  # such as a defaultdict, whose constructor takes other arguments
        return kind, value, lambda items: _copy_with(value, value_type.__setitem__, items)
    if isinstance(value, Mapping):
        return kind, value, value_type
    if not optree.tree_is_leaf(value):
        values, metadata, entries, unflatten = optree.tree_flatten_one_level(value)
        children = dict(zip(getattr(value, "_fields", entries), values, strict=True))
        return kind if kind == "namedtuple" else "list", children, lambda items: unflatten(metadata, [*items.values()])
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, dict(enumerate(value)), lambda items: value_type(items.values())
    return None


def _copy_with(container: Any, set_child: Callable[[Any, Any, Any], None], children: dict[Any, Any]) -> Any:
    container = copy.copy(container)
    for key, child in children.items():
        set_child(container, key, child)
    return container


def _join_path(path: str | None, key: Any) -> str:
    return ("" if path is None else path + "/") + (key if isinstance(key, str) else str(key))


def _describe_supported_value(value: Any) -> str:
    for attribute in ("state_dict()", "get_state()", "bit_generator.state"):
        if hasattr(value, attribute.removesuffix("()").partition(".")[0]):
            return f"pass its `{attribute}` instead"
    return "expected an array, a number, a string, bytes, None or a container of these"


def flatten_state(state: Any) -> tuple[dict[str, Any], str]:
    """Return the arrays of `state` by name, not yet copied, and its structure as JSON."""
    arrays: dict[str, Any] = {}

    def add_array(array: Any, path: str | None) -> str:
        name = path or ""
        while name in arrays or name == HEADER_KEY:  # keys such as 1 and "1" have the same path
            name += "~"
        arrays[name] = array
        return name

    def encode(value: Any, path: str | None) -> Any:
        kind, *flags = get_leaf_type(value) or [""]
        if not kind:
            if isinstance(value, _JSON_SCALAR):
                return ["int", hex(value)] if isinstance(value, int) and value.bit_length() > 64 else value
            if isinstance(value, complex):
                return ["complex", repr(value)]
            if isinstance(value, (bytes, bytearray)):
                kind = "bytes" if isinstance(value, bytes) else "bytearray"
                return [kind, add_array(np.frombuffer(value, np.uint8), path)]
            if container := _split_container(value):
                return encode_container(*container[:2], path) + encode_module_versions(value, path)
        try:
            array, stored_flags = encode_leaf(value, kind, *flags)
        except (TypeError, ValueError, RuntimeError) as error:
            cause = error if kind else _describe_supported_value(value)
            raise InputError(f"{path or 'state'!r} of type {type(value).__name__} cannot be saved: {cause}.") from error
        return [kind or "numpy", add_array(array, path), *stored_flags]

    def encode_container(kind: str, children: Mapping[Any, Any], path: str | None) -> list[Any]:
        keys = None
        if kind in _MAPPING_TYPES:
            keys = [key.item() if isinstance(key, np.generic) else key for key in children]
            for key in keys:
                if not isinstance(key, _JSON_SCALAR):
                    raise InputError(f"{path or 'state'!r} cannot be saved: key {key!r} is not a string or a number.")
        elif len(children) > _MIN_PACKED_LENGTH and set(map(type, children.values())) in ({int}, {float}):
            with suppress(OverflowError):
                return [kind, None, add_array(np.array([*children.values()], type(children[0])), path)]
        return [kind, keys, [encode(child, _join_path(path, key)) for key, child in children.items()]]

    def encode_module_versions(value: Any, path: str | None) -> list[Any]:
        """PyTorch's `load_state_dict` reads the version of each module from this attribute."""
        has_versions = type(value) is OrderedDict and hasattr(value, "_metadata")
        return [encode(value._metadata, _join_path(path, "_metadata"))] if has_versions else []

    try:
        structure = encode(state, None)
    except RecursionError:
        raise InputError("`state` cannot be saved: it contains itself, or is nested too deeply.") from None
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(key, str) and isinstance(value, int | float) and (array := np.asarray(value)).dtype != object:
            arrays.setdefault(key, array)  # top-level numbers are in `.tensors` too
    arrays.pop(HEADER_KEY, None)
    return arrays, json.dumps(structure, separators=(",", ":"))


@dataclasses.dataclass(frozen=True)
class SavedState:
    arrays: Tensors
    structure_json: str | None  # None for a checkpoint from a release without nested state

    def build(self, template: Any = None) -> Any:
        return self._decode(self._parse_structure(), template, None)

    def get_tensors(self) -> Tensors:
        """Return the arrays by name, with each rectangular top-level sequence converted to one array."""

        def collect_values(node: Any, names: set[str]) -> Any:
            if not isinstance(node, list):
                return node
            if node[0] in ("list", "tuple", "torch.Size", "namedtuple"):
                names.update(node[2:] if isinstance(node[2], str) else ())
                return [collect_values(child, names) for child in self._get_children(node).values()]
            if node[0].startswith(("numpy", "torch", "jax")):
                names.add(node[1])
                return self.arrays[node[1]]
            raise ValueError

        tensors, root = dict(self.arrays), self._parse_structure()
        for key, node in self._get_children(root).items() if _get_kind(root) in _MAPPING_TYPES else ():
            if isinstance(key, str) and key not in tensors:
                with suppress(ValueError, TypeError):
                    array = np.asarray(collect_values(node, names := set[str]()))
                    if array.dtype.name in DTYPE_CODES:
                        tensors[key] = array
                        for name in names:
                            del tensors[name]
        return tensors

    def _parse_structure(self) -> Any:
        if self.structure_json is None:
            return ["dict", [*self.arrays], [["numpy", name] for name in self.arrays]]
        return json.loads(self.structure_json)

    def _get_children(self, node: list[Any]) -> dict[Any, Any]:
        children = self.arrays[node[2]].tolist() if isinstance(node[2], str) else node[2]
        return dict(zip(node[1] or range(len(children)), children, strict=True))

    def _decode(self, node: Any, template: Any, path: str | None) -> Any:
        """A `template` of None accepts any value."""
        kind = _get_kind(node)
        is_leaf = template is None or get_leaf_type(template) or isinstance(template, (str, bytes, Number))
        container = None if is_leaf else _split_container(template)
        if kind not in _CONTAINER_KINDS and not container:
            return self._decode_leaf(node) if template is None else self._match_leaf(node, template, path)
        if kind not in _CONTAINER_KINDS or (template is not None and not container):
            raise _create_mismatch_error(path, self._describe_node(node), _describe_value(template))
        nodes = self._get_children(node)
        _, templates, rebuild = container or (kind, {}, _MAPPING_TYPES.get(kind))
        # An empty collection, such as the state of a new optimizer, is filled with whatever was saved.
        accepts_any_keys = not templates and isinstance(template, deque | list if node[1] is None else dict)
        if container and not accepts_any_keys and templates.keys() != nodes.keys():
            key = next(key for key in (*templates, *nodes) if key not in nodes or key not in templates)
            saved = self._describe_node(nodes[key]) if key in nodes else "missing"
            expected = _describe_value(templates[key]) if key in templates else "missing"
            raise _create_mismatch_error(_join_path(path, key), saved, expected)
        keys = templates if templates and type(template) not in _MAPPING_TYPES.values() else nodes
        children = {key: self._decode(nodes[key], templates.get(key), _join_path(path, key)) for key in keys}
        if rebuild:
            result = rebuild(children)
        elif kind == "torch.Size":
            import torch

            result = torch.Size(children.values())
        else:
            result = (list if kind == "list" else tuple)(children.values())
        if node[3:] and type(result) is OrderedDict:
            vars(result)["_metadata"] = self._decode(node[3], None, path)
        return result

    def _decode_leaf(self, node: Any) -> Any:
        match node:
            case ["int", text]:
                return int(text, 16)
            case ["complex", text]:
                return complex(text)
            case ["bytes" | "bytearray" as kind, name]:
                return (bytes if kind == "bytes" else bytearray)(self.arrays[name].data)
            case [kind, name, *flags]:
                return decode_leaf(self.arrays[name], kind, *flags)
        return node

    def _peek_leaf(self, node: Any) -> Any:
        """Like `_decode_leaf`, but return an array as NumPy's where possible, so that its framework is not imported."""
        is_plain_array = _get_kind(node) in ("torch", "jax") and FLOAT4 not in node[2:]
        return self.arrays[node[1]] if is_plain_array else self._decode_leaf(node)

    def _describe_node(self, node: Any) -> str:
        is_container = _get_kind(node) in _CONTAINER_KINDS
        return f"of type {node[0]}" if is_container else _describe_value(self._peek_leaf(node))

    def _match_leaf(self, node: Any, template: Any, path: str | None) -> Any:
        value = saved = self._peek_leaf(node)
        if hasattr(template, "dtype") and not isinstance(template, (str, bytes)):
            if isinstance(saved, (int, float, complex)):  # such as a step that became an array during training
                with suppress(TypeError, OverflowError):
                    value = np.asarray(saved, np.result_type(saved, get_dtype_name(template.dtype)))
            if hasattr(value, "dtype") and _get_layout(value) == _get_layout(template):
                flags = node[2:] if _get_kind(node) == "jax" else []
                return convert_like(value, template, flags)
        elif isinstance(template, Number):
            value = saved.item() if isinstance(saved, np.ndarray | np.generic) and not saved.ndim else saved
            if isinstance(value, Number):
                return type(template)(value) if isinstance(template, Enum) else value
        elif isinstance(template, str) and isinstance(saved, str):
            return type(template)(saved)
        elif isinstance(saved, type(template)):
            return saved
        raise _create_mismatch_error(path, _describe_value(saved), _describe_value(template))


def _get_kind(node: Any) -> str | None:
    return node[0] if isinstance(node, list) else None


def _get_layout(array: Any) -> tuple[tuple[int, ...], str]:
    return tuple(array.shape), get_dtype_name(array.dtype)


def _describe_value(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return "an array of shape {} and dtype {}".format(*_get_layout(value))
    return "None" if value is None else f"of type {type(value).__name__}" + " and shape ()" * isinstance(value, Number)


def _create_mismatch_error(path: str | None, saved: str, expected: str) -> InputError:
    return InputError(f"{path or 'state'!r} is {saved} in the checkpoint, but {expected} in `template`.")
