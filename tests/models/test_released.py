"""The models of earlier releases, as the migration of stored runs rebuilds them."""

import copy
import json
import math
import pkgutil
import shutil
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
from zoo.runs.migrations.models import RETIRED, upgrade_arrays, upgrade_model

STORED = Path(__file__).parents[1] / "stored"
RENAMED = STORED / "renamed-models"
OURS = "gated-rnn-zoo"


def upgraded(old):
    """Today's registry entry for an old `model` of `run.json`, and that `model` upgraded."""
    model = upgrade_model(copy.deepcopy(old))
    name = model["name"]
    return MODELS.get(pkgutil.resolve_name(RETIRED[name]) if name in RETIRED else name), model


def build(old, in_size=3, out_size=2, key=KEY):
    entry, model = upgraded(old)
    return entry.build(in_size, out_size, key=key, options=entry.resolve(model["options"]))


def shapes_by_path(model):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): list(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(model)
    }


def stored_cases():
    with np.load(STORED / "released-models/models.npz") as file:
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
    module, _, name = case["name"].rpartition(":")
    if module:
        pytest.importorskip(module)
    package = module.replace("_", "-") or OURS
    old = {"name": name, "package": package, "options": case["defaults"] | case["options"]}

    # Outside `jit`, since the models share the compiled code that draws each shape of weight.
    model = build(old, key=jax.random.key(7))
    leaves = jax.tree.leaves_with_path(model)
    assert [[jax.tree_util.keystr(path), list(x.shape)] for path, x in leaves] == case["leaves"]
    for (path, found), wanted in zip(leaves, case["weights"], strict=True):
        # Today's S5 scales its initial `B` by `√(width / (2 state_size))`.
        scale = (6 / 4) ** 0.5 if name == "s5" and path[-1].name.startswith("b_") else 1
        assert_close(found, scale * wanted, 1e-5)
    model = jax.tree.structure(model).unflatten(case["weights"])
    assert_close(jax.jit(lambda model: model(case["inputs"]))(model), case["outputs"], 1e-4)


def test_the_papers_models_keep_their_defaults():
    for case in CASES.values():
        if case["name"].startswith(("gated-rnn", "lru", "linear-attention")):
            options = MODELS.get("lru-out" if case["name"] == "lru" else case["name"]).options
            assert {name: options[name].default for name in case["defaults"]} == case["defaults"]


def test_every_model_keeps_the_names_and_shapes_that_format_1_holds():
    for name, stored in json.loads((STORED / "layouts.json").read_text()).items():
        old = {"name": name, "package": OURS, "options": stored["options"]}
        found = shapes_by_path(eqx.filter_eval_shape(build, old, 6, 3))
        assert {k: "x".join(map(str, v)) for k, v in found.items()} == stored["arrays"], name


FORMAT_2 = {
    f"{case['model']['options'].get('pattern', case['model']['name'])}-{index}": case
    for index, case in enumerate(json.loads((RENAMED / "models.json").read_text()))
}


@pytest.mark.parametrize(
    "name", tiered(list(FORMAT_2), quick=[name for name in FORMAT_2 if name.startswith("s5-")])
)
def test_every_model_and_layer_of_format_2_gives_its_stored_outputs(name):
    case, rng = FORMAT_2[name], np.random.default_rng(0)
    arrays = {k: rng.normal(0, 0.4, v).astype(np.float32) for k, v in case["arrays"].items()}
    arrays = upgrade_arrays(arrays, case["model"])
    blank = eqx.filter_eval_shape(build, case["model"])
    # The order matters too: SOAP and Muon store their state by it.
    assert list(shapes_by_path(blank).items()) == [(k, list(v.shape)) for k, v in arrays.items()]
    model = jax.tree.structure(blank).unflatten(arrays.values())
    inputs = rng.normal(size=(5, 3)).astype(np.float32)
    assert_close(jax.jit(lambda model: model(inputs))(model), np.array(case["outputs"]), 1e-4)


def test_an_upgraded_model_lists_what_departs_from_todays_defaults():
    for case in FORMAT_2.values():
        entry, model = upgraded(case["model"])
        if model["name"] != "stack":
            options = model["options"].items()
            assert model["changed"] == {k: v for k, v in options if v != entry.options[k].default}


def test_only_the_blocks_of_built_in_layers_are_renamed():
    pattern = [{"name": "mine.py:Mine", "package": None}, {"name": "lru", "package": OURS}]
    old = {"name": "stack", "options": {"mlp_ratio": 2}, "layers": pattern}
    arrays = {f"best.blocks.{i}.layer.recurrence.recurrence.nu": i for i in (0, 2, 4, 6)}
    moved = [i for name, i in upgrade_arrays(arrays, old).items() if name not in arrays]
    assert moved == [2, 6]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gla", "s5", "stack"])
def test_an_interrupted_run_ends_where_it_did_with_its_own_release(tmp_path, name):
    run = shutil.copytree(RENAMED / name, tmp_path / name)
    (seed,) = zoo.resume(run).seeds
    wanted = json.loads((RENAMED / "resumed.json").read_text())[name]
    assert seed.eval["loss"] == pytest.approx(wanted, rel=1e-3)
    assert eqx.tree_equal(jax.device_get(zoo.load(run)), jax.device_get(seed.model))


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
