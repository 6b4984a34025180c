import dataclasses
import enum
import json
import os
import random
import re
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from safetensors.numpy import load_file
from support import ENVIRONMENT

from ensemble import CheckpointManager, InputError
from ensemble.checkpoint import store
from ensemble.checkpoint.tensors import write_tensors


class Moments(NamedTuple):
    mean: object
    total: object


class Phase(enum.IntEnum):
    WARMUP = 0
    DECAY = 1


@dataclasses.dataclass(frozen=True, slots=True)
class TrainState:
    moments: Moments
    phase: Phase
    losses: deque
    counts: defaultdict
    best: object = dataclasses.field(init=False, default=None)


def save_and_restore(directory, state, template=None):
    with CheckpointManager(directory) as manager:
        manager.save(1, state)
    return CheckpointManager(directory).restore(template=template)


def describe_exactly(value):
    if isinstance(value, dict):
        return type(value), [(repr(key), describe_exactly(child)) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [describe_exactly(child) for child in value]
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), hex(value) if type(value) is int else repr(value)


DTYPES = st.sampled_from(["bool", "uint8", "int64", "uint64", "float16", "float64", "complex64"]).map(np.dtype)
KEYS = st.sampled_from([0, 1, "0", "1", "1~", "", "a", "a/1", "/", "__metadata__", 0.5, None]) | st.text(max_size=2)
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.text(), st.binary()),
    numpy_strategies.arrays(DTYPES, numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=2)),
    DTYPES.flatmap(numpy_strategies.from_dtype),
)


def create_containers(children):
    lists, dicts = st.lists(children, max_size=4), st.dictionaries(KEYS, children, max_size=4)
    return st.one_of(lists, lists.map(tuple), dicts, dicts.map(OrderedDict))


@settings(max_examples=60)
@given(state=st.recursive(LEAVES, create_containers, max_leaves=12))
@example(state={1: np.ones(1), "1": np.ones(2), "a": {"b": np.ones(3)}, "a/b": bytearray(2), "__metadata__": 1})
@example(state=[random.Random(0).getstate(), np.random.default_rng(0).bit_generator.state, Counter([3, 3]), -(9**9000)])
@example(state={"a": [True] * 99, "b": [2**63, -1] * 99, "c": [1, 1.0] * 99, "d": (-0.0, np.inf, np.nan) * 99})
def test_state_round_trips_with_and_without_template(tmp_path_factory, state):
    directory = tmp_path_factory.mktemp("state")
    restored = save_and_restore(directory, state)
    assert describe_exactly(restored.state) == describe_exactly(state)
    assert all(type(name) is str and type(array) is np.ndarray for name, array in restored.tensors.items())
    assert describe_exactly(CheckpointManager(directory).restore(template=state).state) == describe_exactly(state)


def test_tensors_holds_what_numpy_makes_of_top_level_values(tmp_path):
    values = {"n": 3, "flag": True, "rows": [[1, 2.5]], "stack": [np.ones(2), np.zeros(2)], "range": range(3)}
    values |= {"empty": [], "long": [[1] * 99] * 2, "pair": Moments(1, 2), "a/b": np.float32(2), "large": 2**63}
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, tensors=MappingProxyType(values))
        manager.save(2, state={"model": {"layers": [np.ones(1), np.ones(2)]}, "name": "text", "none": None})
        with pytest.raises(InputError, match="exactly one"):
            manager.save(3)
    expected = {name: np.asarray(value) for name, value in sorted(values.items())}
    assert describe_exactly(dict(sorted(manager.restore(1).tensors.items()))) == describe_exactly(expected)
    assert load_file(tmp_path / "step-0000001.safetensors")["n"] == 3
    assert sorted(manager.restore(2).tensors) == ["model/layers/0", "model/layers/1"]


def test_tensorflow_tensors_and_keras_variables_are_restored_as_numpy(tmp_path):
    state = {"a": [keras.ops.ones(2), keras.Variable(np.ones(3, "float32"))]}
    expected = {"a": [np.ones(2, "float32"), np.ones(3, "float32")]}
    assert describe_exactly(save_and_restore(tmp_path, state, state).state) == describe_exactly(expected)


def test_checkpoint_without_structure_is_a_flat_dict(tmp_path):
    metadata = {"metrics": "{}", "run_id": "manager", "member": "0", "step": "1"}
    write_tensors(tmp_path / "step-0000001.safetensors", {"a/b": np.arange(2)}, metadata)
    assert describe_exactly(CheckpointManager(tmp_path).restore().state) == describe_exactly({"a/b": np.arange(2)})


def test_template_rebuilds_custom_containers(tmp_path):
    state = TrainState(Moments(np.arange(2.0), np.int32(7)), Phase.DECAY, deque([0.5], 3), defaultdict(int, a=1))
    object.__setattr__(state, "best", 0.25)
    template = TrainState(Moments(np.zeros(2), 0), Phase.WARMUP, deque(maxlen=3), defaultdict(int))
    restored = save_and_restore(tmp_path, state, template).state
    assert describe_exactly(restored.moments) == describe_exactly(Moments(np.arange(2.0), 7))
    assert repr(restored).partition("phase")[2] == repr(state).partition("phase")[2]
    assert (template.best, template.counts, template.moments.mean.sum()) == (None, {}, 0)
    expected = {"moments": state.moments._asdict(), "phase": 1, "losses": [0.5], "counts": {"a": 1}, "best": 0.25}
    assert describe_exactly(CheckpointManager(tmp_path).restore().state) == describe_exactly(expected)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (Moments(np.ones((3, 2)), 0), r"'a/mean' is .* \(2, 3\) .* in the checkpoint, but .* \(3, 2\) .* `template`"),
        (Moments(np.ones((2, 3), "float32"), 0), "'a/mean' is .* float64 .* but .* float32"),
        (Moments(0.0, 0), r"'a/mean' is .* \(2, 3\) .* but .* shape \(\)"),
        (Moments(None, np.int32(0)), "'a/total' is .*float.* but .* int32"),
        (Moments(None, "text"), "'a/total' is .*float.* but .*str"),
        (Moments([], 0), "'a/mean' is an array .* but .*list"),
        ({"mean": None, "total": 0, "extra": None}, "'a/extra' is missing in the checkpoint, but None in"),
        ({"mean": None}, "'a/total' is .* but missing"),
        ({"mean": None, "total": 0, "extra": 0}, "'a/extra' is missing in the checkpoint"),
        (np.ones(2), "'a' is .*namedtuple"),
        ((), "'a/mean' is .* but missing"),
    ],
)
def test_template_mismatch_names_the_leaf(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        save_and_restore(tmp_path, {"a": Moments(np.ones((2, 3)), 0.5)}, {"a": template})


@pytest.mark.parametrize(
    "leaf",
    [len, {1}, Path("a"), TrainState, np.array(["a"]), np.ones(1, complex), {(1, 2): 3}, np.ma.array([1], mask=True)],
)
def test_unsupported_leaf_is_refused_before_anything_is_written(tmp_path, leaf):
    with CheckpointManager(tmp_path / "new") as manager, pytest.raises(InputError, match=r"'a/1/b' .*cannot be saved"):
        manager.save(1, {"a": [np.ones(1), {"b": leaf}]})
    assert not list(tmp_path.iterdir())


def test_cyclic_state_is_refused(tmp_path):
    state = []
    state.append(state)
    with pytest.raises(InputError, match="contains itself"):
        CheckpointManager(tmp_path).save(1, state)


def test_mutation_does_not_change_pending_save(tmp_path, monkeypatch):
    mutated, commit = threading.Event(), store.Store.commit
    monkeypatch.setattr(store.Store, "commit", lambda *arguments: mutated.wait(30) and commit(*arguments))
    state = {"a": [np.zeros(1), {"b": 1}], "long": [0] * 99}
    expected = describe_exactly(state)
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state)
        state["a"][0][0] = state["a"][1]["b"] = state["long"][0] = 5
        mutated.set()
    assert describe_exactly(manager.restore().state) == expected


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_framework_state_round_trips(tmp_path, framework):
    """The checks run in a subprocess, because this process has imported TensorFlow."""

    def run_python(*arguments):
        environment = os.environ | ENVIRONMENT | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        result = subprocess.run([sys.executable, *arguments, tmp_path], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_python(Path(__file__).with_name(f"check_{framework}_state.py"))
    script = """if True:
        import json, sys, numpy, ensemble
        manager = ensemble.CheckpointManager(sys.argv[1])
        assert manager.restore(1).tensors["weights"].tolist() == [1, 2]
        assert manager.restore(0, template=[numpy.zeros(2, "float32")]).state[0].tolist() == [1, 2]
        print(json.dumps(list(sys.modules)))"""
    assert not any(re.fullmatch("torch|jax|tensorflow|keras", name) for name in json.loads(run_python("-c", script)))
