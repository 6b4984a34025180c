"""Round trips of JAX state. test_state.py runs this script with a checkpoint directory as its argument."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ensemble import CheckpointManager, InputError


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    kernel: jax.Array
    bias: None
    activation: object = dataclasses.field(metadata={"static": True})


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


@jax.tree_util.register_pytree_node_class
class KeylessDict(dict):
    def tree_flatten(self):
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


def describe_tree(tree):
    leaves, definition = jax.tree.flatten(tree)
    contents = [leaf if isinstance(leaf.dtype, np.dtype) else jax.random.key_data(leaf) for leaf in leaves]
    return definition, [(type(leaf), leaf.aval) for leaf in leaves], [np.asarray(leaf).tobytes() for leaf in contents]


jax.tree_util.register_pytree_node(Pair, lambda pair: ((pair.first, pair.second), None), lambda _, items: Pair(*items))
state = {"weights": jnp.array([1.0, 2.0]), "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"))]}
state |= {"raw_key": jax.random.PRNGKey(3), "weak": (jnp.asarray(0.1), jnp.full(2, 3))}
state |= {"narrow": [jnp.asarray(np.arange(2).astype(dtype)) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn)]}
nodes = Pair(Layer(state["weights"], None, jax.nn.relu), state)

with CheckpointManager(sys.argv[1]) as manager:
    manager.save(0, [state["weights"]])
    manager.save(1, state)
    assert describe_tree(manager.restore().state) == describe_tree(state)
    manager.save(2, nodes)
    for template in (nodes, jax.eval_shape(lambda: nodes)):
        assert describe_tree(manager.restore(template=template).state) == describe_tree(nodes)
    assert list(manager.restore().state[0]) == ["kernel", "bias"]
    with pytest.raises(InputError, match=r"'0/kernel' is .* \(2,\) .* but .* \(3,\)"):
        manager.restore(template=Pair(Layer(np.ones(3, "float32"), None, None), None))
    with pytest.raises(InputError, match=r"'raw_key' is .* uint32 .* but .* key<fry>"):
        manager.restore(1, template=state | {"raw_key": state["keys"][0]})
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    (sharded,) = manager.restore(0, template=[jax.device_put(np.zeros(2, "float32"), sharding)]).state
    assert (sharded.sharding, sharded.tolist(), len(sharded.devices())) == (sharding, [1, 2], 2)
    with jax.enable_x64():
        manager.save(3, jax.device_put(np.ones(1)))
    with pytest.raises(InputError, match="jax_enable_x64"):
        _ = manager.restore().state
    manager.save(4, KeylessDict(a=1))
    assert manager.restore().state == {"a": 1} and type(manager.restore(template=KeylessDict(a=0)).state) is KeylessDict
    weights = jax.device_put(np.ones(4, "float32")) + 1
    manager.save(5, weights)
    increment = jax.jit(lambda array: array + 1, donate_argnums=0)
    assert increment(weights).tolist() == [3] * 4
    restored = manager.restore()
    assert increment(restored.state).tolist() == [3] * 4 and restored.tensors[""].tolist() == [2] * 4
assert "torch" not in sys.modules
