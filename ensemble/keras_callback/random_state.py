"""The state of the process-wide random generators, as named arrays."""

import json
import random
import sys
from typing import Any

import numpy as np

from ensemble.checkpoint.tensors import Tensors


def get_generator_states() -> Tensors:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    encoded = {name: json.dumps(state, default=np.ndarray.tolist).encode() for name, state in states.items()}
    tensors = {name: np.frombuffer(content, np.uint8) for name, content in encoded.items()}
    return tensors | {name: module.get_rng_state().numpy() for name, module in _get_torch_modules().items()}


def load_generator_states(tensors: Tensors, prefix: str) -> None:
    """Set each generator NAME for which there is a tensor prefix + NAME."""
    if (state := tensors.get(f"{prefix}python")) is not None:
        version, words, next_gaussian = json.loads(state.tobytes())
        random.setstate((version, tuple(words), next_gaussian))
    if (state := tensors.get(f"{prefix}numpy")) is not None:
        np.random.set_state(json.loads(state.tobytes()))
    for name, module in _get_torch_modules().items():
        if prefix + name in tensors:
            module.set_rng_state(sys.modules["torch"].tensor(tensors[prefix + name], device="cpu"))


def _get_torch_modules() -> dict[str, Any]:
    if not (torch := sys.modules.get("torch")):
        return {}
    is_active = {"random": True, "cuda": torch.cuda.is_initialized(), "mps": torch.mps.is_available()}
    return {f"torch.{name}": getattr(torch, name) for name in is_active if is_active[name]}
