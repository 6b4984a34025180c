"""Convert the arrays of NumPy, PyTorch and JAX to storable arrays and back. Only restoring imports a framework."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ensemble.checkpoint.tensors import DTYPE_CODES
from ensemble.errors import InputError

FLOAT4 = "float4_e2m1fn_x2"  # two values per byte, stored as uint8


def get_leaf_type(value: Any) -> list[str]:
    """Return the kind of array that `value` is, followed by its flags, or [] for any other value."""
    if isinstance(value, np.ndarray):
        return ["numpy"]
    if isinstance(value, (np.generic, str, bytes)):  # NumPy's strings are saved as Python's
        return [] if isinstance(value, (str, bytes)) else ["numpy.scalar"]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flags = ["parameter"] * isinstance(value, torch.nn.Parameter) + ["requires_grad"] * value.requires_grad
        return ["torch", *flags] + [FLOAT4] * (get_dtype_name(value.dtype) == FLOAT4)
    if (jax := sys.modules.get("jax")) and isinstance(value, (jax.Array, jax.ShapeDtypeStruct)):
        return ["jax"] + ["weak_type"] * value.weak_type if isinstance(value.dtype, np.dtype) else ["jax.key"]
    return []


@cache  # `dtype.name` takes longer than copying a small array
def get_dtype_name(dtype: Any) -> str:
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def encode_leaf(value: Any, kind: str, *flags: str) -> tuple[Any, tuple[str, ...]]:
    """Return an array for `copy_tensors`, which may share memory with `value`, and the flags to store."""
    if kind == "jax.key":
        random = sys.modules["jax"].random
        return random.key_data(value), (str(random.key_impl(value)),)
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise TypeError("its mask would be lost. Save `data` and `mask` separately")
    if kind != "torch":
        value = value if kind == "jax" else np.asarray(value)
    elif (name := get_dtype_name(value.dtype)).startswith(("bfloat16", "float8", FLOAT4)):
        import ml_dtypes  # noqa: F401 (registers these dtypes with NumPy)
        import torch

        bits = value.detach().resolve_neg().view(torch.int16 if name == "bfloat16" else torch.uint8).numpy(force=True)
        value = bits if name == FLOAT4 else bits.view(name)
    else:
        value = value.numpy(force=True)
    if (name := get_dtype_name(value.dtype)) not in DTYPE_CODES:
        raise TypeError(f"its dtype is {name}, and the supported dtypes are {', '.join(DTYPE_CODES)}")
    return value, flags


def decode_leaf(array: np.ndarray, kind: str, *flags: str) -> Any:
    if kind == "torch":
        import torch

        dtype = getattr(torch, FLOAT4 if FLOAT4 in flags else get_dtype_name(array.dtype))
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        tensor = torch.nn.Parameter(tensor, requires_grad=False) if "parameter" in flags else tensor
        return tensor.requires_grad_("requires_grad" in flags)
    if kind in ("jax", "jax.key"):
        import jax

        if kind == "jax.key":
            return jax.random.wrap_key_data(jax.numpy.asarray(array), impl=flags[0])
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise InputError(f"JAX would truncate a saved {array.dtype} array. Set `jax_enable_x64` to restore it.")
        if "weak_type" in flags:  # it affects type promotion, and JAX has no public function that sets it
            return jax.numpy.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
        return jax.device_put(array)
    return array[()] if kind == "numpy.scalar" else array


def convert_like(array: Any, template: Any, saved_flags: list[str]) -> Any:
    """Convert `array`, which has the shape and dtype of `template`, to its type and device."""
    kind, *flags = get_leaf_type(template) or ["numpy"]
    if kind != "jax.key" and type(array) is not np.ndarray:
        array = encode_leaf(array, *get_leaf_type(array))[0]
    if kind == "torch":
        tensor = decode_leaf(array, kind, *flags)
        if not (template.is_cpu or template.is_meta):
            tensor.data = tensor.data.to(template.device)
        return tensor
    leaf = array if kind == "jax.key" else decode_leaf(array, kind, *saved_flags)
    is_committed = kind.startswith("jax") and getattr(template, "committed", True)
    return sys.modules["jax"].device_put(leaf, template.sharding) if is_committed else leaf
