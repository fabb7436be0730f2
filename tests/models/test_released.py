"""What version 0.1.0 promised: its defaults, the weights that a key builds, and their outputs."""

import json
import math
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import oracles
import pytest
from support import KEY, assert_close, tiered

import zoo
from zoo.layers import Stack
from zoo.registry import MODELS

TESTS = Path(__file__).parents[1]


def stored_cases():
    with np.load(TESTS / "stored/released-models/models.npz") as file:
        cases, rest = json.loads(file["cases"].tobytes()), file["weights"]
        for case, outputs in zip(cases, file["outputs"], strict=True):
            weights = []
            for _, shape in case["leaves"]:
                flat, rest = np.split(rest, [math.prod(shape)])
                weights.append(flat.reshape(shape))
            yield case | {"weights": weights, "inputs": file["inputs"], "outputs": outputs}


CASES = {f"{case['name']}-{index}": case for index, case in enumerate(stored_cases())}
QUICK = [name for name in CASES if name.startswith(("lru-inout-", "linear-attention-"))]


@pytest.mark.parametrize("name", tiered(list(CASES), quick=QUICK))
def test_a_key_builds_the_released_weights_and_function(name):
    case = CASES[name]
    if ":" in case["name"]:
        pytest.importorskip(case["name"].split(":")[0])
    options = MODELS.get(case["name"]).options
    assert {name: options[name].default for name in case["defaults"]} == case["defaults"]

    # Outside `jit`, since the models share the compiled code that draws each shape of weight.
    model = zoo.create_model(case["name"], 3, 2, key=jax.random.key(7), **case["options"])
    leaves = jax.tree.leaves_with_path(model)
    assert [[jax.tree_util.keystr(path), list(x.shape)] for path, x in leaves] == case["leaves"]
    assert_close(model, case["weights"], 1e-5)
    assert_close(jax.jit(lambda model: model(case["inputs"]))(model), case["outputs"], 1e-4)


def test_a_layer_with_a_field_named_after_works_in_a_default_stack():
    class Leaky(zoo.SequenceModel):
        before: zoo.layers.GLU
        nu: jax.Array = zoo.recurrent_field()
        after: zoo.layers.GLU
        readout: zoo.layers.Linear

        def __init__(self, in_size, out_size, *, key, hidden_size=4):
            keys = jax.random.split(key, 3)
            self.before = zoo.layers.GLU(in_size, hidden_size, key=keys[0])
            self.nu = jax.numpy.linspace(-3.0, 3.0, hidden_size)
            self.after = zoo.layers.GLU(hidden_size, hidden_size, key=keys[1])
            self.readout = zoo.layers.Linear(hidden_size, out_size, key=keys[2])

        def init_state(self):
            return jax.numpy.zeros_like(self.nu)

        def scan(self, state, xs):
            decay = jax.nn.sigmoid(self.nu)
            state, hs = zoo.ops.linear_recurrence(decay, self.before(xs), state)
            return state, self.readout(self.after(hs))

    # An embedding this narrow is folded into any first layer that offers it.
    model = Stack(3, 2, lambda key: Leaky(6, 6, key=key), key=KEY, hidden_size=6)
    xs = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    p = jax.tree.map(np.asarray, model)
    layer, h, wanted = p.blocks[0].layer.recurrence, 0, []
    for x in xs:
        u = oracles.gate(layer.before, oracles.linear(p.embedding, np.append(x, 1)))
        h = oracles.sigmoid(layer.nu) * h + u
        y = oracles.linear(layer.readout, oracles.gate(layer.after, h))
        wanted.append(oracles.linear(p.readout, y))
    assert_close(eqx.filter_jit(model)(xs), np.array(wanted), 1e-5)
