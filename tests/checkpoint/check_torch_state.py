"""Round trips of PyTorch state. test_state.py runs this script with a checkpoint directory as its argument."""

import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from ensemble import CheckpointManager, InputError

DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""


def describe_tensor(tensor):
    bits = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch, f"int{tensor.itemsize * 8}"))
    return type(tensor), tensor.dtype, tensor.shape, tensor.requires_grad, bits.tolist()


tensors = [torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), torch.ones(2, requires_grad=True)]
tensors += [torch.nn.Parameter(torch.ones(2), requires_grad=False), torch.tensor([1j]).conj()]
for name in DTYPE_NAMES.split():
    values = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    matrix = values % 3 == 0 if name == "bool" else values.view(getattr(torch, name))
    tensors += [matrix, matrix.T, matrix[1, 2], matrix[:0]]
model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
state = {"weights": torch.tensor([1.0, 2.0]), "tensors": tensors, "model": model.state_dict()}
state |= {"size": torch.Size([2, 3]), "milestones": Counter(np.arange(2)), "version": torch.__version__}

with CheckpointManager(sys.argv[1]) as manager:
    manager.save(0, [state["weights"]])
    manager.save(1, state)
    for restored in (manager.restore().state, manager.restore(template=state).state):
        assert list(map(describe_tensor, restored["tensors"])) == list(map(describe_tensor, tensors))
        assert restored["model"]._metadata == model.state_dict()._metadata
        assert (type(restored["size"]), restored["size"]) == (torch.Size, (2, 3))
        assert (type(restored["milestones"]), restored["milestones"]) == (Counter, {0: 1, 1: 1})
        assert restored["version"] == str(torch.__version__)
    assert manager.restore(0, template=[torch.empty(2, device="meta")]).state[0].tolist() == [1, 2]
    with pytest.raises(InputError, match=r"'0' is .* \(2,\) .* but .* \(3,\)"):
        manager.restore(0, template=[torch.ones(3)])
    for leaf in (torch.eye(2).to_sparse(), torch.empty(1, device="meta"), torch.ones(1, dtype=torch.complex128)):
        with pytest.raises(InputError, match="'a/0' of type Tensor cannot be saved"):
            manager.save(2, {"a": [leaf]})
    manager.save(2, [np.arange(2), 3])
    restored = manager.restore(template=[torch.zeros(2, dtype=torch.int64), torch.tensor(0)]).state
    assert list(map(describe_tensor, restored)) == list(map(describe_tensor, [torch.arange(2), torch.tensor(3)]))
    with warnings.catch_warnings(action="error"):
        manager.save(3, [], metrics={"loss": torch.ones(2, requires_grad=True).sum()})
    assert manager.restore().metrics == {"loss": 2}
    with pytest.raises(InputError, match="`metrics` must be a mapping"):
        manager.save(4, [], torch.tensor(0.0))
    stateful_leaves = {"state_dict": model, "get_state": torch.Generator(), "bit_generator": np.random.default_rng(0)}
    for attribute, leaf in stateful_leaves.items():
        with pytest.raises(InputError, match=f"'a' of type .* pass its `{attribute}"):
            manager.save(4, {"a": leaf})
assert "jax" not in sys.modules
